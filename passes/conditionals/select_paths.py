"""Part of the select rule: where one element must keep its own meaning, the size picks a path when the graph runs."""

from collections.abc import Callable, Iterator

import tensorflow as tf

from graphfix import _tf
from graphfix._ir import calls
from graphfix._ir.edit import Edit
from graphfix._ir.graph import UNKNOWN_SHAPE, Graph, Node, Value
from graphfix._ir.ops import is_pure
from graphfix.passes.conditionals.select import only_element, path_index

Replacements = Iterator[tuple[Value, Value, bool]]  # old, new, and whether the old static shape no longer holds


def split_paths(node: Node, selector: Value, edit: Edit) -> tuple[Node, Callable[[], Replacements]]:
    """Put two copies of a conditional in a Case. Returns the one to repair, and the step that follows that."""
    graph = node.graph
    with_one, with_many = (_wrapped(node, selector, f"graphfix_{name}") for name in ("one", "many"))
    operands = [selector, *calls.operands(node)]
    attrs = {
        "Tin": _tf.AttrValue(
            list={"type": [tf.as_dtype(selector.dtype).as_datatype_enum, *node.attrs["Tin"].list.type]}
        ),
        "Tout": node.attrs["Tout"],
        "branches": _tf.AttrValue(list={"func": [{"name": copy.graph.name} for copy in (with_one, with_many)]}),
    }
    case = Node(graph, "graphfix/paths", "StatelessCase" if is_pure(node) else "Case", attrs, node.device)
    case.trace = node.trace
    for value in node.outputs:
        case.add_output(value.dtype, UNKNOWN_SHAPE, f"output:{value.index}")
    graph.add(case, [edit.emit(path_index, selector, like=node), *operands], node.controls)
    for later in node.control_users:
        graph.add_controls(later, [case])
    edit.set_input(with_one, 0, edit.emit(only_element, with_one.inputs[0], like=with_one))

    def finish() -> Replacements:
        for old, new, many in zip(node.outputs, case.outputs, with_many.graph.results):
            new.shape = old.shape.most_specific_compatible_shape(many.shape)
        shapes = [value.shape.as_proto() for value in case.outputs]
        graph.set_attr(case, "output_shapes", _tf.AttrValue(list={"shape": shapes}))
        return ((old, new, new.shape != old.shape) for old, new in zip(node.outputs, case.outputs))

    return with_many, finish


def _wrapped(node: Node, selector: Value, name: str) -> Node:
    """A copy of the conditional, alone in a new function of its selector and its operands."""
    body = node.graph.module.add_function(Graph(node.graph.module, name))
    calls.add_argument(body, selector.dtype, selector.shape)
    body.args += [calls.copy_node(argument, body) for argument in calls.bodies(node)[0].args]
    copy = calls.copy_node(node, body)
    body.set_inputs(copy, [argument.output for argument in body.args])
    body.set_inputs(body.sink, copy.outputs)
    return copy
