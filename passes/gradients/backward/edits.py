"""What the gradient rules share: gates for forward graphs, and patches for backward ones."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix._analysis.provenance import SCOPE
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Node, Value
from graphfix._tf import private
from graphfix.passes.gradients.backward.gates import ALARM
from graphfix.passes.gradients.backward.promises import NONZERO, RESTATED

FORMULAS = "formulas"  # the group of the rules that restate a value


def number(value: float, like: tf.Tensor) -> tf.Tensor:
    return tf.constant(value, like.dtype)


def is_zero(x: tf.Tensor) -> tf.Tensor:
    return tf.equal(x, number(0, x))


def block(x: tf.Tensor, drop: tf.Tensor) -> tf.Tensor:
    """The value of x, with no gradient at `drop`. It is selected, not multiplied, so a NaN stops too."""
    return tf.where(drop, tf.stop_gradient(x), x)


def infinite_at(divisor: tf.Tensor, origin: tf.Tensor) -> tf.Tensor:
    """A divisor that gives 0 at the origin, where it gave 0 / 0. A NaN dividend still gives NaN."""
    return tf.where(origin, number(float("inf"), divisor), divisor)


def promised_infinity(like: tf.Tensor) -> tf.Tensor:
    """An infinity that does no harm where it is used. After a plain constant, other rules would guard every op."""
    with tf.name_scope(RESTATED), tf.name_scope(NONZERO):
        return tf.math.rsqrt(number(0, like))


def add_alarm(x: tf.Tensor, weight: tf.Tensor, dropped: tf.Tensor, tangent: tf.Tensor | None = None) -> tf.Tensor:
    """The value of x, with an infinite derivative by a weight that is 0 and has `dropped` a singular term.

    A `tangent` is 0, and varies with what made that term. Only the mixed derivative by both is then infinite.
    """
    with tf.name_scope(RESTATED), tf.name_scope(ALARM):
        alarm = tf.math.multiply_no_nan(promised_infinity(x), tf.where(dropped, weight, number(0, weight)))
        return x + (alarm if tangent is None else tf.math.multiply_no_nan(alarm, tangent))


def emit_backward(edit: Edit, like: Node, build: Callable[..., Any], *args: Any) -> Any:
    """Add ops to a backward pass, beside one of its ops."""
    return edit.emit(_in_backward_scope, build, *args, like=like)


def _in_backward_scope(build: Callable[..., Any], *tensors: Any) -> Any:
    with tf.name_scope(SCOPE):
        return build(*tensors)


def patch(edit: Edit, node: Node, position: int, build: Callable[..., tf.Tensor], *others: Value) -> None:
    """Pass one input of a backward op through `build`."""
    edit.set_input(node, position, emit_backward(edit, node, build, node.inputs[position], *others))


def pull_back(function: Callable[..., tf.Tensor], inputs: list[tf.Tensor], wanted: tf.Tensor) -> list[tf.Tensor]:
    """For each input of a linear function, which of its elements bear on the wanted elements of the output."""
    inputs = [tf.identity(x) for x in inputs]
    output = function(*inputs)
    weights = tf.cast(wanted, output.dtype)
    found = tf.gradients(output * weights, inputs, unconnected_gradients="zero")  # a padding value gets none
    return [tf.not_equal(tf.convert_to_tensor(gradient), 0) for gradient in found]


def in_float32(node: Node) -> Callable[..., tf.Tensor]:
    """The node's op, for float32 in place of its own floating type, in which counts could overflow."""
    attrs = {name: attr for name, attr in node.attrs.items() if not name.startswith("_")}
    for name in attrs.keys() & {"T", "Tparams", "Ta", "Tb", "Tout"}:
        attrs[name] = type(attrs[name])(type=tf.float32.as_datatype_enum)

    def apply(*inputs: tf.Tensor) -> tf.Tensor:
        graph = tf.compat.v1.get_default_graph()
        return private.create_op(graph)(node.op, list(inputs), [tf.float32], attrs=attrs).outputs[0]

    return apply


def ones32(x: tf.Tensor) -> tf.Tensor:
    return tf.ones_like(x, tf.float32)
