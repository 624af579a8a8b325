"""Shows a graph that is still being traced to the analyses."""

from typing import Any

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._ir.graph import Module, Node, Value, function_names, link_inputs
from graphfix._ir.live import add_live_functions, rename_callees
from graphfix._ir.protos import read_node
from graphfix._tf import private
from graphfix._tracing.shims import current_session


def current_mirror() -> "Mirror":
    """One mirror serves many questions, so that the same ancestors are not read again for each.

    A mirror that holds functions is not used again: analyses see into a function only while it has a single caller.
    """
    session = current_session()
    assert session is not None
    if session.mirror is None or session.mirror.facts.module.functions:
        session.mirror = Mirror()
    return session.mirror


class Mirror:
    """Read-only nodes for the operations asked about. A capture appears as an Identity of what it captures."""

    def __init__(self) -> None:
        self._module = Module()
        self._nodes: dict[Any, Node] = {}
        self._captured: dict[Any, dict[Any, Any]] = {}
        self.facts = Facts(self._module)

    def value(self, tensor: tf.Tensor) -> Value:
        value = self.node(tensor.op).outputs[tensor.value_index]
        if value.shape != tensor.shape:  # `set_shape` was called since it was read
            value.shape = tensor.shape
            self.facts.forget()
        return value

    def node(self, operation: Any) -> Node:
        fresh = [] if operation in self._nodes else [self._add(operation)]
        for node in fresh:
            tensors = self._inputs(node.origin)
            for tensor in tensors:
                if tensor.op not in self._nodes:
                    fresh.append(self._add(tensor.op))
            link_inputs(node, [self.value(tensor) for tensor in tensors])
        return self._nodes[operation]

    def _inputs(self, operation: Any) -> list[tf.Tensor]:
        graph = operation.graph
        if operation.type != "Placeholder":
            return list(operation.inputs)
        if operation not in self._captured.get(graph, ()):
            pairs = getattr(graph, "captures", ())
            self._captured[graph] = {inner.op: outer for outer, inner in pairs if tf.is_symbolic_tensor(outer)}
        outer = self._captured[graph].get(operation)
        return list(operation.inputs) if outer is None else [outer]

    def _add(self, operation: Any) -> Node:
        node = read_node(self._module.main, operation.node_def, {})
        if node.op == "Placeholder" and self._inputs(operation):
            node.op = "Identity"
        node.origin, node.trace = operation, operation.traceback
        node.outputs = [Value(node, x.value_index, x.dtype, x.shape, "") for x in operation.outputs]
        self._nodes[operation] = self._module.main.add(node)
        functions = private.functions(operation.graph)
        called = [functions[name] for name in function_names(node) if name in functions]
        rename_callees(node, add_live_functions(self._module, called))
        return node
