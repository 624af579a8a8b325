"""Why the elements of a gradient may be zero or infinite."""

import enum
import functools
import operator
from collections.abc import Generator
from dataclasses import dataclass

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.links import sources
from graphfix._analysis.provenance import Provenance, Step, is_float
from graphfix._engine.rules import is_final
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.ops import CALLS, WHILES
from graphfix.passes.gradients.analysis.gates import gated, is_alarm
from graphfix.passes.gradients.analysis.growth import Growth, Growths, saturates
from graphfix.passes.gradients.analysis.ingredients import Ingredients
from graphfix.passes.gradients.analysis.masks import Zeros, guards_steep_norm, picks_by_mask, select_zeros
from graphfix.passes.gradients.analysis.norms import Flatness, Forms, is_root
from graphfix.passes.gradients.analysis.promises import CHOSEN, is_promised
from graphfix.passes.gradients.analysis.ranges import Ranges, is_steep
from graphfix.passes.gradients.analysis.risks import is_weight

_SCALE_THE_FIRST = kinds.MOVES | kinds.SUMS | kinds.DIVISIONS | {"DivNoNan"}
_NEVER_FLAT = kinds.LOGS | kinds.RECIPROCALS | {"Acos", "Asin", "Atanh", "Rsqrt", "Sqrt"}  # at a finite input
_CARRY_ALL = kinds.LINEAR | kinds.JOINS | kinds.SELECTS | kinds.CONTRACTIONS
_CARRY_ALL |= {"Mul", "MulNoNan", "Complex", "Unpack", "Split", "SplitV"}


class Infinity(enum.IntEnum):
    """How steep a slope a gradient may hold while the loss is finite."""

    NONE = 0
    MILD = 1  # as steep as a square root at most, so that a smooth function with slope 0 cancels it
    STRONG = 2


@dataclass(frozen=True)
class Cotangent:
    zeros: Zeros = Zeros.CHANCE
    weighted: bool = False  # a weight or a clamp may have zeroed it, which cancels an infinite slope but not a NaN
    infinite: Infinity = Infinity.NONE
    accidental: bool = False  # it may also be 0 as the slope of x**2 is at 0, which must not cancel an infinite slope
    mixed: bool = False  # the zeros have been through a matrix product; they are not followed through a second
    blurred: bool = False  # its zeros have crossed a call, beyond which they look like those that chance made
    weights: int = 0  # the `Ingredients` of the factors that made it `weighted`


class Cotangents(Analysis[Cotangent]):
    unknown = Cotangent()

    def transfer(self, value: Value) -> Generator[Value, Cotangent, Cotangent]:
        node, provenance = value.node, self.facts[Provenance]
        if not is_float(value) or not (provenance.from_gradient(value) or provenance.is_backward(node)):
            return Cotangent()
        parts = []
        for operand in sources(self.facts, value) or carriers(node):
            parts.append((yield operand))
        found = max(parts, key=lambda part: part.zeros, default=Cotangent())
        accidental = any(part.accidental for part in parts) or self._is_unexplained(node, bool(parts))
        accidental |= loop_of(self.facts, value) is not None  # what comes round the loop is not known yet
        if node.op in kinds.CONTRACTIONS:
            passes = found.zeros == Zeros.MASKED and not found.mixed
            return Cotangent(Zeros.MASKED if passes else Zeros.CHANCE, accidental=accidental, mixed=passes)
        weighted = node.op == "DivNoNan" or any(part.weighted for part in parts)
        infinite = max((part.infinite for part in parts), default=Infinity.NONE)
        blurred = any(part.blurred for part in parts)
        weights = functools.reduce(operator.or_, (part.weights for part in parts), 0)
        if zeros := self.made(node):
            zeros = max(zeros, Zeros.CHANCE if found.mixed else found.zeros)
            return Cotangent(zeros, weighted, infinite, accidental, blurred=blurred, weights=weights)
        blurred |= bool(found.zeros) and (node.op == ARG or node.op in CALLS)
        if (step := provenance.step(node)) is not None and not step.forward.alive:
            accidental = True  # another repair has just replaced the forward op
        elif step is not None:
            true_zeros = has_true_zeros(self.facts, step)
            weighted = weighted or true_zeros
            if true_zeros and step.forward.op == "Mul":
                weights |= self.facts[Ingredients](step.factor)
            accidental |= not true_zeros and self._may_be_flat(step)
            infinite = Infinity(min(infinite + self._steepness(step), Infinity.STRONG))
        return Cotangent(found.zeros, weighted, infinite, accidental, found.mixed, blurred, weights)

    def _is_unexplained(self, node: Node, is_followed: bool) -> bool:
        """Whether the op changes a gradient in a way that is not known, and so may zero it."""
        provenance = self.facts[Provenance]
        if not is_followed:
            return any(map(provenance.from_gradient, node.inputs)) and node.op not in kinds.BARRIERS
        if node.op != "Mul" or provenance.step(node) is not None:
            return False
        return all(self.facts[Ranges](factor).zero for factor in node.inputs)

    def _may_be_flat(self, step: Step) -> bool:
        """Whether the step's slope may be 0."""
        forward, ranges = step.forward, self.facts[Ranges]
        if forward.op in ("Mul", "MulNoNan"):
            is_second_order = self.facts[Provenance].is_backward(forward)
            return ranges(step.factor).zero and (
                is_second_order or self.facts[Ingredients].are_related(*forward.inputs)
            )
        if forward.op in kinds.DIVISIONS:
            return not self.facts[Forms].is_fixed(forward.inputs[1])
        if forward.op in _NEVER_FLAT or (forward.op == "Pow" and ranges(forward.inputs[1]).high <= 1):
            return ranges(forward.inputs[0]).inf
        return forward.op in kinds.CURVED

    def made(self, node: Node) -> Zeros:
        """The zeros that this backward op itself puts into a gradient."""
        provenance = self.facts[Provenance]
        if node.op in kinds.ZERO_FILLS:
            return Zeros.MASKED if picks_by_mask(self.facts, node) else Zeros.DROPPED
        if node.op not in kinds.SELECTS:
            return Zeros.DROPPED if node.op == "MulNoNan" else Zeros.CHANCE
        if CHOSEN in node.name or is_final(node):
            return Zeros.CHANCE
        test = node.inputs[0].node
        if provenance.is_guard(node.output) or (test.op in kinds.COMPARISONS and provenance.is_backward(test)):
            return Zeros.CHANCE  # it belongs to a repair, or to the gradient of a clamp
        if step := provenance.step(node):
            selects = provenance.alike(step.forward) if step.forward.op in kinds.SELECTS else []
            return max((select_zeros(self.facts, select, step.position) for select in selects), default=Zeros.CHANCE)
        if not any(is_always_zero(self.facts, branch) for branch in node.inputs[1:]):
            return Zeros.CHANCE
        # A conditional that became a Select has no forward Select to match. A repair's gate is no mask.
        return Zeros.DROPPED if is_promised(node) else Zeros.MASKED

    def _steepness(self, step: Step) -> Infinity:
        ranges, forward = self.facts[Ranges], step.forward
        if forward.op in ("Mul", "MulNoNan", "Xlogy"):  # the slope of p * log(p)
            growth = self.facts[Growths](step.factor)
            return Infinity.MILD if growth == Growth.LOGARITHMIC else Infinity.NONE
        if not is_steep(ranges, forward):
            return Infinity.NONE
        if is_root(self.facts, forward) and self.facts[Forms](forward.inputs[0]).flat == Flatness.YES:
            return Infinity.NONE  # safe-norm repairs it
        return Infinity.MILD if is_mild(self.facts, forward) else Infinity.STRONG


def loop_of(facts: Facts, value: Value) -> Node | None:
    """The loop, if the value is an argument of its body that changes from turn to turn."""
    graph = value.node.graph
    loops = [site for site in facts.sites.of(graph) if site.op in WHILES] if value.op == ARG else []
    return loops[0] if loops and facts.sites.passed(value) is None else None


def is_mild(facts: Facts, steep: Node) -> bool:
    """Whether any zero slope before a steep op cancels its infinite one. In `(x ** 3) ** (1 / 3)` it does not."""
    return steep.op != "Pow" or facts[Ranges](steep.inputs[1]).low >= 0.5 or bool(facts[Forms](steep.inputs[0]).flat)


def has_true_zeros(facts: Facts, step: Step) -> bool:
    """Whether a zero slope in this step means that the loss is flat there, however steep the op before it is.

    That holds for a weight, a clamp and a saturated function. It does not for the square in `sqrt(x) ** 2`.
    """
    forward, provenance = step.forward, facts[Provenance]
    if not forward.alive or guards_steep_norm(facts, forward):
        return False
    if forward.op == "Mul":
        position = int(provenance.origin(forward.inputs[1]) is provenance.origin(step.factor))
        return not provenance.is_backward(forward) and is_weight(facts, forward, position)
    return forward.op in kinds.CLAMPS or forward.op in kinds.EXTREMES or saturates(facts, forward)


def is_always_zero(facts: Facts, value: Value) -> bool:
    known = facts[Ranges](value)
    return known.low == known.high == 0


def carriers(node: Node) -> list[Value]:
    """The inputs of a backward op whose zeros stay zeros."""
    if is_alarm(node):
        return gated(node.output)
    if node.op in kinds.ZERO_FILLS:
        return [node.inputs[kinds.ZERO_FILLS[node.op]]]
    if node.op in _SCALE_THE_FIRST:
        return node.inputs[:1]
    return node.inputs if node.op in _CARRY_ALL or node.op.endswith("Grad") else []
