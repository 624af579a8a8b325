"""A rewrite reaches past pure ops, and must still wait for what they waited for: an assert, say, or a counter."""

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
    kept = set(walk(new, lambda node: node.predecessors() if node in fresh else ()))
    controls: dict[Node, None] = {}
    pending = list(dict.fromkeys(old))
    seen = set(pending)
    for value in pending:
        node = value.node
        if node not in kept and is_pure(node) and is_removable(node) and node.op not in SHAPES and not bodies(node):
            controls.update({control: None for control in node.controls if not _is_pivot(control)})
            operands = [node.inputs[value.index]] if node.op == "IdentityN" else node.inputs
            pending += [operand for operand in operands if operand not in seen]
            seen.update(operands)
    if not controls:
        return []
    waited = set(itertools.islice(walk(new, Node.predecessors), len(kept) + _SEARCHED_PER_VALUE * len(pending)))
    return [control for control in controls if control not in waited]


def _is_pivot(node: Node) -> bool:
    """Whether the edge only holds a constant in a TF1 branch or loop, which new nodes join by their own edges."""
    return node.op in MERGES or (node.op == "Identity" and node.inputs[0].op in SWITCHES)
