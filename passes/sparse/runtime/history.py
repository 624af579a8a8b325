"""The history: for each step since the last flush, the map from a row as it was then to the row as it is now.

The entries form a ring, and a row's stamp is the place in it of the step that stored the row. So a flush restamps
rows one by one and never has to reset the history, which is what makes it safe to interrupt.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix.passes.sparse.runtime.interpolation import NEAREST, barycentric_weights, chebyshev

Column = tuple[Any, ...]


@dataclass(frozen=True)
class Damping:
    """Slots in `moved` gain a multiple of `x[numerator] * (gain * x[base] ** inner + 1) ** -outer` on an idle step."""

    numerator: int
    base: int
    inner: float
    outer: float
    moved: tuple[int, ...]
    points: int
    width: float
    tolerance: float


@dataclass(frozen=True)
class Coefficients:
    """The scalars of one idle step, as float64 tensors or Python floats."""

    matrix: dict[tuple[int, int], Any]
    pushes: dict[int, Any]
    gain: Any
    floors: dict[int, Any]


@dataclass(frozen=True)
class Layout:
    """What a history holds. Steps whose layouts are equal can share one."""

    span: int  # steps between flushes
    size: int  # variables
    pairs: tuple[tuple[int, int], ...]  # where a product of idle steps may differ from the identity
    floors: tuple[tuple[int, int | None], ...]
    damping: Damping | None
    constants: tuple[Any, ...] | None  # coefficients that are the same in every step; with None, each step is checked
    erased: tuple[int, ...]  # variables that an idle step may overwrite, after which a NaN in them is gone

    @functools.cached_property
    def columns(self) -> dict[Column, list[float]]:
        """Each block of columns, with the values that it has before any step."""
        columns: dict[Column, list[float]] = {("product", i, j): [float(i == j)] for i, j in self.pairs}
        for index, _ in self.floors:
            columns |= {("ratio", index): [0.0], ("floor", index): [-np.inf]}
        if self.damping:
            columns["offsets",] = [1.0] * self.damping.points
            columns |= {("weights", index): [0.0] * self.damping.points for index in self.damping.moved}
        return columns

    @property
    def entries(self) -> int:
        """One for each age from 0 to `span`, and one that is kept blank for the rows that the next step stores."""
        return self.span + 2

    @property
    def blank(self) -> np.ndarray:
        """The entry of a row that is current."""
        return np.array([[value for block in self.columns.values() for value in block]], np.float64)

    def split(self, entries: tf.Tensor) -> dict[Column, tf.Tensor]:
        return dict(zip(self.columns, tf.split(entries, [len(block) for block in self.columns.values()], -1)))

    def sources(self, index: int) -> list[int]:
        """The variables that catching one up needs."""
        needed = {index, *(j for i, j in self.pairs if i == index)}
        if self.damping and index in self.damping.moved:
            needed |= {self.damping.numerator, self.damping.base}
        return sorted(needed | {other for own, other in self.floors if own in needed and other is not None})

    def moves(self, index: int) -> bool:
        return self.sources(index) != [index] or (index, index) in self.pairs or index in dict(self.floors)

    @property
    def moving(self) -> list[int]:
        return [index for index in range(self.size) if self.moves(index)]

    @property
    def movers(self) -> list[int]:
        """A row in which all of these variables are zero is at rest: an idle step does not change it."""
        floors = {index for pair in self.floors for index in pair if index is not None}
        return sorted({j for _, j in self.pairs} | floors)


def ages(layout: Layout, now: tf.Tensor) -> tf.Tensor:
    """For each entry, the steps since it was the newest. `now` is the newest entry's place."""
    return (tf.cast(now, tf.float64) - np.arange(layout.entries, dtype=np.float64)[:, None]) % layout.entries


def catch_up(
    layout: Layout, column: Callable[[int, int], Any], old: dict[int, Any], wanted: Sequence[int], library: Any
) -> dict[int, Any]:
    """Rows as they are now, from rows as they were stored and the history's entry for each.

    `column(number, index)` gives one number of each row's entry, lined up with the rows of the variable at `index`.
    `library` does the arithmetic. It is `tf.math`, or an assembler of the native kernels' bytecode.
    """
    starts = dict(zip(layout.columns, itertools.accumulate(map(len, layout.columns.values()), initial=0)))

    def times_product(i: int, j: int) -> Any:
        factor = column(starts["product", i, j], j)
        return library.multiply_no_nan(old[j], factor) if j in layout.erased else factor * old[j]

    old = dict(old)
    for index, other in layout.floors:
        if index in old:
            floor = column(starts["floor", index], index)
            if other is not None:
                floor += column(starts["ratio", index], other) * old[other]
            old[index] = library.maximum(old[index], floor)

    new = {}
    damping = layout.damping
    for index in wanted:
        terms = [times_product(i, j) for i, j in layout.pairs if i == index]
        if (index, index) not in layout.pairs:
            terms.append(old[index])
        if damping and index in damping.moved:
            base = library.sqrt(old[damping.base]) if damping.inner == 0.5 else old[damping.base]
            shares = []
            for point in range(damping.points):
                denominator = base + column(starts["offsets",] + point, damping.base)
                weight = column(starts["weights", index] + point, damping.base)
                shares.append(weight / (library.sqrt(denominator) if damping.outer == 0.5 else denominator))
            terms.append(old[damping.numerator] * sum(shares[1:], shares[0]))
        new[index] = sum(terms[1:], terms[0])
    return new


def advance(layout: Layout, history: tf.Tensor, now: tf.Tensor, step: Coefficients) -> tf.Tensor:
    """The history with one more idle step applied to its entries, and the next two blank."""
    old, age = layout.split(history), ages(layout, now)
    first = tf.equal(age, 0)
    new: dict[Column, Any] = {}

    def mixed(index: int, block: Any) -> Any:
        return sum(factor * block(k) for (i, k), factor in step.matrix.items() if i == index)

    for i, j in layout.pairs:
        new["product", i, j] = mixed(i, lambda k, j=j: _product(old, k, j))
    for index, _ in layout.floors:
        new["ratio", index] = tf.where(first, _double(step.floors[index]), old["ratio", index])
        new["floor", index] = 0.0
    if damping := layout.damping:
        points = chebyshev(damping.points, damping.width)
        new["offsets",] = offsets = tf.where(first, np.exp(-points) / _double(step.gain), old["offsets",])
        share = _product(old, damping.numerator, damping.numerator) * offsets**damping.outer
        if damping.points > 1:
            drift = tf.clip_by_value(_drift(damping, old, offsets, step), -damping.width, 0)
            # A drift may land on a point. A tiny term added to the distance would be folded into the constant.
            distance = drift - points
            distance = tf.where(tf.abs(distance) < NEAREST, _double(NEAREST), distance)
            basis = barycentric_weights(damping.points) / distance
            basis /= tf.add_n(tf.split(basis, damping.points, 1))  # XLA is slow at so narrow a reduction
            share *= basis * tf.exp(damping.outer * (points - drift))
        for index in damping.moved:
            carried = mixed(index, lambda k: old.get(("weights", k), 0.0))
            new["weights", index] = carried + step.pushes.get(index, 0.0) * share

    blocks = [_broadcast(new[name], old[name]) for name in layout.columns]
    return tf.where(age < layout.span, tf.concat(blocks, 1), layout.blank)


def fits(layout: Layout, history: tf.Tensor, now: tf.Tensor, pending: tf.Tensor, step: Coefficients) -> tf.Tensor:
    """Whether the step can be added, within tolerance, to the entries of the `pending` steps since the last flush."""
    old, age = layout.split(history), ages(layout, now)
    older = (age > 0) & (age <= pending)
    faults = []
    for index, other in layout.floors:
        faults.append(tf.fill([layout.entries, 1], _double(step.matrix.get((index, index), 0.0)) < 0))
        if other is not None:  # the floor must not have risen above what the first idle step made of it
            risen = step.floors[index] * _product(old, other, other)
            faults.append(risen > old["ratio", index] * _product(old, index, index) * (1 + 1e-9))
    if damping := layout.damping:
        drift = _drift(damping, old, old["offsets",], step)
        outside = tf.abs(drift - tf.clip_by_value(drift, -damping.width, 0))
        momentum = tf.math.log(tf.maximum(tf.abs(_double(_product(old, damping.numerator, damping.numerator))), 1e-300))
        error = tf.exp(momentum + damping.outer * tf.nn.relu(-drift)) * tf.minimum(outside, 1)
        faults.append(exceeds(error, damping.tolerance))
    return ~tf.reduce_any(older & tf.reduce_any(faults, 0))


def exceeds(x: tf.Tensor, limit: float) -> tf.Tensor:
    """True for a NaN too. Grappler would turn `not x <= limit` into `x > limit`, which is not."""
    return tf.math.is_nan(x) | (x > limit)


def _double(x: Any) -> tf.Tensor:
    return tf.convert_to_tensor(x, tf.float64)


def _broadcast(block: Any, like: tf.Tensor) -> tf.Tensor:
    block = _double(block)
    return block if block.shape == like.shape else tf.broadcast_to(block, like.shape)


def _product(entries: dict[Column, tf.Tensor], i: int, j: int) -> Any:
    return entries.get(("product", i, j), float(i == j))


def _drift(damping: Damping, entries: dict[Column, tf.Tensor], offsets: tf.Tensor, step: Coefficients) -> tf.Tensor:
    """The log of this step's gain on each entry's stored base, over the gain of that entry's first idle step."""
    decayed = tf.maximum(_double(_product(entries, damping.base, damping.base)), 1e-300)
    first_point = chebyshev(damping.points, damping.width)[0]
    return tf.math.log(step.gain * offsets[:, :1]) + first_point + damping.inner * tf.math.log(decayed)
