"""A traced step with two graphs: its own, which defers nothing, and a twin that does.

Export, an outer function and an outer tape all see the first, so none can meet a deferred row or graphfix's state.
Only a plain eager call runs the twin.
"""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._runtime import hooks
from graphfix._runtime.deferral import Deferral, visiting, watching


class DeferringFunction(_tf.ConcreteFunction):
    _graphfix_twin: "Twin"

    def _call_flat(self, tensor_inputs: list[Any], captured_inputs: list[Any]) -> Any:
        twin, plain = self._graphfix_twin, super()._call_flat
        if not tf.executing_eagerly() or _tf.record.could_possibly_record():
            if not tf.executing_eagerly():
                twin.on_nested_call()
            return plain(tensor_inputs, captured_inputs)
        return twin.call(tensor_inputs, captured_inputs, plain)


class Twin:
    def __init__(self, function: Any, deferrals: Sequence[Deferral], on_nested_call: Callable[[], None]) -> None:
        self.function, self.on_nested_call = function, on_nested_call
        self.deferrals = sorted(set(deferrals), key=id)  # one order of locking for everyone
        self._handles = {id(handle) for deferral in self.deferrals for handle in deferral.handles}
        for deferral in self.deferrals:
            hooks.acquire(deferral)
            weakref.finalize(self, hooks.release, deferral).atexit = False

    def call(self, inputs: list[Any], captures: list[Any], plain: Callable[..., Any]) -> Any:
        arguments = [*inputs, *captures]
        others = [deferral for deferral in watching(arguments) if deferral not in self.deferrals]
        # A table that also arrives as an argument is read by ops that were not rewritten.
        aliased = sum(id(tensor) in self._handles for tensor in arguments) != len(self._handles)
        with visiting(others), contextlib.ExitStack() as locks:
            for deferral in self.deferrals:
                locks.enter_context(deferral.lock)
            busy = any(d.visitors or d.banned or d.is_visited_often for d in self.deferrals)
            busy = busy or any(other.visitors[1:] for other in others if self._overlaps(other))
            for deferral in self.deferrals:
                deferral.calls += 1
            if not (aliased or busy):
                for deferral in self.deferrals:
                    deferral.pending += 1  # before the call, which may be interrupted
                return _own(self.function.call_preflattened, [*arguments, *self.function.state])
            locks.close()
            with visiting(self.deferrals, outside=False):
                return _own(plain, inputs, captures)

    def _overlaps(self, other: Deferral) -> bool:
        return any(id(handle) in self._handles for handle in other.handles)


def _own(call: Callable[..., Any], *args: Any) -> Any:
    hooks.own_call.inside = True
    try:
        return call(*args)
    finally:
        hooks.own_call.inside = False


def attach(function: Any, twin: Twin) -> None:
    function.__class__ = DeferringFunction
    function._graphfix_twin = twin
