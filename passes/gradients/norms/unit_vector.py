"""A vector over its own norm is zero at the origin, and so is its gradient, unless the whole formula has a limit."""

import math

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.provenance import Provenance
from graphfix._analysis.slicing import is_reshape
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Restructured, Warned, rule
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import descendants, walk
from graphfix.passes.gradients.backward.edits import FORMULAS, infinite_at, is_zero, number, patch, promised_infinity
from graphfix.passes.gradients.backward.fallbacks import has_fallback
from graphfix.passes.gradients.backward.promises import NONZERO
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.masks.selects import is_safe_divisor
from graphfix.passes.gradients.norms.neighbourhood import Neighbourhood
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges
from graphfix.passes.gradients.ranges.real_zeros import Handover, Query, Supports, clear_the_way
from graphfix.passes.gradients.ranges.underflow import Underflows

_MESSAGE = "Dividing a zero vector by its norm gave NaN. It now gives 0, with gradient 0; no epsilon was added."


@rule("unit-vector", on=kinds.DIVISIONS, promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def unit_vector(node: Node, context: Context) -> Outcome | None:
    """Make `x / norm(x)` zero at the origin, and likewise a cosine and a standard score."""
    edit, facts = context.edit, context.facts
    numerator, norm = node.inputs
    origin = _origin(facts, node, [numerator], norm, 1)
    if origin is None:
        return None
    if origin.is_only_measured(node.output):
        return None
    if origin.cancelling_factor(node.output, numerator):
        return warn_of_limit(origin, node.output)
    provenance, steps, query = facts[Provenance], facts[Reach].steps(node), Query(norm, 0)
    if clear_the_way(context, [query], node, (step.node for step in steps)):
        return Restructured()
    zeros = edit.emit(_both_zero, facts[Supports].real_zeros(edit, query), numerator)
    divisor, handover = _safe_divisor(context, norm, zeros), Handover(context, zeros, node)
    for step in steps:
        for divider in (step.node, *step.parts):
            for part in (divider, *(later.node for later in provenance.steps(divider))):
                if part.op not in kinds.DIVISIONS or provenance.origin(part.inputs[1]) is not provenance.origin(norm):
                    continue
                if part.graph is node.graph:
                    edit.set_input(part, 1, divisor)
                elif (there := handover.to(part)) is not None:
                    patch(edit, part, 1, infinite_at, there)
    edit.set_input(node, 1, divisor)
    return Repaired(_MESSAGE)


def _both_zero(origin: tf.Tensor, numerator: tf.Tensor) -> tf.Tensor:
    """Only 0 / 0 changes. Anything else over 0 is really infinite."""
    return origin & is_zero(numerator)


def _safe_divisor(context: Context, norm: Value, origin: Value) -> Value:
    """The norm, with infinity at the origin. Unless it may underflow, nothing that it divides becomes infinite."""
    may_underflow = context.facts[Underflows](norm).exponential
    return context.edit.emit(infinite_at if may_underflow else _promised_nonzero, norm, origin)


def _promised_nonzero(norm: tf.Tensor, origin: tf.Tensor) -> tf.Tensor:
    with tf.name_scope(NONZERO):
        return tf.where(origin, promised_infinity(norm), norm)


@rule(
    "inverse-norm",
    on={"Rsqrt", "Pow", *kinds.RECIPROCALS, *kinds.DIVISIONS},
    promise=Promise.KEEPS_FINITE_VALUES,
    group=FORMULAS,
)
def inverse_norm(node: Node, context: Context) -> Outcome | None:
    """Make `x * rsqrt(sum(x * x))` and `x * (1 / norm(x))` zero at the origin."""
    edit, facts = context.edit, context.facts
    position = int(node.op in kinds.DIVISIONS)
    power = facts[Ranges](node.inputs[1]) if node.op == "Pow" else None
    if (power is not None and not power.low == power.high < 0) or (position and facts[Ranges](node.inputs[0]).zero):
        return None
    exponent = -power.low if power is not None else 0.5 if node.op == "Rsqrt" else 1
    products = _products(facts, node.output) if facts[Ranges](node.inputs[position]).zero else []
    origin = _origin(facts, node, [x for _, x in products], node.inputs[position], exponent) if products else None
    if origin is None:
        return None
    for product, numerator in products:
        if origin.is_only_measured(product):
            return None
        if origin.cancelling_factor(product, numerator):
            return warn_of_limit(origin, product)
    norm, steps = node.inputs[position], facts[Provenance].steps(node)
    if clear_the_way(context, [Query(norm, 0)], node, (step.node for step in steps)):
        return Restructured()

    def unless_hiding(zeros: tf.Tensor) -> tf.Tensor:
        # Where a number that is not zero meets the inverse of a real zero, the product is really infinite.
        inverse = tf.where(zeros, number(math.inf, edit.tensor(norm)), number(0, edit.tensor(norm)))
        if position:
            inverse *= tf.ones_like(edit.tensor(node.inputs[0]))
        lost = [edit.replay_path(_path_to(product, node.output), inverse) for product, _ in products]
        return zeros & ~tf.reduce_any([tf.reduce_any(tf.math.is_inf(product)) for product in lost])

    zeros = edit.emit(unless_hiding, facts[Supports].real_zeros(edit, Query(norm, 0)))
    handover = Handover(context, zeros, node)
    for step in steps:  # the steps that use the op's output get the new one
        for part in step.parts:
            if (part.op in kinds.DIVISIONS or part.op == "Pow") and (there := handover.to(part)) is not None:
                patch(edit, part, int(part.op != "Pow"), infinite_at, there)
    edit.set_input(node, position, _safe_divisor(context, norm, zeros))
    return Repaired(_MESSAGE)


def _products(facts: Facts, inverse: Value) -> list[tuple[Value, Value]]:
    """Each product of the value, with its other factor. Empty if the forward pass has any other use for it."""
    found = []
    for value in descendants([inverse], _only_copies):
        for user, index in value.uses:
            if facts[Provenance].is_backward(user) or user.op in ("Shape", "OptionalFromValue", "TensorListPushBack"):
                continue
            if user.op == "Mul":
                found.append((user.output, user.inputs[1 - index]))
            elif not _only_copies(user) and (user is not user.graph.sink or user.graph is user.graph.module.main):
                return []
    return found


def _only_copies(node: Node) -> bool:
    return node.op in kinds.COPIES or is_reshape(node)


def _path_to(product: Value, inverse: Value) -> list[Value]:
    """The values from an inverse norm, through its copies, to a product that it is a factor of."""
    chains = (list(walk([x], lambda y: y.node.inputs[:1] if _only_copies(y.node) else ())) for x in product.node.inputs)
    return [*next(chain for chain in chains if inverse in chain)[::-1], product]


def _origin(facts: Facts, node: Node, numerators: list[Value], norm: Value, exponent: float) -> Neighbourhood | None:
    """The origin of a vector, if each numerator over `norm ** exponent` is that vector over its own norm."""
    if not node.output.dtype or not node.output.dtype.is_floating or facts[Provenance].is_backward(node):
        return None
    if not facts[Ranges](norm).zero or is_safe_divisor(facts, norm):
        return None
    bases = facts[NormForms](norm).bases
    if not bases or any(degree * exponent > 1.001 for _, degree in bases):
        return None
    if any(
        facts[NormForms](base).bases and base.op != "SquaredDifference" and base.shape == norm.shape
        for base, _ in bases
    ):
        return None  # a single number that is never negative has the direction 1
    origin = Neighbourhood(facts, (base for base, _ in bases))
    if not all(origin.is_own_norm(numerator, norm, exponent) for numerator in numerators):
        return None
    return origin if facts[Reach].is_model_code(node) and not has_fallback(facts, node.output) else None


def warn_of_limit(origin: Neighbourhood, direction: Value) -> Warned | None:
    if origin.is_handled(direction):
        return None
    return Warned(
        "The direction of a zero vector is not defined, and it is multiplied here by a factor that vanishes with the "
        "vector's norm. The product may have a slope there that is not 0, so the NaN was left.",
        "Cancel the norm by hand, or select the first terms of the formula's series for a small norm with tf.where.",
    )
