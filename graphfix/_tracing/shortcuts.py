"""Remembers which trace tf.function chose for plain tensors. Choosing takes a tenth of a sparse step."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._tf import private

_MOST = 16
_HANDLES = (tf.resource, tf.variant)


class Shortcuts:
    def __init__(self) -> None:
        self._traces: dict[Any, Any] = {}

    def call(self, function: Any, args: Sequence[Any]) -> Any:
        """As `tf.function` would, for a function that has been called before."""
        if (key := _key(args)) is None:
            return private.call(_tf.Function)(function, *args)
        if trace := self._traces.get(key):
            return private.call_flat(trace)(list(args), trace.captured_inputs)
        result = private.call(_tf.Function)(function, *args)
        if key not in self._traces and len(self._traces) < _MOST:
            self._traces[key] = _chosen(function, args)
        return result

    def forget(self) -> None:
        """A new trace may fit some arguments better."""
        self._traces.clear()


def _key(args: Sequence[Any]) -> Any:
    if tf.executing_eagerly() and all(type(x) is _tf.ops.EagerTensor and x.dtype not in _HANDLES for x in args):
        return _tf.function_context.make_function_context(), *((x.dtype, private.shape_tuple(x)()) for x in args)
    return None


def _chosen(function: Any, args: Sequence[Any]) -> Any:
    """The trace that was just run, unless the choice also rests on a default value or on a capture by reference."""
    config = (
        private.no_variable_creation_config if private.created_variables(function) else private.variable_creation_config
    )
    trace = _tf.tracing_compilation.trace_function(args, {}, config(function))
    by_arguments = len(trace.function_type.parameters) == len(args) == len(trace.function_type.flat_inputs)
    return trace if by_arguments and not trace.graph.function_captures.by_ref_internal else None
