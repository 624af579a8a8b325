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
        tensors: list[Any] = []
        if not tf.executing_eagerly() or (structure := _structure(args, tensors)) is None:
            return private.call(_tf.Function)(function, *args)
        if trace := self._traces.get(key := (_tf.function_context.make_function_context(), structure)):
            return private.call_flat(trace)(tensors, trace.captured_inputs)
        result = private.call(_tf.Function)(function, *args)
        if key not in self._traces and len(self._traces) < _MOST:
            self._traces[key] = _chosen(function, args, tensors)
        return result

    def forget(self) -> None:
        """A new trace may fit some arguments better."""
        self._traces.clear()


def _structure(item: Any, tensors: list[Any]) -> Any:
    """A key for plain tensors in tuples, lists and dictionaries, and None for all else. It collects the tensors."""
    if type(item) is _tf.ops.EagerTensor:
        tensors.append(item)
        return None if item.dtype in _HANDLES else (item.dtype, private.shape_tuple(item)())
    names: Any
    if type(item) is dict and all(type(name) is str for name in item):
        names = tuple(sorted(item))
        item = [item[name] for name in names]
    elif type(item) in (tuple, list):
        names = type(item)
    else:
        return None
    parts = [_structure(part, tensors) for part in item]
    return None if None in parts else (names, *parts)


def _chosen(function: Any, args: Sequence[Any], tensors: list[Any]) -> Any:
    """The trace that was just run, unless the choice also rests on a default value or on a capture by reference."""
    config = (
        private.no_variable_creation_config if private.created_variables(function) else private.variable_creation_config
    )
    trace = _tf.tracing_compilation.trace_function(args, {}, config(function))
    kind = trace.function_type
    if len(kind.parameters) != len(args) or trace.graph.function_captures.by_ref_internal:
        return None
    return trace if list(map(id, kind.unpack_inputs(kind.bind(*args)))) == list(map(id, tensors)) else None
