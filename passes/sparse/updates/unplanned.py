"""Says why a large table stays dense, where no update of it was found that could be planned."""

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.op_kinds import ASSIGNS, MEASURES, READS, WRITES
from graphfix._analysis.provenance import Provenance
from graphfix._analysis.variables import Order, all_accesses, handle_of
from graphfix._engine.rules import Declined
from graphfix._ir.calls import bodies, is_compiled
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import ancestors, upstream, walk
from graphfix._source import an_op
from graphfix.passes.sparse.rows.placement import is_remote, shape_of
from graphfix.passes.sparse.rows.reads import has_lookups, is_large, table_record, uses_of
from graphfix.passes.sparse.rows.sparsity import DENSIFIERS, ELEMENTWISE, REDUCTIONS, Rows
from graphfix.passes.sparse.updates import obstacles
from graphfix.passes.sparse.updates.fused_updates import FUSED
from graphfix.passes.sparse.updates.updates import Updates
from graphfix.passes.sparse.updates.wording import stays_dense


def remote_whole_read(write: Node, facts: Facts) -> Declined | None:
    """On a parameter server an optimizer keeps its own sparse branch, which may still fetch a whole slot."""
    handle = handle_of(write)
    if write.op not in WRITES or not is_remote(handle, facts):
        return None
    if not has_lookups(handle, facts):
        return None
    shape = shape_of(handle, facts)
    for read in upstream(value.node for value in write.inputs):
        if read.op == "ReadVariableOp" and read.output.shape == shape and uses_of(read, facts).others:
            return stays_dense(table_record(handle, shape, facts), *obstacles.REMOTE, write)
    return None


def lost_rows(write: Node, facts: Facts) -> Declined | None:
    """A large table that is looked up, and whose sparse gradient meets an op that no analysis follows."""
    rows, handle = facts[Rows], handle_of(write)
    change = write.inputs[1] if write.op in ASSIGNS else None
    if change is None or not (height := rows.height(change)) or not is_large(height.rows, change.shape):
        return None
    if not has_lookups(handle, facts):
        return _dense_from_outside(write, facts)
    for node in sorted(upstream([change.node]), key=facts[Order].position):
        taken = [*node.inputs, *(result for body in bodies(node) for result in body.results)]
        takes_rows = any(found.leaves and found.height == height for found in filter(None, map(rows, taken)))
        if takes_rows and node.op not in REDUCTIONS | MEASURES and not any(map(rows, node.outputs)):
            reason = f"its gradient goes through {an_op(node.op)}, which graphfix cannot follow row by row"
            table = table_record(handle, change.shape, facts)
            return stays_dense(table, reason, "Clip or scale it with elementwise ops and reductions.", write)
    return None


def _dense_from_outside(write: Node, facts: Facts) -> Declined | None:
    """A table that is updated in a branch, a loop or a call, by a gradient that was dense before it got there."""
    handle, change = handle_of(write), write.inputs[1]
    compiled = filter(is_compiled, facts.sites.enclosing(write.graph))
    if any((rows := facts[Rows](operand)) and rows.leaves for call in compiled for operand in call.inputs):
        return None  # `inline_unless_dense` kept this call, and has said why

    def sources(value: Value) -> list[Value]:
        source = facts.source(value)
        return [source] if source else value.node.inputs if value.op in ELEMENTWISE else []

    def is_gradient(value: Value) -> bool:
        made_outside = value.op in DENSIFIERS and value.node.graph is not write.graph
        return made_outside and facts[Rows].height(value) == facts[Rows].height(change)

    reads = (node for node in all_accesses(handle, facts) if node.op in READS)
    if change.op not in ELEMENTWISE or not any(uses_of(read, facts).lookups for read in reads):
        return None
    # The gradient may reach the table only through its slots.
    written = (node.inputs[1] for node in write.graph.nodes.values() if node.op in ASSIGNS)
    if not any(map(is_gradient, walk(written, sources))):
        return None
    reason = "its gradient is dense before the branch, loop or call that applies it"
    advice = "If a regularizer makes it so, penalise the looked-up rows instead, or use weight_decay."
    return stays_dense(table_record(handle, change.shape, facts), reason, advice, write)


def dense_gradient(write: Node, facts: Facts) -> Declined | None:
    """Any other large table that is looked up and trained, and whose gradient is not sparse when it is applied."""
    handle = handle_of(write)
    if (write.op not in ASSIGNS and write.op not in FUSED) or handle.dtype != tf.resource:
        return None
    if write.op in ASSIGNS and write.inputs[1].op == "XlaCallModule":
        return None  # how graphfix itself scatters rows on a GPU
    shape = shape_of(handle, facts)
    if not shape.is_fully_defined() or not shape.rank or not is_large(max(shape), tf.TensorShape(sorted(shape)[::-1])):
        return None
    accesses = all_accesses(handle, facts)
    if write is not [node for node in accesses if node.op in ASSIGNS or node.op in FUSED][-1]:
        return None
    reads = [uses_of(node, facts) for node in accesses if node.op in READS]
    if not any(uses.lookups for uses in reads) or any(facts[Updates].of(x) for x in accesses if x.op in ASSIGNS):
        return None
    if not any(map(facts[Provenance].from_gradient, write.inputs[1:])):
        return None
    whole = (x for x in ancestors(write.inputs[1:], lambda node: node.op in ELEMENTWISE) if x.shape == shape)
    source = next((x.node for x in whole if x.op not in ELEMENTWISE | READS and not facts[Rows](x)), None)
    reason = obstacles.dense_share(source).outcome if source else Declined("its gradient is dense when it is applied")
    return stays_dense(table_record(handle, shape, facts), reason.message, reason.advice, write)
