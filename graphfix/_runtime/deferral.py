"""Knows whether a group of variables has deferred rows, and who may touch it right now."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf
from absl import logging

from graphfix import _tf
from graphfix._runtime.history import Layout
from graphfix._runtime.store import Store, Table

_PATIENCE_SECONDS = 60

_by_handle: dict[int, tuple["Deferral", ...]] = {}


def watching(handles: Iterable[Any]) -> list["Deferral"]:
    """The deferrals that any of these tensors belongs to, and those of the same variables on other replicas.

    A flush rounds, so the copies of a mirrored variable stay the same to the bit only if they flush together.
    """
    found = _holding(handles)
    return list(found | _holding(handle for deferral in found for handle in deferral.mirrors))


def _holding(handles: Iterable[Any]) -> dict["Deferral", None]:
    return {deferral: None for handle in handles for deferral in _by_handle.get(id(handle), ())}


def _mirrors(handle: Any) -> list[Any]:
    container = getattr(handle, "_distributed_container", lambda: None)()
    return [] if container is None else [vars(copy).get("_handle") for copy in container.values]


def everything() -> list["Deferral"]:
    return list({deferral: None for group in list(_by_handle.values()) for deferral in group})


class Deferral:
    """A step defers only while it holds `lock` and there are no `visitors`. Visitors do not exclude each other."""

    def __init__(self, tables: Sequence[Table], layout: Layout, variables: Sequence[Any]) -> None:
        self.store = Store(tables, layout)
        self.variables = list(variables)  # weak references
        self.pipelines: list[Any] = []  # the tensors of datasets that read a table, and so stand for its handle
        self.mirrors = _mirrors(tables[0].handle)
        self.lock = threading.RLock()
        self.visitors: list[None] = []  # a list, because appending and popping are atomic
        self.pending = 0  # calls since the last flush
        self.recent: list[int] = []  # calls between the last few outside visits
        self.calls = 0  # calls since the last outside visit
        self.banned = False  # something that no hook can see may read the table
        self.owners = 0
        with tf.init_scope():
            self._flush = self.store.flush_function().get_concrete_function()

    @property
    def handles(self) -> list[Any]:
        return [table.handle for table in self.store.tables]

    def enrol(self) -> None:
        for handle in (*self.handles, *self.pipelines):
            _by_handle[id(handle)] = (*(d for d in _by_handle.get(id(handle), ()) if d is not self), self)

    def withdraw(self) -> None:
        for handle in (*self.handles, *self.pipelines):
            if others := tuple(d for d in _by_handle.get(id(handle), ()) if d is not self):
                _by_handle[id(handle)] = others
            else:
                _by_handle.pop(id(handle), None)

    def flush(self) -> None:
        # A thread of TensorFlow's own may be feeding the very step that holds the lock.
        borrowed = isinstance(threading.current_thread(), threading._DummyThread)
        if not self.lock.acquire(timeout=_PATIENCE_SECONDS if borrowed else -1):
            raise RuntimeError(
                "graphfix: an input pipeline reads an embedding table while the step that trains it waits for input. "
                'Fetch the batch outside the step, or pass sparse="immediate".'
            )
        try:
            self.banned |= borrowed
            if self.pending:
                with tf.init_scope(), _tf.context.eager_mode(), _tf.record.stop_recording(), tf.device(None):
                    _tf.context.context().call_function(self._flush.name, self._flush.captured_inputs, 0)
                self.pending = 0
        finally:
            self.lock.release()

    def ban(self) -> None:
        if not self.banned:
            logging.warning(
                "graphfix: a tf.data pipeline reads a table of %d rows, so from now on its updates are dense.",
                self.store.rows,
            )
        self.banned = True
        self.flush()

    def note_visit(self) -> None:
        if self.calls:
            self.recent, self.calls = [*self.recent[-1:], self.calls], 0

    @property
    def is_visited_often(self) -> bool:
        """Whether flushing for each visit would cost more than dense steps."""
        return len(self.recent) == 2 and max(*self.recent, self.calls) <= 1


@contextlib.contextmanager
def visiting(deferrals: Sequence[Deferral], outside: bool = True) -> Iterator[None]:
    """Bring the rows up to date, and keep them so for the length of the block."""
    entered = []
    try:
        for deferral in deferrals:
            deferral.visitors.append(None)
            entered.append(deferral)
            deferral.flush()
            if outside:
                deferral.note_visit()
        yield
    finally:
        for deferral in entered:
            deferral.visitors.pop()
