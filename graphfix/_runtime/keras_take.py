"""Called eagerly, Keras's `take` reads a whole variable to look rows up. For a watched one, it reads just the rows."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix._runtime.watch import watching
from graphfix._tf import private
from graphfix._tracing.patching import patch


def install() -> Callable[[], None]:
    """Returns how to undo it. Without this hook, the read of the whole variable is caught like any other."""
    with contextlib.suppress(ImportError, AttributeError):
        if "keras" in sys.modules:
            return patch("keras.src.ops.numpy", "take", lambda original: functools.partial(_take, original))
    return lambda: None


def _take(original: Callable[..., Any], x: Any, indices: Any, axis: Any = None) -> Any:
    table = private.keras_value.get(x, x)
    is_lookup = axis == 0 and isinstance(table, tf.Variable) and isinstance(indices, tf.Tensor)
    if not (is_lookup and tf.executing_eagerly() and indices.dtype in (tf.int32, tf.int64)):
        return original(x, indices, axis)
    # In a stateless scope, or with autocasting, a Keras variable stands for something else than its own value.
    if not watching([vars(table).get(private.handle.name)]) or (x is not table and x.value is not table):
        return original(x, indices, axis)
    return tf.gather(table, tf.where(indices < 0, indices + table.shape[0], indices))  # as Keras wraps a negative id
