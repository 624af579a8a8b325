"""Runs the row arithmetic of a step that is not compiled as XLA computations of its own."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.kernels import Target
from graphfix._analysis.rows import DENSIFIERS, Rows
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Graph
from graphfix._sparse.merging import Merge, batch_size
from graphfix._sparse.updates import Update
from graphfix._sparse.variables import ASSIGNS

_FEWEST_ELEMENTS = 2**15  # in the batch's rows; below this the compilation takes too long to repay
_SMALLEST_BUCKET = 64
_BUCKETS_PER_DOUBLING = 4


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


def bucket(count: tf.Tensor) -> tf.Tensor:
    """The count, rounded up to one of a few sizes, since XLA compiles anew for each."""
    sizes = [_SMALLEST_BUCKET]
    while sizes[-1] < 2**30:
        sizes.append(sizes[-1] + 2 ** (sizes[-1].bit_length() - 1) // _BUCKETS_PER_DOUBLING)
    table = tf.constant(sizes)
    return tf.reduce_min(tf.where(table >= count, table, tf.int32.max))


def padded(rows: tf.Tensor, size: tf.Tensor, fill: int = 0) -> tf.Tensor:
    shape = tf.shape(rows)
    padding = tf.fill(tf.concat([size - shape[:1], shape[1:]], 0), tf.constant(fill, rows.dtype))
    longer = tf.concat([rows, padding], 0)
    longer.set_shape([None, *rows.shape[1:]])
    return longer


def compiled(function: Callable[..., Any], *args: Any) -> Any:
    def graphfix_rows(*args: Any) -> Any:
        return function(*args)

    return tf.function(graphfix_rows, jit_compile=True, autograph=False)(*args)


def compile_sums(merge: Merge, graphs: Iterable[Graph], edit: Edit, facts: Facts) -> None:
    """Hand the sums over repeated ids to XLA, whose CPU code for them is three times as fast as TensorFlow's."""
    most = merge.ids.node.inputs[0].shape.num_elements()
    if most is None or merge.target is not Target.CPU:
        return

    def build(values: tf.Tensor, places: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        return compiled(lambda *args: tf.math.unsorted_segment_sum(*args, most), values, places)[:count]

    for node in [node for graph in dict.fromkeys(graphs) for node in graph.nodes.values()]:
        merges = node.op == "UnsortedSegmentSum" and facts.root(node.inputs[2]) is merge.count
        if merges and node.output.uses and node.inputs[0].shape.is_fully_defined():
            edit.replace(node.output, edit.emit(build, *node.inputs, like=node))
