"""Keeps control dependencies, such as an assert or a counter, when a rewrite bypasses the pure ops that held them."""

import itertools
from collections.abc import Collection, Container, Iterable

from graphfix._ir.calls import bodies
from graphfix._ir.frames import MERGES, SWITCHES
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import SHAPES, is_pure, is_removable
from graphfix._ir.paths import walk

_SEARCHED_PER_VALUE = 16  # a wait that lies farther back is added again, which does no harm


def passed_over(old: Iterable[Value], new: Collection[Node], fresh: Container[Node]) -> list[Node]:
    """The control inputs of the pure ops that make `old`, less those that `new` is seen to wait for.

    The walk ends where the `fresh` nodes join the old graph, so that a small edit costs little in a large graph.
    """
    old = [value for value in old if is_pure(value.node)]
    if not old:
        return []
    kept = set(walk(new, lambda node: node.predecessors() if node in fresh else ()))

    def is_passed(node: Node) -> bool:
        return node not in kept and is_pure(node) and is_removable(node) and node.op not in SHAPES and not bodies(node)

    def operands(value: Value) -> list[Value]:
        inputs = value.node.inputs if is_passed(value.node) else []
        return inputs[value.index : value.index + 1] if value.op == "IdentityN" else inputs

    passed = [value.node for value in walk(old, operands)]
    controls = {control: None for node in passed if node.controls and is_passed(node) for control in node.controls}
    controls = {control: None for control in controls if not _is_pivot(control)}
    if not controls:
        return []
    waited = set(itertools.islice(walk(new, Node.predecessors), len(kept) + _SEARCHED_PER_VALUE * len(passed)))
    return [control for control in controls if control not in waited]


def _is_pivot(node: Node) -> bool:
    """Whether the edge only holds a constant in a TF1 branch or loop, which new nodes join by their own edges."""
    return node.op in MERGES or (node.op == "Identity" and node.inputs[0].op in SWITCHES)
