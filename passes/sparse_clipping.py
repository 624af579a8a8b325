"""A norm, any other reduction or a check of a gradient that was made dense is taken over its touched rows."""

import tensorflow as tf

from graphfix._analysis.rows import REDUCTIONS, Rows, Sparse
from graphfix._ir.edit import replay
from graphfix._ir.graph import Node
from graphfix._rules import Context, Outcome, Promise, Repaired, Stage, rule
from graphfix._sparse.merging import Merge, ids_of
from graphfix._sparse.rowwise import RowValues, is_worth_rows

_WITH_FILL = {"Max": tf.maximum, "Min": tf.minimum, "All": tf.logical_and, "Any": tf.logical_or}


@rule("sparse-clipping", on=REDUCTIONS | {"L2Loss"}, promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def sparse_clipping(node: Node, context: Context) -> Outcome | None:
    """Measure an embedding gradient from its touched rows, with repeated ids summed, instead of from a dense copy."""
    edit, facts, dense = context.edit, context.facts, node.inputs[0]
    sparse = facts[Rows](dense)
    if sparse is None or sparse.fill is None or not (node.op in _WITH_FILL or sparse.is_zero_elsewhere):
        return None
    if node.op != "L2Loss" and 0 not in (facts[Rows].axes(node, sparse.height.rank) or ()):
        return None
    if not is_worth_rows(sparse, facts):
        return None
    merge = Merge([ids_of(leaf) for leaf in sparse.leaves], sparse.height.rows, node, context)

    def build(*axes: tf.Tensor) -> tf.Tensor:
        rows = RowValues(merge, edit, facts).of(dense, within=facts[Rows])
        return _reduce(node, rows, axes, sparse, edit.tensor(merge.count))

    edit.replace(node.output, edit.emit(build, *node.inputs[1:], share=True))
    return Repaired(
        f"A gradient of {sparse.height.rows:,} rows was made dense to be measured. "
        "It is now measured on the rows in the batch, with repeated ids summed first."
    )


@rule("sparse-check", on="CheckNumerics", promise=Promise.SAME_VALUES, stage=Stage.SPEED, group="sparse-clipping")
def sparse_check(node: Node, context: Context) -> Outcome | None:
    """Run `check_numerics` on the touched rows of an embedding gradient, instead of on a dense copy."""
    edit, facts, dense = context.edit, context.facts, node.inputs[0]
    sparse = facts[Rows](dense)
    if sparse is None or not sparse.is_zero_elsewhere or not is_worth_rows(sparse, facts):
        return None
    merge = Merge([ids_of(leaf) for leaf in sparse.leaves], sparse.height.rows, node, context)

    def build(whole: tf.Tensor) -> tf.Tensor:
        with tf.control_dependencies(replay(node, [RowValues(merge, edit, facts).of(dense, within=facts[Rows])])):
            once_checked = tf.identity(tf.ones([], whole.dtype))
        return whole * once_checked

    edit.replace(node.output, edit.emit(build, dense, in_place_of=[node], share=True))
    edit.remove(node)
    facts.forget()
    return Repaired(f"A gradient of {sparse.height.rows:,} rows is now checked for NaN on the rows in the batch.")


def _reduce(node: Node, rows: tf.Tensor, axes: tuple[tf.Tensor, ...], sparse: Sparse, count: tf.Tensor) -> tf.Tensor:
    if node.op == "Mean":
        others = tf.reduce_prod(tf.gather(tf.concat([[1], tf.shape(rows)[1:]], 0), axes[0] % sparse.height.rank))
        total = tf.reduce_sum(rows, axes[0], keepdims=bool(node.attr("keep_dims")))
        return total / (tf.cast(others, rows.dtype) * sparse.height.rows)
    result = replay(node, [rows, *axes])[0]
    if node.op not in _WITH_FILL:
        return result
    return tf.where(count < sparse.height.rows, _WITH_FILL[node.op](result, tf.constant(sparse.fill)), result)
