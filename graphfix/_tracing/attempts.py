"""What a shim may know of the call that is being traced, and how it has the step traced again in another way."""

import contextlib
import inspect
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import tensorflow as tf

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Choice = TypeVar("Choice")

_KERAS_CALLS = ("fit", "evaluate", "predict")


@dataclass
class Attempt:
    """One try at tracing a step."""

    number: int = 0  # how many have failed before it
    has_alternative: bool = False  # a shim would trace something differently next time
    outer: "Attempt | None" = None  # at tracing the step that calls this one
    examples: dict[Any, Any] = field(default_factory=dict)  # what the call gave for each input, by its tf.Operation
    keras_data: tuple[Any, int | None] | None = None  # the `x` and `batch_size` of fit, evaluate or predict

    def choose(self, choices: Sequence[Choice]) -> Choice:
        """The first choice, or the next one each time that the step has failed to trace."""
        self.has_alternative |= self.number < len(choices) - 1
        return choices[min(self.number, len(choices) - 1)]


@dataclass
class _Call:
    given: Arguments
    failures: int = 0


class _Calls(threading.local):
    current: _Call | None = None


class _TraceAgain(Exception):
    pass


_calls = _Calls()


def attempted(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call that may trace a step."""
    outer, _calls.current = _calls.current, _Call((args, kwargs))
    try:
        return until_traced(call, *args, **kwargs)
    finally:
        _calls.current = outer


def until_traced(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Repeat a call for as long as its trace fails and a shim has an alternative."""
    while True:
        with contextlib.suppress(_TraceAgain):
            return call(*args, **kwargs)


@contextlib.contextmanager
def tracing(
    attempt: Attempt, function: Callable[..., Any], inputs: Arguments, in_keras: bool, may_retry: Callable[[], bool]
) -> Iterator[None]:
    """Describe the current call in `attempt` while `function` is traced on the placeholders in `inputs`.

    After a failure, `may_retry` says whether the same attempt may succeed on other placeholders.
    """
    call = _calls.current
    if call is not None:
        attempt.number, attempt.examples = call.failures, _examples(function, inputs, call.given)
    if attempt.outer is not None:
        attempt.number += attempt.outer.number
    attempt.keras_data = _keras_data() if in_keras else None
    try:
        yield
    except Exception:
        if may_retry() and call is not None:
            raise _TraceAgain from None
        if call is None or not attempt.has_alternative:
            raise
        call.failures += 1
        raise _TraceAgain from None
    finally:
        if attempt.outer is not None:  # the caller may fail on what this step returns
            attempt.outer.has_alternative |= attempt.has_alternative
        attempt.examples, attempt.keras_data = {}, None  # the graph must not keep a batch alive


def _examples(function: Callable[..., Any], inputs: Arguments, given: Arguments) -> dict[Any, Any]:
    try:
        traced, real = (inspect.signature(function).bind(*args, **kwargs).arguments for args, kwargs in (inputs, given))
        placeholders = {name: traced[name] for name in real}
        values = tf.__internal__.nest.flatten_up_to(placeholders, dict(real), check_types=False)
    except (TypeError, ValueError, KeyError):  # as when get_concrete_function() relies on the input signature
        return {}
    return {key.op: value for key, value in zip(tf.nest.flatten(placeholders), values) if tf.is_symbolic_tensor(key)}


def keras_frame() -> types.FrameType | None:
    """Keras hands its step one batch or an iterator, so only the frame of its caller says what the batches are."""
    frame = inspect.currentframe()
    while frame is not None:
        library = frame.f_globals.get("__name__", "").partition(".")[0]
        if library in ("keras", "tf_keras") and frame.f_code.co_name in _KERAS_CALLS and "x" in frame.f_locals:
            return frame
        frame = frame.f_back
    return None


def _keras_data() -> tuple[Any, int | None] | None:
    frame = keras_frame()
    return None if frame is None else (frame.f_locals["x"], frame.f_locals.get("batch_size"))
