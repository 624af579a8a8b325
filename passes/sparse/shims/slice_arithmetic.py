"""IndexedSlices get a tensor's operators and everyday methods. They stay slices where the result is linear in them."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix._tracing.shims import Shim
from graphfix.passes.sparse.shims.slices import RULE, dense, is_same_for_all_rows, is_slices

_BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_OTHERS = ("lt", "le", "gt", "ge", "abs", "getitem")  # `==` keeps its meaning, by which slices are hashed


def _scaled(slices: tf.IndexedSlices, values: tf.Tensor) -> tf.IndexedSlices:
    result = tf.IndexedSlices(values, slices.indices, slices.dense_shape)
    result._graphfix_scaled = True
    result._graphfix_merged = getattr(slices, "_graphfix_merged", False)
    return result


def _sum(first: tf.IndexedSlices, second: tf.IndexedSlices) -> tf.IndexedSlices:
    dtype = first.indices.dtype if first.indices.dtype == second.indices.dtype else tf.int64
    ids = tf.concat([tf.cast(part.indices, dtype) for part in (first, second)], 0)
    values = tf.concat([first.values, second.values], 0)
    return _scaled(tf.IndexedSlices(values, ids, first.dense_shape), values)


def _operator(name: str, reflected: bool = False) -> Shim:
    apply = getattr(operator, name)

    def replacement(original: Callable[..., Any], slices: tf.IndexedSlices, *others: Any) -> Any:
        other = others[0] if others else None
        if name in ("add", "sub") and is_slices(other) and not reflected:
            return _sum(slices, other if name == "add" else -others[0])
        # Under tf.function, slices times a tensor already give a dense tensor, so they still do.
        works_today = tf.is_tensor(other) and not hasattr(slices, "_graphfix_scaled")
        stays_dense = works_today or is_slices(other) or (isinstance(other, np.ndarray) and other.ndim)
        scales = name == "mul" or (name == "truediv" and not reflected)
        if scales and not stays_dense and is_same_for_all_rows(other, slices.values.shape.rank):
            return _scaled(slices, apply(slices.values, other))
        # Python would iterate over slices that answer `g[0]`, and in a graph no index is known to be the last.
        if slices.dense_shape is None or (name == "getitem" and isinstance(other, int)):
            return original(slices, *others)
        operands = [dense(slices), *map(dense, others)]
        return apply(*(reversed(operands) if reflected else operands))

    return Shim("tensorflow", f"IndexedSlices.__{'r' * reflected}{name}__", replacement, RULE)


def _attribute(original: Callable[..., Any], slices: tf.IndexedSlices, name: str) -> Any:
    """Python asks this only for what the class lacks."""
    if name not in ("get_shape", "set_shape", "ndim"):
        return original(slices, name)
    shape = slices.shape.merge_with(tf.TensorShape([None]).concatenate(slices.values.shape[1:]))
    if name == "set_shape":
        return lambda new: slices.values.set_shape(slices.indices.shape.concatenate(shape.merge_with(new)[1:]))
    return shape.rank if name == "ndim" else lambda: shape


SHIMS = (
    *map(_operator, _BINARY + _OTHERS),
    *(_operator(name, reflected=True) for name in _BINARY),
    Shim("tensorflow", "IndexedSlices.__getattr__", _attribute, RULE),
)
