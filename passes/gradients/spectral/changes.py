"""What to add to the vectors of a decomposition, held fixed, so that a function of the matrix gets its derivatives.

Each addition is a polynomial in `E = A - stop_gradient(A)`. Its value is 0, and ordinary differentiation does the rest.
"""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from graphfix.passes.gradients.spectral.divided_differences import Differences, anywhere, divided, pairs, transposed
from graphfix.passes.gradients.spectral.jets import Jet

_DAMPING = 1e-20  # TensorFlow's gradients multiply by x / (x**2 + this) where they should divide by x


def _is_damped(divisor: tf.Tensor, share: float) -> tf.Tensor:
    """Whether TensorFlow's stand-in for a division is off: the divisor is tiny, or too large for its slope."""
    most = float(np.finfo(divisor.dtype.as_numpy_dtype).max) ** 0.25 / 2
    return (tf.abs(divisor) < math.sqrt(_DAMPING) / share) | (tf.abs(divisor) > most)


def _off_diagonal(x: tf.Tensor) -> tf.Tensor:
    rows, columns = pairs(tf.range(tf.shape(x)[-1]))
    return tf.not_equal(rows, columns)


class Eigenvectors:
    """For `V f(L) V^T`."""

    weighted = 0  # which of the formula's two copies of the vectors takes the weights and the addition

    def __init__(self, values: tf.Tensor, vectors: tf.Tensor) -> None:
        self.values, self.vectors = values, vectors

    def differences(self, f: Jet) -> Differences:
        return Differences(self.values, f)

    def is_needed(self, table: Differences) -> tf.Tensor:
        """For each matrix, whether TensorFlow's gradient is unsound and the divided differences are not."""
        unsound = (table.cancels() | _is_damped(table.gap, table.share)) & _off_diagonal(self.values)
        return anywhere(unsound) & ~anywhere(table.is_unknown())

    def addition(self, table: Differences, change: tf.Tensor, twice: bool) -> tf.Tensor:
        """What to add to the weighted copy of the vectors. Only with `twice` does it hold the second derivative."""
        lower = tf.linalg.band_part(change, -1, 0)  # eigh reads the lower triangle alone
        symmetric = lower + transposed(lower - tf.linalg.band_part(change, 0, 0))
        turned = tf.matmul(self.vectors, symmetric @ self.vectors, transpose_a=True)
        moved = table.first * turned
        if twice:
            moved += table.second_order(turned, table.first)
        return self.vectors @ moved


class SingularVectors:
    """For `U f(S) V^T`, and for the even form `V f(S) V^T`. Here U is the longer set of vectors, and V is square.

    Both are blocks of a function of the symmetric matrix `[[0, A], [A^T, 0]]`, whose eigenvalues are S and -S. At -S,
    f is continued as an odd function for the first, and as an even one for the second.
    """

    def __init__(self, values: tf.Tensor, left: tf.Tensor, right: tf.Tensor, copies: Sequence[int]) -> None:
        """`copies` says which output of the SVD each of the formula's two copies of the vectors is."""
        self.is_even = copies[0] == copies[1]
        self.is_flipped = copies[0] == 1 if self.is_even else left.shape[-2] < right.shape[-2]
        self.values, (self.u, self.v) = values, (right, left) if self.is_flipped else (left, right)
        self.weighted = 0 if self.is_even else copies.index(2 if self.is_flipped else 1)
        self.size, self.is_tall = self.v.shape[-1], self.u.shape[-2] > self.v.shape[-2]
        # The pairs of s and its own -s. For a square matrix, they have no part in the first derivative.
        self.is_twin = tf.constant(np.roll(np.eye(2 * self.size, dtype=bool), self.size, 1))

    def differences(self, f: Jet) -> Differences:
        sign = 1 if self.is_even else -1
        parts = [tf.concat([part, part * own], -1) for part, own in zip(f.parts, (sign, -sign, sign))]
        return Differences(tf.concat([self.values, -self.values], -1), Jet(*parts))

    def is_needed(self, table: Differences) -> tf.Tensor:
        """For each matrix, whether TensorFlow's gradient is unsound and the divided differences are not."""
        (s_i, s_j), unknown, unsound = pairs(self.values), table.is_unknown(), table.cancels() & _off_diagonal(table.x)
        damped = _is_damped((s_i - s_j) * (s_i + s_j), table.share) & _off_diagonal(self.values)
        if self.is_tall:
            damped |= _is_damped(s_i, table.share)
        else:
            unknown, unsound = unknown & ~self.is_twin, unsound & ~self.is_twin
        return (anywhere(unsound) | anywhere(damped)) & ~anywhere(unknown)

    def addition(self, table: Differences, change: tf.Tensor, twice: bool) -> tf.Tensor:
        """What to add to the weighted copy of the vectors. Only with `twice` does it hold the second derivative."""
        moved, leaving = self._gain(table, transposed(change) if self.is_flipped else change, twice)
        within = (self.v if self.is_even else self.u) @ moved
        return within if leaving is None else within + leaving

    def _gain(self, table: Differences, change: tf.Tensor, twice: bool) -> tuple[tf.Tensor, tf.Tensor | None]:
        """X and Y, such that the function gains `(U X + Y) V^T`, or `V X V^T`. Y lies outside the span of U."""
        along = change @ self.v
        turned = tf.matmul(self.u, along, transpose_a=True)
        stretch, twist = (turned + transposed(turned)) / 2, (turned - transposed(turned)) / 2
        first = tf.where(self.is_twin, tf.zeros([], change.dtype), table.first)
        same, mirrored = self._top(first)
        moved = same * stretch + mirrored * twist
        if twice:
            whole = tf.concat([tf.concat([stretch, -twist], -1), tf.concat([twist, -stretch], -1)], -2)
            second = self._top(table.second_order(whole, first))
            moved += second[0] - second[1]
        if not self.is_tall:
            return moved, None
        outside = along - self.u @ turned
        if self.is_even:
            return (moved + self._lengthened(table) * self._gram(table, outside) if twice else moved), None
        ratios = tf.linalg.diag_part(self._top(table.first)[1])  # f(s) / s
        leaving = outside * ratios[..., None, :]
        if twice:
            slopes = self._slopes_of_ratios(table, ratios)
            moved += slopes * self._gram(table, outside)
            bent = slopes * turned / table.unit
            leaving += outside @ (bent + transposed(bent))
        return moved, leaving

    def _top(self, x: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The blocks for the pairs of s_i with s_j, and with -s_j. The others follow by symmetry."""
        return x[..., : self.size, : self.size], x[..., : self.size, self.size :]

    def _gram(self, table: Differences, outside: tf.Tensor) -> tf.Tensor:
        """What a change outside the span of U adds to `A^T A`, over the table's unit."""
        return tf.matmul(outside, outside / table.unit, transpose_a=True)

    def _lengthened(self, table: Differences) -> tf.Tensor:
        """The divided differences of f as a function of s**2, times the table's unit."""
        (s_i, s_j), (c_i, c_j) = pairs(self.values), pairs(table.f.curvature[..., : self.size])
        is_tiny = self._top(table.is_parabola & table.is_near)[1]
        quotient = divided(self._top(table.first)[0], (s_i + s_j) / table.unit, ~is_tiny)
        return tf.where(is_tiny, (c_i + c_j) / 4 * table.unit, quotient)

    def _slopes_of_ratios(self, table: Differences, ratios: tf.Tensor) -> tf.Tensor:
        """s_i times the divided differences of f(s) / s as a function of s**2, times the table's unit."""
        (s_i, s_j), (h_i, h_j) = pairs(self.values / table.unit[..., 0]), pairs(ratios)
        is_near, is_tiny = self._top(table.is_parabola & table.is_near)
        d_i, _ = pairs(table.f.slope[..., : self.size])
        slopes = divided(d_i - h_i, s_i, ~tf.linalg.diag_part(is_tiny)[..., None])
        differences = tf.where(is_near, (slopes + transposed(slopes)) / 2, divided(h_i - h_j, s_i - s_j, ~is_near))
        return divided(differences * s_i, s_i + s_j, s_i + s_j > 0)
