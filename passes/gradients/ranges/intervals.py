"""What is known of the elements of a tensor, and how arithmetic changes it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

INF = math.inf
TINIEST = math.ulp(0.0)  # stands for an end that underflowed, since the range [0, 0] means a real zero


@dataclass(frozen=True)
class Range:
    """Holds both what a kernel gives and the real number that this stands for. `inf` and `nan` say what an op may make.

    An open end is no warning: inputs count as finite, and their sums and products as neither overflowing nor
    underflowing. A range that starts at 0 is taken to hold +0 and not -0.
    """

    low: float = -INF
    high: float = INF
    nonzero: bool = False
    inf: bool = False
    nan: bool = False
    mixed: bool = False  # the inf or NaN has been through a matrix product; it is not followed through a second
    raw: bool = False  # follows an input element by element, so that a NaN in the input shows here

    @property
    def zero(self) -> bool:
        return not self.nonzero and self.low <= 0 <= self.high

    @property
    def nonfinite(self) -> bool:
        return self.inf or self.nan

    def includes(self, point: float) -> bool:
        return self.low <= point <= self.high

    def within(self, low: float, high: float) -> "Range":
        return replace(self, low=max(self.low, low), high=min(self.high, high))

    def __neg__(self) -> "Range":
        return replace(self, low=-self.high, high=-self.low)

    def __abs__(self) -> "Range":
        return replace(self, low=max(0.0, self.low, -self.high), high=max(-self.low, self.high))

    def __add__(self, other: "Range") -> "Range":
        low, high = _sum(self.low, other.low, -INF), _sum(self.high, other.high, INF)
        one_sided = min(self.low, other.low) >= 0 or max(self.high, other.high) <= 0
        cancel = self.inf and other.inf and not one_sided
        found = made_of([self, other], low, high, nonzero=one_sided and not (self.zero and other.zero), nan=cancel)
        return replace(found, inf=True) if _overflows(found, self, other) else found

    def __mul__(self, other: "Range") -> "Range":
        corners = [_product(a, b) for a in (self.low, self.high) for b in (other.low, other.high)]
        lost = (self.inf and other.zero) or (other.inf and self.zero)
        found = made_of([self, other], min(corners), max(corners), nonzero=not (self.zero or other.zero), nan=lost)
        return replace(found, inf=True) if _overflows(found, self, other) else found

    def reciprocal(self) -> "Range":
        if self.high <= 0 and self.low < 0 and not self.zero:
            return -(-self).reciprocal()
        low, high = (1 / self.high if self.high else INF, 1 / self.low if self.low else INF)
        low, high = (low, high) if self.low >= 0 else (-INF, INF)
        return replace(self, low=low, high=high, nonzero=not self.inf, inf=self.zero)

    def rising(self, function: Callable[[float], float], low: float = -INF, high: float = INF) -> "Range":
        """Through a rising function that is defined from `low` to `high`."""
        if self.high < low or self.low > high:
            return replace(self, low=-INF, high=INF, nonzero=False, nan=True)
        with np.errstate(all="ignore"):
            ends = [float(function(min(max(end, low), high))) for end in (self.low, self.high)]
        poles = any(math.isinf(end) and math.isfinite(edge) for end, edge in zip(ends, (low, high)))
        outside = self.low < low or self.high > high
        unbounded = self.inf and any(map(math.isinf, ends))
        return replace(self, low=ends[0], high=ends[1], nonzero=False, inf=poles or unbounded, nan=self.nan or outside)

    def rounded(self, kind: type, tiny: float) -> "Range":
        """Widened by what rounding to a NumPy type does to the ends. A kernel may flush a number below `tiny` to 0."""
        with np.errstate(all="ignore"):
            low, high = (0.0 if abs(end) < tiny else float(kind(end)) for end in (self.low, self.high))
        overflows = math.isinf(low) != math.isinf(self.low) or math.isinf(high) != math.isinf(self.high)
        underflows = 0 < abs(self).low < tiny
        widened = replace(self, low=min(low, self.low), high=max(high, self.high))
        return replace(widened, nonzero=self.nonzero and not underflows, inf=self.inf or overflows)


def exactly(values: np.ndarray | float) -> Range:
    values = np.asarray(values, np.float64)
    numbers = values[~np.isnan(values)]
    if not numbers.size:
        return Range(nan=bool(values.size))
    nonzero, inf = bool(numbers.all()), bool(np.isinf(numbers).any())
    return Range(float(numbers.min()), float(numbers.max()), nonzero, inf, nan=numbers.size < values.size)


def made_of(
    parts: Iterable[Range], low: float = -INF, high: float = INF, nonzero: bool = False, nan: bool = False
) -> Range:
    """A range that inherits whatever may be wrong with its parts."""
    parts = list(parts)
    nonfinite = [part for part in parts if part.nonfinite]
    inf, nan = any(part.inf for part in nonfinite), nan or any(part.nan for part in nonfinite)
    mixed = bool(nonfinite) and all(part.mixed for part in nonfinite)
    return Range(low, high, nonzero, inf, nan, mixed, any(part.raw for part in parts))


def either(parts: list[Range]) -> Range:
    low, high = min(part.low for part in parts), max(part.high for part in parts)
    return made_of(parts, low, high, nonzero=not any(part.zero for part in parts))


def _overflows(result: Range, *operands: Range) -> bool:
    """Whether finite ends gave an infinite one, which must not pass for an open end."""
    if math.isfinite(result.low) and math.isfinite(result.high):
        return False
    return all(math.isfinite(x.low) and math.isfinite(x.high) for x in operands)


def _sum(a: float, b: float, outwards: float) -> float:
    """Rounded towards one infinity, so that a small term is still there after a large one is taken away again."""
    total = a + b
    if not math.isfinite(total):
        return outwards if math.isnan(total) else total
    return math.nextafter(total, outwards) if math.fsum([a, b, -total]) * math.copysign(1, outwards) > 0 else total


def _product(a: float, b: float) -> float:
    if not a or not b:
        return 0.0
    return a * b or math.copysign(TINIEST, a * b)
