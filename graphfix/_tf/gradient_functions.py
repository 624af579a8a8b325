"""Finds the Python function behind a `tf.custom_gradient`, without calling it."""

import inspect
from collections.abc import Callable
from typing import Any

from graphfix import _tf
from graphfix._tf import private


def custom_gradient_of(name: str | None) -> Callable[..., Any] | None:
    """The function that the user's code returned, for the name under which an op's gradient is registered."""
    found: Any = inspect.unwrap(private.registry(_tf.ops.gradient_registry).get(name, {}).get("type"))
    for wrapped in ("tape_grad_fn", "grad_fn"):
        found = inspect.getclosurevars(found).nonlocals.get(wrapped) if inspect.isfunction(found) else None
    return found if inspect.isfunction(found) else None
