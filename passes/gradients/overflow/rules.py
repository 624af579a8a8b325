"""Overflow and underflow: a log or a quotient whose operands leave the range of floats, while it does not."""

import functools
from collections.abc import Callable
from dataclasses import replace

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.links import sources
from graphfix._engine.rules import Context, Decline, Declined, Outcome, Promise, Repaired, Restructured, Warned, rule
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import skip
from graphfix._ir.paths import REACH, RanOut, ancestors, descendants, postorder, walk, within_reach
from graphfix.passes.gradients.algebra import rational
from graphfix.passes.gradients.algebra.norm_guard import is_guard_part
from graphfix.passes.gradients.algebra.powers import POWERS
from graphfix.passes.gradients.backward.across_calls import calls_across, inline_across, nodes_of
from graphfix.passes.gradients.backward.choice import Choice
from graphfix.passes.gradients.backward.edits import FORMULAS
from graphfix.passes.gradients.backward.marked_tanh import is_marked_tanh, unmark
from graphfix.passes.gradients.backward.promises import NONZERO, RESTATED, is_restated
from graphfix.passes.gradients.backward.region import Region, Written, data_inputs, is_formula, is_users_own
from graphfix.passes.gradients.backward.restating import restate
from graphfix.passes.gradients.backward.shortcut import Shortcut
from graphfix.passes.gradients.overflow import magnitudes
from graphfix.passes.gradients.overflow.digits import with_digits_of
from graphfix.passes.gradients.overflow.in_range import InRange, is_finite
from graphfix.passes.gradients.overflow.log_form import LogForm, factors_of, operands
from graphfix.passes.gradients.overflow.magnitudes import Magnitude, Magnitudes, Weight
from graphfix.passes.gradients.ranges.ranges import Ranges

_LOGS = kinds.LOGS | {"Xlogy"}
_QUOTIENTS = kinds.DIVISIONS | {*POWERS, "Mul", "Pow"}

_LOG_FAULT = "The input of this log can overflow or underflow, where the log itself is finite."
_LOG_ADVICE = "Work with logarithms throughout: tf.nn.log_softmax, tf.nn.softplus, tf.reduce_logsumexp."
_QUOTIENT_FAULT = "The parts of this quotient or power can overflow or underflow, where the whole is finite."
_QUOTIENT_ADVICE = "Subtract the largest exponent before each exp, or use tf.nn.softmax or tf.sigmoid."


def _argument(facts: Facts, log: Node) -> Magnitude | None:
    """What is known of the number whose log is taken, if that log can be lost."""
    found, operand = facts[Magnitudes], log.inputs[-1]
    known, ratio = found(operand), None
    if known.ratio is not None and known.ratio.exponent is not None:
        ratio = known.ratio.plus(rational.ONE) if log.op == "Log1p" else known.ratio
    if ratio is not None:
        whole = found.of_ratio(ratio, operand, cancels=log.op == "Log1p" or known.summed, positive=True)
        is_lost = whole.wide or (log.op != "Log1p" and known.under and ratio.vanishes_at_zero)
        known = Magnitude(is_lost, weight=whole.weight, ratio=ratio, crossing=known.crossing)
    elif log.op == "Log1p" and not known.over:
        return None
    else:
        known = replace(known, ratio=None)
    return known if known.wide and (log.op != "Xlogy" or known.weight == Weight.NONE) else None


def _parts(found: Magnitudes, value: Value) -> list[Value]:
    """The operands that the log form of a value reads through."""
    if value.op in rational.FUNCTIONS or (ratio := found(value).ratio) is None or ratio.exponent is None:
        return [x for x in operands(found, value) if found(x).wide]
    return [x for x in data_inputs(value.node) if (inner := found(x).ratio) and inner.exponent]


def _region(facts: Facts, result: Value, start: Value) -> Region:
    """The ops whose log form is computed, and those that a `Rational` stands for."""
    found = facts[Magnitudes]
    if found(start).depth > REACH:  # a part of the chain would not do, since the rest may have underflowed before it
        raise RanOut
    members = set(walk([start], functools.partial(_parts, found)))
    members.update(filter(None, [factors_of(found, value) for value in members]))
    for value in [value for value in members if value.op in rational.FUNCTIONS and found(value).ratio]:
        members.update(found.scaled(value.node.inputs[0], value.op.startswith("Erf"))[0][:-1])
    region = Region(facts, result, lambda value: value in members or is_guard_part(facts, value))
    if any((hidden := _behind_stopped_gradient(value)) and found(hidden).wide for value in region.inputs):
        # The true value of one part beside the spoilt value of another can be farther off than two spoilt ones.
        message = "The parts of this formula can overflow or underflow, and one of them is behind a stopped gradient."
        raise Decline(f"{message} It was left as it is.", _LOG_ADVICE, result.node)
    return region


def _behind_stopped_gradient(value: Value) -> Value | None:
    """The x of `stop_gradient(x)`, or of `where(test, x, stop_gradient(x))`."""
    if value.op == "StopGradient":
        return value.node.inputs[0]
    sides = value.node.inputs[1:] if value.op in kinds.SELECTS else []
    return next((x for x, other in zip(sides, sides[::-1]) if _behind_stopped_gradient(other) is x), None)


def _restate(context: Context, region: Region, in_logs: Callable[[LogForm], tf.Tensor], *words: str) -> None:
    """Keep the user's formula where it stays in range, and compute the other elements from logarithms."""

    def build(written: Written) -> Shortcut:
        choice, probe = Choice(context.facts, region, written), written.again()
        with choice.probing():
            tests = InRange(context.facts, choice.lanes, probe)
            keeps_digits = tests.keeps_digits()
            hopeless = [*tests.hides_curvature(), *tests.has_no_log()]
            sound = functools.reduce(tf.logical_or, hopeless, tests.stays_in_range() & keeps_digits)
        new = choice.new_form(lambda gated: in_logs(LogForm(context, region, gated)), sound)
        with choice.probing():  # infinite inputs can spoil the logarithms alone, and overflowed ones give no true slope
            old = probe(region.result)
            kept = sound | (choice.or_spoilt(is_finite(old)) & tf.equal(is_finite(new), False)) | tf.math.is_nan(new)
        if new.dtype.size > 2:  # in half precision, the new form has the more digits
            new = with_digits_of(old, new, keeps_digits, is_log=region.result.op in _LOGS)
        return Shortcut(choice.choose(kept, new, RESTATED, lambda _: NONZERO), sound, lambda: old)

    restate(context, region, build, *words)


def _crossing(facts: Facts, node: Node) -> Value | None:
    known = _argument(facts, node) if node.op in _LOGS else facts[Magnitudes](node.output)
    hazard = known is not None and (node.op in _LOGS or known.needs_log_form)
    return known.crossing if known and hazard and is_formula(facts, node) else None


@rule("log-across-calls", on=_LOGS | kinds.DIVISIONS, promise=Promise.SAME_VALUES, group=FORMULAS)
def log_across_calls(node: Node, context: Context) -> Outcome | None:
    """Inline a call that stands between a log or a quotient and the exponentials that it undoes."""
    facts, inlined = context.facts, False
    while node.alive and (crossing := _crossing(facts, node)) and calls_across(facts, crossing):
        others = (_crossing(facts, other) for other in nodes_of(facts, _LOGS | kinds.DIVISIONS))
        inlined = inline_across([crossing, *filter(None, others)], context)
    return Restructured() if inlined else None


@rule("stable-log", on=_LOGS, promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def stable_log(node: Node, context: Context) -> Outcome | None:
    """Take the log of sums, products and quotients of exponentials without leaving the range of floats."""
    facts, operand = context.facts, node.inputs[-1]
    known = _argument(facts, node)
    if known is None or not is_formula(facts, node):
        return None
    if known.crossing is not None:
        return Warned(f"{_LOG_FAULT} Its parts are in different functions.", _LOG_ADVICE)
    region = _region(facts, node.output, operand)
    if unmark(context, region.closed_to):
        return stable_log.apply(node, context)

    def in_logs(form: LogForm) -> tf.Tensor:
        if known.ratio is not None:
            log = form.math.log(form.of_ratio(known.ratio))
        else:
            log = form.math.log1p(form(operand)) if node.op == "Log1p" else form.math.log(form(operand))
        return tf.math.multiply_no_nan(log, form.plain(node.inputs[0])) if node.op == "Xlogy" else log

    _restate(context, region, in_logs, _LOG_FAULT, _LOG_ADVICE)
    return Repaired(f"{_LOG_FAULT} Where it does, it is now computed from the logs of its parts.")


@rule("stable-quotient", on=_QUOTIENTS, promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def stable_quotient(node: Node, context: Context) -> Outcome | None:
    """Divide exponentials and their sums, as in a hand-written softmax, without leaving the range of floats."""
    facts, found = context.facts, context.facts[Magnitudes]
    if not found(node.output).needs_log_form or not is_formula(facts, node):
        return None

    def carried_into(value: Value) -> list[Value]:
        guarded = descendants([value], lambda user: any(is_guard_part(facts, x) for x in user.outputs))
        users = [user for each in guarded for user in each.users]
        later = (x for user in users for x in user.outputs if found(x).wide and is_formula(facts, user))
        return [x for x in later if value in _parts(found, x)]

    # In `e * (1 / sum(e))` it is the product that is in range, so the last such op is restated first.
    result = next(value for value in postorder([node.output], carried_into) if found(value).needs_log_form)
    if found(result).crossing is not None:
        return Warned(f"{_QUOTIENT_FAULT} They are in different functions.", _QUOTIENT_ADVICE, result.node)
    region = _region(facts, result, result)
    if unmark(context, region.closed_to):
        return stable_quotient.apply(node, context)
    _restate(context, region, lambda form: form.math.value(form(result)), _QUOTIENT_FAULT, _QUOTIENT_ADVICE)
    return Repaired(f"{_QUOTIENT_FAULT} Where they do, it is now computed from their logs.", at=result.node)


@rule("hidden-tanh", on=_LOGS | kinds.DIVISIONS, promise=Promise.ONLY_WARNS, group=FORMULAS)
def hidden_tanh(node: Node, context: Context) -> Outcome | None:
    """Point out a log or a quotient of a tanh whose custom gradient is the user's own, or was read from a file."""
    facts, operand = context.facts, node.inputs[-1]
    if operand.dtype != tf.float64 or not is_users_own(facts, node):
        return None
    passes = kinds.LINEAR | kinds.MOVES | kinds.JOINS | magnitudes.SUMS | kinds.CONTRACTIONS | _QUOTIENTS
    passes |= kinds.SELECTS if is_restated(node) else set()
    near = within_reach(ancestors([operand], lambda earlier: earlier.op in passes))
    marked = (x for x in near if x.op == "IdentityN" and not is_marked_tanh(x))
    is_hidden = any(skip(x.node.inputs[x.index]).op == "Tanh" for x in marked)
    if not is_hidden or not facts[Ranges](operand).includes(0):
        return None
    message = "This formula can lose its digits where a tanh is near 0 or saturates. It was left as it is, because"
    return Warned(f"{message} that tanh has a custom gradient.", "Write tf.raw_ops.Tanh(x=x), which is repaired.")


@rule("unstable-log", on="Log", promise=Promise.ONLY_WARNS)
def unstable_log(node: Node, context: Context) -> Outcome | None:
    """Point out a log that has no safe repair, such as log(1 - softmax(x)); and in a saved graph, a clipped softmax."""
    facts, found = context.facts, context.facts[Magnitudes]
    passes = kinds.LINEAR | kinds.CLAMPS | kinds.MOVES | kinds.SUMS | kinds.WINDOWS

    def earlier(value: Value) -> list[Value]:
        return [] if found(value).wide else sources(facts, value) or data_inputs(value.node) * (value.op in passes)

    near = within_reach(walk(node.inputs, earlier))
    wide = [value for value in near if found(value).wide]
    if not wide or found(node.inputs[0]).wide or not is_formula(facts, node):
        return None
    between, known = {value.op for value in near if value not in wide}, facts[Ranges](node.inputs[0])
    if any(found(value).over for value in wide) and between & (kinds.WINDOWS | {"Sub"}) and known.inf:
        message = "The input of this log can overflow, and is made in a way that has no safe form in logarithms."
        return Warned(message, "Mask the unwanted exponents with -inf, and use tf.reduce_logsumexp.")
    if not any(facts.root(value).op == "Softmax" for value in wide):
        return None
    if known.zero and between & {"Sub", *kinds.CLAMPS}:
        message = "This log of a value made from a softmax is infinite once the softmax saturates."
        return Warned(message, "Work from tf.nn.log_softmax, or use tf.nn.softmax_cross_entropy_with_logits.")
    if not known.zero and context.options.offline:
        message = "This log of a softmax is kept finite by a clip or an epsilon, which was left as written."
        return Declined(
            message, "The guard also zeroes the gradient of confident mistakes. tf.nn.log_softmax needs none."
        )
    return None
