"""Puts a selection in the place of a conditional's result, in a finished graph."""

from collections.abc import Sequence

import tensorflow as tf

from graphfix._elementwise import wording
from graphfix._elementwise.plan import Alignment, Reading, without_selector
from graphfix._elementwise.select import line_up, select
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Value
from graphfix._ir.shapes import ShapeAssumed, replace_and_reshape
from graphfix._rules import Context


def replace_by_select(
    old: Value, selector: Value, values: Sequence[Value], alignment: Alignment, context: Context
) -> Value:
    """Returns the selector as it was lined up with this result."""
    kept = without_selector(selector, values, context.facts)

    def build(flags: tf.Tensor, tensors: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        tensors = [x if value in kept else not branch for branch, (value, x) in enumerate(zip(values, tensors))]
        flags = line_up(flags, tensors, alignment, old.node.line)
        return flags, select(flags, tensors)

    lined_up, new = context.edit.emit(build, selector, values, like=old.node)
    grown = alignment.reading is not Reading.WHEN_RUN and _outgrows(new.shape, old.shape, selector.shape)
    replace_result(old, new, grown, context.edit)
    return lined_up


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
