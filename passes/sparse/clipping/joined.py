"""Describes a tensor as a list of *parts*, which give its elements when they are flattened and joined end to end.

`concat([reshape(table_gradient, [-1]), bias_gradient], 0)` has two parts, and the first keeps the table's shape, in
which it is sparse. Each function here does to such a list what an op does to the tensor: doubling the tensor doubles
each part, and its sum is the sum of the parts' sums.

Nothing is built until `Joined.build` is called: a part only says how it would be computed.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Value

_MOST_BLOCKS = 256  # that one op may cut a tensor into, such as the pairs of 16 tasks
_TOTALS = {"Max": tf.reduce_max, "Min": tf.reduce_min, "All": tf.reduce_all, "Any": tf.reduce_any}
_TOTALS |= {"EuclideanNorm": tf.math.reduce_euclidean_norm}
Shape = tuple[int, ...]
Axes = dict[Any, int]  # each axis's label and length, outermost first; axes of length 1 are left out


class MixesRows(Exception):
    """The op would cut through a sparse gradient, or is not of a known form."""


@dataclass(frozen=True, eq=False)
class Part:
    shape: Shape
    compute: Callable[..., tf.Tensor]  # takes the shape, and then the operands' tensors
    operands: Sequence["Part | Value"]
    has_rows: bool = False  # it is computed elementwise from a large sparse gradient
    uniform: bool = False  # it holds one number throughout, and so can be computed in any shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def reshaped(self, shape: Shape) -> "Part":
        if self.uniform or shape == self.shape:
            return replace(self, shape=shape) if self.uniform else self
        return Part(shape, in_shape, [self])

    def cut(self, start: int, stop: int) -> "Part":
        if stop - start == self.size or self.uniform:
            return self.reshaped((stop - start,)) if self.uniform else self
        if self.has_rows:
            raise MixesRows
        return Part((stop - start,), lambda _, x: tf.reshape(x, [-1])[start:stop], [self])


@dataclass(frozen=True)
class Joined:
    """The parts give the tensor's elements with its axes in the order of `axes`, so a transpose moves nothing."""

    parts: list[Part]
    axes: Axes

    @property
    def has_rows(self) -> bool:
        return any(part.has_rows for part in self.parts)

    def build(self, shape: Shape, edit: Edit) -> tf.Tensor:
        """Inside `build`: the tensor itself."""

        @functools.cache
        def tensor(item: Part | Value) -> tf.Tensor:
            if isinstance(item, Value):
                return edit.tensor(item)
            return item.compute(item.shape, *map(tensor, item.operands))

        flat = [tensor(part.reshaped((part.size,)) if len(self.parts) > 1 else part) for part in self.parts]
        whole = tf.concat(flat, 0) if len(flat) > 1 else flat[0]
        if list(self.axes) != sorted(self.axes):
            whole = tf.transpose(tf.reshape(whole, list(self.axes.values())), np.argsort(list(self.axes)))
        return in_shape(shape, whole)

    def between(self, start: int, stop: int) -> list[Part]:
        """The parts that hold this run of the elements."""
        starts = itertools.accumulate((part.size for part in self.parts), initial=0)
        runs = ((part, max(start - at, 0), min(stop - at, part.size)) for part, at in zip(self.parts, starts))
        return [part.cut(low, high) for part, low, high in runs if low < high]

    def blocks(self, outer: Iterable[Any]) -> dict[Shape, list[Part]]:
        """The parts at each index of some leading axes."""
        lengths = [self.axes[label] for label in outer]
        size = math.prod(self.axes.values()) // math.prod(lengths)
        return {index: self.between(i * size, (i + 1) * size) for i, index in enumerate(_each_index(lengths))}

    def labelled(self, labels: Sequence[Any]) -> "Joined":
        """With `labels[n]` in place of each label n."""
        return Joined(self.parts, {labels[axis]: length for axis, length in self.axes.items()})

    def numbered(self, shape: tf.TensorShape) -> "Joined":
        """With the axes of that shape for labels, in the order of the present labels."""
        labels = dict(zip(sorted(self.axes), long_axes_of(shape), strict=True))
        return Joined(self.parts, {labels[label]: length for label, length in self.axes.items()})

    def spread(self, onto: Axes) -> "Joined":
        """Transposed and broadcast to these axes."""
        # Inner axes that are only broadcast, or that stay in their order, need no cutting into blocks.
        own, target, copies = list(self.axes), list(onto), 1
        while target and target[-1] not in self.axes:
            copies *= onto[target.pop()]
        while copies == 1 and own and own[-1] == target[-1]:
            del own[-1], target[-1]
        blocks = self.blocks(own)
        indices = (dict(zip(target, index)) for index in _each_index([onto[label] for label in target]))
        parts = [part for index in indices for part in blocks[tuple(index[label] for label in own)]]
        if copies > 1:  # each part is one number, which the op that takes it will broadcast
            parts = [Part((copies,), lambda _, x: in_shape((), x), [part], uniform=True) for part in parts]
        return Joined(parts, onto)


def long_axes_of(shape: Iterable[int]) -> Axes:
    return {axis: length for axis, length in enumerate(shape) if length > 1}


def _each_index(lengths: Sequence[int]) -> Iterable[Shape]:
    if math.prod(lengths) > _MOST_BLOCKS:
        raise MixesRows
    return np.ndindex(*lengths)


def in_shape(shape: Shape, tensor: tf.Tensor) -> tf.Tensor:
    return tensor if tensor.shape == shape else tf.reshape(tensor, shape)


def elementwise(compute: Callable[..., tf.Tensor], operands: Sequence[Joined]) -> Joined:
    """An elementwise op, once its operands are broadcast together and cut at the same places."""
    inner = next((x.axes for x in operands if x.has_rows), operands[0].axes)
    axes = {label: length for x in operands for label, length in x.axes.items() if label not in inner} | inner
    operands = [x.spread(axes) for x in operands]
    ends = {end for x in operands for end in itertools.accumulate(part.size for part in x.parts)}
    parts = []
    for start, stop in itertools.pairwise([0, *sorted(ends)]):
        inputs = [x.between(start, stop)[0] for x in operands]
        shapes = {part.shape for part in inputs if part.has_rows}
        if len(shapes) > 1:
            raise MixesRows
        shape = next(iter(shapes), (stop - start,))
        parts.append(Part(shape, compute, [part.reshaped(shape) for part in inputs], bool(shapes)))
    return Joined(parts, axes)


def concatenate(operands: Sequence[Joined], axis: int) -> Joined:
    axes = next(x.axes for x in operands if x.has_rows)
    order = list(axes) if axis in axes else [axis, *axes]
    spread = [x.spread({label: x.axes.get(label, 1) for label in order}) for x in operands]
    blocks = zip(*(x.blocks(order[: order.index(axis)]).values() for x in spread))
    lengths = spread[0].axes | {axis: sum(x.axes[axis] for x in spread)}
    parts = [part for row in blocks for block in row for part in block]
    return Joined(parts, {label: length for label, length in lengths.items() if length > 1})


def take(joined: Joined, runs: list[range] | None) -> Joined:
    """A slice, given the run of positions that it takes along each axis."""
    if runs is None:
        raise MixesRows
    outer, size = list(joined.axes), 1
    while len(outer) > 1 and len(runs[outer[-1]]) == joined.axes[outer[-1]]:
        size *= joined.axes[outer.pop()]
    last, parts = runs[outer.pop()], []
    for index, block in joined.blocks(outer).items():
        if all(position in runs[axis] for axis, position in zip(outer, index)):
            parts += Joined(block, {}).between(last.start * size, last.stop * size)
    return Joined(parts, {axis: len(runs[axis]) for axis in joined.axes if len(runs[axis]) > 1})


def reduce(op: str, joined: Joined, labels: Sequence[int]) -> Joined:
    """Either totals within blocks of parts, or a sum of such blocks with each other."""
    reduced = {label: length for label, length in joined.axes.items() if label in labels}
    kept = {label: length for label, length in joined.axes.items() if label not in labels}
    count = math.prod(reduced.values())

    def finish(total: tf.Tensor) -> tf.Tensor:
        return total / count if op == "Mean" else total

    def total(_: Shape, *parts: tf.Tensor) -> tf.Tensor:
        combine = _TOTALS.get(op, tf.reduce_sum)
        totals = list(map(tf.nn.l2_loss if op == "L2Loss" else combine, parts))
        return finish(combine(totals) if len(totals) > 1 else totals[0])

    if list(joined.axes)[-1] in reduced:
        return Joined([Part((), total, x) for x in joined.spread(kept | reduced).blocks(kept).values()], kept)
    if op not in kinds.SUMS:
        raise MixesRows
    blocks = joined.spread(reduced | kept).blocks(reduced).values()
    return elementwise(lambda _, *parts: finish(tf.add_n(parts)), [Joined(block, kept) for block in blocks])
