"""Reasons why an update cannot be sparse, each with advice."""

from graphfix._analysis import op_kinds as kinds
from graphfix._engine.rules import Decline
from graphfix._ir.graph import SINK, Node
from graphfix._source import an_op, describe

REMOTE = (
    "the table is on a parameter server, where another worker could write between a gather and its scatter, "
    "or read a row that has not been caught up",
    "Use plain SGD, or an optimizer with a sparse kernel such as tf_keras.optimizers.legacy.Adagrad.",
)
NEEDS_KERNELS = "only graphfix's CPU kernels can update a table by columns"


def dense_share(source: Node) -> Decline:
    """For the op that makes a table-sized tensor which is added to the gradient."""
    if source.op in kinds.CONTRACTIONS:
        what = "the gradient of a matrix product with the whole table, as under tied weights"
    elif "Random" in source.op or "Normal" in source.op:
        what = "random noise"
    else:
        what = f"a dense tensor that comes from {an_op(source.op)}"
    advice = f"It is made {describe(source.line)}. Only a gradient from lookups alone can be applied row by row."
    return Decline(f"every row gets a share of {what}", advice)


def needs_all_rows(user: Node) -> Decline:
    """For the op that takes a whole table, or something made from it row by row."""
    advice = "Apply it to the looked-up rows instead, or move it out of the step."
    if user.op in kinds.CONTRACTIONS:
        what, advice = "a matrix product, as under tied weights", "Sample the rows that are scored, or untie the table."
    elif user.op in kinds.REDUCTIONS | {"L2Loss"}:
        what = "a sum or a norm over the table"
        advice = "If that is a regularizer, penalise the looked-up rows instead, or use weight_decay."
    elif user.op in kinds.ASSIGNS:
        what = "an assignment to another variable, as of an average"
    else:
        what = "a result of the step" if user.op == SINK else f"{an_op(user.op)}"
    return Decline(f"the step needs all of its rows at once {describe(user.line)}, for {what}", advice)
