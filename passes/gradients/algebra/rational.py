"""Exact algebra on ratios of polynomials in `E = exp(x)`: sigmoid, tanh and cosh, and whatever is made of them.

It shows that `1 - tanh(x)**2` is `4 * E**2 / (1 + E**2)**2`, in which nothing cancels.
"""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, replace
from fractions import Fraction

from graphfix._ir.graph import Value

Polynomial = tuple[tuple[Fraction, Fraction], ...]  # powers of E with their coefficients, rising from (0, 1)

_MOST_TERMS = 12
_MOST_BITS = 900  # of a coefficient, which must fit in a float


@dataclass(frozen=True)
class Exponent:
    """The x of `E = exp(x)`. With `gaussian`, E is `erfc(-x) / erfc(x)`, which makes erf a ratio just as tanh is."""

    value: Value
    gaussian: bool = False


@dataclass(frozen=True)
class Rational:
    """`coefficient * E**power`, times each polynomial to a whole power. A constant has no exponent."""

    coefficient: Fraction
    exponent: Exponent | None = None
    power: Fraction = Fraction(0)
    factors: tuple[tuple[Polynomial, int], ...] = ()

    @property
    def top_power(self) -> Fraction:
        """For large x it grows as E to this power. For very negative x, it grows as E to `power`."""
        return self.power + sum(polynomial[-1][0] * times for polynomial, times in self.factors)

    @property
    def is_positive_at_top(self) -> bool:
        flips = sum(times for polynomial, times in self.factors if polynomial[-1][1] < 0)
        return (self.coefficient > 0) == (flips % 2 == 0)

    @property
    def is_positive(self) -> bool:
        return self.coefficient > 0 and all(c > 0 for polynomial, _ in self.factors for _, c in polynomial)

    @property
    def vanishes_at_zero(self) -> bool:
        return any(times > 0 and not sum(c for _, c in polynomial) for polynomial, times in self.factors)

    @property
    def is_small(self) -> bool:
        """Powers of powers grow exponentially, and are not followed for ever."""
        numbers = [self.coefficient, *(c for polynomial, _ in self.factors for _, c in polynomial)]
        bits = max(part.bit_length() for number in numbers for part in number.as_integer_ratio())
        return bits <= _MOST_BITS and all(abs(times) <= _MOST_TERMS for _, times in self.factors)

    def fits(self, other: "Rational") -> bool:
        return None in (self.exponent, other.exponent) or self.exponent == other.exponent

    def __mul__(self, other: "Rational") -> "Rational":
        factors = Counter(dict(self.factors))
        factors.update(dict(other.factors))
        kept = tuple(sorted(item for item in factors.items() if item[1]))
        coefficient = self.coefficient * other.coefficient
        return Rational(coefficient, self.exponent or other.exponent, self.power + other.power, kept)

    def __pow__(self, times: int) -> "Rational":
        factors = tuple((polynomial, own * times) for polynomial, own in self.factors if times)
        return Rational(self.coefficient**times, self.exponent, self.power * times, factors)

    def __neg__(self) -> "Rational":
        return replace(self, coefficient=-self.coefficient)

    def plus(self, other: "Rational") -> "Rational | None":
        """None if the sum is zero, too long to be of use, or would cancel in its own way once it is multiplied out."""
        own, others = dict(self.factors), dict(other.factors)
        shared = {p: min(own.get(p, 0), others.get(p, 0)) for p in own | others}
        common = Rational(Fraction(1), self.exponent or other.exponent, factors=tuple(shared.items()))
        terms: Counter[Fraction] = Counter()
        for part in (self, other):
            if (expanded := (part * common**-1).expanded()) is None:
                return None
            terms.update(expanded)
        rising = sorted((power, Fraction(c)) for power, c in terms.items() if c)
        if not rising or len(rising) > _MOST_TERMS:
            return None
        lowest, first = rising[0]
        factors = _factored(tuple((power - lowest, c / first) for power, c in rising))
        return None if factors is None else common * Rational(first, None, lowest, factors)

    def expanded(self) -> dict | None:
        terms = {self.power: self.coefficient}
        for polynomial in (polynomial for polynomial, times in self.factors for _ in range(times)):
            product: dict[Fraction, Fraction] = {}
            for power, c in terms.items():
                for other, d in polynomial:
                    product[power + other] = product.get(power + other, Fraction(0)) + c * d
            if len(terms := product) > _MOST_TERMS:
                return None
        return terms


def _factored(polynomial: Polynomial) -> tuple[tuple[Polynomial, int], ...] | None:
    """The polynomial as a product of ones that can be computed without loss: of one sign, or of two terms.

    None if there is no such product. `sinh(x)**2 + 1e-8` multiplied out would lose the epsilon near x = 0.
    """
    roots = 0
    unit = math.lcm(*(power.denominator for power, _ in polynomial))
    step = Fraction(math.gcd(*(int(power * unit) for power, _ in polynomial)), unit)
    while len(polynomial) > 2 and any(c < 0 for _, c in polynomial):
        degree, known = int(polynomial[-1][0] / step), dict(polynomial)
        if sum(known.values()) or degree > _MOST_TERMS:
            return None
        # It vanishes at E = 1. Running sums of its coefficients divide it by `1 - E**step`.
        sums = itertools.accumulate(known.get(index * step, Fraction(0)) for index in range(degree))
        polynomial, roots = tuple((index * step, c) for index, c in enumerate(sums) if c), roots + 1
    factors = Counter[Polynomial]({((Fraction(0), Fraction(1)), (step, Fraction(-1))): roots})
    factors[polynomial] += len(polynomial) > 1
    return tuple(sorted((+factors).items()))


ONE = Rational(Fraction(1))
_HALF = Rational(Fraction(1, 2))

FUNCTIONS = frozenset({"Exp", "Expm1", "Sigmoid", "Tanh", "Sinh", "Cosh", "Erf", "Erfc"})


def of_function(op: str, value: Value, scale: Fraction) -> Rational:
    """One of FUNCTIONS at `scale * value`. For erf and erfc the scale must be 1 or -1."""
    e = Rational(Fraction(1), Exponent(value, op.startswith("Erf")), scale)

    def plus(first: Rational, second: Rational) -> Rational:
        total = first.plus(second)
        assert total is not None
        return total

    match op:
        case "Expm1":
            return plus(e, -ONE)
        case "Sigmoid":
            return e * plus(e, ONE) ** -1
        case "Tanh" | "Erf":
            e = e**2 if op == "Tanh" else e
            return plus(e, -ONE) * plus(e, ONE) ** -1
        case "Erfc":
            return (_HALF * plus(e, ONE)) ** -1
        case "Sinh" | "Cosh":
            return _HALF * plus(e, e**-1 if op == "Cosh" else -(e**-1))
    return e
