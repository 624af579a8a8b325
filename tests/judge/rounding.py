"""What counts as rounding: how far the true result moves when numbers on the way to it move by a few ulps.

There is no absolute tolerance but the dtype's smallest normal number. Each class is one way to disturb an evaluation.
"""

import math
import random
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from .functions import INF, ZERO, mp

ULPS = 4  # the most that one number moves, in units of the dtype's epsilon


@dataclass(frozen=True)
class Precision:
    name: str
    type: type
    eps: float
    tiny: float
    largest: float

    def rounded(self, x):
        """As float64. TensorFlow's kernels flush subnormal numbers to 0, except in float16."""
        with np.errstate(over="ignore"):
            x = np.asarray(x, np.float64).astype(self.type).astype(np.float64)
        return x if self.name == "float16" else np.where(np.abs(x) < self.tiny, 0.0, x)


def _precision(kind):
    info = ml_dtypes.finfo(kind)
    return Precision(np.dtype(kind).name, kind, float(info.eps), float(info.tiny), float(info.max))


PRECISIONS = {p.name: p for p in map(_precision, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))}


class Exact:
    """Real arithmetic, on the constants as the dtype holds them."""

    def __init__(self, precision, seed=0):
        self.precision, self.seed, self._constants = precision, seed, {}
        self.is_on_a_ray = False  # on the way to a limit, numbers leave the dtype's range by the judge's own doing

    def constant(self, x):
        if x not in self._constants:
            held = float(self.precision.rounded(x))
            self._constants[x] = mp.mpf(held) if held == x else self.input(mp.mpf(held))
        return self._constants[x]

    def input(self, value):
        return value

    def result(self, value, is_linear=False, gap=0):
        """The result of an op. `gap` is the number of bits between the sizes of a sum's operands."""
        return value

    def term(self, value):
        """A term of a derivative."""
        return value

    def slopes(self, name, value, slope, bend):
        return slope, bend

    def matrix(self, values):
        """A symmetric matrix that is about to be decomposed."""
        return values


class InputsMove(Exact):
    """Inputs, inexact constants and linear functions of the inputs move. No way to write the formula escapes this."""

    def __init__(self, precision, seed):
        super().__init__(precision, seed)
        self.rng = random.Random(seed)
        sizes = [ULPS * precision.eps * self.rng.uniform(0.25, 1) for _ in range(32)]
        self.shifts = [mp.mpf(sign * size) for size in sizes for sign in (1, -1)]

    def _moved(self, value, times=1):
        """Equal numbers move alike, as they do when they are rounded, so ties stay ties."""
        if not value or not mp.isfinite(value):
            return value
        shift = self.shifts[hash((value.man, value.exp, self.seed)) // 64 % 64]
        return value + value * shift * times

    def input(self, value):
        # A small whole number is meant exactly: an exponent of 1 is not nearly 1.
        return value if abs(value) <= 4 and mp.isint(value) else self._moved(value)

    def result(self, value, is_linear=False, gap=0):
        is_in_range = not value or self.precision.tiny <= abs(value) <= self.precision.largest
        if not is_in_range and mp.isfinite(value) and not self.is_on_a_ray:
            # The dtype can hold this number only as its logarithm, so that is what is rounded.
            return self._moved(value, min(abs(mp.mag(value)), 0.1 / self.precision.eps) / ULPS)
        return self._moved(value) if self._is_rounded(is_linear, gap) else value

    def _is_rounded(self, is_linear, gap):
        # In 1 + x, a tiny x is lost by the way of writing, and not by the problem.
        return is_linear and 2 * gap < -math.log2(self.precision.eps)

    def matrix(self, values):
        # A decomposition is accurate beside the largest entry, and not beside each.
        shifts = np.reshape(self.rng.choices(self.shifts, k=values.size), values.shape)
        return values + (shifts + shifts.T) * (max(map(abs, values.flat)) / 2)


class TermsMove(InputsMove):
    """So does every term that a derivative sums."""

    def term(self, value):
        precision = self.precision
        is_subnormal = precision.tiny * precision.eps < abs(value) < precision.tiny
        if is_subnormal and precision.name != "float16" and not self.is_on_a_ray and self.seed % 2:
            return ZERO  # as TensorFlow's kernels flush it
        return value + value * self.rng.choice(self.shifts)


class EveryOpMoves(TermsMove):
    """So does the result of every op. This is the rounding of the formula as it is written."""

    def _is_rounded(self, is_linear, gap):
        return True

    def slopes(self, name, value, slope, bend):
        """Backpropagation takes two slopes from the rounded result. In float64, that of tanh is taken from x."""
        if name == "sigmoid":
            return value * (1 - value), value * (1 - value) * (1 - 2 * value)
        if name == "tanh" and self.precision.name != "float64":
            return 1 - value * value, -2 * value * (1 - value * value)
        return slope, bend


class InFloats(EveryOpMoves):
    """And each number is held in the dtype, so it can overflow, underflow or cancel to 0. With seed 0, none moves."""

    def __init__(self, precision, seed):
        super().__init__(precision, seed)
        if not seed:
            self.shifts = [ZERO] * len(self.shifts)

    def _held(self, value):
        if abs(value) > self.precision.largest:
            return INF * mp.sign(value)
        return mp.mpf(float(self.precision.rounded(float(value))))

    def input(self, value):
        return self._held(super().input(value))

    def result(self, value, is_linear=False, gap=0):
        return self._held(self._moved(value))

    def term(self, value):
        return self._held(super().term(value) if mp.isfinite(value) else value)
