"""Rewrites a function from outside the step, such as a model's `predict`, to catch up only the rows that it uses."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf
from absl import logging

from graphfix._analysis.base import Facts
from graphfix._analysis.kernels import Target, target_of
from graphfix._analysis.op_kinds import READS, VARIABLE_SCATTERS
from graphfix._analysis.variables import spread
from graphfix._collector import without_collections
from graphfix._engine.options import Options
from graphfix._engine.rules import Decline
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Node, Value
from graphfix._ir.live import read_atomic_function
from graphfix._ir.ops import skip
from graphfix._runtime.waiting import function_may_wait
from graphfix._runtime.watch import Detour, Watch, watching
from graphfix._tracing.bare import BareFunction
from graphfix.passes.sparse.kernels import ops
from graphfix.passes.sparse.rows.reads import Lookup, release, uses_of
from graphfix.passes.sparse.runtime.deferral import Deferral
from graphfix.passes.sparse.runtime.store import Table
from graphfix.passes.sparse.updates.sections import hold_mutexes

# A rewrite takes as long, for each op, as a flush does for this many elements. So it waits for flushes to cost that.
ELEMENTS_FOR_AN_OP = 250_000
_MOST_OPS_TO_WAIT_FOR = 500


@dataclass
class _Record:
    wasted: int = 0  # the elements that were made plain for this function so far
    is_decided: bool = False
    detour: Detour | None = None


def find_detour(function: Any, arguments: Sequence[Any], others: Sequence[Watch]) -> Detour | None:
    """For a call that takes variables of these watches. It may be a step, with further watches of its own."""
    if not (elements := sum(watch.elements_at_stake() for watch in others)):
        return None
    watched = {place: argument for place, argument in enumerate(arguments) if watching([argument])}
    key = *others, *((place, id(argument)) for place, argument in watched.items())
    record = others[0].visitors.setdefault(function, {}).setdefault(key, _Record())
    if not record.is_decided:
        size = min(len(function.cached_definition.node_def), _MOST_OPS_TO_WAIT_FOR)
        is_first, record.wasted = not record.wasted, record.wasted + elements
        if not is_first and record.wasted >= ELEMENTS_FOR_AN_OP * size:
            record.is_decided = True
            try:
                record.detour = _rewritten(function, watched, others)
            except Exception:  # a flush is always right
                logging.vlog(1, "graphfix: a reader of a table could not be rewritten", exc_info=True)
    return record.detour


@without_collections()
def _rewritten(function: Any, watched: dict[int, Any], others: Sequence[Watch]) -> Detour | None:
    module = read_atomic_function(function)
    for place, handle in watched.items():
        module.main.args[place].binding = handle
    edit, facts, spared = Edit(module.main.sink), Facts(module), set()
    for place, handle in watched.items():
        mark = len(module.journal)
        try:
            _Visitor(module.main.args[place].output, list(watched.values()), others, edit, facts).spare()
            spared.add(id(handle))
        except Decline:
            module.roll_back(mark)
            facts = Facts(module)
            if function_may_wait(function):  # no lock is held around such a call, so every table must stay plain
                return None
    edit.sweep()
    if not module.journal:
        return Detour(None, (), frozenset(spared))
    if function_may_wait(function):
        hold_mutexes(module, [watch for watch in others if isinstance(watch, Deferral)])
    rewritten = BareFunction(function, module)
    return Detour(rewritten, rewritten.state, frozenset(spared))


class _Visitor:
    """A function's uses of one variable. `spare` raises Decline if they need the whole of it to be plain."""

    def __init__(self, root: Value, taken: Sequence[Any], others: Sequence[Watch], edit: Edit, facts: Facts) -> None:
        self.taken = taken  # the handles of all watched variables that the function takes
        self.root, self.handle, self.edit, self.facts = root, root.node.binding, edit, facts
        everyones = watching([self.handle])
        self.watches = [watch for watch in everyones if watch in others]
        self.own = [watch for watch in everyones if watch not in others]
        self.deferrals = [watch for watch in self.watches if isinstance(watch, Deferral)]

    def spare(self) -> None:
        if any(watch.mirrors or not any(x is self.handle for x in watch.handles) for watch in self.watches):
            raise Decline("it is mirrored, or reached through a dataset")
        if any(deferral.place_of(self.handle)[0].tables[0].by_columns for deferral in self.deferrals):
            raise Decline("it is deferred by columns")
        users = spread(self.root, self.facts, specialize=bool(self.deferrals))[1] if self.watches else []
        for user in dict.fromkeys(users):
            if user.op not in READS:
                self._before_rows_of(user)
            elif self.deferrals:
                self._read(user)

    def _is_native(self, node: Node) -> bool:
        on_cpu = target_of(node, self.facts, Options()) is Target.CPU
        return on_cpu and all(deferral.setup.is_native for deferral in self.deferrals)

    def _catch_up(self, ids: tf.Tensor) -> list[tf.Tensor]:
        """Inside `build`: in place."""
        return [deferral.native_rows(self.handle, ids) for deferral in self.deferrals]

    def _read(self, read: Node) -> None:
        uses, is_native = uses_of(read, self.facts), self._is_native(read)
        if uses.others or not (is_native or len(self.deferrals) == 1):
            raise Decline("it needs the whole table")
        if not is_native and self._shares_its_store():
            raise Decline("the gathers that catch one variable up would be taken for lookups in the others")
        release(uses, self.edit, self.facts)
        fetch = (lambda ids: self._catch_up(ids)[-1]) if is_native else self._current_rows
        for lookup in uses.lookups:
            build = functools.partial(self._look_up, lookup, fetch)
            self.edit.replace(lookup.gather.output, self.edit.emit(build, like=lookup.gather, in_place_of=[read]))

    def _shares_its_store(self) -> bool:
        """Whether the function also takes a slot of this table, or the table of this slot."""
        store = self.deferrals[0].place_of(self.handle)[0]
        return any(x is handle for x in store.handles if x is not self.handle for handle in self.taken)

    def _look_up(self, lookup: Lookup, fetch: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        return lookup.take(self.edit.tensor(lookup.ids), fetch)

    def _current_rows(self, ids: tf.Tensor) -> tf.Tensor:
        [deferral] = self.deferrals
        store, index = deferral.place_of(self.handle)
        table: Table = store.tables[index]
        moves = store.kind.layout.moves(index)
        return store.current(deferral.history.read(), ids, [index])[index] if moves else table.gather(ids)

    def _before_rows_of(self, user: Node) -> None:
        """A row that is current may be written. It then stays current, as its stamp says."""
        positions = [at for at, x in enumerate(user.inputs) if x.dtype == tf.resource and self._is_root(x)]
        all_ids = [user.inputs[1]] if user.op in VARIABLE_SCATTERS else ops.ids_taken_with(user, positions)
        is_read = user.op == ops.LOOKUP and not self.own
        if all_ids is None or not (is_read or len(self.deferrals) == len(self.watches)) or not self._is_native(user):
            raise Decline("it may write any row")
        if not is_read and any(deferral.products for deferral in self.deferrals):
            raise Decline("a penalty's value would be out of date")
        only_add = all(isinstance(x, Deferral) and x.only_adds_to(self.handle) for x in self.own + self.watches)
        if self.own and not only_add:
            raise Decline("the order of two idle steps matters")
        for ids in all_ids if self.deferrals else ():
            caught_up = self.edit.emit(self._catch_up, ids, like=user, after=list(user.controls))
            user.graph.add_controls(user, [rows.node for rows in caught_up])

    def _is_root(self, handle: Value) -> bool:
        return skip(handle) in spread(self.root, self.facts)[0]
