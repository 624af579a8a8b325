"""Writes the ops that a repair added in more common ones, so that a model goes wherever it went before its repair.

Two kinds of op would stop it. A repair that prepares for a later gradient may use ops of differentiation, which TFLite
does not have. And a file from an old release of TensorFlow may have to run there, without the ops that came later.
"""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.effects import is_variable_write
from graphfix._analysis.kernels import Target, target_of
from graphfix._analysis.slicing import slice_masks
from graphfix._engine.rules import FINAL, Context, Outcome, Promise, Restructured, Stage, rule
from graphfix._ir.edit import is_emitted
from graphfix._ir.graph import Graph, Node


def _strided_slice_grad(node: Node, shape: tf.Tensor, *rest: tf.Tensor) -> list[tf.Tensor]:
    """Slice an array of positions in the same way, to learn where each element came from."""
    *bounds, sliced = rest
    size = tf.reduce_prod(shape)
    positions = tf.strided_slice(tf.reshape(tf.range(size), shape), *bounds, **slice_masks(node))
    return [tf.reshape(tf.scatter_nd(tf.reshape(positions, [-1, 1]), tf.reshape(sliced, [-1]), [size]), shape)]


def _broadcast_gradient_args(node: Node, *shapes: tf.Tensor) -> list[tf.Tensor]:
    """The axes of size 1. Summing over one that was not stretched changes nothing."""
    rank = tf.maximum(*map(tf.size, shapes))
    padded = (tf.pad(shape, [[rank - tf.size(shape), 0]], constant_values=1) for shape in shapes)
    return [tf.cast(tf.reshape(tf.where(tf.equal(shape, 1)), [-1]), shape.dtype) for shape in padded]


def _concat_offset(node: Node, axis: tf.Tensor, *shapes: tf.Tensor) -> list[tf.Tensor]:
    rank = tf.size(shapes[0])
    along = tf.cast(tf.equal(tf.range(rank), axis % rank), shapes[0].dtype)
    return [sum(shapes[:index], 0 * along) * along for index in range(len(shapes))]


def _dynamic_stitch(node: Node, *inputs: tf.Tensor) -> list[tf.Tensor]:
    indices, parts = inputs[: len(inputs) // 2], inputs[len(inputs) // 2 :]
    columns = [tf.reshape(index, [-1, 1]) for index in indices]
    row = tf.shape(parts[0])[tf.rank(indices[0]) :]
    result = tf.zeros(tf.concat([[tf.reduce_max(tf.concat(columns, 0)) + 1], row], 0), parts[0].dtype)
    for column, part in zip(columns, parts):
        result = tf.tensor_scatter_nd_update(result, column, tf.reshape(part, tf.concat([[tf.size(column)], row], 0)))
    return [result]


def _invert_permutation(node: Node, order: tf.Tensor) -> list[tf.Tensor]:
    size = tf.size(order, order.dtype)
    return [tf.scatter_nd(tf.expand_dims(order, 1), tf.range(size), [size])]


_GRADIENT_OPS: dict[str, Callable[..., Sequence[tf.Tensor]]] = {
    "BroadcastGradientArgs": _broadcast_gradient_args,
    "ConcatOffset": _concat_offset,
    "DynamicStitch": _dynamic_stitch,
    "InvertPermutation": _invert_permutation,
    "ReluGrad": lambda node, upstream, x: [tf.compat.v1.where(x > 0, upstream, tf.zeros_like(upstream))],
    "ShapeN": lambda node, *inputs: [tf.shape(x, node.output.dtype) for x in inputs],
    "StridedSliceGrad": _strided_slice_grad,
}


def _stretched(x: tf.Tensor, shape: tf.Tensor) -> tf.Tensor:
    if x.shape.rank == 0:
        return tf.fill(shape, x)
    own = tf.concat([tf.ones([tf.size(shape) - tf.rank(x)], shape.dtype), tf.shape(x, shape.dtype)], 0)
    return tf.tile(tf.reshape(x, own), shape // tf.maximum(own, 1))


def _where(*operands: tf.Tensor) -> tf.Tensor:
    """`tf.where` in terms of the old Select, which does not broadcast."""
    if not all(x.shape.is_fully_defined() for x in operands):
        shape = functools.reduce(tf.broadcast_dynamic_shape, map(tf.shape, operands))
        return tf.compat.v1.where(*(_stretched(x, shape) for x in operands))
    full = functools.reduce(tf.broadcast_static_shape, (x.shape for x in operands))
    shape = tf.constant(full.as_list(), tf.int32)
    return tf.compat.v1.where(*(x if x.shape == full else _stretched(x, shape) for x in operands))


def _mul_no_nan(node: Node, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    """A finite `x` is kept where `y` is 0, because it is the gradient of `y`."""
    return [_where(tf.equal(y, 0) & ~tf.math.is_finite(tf.abs(x)), tf.zeros_like(x), x) * y]


def _div_no_nan(node: Node, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    zero = tf.equal(y, 0)
    return [_where(zero, tf.zeros_like(x), x) / _where(zero, tf.ones_like(y), y)]


def _zero_at_zero(factor: Callable[[tf.Tensor], tf.Tensor], node: Node, x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
    lost = tf.equal(x, 0) & ~tf.math.is_finite(tf.abs(factor(y)))
    return [x * factor(_where(lost, tf.ones_like(y), y))]


# A GraphDef states the version of its format, and not the release. These are the versions of TensorFlow 1.14 and 2.3.
_OF_1_14, _OF_2_3 = 38, 440
_LATE_OPS: dict[str, tuple[int, Callable[..., Sequence[tf.Tensor]]]] = {
    "AddV2": (_OF_1_14, lambda node, x, y: [tf.raw_ops.Add(x=x, y=y)]),
    "BroadcastTo": (_OF_1_14, lambda node, x, shape: [_stretched(x, shape)]),
    "DivNoNan": (_OF_1_14, _div_no_nan),
    "EnsureShape": (_OF_1_14, lambda node, x: [tf.identity(x)]),
    "MulNoNan": (_OF_1_14, _mul_no_nan),
    "SelectV2": (_OF_1_14, lambda node, *operands: [_where(*operands)]),
    "Xdivy": (_OF_1_14, functools.partial(_zero_at_zero, tf.math.reciprocal)),
    "Xlog1py": (_OF_2_3, functools.partial(_zero_at_zero, tf.math.log1p)),
    "Xlogy": (_OF_1_14, functools.partial(_zero_at_zero, tf.math.log)),
}
_FORMULAS = _GRADIENT_OPS | {op: formula for op, (_, formula) in _LATE_OPS.items()}


def _is_too_new(node: Node, context: Context) -> bool:
    if not context.options.offline or node.op not in _LATE_OPS:
        return False
    return 0 < node.graph.module.main.proto.versions.producer < _LATE_OPS[node.op][0]


def _training_graphs(facts: Facts) -> set[Graph]:
    """Those that train or have gradient ops of their own. They do not convert anyway, and the formulas are slower."""

    def trains(node: Node) -> bool:
        return is_variable_write(node) or (node.op.endswith(("Grad", "GradientArgs")) and not is_emitted(node))

    found: set[Graph] = set()
    for graph in facts.module.graphs():
        callers = {site.graph for site in facts.sites.of(graph)}
        is_their_branch = bool(callers) and callers <= found and all(map(is_emitted, facts.sites.of(graph)))
        if is_their_branch or any(map(trains, graph.nodes.values())):
            found.add(graph)
    return found


@rule("portable-ops", on=_FORMULAS, promise=Promise.SAME_VALUES, stage=Stage.TARGET)
def portable_ops(node: Node, context: Context) -> Outcome | None:
    """Write the ops that a repair added in others, where TFLite or the release that wrote a file lacks them."""
    facts = context.facts
    if not is_emitted(node) or target_of(node, facts, context.options) is Target.XLA:
        return None  # XLA has these ops, and needs the axes of a sum to be constant
    if not (_is_too_new(node, context) or (node.op in _GRADIENT_OPS and node.graph not in facts[_training_graphs])):
        return None

    def build(*inputs: tf.Tensor) -> Sequence[tf.Tensor]:
        with tf.name_scope(FINAL):
            return _FORMULAS[node.op](node, *inputs)

    for old, new in zip(node.outputs, context.edit.emit(build, *node.inputs)):
        context.edit.replace(old, new)
    return Restructured()
