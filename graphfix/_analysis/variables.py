"""Which variable an op uses, through identities, calls and loops, and in what order the uses run."""

import bisect
from collections.abc import Iterator

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.effects import GENERATOR_STEP, holds, is_variable_write
from graphfix._analysis.op_kinds import READS
from graphfix._ir import calls
from graphfix._ir.calls import bodies, operands
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import WHILES, skip
from graphfix._ir.paths import descendants, walk


def handle_of(access: Node) -> Value:
    """The handle of the variable that an op reads or writes."""
    return skip(access.inputs[0])


def handle_before_loops(value: Value) -> Value:
    """The first value of its graph that is the same handle. A loop hands its handles on as results."""
    value = skip(value)
    return handle_before_loops(value.node.inputs[value.index]) if value.op in WHILES else value


def _uses(handle: Value) -> list[tuple[Node, int]]:
    """The nodes of the handle's own graph that take it, each with the position at which it does."""
    aliases = descendants([handle], through=lambda user: user.op == "Identity")
    return [(user, index) for x in aliases for user, index in x.uses if user.op not in ("Identity", "VariableShape")]


def accesses(handle: Value) -> list[Node]:
    """The nodes of the handle's own graph that take it."""
    return list(dict.fromkeys(user for user, _ in _uses(handle)))


def outermost(handle: Value, facts: Facts) -> Value:
    """The handle as the first caller of each enclosing function passes it."""
    while (handle := skip(handle)).op == ARG and (sites := facts.sites.of(graph := handle.node.graph)):
        if graph not in calls.bodies(sites[0]):
            break
        handle = calls.operands(sites[0])[graph.args.index(handle.node)]
    return handle


def spread(handle: Value, facts: Facts, specialize: bool = False) -> tuple[list[Value], list[Node]]:
    """The handle and its aliases in the functions that it is passed to, and every other node that takes any of them."""
    users: list[Node] = []

    def inner_aliases(alias: Value) -> Iterator[Value]:
        for user, position in _uses(alias):
            graph = user.graph
            if not calls.bodies(user):
                hands_on = user is graph.sink and any(site.op in WHILES for site in facts.sites.of(graph))
                users.extend([] if hands_on else [user])  # a loop's body hands its handles on to the next round
                continue
            index = position - (len(user.inputs) - len(calls.operands(user)))
            bodies = calls.specialize(user, facts.sites) if specialize else calls.bodies(user)
            if user.op in WHILES:
                users.extend(node for node in accesses(user.outputs[index]) if node is not graph.sink)
                users.extend([] if calls.is_loop_invariant(user, index) else [user])
            yield from (body.args[index].output for body in bodies)

    return list(walk([handle], inner_aliases)), users


def all_accesses(handle: Value, facts: Facts) -> list[Node]:
    """Every node of the step that takes the variable, in any function."""
    return spread(outermost(handle, facts), facts)[1]


def is_written(handle: Value, facts: Facts) -> bool:
    return any(map(is_variable_write, all_accesses(handle, facts)))


def written_variables(node: Node, only: Graph | None = None) -> dict[Value, tf.DType]:
    """The handle and dtype of each variable that a node, or one of its functions, may write."""
    if is_variable_write(node):
        dtype = tf.int64 if GENERATOR_STEP.fullmatch(node.op) else node.attr("dtype") or node.attr("T")
        return {handle_before_loops(value): dtype for value in node.inputs if value.dtype == tf.resource}
    if not holds(node, is_variable_write):
        return {}
    return {
        handle_before_loops(operands(node)[body.args.index(handle.node)]): dtype
        for body in ([only] if only else bodies(node))
        for inner in body.nodes.values()
        for handle, dtype in written_variables(inner).items()
        if handle.op == ARG
    }


class Order:
    """An analysis: one order in which each graph can run. It is the written one, as far as the edges allow."""

    def __init__(self, facts: Facts) -> None:
        self._positions: dict[Graph, dict[Node, int]] = {}
        self._writes: dict[Value, list[int]] = {}

    def position(self, node: Node) -> int:
        if node not in self._positions.get(node.graph, ()):
            self._positions[node.graph] = {other: index for index, other in enumerate(node.graph.ordered())}
        return self._positions[node.graph][node]

    def moment_of(self, read: Node) -> tuple[Value, int]:
        """The variable, and how many writes to it come before the read. Reads of one moment give the same value."""
        handle = handle_of(read)
        if handle not in self._writes:
            writes = (node for node in accesses(handle) if node.op not in READS and node is not node.graph.sink)
            self._writes[handle] = sorted(map(self.position, writes))
        return handle, bisect.bisect(self._writes[handle], self.position(read))
