"""Writes a lookup's gradient with a third of TensorFlow's ops. A model may have hundreds of lookups."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix._tracing.shims import Shim
from graphfix.passes.sparse.shims.slices import RULE


def _gather_gradient(original: Callable[..., Any], op: Any, gradient: Any) -> Any:
    """TensorFlow's own computes the shapes in the graph, even where the table's is known."""
    table, ids, axis = op.inputs
    is_table = tf.is_symbolic_tensor(table) and table.op.type == "ReadVariableOp" and table.shape.num_elements()
    if (
        not (is_table and tf.is_symbolic_tensor(gradient))
        or tf.get_static_value(axis) != 0
        or op.get_attr("batch_dims")
    ):
        return original(op, gradient)
    rows = tf.reshape(gradient, [-1, *table.shape[1:]])
    return [tf.IndexedSlices(rows, tf.reshape(ids, [-1]), tf.shape(table)), None, None]


SHIMS = (Shim("tensorflow.python.ops.array_grad", "_GatherV2Grad", _gather_gradient, RULE),)
