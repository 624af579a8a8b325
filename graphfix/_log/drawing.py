"""Small pictures of the part of a graph that a remark is about, as plain data for the page."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import tensorflow as tf

from graphfix._ir.graph import ARG, SINK, Graph, Module, Node, Value
from graphfix._ir.protos import read_node
from graphfix._log.remarks import Drawing
from graphfix._source import user_line

_MOST_NODES = 20

Rewired = Mapping[Node, Sequence[Value] | None]  # each node's inputs before an edit; None if the edit made it


def draw_edit(anchor: Node, rewired: Rewired) -> tuple[Drawing, Drawing]:
    """The nodes that an edit touched, with their inputs, before it and after it."""
    touched = [anchor, *(node for node in rewired if node is not anchor)] if anchor.op != SINK else list(rewired)
    new = {node for node, inputs in rewired.items() if inputs is None}
    before = {node: "kept" if _present(node) else "removed" for node in touched if node not in new}
    after = {node: "added" if node in new else "kept" for node in touched if _present(node)}
    return _draw(before, lambda node: rewired.get(node) or node.inputs), _draw(after, lambda node: node.inputs)


def draw_place(node: Node) -> Drawing | None:
    """A node among its neighbours."""
    if node.op == SINK:
        return None
    users = [user for value in node.outputs for user in value.users][:3]
    near = [*(value.node for value in node.inputs), *users]
    return _draw({node: "marked"} | dict.fromkeys(near, "kept"), lambda n: () if n in users else n.inputs, users)


def draw_line(operations: Sequence[tf.Operation], position: int, line: object, repaired: bool) -> Drawing | None:
    """The ops that a source line traced to, nearest to a position. For shims, which act before there is an IR."""
    near = range(max(position - _MOST_NODES, 0), min(position + _MOST_NODES, len(operations)))
    nearest = (operations[index] for index in sorted(near, key=lambda index: abs(index - position)))
    chosen = [op for op in nearest if op.type != "Const" and user_line(op.traceback) == line][: _MOST_NODES // 2]
    graph = Graph(Module(), "")
    involved = {*chosen, *(tensor.op for operation in chosen for tensor in operation.inputs)}
    nodes = {operation: read_node(graph, operation.node_def, {}) for operation in involved}
    for operation, node in nodes.items():
        node.op = ARG if node.op == "Placeholder" else node.op
        node.outputs = [Value(node, i, tensor.dtype, tensor.shape, "") for i, tensor in enumerate(operation.outputs)]
    for operation in chosen:
        nodes[operation].inputs = [nodes[tensor.op].outputs[tensor.value_index] for tensor in operation.inputs]
    roles = {nodes[op]: "added" if repaired else "marked" if op is chosen[0] else "kept" for op in chosen}
    return _draw(roles, lambda node: node.inputs) if roles else None


def draw_path(path: Sequence[Node]) -> Drawing:
    """A chain of nodes, of which the first is at fault."""
    nodes = [_label(node, "kept" if index else "marked") for index, node in enumerate(path)]
    if len(nodes) > 8:
        nodes[4:-3] = [_ellipsis(len(nodes) - 7)]
    return {"nodes": nodes, "edges": [[index, index + 1] for index in range(len(nodes) - 1)]}


def _present(node: Node) -> bool:
    return node.alive or node.op == SINK


def _draw(roles: dict[Node, str], inputs: Callable[[Node], Iterable[Value]], users: Sequence[Node] = ()) -> Drawing:
    """The first nodes of `roles` that fit, then what they take. `users` show only their edge from the first node."""
    wanted = sorted(roles, key=lambda node: node.op in ("Const", ARG))[:_MOST_NODES]
    shown = list(dict.fromkeys([*wanted, *(value.node for node in wanted for value in inputs(node))]))[:_MOST_NODES]
    index = {node: position for position, node in enumerate(shown)}
    edges = {(index[v.node], index[node]) for node in wanted for v in inputs(node) if v.node in index}
    edges |= {(0, index[user]) for user in users if user in index}
    nodes = [_label(node, roles.get(node, "kept")) for node in shown]
    if hidden := len(roles) - len(wanted):
        nodes.append(_ellipsis(hidden))
    return {"nodes": nodes, "edges": [list(edge) for edge in sorted(edges)]}


def _ellipsis(count: int) -> dict[str, str]:
    return {"op": f"{count} more ops", "detail": "", "name": "", "role": "kept"}


def _label(node: Node, role: str) -> dict[str, str]:
    op = {ARG: "input", SINK: "result"}.get(node.op, node.op)
    return {"op": op, "detail": _detail(node)[:32], "name": node.name, "role": role}


def _detail(node: Node) -> str:
    if not node.outputs or (dtype := node.output.dtype) is None:
        return ""
    shape = node.output.shape
    if node.op == "Const" and shape.rank == 0 and (dtype.is_floating or dtype.is_integer or dtype.is_bool):
        return f"{float(tf.make_ndarray(node.attrs['value'].tensor)):g}"
    sizes = "[...]" if shape.rank is None else str(shape.as_list()).replace("None", "?") if shape.rank else ""
    return dtype.name + sizes
