"""Runs graphfix's own ops at once, whatever graph, tape or mode of execution the caller is in."""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeVar

import tensorflow as tf

from graphfix._tf import context, record

Result = TypeVar("Result")


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """No graph or tape sees the ops inside, and none is left in the queue of asynchronous execution.

    A queued op would report its error too late, and might outlive the function that it calls.
    """
    mode = context.SYNC if context.context().is_async() else None
    with tf.init_scope(), context.eager_mode(), record.stop_recording(), context.execution_mode(mode):
        yield


def synchronously(action: Callable[[], Result]) -> Result:
    """Under asynchronous execution: wait for the queued ops, and then run the action's ops one by one."""
    if not context.context().is_async():
        return action()
    with context.execution_mode(context.SYNC):
        return action()
