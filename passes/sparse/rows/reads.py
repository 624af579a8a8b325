"""What a graph does with a table that it reads: looks rows up, asks for its size, or needs it whole."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.liveness import Liveness
from graphfix._analysis.op_kinds import MEASURES, READS
from graphfix._analysis.variables import accesses, handle_of, is_written, outermost
from graphfix._engine.rules import Context
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import descendants
from graphfix._log.remarks import TableRecord
from graphfix.passes.sparse.rows import costs
from graphfix.passes.sparse.rows.owners import Owner, Owners
from graphfix.passes.sparse.runtime.store import Table


def is_large(rows: int, shape: tf.TensorShape, ids: int = 0) -> bool:
    """Whether work on the rows of that many ids beats work on the whole table."""
    return costs.CPU.favours_rows(rows, shape, ids)


def may_change_gradients(handles: Iterable[Value], context: Context) -> bool:
    """Whether an edit may leave a tape around the step with slices or None, where it got a dense gradient.

    That is so if the step trains one of these variables itself, or if this graph serves only calls with no tape.
    """
    if any(is_written(handle, context.facts) for handle in handles):
        return True
    if context.options.host is not None:
        context.options.rely_on_host()
    return context.options.host is not None


@dataclass(frozen=True)
class Lookup:
    """Rows of a variable, taken at the moment of `read`, then cast."""

    read: Node
    gather: Node
    casts: tuple[tf.DType, ...] = ()

    @property
    def ids(self) -> Value:
        return self.gather.inputs[1]

    @property
    def by_coordinates(self) -> bool:
        return self.gather.op in ("GatherNd", "ResourceGatherNd")

    def take(self, ids: tf.Tensor, fetch: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """The lookup's result, given a way to fetch whole rows."""
        if ids.shape.rank is None:
            rows = fetch(tf.reshape(ids, [-1]))
            return self.finish(tf.reshape(rows, tf.concat([tf.shape(ids), tf.shape(rows)[1:]], 0)))
        if not self.by_coordinates:
            return self.finish(fetch(ids))
        first = tf.reshape(ids[..., 0], [-1])
        places = tf.reshape(tf.cast(tf.range(tf.size(first)), ids.dtype), tf.shape(ids[..., :1]))
        return self.finish(tf.gather_nd(fetch(first), tf.concat([places, ids[..., 1:]], -1)))

    def finish(self, rows: tf.Tensor) -> tf.Tensor:
        for dtype in self.casts:
            rows = tf.cast(rows, dtype)
        return rows


@dataclass
class Uses:
    """What becomes of one read: its `copies`, cast or not, are looked up, asked for their size, or needed whole."""

    lookups: list[Lookup] = field(default_factory=list)
    measures: list[Node] = field(default_factory=list)
    others: list[Node] = field(default_factory=list)
    copies: list[Value] = field(default_factory=list)


def is_row_gather(node: Node, facts: Facts) -> bool:
    if node.attr("batch_dims", 0) or node.attr("bad_indices_policy"):
        return False
    if node.op == "GatherV2":
        axis = facts[Constants](node.inputs[2])
        return axis is not None and int(axis.flat[0]) == 0
    if node.op in ("GatherNd", "ResourceGatherNd"):
        return bool(node.inputs[1].shape.rank and node.inputs[1].shape[-1])
    return node.op in ("Gather", "ResourceGather")


def uses_of(read: Node, facts: Facts) -> Uses:
    if read.op != "ReadVariableOp":
        return Uses([Lookup(read, read)]) if is_row_gather(read, facts) else Uses(others=[read])
    uses, live = Uses(), facts[Liveness]
    casts: dict[Value, tuple[tf.DType, ...]] = {read.output: ()}

    def is_copy(user: Node) -> bool:
        return user.op in ("Identity", "Cast") and not user.attr("Truncate") and live.is_live(user)

    for value in descendants([read.output], through=is_copy):
        uses.copies.append(value)
        for user, index in value.uses:
            if is_copy(user):
                casts[user.output] = (*casts[value], user.output.dtype) if user.op == "Cast" else casts[value]
            elif not live.is_live(user):
                continue
            elif index == 0 and is_row_gather(user, facts):
                uses.lookups.append(Lookup(read, user, casts[value]))
            elif user.op in MEASURES and facts[Constants](user.output) is not None:
                uses.measures.append(user)
            else:
                uses.others.append(user)
    return uses


def has_lookups(handle: Value, facts: Facts) -> bool:
    return any(uses_of(user, facts).lookups for user in accesses(handle) if user.op in READS)


def release(uses: Uses, edit: Edit, facts: Facts) -> None:
    """Free a read of the uses that need none of its values."""
    facts[Liveness].let_go(uses.copies)
    facts.module.loosened.update(dict.fromkeys(copy.node for copy in uses.copies))  # Keras reads one for its length
    for node in uses.measures:
        known = facts[Constants](node.output)
        edit.replace(node.output, edit.emit(lambda known=known: tf.constant(known), like=node))


def gather_in_place(lookup: Lookup, edit: Edit) -> None:
    """Take the rows from the variable itself, not from a copy of it."""
    if lookup.gather is lookup.read:
        return
    table = lookup.read.output

    def build(handle: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
        return lookup.take(ids, Table(handle, table.dtype, table.shape).gather)

    rows = edit.emit(build, handle_of(lookup.read), lookup.ids, like=lookup.gather, in_place_of=[lookup.read])
    edit.replace(lookup.gather.output, rows)


def owner(handle: Value, facts: Facts) -> Owner:
    return facts[Owners].of(outermost(handle, facts).node)


def table_record(handle: Value, shape: tf.TensorShape, facts: Facts) -> TableRecord:
    """A table's name, size and line for the log. The caller adds its method and the cause."""
    found = owner(handle, facts)
    return TableRecord(found.name, tuple(shape), line=found.line)


def describe_table(handle: Value, shape: tf.TensorShape, facts: Facts) -> str:
    """A phrase for the log, such as "'words' (1,000 x 64)"."""
    return table_record(handle, shape, facts).label
