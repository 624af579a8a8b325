"""Minus infinity is how a mask is written in logarithms. What it masks adds nothing, but floats give 0 * inf."""

import math

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.graph import Node
from graphfix._ir.paths import descendants, may_find
from graphfix.passes.gradients.backward.edits import FORMULAS, add_alarm, is_zero, number
from graphfix.passes.gradients.backward.promises import CHOSEN, FINITE, RESTATED, is_restated
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.backward.region import Region, Written, is_formula
from graphfix.passes.gradients.backward.restating import restate
from graphfix.passes.gradients.ranges.ranges import Ranges

_FAULT = "This log of a sum of exponentials has the slope 0 / 0 where every term is minus infinity."
_ADVICE = "Write a large negative number in the place of minus infinity."


@rule("masked-logit", on="SoftmaxCrossEntropyWithLogits", promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def masked_logit(node: Node, context: Context) -> Outcome | None:
    """In a softmax cross-entropy, a class with the logit minus infinity and the label 0 adds nothing."""
    facts, edit, (logits, labels) = context.facts, context.edit, node.inputs
    known = facts[Ranges](logits)
    if not known.inf or known.low > -math.inf or is_restated(logits.node) or not is_formula(facts, node):
        return None

    def lifted(x: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The exponential of the lowest number is 0 too, beside any logit that is not itself near that."""
        with tf.name_scope(f"{RESTATED}/{FINITE}"):
            lowest = number(x.dtype.min / 2, x)
            largest = tf.reduce_max(x, -1, keepdims=True)
            masked = (x < x.dtype.min) & is_zero(weights) & (tf.abs(largest) < x.dtype.max / 4)
            with tf.name_scope(CHOSEN):
                return tf.where(masked, lowest, x), masked

    def with_alarm(loss: tf.Tensor, weights: tf.Tensor, masked: tf.Tensor) -> tf.Tensor:
        """The slope for such a label is still infinite."""
        dropped = tf.reduce_sum(tf.where(masked, weights, number(0, weights)), -1)
        return add_alarm(loss, dropped, tf.reduce_any(masked, -1))

    new, masked = edit.emit(lifted, logits, labels)
    edit.set_input(node, 0, new)
    if facts[Reach].is_exposed(node):
        edit.replace(node.outputs[0], edit.emit(with_alarm, node.outputs[0], labels, masked))
    return Repaired("This cross-entropy was NaN where a label of 0 met a logit of -inf. That class now adds 0.")


@rule("impossible-state", on="Log", promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def impossible_state(node: Node, context: Context) -> Outcome | None:
    """A logsumexp of nothing but minus infinities passes a gradient of 0 on, as in a forward algorithm."""
    facts, total = context.facts, node.inputs[0].node
    if total.op not in kinds.SUMS or total.inputs[0].op != "Exp":
        return None
    exponential = total.inputs[0]
    exponent, reach = exponential.node.inputs[0], facts[Reach]
    if not (facts[Ranges](exponent).inf and is_formula(facts, node)):
        return None
    if not (reach.is_differentiated(node) or reach.is_exposed(node)) or not _feeds_an_exponential(node):
        return None

    def build(written: Written) -> tf.Tensor:
        terms, summed = written(exponent), written(total.output)
        with tf.name_scope(f"{RESTATED}/{CHOSEN}/{FINITE}"):
            keeps_axes = bool(total.attr("keep_dims"))
            is_impossible = tf.reduce_all(terms < terms.dtype.min, written(total.inputs[1]), keeps_axes)
            shift = tf.cast(is_impossible, terms.dtype)
        with tf.name_scope(RESTATED):
            # Any other gradient than 0 still meets an infinite slope, and so stays NaN.
            return add_alarm(tf.math.log(summed + shift), summed, is_impossible) + tf.math.log(1 - shift)

    restate(context, Region(facts, node.output, {total.output, exponential}.__contains__), build, _FAULT, _ADVICE)
    return Repaired(f"{_FAULT} Where that result does not reach the loss, its gradient is now 0.")


def _feeds_an_exponential(log: Node) -> bool:
    """Only a later exponential gives a value of minus infinity the gradient 0. A loop's next round may hold one."""
    passes = kinds.ADDITIVE | kinds.MOVES | kinds.JOINS | kinds.SELECTS | {"Identity"}
    later = descendants([log.output], lambda user: user.op in passes)
    ends = kinds.EXPONENTIALS | kinds.ROW_WISE
    return may_find(lambda x: any(y.op in ends or y is y.graph.sink for y in x.users), later)
