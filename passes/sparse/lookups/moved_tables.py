"""A table that a step moves and then moves back, as adversarial training does, is not written at all.

What each write stores is followed as a sum of terms, so the move back may subtract, add a negative, or restore a copy.
A read in between becomes the unmoved table plus those terms, and `transformed-table` then takes only its rows.
"""

import functools
from dataclasses import dataclass

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.effects import PY_FUNCS
from graphfix._analysis.equality import same
from graphfix._analysis.liveness import Liveness
from graphfix._analysis.op_kinds import ASSIGNS, READS, VARIABLE_SCATTERS, WRITES
from graphfix._analysis.variables import accesses, handle_of, spread
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Stage, rule
from graphfix._ir import calls
from graphfix._ir.edit import Edit
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import CALLS, IDENTITIES, IFS, skip
from graphfix.passes.sparse.lookups.sparse_branches import is_harmless, shape_with_height
from graphfix.passes.sparse.rows.placement import shape_of
from graphfix.passes.sparse.rows.reads import describe_table, is_large, is_row_gather, uses_of

_SUMS = IDENTITIES | kinds.ADDITIVE | {"Neg"}
_DEEPEST_COMPARISON = 12  # enough for a move that is computed anew from the gradient and its norm


@dataclass(frozen=True)
class _Term:
    """A tensor, or with `ids` the table that these rows add up to."""

    value: Value
    ids: Value | None = None


_Sum = dict[_Term | None, float]  # each term's factor; None stands for the table before the move
_UNMOVED: _Sum = {None: 1.0}


class _Order:
    """Where each node comes in one order in which its graph can run."""

    def __init__(self, _: Facts) -> None:
        self._of = functools.cache(self._positions)

    def __call__(self, node: Node) -> int:
        return self._of(node.graph)[node]

    @staticmethod
    def _positions(graph: Graph) -> dict[Node, int]:
        return {node: index for index, node in enumerate([*graph.ordered(), graph.sink])}


@rule("moved-table", on=ARG, promise=Promise.DENSE_RESULT, stage=Stage.SPEED)
def moved_table(argument: Node, context: Context) -> Outcome | None:
    """Look rows up in a moved table without moving it, where the step moves it back afterwards."""
    edit, facts, handle = context.edit, context.facts, argument.output
    if handle.dtype != tf.resource or sum(node.op not in READS for node in accesses(handle)) < 2:
        return None
    shape = shape_of(handle, facts)
    if not (shape.rank and shape.is_fully_defined() and is_large(shape[0], shape)):
        return None
    span = _around_reads(handle, facts)
    if not span or any(node.op in PY_FUNCS for graph in facts.module.graphs() for node in graph.nodes.values()):
        return None  # Python code could look at the moved table
    for node in span:  # the driver undoes this if the table turns out not to be moved back
        if node.op in CALLS and calls.bodies(node) and not calls.is_compiled(node):
            edit.inline_call(node)
        elif node.op in IFS and (side := _moving_side(node, facts)) is not None:
            _add_unconditionally(node, side, edit)
    touching = _in_order(handle, facts)
    trips = (_Trip(handle, shape, facts).follow(node, touching) for node in touching if node.op in WRITES)
    states = next((trip for trip in trips if any(_looks_up(node, facts) for node in trip)), None)
    if states is None:
        return None

    first, reads = next(iter(states)), [node for node in states if node.op in READS]
    name, dtype = describe_table(handle, shape, facts), first.attr("dtype")
    table = edit.emit(lambda x: tf.raw_ops.ReadVariableOp(resource=x, dtype=dtype), handle, in_place_of=[first])
    table.shape = shape
    results = [edit.emit(functools.partial(_read, node, states[node], table, edit), like=node) for node in reads]
    for node, result in zip(reads, results):
        edit.replace(node.output, result)
    for node in states:
        edit.remove(node)
    message = f"The step moved {name} and moved it back. Now only the rows that are looked up in between are moved."
    return Repaired(message, at=first)


def _in_order(handle: Value, facts: Facts) -> list[Node]:
    return sorted(filter(facts[Liveness].is_live, accesses(handle)), key=facts[_Order])


def _looks_up(access: Node, facts: Facts) -> bool:
    return access.op in READS and bool(uses_of(access, facts).lookups)


def _around_reads(handle: Value, facts: Facts) -> list[Node]:
    """The accesses from the first write to the last, if something between them only looks rows up."""

    def inside(node: Node) -> list[Node]:
        pairs = (pair for body in calls.bodies(node) for pair in zip(body.args, calls.operands(node)))
        handles = [argument.output for argument, operand in pairs if skip(operand) is handle]
        return [user for inner in handles for user in spread(inner, facts)[1]] or [node]

    nested = {node: inside(node) for node in accesses(handle)}
    writers = [node for node, users in nested.items() if any(user.op in WRITES for user in users)]
    later = [node for node in nested if node.controls and node not in writers]
    readers = [node for node in later if any(_looks_up(user, facts) for user in nested[node])]
    if len(writers) < 2 or not readers:
        return []
    order = facts[_Order]
    span = [x for x in _in_order(handle, facts) if min(map(order, writers)) <= order(x) <= max(map(order, writers))]
    return span if set(readers) & set(span) else []


def _moving_side(node: Node, facts: Facts) -> int | None:
    """The branch of a conditional such as `if norm > 0:` that adds to variables, if the conditional does no more."""
    effects = [[x for x in body.nodes.values() if not is_harmless(x, facts)] for body in calls.bodies(node)]
    sides = [side for side, nodes in enumerate(effects) if nodes]
    is_plain = node.inputs[0].dtype == tf.bool and node.inputs[0].shape.rank == 0
    if not is_plain or len(sides) != 1 or any(map(facts[Liveness], node.outputs)):
        return None
    return sides[0] if all(map(_only_adds, effects[sides[0]])) else None


def _only_adds(write: Node) -> bool:
    """Whether a write adds to its variable or takes from it, in place or as `w.assign(w + x)`."""
    if write.op not in ASSIGNS or not write.attr("dtype").is_floating:
        return False
    if write.op != "AssignVariableOp":
        return True
    total = write.inputs[1].node
    read = total.inputs[0].node if total.op in kinds.ADDS | {"Sub"} else total
    is_own = read is not total and read.op == "ReadVariableOp" and handle_of(read) is handle_of(write)
    return is_own and sum(node.op in WRITES for node in accesses(handle_of(write))) == 1


def _add_unconditionally(node: Node, side: int, edit: Edit) -> None:
    """Run the branch in any case, and have it add 0 where it would not have run."""

    def guarded(test: tf.Tensor, change: tf.Tensor) -> tf.Tensor:
        zero = tf.zeros([], change.dtype)  # Grappler would fold a negation into the comparison, and mistake a NaN
        return tf.where(test, zero, change) if side else tf.where(test, change, zero)

    body, earlier = calls.bodies(node)[side], set(edit.created)
    for old, new in zip(node.outputs, edit.inline(node, body)):
        edit.replace(old, new)
    for write in [x for x in edit.created if x.op in WRITES and x not in earlier]:
        adder = write.inputs[1].node if write.op == "AssignVariableOp" else write
        edit.set_input(adder, 1, edit.emit(guarded, node.inputs[0], adder.inputs[1], like=write))
    edit.remove(node)


def _read(node: Node, state: _Sum, table: Value, edit: Edit) -> tf.Tensor:
    """Inside `build`: what a read of the moved table gives. As with a variable, no gradient flows into the move."""
    moved = edit.tensor(table)
    for term, factor in state.items():
        if term is not None:
            move = edit.tensor(term.value)
            if term.ids is not None:
                move = tf.math.unsorted_segment_sum(move, edit.tensor(term.ids), table.shape[0])
            moved += tf.stop_gradient(move if factor == 1 else factor * move)
    if node.op == "ReadVariableOp":
        return moved
    return (tf.gather_nd if node.op == "ResourceGatherNd" else tf.gather)(moved, edit.tensor(node.inputs[1]))


class _Trip:
    """Follows what one variable holds from a write on."""

    def __init__(self, handle: Value, shape: tf.TensorShape, facts: Facts) -> None:
        self.handle, self.shape, self.facts = handle, shape, facts
        self.seen: dict[Node, _Sum] = {}  # what the variable holds after each access

    def follow(self, first: Node, touching: list[Node]) -> dict[Node, _Sum]:
        """The accesses from `first` to the write that restores the table, with what it holds; empty if none does."""
        start = touching.index(first)
        for node in reversed(touching[:start]):
            if not self._only_reads(node):
                break
            self.seen[node] = _UNMOVED
        state = _UNMOVED
        for end, node in enumerate(touching[start:], start + 1):
            after = state if self._only_reads(node) else self._after(node, state)
            if after is None or after.get(None) != 1:
                break
            self.seen[node] = state = after
            if state == _UNMOVED:
                return {node: self.seen[node] for node in touching[start:end]}
        return {}

    def _only_reads(self, node: Node) -> bool:
        return node.op == "ReadVariableOp" or (node.op in READS and is_row_gather(node, self.facts))

    def _after(self, write: Node, state: _Sum) -> _Sum | None:
        sign = -1.0 if "Sub" in write.op else 1.0
        if write.op == "AssignVariableOp":
            return self._sum(write.inputs[1])
        if write.op in ASSIGNS:
            return self._add(state, self._sum(write.inputs[1]), sign)
        if write.op not in VARIABLE_SCATTERS or not write.inputs[2].shape.rank:
            return None
        _, ids, rows = write.inputs
        if write.op != "ResourceScatterUpdate":
            return self._add(state, {_Term(rows, ids): 1.0}, sign)
        saved = skip(rows).node  # the rows as they were looked up before the move
        if saved.op != "ResourceGather" or self.seen.get(saved) != _UNMOVED:
            return None
        return _UNMOVED if all(self._same(x, ids) for x in (saved.inputs[1], *(t.ids for t in state if t))) else None

    def _sum(self, value: Value) -> _Sum:
        node = value.node
        if node.op == "ReadVariableOp":
            if node in self.seen:
                return self.seen[node]
            if handle_of(node) is not self.handle and (stored := self._last_stored(node)):
                return self._sum(stored)
        if node.op in _SUMS and all(shape_with_height(x, self.facts) == self.shape for x in node.inputs):
            total: _Sum = {}
            for index, operand in enumerate(node.inputs):
                is_negated = (node.op, index) in (("Neg", 0), ("Sub", 1))
                total = self._add(total, self._sum(operand), -1.0 if is_negated else 1.0)
            return total
        for factor, other in (node.inputs, node.inputs[::-1]) if node.op == "Mul" else ():
            if factor.shape.rank == 0 and (known := self.facts[Constants](factor)) and known.dtype.kind == "f":
                return self._add({}, self._sum(other), float(known))
        return {_Term(*node.inputs[:2]) if node.op == "UnsortedSegmentSum" else _Term(value): 1.0}

    def _last_stored(self, read: Node) -> Value | None:
        """What the step assigned to another variable, such as a backup, before this read of it."""
        order = self.facts[_Order]
        earlier = [node for node in accesses(handle_of(read)) if node.op not in READS and order(node) < order(read)]
        last = max(earlier, key=order, default=None)
        return last.inputs[1] if last is not None and last.op == "AssignVariableOp" else None

    def _add(self, total: _Sum, more: _Sum, factor: float) -> _Sum:
        total = dict(total)
        for term, own in more.items():
            twins = (x for x in total if x and term and self._same(x.value, term.value) and self._same(x.ids, term.ids))
            term = next(twins, term)
            total[term] = total.get(term, 0.0) + factor * own
        return {term: own for term, own in total.items() if own}

    def _same(self, first: Value | None, second: Value | None) -> bool:
        return first is second or bool(first and second and same(self.facts, first, second, _DEEPEST_COMPARISON))
