"""Moves nodes under a new conditional, and brings values out of functions."""

from collections.abc import Hashable, Mapping, Sequence

import tensorflow as tf

from graphfix import _tf
from graphfix._ir import calls
from graphfix._ir.graph import ARG, Graph, Node, Value, function_attr
from graphfix._ir.ops import CALLS, cluster_of, is_removable, operation_key

Side = tuple[Sequence[Node], Sequence[Value]]  # the nodes of a branch in running order, and what it returns


def put_under_if(region: Sequence[Node], predicate: Value, like: Node) -> Node:
    """Replace nodes by an If that has a copy of them in each branch.

    The nodes come in running order, and no path between two of them leaves the region.
    """
    graph, inside = predicate.node.graph, set(region)
    given = [value for node in region for value in node.outputs if not inside.issuperset(value.users)]
    conditional = add_if(predicate, [(region, given)] * 2, like)
    graph.add_controls(conditional, [control for node in region for control in node.controls if control not in inside])
    for value, output in zip(given, conditional.outputs):
        for user, position in list(value.uses):
            if user not in inside:
                graph.set_input(user, position, output)
    graph.add_controls(graph.sink, [conditional])
    for node in reversed(region):
        for user in list(node.control_users):
            graph.remove_control(user, node)
            graph.add_controls(user, [conditional])
        graph.remove(node)
    return conditional


def add_if(predicate: Value, sides: Sequence[Side], like: Node, is_pure: bool = False) -> Node:
    """A new If, whose two branches copy the given nodes and return the given values. They are passed all else.

    If it `is_pure`, equal nodes are copied once. Otherwise TensorFlow lowers it to Switch and Merge, as only so can a
    branch span devices.
    """
    graph, passed, bodies = predicate.node.graph, dict[Value, None](), []
    for nodes, given in sides:
        inside = set(nodes)
        read = (*(value for node in nodes for value in node.inputs), *given)
        taken = dict.fromkeys(value for value in read if value.node not in inside)
        constants = dict.fromkeys(value.node for value in taken if value.op == "Const" and not value.node.controls)
        passed |= {value: None for value in taken if value.node not in constants}
        bodies.append(([*constants, *nodes], given))
    branches = [_branch(graph, name, list(passed), body, is_pure) for name, body in zip(("then", "else"), bodies)]
    given = sides[0][1]
    attrs = {
        "Tcond": _tf.AttrValue(type=tf.bool.as_datatype_enum),
        "Tin": calls.type_list(passed),
        "Tout": calls.type_list(given),
        "then_branch": function_attr(branches[0].name),
        "else_branch": function_attr(branches[1].name),
        "_lower_using_switch_merge": _tf.AttrValue(b=not is_pure),
    }
    conditional = Node(graph, "graphfix/if", "StatelessIf" if is_pure else "If", attrs | cluster_of(like))
    conditional.trace = like.trace
    for index, (first, second) in enumerate(zip(given, sides[1][1], strict=True)):
        conditional.add_output(first.dtype, first.shape.most_specific_compatible_shape(second.shape), f"output:{index}")
    conditional.attrs["output_shapes"] = _shapes(conditional.outputs)
    return graph.add(conditional, [predicate, *passed])


def _branch(outer: Graph, name: str, passed: Sequence[Value], side: Side, is_pure: bool) -> Graph:
    nodes, given = side
    body = Graph(outer.module, f"graphfix_{name}")
    values = {value: calls.add_argument(body, value.dtype, value.shape) for value in passed}
    for value, argument in values.items():
        if value.op == ARG:
            argument.node.origin = value.node.origin  # which knows what is behind a handle
    copies: dict[Node, Node] = {}
    made: dict[Hashable, Node] = {}
    for node in nodes:
        inputs = [values[value] for value in node.inputs]
        if (key := (operation_key(node), *inputs) if is_pure else node) not in made:
            made[key] = copy = calls.copy_node(node, body)
            body.set_inputs(copy, inputs)
            body.set_controls(copy, [copies[control] for control in node.controls if control in copies])
        copies[node] = made[key]
        values.update(zip(node.outputs, made[key].outputs))
    body.set_inputs(body.sink, [values[value] for value in given])
    body.set_controls(body.sink, [copy for copy in copies.values() if not is_removable(copy)])
    return outer.module.add_function(body)


def add_result(node: Node, results: Mapping[Graph, Value]) -> Value:
    """Give a specialized call, If or Case one more output, from a value of each of its functions."""
    graph, sample = node.graph, next(iter(results.values()))
    for body, value in results.items():
        body.set_inputs(body.sink, [*body.results, value])
    output = Value(node, len(node.outputs), sample.dtype, sample.shape, f"output:{len(node.outputs)}")
    graph.assign(node, "outputs", [*node.outputs, output])
    graph.assign(node, "proto", None)  # its full type describes the old outputs
    graph.set_attr(node, "Tout", calls.type_list(node.outputs))
    if node.op not in CALLS:
        graph.set_attr(node, "output_shapes", _shapes(node.outputs))
    return output


def blank_result(output: Value, scalars: Mapping[Graph, Value]) -> None:
    """Have a specialized If return a scalar from each function, in place of a result that is no longer used."""
    node = output.node
    for body, scalar in scalars.items():
        body.set_input(body.sink, output.index, scalar)
    node.graph.assign(output, "shape", tf.TensorShape([]))
    node.graph.set_attr(node, "output_shapes", _shapes(node.outputs))


def _shapes(values: Sequence[Value]) -> _tf.AttrValue:
    return _tf.AttrValue(list={"shape": [value.shape.as_proto() for value in values]})
