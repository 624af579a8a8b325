"""A fused sum over bags of ids is split into a lookup and the sum, so that the other rules see the lookup."""

import tensorflow as tf

from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.edit import replay
from graphfix._ir.graph import Node
from graphfix._ir.ops import skip
from graphfix.passes.sparse import variables
from graphfix.passes.sparse.rows import static_height

_BAGS = {f"SparseSegment{kind}{count}" for kind in ("Sum", "Mean", "SqrtN") for count in ("", "WithNumSegments")}


@rule("sparse-bags", on=_BAGS, promise=Promise.SAME_VALUES)
def sparse_bags(node: Node, context: Context) -> Outcome | None:
    """Look up the rows of a bag of ids before combining them, instead of handing over the whole table."""
    facts, table = context.facts, skip(node.inputs[0], {"Identity", "Cast"})
    height = static_height(table)
    if table.op != "ReadVariableOp" or height is None or not variables.is_large(height.rows, table.shape):
        return None
    users = variables.spread(variables.outermost(table.node.inputs[0], facts), facts)[1]
    if not node.attr("sparse_gradient") or all(user.op in variables.READS for user in users):
        return None

    def build(table: tf.Tensor, ids: tf.Tensor, *segments: tf.Tensor) -> tf.Tensor:
        return replay(node, [tf.gather(table, ids), tf.range(tf.size(ids, ids.dtype)), *segments])[0]

    context.edit.replace(node.output, context.edit.emit(build, *node.inputs))
    return Repaired("")
