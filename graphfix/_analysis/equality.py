"""Value numbering: shows that two values are equal because they are made in the same way.

What counts as equal differs by purpose. A repair of a gradient must not take `stop_gradient(x)` for `x`, and a search
for a vector's norm may take a reshape of it for the vector. Each purpose is a subclass of `Equality`.
"""

import functools
from collections.abc import Generator, Hashable, Sequence

from graphfix._analysis.base import Analysis, Facts
from graphfix._ir.graph import Value
from graphfix._ir.ops import is_pure, operation_key
from graphfix._ir.paths import walk

# What makes a value: a key for the op, and the operands. Two values are equal if their keys and operands are.
Definition = tuple[Hashable, Sequence[Value]]

_DEEPEST_COMPARISON = 5


class Equality(Analysis[int]):
    """Called on a value, it gives a number that all equal values share. `key` is the same with a bounded search."""

    unknown = -1  # what a value that depends on itself sees

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._numbers: dict[Hashable, int] = {}

    def original(self, value: Value) -> Value | None:
        """The value that this one is a mere copy of, if any."""
        return None

    def definition(self, value: Value) -> Definition | None:
        """None if the value is known to equal nothing but itself and its copies."""
        raise NotImplementedError

    def transfer(self, value: Value) -> Generator[Value, int, int]:
        if (original := self.original(value)) is not None:
            return (yield original)
        key, operands = self.definition(value) or (value, ())
        numbers = []
        for operand in operands:
            numbers.append((yield operand))
        return self._number(value if self.unknown in numbers else key, numbers)

    def key(self, value: Value, depth: int) -> int:
        """Equal for values that are made in the same way from the same values, at most `depth` ops earlier.

        No value's key is remembered, so the answer holds for the graph as it is now, also in the middle of a repair.
        """

        @functools.cache
        def key_of(value: Value, depth: int) -> int:
            *_, value = walk([value], lambda copy: filter(None, [self.original(copy)]))
            key, operands = self.definition(value) or (value, ())
            if operands and not depth:
                key, operands = value, ()
            return self._number(key, [key_of(operand, depth - 1) for operand in operands])

        return key_of(value, depth)

    def _number(self, key: Hashable, operands: Sequence[int]) -> int:
        return self._numbers.setdefault((key, *operands), len(self._numbers))


class _SameValue(Equality):
    def original(self, value: Value) -> Value | None:
        return self.facts.source(value)

    def definition(self, value: Value) -> Definition | None:
        node = value.node
        if node.op in ("ReadVariableOp", "ResourceGather"):  # reads that wait for the same ops see the same writes
            return (operation_key(node), node.graph, frozenset(node.controls)), node.inputs
        is_computed = is_pure(node) and (node.inputs or node.op == "Const")
        return ((operation_key(node), value.index), node.inputs) if is_computed else None


def same(facts: Facts, first: Value, second: Value, depth: int = _DEEPEST_COMPARISON) -> bool:
    """Whether two values are always equal: the same ops on the same inputs, or two reads with no write between."""
    first, second = facts.root(first), facts.root(second)
    if first is second or first.op != second.op:
        return first is second
    return facts[_SameValue].key(first, depth) == facts[_SameValue].key(second, depth)
