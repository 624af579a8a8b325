"""The one mechanism of this folder: restate a region of the forward graph, and derive its gradients again.

The new form is made of ordinary ops, so a tape outside the function, or whoever loads the SavedModel, differentiates
it as usual. A gradient that is already in the graph is replaced by the gradient of the new form.
"""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.provenance import SCOPE, Provenance
from graphfix._engine.rules import Context, Decline
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import SHAPES
from graphfix._ir.paths import descendants
from graphfix.passes.gradients.backward.crossing import carry_to_backward
from graphfix.passes.gradients.backward.new_form import Derivation, NewForm, Way
from graphfix.passes.gradients.backward.passes import Backward, Passes, UnusedPasses
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.backward.region import Region, Written
from graphfix.passes.gradients.backward.second_order import both_orders
from graphfix.passes.gradients.backward.shortcut import Shortcut, may_take_shortcut

Build = Callable[[Written], tf.Tensor | Shortcut]


def restate(context: Context, region: Region, build: Build, fault: str, advice: str) -> dict[Value, Value]:
    """Replace the region's result by what `build` computes, which must equal it in real numbers.

    If a gradient in the graph cannot follow, the rule is declined with `fault` and `advice`. Returns the inner
    values that were replaced by copies for the sake of their other users, each with its copy.
    """
    edit, facts, result = context.edit, context.facts, region.result
    if (found := _passes(facts, region)) is None:
        why = "its gradient is in a form that cannot be derived again, such as a third derivative"
        raise Decline(f"{fault} It was left as it is, because {why}.", advice, result.node)
    passes, outer = found
    _sweep_dead_users(context, region, [*passes, *outer])
    here = [backward for backward in passes if backward.upstream.node.graph is result.node.graph]
    inner = [value for node in region.nodes for value in node.outputs if value is not result]
    is_exposed = facts[Reach].is_exposed(result.node)
    is_quick = len(here) == len(passes) and may_take_shortcut(context, result.node)

    def forward(inputs: Sequence[tf.Tensor]) -> tuple[NewForm, Written]:
        written = Written(region, inputs, bool(outer), is_exposed)
        built = build(written)
        new = tf.cast(built.general if isinstance(built, Shortcut) else built, result.dtype)
        new.set_shape(result.shape)
        if is_quick and isinstance(built, Shortcut):
            return NewForm(result, [built.usual(), new], tf.reduce_all(built.sound)), written
        return NewForm(result, [new]), written

    def both(*inputs: tf.Tensor) -> Any:
        form, written = forward(inputs)
        first, second = ([Way.of(backward, edit, region, written) for backward in each] for each in (here, outer))
        return edit.finish_once(_derived, form, first, second, [written.tensors.get(region.name(x)) for x in inner])

    def again(backward: Backward, *inputs: tf.Tensor) -> list[tf.Tensor]:
        with tf.name_scope(SCOPE):
            form, written = forward(inputs)
        return edit.finish_once(_derived_alone, form, Way.of(backward, edit, region, written))

    for backward in passes:
        if backward not in here:  # a backward function computes the new form again, from the region's inputs
            like = backward.ops[0][0].node
            inputs = carry_to_backward(context, region.inputs, region.nodes, like.graph)
            if inputs is None:
                raise Decline(f"{fault} Its gradient is in a function that cannot be changed.", advice, result.node)
            _redirect(backward, edit.emit(lambda *xs, b=backward: again(b, *xs), *inputs, like=like))
    new, copies, gradients = edit.emit(both, *region.inputs, like=result.node)
    for backward, totals in zip([*here, *outer], gradients):
        _redirect(backward, totals)
    edit.replace(result, new)
    # The gradient of such a value is now written in terms of its copy.
    replaced = {value: new for value, new in zip(inner, copies) if new is not None and len(here) == len(passes)}
    for value, new in replaced.items():
        edit.replace(value, new)
    edit.sweep()
    return replaced


def _derived(form: NewForm, first: list[Way], second: list[Way], copies: list[tf.Tensor | None]) -> Any:
    derivation = Derivation(form)
    gradients = [*map(derivation.gradients, first), *map(derivation.second_gradients, second)]
    return form.value(), copies, gradients


def _derived_alone(form: NewForm, way: Way) -> list[tf.Tensor]:
    return Derivation(form).gradients(way)


def _passes(facts: Facts, region: Region) -> tuple[list[Backward], list[Backward]] | None:
    """The gradients through the region, of first and of second order. None if one cannot be replaced whole."""
    found = facts[Passes].through(region.nodes, region.result, region.name)
    if both := both_orders(facts, region, found):
        return both
    if (first := _first_order(facts, region, found)) is not None:
        return first, []
    return both_orders(facts, region, facts[UnusedPasses].through(region.nodes, region.result, region.name))


def _first_order(facts: Facts, region: Region, found: Sequence[Backward]) -> list[Backward] | None:
    finder, last = facts[Passes], region.result.node
    closed: list[Backward] = []
    others = []
    for backward in found:
        if not finder.is_closed(backward):
            others.append(backward)
        elif not any(backward.totals & other.totals for other in closed):
            closed.append(backward)
    others = [other for other in others if not any(_explains(backward, other) for backward in closed)]
    if any(other.served > 1 or len(last.inputs) == 1 for other in others):
        return None
    return closed if closed or not any(map(facts[Reach].is_differentiated, _only_for_result(facts, region))) else None


def _explains(whole: Backward, partial: Backward) -> bool:
    """Whether a match is chance: it starts at a slope, or serves another product that shares one factor."""
    return partial.upstream in whole.read or partial.entered < whole.entered


def _only_for_result(facts: Facts, region: Region) -> list[Node]:
    """The ops of the region that no gradient can reach, except through its result."""
    found = [region.result.node]
    for node in reversed(region.nodes[:-1]):
        users = (user for value in node.outputs for user in value.users if user.op not in SHAPES)
        if all(user in found or facts[Provenance].is_backward(user) for user in users):
            found.append(node)
    return found


def _redirect(backward: Backward, totals: Sequence[Value]) -> None:
    """Unlike `edit.replace`, this keeps none of the control edges by which the old backward ops wait for each other."""
    for part, new in zip(backward.inputs.values(), totals):
        for old in part.total:
            if new is not old and new.shape.is_compatible_with(old.shape):
                new.shape = new.shape.merge_with(old.shape)
            for user, index in list(old.uses):
                user.graph.set_input(user, index, new)


def _sweep_dead_users(context: Context, region: Region, passes: Sequence[Backward]) -> None:
    """A tape writes gradients that nobody takes. They would keep the old ops in the graph, for others to warn of.

    An unused result keeps its users: they hold the new forward ops in the graph, and the mask rules need those.
    So does an unused loss, whose other formulas are yet to be repaired for the sake of their gradients.
    """
    reach, last = context.facts[Reach], region.result.node
    nodes = [*region.nodes[:-1], *(x.node for backward in passes for values in backward.ops for x in values)]
    outputs = (value for node in nodes for value in node.outputs)
    dead = descendants(outputs, lambda node: not (node is last or reach.is_used(node) or reach.is_differentiated(node)))
    context.edit.module.loosened.update(dict.fromkeys(value.node for value in dead))
