"""Computes only the touched rows of table-sized tensors, with the ops that the graph already has."""

from collections.abc import Callable, Iterable

import numpy as np
import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.liveness import Liveness
from graphfix._engine.rules import Decline
from graphfix._ir.calls import bodies
from graphfix._ir.edit import Edit, replay
from graphfix._ir.graph import Node, Value
from graphfix.passes.sparse.merging import Merge, batch_size, ids_of
from graphfix.passes.sparse.rows import DENSIFIERS, ELEMENTWISE, REDUCTIONS, Rows, Sparse
from graphfix.passes.sparse.variables import ASSIGNS, MEASURES, is_large


def region(roots: Iterable[Value], facts: Facts, within: Callable[[Value], object] = bool) -> list[Value]:
    """The table-sized values that the roots are computed from, row by row, each after its inputs."""
    done: dict[Value, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        value, expanded = pending.pop()
        if expanded:
            done[value] = None
        elif value not in done:
            pending.append((value, True))
            inputs = facts[Rows].tall_inputs(value.node) if within(value) else None
            pending.extend((operand, False) for operand in reversed(inputs or ()))
    return list(done)


def is_worth_rows(sparse: Sparse, facts: Facts, any_size: bool = False) -> bool:
    """Whether the table is long beside the batch, and its dense form can be done without."""
    leaves = sparse.leaves
    return (
        bool(leaves) and (any_size or is_long(sparse, facts)) and not any(whole_user(x.output, facts) for x in leaves)
    )


def is_long(sparse: Sparse, facts: Facts) -> bool:
    ids = batch_size(map(ids_of, sparse.leaves), facts)
    return any(is_large(sparse.height.rows, leaf.output.shape, ids) for leaf in sparse.leaves)


def whole_user(value: Value, facts: Facts) -> Node | None:
    """A node that takes this table-sized value, or one made from it, and that no rule can make sparse."""
    seen = {value: None}
    pending = [value]
    for current in pending:
        for user in facts[Liveness].users(current):
            if user.op in ELEMENTWISE or user.op == "CheckNumerics" or facts[Rows].tall_inputs(user):
                if user.output not in seen:
                    seen[user.output] = None
                    pending.append(user.output)
            elif user is user.graph.sink:
                if user.graph is facts.module.main:
                    return user
            elif not (user.op in _ROW_CONSUMERS or bodies(user) or user.op.startswith("ResourceApply")):
                return user
    return None


_ROW_CONSUMERS = REDUCTIONS | ASSIGNS | MEASURES | {"IdentityN", "L2Loss"}


class RowValues:
    """Inside `build`: the rows of table-sized values at the ids of a merge."""

    def __init__(self, merge: Merge, edit: Edit, facts: Facts) -> None:
        self.merge, self.edit, self.facts = merge, edit, facts
        self.known: dict[Value, tf.Tensor] = {}
        self.recomputed: dict[Value, tf.Tensor] = {}  # whole values, for which the graph's own are not to be used

    def tensor(self, value: Value) -> tf.Tensor:
        return self.recomputed[value] if value in self.recomputed else self.edit.tensor(value)

    def of(self, root: Value, within: Callable[[Value], object] = bool) -> tf.Tensor:
        """Values that are not `within` are computed whole, as before, and their rows gathered."""
        for value in region([root], self.facts, lambda value: value not in self.known and within(value)):
            if value not in self.known:
                self.known[value] = self._compute(value.node) if within(value) else self._gather(value)
        return self.known[root]

    def summed(self, node: Node, values: tf.Tensor) -> tf.Tensor:
        """One value for each id of a densifier or scatter, added up into the rows."""
        places = self.merge.indices(ids_of(node)) if node.inputs[1].shape.rank != 1 else self.merge.places(ids_of(node))
        return tf.math.unsorted_segment_sum(values, places, self.edit.tensor(self.merge.count))

    def _gather(self, value: Value) -> tf.Tensor:
        ids = self.edit.tensor(self.merge.ids)
        rows = tf.gather(self.edit.tensor(value), ids)
        if self.merge.padded and rows.dtype.is_floating:  # padding must not pick up a NaN that belongs to the last row
            real = tf.reshape(ids < self.merge.rows, [-1] + [1] * (rows.shape.rank - 1))
            rows = tf.where(real, rows, tf.ones_like(rows))
        return rows

    def _compute(self, node: Node) -> tf.Tensor:
        tensor = self.tensor
        if node.op == "UnsortedSegmentSum":
            return self.summed(node, tensor(node.inputs[0]))
        if node.op in DENSIFIERS:
            shape = self._with_row_count(node.inputs[2])
            indices = self.merge.indices(ids_of(node))
            rows = tf.scatter_nd(indices, tensor(node.inputs[1]), tf.cast(shape, indices.dtype))
        elif node.op == "Fill":
            rows = tf.fill(self._with_row_count(node.inputs[0]), tensor(node.inputs[1]))
        elif (tall := self.facts[Rows].tall_inputs(node)) is None:
            return self._gather(node.output)
        elif node.op == "Reshape":
            rows = tf.reshape(self.known[node.inputs[0]], self._with_row_count(node.output.shape.as_list()))
        else:
            return replay(node, [self.known[x] if x in tall else tensor(x) for x in node.inputs])[0]
        rows.set_shape([None, *node.output.shape[1:]] if node.output.shape.rank else None)
        return rows

    def _with_row_count(self, shape: Value | list[int]) -> tf.Tensor:
        whole = self.edit.tensor(shape) if isinstance(shape, Value) else tf.constant(shape)
        return tf.concat([[self.edit.tensor(self.merge.count)], tf.cast(whole[1:], tf.int32)], 0)


def idle_row(root: Value, edit: Edit, facts: Facts) -> tf.Tensor:
    """Inside `build`: one of the rows that no id names, which are all alike. Raises Decline if its shape is unknown."""
    rows, known = facts[Rows], {}

    def fill_of(value: Value) -> np.ndarray | None:
        return sparse.fill if (sparse := rows(value)) else None

    for value in region([root], facts, lambda value: fill_of(value) is None):
        node, fill = value.node, fill_of(value)
        if not value.shape[1:].is_fully_defined():
            raise Decline("A gradient is made dense to be measured, and the shape of its rows is not known.")
        shape = [1, *value.shape[1:]]
        if fill is not None or node.op == "Fill":
            known[value] = tf.fill(shape, edit.tensor(node.inputs[1]) if fill is None else tf.constant(fill))
        elif node.op == "Reshape":
            known[value] = tf.reshape(known[node.inputs[0]], shape)
        else:
            known[value] = replay(node, [known[x] if x in known else edit.tensor(x) for x in node.inputs])[0]
    return known[root]
