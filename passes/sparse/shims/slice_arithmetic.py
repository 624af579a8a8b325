"""Python's operators work on IndexedSlices, which stay slices where the result is linear in them."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix._tracing.shims import Shim
from graphfix.passes.sparse.shims.slices import RULE, dense, is_same_for_all_rows, is_slices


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


SHIMS = tuple(
    Shim("tensorflow", f"IndexedSlices.__{prefix}{name}__", _arithmetic(name, bool(prefix)), RULE)
    for name in ("add", "sub", "mul", "truediv", "pow")
    for prefix in ("", "r")
)
