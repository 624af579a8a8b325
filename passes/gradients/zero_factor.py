"""An infinite slope that meets a zero factor further back, in a gradient that is taken later."""

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.edit import replay
from graphfix._ir.graph import Node
from graphfix.passes.gradients.analysis.ranges import Ranges, is_steep
from graphfix.passes.gradients.analysis.reach import Reach
from graphfix.passes.gradients.analysis.risks import is_block
from graphfix.passes.gradients.gradient_edits import block, is_zero


@rule("zero-factor", on=("Sqrt", "Pow"), promise=Promise.KEEPS_FINITE_VALUES)
def zero_factor(node: Node, context: Context) -> Outcome | None:
    """Keep a zero coefficient or a relu under a root, and a zero exponent, from meeting an infinite slope later."""
    edit, facts = context.edit, context.facts
    if not is_steep(facts[Ranges], node) or not facts[Reach].is_exposed(node):
        return None
    path = [node]
    while (inner := path[-1].inputs[0].node).op in kinds.COPIES | kinds.SUMS | kinds.DIVISIONS | {"Identity", "Cast"}:
        path.append(inner)
    if node.op == "Pow" and facts[Ranges](node.inputs[1]).zero and not is_block(node.inputs[0].node):
        gated = edit.emit(lambda x, power: block(x, is_zero(x) & is_zero(power)), *node.inputs)
        edit.set_input(node, 0, gated)
    elif inner.op == "Relu" or (inner.op == "Mul" and all(facts[Ranges](operand).zero for operand in inner.inputs)):

        def rebuilt(*inputs: tf.Tensor) -> tf.Tensor:
            drops = [inputs[0] <= 0] if inner.op == "Relu" else [is_zero(other) for other in inputs[::-1]]
            value = replay(inner, list(map(block, inputs, drops)))[0]
            for later in path[:0:-1]:
                value = replay(later, [value, *map(edit.tensor, later.inputs[1:])])[0]
            return value

        if all(is_block(operand.node) for operand in inner.inputs):
            return None
        edit.set_input(node, 0, edit.emit(rebuilt, *inner.inputs))
    else:
        return None
    return Repaired(f"The infinite slope of this {node.op} at 0 could meet a zero factor. Their product is now 0.")
