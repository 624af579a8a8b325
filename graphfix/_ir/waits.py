"""A rewrite reaches past pure ops, and must still wait for what they waited for: an assert, say, or a counter."""

from collections.abc import Collection, Container, Iterable

from graphfix._ir.calls import bodies
from graphfix._ir.frames import SWITCHES
from graphfix._ir.graph import Node
from graphfix._ir.ops import is_pure, is_removable
from graphfix._ir.paths import upstream

_MEASURES = frozenset({"Shape", "ShapeN", "Size", "Rank"})


def passed_over(old: Iterable[Node], new: Collection[Node], fresh: Container[Node]) -> list[Node]:
    """The control inputs of `old`, and of the pure ops behind it, that `new` does not wait for.

    Both walks end where the `fresh` nodes join the old graph, so that a small edit costs little in a large graph.
    """
    kept, pending = set(new), list(new)
    for node in pending:
        if node in fresh:
            pending += (found := set(node.predecessors()) - kept)
            kept |= found
    controls: dict[Node, None] = {}
    pending = list(old)
    for node in pending:
        if node not in kept and is_pure(node) and is_removable(node) and node.op not in _MEASURES and not bodies(node):
            kept.add(node)
            controls.update({control: None for control in node.controls if not _is_pivot(control)})
            pending += (value.node for value in node.inputs)
    waited = upstream(new) if controls else ()
    return [control for control in controls if control not in waited]


def _is_pivot(node: Node) -> bool:
    """Whether the edge only holds a constant in a TF1 branch or loop, which new nodes join by their own edges."""
    return node.op in ("Merge", "RefMerge") or (node.op == "Identity" and node.inputs[0].op in SWITCHES)
