"""What waits for what, within one graph."""

from collections.abc import Callable, Iterable, Iterator

from graphfix._ir.graph import Node


def upstream(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all that they wait for."""
    return set(walk(nodes, Node.predecessors))


def downstream(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all that waits for them."""
    return set(walk(nodes, Node.successors))


def walk(nodes: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> Iterator[Node]:
    """The nodes and all that can be reached from them, nearest first."""
    pending = list(nodes)
    seen = set(pending)
    for node in pending:
        yield node
        for other in neighbours(node):
            if other not in seen:
                seen.add(other)
                pending.append(other)
