"""Computes only the touched rows of table-sized tensors, with the ops that the graph already has."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.liveness import Liveness
from graphfix._analysis.op_kinds import ASSIGNS, MEASURES
from graphfix._engine.rules import Decline
from graphfix._ir.calls import bodies, is_folded_call
from graphfix._ir.edit import Edit, replay
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import postorder, walk
from graphfix.passes.sparse.rows.blocks import SHIFTING, row_blocks
from graphfix.passes.sparse.rows.merging import Merge, batch_size, ids_of
from graphfix.passes.sparse.rows.reads import is_large
from graphfix.passes.sparse.rows.sparsity import DENSIFIERS, ELEMENTWISE, REDUCTIONS, Rows, Sparse, rows_of

_ROW_CONSUMERS = REDUCTIONS | MEASURES | {"IdentityN"}
# These ops are told a shape, at this position, and take their rows at that one.
_SHAPE_AND_ROWS = {"BroadcastTo": (1, 0), "Reshape": (1, 0), "Slice": (2, 0), "StridedSliceGrad": (0, 4)}


def region(roots: Iterable[Value], facts: Facts, within: Callable[[Value], object] = bool) -> list[Value]:
    """The table-sized values that the roots are computed from, row by row, each after its inputs."""
    rows = facts[Rows]
    return postorder(roots, lambda value: (rows.table_shaped_inputs(value.node) if within(value) else None) or ())


def on_rows(node: Node, operands: Sequence[tf.Tensor]) -> tf.Tensor:
    """Inside `build`: a row-wise op, given the same few rows of each of its table-shaped inputs."""
    if node.op not in _SHAPE_AND_ROWS:
        return replay(node, operands)[0]
    (position, rows), inputs, width = _SHAPE_AND_ROWS[node.op], list(operands), node.output.shape.as_list()[1:]
    dtype = inputs[position].dtype
    inputs[position] = tf.concat([tf.shape(inputs[rows], dtype)[:1], tf.constant(width, dtype)], 0)
    result = replay(node, inputs)[0]
    result.set_shape([inputs[rows].shape[0], *width])
    return result


def pick_rows(value: Value, ids: tf.Tensor, edit: Edit) -> tf.Tensor:
    """Inside `build`: rows of a value that is not row-wise. It is computed whole, unless a formula gives any row."""
    inputs = value.node.inputs
    if value.op == "Fill":
        width = tf.cast(edit.tensor(inputs[0])[1:], tf.int32)
        return tf.fill(tf.concat([tf.shape(ids), width], 0), edit.tensor(inputs[1]))
    if value.op == "Range" and value.dtype in (tf.int32, tf.int64):
        return edit.tensor(inputs[0]) + tf.cast(ids, value.dtype) * edit.tensor(inputs[2])
    if value.op == "OneHot" and value.shape.rank == 1:
        index, _, on, off = map(edit.tensor, inputs)
        return tf.where(tf.equal(tf.cast(ids, tf.int64), tf.cast(index, tf.int64)), on, off)
    return tf.gather(edit.tensor(value), ids)


def is_worth_rows(sparse: Sparse, facts: Facts, any_size: bool = False) -> bool:
    """Whether the table is long beside the batch, and its dense form can be done without."""
    leaves = sparse.leaves
    return (
        bool(leaves) and (any_size or is_long(sparse, facts)) and not any(whole_user(x.output, facts) for x in leaves)
    )


def is_long(sparse: Sparse, facts: Facts) -> bool:
    ids = batch_size(map(ids_of, sparse.leaves), facts)
    return any(is_large(sparse.height.rows, leaf.output.shape, ids) for leaf in sparse.leaves)


def whole_user(value: Value, facts: Facts, but: Callable[[Node], bool] = lambda _: False) -> Node | None:
    """A node that needs all of this table-sized value, or of one made from it, and that no rule can make sparse."""
    rows, live = facts[Rows], facts[Liveness]

    def passes_on(user: Node, operand: Value) -> bool:
        if user.op in ELEMENTWISE or user.op == "CheckNumerics" or operand in (rows.table_shaped_inputs(user) or ()):
            return True
        return user.op in SHIFTING and bool(row_blocks(user.output, facts))

    def takes_rows(user: Node, operand: Value) -> bool:
        if user is user.graph.sink:
            return user.graph is not facts.module.main
        is_update = user.op in ASSIGNS or user.op.startswith("ResourceApply") or is_folded_call(user)
        is_reduced = user.op in _ROW_CONSUMERS or operand in (rows.reduced_inputs(user) or ())
        return is_update or is_reduced or bool(bodies(user)) or but(user)

    made = walk([value], lambda x: (y for user in live.users(x) if passes_on(user, x) for y in user.outputs))
    return next((user for x in made for user in live.users(x) if not (passes_on(user, x) or takes_rows(user, x))), None)


class RowValues:
    """Inside `build`: the rows of table-sized values at the ids of a merge."""

    def __init__(self, merge: Merge, edit: Edit, facts: Facts) -> None:
        self.merge, self.edit, self.facts = merge, edit, facts
        self.known: dict[Value, tf.Tensor] = {}
        self.recomputed: dict[Value, tf.Tensor] = {}  # whole values to use in place of the graph's own

    def tensor(self, value: Value) -> tf.Tensor:
        return self.recomputed[value] if value in self.recomputed else self.edit.tensor(value)

    def of(self, root: Value, within: Callable[[Value], object] = bool) -> tf.Tensor:
        """Values that are not `within` are computed whole, as before, and their rows gathered."""
        for value in region([root], self.facts, lambda value: value not in self.known and within(value)):
            if value not in self.known:
                self.known[value] = self._compute(value) if within(value) else self._gather(value)
        return self.known[root]

    def summed(self, node: Node, values: tf.Tensor) -> tf.Tensor:
        """One value for each id of a densifier or scatter, added up into the rows."""
        places = self.merge.indices(ids_of(node)) if node.inputs[1].shape.rank != 1 else self.merge.places(ids_of(node))
        return tf.math.unsorted_segment_sum(values, places, self.edit.tensor(self.merge.count))

    def _gather(self, value: Value) -> tf.Tensor:
        ids = self.edit.tensor(self.merge.ids)
        rows = pick_rows(value, tf.minimum(ids, self.merge.rows - 1) if self.merge.padded else ids, self.edit)
        if self.merge.padded and rows.dtype.is_floating:  # padding must not pick up a NaN that belongs to the last row
            real = tf.reshape(ids < self.merge.rows, [-1] + [1] * (rows.shape.rank - 1))
            rows = tf.where(real, rows, tf.ones_like(rows))
        return rows

    def _compute(self, value: Value) -> tf.Tensor:
        node, tensor = value.node, self.tensor
        if (table_shaped := self.facts[Rows].table_shaped_inputs(node)) is not None:
            return on_rows(node, [self.known[x] if x in table_shaped else tensor(x) for x in node.inputs])
        if node.op == "UnsortedSegmentSum":
            return self.summed(node, tensor(node.inputs[0]))
        if node.op == "Fill":
            rows = tf.fill(self._with_row_count(tensor(node.inputs[0])), tensor(node.inputs[1]))
        elif node.op == "ScatterNd" or (node.op in DENSIFIERS and self.facts[Rows](node.output)):
            whole = tensor(node.inputs[2]) if node.op == "ScatterNd" else tf.shape(tensor(node.inputs[0]))
            indices = self.merge.indices(ids_of(node))
            rows = tf.scatter_nd(indices, tensor(rows_of(node)), tf.cast(self._with_row_count(whole), indices.dtype))
        else:
            return self._gather(value)
        rows.set_shape([None, *node.output.shape[1:]] if node.output.shape.rank else None)
        return rows

    def _with_row_count(self, shape: tf.Tensor) -> tf.Tensor:
        return tf.concat([[self.edit.tensor(self.merge.count)], tf.cast(shape[1:], tf.int32)], 0)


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
        else:
            known[value] = on_rows(node, [known[x] if x in known else edit.tensor(x) for x in node.inputs])
    return known[root]
