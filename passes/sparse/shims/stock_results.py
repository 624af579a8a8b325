"""With `repeated-ids` disabled, a Keras 3 optimizer gets slices as in stock, and must still cost only their rows."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix._tracing.shims import Shim, current_session
from graphfix.passes.sparse.shims.slices import RULE, dense_of_shape, is_slices

_lock = threading.RLock()


def _dividing_densely(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """To divide slices by a table, Keras searches all of it for zeros. The dense quotient is the same, and is plain."""
    session, backend = current_session(), sys.modules["keras.src.backend"]
    if session is None or RULE not in session.options.disable or tf.executing_eagerly():
        return original(*args, **kwargs)
    functions = getattr(backend, "ops", backend).numpy

    with _lock:
        divide = functions.divide

        def divide_densely(x: Any, y: Any) -> Any:
            is_by_table = is_slices(x) and isinstance(y, tf.Tensor) and y.shape.rank and y.shape.is_fully_defined()
            is_by_rows = is_by_table and current_session() is session and y.shape.rank == x.values.shape.rank
            return divide(dense_of_shape(x, y.shape) if is_by_rows and y.shape[0] > 1 else x, y)

        functions.divide = divide_densely
        try:
            return original(*args, **kwargs)
        finally:
            functions.divide = divide


SHIMS = (Shim("keras.src.backend.tensorflow.optimizer", "TFOptimizer._distributed_tf_update_step", _dividing_densely),)
