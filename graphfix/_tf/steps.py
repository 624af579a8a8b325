"""The private parts of a tf.function that it takes to run a step again, in another way."""

import copy
from typing import Any

from graphfix._tf import Function, private

STAYS_PLAIN = "_graphfix_stays_plain"  # on a tf.function that `graphfix.enable` must leave alone


def untraced_copy(function: Any) -> Any:
    """A plain tf.function with the same code and options."""
    clone = private.clone(Function)(function, function.python_function)
    setattr(clone, STAYS_PLAIN, True)
    return clone


def flat_arguments(concrete: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], list[Any]]:
    """The tensors that a call would pass to the graph: those made from the arguments, and the captured ones."""
    spy = copy.copy(concrete)
    private.call_flat.set(spy, lambda given, captured_inputs: (list(given), list(captured_inputs)))
    return spy(*args, **kwargs)
