"""How a function of a symmetric matrix changes when a diagonal matrix `diag(x)` is moved by E (Daleckii and Krein).

To first order the change is `K * E`, where `K[i, j]` is the divided difference `f[x_i, x_j]`: the quotient
`(f(x_i) - f(x_j)) / (x_i - x_j)`, or the slope of f where the two meet. To second order it gains the sum over k of
`f[x_i, x_k, x_j] * E[i, k] * E[k, j]`. No eigenvector is differentiated, so the x may repeat.
"""

import functools

import numpy as np
import tensorflow as tf

from graphfix.passes.gradients.spectral.jets import Jet

transposed = tf.linalg.matrix_transpose


def pairs(x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.expand_dims(x, -1), tf.expand_dims(x, -2)


def anywhere(condition: tf.Tensor) -> tf.Tensor:
    """For each matrix, with axes of length 1 in the place of its own."""
    return tf.reduce_any(condition, [-2, -1], keepdims=True)


def largest(x: tf.Tensor) -> tf.Tensor:
    return tf.reduce_max(tf.abs(x), [-2, -1], keepdims=True)


def divided(x: tf.Tensor, y: tf.Tensor, where: tf.Tensor) -> tf.Tensor:
    """The quotient where the condition holds, and 0 elsewhere. A gradient does not meet the divisions left out."""
    return tf.where(where, x / tf.where(where, y, tf.ones([], y.dtype)), tf.zeros([], y.dtype))


class Differences:
    """The divided differences of a function, given with its derivatives at the points x."""

    def __init__(self, x: tf.Tensor, f: Jet) -> None:
        self.x, self.f = x, f
        self.eps = float(np.finfo(x.dtype.as_numpy_dtype).eps)
        # A quotient over a smaller share of the scale loses more than a mean of slopes.
        self.share = self.eps ** (1 / 3)
        (x_i, x_j), (f_i, f_j), (d_i, d_j) = pairs(x), pairs(f.value), pairs(f.slope)
        self.gap, self.scale, self.mean_slope = x_i - x_j, largest(x_i), (d_i + d_j) / 2
        self.is_near = tf.abs(self.gap) <= self.share * self.scale
        sizes = pairs(tf.abs(f.value) + tf.abs(f.slope * x))
        misfit = tf.abs(f_i - f_j - self.mean_slope * self.gap)
        slopes_agree = tf.abs(d_i - d_j) <= self.share * tf.maximum(tf.abs(d_i), tf.abs(d_j))
        # The mean of the slopes stands in for the quotient wherever rounding could explain all that they differ by.
        self.is_smooth = (misfit <= 4 * self.eps * (sizes[0] + sizes[1])) | (
            self.is_near & slopes_agree & (misfit <= self.share * largest(sizes[0]))
        )
        has_quotient = ~self.is_smooth & tf.not_equal(self.gap, 0)
        self.first = tf.where(self.is_smooth, self.mean_slope, divided(f_i - f_j, self.gap, has_quotient))
        # Beside a much larger slope, even a function with no scale of its own is smooth, as x**4 is around 0.
        self._noise = 16 * self.eps * largest(d_i)
        is_negligible = tf.abs(self.first - self.mean_slope) <= self._noise
        self.is_smooth |= self.is_near & has_quotient & is_negligible

    def is_unknown(self) -> tf.Tensor:
        """Pairs with an infinite slope, or with a jump or a kink between two points that differ only by rounding."""
        is_tied = tf.abs(self.gap) <= 4 * self.eps * self.scale
        is_regular = tf.abs(self.first - self.mean_slope) < tf.abs(self.mean_slope) / 4
        is_finite = tf.math.is_finite(self.first) & tf.math.is_finite(self.mean_slope)
        return ~is_finite | (is_tied & ~self.is_smooth & ~is_regular)

    def cancels(self) -> tf.Tensor:
        """Pairs whose quotient loses more than a third of its digits."""
        f_i, f_j = pairs(tf.abs(self.f.value))
        is_level = self.share * (f_i + f_j) > tf.abs(self.gap) * largest(self.first)
        return self.is_smooth & (self.is_near | is_level)

    def keep(self, needed: tf.Tensor, is_curved: tf.Tensor) -> None:
        """Take f to be 0 for the matrices that do not need the table, whose entries may not be finite."""
        zero = tf.zeros([], self.x.dtype)
        self.first, self.is_smooth = tf.where(needed, self.first, zero), self.is_smooth | ~needed
        self._noise = tf.where(needed, self._noise, zero)
        kept = (tf.squeeze(condition, -1) for condition in (needed, needed, is_curved))
        self.f = Jet(*(tf.where(condition, part, zero) for condition, part in zip(kept, self.f.parts)))

    @functools.cached_property
    def is_parabola(self) -> tf.Tensor:
        """Pairs between which f is a parabola, up to rounding. For `x**4` at 1 and -1 the slopes alone would say so."""
        (d_i, d_j), (c_i, c_j) = pairs(self.f.slope), pairs(self.f.curvature)
        noise = self.eps**0.5 * (tf.abs(d_i) + tf.abs(d_j)) + self._noise
        fits = self.is_smooth & (tf.abs(d_i - d_j - (c_i + c_j) / 2 * self.gap) <= noise)
        return fits | tf.equal(self.gap, 0)

    @functools.cached_property
    def unit(self) -> tf.Tensor:
        """Lengths are measured in this at second order, where 0 times an overflow would spoil the first."""
        return tf.where(self.scale > 0, self.scale, tf.ones([], self.x.dtype))

    def second_order(self, change: tf.Tensor, first: tf.Tensor) -> tf.Tensor:
        """The sum over k as matrix products, so that no tensor has three axes of the spectrum. `first` is K."""
        inverse = divided(self.unit, self.gap, ~self.is_parabola)
        c_i, c_j = (self.unit * c for c in pairs(self.f.curvature))
        bends = tf.where(self.is_parabola, (c_i + 2 * c_j) / 6, tf.zeros([], change.dtype))
        moved, small = first * change, change / self.unit
        # For i and j apart, f[i, k, j] = (K[i, k] - K[k, j]) / (x_i - x_j). Its second half comes by symmetry.
        apart = 2 * inverse * (moved @ small)
        # For i near j, it is (K[i, k] - K[i, j]) / (x_k - x_j) if k is apart from them, and else half the curvature.
        turned = inverse * small
        near = moved @ turned - first * (change @ turned) + change @ (bends * small)
        total = tf.where(self.is_parabola, near, apart)
        return (total + transposed(total)) / 2
