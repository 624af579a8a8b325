"""IndexedSlices mean their dense sum: in clipping, in arithmetic, and as the result of one branch."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix._sparse.merging import sum_at_first_occurrence
from graphfix._tracing.shims import Shim, current_session

RULE = "repeated-ids"

_CLIP_OPS = "tensorflow.python.ops.clip_ops"


def is_slices(item: Any) -> bool:
    return isinstance(item, tf.IndexedSlices)


def dense(item: Any) -> Any:
    """The plain meaning. The passes make it sparse again."""
    if not is_slices(item) or item.dense_shape is None:
        return item
    shape = tf.get_static_value(item.dense_shape, partial=True)
    rows = item.dense_shape[0] if shape is None or shape[0] is None else int(shape[0])
    return tf.math.unsorted_segment_sum(item.values, item.indices, rows)


def dense_of_shape(slices: tf.IndexedSlices, shape: tf.TensorShape) -> tf.Tensor:
    """Slices forget their static shape in a conditional, and so when they cross between replicas."""
    values = slices.values
    if not values.shape[1:].is_fully_defined():
        values = tf.ensure_shape(values, slices.indices.shape.concatenate(shape[1:]))
    whole = tf.math.unsorted_segment_sum(values, slices.indices, shape[0])
    whole.set_shape(shape)
    return whole


def merged(item: Any) -> Any:
    """Slices of the same shape on which a function that keeps zeros has its dense meaning."""
    if not is_slices(item) or getattr(item, "_graphfix_merged", False):
        return item
    values = sum_at_first_occurrence(item.values, item.indices)
    return marked(tf.IndexedSlices(values, item.indices, item.dense_shape))


def marked(item: Any) -> Any:
    """Remember that slices are merged, so that a second clip does not merge them again."""
    if is_slices(item):
        item._graphfix_merged = True
    return item


def _note_clip(items: Any) -> None:
    session = current_session()
    if session is not None and any(map(is_slices, items)):
        session.note(RULE, "repaired", "Repeated ids are summed before an embedding gradient is measured or clipped.")


def _clip_by_norm(original: Callable[..., Any], t: Any, clip_norm: Any, axes: Any = None, name: Any = None) -> Any:
    if t is None:
        return None
    _note_clip([t])
    if is_slices(t) and not is_same_for_all_rows(clip_norm, t.values.shape.rank):
        return original(dense(t), clip_norm, axes, name)
    return marked(original(merged(t), clip_norm, axes, name))


def _clip_by_value(
    original: Callable[..., Any], t: Any, clip_value_min: Any, clip_value_max: Any, name: Any = None
) -> Any:
    if t is None:
        return None
    _note_clip([t])
    bounds = clip_value_min, clip_value_max
    if is_slices(t) and not (
        _surround_zero(*bounds) and all(is_same_for_all_rows(bound, t.values.shape.rank) for bound in bounds)
    ):
        t = dense(t)
    return marked(original(merged(t), clip_value_min, clip_value_max, name))


def _surround_zero(low: Any, high: Any) -> bool:
    """Constant bounds that do, or `-x` and `x`."""
    if tf.is_symbolic_tensor(low) and low.op.type == "Neg":
        negated = low.op.inputs[0]
        if negated is high or (isinstance(high, tf.Variable) and negated.op.type == "ReadVariableOp"):
            return negated is high or negated.op.inputs[0] is negated.graph.capture(high.handle)
    low, high = (None if isinstance(bound, tf.Variable) else tf.get_static_value(bound) for bound in (low, high))
    return low is not None and high is not None and bool(np.all(low <= 0) and np.all(high >= 0))


def _global_norm(original: Callable[..., Any], t_list: Any, name: Any = None) -> Any:
    if isinstance(t_list, (list, tuple)):
        _note_clip(t_list)
        t_list = [merged(t) for t in t_list]
    return original(t_list, name)


def is_same_for_all_rows(operand: Any, rank: int | None) -> bool:
    shape = tf.TensorShape(operand.shape if hasattr(operand, "shape") else np.shape(operand))
    return shape.rank is not None and (shape.rank < (rank or 1) or shape[0] == 1)


def _scaled(slices: tf.IndexedSlices, values: tf.Tensor) -> tf.IndexedSlices:
    result = tf.IndexedSlices(values, slices.indices, slices.dense_shape)
    result._graphfix_scaled = True
    result._graphfix_merged = getattr(slices, "_graphfix_merged", False)
    return result


def _arithmetic(name: str, reflected: bool) -> Callable[..., Any]:
    apply = getattr(operator, name)

    def replacement(original: Callable[..., Any], slices: tf.IndexedSlices, other: Any) -> Any:
        # Plain slices times a tensor are a dense tensor today, and stay one.
        works_today = tf.is_tensor(other) and not is_slices(other) and not hasattr(slices, "_graphfix_scaled")
        if works_today or (isinstance(other, np.ndarray) and other.ndim):
            return apply(dense(slices), other) if not reflected else apply(other, dense(slices))
        scales = name == "mul" or (name == "truediv" and not reflected)
        if scales and not is_slices(other) and is_same_for_all_rows(other, slices.values.shape.rank):
            return _scaled(slices, apply(slices.values, other))
        if name in ("add", "sub") and is_slices(other) and not reflected:
            ids = [
                tf.cast(part.indices, tf.int64 if slices.indices.dtype != other.indices.dtype else part.indices.dtype)
                for part in (slices, other)
            ]
            values = tf.concat([slices.values, other.values if name == "add" else -other.values], 0)
            return _scaled(tf.IndexedSlices(values, tf.concat(ids, 0), slices.dense_shape), values)
        return apply(dense(other), dense(slices)) if reflected else apply(dense(slices), dense(other))

    return replacement


def _match_branches(true: Any, false: Any) -> tuple[list[bool], list[bool]] | None:
    """For each branch, which of its results are slices where the other's is a plain tensor."""
    results = tf.nest.flatten(true), tf.nest.flatten(false)
    if len(results[0]) != len(results[1]):
        return None
    first, second = (
        [is_slices(a) and tf.is_tensor(b) and not is_slices(b) for a, b in zip(*pair)]
        for pair in (results, results[::-1])
    )
    return (first, second) if any(first + second) else None


def _build_cond(
    original: Callable[..., Any], pred: Any, true_graph: Any, false_graph: Any, *args: Any, **kwargs: Any
) -> Any:
    graphs = true_graph, false_graph
    for graph, marks in zip(graphs, _match_branches(*(graph.structured_outputs for graph in graphs)) or ()):
        with graph.as_default():
            flat = [
                dense(item) if mark else item for item, mark in zip(tf.nest.flatten(graph.structured_outputs), marks)
            ]
        graph.structured_outputs = tf.nest.pack_sequence_as(graph.structured_outputs, flat)
        graph.outputs = [t for t in _tf.func_graph.flatten(graph.structured_outputs) if t is not None]
    return original(pred, true_graph, false_graph, *args, **kwargs)


def _verify_cond_vars(original: Callable[..., Any], body_vars: Any, orelse_vars: Any, symbol_names: Any) -> None:
    kept = [item for item in zip(body_vars, orelse_vars, symbol_names) if not _match_branches(*item[:2])]
    original(*(tuple(item[i] for item in kept) for i in range(3)))


SHIMS = (
    Shim(_CLIP_OPS, "clip_by_norm", _clip_by_norm, RULE),
    Shim(_CLIP_OPS, "clip_by_value", _clip_by_value, RULE),
    Shim(_CLIP_OPS, "global_norm", _global_norm, RULE),
    *(
        Shim("tensorflow", f"IndexedSlices.__{prefix}{name}__", _arithmetic(name, bool(prefix)), RULE)
        for name in ("add", "sub", "mul", "truediv", "pow")
        for prefix in ("", "r")
    ),
    Shim("tensorflow.python.ops.cond_v2", "_build_cond", _build_cond, RULE),
    Shim("tensorflow.python.autograph.operators.control_flow", "_verify_tf_cond_vars", _verify_cond_vars, RULE),
)
