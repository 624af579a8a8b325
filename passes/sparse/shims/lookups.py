"""Writes a lookup and its gradient with few ops. A model may have hundreds of lookups."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir.calls import FOLDED
from graphfix._tf import private
from graphfix._tracing.shims import Shim
from graphfix.passes.sparse.rows.placement import shape_behind
from graphfix.passes.sparse.shims.folding import may_fold, shared, shared_constant
from graphfix.passes.sparse.shims.slices import RULE


def _as_slices(gradient: tf.Tensor, ids: tf.Tensor, table: tf.TensorShape) -> tf.IndexedSlices:
    """TensorFlow's own gradients compute the shapes in the graph, even where the table's is known."""
    rows = tf.raw_ops.Reshape(tensor=gradient, shape=shared_constant((-1, *table[1:])))
    flat = shared(("flat", ids.ref()), lambda: tf.raw_ops.Reshape(tensor=ids, shape=shared_constant((-1,))))
    return tf.IndexedSlices(rows, flat, shared_constant(tuple(table)))


def _is_plain(op: Any, gradient: Any, table: tf.TensorShape) -> bool:
    has_rows = bool(table.rank and table.num_elements()) and max(table) <= tf.int32.max
    return has_rows and tf.is_symbolic_tensor(gradient) and not op.get_attr("batch_dims")


def _gather_gradient(original: Callable[..., Any], op: Any, gradient: Any) -> Any:
    table, ids, axis = op.inputs
    is_table = tf.is_symbolic_tensor(table) and table.op.type == "ReadVariableOp"
    if not (is_table and _is_plain(op, gradient, table.shape)) or tf.get_static_value(axis) != 0:
        return original(op, gradient)
    return [_as_slices(gradient, ids, table.shape), None, None]


def _variable_gather_gradient(original: Callable[..., Any], op: Any, gradient: Any) -> Any:
    """Any but a folded lookup keeps TensorFlow's gradient, by which `repeated-ids` knows its rows in a file."""
    handle, ids = op.inputs  # a tape gives only a stand-in for the op, without its private attributes
    if not (tf.is_symbolic_tensor(ids) and any(FOLDED in user.node_def.attr for user in ids.consumers())):
        return original(op, gradient)
    shape = shape_behind(handle)
    return (_as_slices(gradient, ids, shape), None) if _is_plain(op, gradient, shape) else original(op, gradient)


def _take(original: Callable[..., Any], x: Any, indices: Any, axis: Any = None) -> Any:
    """Keras's own reads the table once more, to find in the graph the length by which a negative id wraps round."""
    table = private.keras_value.get(x, x)
    is_table = isinstance(table, tf.Variable) and table.shape.is_fully_defined() and table.shape.rank and axis == 0
    has_ids = tf.is_symbolic_tensor(indices) and indices.dtype in (tf.int32, tf.int64)
    if not (is_table and has_ids) or table.shape[0] > indices.dtype.max:
        return original(x, indices, axis)

    def wrapped() -> tf.Tensor:
        zero, length = (shared_constant(number, indices.dtype) for number in (0, table.shape[0]))
        is_negative = tf.raw_ops.Less(x=indices, y=zero)
        return tf.raw_ops.SelectV2(condition=is_negative, t=tf.raw_ops.AddV2(x=indices, y=length), e=indices)

    ids = shared(("wrapped", indices.ref(), table.shape[0]), wrapped)
    # In a stateless scope, or with autocasting, a Keras variable stands for something else than its own value.
    if not (_tf.record.could_possibly_record() and may_fold(table)) or x is table or x.value is not table:
        return tf.gather(x, ids, axis=0)
    _tf.resource_variable_ops.variable_accessed(table)
    rows = tf.raw_ops.ResourceGather(resource=table.handle, indices=ids, dtype=table.dtype)
    private.set_attr(rows.op)(FOLDED, _tf.AttrValue(b=True))
    return rows


SHIMS = (
    Shim("tensorflow.python.ops.array_grad", "_GatherV2Grad", _gather_gradient, RULE),
    Shim("tensorflow.python.ops.resource_variable_ops", "_GatherGrad", _variable_gather_gradient, RULE),
    Shim("keras.src.ops.numpy", "take", _take, RULE),
)
