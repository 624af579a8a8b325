"""Reasons why an update cannot be sparse, each with advice."""

from graphfix._engine.rules import Decline
from graphfix._ir.graph import Node
from graphfix._source import describe

REMOTE = (
    "the table is on a parameter server, where another worker could write between a gather and its scatter, "
    "or read a row that has not been caught up",
    "Use plain SGD, or an optimizer with a sparse kernel such as tf_keras.optimizers.legacy.Adagrad.",
)


def dense_share(source: Node) -> Decline:
    return Decline(
        "every row gets a share of a dense tensor, as with tied weights, a regularizer or added noise",
        f"The tensor comes from {source.op} {describe(source.line)}. "
        "Only a gradient that comes from lookups alone can be applied row by row.",
    )


def needs_all_rows(user: Node) -> Decline:
    return Decline(
        f"the step needs all of its rows at once {describe(user.line)}, "
        "as a regularizer, tied weights or a norm over the table do",
        "Apply it to the looked-up rows instead, use weight_decay, or move it out of the step.",
    )
