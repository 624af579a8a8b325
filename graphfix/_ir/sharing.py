"""Finds an existing node that computes what a new one would."""

from collections.abc import Container

from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import cluster_of, is_pure, operation_key


def existing_equal(node: Node, excluded: Container[Node]) -> Node | None:
    """Looks only among the users of the node's own inputs, so it works in the middle of an edit."""
    anchor = next((value for value in node.inputs if value.op != "Const"), None)
    if anchor is None or node.controls or not is_pure(node):
        return None
    for other in anchor.users:
        same_op = other.op == node.op and other.device == node.device and len(other.inputs) == len(node.inputs)
        usable = same_op and other not in excluded and not other.controls
        if usable and _do_the_same(other, node) and all(map(_are_equal, node.inputs, other.inputs)):
            return other
    return None


def _do_the_same(a: Node, b: Node) -> bool:
    return operation_key(a) == operation_key(b) and cluster_of(a) == cluster_of(b)


def _are_equal(a: Value, b: Value) -> bool:
    return a is b or (a.op == b.op == "Const" and not b.node.controls and _do_the_same(a.node, b.node))
