"""Logs made by hand, for the tests of the text and of the page."""

from graphfix._log.remarks import Remark, TableRecord
from graphfix._log.report import Report

KINDS = [
    ("sparse", "idle rows are caught up when next read", ""),
    ("one pass", "an L2 regularizer moves every row", "Use weight_decay."),
    ("dense", "too small to gain", ""),
]


def table_remark(name, rows, method, cause, advice="", line=1, **drawings):
    table = TableRecord(name, (rows, 16), method, cause)
    outcome, message = "repaired" if method == "sparse" else "declined", f"The update of {table.label}: {cause}."
    return Remark("sparse-apply", outcome, message, advice, "model.py", line, table=table, **drawings)


def many_tables(count, **drawings):
    return Report(
        table_remark(f"field_{i}/embeddings", 1000 * (i + 1), *KINDS[i % 3], **drawings) for i in range(count)
    )
