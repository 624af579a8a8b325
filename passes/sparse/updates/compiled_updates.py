"""An update in a compiled function of its own, as tf-keras makes for each variable on a machine with a GPU.

To become sparse it must be inlined, which takes it away from XLA. Dense and uncompiled, it would be slower than stock.
"""

from dataclasses import replace

from graphfix._analysis.effects import holds, is_write
from graphfix._engine.rules import Context, Outcome, Restructured
from graphfix._ir import calls
from graphfix._ir.graph import Node
from graphfix._ir.ops import CALLS
from graphfix.passes.sparse.updates.plan import Method
from graphfix.passes.sparse.updates.planning import plan_table
from graphfix.passes.sparse.updates.updates import Updates
from graphfix.passes.sparse.updates.wording import outcome_of


def inline_unless_dense(call: Node, context: Context) -> Outcome:
    """Declining undoes the edit, so the call then stays compiled."""
    edit, facts = context.edit, context.facts
    pending = [call]
    while pending:
        mark = edit.mark
        edit.inline_call(pending.pop())
        inner = (node for node in edit.created_since(mark) if node.op in CALLS and calls.bodies(node))
        pending += [node for node in inner if holds(node, is_write)]
    if any(calls.bodies(node) and holds(node, is_write) for node in edit.created):
        return Restructured()  # other rules must first bring the gradient into that branch or loop
    edit.sweep()
    updates = {id(update): update for node in edit.created if (update := facts[Updates].of(node))}
    tables = [plan_table(update, facts, context.options) for update in updates.values()]
    if not tables or any(table.method is not Method.DENSE for table in tables):
        return Restructured()
    first, *others = (replace(outcome_of(table), at=call, rule="sparse-apply") for table in tables)
    return replace(first, also=tuple(others))
