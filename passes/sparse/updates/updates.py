"""Finds updates: runs of writes to variables of one height that feed each other, row by row."""

import functools
from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.liveness import Liveness
from graphfix._analysis.op_kinds import READS, VARIABLE_SCATTERS
from graphfix._analysis.variables import Order, accesses, handle_of
from graphfix._ir.graph import Graph, Node, Value
from graphfix._ir.ops import skip
from graphfix._ir.paths import components, walk
from graphfix.passes.sparse.rows.merging import Ids, ids_of
from graphfix.passes.sparse.rows.reads import Uses, uses_of
from graphfix.passes.sparse.rows.rowwise import region
from graphfix.passes.sparse.rows.sparsity import DENSIFIERS, Rows
from graphfix.passes.sparse.updates.folded import applied_by, written_by


@dataclass
class Update:
    """Writes that can take place all at once, because nothing else looks at their variables in between."""

    rows: int
    writes: list[Node] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)  # the table-sized values that go into them, inputs first
    follows: dict[Node, Node | None] = field(default_factory=dict)  # each read, and the write whose result it sees
    variables: dict[Value, Value] = field(default_factory=dict)  # each handle, and a value with its shape and dtype
    stale: Node | None = None  # a read that other writes have overtaken

    @property
    def sources(self) -> list[Ids]:
        leaves = [value.node for value in self.values if value.op in DENSIFIERS]
        return [ids_of(node) for node in (*leaves, *self.writes) if applied_by(node) is None]

    @functools.cached_property
    def table(self) -> Value:
        """The handle of the weights: the widest variable, and among those the one that is looked up or written last."""
        written = [handle for write in self.writes for handle in written_by(write)][::-1]

        def weight(handle: Value) -> tuple[int, bool]:
            users = [user for access in accesses(handle) for user in (access, *access.successors())]
            return self.shape(handle).num_elements() or 0, any("Gather" in user.op for user in users)

        return max(filter(self.variables.__contains__, written), key=weight)

    @property
    def last_table_write(self) -> Node:
        return next(write for write in reversed(self.writes) if self.table in written_by(write))

    def dense_input(self, facts: Facts) -> Value | None:
        """A table-sized tensor that is added in and is neither a variable nor sparse, such as a tied gradient."""
        rows = facts[Rows]
        leaves = (value for value in self.values if rows.table_shaped_inputs(value.node) is None and not rows(value))
        return next((leaf for leaf in leaves if leaf.op != "ReadVariableOp" and _reaches_sum(leaf)), None)

    def shape(self, handle: Value) -> tf.TensorShape:
        return tf.TensorShape([self.rows]).concatenate(self.variables[handle].shape[1:])


def _reaches_sum(value: Value) -> bool:
    while len(value.users) == 1 and value.users[0].op == "Identity":
        value = value.users[0].output
    return any(user.op in kinds.ADDITIVE for user in value.users)


def uniform_source(value: Value) -> Value | None:
    """The one number that fills the value, as the gradient of a sum does."""
    position = {"Fill": 1, "Tile": 0, "BroadcastTo": 0}.get(value.op)
    source = None if position is None else value.node.inputs[position]
    return source if source is not None and source.shape.num_elements() == 1 else None


def outside_user(uses: Uses, inside: Container[Node], facts: Facts, ends: Container[Node] = ()) -> Node | None:
    """A node that needs the whole of a read, or of what is made from it, and is not a row-wise part of an update."""

    def users(node: Node) -> list[Node]:
        return [] if node in ends else [user for value in node.outputs for user in facts[Liveness].users(value)]

    def is_row_wise(node: Node) -> bool:
        return node in inside and (applied_by(node) is not None or bool(facts[Rows].table_shaped_inputs(node)))

    return next((node for node in walk(uses.others, users) if node not in ends and not is_row_wise(node)), None)


class Updates:
    """The updates that a sparse gradient takes part in, found once for each graph."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._found: dict[Graph, dict[Node, Update]] = {}
        self._position = facts[Order].position

    def of(self, write: Node) -> Update | None:
        return self._by_write(write.graph).get(write)

    def in_graph(self, graph: Graph) -> list[Update]:
        """In the order in which they run."""
        found = (update for write, update in self._by_write(graph).items() if write is update.writes[-1])
        return sorted(found, key=lambda update: self._position(update.writes[-1]))

    def _by_write(self, graph: Graph) -> dict[Node, Update]:
        if graph not in self._found:
            self._found[graph] = {write: update for update in self._find(graph) for write in update.writes}
        return self._found[graph]

    def _find(self, graph: Graph) -> list[Update]:
        sources = [node for node in graph.nodes.values() if node.op in DENSIFIERS or node.op in VARIABLE_SCATTERS]
        if not sources:
            return []
        rows = self.facts[Rows]
        scatters = any(node.op in VARIABLE_SCATTERS for node in sources)  # these do not show the length of their table
        lengths = {height.rows for node in sources if node.outputs and (height := rows.height(node.output))}
        regions: dict[Node, list[Value]] = {}
        related: dict[Value, set[Value]] = defaultdict(set)
        for node in graph.nodes.values():
            applied = applied_by(node)
            if applied and (height := rows.height(applied)) and (scatters or height.rows in lengths):
                regions[node] = region([applied], self.facts)
                reads = [value.node for value in regions[node] if value.op == "ReadVariableOp"]
                for handle in (*written_by(node), *map(handle_of, reads)):
                    related[handle_of(node)].add(handle)
                    related[handle].add(handle_of(node))
        updates = []
        for group in components(related):
            touching = [access for handle in group for access in accesses(handle) if access is not graph.sink]
            values = {value for access in touching for value in regions.get(access, ())}
            if any(access.op in VARIABLE_SCATTERS for access in touching) or any(
                value.op in DENSIFIERS for value in values
            ):
                updates += self._split(sorted(set(touching), key=self._position), group, regions, values)
        return [update for update in updates if update.sources]

    def _split(
        self, touching: list[Node], group: set[Value], regions: dict[Node, list[Value]], values: set[Value]
    ) -> list[Update]:
        """Cut the accesses to a group of variables wherever something looks at one that was just written."""
        runs: list[list[Node]] = [[]]
        last_write: dict[Value, Node] = {}
        before: dict[tuple[Node, Value], Node | None] = {}  # the last write to each variable that an access takes
        inside = {value.node for value in values} | regions.keys()
        for access in touching:
            handles = [handle for handle in map(skip, access.inputs) if handle in group]
            before |= {(access, handle): last_write.get(handle) for handle in handles}
            if access in regions or access.op in VARIABLE_SCATTERS:
                runs[-1].append(access)
            elif access.op == "ReadVariableOp" and self._stays_inside(access, inside):
                continue
            elif access.op not in READS or last_write.get(handles[0]) in runs[-1]:
                runs.append([])
            if access.op not in READS:
                last_write.update(dict.fromkeys(handles, access))
        return [self._describe(run, before, touching) for run in runs if any(write in regions for write in run)]

    def _stays_inside(self, read: Node, inside: set[Node]) -> bool:
        uses = uses_of(read, self.facts)
        return not uses.lookups and outside_user(uses, inside, self.facts) is None

    def _describe(
        self, writes: list[Node], before: dict[tuple[Node, Value], Node | None], touching: list[Node]
    ) -> Update:
        applied = {write: value for write in writes if (value := applied_by(write))}
        height = self.facts[Rows].height(next(iter(applied.values())))
        assert height is not None
        update = Update(height.rows, writes, region(applied.values(), self.facts))
        reads = [value.node for value in update.values if value.op == "ReadVariableOp"]
        samples = [(handle_of(read), read.output) for read in reads]
        samples += [(handle, value) for write, value in applied.items() for handle in written_by(write)]
        scattered = {handle_of(write) for write in writes if write not in applied}  # a scatter shows no shape
        others = (node for node in touching if node.op == "ReadVariableOp")
        samples += [(handle_of(read), read.output) for read in others if handle_of(read) in scattered]
        # The variables are numbered as they are first written, which is the same for a folded update and a plain one.
        first_writes = {handle: write for write in reversed(writes) for handle in written_by(write)}
        in_order, known = [handle for write in writes for handle in written_by(write)], dict(reversed(samples))
        update.variables = {handle: known[handle] for handle in (*in_order, *dict(samples)) if handle in known}
        for read in reads:
            handle = handle_of(read)
            seen, first = before[read, handle], first_writes.get(handle)
            later = [n for n in accesses(handle) if n in touching and n.op not in READS and n not in writes]
            overtaken = any(self._position(read) < self._position(n) < self._position(writes[-1]) for n in later)
            if seen not in writes and (overtaken or (first is not None and before[first, handle] is not seen)):
                update.stale = read
            update.follows[read] = seen if seen in writes else None
        return update
