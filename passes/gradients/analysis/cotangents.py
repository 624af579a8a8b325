"""Why the elements of a gradient may be zero or infinite."""

import enum
from collections.abc import Generator
from dataclasses import dataclass, replace
from itertools import islice

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.links import same, sources
from graphfix._analysis.provenance import Provenance, Step, is_float
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import walk
from graphfix.passes.gradients.analysis.norms import Flatness, Forms, is_root
from graphfix.passes.gradients.analysis.ranges import Ranges, is_steep

_NEAREST = 12  # how many ops behind a predicate are searched for a random number
_HUGE = 1e3  # a Select that fills with more than this is masking scores before a softmax
_PIECES = kinds.DIFFERENTIABLE | {"EnsureShape"}


class Zeros(enum.IntEnum):
    CHANCE = 0
    SATURATED = 1  # where an infinite value was clamped to a finite one
    DROPPED = 2  # where a value was not selected
    MASKED = 3  # where a mask left a value out, which may be because the data there is no number


@dataclass(frozen=True)
class Cotangent:
    zeros: Zeros = Zeros.CHANCE
    witness: Value | None = None  # the same gradient earlier on, before it gained zeros of a weaker kind
    infinite: bool = False  # it may hold a slope that is infinite while the loss is finite
    mixed: bool = False  # the zeros have been through a matrix product; they are not followed through a second


class Cotangents(Analysis[Cotangent]):
    unknown = Cotangent()

    def transfer(self, value: Value) -> Generator[Value, Cotangent, Cotangent]:
        node, provenance = value.node, self.facts[Provenance]
        if not is_float(value) or not (provenance.from_gradient(value) or provenance.is_backward(node)):
            return Cotangent()
        copied, step = sources(self.facts, value), provenance.step(node)
        parts = []
        for operand in copied or _carriers(node):
            parts.append((yield operand))
        found = max(parts, key=lambda part: part.zeros, default=Cotangent())
        found = replace(found, infinite=any(part.infinite for part in parts))
        aligned = node.op in kinds.DIFFERENTIABLE or step is not None or node.op.endswith("Grad")
        if not aligned or node.op in ("AddN", "StridedSliceGrad", *kinds.CONTRACTIONS):
            found = replace(found, witness=None)
        if node.op in kinds.CONTRACTIONS:
            return (
                Cotangent(Zeros.MASKED, mixed=True) if found.zeros == Zeros.MASKED and not found.mixed else Cotangent()
            )
        if zeros := self._made(node, step):
            return Cotangent(max(zeros, Zeros.CHANCE if found.mixed else found.zeros), infinite=found.infinite)
        return found if step is None else self._through(step, found)

    def _made(self, node: Node, step: Step | None) -> Zeros:
        if node.op in kinds.ZERO_FILLS:
            return Zeros.MASKED if picks_by_mask(self.facts, node) else Zeros.DROPPED
        if node.op in kinds.SELECTS and step is not None:
            selects = self.facts[Provenance].alike(step.forward) if step.forward.op in kinds.SELECTS else []
            return max((select_zeros(self.facts, select, step.position) for select in selects), default=Zeros.CHANCE)
        if self.facts[Provenance].is_guard(node.output):
            return Zeros.CHANCE
        if node.op in kinds.SELECTS and any(_is_zero(self.facts, branch) for branch in node.inputs[1:]):
            return Zeros.MASKED  # a conditional that became a Select has no forward twin
        return Zeros.DROPPED if node.op == "MulNoNan" else Zeros.CHANCE

    def _through(self, step: Step, found: Cotangent) -> Cotangent:
        ranges, forward = self.facts[Ranges], step.forward
        weighted = forward.op == "Mul" and ranges(step.factor).zero
        if found.zeros >= Zeros.DROPPED and (weighted or forward.op in kinds.CLAMPS | kinds.EXTREMES):
            found = replace(found, witness=found.witness or step.gradient)
        if forward.op in kinds.SATURATING and any(ranges(operand).inf for operand in forward.inputs):
            found = replace(found, zeros=max(found.zeros, Zeros.SATURATED))
        entropy = (
            forward.op in ("Mul", "MulNoNan", "Xlogy") and ranges(step.factor).inf and is_log(self.facts, step.factor)
        )
        norm = is_root(self.facts, forward) and self.facts[Forms](forward.inputs[0]).flat == Flatness.YES
        return replace(found, infinite=True) if entropy or (is_steep(ranges, forward) and not norm) else found


def is_log(facts: Facts, value: Value) -> bool:
    return _behind(facts, facts[Provenance].origin(value), "Log")


def select_zeros(facts: Facts, select: Node, position: int) -> Zeros:
    """How a forward Select leaves out its input at a position. Dropout and piecewise functions are no masks."""
    predicate, other = select.inputs[0], select.inputs[3 - position]
    test, fill = facts.root(predicate).node, abs(facts[Ranges](other))
    if facts[Forms].is_fixed(select.inputs[position]):
        return Zeros.DROPPED
    while (test.op == "LogicalNot" or kinds.is_reshape(test)) and _shares_data(facts, select.inputs[position], other):
        test = facts.root(test.inputs[0]).node
    piecewise = test.op in kinds.COMPARISONS and is_float(test.inputs[0])
    piecewise = piecewise and (not facts[Forms].is_fixed(other) or same(facts, test.inputs[0], select.inputs[position]))
    piecewise = piecewise or (test.op == "Equal" and bool(facts[Forms](test.inputs[0]).bases))  # a norm's own guard
    return Zeros.DROPPED if piecewise or fill.low > _HUGE or _behind(facts, predicate, "Random") else Zeros.MASKED


def _shares_data(facts: Facts, branch: Value, other: Value) -> bool:
    """Whether a branch is an elementwise function of values that the other uses too: two pieces of one function."""

    def behind(end: Value, stops: list[Value]) -> list[Value]:
        def operands(value: Value) -> list[Value]:
            inputs = value.node.inputs if value not in stops and value.op in _PIECES else []
            return [facts.root(x) for x in inputs if is_float(x) and facts[Constants](x) is None]

        return list(islice(walk([facts.root(end)], operands), 2 * _NEAREST))

    shared = behind(other, [])
    own = behind(branch, shared)
    return len(own) < 2 * _NEAREST and all(value in shared or value.op in _PIECES for value in own)


def picks_by_mask(facts: Facts, node: Node) -> bool:
    """Whether the indices of a gather or a scatter are the places where a mask is true."""
    return any(not is_float(indices) and _behind(facts, indices, "Where") for indices in node.inputs)


def _behind(facts: Facts, value: Value, family: str) -> bool:
    """Whether an op of the family is among the nearest that make the value."""
    found = walk([value], lambda x: sources(facts, x) or [y for y in x.node.inputs if y.op != "Const"])
    return any(family in x.op and not x.op.startswith("Logical") for x in islice(found, 2 * _NEAREST))


def _is_zero(facts: Facts, value: Value) -> bool:
    known = facts[Ranges](value)
    return known.low == known.high == 0


def _carriers(node: Node) -> list[Value]:
    """The inputs of a backward op whose zeros stay zeros."""
    if node.op in kinds.ZERO_FILLS:
        return [node.inputs[kinds.ZERO_FILLS[node.op]]]
    if node.op in kinds.MOVES | kinds.SUMS | kinds.DIVISIONS or node.op == "DivNoNan":
        return node.inputs[:1]
    linear = kinds.LINEAR | kinds.JOINS | kinds.SELECTS | kinds.CONTRACTIONS
    known = node.op in linear or node.op in ("Mul", "MulNoNan", "Complex", "Unpack", "Split", "SplitV")
    return node.inputs if known or node.op.endswith("Grad") else []
