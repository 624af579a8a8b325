"""Terms that also hold sums along axes and matrix products."""

import math
from collections import defaultdict
from fractions import Fraction

import numpy as np

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.axes import axis_map, contraction, long_axes, named_axes
from graphfix._analysis.constants import Constants
from graphfix._ir.graph import Node, Value
from graphfix.passes.gradients.algebra.terms import ONE, SUM, Atom, Term, Terms, leaves

# Atoms that sum over their axes. Their data is what they would give for a tensor of ones, if that is known.
TOTAL, MEAN = "total", "mean"
SUMMED = 10**6  # an axis number from here on stands for "the first summed axis", and so on
_ALSO_READ = kinds.SUMS | kinds.CONTRACTIONS | kinds.DIAGONALS | {"Tile", "BroadcastTo"}


class Indexed(Terms):
    """Also reads sums and matrix products. A summed axis gets a positive number, one that no inner sum uses."""

    def reads(self, node: Node) -> bool:
        return node.op in _ALSO_READ or super().reads(node)

    def combine(self, value: Value, parts: list[Term]) -> Term | None:
        node, operand = value.node, value.node.inputs[0]
        data = [part for part, x in zip(parts, node.inputs) if x.dtype == value.dtype]
        if operand.shape.rank is None or any(a.data.shape.rank is None for part in data for a in leaves(part)):
            return None
        if node.op in kinds.DIAGONALS:
            offset = self.facts[Constants](node.inputs[1]) if len(node.inputs) > 1 else 0
            is_main = offset is not None and not np.any(offset) and (node.op != "DiagPart" or operand.shape.rank == 2)
            return self.moved(parts[0], {axis: min(axis + 1, -1) for axis in long_axes(operand)}) if is_main else None
        if product := contraction(node):
            summed = {label: SUMMED + index for index, label in enumerate(product.summed)}
            moved = [
                self.moved(part, product.axes(i) | {product.axis(i, x): summed[x] for x in labels if x in summed})
                for i, (part, labels) in enumerate(zip(parts, product.operands))
            ]
            return self._total(TOTAL, math.prod(moved, start=ONE), len(summed), None)
        kept = axis_map(self.facts, value)
        if kept is None or node.op in kinds.RESHAPES | {"StridedSlice"}:
            return None
        if node.op not in kinds.SUMS:
            return parts[0] if parts[0].free <= kept.keys() else None
        axes = [axis for axis in long_axes(operand) if axis in (named_axes(self.facts, operand, node.inputs[1]) or ())]
        body = self.moved(parts[0], kept | {axis: SUMMED + index for index, axis in enumerate(axes)})
        sizes = [operand.shape[axis] for axis in axes]
        count = None if None in sizes else math.prod(sizes)
        if node.op == "Mean" and count:
            body *= Fraction(1, count)
        return self._total(MEAN if node.op == "Mean" and not count else TOTAL, body, len(axes), count)

    def _total(self, kind: str, body: Term, axes: int, count: int | None) -> Term | None:
        summed = range(SUMMED, SUMMED + axes)
        inner = body.part([atom for atom in body.atoms if not atom.free.isdisjoint(summed)])
        if not axes or not inner.free.issuperset(summed):
            return None if axes else body
        first = 1 + max(
            (axis for own in inner.atoms for atom in own.inside() for axis in atom.axes if axis < SUMMED), default=0
        )
        bound = tuple(range(max(first, 1), max(first, 1) + axes))
        moved = self.moved(inner, dict(zip(summed, bound)))
        atom = self.atom(kind, [moved.bare], 1 if kind == MEAN else count, bound)
        return body / inner * Term.of(atom) * moved.coefficient

    def summand(self, atom: Atom) -> Term:
        """What a sum adds up, with its axes numbered so that those of different sums can be compared."""
        return self.moved(atom.args[0], {axis: SUMMED + index for index, axis in enumerate(atom.axes)})


def addends(term: Term) -> dict[Term, Fraction]:
    """The term with its nested sums opened: the coefficient of each product of atoms."""
    found: dict[Term, Fraction] = defaultdict(Fraction)
    if (atom := term.only) is None or atom.kind != SUM:
        return {term.bare: term.coefficient}
    for part in (*atom.args, Term(atom.data)):
        for product, coefficient in addends(part).items():
            found[product] += coefficient * term.coefficient
    return {product: coefficient for product, coefficient in found.items() if coefficient}
