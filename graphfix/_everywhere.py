"""`graphfix.enable`: optimizes every tf.function and Keras model of a program, when each is first used.

Nothing here imports TensorFlow before the program does, so that the program can still set its environment first.
"""

import functools
import importlib
import inspect
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any

import wrapt

from graphfix._log.remarks import Log
from graphfix._tracing.patching import patch

_FUNCTIONS = "tensorflow.python.eager.polymorphic_function.polymorphic_function"
_ENTRIES = ("Function.__call__", "Function._get_concrete_function_garbage_collected")
_KERAS = ("keras", "tf_keras")
_KINDS = ("train", "test", "predict")
_FRAMEWORKS = ("graphfix", "tensorflow", *_KERAS)

everything = Log()  # what `graphfix.report()` shows

_lock = threading.RLock()
_active: list["Enabled"] = []  # the last one counts
_undo: dict[str, list[Callable[[], None]]] = {}  # by module: how to take its hooks out
_imported: set[str] = set()


@dataclass(eq=False)
class Enabled:
    """What `graphfix.enable` returns. As a context manager, it ends at the end of the block."""

    options: dict[str, Any] = field(default_factory=dict)

    @functools.cached_property
    def pipeline(self) -> Any:
        return importlib.import_module("graphfix._api").implicit_pipeline(**self.options)

    def __enter__(self) -> "Enabled":
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        with _lock:
            _active[:] = [other for other in _active if other is not self]
            while _undo and not _active:
                for undo in _undo.popitem()[1]:
                    undo()

    def __repr__(self) -> str:
        return "graphfix is enabled. graphfix.report() shows what it has done."


def enable(*, sparse: str = "exact", on_nonfinite: str = "allow", disable: Iterable[str] = ()) -> Enabled:
    """From now on, optimize every `tf.function` and Keras model that is traced. The options are `optimize`'s.

    Use it in a `with` statement to end that with the block. What was optimized in the block stays so.
    """
    enabled = Enabled({"sparse": sparse, "on_nonfinite": on_nonfinite, "disable": disable})
    enabled.pipeline  # noqa: B018  (a wrong option raises here, and not at some later call)
    return start(enabled)


def start(enabled: Enabled) -> Enabled:
    with _lock:
        _active.append(enabled)
        for module in list(_imported):
            _install(module)
    _watch_imports()
    return enabled


def is_enabled() -> bool:
    return bool(_active)


@functools.cache
def _watch_imports() -> None:
    for module in (_FUNCTIONS, *_KERAS):
        wrapt.register_post_import_hook(functools.partial(_install, module), module)


def _install(module: str, _: object = None) -> None:
    with _lock:
        _imported.add(module)
        if module in _undo or not _active:
            return
        if module == _FUNCTIONS:
            hooks = {name: functools.partial(_hook_function, name.partition(".")[2]) for name in _ENTRIES}
        else:
            hooks = {f"Model.make_{kind}_function": functools.partial(_hook_model, kind) for kind in _KINDS}
        _undo[module] = [patch(module, name, hook) for name, hook in hooks.items()]


def _hook_function(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        enabled = _active[-1:] if type(function).__module__ == _FUNCTIONS else None  # not one of a subclass
        if enabled and _is_the_programs(function.python_function):
            pipeline = enabled[0].pipeline
            if importlib.import_module("graphfix._tracing.function").adopt_if_untraced(function, pipeline):
                return getattr(function, method)(*args, **kwargs)
        return original(function, *args, **kwargs)

    return call


def _is_the_programs(code: Any) -> bool:
    """TensorFlow and Keras wrap functions of their own too. A layer or its method was wrapped by the program."""
    code = inspect.unwrap(code)
    return not inspect.isfunction(code) or code.__globals__.get("__name__", "").partition(".")[0] not in _FRAMEWORKS


def _hook_model(kind: str, original: Callable[..., Any]) -> Callable[..., Any]:
    def make(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (enabled := _active[-1:]):
            return original(model, *args, **kwargs)
        models = importlib.import_module("graphfix._tracing.models")
        return models.make_unless_optimized(original, model, kind, enabled[0].pipeline, *args, **kwargs)

    return make
