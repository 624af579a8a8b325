"""graphfix's own use of XLA, in steps that the user does not compile."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._tf.eager import eagerly

_probed: dict[str, bool] = {}


def traced(function: Callable[..., Any], *specs: Any, compiled: bool = False) -> Any:
    """A ConcreteFunction that belongs to no graph under construction, so that it can be cached and used in any."""
    with eagerly(), tf.device(None):
        return _tf.function(function, autograph=False, jit_compile=compiled or None).get_concrete_function(*specs)


def call_compiled(function: Callable[..., Any], *args: Any) -> Any:
    """In a graph: run a closure as one XLA computation."""

    def graphfix_compiled(*args: Any) -> Any:
        return function(*args)

    return _tf.function(graphfix_compiled, jit_compile=True, autograph=False)(*args)


def run(function: Any, device: str, *args: Any) -> list[tf.Tensor]:
    """Call a traced function now, past graphfix's hooks and unseen by any tape."""
    with eagerly(), tf.device(None), tf.device(device):
        tensors = [tf.convert_to_tensor(argument) for argument in args]
        return _tf.context.context().call_function(function.name, tensors, len(function.outputs))


def works_on(device: str | None) -> bool:
    if device and device not in _probed:
        _probed[device] = _probe(device)
    return bool(device and _probed[device])


def has_failed_on(device: str | None) -> bool:
    """Without compiling anything to find out."""
    return not _probed.get(device or "", True)


def _probe(device: str) -> bool:
    """Whether XLA can compile here. Apple's Metal plug-in has none, and CUDA needs libdevice for the root."""

    def graphfix_probe(x: tf.Tensor) -> tf.Tensor:
        ids = tf.cast(x, tf.int32) % 2
        return tf.math.unsorted_segment_sum(tf.gather(tf.sqrt(x), ids), ids // 2, 1)[0]

    try:
        (total,) = run(traced(graphfix_probe, tf.TensorSpec([2]), compiled=True), device, [4.0, 9.0])
    except tf.errors.OpError:
        return False
    return abs(float(total) - 5) < 1e-3
