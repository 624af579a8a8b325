"""Builds the shadow of a gradient: a tensor of its shape that is 0 exactly where the loss leaves a value out.

A gradient can also be 0 by chance, as that of `sqrt(x) ** 2` is at 0 before it meets the root's infinite slope. Only
a zero that the shadow confirms may cancel such a slope. A shadow starts as ones at the first mask, and repeats the ops
that move, add up and drop the gradient's elements. Where it cannot follow them, as into another function, the
gradient's own zeros stand in for it.
"""

import functools
import operator

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.provenance import Provenance, is_float
from graphfix._ir.edit import Edit, replay
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import postorder
from graphfix.passes.gradients.analysis.cotangents import Cotangents, carriers, has_true_zeros, is_always_zero
from graphfix.passes.gradients.gradient_edits import in_float32, ones32

_REPEATED = kinds.MOVES | kinds.JOINS | kinds.SELECTS | {"Sum", *kinds.ZERO_FILLS}
_ADDING = kinds.ADDS | {"AddN", "Sub"}
_SCALING = kinds.DIVISIONS | {"Cast", "DivNoNan", "Identity", "Mul", "MulNoNan", "Neg"}


class Shadows:
    """The repairs of one backward pass share their shadows, so that each is built once."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._built: dict[tuple[Value, bool], Value | None] = {}

    def of(self, edit: Edit, gradient: Value, weights: bool) -> Value | None:
        """None if nothing is left out. With `weights`, zero weights and clamps leave values out too."""
        cotangents, built = self.facts[Cotangents], self._built

        def is_wanted(value: Value) -> bool:
            if (value, weights) in built and ((shadow := built[value, weights]) is None or shadow.node.alive):
                return False
            return bool(cotangents(value).zeros) or (weights and cotangents(value).weighted)

        for value in postorder(filter(is_wanted, [gradient]), lambda x: filter(is_wanted, self._operands(x.node))):
            given = {x: shadow for x in self._operands(value.node) if (shadow := built.get((x, weights)))}
            built[value, weights] = self._build(edit, value, given, weights)
        return built.get((gradient, weights))

    def _operands(self, node: Node) -> list[Value]:
        return carriers(node) if self._can_follow(node) else []

    def _can_follow(self, node: Node) -> bool:
        known = node.op in _REPEATED or node.op in _ADDING or node.op in _SCALING
        # Once `safe-norm` has changed its divisor, a SqrtGrad no longer matches its forward op.
        scales = node.op == "SqrtGrad" or (node.op.endswith("Grad") and self.facts[Provenance].step(node) is not None)
        return (known or scales) and not any(x.dtype is not None and x.dtype.is_complex for x in node.inputs)

    def _build(self, edit: Edit, value: Value, given: dict[Value, Value], weights: bool) -> Value | None:
        node, step = value.node, self.facts[Provenance].step(value.node)
        if not self._can_follow(node):
            known = self.facts[Cotangents](value)
            return edit.emit(_nonzero, value, like=node) if known.zeros or not known.flattened else None
        if self.facts[Provenance].is_guard(value):
            return given.get(node.inputs[2])
        if node.op in kinds.SELECTS and not weights and not self.facts[Cotangents].made(node):  # that of a clamp
            return next(iter(given.values()), None)
        if node.op in _REPEATED or node.op in _ADDING:
            return self._repeat(edit, node, given)
        by_divisor = node.op == "MulNoNan" or (weights and node.op == "DivNoNan")
        by_divisor = by_divisor and node.inputs[1] not in given
        by_slope = weights and step is not None and has_true_zeros(self.facts, step)
        aligned = len(node.inputs) == 1 or (step is not None and step.forward.op in kinds.ELEMENTWISE)
        if not by_divisor and not by_slope and (not given or (len(given) == 1 and aligned)):
            return next(iter(given.values()), None)

        def product(*factors: tf.Tensor) -> tf.Tensor:
            if by_divisor:
                factors += (_nonzero(edit.tensor(node.inputs[1])),)
            if by_slope and step is not None:
                factors += (_nonzero(slope_of(node, step.position, edit.tensor(step.factor))),)
            found = functools.reduce(operator.mul, factors)
            fits = found.shape.is_fully_defined() and found.shape == value.shape
            return found if fits else tf.broadcast_to(found, tf.shape(edit.tensor(value)))

        return edit.emit(product, *given.values(), like=node)

    def _repeat(self, edit: Edit, node: Node, given: dict[Value, Value]) -> Value | None:
        """The op again, on shadows. An input that has none counts everywhere, unless it is a fill of zeros."""
        floats = [x for x in node.inputs if is_float(x)]
        zeros = [x for x in floats if is_always_zero(self.facts, x)]
        if node.op in _ADDING and not all(x in given or x in zeros for x in floats):
            return None
        if not given and not zeros and node.op not in kinds.ZERO_FILLS:
            return None

        def shadow(x: Value) -> tf.Tensor:
            if x in given or x not in floats:
                return edit.tensor(given.get(x, x))
            return tf.zeros_like(edit.tensor(x), tf.float32) if x in zeros else ones32(edit.tensor(x))

        def repeated() -> tf.Tensor:
            inputs = map(shadow, node.inputs)
            return functools.reduce(tf.maximum, inputs) if node.op in _ADDING else in_float32(node)(*inputs)

        return edit.emit(repeated, like=node)


def slope_of(node: Node, position: int, factor: tf.Tensor) -> tf.Tensor:
    """What a backward op of two inputs multiplies the gradient by, which is its input at `position`."""
    return factor if node.op == "Mul" else replay(node, [factor, tf.ones_like(factor)][:: 1 if position else -1])[0]


def _nonzero(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.not_equal(x, 0), tf.float32)
