"""Replaces a dense update by the same arithmetic on the touched rows."""

from collections.abc import Callable

import tensorflow as tf

from graphfix._analysis.liveness import Liveness
from graphfix._engine.rules import Context
from graphfix._ir.graph import Node, Value
from graphfix._runtime.store import Table
from graphfix.passes.sparse.merging import Merge, ids_of
from graphfix.passes.sparse.rowwise import RowValues
from graphfix.passes.sparse.updates.fusing import Fusion
from graphfix.passes.sparse.updates.updates import Update
from graphfix.passes.sparse.variables import ASSIGNS, handle_of

RowsByHandle = dict[Value, tf.Tensor]


def merge_ids(update: Update, context: Context) -> Merge:
    return Merge(update.sources, update.rows, update.writes[-1], context)


def apply_to_rows(
    update: Update,
    merge: Merge,
    context: Context,
    load: Callable[[tf.Tensor], RowsByHandle],
    store: Callable[[tf.Tensor, RowsByHandle], None],
    fusion: Fusion | None = None,
) -> None:
    """`load` gives each variable's rows before the update, and `store` takes them after it."""
    edit, facts = context.edit, context.facts

    def run(ids: tf.Tensor, rows: RowValues) -> None:
        state = load(ids)
        rows.known |= {read.output: state[handle_of(read)] for read, write in update.follows.items() if write is None}
        for write in update.writes:
            handle = handle_of(write)
            state[handle] = _after(write, state[handle], rows)
            rows.known |= {read.output: state[handle] for read, seen in update.follows.items() if seen is write}
        store(ids, state)

    def build() -> None:
        return fusion.run(run) if fusion else run(edit.tensor(merge.ids), RowValues(merge, edit, facts))

    facts[Liveness].let_go(update.values)
    like = next(write for write in reversed(update.writes) if handle_of(write) is update.table)
    edit.emit(build, like=like, in_place_of=[*update.writes, *update.follows], after=update.follows, share=True)
    for write in update.writes:
        edit.remove(write)


def apply_immediately(update: Update, context: Context) -> None:
    """Gather, update, scatter: idle rows stand still."""
    edit = context.edit
    written = {handle_of(write) for write in update.writes}

    def table(handle: Value) -> Table:
        return Table(edit.tensor(handle), update.variables[handle].dtype, update.shape(handle))

    def load(ids: tf.Tensor) -> RowsByHandle:
        return {handle: table(handle).gather(ids) for handle in update.variables}

    def store(ids: tf.Tensor, state: RowsByHandle) -> None:
        with tf.control_dependencies(list(state.values())):
            for handle, rows in state.items():
                if handle in written:
                    table(handle).scatter(ids, rows)

    apply_to_rows(update, merge_ids(update, context), context, load, store)


def _after(write: Node, old: tf.Tensor, rows: RowValues) -> tf.Tensor:
    if write.op in ASSIGNS:
        change = rows.of(write.inputs[1])
    else:
        values, ids = rows.edit.tensor(write.inputs[2]), rows.edit.tensor(write.inputs[1])
        if values.shape.rank == 0:
            values = tf.broadcast_to(values, tf.concat([tf.shape(ids), tf.shape(old)[1:]], 0))
        if write.op == "ResourceScatterUpdate":
            return tf.tensor_scatter_nd_update(old, rows.merge.indices(ids_of(write))[..., None], values)
        change = rows.summed(write, values)
    return old + change if "Add" in write.op else old - change if "Sub" in write.op else change
