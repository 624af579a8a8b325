"""An infinite slope that meets a zero factor further back, in a gradient that is taken later."""

from collections.abc import Iterable
from itertools import islice

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.provenance import is_float
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.edit import replay
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import postorder, walk
from graphfix._source import as_written
from graphfix.passes.gradients.backward.edits import block, is_zero
from graphfix.passes.gradients.backward.gates import is_block
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.masks.cotangents import is_mild
from graphfix.passes.gradients.ranges.ingredients import Ingredients
from graphfix.passes.gradients.ranges.norm_forms import Flatness, NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges, is_steep
from graphfix.passes.gradients.ranges.real_zeros import Part, Query, Supports

_MOST_COPIED = 24  # the ops under a root that are computed again; behind them, zero times infinity stays NaN
_OPENED = kinds.MOVES | kinds.SUMS | kinds.SEGMENT_SUMS | kinds.DIVISIONS | kinds.ADDS | kinds.SELECTS
_OPENED |= {"AddN", "Cast", "ConcatV2", "Identity", "Maximum", "Mul", "Pack", "Relu"}


@rule("zero-factor", on=kinds.ROOTS, promise=Promise.KEEPS_FINITE_VALUES)
def zero_factor(node: Node, context: Context) -> Outcome | None:
    """Keep a zero coefficient or a relu under a root, and a zero exponent, from meeting an infinite slope later."""
    edit, facts = context.edit, context.facts
    if not is_steep(facts[Ranges], node) or not facts[Reach].is_exposed(node):
        return None
    if node.op == "Pow" and facts[Ranges](node.inputs[1]).zero and not is_block(node.inputs[0].node):
        gated = edit.emit(lambda x, power: block(x, is_zero(x) & is_zero(power)), *node.inputs)
        edit.set_input(node, 0, gated)
    elif facts[NormForms](node.inputs[0]).flat or not block_zero_slopes(node, context):
        return None
    slope = f"The infinite slope of this {as_written(node.op)} at 0"
    return Repaired(f"{slope} could meet a zero factor. Their product is now 0.")


def block_zero_slopes(root: Node, context: Context) -> bool:
    """Where a root's argument is 0, compute it again with the gradient blocked before each op whose slope is 0.

    The infinite slope then reaches only the inputs for which it is real, such as `w` in `sqrt(w * x * x)`.
    Elsewhere the argument stays as it is, since the blocks would change its mixed second derivatives.
    """
    edit, facts, argument = context.edit, context.facts, root.inputs[0]
    mild, forms, ranges = is_mild(facts, root), facts[NormForms], facts[Ranges]

    def is_flat(value: Value) -> bool:
        return mild and forms(value).flat == Flatness.YES and not forms.is_fixed(value)

    def is_opened(value: Value) -> bool:
        done = is_block(value.node) or _is_blocked(value.node)
        return (
            is_float(value)
            and value.op in _OPENED
            and not done
            and ranges(value).zero
            and not is_flat(value)
            and not forms.is_fixed(value)
        )

    def has_zero_factor(node: Node) -> bool:
        if node.op != "Mul" or not all(ranges(factor).zero for factor in node.inputs):
            return False
        return mild or not facts[Ingredients].are_related(*node.inputs)

    def operands(value: Value) -> Iterable[Value]:
        numerator_only = value.op in kinds.DIVISIONS
        return (
            ()
            if value.op == "Relu"
            else filter(is_opened, value.node.inputs[:1] if numerator_only else value.node.inputs)
        )

    near = set(islice(walk(filter(is_opened, [argument]), operands), _MOST_COPIED))
    region = [x.node for x in postorder(near & {argument}, lambda value: (x for x in operands(value) if x in near))]
    if not any(node.op == "Relu" or has_zero_factor(node) or any(map(is_flat, node.inputs)) for node in region):
        return False
    tested = [x for node in region for x in node.inputs if is_flat(x) or has_zero_factor(node)]
    tested += [node.inputs[0] for node in region if node.op in kinds.DIVISIONS]
    zeros = {x: facts[Supports].real_zeros(edit, Query(x, 0.5, Part.FACTOR)) for x in dict.fromkeys(tested)}

    def rebuilt(original: tf.Tensor) -> tf.Tensor:
        copies: dict[Value, tf.Tensor] = {}
        for node in region:
            inputs = [copies[x] if x in copies else edit.tensor(x) for x in node.inputs]
            inputs = [
                block(x, edit.tensor(zeros[value])) if is_flat(value) else x for x, value in zip(inputs, node.inputs)
            ]
            if node.op == "Relu":
                inputs = [block(inputs[0], inputs[0] <= 0)]
            elif has_zero_factor(node):
                inputs = [block(x, edit.tensor(zeros[other])) for x, other in zip(inputs, node.inputs[::-1])]
            elif node.op in kinds.DIVISIONS:
                inputs[1] = block(inputs[1], edit.tensor(zeros[node.inputs[0]]))
            copies[node.output] = replay(node, inputs)[0]
        return tf.where(is_zero(original), copies[argument], original)

    edit.set_input(root, 0, edit.emit(rebuilt, argument))
    return True


def _is_blocked(node: Node) -> bool:
    """Whether the op is `where(x == 0, ..., x)`, as `block_zero_slopes` leaves it."""
    return node.op == "SelectV2" and node.inputs[0].op == "Equal" and node.inputs[0].node.inputs[0] is node.inputs[2]
