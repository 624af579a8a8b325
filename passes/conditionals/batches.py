"""What the call that is being traced shows of a predicate's size, where the graph leaves that size open."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix._analysis.sizes import Layout, Symbols
from graphfix._ir.graph import Value
from graphfix._tracing.attempts import Attempt

_KERAS_BATCH = 32  # its default


def elements(layout: Layout, attempt: Attempt) -> int | None:
    """How many elements a tensor has in this call; if that is more than one, at least how many. None if unknown."""
    axes = layout if isinstance(layout, tuple) else (layout,)
    sizes = [size if isinstance(size, int) else _broadcast_size(size, attempt) for size in axes]
    least = math.prod(size for size in sizes if size is not None)
    return least if least > 1 or None not in sizes else None


def may_take_batches(attempt: Attempt) -> bool:
    """Whether the step was given more than one of anything along an open axis, or Keras may give it that."""
    if attempt.keras_data is not None:
        return _keras_batch_size(*attempt.keras_data) != 1
    for operation, example in attempt.examples.items():
        stated, given = operation.outputs[0].shape, _shape(example)
        open_sizes = [size for axis, size in enumerate(given or ()) if stated.rank is None or stated[axis] is None]
        if any(size != 1 for size in open_sizes if size is not None):
            return True
    return attempt.outer is not None and may_take_batches(attempt.outer)


def _broadcast_size(symbols: Symbols, attempt: Attempt) -> int | None:
    sizes = [_size(value, axis, attempt) for value, axis in symbols]
    largest = max((size for size in sizes if size is not None), default=0)
    return largest if largest > 1 or None not in sizes else None


def _size(value: Value, axis: int | None, attempt: Attempt) -> int | None:
    is_input = value.node.origin in attempt.examples
    if attempt.keras_data is not None:
        is_batch = axis == 0 and (is_input or value.op == "IteratorGetNext")
        return _keras_batch_size(*attempt.keras_data) if is_batch else None
    shape = _shape(attempt.examples[value.node.origin]) if is_input else None
    if shape is None or None in shape:
        return None
    return math.prod(shape) if axis is None else shape[axis]


def _shape(example: Any) -> list[Any] | None:
    """A TensorSpec or a tensor of an outer graph may leave sizes, or the rank, unknown."""
    shape = tf.TensorShape(example.shape if hasattr(example, "shape") else np.shape(example))
    return None if shape.rank is None else shape.as_list()


def _keras_batch_size(data: Any, batch_size: int | None) -> int | None:
    """For each replica. That of a generator could only be learnt by running it."""
    if isinstance(data, tf.data.Dataset):
        with tf.init_scope():
            size = int(tf.raw_ops.ComputeBatchSize(input_dataset=tf.data.experimental.to_variant(data)))
    else:
        shape = getattr(next(iter(tf.nest.flatten(data)), None), "shape", None)
        size = min(batch_size or _KERAS_BATCH, shape[0]) if shape else -1
    return math.ceil(size / tf.distribute.get_strategy().num_replicas_in_sync) if size > 0 else None
