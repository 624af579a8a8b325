"""Rows that are added into a table of zeros are written as the scatter that the other rules know."""

import tensorflow as tf

from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Stage, rule
from graphfix._ir.graph import Node
from graphfix.passes.sparse.rows import Rows
from graphfix.passes.sparse.variables import is_large


@rule("scatter-into-zeros", on="TensorScatterAdd", promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def scatter_into_zeros(node: Node, context: Context) -> Outcome | None:
    """See `tensor_scatter_nd_add(zeros, ids, rows)` as a gradient that was made dense."""
    table, shape = node.inputs[0], node.output.shape
    start = context.facts[Rows](table)
    zeros = table.op == "ZerosLike" or (start is not None and start.is_zero_elsewhere and not start.leaves)
    if not (zeros and shape.rank and shape.is_fully_defined() and is_large(shape[0], shape)):
        return None
    if node.attr("bad_indices_policy"):
        return None
    scattered = context.edit.emit(lambda ids, rows: tf.scatter_nd(ids, rows, shape.as_list()), *node.inputs[1:])
    context.edit.replace(node.output, scattered)
    return Repaired("")
