"""Which forward values would put NaN into a gradient if they were left out of the loss."""

import enum
import functools
import operator
from collections.abc import Generator
from dataclasses import dataclass

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.links import sources
from graphfix._ir.graph import Node, Value
from graphfix.passes.gradients.backward.gates import gated, is_alarm, is_block, is_gate
from graphfix.passes.gradients.ranges.ingredients import Ingredients
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges, is_steep

# Ops through which a mask can be carried back: the rest of their inputs are indices, shapes and axes.
STRUCTURAL = kinds.MOVES | kinds.JOINS | kinds.SUMS | kinds.SEGMENT_SUMS | kinds.EXTREMES | kinds.CONTRACTIONS
TRANSPARENT = kinds.DIFFERENTIABLE | kinds.ROW_WISE | STRUCTURAL | {"EnsureShape"}
_NONLINEAR = kinds.CURVED | kinds.ROW_WISE | kinds.CONTRACTIONS


class Hazard(enum.Flag):
    NONE = 0
    STEEP = enum.auto()  # a finite value with an infinite slope
    INF = enum.auto()
    NAN = enum.auto()
    DATA = enum.auto()  # a slope that is NaN if an input is


@dataclass(frozen=True)
class Risk:
    hazards: Hazard = Hazard.NONE
    sealed: bool = False  # every gradient that goes on from here meets a gate first


class Risks(Analysis[Risk]):
    unknown = Risk()

    def transfer(self, value: Value) -> Generator[Value, Risk, Risk]:
        node = value.node
        if is_gate(node) or self.facts[NormForms].is_fixed(value) or (is_alarm(node) and not gated(value)):
            return Risk(sealed=True)
        copied = sources(self.facts, value)
        if not copied and node.op not in TRANSPARENT:
            return Risk()
        parts = []
        for operand in copied or node.inputs:
            parts.append((yield operand))
        sealed = all(part.sealed for part in parts)
        hazards = functools.reduce(operator.or_, (part.hazards for part in parts))
        if node.op in kinds.CONTRACTIONS:
            hazards &= Hazard.NAN | Hazard.INF if self.facts[Ranges](value).nan else Hazard.NONE
        return Risk(hazards if sealed else hazards | self.own(node), sealed)

    def own(self, node: Node) -> Hazard:
        """What may be wrong with the slope of this one op."""
        ranges = self.facts[Ranges]
        if node.op not in _NONLINEAR:
            return Hazard.NONE
        inputs = node.inputs
        if node.op in ("Mul", "MulNoNan", *kinds.CONTRACTIONS):  # each is the slope with respect to the other
            inputs = [x for x, other in zip(inputs, inputs[::-1]) if not self(other).sealed]
        elif node.op in kinds.DIVISIONS and self(inputs[1]).sealed:
            inputs = inputs[1:]
        known = [ranges(value) for value in inputs]
        found = Hazard.STEEP if is_steep(ranges, node) else Hazard.NONE
        if node.op in kinds.CONTRACTIONS:
            return Hazard.NAN if any(part.nonfinite for part in known) else found
        if node.op == "Atan2" and all(ranges(x).zero and not is_block(x.node) for x in inputs):
            found |= Hazard.NAN
        if node.op in kinds.DIVISIONS:
            known.append(ranges(node.inputs[1]).reciprocal())
        elif node.op not in kinds.PRODUCTS:
            known.append(ranges(node.output))
        for hazard, field in ((Hazard.INF, "inf"), (Hazard.NAN, "nan"), (Hazard.DATA, "raw")):
            found |= hazard if any(getattr(part, field) for part in known) else Hazard.NONE
        return found


def is_weight(facts: Facts, product: Node, position: int) -> bool:
    """Whether a factor may be 0, and then cancels an infinite slope of the other factor.

    A factor that shares an input with the other must be smooth, and the other continuous. Otherwise the product may
    have a slope: `sqrt(x) * sqrt(x)` is x, and so is `r * cos(atan2(y, x))`.
    """
    weight, term = product.inputs[position], product.inputs[1 - position]
    if not facts[Ranges](weight).zero:
        return False
    hazards = facts[Risks](term).hazards
    doubtful = hazards & (Hazard.INF | Hazard.NAN) or hazards & facts[Risks](weight).hazards & Hazard.STEEP
    return not (doubtful and facts[Ingredients].are_related(weight, term))
