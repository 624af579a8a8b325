"""Splits the one call that updates a group of tables into a folded update for each, so that each can be planned."""

from collections import defaultdict
from collections.abc import Iterable

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.op_kinds import READS, WRITES
from graphfix._ir.calls import FOLDED, FOR_EACH, call_attrs, copy_node, is_folded_call
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Node
from graphfix.passes.sparse.updates.folded import written_by


def group_calls(facts: Facts) -> list[Node]:
    return [node for graph in facts.module.graphs() for node in graph.nodes.values() if FOR_EACH in node.attrs]


def split(group: Node, edit: Edit) -> None:
    """Each part keeps only the order among side effects that concerns its own variables, as if it was traced alone."""
    graph, function = group.graph, group.graph.module.functions[group.attr(FOR_EACH)]
    width = 1 + sum(argument.output.dtype is tf.resource for argument in function.args)
    end = len(group.inputs) - (len(function.args) - width)
    attrs = call_attrs(function.name, [argument.output for argument in function.args])
    parts, owners = [], defaultdict(list)
    for start in range(0, end, width):
        parts.append(part := copy_node(group, graph))
        graph.assign(part, "attrs", attrs | {FOLDED: group.attrs[FOLDED]})
        graph.set_inputs(part, [*group.inputs[start : start + width], *group.inputs[end:]])
        for handle in written_by(part):
            owners[handle].append(part)

    def concerned(other: Node) -> Iterable[Node]:
        is_access = other.op in READS or other.op in WRITES or is_folded_call(other)
        handles = written_by(other) if is_access else []
        return dict.fromkeys(part for handle in handles for part in owners[handle]) or parts

    for before in group.controls:
        for part in concerned(before):
            graph.add_controls(part, [before])
    for after in list(group.control_users):
        graph.remove_control(after, group)
        graph.add_controls(after, concerned(after))
    graph.add_controls(graph.sink, parts)
    edit.remove(group)
