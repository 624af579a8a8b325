"""What is known of the elements of a tensor, and how arithmetic changes it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

INF = math.inf


@dataclass(frozen=True)
class Range:
    """Inputs count as finite, and sums and products as not overflowing: `inf` and `nan` say what an op may make."""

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
    def spoilt(self) -> bool:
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
        low, high = _defined(self.low + other.low, -INF), _defined(self.high + other.high, INF)
        one_sided = min(self.low, other.low) >= 0 or max(self.high, other.high) <= 0
        cancel = self.inf and other.inf and not one_sided
        return made_of([self, other], low, high, nonzero=one_sided and not (self.zero and other.zero), nan=cancel)

    def __mul__(self, other: "Range") -> "Range":
        corners = [_defined(a * b, 0.0) for a in (self.low, self.high) for b in (other.low, other.high)]
        lost = (self.inf and other.zero) or (other.inf and self.zero)
        return made_of([self, other], min(corners), max(corners), nonzero=not (self.zero or other.zero), nan=lost)

    def reciprocal(self) -> "Range":
        if self.high <= 0 and self.low < 0:
            return -(-self).reciprocal()
        low, high = (1 / self.high if self.high else INF, 1 / self.low if self.low else INF)
        low, high = (low, high) if self.low >= 0 else (-INF, INF)
        return replace(self, low=low, high=high, nonzero=not self.inf, inf=self.zero)

    def rising(self, function: Callable[[float], float], low: float = -INF, high: float = INF) -> "Range":
        """Through a rising function that is defined from `low` to `high`."""
        with np.errstate(all="ignore"):
            ends = [float(function(min(max(end, low), high))) for end in (self.low, self.high)]
        poles = any(math.isinf(end) and math.isfinite(edge) for end, edge in zip(ends, (low, high)))
        outside = self.low < low or self.high > high
        unbounded = self.inf and any(map(math.isinf, ends))
        return replace(self, low=ends[0], high=ends[1], nonzero=False, inf=poles or unbounded, nan=self.nan or outside)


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
    spoilt = [part for part in parts if part.spoilt]
    inf, nan = any(part.inf for part in spoilt), nan or any(part.nan for part in spoilt)
    mixed = bool(spoilt) and all(part.mixed for part in spoilt)
    return Range(low, high, nonzero, inf, nan, mixed, any(part.raw for part in parts))


def either(parts: list[Range]) -> Range:
    low, high = min(part.low for part in parts), max(part.high for part in parts)
    return made_of(parts, low, high, nonzero=not any(part.zero for part in parts))


def _defined(number: float, otherwise: float) -> float:
    return otherwise if math.isnan(number) else number
