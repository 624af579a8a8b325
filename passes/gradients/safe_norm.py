"""A norm has gradient 0 at the origin, and so has an angle."""

from itertools import islice

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.provenance import Provenance, Step
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import descendants
from graphfix.passes.gradients.analysis.gates import is_block
from graphfix.passes.gradients.analysis.norms import Flatness, Forms, is_root
from graphfix.passes.gradients.analysis.ranges import Ranges
from graphfix.passes.gradients.analysis.reach import Reach
from graphfix.passes.gradients.analysis.vectors import Origin
from graphfix.passes.gradients.gradient_edits import block, is_zero, number, patch, zero_to_infinity
from graphfix.passes.gradients.unit_vector import warn_of_limit
from graphfix.passes.gradients.zero_factor import block_zero_slopes

_NEAREST = 16  # how many ops after a norm are looked at
_SCALING = kinds.MOVES | kinds.DIVISIONS | {"Cast", "Identity", "Mul", "Neg", "Sin", "Sinh", "Tanh"}
_EVEN = frozenset({"Cos", "Cosh", "Square"})
_NORM_MESSAGE = "This norm had a NaN gradient at the origin. Its gradient there is now 0; no epsilon was added."


@rule("safe-norm", on=("Sqrt", "Pow"), promise=Promise.KEEPS_FINITE_VALUES)
def safe_norm(node: Node, context: Context) -> Outcome | None:
    """Give a norm, a distance or a standard deviation the gradient 0 at the origin, instead of 0 * inf."""
    facts = context.facts
    if not is_root(facts, node) or not (flat := facts[Forms](node.inputs[0]).flat):
        return None
    if flat == Flatness.WEIGHTED:  # the weight keeps its infinite slope; in the graph, `masked-gradient` does the rest
        later = facts[Reach].is_exposed(node) and not facts[Reach].is_differentiated(node)
        return Repaired(_NORM_MESSAGE) if later and block_zero_slopes(node, context) else None
    patched = flatten_gradient(node, context)
    guarded = facts[Reach].is_exposed(node) and guard_root(node, context)
    return Repaired(_NORM_MESSAGE) if patched or guarded else None


@rule("weighted-norm", on=("Sqrt", "Pow"), promise=Promise.KEEPS_FINITE_VALUES, group="safe-norm")
def weighted_norm(node: Node, context: Context) -> Outcome | None:
    """Make a weighted norm safe for an outer tape, where the function also takes its gradient itself.

    This comes after `masked-gradient`, which could not tell what that gradient serves once the root is replaced.
    """
    facts = context.facts
    if not is_root(facts, node) or facts[Forms](node.inputs[0]).flat != Flatness.WEIGHTED:
        return None
    both = facts[Reach].is_differentiated(node) and facts[Reach].is_exposed(node)
    return Repaired(_NORM_MESSAGE) if both and block_zero_slopes(node, context) else None


def flatten_gradient(root: Node, context: Context) -> bool:
    """Every order of a root's gradient divides by its value or by its argument. Divide by infinity where that is 0."""
    provenance, reach = context.facts[Provenance], context.facts[Reach]
    steps, patched = provenance.steps(root), False
    for step in steps:
        divider, position = _divider(step)
        if divider is not None and reach.is_used(step.node):
            steps += provenance.steps(divider) if not _may_be_smooth(root, context) else []
            patch(context.edit, divider, position, zero_to_infinity)
            patched = True
    return patched


def _divider(step: Step) -> tuple[Node | None, int]:
    if step.node.op in ("SqrtGrad", "RealDiv"):
        return step.node, 1 - step.position
    return (step.factor.node if step.factor.op == "Pow" and step.parts else None), 0


def guard_root(root: Node, context: Context) -> bool:
    """Keep a gradient that is taken later away from the root of 0."""
    guarded = context.edit.emit(_guarded_root, _may_be_smooth(root, context), *root.inputs, like=root)
    context.edit.replace(root.output, guarded)
    return True


def _guarded_root(smooth: bool, energy: tf.Tensor, exponent: tf.Tensor | None = None) -> tf.Tensor:
    origin = is_zero(energy)
    # At 0, the power 1.5 has value 0 and slope 0, and leaves the second derivative NaN.
    there = tf.where(origin, energy, number(0, energy)) ** 1.5 if smooth else number(0, energy)
    away = tf.where(origin, number(1, energy), energy)
    return tf.where(origin, there, tf.sqrt(away) if exponent is None else tf.pow(away, exponent))


def _may_be_smooth(root: Node, context: Context) -> bool:
    """Whether the formula may have no kink at the origin, as `exp(-norm(v) ** 2)` and `(1 + r) * exp(-r)` have none.

    Its second derivative there is then not 0, so the convention must leave that NaN.
    """
    is_backward = context.facts[Provenance].is_backward

    def after(ops: frozenset[str]) -> set[Value]:
        return set(islice(descendants([root.output], lambda user: user.op in ops and not is_backward(user)), _NEAREST))

    functions = after(kinds.DIFFERENTIABLE | kinds.MOVES)
    if any(value.op == "Mul" and functions.issuperset(value.node.inputs) for value in functions):
        return True
    users = (user for value in after(_SCALING) for user in value.users if not is_backward(user))
    return any(
        user.op in _EVEN or (user.op == "Pow" and context.facts[Ranges](user.inputs[1]).includes(2)) for user in users
    )


@rule("safe-angle", on=("Atan2", "Angle"), promise=Promise.KEEPS_FINITE_VALUES)
def safe_angle(node: Node, context: Context) -> Outcome | None:
    """Give the angle of a vector or of a complex number the gradient 0 at the origin, instead of 0 / 0."""
    edit, facts = context.edit, context.facts
    if not all(facts[Ranges](operand).zero for operand in node.inputs):
        return None
    steps = [step for step in facts[Provenance].steps(node) if len(step.parts) > 1 and facts[Reach].is_used(step.node)]
    exposed = facts[Reach].is_exposed(node) and not any(is_block(operand.node) for operand in node.inputs)
    if not steps and not exposed:
        return None
    origin = Origin(facts, node.inputs)
    for turn in origin.turns(node.output):  # r * cos(atan2(y, x)) is x
        if origin.cancelling_factor(turn):
            return warn_of_limit(origin, turn)
    for step in steps:
        if node.op == "Atan2":
            patch(edit, step.node, 1, zero_to_infinity)
        else:
            patch(edit, step.node, 1, lambda slope, z: tf.where(is_zero(z), number(0, slope), slope), step.bound["X"])
    if exposed:

        def gated(*parts: tf.Tensor) -> list[tf.Tensor]:
            return [block(part, is_zero(parts[0]) & is_zero(parts[-1])) for part in parts]

        for position, value in enumerate(edit.emit(gated, *node.inputs)):
            edit.set_input(node, position, value)
    return Repaired("This angle had a NaN gradient at the origin. Its gradient there is now 0.")
