"""The exact exponent of an op that raises its operand to a constant power, in any spelling."""

from fractions import Fraction

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._ir.graph import Node
from graphfix.passes.gradients.backward.region import scalar

POWERS = {"Square": Fraction(2), "Sqrt": Fraction(1, 2), "Rsqrt": Fraction(-1, 2)}
POWERS |= dict.fromkeys(kinds.RECIPROCALS, Fraction(-1))


def power_of(facts: Facts, node: Node) -> Fraction | None:
    return scalar(facts, node.inputs[1]) if node.op == "Pow" else POWERS.get(node.op)
