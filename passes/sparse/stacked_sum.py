"""Gradients that are stacked only to be summed or averaged, as those of towers or micro-batches are."""

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Stage, rule
from graphfix._ir.graph import Node, Value
from graphfix.passes.sparse.flattened_norm import holds_rows
from graphfix.passes.sparse.rows import Rows


@rule("stacked-sum", on=("Sum", "Mean"), promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def stacked_sum(node: Node, context: Context) -> Outcome | None:
    """Take `reduce_mean(stack(gradients), 0)` as a plain sum, so that an embedding's gradients can stay sparse."""
    facts = context.facts
    parts = _stacked(node.inputs[0], facts)
    if not parts or node.attr("keep_dims") or not _is_first_axis(node.inputs[1], facts):
        return None
    if node.output.dtype not in (tf.float32, tf.float64):  # a reduction may add narrower types in float32
        return None
    if not all(facts[Rows](part) and holds_rows(part, facts) for part in parts):
        return None
    total = context.edit.emit(lambda parts: tf.add_n(parts) / (len(parts) if node.op == "Mean" else 1), parts)
    context.edit.replace(node.output, total)
    facts.forget()
    return Repaired("")


def _stacked(value: Value, facts: Facts) -> list[Value]:
    """What was stacked along a new first axis, by `stack` or by `concat` and `expand_dims`."""
    node = value.node
    if node.op == "Pack":
        return [] if node.attr("axis") else node.inputs
    if node.op == "ConcatV2" and _is_first_axis(node.inputs[-1], facts):
        expanded = [part.node for part in node.inputs[:-1]]
        if all(part.op == "ExpandDims" and _is_first_axis(part.inputs[1], facts) for part in expanded):
            return [part.inputs[0] for part in expanded]
    return []


def _is_first_axis(axis: Value, facts: Facts) -> bool:
    known = facts[Constants](axis)
    return known is not None and known.ravel().tolist() == [0]
