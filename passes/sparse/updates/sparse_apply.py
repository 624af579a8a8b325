"""A dense optimizer update of a sparse gradient touches only the rows of the batch."""

from dataclasses import replace

from graphfix._analysis.op_kinds import ASSIGNS, WRITES
from graphfix._analysis.variables import Order, handle_of, spread
from graphfix._engine.rules import Context, Decline, Declined, Outcome, Promise, Restructured, Stage, rule
from graphfix._ir.graph import SINK, Node, Value
from graphfix._ir.paths import downstream
from graphfix.passes.sparse.allocator import keep_freed_memory
from graphfix.passes.sparse.rows import costs
from graphfix.passes.sparse.rows.reads import table_record
from graphfix.passes.sparse.runtime import xla
from graphfix.passes.sparse.updates import obstacles
from graphfix.passes.sparse.updates.accumulators import is_accumulator, make_accumulators_sparse
from graphfix.passes.sparse.updates.column_tables import transposed_gradients, turn
from graphfix.passes.sparse.updates.dense_copy import dense_copies
from graphfix.passes.sparse.updates.emitting import emit
from graphfix.passes.sparse.updates.folded import unfold
from graphfix.passes.sparse.updates.fused_updates import FUSED, spell_out
from graphfix.passes.sparse.updates.group_calls import group_calls, split
from graphfix.passes.sparse.updates.native_choice import missing_kernels
from graphfix.passes.sparse.updates.plan import Method
from graphfix.passes.sparse.updates.planning import make_plan, plan_table
from graphfix.passes.sparse.updates.unplanned import dense_gradient, lost_rows, remote_whole_read
from graphfix.passes.sparse.updates.updates import Updates
from graphfix.passes.sparse.updates.wording import outcome_of, stays_dense, without_xla


@rule("sparse-apply", on={SINK, *WRITES, *FUSED}, promise=Promise.DENSE_RESULT, stage=Stage.SPEED)
def sparse_apply(node: Node, context: Context) -> Outcome | None:
    """Update only the rows that the batch touched, and catch the others up exactly when they are next read."""
    facts = context.facts
    if groups := facts[group_calls]:
        for group in groups:
            split(group, context.edit)
        return Restructured()
    if node.op in FUSED:
        return _spell_out_if_it_gains(node, context) or dense_gradient(node, facts)
    if node.op != SINK:
        if facts[Updates].of(node):
            return None
        return remote_whole_read(node, facts) or lost_rows(node, facts) or dense_gradient(node, facts)
    if node.graph is not facts.module.main:  # one plan covers all graphs
        return None

    if make_accumulators_sparse(context):
        return Restructured()
    plan = make_plan(facts, context.options)
    if plan.to_unfold:
        for folded in plan.to_unfold:
            unfold(folded, facts, context.edit)
        return Restructured()
    if plan.handles_to_specialize:
        for handle in plan.handles_to_specialize:
            spread(handle, facts, specialize=True)
        return Restructured()
    on_their_side = transposed_gradients(facts)  # last, as nothing may come between turning them and `emit`
    unturned = [x for gradient in on_their_side if gradient.node.alive and (x := _turn_if_it_gains(gradient, context))]
    plan = make_plan(facts, context.options) if on_their_side else plan
    sparse = [table for table in plan.tables if table.method is not Method.DENSE]
    uncompiled = [without_xla(table) for table in plan.tables if table.sites and xla.has_failed_on(table.device)][:1]
    if not sparse:  # dense tables are logged here, as the driver asks again after every repair
        declines = [*map(outcome_of, plan.tables), *unturned]
        return replace(declines[0], also=(*declines[1:], *uncompiled)) if declines else None
    copied = [(value, table.update.rows) for table in sparse if not table.by_columns for value in table.update.values]
    warnings: list[Outcome] = [*dense_copies(copied, facts), *missing_kernels(sparse, facts, context.options)]
    emit(plan, context)
    warnings += [*uncompiled, *unturned]
    if any(table.costs is costs.CPU for table in sparse):
        warnings += [replace(remark, at=sparse[0].update.writes[-1]) for remark in keep_freed_memory(context)]
    told = (table for table in sparse if not is_accumulator(table.update.table, context))
    return Restructured(also=(*map(outcome_of, told), *warnings))


def _turn_if_it_gains(gradient: Value, context: Context) -> Declined | None:
    """For a table that is looked up by columns. If it must stay as it is, this says why."""
    facts, module, mark = context.facts, context.facts.module, len(context.facts.module.journal)
    writes = [x for x in downstream([gradient.node]) if x.op in ASSIGNS and x.inputs[1].shape == gradient.shape]
    if (write := max(writes, key=facts[Order].position, default=None)) is None:
        return None
    try:
        handles = turn(gradient, context)
        updates = (update for update in facts[Updates].in_graph(write.graph) if update.table in handles)
        plans = [plan_table(update, facts, context.options) for update in updates]
        if len(plans) == 1 and plans[0].is_native and set(plans[0].roots) == set(handles) and plans[0].reads:
            return None
        reason = next((plan.reason for plan in plans if plan.method is Method.DENSE), obstacles.NEEDS_KERNELS)
    except Decline as decline:
        reason = decline.outcome.message
    module.roll_back(mark)
    context.look_again()
    table = table_record(handle_of(write), gradient.shape, facts)
    advice = "Store the table with one row for each id, and look rows up."
    return stays_dense(table, f"it is looked up along its last axis, and {reason}", advice, write)


def _spell_out_if_it_gains(node: Node, context: Context) -> Outcome | None:
    """A fused dense update is faster than its parts, so it is kept unless they will become sparse."""
    write = spell_out(node, context)
    if not (update := write and context.facts[Updates].of(write)):
        return None
    table = plan_table(update, context.facts, context.options)
    return replace(outcome_of(table), at=node) if table.method is Method.DENSE else Restructured()
