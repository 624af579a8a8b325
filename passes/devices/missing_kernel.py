"""Writes an op in other ops, where its target has no kernel for it.

In a sparse update, every tensor keeps one row for each id of the batch, so no shape depends on the ids. Equal ids
compute equal rows and scatter them to the same place.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.kernels import Target, has_kernel, target_of
from graphfix._engine.rules import Context, Declined, Outcome, Promise, Repaired, Restructured, Stage, rule
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import CALLS, named_inputs, skip
from graphfix.passes.sparse.rows.merging import unable_to_wrap
from graphfix.passes.sparse.rows.placement import colocate, is_remote
from graphfix.passes.sparse.rows.reads import Lookup
from graphfix.passes.sparse.runtime.store import keep_out_of_clusters
from graphfix.passes.sparse.updates.sparse_apply_ops import FORMULAS, Rows, flags

Update = Callable[[Rows, tf.Tensor], Rows]


@rule("missing-kernel", on=FORMULAS, promise=Promise.SAME_VALUES, stage=Stage.TARGET)
def missing_kernel(node: Node, context: Context) -> Outcome | None:
    """Write a sparse-apply op as gather, update and scatter, where the GPU, XLA or the CPU has no kernel for it."""
    facts, edit = context.facts, context.edit
    target = target_of(node, facts, context.options)
    if has_kernel(node, target):
        return None
    fault = f"There is no {target.value} kernel for {node.op} on {node.attr('T').name}"
    if target is not Target.XLA and node.attr("use_locking") and is_remote(node.inputs[0], facts):
        return Declined(
            f"{fault}, and separate ops would lose its lock against other workers.", "Keep the table on the CPU."
        )

    inputs = named_inputs(node)
    tables = [inputs.pop(name) for name, value in list(inputs.items()) if value.dtype == tf.resource]
    ids, grad = inputs.pop("indices"), inputs.pop("grad")
    method = _once if _is_unique(facts.root(ids)) else _in_turn
    if target is Target.XLA and (unmerged := _before_merging(skip(ids), skip(grad))):
        method, (ids, grad) = _summed, unmerged

    def build(tables: list[tf.Tensor], ids: tf.Tensor, grad: tf.Tensor, scalars: dict[str, tf.Tensor]) -> None:
        update = functools.partial(FORMULAS[node.op], **scalars, **flags(node))
        rows = tuple(tf.raw_ops.ResourceGather(resource=table, indices=ids, dtype=grad.dtype) for table in tables)
        for row in rows:
            row.set_shape(grad.shape)
        places = unable_to_wrap(ids, None) if target is Target.GPU else ids
        for table, new in zip(tables, method(update, rows, ids, grad)):
            keep_out_of_clusters(tf.raw_ops.ResourceScatterUpdate(resource=table, indices=places, updates=new))

    edit.emit(build, tables, ids, grad, inputs, in_place_of=[node])
    edit.remove(node)
    colocate(edit, tables[0], facts)
    if lacking := sorted({new.op for new in edit.created if not has_kernel(new, target)}):
        return Declined(f"{fault}, nor for {', '.join(lacking)}, which would replace it.", "Keep the table in float32.")
    return Repaired(f"{fault}. The op now gathers its rows, updates them and scatters them back.")


@rule(
    "missing-gather-kernel",
    on="ResourceGatherNd",
    promise=Promise.SAME_VALUES,
    stage=Stage.TARGET,
    group="missing-kernel",
)
def missing_gather_kernel(node: Node, context: Context) -> Outcome | None:
    """Write gather_nd on a variable as a gather of rows and a gather_nd within them, which XLA can compile."""
    edit = context.edit
    if target_of(node, context.facts, context.options) is not Target.XLA or has_kernel(node, Target.XLA):
        return None
    # For this op's gradient, its function also returns the handle, and XLA then mixes up the other results.
    calls = [site for site in context.facts.sites.of(node.graph) if site.op in CALLS]
    if returning := [call for call in calls if any(value.dtype == tf.resource for value in call.outputs)]:
        for call in returning:
            edit.inline_call(call)
        return Restructured()

    def build(table: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
        fetch = functools.partial(tf.raw_ops.ResourceGather, resource=table, dtype=node.output.dtype)
        return Lookup(node, node).take(indices, lambda ids: fetch(indices=ids))

    edit.replace(node.output, edit.emit(build, *node.inputs, in_place_of=[node]))
    edit.remove(node)
    return Repaired("There is no XLA kernel for gather_nd on a variable. It now gathers rows, then picks from them.")


@rule(
    "missing-bfloat16-kernel",
    on={*kinds.CURVED, "SoftplusGrad"},
    promise=Promise.SAME_VALUES,
    group="missing-kernel",
    stage=Stage.TARGET,
)
def missing_bfloat16_kernel(node: Node, context: Context) -> Outcome | None:
    """Compute an elementwise op in float32 where the GPU has no kernel for it in bfloat16."""
    edit = context.edit
    if node.output.dtype != tf.bfloat16 or target_of(node, context.facts, context.options) is not Target.GPU:
        return None
    if has_kernel(node, Target.GPU):
        return None

    def build(*operands: tf.Tensor) -> tf.Tensor:
        widened = dict(zip(named_inputs(node), (tf.cast(operand, tf.float32) for operand in operands)))
        return tf.cast(getattr(tf.raw_ops, node.op)(**widened), tf.bfloat16)

    edit.replace(node.output, edit.emit(build, *node.inputs))
    if not all(has_kernel(new, Target.GPU) for new in edit.created):
        return None
    return Repaired(f"There is no GPU kernel for {node.op} on bfloat16. It is now computed in float32.")


def _once(update: Update, rows: Rows, ids: tf.Tensor, grad: tf.Tensor) -> Rows:
    """No id is repeated."""
    return update(rows, grad)


def _summed(update: Update, rows: Rows, ids: tf.Tensor, grad: tf.Tensor) -> Rows:
    """Each row is updated once, by the sum of its gradients."""
    _, group = _groups(ids)
    return update(rows, tf.gather(tf.math.unsorted_segment_sum(grad, group, tf.size(group)), group))


def _in_turn(update: Update, rows: Rows, ids: tf.Tensor, grad: tf.Tensor) -> Rows:
    """As the CPU kernels do: a row is updated once for each time that its id occurs, in the order of the batch."""
    order, group = _groups(ids)
    sizes = _place(tf.ones_like(group), group)
    first, count = tf.gather(tf.cumsum(sizes, exclusive=True), group), tf.gather(sizes, group)
    column = tf.concat([[tf.size(group)], tf.ones([tf.rank(grad) - 1], tf.int32)], 0)

    def take_turn(turn: tf.Tensor, rows: Rows) -> tuple[tf.Tensor, Rows]:
        updated = update(rows, tf.gather(grad, tf.gather(order, first + tf.minimum(turn, count - 1))))
        due = tf.reshape(turn < count, column)
        return turn + 1, tuple(tf.ensure_shape(tf.where(due, new, old), old.shape) for new, old in zip(updated, rows))

    turns = tf.reduce_max(count)
    return tf.while_loop(lambda turn, _: turn < turns, take_turn, (tf.constant(0, tf.int64), rows))[1]


def _groups(ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A stable order that brings equal ids together, and for each id the number of its run in that order.

    Both are int64, because a GPU does int32 arithmetic on the host.
    """
    ids = tf.cast(ids, tf.int64)
    ranked, order = tf.math.top_k(ids, tf.size(ids))
    previous = tf.concat([ranked[:1], ranked[:-1]], 0)
    run = tf.cumsum(tf.cast(tf.not_equal(ranked, previous), tf.int64))
    return tf.cast(order, tf.int64), _place(run, order)


def _place(numbers: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """Zeros, with each number added at its position. A GPU has no int64 kernel for this."""
    return tf.cast(tf.math.unsorted_segment_sum(tf.cast(numbers, tf.int32), positions, tf.size(numbers)), tf.int64)


def _is_unique(ids: Value) -> bool:
    return ids.op == "Unique" and ids.index == 0


def _before_merging(ids: Value, grad: Value) -> tuple[Value, Value] | None:
    """The ids and rows that were merged with `tf.unique`, whose result has no static shape."""
    if _is_unique(ids) and grad.op == "UnsortedSegmentSum" and skip(grad.node.inputs[1]) is ids.node.outputs[1]:
        return ids.node.inputs[0], grad.node.inputs[0]
    return None
