"""Looks in the graph for the gradient of one op, as TensorFlow's own gradient function writes it."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.axes import named_axes
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants, stored
from graphfix._analysis.links import Origins
from graphfix._analysis.provenance import is_float
from graphfix._ir.edit import replay
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import SHAPES, default_attrs, operation_key
from graphfix._ir.paths import walk
from graphfix.passes.gradients.backward.reach import Reach

Equals = tuple[Value, ...]  # values that all hold the same gradient, since TensorFlow may write one op several times

_RESHAPING = frozenset({"Reshape", "Tile", "BroadcastTo"})
_IDLE_ATTRS = frozenset({"grad_a", "grad_b", "grad_x", "grad_y", "keep_dims"})


@dataclass
class Pattern:
    """Ops as TensorFlow writes them, from a placeholder for each value at which the search starts."""

    forward: dict[int, Value]  # by the id of a tensor, the forward value that it stands for
    seeds: list[tf.Tensor]
    results: list[Any]

    @classmethod
    def of_gradient(cls, facts: Facts, node: Node, skipped: tuple[int, ...]) -> "Pattern":
        """The gradient of one forward op. The seeds are its upstream gradients."""
        inputs = [_placeholder(v) if k is None else tf.constant(k) for v, k in zip(node.inputs, _known(facts, node))]
        outputs = replay(node, inputs)
        for tensor, value in zip(outputs, node.outputs):
            tensor.set_shape(value.shape)
        forward = {id(tensor): value for tensor, value in zip(inputs + outputs, node.inputs + node.outputs)}
        seeds = [_placeholder(value) for value in node.outputs]
        operation = outputs[0].op
        operation.skip_input_indices = skipped
        differentiate = _tf.ops.get_gradient_function(operation)
        found = differentiate(operation, *seeds) if differentiate else [None] * len(inputs)
        return cls(forward, seeds, [dense(x) for x in (found if isinstance(found, list | tuple) else [found])])

    def for_node(self, node: Node) -> "Pattern":
        """The same ops, for another node of the same `kind_of`."""
        return replace(self, forward=dict(zip(self.forward, node.inputs + node.outputs, strict=True)))


def kind_of(facts: Facts, node: Node, skipped: tuple[int, ...]) -> Hashable:
    """Equal for nodes whose gradients are written alike."""
    constants = tuple(None if x is None else (x.shape, x.tobytes()) for x in _known(facts, node))
    types = tuple((value.dtype, str(value.shape)) for value in node.inputs + node.outputs)
    return Pattern, operation_key(node), types, constants, skipped


def _known(facts: Facts, node: Node) -> list[Any]:
    return [None if is_float(value) else facts[Constants](value) for value in node.inputs]


def dense(gradient: Any) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        shape = tf.get_static_value(gradient.dense_shape)
        rows = gradient.dense_shape[0] if shape is None else shape[0]
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, rows)
    return gradient


def _placeholder(value: Value) -> tf.Tensor:
    return tf.compat.v1.placeholder(value.dtype, value.shape)


def _fixed_and_equal(first: Any, second: Any) -> bool:
    return bool(first.shape.is_fully_defined() and first.shape == second.shape)


def _is_old_keepdims(reshape: Node) -> bool:
    """In the gradient of a softmax, TensorFlow 1 reshapes the row sums to a column."""
    total, shape = reshape.inputs
    known = stored(shape.node, 2) if total.op == "Sum" else None
    return known is not None and known.tolist() == [-1, 1]


def bare(item: Any) -> Any:
    """A Value or a tensor, less the reshapes and sums that its static shape shows to do nothing."""

    def parts(of: Any) -> tuple[str, Any]:
        return (of.op, of.node.inputs) if isinstance(of, Value) else (of.op.type, of.op.inputs)

    while True:
        op, inputs = parts(item)
        if op == "Identity" or (op in _RESHAPING and _fixed_and_equal(item, inputs[0])):
            item = inputs[0]
        elif op == "Reshape" and (inner := parts(inputs[0]))[0] == "Sum" and _fixed_and_equal(item, inner[1][0]):
            item = inner[1][0]
        elif op == "Reshape" and isinstance(item, Value) and _is_old_keepdims(item.node):
            item = inputs[0]
        else:
            return item


class Match:
    """One pattern, laid over the graph from known upstream gradients."""

    def __init__(self, facts: Facts, pattern: Pattern, seeds: Sequence[Equals], sees_unused: bool = False) -> None:
        self.facts, self.pattern = facts, pattern
        self.is_seen = (lambda _: True) if sees_unused else facts[Reach].is_used
        self.given = {id(seed): values for seed, values in zip(pattern.seeds, seeds) if values}
        self.free: dict[int, Value | None] = {
            id(seed): None for seed, values in zip(pattern.seeds, seeds) if not values
        }
        self.found: dict[int, Equals] = dict(self.given)
        self.compared: dict[tuple[int, Value], bool] = {}

    def find(self, tensor: tf.Tensor) -> Equals:
        """The values that compute this tensor of the pattern from the given gradients."""
        tensor = bare(tensor)
        if id(tensor) not in self.found:
            earlier = max((self.find(x) for x in tensor.op.inputs if x.dtype.is_floating), key=bool, default=())
            users = dict.fromkeys(user for value in earlier for user in real_users(value))
            written = (user for user in users if user.op == tensor.op.type and self.is_seen(user))
            outputs = (node.outputs[tensor.value_index] for node in written if tensor.value_index < len(node.outputs))
            self.found[id(tensor)] = tuple(value for value in outputs if self.equal(tensor, value))
        return self.found[id(tensor)]

    def equal(self, tensor: tf.Tensor, value: Value) -> bool:
        if (id(tensor), value) not in self.compared:
            self.compared[id(tensor), value] = self._compare(bare(tensor), bare(value))
        return self.compared[id(tensor), value]

    def _compare(self, tensor: tf.Tensor, value: Value) -> bool:
        origin = self.facts[Origins].of
        if tensor.op.type == "StopGradient":
            return self.equal(tensor.op.inputs[0], origin(value))
        if id(tensor) in self.given:
            return value in self.given[id(tensor)]
        if id(tensor) in self.free:
            self.free[id(tensor)] = self.free[id(tensor)] or value
            return self.free[id(tensor)] is value
        value = bare(origin(value))
        if id(tensor) in self.pattern.forward and bare(origin(self.pattern.forward[id(tensor)])) is value:
            return True
        if tensor.op.type == "Const" or tensor.dtype.is_integer:
            wanted, known = tf.get_static_value(tensor), self.facts[Constants](value)
            if wanted is not None and known is not None:
                return np.array_equal(wanted, known)
        node, operation = value.node, tensor.op
        # Only the result of a tanh is ever computed again for its gradient: see marked_tanh.py.
        is_other = id(tensor) in self.pattern.forward and operation.type != "Tanh"
        if is_other or node.op != operation.type or value.index != tensor.value_index:
            return False
        if len(node.inputs) != len(operation.inputs) or not _same_attrs(operation, node):
            return False
        if node.op in _RESHAPING and _fixed_and_equal(tensor, value):
            return self.equal(operation.inputs[0], node.inputs[0])
        if node.op == "Sum" and np.array_equal(tf.get_static_value(operation.inputs[1]), -1):
            is_last = named_axes(self.facts, *node.inputs) == [-1] or self.equal(operation.inputs[1], node.inputs[1])
            return is_last and self.equal(operation.inputs[0], node.inputs[0])
        orders = (node.inputs, node.inputs[::-1]) if node.op == "Mul" else (node.inputs,)
        return any(all(map(self.equal, operation.inputs, order)) for order in orders)


def _same_attrs(operation: tf.Operation, node: Node) -> bool:
    own = default_attrs(node.op) | node.attrs
    attrs = [item for item in operation.node_def.attr.items() if item[0][0] != "_" and item[0] not in _IDLE_ATTRS]
    return all(own.get(name) == attr or attr.HasField("type") for name, attr in attrs)


def real_users(value: Value) -> Iterator[Node]:
    """The ops that read the elements of a value, also through the ops that `bare` skips."""

    def is_idle(node: Node) -> bool:
        if node.op == "Sum":
            return bool(node.output.users) and all(map(is_idle, node.output.users))
        return len(node.outputs) == 1 and bare(node.output) is value

    for same in walk([value], lambda x: [user.output for user in x.users if is_idle(user)]):
        yield from (user for user in same.users if user.op not in SHAPES and not is_idle(user))
