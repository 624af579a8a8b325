"""Reads a formula as a product of factors, in the shape in which a cancelling zero is easiest to see.

A *term* is a coefficient times powers of *atoms*, and an atom is a tensor, a sum or a function of terms. On top of
that normal form, this module pulls divisions by a norm outwards, and respells differences and powers so that each
vanishes with a single quantity: `exp(a) - exp(b)` becomes `exp(b) * expm1(a - b)`.
"""

import math
from fractions import Fraction
from typing import Any

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.axes import axis_map, long_axes
from graphfix._analysis.base import Facts
from graphfix._ir.graph import Node, Value
from graphfix.passes.gradients.algebra.tensors import Rerun
from graphfix.passes.gradients.algebra.terms import LEAF, ONE, SUM, Atom, Term, Terms
from graphfix.passes.gradients.ranges.ranges import Ranges

SMALL = "small"  # an atom: its argument, where that is between -1 and 1. Elsewhere, no repair.
POSITIVE = "positive"  # an atom: its first argument, where that exceeds the size of the second. Elsewhere, no repair.
ANGLES = {"Acos": "Cos", "Acosh": "Cosh"}  # these are steep where they are 0, but their squares are smooth
DIVIDING = kinds.DIVISIONS | kinds.RECIPROCALS | {"Rsqrt", "Pow"}
# The ops that are linear in each operand, so that a division by a norm can be taken out of them.
MULTILINEAR = kinds.STACKS | kinds.CONTRACTIONS | kinds.COPIES | kinds.SUMS
MULTILINEAR |= kinds.SPLITS | {"Cross", "StridedSlice"}


class Factored(Terms):
    """Reads the given ops alone. It takes a division by a norm out of them: `cross(v / t, p)` is `cross(v, p) / t`."""

    def __init__(self, facts: Facts, opened: set[Node]) -> None:
        super().__init__(facts)
        self.opened = opened

    def reads(self, node: Node) -> bool:
        if any(user.op in ANGLES for value in node.outputs for user in value.users):
            return False  # a cosine is one tensor, so that it can be seen again in sqrt(1 - cosine**2)
        return node in self.opened

    def divisors(self, term: Term) -> list[Atom]:
        return [atom for atom, power in term.factors if power < 0 and atom in self.norms]

    def add(self, parts: Any) -> Term:
        common = self._common(parts)
        return super().add([part / common for part in parts if part.coefficient]) * common

    def _common(self, parts: list[Term]) -> Term:
        atoms = dict.fromkeys(atom for part in parts for atom in self.divisors(part))
        return math.prod((Term.of(atom) ** min(part.power(atom) for part in parts) for atom in atoms), start=ONE)

    def combine(self, value: Value, parts: list[Term]) -> Term | None:
        node, ranges = value.node, self.facts[Ranges]
        data = [i for i, x in enumerate(node.inputs) if x.dtype == value.dtype and abs(ranges(x)).high]
        common = self._common([parts[i] for i in data])
        taken, rests = ONE, list[Term | None]([None] * len(parts))
        for position in data if common.factors else ():
            term, axes = parts[position], axis_map(self.facts, value, position)
            along = term.part(self.divisors(term)).free
            own = common if node.op in kinds.STACKS else term.part([atom for atom in term.atoms if atom.free <= along])
            rests[position] = rest = term / own
            if axes is None or not own.free <= axes.keys() or rest.free != set(long_axes(node.inputs[position])):
                return None
            taken = self.moved(own, axes) * (ONE if node.op in kinds.STACKS else taken)
        if not taken.factors:
            return None
        return taken * Term.of(self.atom(LEAF, (), Rerun(value, tuple(zip(node.inputs, rests))), long_axes(value)))

    def _difference(self, atom: Atom, op: str) -> list[Term]:
        """The a and b of `op(a) - op(b)`, if that is what the atom is."""
        if atom.kind != SUM or atom.data or [term.coefficient for term in atom.args] != [1, -1]:
            return []
        sides = [term.only and (self.spelt_out(term.only) or term).only for term in atom.args]
        found = [side.args[0] for side in sides if side and side.kind == op]
        return found if len(found) == 2 else []

    def without_differences(self, term: Term) -> Term:
        """With `exp(a) - exp(b)` written as `exp(b) * expm1(a - b)`, which vanishes with one quantity."""
        for atom, power in term.factors:
            if exponents := self._difference(atom, "Exp"):
                a, b = exponents
                common = Term(Fraction(1), tuple(factor for factor in a.factors if factor in b.factors))
                gap = self.apply(SMALL, self.add([a / common, b / common * -1]) * common)
                term *= (self.apply("Exp", b) * self.apply("Expm1", gap) / Term.of(atom)) ** power
        return term

    def spelt_out(self, atom: Atom) -> Term | None:
        """A power or an angle as a function of one argument, which holds where a POSITIVE atom does."""
        if atom.kind == "Atan2":
            return self.apply("Atan", atom.args[0] / self.apply(POSITIVE, atom.args[1], atom.args[0]))
        if logs := self._difference(atom, "Log"):
            gap = self.add([logs[0], logs[1] * -1])
            return self.apply("Log1p", gap / self.apply(POSITIVE, logs[1], gap))
        if atom.kind != "Pow" or not atom.args[1].factors:
            return None
        base, power = atom.args
        if not base.factors:
            return (
                self.apply("Exp", power * Fraction(math.log(base.coefficient))) if 0 < base.coefficient != 1 else None
            )
        return self.apply("Exp", power * self.apply("Log", self.apply(POSITIVE, base)))


def is_root_atom(terms: Terms, atom: Atom) -> bool:
    return atom in terms.norms or atom.kind in ANGLES or atom.kind == "Sqrt"
