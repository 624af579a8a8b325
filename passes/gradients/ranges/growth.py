"""How fast a value runs to infinity, which decides whether a zero that it meets wins.

`1 / (1 + exp(x))` is flat where `exp(x)` overflows. `1 / (1 + 1 / x)` has slope 1 where `1 / x` is infinite.
"""

import enum
from collections.abc import Generator

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.links import sources
from graphfix._analysis.provenance import is_float
from graphfix._ir.graph import Node, Value
from graphfix.passes.gradients.ranges.ranges import Ranges


class Growth(enum.Flag):
    NONE = 0
    LOGARITHMIC = enum.auto()
    POWER = enum.auto()  # a pole, or a rate that is not known
    EXPONENTIAL = enum.auto()  # or faster, as an infinite constant is


class Growths(Analysis[Growth]):
    """Each rate at which some element of a value may be infinite."""

    unknown = Growth.POWER | Growth.LOGARITHMIC

    def transfer(self, value: Value) -> Generator[Value, Growth, Growth]:
        ranges, node = self.facts[Ranges], value.node
        if not ranges(value).inf:
            return Growth.NONE
        if node.op in kinds.LOGARITHMIC:
            factor = (yield node.inputs[0]) if len(node.inputs) == 2 else Growth.NONE
            return Growth.LOGARITHMIC | factor
        found = Growth.NONE
        for operand in filter(is_float, sources(self.facts, value) or node.inputs):
            found |= yield operand
        if node.op in kinds.EXPONENTIALS or (node.op == "Pow" and not ranges(node.inputs[0]).zero and not found):
            return Growth.POWER if Growth.LOGARITHMIC in found else Growth.EXPONENTIAL
        if node.op in kinds.DIVISIONS:
            return found | Growth.POWER if ranges(node.inputs[1]).zero else found
        if node.op == "Pow" and ranges(node.inputs[1]).low > 0:
            return found or Growth.EXPONENTIAL
        if node.op in kinds.CURVED and node.op not in ("Mul", "MulNoNan", "Square", "Sqrt", "Abs"):
            return found | Growth.POWER
        return found or Growth.EXPONENTIAL


def saturates(facts: Facts, node: Node) -> bool:
    """Whether an input of the op may be infinite, and the op then flattens out faster than that input grows."""
    if node.op not in kinds.SATURATING:
        return False
    ranges, growths = facts[Ranges], facts[Growths]
    if node.op in kinds.CLAMPS or node.op in kinds.EXTREMES:
        return any(ranges(operand).inf for operand in node.inputs)
    growth = growths(node.inputs[node.op in kinds.DIVISIONS])
    if node.op in kinds.LEVELLING_OFF:
        return bool(growth) and Growth.LOGARITHMIC not in growth
    if node.op in kinds.DIVISIONS and ranges(node.inputs[0]).inf:
        return False  # exp(88) / exp(89) comes out as 0, and is not
    return growth == Growth.EXPONENTIAL and (node.op != "Pow" or ranges(node.inputs[1]).high < 0)


def flattens_a_pole(facts: Facts, node: Node) -> bool:
    """Whether the op is like the exponential in `exp(-1 / x)`."""
    return node.op in kinds.LEVELLING_OFF and saturates(facts, node) and Growth.POWER in facts[Growths](node.inputs[0])


def may_share_an_overflow(facts: Facts, node: Node) -> bool:
    """Whether the op is like `exp(x) / sum(exp(x))`, where one element's overflow makes its neighbours 0.

    To mask that element would hide the NaN that shows their gradients to be wrong.
    """
    if node.op not in kinds.DIVISIONS or node.inputs[1].shape == node.output.shape:
        return False
    return all(Growth.EXPONENTIAL in facts[Growths](operand) for operand in node.inputs)
