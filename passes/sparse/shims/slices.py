"""IndexedSlices mean their dense sum. The shims write that meaning down with these."""

from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix.passes.sparse.rows.merging import sum_at_first_occurrence
from graphfix.passes.sparse.shims.folding import shared_constant

RULE = "repeated-ids"
KEEP_STOCK = (
    f'If you had tuned the learning rate, tune it again. Or pass disable=["{RULE}"], which keeps stock\'s results.'
)


def is_slices(item: Any) -> bool:
    return isinstance(item, tf.IndexedSlices)


def _needs_a_fixed_order() -> bool:
    """A GPU's UnsortedSegmentSum adds in no fixed order, so copies of a table that each used it would drift apart."""
    strategy = tf.distribute.get_strategy()
    if strategy.num_replicas_in_sync == 1 or not any(map(_is_gpu, strategy.extended.worker_devices)):
        return False
    return not _tf.control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def _is_gpu(device: str) -> bool:
    return tf.DeviceSpec.from_string(device).device_type == "GPU"


def dense(item: Any) -> Any:
    """The plain meaning. The passes make it sparse again."""
    if not is_slices(item) or item.dense_shape is None:
        return item
    item = distinct(item) if _needs_a_fixed_order() else item
    shape = tf.get_static_value(item.dense_shape, partial=True)
    rows = item.dense_shape[0] if shape is None or shape[0] is None else int(shape[0])
    return tf.math.unsorted_segment_sum(item.values, item.indices, rows)


def dense_of_shape(slices: tf.IndexedSlices, shape: tf.TensorShape) -> tf.Tensor:
    """Slices forget their static shape in a conditional, and so when they cross between replicas."""
    slices = distinct(slices) if _needs_a_fixed_order() else slices
    values = slices.values
    if not values.shape[1:].is_fully_defined():
        values = tf.ensure_shape(values, slices.indices.shape.concatenate(shape[1:]))
    rows = shared_constant(shape[0], tf.int32 if shape[0] <= tf.int32.max else tf.int64)
    whole = tf.math.unsorted_segment_sum(values, slices.indices, rows)
    whole.set_shape(shape)
    return whole


def merged(item: Any) -> Any:
    """Slices of the same shape on which a function that keeps zeros has its dense meaning."""
    if not is_slices(item) or getattr(item, "_graphfix_merged", False):
        return item
    if _needs_a_fixed_order():
        return distinct(item)
    values = sum_at_first_occurrence(item.values, item.indices)
    return marked(tf.IndexedSlices(values, item.indices, item.dense_shape))


def distinct(item: Any) -> Any:
    """Slices with each id once, in the order of first occurrence, as code that writes rows needs them."""
    if not is_slices(item) or getattr(item, "_graphfix_distinct", False):
        return item
    ids, places = tf.unique(item.indices, tf.int64)
    if _needs_a_fixed_order():  # this op's GPU kernel sums each run of a sorted list without atomic additions
        order = tf.argsort(places, stable=True)
        values = tf.sparse.segment_sum(item.values, order, tf.gather(places, order), num_segments=tf.size(ids))
    else:
        values = tf.math.unsorted_segment_sum(item.values, places, tf.size(ids))
    result = tf.IndexedSlices(values, ids, item.dense_shape)
    result._graphfix_distinct = True
    return marked(result)


def marked(item: Any) -> Any:
    """Remember that slices are merged, so that a second clip does not merge them again."""
    if is_slices(item):
        item._graphfix_merged = True
    return item


def is_same_for_all_rows(operand: Any, rank: int | None) -> bool:
    shape = tf.TensorShape(operand.shape if hasattr(operand, "shape") else np.shape(operand))
    return shape.rank is not None and (shape.rank < (rank or 1) or shape[0] == 1)
