"""What waits for what, within one graph."""

from collections.abc import Callable, Iterable

from graphfix._ir.graph import Node


def upstream(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all that they wait for."""
    return _closure(nodes, Node.predecessors)


def downstream(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all that waits for them."""
    return _closure(nodes, Node.successors)


def _closure(nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    pending = list(nodes)
    found = set(pending)
    for node in pending:
        fresh = set(neighbours(node)) - found
        found |= fresh
        pending.extend(fresh)
    return found
