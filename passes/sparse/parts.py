"""Sees through gradients that are flattened, joined or stacked, where the rows of each can no longer be told apart.

Such a tensor is described as a list of parts, which give its elements when they are flattened and joined. A sparse
gradient is one part, in its own shape, and arithmetic on the tensor is arithmetic on each part. Nothing is built here:
a part only says how it would be computed.
"""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis
from graphfix._analysis.constants import Constants
from graphfix._ir.edit import Edit, replay
from graphfix._ir.graph import Value
from graphfix._ir.ops import skip
from graphfix.passes.sparse.axes import SLICES, einsum_labels, sliced, taken
from graphfix.passes.sparse.rows import ELEMENTWISE, REDUCTIONS, Rows
from graphfix.passes.sparse.variables import is_large

COMBINING = REDUCTIONS | kinds.CONTRACTIONS | {"L2Loss"}

_FOLLOWED = kinds.RESHAPES | SLICES | COMBINING | ELEMENTWISE | {"ConcatV2", "Pack"}
_MOST_BLOCKS = 256  # that one op may cut a tensor into, such as the pairs of 16 tasks
_TOTALS = {"Max": tf.reduce_max, "Min": tf.reduce_min, "All": tf.reduce_all, "Any": tf.reduce_any}
_TOTALS |= {"EuclideanNorm": tf.math.reduce_euclidean_norm}

Shape = tuple[int, ...]
Axes = dict[Any, int]  # each axis's label and length, outermost first; axes of length 1 are left out


class _MixesRows(Exception):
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
        return Part(shape, _in_shape, [self])

    def cut(self, start: int, stop: int) -> "Part":
        if stop - start == self.size or self.uniform:
            return self.reshaped((stop - start,)) if self.uniform else self
        if self.has_rows:
            raise _MixesRows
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
        return _in_shape(shape, whole)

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
        labels = dict(zip(sorted(self.axes), _axes(shape), strict=True))
        return Joined(self.parts, {labels[label]: length for label, length in self.axes.items()})

    def spread(self, onto: Axes) -> "Joined":
        """Transposed and broadcast to these axes."""
        own, target, copies = list(self.axes), list(onto), 1
        while target and target[-1] not in self.axes:
            copies *= onto[target.pop()]
        while copies == 1 and own and own[-1] == target[-1]:
            del own[-1], target[-1]
        blocks = self.blocks(own)
        indices = (dict(zip(target, index)) for index in _each_index([onto[label] for label in target]))
        parts = [part for index in indices for part in blocks[tuple(index[label] for label in own)]]
        if copies > 1:  # each part is one number, which the op that takes it will broadcast
            parts = [Part((copies,), lambda _, x: _in_shape((), x), [part], uniform=True) for part in parts]
        return Joined(parts, onto)


class Parts(Analysis[Joined | None]):
    """The parts of a tensor that is joined from a large sparse gradient, and of what is next computed from one."""

    unknown = None

    def transfer(self, value: Value) -> Generator[Value, Joined | None, Joined | None]:
        node = value.node
        if node.op not in _FOLLOWED or not all(x.shape.num_elements() for x in (value, *node.inputs[:1])):
            return None
        joined = {}
        for operand in node.inputs:
            if (found := (yield operand)) and not is_apart(operand, found):
                joined[operand] = found
        rearranges = node.op in ("ConcatV2", "Pack") or kinds.is_reshape(node)
        joins = rearranges and any(map(self._has_rows, node.inputs)) and not self.facts[Rows](value)
        try:
            return self._follow(value, lambda x: joined.get(x) or self._whole(x)) if joined or joins else None
        except _MixesRows:
            return None

    def _has_rows(self, value: Value) -> bool:
        sparse = self.facts[Rows](value)
        return bool(sparse and sparse.leaves and is_large(sparse.height.rows, value.shape))

    def _whole(self, value: Value) -> Joined:
        if not value.shape.num_elements():
            raise _MixesRows
        shape, fill = tuple(value.shape), skip(value, ["Reshape", "ExpandDims", "Identity"]).node
        if fill.op == "Fill":
            return Joined([Part(shape, tf.fill, fill.inputs[1:], uniform=True)], _axes(shape))
        return Joined([Part(shape, _in_shape, [value], self._has_rows(value))], _axes(shape))

    def _constant(self, value: Value) -> list[int]:
        if (known := self.facts[Constants](value)) is None:
            raise _MixesRows
        return known.ravel().tolist()

    def _follow(self, value: Value, parts_of: Callable[[Value], Joined]) -> Joined:
        node, shape = value.node, value.shape
        if node.op in SLICES:
            return _slice(parts_of(sliced(value)), taken(value, self.facts)).numbered(shape)
        if node.op in ELEMENTWISE:
            if node.op == "Select" and node.inputs[0].shape.rank not in (0, shape.rank):
                raise _MixesRows
            aligned = [parts_of(x).labelled(range(shape.rank - (x.shape.rank or 0), shape.rank)) for x in node.inputs]
            return _combine(lambda _, *inputs: replay(node, inputs)[0], aligned)
        if node.op == "Pack":
            axis = node.attr("axis", 0) % shape.rank
            others = [other for other in range(shape.rank) if other != axis]
            return _concatenate([parts_of(x).labelled(others) for x in node.inputs], axis)
        if node.op == "ConcatV2":
            return _concatenate(list(map(parts_of, node.inputs[:-1])), self._constant(node.inputs[-1])[0] % shape.rank)
        first, rank = parts_of(node.inputs[0]), node.inputs[0].shape.rank
        if node.op == "Transpose":
            return first.labelled(np.argsort(np.mod(self._constant(node.inputs[1]), rank)).tolist())
        if node.op in kinds.RESHAPES:
            if list(_axes(shape).values()) == [first.axes[axis] for axis in sorted(first.axes)]:
                return first.numbered(shape)
            return Joined(first.spread(dict(sorted(first.axes.items()))).parts, _axes(shape))
        # In half precision a sum adds up in float32, where its parts would round or overflow.
        is_wide = all(x.dtype in (tf.float32, tf.float64) for x in (value, node.inputs[0]))
        if node.op in kinds.CONTRACTIONS:
            if not is_wide or not (labels := einsum_labels(node)):
                raise _MixesRows
            order = list(dict.fromkeys([*labels[1], *itertools.chain(*labels[0])]))
            factors = [parts_of(x).labelled(list(map(order.index, own))) for x, own in zip(node.inputs, labels[0])]
            product = _combine(lambda _, *inputs: functools.reduce(tf.multiply, inputs), factors)
            return _reduce("Sum", product, range(len(labels[1]), len(order))).numbered(shape)
        axes = range(rank) if node.op == "L2Loss" else [axis % rank for axis in self._constant(node.inputs[1])]
        result = _reduce(node.op, first, axes).numbered(shape)
        if not is_wide and (node.op == "Mean" or result.has_rows):
            raise _MixesRows
        return result


def is_apart(value: Value, joined: Joined) -> bool:
    """Whether the value has no sparse gradient left in it, or is one gradient in its own shape again."""
    in_own_shape = [part.shape for part in joined.parts] == [tuple(value.shape)]
    return not joined.has_rows or (in_own_shape and list(joined.axes) == sorted(joined.axes))


def _axes(shape: Iterable[int]) -> Axes:
    return {axis: length for axis, length in enumerate(shape) if length > 1}


def _each_index(lengths: Sequence[int]) -> Iterable[Shape]:
    if math.prod(lengths) > _MOST_BLOCKS:
        raise _MixesRows
    return np.ndindex(*lengths)


def _in_shape(shape: Shape, tensor: tf.Tensor) -> tf.Tensor:
    return tensor if tensor.shape == shape else tf.reshape(tensor, shape)


def _combine(compute: Callable[..., tf.Tensor], operands: Sequence[Joined]) -> Joined:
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
            raise _MixesRows
        shape = next(iter(shapes), (stop - start,))
        parts.append(Part(shape, compute, [part.reshaped(shape) for part in inputs], bool(shapes)))
    return Joined(parts, axes)


def _concatenate(operands: Sequence[Joined], axis: int) -> Joined:
    axes = next(x.axes for x in operands if x.has_rows)
    order = list(axes) if axis in axes else [axis, *axes]
    spread = [x.spread({label: x.axes.get(label, 1) for label in order}) for x in operands]
    blocks = zip(*(x.blocks(order[: order.index(axis)]).values() for x in spread))
    lengths = spread[0].axes | {axis: sum(x.axes[axis] for x in spread)}
    parts = [part for row in blocks for block in row for part in block]
    return Joined(parts, {label: length for label, length in lengths.items() if length > 1})


def _slice(joined: Joined, runs: list[range] | None) -> Joined:
    if runs is None:
        raise _MixesRows
    outer, size = list(joined.axes), 1
    while len(outer) > 1 and len(runs[outer[-1]]) == joined.axes[outer[-1]]:
        size *= joined.axes[outer.pop()]
    last, parts = runs[outer.pop()], []
    for index, block in joined.blocks(outer).items():
        if all(position in runs[axis] for axis, position in zip(outer, index)):
            parts += Joined(block, {}).between(last.start * size, last.stop * size)
    return Joined(parts, {axis: len(runs[axis]) for axis in joined.axes if len(runs[axis]) > 1})


def _reduce(op: str, joined: Joined, labels: Sequence[int]) -> Joined:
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
        raise _MixesRows
    blocks = joined.spread(reduced | kept).blocks(reduced).values()
    return _combine(lambda _, *parts: finish(tf.add_n(parts)), [Joined(block, kept) for block in blocks])
