"""Works out, for each tensor of a backward pass, why its elements may be zero and whether they may be infinite.

A *cotangent* is such a tensor: the gradient of the loss with respect to some forward value. Backpropagation multiplies
it by one slope after another. Where a cotangent is 0 and the next slope is infinite, the right result depends on why:

- A mask left the value out of the loss, as in `where(x > 0, log(x), 0)`. The product is 0.
- A weight of 0 or a clamp flattened the loss, as in `w * sqrt(x)`. The product is 0, but a NaN in the data stays.
- An earlier slope happened to be 0, as in `sqrt(x) ** 2`. The product has a limit that is not 0, so the NaN stays.

This analysis says which of these can happen. Where several can, `shadows.py` tells them apart at run time.
"""

import enum
import functools
import operator
from collections.abc import Generator
from dataclasses import dataclass, replace

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.links import sources
from graphfix._analysis.provenance import Provenance, Step, is_float
from graphfix._engine.rules import is_final
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.ops import CALLS, WHILES
from graphfix.passes.gradients.backward.gates import gated, is_alarm
from graphfix.passes.gradients.backward.promises import CHOSEN, is_promised
from graphfix.passes.gradients.masks.risks import is_weight
from graphfix.passes.gradients.masks.selects import Zeros, guards_steep_norm, picks_by_mask, select_zeros
from graphfix.passes.gradients.ranges.growth import Growth, Growths, saturates
from graphfix.passes.gradients.ranges.ingredients import Ingredients
from graphfix.passes.gradients.ranges.norm_forms import Flatness, NormForms, is_root_of_zero
from graphfix.passes.gradients.ranges.ranges import Ranges, is_always_zero, is_steep

_SCALE_THE_FIRST = kinds.MOVES | kinds.SUMS | kinds.DIVISIONS | {"DivNoNan"}
_CARRY_ALL = kinds.LINEAR | kinds.JOINS | kinds.SELECTS | kinds.CONTRACTIONS
_CARRY_ALL |= kinds.PRODUCTS | kinds.SPLITS | {"Complex"}


class Infinity(enum.IntEnum):
    """How steep a slope a gradient may hold while the loss is finite."""

    NONE = 0
    MILD = 1  # as steep as a square root at most, so that a smooth function with slope 0 cancels it
    STRONG = 2


@dataclass(frozen=True)
class Cotangent:
    zeros: Zeros = Zeros.CHANCE  # the strongest reason that some of its zeros have
    weighted: bool = False  # a weight or a clamp may have zeroed it, which cancels an infinite slope but not a NaN
    infinite: Infinity = Infinity.NONE
    may_have_accidental_zeros: bool = False  # a slope may be 0 here by chance; such a zero must cancel nothing
    passed_a_matmul: bool = False  # a mask's zeros are followed through one matrix product, and not through a second
    crossed_a_call: bool = False  # beyond a call, a mask's zeros look like accidental ones until it is inlined
    weights: int = 0  # the `Ingredients` of the factors that made it `weighted`


def _joined(parts: list[Cotangent]) -> Cotangent:
    """What may be true of a cotangent that is made from several."""
    strongest = max(parts, key=lambda part: part.zeros, default=Cotangent())
    return replace(
        strongest,
        weighted=any(part.weighted for part in parts),
        infinite=max((part.infinite for part in parts), default=Infinity.NONE),
        may_have_accidental_zeros=any(part.may_have_accidental_zeros for part in parts),
        crossed_a_call=any(part.crossed_a_call for part in parts),
        weights=functools.reduce(operator.or_, (part.weights for part in parts), 0),
    )


class Cotangents(Analysis[Cotangent]):
    unknown = Cotangent()

    def transfer(self, value: Value) -> Generator[Value, Cotangent, Cotangent]:
        node, provenance = value.node, self.facts[Provenance]
        if not is_float(value) or not (provenance.from_gradient(value) or provenance.is_backward(node)):
            return Cotangent()
        parts = []
        for operand in sources(self.facts, value) or carriers(node):
            parts.append((yield operand))
        found = _joined(parts)
        comes_round_a_loop = loop_of(self.facts, value) is not None  # and is not known yet
        if comes_round_a_loop or self._is_unexplained(node, bool(parts)):
            found = replace(found, may_have_accidental_zeros=True)
        if node.op in kinds.CONTRACTIONS:
            passes = found.zeros == Zeros.MASKED and not found.passed_a_matmul
            zeros, is_accidental = Zeros.MASKED if passes else Zeros.CHANCE, found.may_have_accidental_zeros
            return Cotangent(zeros, may_have_accidental_zeros=is_accidental, passed_a_matmul=passes)
        if node.op == "DivNoNan":
            found = replace(found, weighted=True)
        if own_zeros := self.made(node):
            zeros = own_zeros if found.passed_a_matmul else max(own_zeros, found.zeros)
            return replace(found, zeros=zeros, passed_a_matmul=False)
        if found.zeros and (node.op == ARG or node.op in CALLS):
            found = replace(found, crossed_a_call=True)
        step = provenance.step(node)
        return found if step is None else self._times_slope(found, step)

    def _times_slope(self, found: Cotangent, step: Step) -> Cotangent:
        """What a cotangent becomes when it is multiplied by the slope of a forward op."""
        if not step.forward.alive:  # another repair has just replaced that op, so its slope is not known
            return replace(found, may_have_accidental_zeros=True)
        if has_true_zeros(self.facts, step):
            weight = self.facts[Ingredients](step.factor) if step.forward.op == "Mul" else 0
            found = replace(found, weighted=True, weights=found.weights | weight)
        elif self._may_be_flat(step):
            found = replace(found, may_have_accidental_zeros=True)
        return replace(found, infinite=Infinity(min(found.infinite + self._steepness(step), Infinity.STRONG)))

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
        if forward.op in kinds.PRODUCTS:
            is_second_order = self.facts[Provenance].is_backward(forward)
            return ranges(step.factor).zero and (
                is_second_order or self.facts[Ingredients].are_related(*forward.inputs)
            )
        if forward.op in kinds.DIVISIONS:
            return not self.facts[NormForms].is_fixed(forward.inputs[1])
        if forward.op in kinds.NEVER_FLAT or (forward.op == "Pow" and ranges(forward.inputs[1]).high <= 1):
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
        """How infinite the step's own slope may be, where the forward op's value is finite."""
        ranges, forward = self.facts[Ranges], step.forward
        if forward.op in ("Mul", "MulNoNan", "Xlogy"):  # the slope of p * log(p)
            growth = self.facts[Growths](step.factor)
            return Infinity.MILD if growth == Growth.LOGARITHMIC else Infinity.NONE
        if not is_steep(ranges, forward):
            return Infinity.NONE
        if is_root_of_zero(self.facts, forward) and self.facts[NormForms](forward.inputs[0]).flat == Flatness.YES:
            return Infinity.NONE  # safe-norm repairs it
        return Infinity.MILD if is_mild(self.facts, forward) else Infinity.STRONG


def loop_of(facts: Facts, value: Value) -> Node | None:
    """The loop, if the value is an argument of its body that changes from turn to turn."""
    graph = value.node.graph
    loops = [site for site in facts.sites.of(graph) if site.op in WHILES] if value.op == ARG else []
    return loops[0] if loops and facts.sites.passed(value) is None else None


def is_mild(facts: Facts, steep: Node) -> bool:
    """Whether any zero slope before a steep op cancels its infinite one. In `(x ** 3) ** (1 / 3)` it does not."""
    return (
        steep.op != "Pow" or facts[Ranges](steep.inputs[1]).low >= 0.5 or bool(facts[NormForms](steep.inputs[0]).flat)
    )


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


def carriers(node: Node) -> list[Value]:
    """The inputs of a backward op whose zeros stay zeros."""
    if is_alarm(node):
        return gated(node.output)
    if node.op in kinds.ZERO_FILLS:
        return [node.inputs[kinds.ZERO_FILLS[node.op]]]
    if node.op in _SCALE_THE_FIRST:
        return node.inputs[:1]
    return node.inputs if node.op in _CARRY_ALL or node.op.endswith("Grad") else []
