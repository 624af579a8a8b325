"""Hands a forward value to the backward function of a call, a conditional or a loop.

TensorFlow has already handed over some other value of the same forward function: as a result and then an argument,
in an optional, or on a stack. The new value is sent along a copy of that route.
"""

from collections.abc import Sequence

import tensorflow as tf

from graphfix._analysis.constants import Constants
from graphfix._analysis.links import Origins, sources
from graphfix._engine.rules import Context
from graphfix._ir import calls
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import WHILES
from graphfix._ir.paths import walk
from graphfix.passes.gradients.backward.passes import Passes


class _NoRoute(Exception):
    pass


def carry_to_backward(
    context: Context, values: Sequence[Value], beside: Sequence[Node], backward: Graph
) -> list[Value] | None:
    """The values as the backward function sees them, or None. `beside` are forward ops that it differentiates."""
    facts, holders = context.facts, context.facts[Passes].holders
    anchor = next(x for x in backward.nodes.values() if x.op != ARG)
    computed = [value for node in beside for value in node.outputs] + list(values)
    routes = [(x, held) for x in computed for held in holders(x) if held.node.graph is backward]
    routes = [(x, held) for x, held in routes if facts[Origins].of(x).node.graph is x.node.graph or x.op == ARG]

    def carry(value: Value) -> Value:
        if (known := facts[Constants](value)) is not None:
            return context.edit.emit(lambda: tf.constant(known), like=anchor)
        if held := next((x for x in holders(value) if x.node.graph is backward), None):
            return held
        for start, end in routes:
            if start in walk([end], lambda x: sources(facts, x)):
                return _Route(context, start, value).copy(end)
        raise _NoRoute

    try:
        return [carry(value) for value in values]
    except _NoRoute:
        return None


class _Route:
    def __init__(self, context: Context, start: Value, cargo: Value) -> None:
        self.edit, self.sites, self.cargo = context.edit, context.facts.sites, cargo
        self.copies = {start: cargo}

    def copy(self, value: Value) -> Value:
        """The value that holds the cargo wherever this one holds the start of the route."""
        if value not in self.copies:
            self.copies[value] = self._copy(value, value.node)
        return self.copies[value]

    def _copy(self, value: Value, node: Node) -> Value:
        emit = self.edit.emit
        if node.op == ARG:
            if (site := self.sites.only(node.graph)) is None:
                raise _NoRoute
            index = node.graph.args.index(node)
            if site.op in WHILES:
                self._loop_variable(site, index)
                return self.copies[value]
            return calls.add_operand(site, self.copy(calls.operands(site)[index]))[node.graph]
        if node.op in WHILES:
            self._loop_variable(node, value.index)
            return self.copies[value]
        if calls.bodies(node):
            return self._result(node, value.index)
        match node.op:
            case "Identity":
                return self.copy(node.inputs[0])
            case "OptionalFromValue":
                return emit(
                    lambda x: tf.raw_ops.OptionalFromValue(components=[x]), self.copy(node.inputs[0]), like=node
                )
            case "OptionalGetValue":
                content = self._content(value.dtype)
                kind = {"output_types": [content.dtype], "output_shapes": [content.shape]}
                optional = self.copy(node.inputs[0])
                return emit(lambda x: tf.raw_ops.OptionalGetValue(optional=x, **kind)[0], optional, like=node)
            case "EmptyTensorList":
                return emit(_empty_stack, node.inputs[1], self._content(node.attr("element_dtype")), like=node)
            case "TensorListPushBack":
                push = tf.raw_ops.TensorListPushBack
                return emit(lambda s, x: push(input_handle=s, tensor=x), *map(self.copy, node.inputs), like=node)
            case "TensorListPopBack":
                popped = emit(_pop, self.copy(node.inputs[0]), self._content(node.outputs[1].dtype), like=node)
                self.copies.update(zip(node.outputs, popped))
                return self.copies[value]
        raise _NoRoute

    def _content(self, original: tf.DType | None) -> tf.TensorSpec:
        """What the copy of a stack or an optional holds. Round an inner loop or branch, that is another of these."""
        return (
            tf.TensorSpec([], tf.variant)
            if original == tf.variant
            else tf.TensorSpec(self.cargo.shape, self.cargo.dtype)
        )

    def _loop_variable(self, loop: Node, index: int) -> None:
        test, body = calls.bodies(loop)
        if loop.outputs[index] in self.copies:
            return
        if not (self.sites.only(test) is self.sites.only(body) is loop):
            raise _NoRoute
        first = self.copy(loop.inputs[index])
        if loop.outputs[index] not in self.copies:
            self.copies[body.args[index].output] = calls.add_operand(loop, first)[body]
            self.copies[loop.outputs[index]], position = loop.outputs[-1], len(body.results) - 1
            body.set_input(body.sink, position, self.copy(body.results[index]))

    def _result(self, site: Node, index: int) -> Value:
        """Only one branch of a conditional computes the cargo. The others return something in its place."""
        functions = calls.bodies(site)
        if any(self.sites.only(body) is not site for body in functions):
            raise _NoRoute
        holding = {self.cargo.node.graph, *(outer.graph for outer in self.sites.enclosing(self.cargo.node.graph))}
        own = next((body for body in functions if body in holding), None)
        if own is None:  # the route only passes through, as it does through the branch of a nested gradient
            raise _NoRoute
        result = self.copy(own.results[index])
        results = [
            result if body is own else self.edit.emit(lambda: _filler(result), like=body.sink) for body in functions
        ]
        return calls.add_result(site, results, result.shape)


def _element_shape(content: tf.TensorSpec) -> tf.Tensor:
    return tf.constant(-1 if content.shape.rank is None else [-1 if n is None else n for n in content.shape], tf.int32)


def _empty_stack(limit: tf.Tensor, content: tf.TensorSpec) -> tf.Tensor:
    shape = _element_shape(content)
    return tf.raw_ops.EmptyTensorList(element_shape=shape, max_num_elements=limit, element_dtype=content.dtype)


def _pop(stack: tf.Tensor, content: tf.TensorSpec) -> list[tf.Tensor]:
    shape = _element_shape(content)
    rest, top = tf.raw_ops.TensorListPopBack(input_handle=stack, element_shape=shape, element_dtype=content.dtype)
    top.set_shape(content.shape)
    return [rest, top]


def _filler(like: Value) -> tf.Tensor:
    if like.op == "OptionalFromValue" or (like.dtype == tf.variant and like.op not in WHILES):
        return tf.raw_ops.OptionalNone()
    if like.dtype == tf.variant or not like.shape.is_fully_defined():
        raise _NoRoute
    return tf.zeros(like.shape, like.dtype)
