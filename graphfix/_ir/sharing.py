"""Finds an existing node that computes what a new one would."""

from collections.abc import Container
from typing import Any

from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import is_pure


def twin_of(node: Node, excluded: Container[Node]) -> Node | None:
    anchor = next((value for value in node.inputs if value.op != "Const"), None)
    if anchor is None or node.controls or not is_pure(node):
        return None
    for other in anchor.users:
        same_op = other.op == node.op and other.device == node.device and len(other.inputs) == len(node.inputs)
        usable = same_op and other not in excluded and not other.controls
        if usable and _attrs(other) == _attrs(node) and all(map(_same, node.inputs, other.inputs)):
            return other
    return None


def _attrs(node: Node) -> dict[str, Any]:
    return {name: attr for name, attr in node.attrs.items() if name != "_class"}


def _same(a: Value, b: Value) -> bool:
    return a is b or (a.op == b.op == "Const" and not b.node.controls and _attrs(a.node) == _attrs(b.node))
