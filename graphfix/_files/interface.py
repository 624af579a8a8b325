"""Keeps the names by which a graph is fed and fetched from outside, whatever the rules do to its nodes."""

from collections import defaultdict
from collections.abc import Iterable

import tensorflow as tf

from graphfix import _tf
from graphfix._errors import GraphfixError
from graphfix._ir.graph import Graph, Node, Value, link_controls, link_inputs


def resolve(graph: Graph, name: str) -> Node | Value | None:
    """What "node", "^node" or "node:1" names. A bare name stands for the first output, if there is one."""
    node_name, colon, index = name.removeprefix("^").partition(":")
    node = graph.nodes.get(node_name)
    if node is None or name.startswith("^") or not (colon or node.outputs):
        return node
    if colon and not index.isdecimal():
        return None
    position = int(index or 0)
    if position < len(node.outputs):
        return node.outputs[position]
    return node if all(value.dtype is None for value in node.outputs) else None  # an unknown op may have more


def leaves(graph: Graph) -> list[str]:
    """The names of what nothing else uses, leaving out what lies inside a TF1 branch and so cannot be fetched."""
    found = []
    for node in graph.nodes.values():
        if not any(node.successors()) and not graph.frames.of(node) and node.op not in ("Switch", "RefSwitch"):
            outputs = node.outputs[:1] if node.op == "Merge" else node.outputs
            found += [f"{node.name}:{value.index}" for value in outputs] or [node.name]
    return found


class Interface:
    """A fetched tensor becomes a result of the graph, a target gets a waiter, and a fed tensor becomes opaque."""

    def __init__(self, graph: Graph, fetched: Iterable[str], fed: Iterable[str] = ()) -> None:
        self.graph = graph
        feeds = dict.fromkeys(item for item in map(self._resolve, fed) if isinstance(item, Value))
        named = dict.fromkeys([*map(self._resolve, fetched), *feeds])
        self._screens = [(self._screen(value), value) for value in feeds if value.op != "Placeholder" and value.dtype]
        self._tensors = [item for item in named if isinstance(item, Value)]
        self._waiters = {item: self._add("NoOp", [], [item]) for item in named if isinstance(item, Node)}
        link_inputs(graph.sink, self._tensors)
        link_controls(graph.sink, self._waiters.values())

    def _resolve(self, name: str) -> Node | Value:
        if (item := resolve(self.graph, name)) is None:
            raise GraphfixError(f"The graph has no node or tensor named {name!r}. Check the name.")
        return item

    def _add(self, op: str, inputs: list[Value], controls: list[Node]) -> Node:
        """Scaffolding, which does not count as a change."""
        node = Node(self.graph, self.graph.fresh_name("graphfix/interface"), op)
        self.graph.nodes[node.name] = node
        link_inputs(node, inputs)
        link_controls(node, controls)
        return node

    def _screen(self, value: Value) -> Node:
        users = value.users
        screen = self._add("PlaceholderWithDefault", [value], [])
        screen.add_output(value.dtype, value.shape, "output:0")
        for user in users:
            link_inputs(user, [screen.output if operand is value else operand for operand in user.inputs])
        return screen

    def restore(self) -> None:
        """Give each name to whatever now does its job, and take the scaffolding out."""
        graph = self.graph
        successors = dict(zip(self._tensors, graph.results))
        graph.set_inputs(graph.sink, ())
        graph.set_controls(graph.sink, ())
        outputs: dict[Node, dict[int, Value]] = defaultdict(dict)
        for old, new in successors.items():
            outputs[old.node][old.index] = new
        for node in dict.fromkeys([*outputs, *self._waiters]):
            waited = list(self._waiters[node].controls) if node in self._waiters else [node]
            if waited != [node] or any(new is not node.outputs[index] for index, new in outputs[node].items()):
                heir = self._heir(node, outputs[node], [other for other in waited if other is not node])
                successors.update((node.outputs[index], heir.outputs[index]) for index in outputs[node])
        for screen, fed in self._screens:
            for user, index in list(screen.output.uses):
                graph.set_input(user, index, successors[fed])
            for user in list(screen.control_users):
                graph.remove_control(user, screen)
                graph.add_controls(user, [successors[fed].node])
        for node in (*self._waiters.values(), *(screen for screen, _ in self._screens)):
            graph.remove(node)

    def _heir(self, node: Node, outputs: dict[int, Value], controls: list[Node]) -> Node:
        """A new node under the old one's name, which passes on the given outputs."""
        graph, name = self.graph, node.name
        if (holder := graph.nodes.pop(name, None)) is not None:
            holder.name = graph.fresh_name(f"graphfix/{name}")
            graph.nodes[holder.name] = holder
        filler = next(iter(outputs.values()), None)
        inputs = [outputs.get(index, filler) for index in range(max(outputs) + 1)] if filler else []
        dtypes = [
            tf.as_dtype(value.dtype or node.outputs[index].dtype).as_datatype_enum for index, value in enumerate(inputs)
        ]
        if len(inputs) > 1:
            heir = Node(graph, name, "IdentityN", {"T": _tf.AttrValue(list={"type": dtypes})}, node.device)
        elif inputs:
            heir = Node(graph, name, "Identity", {"T": _tf.AttrValue(type=dtypes[0])}, node.device)
        else:
            heir = Node(graph, name, "NoOp", device=node.device)
        for value in inputs:
            heir.add_output(value.dtype, value.shape, "")
        return graph.add(heir, inputs, controls)
