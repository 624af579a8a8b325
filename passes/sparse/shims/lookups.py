"""Writes a lookup and its gradient with half of the usual ops. A model may have hundreds of lookups."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix._runtime.keras_take import take_rows
from graphfix._tf import private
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


def _take(original: Callable[..., Any], x: Any, indices: Any, axis: Any = None) -> Any:
    """Keras's own reads the table once more, to find in the graph the length by which a negative id wraps round."""
    table = private.keras_value.get(x, x)
    is_table = isinstance(table, tf.Variable) and table.shape.is_fully_defined() and table.shape.rank and axis == 0
    has_ids = tf.is_symbolic_tensor(indices) and indices.dtype in (tf.int32, tf.int64)
    if not (is_table and has_ids) or table.shape[0] > indices.dtype.max:
        return original(x, indices, axis)
    return take_rows(x, indices)


SHIMS = (
    Shim("tensorflow.python.ops.array_grad", "_GatherV2Grad", _gather_gradient, RULE),
    Shim("keras.src.ops.numpy", "take", _take, RULE),
)
