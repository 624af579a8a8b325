"""Tables that are looked up along their last axis, as a Dense kernel is for a sampled softmax.

The values around such a table are relabelled as their transposes, which changes nothing for an elementwise op. Its
reads and writes are then *untrue*, so the edit may be kept only if the native kernels replace every one of them.
"""

from collections.abc import Iterator

import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.liveness import Liveness
from graphfix._analysis.op_kinds import ASSIGNS, MEASURES
from graphfix._analysis.variables import accesses, handle_of
from graphfix._engine.rules import Context, Decline
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.paths import walk
from graphfix._tf import private
from graphfix.passes.sparse.rows.rowwise import is_long
from graphfix.passes.sparse.rows.sparsity import ELEMENTWISE, REDUCTIONS, Rows
from graphfix.passes.sparse.updates.updates import uniform_source

_MARK = "_graphfix_by_columns"
_PASSING = {"IdentityN", "Reshape"}


def is_by_columns(root: Value) -> bool:
    return bool(root.node.attr(_MARK))


def transposed_gradients(facts: Facts) -> list[Value]:
    """The gradients of such tables: each is a sparse one, turned on its side."""
    turned = (node.output for node in facts.module.main.nodes.values() if _is_transpose(node, facts))
    found = ((value, facts[Rows](value.node.inputs[0])) for value in turned if facts[Liveness](value))
    return [value for value, sparse in found if sparse and sparse.leaves and is_long(sparse, facts)]


def turn(gradient: Value, context: Context) -> list[Value]:
    """Returns the handles of the table and its slots. Raises Decline, with nothing changed, if their axes matter."""
    edit, facts, shape = context.edit, context.facts, gradient.shape
    values = list(walk([gradient], lambda value: _neighbours(value, facts)))
    users = dict.fromkeys(user for value in values for user in facts[Liveness].users(value))
    handles = list(dict.fromkeys(handle_of(user) for user in users if user.op in ASSIGNS))
    handles += [handle_of(x.node) for x in values if x.op == "ReadVariableOp" and handle_of(x.node) not in handles]
    if not handles or not all(handle.op == ARG and handle.node.binding is not None for handle in handles):
        raise Decline("it is not a variable that the step captures")
    if any(private.distributed_container.get(handle.node.binding) for handle in handles):
        raise Decline("it is mirrored")
    sources = {value: uniform_source(value) for value in values}
    measures = {user: facts[Constants](user.output) for user in users if user.op in MEASURES}
    facts[Liveness].let_go(values)
    for node, known in measures.items():
        edit.replace(node.output, edit.emit(tf.constant, known, like=node))
    for value in values:
        value.node.graph.assign(value, "shape", shape[::-1])
    for user in (user for user in users if user.op == "GatherV2"):
        edit.replace(user.output, edit.emit(_gather_and_turn, *user.inputs[:2], like=user))
    for value, source in sources.items():
        if source is not None:
            edit.replace(value, edit.emit(lambda x: tf.fill(shape[::-1], tf.reshape(x, [])), source, like=value.node))
    for value in (*values, *(user.output for user in users if user.op == "Transpose")):
        if value.op in _PASSING or value.op == "Transpose":
            edit.replace(value, value.node.inputs[value.index])
    for handle in handles:
        handle.node.graph.set_attr(handle.node, _MARK, _tf.AttrValue(b=True))
    context.look_again()
    return handles


def _gather_and_turn(table: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    return tf.transpose(tf.gather(table, ids), [ids.shape.rank, *range(ids.shape.rank)])


def _is_transpose(node: Node, facts: Facts) -> bool:
    if node.op != "Transpose" or node.output.shape.rank != 2 or not node.output.shape.is_fully_defined():
        return False
    order, (height, width) = facts[Constants](node.inputs[1]), node.output.shape
    return node.inputs[0].shape == [width, height] and (height != width or (order is not None and order[0] == 1))


def _neighbours(value: Value, facts: Facts) -> Iterator[Value]:
    """The values that must be turned together with this one."""
    node = value.node
    if node.op == "ReadVariableOp":
        yield from _of_variable(node, value.shape, facts)
    elif not _is_transpose(node, facts) and uniform_source(value) is None:
        yield from _of_same_shape(node, value, [value.node.inputs[value.index]] if node.op in _PASSING else node.inputs)
    for user in facts[Liveness].users(value):
        if user.op in ASSIGNS:
            yield from _of_variable(user, value.shape, facts)
        elif user.op == "IdentityN":
            yield from (output for output, operand in zip(user.outputs, user.inputs) if operand is value)
        elif not _ends(user, value, facts):
            yield from _of_same_shape(user, value, user.outputs[:1])


def _of_same_shape(node: Node, value: Value, others: list[Value]) -> list[Value]:
    found = [other for other in others if other.shape.num_elements() != 1]
    if node.op not in ELEMENTWISE | _PASSING or any(other.shape != value.shape for other in found):
        raise Decline("it also goes through an op that tells its axes apart", at=node)
    return found


def _of_variable(access: Node, shape: tf.TensorShape, facts: Facts) -> Iterator[Value]:
    for node in accesses(handle_of(access)):
        value = node.inputs[1] if node.op in ASSIGNS else node.output if node.op == "ReadVariableOp" else None
        if value is None or value.shape != shape:
            raise Decline("it is also used by rows, or inside a branch, a loop or a call", at=node)
        yield value


def _ends(user: Node, value: Value, facts: Facts) -> bool:
    """Whether the op can take the value on its side, and gives what it gave."""
    if user.op == "GatherV2":
        axis, is_table = facts[Constants](user.inputs[2]), user.inputs[0] is value and not user.attr("batch_dims")
        return is_table and axis is not None and int(axis.flat[0]) in (1, -1) and user.inputs[1].shape.rank is not None
    if user.op in REDUCTIONS | {"L2Loss"}:
        return user.output.shape.num_elements() == 1
    return _is_transpose(user, facts) or (user.op in MEASURES and facts[Constants](user.output) is not None)
