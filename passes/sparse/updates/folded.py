"""Reads the ops that stand for a whole lookup or update, and unfolds those that no native op will replace.

A folded update is a call. It takes the handles of a table and its slots, then the gradient, then scalars. Its function
is elementwise, and serves all tables of one optimizer. The trace holds one call for a whole group of tables, which is
split into these only when the tables are planned.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.op_kinds import ASSIGNS
from graphfix._analysis.variables import handle_of
from graphfix._ir.calls import FOR_EACH, is_folded_call
from graphfix._ir.edit import Edit
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import skip
from graphfix.passes.sparse.rows.placement import shape_of

Meaning = TypeVar("Meaning")


def written_by(write: Node) -> list[Value]:
    """The handles of the variables that a write changes."""
    if not is_folded_call(write):
        return [handle_of(write)]
    return [skip(value) for value in write.inputs if value.dtype is tf.resource]


def applied_by(write: Node) -> Value | None:
    """The table-sized input of an assignment or a folded update. None for any other op."""
    if is_folded_call(write) and FOR_EACH not in write.attrs:
        return write.inputs[len(written_by(write))]
    return write.inputs[1] if write.op in ASSIGNS else None


def body_of(call: Node) -> Graph:
    return call.graph.module.functions[call.attr("f")]


def assignments(write: Node) -> list[tuple[Value, Value]]:
    """Each value that a write puts in the place of a variable's own, with that variable's handle."""
    if not is_folded_call(write):
        return [(skip(write.inputs[1]), handle_of(write))] if write.op == "AssignVariableOp" else []
    body = body_of(write)
    inner = (pair for node in body.nodes.values() for pair in assignments(node))
    return [(value, skip(write.inputs[body.args.index(handle.node)])) for value, handle in inner]


def interpret(
    call: Node,
    state: dict[Value, Meaning],
    gradient: Meaning,
    scalar: Callable[[Value], Meaning],
    compute: Callable[[Node, list[Meaning]], Meaning],
    assign: Callable[[Node, Meaning, Meaning], Meaning],
) -> None:
    """Take `state`, which has a meaning for each handle, through a folded update."""
    body, applied = body_of(call), applied_by(call)
    outer = {argument.output: value for argument, value in zip(body.args, call.inputs)}
    known = {argument: gradient for argument, value in outer.items() if value is applied}

    def meaning(value: Value) -> Meaning:
        return known[value] if value in known else scalar(outer[value])

    for node in (node for node in body.ordered() if node.op != ARG):
        if node.op == "ReadVariableOp":
            known[node.output] = state[skip(outer[node.inputs[0]])]
        elif node.op in ASSIGNS:
            handle = skip(outer[node.inputs[0]])
            state[handle] = assign(node, state[handle], meaning(node.inputs[1]))
        else:
            known[node.output] = compute(node, list(map(meaning, node.inputs)))


def unfold(node: Node, facts: Facts, edit: Edit) -> None:
    if applied := applied_by(node):
        mark = edit.mark
        edit.inline(node, body_of(node))
        for copy in edit.created_since(mark):
            for value in copy.outputs:
                value.shape = applied.shape
    else:  # after one gather from the variable itself, every read of all of it would be a copy
        build = functools.partial(_read_and_gather, node.attr("dtype"), shape_of(handle_of(node), facts))
        edit.replace(node.output, edit.emit(build, *node.inputs, in_place_of=[node]))
    edit.remove(node)


def _read_and_gather(dtype: tf.DType, shape: tf.TensorShape, handle: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    table = tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    table.set_shape(shape)
    return tf.raw_ops.GatherV2(params=table, indices=ids, axis=0)
