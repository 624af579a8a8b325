"""Whether a factor also stands inside its term, as `t` does in `t * logsumexp(q / t)`. Such a factor is no weight."""

from collections.abc import Generator
from dataclasses import dataclass

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.links import Origins, sources
from graphfix._analysis.provenance import is_float
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import SHAPES, VARIABLE_READS
from graphfix.passes.gradients.ranges.growth import Growth, Growths
from graphfix.passes.gradients.ranges.ranges import Ranges

_CONSTANT_ZERO = 1  # the bit of a value that is always 0


class _Causes(Analysis[int]):
    """A bit for each input and variable that a value varies with. A step count is one, and a boolean mask is none."""

    unknown = -1

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._bits: dict[Value, int] = {}

    def transfer(self, value: Value) -> Generator[Value, int, int]:
        node = value.node
        if (value.dtype is not None and value.dtype.is_bool) or node.op in SHAPES | {"Const", "OneHot"}:
            return 0
        operands = sources(self.facts, value) or node.inputs
        if node.op in VARIABLE_READS or not operands:
            origin = self.facts[Origins].of(operands[0] if operands else value)
            return self._bits.setdefault(origin, 2 << len(self._bits))
        if is_float(value) and node.op != "Cast":
            operands = [x for x in operands if x.dtype is None or not x.dtype.is_integer]  # indices, shapes and axes
        found = 0
        for operand in operands:
            found |= yield operand
        return found

    def of_zero(self, value: Value) -> int:
        known = self.facts[Ranges](value)
        return _CONSTANT_ZERO if known.low == known.high == 0 else self(value)


@dataclass(frozen=True)
class Pole:
    """Each field has the bits of `_Causes`."""

    divisors: int = 0  # of the divisors behind the value that may be 0
    essential: int = 0  # of those among them that feed an exponential, so that even a log of the value has a pole
    slow: int = 0  # of the logs that it is divided by, so that it may vanish more slowly than any power


class Poles(Analysis[Pole]):
    unknown = Pole()

    def transfer(self, value: Value) -> Generator[Value, Pole, Pole]:
        node, causes = value.node, self.facts[_Causes]
        if not is_float(value) or node.op in kinds.CONTRACTIONS | kinds.CONVOLUTIONS:
            return Pole()
        divisors = essential = slow = 0
        for operand in sources(self.facts, value) or node.inputs:
            part = yield operand
            divisors, essential, slow = divisors | part.divisors, essential | part.essential, slow | part.slow
        if node.op in kinds.FASTER_THAN_POWERS:
            essential |= divisors
        elif node.op == "Pow":
            essential |= self(node.inputs[1]).divisors
        if (divisor := self._divisor(node)) is not None:
            divisors |= causes.of_zero(divisor) if self.facts[Ranges](divisor).zero else 0
            slow |= causes(divisor) if Growth.LOGARITHMIC in self.facts[Growths](divisor) else 0
        return Pole(divisors, essential, slow)

    def _divisor(self, node: Node) -> Value | None:
        if node.op in kinds.DIVISIONS | {"Xdivy"}:
            return node.inputs[1]
        is_inverse = node.op == "Pow" and self.facts[Ranges](node.inputs[1]).low < 0
        return node.inputs[0] if is_inverse or node.op in kinds.RECIPROCALS | {"Rsqrt"} else None

    def may_cancel(self, factor: Value, term: Value) -> bool:
        """Whether the term may grow as fast as the factor vanishes, so that their product need not tend to 0."""
        causes, own, known = self.facts[_Causes], self(factor), self(term)
        if self.facts[Growths](term) != Growth.LOGARITHMIC:
            return bool(causes.of_zero(factor) & known.divisors)
        # In p * log(p), with p = softmax(q / t), the factor falls exponentially itself.
        return bool(causes.of_zero(factor) & known.essential & ~own.essential or own.slow & causes(term))
