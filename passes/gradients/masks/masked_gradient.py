"""In a gradient that is already in the graph, a value that the loss leaves out adds nothing."""

import functools
import math
import operator
from dataclasses import replace

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.gradient_formulas import Y
from graphfix._analysis.provenance import Provenance, Step
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Restructured, rule
from graphfix._ir.calls import bodies
from graphfix._ir.graph import Node
from graphfix._ir.ops import CALLS
from graphfix._source import as_written
from graphfix.passes.gradients.backward.across_calls import can_inline, inline_all, nodes_of
from graphfix.passes.gradients.backward.edits import (
    add_alarm,
    emit_backward,
    in_float32,
    is_zero,
    number,
    ones32,
    patch,
    pull_back,
)
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.masks.cotangents import Cotangents, Infinity, has_true_zeros
from graphfix.passes.gradients.masks.selects import Zeros
from graphfix.passes.gradients.masks.shadows import Shadows, slope_of
from graphfix.passes.gradients.ranges.growth import may_share_an_overflow
from graphfix.passes.gradients.ranges.ingredients import Ingredients
from graphfix.passes.gradients.ranges.intervals import Range
from graphfix.passes.gradients.ranges.ranges import Ranges, is_steep
from graphfix.passes.gradients.ranges.real_zeros import Part, Query, Supports
from graphfix.passes.gradients.ranges.squares import Squares, or_overflowed

_DIVIDING = frozenset({"RealDiv", "Div", "SqrtGrad"})


@rule(
    "masked-gradient",
    on={"Mul", *_DIVIDING, *kinds.FUSED_GRADIENTS, *kinds.CONTRACTIONS} - {"LeakyReluGrad"},  # its slope is finite
    promise=Promise.KEEPS_FINITE_VALUES,
)
def masked_gradient(node: Node, context: Context) -> Outcome | None:
    """Keep a value that does not reach the loss out of the gradient, even where it or its slope is not finite."""
    facts = context.facts
    step = facts[Provenance].step(node) if len(node.inputs) == 2 and facts[Provenance].is_backward(node) else None
    if step is None or not facts[Reach].is_used(node) or not node.output.dtype.is_floating:  # type: ignore[union-attr]
        return None
    if any(map(facts[Provenance].is_guard, node.inputs)):
        return None
    in_doubt = facts[Cotangents](step.gradient).crossed_a_call and _slope(node, facts[Ranges](step.factor)).nonfinite
    if in_doubt and inline_all(facts[_blurring_calls], context):
        return Restructured()
    if node.op in kinds.CONTRACTIONS:
        repaired = _drop_rows(step, context)
    else:
        repaired = _absorb_gradient(step, context) | _absorb_slope(step, context)
    if not repaired:
        return None
    message = f"The gradient of this {as_written(step.forward.op)} could be zero times infinity or NaN, where a value"
    return Repaired(f"{message} does not reach the loss. Such a product is now 0.", at=step.forward)


def _blurring_calls(facts: Facts) -> list[Node]:
    """The calls across which a mask's zeros cannot be told from others."""

    def blurs(call: Node) -> bool:
        crossing = (*call.outputs, *(argument.output for argument in bodies(call)[0].args))
        return any(facts[Cotangents](value).crossed_a_call for value in crossing)

    return [call for call in nodes_of(facts, CALLS) if can_inline(facts, call) and blurs(call)]


def _absorb_slope(step: Step, context: Context) -> bool:
    """Cancel a slope that is not finite, where the gradient that it multiplies is zero for a reason."""
    edit, facts, node, position = context.edit, context.facts, step.node, step.position
    cotangents, ranges = facts[Cotangents], facts[Ranges]
    if node.op == "Mul" and cotangents(step.factor).zeros > cotangents(step.gradient).zeros:
        position = 1 - position  # at second order, the slope may be a gradient with zeros of its own
    gradient, factor = node.inputs[position], node.inputs[1 - position]
    cotangent, slope = cotangents(gradient), _slope(node, ranges(factor))
    if step.forward.op in kinds.SPECIAL:
        slope = replace(slope, inf=True, nan=True)
    is_data = slope.raw and cotangent.zeros == Zeros.MASKED and not cotangent.passed_a_matmul
    if (
        is_data
        and node.op == "Mul"
        and not (slope.nonfinite or cotangent.weighted or cotangent.may_have_accidental_zeros)
    ):
        # Every zero of this gradient comes from a mask, so one op does all that is needed.
        edit.replace(node.output, emit_backward(edit, node, tf.math.multiply_no_nan, factor, gradient))
        return True
    masked = facts[Shadows].of(edit, gradient, weights=False) if slope.nonfinite or is_data else None
    # A factor that vanishes with a pole is no weight for it: tanh(r) / r is 1 at 0.
    is_related = facts[Ingredients].has_any(step.forward.output, cotangent.weights)
    by_weight = slope.inf and cotangent.weighted and (not is_related or is_steep(ranges, step.forward))
    weighted = facts[Shadows].of(edit, gradient, weights=True) if by_weight else None
    # x ** 0 is flat. Its gradient is 0 * x ** -1, and the factor of 0 is the exponent.
    exponent = step.bound.get(Y) if step.forward.op == "Pow" and slope.inf else None
    exponent = exponent if exponent is not None and ranges(exponent).zero else None
    reasons = [reason for reason in (weighted or masked, exponent) if reason is not None]
    if not reasons:
        return False
    divides = node.op in _DIVIDING
    drops = [emit_backward(edit, node, _drops_infinity, factor, divides, reason) for reason in reasons]
    if masked is not None:
        shared = [step.bound[Y]] if Y in step.bound and may_share_an_overflow(facts, step.forward) else []
        drops.append(emit_backward(edit, node, _drops_nan, factor, masked, *shared))
    edit.set_input(node, 1 - position, emit_backward(edit, node, _cancelled, factor, divides, *drops))
    dropping = weighted or masked
    if dropping is not None and facts[Shadows].varies(dropping) and facts[Reach].is_exposed(node):
        edit.replace(node.output, emit_backward(edit, node, _with_alarm, node.output, factor, divides, dropping))
    return True


def _drops_infinity(factor: tf.Tensor, divides: bool, reason: tf.Tensor) -> tf.Tensor:
    return is_zero(reason) & (is_zero(factor) if divides else tf.math.is_inf(factor))


def _drops_nan(factor: tf.Tensor, shadow: tf.Tensor, shared_divisor: tf.Tensor | None = None) -> tf.Tensor:
    drops = is_zero(shadow) & tf.math.is_nan(factor)
    return drops if shared_divisor is None else drops & ~tf.math.is_inf(shared_divisor)


def _cancelled(factor: tf.Tensor, divides: bool, *drops: tf.Tensor) -> tf.Tensor:
    """A finite slope stays, for the sake of second derivatives. A NaN stays unless a mask drops it."""
    return tf.where(functools.reduce(operator.or_, drops), number(math.inf if divides else 0, factor), factor)


def _with_alarm(product: tf.Tensor, factor: tf.Tensor, divides: bool, shadow: tf.Tensor) -> tf.Tensor:
    singular = is_zero(factor) | tf.math.is_nan(factor) if divides else ~tf.math.is_finite(factor)
    return add_alarm(product, tf.cast(shadow, factor.dtype), singular & is_zero(shadow))


def _absorb_gradient(step: Step, context: Context) -> bool:
    """Cancel an infinite gradient where the slope that it multiplies is zero."""
    node, facts = step.node, context.facts
    infinite = Infinity.NONE if node.op in _DIVIDING else facts[Cotangents](step.gradient).infinite
    if not infinite or (node.op == "Mul" and not facts[Ranges](step.factor).zero):
        return False
    if infinite == Infinity.STRONG and not _is_constant_where_flat(facts, step):
        return False
    if step.forward.op == "Pow" and not _is_as_flat_as_a_square(facts, step.forward):
        return False
    zeros = facts[Supports].real_zeros(context.edit, Query(step.factor, 1, Part.FACTOR)) if node.op == "Mul" else None

    def finite(gradient: tf.Tensor, factor: tf.Tensor) -> tf.Tensor:
        flat = context.edit.tensor(zeros) if zeros else is_zero(slope_of(node, step.position, factor))
        if not zeros and facts[Squares].lie_behind(step.factor):
            flat = ~or_overflowed(~flat)
        return tf.where(flat & tf.math.is_inf(gradient), number(0, gradient), gradient)

    patch(context.edit, node, step.position, finite, step.factor)
    return True


def _is_as_flat_as_a_square(facts: Facts, power: Node) -> bool:
    """A lower power does not cancel the infinite slope of a root: `sqrt(x ** 1.5)` is `x ** 0.75`."""
    exponent = facts[Ranges](power.inputs[1])
    return exponent.low >= 2 or exponent.high <= 1 or not facts[Ranges](power.inputs[0]).zero


def _is_constant_where_flat(facts: Facts, step: Step) -> bool:
    forward = step.forward
    return has_true_zeros(facts, step) and not (forward.op == "Mul" and facts[Ingredients].are_related(*forward.inputs))


def _drop_rows(step: Step, context: Context) -> bool:
    """A matrix product of a gradient with rows that are NaN, and that meet only its zeros."""
    node, facts = step.node, context.facts
    if not facts[Ranges](step.factor).nonfinite or facts[Cotangents](step.gradient).zeros != Zeros.MASKED:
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
