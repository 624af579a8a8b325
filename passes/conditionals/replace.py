"""Puts a selection in the place of a conditional's result, in a finished graph."""

from collections.abc import Iterable, Sequence

import tensorflow as tf

from graphfix._engine.rules import Context
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Value
from graphfix.passes.conditionals import wording
from graphfix.passes.conditionals.plan import Alignment, Reading, SelectPlan
from graphfix.passes.conditionals.select import line_up, narrow, select
from graphfix.passes.conditionals.shapes import ShapeAssumed, replace_and_reshape


def replace_by_select(
    old: Value,
    selector: Value,
    values: Sequence[Value],
    alignment: Alignment,
    context: Context,
    keeps_one: bool = False,
) -> Value:
    """Returns the selector as it was lined up with this result. With `keeps_one`, one element keeps its shape."""

    def build(flags: tf.Tensor, tensors: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        lined_up, operands = line_up(flags, tensors, alignment, old.node.line)
        selected = select(lined_up, operands)
        return lined_up, narrow(flags, selected, tensors) if keeps_one else selected

    lined_up, new = context.edit.emit(build, selector, values, like=old.node)
    grown = alignment.reading is not Reading.WHEN_RUN and _outgrows(new.shape, old.shape, selector.shape)
    replace_result(old, new, grown, context.edit)
    return lined_up


def check_gradient_can_follow(plan: SelectPlan, results: Iterable[Sequence[Value]]) -> None:
    for alignment, values in zip(plan.alignments, results):
        if any(values[branch].dtype != tf.bool for branch in alignment.followers):
            raise wording.gradient_taken("its branches differ in rank")


def replace_result(old: Value, new: Value, grown: bool, edit: Edit) -> None:
    if not grown:
        edit.replace(old, new)
        return
    try:
        replace_and_reshape(edit, old, new)
    except ShapeAssumed as assumed:
        raise wording.shape_assumed(assumed.node) from None


def _outgrows(new: tf.TensorShape, old: tf.TensorShape, selector: tf.TensorShape) -> bool:
    if old.rank is None:
        return False
    if new.rank is None:
        return selector.rank is None or selector.rank > old.rank
    return new.rank != old.rank or any(before == 1 != after for before, after in zip(old, new))
