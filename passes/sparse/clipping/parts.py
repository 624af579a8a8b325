"""Follows a sparse gradient through ops that flatten, join or stack it, where its rows can no longer be told apart.

Code that clips or projects all gradients at once first joins them into one vector. This analysis keeps that vector, and
what is computed from it, as a list of parts with each gradient in its own shape. It stops where an op would cut through
a sparse part, or once no such part is left, as in a norm.
"""

import functools
from collections.abc import Callable, Generator

import numpy as np
import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.axes import contraction
from graphfix._analysis.base import Analysis
from graphfix._analysis.constants import Constants
from graphfix._analysis.slicing import is_reshape
from graphfix._ir.edit import replay
from graphfix._ir.graph import Value
from graphfix._ir.ops import skip
from graphfix.passes.sparse.clipping.joined import (
    Joined,
    MixesRows,
    Part,
    concatenate,
    elementwise,
    in_shape,
    long_axes_of,
    reduce,
    take,
)
from graphfix.passes.sparse.rows.blocks import SLICES, sliced, taken
from graphfix.passes.sparse.rows.reads import is_large
from graphfix.passes.sparse.rows.sparsity import ELEMENTWISE, REDUCTIONS, Rows

COMBINING = REDUCTIONS | kinds.CONTRACTIONS | {"L2Loss"}

_FOLLOWED = kinds.RESHAPES | SLICES | COMBINING | ELEMENTWISE | {"ConcatV2", "Pack"}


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
        rearranges = node.op in ("ConcatV2", "Pack") or is_reshape(node)
        joins = rearranges and any(map(self._has_rows, node.inputs)) and not self.facts[Rows](value)
        try:
            return self._follow(value, lambda x: joined.get(x) or self._whole(x)) if joined or joins else None
        except MixesRows:
            return None

    def _has_rows(self, value: Value) -> bool:
        """Whether it is the sparse gradient of a table that is large enough to gain."""
        sparse = self.facts[Rows](value)
        return bool(sparse and sparse.leaves and is_large(sparse.height.rows, value.shape))

    def _whole(self, value: Value) -> Joined:
        """A value that is not joined from anything, as a single part."""
        if not value.shape.num_elements():
            raise MixesRows
        shape, fill = tuple(value.shape), skip(value, ["Reshape", "ExpandDims", "Identity"]).node
        if fill.op == "Fill":
            return Joined([Part(shape, tf.fill, fill.inputs[1:], uniform=True)], long_axes_of(shape))
        return Joined([Part(shape, in_shape, [value], self._has_rows(value))], long_axes_of(shape))

    def _constant(self, value: Value) -> list[int]:
        if (known := self.facts[Constants](value)) is None:
            raise MixesRows
        return known.ravel().tolist()

    def _follow(self, value: Value, parts_of: Callable[[Value], Joined]) -> Joined:
        """The parts of an op's result, given a way to get those of its inputs."""
        node, shape = value.node, value.shape
        if node.op in SLICES:
            return take(parts_of(sliced(value)), taken(value, self.facts)).numbered(shape)
        if node.op in ELEMENTWISE:
            if node.op == "Select" and node.inputs[0].shape.rank not in (0, shape.rank):
                raise MixesRows
            aligned = [parts_of(x).labelled(range(shape.rank - (x.shape.rank or 0), shape.rank)) for x in node.inputs]
            return elementwise(lambda _, *inputs: replay(node, inputs)[0], aligned)
        if node.op == "Pack":
            axis = node.attr("axis", 0) % shape.rank
            others = [other for other in range(shape.rank) if other != axis]
            return concatenate([parts_of(x).labelled(others) for x in node.inputs], axis)
        if node.op == "ConcatV2":
            return concatenate(list(map(parts_of, node.inputs[:-1])), self._constant(node.inputs[-1])[0] % shape.rank)
        first, rank = parts_of(node.inputs[0]), node.inputs[0].shape.rank
        if node.op == "Transpose":
            return first.labelled(np.argsort(np.mod(self._constant(node.inputs[1]), rank)).tolist())
        if node.op in kinds.RESHAPES:
            if list(long_axes_of(shape).values()) == [first.axes[axis] for axis in sorted(first.axes)]:
                return first.numbered(shape)
            return Joined(first.spread(dict(sorted(first.axes.items()))).parts, long_axes_of(shape))
        # In half precision a sum adds up in float32, where its parts would round or overflow.
        is_wide = all(x.dtype in (tf.float32, tf.float64) for x in (value, node.inputs[0]))
        if node.op in kinds.CONTRACTIONS:
            if not is_wide or not (labels := contraction(node)):
                raise MixesRows
            order = list(dict.fromkeys([*labels.result, *labels.summed]))
            factors = [
                parts_of(x).labelled(list(map(order.index, own))) for x, own in zip(node.inputs, labels.operands)
            ]
            product = elementwise(lambda _, *inputs: functools.reduce(tf.multiply, inputs), factors)
            return reduce("Sum", product, range(len(labels.result), len(order))).numbered(shape)
        axes = range(rank) if node.op == "L2Loss" else [axis % rank for axis in self._constant(node.inputs[1])]
        result = reduce(node.op, first, axes).numbered(shape)
        if not is_wide and (node.op == "Mean" or result.has_rows):
            raise MixesRows
        return result


def is_apart(value: Value, joined: Joined) -> bool:
    """Whether the value has no sparse gradient left in it, or is one gradient in its own shape again."""
    in_own_shape = [part.shape for part in joined.parts] == [tuple(value.shape)]
    return not joined.has_rows or (in_own_shape and list(joined.axes) == sorted(joined.axes))
