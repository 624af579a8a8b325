"""Scalar automatic differentiation in mpmath: a value, its gradient, and the gradient's derivative along a direction.

A formula makes the same numbers in the same order at every point, so an index names one op across evaluations.
"""

import numpy as np

from .functions import EDGE_AT_ONE, EXPONENTIAL, FUNCTIONS, ONE, UNDEFINED, ZERO, inverse, log, mp, power

_SPARE_BITS = 64  # a difference that keeps fewer bits than this is taken for 0
_MOST_ARGUMENT_BITS = 4000


class Number:
    """One scalar of a formula."""

    def __init__(self, tape, value):
        self.tape, self.value, self.index = tape, value, len(tape.numbers)
        self.operands = ()
        self.edges = ()  # (operand, slope, the slope's tangent); None stands for a 0 that cancels even an infinity
        self.tangent = None
        self.log_of = None  # the operand, if this is a log
        self.inputs = 0  # a bit for each input and each element of a mask that it was made from
        self.varies = False  # it depends on a differentiated input
        self.is_linear = True  # in the inputs
        self.absorbed = False  # on the way to it, something was too small to show in the working digits
        self.doubtful = False  # it rests on a guess at a number that the working digits do not settle
        tape.numbers.append(self)

    def _with(self, other, op, flipped=False):
        if isinstance(other, np.ndarray):
            return NotImplemented
        other = self.tape.number(other)
        return op(other, self) if flipped else op(self, other)

    def __add__(self, other):
        return self._with(other, self.tape.add)

    def __sub__(self, other):
        return self._with(other, self.tape.subtract)

    def __rsub__(self, other):
        return self._with(other, self.tape.subtract, flipped=True)

    def __mul__(self, other):
        return self._with(other, self.tape.multiply)

    def __truediv__(self, other):
        return self._with(other, self.tape.divide)

    def __rtruediv__(self, other):
        return self._with(other, self.tape.divide, flipped=True)

    def __pow__(self, other):
        return self._with(other, self.tape.power)

    def __rpow__(self, other):
        return self._with(other, self.tape.power, flipped=True)

    def __neg__(self):
        return self.tape.record(-self.value, [self], [-ONE], is_linear=self.is_linear)

    __radd__, __rmul__ = __add__, __mul__


class Tape:
    """One evaluation.

    Args:
      noise: Rounds constants to the dtype, and may move any result by a few ulps.
      conventions: May replace an op's result at a singular point.
      choices: The outcomes of comparisons that are to stay as they were at another point, by index.
      is_generic: The inputs are in general position, so a sum that is 0, or a value that is infinite, is so all around.
      guesses_again: Where the working digits do not settle a number, make another guess, to see whether it matters.
    """

    def __init__(self, noise, conventions=None, choices=(), is_generic=False, guesses_again=False):
        self.noise, self.conventions, self.is_generic = noise, conventions, is_generic
        self.numbers, self.choices = [], dict(choices)
        self.guesses_again = guesses_again
        self.lost_in_norm = 0  # the bits of the inputs of each tf.norm whose squares underflow or are NaN
        self.roots, self.adjoints = [], []  # the square roots, and the gradient of each number once that is taken
        self._kept_bits = mp.prec - _SPARE_BITS

    def input(self, value, bit, tangent=None):
        number = Number(self, value)
        number.inputs, number.varies, number.tangent = bit, True, tangent
        return number

    def number(self, x):
        return x if isinstance(x, Number) else Number(self, self.noise.constant(float(x)))

    def record(self, value, operands, slopes, bends=None, is_linear=False):
        """A result, with its slope for each operand. `bends[i][j]` is the slope of `slopes[i]` for operand j."""
        result = Number(self, value)
        result.operands, result.is_linear = operands, is_linear
        edges, term = [], self.noise.term
        for i, operand in enumerate(operands):
            result.inputs |= operand.inputs
            result.absorbed |= operand.absorbed
            result.doubtful |= operand.doubtful
            if not operand.varies or (self.is_generic and mp.isinf(operand.value) and mp.isfinite(value)):
                continue
            slope, turn = slopes[i], None
            if slope is not None and operand.tangent is not None:
                result.tangent = _plus(result.tangent, term(slope * operand.tangent))
            for bend, other in zip(bends[i] if bends else (), operands):
                if bend is not None and other.tangent is not None:
                    turn = _plus(turn, term(bend * other.tangent))
            edges.append((operand, slope, turn))
        result.edges, result.varies = edges, bool(edges)
        return result

    def _fixed(self, kind, value, operands):
        """The constant that a convention puts in place of this op, if any."""
        fixed = self.conventions and self.conventions.constant(len(self.numbers), kind, value, operands)
        return None if fixed is None else Number(self, fixed)

    def _weights(self, kind, a, b):
        """Whether each operand is a weight of 0, by convention."""
        return self.conventions.weights(len(self.numbers), kind, a, b) if self.conventions else (False, False)

    def add(self, a, b, sign=ONE):
        value = a.value + b.value if sign is ONE else a.value - b.value
        is_linear, gap, cancels = a.is_linear and b.is_linear, 0, False
        if a.value and b.value and mp.isfinite(value):
            size = mp.mag(a.value)
            gap = abs(size - mp.mag(b.value))
            cancels = not value or size - mp.mag(value) > self._kept_bits
        if any(mp.isinf(x.value) and not x.varies for x in (a, b)) and not mp.isnan(value):
            return Number(self, value)  # a constant infinity stays what it is, whatever is added to it
        is_guess = cancels and (a.absorbed or b.absorbed) and a is not b
        if is_guess and self.guesses_again:
            value, cancels = mp.ldexp(abs(a.value), -self._kept_bits), False
        value = ZERO if cancels else self.noise.result(value, is_linear, gap)
        result = self.record(value, [a, b], [ONE, sign], is_linear=is_linear)
        result.doubtful |= is_guess
        result.absorbed |= gap > self._kept_bits
        if cancels and self.is_generic:
            result.edges, result.varies, result.tangent = (), False, None
        return result

    def subtract(self, a, b):
        return self.add(a, b, -ONE)

    def multiply(self, a, b):
        value = a.value * b.value
        if fixed := self._fixed("product", value, [a, b]):
            return fixed
        a_is_weight, b_is_weight = self._weights("product", a, b)
        is_linear = a.is_linear and b.is_linear and not (a.varies and b.varies)
        value = ZERO if a_is_weight or b_is_weight else self.noise.result(value, is_linear)
        slopes = [None if b_is_weight else b.value, None if a_is_weight else a.value]
        return self.record(value, [a, b], slopes, [[None, ONE], [ONE, None]], is_linear)

    def divide(self, a, b):
        over = inverse(b.value)
        value = a.value / b.value if b.value else a.value * over
        if fixed := self._fixed("quotient", value, [a, b]):
            return fixed
        mixed = -over * over
        if self._weights("quotient", a, b)[0]:
            return self.record(ZERO, [a, b], [over, None], [[None, mixed], [mixed, None]])
        is_linear = a.is_linear and not b.varies
        value = self.noise.result(value, is_linear)
        return self.record(
            value, [a, b], [over, -value * over], [[None, mixed], [mixed, -2 * value * mixed]], is_linear
        )

    def power(self, a, b):
        x, p = a.value, self._within_reach(b)
        value = power(x, p)
        if p < 1 and not mp.isint(p) and (fixed := self._fixed("root", value, [a])):
            return fixed
        lower = value / x if x and mp.isfinite(x) else power(x, p - 1)
        lowest = lower / x if x and mp.isfinite(x) else power(x, p - 2)
        value = self.noise.result(value)
        slope, bend = p * lower if p else None, None if p in (0, 1) else p * (p - 1) * lowest
        if not b.varies or (not x and not a.varies and p > 0):  # 0 ** p is 0 for any such p
            return self.record(value, [a, b], [slope, None], [[bend, None], [None, None]])
        rate = log(x) if not x < 0 else ZERO  # a negative base has only whole powers, and tapes give those no slope
        mixed = lower * (1 + p * rate)
        # These are 0 only at this exponent, so they must not cancel an infinity, as that of (x ** w - 1) / w.
        bends = [[bend or ZERO, mixed], [mixed, value * rate * rate]]
        return self.record(value, [a, b], [slope or ZERO, value * rate], bends)

    def apply(self, name, a):
        x = self._within_reach(a) if name in EXPONENTIAL else a.value
        at_edge = name in EDGE_AT_ONE and mp.isfinite(x) and mp.mag(abs(x) - 1) < -self._kept_bits
        if at_edge:
            x = mp.sign(x) * (1 - mp.ldexp(1, -self._kept_bits) if a.absorbed and self.guesses_again else 1)
        value, slope, bend = UNDEFINED if mp.isnan(x) else FUNCTIONS[name](x)
        if fixed := self._fixed(name, value, [a]):
            return fixed
        value = self.noise.result(value)
        slope, bend = self.noise.slopes(name, value, slope, bend)
        result = self.record(value, [a], [slope], [[bend]])
        self.roots += [result] if name == "sqrt" else []
        result.log_of = a if name == "log" else None
        result.doubtful |= at_edge and a.absorbed
        if x and slope and value and mp.isfinite(value * slope * x):
            is_flat = mp.mag(value) - mp.mag(slope * x) > self._kept_bits
            result.absorbed |= is_flat or (name not in ("log", "sqrt", "abs") and -3 * mp.mag(x) > self._kept_bits)
        return result

    def atan2(self, a, b):
        y, x = a.value, b.value
        value = mp.atan2(y, x)
        if fixed := self._fixed("atan2", value, [a, b]):
            return fixed
        over = inverse(x * x + y * y)
        twist, mixed = 2 * x * y * over * over, (y * y - x * x) * over * over
        return self.record(self.noise.result(value), [a, b], [x * over, -y * over], [[-twist, mixed], [mixed, twist]])

    def _within_reach(self, exponent):
        """mpmath cannot hold the exponential of a vast number, so a smaller vast number stands in as a guess."""
        if not mp.isfinite(exponent.value) or mp.mag(exponent.value) <= _MOST_ARGUMENT_BITS:
            return exponent.value
        exponent.doubtful = True
        return mp.ldexp(mp.sign(exponent.value), _MOST_ARGUMENT_BITS + self.guesses_again)

    def exceeds(self, a, b):
        """Whether a > b, or None if either is NaN."""
        index = Number(self, ZERO).index
        if index not in self.choices and not mp.isnan(a.value) and not mp.isnan(b.value):
            self.choices[index] = a.value > b.value
        return self.choices.get(index)

    def gradients(self, results, weights, inputs):
        """The gradient of the weighted sum of the results, and that gradient's tangent."""
        first, second, term = [None] * len(self.numbers), [None] * len(self.numbers), self.noise.term
        for result, weight in zip(results, weights):
            first[result.index] = _plus(first[result.index], mp.mpf(float(weight)))
        for number in reversed(self.numbers):
            adjoint, turning = first[number.index], second[number.index]
            for operand, slope, turn in number.edges:
                i = operand.index
                if adjoint is not None and slope is not None:
                    first[i] = _plus(first[i], term(adjoint if slope is ONE else adjoint * slope))
                if turning is not None and slope is not None:
                    second[i] = _plus(second[i], term(turning if slope is ONE else turning * slope))
                if adjoint is not None and turn is not None:
                    second[i] = _plus(second[i], term(adjoint * turn))
        self.adjoints = first
        return [[ZERO if sums[x.index] is None else sums[x.index] for x in inputs] for sums in (first, second)]


def _plus(total, term):
    return term if total is None else total + term
