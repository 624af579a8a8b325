"""Finds the ops that differentiate a region of the forward graph.

TensorFlow's own gradient function is run again on each op of the region, and what it writes is looked for in the
graph. A match thus proves what a value computes, whatever it is named and whichever tape wrote it.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants, stored
from graphfix._analysis.links import Origins
from graphfix._analysis.provenance import Provenance, is_float
from graphfix._ir.edit import replay
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.ops import SHAPES, default_attrs
from graphfix._ir.paths import ancestors, walk
from graphfix.passes.gradients.analysis.reach import Reach
from graphfix.passes.gradients.formulas.axes import named_axes

Equals = tuple[Value, ...]  # values that all hold the same gradient, since TensorFlow may write one op several times

_NEAREST = 24  # how many backward ops round a forward value are searched for the gradient that enters a region
_RESHAPING = frozenset({"Reshape", "Tile", "BroadcastTo"})
_LINEAR = kinds.LINEAR | kinds.COPIES | kinds.JOINS | kinds.SUMS | {"Slice", "Unpack"}
_SPREADING = (_LINEAR - {"AddN"}) | kinds.DIVISIONS  # what their gradients are made of
_RECEIVERS = frozenset({ARG, "OptionalGetValue", "TensorListPopBack"})  # how a backward function gets forward values
_IDLE_ATTRS = frozenset({"grad_a", "grad_b", "grad_x", "grad_y", "keep_dims"})


@dataclass
class Sum:
    """Where the graph holds all that a region adds to one gradient: `total` is that plus `others`."""

    total: Equals
    others: Sequence[Value] = ()
    adders: Sequence[Value] = ()  # the AddN ops that make the total


@dataclass
class Backward:
    """The way of one gradient through a region."""

    upstream: Value  # the gradient of the region's result
    side: dict[Value, list[Value]] = field(default_factory=dict)  # gradients that enter at inner values, from elsewhere
    inputs: dict[Value, Sum] = field(default_factory=dict)
    ops: list[Equals] = field(default_factory=list)
    read: set[Value] = field(default_factory=set)  # all that its ops were found to read, slopes included
    served: int = 0  # how many forward ops were found to have backward ops


class _Pattern:
    """The gradient of one forward op as TensorFlow writes it, from a placeholder for each upstream gradient."""

    def __init__(self, facts: Facts, node: Node, skipped: tuple[int, ...]) -> None:
        known = [None if is_float(value) else facts[Constants](value) for value in node.inputs]
        inputs = [_placeholder(v) if k is None else tf.constant(k) for v, k in zip(node.inputs, known)]
        outputs = replay(node, inputs)
        for tensor, value in zip(outputs, node.outputs):
            tensor.set_shape(value.shape)
        self.forward = {id(tensor): value for tensor, value in zip(inputs + outputs, node.inputs + node.outputs)}
        self.seeds = [_placeholder(value) for value in node.outputs]
        operation = outputs[0].op
        operation.skip_input_indices = skipped
        found = _tf.ops.get_gradient_function(operation)(operation, *self.seeds)
        self.results = [dense(gradient) for gradient in (found if isinstance(found, list | tuple) else [found])]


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


def _bare(item: Any) -> Any:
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


class _Match:
    """One pattern, laid over the graph from known upstream gradients."""

    def __init__(self, facts: Facts, pattern: _Pattern, seeds: Sequence[Equals]) -> None:
        self.facts, self.pattern = facts, pattern
        self.given = {id(seed): values for seed, values in zip(pattern.seeds, seeds) if values}
        self.free: dict[int, Value | None] = {
            id(seed): None for seed, values in zip(pattern.seeds, seeds) if not values
        }
        self.found: dict[int, Equals] = dict(self.given)
        self.compared: dict[tuple[int, Value], bool] = {}

    def find(self, tensor: tf.Tensor) -> Equals:
        """The values that are used, and that compute this tensor of the pattern from the given gradients."""
        tensor = _bare(tensor)
        if id(tensor) not in self.found:
            earlier = max((self.find(x) for x in tensor.op.inputs if x.dtype.is_floating), key=bool, default=())
            users = dict.fromkeys(user for value in earlier for user in _real_users(value))
            written = (user for user in users if user.op == tensor.op.type and self.facts[Reach].is_used(user))
            outputs = (node.outputs[tensor.value_index] for node in written if tensor.value_index < len(node.outputs))
            self.found[id(tensor)] = tuple(value for value in outputs if self.equal(tensor, value))
        return self.found[id(tensor)]

    def equal(self, tensor: tf.Tensor, value: Value) -> bool:
        if (id(tensor), value) not in self.compared:
            self.compared[id(tensor), value] = self._compare(_bare(tensor), _bare(value))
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
        value = _bare(origin(value))
        if id(tensor) in self.pattern.forward and _bare(origin(self.pattern.forward[id(tensor)])) is value:
            return True
        if tensor.op.type == "Const" or tensor.dtype.is_integer:
            wanted, known = tf.get_static_value(tensor), self.facts[Constants](value)
            if wanted is not None and known is not None:
                return np.array_equal(wanted, known)
        node, operation = value.node, tensor.op
        if id(tensor) in self.pattern.forward or node.op != operation.type or value.index != tensor.value_index:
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


def _real_users(value: Value) -> Iterator[Node]:
    """The ops that read the elements of a value, also through the ops that `_bare` skips."""

    def is_idle(node: Node) -> bool:
        if node.op == "Sum":
            return bool(node.output.users) and all(map(is_idle, node.output.users))
        return len(node.outputs) == 1 and _bare(node.output) is value

    for same in walk([value], lambda x: [user.output for user in x.users if is_idle(user)]):
        yield from (user for user in same.users if user.op not in SHAPES and not is_idle(user))


class Passes:
    """Finds backward passes. Patterns are traced once for each op."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._patterns: dict[tuple, _Pattern] = {}

    def through(self, nodes: Sequence[Node], result: Value, name: Callable[[Value], Value]) -> list[Backward]:
        """Every gradient that enters the nodes at the result. `name` gives one Value for the inputs that are equal."""
        found = [self._follow(nodes, result, upstream, name) for upstream in self._candidates(nodes, result)]
        return [backward for backward in found if backward.served]

    def is_closed(self, backward: Backward) -> bool:
        """Whether the pass's ops feed only each other and the gradients of the inputs, so that all can be replaced."""
        ends = {value for part in backward.inputs.values() for value in part.total}
        adders = [part.adders for part in backward.inputs.values()]
        inner = {value.node for values in (*backward.ops, *adders) for value in values}
        is_used = self.facts[Reach].is_used

        def escapes(value: Value) -> bool:
            readers = (user for user in _real_users(value) if user not in inner)
            return value not in ends and any(map(is_used, readers))

        return bool(ends) and not any(all(map(escapes, values)) for values in backward.ops)

    def holders(self, value: Value) -> list[Value]:
        """The value, and what stands for it in backward functions."""
        return [value, *self._received.get(self.facts[Origins].of(value), ())]

    @functools.cached_property
    def _received(self) -> dict[Value, list[Value]]:
        found = defaultdict(list)
        nodes = (node for graph in self.facts.module.graphs() for node in graph.nodes.values() if node.op in _RECEIVERS)
        for value in filter(is_float, (value for node in nodes for value in node.outputs)):
            found[self.facts[Origins].of(value)].append(value)
        return found

    @functools.cached_property
    def _scratch(self) -> Any:
        with _tf.context.eager_mode():
            return _tf.FuncGraph("patterns")

    def _pattern(self, node: Node, skipped: tuple[int, ...]) -> _Pattern:
        if (key := (node, skipped, *node.inputs)) not in self._patterns:
            with _tf.context.eager_mode(), _tf.record.stop_recording(), self._scratch.as_default():
                self._patterns[key] = _Pattern(self.facts, node, skipped)
        return self._patterns[key]

    def _candidates(self, nodes: Sequence[Node], result: Value) -> list[Value]:
        """Values that may be the result's gradient: what backward ops combine with the last nonlinear operands."""
        is_backward, inside = self._is_backward, set(nodes)
        last = list(ancestors([result], lambda node: node in inside and node.op in _LINEAR))
        anchors = [x for value in last if value.node in inside for x in (value, *value.node.inputs) if is_float(x)]

        def later(value: Value) -> list[Value]:
            return [out for user in value.users if is_backward(user) for out in user.outputs if is_float(out)]

        near = [itertools.islice(walk(later(held), later), _NEAREST) for x in anchors for held in self.holders(x)]
        operands = [operand for value in itertools.chain(*near) for operand in value.node.inputs]
        operands += [step.gradient for value in last for step in self.facts[Provenance].steps(value.node)]
        earlier = ancestors(operands, lambda node: node.op in _SPREADING and is_backward(node))
        fitting = (x for x in earlier if x.dtype == result.dtype and x.shape.is_compatible_with(result.shape))
        return list(dict.fromkeys(map(_bare, fitting)))

    def _follow(
        self, nodes: Sequence[Node], result: Value, upstream: Value, name: Callable[[Value], Value]
    ) -> Backward:
        backward, inside = Backward(upstream), set(nodes)
        shares: dict[Value, list[Equals]] = defaultdict(list)
        for node in reversed(nodes):
            if node is result.node:
                choices = [[Sum((upstream,))] if value is result else [] for value in node.outputs]
            else:
                choices = [self._sums(shares[value], self._is_private(value, inside)) for value in node.outputs]
            if any(shares[value] and not sums for value, sums in zip(node.outputs, choices)):
                return backward
            found: Sequence[Equals] = ()
            for choice in itertools.product(*(sums or [Sum(())] for sums in choices)) if any(choices) else ():
                if any(found := self._step(node, choice, backward)):
                    break
            for operand, share in zip(node.inputs, found or [()] * len(node.inputs)):
                shares[operand if operand.node in inside else name(operand)] += [share] * bool(share)
        paths = Counter(name(x) for node in nodes for x in node.inputs if x.node not in inside and x.op != "Const")
        whole = [x for x in paths if len(shares[x]) == paths[x] and self._all_arrive(x, nodes, result, shares, name)]
        backward.inputs = {x: sums[0] for x in whole if (sums := self._sums(shares[x], alone=True))}
        # A gradient that passes to an input unchanged needs no replacing.
        backward.inputs = {x: part for x, part in backward.inputs.items() if upstream not in part.total}
        return backward

    def _is_backward(self, node: Node) -> bool:
        """In a graph whose names were stripped, only the way from the seed shows it."""
        provenance = self.facts[Provenance]
        return provenance.is_backward(node) or any(map(provenance.from_gradient, node.outputs))

    def _is_private(self, value: Value, inside: set[Node]) -> bool:
        readers = (user for user in value.users if user not in inside and user.op not in SHAPES)
        return all(self.facts[Provenance].is_backward(user) or user is user.graph.sink for user in readers)

    def _all_arrive(
        self,
        start: Value,
        nodes: Sequence[Node],
        result: Value,
        shares: dict[Value, list[Equals]],
        name: Callable[[Value], Value],
    ) -> bool:
        """Whether every path from an input to the result was differentiated. A tape may have missed some."""
        inside, after = set(nodes), set[Value]()
        for node in nodes:
            if any(x in after or (x.node not in inside and name(x) is start) for x in node.inputs):
                after.update(node.outputs)
        return all(len(shares[x]) == sum(user in inside for user, _ in x.uses) for x in after - {result})

    def _sums(self, shares: Sequence[Equals], alone: bool) -> list[Sum]:
        """The places where these shares of a gradient may be added up, likeliest first."""
        wanted = {value for share in shares for value in share}

        def adders(value: Value) -> list[Value]:
            return [user.output for user in _real_users(value) if user.op == "AddN"]

        def nested(total: Value) -> list[Value]:
            inner = (x for x in map(_bare, total.node.inputs) if x.op == "AddN" and x not in wanted)
            return [
                x for x in inner if len(set(_real_users(x))) == 1 and wanted.intersection(map(_bare, x.node.inputs))
            ]

        found = []
        for total in itertools.islice(
            walk((x for value in shares[0] for x in adders(value)) if shares else (), adders), 4
        ):
            tree = list(walk([total], nested))
            others = [x for part in tree for x in part.node.inputs if _bare(x) not in tree]
            for share in shares:
                if (term := next((x for x in others if _bare(x) in share), None)) is None:
                    break
                others.remove(term)
            else:
                found.append(Sum((total,), others, tree))
        single = [Sum(shares[0])] if len(shares) == 1 else []
        return single + found if alone else found + single

    def _step(self, node: Node, upstream: Sequence[Sum], backward: Backward) -> Sequence[Equals]:
        """What one op adds to the gradient of each of its inputs."""
        has_scalar = len(node.inputs) == 2 and node.op in kinds.BROADCASTING and node.inputs[1].shape.rank == 0
        for skipped in ((), (1,)) if has_scalar else ((),):  # a tape has a shortcut for a scalar that it does not watch
            pattern = self._pattern(node, skipped)
            match = _Match(self.facts, pattern, [part.total for part in upstream])
            shares = [() if tensor is None else match.find(tensor) for tensor in pattern.results]
            if any(shares):
                break
        written = [values for key, values in match.found.items() if values and key not in match.given]
        if not any(shares) or not all(self._is_backward(values[0].node) for values in written):
            return ()
        backward.served += bool(written)
        backward.read.update(value for (_, value), is_equal in match.compared.items() if is_equal)
        backward.ops += written + [(total,) for part in upstream for total in part.adders]
        for value, seed, part in zip(node.outputs, pattern.seeds, upstream):
            others = [x for x in (*part.others, match.free.get(id(seed))) if x is not None]
            backward.side |= {value: others} if others else {}
        return shares
