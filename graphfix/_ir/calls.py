"""How values cross into and out of calls, conditionals and loops."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir.graph import ARG, Graph, Module, Node, Value, function_attr
from graphfix._ir.live import rename_callees
from graphfix._ir.ops import CALLS, CASES, IFS, WHILES
from graphfix._ir.paths import walk
from graphfix._source import Line

FOLDED = "_graphfix_folded"  # an attribute of an op that a shim wrote in place of several
FOR_EACH = "_graphfix_for_each"  # of a folded call for a group of tables: the function that it applies to each


def is_folded_call(node: Node) -> bool:
    """Such a call updates variables. It is an opaque op to all rules but the one that it was written for."""
    return FOLDED in node.attrs and node.op in CALLS


def call_attrs(function: str, operands: Iterable[Value | tf.Tensor]) -> dict[str, Any]:
    """For a call that has no results."""
    return {"f": function_attr(function), "Tin": type_list(operands), "Tout": type_list([])}


def type_list(values: Iterable[Value | tf.Tensor]) -> Any:
    return _tf.AttrValue(list={"type": [value.dtype.as_datatype_enum for value in values if value.dtype is not None]})


def bodies(node: Node) -> list[Graph]:
    """The functions of a call, If (then, else), Case or While (cond, body); none for any other op."""
    if node.op in CALLS and FOLDED not in node.attrs:
        names = [node.attr("f")]
    elif node.op in IFS:
        names = [node.attr("then_branch"), node.attr("else_branch")]
    elif node.op in CASES:
        names = node.attr("branches", [])
    elif node.op in WHILES:
        names = [node.attr("cond"), node.attr("body")]
    else:
        return []
    functions = node.graph.module.functions
    found = [functions[name] for name in names if name in functions and not node.graph.module.is_sealed(name)]
    fits = len(found) == len(names) and all(len(body.args) == len(operands(node)) for body in found)
    return found if fits else []


def operands(node: Node) -> list[Value]:
    """The inputs that become the arguments of the node's functions."""
    return node.inputs[1:] if node.op in IFS or node.op in CASES else node.inputs


def is_compiled(node: Node) -> bool:
    """Whether a call runs under XLA."""
    return node.op in CALLS and (bool(node.attr("_XlaMustCompile")) or any(map(must_compile, bodies(node))))


def is_clustered(node: Node) -> bool:
    """Whether a node belongs to a TPU computation or to one of `xla.compile`, and is not sent to the host from it."""
    is_member = any(name in node.attrs for name in ("_tpu_replicate", "_replication_info", "_xla_compile_id"))
    return is_member and "_xla_outside_compilation" not in node.attrs


def must_compile(graph: Graph) -> bool:
    attrs = getattr(graph.proto, "attr", {})
    return "_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b


class CallSites:
    """Who calls each function now. A call in a function that can no longer run does not count."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._known: dict[tuple[str, Graph], Any] = {}
        self._stamp = module.call_changes

    def _memo(self) -> dict[tuple[str, Graph], Any]:
        if self._stamp != self.module.call_changes:
            self._known, self._stamp = {}, self.module.call_changes
        return self._known

    def of(self, graph: Graph) -> list[Node]:
        module, known, key = self.module, self._memo(), ("of", graph)
        if key not in known:
            known[key] = []  # what a recursive function sees
            sites = (node for node in module.mentions.get(graph.name, ()) if node.alive)
            known[key] = [node for node in sites if graph in module.callees(node) and self.can_run(node.graph)]
        return known[key]

    def can_run(self, graph: Graph) -> bool:
        return graph is self.module.main or graph.name in self.module.exported or bool(self.of(graph))

    def only(self, graph: Graph) -> Node | None:
        """The one node that runs this function, if its arguments are known to be that node's operands."""
        known, key = self._memo(), ("only", graph)
        if key not in known:
            sites = self.of(graph)
            alone = len(sites) == 1 and graph.name not in self.module.exported and graph in bodies(sites[0])
            known[key] = sites[0] if alone else None
        return known[key]

    def enclosing(self, graph: Graph) -> Iterator[Node]:
        """Every node through which the graph may be reached, innermost first."""
        return walk(self.of(graph), lambda site: self.of(site.graph))

    def line(self, node: Node) -> Line | None:
        """A function that carries no source borrows the line of its call."""
        return node.line or next(filter(None, (site.line for site in self.enclosing(node.graph))), None)

    def under_xla(self, graph: Graph) -> bool:
        """Whether XLA may compile this graph."""
        known, key = self._memo(), ("under_xla", graph)
        if key not in known:
            outer = (
                is_compiled(site) or is_clustered(site) or must_compile(site.graph) for site in self.enclosing(graph)
            )
            known[key] = must_compile(graph) or any(outer)
        return known[key]

    def compiles(self, node: Node) -> bool:
        """Whether XLA may compile this node, with its graph or as part of a cluster."""
        return "_xla_outside_compilation" not in node.attrs and (is_clustered(node) or self.under_xla(node.graph))

    def passed(self, argument: Value) -> Value | None:
        """The caller's value that an argument always equals."""
        graph = argument.node.graph
        site = self.only(graph) if argument.op == ARG else None
        if site is None:
            return None
        index = graph.args.index(argument.node)
        if site.op in WHILES and not is_loop_invariant(site, index):
            return None
        return operands(site)[index]


def is_loop_invariant(loop: Node, index: int) -> bool:
    body = bodies(loop)[1]
    result = body.results[index]
    while result.op == "Identity":
        result = result.node.inputs[0]
    return result is body.args[index].output


def copy_node(node: Node, graph: Graph, prefix: str = "") -> Node:
    """An unwired twin of a node, added to a graph."""
    copy = Node(graph, prefix + node.name, node.op, node.attrs, node.device)
    copy.proto, copy.trace, copy.origin = node.proto, node.trace, node.origin
    for value in node.outputs:
        copy.add_output(value.dtype, value.shape, value.port)
    return graph.add(copy)


def copy_body(body: Graph, graph: Graph, arguments: Sequence[Value], prefix: str = "") -> dict[Node, Node]:
    """Copy a function's nodes into a graph. The copy of its sink is not in the graph: read its inputs and controls."""
    values = dict(zip((node.output for node in body.args), arguments))
    copies = {node: value.node for node, value in zip(body.args, arguments)}
    inner = [node for node in body.nodes.values() if node.op != ARG]
    for node in inner:
        copies[node] = copy_node(node, graph, prefix)
        values.update(zip(node.outputs, copies[node].outputs))
    for node in inner:
        graph.set_inputs(copies[node], [values[value] for value in node.inputs])
        graph.set_controls(copies[node], [copies[control] for control in node.controls])
        if prefix and "_class" in node.attrs:
            names = [name[5:] for name in node.attr("_class")]
            peers = [f"loc:@{copies[body.nodes[name]].name}".encode() for name in names if name in body.nodes]
            graph.set_attr(copies[node], "_class", _tf.AttrValue(list={"s": peers}))
    sink = Node(graph, "", body.sink.op)
    sink.inputs = [values[value] for value in body.results]
    sink.controls = dict.fromkeys(copies[node] for node in body.sink.controls)
    return {node: copies[node] for node in inner} | {body.sink: sink}


def clone_function(body: Graph) -> Graph:
    clone = Graph(body.module, body.name)
    clone.proto = body.proto
    clone.args = [copy_node(node, clone) for node in body.args]
    sink = copy_body(body, clone, [node.output for node in clone.args])[body.sink]
    clone.set_inputs(clone.sink, sink.inputs)
    clone.set_controls(clone.sink, sink.controls)
    return body.module.add_function(clone)


def specialize(node: Node, sites: CallSites | None = None) -> list[Graph]:
    """Give the node functions that no one else calls, so that their signatures may change."""
    sites = sites or CallSites(node.graph.module)
    shared = [body for body in dict.fromkeys(bodies(node)) if sites.only(body) is not node]
    rename_callees(node, {body.name: clone_function(body).name for body in shared})
    node.graph.module.restructurings += 1
    return bodies(node)


def add_operand(node: Node, value: Value) -> dict[Graph, Value]:
    """Pass one more value to a specialized node. Returns the new argument of each of its functions."""
    return add_operand_to_all({node: value})


def add_operand_to_all(passed: Mapping[Node, Value]) -> dict[Graph, Value]:
    """The same for nodes that have the same functions, which no one else calls."""
    first, like = next(iter(passed.items()))
    functions = bodies(first)
    arguments = {body: add_argument(body, like.dtype, like.shape) for body in dict.fromkeys(functions)}
    if first.op in WHILES:
        body = functions[1]
        body.set_inputs(body.sink, [*body.results, arguments[body]])
    for node, value in passed.items():
        if node.op in WHILES:
            _add_output(node, value.dtype, value.shape)
        node.graph.set_inputs(node, [*node.inputs, value])
        _retype_operands(node)
    return arguments


def add_result(site: Node, results: Sequence[Value], shape: tf.TensorShape) -> Value:
    """Make a call or a conditional return one more value, given that of each of its functions."""
    return add_result_to_all([site], results, shape)[0]


def add_result_to_all(sites: Sequence[Node], results: Sequence[Value], shape: tf.TensorShape) -> list[Value]:
    """The same for nodes that have the same functions, which no one else calls."""
    for body, result in dict(zip(bodies(sites[0]), results, strict=True)).items():
        body.set_inputs(body.sink, [*body.results, result])
    for site in sites:
        _add_output(site, results[0].dtype, shape)
        site.graph.set_attr(site, "Tout", type_list(site.outputs))
    return [site.outputs[-1] for site in sites]


def _add_output(site: Node, dtype: tf.DType | None, shape: tf.TensorShape) -> None:
    graph, position = site.graph, len(site.outputs)
    graph.assign(site, "outputs", [*site.outputs, Value(site, position, dtype, shape, f"output:{position}")])
    graph.assign(site, "proto", None)  # its full type describes the old outputs
    if site.attr("output_shapes"):
        graph.set_attr(site, "output_shapes", _tf.AttrValue(list={"shape": [x.shape.as_proto() for x in site.outputs]}))


def remove_operand(node: Node, index: int) -> None:
    """Stop passing an operand that the functions of a specialized call, If or Case do not use."""
    for body in dict.fromkeys(bodies(node)):
        argument = body.args[index]
        body.assign(body, "args", [other for other in body.args if other is not argument])
        for user in list(argument.control_users):
            body.remove_control(user, argument)
        body.remove(argument)
    position = index + len(node.inputs) - len(operands(node))
    node.graph.set_inputs(node, node.inputs[:position] + node.inputs[position + 1 :])
    _retype_operands(node)
    node.graph.module.restructurings += 1
    if read_only := node.attr("_read_only_resource_inputs"):
        shifted = [i - (i > position) for i in read_only if i != position]
        node.graph.set_attr(node, "_read_only_resource_inputs", _tf.AttrValue(list={"i": shifted}))


def add_argument(graph: Graph, dtype: tf.DType, shape: tf.TensorShape) -> Value:
    node = Node(graph, "graphfix_input", ARG)
    node.add_output(dtype, shape, "")
    graph.assign(graph, "args", [*graph.args, graph.add(node)])
    return node.output


def _retype_operands(node: Node) -> None:
    node.graph.set_attr(node, "T" if node.op in WHILES else "Tin", type_list(operands(node)))


def carry_in(value: Value, graph: Graph) -> Value:
    """The value of an outer graph as seen from a function nested in it. Each function between has one caller."""
    if value.node.graph is graph:
        return value
    site = CallSites(graph.module).only(graph)
    if site is None:
        raise ValueError(f"{value} cannot reach {graph.name}, which has no single caller")
    outer = carry_in(value, site.graph)
    for index, operand in enumerate(operands(site)):
        if operand is outer and (site.op not in WHILES or is_loop_invariant(site, index)):
            return graph.args[index].output
    return add_operand(site, outer)[graph]
