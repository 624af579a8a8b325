"""Lets the formula rules read `tf.tanh` in float64, which TensorFlow 2.22 wraps in a custom gradient.

That gradient is tanh's own slope, written as `4 * e / (1 + e)**2` so that it keeps its digits where tanh saturates.
The analyses look through the op that marks it. It is taken off only inside a formula that is being restated, and
the precise slope is written back in ordinary ops once the formula rules are done.
"""

import functools
from collections.abc import Iterable

import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.base import Facts
from graphfix._analysis.provenance import Provenance, is_float
from graphfix._engine.rules import FINAL, Context, Outcome, Promise, Restructured, Stage, rule
from graphfix._ir.edit import is_emitted
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import postorder
from graphfix._tf.gradient_functions import custom_gradient_of
from graphfix.passes.gradients.backward.edits import FORMULAS, emit_backward
from graphfix.passes.gradients.backward.passes import GradientSum, Passes
from graphfix.passes.gradients.backward.patterns import Match, Pattern, bare, real_users
from graphfix.passes.gradients.backward.reach import Reach


def is_marked_tanh(value: Value) -> bool:
    """Whether the value is TensorFlow's own. A user's custom gradient of a tanh may mean anything."""
    node = value.node
    if node.op != "IdentityN" or value.index or [x.op for x in node.inputs[:1]] != ["Tanh"] or node.origin is None:
        return False
    gradient = custom_gradient_of(node.attr("_gradient_op_type"))
    is_own = gradient is not None and gradient.__globals__ is _tf.tf_decorator.unwrap(tf.tanh)[1].__globals__
    return is_own and node.inputs[1:] == node.inputs[0].node.inputs


def unmark(context: Context, values: Iterable[Value]) -> bool:
    """Make plain Tanh ops of those that are marked, with their usual gradient. Returns whether there were any."""
    facts, edit = context.facts, context.edit
    tanhs = {bare(value.node.inputs[1]): value.node.inputs[0] for value in values if is_marked_tanh(value)}
    for x, y in tanhs.items():
        for product, _, _ in _slope_products(facts, x):
            if product.alive and product.graph is y.node.graph:
                _reroute_second_order(context, product, x, y)
    products = [(*found, y) for x, y in tanhs.items() for found in _slope_products(facts, x)]
    for product, upstream, x, y in products:
        known = [y] if y.node.graph is product.graph else []  # a backward function is handed only x
        edit.replace(product.output, emit_backward(edit, product, _usual_gradient, upstream, x, *known))
    # The gradients of two tanhs of one argument cannot be told apart, so they lose their marks together.
    for marker in [user for x in tanhs for user in real_users(x) if any(map(is_marked_tanh, user.outputs))]:
        tanh = marker.inputs[0].node
        for output, operand in zip(marker.outputs, marker.inputs):
            edit.replace(output, operand)
        edit.remove(marker)
        edit.replace(tanh.output, edit.emit(_plain_tanh, *tanh.inputs, like=tanh))  # so that `tanh-slope` knows it
    edit.sweep()
    facts.module.restructurings += bool(tanhs)
    return bool(tanhs)


def _reroute_second_order(context: Context, product: Node, x: Value, y: Value) -> None:
    """A gradient of the slope goes back to x through the slope's own ops. That of a TanhGrad goes through y."""
    edit, finder, upstream = context.edit, context.facts[Passes], product.inputs[0]

    def in_slope(node: Node) -> list[Node]:
        operands = (value for value in node.inputs if is_float(value) and value is not upstream)
        return [value.node for value in operands if value.op != "Const" and bare(value) is not x]

    def with_slope(second: tf.Tensor, first: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
        return tf.gradients(tf.raw_ops.TanhGrad(y=y, dy=first), [y, first], second)

    nodes = postorder([product], in_slope)
    matches = (
        finder.follow(nodes, {product.output: guess}, bare) for guess in finder.candidates(nodes, product.output)
    )
    for outer in [match for match in matches if x in match.inputs and finder.is_closed(match)]:
        to_y, to_upstream = emit_backward(edit, product, with_slope, outer.upstream, upstream, y)
        for value, part in outer.inputs.items():
            if value is x:
                _join_at_result(context, part, to_y, x, y)
            else:
                edit.replace(part.total[0], _sum(context, product, [to_upstream, *part.others]))
    edit.sweep()


def _join_at_result(context: Context, part: GradientSum, to_y: Value, x: Value, y: Value) -> None:
    """Replace a share of x's gradient by one of y's, and add it to what the same pass already sends through y."""
    total, others, like = part.total[0], list(part.others), to_y.node
    if adder := next((user for user in total.users if user.op == "AddN"), None):
        others += adder.inputs
        others.remove(total)
        total = adder.output
    through_y = {product.output: gradient for product, gradient, _ in _slope_products(context.facts, x)}
    through_y |= {user.output: user.inputs[1] for user in y.users if user.op == "TanhGrad"}
    joined = _sum(context, like, [to_y, *(through_y[term] for term in others if term in through_y)])
    to_x = emit_backward(context.edit, like, _usual_gradient, joined, x, y)
    context.edit.replace(total, _sum(context, like, [to_x, *(term for term in others if term not in through_y)]))


def _sum(context: Context, like: Node, terms: list[Value]) -> Value:
    return emit_backward(context.edit, like, tf.add_n, terms) if len(terms) > 1 else terms[0]


def _plain_tanh(x: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.Tanh(x=x)


def _usual_gradient(upstream: tf.Tensor, x: tf.Tensor, y: tf.Tensor | None = None) -> tf.Tensor:
    return tf.raw_ops.TanhGrad(y=_plain_tanh(x) if y is None else y, dy=upstream)


@rule("tanh-slope", on="Tanh", promise=Promise.SAME_VALUES, group=FORMULAS, stage=Stage.SPEED)
def tanh_slope(node: Node, context: Context) -> Outcome | None:
    """Keep the small slope that `tf.tanh` has in float64 where it saturates, in a formula that was restated."""
    facts, edit, y = context.facts, context.edit, node.output
    if y.dtype != tf.float64 or not is_emitted(node):
        return None
    guards = [user.output for user in y.users if facts[Provenance].is_guard(user.output)]
    steps = [user for value in (y, *guards) for user, index in value.uses if user.op == "TanhGrad" and index == 0]
    for step in steps:
        edit.replace(step.output, emit_backward(edit, step, _precise_gradient, node.inputs[0], y, *step.inputs))
    if is_exposed := facts[Reach].is_exposed(node):
        edit.replace(y, edit.emit(_precise_tanh, node.inputs[0]))
    return Restructured() if steps or is_exposed else None


def _precise_gradient(x: tf.Tensor, y: tf.Tensor, guarded: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    """`guarded` is y, except where a mask has put a number in the place of a NaN."""
    x = tf.where(tf.equal(guarded, y), x, guarded)
    return upstream * (4 * tf.sigmoid(2 * x) * tf.sigmoid(-2 * x))


def _precise_tanh(x: tf.Tensor) -> tf.Tensor:
    """Far from 0, it is written with a small sigmoid, whose usual slope keeps its digits."""
    with tf.name_scope(FINAL):
        return tf.where(tf.abs(x) > 1, tf.sign(x) * (1 - 2 * tf.sigmoid(-2 * tf.abs(x))), _plain_tanh(x))


def _slope_products(facts: Facts, x: Value) -> list[tuple[Node, Value, Value]]:
    """Each op that multiplies a gradient by the slope at x: the op, that gradient, and x as that function holds it."""
    found = []
    for held in dict.fromkeys(map(bare, facts[Passes].holders(x))):
        pattern = _slope()
        for slope in Match(facts, pattern, [(held,)]).find(pattern.results[0]):
            products = [user for user in real_users(slope) if user.op == "Mul" and user.inputs[1] is slope]
            found += [(product, product.inputs[0], held) for product in products]
    return found


@functools.cache
def _slope() -> Pattern:
    """The slope as TensorFlow writes it, from a seed that stands for x."""
    with _tf.context.eager_mode(), _tf.record.stop_recording(), _tf.FuncGraph("slope").as_default():
        x, upstream = (tf.compat.v1.placeholder(tf.float64) for _ in range(2))
        return Pattern({}, [x], [tf.gradients(tf.tanh(x), x, upstream)[0].op.inputs[1]])
