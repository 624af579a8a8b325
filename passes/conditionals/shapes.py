"""Puts static shapes right after a value has grown, as far as the ops that follow can be shown to allow it."""

import functools

import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.op_kinds import BROADCASTING, REDUCTIONS
from graphfix._ir import calls
from graphfix._ir.edit import Edit, replay
from graphfix._ir.graph import UNKNOWN_SHAPE, Graph, Node, Value
from graphfix._ir.ops import CASES, IDENTITIES, IFS, WHILES
from graphfix.passes.conditionals.folded import find_folded, is_gradient


class ShapeAssumed(Exception):
    """A node was built for the old shape, and what it should do with the new one is not known."""

    def __init__(self, node: Node) -> None:
        super().__init__(node.op)
        self.node = node


def replace_and_reshape(edit: Edit, old: Value, new: Value) -> None:
    """Like `edit.replace`, for a new value whose shape the old static shape rules out. Raises ShapeAssumed."""
    before = old.shape
    old.node.graph.assign(old, "shape", UNKNOWN_SHAPE)
    edit.replace(old, new)
    _spread(edit, new.node.graph, {new: before})


def _spread(edit: Edit, graph: Graph, grown: dict[Value, tf.TensorShape]) -> None:
    """`grown` has the former shape of each value that changed. A change to the results goes on to the callers."""
    for node in graph.ordered():
        if any(value in grown for value in node.inputs):
            grown |= _update(edit, node, grown)
    if (constant := find_folded(graph, grown)) is not None:
        raise ShapeAssumed(constant)
    if any(value in grown for value in graph.results):
        for site in calls.CallSites(graph.module).of(graph):
            if site.op in WHILES or graph not in calls.bodies(site):
                raise ShapeAssumed(site)
            _spread(edit, site.graph, _assign(site, _result_shapes(site)))


def _update(edit: Edit, node: Node, grown: dict[Value, tf.TensorShape]) -> dict[Value, tf.TensorShape]:
    if is_gradient(node) or node.op in WHILES:  # a gradient has the old shapes built in
        raise ShapeAssumed(node)
    if calls.bodies(node):
        for body in dict.fromkeys(calls.specialize(node)):
            pairs = [(arg, value) for arg, value in zip(body.args, calls.operands(node)) if value in grown]
            _spread(edit, body, {key: old for arg, value in pairs for key, old in _assign(arg, [value.shape]).items()})
        return {}
    same_ranks = all(value.shape.rank == grown[value].rank for value in node.inputs if value in grown)
    if node.op in REDUCTIONS and not same_ranks:
        _reduce_everything(edit, node, grown)
        return {}
    if not (same_ranks or _is_elementwise(node)):
        raise ShapeAssumed(node)
    return _assign(node, _inferred(edit, node))


def _is_elementwise(node: Node) -> bool:
    if node.op == "SelectV2":  # a predicate of lower rank may have been meant for the leading axes
        rank = node.inputs[0].shape.rank
        return not rank or all((value.shape.rank or 0) <= rank for value in node.inputs)
    return node.op in (BROADCASTING | IDENTITIES | {"IdentityN", "Squeeze"}) - {"AddN"}


def _reduce_everything(edit: Edit, node: Node, grown: dict[Value, tf.TensorShape]) -> None:
    """The reduction of what was a scalar was traced with no axes, and can only have meant all of them."""
    value = node.inputs[0]
    if value not in grown or grown[value].rank != 0 or node.attr("keep_dims"):
        raise ShapeAssumed(node)
    axes = edit.emit(lambda x: tf.cast(tf.range(tf.rank(x)), node.inputs[1].dtype), value, like=node)
    edit.set_input(node, 1, axes)


def _inferred(edit: Edit, node: Node) -> list[tf.TensorShape]:
    shapes: list[tf.TensorShape] = []
    try:
        edit.emit(lambda *inputs: shapes.extend(x.shape for x in replay(node, inputs)), *node.inputs, like=node)
    except ValueError:
        raise ShapeAssumed(node) from None
    return shapes


def _result_shapes(node: Node) -> list[tf.TensorShape]:
    columns = zip(*([value.shape for value in body.results] for body in calls.bodies(node)))
    return [functools.reduce(tf.TensorShape.most_specific_compatible_shape, column) for column in columns]


def _assign(node: Node, shapes: list[tf.TensorShape]) -> dict[Value, tf.TensorShape]:
    """Give the outputs these shapes. Returns the former shapes that no longer hold."""
    pairs = zip(node.outputs, shapes)
    stale = {value: value.shape for value, shape in pairs if not shape.is_subtype_of(value.shape)}
    for value in stale:
        node.graph.assign(value, "shape", shapes[value.index])
    if stale and node.op in IFS | CASES:
        protos = [value.shape.as_proto() for value in node.outputs]
        node.graph.set_attr(node, "output_shapes", _tf.AttrValue(list={"shape": protos}))
    return stale
