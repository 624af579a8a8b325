"""Which axes of unknown length are sure to be equally long, so that nothing is broadcast along them."""

from collections.abc import Generator
from itertools import zip_longest

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis
from graphfix._analysis.constants import Constants
from graphfix._ir.graph import Value

Length = int | frozenset[tuple[Value, int]]  # a number, or the axes of open length whose broadcast it is


class Lengths(Analysis[tuple[Length, ...] | None]):
    """The length of each axis, or None if the rank is unknown."""

    unknown = None

    def transfer(self, value: Value) -> Generator[Value, tuple[Length, ...] | None, tuple[Length, ...] | None]:
        node, shape = value.node, value.shape
        if shape.rank is None:
            return None
        own = tuple(frozenset({(value, axis)}) if n is None else n for axis, n in enumerate(shape.as_list()))
        found: tuple[Length, ...] | None = None
        if shape.is_fully_defined():
            return own
        if node.op in kinds.BROADCASTING | {"Identity", "StopGradient"}:
            found = ()
            for operand in node.inputs:
                found = _broadcast(found, (yield operand))
        elif node.op == "Select":
            found = yield node.inputs[1]
        elif node.op in ("BroadcastTo", "Reshape") and node.inputs[1].op == "Shape":
            found = yield node.inputs[1].node.inputs[0]
        elif node.op in kinds.REDUCTIONS and (axes := self.facts[Constants](node.inputs[1])) is not None:
            before = (yield node.inputs[0]) or ()
            gone = {int(axis) % max(1, len(before)) for axis in axes.ravel()}
            kept = [axis for axis in range(len(before)) if node.attr("keep_dims") or axis not in gone]
            found = tuple(1 if axis in gone else before[axis] for axis in kept)
        return found if found is not None and len(found) == len(own) else own

    def stretches_only_ones(self, operand: Value, result: Value) -> bool:
        """Whether an elementwise op broadcasts its operand along no axes but those that are known to have length 1."""
        small, large = self(operand), self(result)
        return small is not None and large is not None and all(a in (1, b) for a, b in zip(small[::-1], large[::-1]))


def _broadcast(first: tuple[Length, ...] | None, second: tuple[Length, ...] | None) -> tuple[Length, ...] | None:
    if first is None or second is None:
        return None
    return tuple(_longer(a, b) for a, b in zip_longest(first[::-1], second[::-1], fillvalue=1))[::-1]


def _longer(a: Length, b: Length) -> Length:
    if isinstance(a, int):
        return b if a == 1 else a
    if isinstance(b, int):
        return a if b == 1 else b
    return a | b
