"""An update can be sparse while something else still needs its gradient whole, and the step then costs the table."""

from collections.abc import Iterable

from graphfix._analysis.base import Facts
from graphfix._engine.rules import Promise, Stage, Warned, named_repair
from graphfix._ir.graph import Value
from graphfix._source import as_written
from graphfix.passes.sparse.rows.rowwise import is_long, whole_user
from graphfix.passes.sparse.rows.sparsity import DENSIFIERS, Rows, rows_of

dense_copy = named_repair(
    "dense-copy",
    "Warn of an op that needs a dense copy of a gradient whose update touches only its rows.",
    promise=Promise.ONLY_WARNS,
    stage=Stage.SPEED,
)


def dense_copies(applied: Iterable[tuple[Value, int]], facts: Facts) -> list[Warned]:
    """`applied` has the values that go into sparse updates, each with its table's length."""
    lengths = {facts.root(rows_of(value.node)): rows for value, rows in applied if value.op in DENSIFIERS}
    nodes = (node for graph in facts.module.graphs() for node in graph.nodes.values() if node.op in DENSIFIERS)
    warnings = []
    for node in nodes if facts.is_on(dense_copy.name) else ():
        rows = lengths.get(facts.root(rows_of(node)))
        sparse = facts[Rows](node.output) if rows else None
        if sparse is None or sparse.height.rows != rows or not is_long(sparse, facts):
            continue
        if (user := whole_user(node.output, facts)) and user is not user.graph.sink:
            message = f"This {as_written(user.op)} needs a dense copy of a gradient of {rows:,} rows, so each step"
            advice = "Measure the gradient with elementwise ops and reductions, or move this out of the step."
            warnings.append(Warned(f"{message} still costs the whole table.", advice, at=user, rule=dense_copy.name))
    return warnings
