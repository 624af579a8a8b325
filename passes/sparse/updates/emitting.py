"""Builds the ops that a plan calls for."""

import functools
from collections.abc import Callable
from typing import Any

from graphfix._engine.rules import Context
from graphfix.passes.sparse.rows.merging import Merge, is_looked_up
from graphfix.passes.sparse.rows.placement import colocate
from graphfix.passes.sparse.updates.native_emitter import NativeEmitter
from graphfix.passes.sparse.updates.ops_emitter import OpsEmitter
from graphfix.passes.sparse.updates.plan import Method, StepPlan, TablePlan
from graphfix.passes.sparse.updates.scattering import linear_leaf, scatter_directly


def emit(plan: StepPlan, context: Context) -> None:
    """The plan refers to the graph as it was, so nothing is replaced or removed until every update is built."""
    edit, facts = context.edit, context.facts
    merges: dict[Any, Merge] = {}
    emitters = [
        (NativeEmitter if group.tables[0].is_native else OpsEmitter)(group, merges, context) for group in plan.groups
    ]
    scattered = [table for table in plan.tables if table.method is Method.SCATTER]
    steps: list[tuple[TablePlan, Callable[[], None]]] = [(emitter.first, emitter.update) for emitter in emitters]
    steps += [(table, functools.partial(_scatter, table, context)) for table in scattered]
    steps += [(emitter.first, emitter.replace_reads) for emitter in emitters]
    for table, step in steps:
        mark = edit.mark
        step()
        colocate(edit, table.update.table, facts, since=mark)
    updates = [table.update for table in scattered]
    updates += [site.update for group in plan.groups for table in group.tables for site in table.sites]
    for write in (write for update in updates for write in update.writes):
        edit.remove(write)


def _scatter(table: TablePlan, context: Context) -> None:
    leaf = linear_leaf(table.update, context.facts)
    assert leaf is not None
    scatter_directly(table.update, leaf, context, checked=is_looked_up(leaf, context.facts))
