"""Value numbering: optimizers compute the same rate again for each variable, and this shows that it is the same."""

import bisect
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.constants import Constants
from graphfix._ir.calls import bodies
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import IDENTITIES, is_pure
from graphfix.passes.sparse.updates.updates import Updates
from graphfix.passes.sparse.variables import READS, accesses, handle_of


@dataclass(frozen=True, eq=False)
class Number:
    """One object for all values that are equal."""

    is_setting: bool  # it comes from constants and single-number variables alone, and not from the batch


class Numbering(Analysis[Number]):
    unknown = Number(False)

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._numbers: dict[Any, Number] = {}
        self._writes: dict[Value, list[int]] = {}

    def transfer(self, value: Value) -> Generator[Value, Number, Number]:
        node = value.node
        if (known := self.facts[Constants](value)) is not None:
            return self._number((value.dtype, known.shape, known.tobytes()), True)
        if value.shape.num_elements() != 1 or bodies(node):
            return Number(False)
        if node.op == "ReadVariableOp":
            return self._number(self.moment_of(node), True)
        if (source := self.facts.source(value)) is not None:
            return (yield source)
        if not node.inputs or not is_pure(node) or node.op in IDENTITIES:
            return Number(False)
        inputs = []
        for operand in node.inputs:
            inputs.append((yield operand))
        if self.unknown in inputs:
            return Number(False)
        return self._number((node.op, value.index, attribute_bytes(node), *inputs), all(x.is_setting for x in inputs))

    def _number(self, key: Any, is_setting: bool) -> Number:
        return self._numbers.setdefault(key, Number(is_setting))

    def moment_of(self, read: Node) -> tuple[Value, int]:
        """The variable, and how many writes to it come before the read."""
        handle, position = handle_of(read), self.facts[Updates].position
        if handle not in self._writes:
            writes = (node for node in accesses(handle) if node.op not in READS and node is not node.graph.sink)
            self._writes[handle] = sorted(map(position, writes))
        return handle, bisect.bisect(self._writes[handle], position(read))


def attribute_bytes(node: Node) -> tuple[tuple[str, bytes], ...]:
    """The attributes that bear on what an op computes."""
    named = sorted((name, attr) for name, attr in node.attrs.items() if not name.startswith("_"))
    return tuple((name, attr.SerializeToString(deterministic=True)) for name, attr in named)
