"""Runs the row arithmetic of a step that is not compiled as XLA computations of its own."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.kernels import Target
from graphfix._analysis.liveness import Liveness
from graphfix._engine.rules import Context
from graphfix._ir.edit import replay
from graphfix._ir.graph import Node, Value
from graphfix.passes.sparse.merging import Merge, batch_size
from graphfix.passes.sparse.rows import DENSIFIERS, ELEMENTWISE, REDUCTIONS, Rows
from graphfix.passes.sparse.rowwise import RowValues
from graphfix.passes.sparse.updates.updates import Update
from graphfix.passes.sparse.variables import ASSIGNS

_FEWEST_ELEMENTS = 2**15  # in the batch's rows; below this the compilation takes too long to repay
_SMALLEST_BUCKET = 64
_BUCKETS_PER_DOUBLING = 4
_MEASURING = ELEMENTWISE | REDUCTIONS | {"L2Loss", "Pack"}


def is_worth_fusing(update: Update, table_compiles: bool, facts: Facts) -> bool:
    """Only the gradient's rows may have the batch's size, so that padding them settles every shape."""
    plain = all(write.op in ASSIGNS for write in update.writes) and all(
        value.op in DENSIFIERS
        or value.op == "ReadVariableOp"
        or (value.op != "Reshape" and facts[Rows].tall_inputs(value.node))
        for value in update.values
    )
    ids = batch_size(update.sources, facts)
    width = update.shape(update.table)[1:].num_elements()
    return plain and table_compiles and (ids == 0 or ids * width >= _FEWEST_ELEMENTS)


def compiled(function: Callable[..., Any], *args: Any) -> Any:
    def graphfix_rows(*args: Any) -> Any:
        return function(*args)

    return tf.function(graphfix_rows, jit_compile=True, autograph=False)(*args)


class Fusion:
    """One update. XLA compiles anew for each shape, so `ids` is padded to one of a few sizes.

    Whatever else goes into a computation has a shape that is known while tracing.
    """

    def __init__(self, update: Update, merge: Merge, context: Context) -> None:
        self.merge, self.edit, self.facts = merge, context.edit, context.facts
        self.ids = self.edit.emit(self._pad_ids, merge.ids, merge.count, like=merge.ids.node)
        leaves = [value for value in update.values if value.op in DENSIFIERS]
        self._gradients: dict[Value, Value] = dict(
            zip(leaves, self.edit.emit(lambda: list(map(self._rows().of, leaves)), like=update.writes[-1], share=True))
        )
        self._inside = self._measuring(update)
        self._longer = {node.output: self._lengthen(node) for node in self._sums(update) if node not in self._inside}

    def run(self, update: Callable[[tf.Tensor, RowValues], None]) -> None:
        """Inside `build`: one computation for the update and, where they can join it, the sums and the clipping."""
        rows, ids = self._rows(), self.edit.tensor(self.ids)
        for leaf, merged in self._gradients.items():
            if merged in self._longer:
                rows.known[leaf] = rows.tensor(self._longer[merged])
            elif merged.node not in self._inside:
                rows.known[leaf] = self._padded(merged, tf.size(ids))

        def whole(ids: tf.Tensor) -> None:
            for node in self._inside:
                if self._is_sum(node):
                    rows.recomputed[node.output] = self._padded(node.output, tf.size(ids))
                else:
                    rows.recomputed[node.output] = replay(node, list(map(rows.tensor, node.inputs)))[0]
            rows.known |= {leaf: rows.recomputed[x] for leaf, x in self._gradients.items() if x in rows.recomputed}
            update(ids, rows)

        compiled(whole, ids)

    def _rows(self) -> RowValues:
        return RowValues(self.merge, self.edit, self.facts)

    def _pad_ids(self, ids: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        """Padding stands for idle rows, so there is none beyond the table's length."""
        sizes = [_SMALLEST_BUCKET]
        while sizes[-1] < min(self.merge.rows, 2**30):
            sizes.append(sizes[-1] + 2 ** (sizes[-1].bit_length() - 1) // _BUCKETS_PER_DOUBLING)
        spare = tf.constant([min(size, self.merge.rows) for size in sizes]) - count
        padding = tf.gather(tf.concat([spare, [0]], 0), tf.reduce_sum(tf.cast(spare < 0, tf.int32), keepdims=True))
        return tf.concat([ids, tf.fill(padding, tf.constant(self.merge.rows, ids.dtype))], 0)

    def _padded(self, merged: Value, size: tf.Tensor) -> tf.Tensor:
        if self._is_sum(merged.node):
            return tf.math.unsorted_segment_sum(*map(self.edit.tensor, merged.node.inputs[:2]), size)
        rows = self.edit.tensor(merged)
        longer = tf.concat([rows, tf.zeros([size - tf.shape(rows)[0], *rows.shape[1:]], rows.dtype)], 0)
        longer.set_shape([None, *rows.shape[1:]])
        return longer

    def _is_sum(self, node: Node) -> bool:
        return node.op == "UnsortedSegmentSum" and self.facts.root(node.inputs[2]) is self.merge.count

    def _sums(self, update: Update) -> list[Node]:
        """Of this update's gradient, also those made for a test around it. Another table may have the same ids."""
        own = {self.facts.root(leaf.node.inputs[0]) for leaf in self._gradients}
        graphs = dict.fromkeys([self.merge.graph, update.writes[-1].graph])
        nodes = (node for graph in graphs for node in graph.nodes.values())
        sums = (node for node in nodes if self._is_sum(node) and self.facts.root(node.inputs[0]) in own)
        return [node for node in sums if node.output.uses or node.output in self._gradients.values()]

    def _measuring(self, update: Update) -> list[Node]:
        """The sums over repeated ids and all that follows from them, in order, if only the update needs it."""
        own = {*update.writes, *(value.node for value in update.values)}
        sums = [merged.node for merged in self._gradients.values()]
        if not all(self._is_sum(node) and _are_static(node.inputs[:2]) for node in sums):
            return []
        found = list(dict.fromkeys(sums))
        for node in found:
            for user in self.facts[Liveness].users(node.output):
                if user not in own and user not in found:
                    if user.op not in _MEASURING or user.controls:
                        return []
                    found.append(user)
        if not all(_are_static([x for x in node.inputs if x.node not in found]) for node in found):
            return []
        return [node for node in found[0].graph.ordered() if node in found]

    def _lengthen(self, node: Node) -> Value:
        """A sum with the padding, of which its users take the top. XLA's CPU code for it is three times as fast."""

        def build(ids: tf.Tensor, count: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            def add_up(ids: tf.Tensor) -> tf.Tensor:
                return self._padded(node.output, tf.size(ids))

            fixed = self.merge.target is Target.CPU and _are_static(node.inputs[:2])
            longer = compiled(add_up, ids) if fixed else add_up(ids)
            return longer, longer[:count]

        longer, top = self.edit.emit(build, self.ids, node.inputs[2], like=node)
        self.edit.replace(node.output, top)
        return longer


def _are_static(values: list[Value]) -> bool:
    return all(value.shape.is_fully_defined() for value in values)
