"""Proves the range of a formula in real numbers, where intervals cannot: a cosine, a variance, a haversine."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction

from graphfix._analysis.base import Facts
from graphfix.passes.gradients.algebra.indexed import MEAN, SUMMED, TOTAL, Indexed, addends
from graphfix.passes.gradients.algebra.terms import GROUP, HALF, ONE, SUM, Atom, Term
from graphfix.passes.gradients.rounding import gaps
from graphfix.passes.gradients.rounding.gaps import NO_GAP, Gap, NormGuard
from graphfix.passes.gradients.rounding.waves import ends_of_waves


@dataclass(frozen=True)
class Bound:
    """An end is tight if only the shape of the whole formula keeps the value inside, so that rounding may not.

    A tight end has a gap, which is the distance from it. There the formula has an extreme, so its true gradient is 0.
    """

    low: float = -math.inf
    high: float = math.inf
    low_gap: Gap | None = None
    high_gap: Gap | None = None

    def __mul__(self, scale: Fraction | float) -> "Bound":
        if scale < 0:
            return Bound(-self.high, -self.low, self.high_gap, self.low_gap) * -scale
        ends = _rounded(self.low * scale), _rounded(self.high * scale)
        return Bound(*ends, gaps.scaled(self.low_gap, scale), gaps.scaled(self.high_gap, scale))

    def __add__(self, other: "Bound") -> "Bound":
        ends = _rounded(self.low) + _rounded(other.low), _rounded(self.high) + _rounded(other.high)
        return Bound(*ends, gaps.added(self.low_gap, other.low_gap), gaps.added(self.high_gap, other.high_gap))

    def __abs__(self) -> "Bound":
        if self.low >= 0 or self.high <= 0:
            return self if self.low >= 0 else self * -1
        if -self.low > self.high:
            return abs(self * -1)
        if self.high_gap is None:
            return Bound(0, self.high)
        if self.high > -self.low:
            return Bound(0, self.high, None, gaps.Limited(self.high_gap, self.high))
        return Bound(0, self.high, None, self.low_gap and gaps.nearer(self.high_gap, self.low_gap))

    def __pow__(self, power: Fraction) -> "Bound":
        """For a range that is not negative, and a positive power."""
        low_gap = gaps.Raised(self.low_gap, self.low, 1, power) if self.low_gap and power > 1 else None
        high_gap = gaps.Raised(self.high_gap, self.high, -1, power) if self.high_gap and self.high else None
        return Bound(self.low ** float(power), self.high ** float(power), low_gap, high_gap)

    def at_least(self, floor: float) -> "Bound":
        if floor <= self.low:
            return self
        gap = gaps.Limited(self.high_gap, self.high - floor) if self.high_gap and floor < self.high else None
        return Bound(floor, max(floor, self.high), None, gap)


class Bounds:
    def __init__(self, facts: Facts, terms: Indexed | None = None) -> None:
        self.terms = terms or facts[Indexed]

    def __call__(self, term: Term) -> Bound:
        if not term.factors:
            return Bound(float(term.coefficient), float(term.coefficient), NO_GAP, NO_GAP)
        if cosine := self._cosine(term):
            return cosine
        (atom, power), *others = term.factors
        if others or power < 0:
            return Bound()
        inner = self._of_atom(atom)
        inner = abs(inner) if power % 2 == 0 else inner
        if inner.low < 0 and power != 1:
            return Bound()
        return (inner if power == 1 else inner**power) * term.coefficient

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
            inner = self(parts[0])
            summed = (gap and gaps.Summed(gap, atom) for gap in (inner.low_gap, inner.high_gap))
            return Bound(_rounded(inner.low * count), _rounded(inner.high * count), *summed)
        if atom.kind in (GROUP, "Sqrt", "Relu", "Abs"):
            inner = self(parts[0])
            if atom.kind == "Sqrt":
                return inner**HALF if inner.low >= 0 else Bound()
            return inner.at_least(0) if atom.kind == "Relu" else abs(inner) if atom.kind == "Abs" else inner
        return Bound()

    def _without_guards(self, term: Term) -> tuple[Term, list[NormGuard]]:
        """The term less the epsilons and limits that can only make its norms' share smaller, and those."""
        found, guards = Term(term.coefficient), []
        for atom, power in term.factors:
            inner, *others = sorted(atom.args, key=lambda arg: not arg.factors) or [Term.of(atom)]
            limited = atom.kind == ("Minimum" if power > 0 else "Maximum") and not others[0].factors
            padded = atom.kind == SUM and not others and atom.data > 0 and power < 0
            is_idle = atom.kind == GROUP or (limited and power < 0 and not others[0].coefficient)  # as 1e-12 in float16
            if ((limited and others[0].coefficient > 0) or padded or is_idle) and inner.coefficient > 0:
                bare, nested = self._without_guards(inner**power)
                found *= bare
                guards += nested if is_idle else [NormGuard(atom, inner, power), *nested]
            else:
                found *= Term.of(atom) ** power
        return found, guards

    def _cosine(self, term: Term) -> Bound | None:
        """Cauchy and Schwarz: a sum of products is at most the product of the two norms."""
        if len(term.factors) < 2 or not any(atom.kind in (TOTAL, MEAN) for atom in term.atoms):
            return None
        term, guards = self._without_guards(term)
        above = [(atom, power) for atom, power in term.factors if power > 0]
        if len(above) != 1 or above[0][1] not in (1, 2) or any(atom.kind != above[0][0].kind for atom in term.atoms):
            return None
        (dot, times), norms = above[0], [(atom, power) for atom, power in term.factors if power < 0]
        if dot.kind not in (TOTAL, MEAN) or [power for _, power in norms] != [-times / 2] * 2:
            return None
        cross, first, second = (self.terms.summand(atom) for atom in (dot, norms[0][0], norms[1][0]))
        if not self._is_cross_term(cross, first, second):
            return None
        own = tuple(replace(guard, power=guard.power / times) for guard in guards)
        cosine = Bound(-1, 1, *(gaps.Cosine(first**HALF, second**HALF, side, own) for side in (-1, 1)))
        return (cosine if times == 1 else abs(cosine) ** times) * _rounded(term.coefficient)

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
        if variance := self.variance(terms):
            (total, scale), summand = variance, self.terms.summand(variance[0])
            return Bound(0, math.inf, gaps.Spread(self._unshifted(summand), total.kind, summand)) * scale
        if len(terms) == 2:  # |a|**2 * |b|**2 - (a . b)**2, which is a sine squared times the first term
            (dot, taken), (norms, scale) = sorted(terms.items(), key=lambda item: item[1])
            cosine = self._cosine(dot / norms * (-taken / scale)) if scale > 0 > taken else None
            are_norms = all(dot.power(atom) <= 0 < power for atom, power in norms.factors)
            if cosine and cosine.high == 1 and cosine.high_gap and are_norms and self._is_square(norms):
                return Bound(0, math.inf, gaps.Multiple(cosine.high_gap, norms * scale))
        kinds_met = {product.only.kind if product.only else None for product in terms}
        summed = kinds_met in ({TOTAL}, {MEAN})
        parts = [(self.terms.summand(p.atoms[0]) if summed else p, c) for p, c in terms.items()]
        for index, (cross, scale) in enumerate(parts if len(parts) == 3 else ()):
            (first, a), (second, b) = parts[:index] + parts[index + 1 :]
            if a > 0 and b > 0 and _rounded(scale**2 / (4 * a * b)) == 1 and self._is_cross_term(cross, first, second):
                kind = kinds_met.pop() if summed else None
                return Bound(0, math.inf, gaps.Squares(first**HALF, second**HALF * (-scale / (2 * a)), kind)) * a
        return None

    def _unshifted(self, summand: Term) -> Term:
        """Without the addends that are the same along the summed axes, which have no part in a variance."""
        if (atom := summand.only) is None or atom.kind != SUM:
            return summand
        varying = [self._unshifted(part) for part in atom.args if max(part.free, default=0) >= SUMMED]
        return self.terms.add(varying) * summand.coefficient

    def _is_square(self, term: Term) -> bool:
        """Whether each factor is a square, a root or a sum of squares, so that the product cannot be negative."""
        return all(
            power % 2 != 1 or atom in self.terms.norms or (atom.kind in (TOTAL, MEAN) and self._is_square(atom.args[0]))
            for atom, power in term.factors
        )

    def _waves(self, terms: dict[Term, Fraction]) -> Bound | None:
        ends = ends_of_waves(self.terms, terms)
        return ends and Bound(ends[0].value, ends[1].value, ends[0].gap, ends[1].gap)


def _rounded(number: Fraction | float) -> float:
    """Constants that were rounded one by one, such as two roots of 1 / n, may still be meant to cancel."""
    return float(f"{float(number):.14g}")
