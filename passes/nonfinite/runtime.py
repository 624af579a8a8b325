"""What the guard of `on_nonfinite` shares with tracing and with the call: marks, the count of skips, and the error."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir.graph import Node

GUARD = "nonfinite-guard"
LOSS = "the loss"
UNSEEN = "gradients that cannot be marked"
DROPPED = "graphfix dropped this step, and changed no state: a NaN or infinity is in"

_MARK = "graphfix guards "


def mark(tensor: tf.Tensor, label: str) -> None:
    """Ask the guard to check a value. A mark is a CheckNumerics op, which no other rule takes for dead code."""
    if tensor.dtype.is_complex:
        mark(tf.math.real(tensor), label)
        mark(tf.math.imag(tensor), label)
    elif tensor.dtype.is_floating:
        tf.raw_ops.CheckNumerics(tensor=tensor, message=_MARK + label)


def label_of(node: Node) -> str:
    """What a mark stands for; nothing for any other node."""
    message = node.attr("message") if node.op == "CheckNumerics" else ""
    return message.removeprefix(_MARK) if message.startswith(_MARK) else ""


class _Counter:
    """The steps that were dropped on one device."""

    def __init__(self, device: str) -> None:
        make = _tf.resource_variable_ops.ResourceVariable
        with tf.init_scope(), tf.device(device):
            self.count, self.cause = (make(0, dtype=tf.int64, trainable=False) for _ in range(2))
        self.raised = 0

    def __call__(self) -> int:
        return int(tf.raw_ops.ReadVariableOp(resource=self.count.handle, dtype=tf.int64))  # on every step, so one op


class Skips:
    """The steps that one trace has dropped. Calling it reads their number."""

    def __init__(self) -> None:
        self.labels: list[str] = []
        self.needs_raising = False  # the graph cannot raise the error itself
        self._counters: dict[str, _Counter] = {}
        with tf.init_scope():
            # An export may capture only tracked variables, so there the steps go uncounted.
            self._live = tf.executing_eagerly() and not _tf.save_context.in_save_context()

    def __call__(self) -> int:
        with tf.init_scope():
            return sum(counter() for counter in self._counters.values())

    def record(self, labels: list[str], finite: tf.Tensor, device: str) -> None:
        """In the graph: count a step, and note the first of its checks that failed."""
        if self._live:
            counter = self._counters[device] = self._counters.get(device) or _Counter(device)
            counter.count.assign_add(1, read_value=False)
            counter.cause.assign(len(self.labels) + tf.argmin(tf.cast(finite, tf.float32)), read_value=False)
        self.labels += labels

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
        with tf.init_scope():
            before = [(counter, counter(), counter.raised) for counter in self._counters.values()]
        try:
            yield
        finally:
            for counter, count, raised in before:
                counter.raised = raised
                counter.count.assign(count)

    def unraised(self) -> str | None:
        """The cause of the last skip, if no error has told of it yet."""
        cause = None
        for counter in self._counters.values() if self.needs_raising else ():
            if (count := counter()) != counter.raised:
                counter.raised, cause = count, self.labels[int(counter.cause.numpy())]
        return cause


@contextlib.contextmanager
def raising(step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[None]:
    """Around an eager call: turn a dropped step into one kind of error, with or without XLA."""
    causes: list[Any]
    try:
        yield
    except tf.errors.InvalidArgumentError as error:
        if not (causes := re.findall(re.escape(DROPPED) + r" (.*?)\.\]", error.message)):
            raise
    else:
        causes = [remark.skips.unraised() for remark in step._graphfix_remarks if isinstance(remark.skips, Skips)]
    if cause := next(filter(None, causes), None):
        raise FloatingPointError(f"{DROPPED} {cause}.\n{step._pipeline.explanation(step, args, kwargs)}".rstrip())
