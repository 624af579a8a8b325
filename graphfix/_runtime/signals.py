"""Makes a step or a flush look like one TensorFlow op to a signal handler, which runs only once the op has ended.

Python runs a handler on the main thread, between any two bytecodes. One that saves or restores a checkpoint, or waits
for a thread that reads a table, would otherwise meet a flush that is half done and a lock that is held.
Python's own handler for Ctrl-C is left alone: it only raises, and an exception is safe at any point.
"""

import _signal  # `signal` converts each handler to an enum, which is too slow for every step
import contextlib
import ctypes
import functools
import inspect
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")

_NUMBERS = sorted(map(int, signal.valid_signals()))
_sigaction = ctypes.CDLL(None).sigaction if os.name == "posix" else None
_Disposition = ctypes.c_char * 512  # room for any platform's `struct sigaction`

_postponed: list[Callable[[], object]] | None = None  # a list while the main thread postpones its handlers


def postponing_handlers(action: Callable[[], Result]) -> Result:
    """Run the action, and then the handlers of the signals that arrived meanwhile."""
    global _postponed
    if _postponed is not None or threading.get_ident() != threading.main_thread().ident:
        return action()
    if not (handlers := _custom_handlers(tuple(map(_signal.getsignal, _NUMBERS)))):
        return action()
    stand_ins = {number: functools.partial(_postpone, handler) for number, handler in handlers.items()}
    arrived: list[Callable[[], object]] = []
    try:
        for number, handler in handlers.items():
            _replace_handler(number, handler, stand_ins[number])
        _postponed = arrived
        return action()
    finally:
        _postponed = None
        for number, handler in handlers.items():
            _replace_handler(number, stand_ins[number], handler)
        if arrived:
            with contextlib.ExitStack() as stack:  # each runs, even if an earlier one raises
                for call in reversed(arrived):
                    stack.callback(call)


def _custom_handlers(handlers: tuple[Any, ...]) -> dict[int, Any]:
    installed = filter(callable, handlers)
    if all(handler is signal.default_int_handler for handler in installed):  # the usual case, told quickly
        return {}
    return {n: x for n, x in zip(_NUMBERS, handlers) if callable(x) and x is not signal.default_int_handler}


def _postpone(handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
    if _postponed is None:
        handler(number, frame)
    else:
        _postponed.append(lambda: handler(number, inspect.currentframe()))  # the interrupted frame will have ended


def _replace_handler(number: int, old: Any, new: Any) -> None:
    """Change only Python's table. The system keeps its flags, and any native handler such as faulthandler's."""
    disposition = _Disposition()
    is_saved = _sigaction is not None and _sigaction(number, None, disposition) == 0
    if _signal.getsignal(number) is old:  # a handler that has just run may have installed another
        _signal.signal(number, new)
        if _sigaction is not None and is_saved:
            _sigaction(number, disposition, None)


def _in_child() -> None:
    """Another thread may fork while the main thread postpones."""
    global _postponed
    _postponed = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)
