"""The gradient of a lookup in a loop is collected as rows, not added into a table of zeros on every round."""

import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.kernels import Target, target_of
from graphfix._analysis.liveness import Liveness, reaches_a_result
from graphfix._engine.rules import Context, Declined, Outcome, Promise, Repaired, Stage, rule
from graphfix._ir import calls
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import WHILES, skip
from graphfix._sparse_options import SparseOptions
from graphfix.passes.sparse.rows.merging import Merge, ids_of
from graphfix.passes.sparse.rows.reads import is_large
from graphfix.passes.sparse.rows.rowwise import RowValues, whole_user
from graphfix.passes.sparse.rows.sparsity import Rows, Sparse


@rule("sparse-loops", on=WHILES, promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def sparse_loops(loop: Node, context: Context) -> Outcome | None:
    """Collect the gradient of a lookup in a loop as rows, instead of summing whole tables."""
    facts = context.facts
    for index, total in enumerate(loop.outputs if calls.bodies(loop) else ()):
        if total.dtype == tf.variant and _stacked(loop, index, context):
            calls.specialize(loop, facts.sites)
            _collect_stack(loop, index, context)
            return Repaired("The embedding gradients of a loop's rounds are collected as rows, and not as tables.")
        found = _summand(loop, index, context)
        if found is None or not total.shape[1:].is_fully_defined() or not facts[Liveness](total):
            continue
        rows = found[1].height.rows
        if not (is_large(rows, total.shape) or context.options.of(SparseOptions).is_lazy):
            continue
        if whole_user(total, facts) or reaches_a_result(total):
            continue
        if target_of(loop, facts, context.options) is Target.XLA:
            return Declined(
                f"The gradient of a lookup in a loop stays a dense sum of {rows:,} rows, and right: "
                "XLA cannot collect rows whose number grows from round to round.",
                "Look all the ids up before the loop, and index the result inside it.",
            )
        calls.specialize(loop, facts.sites)
        _collect(loop, index, context)
        return Repaired(f"The gradient of a lookup in a loop is collected as rows, not as a sum of {rows:,} rows.")
    return None


def _summand(loop: Node, index: int, context: Context) -> tuple[Value, Sparse] | None:
    """What each round adds to a loop variable that nothing else in the loop looks at, if that is sparse."""
    test, body = calls.bodies(loop)
    live, total = context.facts[Liveness], skip(body.results[index]).node
    if total.op not in ("Add", "AddN", "AddV2") or len(total.inputs) != 2 or live(test.args[index].output):
        return None
    path = [body.args[index].output]
    while len(users := live.users(path[-1])) == 1 and (users[0].op == "Identity" or users[0] is total):
        path.append(users[0].output)
    if path[-1] is not body.results[index] or len(path[-1].uses) > 1 or total.output not in path:
        return None
    added = next((value for value in total.inputs if value not in path), None)
    sparse = added and context.facts[Rows](added)
    return (added, sparse) if added and sparse and sparse.leaves and sparse.is_zero_elsewhere else None


def _collect(loop: Node, index: int, context: Context) -> None:
    """The loop variable becomes the rows so far, and a new one holds their ids."""
    edit, facts, graph = context.edit, context.facts, loop.graph
    found = _summand(loop, index, context)
    assert found is not None
    (added, sparse), start, total = found, loop.inputs[index], loop.outputs[index]
    body: Graph = calls.bodies(loop)[1]
    shape = tf.TensorShape([None, *total.shape[1:]])
    facts[Liveness].let_go([added, *(function.args[index].output for function in calls.bodies(loop))])

    no_rows, no_ids = edit.emit(lambda: (_nothing(shape, total.dtype), _nothing(shape[:1], tf.int64)))
    old_ids = calls.add_operand(loop, no_ids)[body]
    edit.set_input(loop, index, no_rows)
    whole = total.shape
    for value in (total, *(function.args[index].output for function in calls.bodies(loop))):
        value.node.graph.assign(value, "shape", shape)
    shapes = [output.shape.as_proto() for output in loop.outputs]
    graph.set_attr(loop, "output_shapes", _tf.AttrValue(list={"shape": shapes}))

    merge = Merge([ids_of(leaf) for leaf in sparse.leaves], sparse.height.rows, added.node, context)

    def append(rows: tf.Tensor, ids: tf.Tensor, new_ids: tf.Tensor) -> list[tf.Tensor]:
        new_rows = RowValues(merge, edit, facts).of(added, within=facts[Rows])
        return [tf.concat([rows, new_rows], 0), tf.concat([ids, tf.cast(new_ids, tf.int64)], 0)]

    longer = edit.emit(append, body.args[index].output, old_ids, merge.ids, like=added.node)
    for position, value in zip((index, len(body.results) - 1), longer):
        edit.set_input(body.sink, position, edit.emit(tf.identity, value, like=added.node))

    def densify(rows: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        summed = tf.math.unsorted_segment_sum(rows, ids, sparse.height.rows)
        return edit.tensor(start) + summed

    users = list(total.uses)
    dense = edit.emit(densify, total, loop.outputs[-1])
    dense.shape = dense.shape.merge_with(whole)
    for user, position in users:
        edit.set_input(user, position, dense)


def _stacked(loop: Node, index: int, context: Context) -> tuple[Node, Sparse, Node] | None:
    """The write and the stack of a list that gets a sparse item in each round, as under `map_fn`."""
    facts, (test, body) = context.facts, calls.bodies(loop)
    live, write = facts[Liveness], skip(body.results[index]).node
    if write.op != "TensorListSetItem" or loop.inputs[index].op != "TensorListReserve" or live(test.args[index].output):
        return None
    if live.users(body.args[index].output) != [write] or not _counts_rounds(skip(write.inputs[1]), facts):
        return None
    sparse, users = facts[Rows](write.inputs[2]), live.users(loop.outputs[index])
    if not (sparse and sparse.leaves and sparse.is_zero_elsewhere and write.inputs[2].shape.is_fully_defined()):
        return None
    gains = is_large(sparse.height.rows, write.inputs[2].shape) and [user.op for user in users] == ["TensorListStack"]
    is_free = target_of(loop, facts, context.options) is not Target.XLA and not reaches_a_result(loop.outputs[index])
    return (write, sparse, users[0]) if gains and is_free else None


def _counts_rounds(value: Value, facts: Facts) -> bool:
    graph = value.node.graph
    step = skip(graph.results[graph.args.index(value.node)]).node if value.op == ARG else None
    return step is not None and step.op == "AddV2" and step.inputs[0] is value and facts[Constants](step.inputs[1]) == 1


def _collect_stack(loop: Node, index: int, context: Context) -> None:
    """The list stays empty. Two new loop variables hold the rows, and their places in the stack."""
    found = _stacked(loop, index, context)
    assert found is not None
    (write, sparse, stack), edit, body = found, context.edit, calls.bodies(loop)[1]
    item, length = write.inputs[2], sparse.height.rows
    shapes = tf.TensorShape([None, *item.shape[1:]]), tf.TensorShape([None])
    starts = edit.emit(lambda: list(map(_nothing, shapes, (item.dtype, tf.int64))))
    old = [calls.add_operand(loop, start)[body] for start in starts]
    merge = Merge([ids_of(leaf) for leaf in sparse.leaves], length, item.node, context)

    def append(rows: tf.Tensor, ids: tf.Tensor, new_ids: tf.Tensor, place: tf.Tensor) -> list[tf.Tensor]:
        new_rows = RowValues(merge, edit, context.facts).of(item, within=context.facts[Rows])
        new_ids = tf.cast(new_ids, tf.int64)
        new_ids = tf.where(new_ids < length, new_ids + tf.cast(place, tf.int64) * length, tf.constant(-1, tf.int64))
        return [tf.identity(tf.concat(parts, 0)) for parts in ([rows, new_rows], [ids, new_ids])]

    for position, value in zip((-2, -1), edit.emit(append, *old, merge.ids, write.inputs[1], like=write)):
        edit.set_input(body.sink, len(body.results) + position, value)
    edit.replace(write.output, write.inputs[0])

    def densify(rows: tf.Tensor, ids: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
        summed = tf.math.unsorted_segment_sum(rows, ids, tf.cast(count, tf.int64) * length)
        return tf.reshape(summed, [-1, *item.shape])

    edit.replace(stack.output, edit.emit(densify, *loop.outputs[-2:], loop.inputs[index].node.inputs[1], like=stack))


def _nothing(shape: tf.TensorShape, dtype: tf.DType | None) -> tf.Tensor:
    """No rows, of a length that is hidden: Grappler would go on taking the size for 0 after the loop."""
    return tf.compat.v1.placeholder_with_default(tf.zeros([0, *shape[1:]], dtype), shape)
