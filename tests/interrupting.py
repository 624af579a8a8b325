"""Sends a real signal at a chosen point of graphfix's own code."""

import contextlib
import signal
import sys


@contextlib.contextmanager
def handling(handler, number=signal.SIGUSR1):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@contextlib.contextmanager
def signalled_at(point):
    """SIGUSR1 arrives once: after that many lines of the runtime have run in the block, or else at its end."""
    left = [point]

    def on_line(frame, event, _):
        left[0] -= 1
        if left[0] == -1:
            signal.raise_signal(signal.SIGUSR1)
        return on_line

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: on_line if "_runtime" in frame.f_code.co_filename else None)
    try:
        yield
    finally:
        sys.settrace(before)
    if left[0] >= 0:
        signal.raise_signal(signal.SIGUSR1)
