"""An optimizer computes the same rate again for each variable. These analyses show that it is the same."""

from collections.abc import Generator

from graphfix._analysis.base import Analysis
from graphfix._analysis.constants import Constants
from graphfix._analysis.equality import Definition, Equality
from graphfix._analysis.variables import Order
from graphfix._ir.calls import bodies
from graphfix._ir.graph import Value
from graphfix._ir.ops import IDENTITIES, is_pure, operation_key


class EqualScalars(Equality):
    """Compares constants, and single numbers that are computed from constants and variables."""

    def original(self, value: Value) -> Value | None:
        return self.facts.source(value) if self.facts[Constants](value) is None and _is_single_number(value) else None

    def definition(self, value: Value) -> Definition | None:
        node = value.node
        if (known := self.facts[Constants](value)) is not None:
            return (value.dtype, known.shape, known.tobytes()), ()
        if not _is_single_number(value):
            return None
        if node.op == "ReadVariableOp":
            return self.facts[Order].moment_of(node), ()
        is_computed = node.inputs and is_pure(node) and node.op not in IDENTITIES
        return ((operation_key(node), value.index), node.inputs) if is_computed else None


class IsSetting(Analysis[bool]):
    """Whether a value comes from constants and single-number variables alone, and not from the batch."""

    unknown = False

    def transfer(self, value: Value) -> Generator[Value, bool, bool]:
        scalars = self.facts[EqualScalars]
        if (original := scalars.original(value)) is not None:
            return (yield original)
        if (definition := scalars.definition(value)) is None:
            return False
        for operand in definition[1]:
            if not (yield operand):
                return False
        return True


def _is_single_number(value: Value) -> bool:
    return value.shape.num_elements() == 1 and not bodies(value.node)
