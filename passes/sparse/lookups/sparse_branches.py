"""A dense copy of a sparse gradient is not passed into or out of a function, where other rules could not follow it."""

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.liveness import Liveness, reaches_a_result
from graphfix._analysis.op_kinds import INTEGER_DIVISIONS
from graphfix._engine.rules import Context, Outcome, Promise, Restructured, Stage, rule
from graphfix._ir import calls
from graphfix._ir.branching import blank_result
from graphfix._ir.edit import replay
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import CALLS, IFS, is_pure, skip
from graphfix._ir.paths import ancestors, descendants
from graphfix._sparse_options import SparseOptions
from graphfix.passes.sparse.clipping.parts import COMBINING, Parts
from graphfix.passes.sparse.rows.reads import is_large
from graphfix.passes.sparse.rows.rowwise import is_worth_rows, region
from graphfix.passes.sparse.rows.sparsity import DENSIFIERS, ELEMENTWISE, REGROUPING, Rows
from graphfix.passes.sparse.updates.compiled_updates import inline_unless_dense

_SAFE_TO_RUN_IN_VAIN = ELEMENTWISE | COMBINING | DENSIFIERS | {ARG, "Const", "Fill", "NoOp", "ReadVariableOp"}
_COPYING = {"Cast", "ConcatV2", "EnsureShape", "Identity"}
_SHAPE_ARITHMETIC = {"Shape", "Size", "Pack", "Range", "Rank"}


@rule("sparse-branches", on=CALLS | IFS | {"IdentityN"}, promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def sparse_branches(node: Node, context: Context) -> Outcome | None:
    """Keep an embedding gradient sparse across calls and scalar conditionals."""
    if node.op == "IdentityN":
        return _bypass(node, context)
    bodies = calls.bodies(node)
    if node.op in IFS and _shorten_zeros(node, context):
        return Restructured()

    def is_sparse(value: Value) -> bool:
        sparse = context.facts[Rows](value)
        return sparse is not None and is_worth_rows(sparse, context.facts, context.options.of(SparseOptions).is_lazy)

    incoming = [index for index, operand in enumerate(calls.operands(node)) if bodies and is_sparse(operand)]
    outgoing = any(is_sparse(result) for body in bodies for result in body.results)
    joined = bool(bodies) and any((x := context.facts[Parts](y)) and x.has_rows for y in calls.operands(node))
    if (incoming or joined) and calls.is_compiled(node) and not context.facts.sites.compiles(node):
        return inline_unless_dense(node, context)
    if node.op in CALLS and (incoming or joined or (outgoing and not calls.is_compiled(node))):
        context.edit.inline_call(node)
    elif node.op not in IFS or not (incoming or outgoing or joined):
        return None
    elif _is_cheap_choice(node, context.facts):
        _select(node, bodies, context)
    elif not (incoming or outgoing):
        return None
    else:
        bodies = calls.specialize(node, context.facts.sites)
        for index in reversed(incoming):
            _densify_inside(node, index, context)
        sparse = [x for x in node.outputs if x.uses and any(is_sparse(body.results[x.index]) for body in bodies)]
        outside = [output for output in sparse if _can_be_chosen_outside(output, context.facts)]
        for output in outside:
            _choose_outside(output, context)
        if not (incoming or outside):
            return None
    return Restructured()


def _bypass(node: Node, context: Context) -> Outcome | None:
    """An IdentityN carries a custom gradient, which matters only to a tape around the step.

    The all-reduce of one replica is one. So is `tf.recompute_grad`, which hands it each table that its block uses.
    """
    reads = (x for x in node.inputs if x.op == "ReadVariableOp" and x.shape.rank)
    tables = [read for read in reads if is_large(read.shape[0] or 0, read.shape)]
    if not tables and not any(value.op in DENSIFIERS for value in region(node.inputs, context.facts)):
        return None
    if reaches_a_result(*node.outputs):
        if not tables or context.options.host is None:
            return None
        context.options.rely_on_host()
    for output, operand in zip(node.outputs, node.inputs):
        context.edit.replace(output, operand)
    return Restructured()


def _shorten_zeros(node: Node, context: Context) -> bool:
    """A branch with no lookup gives slices of zeros for every row. One row says the same, if they are only summed."""
    edit, facts = context.edit, context.facts
    for side, body in enumerate(calls.bodies(node)):
        for values, result in zip(node.outputs, body.results):
            zeros = facts[Rows](result) if values.shape.rank and values.shape[0] is None else None
            if not (zeros and zeros.is_zero_elsewhere and result.shape.is_fully_defined()) or zeros.leaves:
                continue
            if is_large(zeros.height.rows, result.shape) and (ids := _only_summed_by(values, facts)):
                body = calls.specialize(node, facts.sites)[side]
                for output, shape in ((values, [1, *result.shape[1:]]), (ids, [1])):
                    like = body.results[output.index].node
                    edit.set_input(body.sink, output.index, edit.emit(tf.zeros, shape, output.dtype, like=like))
                return True
    return False


def _only_summed_by(values: Value, facts: Facts) -> Value | None:
    """Another result of the same node, if the two are the rows and the ids of densifiers and nothing else."""

    def ends(value: Value) -> set[Node]:
        copies = descendants([value], through=lambda user: user.op in _COPYING)
        return {user for copy in copies for user in facts[Liveness].users(copy) if user.op not in _COPYING}

    def parts(value: Value) -> list[Value]:
        value = skip(value, _COPYING - {"ConcatV2"})
        joins = value.op == "ConcatV2" and facts[Constants](value.node.inputs[-1]) == 0
        return [part for x in value.node.inputs[:-1] for part in parts(x)] if joins else [value]

    sums = ends(values)
    if not all(user.op == "UnsortedSegmentSum" for user in sums):
        return None
    beside = {ids for x in sums for rows, ids in zip(parts(x.inputs[0]), parts(x.inputs[1])) if rows is values}
    ids = beside.pop() if len(beside) == 1 else None
    return ids if ids and ids.node is values.node and ids.shape.rank == 1 and ends(ids) == sums else None


def _is_cheap_choice(node: Node, facts: Facts) -> bool:
    """Whether both branches can be run whole, and a select choose between their results."""
    inner = [other for body in calls.bodies(node) for other in body.nodes.values()]
    return all(is_harmless(other, facts) for other in inner) and all(is_selectable(x, facts) for x in node.outputs)


def is_harmless(node: Node, facts: Facts) -> bool:
    """Whether the op can neither fail nor change anything in a branch that was not taken."""
    if node.op in INTEGER_DIVISIONS:
        divisor = facts[Constants](node.inputs[1])
        return divisor is not None and bool((divisor > 0).all())
    if node.op in REGROUPING:
        source, *arguments = node.inputs
        is_fixed = shape_with_height(source, facts).is_fully_defined()
        return is_fixed and all(facts[Constants](x) is not None for x in arguments)
    return node.op in _SAFE_TO_RUN_IN_VAIN or node.op in _SHAPE_ARITHMETIC


def is_selectable(output: Value, facts: Facts) -> bool:
    test = output.node.inputs[0]
    first, second = (shape_with_height(body.results[output.index], facts) for body in calls.bodies(output.node))
    plain = test.dtype == tf.bool and test.shape.rank == 0 and output.dtype not in (tf.resource, tf.variant)
    return plain and first == second and first.is_fully_defined()


def shape_with_height(value: Value, facts: Facts) -> tf.TensorShape:
    """In a branch a gradient's static shape may lack the table's length, which `Rows` still knows."""
    height = facts[Rows].height(value)
    return tf.TensorShape([height.rows]).concatenate(value.shape[1:]) if height else value.shape


def _makers(result: Value) -> list[Node]:
    """The nodes that a result's data comes from, in running order."""
    found = {value.node for value in ancestors([result])}
    return [node for node in result.node.graph.ordered() if node in found]


def _can_be_chosen_outside(output: Value, facts: Facts) -> bool:
    bodies, operands = calls.bodies(output.node), calls.operands(output.node)
    makers = {node for body in bodies for node in _makers(body.results[output.index])}
    handles = [(arg, x) for body in bodies for arg, x in zip(body.args, operands) if x.dtype == tf.resource]
    written = {x for arg, x in handles if any(user.op != "ReadVariableOp" for user in arg.output.users)}
    return (
        is_selectable(output, facts)
        and all(is_harmless(node, facts) for node in makers)
        and not any(arg in makers and x in written for arg, x in handles)
    )


def _choose_outside(output: Value, context: Context) -> None:
    """Compute one result of both branches beside the conditional, which keeps its side effects and other results."""
    edit, node = context.edit, output.node
    bodies = calls.bodies(node)

    def result(body: Graph) -> tf.Tensor:
        known = {arg.output: edit.tensor(x) for arg, x in zip(body.args, calls.operands(node))}
        for maker in _makers(body.results[output.index]):
            if maker.op != ARG:
                known[maker.output] = replay(maker, [known[x] for x in maker.inputs])[0]
                known[maker.output].set_shape(shape_with_height(maker.output, context.facts))
        return known[body.results[output.index]]

    test = edit.emit(tf.identity, node.inputs[0])
    if not is_pure(node):  # an assert in a branch must still stop the update
        node.graph.add_controls(test.node, [node])
    edit.replace(output, edit.emit(lambda test: tf.where(test, *map(result, bodies)), test, in_place_of=[node]))
    zeros = {
        body: edit.emit(lambda: tf.zeros([], output.dtype), like=body.results[output.index].node) for body in bodies
    }
    blank_result(output, zeros)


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
