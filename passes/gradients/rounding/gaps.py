"""A gap is the distance of a formula from one end of its range, written so that nothing in it cancels."""

import functools
from dataclasses import dataclass, replace
from fractions import Fraction

import tensorflow as tf

from graphfix.passes.gradients.algebra.indexed import MEAN
from graphfix.passes.gradients.algebra.terms import SUM, Atom, Term
from graphfix.passes.gradients.rounding import distances
from graphfix.passes.gradients.rounding.distances import APART, UNKNOWN, Measured, Metric
from graphfix.passes.gradients.rounding.meter import Meter, reduced


class Gap:
    def measure(self, meter: Meter) -> Measured:
        raise NotImplementedError

    def size(self, meter: Meter) -> tf.Tensor:
        """How large the numbers are that cancel in the user's formula. Its error is a few roundings of this."""
        raise NotImplementedError

    def always_zero(self, meter: Meter) -> tf.Tensor | None:
        """Places where the gap is 0 without being measured, given that they are near: a vector's gap from itself."""
        return None


@dataclass(frozen=True)
class Squares(Gap):
    """`(a - b)**2`, or its sum or mean over the summed axes of a and b."""

    a: Term
    b: Term
    kind: str | None

    def measure(self, meter: Meter) -> Measured:
        a, b = (meter.finite(meter.vectors(term)) for term in (self.a, self.b))
        found = meter.distances((self.a, self.b), a, b, Metric())
        return replace(found, value=found.value / tf.cast(tf.shape(a)[-1], a.dtype)) if self.kind == MEAN else found

    def always_zero(self, meter: Meter) -> tf.Tensor | None:
        return meter.diagonal(self.a, self.b)

    def size(self, meter: Meter) -> tf.Tensor:
        return tf.add(*(reduced(self.kind or "", tf.square(meter.vectors(term)), 1) for term in (self.a, self.b)))


@dataclass(frozen=True)
class Spread(Gap):
    """The sum or the mean of `(a - mean(a))**2`."""

    a: Term
    kind: str
    shifted: Term  # what the user squares: a, plus something that is the same along the summed axes

    def measure(self, meter: Meter) -> Measured:
        a = meter.finite(meter.vectors(self.a))
        a -= tf.reduce_max(tf.stop_gradient(a), -1, keepdims=True)  # equal elements become exactly 0
        found = distances.length(a - tf.reduce_mean(a, -1, keepdims=True), meter.mask(meter.near))
        return replace(found, value=found.value / tf.cast(tf.shape(a)[-1], a.dtype)) if self.kind == MEAN else found

    def size(self, meter: Meter) -> tf.Tensor:
        return reduced(self.kind, tf.square(meter.vectors(self.shifted)), 1)


@dataclass(frozen=True)
class NormGuard:
    """An epsilon or a limit on a norm. The atom stands in a cosine to this power, in the place of `inner`."""

    atom: Atom
    inner: Term
    power: Fraction


@dataclass(frozen=True)
class Cosine(Gap):
    """`1 - side * cos(a, b)`, or for side 0, `1 - |cos(a, b)|`. It is half the squared distance of two unit vectors."""

    a: Term
    b: Term
    side: int
    guards: tuple[NormGuard, ...]

    def measure(self, meter: Meter) -> Measured:
        (a, has_a), (b, has_b) = (_with_direction(meter, term) for term in (self.a, self.b))
        metric = Metric(is_angular=True, is_unsigned=not self.side)
        found = meter.distances((self.a, self.b), a, -b if self.side < 0 else b, metric)
        gap, state, is_known = found.value / 2, found.state, has_a & has_b & self._is_unlimited(meter)
        if not self.side:  # vectors that both face a centre may still be far from facing each other
            is_known &= gap < 1
        for guard in (guard for guard in self.guards if guard.atom.kind == SUM):
            inner = meter.at(guard.inner)
            is_large = tf.math.is_finite(inner) & (inner > meter.number(guard.atom.data))
            share = meter.number(guard.atom.data) / tf.where(is_large, inner, meter.number(guard.atom.data))
            excess = _grown(share, -guard.power)
            gap, state, is_known = (gap + excess) / (1 + excess), tf.maximum(state, APART), is_known & is_large
        state = tf.where(is_known, state, UNKNOWN)
        return Measured(tf.where(state < UNKNOWN, gap, meter.number(0)), state)

    def _is_unlimited(self, meter: Meter) -> tf.Tensor:
        """Where no limit on a norm acts. One that does takes the cosine away from its end."""
        limits = (guard for guard in self.guards if guard.atom.kind != SUM)
        idle = (tf.equal(meter.at(guard.inner), meter.at(Term.of(guard.atom))) for guard in limits)
        return functools.reduce(tf.logical_and, idle, tf.constant(True))

    def always_zero(self, meter: Meter) -> tf.Tensor | None:
        is_padded = any(guard.atom.kind == SUM for guard in self.guards)
        diagonal = None if is_padded or self.side < 0 else meter.diagonal(self.a, self.b)
        return None if diagonal is None else diagonal & self._is_unlimited(meter)

    def size(self, meter: Meter) -> tf.Tensor:
        return meter.number(1)


def _with_direction(meter: Meter, term: Term) -> tuple[tf.Tensor, tf.Tensor]:
    """The vectors, with a stand-in for any that is zero or not finite; and which are their own."""
    x = meter.vectors(term)
    length = tf.reduce_sum(tf.abs(x), -1)
    has_direction = tf.math.is_finite(length) & (length > distances.smallest_square(x.dtype) ** 0.5)
    return meter.finite(x) + tf.cast(~has_direction, x.dtype)[..., None], has_direction


@dataclass(frozen=True)
class Waves(Gap):
    """A sum of positive multiples of squares, each of a product of sines and cosines."""

    parts: tuple[tuple[float, Term], ...]
    written: tuple[Term, ...]  # what the user adds up

    def measure(self, meter: Meter) -> Measured:
        roots = [meter.at(term) for _, term in self.parts]
        square = sum(weight * tf.square(root) for (weight, _), root in zip(self.parts, roots))
        is_zero = functools.reduce(tf.logical_and, (tf.equal(root, 0) for root in roots))
        return distances.measured(square, is_zero, meter.mask(meter.near))

    def size(self, meter: Meter) -> tf.Tensor:
        return functools.reduce(tf.add, (tf.abs(meter.at(term)) for term in self.written))


@dataclass(frozen=True)
class Multiple(Gap):
    gap: Gap
    factor: Term  # never negative

    def measure(self, meter: Meter) -> Measured:
        found, factor = self.gap.measure(meter), meter.at(self.factor)
        return replace(found, value=found.value * (meter.finite(factor) if self.factor.factors else factor))

    def size(self, meter: Meter) -> tf.Tensor:
        return self.gap.size(meter) * meter.at(self.factor)

    def always_zero(self, meter: Meter) -> tf.Tensor | None:
        return self.gap.always_zero(meter)


@dataclass(frozen=True)
class Added(Gap):
    gaps: tuple[Gap, ...]

    def measure(self, meter: Meter) -> Measured:
        found = [gap.measure(meter) for gap in self.gaps]
        state = functools.reduce(tf.maximum, (part.state for part in found))
        return Measured(functools.reduce(tf.add, (part.value for part in found)), state)

    def size(self, meter: Meter) -> tf.Tensor:
        return functools.reduce(tf.add, (gap.size(meter) for gap in self.gaps))


NO_GAP = Added(())  # that of a constant


@dataclass(frozen=True)
class Summed(Gap):
    """The gap of a sum or a mean along axes, from that of what it adds up."""

    gap: Gap
    atom: Atom

    def measure(self, meter: Meter) -> Measured:
        found, count = self.gap.measure(meter.inside(self.atom.axes)), len(self.atom.axes)
        return Measured(reduced(self.atom.kind, found.value, count), tf.reduce_max(found.state, list(range(-count, 0))))

    def size(self, meter: Meter) -> tf.Tensor:
        size, count = self.gap.size(meter.inside(self.atom.axes)), len(self.atom.axes)
        return size * self.atom.data if size.shape.rank == 0 else reduced(MEAN, size, count) * self.atom.data


@dataclass(frozen=True)
class Nearer(Gap):
    """The smaller of two gaps."""

    first: Gap
    second: Gap

    def measure(self, meter: Meter) -> Measured:
        first, second = self.first.measure(meter), self.second.measure(meter)
        is_first, worst = first.value <= second.value, tf.maximum(first.state, second.state)
        state = tf.where(worst < UNKNOWN, tf.minimum(first.state, second.state), UNKNOWN)
        return Measured(tf.where(is_first, first.value, second.value), state)

    def size(self, meter: Meter) -> tf.Tensor:
        return self.first.size(meter)


@dataclass(frozen=True)
class Limited(Gap):
    """A gap that is not known from some width on, where a clamp acts or a root is steep."""

    gap: Gap
    width: float

    def measure(self, meter: Meter) -> Measured:
        found = self.gap.measure(meter)
        is_known = found.value < self.width
        return Measured(tf.where(is_known, found.value, meter.number(0)), tf.where(is_known, found.state, UNKNOWN))

    def size(self, meter: Meter) -> tf.Tensor:
        return self.gap.size(meter)


@dataclass(frozen=True)
class Raised(Gap):
    """The gap of `x**power` from `end**power`, given that of x. x lies above the end for side 1, and below for -1."""

    gap: Gap
    end: float
    side: int
    power: Fraction

    def measure(self, meter: Meter) -> Measured:
        if not self.end:
            found = self.gap.measure(meter)
            is_apart = tf.equal(found.state, APART)
            value = tf.where(is_apart, found.value, meter.number(1)) ** float(self.power)
            return Measured(tf.where(is_apart, value, meter.number(0)), found.state)
        found = (Limited(self.gap, self.end) if self.side < 0 and self.power % 1 else self.gap).measure(meter)
        growth = _grown(found.value * (self.side / self.end), self.power)
        return replace(found, value=growth * (self.side * self.end ** float(self.power)))

    def size(self, meter: Meter) -> tf.Tensor:
        size, power = self.gap.size(meter), float(self.power)
        return size * (power * self.end ** (power - 1)) if self.end else size**power

    def always_zero(self, meter: Meter) -> tf.Tensor | None:
        return self.gap.always_zero(meter)


def _grown(x: tf.Tensor, power: Fraction) -> tf.Tensor:
    """`(1 + x)**power - 1` for a small x. TFLite's log1p and expm1 would add and subtract the 1."""
    while power % 1:
        x, power = x / (1 + tf.sqrt(1 + x)), power * 2
    total = x
    for digit in f"{int(power):b}"[1:]:
        total = total * (2 + total)
        total = total + x * (1 + total) if digit == "1" else total
    return total


def scaled(gap: Gap | None, factor: Fraction | float) -> Gap | None:
    return gap if gap is None or gap is NO_GAP or factor == 1 else Multiple(gap, Term(Fraction(factor)))


def added(first: Gap | None, second: Gap | None) -> Gap | None:
    if first is None or second is None:
        return None
    return second if first is NO_GAP else first if second is NO_GAP else Added((first, second))


def nearer(first: Gap, second: Gap) -> Gap:
    if isinstance(first, Cosine) and replace(first, side=-first.side) == second:
        return replace(first, side=0)
    if isinstance(first, Multiple) and isinstance(second, Multiple) and first.factor == second.factor:
        return Multiple(nearer(first.gap, second.gap), first.factor)
    return Nearer(first, second)
