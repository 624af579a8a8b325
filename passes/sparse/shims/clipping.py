"""A clip or a global norm of IndexedSlices sums repeated ids first."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix._log.remarks import RESULTS
from graphfix._tracing.shims import Shim, current_session
from graphfix.passes.sparse.shims.slices import KEEP_STOCK, RULE, dense, is_same_for_all_rows, is_slices, marked, merged

_CLIP_OPS = "tensorflow.python.ops.clip_ops"


def _note_clip(items: Any) -> None:
    session = current_session()
    if session is not None and any(map(is_slices, items)):
        message = "Repeated ids are summed before an embedding gradient is measured or clipped."
        differs = "Stock does not, so training now differs from stock's wherever an id repeats and the clip acts."
        session.note(RULE, "repaired", f"{message} {differs}", KEEP_STOCK, effect=RESULTS)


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


SHIMS = (
    Shim(_CLIP_OPS, "clip_by_norm", _clip_by_norm, RULE),
    Shim(_CLIP_OPS, "clip_by_value", _clip_by_value, RULE),
    Shim(_CLIP_OPS, "global_norm", _global_norm, RULE),
)
