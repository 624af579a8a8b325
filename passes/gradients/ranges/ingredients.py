"""Which inputs a value varies with. A zero and an infinity that share an input may cancel, as in `sin(x) * (1 / x)`."""

from collections.abc import Generator

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.links import Origins, sources
from graphfix._analysis.provenance import carries
from graphfix._ir.graph import Value
from graphfix._ir.ops import VARIABLE_READS

_UNDERFLOW = 1  # the bit that stands for the ops that underflow, such as Exp


class Ingredients(Analysis[int]):
    """A bit for each float input and variable behind a value. A mask has none, since it is made by a comparison."""

    unknown = -1  # every bit

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._bits: dict[Value, int] = {}

    def transfer(self, value: Value) -> Generator[Value, int, int]:
        node = value.node
        if not carries(value) or node.op in kinds.CONSTANTS:
            return 0
        operands = sources(self.facts, value) or node.inputs
        if node.op in VARIABLE_READS or not operands:
            origin = self.facts[Origins].of(operands[0] if operands else value)
            return self._bits.setdefault(origin, 2 << len(self._bits))
        found = _UNDERFLOW if node.op in kinds.UNDERFLOWING else 0
        for operand in operands:
            found |= yield operand
        return found

    def are_related(self, first: Value, second: Value) -> bool:
        return self.has_any(first, self(second))

    def has_any(self, value: Value, ingredients: int) -> bool:
        return bool(self(value) & ingredients & ~_UNDERFLOW)

    def may_underflow(self, value: Value) -> bool:
        """Whether a zero in the value may stand for a number that is only very small."""
        return bool(self(value) & _UNDERFLOW)
