"""A repair is a fallback: the user's formula serves the elements where it is sound, and a new form serves the rest.

A select alone would not do, since its gradient multiplies the unused side's slope by 0, and that slope may be
infinite. So each side is computed behind gates: selects that feed it a harmless number, and thus stop its gradient,
wherever it is not used.
"""

import contextlib
from collections.abc import Callable, Hashable

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.axes import AxisMap
from graphfix._analysis.base import Facts
from graphfix._ir.graph import Node, Value
from graphfix.passes.gradients.algebra.tensors import with_rank
from graphfix.passes.gradients.backward.lanes import Lanes
from graphfix.passes.gradients.backward.promises import CHOSEN, FINITE, NONZERO, RESTATED
from graphfix.passes.gradients.backward.region import Region, Written, copy_op, is_elementwise
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.squares import Squares, or_overflowed

# The name scope that holds for a value of the user's formula, where it is used.
PromiseOf = Callable[[Value], str | None]

_JOINING = f"{CHOSEN}/{FINITE}"


def _scope(name: str | None) -> contextlib.AbstractContextManager:
    return tf.name_scope(name) if name else contextlib.nullcontext()


class Choice:
    """Built inside `restate`. Masks say where the user's formula is sound, and are never negated.

    A NaN fails every comparison, and so counts as unsound. Grappler would turn `not a < b` into `a >= b`.
    """

    def __init__(self, facts: Facts, region: Region, written: Written) -> None:
        self.region, self.written = region, written
        self.lanes, self.is_fixed = Lanes(facts, region), facts[NormForms].is_fixed
        self._follows_squares = facts[Squares].lie_behind(*region.inputs)

    def probing(self) -> contextlib.AbstractContextManager:
        """The scope of ops that only find out where the user's formula is sound. No rule need guard them."""
        return tf.name_scope(f"{RESTATED}/{NONZERO}")

    def or_spoilt(self, test: tf.Tensor) -> tf.Tensor:
        """The test, or true throughout if the region's inputs come after an overflow, and so are wrong already."""
        return or_overflowed(test) if self._follows_squares else test

    def new_form(self, build: Callable[[Written], tf.Tensor], sound: tf.Tensor) -> tf.Tensor:
        """What `build` computes, with no gradient from the elements that do not need it."""
        result, lanes, count = self.region.result, self.lanes, 0

        def gated(value: Value, tensor: tf.Tensor) -> tf.Tensor:
            nonlocal count
            if self.is_fixed(value):
                return tensor
            count += 1  # each input gets another number, so that no difference of them is 0
            unused = lanes.from_result(sound, tf.reduce_all, lanes.layout(value), value)
            with tf.name_scope(_JOINING):
                return tf.where(unused, tf.constant(count / (count + 1.25), tensor.dtype), tensor)

        with tf.name_scope(RESTATED):
            return tf.cast(with_rank(build(self.written.again(gated)), result.shape.rank), result.dtype)

    def choose(self, sound: tf.Tensor, new: tf.Tensor, scope: str, promise_of: PromiseOf) -> tf.Tensor:
        """The user's formula where it is sound, and `new` elsewhere. Its ops go in the given name scope."""
        sound = with_rank(sound, self.region.result.shape.rank)
        with tf.name_scope(scope):
            kept = _Kept(self, sound, promise_of).result()
            with tf.name_scope(_JOINING):
                return tf.where(sound, kept, new)

    def as_written(self, scope: str, promise_of: PromiseOf) -> tf.Tensor:
        """The user's formula with no gates, for when it is sound throughout."""
        copies: dict[Value, tf.Tensor] = {}
        with tf.name_scope(scope):
            for value in self.region.inputs:
                copies[value] = self.written(value)
                if promise := promise_of(value):  # it needs an op to stand on. Grappler takes this one out again.
                    with tf.name_scope(promise):
                        copies[value] *= 1
            for node in self.region.nodes:
                with _scope(promise_of(node.output)):
                    copies.update(zip(node.outputs, copy_op(node, [copies[x] for x in node.inputs])))
        return copies[self.region.result]


class _Kept:
    """Copies the user's formula. A gate stands at each input, and wherever an op spreads a value over more lanes."""

    def __init__(self, choice: Choice, sound: tf.Tensor, promise_of: PromiseOf) -> None:
        self.choice, self.lanes, self.sound, self.promise_of = choice, choice.lanes, sound, promise_of
        self._copies: dict[Value, tf.Tensor] = {}
        self._masks: dict[Hashable, tf.Tensor] = {}
        self._gates: dict[tuple[int, int], tf.Tensor] = {}

    def result(self) -> tf.Tensor:
        region, lanes = self.choice.region, self.lanes
        for node in region.nodes:
            inputs = [self._operand(node, position) for position in range(len(node.inputs))]
            with _scope(self.promise_of(node.output)):
                outputs = copy_op(node, inputs)
            narrowest = min((len(lanes.layout_of_operand(node, i)) for i in self._differentiated(node)), default=None)
            for value, tensor in zip(node.outputs, outputs):
                spreads = narrowest is not None and narrowest < len(lanes.layout(value))
                if spreads and not is_elementwise(node) and value is not region.result:
                    tensor = self._gate(tensor, value, lanes.layout(value), value)
                self._copies[value] = tensor
        return self._copies[region.result]

    def _differentiated(self, node: Node) -> list[int]:
        return [position for position, value in enumerate(node.inputs) if not self.choice.is_fixed(value)]

    def _operand(self, node: Node, position: int) -> tf.Tensor:
        value, lanes = node.inputs[position], self.lanes
        is_input = value not in self._copies
        tensor = self.choice.written(value) if is_input else self._copies[value]
        if position not in self._differentiated(node):
            return tensor
        if is_elementwise(node):  # the gate may stretch the operand, since the op would
            layout, shaped = lanes.layout(node.output), node.output
        else:
            layout, shaped = lanes.layout_of_operand(node, position), value
        # In a matrix product, an infinity in one operand would spoil the gradient of the other.
        if is_input or len(lanes.layout(value)) < len(layout) or node.op in kinds.CONTRACTIONS:
            return self._gate(tensor, value, layout, shaped)
        return tensor

    def _gate(self, tensor: tf.Tensor, value: Value, layout: AxisMap, shaped: Value) -> tf.Tensor:
        key = None if self.lanes.is_elementwise else (frozenset(layout.items()), shaped.shape.rank)
        if key not in self._masks:
            self._masks[key] = self.lanes.from_result(self.sound, tf.reduce_any, layout, shaped)
        used = self._masks[key]
        if (id(tensor), id(used)) not in self._gates:
            with _scope(self.promise_of(value)), tf.name_scope(_JOINING):
                self._gates[id(tensor), id(used)] = tf.where(used, tensor, tf.constant(0.5, tensor.dtype))
        return self._gates[id(tensor), id(used)]
