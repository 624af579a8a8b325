"""Turns the changed graphs of a module back into live functions."""

from typing import Any

import networkx as nx
import tensorflow as tf

from graphfix import _tf
from graphfix._ir.graph import Graph, Module, Node
from graphfix._ir.live import rename_callees
from graphfix._ir.ops import CALLS
from graphfix._ir.protos import write_function
from graphfix._tf import private
from graphfix._tracing.custom_gradients import follow_copies


def register_functions(module: Module) -> None:
    """Changed functions, and their callers, are registered under new names. The main graph is left to the caller."""
    graphs = module.graphs()
    call_graph: nx.DiGraph = nx.DiGraph()
    call_graph.add_nodes_from(graphs)
    for graph in graphs:
        for node in graph.nodes.values():
            call_graph.add_edges_from((callee, graph) for callee in module.callees(node))
            follow_copies(node)
    renamed: dict[str, str] = {}
    for graph in nx.topological_sort(call_graph):
        for node in graph.nodes.values() if renamed else ():
            rename_callees(node, renamed)
        if graph is not module.main and (graph.changed or graph.origin is None):
            name = f"{graph.name.partition('_graphfix')[0]}_graphfix_{_tf.ops.uid()}"
            renamed[graph.name] = name
            module.rename_function(graph, name)
            graph.origin = _tf.atomic_function.from_func_graph(name, _func_graph(graph), function_attrs(graph))
            graph.changed = False
    module.main.changed = False


def function_attrs(graph: Graph) -> dict[str, Any]:
    stale = ("_input_shapes", "_construction_context")
    return {name: attr for name, attr in getattr(graph.proto, "attr", {}).items() if name not in stale}


def function_def(graph: Graph) -> tuple[Any, list[Any]]:
    """The graph's definition, and the live functions that it calls."""
    proto = write_function(graph)
    for node, argument in zip(graph.args, proto.signature.input_arg):
        _describe_handle(node, argument)
    callees = {callee: None for node in graph.nodes.values() for callee in graph.module.callees(node)}
    return proto, [callee.origin for callee in callees]


def _func_graph(graph: Graph) -> Any:
    proto, callees = function_def(graph)
    with _tf.context.eager_mode():
        library = _tf.FuncGraph("library")
        for callee in callees:
            private.add_function_recursive(library)(callee)
        with library.as_default():
            lowered = _tf.function_def_to_graph(proto, propagate_device_spec=True)
    lowered.outer_graph = private.fallback_outer_graph(lowered)
    private.output_names.set(lowered, None)
    for callee in callees:
        private.add_function_recursive(lowered)(callee)
    for operation in lowered.get_operations():
        node = graph.nodes[operation.name]
        if node.trace is not None:
            # A slice owns its frames, and only a slice has them shown in an error.
            _tf.TF_SetOpStackTrace(private.c_op(operation), node.trace.get_user_frames()[:])
        _restore_python_state(node, operation)
    return lowered


def _describe_handle(node: Node, argument: Any) -> None:
    """Gradients need the dtype and shape behind a handle, which only the Python tensor knows."""
    tensor = node.binding if node.origin is None else node.origin.outputs[0]
    if tensor is None or tensor.dtype != tf.resource or argument.handle_data:
        return
    for entry in getattr(_tf.resource_variable_ops.get_eager_safe_handle_data(tensor), "shape_and_type", [])[:1]:
        argument.handle_data.add(dtype=entry.dtype, shape=entry.shape)


def _restore_python_state(node: Node, operation: Any) -> None:
    origin = node.origin
    if origin is not None and origin.type == operation.type:
        for old, new in zip(origin.outputs, operation.outputs):
            if old.dtype == new.dtype and old.dtype in (tf.resource, tf.variant):
                _tf.handle_data_util.copy_handle_data(old, new)
    if node.op not in CALLS:
        private.gradient_function.set(operation, private.gradient_function.get(origin))
        return
    callee = node.graph.module.functions[node.attr("f")].origin
    if origin is not None and origin.get_attr("f").name == node.attr("f") and private.gradient_function(origin):
        private.gradient_function.set(operation, private.gradient_function(origin))
        return
    made: list[Any] = []

    def gradient(op: Any, *upstream: Any) -> Any:
        if not made:
            made.append(_tf.ConcreteFunction.from_func_graph(callee.graph, callee.function_type, callee.attributes))
        return private.get_gradient_function(made[0])()(op, *upstream)

    private.gradient_function.set(operation, gradient)


def rebuild(function: Any, module: Module) -> Any:
    """A ConcreteFunction that is called as `function` is, and runs the module."""
    register_functions(module)
    old, new = function.graph, _func_graph(module.main)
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
