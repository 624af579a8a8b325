"""Nonlinear work on the rows of an embedding gradient, in a graph that no shim saw being traced."""

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Warned, rule
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import IDENTITIES, skip
from graphfix._ir.paths import descendants
from graphfix._sparse_options import SparseOptions
from graphfix.passes.sparse.rows.merging import sum_at_first_occurrence

_COPIES = IDENTITIES | {"Cast"}
_SCALING = _COPIES | {"Neg", "Mul", "RealDiv"}
_NONLINEAR = (kinds.CURVED | kinds.CLAMPS | {"ClipByValue", "EuclideanNorm", "L2Loss", "Sign"}) - _SCALING
_NONLINEAR -= {"Div", "DivNoNan", "MulNoNan"}


@rule("repeated-ids", on=["Reshape", "ConcatV2"], promise=Promise.DENSE_RESULT)
def repeated_ids(node: Node, context: Context) -> Outcome | None:
    """Sum the rows of repeated ids before an embedding gradient is clipped, squared or measured.

    While graphfix traces, shims under this name do so for TensorFlow's clipping and for Keras's optimizers.
    """
    if context.options.traced_with_shims and not context.options.offline:
        return None
    ids = _ids_beside(node)
    culprit = ids and _nonlinear_user(node.output)
    if not ids or not culprit:
        return None
    if not context.options.of(SparseOptions).merge_rows:
        return Warned(
            f"{culprit.op} is applied to an embedding gradient with one row for each token. Where an id repeats, "
            "that differs from the dense gradient: a norm comes out wrong, and so does an adaptive step.",
            "Unless the work is meant to be per token, pass --merge-rows, or trace the source with graphfix.optimize.",
            at=culprit,
        )
    context.edit.replace(node.output, context.edit.emit(sum_at_first_occurrence, node.output, ids))
    return Repaired(f"Repeated ids are summed before {culprit.op} is applied to an embedding gradient.", at=culprit)


def _ids_beside(node: Node) -> Value | None:
    """A gather's gradient reshapes its rows and its ids by one size. Several are added by joining both in step."""
    if node.op == "ConcatV2":
        parts = [_ids_beside(skip(part).node) if skip(part).op == "Reshape" else None for part in node.inputs[:-1]]
        joins = [user for user in _through_casts(parts[0]) if user.op == "ConcatV2"] if parts[0] else []
        same = (join for join in joins if [skip(x, _COPIES) for x in join.inputs[:-1]] == parts)
        return next((join.output for join in same), None)
    shape, dtype = node.inputs[1].node, node.output.dtype
    if shape.op != "ConcatV2" or dtype is None or not dtype.is_floating:
        return None
    flattened = (user.output for user, index in shape.inputs[0].uses if user.op == "Reshape" and index == 1)
    return next((ids for ids in flattened if ids.dtype in (tf.int32, tf.int64)), None)


def _through_casts(value: Value) -> list[Node]:
    return [user for copy in descendants([value], through=lambda user: user.op in _COPIES) for user in copy.users]


def _nonlinear_user(rows: Value) -> Node | None:
    scaled = list(descendants([rows], through=lambda user: user.op in _SCALING))
    users = (user for value in scaled for user in value.users)
    return next((x for x in users if x.op in _NONLINEAR or (x.op == "Mul" and set(x.inputs) <= set(scaled))), None)
