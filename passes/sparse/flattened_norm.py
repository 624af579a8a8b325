"""A total over flattened or joined gradients is taken over each as it is, where `sparse-clipping` can see its rows."""

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Stage, rule
from graphfix._ir.graph import Node, Value
from graphfix.passes.sparse.rows import ELEMENTWISE, Rows
from graphfix.passes.sparse.variables import is_large

_TOTALS = {
    "Sum": tf.reduce_sum,
    "Mean": tf.reduce_sum,
    "L2Loss": tf.reduce_sum,
    "EuclideanNorm": tf.math.reduce_euclidean_norm,
    "Max": tf.reduce_max,
    "Min": tf.reduce_min,
    "All": tf.reduce_all,
    "Any": tf.reduce_any,
}
REARRANGING = ("Reshape", "ConcatV2")


@rule("flattened-norm", on=_TOTALS, promise=Promise.SAME_VALUES, stage=Stage.SPEED, group="sparse-clipping")
def flattened_norm(node: Node, context: Context) -> Outcome | None:
    """Measure `concat([reshape(g, [-1]), ...])` gradient by gradient, so that an embedding's can stay sparse."""
    if node.output.shape.num_elements() != 1 or not node.output.shape.is_fully_defined():
        return None
    path = [node.inputs[0]]
    while path[-1].op in ELEMENTWISE and len(wide := {x for x in path[-1].node.inputs if x.shape.rank != 0}) == 1:
        path.append(wide.pop())
    if path[-1].op not in REARRANGING or not holds_rows(path[-1], context.facts):
        return None
    size = path[0].shape.num_elements()
    if node.op == "Mean" and not (size and node.output.dtype in (tf.float32, tf.float64)):
        return None
    total, edit = _TOTALS[node.op], context.edit
    each = tf.nn.l2_loss if node.op == "L2Loss" else total

    def measure(parts: list[tf.Tensor]) -> tf.Tensor:
        whole = total([each(edit.replay_path(path[::-1], part)) for part in parts])
        return tf.reshape(whole / size if node.op == "Mean" else whole, node.output.shape)

    edit.replace(node.output, edit.emit(measure, _parts(path[-1])))
    return Repaired("")


def holds_rows(joined: Value, facts: Facts) -> bool:
    """Whether the value is a large gradient made dense, or is flattened or joined from one."""
    sparse = ((part, facts[Rows](part)) for part in _parts(joined))
    return any(found and found.leaves and is_large(found.height.rows, part.shape) for part, found in sparse)


def _parts(joined: Value) -> list[Value]:
    parts, pending = [], [joined]
    for value in pending:
        if value.op in REARRANGING:
            pending += value.node.inputs[:-1]
        else:
            parts.append(value)
    return parts
