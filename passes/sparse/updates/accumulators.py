"""Gradient accumulation: a variable that only gains sparse gradients, and is now and then cleared, is itself sparse.

The step keeps a list of the rows that it has added to. A read of the variable becomes those rows made dense, which
every other rule knows how to follow, and clearing it becomes a scatter.
"""

import functools

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.kernels import Target, target_of
from graphfix._analysis.op_kinds import READS, VARIABLE_SCATTERS
from graphfix._analysis.variables import handle_of, outermost, spread
from graphfix._engine.rules import Context, Decline
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import skip
from graphfix._sparse_options import SparseOptions
from graphfix.passes.sparse.rows.merging import Ids, batch_size, ids_of
from graphfix.passes.sparse.rows.placement import colocate, costs_for, is_remote, shape_of
from graphfix.passes.sparse.rows.reads import uses_of
from graphfix.passes.sparse.runtime.accumulation import IDENTITY, Accumulation
from graphfix.passes.sparse.runtime.store import Table, once_all_are_ready
from graphfix.passes.sparse.updates.idle import idle_step
from graphfix.passes.sparse.updates.updates import Updates, uniform_source
from graphfix.passes.sparse.updates.watchability import Watchability, is_in_shared_function, watches_of


def make_accumulators_sparse(context: Context) -> bool:
    """Whether there was one."""
    facts, options = context.facts, context.options
    if options.host is None or options.of(SparseOptions).is_lazy:
        return False
    nodes = (node for graph in facts.module.graphs() for node in graph.nodes.values())
    roots = dict.fromkeys(outermost(handle_of(node), facts) for node in nodes if clears(node, facts))
    found = {root: additions for root in roots if (additions := _additions(root, context))}
    updates = filter(None, (facts[Updates].of(write) for additions in found.values() for write in additions))
    own_reads = {read for update in updates for read in update.follows}
    watchability = facts[Watchability]  # its scan of the heap outlasts the edits
    for root, additions in found.items():
        _rewrite(root, additions, own_reads, watchability, context)
    return bool(found)


def is_accumulator(handle: Value, context: Context) -> bool:
    """The log tells of the table that an accumulator serves, and not of the accumulator."""
    binding = outermost(handle, context.facts).node.binding
    return any(x.identity == IDENTITY and x.handles[0] is binding for x in watches_of(context.options).steps)


def clears(node: Node, facts: Facts) -> bool:
    if node.op != "AssignVariableOp" or not node.attr("dtype").is_floating:
        return False
    value = skip(node.inputs[1])
    known = None if (source := uniform_source(value)) is None else facts[Constants](source)
    return value.op == "ZerosLike" or (known is not None and not known.any())


def _additions(root: Value, context: Context) -> dict[Node, list[Ids]] | None:
    """The other writes, each with the rows that it may change. None unless all are sparse and there is a gain."""
    facts, options, shape = context.facts, context.options, shape_of(root, context.facts)
    if not (shape.rank and shape.is_fully_defined()) or is_remote(root, facts) or is_in_shared_function(root, facts):
        return None
    additions: dict[Node, list[Ids]] = {}
    for user in spread(root, facts)[1]:
        if target_of(user, facts, options) is Target.XLA:  # the list's length changes from step to step
            return None
        if user.op in VARIABLE_SCATTERS:
            additions[user] = [ids_of(user)]
        elif user.op not in READS and not clears(user, facts):
            if (update := facts[Updates].of(user)) is None or update.stale:
                return None
            try:
                step = idle_step(update, handles := list(update.variables), facts)
            except Decline:
                return None
            if not step.stands_still(handles.index(handle_of(user))):
                return None
            additions[user] = update.sources
    ids = batch_size((ids for sources in additions.values() for ids in sources), facts)
    gains = additions and costs_for(root, facts, options).favours_rows(shape[0], shape, ids)
    return additions if gains and facts[Watchability].allows([root], options) else None


def _rewrite(
    root: Value, additions: dict[Node, list[Ids]], own_reads: set[Node], watchability: Watchability, context: Context
) -> None:
    """`own_reads` belong to the additions, which stay as they are."""
    edit, facts, mark = context.edit, context.facts, context.edit.mark
    users = spread(root, facts)[1]
    clearing = [user for user in users if clears(user, facts)]
    table = Table(root.node.binding, tf.as_dtype(clearing[0].inputs[1].dtype), shape_of(root, facts))
    watch = watchability.keep([table], IDENTITY, lambda: Accumulation(table), None, context.options)
    reads = [x for x in users if x.op == "ReadVariableOp" and x not in own_reads and uses_of(x, facts).others]

    def note(sources: list[Ids]) -> None:
        added = (tf.clip_by_value(tf.cast(ids.flat(edit), tf.int64), 0, table.shape[0] - 1) for ids in sources)
        watch.list_only(tf.unique(tf.concat([watch.listed(), *added], 0)).y)

    def read() -> tf.Tensor:
        ids = watch.listed()
        return tf.math.unsorted_segment_sum(table.gather(ids), ids, table.shape[0])

    def clear() -> None:
        ids = watch.listed()
        # A GPU's scatter of one scalar counts elements in 32 bits, and its scatter of rows in 64.
        zeros = tf.zeros([tf.size(ids), *table.shape[1:]], table.dtype)
        with once_all_are_ready([ids, zeros]):
            table.scatter(ids, zeros)
            watch.list_only(tf.zeros([0], tf.int64))

    for write, sources in additions.items():
        edit.emit(functools.partial(note, sources), in_place_of=[write])
        noted = next(node for node in reversed(edit.created_since(mark)) if node.op == "AssignVariableOp")
        write.graph.add_controls(write, [noted])  # so that a failure never leaves a row unlisted
    for node in reads:
        edit.replace(node.output, edit.emit(read, in_place_of=[node]))
    for node in clearing:
        edit.emit(clear, in_place_of=[node])
        edit.remove(node)
    colocate(edit, root, facts, since=mark)
