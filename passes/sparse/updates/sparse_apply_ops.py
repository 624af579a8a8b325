"""What each of TensorFlow's sparse-apply ops does to one row.

A formula takes the rows of the op's variables, in the op's order, then its other inputs and attributes by their
registered names. It returns the new rows.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow import Tensor

from graphfix._ir.graph import Node
from graphfix._ir.ops import op_def

Rows = tuple[Tensor, ...]


def flags(node: Node) -> dict[str, bool]:
    """The attributes that a formula takes."""
    definition: Any = op_def(node.op)
    switches = [attr for attr in definition.attr if attr.type == "bool" and attr.name != "use_locking"]
    return {flag.name: node.attr(flag.name, flag.default_value.b) for flag in switches}


def _adadelta(rows: Rows, grad: Tensor, lr: Tensor, rho: Tensor, epsilon: Tensor) -> Rows:
    weight, squares, moves = rows
    squares = squares * rho + tf.square(grad) * (1 - rho)
    move = tf.sqrt(moves + epsilon) / tf.sqrt(squares + epsilon) * grad
    return weight - move * lr, squares, moves * rho + tf.square(move) * (1 - rho)


def _adagrad(rows: Rows, grad: Tensor, lr: Tensor, update_slots: bool, epsilon: Tensor | float = 0) -> Rows:
    weight, squares = rows
    if update_slots:
        squares += tf.square(grad)
    return weight - lr * grad / (tf.sqrt(squares) + epsilon), squares


def _adagrad_da(rows: Rows, grad: Tensor, lr: Tensor, l1: Tensor, l2: Tensor, global_step: Tensor) -> Rows:
    _, total, squares = rows
    total, squares, steps = total + grad, squares + tf.square(grad), tf.cast(global_step, grad.dtype)
    return -_shrunk(total / steps, l1) / (l2 + tf.sqrt(squares) / (steps * lr)), total, squares


def _ftrl(
    rows: Rows,
    grad: Tensor,
    lr: Tensor,
    l1: Tensor,
    l2: Tensor,
    lr_power: Tensor,
    multiply_linear_by_lr: bool,
    l2_shrinkage: Tensor | None = None,
) -> Rows:
    weight, old_squares, linear = rows
    squares = old_squares + tf.square(grad)
    pull = grad if l2_shrinkage is None else grad + 2 * l2_shrinkage * weight
    old_scale, scale = old_squares**-lr_power, squares**-lr_power
    if multiply_linear_by_lr:
        pull, l1, l2 = pull * lr, l1 * lr, l2 * lr
    else:
        old_scale, scale = old_scale / lr, scale / lr
    linear += pull - (scale - old_scale) * weight
    return -_shrunk(linear, l1) / (scale + 2 * l2), squares, linear


def _keras_momentum(rows: Rows, grad: Tensor, lr: Tensor, momentum: Tensor, use_nesterov: bool) -> Rows:
    weight, velocity = rows
    velocity = velocity * momentum - grad * lr
    return weight + (velocity * momentum - grad * lr if use_nesterov else velocity), velocity


def _momentum(rows: Rows, grad: Tensor, lr: Tensor, momentum: Tensor, use_nesterov: bool) -> Rows:
    weight, total = rows
    total = total * momentum + grad
    return weight - lr * (grad + total * momentum if use_nesterov else total), total


def _proximal_adagrad(rows: Rows, grad: Tensor, lr: Tensor, l1: Tensor, l2: Tensor) -> Rows:
    weight, squares = rows
    squares += tf.square(grad)
    return *_proximal_descent((weight,), grad, lr / tf.sqrt(squares), l1, l2), squares


def _proximal_descent(rows: Rows, grad: Tensor, alpha: Tensor, l1: Tensor, l2: Tensor) -> Rows:
    return (_shrunk(rows[0] - grad * alpha, alpha * l1) / (1 + l2 * alpha),)


def _rmsprop(rows: Rows, grad: Tensor, lr: Tensor, rho: Tensor, momentum: Tensor, epsilon: Tensor) -> Rows:
    weight, squares, velocity = rows
    squares = squares * rho + tf.square(grad) * (1 - rho)
    velocity = velocity * momentum + lr * grad / tf.sqrt(squares + epsilon)
    return weight - velocity, squares, velocity


def _centered_rmsprop(rows: Rows, grad: Tensor, lr: Tensor, rho: Tensor, momentum: Tensor, epsilon: Tensor) -> Rows:
    weight, mean, squares, velocity = rows
    mean = mean * rho + grad * (1 - rho)
    weight, squares, velocity = _rmsprop((weight, squares, velocity), grad, lr, rho, momentum, epsilon - mean * mean)
    return weight, mean, squares, velocity


def _shrunk(x: Tensor, amount: Tensor) -> Tensor:
    """Moved towards zero by the amount, if that is positive, and no further than zero."""
    amount = tf.maximum(amount, 0)
    return x - tf.maximum(tf.minimum(x, amount), -amount)


FORMULAS: dict[str, Callable[..., Rows]] = {
    "ResourceSparseApplyAdadelta": _adadelta,
    "ResourceSparseApplyAdagrad": _adagrad,
    "ResourceSparseApplyAdagradDA": _adagrad_da,
    "ResourceSparseApplyAdagradV2": _adagrad,
    "ResourceSparseApplyCenteredRMSProp": _centered_rmsprop,
    "ResourceSparseApplyFtrl": _ftrl,
    "ResourceSparseApplyFtrlV2": _ftrl,
    "ResourceSparseApplyKerasMomentum": _keras_momentum,
    "ResourceSparseApplyMomentum": _momentum,
    "ResourceSparseApplyProximalAdagrad": _proximal_adagrad,
    "ResourceSparseApplyProximalGradientDescent": _proximal_descent,
    "ResourceSparseApplyRMSProp": _rmsprop,
}
