"""Spells out a fused dense update, such as ResourceApplyAdam, so that its idle step can be derived like any other."""

from collections.abc import Callable

import tensorflow as tf
from tensorflow import Tensor

from graphfix._engine.rules import Context
from graphfix._ir.graph import Node
from graphfix._ir.ops import named_inputs
from graphfix.passes.sparse.rows.sparsity import Rows as RowSparsity
from graphfix.passes.sparse.updates.sparse_apply_ops import FORMULAS, Rows, flags


def _descent(rows: Rows, delta: Tensor, alpha: Tensor) -> Rows:
    return (rows[0] - alpha * delta,)


def _adam(
    rows: Rows, grad: Tensor, lr: Tensor, beta1: Tensor, beta2: Tensor, epsilon: Tensor, **others: Tensor
) -> Rows:
    weight, m, v, *peak = rows
    m, v = m + (grad - m) * (1 - beta1), v + (tf.square(grad) - v) * (1 - beta2)
    peak = [tf.maximum(highest, v) for highest in peak]
    direction = m * beta1 + grad * (1 - beta1) if others.get("use_nesterov") else m
    rate = lr * tf.sqrt(1 - others["beta2_power"]) / (1 - others["beta1_power"])
    return weight - direction * rate / (tf.sqrt(peak[0] if peak else v) + epsilon), m, v, *peak


def _adamax(
    rows: Rows, grad: Tensor, lr: Tensor, beta1: Tensor, beta2: Tensor, epsilon: Tensor, beta1_power: Tensor
) -> Rows:
    weight, m, v = rows
    m, v = m + (grad - m) * (1 - beta1), tf.maximum(beta2 * v, tf.abs(grad))
    return weight - lr / (1 - beta1_power) * (m / (v + epsilon)), m, v


_SHARED = ("Adadelta", "Adagrad", "AdagradV2", "CenteredRMSProp", "KerasMomentum", "Momentum", "RMSProp")

FUSED: dict[str, Callable[..., Rows]] = {
    "ResourceApplyGradientDescent": _descent,
    "ResourceApplyAdam": _adam,
    "ResourceApplyAdamWithAmsgrad": _adam,
    "ResourceApplyAdaMax": _adamax,
    **{f"ResourceApply{name}": FORMULAS[f"ResourceSparseApply{name}"] for name in _SHARED},
}


def spell_out(node: Node, context: Context) -> Node | None:
    """The last of the assignments that replace the op, or None if its gradient is not sparse."""
    inputs = named_inputs(node)
    gradient = inputs.get("grad") or inputs["delta"]
    sparse = context.facts[RowSparsity](gradient)
    if sparse is None or not sparse.leaves:
        return None
    handles = [inputs.pop(name) for name, value in list(inputs.items()) if value.dtype == tf.resource]

    def build(handles: list[Tensor], inputs: dict[str, Tensor]) -> None:
        old = tuple(tf.raw_ops.ReadVariableOp(resource=handle, dtype=gradient.dtype) for handle in handles)
        for table in old:
            table.set_shape([sparse.height.rows, *gradient.shape[1:]])
        for handle, new in reversed(list(zip(handles, FUSED[node.op](old, **inputs, **flags(node))))):
            tf.raw_ops.AssignVariableOp(resource=handle, value=new)

    context.edit.emit(build, handles, inputs, in_place_of=[node])
    context.edit.remove(node)
    return next(new for new in reversed(context.edit.created) if new.op == "AssignVariableOp")
