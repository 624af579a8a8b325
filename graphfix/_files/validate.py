"""Refuses a graph that TensorFlow could not run, or that is past the limits, before any rule sees it."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
from google.protobuf import message

from graphfix._errors import GraphfixError
from graphfix._ir.graph import ARG, SINK, Graph, Module
from graphfix._ir.ops import op_def

_MOST_NODES = 2_000_000
_MOST_TENSORS = 4_000_000
_MOST_TENSORS_PER_LIST = 100_000
_MOST_CALL_DEPTH = 100

_FIELDS = {"type": "type", "int": "i", "float": "f", "bool": "b", "string": "s"}


def malformed(cause: str) -> GraphfixError:
    return GraphfixError(f"The graph is malformed: {cause}. Export it again.")


def parse(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except message.DecodeError as error:
        raise malformed(f"a collection holds a damaged {kind.DESCRIPTOR.name}") from error


def _past_limit(what: str, limit: int) -> GraphfixError:
    return GraphfixError(f"The graph is past the limit of {limit:,} {what}. Split the model, or use graphfix.optimize.")


def node_protos(graph_def: Any) -> Iterator[Any]:
    yield from graph_def.node
    for function in graph_def.library.function:
        yield from function.node_def


def check_protos(graph_def: Any) -> None:
    """Check what must hold for the graph to be read."""
    signatures = {function.signature.name: function.signature for function in graph_def.library.function}
    if len(graph_def.node) + sum(len(function.node_def) for function in graph_def.library.function) > _MOST_NODES:
        raise _past_limit("nodes", _MOST_NODES)
    tensors = 0
    for node in node_protos(graph_def):
        if not node.name or not node.op or node.op in (ARG, SINK):
            raise malformed(f"the node {node.name!r} with the op {node.op!r} lacks a proper name or op")
        if (signature := signatures.get(node.op) or op_def(node.op)) is not None:
            tensors += _check_node(node, signature)
        if node.op == "Const" and not _is_sound(node.attr["value"].tensor, node.attr["dtype"]):
            raise malformed(f"the constant {node.name!r} does not hold what its dtype and shape say")
    if tensors > _MOST_TENSORS:
        raise _past_limit("tensors", _MOST_TENSORS)


def _is_sound(tensor: Any, dtype: Any) -> bool:
    kind, size = tf.as_dtype(tensor.dtype), tf.TensorShape(tensor.tensor_shape).num_elements()
    if size is None or (dtype.HasField("type") and dtype.type != tensor.dtype):
        return False
    packed = kind.is_floating or kind.is_complex or kind.is_bool or (kind.is_integer and "int4" not in kind.name)
    return not packed or len(tensor.tensor_content) in (0, size * kind.size)


def _check_node(node: Any, signature: Any) -> int:
    """Returns the number of outputs."""
    attrs, generic = {}, False
    for known in signature.attr:
        attrs[known.name] = node.attr.get(known.name, known.default_value)
        field = attrs[known.name].WhichOneof("value")
        generic |= field == "placeholder"
        wanted = "list" if known.type.startswith("list") else _FIELDS.get(known.type, known.type)
        empty_list = wanted == "list" and field is None and known.name in node.attr
        if field not in (wanted, "placeholder") and not empty_list:
            raise malformed(f"the {node.op!r} node {node.name!r} lacks its attribute {known.name!r}")

    def count(argument: Any) -> int:
        if argument.type_list_attr in attrs:
            return len(attrs[argument.type_list_attr].list.type)
        size = attrs[argument.number_attr].i if argument.number_attr in attrs else 1
        if not 0 <= size <= _MOST_TENSORS_PER_LIST:
            raise _past_limit(f"tensors in one list, at the node {node.name!r}", _MOST_TENSORS_PER_LIST)
        return size

    inputs = [name for name in node.input if not name.startswith("^")]
    wanted_inputs = sum(map(count, signature.input_arg))
    if len(inputs) != wanted_inputs and not generic:
        raise malformed(f"the {node.op!r} node {node.name!r} has {len(inputs)} inputs, not {wanted_inputs}")
    return sum(map(count, signature.output_arg))


def check_sizes(graph: Graph) -> None:
    """A file writes an unknown size as -1, so one flipped bit makes it another negative number."""
    for node in graph.nodes.values():
        if any(size is not None and size < 0 for value in node.outputs if value.shape.rank for size in value.shape):
            raise malformed(f"the node {node.name!r} in {graph.name!r} has a negative size")


def callees_first(module: Module) -> list[Graph]:
    """Every graph of the module, after those that it calls. Refuses cycles and deep nesting."""
    import networkx as nx  # only files need it, and loading it would hold up a training run's first step

    calls: nx.DiGraph = nx.DiGraph()
    for graph in (module.main, *module.functions.values()):
        pairs = ((before, node) for node in graph.nodes.values() for before in node.predecessors_in_one_turn())
        edges: nx.DiGraph = nx.DiGraph(list(pairs))
        if not nx.is_directed_acyclic_graph(edges):
            knot = next(nodes for nodes in nx.strongly_connected_components(edges) if _is_cycle(edges, nodes))
            raise malformed(f"{min(node.name for node in knot)!r} in {graph.name!r} is on a cycle that is not a loop")
        calls.add_node(graph)
        calls.add_edges_from((callee, graph) for node in graph.nodes.values() for callee in module.callees(node))
    if not nx.is_directed_acyclic_graph(calls):
        raise malformed(f"the function {nx.find_cycle(calls)[0][0].name!r} is on a cycle of calls")
    if nx.dag_longest_path_length(calls) > _MOST_CALL_DEPTH:
        raise _past_limit("levels of nested functions", _MOST_CALL_DEPTH)
    return list(nx.topological_sort(calls))


def _is_cycle(edges: Any, nodes: set[Any]) -> bool:
    return len(nodes) > 1 or any(edges.has_edge(node, node) for node in nodes)
