"""Finds constants that may have been computed from a static shape while tracing, as `tf.size` of a scalar is.

No edge leads from the value to such a constant, so it would keep its number when the value grows.
"""

import re
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from graphfix._analysis.op_kinds import BROADCASTING, REDUCTIONS
from graphfix._ir.calls import bodies
from graphfix._ir.graph import Graph, Node, Value
from graphfix._ir.ops import CALLS, IDENTITIES
from graphfix._ir.paths import walk

_GRADIENT_SCOPE = re.compile(r"(^|/)(gradient_tape|gradients)(_\d+)?/")
_FOLDING = re.compile(r"(?:^|/)(size|shape|rank|ones_like|zeros_like)(?:_\d+)*(?:/const)?$", re.IGNORECASE)
_ARITHMETIC = frozenset({"Add", "AddV2", "Sub", "Mul", "Div", "RealDiv", "DivNoNan", "FloorDiv"})
_COMPARISONS = frozenset({"Equal", "NotEqual"})
_MOST_ELEMENTS = 4096


def is_gradient(node: Node) -> bool:
    return bool(_GRADIENT_SCOPE.search(node.name))


def find_folded(graph: Graph, grown: Mapping[Value, tf.TensorShape]) -> Node | None:
    """`grown` has the former shape of each value of the graph that has grown."""
    shapes = {tuple(shape) for shape in grown.values() if shape.rank is not None}
    graphs = walk([graph], lambda outer: (body for node in outer.nodes.values() for body in bodies(node)))
    # A called function could only have seen the value as an argument, but a branch or a loop may close over it.
    called = {body for node in graph.nodes.values() if node.op in CALLS for body in bodies(node)}
    for node in (node for inner in graphs if inner not in called for node in inner.nodes.values()):
        if node.op == "Const" and not is_gradient(node) and any(_describes(node, shape) for shape in shapes):
            return node
    return next(_counts_beside_a_sum(grown), None) if shapes else None


def _describes(constant: Node, shape: tuple[int | None, ...]) -> bool:
    """Whether the constant has the name that TensorFlow gives a folded op, and the value of that op for this shape."""
    match, number = _FOLDING.search(constant.name), _number(constant)
    if match is None or number is None or constant.name.startswith("graphfix/"):
        return False
    kind = match[1].lower()
    if kind == "rank":
        return number.tolist() == len(shape) and not all(map(_lists_all_axes, constant.output.users))
    if kind == "size":
        return number.tolist() == tf.TensorShape(shape).num_elements()
    if kind == "shape":
        # `tf.reshape(x, [])` also names its operand so, in lower case.
        return match[1] == "Shape" and number.tolist() == list(shape)
    return number.shape == shape and _shape_matters(constant.output)


def _lists_all_axes(node: Node) -> bool:
    """As a full reduction does with its operand's rank. Such a reduction is given new axes when its operand grows."""
    return node.op == "Range" and all(user.op in REDUCTIONS for user in node.output.users)


def _shape_matters(filled: Value) -> bool:
    """Ones or zeros give the same whatever their shape, if they only meet larger operands or start a gradient."""
    for value in walk([filled], lambda value: [user.output for user in value.users if user.op == "Fill"]):
        for user in value.users:
            is_absorbed = user.op in BROADCASTING and any(x.shape != value.shape for x in user.inputs)
            if not (is_absorbed or is_gradient(user) or user.op == "Fill" or _takes_gradient(user)):
                return True
    return False


def _takes_gradient(node: Node) -> bool:
    return any("_grad_" in body.name or "_backward_" in body.name for body in bodies(node))


def _counts_beside_a_sum(grown: Mapping[Value, tf.TensorShape]) -> Iterator[Node]:
    """A size that went through Python, or was given a name, shows only by its use: as in `sum(hits) / 1`."""
    for value, shape in grown.items():
        counts = {1, shape.num_elements()}
        sums = [user.output for user in value.users if user.op == "Sum"]
        for total in walk(sums, lambda total: [user.output for user in total.users if _passes_on(user)]):
            uses = (user for user in total.users if user.op in _ARITHMETIC | _COMPARISONS)
            for operand in (operand for user in uses for operand in user.inputs if operand is not total):
                constant = _constant_behind(operand)
                number = None if constant is None else _number(constant)
                if constant is not None and number is not None and number.size == 1 and number.item() in counts:
                    yield constant


def _passes_on(node: Node) -> bool:
    return node.op in IDENTITIES | {"Cast"}


def _constant_behind(value: Value) -> Node | None:
    while _passes_on(value.node) or value.op == "Sum":
        value = value.node.inputs[0]
    return value.node if value.op == "Const" else None


def _number(constant: Node) -> np.ndarray | None:
    tensor = constant.attrs["value"].tensor
    size = tf.TensorShape(tensor.tensor_shape).num_elements()
    return tf.make_ndarray(tensor) if size is not None and size <= _MOST_ELEMENTS else None
