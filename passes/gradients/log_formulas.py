"""Logs that lose a finite value because what they undo has already overflowed or underflowed."""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.links import same, sources
from graphfix._analysis.provenance import Provenance, Step
from graphfix._engine.rules import Context, Decline, Outcome, Promise, Repaired, Warned, rule
from graphfix._ir.edit import replay
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import IDENTITIES
from graphfix.passes.gradients.across_calls import inline_across
from graphfix.passes.gradients.analysis.ranges import Ranges
from graphfix.passes.gradients.analysis.reach import Reach
from graphfix.passes.gradients.fallbacks import has_fallback
from graphfix.passes.gradients.gradient_edits import FORMULAS, emit_backward

_CARRIERS = kinds.MOVES | IDENTITIES | {"Cast"}
_LINEAR = {"Neg", "Sum", "Identity", "Cast", *kinds.COPIES, *kinds.SCATTERS}
_LONGEST_PATH = 32


@dataclass(frozen=True)
class _Formula:
    written: str
    restated: str
    value: Callable[[tf.Tensor], tf.Tensor]  # of the inner op's input
    gradient: Callable[[tf.Tensor, tf.Tensor], tf.Tensor]  # of the log's gradient and the inner op's output


def _log_softmax_gradient(g: tf.Tensor, p: tf.Tensor) -> tf.Tensor:
    return g - tf.math.multiply_no_nan(p, tf.reduce_sum(g, -1, keepdims=True))


# By the inner op, and what is done to it before the log. The gradient of `1 - s` has already changed the sign of g.
_FORMULAS = {
    ("Softmax", ""): _Formula("log(softmax(x))", "log_softmax(x)", tf.nn.log_softmax, _log_softmax_gradient),
    ("Sigmoid", ""): _Formula(
        "log(sigmoid(x))", "-softplus(-x)", lambda x: -tf.nn.softplus(-x), lambda g, s: g * (1 - s)
    ),
    ("Sigmoid", "1-"): _Formula("log(1 - sigmoid(x))", "-softplus(x)", lambda x: -tf.nn.softplus(x), tf.multiply),
    ("Exp", "1+"): _Formula("log(1 + exp(x))", "softplus(x)", tf.nn.softplus, lambda g, e: g / (1 + 1 / e)),
}


@dataclass(frozen=True)
class _Match:
    formula: _Formula
    inner: Node
    carriers: list[Node]  # the ops that move or pick elements between the inner op and the log, last first
    crossing: Value | None  # the first value on the way that comes from another function


def _match(facts: Facts, log: Node) -> _Match | None:
    value, shift, carriers, crossing = log.inputs[0], "1+" if log.op == "Log1p" else "", [], None
    ranges = facts[Ranges]
    for _ in range(_LONGEST_PATH):
        node = value.node
        ones = [x.shape.rank == 0 and ranges(x).low == ranges(x).high == 1 for x in node.inputs[:2]]
        if node.op in _CARRIERS:
            carriers.append(node)
            value = node.inputs[0]
        elif not shift and ((node.op in kinds.ADDS and any(ones)) or (node.op == "Sub" and ones[0])):
            shift, value = "1-" if node.op == "Sub" else "1+", node.inputs[ones[0]]
        elif shift == "1+" and node.op == "Neg":
            shift, value = "1-", node.inputs[0]
        elif len(copied := sources(facts, value)) == 1 and node.op != "IdentityN":
            crossing, value = crossing or value, copied[0]
        else:
            break
    formula, known = _FORMULAS.get((value.op, shift)), ranges(value)
    if formula is None or not {"": known.zero, "1-": known.includes(1), "1+": known.inf}[shift]:
        return None
    wanted = facts[Reach].is_model_code(log) and not has_fallback(facts, log.output)
    return _Match(formula, value.node, carriers, crossing) if wanted else None


@rule("log-across-calls", on=kinds.LOGS, promise=Promise.SAME_VALUES, group=FORMULAS)
def log_across_calls(node: Node, context: Context) -> Outcome | None:
    """Inline a call that stands between a log and the softmax, sigmoid or exp that it undoes."""
    inlined = False
    while node.alive and (match := _match(context.facts, node)) and match.crossing:
        if not inline_across(match.crossing, context):
            break
        inlined = True
    return Repaired("") if inlined else None


@rule("stable-log", on=kinds.LOGS, promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def stable_log(node: Node, context: Context) -> Outcome | None:
    """Restate log(softmax(x)), log(sigmoid(x)), log(1 - sigmoid(x)) and log(1 + exp(x)), with their gradients."""
    edit, match = context.edit, _match(context.facts, node)
    if match is None:
        return None
    formula = match.formula
    advice = f"Write it as {formula.restated}."
    if match.crossing is not None:
        return Warned(f"{formula.written} can be infinite, and its parts are in different functions.", advice)
    for step in context.facts[Reach].steps(node):
        if not _bypass(step, match, context):
            raise Decline(
                f"{formula.written} can be infinite, but its gradient is in a form that cannot follow.", advice
            )

    def restated(x: tf.Tensor) -> tf.Tensor:
        value = formula.value(x)
        for carrier in reversed(match.carriers):
            value = replay(carrier, [value, *map(edit.tensor, carrier.inputs[1:])])[0]
        return value

    edit.replace(node.output, edit.emit(restated, match.inner.inputs[0]))
    return Repaired(
        f"{formula.written} is infinite for large x, where its true value is not. It is now {formula.restated}."
    )


def _bypass(outer: Step, match: _Match, context: Context) -> bool:
    """Take the log's share out of the gradient of the inner op, and add the gradient of the whole formula after it."""
    edit, facts = context.edit, context.facts
    route = _route(facts, outer, match.inner)
    if route is None or facts[Reach].is_differentiated(outer.node):
        return False
    path, inner = route
    alone = all(node.op != "AddN" for node in path)

    def gradient(g: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        carried = outer.node.output
        for node in path:
            if node.op != "AddN":
                g = replay(node, [g if value is carried else edit.tensor(value) for value in node.inputs])[0]
            carried = node.output
        share = match.formula.gradient(g, output)
        return share if alone else share + edit.tensor(inner.node.output)

    total = emit_backward(edit, inner.node, gradient, outer.gradient, inner.bound["OUT"])
    if not alone:
        zeros = emit_backward(edit, outer.node, tf.zeros_like, outer.gradient)
        edit.replace(outer.node.output, zeros)
    edit.replace(inner.node.output, total)
    return True


def _route(facts: Facts, outer: Step, inner: Node) -> tuple[list[Node], Step] | None:
    """The linear ops that take the log's gradient to the step of the inner op."""
    steps = [step for step in facts[Provenance].steps(inner) if step.parts or inner.op != "Softmax"]
    pending = [(outer.node.output, list[Node]())]
    for value, path in pending:
        if arrived := next((step for step in steps if step.bound["G"] is value), None):
            return path, arrived
        users = [user for user in value.users if facts[Reach].is_used(user) and user.op not in ("Shape", "Size")]
        # A sparse gradient is made dense anew for each of its uses.
        one_way = all(user.op in _LINEAR and same(facts, user.output, users[0].output) for user in users)
        if len(pending) < _LONGEST_PATH and (one_way or [user.op for user in users] == ["AddN"]):
            pending += [(user.output, [*path, user]) for user in users]
    return None
