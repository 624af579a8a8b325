"""Squared distances between vectors, or between their directions, computed so that nothing cancels."""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

# What is known of a computed distance. Of a sum of distances, the largest of these holds.
ALWAYS_ZERO, ZERO, APART, UNKNOWN = range(4)


@dataclass(frozen=True)
class Measured:
    """Where the state is UNKNOWN, the value is 0."""

    value: tf.Tensor
    state: tf.Tensor


def cancelling_share(dtype: tf.DType) -> float:
    """A difference below this share of its operands has lost too many digits. In float32, that allows for TF32."""
    return {tf.float64: 2.0**-20, tf.float16: 2.0**-6, tf.bfloat16: 2.0**-3}.get(dtype, 2.0**-8)


def smallest_square(dtype: tf.DType) -> float:
    """A sum of squares below this may have lost terms to underflow."""
    kind = np.finfo(dtype.as_numpy_dtype)
    return float(kind.tiny / kind.eps)


def measured(square: tf.Tensor, is_zero: tf.Tensor, is_known: tf.Tensor) -> Measured:
    is_zero, is_apart = is_known & is_zero, is_known & (square > smallest_square(square.dtype))
    state = UNKNOWN - (UNKNOWN - ZERO) * tf.cast(is_zero, tf.int32) - (UNKNOWN - APART) * tf.cast(is_apart, tf.int32)
    return Measured(tf.where(is_zero | is_apart, square, tf.zeros([], square.dtype)), state)


def length(offsets: tf.Tensor, is_known: tf.Tensor) -> Measured:
    """The squared length along the last axis."""
    return measured(tf.reduce_sum(tf.square(offsets), -1), _is_zero(offsets), is_known)


def peak(x: tf.Tensor) -> tf.Tensor:
    """The largest magnitude in each vector, as a constant. Parallel vectors are exactly equal once divided by it."""
    return tf.reduce_max(tf.abs(tf.stop_gradient(x)), -1, keepdims=True)


def facing(x: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    """For each vector, -1 if its opposite is nearer to the other, and else 1."""
    return 1 - 2 * tf.cast(_dot(x, other) < 0, x.dtype)


def chord(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """`a / |a| - b / |b|`. As it stands that has accurate derivatives, so only its value is computed otherwise."""
    plain = _unit(a / peak(a)) - _unit(b / peak(b))
    return plain - tf.stop_gradient(plain) + tf.stop_gradient(_accurate_chord(a, b))


def _accurate_chord(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """It is exactly 0 for parallel vectors, however their norms round."""
    size, other = peak(a), peak(b)
    x, y = a / size, b / other
    # Vectors of about one size are subtracted before they are scaled, which is exact.
    # Those that only the scaling makes equal count as parallel, unless it scales both by the same number.
    is_alike = tf.equal(size, other) | ((tf.abs(size - other) < other / 16) & ~_column(_is_zero(x - y)))
    step = tf.where(is_alike, (a - b) / other, x - y)
    x = y + step
    x_norm, y_norm = tf.sqrt(_dot(x, x)), tf.sqrt(_dot(y, y))
    growth = _dot(step, x + y) / (x_norm + y_norm)
    return (step - y * (growth / y_norm)) / x_norm


def _unit(x: tf.Tensor) -> tf.Tensor:
    return x * tf.math.rsqrt(tf.reduce_sum(tf.square(x), -1, keepdims=True))


@dataclass(frozen=True)
class Metric:
    """What a distance is taken between: points, their directions, or the lines through them."""

    is_angular: bool = False
    is_unsigned: bool = False

    def offsets(self, a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
        if self.is_unsigned:
            a *= facing(a, b / peak(b))
        return chord(a, b) if self.is_angular else a - b

    def all_pairs(self, a: tf.Tensor, b: tf.Tensor, near: tf.Tensor, deep: tf.Tensor, twice: bool) -> Measured:
        """The squared distance of each row of a from each row of b, where the two are `near`.

        `|a|**2 - 2 * a @ b + |b|**2` holds about any centre, and loses little about one that is close to both points.
        So the pairs are grouped in clusters: first those that are near, and then those of the rest that are `deep`,
        which means much nearer still. Equal points are found apart from this. Any other pair stays unknown.
        Only with `twice` does a distance of 0 have its second derivative.
        """
        keys = [x / peak(x) for x in (a, b)] if self.is_angular else [a, b]
        a, b = map(_unit, keys) if self.is_angular else keys
        is_equal, signs = self._equal(keys[0], keys[1], near)
        first, is_first = self._about_centres(a, b, near, ~is_equal)
        second, is_second = self._about_centres(a, b, deep & ~is_first, ~is_equal)
        square = first + second
        if twice:
            x, y = ((own - tf.stop_gradient(own)) * sign for own, sign in zip((a, b), signs))
            square += _expanded(x, y)[0] * tf.cast(is_equal, a.dtype)
        return measured(square, is_equal, is_first | is_second | is_equal)

    def _about_centres(
        self, a: tf.Tensor, b: tf.Tensor, linked: tf.Tensor, wanted: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The wanted squared distances that come out sound, with 0 for the others; and which those are."""
        *centres, is_together = _clusters(b, linked)
        x, y = (own * self._sign(own, centre) - centre for own, centre in zip((a, b), centres))
        square, size = _expanded(x, y)
        is_sound = wanted & is_together & (square > cancelling_share(a.dtype) * size)
        return tf.where(is_sound, square, tf.zeros([], a.dtype)), is_sound

    def _equal(self, a: tf.Tensor, b: tf.Tensor, near: tf.Tensor) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Which pairs are equal, once each row has been multiplied by a sign; and those signs."""
        *centres, is_together = _clusters(b, near & _may_be_equal(a, b))
        signs = [self._sign(own, centre) for own, centre in zip((a, b), centres)]
        in_a, in_b = (_is_zero(own * sign - centre) for own, sign, centre in zip((a, b), signs, centres))
        return is_together & _column(in_a) & _row(in_b), signs

    def _sign(self, x: tf.Tensor, centre: tf.Tensor) -> tf.Tensor:
        return facing(x, centre) if self.is_unsigned else tf.ones([], x.dtype)


def _expanded(x: tf.Tensor, y: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The squared distances of all pairs, and the size of what cancels in each."""
    size = _column(tf.reduce_sum(tf.square(x), -1)) + _row(tf.reduce_sum(tf.square(y), -1))
    return size + tf.matmul(x, -2 * y, transpose_b=True), size


def _clusters(b: tf.Tensor, wanted: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """A centre for each row of a and of b, and which of the wanted pairs have the same one.

    A row of a takes the last row of b that it is paired with, and a row of b the last of its partners' centres.
    Centres are numbered from 1, so that a row with no partner gets 0, which is the origin.
    """
    paired, batch_rank = tf.cast(wanted, tf.int32), wanted.shape.rank - 2
    of_a = tf.maximum(tf.reduce_max(paired * tf.range(1, tf.shape(b)[-2] + 1), -1), 0)
    of_b = tf.maximum(tf.reduce_max(paired * _column(of_a), -2), 0)
    centres = tf.pad(tf.stop_gradient(b), [[0, 0]] * batch_rank + [[1, 0], [0, 0]])
    if batch_rank:
        centres = tf.broadcast_to(centres, tf.concat([tf.shape(wanted)[:-2], tf.shape(centres)[-2:]], 0))
    for_a, for_b = (tf.gather(centres, ids, batch_dims=batch_rank) for ids in (of_a, of_b))
    return for_a, for_b, wanted & tf.equal(_column(of_a), _row(of_b))


def _may_be_equal(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """True for rows that are equal up to signs, and for few others. The hash is of integers, so no order matters."""
    kind, bits = (tf.int64, 60) if a.dtype == tf.float64 else (tf.int32, 30)
    index = tf.cast(tf.range(tf.shape(a)[-1]), kind)
    weights = index * index * index * 7918 + 1

    def keys(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        size = peak(x)
        digits = tf.abs(tf.stop_gradient(x)) / tf.where(size > 0, size, tf.ones([], x.dtype)) * 2.0**bits
        return tf.squeeze(size, -1), tf.reduce_sum(tf.cast(digits, kind) * weights, -1)

    sizes, hashes = (tf.equal(_column(first), _row(second)) for first, second in zip(keys(a), keys(b)))
    return sizes & hashes


def _column(x: tf.Tensor) -> tf.Tensor:
    return tf.expand_dims(x, -1)


def _row(x: tf.Tensor) -> tf.Tensor:
    return tf.expand_dims(x, -2)


def _dot(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(a * b, -1, keepdims=True)


def _is_zero(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_all(tf.equal(x, 0), -1)
