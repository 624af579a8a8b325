"""Turns terms with sums in them back into tensors, while a gap is measured."""

import copy
import math
from collections.abc import Sequence
from fractions import Fraction

import tensorflow as tf

from graphfix.passes.gradients.algebra.indexed import MEAN, SUMMED, TOTAL, Indexed
from graphfix.passes.gradients.algebra.tensors import Tensors, with_rank
from graphfix.passes.gradients.algebra.terms import Atom, Term
from graphfix.passes.gradients.backward.region import Region, Written
from graphfix.passes.gradients.rounding.distances import ALWAYS_ZERO, ZERO, Measured, Metric, length

# The differences of all pairs are taken one by one if there are few, or if that is cheaper than forming clusters.
_FEW_DIFFERENCES = 1 << 18
_FEW_COORDINATES = 4


class Meter(Tensors):
    """Inside a sum, the summed axes lie last, and all others move to the left of them.

    The elements that keep the user's formula pass a gradient of 0 through these tensors, so no slope may be infinite.
    """

    near: tf.Tensor  # the elements to measure
    deep: tf.Tensor  # those among them that have lost most of their digits

    def __init__(self, region: Region, written: Written, terms: Indexed) -> None:
        super().__init__(region, written)
        self.terms, self.summed = terms, tuple[int, ...]()
        self.twice = written.twice

    def inside(self, axes: Sequence[int]) -> "Meter":
        """The meter for the body of a sum over these axes."""
        inner = copy.copy(self)
        inner.summed = (*self.summed, *axes)
        return inner

    def place(self, axis: int) -> int:
        return (self.summed.index(axis) if axis > 0 else axis) - len(self.summed)

    def at(self, term: Term) -> tf.Tensor:
        return self(self.terms.moved(term, {axis: self.place(axis) for axis in term.free}))

    def mask(self, mask: tf.Tensor) -> tf.Tensor:
        """`near` or `deep`, with an axis of length 1 for each summed one."""
        return mask[(..., *[None] * len(self.summed))] if self.summed else mask

    def finite(self, x: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.math.is_finite(x), x, self.number(0))

    def __call__(self, term: Term) -> tf.Tensor:
        below = term.part([atom for atom, power in term.factors if power < 0])
        above = super().__call__(term / below)
        return above / self._nonzero(super().__call__(below**-1)) if below.factors else above

    def _nonzero(self, x: tf.Tensor) -> tf.Tensor:
        return tf.where(tf.equal(x, 0), self.number(1), x)

    def power(self, atom: Atom, power: Fraction) -> tf.Tensor:
        if not power % 1:
            return super().power(atom, power)
        x = self.atom(atom)
        root = tf.where(tf.equal(x, 0), x, tf.sqrt(self._nonzero(x)))
        return root * super().power(atom, Fraction(int(power))) if power > 1 else root

    def compute(self, atom: Atom) -> tf.Tensor:
        if atom.kind not in (TOTAL, MEAN):
            return super().compute(atom)
        count = len(atom.axes)
        places = {axis: axis - count for axis in atom.free} | dict(zip(atom.axes, range(-count, 0)))
        return reduced(atom.kind, self(self.terms.moved(atom.args[0], places)), count)

    def vectors(self, term: Term) -> tf.Tensor:
        """A summand, with its summed axes joined as the last one. One that sums none gets an axis of length 1."""
        axes = sorted(axis for axis in term.free if axis >= SUMMED)
        if not axes:
            return self.at(term)[..., None]
        x = self.inside(axes).at(term)
        if len(axes) == 1:
            return x
        shape = tf.shape(x)
        flat = tf.reshape(x, tf.concat([shape[: -len(axes)], [tf.reduce_prod(shape[-len(axes) :])]], 0))
        flat.set_shape([*x.shape[: -len(axes)], x.shape[-len(axes) :].num_elements()])
        return flat

    def distances(self, terms: tuple[Term, Term], a: tf.Tensor, b: tf.Tensor, metric: Metric) -> Measured:
        """The squared distances between a and b, which are the vectors of two summands."""
        rows, columns = terms[0].free - terms[1].free, terms[1].free - terms[0].free
        near, deep = self.mask(self.near), self.mask(self.deep)
        if not rows or not columns or _are_few(a.shape, b.shape):
            found = length(metric.offsets(a, b), near)
        else:
            row, column = self.place(max(rows)), self.place(max(columns))
            rank = max(a.shape.rank - 1, b.shape.rank - 1, near.shape.rank)
            order = [axis for axis in range(rank) if axis - rank not in (row, column)] + [row + rank, column + rank]
            a, b = (_permuted(with_rank(x, rank + 1), [*order, rank]) for x in (a, b))
            near, deep = (_permuted(with_rank(x, rank), order) for x in (near, deep))
            # The axes are counted from the front, since the TFLite converter can drop a squeeze of a negative one.
            found = metric.all_pairs(tf.squeeze(a, rank - 1), tf.squeeze(b, rank - 2), near, deep, self.twice)
            back = [order.index(axis) for axis in range(rank)]
            found = Measured(_permuted(found.value, back), _permuted(found.state, back))
        if not self.twice or (diagonal := self.diagonal(*terms)) is None:
            return found
        return Measured(found.value, tf.where(diagonal & tf.equal(found.state, ZERO), ALWAYS_ZERO, found.state))

    def diagonal(self, first: Term, second: Term) -> tf.Tensor | None:
        """In a matrix of the pairs of one set of vectors, the places where a vector meets itself."""
        rows, columns = first.free - second.free, second.free - first.free
        if len(rows) != 1 or len(columns) != 1 or self.terms.moved(first, {max(rows): max(columns)}) != second:
            return None
        row, column = self.place(max(rows)), self.place(max(columns))
        index = tf.range(tf.shape(self.vectors(first))[row - 1])
        return tf.equal(*(tf.reshape(index, [tf.size(index)] + [1] * (-1 - axis)) for axis in (row, column)))


def _are_few(a: tf.TensorShape, b: tf.TensorShape) -> bool:
    count = tf.broadcast_static_shape(a, b).num_elements()
    return (a[-1] or math.inf) <= _FEW_COORDINATES or (count is not None and count <= _FEW_DIFFERENCES)


def reduced(kind: str, x: tf.Tensor, count: int) -> tf.Tensor:
    """The sum or the mean over the last axes."""
    return (tf.reduce_mean if kind == MEAN else tf.reduce_sum)(x, list(range(-count, 0)))


def _permuted(x: tf.Tensor, order: list[int]) -> tf.Tensor:
    return x if order == sorted(order) else tf.transpose(x, order)
