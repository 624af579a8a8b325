"""LogArithmetic on tensors that are held as `weight * exp(log)`, and so cannot overflow or underflow.

The weight is an ordinary number. It carries the sign and any exact zero, and with them the gradient of a mask.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
import tensorflow as tf

from graphfix._analysis.axes import long_axes
from graphfix.passes.gradients.backward.promises import FINITE, NONZERO

_DWARFS = 2**16


@dataclass(frozen=True, eq=False)
class Scaled:
    terms: tuple[tuple[tf.Tensor, float], ...] = ()  # the log is the sum of these tensors, each times its number,
    offset: float = 0.0  # and this
    weight: tf.Tensor | None = None
    divides: bool = False  # the weight is a divisor

    def __mul__(self, other: "Scaled") -> "Scaled":
        terms = {id(tensor): (tensor, scale) for tensor, scale in self.terms}
        for tensor, scale in other.terms:
            terms[id(tensor)] = tensor, scale + terms.get(id(tensor), (None, 0))[1]
        first, second = sorted((self, other), key=lambda part: (part.weight is None, part.divides))
        if second.weight is not None:
            same_side = first.divides == second.divides
            first = replace(first, weight=first.weight * second.weight if same_side else first.weight / second.weight)
            if not same_side:  # the 0 that an infinite divisor leaves is no mask: beside an infinite log it gives NaN
                divisor = second.weight
                log = tf.where(is_infinite(divisor), tf.constant(-math.inf, divisor.dtype), tf.zeros([], divisor.dtype))
                terms[id(log)] = log, 1
        return replace(first, terms=tuple(terms.values()), offset=self.offset + other.offset)

    def __pow__(self, power: float) -> "Scaled":
        weight = self.weight if self.weight is None or abs(power) == 1 else self.weight ** abs(power)
        terms = tuple((tensor, scale * power) for tensor, scale in self.terms)
        return Scaled(terms, self.offset * power, weight, self.divides != (power < 0))


def exp(log: tf.Tensor, weight: tf.Tensor | None = None) -> Scaled:
    return Scaled(((log, 1),), weight=weight)


def is_infinite(x: tf.Tensor) -> tf.Tensor:
    return tf.abs(x) > x.dtype.max  # TFLite has no IsInf of its own


def _exp_in_halves(log: tf.Tensor) -> tf.Tensor:
    """Its gradient takes the two halves in turn, so a large one from the loss survives a slope that would underflow."""
    return tf.square(tf.exp(log * 0.5))


def _rounded_on(a: tf.Tensor, b: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    """`total - a - b`, exactly, where `total` is that sum in floats. This is Knuth's two-sum."""
    with tf.name_scope(NONZERO):
        from_b = total - a
        return ((total - from_b) - a) - (b - from_b)


class LogArithmetic:
    def __init__(self, dtype: tf.DType) -> None:
        self.dtype, self.limits = dtype, np.finfo(dtype.as_numpy_dtype)
        self._exponentials: dict[tuple, tuple[Scaled, tf.Tensor]] = {}

    def number(self, value: float) -> tf.Tensor:
        return tf.constant(value, self.dtype)

    def constant(self, value: Fraction | int) -> Scaled:
        size = abs(Fraction(value))
        offset = math.log1p(size - 1) if 0.5 < size < 2 else math.log(size)  # 1 + 1e-20 must not round to 1
        return Scaled(offset=offset, weight=None if value > 0 else self.number(-1))

    def exponent(self, x: Scaled) -> tf.Tensor:
        """The log without the weight. Large terms often cancel, so each partial sum is freed of its rounding."""
        parts = [self._scaled_term(*term) for term in x.terms]
        if x.offset or not parts:
            parts.append(self.number(x.offset))
        total, errors = parts[0], []
        for index, part in enumerate(parts[1:], 2):
            before, total = total, total + part
            if index < len(parts):
                errors.append(_rounded_on(before, part, total))
        if not errors:
            return total
        with tf.name_scope(NONZERO):
            error = functools.reduce(tf.add, errors)
            # A shift did not allow for so large an error. Unless the total dwarfs it, no digit of the number is known.
            unknown = tf.where(tf.abs(total) < _DWARFS * tf.abs(error), self.number(math.nan), self.number(0))
            error = tf.stop_gradient(tf.where(tf.abs(error) < 1, error, unknown))
        return total - error  # Grappler would merge an addition with the one before it, and change their order

    def _scaled_term(self, tensor: tf.Tensor, scale: float) -> tf.Tensor:
        if not scale:  # it has cancelled, but a tape must still find a gradient of 0, and a NaN must still show
            tensor = tf.where(tf.math.is_inf(tensor), self.number(0), tensor)
        if abs(scale) != 1:
            return tensor * self.number(scale)
        return tensor if scale > 0 else -tensor

    def factor(self, x: Scaled) -> tf.Tensor:
        return self.number(1) if x.weight is None else self.number(1) / x.weight if x.divides else x.weight

    def log(self, x: Scaled) -> tf.Tensor:
        if x.weight is None:
            return self.exponent(x)
        return self.exponent(replace(x, terms=(*x.terms, (tf.math.log(x.weight), -1 if x.divides else 1))))

    def log1p(self, x: Scaled) -> tf.Tensor:
        if x.weight is None:
            return tf.nn.softplus(self.exponent(x))
        shift = self.shift(tf.maximum(self.size(x), 0))
        rest = self.below(x, shift)
        with tf.name_scope(FINITE):
            # A huge shift has rounded the weight's log away, so that the rest need not be near 1.
            size = tf.stop_gradient(tf.where(shift > 1, tf.abs(rest), self.number(1)))
            one = tf.where(shift > 1, tf.exp(-shift) - size, tf.math.expm1(-shift))
            return shift + tf.math.log(size) + tf.math.log1p((one + rest) / size)

    def below(self, x: Scaled, shift: tf.Tensor) -> tf.Tensor:
        """The number over `exp(shift)`, for a shift that is at least its own size."""
        with tf.name_scope(FINITE):
            return self.value(x * exp(shift) ** -1)

    def summed(self, parts: Sequence[Scaled], add: Callable[[], tf.Tensor]) -> tf.Tensor:
        """A sum of shifted terms. Unless they have weights, the largest of them is 1."""
        with tf.name_scope(NONZERO if any(part.weight is None or part.divides for part in parts) else FINITE):
            return add()

    def value(self, x: Scaled) -> tf.Tensor:
        """The number itself. A weight of 0 gives 0, however large the exponential."""
        if x.weight is None or x.divides:
            key = (x.offset, *((id(tensor), scale) for tensor, scale in x.terms))
            if key not in self._exponentials:  # a softmax needs the same one in its sum and above it
                self._exponentials[key] = x, _exp_in_halves(self.exponent(x))
            return self._exponentials[key][1] if x.weight is None else self._exponentials[key][1] / x.weight
        exponent, largest = self.exponent(x), -math.log(self.limits.tiny)
        dropped = tf.equal(x.weight, 0) & (exponent > largest)
        # The gradient of such a weight really overflows. The huge factor sees to it that it still does.
        weight = x.weight * tf.where(dropped, self.number(self.limits.max), self.number(1))
        half = tf.exp(tf.where(dropped, self.number(largest), exponent) * 0.5)
        return weight * half * half  # in turn, as the whole exponential may underflow beside a huge weight

    def size(self, x: Scaled) -> tf.Tensor:
        """The log of the absolute value."""
        return self.log(x if x.weight is None else replace(x, weight=tf.abs(x.weight)))

    def shift(self, largest: tf.Tensor) -> tf.Tensor:
        """What to take off the logs of some terms. Any finite number gives the same sum, so it needs no gradient."""
        return tf.stop_gradient(tf.where(tf.math.is_finite(largest), largest, self.number(0)))

    def add(self, parts: Sequence[Scaled]) -> Scaled:
        first, *others = sorted(parts, key=lambda part: bool(part.terms))
        if len(others) == 1 and not first.terms and first.weight is None and others[0].weight is None:
            return first * exp(self.log1p(others[0] * first**-1))
        shift = self.shift(functools.reduce(tf.maximum, map(self.size, parts)))
        terms = [self.below(part, shift) for part in parts]
        return exp(shift, self.summed(parts, lambda: functools.reduce(tf.add, terms)))

    def subtract(self, first: Scaled, second: Scaled) -> Scaled:
        """For two plain exponentials, which may be nearly equal."""
        a, b = self.exponent(first), self.exponent(second)
        shift = self.shift(tf.maximum(a, b))
        # Where both are 0, the shift is too, and the two terms of -1 cancel.
        with tf.name_scope(FINITE):
            return exp(shift, tf.math.expm1(a - shift) - tf.math.expm1(b - shift))

    def spread(self, x: Scaled) -> tuple[tf.Tensor, tf.Tensor | None]:
        """The log and the weight, each in the shape of the whole value."""
        log, weight = self.exponent(x), x.weight
        if weight is None or (log.shape.is_fully_defined() and log.shape == weight.shape):
            return log, weight
        shape = tf.broadcast_dynamic_shape(tf.shape(log), tf.shape(weight))
        static = tf.broadcast_static_shape(log.shape, weight.shape)
        log, weight = tf.broadcast_to(log, shape), tf.broadcast_to(weight, shape)
        log.set_shape(static)
        weight.set_shape(static)
        return log, weight

    def move(self, x: Scaled, rearrange: Callable[[tf.Tensor], tf.Tensor]) -> Scaled:
        offset = x.offset if x.terms else 0.0  # kept apart, as a large log would round it away
        logs, weight = self._spread_apart(replace(x, offset=x.offset - offset))
        terms = tuple((rearrange(log), 1.0) for log in logs)
        return Scaled(terms, offset, None if weight is None else rearrange(weight), x.divides)

    def _spread_apart(self, x: Scaled) -> tuple[list[tf.Tensor], tf.Tensor | None]:
        """A log for each shape of term. A factor that a whole row shares may cancel later, and leave the others."""
        whole, weight = self.spread(x)
        by_shape = defaultdict(list)
        for tensor, scale in x.terms:
            by_shape[long_axes(tensor) if tensor.shape.rank else ()].append((tensor, scale))
        if len(by_shape) < 2:
            return [whole], weight
        groups = [Scaled(tuple(terms)) for terms in by_shape.values()]
        groups[0] = replace(groups[0], offset=x.offset)
        logs = [tf.broadcast_to(self.exponent(group), tf.shape(whole)) for group in groups]
        for log in logs:
            log.set_shape(whole.shape)
        return logs, weight

    def total(self, x: Scaled, axes: tf.Tensor, keep: bool, reduce: Callable[[tf.Tensor], tf.Tensor]) -> Scaled:
        # A constant factor stays outside the sum, where it can cancel exactly.
        factor, x = Scaled(offset=x.offset), replace(x, offset=0.0)
        shift = self.shift(tf.reduce_max(self.size(x), axes, keepdims=True))
        terms = self.below(x, shift)
        total = self.summed([x], lambda: reduce(terms))
        return exp(shift if keep else tf.reshape(shift, tf.shape(total)), total) * factor

    def running_total(self, x: Scaled, axis: int, length: int, exclusive: bool, reverse: bool) -> Scaled:
        """A cumulative sum in log2(length) rounds, each of which adds in the sums that lie twice as far back."""

        def delayed(part: Scaled, steps: int) -> Scaled:
            logs, weight = self._spread_apart(replace(part, weight=self.factor(part), divides=False))
            kept = [slice(None)] * logs[0].shape.rank
            kept[axis] = slice(steps, None) if reverse else slice(None, length - steps)
            padding = [[0, 0] for _ in kept]
            padding[axis][reverse] = steps
            assert weight is not None
            *logs, weight = (tf.pad(tensor[tuple(kept)], padding) for tensor in (*logs, weight))
            return Scaled(tuple((log, 1.0) for log in logs), weight=weight)

        with tf.name_scope(NONZERO if x.weight is None else FINITE):
            for steps in (2**round for round in range((length - 1).bit_length())):
                x = self.add([x, delayed(x, steps)])
        return delayed(x, 1) if exclusive else x

    def as_log(self, x: tf.Tensor) -> Scaled:
        """An ordinary tensor with its size in the log. A zero stays in the weight, so that it keeps its gradient."""
        zero = tf.equal(x, 0)
        # An element that has overflowed before it came here has no known size, and must not pass for a huge one.
        x *= tf.where(is_infinite(x), self.number(math.nan), self.number(1))
        size = tf.abs(tf.where(zero, self.number(1), x))
        with tf.name_scope(NONZERO):  # a large log has few digits after the point, so it is taken in two parts
            whole = self.whole_part(tf.math.log(size))
            half = tf.exp(whole * -0.5)
            fraction = tf.math.log(size * half * half)
        return exp(whole) * exp(fraction, tf.where(zero, x, tf.sign(x)))

    def whole_part(self, log: tf.Tensor) -> tf.Tensor:
        return self.shift(tf.floor(log))

    def power(self, x: Scaled, power: tf.Tensor) -> Scaled:
        """For a power that is a tensor. Where the weight is not positive, it is raised as the user wrote it."""
        log, weight = self.exponent(x), None
        if x.weight is not None:
            base, one = self.factor(x), self.number(1)
            positive = base > 0
            log, weight = log + tf.math.log(tf.where(positive, base, one)), tf.where(positive, one, base) ** power
        unused = tf.equal(power, 0) & is_infinite(log)  # 0 ** 0 is 1
        return exp(tf.where(unused, self.number(0), log) * power, weight)

    def log_softplus(self, x: tf.Tensor) -> tf.Tensor:
        low = math.log(self.limits.eps) - 2  # below this, softplus(x) is exp(x)
        with tf.name_scope(NONZERO):
            above = tf.nn.softplus(tf.maximum(x, low))
        return tf.where(x < low, x, tf.math.log(above))

    def log_erfc(self, x: tf.Tensor) -> tf.Tensor:
        """A second derivative cubes erfc. Before that underflows, its asymptotic series is good to the last digit."""
        edge = 14.0 if self.dtype == tf.float64 else 5.0
        far = tf.maximum(x, edge)
        with tf.name_scope(NONZERO):
            coefficients = [self.number(math.prod(range(1, 2 * n, 2))) for n in reversed(range(9))]
            series = tf.math.polyval(coefficients, -0.5 / tf.square(far))
            tail, near = series / (far * math.sqrt(math.pi)), tf.math.erfc(tf.minimum(x, edge))
        return tf.where(x > edge, tf.math.log(tail) - tf.square(far), tf.math.log(near))
