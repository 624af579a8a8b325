"""What a rule changes a graph with. Rules write plain TensorFlow; names, devices and edges are done here."""

import itertools
import math
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir import calls
from graphfix._ir.controls import passed_over
from graphfix._ir.frames import SWITCHES
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.live import add_live_functions, rename_callees
from graphfix._ir.ops import cluster_of, is_pure, is_removable
from graphfix._ir.paths import downstream, upstream
from graphfix._ir.protos import read_node
from graphfix._ir.sharing import existing_equal
from graphfix._ir.sketch import Sketch, signature
from graphfix._tf import private

_FEW_EDGES = 8
_SCOPE = "graphfix/"
LASTING = "stays_"  # a name scope that starts so says something of its ops that holds for their copies too
_LASTING_SCOPES = re.compile(rf"(?<=/){LASTING}[a-z]+")


class OverBudget(Exception):
    """A rule has added more nodes than the driver allows it."""


class Edit:
    """Changes made on behalf of one node, the anchor. The driver undoes them all unless the rule reports a repair."""

    def __init__(self, anchor: Node, allowance: float = math.inf) -> None:
        self.anchor, self.allowance = anchor, allowance
        self.emitted = self.inlined = 0  # counts of nodes. Only those that are emitted count against the allowance.
        self.module = anchor.graph.module
        self._batches: dict[Node, int] = {}  # new nodes, and the call of emit that made each
        self._tracing: list[Sketch] = []

    @property
    def created(self) -> list[Node]:
        return self.created_since(0)

    @property
    def mark(self) -> int:
        return len(self._batches)

    def created_since(self, mark: int) -> list[Node]:
        newest_first = itertools.islice(reversed(self._batches), len(self._batches) - mark)
        return [node for node in newest_first if node.alive][::-1]

    def emit(
        self,
        build: Callable[..., Any],
        *args: Any,
        like: Node | None = None,
        after: Iterable[Node] = (),
        in_place_of: Sequence[Node] = (),
        share: bool = False,
    ) -> Any:
        """Trace `build` with a tensor for each Value in `args`, add its ops to the graph, and return its Values.

        The ops take the graph, device and source line of `like` (by default the anchor), and values of outer graphs
        are passed in. Ops with state are ordered as in a tf.function, run `after` the given nodes, and stand in the
        order of side effects `in_place_of` the given ones, which the rule goes on to remove or replace.
        With `share`, what the graph already computes is used again.
        """
        like = like or (in_place_of[0] if in_place_of else self.anchor)
        sketch = self._sketch(build, args)
        scratch = sketch.graph
        values = {tensor.op.name: calls.carry_in(value, like.graph) for value, tensor in sketch.stand_ins.items()}
        for external, internal in scratch.captures:
            if internal.op.type == "Placeholder":
                values[internal.op.name] = calls.carry_in(self._bind(external), like.graph)
        nodes = self._splice(scratch, values, like)
        if share:
            self._share(nodes)
        effects = [node for node in nodes.values() if not is_pure(node)]
        self._order(effects, [*after, *self._guards(in_place_of, effects)], in_place_of)

        def resolve(item: Any) -> Any:
            if not isinstance(item, tf.Tensor):
                return item
            return values.get(item.op.name) or nodes[item.op.name].outputs[item.value_index]

        return tf.nest.map_structure(resolve, sketch.result)

    def tensor(self, value: Value) -> tf.Tensor:
        """Inside `build`: the tensor that stands for a value."""
        return self._tracing[-1].tensor(value)

    def finish_once(self, rest: Callable[..., Any], *args: Any) -> Any:
        """Inside `build`, as what it returns: `rest(*args)`, which must depend on nothing but its arguments.

        If an earlier `build` came here with the same ops and arguments, its sketch serves, and `rest` is not traced.
        """
        sketch = self._tracing[-1]
        sketch.key = sketch.fingerprint(rest, args)
        return None if sketch.key in self.module.sketches else rest(*args)

    def replay_path(self, path: Sequence[Value], start: tf.Tensor) -> tf.Tensor:
        """Inside `build`: what the last value of a path would be, were its first `start`."""
        for before, value in itertools.pairwise(path):
            start = replay(value.node, [start if x is before else self.tensor(x) for x in value.node.inputs])[0]
        return start

    def replace(self, old: Value, new: Value) -> None:
        """Send the users of `old` to `new`, except those that were emitted together with `new`."""
        graph, batch = old.node.graph, self._batches.get(new.node)
        if old is new:
            return
        if old.dtype is not None and new.dtype is not None and old.dtype.base_dtype != new.dtype.base_dtype:
            raise TypeError(f"{new} ({new.dtype.name}) cannot replace {old} ({old.dtype.name})")
        uses = [(user, index) for user, index in old.uses if batch is None or self._batches.get(user) != batch]
        new = self._waiting_as(old, new, old.node.controls if is_pure(old.node) else ())
        if new.node in self._batches and new.shape.is_compatible_with(old.shape):
            new.shape = new.shape.merge_with(old.shape)
        for user, index in uses:
            graph.set_input(user, index, new)
        self.module.loosened[old.node] = None

    def set_input(self, node: Node, index: int, value: Value) -> None:
        node.graph.set_input(node, index, self._waiting_as(node.inputs[index], value))

    def remove(self, node: Node) -> None:
        """Delete a node whose outputs are unused. What waited for it waits for what it waited for."""
        graph = node.graph
        earlier = [before for before in dict.fromkeys(node.predecessors()) if before.op != ARG]
        for user in list(node.control_users):
            graph.remove_control(user, node)
            graph.add_controls(user, earlier)
        graph.remove(node)
        self.module.restructurings += not is_removable(node)

    def inline(self, node: Node, body: Graph | None = None, operands: Sequence[Value] | None = None) -> list[Value]:
        """Copy a function of the node beside it, in the node's place among side effects, and return its results."""
        body = body or calls.bodies(node)[0]
        graph = node.graph
        copies = calls.copy_body(body, graph, calls.operands(node) if operands is None else operands, f"{node.name}/")
        sink = copies.pop(body.sink)
        self.module.restructurings += 1
        self.inlined += len(copies)
        batch = len(self._batches)
        for copy in copies.values():
            self._batches[copy] = batch
            copy.device = copy.device or node.device
            copy.attrs = cluster_of(node) | copy.attrs
            self.module.loosened[copy] = None
        effects = [copy for copy in copies.values() if not is_pure(copy)]
        self._order(effects, (), [node])
        self._join_frame(copies.values(), node)
        if self._runs_on_demand(graph) and sink.controls:
            return [self._after(value, sink.controls, node) for value in sink.inputs]
        return sink.inputs

    def inline_call(self, call: Node) -> None:
        for old, new in zip(call.outputs, self.inline(call)):
            self.replace(old, new)
        self.remove(call)

    def sweep(self) -> None:
        """Delete the nodes that the changes so far have left unused."""
        loosened = self.module.loosened
        loosened.update(dict.fromkeys(self.created))
        while loosened:
            node, _ = loosened.popitem()
            if node.alive and is_removable(node) and not any(value.uses for value in node.outputs):
                self.remove(node)

    def _waiting_as(self, old: Value, new: Value, also: Iterable[Node] = ()) -> Value:
        """`new`, once all has run that a user of `old` waited for."""
        controls = [*also, *passed_over([old], [new.node], self._batches)]
        if controls and new.node not in self._batches:
            new = self.emit(tf.identity, new, like=old.node)
        old.node.graph.add_controls(new.node, controls)
        return new

    def _guards(self, replaced: Sequence[Node], effects: list[Node]) -> list[Node]:
        """What the operands of the replaced nodes waited for, unless it ran among them."""
        if not effects:
            return []
        controls = passed_over((value for node in replaced for value in node.inputs), effects, self._batches)
        among = downstream(replaced) if controls else ()
        return [control for control in controls if control not in among]

    def _sketch(self, build: Callable[..., Any], args: Sequence[Any]) -> Sketch:
        """A large graph needs the same small repair in many places, so each is traced once."""
        key = signature(build, args)
        if (sketch := self.module.sketches.get(key)) is not None:
            sketch.reuse(args)
            return sketch
        self._tracing.append(sketch := Sketch())
        try:
            sketch.trace(build, args)
        finally:
            self._tracing.pop()
        if (key := sketch.key or key) is None:
            return sketch
        first = self.module.sketches.setdefault(key, sketch)
        first.stand_ins = {x: first.graph.get_tensor_by_name(own.name) for x, own in sketch.stand_ins.items()}
        return first

    def _bind(self, tensor: tf.Tensor) -> Value:
        """The argument of the main graph through which an eager tensor, such as a variable's handle, arrives."""
        main = self.module.main
        for node in main.args:
            if node.binding is tensor:
                return node.output
        if main.origin is None:
            raise ValueError("only a traced function can capture a tensor")
        value = calls.add_argument(main, tensor.dtype, tensor.shape)
        value.node.binding = tensor
        return value

    def _splice(self, scratch: Any, values: dict[str, Value], like: Node) -> dict[str, Node]:
        graph, batch = like.graph, len(self._batches)
        renamed = add_live_functions(self.module, private.functions(scratch).values())
        nodes: dict[str, Node] = {}
        operations = [operation for operation in scratch.get_operations() if operation.name not in values]
        self.emitted += len(operations)
        if self.emitted > self.allowance:
            raise OverBudget
        for operation in operations:
            node = read_node(graph, operation.node_def, {})
            node.name, node.trace = _SCOPE + operation.name, like.trace
            node.device = node.device or like.device
            node.attrs.pop("_class", None)
            node.attrs.update(placement_of(like))
            for value, tensor in zip(node.outputs, operation.outputs):
                value.shape = tensor.shape
            nodes[operation.name] = graph.add(node)
            self._batches[node] = batch
            rename_callees(node, renamed)
        for operation in operations:
            node = nodes[operation.name]
            inputs = [values.get(t.op.name) or nodes[t.op.name].outputs[t.value_index] for t in operation.inputs]
            graph.set_inputs(node, inputs)
            graph.set_controls(node, [nodes.get(c.name) or values[c.name].node for c in operation.control_inputs])
        self._join_frame(nodes.values(), like)
        return nodes

    def _share(self, nodes: dict[str, Node]) -> None:
        excluded = set(nodes.values())  # those that are yet to come, and those that were dropped
        for name, node in nodes.items():
            if (existing := existing_equal(node, excluded)) is None:
                excluded.remove(node)
            else:
                for own, other in zip(node.outputs, existing.outputs):
                    for user, index in list(own.uses):
                        node.graph.set_input(user, index, other)
                nodes[name] = existing

    def _join_frame(self, nodes: Collection[Node], like: Node) -> None:
        """Put new nodes in the TF1 branch or loop that `like` is in."""
        graph, pivot = like.graph, like.graph.frames.pivot(like)
        if pivot is None:
            return
        for node in nodes:
            graph.frames.join(node, like)
        if pivot.op in SWITCHES:  # a control edge cannot name one side of a Switch
            passers = (user.output for user in pivot.users if user.op == "Identity" and user not in nodes)
            pivot = next(passers, None) or self._after(pivot, (), like)
        for node in nodes:
            if not node.inputs:
                graph.add_controls(node, [pivot.node])

    def _after(self, value: Value, controls: Iterable[Node], like: Node) -> Value:
        """The value again, once the given nodes have run."""
        attrs = {"T": _tf.AttrValue(type=tf.as_dtype(value.dtype).as_datatype_enum)}
        node = Node(like.graph, f"{_SCOPE}Identity", "Identity", attrs | placement_of(like), like.device)
        node.add_output(value.dtype, value.shape, "output:0")
        like.graph.frames.join(node, like)
        return like.graph.add(node, [value], controls).output

    def _barrier(self, controls: Iterable[Node], like: Node) -> Node:
        node = Node(like.graph, "graphfix/NoOp", "NoOp", cluster_of(like), like.device)
        like.graph.frames.join(node, like)
        self._batches[node] = self._batches[like]
        return like.graph.add(node, (), controls)

    def _runs_on_demand(self, graph: Graph) -> bool:
        """A GraphDef runs only what a fetch needs, where a function also runs what its sink waits for."""
        return graph is self.module.main and not (graph.args or graph.origin)

    def _order(self, effects: list[Node], after: Iterable[Node], in_place_of: Sequence[Node]) -> None:
        replaced = set(in_place_of)
        earlier = [*after, *(control for node in in_place_of for control in node.controls if control not in replaced)]
        later = [user for node in in_place_of for user in node.control_users if user not in replaced]
        if len(replaced) > 1 and effects:  # they become one step, so what ran between them and feeds it goes first
            feeding = upstream([*effects, *earlier])
            later = [user for user in dict.fromkeys(later) if user not in feeding]
        last = effects
        if len(effects) > _FEW_EDGES:  # an edge for each pair would be quadratic
            earlier = [self._barrier(earlier, effects[0])] if len(earlier) > 1 else earlier
            last = [self._barrier(effects, effects[0])] if len(later) > 1 else effects
        for user in later:
            user.graph.add_controls(user, last)
        for effect in effects:
            graph = effect.graph
            graph.add_controls(effect, earlier)
            if not is_removable(effect) and not self._runs_on_demand(graph):
                graph.add_controls(graph.sink, [effect])


def is_emitted(node: Node) -> bool:
    """Whether a repair added the node."""
    return _SCOPE in node.name


def placement_of(node: Node) -> dict[str, Any]:
    """The attributes that keep a new node with this one: colocated, and in the same cluster."""
    return cluster_of(node) | {key: node.attrs[key] for key in ("_class",) if key in node.attrs}


def replay(node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Inside `build`: the node's own op, on other inputs."""
    attrs = {name: attr for name, attr in node.attrs.items() if not name.startswith("_")}
    dtypes = [value.dtype for value in node.outputs]
    name = "/".join([*dict.fromkeys(_LASTING_SCOPES.findall(node.name)), node.op])
    create = private.create_op(tf.compat.v1.get_default_graph())
    return list(create(node.op, [tf.convert_to_tensor(x) for x in inputs], dtypes, name=name, attrs=attrs).outputs)
