"""A vector over its own norm is zero at the origin, and so is its gradient."""

from itertools import islice

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.links import same, sources
from graphfix._analysis.provenance import Provenance, is_float
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.edit import replay
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import descendants, walk
from graphfix.passes.gradients.analysis.norms import Forms
from graphfix.passes.gradients.analysis.ranges import Ranges
from graphfix.passes.gradients.analysis.reach import Reach
from graphfix.passes.gradients.gradient_edits import FORMULAS, is_zero, number, patch, zero_to_infinity

_NEAREST = 12  # how many ops behind a numerator are searched for the vector
_MESSAGE = "Dividing a zero vector by its norm gave NaN. It now gives 0, with gradient 0; no epsilon was added."


@rule("unit-vector", on=kinds.DIVISIONS, promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def unit_vector(node: Node, context: Context) -> Outcome | None:
    """Make `x / norm(x)` zero at the origin, and likewise a cosine and a standard score."""
    edit, facts = context.edit, context.facts
    numerator, norm = node.inputs
    if not _vanish_together(facts, numerator, norm, 1) or not facts[Reach].is_model_code(node):
        return None
    provenance = facts[Provenance]
    steps = facts[Reach].steps(node)
    whole = any(same(facts, numerator, base) for base, _ in facts[Forms](norm).bases)
    # Where the numerator is more than the vector, only 0 / 0 changes: anything else over 0 is really infinite.
    divisor = edit.emit(zero_to_infinity, norm) if whole else edit.emit(_unless_both_zero, norm, numerator)
    for step in steps:
        for divider in (step.node, *step.parts):
            for part in (divider, *(later.node for later in provenance.steps(divider))):
                if part.op in kinds.DIVISIONS and provenance.origin(part.inputs[1]) is provenance.origin(norm):
                    patch(edit, part, 1, zero_to_infinity)
    edit.set_input(node, 1, divisor)
    return Repaired(_MESSAGE)


def _unless_both_zero(norm: tf.Tensor, numerator: tf.Tensor) -> tf.Tensor:
    return tf.where(is_zero(norm) & is_zero(numerator), number(float("inf"), norm), norm)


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
    if not products or not all(_vanish_together(facts, x, node.inputs[position], exponent) for x in products):
        return None
    if not facts[Reach].is_model_code(node):
        return None
    provenance = facts[Provenance]
    for step in provenance.steps(node):  # the steps that use the op's output get the new one
        for part in step.parts:
            if part.op in kinds.DIVISIONS or part.op == "Pow":
                patch(edit, part, int(part.op != "Pow"), zero_to_infinity)

    def restated(*inputs: tf.Tensor) -> tf.Tensor:
        return replay(node, [zero_to_infinity(x) if index == position else x for index, x in enumerate(inputs)])[0]

    edit.replace(node.output, edit.emit(restated, *node.inputs))
    return Repaired(_MESSAGE)


def _products(facts: Facts, inverse: Value) -> list[Value]:
    """What the value is multiplied by; nothing if the forward pass has any other use for it."""
    found = []
    for value in descendants([inverse], _only_copies):
        for user, index in value.uses:
            if facts[Provenance].is_backward(user) or user.op in ("Shape", "OptionalFromValue", "TensorListPushBack"):
                continue
            if user.op == "Mul":
                found.append(user.inputs[1 - index])
            elif not _only_copies(user) and (user is not user.graph.sink or user.graph is user.graph.module.main):
                return []
    return found


def _only_copies(node: Node) -> bool:
    return node.op in kinds.COPIES or kinds.is_reshape(node)


def _vanish_together(facts: Facts, numerator: Value, norm: Value, exponent: float) -> bool:
    """Whether the divisor is a norm of something that the numerator is made of."""
    if not is_float(norm) or not facts[Ranges](norm).zero or not facts[Ranges](numerator).zero:
        return False
    bases = facts[Forms](norm).bases
    if not bases or any(degree * exponent > 1.001 for _, degree in bases) or _is_guarded(facts, norm):
        return False
    vectors = [
        value for base, _ in bases for value in _near(facts, base, kinds.LINEAR | kinds.MOVES | {"SquaredDifference"})
    ]
    passes = kinds.LINEAR | kinds.MOVES | kinds.SUMS | kinds.CONTRACTIONS | kinds.CLAMPS | {"Mul", "Abs"}
    return any(same(facts, part, vector) for part in _near(facts, numerator, passes) for vector in vectors)


def _is_guarded(facts: Facts, norm: Value) -> bool:
    return norm.op in kinds.SELECTS and facts[Ranges](norm.node.inputs[1]).inf


def _near(facts: Facts, value: Value, passes: frozenset[str]) -> list[Value]:
    def earlier(current: Value) -> list[Value]:
        inputs = current.node.inputs if current.op in passes else sources(facts, current)
        return [x for x in inputs if not facts[Forms].is_fixed(x)]

    return list(islice(walk([value], earlier), _NEAREST))
