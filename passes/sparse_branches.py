"""A dense copy of a sparse gradient is not passed into or out of a function, where other rules could not follow it."""

import tensorflow as tf

from graphfix._analysis.liveness import reaches_a_result
from graphfix._analysis.rows import DENSIFIERS, ELEMENTWISE, REDUCTIONS, Rows
from graphfix._ir import calls
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import CALLS, IFS
from graphfix._rules import Context, Outcome, Promise, Repaired, Stage, rule
from graphfix._sparse.rowwise import is_worth_rows, region

_SAFE_TO_RUN_IN_VAIN = (
    ELEMENTWISE | REDUCTIONS | DENSIFIERS | {ARG, "Const", "Fill", "L2Loss", "NoOp", "ReadVariableOp"}
)
_SHAPE_ARITHMETIC = {"Shape", "StridedSlice", "Pack", "Range", "Rank"}


@rule("sparse-branches", on=CALLS | IFS | {"IdentityN"}, promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def sparse_branches(node: Node, context: Context) -> Outcome | None:
    """Keep an embedding gradient sparse across calls and scalar conditionals."""
    if node.op == "IdentityN":
        return _bypass(node, context)
    bodies = calls.bodies(node)

    def is_sparse(value: Value) -> bool:
        sparse = context.facts[Rows](value)
        return sparse is not None and is_worth_rows(sparse, context.facts, context.options.sparse == "lazy")

    incoming = [index for index, operand in enumerate(calls.operands(node)) if bodies and is_sparse(operand)]
    outgoing = any(is_sparse(result) for body in bodies for result in body.results)
    if node.op in CALLS and (incoming or (outgoing and not calls.is_compiled(node))):
        context.edit.inline_call(node)
    elif node.op in IFS and (incoming or outgoing) and _is_cheap_choice(node, bodies, context.facts[Rows]):
        _select(node, bodies, context)
    elif node.op in IFS and incoming:
        calls.specialize(node, context.facts.sites)
        for index in reversed(incoming):
            _densify_inside(node, index, context)
    else:
        return None
    context.facts.forget()
    return Repaired("")


def _bypass(node: Node, context: Context) -> Outcome | None:
    """The all-reduce of one replica is an IdentityN. Its custom gradient matters only if a result depends on it."""
    if not any(value.op in DENSIFIERS for value in region(node.inputs, context.facts)):
        return None
    if reaches_a_result(*node.outputs):
        return None
    for output, operand in zip(node.outputs, node.inputs):
        context.edit.replace(output, operand)
    context.facts.forget()
    return Repaired("")


def _is_cheap_choice(node: Node, bodies: list[Graph], rows: Rows) -> bool:
    """A scalar test, branches that can neither fail nor change anything, and results of the same shape."""

    def shape(value: Value) -> tf.TensorShape:
        height = rows.height(value)
        return tf.TensorShape([height.rows]).concatenate(value.shape[1:]) if height else value.shape

    inner = [other for body in bodies for other in body.nodes.values()]
    return (
        node.inputs[0].dtype == tf.bool
        and node.inputs[0].shape.rank == 0
        and all(other.op in _SAFE_TO_RUN_IN_VAIN or other.op in _SHAPE_ARITHMETIC for other in inner)
        and all(a == b and a.is_fully_defined() for a, b in zip(*(map(shape, body.results) for body in bodies)))
        and all(output.dtype not in (tf.resource, tf.variant) for output in node.outputs)
    )


def _select(node: Node, bodies: list[Graph], context: Context) -> None:
    edit = context.edit
    for output, chosen, other in zip(node.outputs, *[edit.inline(node, body) for body in bodies]):
        edit.replace(output, edit.emit(tf.where, node.inputs[0], chosen, other))
    edit.remove(node)


def _densify_inside(node: Node, index: int, context: Context) -> None:
    """Move the table-sized ops behind an operand into each branch, and pass what they take instead."""
    rows = context.facts[Rows]
    moved = [value for value in region([calls.operands(node)[index]], context.facts, rows) if rows(value)]
    for body in dict.fromkeys(calls.bodies(node)):
        copies: dict[Value, Value] = {}
        for value in moved:
            copy = calls.copy_node(value.node, body)
            body.set_inputs(copy, [copies.get(x) or calls.carry_in(x, body) for x in value.node.inputs])
            body.module.loosened[copy] = None
            copies[value] = copy.output
        context.edit.replace(body.args[index].output, copies[moved[-1]])
    calls.remove_operand(node, index)
