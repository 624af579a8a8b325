"""A penalty on weights whose coefficient is the constant 0 is dropped, with its gradient.

Model libraries attach such a regularizer to every table. It changes no weight, but makes each gradient dense.
"""

from collections.abc import Generator

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis
from graphfix._analysis.constants import Constants
from graphfix._analysis.liveness import Liveness
from graphfix._analysis.variables import handle_of
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.calls import bodies
from graphfix._ir.graph import SINK, Node, Value
from graphfix._ir.ops import is_pure
from graphfix._ir.paths import ancestors, descendants
from graphfix.passes.sparse.rows.reads import may_change_gradients
from graphfix.passes.sparse.rows.sparsity import gives_zero, is_zero

_SUMS = kinds.ADDS | {"AddN"}


class _Weights(Analysis[frozenset[Value] | None]):
    """The handles of the variables that a value is computed from, if it takes nothing else but constants."""

    unknown = None

    def transfer(self, value: Value) -> Generator[Value, frozenset[Value] | None, frozenset[Value] | None]:
        node = value.node
        if node.op == "ReadVariableOp":
            return frozenset([handle_of(node)])
        if node.op == "Const" or not (is_pure(node) and node.inputs) or bodies(node):
            return frozenset() if node.op == "Const" or self.facts[Constants](value) is not None else None
        handles: frozenset[Value] = frozenset()
        for operand in node.inputs:
            if (found := (yield operand)) is None:
                return None
            handles |= found
        return handles


class _Dropped(Analysis[frozenset[Value] | None]):
    """If a value is the constant 0 times a function of weights, or a scalar: the handles of those weights."""

    unknown = None

    def transfer(self, value: Value) -> Generator[Value, frozenset[Value] | None, frozenset[Value] | None]:
        node = value.node
        if is_zero(value, self.facts) or (node.op == "Fill" and is_zero(node.inputs[1], self.facts)):
            return frozenset()
        if not gives_zero(node, [node.op != "RealDiv" or index == 0 for index in range(len(node.inputs))]):
            return None
        zeros = []
        for operand in node.inputs:
            zeros.append((yield operand))
        if node.op == "ZerosLike" or not gives_zero(node, [found is not None for found in zeros]):
            return frozenset() if node.op == "ZerosLike" else None
        handles: frozenset[Value] = frozenset()
        for operand, found in zip(node.inputs, zeros):
            found = self.facts[_Weights](operand) if found is None else found
            # A scalar of the batch, such as its size, may scale a penalty. With other data it is no penalty.
            if found is None and operand.shape.rank != 0 and not operand.dtype.is_integer:  # type: ignore[union-attr]
                return None
            handles |= found or frozenset()
        return handles


@rule("zero-penalty", on=SINK, promise=Promise.KEEPS_FINITE_VALUES)
def zero_penalty(sink: Node, context: Context) -> Outcome | None:
    """Drop a penalty on weights whose coefficient is the constant 0, so that their gradients can stay sparse."""
    edit, facts = context.edit, context.facts
    products = [
        node.output
        for node in sink.graph.nodes.values()
        if node.op == "Mul" and node.output.shape.rank == 0 and any(is_zero(x, facts) for x in node.inputs)
    ]
    zeros = descendants(products, through=lambda user: any(facts[_Dropped](x) is not None for x in user.outputs))
    dropped = {x: handles for x in zeros if (handles := facts[_Dropped](x)) and may_change_gradients(handles, context)}
    penalties = [value for value in products if value in dropped and value.uses]
    sums = dict.fromkeys(user for value in dropped for user in value.users if user.op in _SUMS)
    terms = {node: [x for x in node.inputs if x not in dropped] for node in sums if node.output.shape.rank}
    terms = {node: kept for node, kept in terms.items() if kept and _keeps_its_shape(node, kept)}
    if not (penalties or terms):
        return None
    # The tape also computed a gradient for the coefficient, which nothing takes but which would keep the penalty alive.
    inside = list(ancestors(dropped, through=lambda node: node.output in dropped or facts[_Weights](node.output)))
    facts[Liveness].let_go(inside)
    for value in inside:  # some gradient functions make their ops wait for the upstream gradient, only to save memory
        for control in [x for x in value.node.controls if x.outputs and x.output in dropped]:
            sink.graph.remove_control(value.node, control)
    for node in terms:
        kept = [x for x in node.inputs if x not in dropped]
        edit.replace(node.output, kept[0] if len(kept) == 1 else edit.emit(tf.add_n, kept, like=node))
    for value in penalties:
        edit.replace(value, next(x for x in value.node.inputs if is_zero(x, facts)))
    return Repaired(
        "A penalty with a coefficient of 0 is left out of the loss and of the gradient, so it reads no weights.",
        at=next(iter([*(value.node for value in penalties), *terms])),
    )


def _keeps_its_shape(total: Node, kept: list[Value]) -> bool:
    """Whether the dropped terms were not what broadcast the others."""
    return total.op == "AddN" or (kept[0].shape.is_fully_defined() and kept[0].shape == total.output.shape)
