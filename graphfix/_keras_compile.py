"""Notes which Keras 3 models were told `jit_compile=False`. This module must not import TensorFlow or Keras.

On a CPU, Keras turns its default of "auto" into False at once, and keeps no trace of which it was given. graphfix must
honour a real False, while the default must keep the compiled pass over a table, which is several times as fast. A model
is usually compiled before graphfix sees it, so the calls are observed from the time that both are imported.
The wrappers only take note: they change no argument and no result.
"""

import functools
import inspect
import weakref
from typing import Any

import wrapt

_refusing: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by id, as a model may not hash


def observe_once_imported() -> None:
    wrapt.register_post_import_hook(_observe, "keras")


def was_told_not_to_compile(model: Any) -> bool:
    return id(model) in _refusing


def _note(model: Any, jit_compile: Any) -> None:
    if jit_compile is False:
        _refusing[id(model)] = model
    else:
        _refusing.pop(id(model), None)


def _observe(keras: Any) -> None:
    # The class that defines `compile` is patched, as Keras would take a `compile` on any other for the user's own.
    owner: Any = next((base for base in getattr(keras, "Model", object).__mro__ if "compile" in vars(base)), None)
    if not (hasattr(owner, "compile_from_config") and isinstance(getattr(owner, "jit_compile", None), property)):
        return
    compile_model, compile_loaded, setting = owner.compile, owner.compile_from_config, owner.jit_compile

    @functools.wraps(compile_model)
    def compile(model: Any, *args: Any, **kwargs: Any) -> Any:
        result = compile_model(model, *args, **kwargs)
        _note(model, inspect.signature(compile_model).bind(model, *args, **kwargs).arguments.get("jit_compile"))
        return result

    @functools.wraps(compile_loaded)
    def compile_from_config(model: Any, *args: Any, **kwargs: Any) -> Any:
        result = compile_loaded(model, *args, **kwargs)
        _note(model, "auto")  # a file holds only what "auto" became
        return result

    def set_jit_compile(model: Any, value: Any) -> None:
        setting.fset(model, value)
        _note(model, value)

    owner.compile, owner.compile_from_config = compile, compile_from_config
    owner.jit_compile = setting.setter(set_jit_compile)
