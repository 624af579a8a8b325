"""In a step that may wait for input, the ops that load and store rows hold a mutex, and the waits fall outside it."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.variables import spread
from graphfix._engine.rules import Decline
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Graph, Module, Node
from graphfix._ir.paths import downstream, upstream, walk
from graphfix._runtime.waiting import op_may_wait
from graphfix._runtime.watch import Watch
from graphfix._source import describe


def _critical_sections(users: Sequence[Node], facts: Facts) -> list[tuple[set[Node], set[Node]]]:
    """For each graph that may wait: the nodes that hold the users or are them, and the waits that must come first."""
    nodes = (node for graph in facts.module.graphs() for node in graph.nodes.values()) if users else ()
    waits = set(walk((node for node in nodes if op_may_wait(node.op)), lambda node: facts.sites.of(node.graph)))
    inside: dict[Graph, set[Node]] = {node.graph: set() for node in waits}
    for node in walk(users if waits else (), lambda node: () if node.graph in inside else facts.sites.of(node.graph)):
        if node.graph in inside:
            inside[node.graph].add(node)
    sections = []
    for held in filter(None, inside.values()):
        before, after = waits & upstream(held), waits & downstream(held)
        # A later wait may be what ends an earlier one, as when a step sends rows away and takes a reply.
        if after and (late := next((wait for wait in before if not held <= downstream([wait])), None)):
            raise Decline(
                f"the step waits for input between a lookup and the update, {describe(facts.sites.line(late))}",
                "Take all of the step's input before it looks anything up.",
            )
        sections.append((held, before))
    return sections


def hold_mutexes(module: Module, watches: Iterable[Watch]) -> None:
    """Once all rules have run. The mutexes are taken in the order in which Python takes them, to avoid deadlock."""
    edit, facts, ordered = Edit(module.main.sink), Facts(module), sorted(watches, key=id)
    handles = {id(handle) for watch in ordered for handle in (*watch.handles, *(x.handle for x in watch.state))}
    roots = [node.output for node in facts.module.main.args if id(node.binding) in handles]

    def take() -> list[tf.Tensor]:
        locks: list[tf.Tensor] = []
        for watch in ordered:
            with tf.control_dependencies(locks[-1:]):
                locks.append(tf.raw_ops.MutexLock(mutex=watch.need_mutex()))
        return locks

    def give_back(locks: list[tf.Tensor]) -> None:
        for lock in locks:
            tf.raw_ops.ConsumeMutexLock(mutex_lock=lock)

    for held, before in _critical_sections([user for root in roots for user in spread(root, facts)[1]], facts):
        graph = next(iter(held)).graph
        locks = edit.emit(take, like=graph.sink, after=before)
        for node in held:
            graph.add_controls(node, [locks[-1].node])
        edit.emit(give_back, locks, like=graph.sink, after=held)
