"""A saved custom gradient names the tensors of the forward function that it reads. They must survive a rewrite."""

from typing import Any

from graphfix._files.interface import resolve
from graphfix._ir.graph import Module, Node, Value, link_inputs

_HOLDER = "graphfix/captured"


class CapturedTensors:
    """Gives each such tensor a user, which keeps it alive and is handed whatever replaces it."""

    def __init__(self, module: Module, object_graph: Any) -> None:
        self.module = module
        self._holders: list[tuple[Any, Node]] = []
        for entry in (node.captured_tensor for node in object_graph.nodes if node.HasField("captured_tensor")):
            graph = module.functions.get(entry.concrete_function)
            if graph is not None and isinstance(value := resolve(graph, entry.name), Value):
                module.exported.add(graph.name)
                holder = Node(graph, graph.fresh_name(_HOLDER), "NoOp")
                graph.nodes[holder.name] = holder  # scaffolding, which does not count as a change
                link_inputs(holder, [value])
                self._holders.append((entry, holder))

    def restore(self) -> None:
        """Write down the names that the tensors have now, and take the scaffolding out, with any copies of it."""
        for entry, holder in self._holders:
            entry.name = f"{holder.inputs[0].node.name}:{holder.inputs[0].index}"
        for graph in self.module.graphs() if self._holders else ():
            for node in [node for node in graph.nodes.values() if node.op == "NoOp" and node.inputs]:
                link_inputs(node, [])
                del graph.nodes[node.name]
