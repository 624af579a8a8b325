"""A dense optimizer update of a sparse gradient touches only the rows of the batch."""

from dataclasses import replace

from graphfix._analysis.base import Facts
from graphfix._engine.rules import Context, Declined, Outcome, Promise, Repaired, Stage, rule
from graphfix._ir.calls import bodies, is_compiled
from graphfix._ir.graph import SINK, Node, Value
from graphfix._ir.paths import upstream, walk
from graphfix._runtime import xla
from graphfix.passes.sparse import variables
from graphfix.passes.sparse.dense_copy import dense_copies
from graphfix.passes.sparse.placement import is_remote, shape_of
from graphfix.passes.sparse.rows import DENSIFIERS, ELEMENTWISE, REDUCTIONS, Rows
from graphfix.passes.sparse.updates import obstacles
from graphfix.passes.sparse.updates.accumulators import is_accumulator, make_accumulators_sparse
from graphfix.passes.sparse.updates.emitting import emit
from graphfix.passes.sparse.updates.fused_updates import FUSED, spell_out
from graphfix.passes.sparse.updates.plan import Method
from graphfix.passes.sparse.updates.planning import make_plan, plan_table
from graphfix.passes.sparse.updates.updates import Updates
from graphfix.passes.sparse.updates.wording import outcome_of, stays_dense, without_xla


@rule("sparse-apply", on={SINK, *variables.WRITES, *FUSED}, promise=Promise.DENSE_RESULT, stage=Stage.SPEED)
def sparse_apply(node: Node, context: Context) -> Outcome | None:
    """Update only the rows that the batch touched, and catch the others up exactly when they are next read."""
    facts = context.facts
    if node.op in FUSED:
        return _spell_out_if_it_gains(node, context)
    if node.op != SINK:
        return None if facts[Updates].of(node) else _remote_whole_read(node, facts) or _lost_rows(node, facts)
    if node.graph is not facts.module.main:  # one plan covers all graphs
        return None

    if make_accumulators_sparse(context):
        return Repaired("")
    plan = make_plan(facts, context.options)
    if plan.shared_handles:
        for handle in plan.shared_handles:
            variables.spread(handle, facts, specialize=True)
        return Repaired("")
    sparse = [table for table in plan.tables if table.method is not Method.DENSE]
    if not sparse:  # dense tables are logged here, as the driver asks again after every repair
        declines = list(map(outcome_of, plan.tables))
        return replace(declines[0], also=tuple(declines[1:])) if declines else None
    warnings = dense_copies([(value, table.update.rows) for table in sparse for value in table.update.values], facts)
    emit(plan, context)
    warnings += [without_xla(table) for table in sparse if xla.has_failed_on(table.device)][:1]
    told = (table for table in sparse if not is_accumulator(table.update.table, context))
    return Repaired("", also=(*map(outcome_of, told), *warnings))


def _spell_out_if_it_gains(node: Node, context: Context) -> Outcome | None:
    """A fused dense update is faster than its parts, so it is kept unless they will become sparse."""
    write = spell_out(node, context)
    if not (update := write and context.facts[Updates].of(write)):
        return None
    table = plan_table(update, context.facts, context.options)
    return replace(outcome_of(table), at=node) if table.method is Method.DENSE else Repaired("")


def _remote_whole_read(write: Node, facts: Facts) -> Declined | None:
    """On a parameter server an optimizer keeps its own sparse branch, which may still fetch a whole slot."""
    handle = variables.handle_of(write)
    if write.op not in variables.WRITES or not is_remote(handle, facts):
        return None
    if not variables.has_lookups(handle, facts):
        return None
    shape = shape_of(handle, facts)
    for read in upstream(value.node for value in write.inputs):
        if read.op == "ReadVariableOp" and read.output.shape == shape and variables.uses_of(read, facts).others:
            return stays_dense(variables.table_record(handle, shape, facts), *obstacles.REMOTE, write)
    return None


def _lost_rows(write: Node, facts: Facts) -> Declined | None:
    """A large table that is looked up, and whose sparse gradient meets an op that no analysis follows."""
    rows, handle = facts[Rows], variables.handle_of(write)
    change = write.inputs[1] if write.op in variables.ASSIGNS else None
    if change is None or not (height := rows.height(change)) or not variables.is_large(height.rows, change.shape):
        return None
    if not variables.has_lookups(handle, facts):
        return _dense_from_outside(write, facts)
    for node in sorted(upstream([change.node]), key=facts[Updates].position):
        taken = [*node.inputs, *(result for body in bodies(node) for result in body.results)]
        takes_rows = any(found.leaves and found.height == height for found in filter(None, map(rows, taken)))
        if takes_rows and node.op not in REDUCTIONS | variables.MEASURES and not any(map(rows, node.outputs)):
            reason = f"its gradient goes through {node.op}, which graphfix cannot follow row by row"
            table = variables.table_record(handle, change.shape, facts)
            return stays_dense(table, reason, "Clip or scale it with elementwise ops and reductions.", write)
    return None


def _dense_from_outside(write: Node, facts: Facts) -> Declined | None:
    """A table that is updated in a branch, a loop or a call, by a gradient that was dense before it got there."""
    handle, change = variables.handle_of(write), write.inputs[1]
    compiled = filter(is_compiled, facts.sites.enclosing(write.graph))
    if any((rows := facts[Rows](operand)) and rows.leaves for call in compiled for operand in call.inputs):
        return None  # `inline_unless_dense` kept this call, and has said why

    def sources(value: Value) -> list[Value]:
        source = facts.source(value)
        return [source] if source else value.node.inputs if value.op in ELEMENTWISE else []

    def is_gradient(value: Value) -> bool:
        made_outside = value.op in DENSIFIERS and value.node.graph is not write.graph
        return made_outside and facts[Rows].height(value) == facts[Rows].height(change)

    reads = (node for node in variables.all_accesses(handle, facts) if node.op in variables.READS)
    if change.op not in ELEMENTWISE or not any(variables.uses_of(read, facts).lookups for read in reads):
        return None
    # The gradient may reach the table only through its slots.
    written = (node.inputs[1] for node in write.graph.nodes.values() if node.op in variables.ASSIGNS)
    if not any(map(is_gradient, walk(written, sources))):
        return None
    reason = "its gradient is dense before the branch, loop or call that applies it, as with a regularizer"
    advice = "Use weight_decay, which is a different training, or penalise the looked-up rows."
    return stays_dense(variables.table_record(handle, change.shape, facts), reason, advice, write)
