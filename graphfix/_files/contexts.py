"""Keeps TF1's records of conds and loops, which the v1 loader and tf.gradients read, in step with the graph."""

from collections import defaultdict
from typing import Any

from graphfix import _tf
from graphfix._files.validate import parse
from graphfix._ir.frames import Frames
from graphfix._ir.graph import Graph, Node

CONTEXTS = ("cond_context", "while_context")


def update_contexts(meta: Any, graph: Graph) -> None:
    updater = _Updater(graph, {node.name for node in meta.graph_def.node})
    kept: dict[str, list[bytes]] = {key: [] for key in CONTEXTS}
    for key in CONTEXTS:
        for data in meta.collection_def[key].bytes_list.value if key in meta.collection_def else ():
            for context in updater.update(parse(_tf.ops.get_collection_proto_type(key), data)):
                kept[CONTEXTS[not _is_cond(context)]].append(context.SerializeToString(deterministic=True))
    for key, contexts in kept.items():
        meta.collection_def[key].bytes_list.value[:] = contexts
        if not contexts:
            del meta.collection_def[key]


def _is_cond(context: Any) -> bool:
    return hasattr(context, "branch")


class _Updater:
    def __init__(self, graph: Graph, old_names: set[str]) -> None:
        self.graph, self.frames = graph, Frames()
        self.frames.survey(graph)
        self.new: dict[Any, list[Node]] = defaultdict(list)
        for node in graph.nodes.values():
            if node.name not in old_names:
                self.new[self.frames.of(node)].append(node)

    def _node(self, name: str) -> Node | None:
        return self.graph.nodes.get(name.partition(":")[0])

    def update(self, context: Any) -> list[Any]:
        """The context brought up to date or, if its cond is gone, those that were nested in it."""
        nested = [getattr(item, kind) for item in context.nested_contexts if (kind := item.WhichOneof("ctxt"))]
        survivors = [survivor for inner in nested for survivor in self.update(inner)]
        fields = ["pivot_name"] if _is_cond(context) else ["pivot_for_pred_name", "pivot_for_body_name"]
        pivots = [pivot for field in fields if (pivot := self._node(getattr(context, field))) is not None]
        if len(pivots) < len(fields) or (_is_cond(context) and not self._is_branch(context, pivots[0])):
            return survivors
        fresh = type(context)()
        fresh.CopyFrom(context)
        del fresh.nested_contexts[:]
        for inner in survivors:
            fresh.nested_contexts.add(**{"cond_ctxt" if _is_cond(inner) else "while_ctxt": inner})
        record = fresh.values_def
        added = [node for pivot in pivots for node in self.new[self.frames.of(pivot)]]
        record.values[:] = [name for name in record.values if self._node(name)]
        record.values.extend(f"{node.name}:{value.index}" for node in added for value in node.outputs)
        for outer, inner in list(record.external_values.items()):
            if not (self._node(outer) and self._node(inner)):
                del record.external_values[outer]
        return [fresh]

    def _is_branch(self, context: Any, pivot: Node) -> bool:
        return self._node(context.pred_name) is not None and any(value.op == "Switch" for value in pivot.inputs)
