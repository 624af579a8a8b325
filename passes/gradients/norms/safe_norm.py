"""A norm has gradient 0 at the origin, and so has an angle."""

import functools
import math
import operator

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.links import sources
from graphfix._analysis.provenance import Provenance, Step
from graphfix._engine.rules import Context, Decline, Outcome, Promise, Repaired, Restructured, rule
from graphfix._ir.graph import Graph, Node, Value
from graphfix._ir.paths import bounded, walk
from graphfix.passes.gradients.backward.edits import block, infinite_at, is_zero, number, patch
from graphfix.passes.gradients.backward.gates import is_block
from graphfix.passes.gradients.backward.promises import FINITE
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.masks.shadows import Shadows
from graphfix.passes.gradients.masks.zero_factor import block_zero_slopes
from graphfix.passes.gradients.norms.half_norm import widen_norm
from graphfix.passes.gradients.norms.kinks import may_be_returned, may_be_smooth
from graphfix.passes.gradients.norms.neighbourhood import Neighbourhood
from graphfix.passes.gradients.norms.unit_vector import warn_of_limit
from graphfix.passes.gradients.ranges.norm_forms import Flatness, NormForms, is_root_of_zero
from graphfix.passes.gradients.ranges.ranges import Ranges
from graphfix.passes.gradients.ranges.real_zeros import Handover, Part, Query, Supports, clear_the_way

_ZERO_WITH_ANY_INPUT = kinds.LINEAR_AT_ZERO | kinds.SELECTS | {"Abs", "Identity", "Mul", "MulNoNan", "Sqrt", "Square"}
_OUT_OF_REACH = "is NaN at the origin. It was left so, as it is in a function that cannot be changed."
_NORM_MESSAGE = "This norm had a NaN gradient at the origin. Its gradient there is now 0; no epsilon was added."


@rule("safe-norm", on=kinds.ROOTS, promise=Promise.KEEPS_FINITE_VALUES)
def safe_norm(node: Node, context: Context) -> Outcome | None:
    """Give a norm, a distance or a standard deviation the gradient 0 at the origin, instead of 0 * inf."""
    facts = context.facts
    if not is_root_of_zero(facts, node) or not (flat := facts[NormForms](node.inputs[0]).flat):
        return None
    if flat == Flatness.WEIGHTED:  # the weight keeps its infinite slope; in the graph, `masked-gradient` does the rest
        later = facts[Reach].is_exposed(node) and not facts[Reach].is_differentiated(node)
        return Repaired(_NORM_MESSAGE) if later and block_zero_slopes(node, context) else None
    if widen_norm(node, context):
        return Repaired("The squares of this float16 norm could underflow or overflow. They are now taken in float32.")
    steps = _dividing_steps(facts, node)
    exposed = facts[Reach].is_exposed(node)
    if not steps and not exposed:
        return None
    query = Query(node.inputs[0], 0.5 if node.op == "Sqrt" else max(0.0, facts[Ranges](node.inputs[1]).low))
    if clear_the_way(context, [query], node, (step.node for step in steps)):
        return Restructured()
    origin, smooth = facts[Supports].real_zeros(context.edit, query), may_be_smooth(facts, node)
    _flatten_gradient(context, node, steps, origin, smooth)
    if exposed:
        smooth = smooth or may_be_returned(facts, node)
        context.edit.replace(node.output, context.edit.emit(_guarded_root, smooth, origin, *node.inputs))
    return Repaired(_NORM_MESSAGE)


@rule("weighted-norm", on=kinds.ROOTS, promise=Promise.KEEPS_FINITE_VALUES, group="safe-norm")
def weighted_norm(node: Node, context: Context) -> Outcome | None:
    """Make a weighted norm safe for an outer tape, where the function also takes its gradient itself.

    This comes after `masked-gradient`, which could not tell what that gradient serves once the root is replaced.
    """
    facts = context.facts
    if not is_root_of_zero(facts, node) or facts[NormForms](node.inputs[0]).flat != Flatness.WEIGHTED:
        return None
    both = facts[Reach].is_differentiated(node) and facts[Reach].is_exposed(node)
    return Repaired(_NORM_MESSAGE) if both and block_zero_slopes(node, context) else None


def _dividing_steps(facts: Facts, root: Node) -> list[Step]:
    """The steps of a root's gradient, of every order, that divide by its value or by its argument."""
    provenance, found = facts[Provenance], []
    steps = provenance.steps(root)
    for step in steps:
        if (divider := _divider(step)[0]) is not None:
            found.append(step)
            steps += provenance.steps(divider)
    return found if any(facts[Reach].is_used(step.node) for step in found) else []


def _flatten_gradient(context: Context, root: Node, steps: list[Step], origin: Value, smooth: bool) -> None:
    """Divide by infinity at the origin. If the formula may be `smooth`, its curvature there is not 0, and stays NaN."""
    edit, facts, handover = context.edit, context.facts, Handover(context, origin, root)
    marked: set[Graph] = set()  # those in which the second derivative has been made NaN
    for step in steps:
        divider, position = _divider(step)
        assert divider is not None
        if smooth and step.forward is not root and divider.graph not in marked:
            continue
        if (there := handover.to(divider)) is None:
            if step.forward is root and facts[Reach].is_used(step.node):
                raise Decline(f"The gradient of this norm {_OUT_OF_REACH}")
            continue
        is_last = not facts[Reach].is_exposed(step.node) and not facts[Provenance].steps(divider)
        if not smooth or step.forward is not root or is_last:
            patch(edit, divider, position, infinite_at, there)
            continue
        shadow = facts[Shadows].of(edit, step.gradient, weights=True)
        counted = [there] if shadow is None else [there, shadow]
        if facts[Reach].is_exposed(step.node):
            patch(edit, divider, position, _infinite_with_no_slope, *counted)
        else:
            patch(edit, divider, position, infinite_at, there)
        for later in facts[Provenance].steps(divider):
            if later.node.op == "Mul" and later.node.graph is divider.graph:  # the gradient of the divisor
                patch(edit, later.node, later.position, _nan_at, *counted)
                marked.add(divider.graph)


def _counted(origin: tf.Tensor, shadow: tf.Tensor | None) -> tf.Tensor:
    """The places at the origin that no mask or weight leaves out of the loss."""
    return origin if shadow is None else origin & ~is_zero(shadow)


def _nan_at(x: tf.Tensor, origin: tf.Tensor, shadow: tf.Tensor | None = None) -> tf.Tensor:
    return tf.where(_counted(origin, shadow), number(math.nan, x), x)


def _infinite_with_no_slope(divisor: tf.Tensor, origin: tf.Tensor, shadow: tf.Tensor | None = None) -> tf.Tensor:
    """Infinity at the origin, made by a pole, so that a later tape finds NaN for the slope and not 0."""
    counted = _counted(origin, shadow)
    with tf.name_scope(FINITE):  # so that no other rule repairs the pole
        pole = tf.where(counted, divisor, number(1, divisor)) ** -1
        return tf.where(counted, pole, infinite_at(divisor, origin))


def _divider(step: Step) -> tuple[Node | None, int]:
    if step.node.op in ("SqrtGrad", "RealDiv"):
        return step.node, 1 - step.position
    return (step.factor.node if step.factor.op == "Pow" and step.parts else None), 0


def _guarded_root(smooth: bool, origin: tf.Tensor, energy: tf.Tensor, exponent: tf.Tensor | None = None) -> tf.Tensor:
    """Keep a gradient that is taken later away from the root of a real 0."""
    # At 0, the power 1.5 has value 0 and slope 0, and leaves the second derivative NaN.
    there = tf.where(origin, energy, number(0, energy)) ** 1.5 if smooth else number(0, energy)
    away = tf.where(origin, number(1, energy), energy)
    with tf.name_scope(FINITE):  # only an underflow makes this root steep, and that must stay loud
        root = tf.sqrt(away) if exponent is None else tf.pow(away, exponent)
    return tf.where(origin, there, root)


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
    if _vanish_together(facts, *node.inputs):
        return None
    around = Neighbourhood(facts, node.inputs)
    for turn in around.turns(node.output):  # r * cos(atan2(y, x)) is x
        if around.cancelling_factor(turn):
            return warn_of_limit(around, turn)
    queries = [Query(part, 0, Part.FACTOR) for part in node.inputs]
    if clear_the_way(context, queries, node, (step.node for step in steps)):
        return Restructured()
    origin = edit.emit(_all, *(facts[Supports].real_zeros(edit, query) for query in queries))
    handover = Handover(context, origin, node)
    for step in steps:
        if (there := handover.to(step.node)) is None:
            raise Decline(f"The gradient of this angle {_OUT_OF_REACH}")
        patch(edit, step.node, 1, infinite_at if node.op == "Atan2" else _zero_at, there)
    if exposed:
        for position, part in enumerate(list(node.inputs)):
            edit.set_input(node, position, edit.emit(block, part, origin))
    return Repaired("This angle had a NaN gradient at the origin. Its gradient there is now 0.")


def _vanish_together(facts: Facts, *operands: Value) -> bool:
    """Whether one number makes both operands 0. The angle then has a limit, as `atan2(r * a, r * b)` has at r = 0."""

    def zeroing(value: Value) -> list[Value]:
        """The inputs that make the value 0, element by element, when they are."""
        inputs = [x for x in sources(facts, value) or value.node.inputs if not facts[NormForms].is_fixed(x)]
        if value.op in kinds.DIVISIONS | {"Pow"}:
            return inputs[:1] if value.node.inputs[0] in inputs else []
        return inputs if value.op in _ZERO_WITH_ANY_INPUT or sources(facts, value) else []

    first, *others = (set(bounded(walk([operand], zeroing))) for operand in operands)
    return any(facts[Ranges](shared).zero for other in others for shared in first & other)


def _all(*tests: tf.Tensor) -> tf.Tensor:
    return functools.reduce(operator.and_, tests)


def _zero_at(slope: tf.Tensor, origin: tf.Tensor) -> tf.Tensor:
    return tf.where(origin, number(0, slope), slope)
