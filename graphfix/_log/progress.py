"""Tells a waiting user what graphfix is doing. This module must not import TensorFlow."""

import contextlib
import threading
from collections.abc import Iterator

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
