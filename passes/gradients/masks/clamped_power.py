"""A power of what a clamp has made 0 is 0 all around, so its slope is 0 for any exponent."""

from collections.abc import Generator

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.provenance import is_float
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import bounded, postorder, walk
from graphfix.passes.gradients.backward.edits import FORMULAS, in_float32, is_zero
from graphfix.passes.gradients.backward.promises import CHOSEN, FINITE, RESTATED
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.backward.region import Region, Written, is_formula
from graphfix.passes.gradients.backward.restating import restate
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges, is_always_zero

_REARRANGING = (kinds.MOVES | kinds.STACKS | kinds.SUMS) - {"Pad", "PadV2"}
_FAULT = "This power has an infinite or undefined slope where a clamp has made its base 0."
_ADVICE = "Select 1 for such a base with tf.where, and 0 for the result."


class _Clamped(Analysis[bool]):
    """Whether a value is never negative, and is 0 wherever the clamps behind it cut their inputs off."""

    unknown = False

    def transfer(self, value: Value) -> Generator[Value, bool, bool]:
        if _cut_off(self.facts, value.node) is not None:
            return True
        operands = _operands(value.node) if len(value.node.outputs) == 1 else []
        for operand in operands:
            if not (yield operand):
                return False
        return bool(operands)


def _cut_off(facts: Facts, node: Node) -> Value | None:
    """What a clamp at 0 is applied to."""
    if node.op == "Maximum":
        return next((x for x, other in zip(node.inputs, node.inputs[::-1]) if is_always_zero(facts, other)), None)
    return node.inputs[0] if node.op == "Relu" else None


def _operands(node: Node) -> list[Value]:
    if node.op in ("Identity", "Pow", "Square"):
        return node.inputs[:1]
    return list(filter(is_float, node.inputs)) if node.op in _REARRANGING else []


def _flat_places(root: Value, facts: Facts, edit: Edit) -> tf.Tensor:
    """Inside `build`: where a clamped value is 0 all around the point, or at a kink that TensorFlow takes for flat."""

    def operands(value: Value) -> list[Value]:
        return [] if _cut_off(facts, value.node) else _operands(value.node)

    varies: dict[Value, tf.Tensor] = {}  # 0 at those places
    for value in postorder([root], operands):
        node = value.node
        if (source := _cut_off(facts, node)) is not None:
            flat = edit.tensor(source) <= 0 if node.op == "Relu" else edit.tensor(source) < 0
            varies[value] = 1 - tf.cast(flat & is_zero(edit.tensor(value)), tf.float32)
        elif node.op in _REARRANGING:
            varies[value] = in_float32(node)(*(varies.get(x, edit.tensor(x)) for x in node.inputs))
        else:  # a power of 0 is 0 only for a positive exponent
            varies[value] = varies[node.inputs[0]] + 1 - tf.cast(is_zero(edit.tensor(value)), tf.float32)
    return is_zero(varies[root])


@rule("clamped-power", on="Pow", promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS, users_first=True)
def clamped_power(node: Node, context: Context) -> Outcome | None:
    """Give a power the slope 0 where a clamp has made its base 0, as in a geometric or generalized mean."""
    facts, edit, (base, exponent) = context.facts, context.edit, node.inputs
    if not is_float(base) or facts[Ranges](exponent).low >= 1 or not facts[_Clamped](base):
        return None
    is_differentiated = facts[Reach].is_differentiated(node) or facts[Reach].is_exposed(node)
    if not is_differentiated or not is_formula(facts, node) or facts[Ranges](exponent).high <= 0:
        return None
    is_alone = facts[NormForms].is_fixed(exponent) and _cut_off(facts, base.node) is not None
    if is_alone and not any(user.op in kinds.PRODUCTS | kinds.LONG_PRODUCTS for user in node.output.users):
        return None  # the clamp's own gradient stops an infinity, and the mask rules see to that
    list(bounded(walk([base], lambda value: [] if _cut_off(facts, value.node) else _operands(value.node))))

    def find_flat() -> tf.Tensor:
        with tf.name_scope(f"{RESTATED}/{FINITE}"):
            return _flat_places(base, facts, edit) & (edit.tensor(exponent) > 0)

    region, flat = Region(facts, node.output, lambda _: False), edit.emit(find_flat)
    region.inputs.append(flat)

    def build(written: Written) -> tf.Tensor:
        # No select is used, as its gradient would drop a NaN that came with the data.
        with tf.name_scope(f"{RESTATED}/{CHOSEN}/{FINITE}"):
            shift = tf.cast(written(flat), base.dtype)
            raised, kept = written(base) + shift, 1 - shift
        with tf.name_scope(RESTATED):
            return raised ** written(exponent) * kept

    restate(context, region, build, _FAULT, _ADVICE)
    return Repaired(f"{_FAULT} That slope is now 0.")
