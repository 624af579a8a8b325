"""Turns the changed graphs of a module back into live functions."""

import functools
import graphlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._collector import without_collections
from graphfix._ir.calls import CallSites
from graphfix._ir.graph import ARG, Graph, Module, Node
from graphfix._ir.live import rename_callees
from graphfix._ir.ops import CALLS
from graphfix._ir.protos import write_function
from graphfix._tf import private
from graphfix._tracing.custom_gradients import follow_copies

_STALE_ATTRS = ("_input_shapes", "_construction_context")


def register_functions(module: Module) -> None:
    """Changed functions, and their callers, are registered under new names. The main graph is left to the caller."""
    graphs = module.graphs()
    callees_first = graphlib.TopologicalSorter(dict.fromkeys(graphs, ()))
    sites = CallSites(module)
    callers = {graph: list(sites.of(graph)) for graph in graphs}
    for graph in graphs:
        for site in callers[graph]:
            callees_first.add(site.graph, graph)
        for node in graph.nodes.values():
            follow_copies(node)
    for graph in callees_first.static_order():
        if graph is not module.main and (graph.changed or graph.origin is None):
            name = f"{graph.name.partition('_graphfix')[0]}_graphfix_{_tf.ops.uid()}"
            for site in callers[graph]:
                rename_callees(site, {graph.name: name})
            module.rename_function(graph, name)
            graph.origin = _Lowered(graph)
            graph.changed = False
    module.main.changed = False


def function_attrs(graph: Graph) -> dict[str, Any]:
    return {name: attr for name, attr in getattr(graph.proto, "attr", {}).items() if name not in _STALE_ATTRS}


def function_def(graph: Graph) -> tuple[Any, list[Any]]:
    """The graph's definition, and the live functions that it calls."""
    proto = write_function(graph)
    for node, argument in zip(graph.args, proto.signature.input_arg):
        _describe_handle(node, argument)
    callees = {callee: None for node in graph.nodes.values() for callee in graph.module.callees(node)}
    return proto, [callee.origin for callee in callees]


def debug_info(traces: dict[str, Any]) -> Any:
    """The source line of each node, in the form that TensorFlow asks for once a call has failed."""
    builder = _tf.tf_stack.GraphDebugInfoBuilder()
    for name, trace in traces.items():
        builder.AccumulateStackTrace("", name, trace.get_user_frames()[:])
    info = builder.Build()
    info.name_to_trace_id.update({key.rstrip("@"): trace for key, trace in info.name_to_trace_id.items()})
    return info


class _Blueprint:
    """All that a graph's FuncGraph is built from. It is a copy, as the module and the traced graph may not last."""

    def __init__(self, graph: Graph) -> None:
        self.proto, self.callees = function_def(graph)
        nodes = graph.nodes.items()
        self.traces = {name: node.trace for name, node in nodes if node.trace is not None}
        self._gradients = {name: gradient for name, node in nodes if (gradient := _gradient_function(node))}
        self._handle_data = {name: _handle_data(node) for name, node in nodes}

    def func_graph(self) -> Any:
        with _tf.context.eager_mode():
            library = _tf.FuncGraph("library")
            for callee in self.callees:
                private.add_function_recursive(library)(callee)
            with library.as_default():
                lowered = _tf.function_def_to_graph(self.proto, propagate_device_spec=True)
        lowered.outer_graph = private.fallback_outer_graph(lowered)
        private.output_names.set(lowered, None)
        for callee in self.callees:
            private.add_function_recursive(lowered)(callee)
        for operation in lowered.get_operations():
            name = operation.name
            if name in self.traces:  # a slice owns its frames, and only a slice has them shown in an error
                _tf.TF_SetOpStackTrace(private.c_op(operation), self.traces[name].get_user_frames()[:])
            private.gradient_function.set(operation, self._gradients.get(name))
            for index, data in self._handle_data[name]:
                _tf.handle_data_util.set_handle_data(operation.outputs[index], data)
        return lowered


class _Lowered(_tf.atomic_function.AtomicFunction):
    """A called function, registered from its definition.

    Building its Python graph would take a third of a rewrite, so that waits until a gradient or a caller asks for it.
    """

    def __init__(self, graph: Graph) -> None:
        self._blueprint = blueprint = _Blueprint(graph)
        for name in _STALE_ATTRS:
            blueprint.proto.attr.pop(name, None)
        context = _tf.context.context()
        context.add_function_def(blueprint.proto)
        options = _tf.atomic_function.CallOptions(is_stateful=blueprint.proto.signature.is_stateful)
        super().__init__(graph.name, context, None, blueprint.callees, options)

    @functools.cached_property
    def graph(self) -> Any:
        return self._blueprint.func_graph()

    @functools.cached_property
    def function_type(self) -> Any:
        return _tf.function_type_utils.derive_from_graph(self.graph)

    @property
    def graph_debug_info(self) -> Any:
        return debug_info(self._blueprint.traces)

    @property
    def _graphfix_graph(self) -> Any:
        return self.graph


def _describe_handle(node: Node, argument: Any) -> None:
    """Gradients need the dtype and shape behind a handle, which only the Python tensor knows."""
    tensor = node.binding if node.origin is None else node.origin.outputs[0]
    if tensor is None or tensor.dtype != tf.resource or argument.handle_data:
        return
    for entry in getattr(_tf.resource_variable_ops.get_eager_safe_handle_data(tensor), "shape_and_type", [])[:1]:
        argument.handle_data.add(dtype=entry.dtype, shape=entry.shape)


def _handle_data(node: Node) -> list[tuple[int, Any]]:
    """What lies behind each output that is a handle or a variant."""
    handles = [value for value in node.outputs if value.dtype is tf.resource or value.dtype is tf.variant]
    if not handles or node.origin is None or node.op not in (ARG, node.origin.type):
        return []
    pairs = zip(node.outputs, node.origin.outputs)
    found = [(value.index, old) for value, old in pairs if value in handles and old.dtype == value.dtype]
    found = [(index, _tf.handle_data_util.get_resource_handle_data(old)) for index, old in found]
    return [(index, data) for index, data in found if data.is_set and data.shape_and_type]


def _gradient_function(node: Node) -> Callable[..., Any] | None:
    """The op's own gradient, where it has one. A call of a changed function needs a new one."""
    own = private.gradient_function.get(node.origin)
    if node.op not in CALLS or (own and node.origin.get_attr("f").name == node.attr("f")):
        return own
    callee = node.graph.module.functions[node.attr("f")].origin

    @functools.cache
    def concrete() -> Any:
        return _tf.ConcreteFunction.from_func_graph(callee.graph, callee.function_type, callee.attributes)

    return lambda op, *upstream: private.get_gradient_function(concrete())()(op, *upstream)


@without_collections()
def rebuild(function: Any, module: Module) -> Any:
    """A ConcreteFunction that is called as `function` is, and runs the module."""
    register_functions(module)
    old, new = function.graph, _Blueprint(module.main).func_graph()
    new.name = old.name
    new.structured_input_signature = old.structured_input_signature
    outputs = iter(new.outputs)
    flat = [None if item is None else next(outputs) for item in _tf.func_graph.flatten(old.structured_outputs)]
    new.structured_outputs = _tf.func_graph.pack_sequence_as(old.structured_outputs, flat)
    private.weak_variables.set(new, list(private.weak_variables(old)))
    new.collective_manager_ids_used = getattr(old, "collective_manager_ids_used", [])
    new.function_captures.control = old.function_captures.control
    new._graphfix_traced = function  # it owns py_func callbacks and the tensors that custom gradients use
    if not old.saveable:
        new.mark_as_unsaveable(old.saving_errors)

    count = len(private.inference_function(function).cached_definition.signature.input_arg)
    placeholders = {id(tensor): placeholder for tensor, placeholder in zip(old.inputs[:count], new.inputs)}
    before, after = old.function_captures, new.function_captures
    for key, internal in before.by_val_internal.items():
        if id(internal) in placeholders:
            after.add_or_replace(key, before.by_val_external[key], placeholders[id(internal)])
    for key, internal in before.by_ref_internal.items():
        moved = tf.nest.map_structure(lambda t: placeholders.get(id(t), t), internal, expand_composites=True)
        after.add_or_replace(key, before.by_ref_external[key], moved, before.by_ref_tracetype[key], is_by_ref=True)
    added = [node.binding for node in module.main.args[count:]]
    for tensor, placeholder in zip(added, new.inputs[count:]):
        after.add_or_replace(id(tensor), tensor, placeholder)

    rebuilt = _tf.ConcreteFunction.from_func_graph(
        new, _function_type(function, new), function_attrs(module.main), shared_func_graph=False
    )
    private.captured_inputs.set(rebuilt, [*private.captured_inputs(function), *added])
    for attribute in (private.arg_keywords, private.num_positional_args):
        attribute.set(rebuilt, attribute(function))
    return rebuilt


def _function_type(function: Any, new: Any) -> Any:
    """The function's own type, unless a repair changed the shape of a result."""
    old = function.function_type
    if all(after.shape.is_subtype_of(before.shape) for before, after in zip(function.graph.outputs, new.outputs)):
        return old
    results = _tf.trace_type.from_value(new.structured_outputs)
    return type(old)(old.parameters.values(), old.captures, return_annotation=results)
