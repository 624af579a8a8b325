"""Which elements of a region's result an element of an inner value can reach.

A lane is an axis of the result along which the way from that value works element by element, as the batch axis of a
softmax does. Along any other axis, an element is taken to reach the whole result.
"""

from collections.abc import Callable

import tensorflow as tf

from graphfix._analysis.axes import AxisMap, axis_map, long_axes
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.provenance import is_float
from graphfix._ir.graph import Node, Value
from graphfix.passes.gradients.algebra.tensors import arrange, with_rank
from graphfix.passes.gradients.backward.region import Region, is_elementwise

Reduce = Callable[..., tf.Tensor]


class Lanes:
    """A layout maps each lane of a value, as an axis of the result, to the value's own axis."""

    def __init__(self, facts: Facts, region: Region) -> None:
        self.facts, self.region, result = facts, region, region.result
        # Then a mask needs no moving: broadcasting lines it up with every value, even one of unknown rank.
        self.is_elementwise = all(map(is_elementwise, region.nodes))
        self._nodes = set(region.nodes)
        has_lanes = result.shape.rank is not None and not self.is_elementwise
        self._inner = {result: {axis: axis for axis in long_axes(result)} if has_lanes else {}}
        self._inputs: dict[Value, AxisMap] = {}
        for node in reversed(region.nodes):
            for position, operand in enumerate(node.inputs):
                if is_float(operand):
                    layouts, key = self._entry(operand)
                    own = self.layout_of_operand(node, position)
                    layouts[key] = dict(layouts.get(key, own).items() & own.items())

    def _entry(self, value: Value) -> tuple[dict[Value, AxisMap], Value]:
        return (self._inner, value) if value.node in self._nodes else (self._inputs, self.region.name(value))

    def layout(self, value: Value) -> AxisMap:
        """The lanes that every way from the value to the result keeps."""
        layouts, key = self._entry(value)
        return layouts.get(key, {})

    def layout_of_operand(self, node: Node, position: int) -> AxisMap:
        """The lanes that the ways through one input of one op keep."""
        operand, found = node.inputs[position], []
        # The gate of a mask may stretch an axis that turns out to have length 1, which a computed shape cannot follow.
        needs_static_length = node.op == "Reshape" and self.facts[Constants](node.inputs[1]) is None
        for output in (value for value in node.outputs if value in self._inner):
            lanes = {own: lane for lane, own in self._inner[output].items()}
            axes = (axis_map(self.facts, output, position) if lanes else None) or {}
            long = [axis for axis in axes if operand.shape[axis] != 1]
            usable = [axis for axis in long if operand.shape[axis] is not None or not needs_static_length]
            found.append({(lanes[axes[axis]], axis) for axis in usable if axes[axis] in lanes})
        return dict(set.intersection(*found))

    def to_result(self, holds: tf.Tensor, value: Value) -> tf.Tensor:
        """From a test of a value's elements: where in the result it holds for all that reach there."""
        if self.is_elementwise:
            return holds
        axes = {own: lane for lane, own in self.layout(value).items()}
        return _moved(with_rank(holds, value.shape.rank), tf.reduce_all, axes, self.region.result.shape.rank)

    def from_result(self, holds: tf.Tensor, reduce: Reduce, layout: AxisMap, value: Value) -> tf.Tensor:
        """From a test of the result's elements: for each element of a value, `reduce` of the test where it reaches."""
        if self.is_elementwise:
            return holds
        return _moved(with_rank(holds, self.region.result.shape.rank), reduce, layout, value.shape.rank)


def _moved(mask: tf.Tensor, reduce: Reduce, axes: AxisMap, rank: int | None) -> tf.Tensor:
    if not axes:
        return reduce(mask) if mask.shape.rank != 0 else mask
    if others := [axis for axis in range(-mask.shape.rank, 0) if axis not in axes and mask.shape[axis] != 1]:
        mask = reduce(mask, others, keepdims=True)
    return with_rank(arrange(mask, sorted(axes), [axes[axis] for axis in sorted(axes)]), rank)
