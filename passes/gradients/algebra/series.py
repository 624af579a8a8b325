"""Truncated power series in one variable z, with exact coefficients, so that what cancels is seen to cancel."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction


class NoSeries(Exception):
    """The function has no series at this point, or all of its known terms have cancelled."""


@dataclass(frozen=True)
class Series:
    """`z**order * (coefficients[0] + coefficients[1] * z + ...)`, whose first coefficient is not 0."""

    order: int
    coefficients: tuple[Fraction, ...]

    @staticmethod
    def of(coefficients: Sequence[Fraction], order: int = 0) -> "Series":
        if (first := next((index for index, c in enumerate(coefficients) if c), None)) is None:
            raise NoSeries
        return Series(order + first, tuple(coefficients[first:]))

    @property
    def end(self) -> int:
        """The first power whose coefficient is not known."""
        return self.order + len(self.coefficients)

    def __getitem__(self, power: int) -> Fraction:
        return self.coefficients[power - self.order] if power >= self.order else Fraction(0)

    def constant(self, number: Fraction | int) -> "Series":
        return Series(0, (Fraction(number), *[Fraction(0)] * max(len(self.coefficients), self.end)))

    def __add__(self, other: "Series | Fraction | int") -> "Series":
        if not isinstance(other, Series):
            return self + self.constant(other) if other else self
        order = min(self.order, other.order)
        return Series.of([self[n] + other[n] for n in range(order, min(self.end, other.end))], order)

    def __mul__(self, other: "Series | Fraction | int") -> "Series":
        if not isinstance(other, Series):
            return Series(self.order, tuple(c * other for c in self.coefficients))
        a, b = self.coefficients, other.coefficients
        products = (_total(a[k] * b[n - k] for k in range(n + 1) if a[k]) for n in range(min(len(a), len(b))))
        return Series(self.order + other.order, tuple(products))

    def __pow__(self, power: Fraction | int) -> "Series":
        """A fractional power of a series that vanishes holds for z >= 0."""
        a = self.coefficients
        if (self.order * power) % 1 or (power % 1 and a[0] < 0):
            raise NoSeries
        if power == 1:
            return self
        b = [Fraction(a[0] ** power)]
        for n in range(1, len(a)):
            b.append(_total((power * k - (n - k)) * a[k] * b[n - k] for k in range(1, n + 1) if a[k]) / (n * a[0]))
        return Series(int(self.order * power), tuple(b))

    def integral(self, slope: "Series", start: Callable[[Fraction], float]) -> "Series":
        """f(self), given f'(self) and a function that gives f at a number."""
        if self.order < 0 or slope.order < 0:
            raise NoSeries
        product = slope * Series.of([n * self[n] for n in range(1, self.end)])
        return Series.of([Fraction(start(self[0])), *(product[n] / (n + 1) for n in range(product.end))])


def _total(terms: Iterable[Fraction]) -> Fraction:
    return sum(terms, Fraction(0))


def _pair(
    x: Series, sign: int, first: Callable[[Fraction], float], second: Callable[[Fraction], float]
) -> list[Series]:
    """The functions with f' = g and g' = sign * f, at x."""
    if x.order < 0 or abs(x[0]) > 50:
        raise NoSeries
    f, g = [Fraction(first(x[0]))], [Fraction(second(x[0]))]
    for n in range(1, x.end):
        f.append(_total(k * x[k] * g[n - k] for k in range(1, n + 1) if x[k]) / n)
        g.append(sign * _total(k * x[k] * f[n - k] for k in range(1, n + 1) if x[k]) / n)
    return [Series.of(f), Series.of(g)]


def _exp(x: Series) -> Series:
    return _pair(x, 1, math.exp, math.exp)[0]


def _log(x: Series) -> Series:
    if x.order or x[0] < 0:
        raise NoSeries
    return x.integral(x**-1, math.log)


def _quotient(pair: list[Series]) -> Series:
    return pair[0] * pair[1] ** -1


def _inside(x: Series) -> Series:
    """1 - x**2, which must be positive."""
    if (rest := x * x * -1 + 1).order or rest[0] < 0:
        raise NoSeries
    return rest


_ROOT = Fraction(1, 2)

FUNCTIONS: dict[str, Callable[[Series], Series]] = {
    "Exp": _exp,
    "Expm1": lambda x: _exp(x) + -1,
    "Log": _log,
    "Log1p": lambda x: _log(x + 1),
    "Sqrt": lambda x: x**_ROOT,
    "Sin": lambda x: _pair(x, -1, math.sin, math.cos)[0],
    "Cos": lambda x: _pair(x, -1, math.sin, math.cos)[1],
    "Tan": lambda x: _quotient(_pair(x, -1, math.sin, math.cos)),
    "Sinh": lambda x: _pair(x, 1, math.sinh, math.cosh)[0],
    "Cosh": lambda x: _pair(x, 1, math.sinh, math.cosh)[1],
    "Tanh": lambda x: _quotient(_pair(x, 1, math.sinh, math.cosh)),
    "Sigmoid": lambda x: (_exp(x * -1) + 1) ** -1,
    "Softplus": lambda x: _log(_exp(x) + 1),
    "Atan": lambda x: x.integral((x * x + 1) ** -1, math.atan),
    "Asinh": lambda x: x.integral((x * x + 1) ** -_ROOT, math.asinh),
    "Asin": lambda x: x.integral(_inside(x) ** -_ROOT, math.asin),
    "Atanh": lambda x: x.integral(_inside(x) ** -1, math.atanh),
    "Erf": lambda x: x.integral(_exp(x * x * -1) * Fraction(2 / math.sqrt(math.pi)), math.erf),
}
