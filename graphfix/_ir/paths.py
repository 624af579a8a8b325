"""The graph walks that rules and analyses share. Each visits an item once, and none uses Python recursion."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import TypeVar

from graphfix._ir.graph import Node, Value

Item = TypeVar("Item", bound=Hashable)

REACH = 256  # how many items a bounded walk may visit, so that one walk for each node takes linear time


class RanOut(Exception):
    """A bounded walk had more to visit, so its answer is unknown. The driver takes this as a decline."""


def bounded(items: Iterable[Item], reach: int = REACH) -> Iterator[Item]:
    """The items of a walk, up to its reach. Asking for more raises RanOut, so "not found" means "not there"."""
    for count, item in enumerate(items):
        if count == reach:
            raise RanOut
        yield item


def within_reach(items: Iterable[Item], reach: int = REACH) -> list[Item]:
    """The nearest items of a search for things to repair. Whatever lies beyond them is left as it is."""
    found = []
    with contextlib.suppress(RanOut):
        for item in bounded(items, reach):
            found.append(item)
    return found


def may_find(test: Callable[[Item], object], items: Iterable[Item]) -> bool:
    """False only if the whole walk lies within reach, and none of its items passes the test."""
    try:
        return any(map(test, bounded(items)))
    except RanOut:
        return True


def finds(test: Callable[[Item], object], items: Iterable[Item]) -> bool:
    """True only if an item within reach passes the test. It serves where a miss changes nothing in the graph."""
    try:
        return any(map(test, bounded(items)))
    except RanOut:
        return False


def walk(start: Iterable[Item], neighbours: Callable[[Item], Iterable[Item]]) -> Iterator[Item]:
    """The start items and all that can be reached from them, nearest first. Lazy, so a caller may stop early."""
    pending = list(dict.fromkeys(start))
    seen = set(pending)
    for item in pending:
        yield item
        for other in neighbours(item):
            if other not in seen:
                seen.add(other)
                pending.append(other)


def postorder(start: Iterable[Item], operands: Callable[[Item], Iterable[Item]]) -> list[Item]:
    """What `walk` would find, with each item after its operands: an order in which they can be computed."""
    order: list[Item] = []
    seen: set[Item] = set()
    path: list[Item] = []
    unvisited = [iter(start)]
    while unvisited:
        item = next((item for item in unvisited[-1] if item not in seen), None)
        if item is None:
            unvisited.pop()
            order += path[-1:]
            del path[-1:]
        else:
            seen.add(item)
            path.append(item)
            unvisited.append(iter(operands(item)))
    return order


def components(neighbours: Mapping[Item, Iterable[Item]]) -> Iterator[set[Item]]:
    """The groups of items that are joined, in a graph whose edges are given both ways."""
    seen: set[Item] = set()
    for item in neighbours:
        if item not in seen:
            seen |= (group := set(walk([item], neighbours.__getitem__)))
            yield group


def upstream(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all that must run before them, by data or control edges."""
    return set(walk(nodes, Node.predecessors))


def downstream(nodes: Iterable[Node]) -> set[Node]:
    """The nodes, and all that must run after them, by data or control edges."""
    return set(walk(nodes, Node.successors))


def ancestors(values: Iterable[Value], through: Callable[[Node], object] = lambda _: True) -> Iterator[Value]:
    """The values and what they are computed from. The walk passes only the nodes that `through` accepts."""
    return walk(values, lambda value: value.node.inputs if through(value.node) else ())


def descendants(values: Iterable[Value], through: Callable[[Node], object] = lambda _: True) -> Iterator[Value]:
    """The values and what is computed from them. The walk passes only the nodes that `through` accepts."""
    return walk(values, lambda value: (output for user in value.users if through(user) for output in user.outputs))
