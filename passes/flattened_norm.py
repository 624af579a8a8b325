"""A total over flattened or joined gradients is taken over each as it is, where `sparse-clipping` can see its rows."""

import tensorflow as tf

from graphfix._analysis.rows import ELEMENTWISE, Rows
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
    total, edit = _TOTALS[node.op], context.edit

    def measure(parts: list[tf.Tensor]) -> tf.Tensor:
        return tf.reshape(total([total(edit.replay_path(path[::-1], part)) for part in parts]), node.output.shape)

    edit.replace(node.output, edit.emit(measure, parts))
    return Repaired("")


def _parts(joined: Value) -> list[Value]:
    parts, pending = [], [joined]
    for value in pending:
        if value.op in _REARRANGING:
            pending += value.node.inputs[:-1]
        else:
            parts.append(value)
    return parts
