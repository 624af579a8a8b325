"""Proves the range of a formula in real numbers, where intervals cannot: a cosine, a variance, a haversine."""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._ir.graph import Node, Value
from graphfix.passes.gradients.formulas.axes import axis_map, contraction, long_axes, named_axes
from graphfix.passes.gradients.formulas.terms import GROUP, HALF, ONE, SUM, Atom, Term, Terms, leaves

# Atoms that sum over their axes. Their data is what they would give for a tensor of ones, if that is known.
TOTAL, MEAN = "total", "mean"
_SUMMED = 10**6  # an axis number from here on stands for "the first summed axis", and so on
_MOST_WAVES = 64


class Indexed(Terms):
    """Also reads sums and matrix products. A summed axis gets a positive number, one that no inner sum uses."""

    def reads(self, node: Node) -> bool:
        return node.op in kinds.SUMS | kinds.CONTRACTIONS | kinds.DIAGONALS | {"Tile", "BroadcastTo"} or super().reads(
            node
        )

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
            summed = {label: _SUMMED + index for index, label in enumerate(product.summed)}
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
        body = self.moved(parts[0], kept | {axis: _SUMMED + index for index, axis in enumerate(axes)})
        sizes = [operand.shape[axis] for axis in axes]
        count = None if None in sizes else math.prod(sizes)
        if node.op == "Mean" and count:
            body *= Fraction(1, count)
        return self._total(MEAN if node.op == "Mean" and not count else TOTAL, body, len(axes), count)

    def _total(self, kind: str, body: Term, axes: int, count: int | None) -> Term | None:
        summed = range(_SUMMED, _SUMMED + axes)
        inner = body.part([atom for atom in body.atoms if not atom.free.isdisjoint(summed)])
        if not axes or not inner.free.issuperset(summed):
            return None if axes else body
        first = 1 + max(
            (axis for own in inner.atoms for atom in own.inside() for axis in atom.axes if axis < _SUMMED), default=0
        )
        bound = tuple(range(max(first, 1), max(first, 1) + axes))
        moved = self.moved(inner, dict(zip(summed, bound)))
        atom = self.atom(kind, [moved.bare], 1 if kind == MEAN else count, bound)
        return body / inner * Term.of(atom) * moved.coefficient

    def summand(self, atom: Atom) -> Term:
        """What a sum adds up, with its axes numbered so that those of different sums can be compared."""
        return self.moved(atom.args[0], {axis: _SUMMED + index for index, axis in enumerate(atom.axes)})


@dataclass(frozen=True)
class Bound:
    """An end is tight if only the shape of the whole formula keeps the value inside, so that rounding may not.

    At a tight end the formula has an extreme, so its true gradient there is 0.
    """

    low: float = -math.inf
    high: float = math.inf
    tight_low: bool = False
    tight_high: bool = False

    def __mul__(self, scale: Fraction | float) -> "Bound":
        if scale < 0:
            return Bound(-self.high, -self.low, self.tight_high, self.tight_low) * -scale
        return replace(self, low=_rounded(self.low * scale), high=_rounded(self.high * scale))

    def __add__(self, other: "Bound") -> "Bound":
        tight = self.tight_low and other.tight_low, self.tight_high and other.tight_high
        return Bound(_rounded(self.low) + _rounded(other.low), _rounded(self.high) + _rounded(other.high), *tight)

    def __abs__(self) -> "Bound":
        if self.low >= 0 or self.high <= 0:
            return self if self.low >= 0 else self * -1
        ends = (-self.low, self.tight_low), (self.high, self.tight_high)
        return Bound(0, max(ends)[0], False, max(ends)[1])

    def at_least(self, floor: float) -> "Bound":
        return (
            self
            if floor <= self.low
            else Bound(floor, max(floor, self.high), False, self.tight_high and floor < self.high)
        )


def addends(term: Term) -> dict[Term, Fraction]:
    """The term with its nested sums opened: the coefficient of each product of atoms."""
    found: dict[Term, Fraction] = defaultdict(Fraction)
    if (atom := term.only) is None or atom.kind != SUM:
        return {term.bare: term.coefficient}
    for part in (*atom.args, Term(atom.data)):
        for product, coefficient in addends(part).items():
            found[product] += coefficient * term.coefficient
    return {product: coefficient for product, coefficient in found.items() if coefficient}


def _multiplied_out(terms: dict[Term, Fraction]) -> dict[Term, Fraction]:
    """Opens one sum in each product, as in `cos(a) * (1 - cos(b))`."""
    found: dict[Term, Fraction] = defaultdict(Fraction)
    for product, coefficient in terms.items():
        inner = next((Term.of(atom) for atom, power in product.factors if atom.kind == SUM and power == 1), ONE)
        for part, own in addends(inner).items():
            found[product / inner * part] += coefficient * own
    return found


class Bounds:
    def __init__(self, facts: Facts) -> None:
        self.terms = facts[Indexed]

    def __call__(self, term: Term) -> Bound:
        if not term.factors:
            return Bound(float(term.coefficient), float(term.coefficient), True, True)
        if cosine := self._cosine(term):
            return cosine
        (atom, power), *others = term.factors
        if others or power < 0:
            return Bound()
        inner = self._of_atom(atom)
        inner = abs(inner) if power % 2 == 0 else inner
        if inner.low < 0 and power != 1:
            return Bound()
        if power != 1:
            inner = Bound(
                inner.low ** float(power), inner.high ** float(power), inner.tight_low and power > 1, inner.tight_high
            )
        return inner * term.coefficient

    def _of_atom(self, atom: Atom) -> Bound:
        parts = sorted(atom.args, key=lambda term: not term.factors)
        if atom.kind == SUM:
            terms = addends(Term.of(atom))
            constant = self(Term(terms.pop(ONE, Fraction(0))))
            if terms and (whole := self._square(terms) or self._waves(terms)):
                return whole + constant
            return sum((self(product * coefficient) for product, coefficient in terms.items()), constant)
        if atom.kind in ("Maximum", "Minimum") and not parts[1].factors:
            sign = 1 if atom.kind == "Maximum" else -1
            return (self(parts[0]) * sign).at_least(float(parts[1].coefficient * sign)) * sign
        if atom.kind in (TOTAL, MEAN) and (count := atom.data):
            return self(parts[0]) * count
        if atom.kind in (GROUP, "Sqrt", "Relu", "Abs"):
            inner = self(parts[0])
            if atom.kind == "Sqrt":
                return Bound(0, math.sqrt(inner.high), False, inner.tight_high) if inner.low >= 0 else Bound()
            return inner.at_least(0) if atom.kind == "Relu" else abs(inner) if atom.kind == "Abs" else inner
        return Bound()

    def _without_guards(self, term: Term) -> Term:
        """The term less the epsilons and limits that can only make its norms' share smaller."""
        found = Term(term.coefficient)
        for atom, power in term.factors:
            inner, *others = sorted(atom.args, key=lambda arg: not arg.factors) or [Term.of(atom)]
            limited = atom.kind == ("Minimum" if power > 0 else "Maximum") and not others[0].factors
            padded = atom.kind == SUM and not others and atom.data > 0 and power < 0
            if (limited and others[0].coefficient > 0) or padded or atom.kind == GROUP:
                found *= self._without_guards(inner**power) if inner.coefficient > 0 else Term.of(atom) ** power
            else:
                found *= Term.of(atom) ** power
        return found

    def _cosine(self, term: Term) -> Bound | None:
        """Cauchy and Schwarz: a sum of products is at most the product of the two norms."""
        if len(term.factors) < 2 or not any(atom.kind in (TOTAL, MEAN) for atom in term.atoms):
            return None
        term = self._without_guards(term)
        above = [(atom, power) for atom, power in term.factors if power > 0]
        if len(above) != 1 or above[0][1] not in (1, 2) or any(atom.kind != above[0][0].kind for atom in term.atoms):
            return None
        (dot, times), norms = above[0], [(atom, power) for atom, power in term.factors if power < 0]
        if dot.kind not in (TOTAL, MEAN) or [power for _, power in norms] != [-times / 2] * 2:
            return None
        if not self._is_cross_term(*(self.terms.summand(atom) for atom in (dot, norms[0][0], norms[1][0]))):
            return None
        return (Bound(-1, 1, True, True) if times == 1 else Bound(0, 1, False, True)) * _rounded(term.coefficient)

    def _is_cross_term(self, cross: Term, first: Term, second: Term) -> bool:
        """Whether the three are `a * b`, `a**2` and `b**2`."""
        are_squares = all(power % 2 == 0 for square in (first, second) for _, power in square.factors)
        return are_squares and cross**2 == first * second

    def variance(self, terms: dict[Term, Fraction]) -> tuple[Atom, Fraction] | None:
        """For `c * (sum(a**2) - sum(a)**2 / n)`: the atom `sum(a)`, and c."""
        if len(terms) != 2:
            return None
        (mean, taken), (square, scale) = sorted(terms.items(), key=lambda item: item[1])
        total, squares = (mean**HALF).only, square.only
        if total is None or squares is None or total.kind != squares.kind or not total.args:
            return None
        if not (count := total.data):
            return None
        is_square = self.terms.summand(total) ** 2 == self.terms.summand(squares)
        return (total, scale) if is_square and scale > 0 and _rounded(-taken * count / scale) == 1 else None

    def _square(self, terms: dict[Term, Fraction]) -> Bound | None:
        """A square that was multiplied out, and perhaps summed."""
        if self.variance(terms):
            return Bound(0, math.inf, True)
        if len(terms) == 2:  # |a|**2 * |b|**2 - (a . b)**2, which is a sine squared times the first term
            (dot, taken), (norms, scale) = sorted(terms.items(), key=lambda item: item[1])
            cosine = self._cosine(dot / norms * (-taken / scale)) if scale > 0 > taken else None
            if cosine and cosine.high == 1 and all(dot.power(atom) <= 0 < power for atom, power in norms.factors):
                return Bound(0, math.inf, True)
        kinds_met = {product.only.kind if product.only else None for product in terms}
        summed = kinds_met in ({TOTAL}, {MEAN})
        parts = [(self.terms.summand(p.atoms[0]) if summed else p, c) for p, c in terms.items()]
        for index, (cross, scale) in enumerate(parts if len(parts) == 3 else ()):
            (first, a), (second, b) = parts[:index] + parts[index + 1 :]
            if a > 0 and b > 0 and _rounded(scale**2 / (4 * a * b)) == 1 and self._is_cross_term(cross, first, second):
                return Bound(0, math.inf, True)
        return None

    def _waves(self, terms: dict[Term, Fraction]) -> Bound | None:
        """A polynomial in sines and cosines, as a sum of waves: it stays within their amplitudes of its mean.

        It is linear in some factor, so it is enough to look at the two ends of that factor's range.
        """
        if any(atom.kind not in ("Sin", "Cos", SUM) for product in terms for atom in product.atoms):
            return None
        terms = _multiplied_out(terms)
        factors = dict.fromkeys(factor for product in terms for factor in product.factors)
        if len(terms) < 2 or any(atom.kind not in ("Sin", "Cos") or power not in (1, 2) for atom, power in factors):
            return None
        found = []
        for free in (None, *factors):
            ends = [_spectrum(terms, free, end) for end in ((0, 1) if free and free[1] == 2 else (-1, 1))]
            if all(waves is not None for waves in ends):
                spans = [
                    (waves.pop(frozenset(), 0).real, sum(map(abs, waves.values())))
                    for waves in ends
                    if waves is not None
                ]
                found.append((min(mean - size for mean, size in spans), max(mean + size for mean, size in spans)))
        return Bound(max(low for low, _ in found), min(high for _, high in found), True, True) if found else None


def _rounded(number: Fraction | float) -> float:
    """Constants that were rounded one by one, such as two roots of 1 / n, may still be meant to cancel."""
    return float(f"{float(number):.14g}")


def _spectrum(
    terms: dict[Term, Fraction], free: tuple[Atom, Fraction] | None, end: int
) -> dict[frozenset, complex] | None:
    """The coefficient of `exp(i * angle)` for each angle, with the factor `free` held at `end`."""
    total: dict[frozenset, complex] = defaultdict(complex)
    for product, coefficient in terms.items():
        waves = [(dict[Term, Fraction](), complex(coefficient) * (end if free in product.factors else 1))]
        for atom in (atom for atom, power in product.factors if (atom, power) != free for _ in range(int(power))):
            angle = addends(atom.args[0])
            waves = [
                ({key: Fraction(own.get(key, 0) + sign * angle.get(key, 0)) for key in own | angle}, size * half)
                for own, size in waves
                for sign, half in ((1, 0.5 if atom.kind == "Cos" else -0.5j), (-1, 0.5 if atom.kind == "Cos" else 0.5j))
            ]
            if len(waves) > _MOST_WAVES:
                return None
        for own, size in waves:
            total[frozenset(item for item in own.items() if item[1])] += size
    return total
