"""Reads GraphDefs and FunctionDefs into the IR and writes them back. What the IR does not model passes through."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._errors import GraphfixError
from graphfix._ir.graph import ARG, UNKNOWN_SHAPE, Graph, Module, Node, Value, link_controls, link_inputs
from graphfix._ir.ops import op_def, signature_outputs

_SHAPES = "_output_shapes"
_INTERFACE = "api_implements"


def read_graph_def(graph_def: Any, outputs: Iterable[str] = ()) -> Module:
    """`outputs` are tensor or node names: the values that the graph exists to compute."""
    module = Module()
    read_library(module, graph_def.library.function)
    graph = module.main
    graph.proto = graph_def
    _read_nodes(graph, graph_def.node, _signatures(module), nested=False)
    wanted = [(name, _node(graph, name.lstrip("^").partition(":")[0])) for name in outputs]
    fetched = [name for name, node in wanted if node.outputs and not name.startswith("^")]
    link_inputs(graph.sink, [_value(graph, name, nested=False) for name in fetched])
    link_controls(graph.sink, [node for name, node in wanted if name not in fetched])
    _export_uncalled(module)
    return module


def _export_uncalled(module: Module) -> None:
    """Gradient functions, and those that no node calls, can only be wanted by name."""
    library, graphs = module.main.proto.library, (module.main, *module.functions.values())
    called = {callee.name for graph in graphs for node in graph.nodes.values() for callee in module.callees(node)}
    gradients = {entry.gradient_func for entry in (*library.gradient, *library.registered_gradients)}
    gradients.update(entry.function_name for entry in library.gradient)
    module.exported.update(name for name in module.functions if name in gradients or name not in called)


def read_library(module: Module, function_defs: Iterable[Any]) -> None:
    function_defs = list(function_defs)
    signatures = _signatures(module) | {proto.signature.name: proto.signature for proto in function_defs}
    for proto in function_defs:
        module.functions[proto.signature.name] = read_function(module, proto, signatures)


def read_function(module: Module, proto: Any, signatures: Mapping[str, Any] | None = None) -> Graph:
    graph = Graph(module, proto.signature.name)
    graph.proto = proto
    graph.implements = proto.attr[_INTERFACE].s.decode(errors="replace") if _INTERFACE in proto.attr else ""
    shapes = list(proto.attr["_input_shapes"].list.shape) if "_input_shapes" in proto.attr else []
    for index, argument in enumerate(proto.signature.input_arg):
        node = Node(graph, argument.name, ARG, proto.arg_attr[index].attr if index in proto.arg_attr else None)
        own = node.attrs.pop(_SHAPES, None)
        shape = own.list.shape[0] if own and own.list.shape else shapes[index] if index < len(shapes) else None
        node.proto = argument
        node.add_output(tf.as_dtype(argument.type) if argument.type else None, tf.TensorShape(shape), "")
        graph.nodes[node.name] = node
        graph.args.append(node)
    _read_nodes(graph, proto.node_def, _signatures(module) if signatures is None else signatures, nested=True)
    link_inputs(graph.sink, [_value(graph, proto.ret.get(out.name, ""), True) for out in proto.signature.output_arg])
    link_controls(graph.sink, [_node(graph, proto.control_ret[name]) for name in sorted(proto.control_ret)])
    return graph


def read_node(graph: Graph, proto: Any, signatures: Mapping[str, Any]) -> Node:
    """A node with its outputs, not yet wired or added."""
    node = Node(graph, proto.name, proto.op, proto.attr, proto.device)
    node.proto = proto
    signature = signatures.get(proto.op) or op_def(proto.op)
    if signature is not None:
        shapes = node.attrs.pop(_SHAPES).list.shape if _SHAPES in node.attrs else []
        for index, (dtype, port) in enumerate(signature_outputs(signature, node.attrs)):
            node.add_output(dtype, tf.TensorShape(shapes[index]) if index < len(shapes) else UNKNOWN_SHAPE, port)
    return node


def _signatures(module: Module) -> dict[str, Any]:
    return {name: graph.proto.signature for name, graph in module.functions.items() if graph.proto is not None}


def _read_nodes(graph: Graph, protos: Iterable[Any], signatures: Mapping[str, Any], nested: bool) -> None:
    nodes = [read_node(graph, proto, signatures) for proto in protos]
    for node in nodes:
        if graph.nodes.setdefault(node.name, node) is not node:
            raise GraphfixError(f"The graph is malformed: two nodes of {graph.name!r} are named {node.name!r}.")
    for node in nodes:
        graph.module.note_calls(node)
        names = node.proto.input
        link_inputs(node, [_value(graph, name, nested) for name in names if not name.startswith("^")])
        link_controls(node, [_node(graph, name[1:]) for name in names if name.startswith("^")])


def _node(graph: Graph, name: str) -> Node:
    if name not in graph.nodes:
        raise GraphfixError(f"{graph.name!r} has no node named {name!r}.")
    return graph.nodes[name]


_MOST_UNKNOWN_OUTPUTS = 10_000


def _value(graph: Graph, name: str, nested: bool) -> Value:
    node_name, _, port = name.partition(":")
    node = _node(graph, node_name)
    if node.op == ARG and not port:
        return node.output
    unknown = op_def(node.op) is None and all(value.dtype is None for value in node.outputs)
    if nested:
        label, _, position = port.rpartition(":")
        guess = int(position) if position.isdecimal() and label else 0
        for value in (*node.outputs[guess : guess + 1], *node.outputs):
            if value.port in (port, f"{port}:0"):
                return value
        if unknown or graph.proto.signature.attr:  # a generic function sizes its outputs when it is instantiated
            return node.add_output(None, UNKNOWN_SHAPE, port)
    elif (port or "0").isdecimal():
        index = int(port or 0)
        while unknown and len(node.outputs) <= index < _MOST_UNKNOWN_OUTPUTS:
            node.add_output(None, UNKNOWN_SHAPE, "")
        if index < len(node.outputs):
            return node.outputs[index]
    raise GraphfixError(f"The graph is malformed: {graph.name!r} has no tensor named {name!r}.")


def write_graph_def(module: Module) -> Any:
    """The main graph with the functions that can still run. Unchanged graphs are copied as they were read."""
    proto = _tf.GraphDef()
    proto.CopyFrom(module.main.proto)
    if module.main.changed:
        del proto.node[:]
        for node in module.main.ordered():
            _write_node(node, proto.node.add(), nested=False)
    reachable = set(module.graphs(with_implementations=True))
    del proto.library.function[:]
    for graph in module.functions.values():
        if graph in reachable:
            proto.library.function.append(write_function(graph) if graph.changed else graph.proto)
    return proto


def write_function(graph: Graph) -> Any:
    proto = _tf.FunctionDef()
    signature, old = proto.signature, graph.proto or _tf.FunctionDef()
    signature.CopyFrom(old.signature)
    signature.name = graph.name
    for field in ("input_arg", "output_arg", "control_output"):
        signature.ClearField(field)
    for name, attr in old.attr.items():
        proto.attr[name].CopyFrom(attr)
    if "_input_shapes" in proto.attr:
        proto.attr["_input_shapes"].CopyFrom(_shapes_attr(node.output for node in graph.args))

    for index, node in enumerate(graph.args):
        argument = signature.input_arg.add()
        if node.proto is not None:
            argument.CopyFrom(node.proto)
        _describe(argument, node.name, node.output)
        # Told that a handle is a scalar, the importer takes that for the shape of the variable in ResourceGatherNd.
        shapes = {} if node.output.dtype == tf.resource else {_SHAPES: _shapes_attr(node.outputs)}
        for name, attr in (node.attrs | shapes).items():
            proto.arg_attr[index].attr[name].CopyFrom(attr)
    for node in graph.ordered():
        if node.op != ARG:
            _write_node(node, proto.node_def.add(), nested=True)
            definition = op_def(node.op)
            signature.is_stateful |= definition is not None and definition.is_stateful

    same_results = len(old.signature.output_arg) == len(graph.results)
    for index, value in enumerate(graph.results):
        argument = signature.output_arg.add()
        if same_results:
            argument.CopyFrom(old.signature.output_arg[index])
        _describe(argument, argument.name or f"graphfix_result_{index}", value)
        proto.ret[argument.name] = _reference(value, nested=True)
    for node in graph.sink.controls:
        if node.op != ARG:
            signature.control_output.append(node.name)
            proto.control_ret[node.name] = node.name
    return proto


def _describe(argument: Any, name: str, value: Value) -> None:
    argument.name = name
    if value.dtype is not None and not (argument.type_attr or argument.type_list_attr):
        argument.type = value.dtype.as_datatype_enum


def _shapes_attr(values: Iterable[Value]) -> Any:
    return _attr_of_sizes(tuple(None if value.shape.rank is None else tuple(value.shape.as_list()) for value in values))


@functools.lru_cache(1024)  # a large graph has few distinct shapes
def _attr_of_sizes(shapes: tuple[tuple[int | None, ...] | None, ...]) -> Any:
    return _tf.AttrValue(list={"shape": [tf.TensorShape(sizes).as_proto() for sizes in shapes]})


def _reference(value: Value, nested: bool) -> str:
    if nested:
        return value.node.name if value.op == ARG else f"{value.node.name}:{value.port}"
    return f"{value.node.name}:{value.index}" if value.index else value.node.name


def _write_node(node: Node, proto: Any, nested: bool) -> None:
    proto.name, proto.op, proto.device = node.name, node.op, node.device
    proto.input.extend(_reference(value, nested) for value in node.inputs)
    proto.input.extend(f"^{control.name}" for control in node.controls)
    for field in ("experimental_debug_info", "experimental_type"):
        if node.proto is not None and node.proto.HasField(field):
            getattr(proto, field).CopyFrom(getattr(node.proto, field))
    for name, attr in node.attrs.items():
        proto.attr[name].CopyFrom(attr)
    if any(value.shape.rank is not None for value in node.outputs):
        proto.attr[_SHAPES].CopyFrom(_shapes_attr(node.outputs))
    if "_class" in node.attrs:  # colocation with a node that is gone would fail the import
        kept = [name for name in node.attrs["_class"].list.s if name[5:].decode(errors="replace") in node.graph.nodes]
        proto.attr["_class"].list.s[:] = kept
        if not kept:
            del proto.attr["_class"]
