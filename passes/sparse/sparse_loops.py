"""The gradient of a lookup in a loop is collected as rows, not added into a table of zeros on every round."""

import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.kernels import Target, target_of
from graphfix._analysis.liveness import Liveness, reaches_a_result
from graphfix._engine.rules import Context, Declined, Outcome, Promise, Repaired, Stage, rule
from graphfix._ir import calls
from graphfix._ir.graph import Graph, Node, Value
from graphfix._ir.ops import WHILES, skip
from graphfix.passes.sparse.merging import Merge, ids_of
from graphfix.passes.sparse.rows import Rows, Sparse
from graphfix.passes.sparse.rowwise import RowValues, whole_user
from graphfix.passes.sparse.variables import is_large


@rule("sparse-loops", on=WHILES, promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def sparse_loops(loop: Node, context: Context) -> Outcome | None:
    """Collect the gradient of a lookup in a loop as rows, instead of summing whole tables."""
    facts = context.facts
    for index, total in enumerate(loop.outputs if calls.bodies(loop) else ()):
        found = _summand(loop, index, context)
        if found is None or not total.shape[1:].is_fully_defined() or not facts[Liveness](total):
            continue
        rows = found[1].height.rows
        if not (is_large(rows, total.shape) or context.options.sparse == "lazy"):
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


def _nothing(shape: tf.TensorShape, dtype: tf.DType | None) -> tf.Tensor:
    """No rows, of a length that is hidden: Grappler would go on taking the size for 0 after the loop."""
    return tf.compat.v1.placeholder_with_default(tf.zeros([0, *shape[1:]], dtype), shape)
