"""Decides which tables share a history, which are computed together, and which lookups share their loaded rows."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from graphfix._analysis.base import Facts
from graphfix._analysis.op_kinds import WRITES
from graphfix._analysis.variables import Order, handle_of, spread
from graphfix._ir.graph import Graph, Node
from graphfix._ir.ops import IFS
from graphfix._runtime.watch import watching
from graphfix.passes.sparse.rows.merging import ids_of, merge_place, pieces
from graphfix.passes.sparse.rows.reads import Lookup
from graphfix.passes.sparse.updates.equal_scalars import EqualScalars
from graphfix.passes.sparse.updates.idle import IdleStep
from graphfix.passes.sparse.updates.plan import Group, Method, Site, TablePlan
from graphfix.passes.sparse.updates.totals import Total

Item = TypeVar("Item")

_SEVERAL = object()


def group_tables(tables: Sequence[TablePlan], facts: Facts) -> list[Group]:
    sites = [(table, site) for table in tables for site in table.sites]
    for table, site in sites:
        shares = table.method is Method.DEFERRED and not table.is_native
        site.shared = _lookups_of_the_same_rows(table, site, facts) if shares else []
    native = [table for table in tables if table.is_native]
    readers = [lookup.gather for _, lookup in _lookups(native)] + [total.reduction for _, total in _totals(native)]
    depths = _Depths([site for _, site in sites], readers)
    for _, site in sites:
        if site.shared and not depths.can_load_at_once(site, facts):
            site.shared = []

    def group_key(table: TablePlan) -> Hashable:
        places = tuple(depths.place(site.update.writes) for site in table.sites)
        handles = [root.node.binding for root in table.roots]
        is_alone = table.method is Method.SETTLED or (table.method is Method.ONE_PASS and not table.is_native)
        if is_alone or None in places or any(x is None for x in handles):
            return table
        steps = tuple(_numbered(site.idle_step, facts) for site in table.sites if table.method is Method.DEFERRED)
        devices = frozenset(handle.device for handle in handles)
        kernels = table.is_native and (table.update.variables[table.update.table].dtype, table.keeps_totals)
        # Tables that an earlier trace deferred stay together, so that both traces use the same state.
        return table.method, kernels, table.layout, places, steps, devices, frozenset(watching(handles))

    def batch_key(site: Site) -> Hashable:
        found = site.arithmetic
        loads = depths.place(lookup.gather for lookup in site.shared)
        return (found.program, found.numbers, loads) if found.program.has_static_shapes else site

    def batches(members: list[TablePlan], index: int) -> list[list[TablePlan]]:
        return _partition(members, lambda table: batch_key(table.sites[index]))

    def group(members: list[TablePlan]) -> Group:
        found = Group(members, [batches(members, index) for index in range(len(members[0].sites))])
        if members[0].is_native:
            found.lookups = _partition(_lookups(members), lambda pair: depths.place([pair[1].gather]))
            found.totals = _partition(_totals(members), lambda pair: depths.place([pair[1].reduction]))
        return found

    return list(map(group, _partition(tables, group_key)))


def _lookups(tables: Iterable[TablePlan]) -> list[tuple[TablePlan, Lookup]]:
    return [(table, lookup) for table in tables for uses in table.reads for lookup in uses.lookups]


def _totals(tables: Iterable[TablePlan]) -> list[tuple[TablePlan, Total]]:
    return [(table, total) for table in tables for total in table.totals]


def _partition(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    parts: dict[Hashable, list[Item]] = {}
    for item in items:
        parts.setdefault(key(item), []).append(item)
    return list(parts.values())


def _numbered(step: IdleStep | None, facts: Facts) -> Hashable:
    """Equal for idle steps that are the same on every run."""
    assert step is not None

    def number(scalar: Any) -> Any:
        if isinstance(scalar, tuple):
            return tuple(map(number, scalar))
        return scalar if isinstance(scalar, (float, int, str, type(None))) else facts[EqualScalars](scalar)

    tables = (tuple(sorted(part.items(), key=lambda item: item[0])) for part in (step.matrix, step.pushes, step.floors))
    return number((*tables, step.push and step.push.damper.gain))


class _Depths:
    """For each lookup and write, how many others lie on the longest path to it.

    No path joins two of equal depth, so those can become one op without making a cycle.
    """

    def __init__(self, sites: Sequence[Site], readers: Sequence[Node]) -> None:
        owners: dict[Node, object] = {write: site for site in sites for write in site.update.writes}
        owners |= {lookup.gather: lookup for site in sites for lookup in site.shared} | {x: x for x in readers}
        self._reached: dict[Node, tuple[int, object]] = {}  # a depth, and the last owner on the paths that have it
        for graph in dict.fromkeys(node.graph for node in owners):
            for node in graph.ordered():
                earlier = [self._reached[before] for before in node.predecessors() if before in self._reached]
                depth = max((depth for depth, _ in earlier), default=0)
                last = {owner for other_depth, owner in earlier if other_depth == depth}
                if (own := owners.get(node)) is not None:
                    self._reached[node] = depth + bool(last - {own}), own
                elif last:
                    self._reached[node] = depth, last.pop() if len(last) == 1 else _SEVERAL

    def place(self, nodes: Iterable[Node]) -> tuple[Graph, int] | None:
        """The graph and depth of the nodes, if they all have the same."""
        places = {(node.graph, self._reached[node][0]) for node in nodes}
        return places.pop() if len(places) == 1 else None

    def can_load_at_once(self, site: Site, facts: Facts) -> bool:
        """Not if some ids come from rows that were looked up."""
        place = self.place(lookup.gather for lookup in site.shared)
        makers = (piece.value.node for ids in site.update.sources for piece in pieces(ids, facts))
        return place is not None and all(
            self._reached[node][0] < place[1] for node in makers if node.graph is place[0] and node in self._reached
        )


def _lookups_of_the_same_rows(table: TablePlan, site: Site, facts: Facts) -> list[Lookup]:
    """The lookups of ids that the update has too, with no write in between. They may be around its conditional."""
    merged = {piece for ids in site.update.sources for piece in pieces(ids, facts)}
    home = merge_place(merged, site.update.writes[-1], facts).graph
    writers: dict[Graph, list[Node]] = {}
    for user in (user for root in table.roots for user in spread(root, facts)[1] if user.op in WRITES):
        for node in (user, *facts.sites.enclosing(user.graph)):
            writers.setdefault(node.graph, []).append(node)
    position, own = facts[Order].position, site.update.writes
    while True:
        graph = own[0].graph
        earlier = [position(node) for node in writers[graph] if node not in own and position(node) < position(own[0])]
        if graph is home:
            break
        if earlier or (outer := facts.sites.only(graph)) is None:
            return []
        own = [outer]

    def sees_the_same_rows(lookup: Lookup) -> bool:
        first = next((node for node in own if node.op in IFS or handle_of(node) is handle_of(lookup.read)), own[0])
        return max(earlier, default=-1) < position(lookup.read) < position(first)

    lookups = (lookup for uses in table.reads for lookup in uses.lookups if lookup.read.graph is home)
    return [x for x in lookups if sees_the_same_rows(x) and merged.issuperset(pieces(ids_of(x.gather), facts))]
