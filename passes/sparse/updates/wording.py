"""What the log says about a table's update."""

from dataclasses import replace

from graphfix._analysis.base import Facts
from graphfix._analysis.op_kinds import SELECTS
from graphfix._analysis.variables import handle_of
from graphfix._engine.rules import Decline, Declined, Outcome, Repaired, Warned
from graphfix._ir.graph import Node
from graphfix._log.remarks import TableRecord
from graphfix.passes.sparse.rows.sparsity import Rows
from graphfix.passes.sparse.updates.plan import Method, TablePlan
from graphfix.passes.sparse.updates.totals import multiple_of_squares, totals_of

# For each sparse method: a clause for the summary, and a sentence for the remark.
_SPARSE = {
    Method.SCATTER: ("idle rows do not change", "It is linear, so it is one scatter."),
    Method.ROWS: ("idle rows do not change", "The other rows do not change in a dense step either."),
    Method.LAZY: (
        'idle rows stand still, as sparse="lazy" asks',
        'Idle rows stand still, as sparse="lazy" asks. This differs from dense training.',
    ),
    Method.DEFERRED: (
        "idle rows are caught up when next read",
        "Each idle row is caught up before it is next read, so the result is that of the dense update.",
    ),
    Method.SETTLED: (
        "idle rows change only once",
        "Idle rows change once and then rest, so all rows are passed over only in the first step, and again after "
        "the table is used from outside or a rate changes.",
    ),
}


def outcome_of(table: TablePlan) -> Outcome:
    at, label = table.update.writes[-1], table.record.label
    if table.method is Method.DENSE:
        return stays_dense(table.record, table.reason, table.advice, at)
    if table.method is Method.ONE_PASS:
        message = f"The update of {label} is one fused pass over its rows, with no dense gradient: {table.reason}."
        return Repaired(message, table.advice, at, table=replace(table.record, method="one pass", cause=table.reason))
    cause, how = _SPARSE[table.method]
    message = f"The update of {label} touches only the rows in the batch. {how}"
    return Repaired(message, at=at, table=replace(table.record, method="sparse", cause=cause))


def without_xla(table: TablePlan) -> Warned:
    return Warned(
        "XLA cannot compile on this device, so the work on rows runs as separate ops. The results are the same.",
        "On CUDA, check that libdevice is installed. Pass jit_compile=False if XLA is not wanted.",
        table.update.writes[-1],
    )


def stays_dense(record: TableRecord, reason: str, advice: str, at: Node) -> Declined:
    message = f"The update of {record.label} stays dense, and right: {reason}."
    return Declined(message, advice, at, table=replace(record, method="dense", cause=reason))


def _is_cleared_now_and_then(write: Node, facts: Facts) -> bool:
    value = write.inputs[1]
    sides = value.node.inputs[1:] if write.op == "AssignVariableOp" and value.op in SELECTS else ()
    return any((zeros := facts[Rows](side)) and zeros.is_zero_elsewhere and not zeros.leaves for side in sides)


def in_the_users_words(table: TablePlan, facts: Facts) -> Decline | None:
    """Why a row-by-row update needs every row, if it is for one of the usual reasons. The graph shows which."""
    update, sparse = table.update, facts[Rows]
    own_reads = {read: write for read, write in update.follows.items() if handle_of(read) is update.table}
    if totals := [total for read, write in own_reads.items() if not write for total in totals_of(read, facts)]:
        if multiple_of_squares(totals[0], facts) is None:
            return Decline("a regularizer moves every row on every step", "Penalise the looked-up rows instead.")
        return Decline(
            "an L2 regularizer moves every row on every step, in a way that cannot be caught up later",
            "The weight_decay of AdamW would be sparse, and so would a penalty on the looked-up rows, "
            "but either is a different training.",
        )
    if any(_is_cleared_now_and_then(write, facts) for write in update.writes):
        return Decline(
            "gradient accumulation is combined with a use of every row on every step, such as use_ema's average",
            "Use a larger batch in the place of accumulation, if it fits in memory.",
        )
    if any(own_reads.values()) and update.writes[-1].op == "AssignVariableOp":
        return Decline(
            "a constraint is applied to every row after each update",
            "Apply it to the looked-up rows in the model instead, which is a different training.",
        )
    values = (sparse(write.inputs[1]) for write in update.writes if write.op == "AssignVariableOp")
    if any(value is not None and value.is_zero_elsewhere and not value.leaves for value in values):
        return Decline(
            "gradient accumulation adds the rows of several batches, so each update passes over all rows",
            "Use a larger batch instead, if it fits in memory.",
        )
    return None
