"""A total over flattened or joined gradients is taken over each as it is, where `sparse-clipping` can see its rows."""

import tensorflow as tf

from graphfix._analysis.rows import ELEMENTWISE, Rows
from graphfix._ir.edit import replay
from graphfix._ir.graph import Node, Value
from graphfix._rules import Context, Outcome, Promise, Repaired, Stage, rule
from graphfix._sparse.variables import is_large

_TOTALS = {"Sum": tf.reduce_sum, "Max": tf.reduce_max, "Min": tf.reduce_min, "All": tf.reduce_all, "Any": tf.reduce_any}
_REARRANGING = ("Reshape", "ConcatV2")


@rule("flattened-norm", on=_TOTALS, promise=Promise.SAME_VALUES, stage=Stage.SPEED, group="sparse-clipping")
def flattened_norm(node: Node, context: Context) -> Outcome | None:
    """Measure `concat([reshape(g, [-1]), ...])` gradient by gradient, so that an embedding's can stay sparse."""
    if node.output.shape.num_elements() != 1 or not node.output.shape.is_fully_defined():
        return None
    path = [node.inputs[0]]
    while path[-1].op in ELEMENTWISE and len(wide := {x for x in path[-1].node.inputs if x.shape.rank != 0}) == 1:
        path.append(wide.pop())
    parts = _parts(path[-1]) if path[-1].op in _REARRANGING else []
    sparse = ((part, context.facts[Rows](part)) for part in parts)
    if not any(found and found.leaves and is_large(found.height.rows, part.shape) for part, found in sparse):
        return None
    total, tensor = _TOTALS[node.op], context.edit.tensor

    def measure(part: tf.Tensor) -> tf.Tensor:
        for before, after in zip(path[::-1], path[-2::-1]):
            part = replay(after.node, [part if x is before else tensor(x) for x in after.node.inputs])[0]
        return total(part)

    whole = context.edit.emit(lambda parts: tf.reshape(total(list(map(measure, parts))), node.output.shape), parts)
    context.edit.replace(node.output, whole)
    return Repaired("")


def _parts(joined: Value) -> list[Value]:
    parts, pending = [], [joined]
    for value in pending:
        if value.op in _REARRANGING:
            pending += value.node.inputs[:-1]
        else:
            parts.append(value)
    return parts
