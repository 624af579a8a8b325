"""A watch stands between some variables and everything that touches them from outside the step that trains them.

Locking follows one rule: a lock is held only around work that runs no user code and waits for no input.
A call that cannot wait holds the Python lock throughout. A graph that can wait holds none, and takes the watch's
TensorFlow mutex around the ops that load and store rows; Python then takes that mutex as well.
A signal handler is user code, so it is postponed while a lock is held.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import tensorflow as tf
from absl import logging

from graphfix import _tf
from graphfix._runtime.signals import postponing_handlers
from graphfix._tf import private
from graphfix._tf.eager import synchronously

Result = TypeVar("Result")

_by_handle: dict[int, tuple["Watch", ...]] = {}
_long_visits: dict[object, Collection["Watch"]] = {}
_this_thread = threading.local()


@dataclass(frozen=True)
class Detour:
    """Another way to make a call from outside, for which some watched variables need not be made plain."""

    function: Any  # an AtomicFunction that takes the call's arguments and then `state`; None to call the usual one
    state: Sequence[Any]
    spared: frozenset[int]  # the ids of those variables' handles


class Watch:
    """Subclasses keep the state that a sparse update adds, and say how to do without it."""

    def __init__(self, handles: Sequence[Any], identity: Any) -> None:
        self.handles = list(handles)
        self.identity = identity  # steps whose watches have equal handles and identities share one
        self.variables: list[weakref.ref[Any]] = []
        self.carriers: dict[int, weakref.ref[Any]] = {}  # by id: other tensors that hold a handle, such as datasets
        self.mirrors = [mirror for handle in handles for mirror in _mirrors(handle)]
        self.lock = threading.RLock()
        self.mutex: tf.Tensor | None = None
        self.running: dict[object, int | None] = {}  # calls under way, each with the most steps that it takes
        self.has_stepped = False  # since `make_plain` last looked
        self.banned = False  # something that no hook can see may read the variables at any time
        self.owners = 0
        self.find_detour: Callable[[Any, Sequence[Any], Sequence[Watch]], Detour | None] = lambda *_: None
        self.visitors: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # its notes, by function
        self.is_outdated = False  # the steps that keep this state would now be faster if they were rewritten
        self._holds_mutex = False

    @property
    def state(self) -> list[Any]:
        """graphfix's own variables, as Tables. They change together with the watched ones."""
        return []

    def make_plain(self, handles: Collection[int] | None = None) -> None:
        """Under the lock: let the variables with these handle ids, or all, be read and written like any other."""
        raise NotImplementedError

    def before_rows_are_read(self, handle: Any, ids: Any) -> None:
        """Under the lock: let these rows of one variable be read. That needs nothing, unless rows can be behind."""

    def elements_at_stake(self) -> int:
        """How many elements would have to be passed over, now or in the next step, if `make_plain` were called."""
        return self.element_count if self.has_stepped else 0

    @functools.cached_property
    def element_count(self) -> int:
        return sum(map(_element_count, self.handles))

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
        return self.banned or any(self in visited for visited in list(_long_visits.values()))

    def need_mutex(self) -> tf.Tensor:
        with self.lock, tf.init_scope(), tf.device(None), tf.device("CPU:0"):
            if self.mutex is None:
                self.mutex = tf.raw_ops.MutexV2(shared_name=_tf.context.anonymous_name())
            return self.mutex

    def holding_locks(self, action: Callable[[], Result]) -> Result:
        """Written without a context manager or a call in `finally`, between which Ctrl-C could leave a lock held."""
        with self.lock:
            if self.mutex is None or self._holds_mutex:
                return action()
            held: list[tf.Tensor] = []
            try:
                self._holds_mutex = True  # first, as a finalizer that reads the table must not wait for its own thread
                held = _tf.execute.execute(b"MutexLock", 1, [self.mutex], None, _tf.context.context())
                return action()
            finally:
                del held[:]  # freeing the tensor releases the mutex; a profiler's frames hold only the list
                self._holds_mutex = False

    def flush(self) -> None:
        locked([self], self.make_plain)

    def add_carriers(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors:
            key = id(tensor)
            if key not in self.carriers and not any(tensor is handle for handle in self.handles):
                self.carriers[key] = weakref.ref(tensor, functools.partial(_forget_carrier, self.carriers, key))
                if self in _by_handle.get(id(self.handles[0]), ()):
                    self._file_under(key)

    def enrol(self) -> None:
        for key in (*map(id, self.handles), *list(self.carriers)):
            self._file_under(key)

    def _file_under(self, key: int) -> None:
        _by_handle[key] = (*(other for other in _by_handle.get(key, ()) if other is not self), self)

    def withdraw(self) -> None:
        for key in (*map(id, self.handles), *list(self.carriers)):
            if others := tuple(other for other in _by_handle.get(key, ()) if other is not self):
                _by_handle[key] = others
            else:
                _by_handle.pop(key, None)

    def ban(self) -> None:
        if not self.banned:
            logging.warning("graphfix: a tf.data pipeline may read a table, so from now on its updates are dense.")
        self.banned = True
        self.flush()


def watching(handles: Iterable[Any]) -> list[Watch]:
    """The watches of these tensors, and those of the same variables on other replicas.

    A flush rounds, so the copies of a mirrored variable stay the same to the bit only if they flush together.
    """
    if not (found := _holding(handles)):
        return []
    return list(found | _holding(handle for watch in found for handle in watch.mirrors))


def everything() -> list[Watch]:
    return list({watch: None for group in list(_by_handle.values()) for watch in group})


def locked(watches: Iterable[Watch], action: Callable[[], Result]) -> Result:
    """Everyone takes locks in the order of their ids, so no two threads wait for each other."""
    for watch in sorted(watches, key=id, reverse=True):
        action = functools.partial(watch.holding_locks, action)
    return undisturbed(action)


def undisturbed(action: Callable[[], Result]) -> Result:
    """No signal handler runs during the action, and none of its ops is still queued when it releases a lock."""
    if getattr(_this_thread, "is_undisturbed", False):  # one read of a variable passes several hooks
        return action()

    def marked() -> Result:
        try:
            _this_thread.is_undisturbed = True
            return synchronously(action)
        finally:
            _this_thread.is_undisturbed = False

    return postponing_handlers(marked)


def make_plain(watches: Iterable[Watch], tensors: Sequence[Any] | None) -> None:
    """Under their locks. With `tensors`, only the variables that those stand for."""
    ids = None if tensors is None else set(map(id, tensors))
    for watch in watches:
        whole = ids is None or watch.mirrors or not ids.isdisjoint(list(watch.carriers))
        watch.make_plain(None if whole else ids)


def detoured(
    watches: Sequence[Watch], function: Any, arguments: Sequence[Any]
) -> tuple[Any, Sequence[Any], Sequence[Any]]:
    """The function to call in this one's place, its arguments, and those of them that must be made plain first."""
    if not watches or (detour := watches[0].find_detour(function, arguments, watches)) is None:
        return function, arguments, arguments
    needed = [argument for argument in arguments if id(argument) not in detour.spared]
    return detour.function or function, [*arguments, *detour.state], needed


def visit(watches: Sequence[Watch], tensors: Sequence[Any] | None, action: Callable[[], Result]) -> Result:
    """Run something that cannot wait, with the variables plain and no step in between."""

    def when_plain() -> Result:
        make_plain(watches if tensors is None else watching(tensors), tensors)
        return action()

    return locked(watches, when_plain)


def long_visit(watches: Sequence[Watch], action: Callable[[], Result]) -> Result:
    """Run something that may wait, with no lock. Steps that run meanwhile leave the variables plain."""
    token = object()
    try:
        _long_visits[token] = watches
        for watch in watches:
            watch.flush()
        return synchronously(action)
    finally:
        _long_visits.pop(token, None)


def _element_count(handle: Any) -> int:
    known = _tf.resource_variable_ops.get_eager_safe_handle_data(handle).shape_and_type
    return (tf.TensorShape(known[0].shape).num_elements() or 0) if known else 0


def _forget_carrier(carriers: dict[int, Any], key: int, _: object) -> None:
    """The tensor is gone, and its id may soon be another's."""
    carriers.pop(key, None)
    _by_handle.pop(key, None)


def _holding(handles: Iterable[Any]) -> dict[Watch, None]:
    return {watch: None for handle in handles for watch in _by_handle.get(id(handle), ())}


def _mirrors(handle: Any) -> list[Any]:
    container = private.distributed_container.get(handle, lambda: None)()
    return [] if container is None else [vars(copy).get(private.handle.name) for copy in container.values]


def _before_fork() -> None:
    """A child has none of TensorFlow's threads, so it could not flush."""
    for watch in everything():
        watch.flush()


def _in_child() -> None:
    _long_visits.clear()
    for watch in everything():
        watch.lock, watch.mutex, watch.running = threading.RLock(), None, {}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
