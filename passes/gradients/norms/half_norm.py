"""The squares of float16 numbers leave its range below 2e-4 and above 255. In float32 they never do."""

import functools

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.equality import same
from graphfix._analysis.provenance import is_float
from graphfix._engine.rules import Context, Decline, Outcome, Promise, Repaired, rule
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import ancestors, bounded, finds
from graphfix.passes.gradients.algebra.norm_guard import guarded_root
from graphfix.passes.gradients.algebra.powers import power_of
from graphfix.passes.gradients.backward.edits import FORMULAS
from graphfix.passes.gradients.backward.region import Region, Written, forward_users, is_formula, rerun
from graphfix.passes.gradients.backward.restating import restate
from graphfix.passes.gradients.ranges.norm_forms import NormForms

_SUMMING = kinds.ADDS | kinds.SUMS | kinds.RESHAPES | {"Cast", "Identity", "Maximum"}
_FAULT = "In float16, these squares overflow from 256 on, where the normalised result is of ordinary size."


def widen_norm(root: Node, context: Context) -> bool:
    """Compute a float16 norm in float32, from its vector to its root. False if it is left as it is."""
    facts, forms = context.facts, context.facts[NormForms]
    measured = forms(root.inputs[0]).bases
    if root.output.dtype != tf.float16 or not facts.is_on(FORMULAS) or not is_formula(facts, root):
        return False
    vectors = {base for base, _ in measured if base.op != "SquaredDifference"}

    def is_on_the_way(value: Value) -> bool:
        is_half = all(x.dtype == tf.float16 for x in (value, *value.node.inputs) if is_float(x))
        return is_half and value not in vectors and bool(forms(value).bases) and len(value.node.outputs) == 1

    guard = next((user for user in root.output.users if guarded_root(facts, user)), root)
    region = Region(facts, guard.output, is_on_the_way)
    if not any(degree > 1 for _, degree in measured) or len(region.nodes) == 1:
        return False

    def build(written: Written) -> tf.Tensor:
        if not (energy := guarded_root(facts, guard)):
            return _in_float32(region, written)
        squares = _in_float32(Region(facts, energy, is_on_the_way), written)
        # The guard of tf.norm must test the new sum. Its floor is below the square of any float16.
        return tf.where(tf.equal(squares, 0), 0.0, tf.sqrt(tf.maximum(squares, 2.0**-126)))

    try:
        restate(context, region, build, "", "")
    except Decline:
        return False  # its origin is still repaired, and an underflow stays loud
    return True


@rule("half-precision", on={"Rsqrt", "Sqrt"}, promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def half_precision(root: Node, context: Context) -> Outcome | None:
    """Compute a float16 variance or mean square in float32, up to the quotient that it normalises."""
    facts = context.facts
    if root.output.dtype != tf.float16 or not is_formula(facts, root):
        return None
    between = set(bounded(ancestors(root.inputs, lambda node: node.op in _SUMMING - {"Cast"})))
    squares = {value for value in between if _is_square(facts, value.node) and value.dtype == tf.float16}
    narrowed = {value for value in between if _is_widened(value.node) and _sums_squares(facts, value.node.inputs[0])}
    guards = (value for value in between if value.op in kinds.ADDS | {"Maximum"})
    has_epsilon = any(facts[NormForms].is_fixed(x) for value in guards for x in value.node.inputs)
    if not (narrowed or (squares and has_epsilon)):  # with no epsilon, it is a norm, and `widen_norm` sees to it
        return None
    inside = {root.output, *squares, *narrowed, *(value for value in between if value.op in _SUMMING - {"Cast"})}
    inside = {value for value in inside if not facts[NormForms].is_fixed(value)}
    # The gradient of the root is a sum over the whole vector, which overflows as soon.
    users = forward_users(facts, root.output)
    is_divisor = len(users) == 1 and users[0].op in ("Mul", "RealDiv") and is_formula(facts, users[0])
    region = Region(facts, users[0].output if is_divisor else root.output, inside.__contains__)
    restate(context, region, functools.partial(_in_float32, region), _FAULT, "Cast to float32 before squaring.")
    return Repaired(f"{_FAULT} They are now computed in float32.")


def _is_widened(node: Node) -> bool:
    """Whether the op rounds to float16 what was computed in float32, as `tf.nn.moments` does."""
    return node.op == "Cast" and node.inputs[0].dtype == tf.float32


def _is_square(facts: Facts, node: Node) -> bool:
    is_product = node.op == "Mul" and same(facts, node.inputs[0], node.inputs[1])
    return is_product or node.op in ("Square", "SquaredDifference") or (node.op == "Pow" and power_of(facts, node) == 2)


def _sums_squares(facts: Facts, value: Value) -> bool:
    return finds(lambda x: _is_square(facts, x.node), ancestors([value], lambda x: x.op in _SUMMING | {"Mul", "Sub"}))


def _in_float32(region: Region, written: Written) -> tf.Tensor:
    tensors = {x: tf.cast(written(x), tf.float32) if is_float(x) else written(x) for x in region.inputs}
    for node in region.nodes:
        inputs = [tensors[x] for x in node.inputs]
        tensors.update(zip(node.outputs, inputs if node.op == "Cast" else rerun(node, inputs)))
    return tensors[region.result]
