"""A stack of embedding gradients, one for each example, is kept as rows until it is summed."""

from collections.abc import Generator
from dataclasses import dataclass, replace

import tensorflow as tf

from graphfix._analysis.base import Analysis
from graphfix._analysis.constants import Constants
from graphfix._analysis.liveness import Liveness
from graphfix._engine.rules import Context, Outcome, Promise, Restructured, Stage, rule
from graphfix._ir.edit import Edit, replay
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import postorder
from graphfix.passes.sparse.rows.reads import is_large
from graphfix.passes.sparse.rows.sparsity import ELEMENTWISE, gives_zero


@dataclass(frozen=True)
class _Stack:
    """Zeros, but for the rows that one densifier names. Its id for a row is `example * length + row`."""

    densifier: Node
    table: tuple[int, ...]  # the shape of one example's gradient
    is_linear: bool = True  # in the densifier's rows, so that repeated ids need no merging


class _Stacks(Analysis[_Stack | None]):
    unknown = None

    def transfer(self, value: Value) -> Generator[Value, _Stack | None, _Stack | None]:
        node, shape = value.node, value.shape
        if node.op == "Reshape" and (source := node.inputs[0]).op == "UnsortedSegmentSum":
            rank = source.shape.rank
            table = shape[-rank:] if rank and (shape.rank or 0) > rank else tf.TensorShape(None)
            fits = table.is_fully_defined() and table[1:] == source.shape[1:] and is_large(table[0], table)
            return _Stack(source.node, tuple(table)) if fits else None
        if node.op == "Reshape":
            stack = yield node.inputs[0]
            size = stack and tf.TensorShape(stack.table).num_elements()
            return stack if stack and shape.rank and shape[1:].num_elements() == size else None
        if node.op not in ELEMENTWISE or not shape.rank:
            return None
        stacks = []
        for operand in node.inputs:
            stacks.append((yield operand))
        found = [stack for stack in stacks if stack]
        if len({(x.densifier, x.table) for x in found}) != 1 or not gives_zero(node, list(map(bool, stacks))):
            return None
        if not all(x.shape == shape if stack else _is_per_example(x, shape) for x, stack in zip(node.inputs, stacks)):
            return None
        scales = node.op in ("Identity", "Mul", "Neg", "RealDiv") and len(found) == 1
        return replace(found[0], is_linear=scales and found[0].is_linear)


def _is_per_example(value: Value, stack: tf.TensorShape) -> bool:
    return value.shape.num_elements() == 1 or (value.shape.rank == stack.rank and value.shape[1:].num_elements() == 1)


@rule("per-example-gradients", on={"Mean", "Sum"}, promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def per_example_gradients(node: Node, context: Context) -> Outcome | None:
    """Clip and average the embedding gradients of single examples by their rows."""
    facts, edit, (source, axes) = context.facts, context.edit, node.inputs
    stack = facts[_Stacks](source)
    if stack is None or not facts[Liveness](node.output):
        return None
    rank, leading = source.shape.rank, source.shape.rank - len(stack.table)
    known = facts[Constants](axes)
    summed = None if known is None else sorted({int(axis) % rank for axis in known.flat})
    result = node.output
    if axes.op == "BroadcastGradientArgs" and [user.op for user in facts[Liveness].users(result)] == ["Reshape"]:
        result = facts[Liveness].users(result)[0].output  # its shape shows which axes were summed
        summed = list(range(leading)) if result.shape == stack.table else None
    over_examples = summed == list(range(leading)) and source.shape[leading:] == stack.table
    within_examples = summed == list(range(1, rank)) and source.shape[1:].num_elements() == _size(stack)
    if not (over_examples or within_examples) or (over_examples and node.attr("keep_dims") and result is node.output):
        return None

    def build() -> tf.Tensor:
        length = stack.table[0]
        count = tf.cast(edit.tensor(stack.densifier.inputs[2]), tf.int64) // length
        ids, rows = _rows_of(source, stack, count, edit, facts[_Stacks])
        if over_examples:
            rows = rows / tf.cast(count, rows.dtype) if node.op == "Mean" else rows
            return tf.math.unsorted_segment_sum(rows, tf.where(ids >= 0, ids % length, ids), length)
        sums = tf.math.unsorted_segment_sum(tf.reduce_sum(rows, list(range(1, rows.shape.rank))), ids // length, count)
        sums = sums / _size(stack) if node.op == "Mean" else sums
        return tf.reshape(sums, [-1] + [1] * (result.shape.rank - 1))

    facts[Liveness].let_go([source])
    edit.replace(result, edit.emit(build, share=True))
    return Restructured()


def _size(stack: _Stack) -> int:
    return tf.TensorShape(stack.table).num_elements()


def _rows_of(root: Value, stack: _Stack, count: tf.Tensor, edit: Edit, stacks: _Stacks) -> tuple[tf.Tensor, tf.Tensor]:
    """Inside `build`: the ids, and a stack's row for each. A negative id stands for no row."""
    rows, ids = (edit.tensor(value) for value in stack.densifier.inputs[:2])
    rows, ids = tf.reshape(rows, [-1, *stack.table[1:]]), tf.cast(tf.reshape(ids, [-1]), tf.int64)
    if not stack.is_linear:
        size, (ids, places) = tf.size(ids), tf.unique(ids)
        ids = tf.concat([ids, tf.fill([size - tf.size(ids)], tf.constant(-1, ids.dtype))], 0)  # a fixed length for XLA
        rows = tf.math.unsorted_segment_sum(rows, places, size)

    def for_each_row(value: Value) -> tf.Tensor:
        numbers = tf.broadcast_to(tf.reshape(edit.tensor(value), [-1]), [count])
        return tf.reshape(tf.gather(numbers, tf.maximum(ids, 0) // stack.table[0]), [-1] + [1] * len(stack.table[1:]))

    known: dict[Value, tf.Tensor] = {}
    for value in postorder([root], lambda value: filter(stacks, value.node.inputs)):
        if value.op == "Reshape":
            known[value] = known.get(value.node.inputs[0], rows)
        else:
            operands = [known[x] if x in known else for_each_row(x) for x in value.node.inputs]
            known[value] = replay(value.node, operands)[0]
    return ids, known[root]
