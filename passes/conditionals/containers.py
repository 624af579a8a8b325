"""Notices a branch that moves tensors from outside it into or out of a Python list or dict.

That happens once, while tracing, so it would hold for every element. A tensor that the branch made needs no such
check, as it is out of scope afterwards.
"""

import contextlib
import functools
import types
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from graphfix._ir.paths import walk


class Containers:
    """The lists and dicts that some functions close over, directly or as an object's attribute, as they are now."""

    def __init__(self, functions: Sequence[Any]) -> None:
        held = [item for function in walk(functions, _wrapped) for item in _enclosed(function)]
        held += [attribute for item in held for attribute in _attributes(item)]
        self._before = [(item, _entries(item)) for item in held if isinstance(item, list | dict)]

    def moved_a_tensor(self, branch_graphs: Sequence[tf.Graph]) -> bool:
        for container, before in self._before:
            after = _entries(container)
            for key in before.keys() | after.keys():
                old, new = before.get(key), after.get(key)
                is_branchs_own = tf.is_symbolic_tensor(new) and new.graph in branch_graphs  # type: ignore[union-attr]
                if new is not old and not is_branchs_own and any(map(tf.is_symbolic_tensor, (old, new))):
                    return True
        return False


def _wrapped(function: Any) -> list[Any]:
    arguments = function.args if isinstance(function, functools.partial) else ()
    return [item for item in arguments if isinstance(item, types.FunctionType)]


def _enclosed(function: Any) -> Iterator[Any]:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # the name is not assigned yet
            yield cell.cell_contents


def _attributes(item: Any) -> list[Any]:
    return [] if tf.is_tensor(item) else list(getattr(item, "__dict__", {}).values())


def _entries(container: list[Any] | dict[Any, Any]) -> dict[Any, Any]:
    return dict(container.items() if isinstance(container, dict) else enumerate(container))
