"""Recognises an op that turns overflowed squares into a finite number, and builds the run-time test for that."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.links import sources
from graphfix._analysis.provenance import Provenance, is_float
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import may_find, walk, within_reach
from graphfix.passes.gradients.backward.edits import number
from graphfix.passes.gradients.backward.promises import is_restated
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges

_GUARDS = kinds.ADDS | kinds.SELECTS | {"Identity", "Maximum"}
_KEEP_INFINITY = _GUARDS | kinds.LINEAR | kinds.MOVES | kinds.SUMS | kinds.CLAMPS | kinds.WINDOWS
_KEEP_INFINITY |= {"Abs", "Cast", "Mul"}


class _Measured(NamedTuple):
    total: Value | None  # the sum of squares, if it can be read
    vectors: list[Value]  # what is squared


def hides_overflow(facts: Facts, node: Node) -> bool:
    """Whether the op is a root of squares or a division by them, in the user's forward pass."""
    if _is_fused_norm(node):
        is_candidate = node.inputs[0].dtype != tf.float16  # which it squares in float32
    else:
        operand = _shrunk(facts, node)
        is_candidate = node.op == "EuclideanNorm" or (operand is not None and _holds_squares(facts, operand))
    is_real = is_candidate and tf.as_dtype(node.outputs[0].dtype).is_floating
    return is_real and not is_restated(node) and not facts[Provenance].is_backward(node)


def emit_overflow_test(edit: Edit, facts: Facts, node: Node) -> Value:
    """A scalar that is true if the squares overflowed. An infinity that came in, as padding may, is no overflow."""
    total, vectors = _measured(facts, node)
    if total is None:
        return edit.emit(_has_large, *vectors, like=node)
    ranges = facts[Ranges]
    return edit.emit(_overflowed, total, *(x for x in vectors if ranges(x).inf or ranges(x).raw), like=node, share=True)


def _is_fused_norm(node: Node) -> bool:
    return node.op.startswith("FusedBatchNorm") and "Grad" not in node.op and node.attr("is_training", True)


def _shrunk(facts: Facts, node: Node) -> Value | None:
    """The operand that may be infinite while the true result is finite."""
    if node.op in kinds.DIVISIONS or node.op == "DivNoNan":
        return node.inputs[1]
    if node.op == "Pow":
        return node.inputs[0] if facts[Ranges](node.inputs[1]).low < 1 else None
    return node.inputs[0] if node.op in kinds.RECIPROCALS or node.op in ("Sqrt", "Rsqrt") else None


def _holds_squares(facts: Facts, total: Value) -> bool:
    forms = facts[NormForms]

    def is_square(value: Value) -> bool:
        return forms(value).degree > 1 or any(degree > 1 for _, degree in forms(value).bases)

    def terms(value: Value) -> Iterator[Value]:
        found = value.node.inputs if value.op in _KEEP_INFINITY else sources(facts, value)
        return (x for x in found if not forms.is_fixed(x) and not is_restated(x.node))

    return not forms.is_fixed(total) and may_find(is_square, walk([total], terms))


def _measured(facts: Facts, node: Node) -> _Measured:
    if node.op == "EuclideanNorm":
        return _Measured(node.output, node.inputs[:1])
    if (operand := _shrunk(facts, node)) is None:  # TFLite converts a fused norm only while nothing reads its moments
        return _Measured(node.outputs[2] if any(x.uses for x in node.outputs[1:]) else None, node.inputs[:1])

    def under_guard(value: Value) -> list[Value]:
        """A guard may add or select an infinity on purpose, as on the diagonal of pairwise distances."""
        squares = [x for x in value.node.inputs if _holds_squares(facts, x)] if value.op in _GUARDS else []
        return squares if len(squares) == 1 else []

    *_, total = walk([operand], under_guard)
    return _Measured(total, _vectors_in(facts, total))


def _vectors_in(facts: Facts, total: Value) -> list[Value]:
    forms, bases = facts[NormForms], set[Value]()

    def parts(value: Value) -> list[Value]:
        own = [base for base, _ in forms(value).bases]
        bases.update(x for base in own for x in (base.node.inputs if base.op == "SquaredDifference" else [base]))
        return value.node.inputs if value not in bases and (own or value.op in _KEEP_INFINITY) else []

    return [value for value in within_reach(walk([total], parts)) if value in bases and is_float(value)]


def _overflowed(total: tf.Tensor, *vectors: tf.Tensor) -> tf.Tensor:
    if not vectors:
        return _has_infinity(total)
    came_in = functools.reduce(operator.or_, (_has_infinity(tf.abs(x)) for x in vectors))
    return _has_infinity(total) & (~came_in | _has_large(*vectors))


def _has_infinity(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(tf.equal(x, number(math.inf, x)))


def _has_large(*vectors: tf.Tensor) -> tf.Tensor:
    """Whether a finite element is so large that the product of two squares would overflow."""
    sizes = [tf.abs(x) for x in vectors]
    large = (tf.reduce_any((x > float(x.dtype.max) ** 0.25) & (x < math.inf)) for x in sizes)
    return functools.reduce(operator.or_, large)
