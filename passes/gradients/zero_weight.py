"""A zero weight times a value that an op made infinite is zero."""

from itertools import islice

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.links import same, sources
from graphfix._analysis.provenance import Provenance, is_float
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import walk
from graphfix.passes.gradients.analysis.norms import Forms
from graphfix.passes.gradients.analysis.ranges import Ranges
from graphfix.passes.gradients.analysis.reach import Reach
from graphfix.passes.gradients.gradient_edits import FORMULAS, block, emit_backward, is_zero, number

_NEAREST = 48  # how many ops behind a factor are looked at
_FOLLOWED = kinds.DIFFERENTIABLE | kinds.MOVES | kinds.SUMS | kinds.ROW_WISE


@rule("zero-weight", on="Mul", promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def zero_weight(node: Node, context: Context) -> Outcome | None:
    """Make `mask * log(x)` and `p * log(p)` zero where the weight is zero. A NaN that came in as data stays."""
    edit, facts = context.edit, context.facts
    if not node.output.dtype.is_floating or facts[Provenance].is_backward(node):  # type: ignore[union-attr]
        return None
    position = next((i for i in (0, 1) if _is_weight(facts, node.inputs[i], node.inputs[1 - i])), None)
    if position is None or not facts[Reach].is_model_code(node):
        return None
    weight, term = node.inputs[position], node.inputs[1 - position]
    origin = facts[Provenance].origin
    steps = [
        step for step in facts[Reach].steps(node) if step.node.op == "Mul" and origin(step.factor) is origin(weight)
    ]
    if not steps and not node.output.uses:
        return None
    drops_data = _tests_for_nan(facts, weight)
    data = _inputs_behind(facts, term) if facts[Ranges](term).nan and not drops_data else []
    flat = facts[Forms](weight).flat and not facts[Forms].is_fixed(weight) and facts[Reach].is_exposed(node)

    def restated(w: tf.Tensor, t: tf.Tensor, *inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        w = block(w, is_zero(w)) if flat else w  # a probability that underflowed does not pass on log(0)
        if not drops_data:
            lost = tf.math.is_nan(t)
            if inputs:  # the risky op can make a NaN of its own, which is dropped as long as none came in
                lost &= tf.reduce_any([tf.reduce_any(tf.math.is_nan(x)) for x in inputs])
            w = tf.where(lost, number(float("nan"), w), w)
        return tf.math.multiply_no_nan(t, w), w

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
    """Anything may weigh a log. Otherwise a weight is a mask or an input, and not what the term is computed from."""
    ranges = facts[Ranges]
    known = ranges(term)
    if not known.spoilt or known.mixed or not ranges(weight).zero or ranges(weight).inf:
        return False
    behind = _spoilt_behind(facts, term)
    if any(value.op in kinds.LOGS or value.op == "LogSoftmax" for value in behind):
        return True
    if all(not value.node.inputs or value.op in kinds.LINEAR | kinds.MOVES for value in behind) and not known.raw:
        return facts[Forms].is_fixed(weight)  # a constant infinity, as in (1 - mask) * -inf
    given = facts[Forms].is_fixed(weight) or ranges(weight).raw
    return given and not any(same(facts, weight, value) for value in _inputs_behind(facts, term))


def _spoilt_behind(facts: Facts, term: Value) -> list[Value]:
    found = walk([term], lambda value: (x for x in _earlier(facts, value) if facts[Ranges](x).spoilt))
    return list(islice(found, _NEAREST))


def _inputs_behind(facts: Facts, term: Value) -> list[Value]:
    """The values of this graph from which the risky ops behind a term start."""

    def is_risky(value: Value) -> bool:
        return value.op in _FOLLOWED and facts[Ranges](value).spoilt

    found = walk([term], lambda value: filter(is_float, value.node.inputs) if is_risky(value) else ())
    return [value for value in found if not is_risky(value) and not facts[Forms].is_fixed(value)]


def _tests_for_nan(facts: Facts, weight: Value) -> bool:
    """Whether the weight is made by testing data for NaN, and so is meant to drop it."""
    return any(
        value.op in ("IsNan", "IsFinite") or (value.op in kinds.COMPARISONS and len(set(value.node.inputs)) == 1)
        for value in islice(walk([weight], lambda value: _earlier(facts, value)), _NEAREST // 4)
    )


def _earlier(facts: Facts, value: Value) -> list[Value]:
    return sources(facts, value) or value.node.inputs


def _multiplies_once(facts: Facts, weight: Value, *products: Node) -> bool:
    """The gradients of two products with one weight cannot be told apart."""
    others = [user for user in weight.users if user.op in ("Mul", "MulNoNan") and user not in products]
    return all(map(facts[Provenance].is_backward, others))
