"""A norm, any other reduction or a check of a gradient that was made dense is taken over its touched rows."""

from dataclasses import replace

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Stage, rule
from graphfix._ir.edit import replay
from graphfix._ir.graph import Node, Value
from graphfix.passes.sparse.rows.merging import Merge, ids_of
from graphfix.passes.sparse.rows.rowwise import RowValues, idle_row, is_worth_rows
from graphfix.passes.sparse.rows.sparsity import REDUCTIONS, Rows, Sparse

_MEASURING = REDUCTIONS | kinds.CONTRACTIONS | {"BiasAddGrad", "L2Loss"}
_EXTREMES = {"Max": tf.maximum, "Min": tf.minimum, "All": tf.logical_and, "Any": tf.logical_or}
_COUNTING = (tf.float32, tf.float64)  # half precision cannot hold the number of idle rows


@rule("sparse-clipping", on=_MEASURING, promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def sparse_clipping(node: Node, context: Context) -> Outcome | None:
    """Measure an embedding gradient from its touched rows, with repeated ids summed, instead of from a dense copy."""
    edit, facts = context.edit, context.facts
    table_shaped = facts[Rows].reduced_inputs(node) if any(map(facts[Rows], node.inputs)) else None
    found = {x: fact for x in table_shaped or () if (fact := facts[Rows](x))}
    if not table_shaped or not found:
        return None
    dense = max(found, key=lambda x: found[x].is_zero_elsewhere)
    sparse = replace(found[dense], leaves=tuple(leaf for fact in found.values() for leaf in fact.leaves))
    counts_idle_rows = node.op in _EXTREMES or (dense.dtype in _COUNTING and node.op not in kinds.CONTRACTIONS)
    if not (sparse.is_zero_elsewhere or counts_idle_rows) or not is_worth_rows(sparse, facts):
        return None
    merge = Merge([ids_of(leaf) for leaf in sparse.leaves], sparse.height.rows, node, context)

    def reduce(rows: dict[Value, tf.Tensor]) -> tf.Tensor:
        inputs = [rows[x] if x in rows else edit.tensor(x) for x in node.inputs]
        return _share_of_mean(node, inputs[0], inputs[1], sparse) if node.op == "Mean" else replay(node, inputs)[0]

    def build() -> tf.Tensor:
        values = RowValues(merge, edit, facts)
        rows = {x: values.of(x, within=facts[Rows]) for x in table_shaped}
        if sparse.is_zero_elsewhere and node.op not in _EXTREMES:
            return reduce(rows)
        if node.op in _EXTREMES:
            idle = reduce({dense: idle_row(dense, edit, facts)}) if sparse.fill is None else tf.constant(sparse.fill)
            return _with_idle_rows(node.op, reduce(rows), idle, sparse.height.rows - edit.tensor(merge.count))
        # Not the merge's count: a fused update may yet pad these rows with idle ones.
        others = sparse.height.rows - tf.shape(rows[dense])[0]
        return _with_idle_rows(node.op, reduce(rows), reduce({dense: idle_row(dense, edit, facts)}), others)

    edit.replace(node.output, edit.emit(build, share=True))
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
    return Repaired(f"A gradient of {sparse.height.rows:,} rows is now checked for NaN on the rows in the batch.")


def _share_of_mean(node: Node, rows: tf.Tensor, axes: tf.Tensor, sparse: Sparse) -> tf.Tensor:
    wide = tf.cast(rows, tf.float32) if rows.dtype in (tf.float16, tf.bfloat16) else rows
    others = tf.reduce_prod(tf.gather(tf.concat([[1], tf.shape(rows)[1:]], 0), axes % sparse.height.rank))
    total = tf.reduce_sum(wide, axes, keepdims=bool(node.attr("keep_dims")))
    return tf.cast(total / (tf.cast(others, wide.dtype) * sparse.height.rows), rows.dtype)


def _with_idle_rows(op: str, touched: tf.Tensor, idle: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """The reduction of all rows, from that of the touched ones and that of one idle row."""
    if op in _EXTREMES:
        whole = _EXTREMES[op](touched, idle)
    elif op == "EuclideanNorm":
        whole = tf.math.reduce_euclidean_norm([touched, idle * tf.sqrt(tf.cast(count, idle.dtype))], 0)
    else:
        whole = touched + idle * tf.cast(count, idle.dtype)
    return tf.where(count > 0, whole, touched)
