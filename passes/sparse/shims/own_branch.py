"""Whether the author of an optimizer wrote a branch for IndexedSlices. Only its source can tell, before it has run."""

import inspect
import types
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from graphfix._ir.paths import walk

_LIBRARIES = ("keras", "tf_keras", "tensorflow")
_TRACED = tf.types.experimental.PolymorphicFunction


def has_own_branch(optimizer: Any) -> bool:
    """Looks in `update_step`, and in the methods and global functions that it names, outside Keras and TensorFlow."""
    classes = type(optimizer).__mro__

    def methods(name: str) -> Iterator[types.FunctionType]:
        return _own_functions(vars(owner).get(name) for owner in classes)

    def callees(function: types.FunctionType) -> Iterator[types.FunctionType]:
        for name in _names(function):
            yield from methods(name)
        yield from _own_functions(_globals(function))

    return any(map(_handles_slices, walk(methods("update_step"), callees)))


def _handles_slices(function: types.FunctionType) -> bool:
    names = _names(function)
    is_named = "IndexedSlices" in names or any(item is tf.IndexedSlices for item in _globals(function))
    return is_named or names >= {"indices", "values"}


def _names(function: types.FunctionType) -> set[str]:
    """The globals and attributes that a function uses, in its inner functions too."""
    codes = walk([function.__code__], lambda code: filter(inspect.iscode, code.co_consts))
    return {name for code in codes for name in code.co_names}


def _globals(function: types.FunctionType) -> list[Any]:
    """The globals that a function names, and what it names in the modules among them."""
    names = _names(function)
    found = [function.__globals__.get(name) for name in names]
    return found + [vars(module).get(name) for module in filter(inspect.ismodule, found) for name in names]


def _own_functions(items: Any) -> Iterator[types.FunctionType]:
    for item in items:
        function = inspect.unwrap(item) if inspect.isroutine(item) or isinstance(item, _TRACED) else None
        if inspect.isfunction(function) and str(function.__module__).partition(".")[0] not in _LIBRARIES:
            yield function
