"""Runs a branch's Python once, in a graph of its own, and repeats its ops wherever they are needed.

So its Python side effects happen once, as under tf.function, however many forms the conditional takes. And a tensor
that leaves the branch by another way than its result is out of scope, as it is there.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._tf import private

Branch = Callable[[], Any]


class Recording:
    def __init__(self, branch: Branch) -> None:
        self.graph = _tf.FuncGraph("branch")
        with self.graph.as_default(), _tf.AutomaticControlDependencies() as order:
            self.result = tf.nest.map_structure(_read, branch())
        self.graph.control_outputs.extend(order.ops_which_must_run)
        self.graph.collective_manager_ids_used = order.collective_manager_ids_used

    def operations(self) -> list[tf.Operation]:
        """Without those that stand for captured tensors."""
        captured = {tensor.op for tensor in self.graph.internal_captures}
        return [operation for operation in self.graph.get_operations() if operation not in captured]

    def giving(self, results: Any) -> Branch:
        """A branch that repeats the ops in the default graph and returns its own copy of `results`. Ask only once."""
        leaves = _tf.func_graph.flatten(results)
        own = [leaf for leaf in leaves if tf.is_symbolic_tensor(leaf) and leaf.graph is self.graph]
        can_copy = not self.graph.deferred_external_captures and all(map(_stands_alone, self.operations()))
        repeat = functools.partial(self._copy, own) if can_copy else self._as_function(own)

        def branch() -> Any:
            copies = dict(zip(map(id, own), repeat()))
            # An op as a result only says that it must run, which every op with a side effect does.
            flat = [tf.no_op() if isinstance(leaf, tf.Operation) else copies.get(id(leaf), leaf) for leaf in leaves]
            return _tf.func_graph.pack_sequence_as(results, flat)

        return branch

    def _copy(self, results: list[tf.Tensor]) -> list[tf.Tensor]:
        outputs = {inner.op: [outer] for outer, inner in self.graph.captures}
        copies: dict[tf.Operation, tf.Operation] = {}

        def copy_of(tensor: tf.Tensor) -> tf.Tensor:
            add(tensor.op)  # a guard is made after the op that it feeds
            return outputs[tensor.op][tensor.value_index]

        def add(operation: tf.Operation) -> None:
            if operation not in outputs:
                inputs = [copy_of(tensor) for tensor in operation.inputs]
                with tf.control_dependencies([copies[op] for op in operation.control_inputs if op in copies]):
                    if _is_custom_gradient(operation):
                        outputs[operation] = _copy_custom_gradient(operation, inputs, swap)
                    else:
                        copies[operation] = _copy_operation(operation, inputs)
                        outputs[operation] = copies[operation].outputs

        def swap(item: Any) -> Any:
            return copy_of(item) if tf.is_symbolic_tensor(item) and item.graph is self.graph else item

        with tf.control_dependencies(list(self.graph.function_captures.control)):
            for operation in self.graph.get_operations():
                add(operation)
        return [tf.convert_to_tensor(copy_of(result)) for result in results]

    def _as_function(self, results: list[tf.Tensor]) -> Callable[[], list[tf.Tensor]]:
        graph = self.graph
        with graph.as_default():
            graph.outputs = [tf.identity(result) for result in results]
        # The function may be differentiated from a rewritten graph, where the tensors that it captured are gone.
        inside = {id(outer): inner for outer, inner in graph.captures}
        for operation in filter(_is_custom_gradient, graph.get_operations()):
            entry = private.registry(_tf.ops.gradient_registry)[operation.get_attr("_gradient_op_type").decode()]
            entry["type"] = _swapping(entry["type"], lambda item: inside.get(id(item), item))
        deferred = tf.nest.flatten(graph.deferred_internal_captures, expand_composites=True)
        graph.inputs = [*graph.internal_captures, *deferred]
        graph.structured_input_signature, graph.structured_outputs = ((), {}), list(graph.outputs)
        function = _tf.ConcreteFunction.from_func_graph(graph, _tf.function_type_utils.derive_from_graph(graph), {})
        return lambda: private.call_flat(function)([], function.captured_inputs) or []


def _read(item: Any) -> Any:
    return tf.convert_to_tensor(item) if isinstance(item, tf.Variable) else item


def _stands_alone(operation: tf.Operation) -> bool:
    """Whether a copy of the op is differentiated as the op is. That of a call or a conditional rests on its graph."""
    attrs = operation.node_def.attr
    calls = operation.type in private.functions(operation.graph) or any(
        attr.HasField("func") or attr.list.func for attr in attrs.values()
    )
    return not calls and ("_gradient_op_type" not in attrs or _is_custom_gradient(operation))


def _is_custom_gradient(operation: tf.Operation) -> bool:
    return operation.type == "IdentityN" and "_gradient_op_type" in operation.node_def.attr


def _swapping(gradient: Callable[..., Any], swap: Callable[[Any], Any]) -> Callable[..., Any]:
    """A custom gradient's Python closure holds tensors. While it runs, `swap` gives another for each that it uses."""

    def swapped(*args: Any) -> Any:
        backward = tf.compat.v1.get_default_graph()
        capture = backward.capture
        backward.capture = lambda tensor, *rest, **options: capture(swap(tensor), *rest, **options)
        try:
            return tf.nest.map_structure(swap, gradient(*args), expand_composites=True)
        finally:
            backward.capture = capture

    return swapped


def _copy_custom_gradient(operation: tf.Operation, inputs: list[tf.Tensor], swap: Callable[[Any], Any]) -> Any:
    gradient = functools.partial(_swapping(_tf.ops.get_gradient_function(operation), swap), operation)
    return tf.custom_gradient(lambda *tensors: (list(tensors), gradient))(*map(tf.convert_to_tensor, inputs))


def _copy_operation(operation: tf.Operation, inputs: list[tf.Tensor]) -> tf.Operation:
    # Colocation goes by the names of ops, which change.
    attrs = {name: attr for name, attr in operation.node_def.attr.items() if name != "_class"}
    dtypes = [output.dtype for output in operation.outputs]
    with tf.device(operation.device):
        graph = tf.compat.v1.get_default_graph()
        copy = graph.create_op(operation.type, inputs, dtypes, name=operation.name, attrs=attrs)
    _tf.TF_SetOpStackTrace(private.c_op(copy), operation.traceback[:])
    for old, new in zip(operation.outputs, copy.outputs):
        new.set_shape(old.shape)
        _tf.handle_data_util.copy_handle_data(old, new)
    if _tf.execute.must_record_gradient():
        settings = tuple(item for attr in copy.op_def.attr for item in (attr.name, copy.get_attr(attr.name)))
        _tf.execute.record_gradient(copy.type, copy.inputs, settings, copy.outputs)
    return copy
