"""What a mask, a list of indices or a weight is made from."""

import enum
from collections.abc import Generator

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis
from graphfix._analysis.constants import Constants
from graphfix._analysis.links import sources
from graphfix._analysis.provenance import is_float
from graphfix._ir.graph import Value
from graphfix._ir.ops import SHAPES
from graphfix.passes.gradients.ranges.ranges import is_nan_test

_ARITHMETIC = kinds.LINEAR | kinds.MOVES | kinds.JOINS | kinds.SUMS | kinds.DIVISIONS | kinds.CLAMPS
_ARITHMETIC |= kinds.BARRIERS | kinds.SELECTS | {"DivNoNan", "Mul"}


class Maker(enum.Flag):
    NONE = 0
    RANDOM = enum.auto()  # random numbers, as the mask of a dropout is
    PLACES = enum.auto()  # the places where a mask is true
    NAN_TEST = enum.auto()  # the user's test for NaN or infinity


class Makers(Analysis[Maker]):
    unknown = Maker.NONE

    def transfer(self, value: Value) -> Generator[Value, Maker, Maker]:
        node = value.node
        if "Random" in node.op:
            return Maker.RANDOM
        if is_nan_test(node):
            return Maker.NAN_TEST
        copied = sources(self.facts, value)
        if node.op in SHAPES or (is_float(value) and not copied and node.op not in _ARITHMETIC):
            return Maker.NONE
        found, has_data = Maker.PLACES if node.op == "Where" else Maker.NONE, False
        for operand in copied or node.inputs:
            made = yield operand
            found |= made
            has_data |= is_float(operand) and not made and self.facts[Constants](operand) is None
        if not is_float(value):
            return found
        return found & (Maker.NAN_TEST if has_data else ~Maker.PLACES)  # data that has passed a dropout is data
