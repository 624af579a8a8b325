"""A determinant leaves the range of floats long before its log or its root does."""

import math
from fractions import Fraction

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.provenance import is_float
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import bounded, postorder, walk
from graphfix.passes.gradients.algebra.powers import POWERS, power_of
from graphfix.passes.gradients.backward.edits import FORMULAS
from graphfix.passes.gradients.backward.promises import CHOSEN, FINITE, RESTATED
from graphfix.passes.gradients.backward.region import Region, Written, copy_op, is_formula, is_plain
from graphfix.passes.gradients.backward.restating import restate
from graphfix.passes.gradients.overflow.digits import with_digits_of

_DETERMINANT = "MatrixDeterminant"
_FAULT = "This determinant can overflow or underflow, where its log or root is finite."
_ADVICE = "Use tf.linalg.slogdet or tf.linalg.logdet."


def _factors(facts: Facts, node: Node) -> list[tuple[Value, Fraction]]:
    """The operands that the size of the op's result is a product of, each with its power."""
    if node.op in ("Abs", "Identity", "Mul", "Neg"):
        return [(operand, Fraction(1)) for operand in node.inputs]
    if node.op in ("Div", "RealDiv"):
        return [(node.inputs[0], Fraction(1)), (node.inputs[1], Fraction(-1))]
    power = power_of(facts, node) if node.op == "Pow" or node.op in POWERS else None
    return [(node.inputs[0], Fraction(power))] if power else []


@rule(
    "log-determinant", on={"Log", *kinds.ROOTS, "Pow"}, promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS,
    users_first=True,
)  # fmt: skip
def log_determinant(node: Node, context: Context) -> Outcome | None:
    """Take the log or a root of a determinant, or of a product that holds one, from the log of its size."""
    facts, result = context.facts, node.output
    is_log, own = node.op == "Log", _factors(context.facts, node)
    if _DETERMINANT not in facts[_ops] or not result.dtype.is_floating:  # type: ignore[union-attr]
        return None
    if not (is_log or (own and abs(own[0][1]) < 1)) or not is_formula(facts, node):
        return None

    def operands(value: Value) -> list[Value]:
        return [operand for operand, _ in _factors(facts, value.node)] if is_plain(value.node) else []

    start = node.inputs[0] if is_log else result
    list(bounded(walk([start], operands)))
    on_the_way: set[Value] = set()
    for value in postorder([start], operands):
        is_real = value.op == _DETERMINANT and is_plain(value.node) and is_float(value)
        if is_real or not on_the_way.isdisjoint(operands(value)):
            on_the_way.add(value)
    if not on_the_way:
        return None
    region = Region(facts, result, on_the_way.__contains__)

    def build(written: Written) -> tf.Tensor:
        """Each value is `rest * exp(log)`."""
        rests: dict[Value, tf.Tensor] = {}
        logs: dict[Value, tf.Tensor] = {}
        with tf.name_scope(RESTATED):
            for value in (each.output for each in region.nodes if each.output in on_the_way):
                if value.op == _DETERMINANT:
                    rests[value], logs[value] = _split(written(value.node.inputs[0]))
                else:
                    inputs = [rests[x] if x in rests else written(x) for x in value.node.inputs]
                    rests[value] = copy_op(value.node, inputs)[0]
                    parts = [logs[x] * float(power) for x, power in _factors(facts, value.node) if x in logs]
                    logs[value] = sum(parts[1:], parts[0])
            if is_log:  # after the root of a negative determinant, the gradient through the log must be NaN too
                with tf.name_scope(FINITE):
                    one = tf.stop_gradient(tf.where(tf.math.is_nan(rests[start]), rests[start], 1))
                return logs[start] * one + tf.math.log(rests[start])
            with tf.name_scope(FINITE):
                old = written.again(lambda _, tensor: tf.stop_gradient(tensor))(result)
            return with_digits_of(old, rests[start] * tf.exp(logs[start]), keeps_digits=True, is_log=False)

    restate(context, region, build, _FAULT, _ADVICE)
    return Repaired(f"{_FAULT} Where it does, that is now computed from the log of its size.")


def _split(matrix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A determinant as `rest * exp(log)`. One that is 0, or whose fourth power is in range, stays as it is."""
    with tf.name_scope(FINITE):
        sign, size = map(tf.stop_gradient, tf.linalg.slogdet(tf.stop_gradient(matrix)))
        limit, entries = math.log(matrix.dtype.max) / 4, tf.reduce_max(tf.abs(tf.stop_gradient(matrix)), [-2, -1])
        # With extreme entries, the derivatives would underflow quietly on their way.
        is_far = tf.math.is_finite(size) & (tf.abs(size) > limit) & (tf.abs(tf.math.log(entries)) < limit)
        identity = tf.eye(tf.shape(matrix)[-1], dtype=matrix.dtype)
        with tf.name_scope(CHOSEN):
            near = tf.where(is_far[..., None, None], identity, matrix)
            far = tf.where(is_far[..., None, None], matrix, identity)
        # slogdet's own gradient drops small singular values. This term is 0, and has the right derivatives.
        fixed = tf.stop_gradient(far)
        ratio = identity + tf.stop_gradient(tf.linalg.inv(fixed)) @ (far - fixed)
        root = tf.linalg.cholesky(tf.matmul(ratio, ratio, transpose_a=True))
        log = tf.where(is_far, size, tf.zeros_like(size)) + tf.reduce_sum(tf.math.log(tf.linalg.diag_part(root)), -1)
    return tf.linalg.det(near) * tf.where(is_far, sign, tf.ones_like(sign)), log


def _ops(facts: Facts) -> set[str]:
    return {node.op for graph in facts.module.graphs() for node in graph.nodes.values()}
