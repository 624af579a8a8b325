"""A number that a step computes from a whole table, such as the value of a penalty."""

from dataclasses import dataclass

from graphfix._analysis import op_kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.liveness import Liveness
from graphfix._analysis.variables import Order
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import IDENTITIES
from graphfix._ir.paths import descendants
from graphfix.passes.sparse.rows.rowwise import region
from graphfix.passes.sparse.updates.updates import uniform_source


@dataclass(frozen=True)
class Total:
    reduction: Node
    reads: list[Node]  # of one variable, with no write between them
    values: list[Value]  # the elementwise ops that lead from the reads to the reduction


def totals_of(read: Node, facts: Facts) -> list[Total]:
    """The reductions to one number that take this read, and nothing of the table's shape from elsewhere."""
    live, moment, found = facts[Liveness], facts[Order].moment_of, []
    for value in descendants(read.outputs, lambda node: node.op in op_kinds.ELEMENTWISE):
        for user in live.users(value):
            if (user.op in op_kinds.REDUCTIONS or user.op == "L2Loss") and user.output.shape.num_elements() == 1:
                values = region(user.inputs[:1], facts)
                reads = [x.node for x in values if x.op == "ReadVariableOp" and moment(x.node) == moment(read)]
                others = [x for x in values if x.node not in reads]
                if read in reads and all(_is_elementwise(x, read.output) for x in others):
                    found.append(Total(user, reads, others))
    return found


def multiple_of_squares(total: Total, facts: Facts) -> float | None:
    """If the total is a constant times the sum of the table's squares: that constant."""
    table = total.reads[0].output
    terms = {read.output: (1.0, 1.0) for read in total.reads}  # each is factor * table ** power

    def term(value: Value) -> tuple[float, float] | None:
        known = None if value in terms else facts[Constants](value)
        return terms.get(value) if known is None or known.size != 1 else (float(known.flat[0]), 0.0)

    for value in total.values:
        inputs = list(map(term, value.node.inputs))
        (factor, power), last = inputs[0] or (0.0, 0.0), inputs[-1]
        if last is None or inputs[0] is None:
            continue
        if value.op in IDENTITIES or (value.op == "Cast" and value.dtype == table.dtype):
            terms[value] = last
        elif value.op == "Square" or (value.op == "Pow" and last == (2.0, 0.0)):
            terms[value] = factor**2, 2 * power
        elif value.op == "Mul":
            terms[value] = factor * last[0], power + last[1]
    factor, power = terms.get(total.reduction.inputs[0], (0.0, 0.0))
    if total.reduction.op == "L2Loss":
        return factor**2 / 2 if power == 1 else None
    share = {"Sum": 1, "Mean": 1 / (table.shape.num_elements() or 1)}.get(total.reduction.op)
    return factor * share if share and power == 2 else None


def _is_elementwise(value: Value, table: Value) -> bool:
    computed = value.op in op_kinds.ELEMENTWISE or uniform_source(value) is not None
    return computed and value.shape.is_fully_defined() and value.shape == table.shape
