"""Formulas in high precision, with first and second derivatives. Nothing here uses TensorFlow or graphfix."""

import functools
import operator
from dataclasses import dataclass

import mpmath

mp = mpmath.mp.clone()
mp.dps = 720  # enough to tell tanh(750) from 1
ZERO, ONE, NAN, INF = mp.mpf(0), mp.mpf(1), mp.nan, mp.inf
_HUGE = mp.mpf(10) ** 400  # past exp(750), so that a function of that is still a number
SINGULARITIES = []  # grows whenever an evaluation meets one
DROP = "a term of weight 0 that is not finite"  # stands among them


def times(*factors):
    """A derivative that is exactly 0 belongs to a constant, and cancels anything."""
    return ZERO if factors[-1] == 0 else functools.reduce(operator.mul, factors)


def inverse(x):
    return 1 / x if x else INF


def power(x, p):
    if x == 0:
        return ZERO if p > 0 else INF if p < 0 else ONE
    if x == -INF and p != int(p):  # as C's pow has it
        return INF if p > 0 else ZERO
    return x**p if x > 0 or p == int(p) else NAN


def exp(x):
    return mp.exp(x) if abs(x) < _HUGE else INF if x > 0 else ZERO if x < 0 else NAN


def bounded(function):
    return lambda x: function(x) if abs(x) < 1e100 else NAN


@dataclass(frozen=True)
class Jet:
    """A value, its derivatives along two directions a and b, and the mixed second derivative."""

    value: object
    a: object = ZERO
    b: object = ZERO
    ab: object = ZERO
    dropped: bool = False  # it is a term of weight 0

    def through(self, value, slope, curvature):
        SINGULARITIES.extend(x for x in (value, slope, curvature) if not mp.isfinite(x))
        if self.dropped and slope == 0:
            return Jet(value, dropped=value == 0)
        bend = times(curvature, self.a, self.b) if self.a else ZERO
        return Jet(value, times(slope, self.a), times(slope, self.b), times(slope, self.ab) + bend)

    def __add__(self, other):
        other = jet(other)
        return Jet(self.value + other.value, self.a + other.a, self.b + other.b, self.ab + other.ab)

    def __mul__(self, other):
        x, y = self, jet(other)
        for weight, term in ((x, y), (y, x)):
            if weight.value == 0 and not term.is_finite():
                SINGULARITIES.append(DROP)
                # The convention: a term of weight 0 adds nothing, and the gradient of the weight is still the term.
                a, b, ab = (times(term.value, part) for part in (weight.a, weight.b, weight.ab))
                mixed = times(term.b, weight.a), times(term.a, weight.b)
                return Jet(ZERO, a, b, ab + sum(filter(mp.isfinite, mixed)), dropped=True)
        ab = times(y.value, x.ab) + times(x.value, y.ab) + sum(p * q for p, q in ((x.a, y.b), (x.b, y.a)) if p and q)
        a, b = (times(y.value, p) + times(x.value, q) for p, q in ((x.a, y.a), (x.b, y.b)))
        return Jet(x.value * y.value, a, b, ab)

    def __pow__(self, p):
        x = self.value
        if x == 0 and 0 < p < 1 and not self.a and not self.b:
            return origin()
        return self.through(power(x, p), p * power(x, p - 1), times(power(x, p - 2), p * (p - 1)))

    def __truediv__(self, other):
        other = jet(other)
        inverted = other**-1
        return Jet(NAN, NAN, NAN, NAN) if self.value == other.value == 0 else self * inverted

    def __neg__(self):
        return Jet(-self.value, -self.a, -self.b, -self.ab)

    def __sub__(self, other):
        return self + -jet(other)

    def __rsub__(self, other):
        return -self + other

    def __rtruediv__(self, other):
        return jet(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def is_finite(self):
        return all(map(mp.isfinite, (self.value, self.a, self.b, self.ab)))


def origin():
    """The convention for a norm, and for a vector over its norm, at the origin."""
    SINGULARITIES.append(ZERO)
    return Jet(ZERO)


def jet(x):
    return x if isinstance(x, Jet) else Jet(mp.mpf(x))


def _sigmoid(x):
    s, rest = inverse(1 + exp(-x)), inverse(1 + exp(x))
    return s, s * rest, s * rest * (rest - s)


def _acos(x):
    slope = -power(1 - x * x, -0.5)
    return (mp.acos(x), slope, x * slope**3) if abs(x) <= 1 else (NAN, NAN, NAN)


sin, cos = bounded(mp.sin), bounded(mp.cos)

# The value, the slope and the curvature of each function.
FUNCTIONS = {
    "log": lambda x: (mp.log(x) if x >= 0 else NAN, inverse(x), -inverse(x * x)),  # a tape finds a slope below 0 too
    "exp": lambda x: (exp(x),) * 3,
    "sin": lambda x: (sin(x), cos(x), -sin(x)),
    "cos": lambda x: (cos(x), -sin(x), -cos(x)),
    "sigmoid": _sigmoid,
    "tanh": lambda x: (2 * (s := _sigmoid(2 * x))[0] - 1, 4 * s[1], 8 * s[2]),
    "acos": _acos,
    "abs": lambda x: (abs(x), mp.sign(x), ZERO),
}
