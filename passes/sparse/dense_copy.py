"""An update can be sparse while something else still needs its gradient whole, and the step then costs the table."""

from graphfix._engine.rules import Context, Outcome, Promise, Stage, Warned, rule
from graphfix._ir.graph import Node
from graphfix.passes.sparse.rows import DENSIFIERS, Rows, rows_of
from graphfix.passes.sparse.rowwise import is_long, whole_user


@rule("dense-copy", on=DENSIFIERS, promise=Promise.ONLY_WARNS, stage=Stage.SPEED)
def dense_copy(node: Node, context: Context) -> Outcome | None:
    """Warn of an op that needs a dense copy of a gradient whose update touches only its rows."""
    facts = context.facts
    rows = facts.module.applied_by_rows.get(facts.root(rows_of(node)))
    sparse = facts[Rows](node.output) if rows else None
    if sparse is None or sparse.height.rows != rows or not is_long(sparse, facts):
        return None
    user = whole_user(node.output, facts)
    if user is None or user is user.graph.sink:
        return None
    return Warned(
        f"This {user.op} needs a dense copy of a gradient of {rows:,} rows, so each step still costs the whole table.",
        "Measure the gradient with elementwise ops and reductions, or move this out of the step.",
        at=user,
    )
