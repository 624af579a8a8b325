"""Values, nodes, graphs and modules. Every change goes through Graph, which records how to undo it."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir.frames import Frames
from graphfix._source import Line, user_line

ARG = "_Arg"  # the op of a function's argument
SINK = "_Sink"  # the op of the one node that takes a graph's results and waits for its side effects

_BACK_EDGES = ("NextIteration", "RefNextIteration")  # of a TF1 loop

UNKNOWN_SHAPE = tf.TensorShape(None)


class Value:
    """One output of a node. `dtype` is None for the output of an op that TensorFlow does not know."""

    __slots__ = ("dtype", "index", "node", "port", "shape", "uses")

    def __init__(self, node: Node, index: int, dtype: tf.DType | None, shape: tf.TensorShape, port: str) -> None:
        self.node, self.index, self.dtype, self.shape = node, index, dtype, shape
        self.port = port  # its name inside a FunctionDef, such as "z:0"
        self.uses: dict[tuple[Node, int], None] = {}

    @property
    def op(self) -> str:
        return self.node.op

    @property
    def users(self) -> list[Node]:
        return list(dict.fromkeys(node for node, _ in self.uses))

    def __repr__(self) -> str:
        return f"<{self.node.name}:{self.index} {self.op} {self.shape}>"


class Node:
    __slots__ = (
        "attrs",
        "binding",
        "control_users",
        "controls",
        "device",
        "graph",
        "inputs",
        "name",
        "op",
        "origin",
        "outputs",
        "proto",
        "trace",
    )

    def __init__(self, graph: Graph, name: str, op: str, attrs: Mapping[str, Any] | None = None, device: str = ""):
        self.graph, self.name, self.op, self.device = graph, name, op, device
        self.attrs: dict[str, Any] = dict(attrs or {})  # AttrValue protos; shared between nodes, so never mutated
        self.inputs: list[Value] = []
        self.outputs: list[Value] = []
        self.controls: dict[Node, None] = {}
        self.control_users: dict[Node, None] = {}
        self.proto: Any = None  # the NodeDef or ArgDef it was read from, for the fields that pass through
        self.trace: Any = None  # TensorFlow's stack trace, where the graph carries one
        self.origin: Any = None  # the tf.Operation it was read from, if live
        self.binding: Any = None  # for an argument of the main graph: the eager tensor that is always passed

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def alive(self) -> bool:
        return self.graph.nodes.get(self.name) is self

    @property
    def line(self) -> Line | None:
        return user_line(self.trace)

    def add_output(self, dtype: tf.DType | None, shape: tf.TensorShape, port: str) -> Value:
        self.outputs.append(Value(self, len(self.outputs), dtype, shape, port))
        return self.outputs[-1]

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute as a Python value: a DType, a TensorShape, a str, a function's name, a list, ..."""
        proto = self.attrs.get(name)
        kind = None if proto is None else proto.WhichOneof("value")
        if proto is None or kind is None:
            return default
        if kind == "list":
            return [_decode(field.name, item) for field, items in proto.list.ListFields() for item in items]
        return _decode(kind, getattr(proto, kind))

    def predecessors(self) -> Iterator[Node]:
        return itertools.chain((value.node for value in self.inputs), self.controls)

    def predecessors_in_one_turn(self) -> Iterator[Node]:
        """Without the edges by which a TF1 loop comes round again, so that only a faulty graph has a cycle."""
        return (before for before in self.predecessors() if before.op not in _BACK_EDGES)

    def successors(self) -> Iterator[Node]:
        return itertools.chain((node for value in self.outputs for node, _ in value.uses), self.control_users)

    def __repr__(self) -> str:
        return f"<{self.name} = {self.op}({', '.join(value.node.name for value in self.inputs)})>"


def _decode(kind: str, item: Any) -> Any:
    match kind:
        case "type":
            return tf.as_dtype(item)
        case "shape":
            return tf.TensorShape(item)
        case "s":
            return item.decode(errors="replace")
        case "func":
            return item.name
    return item


class Graph:
    """The body of a function, or a whole GraphDef."""

    def __init__(self, module: Module, name: str) -> None:
        self.module, self.name = module, name
        self.nodes: dict[str, Node] = {}
        self.args: list[Node] = []
        self.sink = Node(self, "", SINK)
        self.proto: Any = None  # the FunctionDef or GraphDef it was read from
        self.origin: Any = None  # the live AtomicFunction that it equals, until it is changed
        self.implements = ""  # shared by the functions among which Grappler picks one for the device, as cuDNN's LSTM
        self.changed = False
        self.frames = Frames()
        self._suffixes: dict[str, int] = {}

    @property
    def results(self) -> list[Value]:
        return self.sink.inputs

    def fresh_name(self, hint: str) -> str:
        name = hint
        while name in self.nodes:
            self._suffixes[hint] = self._suffixes.get(hint, 0) + 1
            name = f"{hint}_{self._suffixes[hint]}"
        return name

    def ordered(self) -> list[Node]:
        """The nodes in an order in which they can run, as close to the written one as it allows.

        Those on a cycle or behind one are left out. This runs after every change, where copying the graph for
        a library's sort would take most of a rewrite's time.
        """
        nodes = list(self.nodes.values())
        position = {node: index for index, node in enumerate(nodes)}
        waiting = [len(node.inputs) + len(node.controls) for node in nodes]
        followers: list[list[int]] = []
        for node in nodes:
            users = [user for value in node.outputs for user, _ in value.uses]
            followers.append([position[user] for user in (*users, *node.control_users) if user in position])
            while node.op in _BACK_EDGES and followers[-1]:
                waiting[followers[-1].pop()] -= 1
        ready, order = [index for index, count in enumerate(waiting) if not count], []
        while ready:
            order.append(nodes[first := heapq.heappop(ready)])
            for index in followers[first]:
                waiting[index] -= 1
                if not waiting[index]:
                    heapq.heappush(ready, index)
        return order

    def assign(self, owner: Any, field: str, value: Any) -> None:
        """Set a plain field (a shape, a device, the argument list) of something in this graph, undoably."""
        old = getattr(owner, field)
        setattr(owner, field, value)
        self._record(lambda: setattr(owner, field, old))

    def add(self, node: Node, inputs: Sequence[Value] = (), controls: Iterable[Node] = ()) -> Node:
        node.name = self.fresh_name(node.name)
        self.nodes[node.name] = node
        self._record(lambda: self.nodes.pop(node.name))
        self.module.note_calls(node)
        self.module.rewired[node] = None
        self.set_inputs(node, inputs)
        self.set_controls(node, controls)
        return node

    def remove(self, node: Node) -> None:
        """Take out a node that nothing uses or waits for."""
        if any(True for _ in node.successors()):
            raise ValueError(f"{node} is still in use")
        self.set_inputs(node, ())
        self.set_controls(node, ())
        del self.nodes[node.name]
        self._record(lambda: self.nodes.__setitem__(node.name, node))
        self.module.note_calls(node)

    def set_inputs(self, node: Node, inputs: Sequence[Value]) -> None:
        if any(value.node.graph is not self for value in inputs):
            raise ValueError(f"{node} cannot take a value of another graph")
        old = node.inputs
        self.module.rewired.setdefault(node, old)
        link_inputs(node, inputs)
        self.module.loosened.update(dict.fromkeys(value.node for value in old))
        self._record(lambda: link_inputs(node, old))

    def set_input(self, node: Node, index: int, value: Value) -> None:
        """Touches one edge, as the sink or an AddN may have thousands."""
        if value.node.graph is not self:
            raise ValueError(f"{node} cannot take a value of another graph")

        def link(operand: Value) -> None:
            del node.inputs[index].uses[node, index]
            node.inputs = node.inputs.copy()  # others may hold the old list
            node.inputs[index] = operand
            operand.uses[node, index] = None

        old = node.inputs[index]
        self.module.rewired.setdefault(node, node.inputs)
        self.module.loosened[old.node] = None
        link(value)
        self._record(lambda: link(old))

    def set_controls(self, node: Node, controls: Iterable[Node]) -> None:
        old = list(node.controls)
        link_controls(node, controls)
        self._record(lambda: link_controls(node, old))

    def add_controls(self, node: Node, controls: Iterable[Node]) -> None:
        for control in controls:
            if control not in node.controls and control is not node:
                self._set_control(node, control, True)

    def remove_control(self, node: Node, control: Node) -> None:
        self._set_control(node, control, False)

    def set_attr(self, node: Node, name: str, value: Any | None) -> None:
        """Set an attribute to an AttrValue, or drop it with None."""
        attrs = {**node.attrs, name: value}
        self.assign(node, "attrs", {key: item for key, item in attrs.items() if item is not None})
        self.module.note_calls(node)

    def _set_control(self, node: Node, control: Node, present: bool) -> None:
        def apply(linked: bool) -> None:
            if linked:
                node.controls[control] = control.control_users[node] = None
            else:
                del node.controls[control], control.control_users[node]

        apply(present)
        self._record(lambda: apply(not present))

    def _record(self, undo: Callable[[], object]) -> None:
        self.module.journal.append(undo)
        if not self.changed:
            self.changed = True
            self.module.journal.append(lambda: setattr(self, "changed", False))


def link_inputs(node: Node, inputs: Sequence[Value]) -> None:
    """Wire data edges without recording the change: for readers."""
    for index, value in enumerate(node.inputs):
        del value.uses[node, index]
    node.inputs = list(inputs)
    for index, value in enumerate(node.inputs):
        value.uses[node, index] = None


def link_controls(node: Node, controls: Iterable[Node]) -> None:
    """Wire control edges without recording the change: for readers."""
    wanted = dict.fromkeys(controls)
    for control in node.controls:
        del control.control_users[node]
    node.controls = wanted
    for control in wanted:
        control.control_users[node] = None


def function_names(node: Node) -> list[str]:
    """The names of the functions in a node's attributes."""
    names = []
    for proto in node.attrs.values():
        kind = proto.WhichOneof("value")
        if kind == "func":
            names.append(proto.func.name)
        elif kind == "list":
            names.extend(function.name for function in proto.list.func)
    return names


class Module:
    """A main graph and the functions that it can reach."""

    def __init__(self) -> None:
        self.main = Graph(self, "main")
        self.functions: dict[str, Graph] = {}
        self.exported: set[str] = set()  # functions that are called by name from outside, so keep their signatures
        self.sealed: set[str] = set()  # functions whose calls must stay as they are; see `is_sealed`
        self.journal: list[Callable[[], object]] = []
        self.loosened: dict[Node, None] = {}  # nodes that lost a use, and so may be dead
        self.rewired: dict[Node, list[Value] | None] = {}  # inputs before the current edit; None for a new node
        self.mentions: dict[str, dict[Node, None]] = {}  # every node that has ever used each name as a function
        self.sketches: dict[Any, Any] = {}  # the rules' code that was traced, by what decides its ops
        self.call_changes = 0  # goes up whenever the call graph may have changed
        # Goes up when facts cannot survive an edit: a function is inlined or specialized, an op with a side effect is
        # removed, or an edit is undone.
        self.restructurings = 0

    def note_calls(self, node: Node) -> None:
        """Called when a node is read, added, removed or given an attribute."""
        names = function_names(node)
        for name in (node.op, *names):  # an op may be a function that is yet to be read
            self.mentions.setdefault(name, {})[node] = None
        if names or node.op in self.functions:
            self.call_changes += 1

    def callees(self, node: Node) -> list[Graph]:
        """The functions that a node names, and then those that Grappler may put in their place."""
        named = [self.functions[name] for name in (node.op, *function_names(node)) if name in self.functions]
        interfaces = {graph.implements for graph in named if graph.implements}
        others = self.functions.values() if interfaces else ()
        return named + [graph for graph in others if graph.implements in interfaces and graph not in named]

    def is_sealed(self, name: str) -> bool:
        """Whether a call of this function is an opaque op to the rules, which neither inline it nor look inside."""
        return name in self.sealed or (name in self.functions and bool(self.functions[name].implements))

    def graphs(self, with_implementations: bool = False) -> list[Graph]:
        """The graphs that can run, callers first.

        Implementations of one interface must stay alike, so they and their callees are normally left out.
        """
        found = dict.fromkeys([self.main, *(self.functions[name] for name in sorted(self.exported))])
        pending = list(found)
        callers: dict[Graph, dict[Node, None]] = {}
        for name in self.functions:
            for node in self.mentions.get(name, ()):
                if node.alive:
                    callers.setdefault(node.graph, {})[node] = None
        for graph in pending:
            for node in callers.get(graph, ()):
                fresh = [callee for callee in self.callees(node) if callee not in found]
                fresh = [callee for callee in fresh if with_implementations or not callee.implements]
                found.update(dict.fromkeys(fresh))
                pending.extend(dict.fromkeys(fresh))
        return pending

    def add_function(self, graph: Graph) -> Graph:
        """Register a function, under a new name if its own is taken."""
        hint, suffixes = graph.name, itertools.count(1)
        while graph.name in self.functions:
            graph.name, graph.changed = f"{hint}_graphfix{next(suffixes)}", True
        name = graph.name
        self.functions[name] = graph
        self.journal.append(lambda: self.functions.pop(name))
        return graph

    def rename_function(self, graph: Graph, name: str) -> None:
        """Once the rules are done. Its callers are left to `rename_callees`."""
        self.functions[name] = self.functions.pop(graph.name)
        graph.name = name

    def roll_back(self, mark: int) -> None:
        """Undo every change since the journal had this length."""
        while len(self.journal) > mark:
            self.journal.pop()()
        self.loosened.clear()
        self.restructurings += 1
        self.call_changes += 1


def function_attr(name: str) -> Any:
    return _tf.AttrValue(func={"name": name})
