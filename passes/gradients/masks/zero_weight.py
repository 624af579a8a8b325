"""A zero weight times a value that an op made infinite is zero."""

import math

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.equality import same
from graphfix._analysis.provenance import Provenance, is_float
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.calls import bodies
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import ancestors, bounded, finds, walk
from graphfix.passes.gradients.backward.edits import FORMULAS, block, emit_backward, is_zero, number
from graphfix.passes.gradients.backward.fallbacks import has_fallback
from graphfix.passes.gradients.backward.gates import gated
from graphfix.passes.gradients.backward.promises import is_restated
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.masks.makers import Maker, Makers
from graphfix.passes.gradients.masks.poles import Poles
from graphfix.passes.gradients.ranges.growth import Growth, Growths
from graphfix.passes.gradients.ranges.ingredients import Ingredients
from graphfix.passes.gradients.ranges.norm_forms import Flatness, NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges, is_always_zero
from graphfix.passes.gradients.ranges.real_zeros import Supports

_FOLLOWED = kinds.DIFFERENTIABLE | kinds.MOVES | kinds.SUMS | kinds.ROW_WISE
_ALIGNING = kinds.BROADCASTING | kinds.SELECTS


@rule("zero-weight", on="Mul", promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def zero_weight(node: Node, context: Context) -> Outcome | None:
    """Make `mask * log(x)` and `p * log(p)` zero where the weight is zero. A NaN that came in as data stays."""
    edit, facts = context.edit, context.facts
    if not node.output.dtype.is_floating or facts[Provenance].is_backward(node):  # type: ignore[union-attr]
        return None
    if is_restated(node):  # a safe form sees to its own zeros
        return None
    position = next((i for i in (0, 1) if _is_weight(facts, node.inputs[i], node.inputs[1 - i])), None)
    if position is None or not facts[Reach].is_model_code(node) or has_fallback(facts, node.output):
        return None
    weight, term = node.inputs[position], node.inputs[1 - position]
    origin = facts[Provenance].origin
    steps = [
        step for step in facts[Reach].steps(node) if step.node.op == "Mul" and origin(step.factor) is origin(weight)
    ]
    if not steps and not node.output.uses:
        return None
    drops_data = is_always_zero(facts, weight) or Maker.NAN_TEST in facts[Makers](weight)
    data = _inputs_behind(facts, term) if facts[Ranges](term).nan and not drops_data else []
    flat = facts[Reach].is_exposed(node) and _vanishes_flatly(facts, weight, term)
    support = facts[Supports].of_weight(edit, weight, term)
    logs = _logs_of_own_factor(facts, weight, term, kinds.BROADCASTING - kinds.SELECTS)

    def restated(w: tf.Tensor, t: tf.Tensor, *inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        if flat:  # a later gradient would multiply log(0) by the weight's slope of 0
            w = block(w, is_zero(w) & tf.math.is_inf(t))
        if not drops_data:
            lost = tf.math.is_nan(t)
            if inputs:  # the risky op can make a NaN of its own, which is dropped as long as none came in
                lost &= tf.reduce_any([tf.reduce_any(tf.math.is_nan(x)) for x in inputs])
            # The NaN is added, since a select would cut off the weight's own gradient.
            w += tf.where(lost & is_zero(w), number(math.nan, w), number(0, w))
        if support is not None:  # a weight that only underflowed drops nothing
            w += tf.where(is_zero(w) & edit.tensor(support) & ~tf.math.is_finite(t), number(math.nan, w), number(0, w))
        product = tf.math.multiply_no_nan(t, w)
        for log in [] if drops_data else logs:  # the product has no value there, though the log has a finite slope
            is_undefined = edit.tensor(log.inputs[0]) < (-1 if log.op == "Log1p" else 0)
            product += tf.where(is_undefined & is_zero(w), number(math.nan, w), number(0, w))
        return product, w

    product, strict_weight = edit.emit(restated, weight, term, *data)
    for step in steps:
        own = step.node.graph is node.graph and _multiplies_once(facts, weight, node, product.node)
        factors = step.gradient, strict_weight if own else step.factor
        edit.replace(step.node.output, emit_backward(edit, step.node, _weigh, *factors))
    if node.output.uses:  # an unused product stays, or it would be swept away with the ops that its gradient serves
        edit.replace(node.output, product)
    return Repaired("This product was NaN where a zero weight met an infinite or undefined value. It is now 0 there.")


def _weigh(gradient: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """Zero where either is. An outer mask may have dropped a weight that is no number."""
    dropped = is_zero(gradient) & ~tf.math.is_finite(weight)
    return tf.math.multiply_no_nan(gradient, tf.where(dropped, number(0, weight), weight))


def _is_weight(facts: Facts, weight: Value, term: Value) -> bool:
    """Whether a zero in one factor makes the product 0, though the other may be infinite or NaN.

    A zero beats a log, unless it stands in a pole inside that log. Against a pole or an overflow, it must be a mask or
    an input that the term does not vary with: `sin(x) * (1 / x)` is 1 at 0, and so is `exp(-x) * exp(y)` at 200, 200.
    """
    known, given = facts[Ranges](term), facts[Ranges](weight)
    if not known.nonfinite or known.mixed or not given.zero or given.inf or facts[Poles].may_cancel(weight, term):
        return False
    if facts[Growths](term) == Growth.LOGARITHMIC:
        # In `w * sum(log(w))`, one element's zero would drop the logs of all the others.
        aligned = _logs_of_own_factor(facts, weight, term, _ALIGNING)
        return aligned == _logs_of_own_factor(facts, weight, term, _ALIGNING | kinds.SUMS)
    ingredients = facts[Ingredients]
    if not ingredients(term):  # a constant infinity, as in (1 - mask) * -inf
        return facts[NormForms].is_fixed(weight) or not ingredients(weight) or _is_complement(facts, weight)
    if not (given.raw or facts[NormForms].is_fixed(weight) or not ingredients(weight)):
        return False
    return not ingredients.are_related(weight, term) and not ingredients.may_underflow(weight)


def _is_complement(facts: Facts, weight: Value) -> bool:
    """Whether the value is `1 - mask`, for a mask that comes in as floats."""
    first, last = weight.node.inputs if weight.op == "Sub" else (weight, weight)
    return weight.op == "Sub" and facts[Ranges](first).low == facts[Ranges](first).high == 1 and facts[Ranges](last).raw


def _logs_of_own_factor(facts: Facts, weight: Value, term: Value, ops: frozenset[str]) -> list[Node]:
    """The logs behind such ops in a term that vary with its weight. `x * log(x - 1)` has no limit at 0, and stays NaN.

    A clamped weight is 0 over a whole range, as a mask is.
    """
    ingredients = facts[Ingredients]
    *_, own = walk([weight], gated)
    if own.op in kinds.CLAMPS | kinds.SELECTS or not ingredients.are_related(weight, term):
        return []

    def passes(node: Node) -> bool:
        return node.op in ops and facts[Ranges](node.output).nan

    found = (value for value in bounded(ancestors([term], passes)) if value.op in kinds.LOGS and passes(value.node))
    return [value.node for value in found if ingredients.are_related(weight, value)]


def _vanishes_flatly(facts: Facts, weight: Value, term: Value) -> bool:
    """Whether the weight has slope 0 where it meets an infinite term, as a softmax has, or `w * r**2` at r = 0."""
    forms = facts[NormForms]
    flat = Flatness.NO if forms.is_fixed(weight) else forms(weight).flat
    if flat != Flatness.WEIGHTED or not facts[Ingredients].are_related(weight, term):
        return flat == Flatness.YES
    # The term must be infinite through r alone. In `w * r**2 * log(w)`, the slope for w is really infinite.

    def is_squared_in_weight(start: Value) -> bool:
        factors = walk([weight], lambda x: x.node.inputs if x.op in _FOLLOWED and not forms(x).bases else ())
        return finds(lambda factor: any(same(facts, start, base) for base, _ in forms(factor).bases), factors)

    return all(forms(x).flat == Flatness.YES or is_squared_in_weight(x) for x in _inputs_behind(facts, term))


def _inputs_behind(facts: Facts, term: Value) -> list[Value]:
    """The values of this graph from which the risky ops behind a term start."""

    def is_risky(value: Value) -> bool:
        return (value.op in _FOLLOWED or bool(bodies(value.node))) and facts[Ranges](value).nonfinite

    found = bounded(walk([term], lambda value: filter(is_float, value.node.inputs) if is_risky(value) else ()))
    return [value for value in found if not is_risky(value) and not facts[NormForms].is_fixed(value)]


def _multiplies_once(facts: Facts, weight: Value, *products: Node) -> bool:
    """The gradients of two products with one weight cannot be told apart."""
    others = [user for user in weight.users if user.op in kinds.PRODUCTS and user not in products]
    return all(map(facts[Provenance].is_backward, others))
