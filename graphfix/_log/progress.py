"""Tells a waiting user what graphfix is doing. This module must not import TensorFlow."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

from absl import logging

PATIENCE_SECONDS = 5.0


@contextlib.contextmanager
def announced(work: str) -> Iterator[None]:
    """Log one line if the block is still running after a few seconds. It starts a thread: keep it off hot paths."""
    timer = threading.Timer(PATIENCE_SECONDS, logging.warning, ["graphfix is still %s.", work])
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def announced_once(work: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with its first call announced."""
    is_first = True

    def call(*args: Any) -> Any:
        nonlocal is_first
        if not is_first:
            return function(*args)
        is_first = False
        with announced(work):
            return function(*args)

    return call
