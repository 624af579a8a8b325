"""Chooses a method for each of a step's tables. Nothing here changes the graph."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from graphfix._analysis.base import Facts
from graphfix._analysis.op_kinds import READS
from graphfix._analysis.variables import handle_of, outermost, spread
from graphfix._engine.options import Options
from graphfix._engine.rules import Decline
from graphfix._ir.calls import FOLDED, is_folded_call
from graphfix._ir.graph import Node, Value
from graphfix._source import describe
from graphfix._sparse_options import SparseOptions
from graphfix.passes.sparse.rows.merging import batch_size
from graphfix.passes.sparse.rows.placement import costs_for, is_remote
from graphfix.passes.sparse.rows.reads import table_record, uses_of
from graphfix.passes.sparse.runtime import xla
from graphfix.passes.sparse.updates import arithmetic, obstacles, wording
from graphfix.passes.sparse.updates.column_tables import is_by_columns
from graphfix.passes.sparse.updates.grouping import group_tables
from graphfix.passes.sparse.updates.idle import idle_step
from graphfix.passes.sparse.updates.layouts import layout_for
from graphfix.passes.sparse.updates.native_choice import try_kernels
from graphfix.passes.sparse.updates.plan import Method, Site, StepPlan, TablePlan
from graphfix.passes.sparse.updates.program import seems_to_settle
from graphfix.passes.sparse.updates.scattering import is_measured, linear_leaf
from graphfix.passes.sparse.updates.totals import multiple_of_squares, totals_of
from graphfix.passes.sparse.updates.updates import Update, Updates, outside_user
from graphfix.passes.sparse.updates.watchability import Watchability, is_in_shared_function

_TOO_SMALL = "the table is too small to gain, for a batch of this size"


def make_plan(facts: Facts, options: Options) -> StepPlan:
    plan = StepPlan()
    planned: set[int] = set()
    for update in (update for graph in facts.module.graphs() for update in facts[Updates].in_graph(graph)):
        if id(update) not in planned:
            plan.tables.append(table := plan_table(update, facts, options))
            planned.update(id(site.update) for site in table.sites if table.method is not Method.DENSE)
    if any(table.is_native for table in plan.tables):
        for table in plan.tables:
            if table.reason == _TOO_SMALL:
                _join_the_others(table, facts, options)
    plan.to_unfold = _to_unfold(plan.tables, facts)
    if plan.to_unfold:
        return plan
    if options.host is not None:
        roots = [
            root for table in plan.tables if table.method not in (Method.ROWS, Method.LAZY) for root in table.roots
        ]
        plan.handles_to_specialize = [root for root in roots if is_in_shared_function(root, facts)]
    plan.groups = group_tables([t for t in plan.tables if t.method not in (Method.DENSE, Method.SCATTER)], facts)
    return plan


def _to_unfold(tables: Sequence[TablePlan], facts: Facts) -> list[Node]:
    """The folded updates that no native op will replace, and the folded lookups of variables that stay dense."""
    replaced = {write for table in tables if table.is_native for site in table.sites for write in site.update.writes}
    sparse = {outermost(table.update.table, facts) for table in tables if table.method is not Method.DENSE}
    folded = (node for graph in facts.module.graphs() for node in graph.nodes.values() if FOLDED in node.attrs)
    return [x for x in folded if not (x in replaced if is_folded_call(x) else outermost(handle_of(x), facts) in sparse)]


def plan_table(update: Update, facts: Facts, options: Options) -> TablePlan:
    record = table_record(update.table, update.shape(update.table), facts)
    table = TablePlan(record, update, costs_for(update.table, facts, options), batch_size(update.sources, facts))
    if is_by_columns(update.table):
        table.by_columns, table.record = True, replace(record, shape=record.shape[::-1])
    try:
        table.method = _choose(table, facts, options)
    except Decline as decline:
        _note(table, Method.DENSE, decline)
        table.is_native = False
    if table.method in (Method.ROWS, Method.LAZY, Method.DEFERRED):
        try_kernels(table, facts, options)
    return table


def _join_the_others(table: TablePlan, facts: Facts, options: Options) -> None:
    """A small table costs mostly the launching of its ops. Beside large ones, it shares their native op instead."""
    with contextlib.suppress(Decline):
        found = _start_with_site(table, facts).arithmetic
        if found.unknown is None and found.program.has_static_shapes:
            _find_reads(table, table.roots, facts)
            try_kernels(table, facts, options)
    if table.is_native:
        _plan_totals(table, facts, options)
        _note(table, Method.ONE_PASS, Decline("the table is so small that a pass over all of it costs little"))


def _start_with_site(table: TablePlan, facts: Facts) -> Site:
    handles = list(table.update.variables)
    table.sites = [Site(table.update, handles, arithmetic.of_update(table.update, handles, facts))]
    table.roots = [outermost(handle, facts) for handle in handles]
    return table.sites[0]


def _is_only_writer(table: TablePlan, facts: Facts) -> bool:
    return all(user.op in READS or user in table.update.writes for user in _users(table, facts))


def _plan_totals(table: TablePlan, facts: Facts, options: Options) -> None:
    """The sums of one pass are still true in the next step only if no other write can go unseen."""
    if table.is_native and table.totals and _is_only_writer(table, facts):
        table.keeps_totals = facts[Watchability].allows(table.roots, options)


def _note(table: TablePlan, method: Method, decline: Decline) -> None:
    table.method, table.reason, table.advice = method, decline.outcome.message, decline.outcome.advice


def _choose(table: TablePlan, facts: Facts, options: Options) -> Method:
    update = table.update
    remote = any(is_remote(handle, facts) for handle in update.variables)
    if not table.by_columns and (leaf := linear_leaf(update, facts)) and (remote or not is_measured(update, leaf)):
        return Method.SCATTER
    if remote:
        raise Decline(*obstacles.REMOTE)
    if update.stale or any(handle_of(write) not in update.variables for write in update.writes):
        raise Decline("the update uses a copy of the table from before another write")
    if not options.of(SparseOptions).is_lazy and not table.costs.favours_rows(
        update.rows, update.shape(update.table), table.ids
    ):
        raise Decline(_TOO_SMALL)

    site = _start_with_site(table, facts)
    if options.of(SparseOptions).is_lazy:
        if dense := update.dense_input(facts):
            raise obstacles.dense_share(dense.node)
        return Method.LAZY
    try:
        site.idle_step = idle_step(update, site.handles, facts)
    except Decline as no_closed_form:
        return _pass_over_rows(table, no_closed_form, facts, options)
    if site.idle_step.changes_nothing and not table.by_columns:
        return Method.ROWS
    if site.idle_step.changes_nothing:
        _find_reads(table, table.roots, facts)
        if table.totals:
            raise obstacles.needs_all_rows(table.totals[0].reduction)
        return Method.ROWS
    facts[Watchability].require(table.roots, options)
    if not all(update.shape(handle).is_fully_defined() for handle in site.handles):
        raise Decline("the shape of the rows is not known while tracing")
    try:
        facts[Watchability].check_readers(table.roots)
        _defer(table, facts)
    except Decline as decline:
        table.sites, table.layout = [site], None
        return _pass_over_rows(table, decline, facts, options)
    return Method.DEFERRED


def _users(table: TablePlan, facts: Facts) -> list[Node]:
    return [user for root in table.roots for user in spread(root, facts)[1]]


def _defer(table: TablePlan, facts: Facts) -> None:
    """Every use of the variables must be an update with a like idle step, a lookup, or a sum of squares."""
    for user in _users(table, facts):
        if user.op not in READS and not any(user in site.update.writes for site in table.sites):
            table.sites.append(_other_site(user, table, facts))
    dtypes = {value.dtype for value in table.update.variables.values()}
    steps = [site.idle_step for site in table.sites if site.idle_step]
    layouts = {(layout_for(step, dtype, facts), dtype) for step in steps for dtype in dtypes}
    if len(layouts) != 1:
        raise Decline("the step updates the table in more than one way", "Give each optimizer a step of its own.")
    layout = table.layout = layouts.pop()[0]
    _find_reads(table, [table.roots[index] for index in layout.moving], facts)
    is_linear = not (layout.damping or layout.floors or layout.erased)
    alike = len({tuple(table.update.shape(handle)) for handle in table.update.variables}) == 1
    for total in table.totals:
        if table.by_columns or not (is_linear and alike) or multiple_of_squares(total, facts) is None:
            raise obstacles.needs_all_rows(total.reduction)


def _other_site(user: Node, table: TablePlan, facts: Facts) -> Site:
    update = facts[Updates].of(user)
    by_root = {outermost(handle, facts): handle for handle in update.variables} if update else {}
    if update is None or update.stale or set(by_root) != set(table.roots):
        raise Decline(
            f"the step also uses the table in another way, {describe(user.line)}",
            "Move that use out of the step; from outside, the table always looks current.",
        )
    handles = [by_root[root] for root in table.roots]
    return Site(update, handles, arithmetic.of_update(update, handles, facts), idle_step(update, handles, facts))


def _find_reads(table: TablePlan, guarded: list[Value], facts: Facts) -> None:
    """Raises Decline if anything but an update or a total needs the whole of a `guarded` variable."""
    users = _users(table, facts)
    updates = filter(None, (facts[Updates].of(user) for user in users if user.op not in READS))
    inside = {node for update in updates for node in (*update.writes, *(value.node for value in update.values))}
    table.reads, table.totals = [], []
    for read in dict.fromkeys(user for user in users if user.op in READS):
        table.reads.append(uses := uses_of(read, facts))
        if outermost(handle_of(read), facts) in guarded and outside_user(uses, inside, facts):
            totals = totals_of(read, facts) if read.op == "ReadVariableOp" else []
            within = inside | {value.node for total in totals for value in total.values}
            if outsider := outside_user(uses, within, facts, ends={total.reduction for total in totals}):
                raise obstacles.needs_all_rows(outsider)
            table.totals += [total for total in totals if total.reads[0] is read]


def _pass_over_rows(table: TablePlan, obstacle: Decline, facts: Facts, options: Options) -> Method:
    """For an update that works row by row, but cannot be deferred. Otherwise the obstacle is raised again."""
    found, write = table.sites[0].arithmetic, table.update.writes[-1]
    if found.unknown is not None or not found.program.has_static_shapes:
        raise obstacle
    obstacle = wording.in_the_users_words(table, facts) or obstacle
    if options.host is None or options.target == "xla" or facts.sites.compiles(write):
        raise obstacle
    _find_reads(table, table.roots, facts)
    try_kernels(table, facts, options)
    may_settle = not table.totals and _is_only_writer(table, facts) and seems_to_settle(found.program)
    if may_settle and facts[Watchability].allows(table.roots, options):
        return Method.SETTLED
    if not table.is_native and not can_compile_pass(table, options):
        raise obstacle
    _plan_totals(table, facts, options)
    _note(table, Method.ONE_PASS, obstacle)
    return Method.ONE_PASS


def can_compile_pass(table: TablePlan, options: Options) -> bool:
    large = table.update.shape(table.update.table).num_elements() >= table.costs.compiled_pass
    return large and options.may_compile and bool(table.device) and xla.works_on(table.device)
