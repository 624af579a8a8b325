"""Where a table's lookup, and the update of many tables, may each be traced as one op. A model can have hundreds.

Such an op is *folded*. It has its plain meaning, so the trace is right as it stands. `sparse-apply` replaces it by a
native op, or else unfolds it into the ops that it stands for.
"""

from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._sparse_options import SparseOptions
from graphfix._tracing.shims import Session, session_of
from graphfix.passes.sparse.kernels import library

_NEEDED_RULES = frozenset({"sparse-apply", library.RULE})


def _own_session() -> Session | None:
    """The trace, while the step's own graph is being built: not a branch, a loop or something that XLA compiles."""
    if tf.executing_eagerly() or tf.distribute.has_strategy():
        return None
    graph = tf.compat.v1.get_default_graph()
    return None if _tf.control_flow_util.GraphOrParentsInXlaContext(graph) else session_of(graph)


def may_fold(table: Any) -> bool:
    """Whether the native kernels are likely to train this variable."""
    if (session := _own_session()) is None or _NEEDED_RULES & session.options.disable:
        return False
    if session.options.on_nonfinite != "allow" or session.options.of(SparseOptions).mode == "immediate":
        return False  # the guard must see each write, and so must `verify` and `explain`, which never defer
    on_cpu = tf.DeviceSpec.from_string(table.device).device_type == "CPU"
    return on_cpu and table.trainable and not _tf.save_context.in_save_context() and not library.library().failure


def shared(key: Hashable, make: Callable[[], tf.Tensor]) -> tf.Tensor:
    """A tensor that is made once for all tables of a step."""
    made = session.shared if (session := _own_session()) else {}
    if key not in made:
        made[key] = make()
    return made[key]


def shared_constant(value: int | tuple[int, ...], dtype: tf.DType = tf.int32) -> tf.Tensor:
    return shared((value, dtype), lambda: tf.constant(value, dtype))
