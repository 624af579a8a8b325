"""A watch stands between some variables and everything that touches them from outside the step that trains them.

Locking follows one rule: a lock is held only around work that runs no user code and waits for no input.
A call that cannot wait holds the Python lock throughout. A graph that can wait holds none, and takes the watch's
TensorFlow mutex around the ops that load and store rows; Python then takes that mutex as well.
"""

import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeVar

import tensorflow as tf
from absl import logging

from graphfix import _tf
from graphfix._tf import private

Result = TypeVar("Result")

_by_handle: dict[int, tuple["Watch", ...]] = {}
_long_visits: dict[object, Collection["Watch"] | None] = {}  # None stands for all watches


class Watch:
    """Subclasses keep the state that a sparse update adds, and say how to do without it."""

    def __init__(self, handles: Sequence[Any], identity: Any) -> None:
        self.handles = list(handles)
        self.identity = identity  # steps whose watches have equal handles and identities share one
        self.variables: list[weakref.ref[Any]] = []
        self.pipelines: list[Any] = []  # the tensors of datasets that read a table, and so stand for its handle
        self.mirrors = [mirror for handle in handles for mirror in _mirrors(handle)]
        self.lock = threading.RLock()
        self.mutex: tf.Tensor | None = None
        self.running: dict[object, int | None] = {}  # calls under way, each with the most steps that it takes
        self.has_stepped = False  # since `make_plain` last looked
        self.banned = False  # something that no hook can see may read the variables at any time
        self.owners = 0
        self._holds_mutex = False

    @property
    def state(self) -> list[Any]:
        """graphfix's own variables, as Tables. They change together with the watched ones."""
        return []

    def make_plain(self, handles: Collection[int] | None = None) -> None:
        """Under the lock: let the variables with these handle ids, or all, be read and written like any other."""
        raise NotImplementedError

    def before_call(self, steps: int | None) -> None:
        """Under the lock: a call is about to take at most this many steps, or with None any number."""
        raise NotImplementedError

    def after_call(self, token: object) -> None:
        """Under the lock: a call has ended, or failed."""
        self.has_stepped = True
        self.running.pop(token, None)

    @property
    def is_exposed(self) -> bool:
        """Whether something may look at the variables without asking first."""
        return self.banned or any(visited is None or self in visited for visited in list(_long_visits.values()))

    def need_mutex(self) -> tf.Tensor:
        with self.lock, tf.init_scope(), tf.device(None), tf.device("CPU:0"):
            if self.mutex is None:
                self.mutex = tf.raw_ops.MutexV2(shared_name=_tf.context.anonymous_name())
            return self.mutex

    def exclusively(self, action: Callable[[], Result]) -> Result:
        """Written without a context manager or a call in `finally`, between which Ctrl-C could leave a lock held."""
        with self.lock:
            if self.mutex is None or self._holds_mutex:
                return action()
            held = None
            try:
                with _tf.context.eager_mode():
                    held = tf.raw_ops.MutexLock(mutex=self.mutex)  # released when the tensor is freed
                self._holds_mutex = True
                return action()
            finally:
                self._holds_mutex = False
                del held

    def enrol(self) -> None:
        for handle in (*self.handles, *self.pipelines):
            _by_handle[id(handle)] = (*(other for other in _by_handle.get(id(handle), ()) if other is not self), self)

    def withdraw(self) -> None:
        for handle in (*self.handles, *self.pipelines):
            if others := tuple(other for other in _by_handle.get(id(handle), ()) if other is not self):
                _by_handle[id(handle)] = others
            else:
                _by_handle.pop(id(handle), None)

    def ban(self) -> None:
        if not self.banned:
            logging.warning("graphfix: a tf.data pipeline reads a table, so from now on its updates are dense.")
        self.banned = True
        self.exclusively(self.make_plain)


def watching(handles: Iterable[Any]) -> list[Watch]:
    """The watches of these tensors, and those of the same variables on other replicas.

    A flush rounds, so the copies of a mirrored variable stay the same to the bit only if they flush together.
    """
    found = _holding(handles)
    return list(found | _holding(handle for watch in found for handle in watch.mirrors))


def everything() -> list[Watch]:
    return list({watch: None for group in list(_by_handle.values()) for watch in group})


def locked(watches: Iterable[Watch], action: Callable[[], Result]) -> Result:
    """Everyone takes locks in the order of their ids, so no two threads wait for each other."""
    for watch in sorted(watches, key=id, reverse=True):
        action = _inside(watch, action)
    return action()


def make_plain(watches: Iterable[Watch], tensors: Sequence[Any] | None) -> None:
    """Under their locks. With `tensors`, only the variables that those stand for."""
    ids = None if tensors is None else set(map(id, tensors))
    for watch in watches:
        whole = ids is None or watch.mirrors or not ids.isdisjoint(map(id, watch.pipelines))
        watch.make_plain(None if whole else ids)


def visit(watches: Sequence[Watch], tensors: Sequence[Any] | None, action: Callable[[], Result]) -> Result:
    """Run something that cannot wait, with the variables plain and no step in between."""

    def when_plain() -> Result:
        make_plain(watches, tensors)
        return action()

    return locked(watches, when_plain)


def long_visit(watches: Sequence[Watch] | None, action: Callable[[], Result]) -> Result:
    """Run something that may wait, with no lock. Steps that run meanwhile leave the variables plain."""
    token = object()
    try:
        _long_visits[token] = watches
        for watch in everything() if watches is None else watches:
            watch.exclusively(watch.make_plain)
        return action()
    finally:
        _long_visits.pop(token, None)


def _inside(watch: Watch, action: Callable[[], Result]) -> Callable[[], Result]:
    return lambda: watch.exclusively(action)


def _holding(handles: Iterable[Any]) -> dict[Watch, None]:
    return {watch: None for handle in handles for watch in _by_handle.get(id(handle), ())}


def _mirrors(handle: Any) -> list[Any]:
    container = private.distributed_container.get(handle, lambda: None)()
    return [] if container is None else [vars(copy).get(private.handle.name) for copy in container.values]


def _before_fork() -> None:
    """A child has none of TensorFlow's threads, so it could not flush."""
    for watch in everything():
        watch.exclusively(watch.make_plain)


def _in_child() -> None:
    _long_visits.clear()
    for watch in everything():
        watch.lock, watch.mutex, watch.running = threading.RLock(), None, {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
