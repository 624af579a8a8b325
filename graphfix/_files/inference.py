"""Works out the shapes that a file does not record, by importing a stripped copy of each graph. Nothing is run."""

import functools
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir.calls import bodies
from graphfix._ir.graph import ARG, Graph, Node, Value, function_names
from graphfix._ir.ops import WHILES, op_def

_MOST_CONSTANT_ELEMENTS = 512  # enough for axes, sizes and paddings


def infer_shapes(graph: Graph, versions: Any) -> None:
    """Callees must come first. If TensorFlow rejects the copy, the shapes stay unknown."""
    bare = [node for node in graph.nodes.values() if node.outputs and node.op != ARG and _unrecorded(node)]
    if not bare:
        return
    try:
        scratch, names = _import_copy(graph, versions)
    except (ValueError, TypeError, tf.errors.OpError):
        return
    for value in (value for node in bare for value in node.outputs if value in names):
        value.shape = scratch.get_tensor_by_name(names[value]).shape


def check_types_and_shapes(graph: Graph, versions: Any) -> None:
    """Raises what TensorFlow does if an op does not fit its inputs, or the shapes that the file records for it."""
    _import_copy(graph, versions, with_recorded_shapes=True)


def _import_copy(graph: Graph, versions: Any, with_recorded_shapes: bool = False) -> tuple[tf.Graph, dict[Value, str]]:
    copy = _tf.GraphDef(versions={"producer": versions.producer})
    names: dict[Value, str] = {}
    for node in graph.ordered():
        _copy_node(node, copy, names)
        if with_recorded_shapes and _can_infer(node, names):
            copy.node[-1].attr["_output_shapes"].list.shape.extend(value.shape.as_proto() for value in node.outputs)
    with tf.Graph().as_default() as scratch:
        tf.graph_util.import_graph_def(copy, name="")
    return scratch, names


def _unrecorded(node: Node) -> bool:
    return "_output_shapes" not in node.proto.attr


def _copy_node(node: Node, copy: Any, names: dict[Value, str]) -> None:
    if _can_infer(node, names):
        attrs = {key: attr for key, attr in node.attrs.items() if not key.startswith("_")}
        twin = copy.node.add(name=f"n{len(copy.node)}", op=node.op, input=[names[x] for x in node.inputs], attr=attrs)
        names.update((value, f"{twin.name}:{value.index}") for value in node.outputs)
        return
    for value in node.outputs:
        if value.dtype is None:
            continue
        handles = getattr(node.proto, "handle_data", ())
        if handles:
            op, dtype, shape = "VarHandleOp", handles[0].dtype, handles[0].shape
        else:
            op, dtype, shape = "Placeholder", value.dtype.as_datatype_enum, _stated_shape(value).as_proto()
        attrs = {"dtype": _tf.AttrValue(type=dtype), "shape": _tf.AttrValue(shape=shape)}
        names[value] = copy.node.add(name=f"n{len(copy.node)}", op=op, attr=attrs).name + ":0"


def _can_infer(node: Node, names: dict[Value, str]) -> bool:
    """An op that calls functions, reads a TF1 loop's back edge or needs a reference is stood in for."""
    definition = op_def(node.op)
    if definition is None or node.op == ARG or not node.outputs or function_names(node):
        return False
    if node.op == "Const":
        return (_stated_shape(node.output).num_elements() or 0) <= _MOST_CONSTANT_ELEMENTS
    known = {attr.name for attr in definition.attr}
    return (
        all(value in names for value in node.inputs)
        and all(key in known or key.startswith("_") for key in node.attrs)
        and not any(argument.is_ref for argument in definition.input_arg)
    )


def _stated_shape(value: Value) -> tf.TensorShape:
    node = value.node
    if node.op == "Const":
        return tf.TensorShape(node.attrs["value"].tensor.tensor_shape)
    if value.shape.rank is None:
        # Taking the gradient of a conditional leaves its output_shapes with those of the first branch alone.
        if node.op not in WHILES and (called := bodies(node)) and all(value.index < len(f.results) for f in called):
            shapes = [body.results[value.index].shape for body in called]
            return functools.reduce(tf.TensorShape.most_specific_compatible_shape, shapes)
        if bodies(node) and value.index < len(shapes := node.attr("output_shapes", [])):
            return shapes[value.index]
    return value.shape
