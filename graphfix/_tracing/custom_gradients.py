"""Lets a `tf.custom_gradient` differentiate a copy of the graph in which it was traced.

Its Python closure holds tensors of that first graph. While it runs for a copy, each is swapped for its counterpart.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir.graph import Node
from graphfix._tf import private


def follow_copies(node: Node) -> None:
    name = node.attr("_gradient_op_type") if node.op == "IdentityN" and node.origin is not None else None
    entry = private.registry(_tf.ops.gradient_registry).get(name)
    if entry is not None and not hasattr(entry["type"], "graphfix_traced"):
        entry["type"] = _following(entry["type"], node.origin)


def _following(gradient: Callable[..., Any], traced: Any) -> Callable[..., Any]:
    @functools.wraps(gradient)
    def follow(operation: Any, *upstream: Any) -> Any:
        backward = tf.compat.v1.get_default_graph()
        if operation.graph is traced.graph or not isinstance(backward, _tf.FuncGraph):
            return gradient(operation, *upstream)
        swap, capture = _Counterparts(traced, operation, backward), backward.capture
        backward.capture = lambda tensor, *args, **kwargs: capture(swap(tensor), *args, **kwargs)
        try:
            return tf.nest.map_structure(swap, gradient(operation, *upstream), expand_composites=True)
        finally:
            backward.capture = capture

    follow.graphfix_traced = traced  # type: ignore[attr-defined]
    return follow


class _Counterparts:
    def __init__(self, traced: Any, copy: Any, backward: Any) -> None:
        self.backward = backward
        self.found = {id(old): new for old, new in zip(traced.inputs, copy.inputs)}
        self.graphs: dict[Any, Any] = {}
        old, new = traced.graph, copy.graph
        self.inlined, self.prefix = None, ""
        if copy.name.endswith(f"/{traced.name}"):  # its function was inlined, under the name of the call
            self.inlined, self.prefix = old, copy.name.removesuffix(traced.name)
            self.graphs[old] = new
            while isinstance(old, _tf.FuncGraph) and old.name != new.name:
                old = old.outer_graph
        while isinstance(old, _tf.FuncGraph) and isinstance(new, _tf.FuncGraph) and old is not new:
            self.graphs[old] = new
            old, new = old.outer_graph, new.outer_graph

    def __call__(self, tensor: Any) -> Any:
        if not tf.is_symbolic_tensor(tensor) or tensor.graph not in self.graphs:
            return tensor
        if id(tensor) not in self.found:
            self.found[id(tensor)] = self._find(tensor)
        return self.found[id(tensor)]

    def _find(self, tensor: Any) -> Any:
        old, new = tensor.graph, self.graphs[tensor.graph]
        for argument, counterpart in zip(old.inputs, new.inputs) if old is not self.inlined else ():
            if argument is tensor:
                return counterpart
        operation = tensor.op
        if (namesake := self._namesake(operation)) is not None:
            return namesake.outputs[tensor.value_index]
        for user in tensor.consumers() if operation.type == "Placeholder" else ():  # an inlined function's argument
            if (namesake := self._namesake(user)) is not None:
                return next(new for old, new in zip(user.inputs, namesake.inputs) if old is tensor)
        if operation.type == "Placeholder" or (private.is_stateful(operation) and operation.type != "ReadVariableOp"):
            raise LookupError(f"A custom gradient uses {tensor.name}, which graphfix moved and cannot compute again.")
        with self.backward.as_default():  # a rule replaced it, so compute it again
            inputs, dtypes = [self(x) for x in operation.inputs], [x.dtype for x in operation.outputs]
            again = private.create_op(self.backward)(operation.type, inputs, dtypes, attrs=operation.node_def.attr)
        return again.outputs[tensor.value_index]

    def _namesake(self, operation: Any) -> Any:
        name = (self.prefix if operation.graph is self.inlined else "") + operation.name
        candidates = self.graphs[operation.graph].get_operations()
        return next((op for op in candidates if op.name == name and op.type == operation.type), None)
