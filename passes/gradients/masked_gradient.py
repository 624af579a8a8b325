"""In a gradient that is already in the graph, zero times anything is zero."""

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.provenance import Provenance, Step
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.edit import replay
from graphfix._ir.graph import Node, Value
from graphfix.passes.gradients.analysis.cotangents import Cotangent, Cotangents, Zeros
from graphfix.passes.gradients.analysis.intervals import Range
from graphfix.passes.gradients.analysis.ranges import Ranges, is_steep
from graphfix.passes.gradients.analysis.reach import Reach
from graphfix.passes.gradients.gradient_edits import (
    emit_backward,
    in_float32,
    is_zero,
    number,
    ones32,
    patch,
    pull_back,
)

_DIVIDING = frozenset({"RealDiv", "Div", "SqrtGrad"})
_GRADS = frozenset(
    f"{op}Grad" for op in ("Rsqrt", "Reciprocal", "Inv", "Sigmoid", "Tanh", "Relu", "Relu6", "Softplus", "Softsign")
)
_HARMLESS = 0.5  # a finite input at which every one of these ops has a finite slope


@rule(
    "masked-gradient",
    on={"Mul", "EluGrad", "SeluGrad", *_DIVIDING, *_GRADS, *kinds.CONTRACTIONS},
    promise=Promise.KEEPS_FINITE_VALUES,
)
def masked_gradient(node: Node, context: Context) -> Outcome | None:
    """Keep a value that does not reach the loss out of the gradient, even where it or its slope is not finite."""
    facts = context.facts
    step = facts[Provenance].step(node) if len(node.inputs) == 2 else None
    if step is None or not facts[Reach].is_used(node) or not node.output.dtype.is_floating:  # type: ignore[union-attr]
        return None
    if any(map(facts[Provenance].is_guard, node.inputs)):
        return None
    if node.op in kinds.CONTRACTIONS:
        repaired = _drop_rows(step, context)
    else:
        cotangents = [facts[Cotangents](operand) for operand in node.inputs]
        repaired = _absorb_gradient(step, context) | _absorb_slope(step, cotangents, context)
    if not repaired:
        return None
    message = f"The gradient of this {step.forward.op} could be zero times infinity or NaN, where a value does not"
    return Repaired(f"{message} reach the loss. Such a product is now 0.", at=step.forward)


def _absorb_slope(step: Step, cotangents: list[Cotangent], context: Context) -> bool:
    """A zero gradient times a slope that is not finite."""
    node, position, ranges = step.node, step.position, context.facts[Ranges]
    if node.op == "Mul" and cotangents[1 - position].zeros > cotangents[position].zeros:
        position = 1 - position  # at second order, the slope may be a gradient with zeros of its own
    gradient, factor = node.inputs[position], node.inputs[1 - position]
    cotangent, slope = cotangents[position], _slope(node, ranges(factor))
    is_data = slope.raw and cotangent.zeros == Zeros.MASKED and not cotangent.mixed
    if cotangent.zeros >= Zeros.DROPPED and (slope.spoilt or is_data):
        _absorb_anything(node, position, cotangent, context)
    elif slope.inf and (cotangent.zeros or (is_steep(ranges, step.forward) and ranges(gradient).zero)):
        patch(context.edit, node, 1 - position, lambda f, g: _unless(is_zero(g) & _is_infinite(node, f), f), gradient)
    else:
        return False
    return True


def _absorb_anything(node: Node, position: int, cotangent: Cotangent, context: Context) -> None:
    edit, gradient, factor = context.edit, node.inputs[position], node.inputs[1 - position]
    witness: Value | None = cotangent.witness
    if witness is not None and (not witness.node.alive or witness.node.graph is not node.graph):
        witness = None
    if node.op == "Mul" and witness is None:
        edit.replace(node.output, emit_backward(edit, node, tf.math.multiply_no_nan, factor, gradient))
        return

    def harmless(f: tf.Tensor, g: tf.Tensor, masked: tf.Tensor) -> tf.Tensor:
        # A finite slope stays, for the sake of second derivatives. So does a NaN that only a clamp or chance zeroed.
        return _unless((is_zero(g) & _is_infinite(node, f)) | (is_zero(masked) & tf.math.is_nan(f)), f)

    patch(edit, node, 1 - position, harmless, gradient, witness or gradient)


def _absorb_gradient(step: Step, context: Context) -> bool:
    """An infinite gradient times a zero slope."""
    node, facts = step.node, context.facts
    if node.op in _DIVIDING or not facts[Cotangents](step.gradient).infinite:
        return False
    if node.op == "Mul" and not facts[Ranges](step.factor).zero:
        return False

    def finite(gradient: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
        slope = factor
        if node.op != "Mul":
            slope = replay(node, [factor, tf.ones_like(factor)][:: 1 if step.position else -1])[0]
        return tf.where(is_zero(slope) & tf.math.is_inf(gradient), number(0, gradient), gradient)

    patch(context.edit, node, step.position, finite, step.factor)
    return True


def _drop_rows(step: Step, context: Context) -> bool:
    """A matrix product of a gradient with rows that are NaN, and that meet only its zeros."""
    node, facts = step.node, context.facts
    if not facts[Ranges](step.factor).spoilt or facts[Cotangents](step.gradient).zeros != Zeros.MASKED:
        return False

    def needed_only(factor: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        met = tf.cast(~is_zero(gradient), tf.float32)
        order = 1 if step.position else -1
        [needed] = pull_back(lambda f: in_float32(node)(*[f, met][::order]), [ones32(factor)], tf.constant(True))
        return tf.where(needed | tf.math.is_finite(factor), factor, number(0, factor))

    patch(context.edit, node, 1 - step.position, needed_only, step.gradient)
    return True


def _slope(node: Node, factor: Range) -> Range:
    return factor.reciprocal() if node.op in _DIVIDING else factor


def _is_infinite(node: Node, factor: tf.Tensor) -> tf.Tensor:
    return is_zero(factor) if node.op in _DIVIDING else tf.math.is_inf(factor)


def _unless(dropped: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
    return tf.where(dropped, number(_HARMLESS, factor), factor)
