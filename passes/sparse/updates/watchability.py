"""Whether graphfix can stand between a table and everything outside the step, as deferring its rows requires."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from graphfix._analysis.base import Facts
from graphfix._analysis.effects import PY_FUNCS
from graphfix._analysis.variables import spread
from graphfix._engine.host import Host
from graphfix._engine.options import Options
from graphfix._engine.rules import Decline
from graphfix._ir.graph import ARG, Module, Value
from graphfix._runtime import hooks
from graphfix._runtime.calls import WatchedCall
from graphfix._runtime.heap_scan import HeapScan, Readers
from graphfix._runtime.watch import Watch, watching
from graphfix._source import describe
from graphfix._sparse_options import SparseOptions
from graphfix.passes.sparse.runtime.deferral import Deferral
from graphfix.passes.sparse.runtime.store import Table
from graphfix.passes.sparse.updates.detours import find_detour
from graphfix.passes.sparse.updates.sections import hold_mutexes

AnyWatch = TypeVar("AnyWatch", bound=Watch)
_NEVER = 'sparse="immediate" never defers them'


class Watches:
    """The watches of one graph, each with the most steps that a call takes. This is the host's `Wrapper`."""

    def __init__(self) -> None:
        self.steps: dict[Watch, int | None] = {}

    def add(self, watch: Watch, steps: int | None, host: Host, module: Module) -> None:
        """Undone with the edit that is under way."""
        self.steps[watch], host.wrapper = steps, self
        module.journal.append(lambda: self.steps.pop(watch))

    def finish(self, module: Module) -> None:
        hold_mutexes(module, self.steps)

    def wrap(self, function: Any) -> WatchedCall | None:
        return WatchedCall(function, self.steps) if self.steps else None


def watches_of(options: Options) -> Watches:
    wrapper = options.host and options.host.wrapper
    return wrapper if isinstance(wrapper, Watches) else Watches()


class Watchability:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._known: dict[int, Readers] = {}

    def allows(self, roots: Sequence[Value], options: Options) -> bool:
        try:
            self.require(roots, options)
        except Decline:
            return False
        return True

    def require(self, roots: Sequence[Value], options: Options) -> None:
        main = self.facts.module.main
        if options.offline or not options.may_keep_state or options.of(SparseOptions).mode == "immediate":
            why = "a rewritten file has nothing beside it to catch outside reads"
            raise Decline(
                f"idle rows change on every step, and {why if options.offline else _NEVER}",
                "Train with @graphfix.optimize and its defaults, or choose lazy updates if idle rows may stand still.",
            )
        if options.host is None:
            raise Decline(
                "idle rows change on every step, and cannot be deferred in a graph that graphfix does not call itself",
                "Put @graphfix.optimize on the outermost function.",
            )
        if missing := hooks.missing():
            raise Decline(
                f"this release of TensorFlow lacks a hook that graphfix needs to catch outside reads ({missing[0]})",
                "Run `graphfix doctor`, and use a release of TensorFlow that graphfix supports.",
            )
        if any(root.node.graph is not main for root in roots):
            raise Decline(
                "the update is in a function that TensorFlow calls by itself, as the body of `for batch in dataset` is",
                "Write `for batch in iter(dataset)`, or loop in Python.",
            )
        handles = [root.node.binding if root.op == ARG else None for root in roots]
        is_plain = all(handle is not None and self._readers(handle).variables for handle in handles)
        if not is_plain or len(set(roots)) < len(roots):
            raise Decline(
                "the variables are arguments of the step, or not plain variables, so outside reads cannot be caught",
                "Let the step capture its variables instead of taking them as arguments.",
            )
        readers = list(map(self._readers, handles))
        if any(found.is_streamed for found in readers):
            raise Decline(
                "a tf.data pipeline reads the table while the step runs, where no flush can run",
                "Run that pipeline only outside training, as with compute_metrics=not training in a retrieval task.",
            )
        if any(not self._captured.isdisjoint(map(id, found.carriers)) for found in readers):
            raise Decline(
                "the step uses a tf.data pipeline or a copied handle that may read the table, where no flush can run",
                "Run that pipeline only outside training, as with compute_metrics=not training in a retrieval task.",
            )
        if any(found.may_be_streamed for found in readers):
            raise Decline(
                "an open tf.data iterator may read the table, as its pipeline was returned by a traced function "
                "or holds other datasets, and so cannot be seen",
                "If it does not read the table, build it before the table is made.",
            )
        if options.host.obstacle is not None:
            raise Decline(*options.host.obstacle)
        if self._py_func is not None:
            raise Decline(
                f"a py_func {self._py_func} may read the table in the middle of the step, where no flush can run",
                "Move the Python call out of the step.",
            )

    def check_readers(self, roots: Sequence[Value]) -> None:
        """Raises Decline if deferring these variables has turned out to lose, as they are read whole so often."""
        for handle in (root.node.binding for root in roots):
            for watch in watching([handle]):
                if isinstance(watch, Deferral) and (reader := watch.whole_reader_of(handle)):
                    raise Decline(
                        f"the whole table is used after nearly every step, {reader}, so deferring gains nothing",
                        "Look up only the rows that are needed there, or use the whole table less often.",
                    )

    def keep(
        self,
        variables: Sequence[Table],
        identity: Any,
        make: Callable[[], AnyWatch],
        steps: int | None,
        options: Options,
    ) -> AnyWatch:
        """The watch for this graph, which takes at most `steps` steps a call.

        Graphs that treat the same variables in the same way share one, and so need no flush in between.
        """
        handles = [id(variable.handle) for variable in variables]
        alike = (known for known in watching([variables[0].handle]) if known.identity == identity)
        watch: Any = next((known for known in alike if list(map(id, known.handles)) == handles), None)
        if watch is None:
            watch = make()
            watch.find_detour = find_detour
            for readers in map(self._readers, watch.handles):
                watch.variables += readers.variables
                watch.add_carriers(readers.carriers)
        assert options.host is not None
        watches_of(options).add(watch, steps, options.host, self.facts.module)
        return watch

    def _readers(self, handle: object) -> Readers:
        if id(handle) not in self._known:
            self._known[id(handle)] = _readers_of_watched(handle) or self._heap.readers(handle)
        return self._known[id(handle)]

    @functools.cached_property
    def _heap(self) -> HeapScan:
        return HeapScan()

    @functools.cached_property
    def _captured(self) -> set[int]:
        return {id(node.binding) for node in self.facts.module.main.args}

    @functools.cached_property
    def _py_func(self) -> str | None:
        nodes = (node for graph in self.facts.module.graphs() for node in graph.nodes.values())
        return next((describe(node.line) for node in nodes if node.op in PY_FUNCS), None)


def _readers_of_watched(handle: object) -> Readers | None:
    """The heap is scanned only for a table that is not watched yet. From then on the hooks keep track."""
    watches = [watch for watch in watching([handle]) if any(own is handle for own in watch.handles)]
    variables = [x for watch in watches for x in watch.variables if hooks.handle_behind(x()) is handle]
    carriers = [reference() for watch in watches for reference in list(watch.carriers.values())]
    alive = [carrier for carrier in carriers if carrier is not None]
    return Readers(variables, alive, is_streamed=any(watch.banned for watch in watches)) if variables else None


def is_in_shared_function(root: Value, facts: Facts) -> bool:
    """Whether a function that takes this handle has other callers, who may pass it another variable."""
    return any(alias is not root and facts.sites.only(alias.node.graph) is None for alias in spread(root, facts)[0])
