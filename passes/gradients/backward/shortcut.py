"""Lets a training step skip a fallback while no element needs it, so that it costs about what the user's formula does.

`restate` writes `where(all_sound, user's formula, formula with fallback)`, and likewise for each gradient. The mask
rules can see through such selects. Only when they are done does each select become a conditional.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from graphfix._analysis.kernels import Target, target_of
from graphfix._engine.rules import Context, Outcome, Promise, Restructured, Stage, rule
from graphfix._ir.branching import Side, add_if
from graphfix._ir.calls import is_clustered
from graphfix._ir.edit import is_emitted
from graphfix._ir.graph import Node
from graphfix._ir.ops import is_pure
from graphfix._ir.paths import postorder
from graphfix.passes.gradients.backward.edits import FORMULAS
from graphfix.passes.gradients.backward.promises import FINITE, RESTATED
from graphfix.passes.gradients.backward.reach import Reach

_SCOPE = "rarely_otherwise"
_GENERAL = 2  # the input of such a select that holds the formula with its fallback


@dataclass(frozen=True)
class Shortcut:
    """`general` is right everywhere. Where `sound` is true throughout, so is the cheaper tensor that `usual` builds."""

    general: tf.Tensor
    sound: tf.Tensor
    usual: Callable[[], tf.Tensor]


def may_take_shortcut(context: Context, node: Node) -> bool:
    """A later tape would differentiate the unused side of the select, and a GPU would wait for the test."""
    facts, options = context.facts, context.options
    if options.offline or not facts.is_on(rare_fallback.name) or facts[Reach].is_exposed(node):
        return False
    target = target_of(node, facts, options)
    if target is Target.XLA and options.target != "gpu" and not is_clustered(node):
        return all(device.device_type == "CPU" for device in tf.config.list_logical_devices())
    return target is Target.CPU


def select(all_sound: tf.Tensor, usual: list[tf.Tensor], general: list[tf.Tensor]) -> list[tf.Tensor]:
    """The selects of one call become one conditional."""
    with tf.name_scope(f"{RESTATED}/{FINITE}/{_SCOPE}"):
        return [tf.where(all_sound, *sides) for sides in zip(usual, general)]


def is_shortcut(node: Node) -> bool:
    return node.op == "SelectV2" and _SCOPE in node.name


@rule("rare-fallback", on="SelectV2", promise=Promise.SAME_VALUES, group=FORMULAS, stage=Stage.TARGET)
def rare_fallback(node: Node, context: Context) -> Outcome | None:
    """In a training step on a CPU, compute the safe form of a formula only for the batches that need it."""
    if not is_shortcut(node):
        return None
    selects = list(filter(is_shortcut, node.inputs[0].users))
    groups = defaultdict(list)
    for each in selects:
        groups[each.name.rpartition("/")[0]].append(each)
    skippable = _only_for(selects)
    for group in groups.values():
        _branch(group, skippable)
    return Restructured()


def _only_for(selects: list[Node]) -> set[Node]:
    """The ops that repairs added, and that serve nothing but the general side of the selects."""
    found: set[Node] = set()
    ends = {(each, _GENERAL) for each in selects}
    pending = [each.inputs[_GENERAL].node for each in selects]
    while pending:
        node = pending.pop()
        is_own = is_emitted(node) and is_pure(node) and not node.graph.module.callees(node)
        uses = (use for value in node.outputs for use in value.uses)
        if is_own and node not in found and all(use in ends or use[0] in found for use in uses):
            found.add(node)
            pending += [value.node for value in node.inputs]
    return found


def _branch(selects: list[Node], skippable: set[Node]) -> None:
    """The gradient's conditional computes the forward ops again, so that the other need hand nothing over."""
    first, ends = selects[0], [each.inputs[_GENERAL] for each in selects]
    body = postorder(
        (value.node for value in ends if value.node in skippable),
        lambda node: (value.node for value in node.inputs if value.node in skippable),
    )
    # It is not lowered to Switch and Merge, where each op of the unused side would still be visited.
    sides: list[Side] = [([], [each.inputs[1] for each in selects]), (body, ends)]
    conditional = add_if(first.inputs[0], sides, first, is_pure=True)
    graph, conditional.device = first.graph, first.device
    for each, new in zip(selects, conditional.outputs):
        graph.add_controls(conditional, each.controls)
        for user, index in list(each.output.uses):  # `edit.replace` would have it wait for the ops that it skips
            graph.set_input(user, index, new)
        new.shape = each.output.shape
