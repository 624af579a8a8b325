"""Catches reads and writes from outside the step. The hooks are in place only while some variable is watched."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._runtime.heap_scan import captures_of, eager_tensor_of, own_captures
from graphfix._runtime.waiting import function_may_wait
from graphfix._runtime.watch import Watch, everything, long_visit, visit, watching
from graphfix._tf import hooked, private

_PLAIN_CLASS = "_graphfix_plain_class"

_lock = threading.RLock()
_originals: dict[str, Any] = {}  # kept after the hooks are removed, as another thread may still be inside one
_installed: set[str] = set()


def flush() -> None:
    """Bring every deferred row up to date now."""
    for watch in everything():
        watch.exclusively(watch.make_plain)
        _retire_if_unowned(watch)


def acquire(watch: Watch) -> None:
    with _lock:
        watch.owners += 1
        watch.enrol()
        for reference in watch.variables:
            _hook_variable(reference())
        for name, (owner, hook) in _HOOKS.items():
            if name not in _installed and hasattr(owner, name):
                original = _originals[name] = getattr(owner, name)
                setattr(owner, name, property(hook, original.fset) if isinstance(original, property) else hook)
                _installed.add(name)


def release(watch: Watch) -> None:
    """A step was collected. This may run anywhere, so where a flush is not safe it is left to the next visit."""
    watch.owners -= 1
    unused = not any(reference() is not None for reference in watch.variables)
    if not sys.is_finalizing() and (unused or tf.executing_eagerly()) and watch.lock.acquire(blocking=False):
        try:
            _retire_if_unowned(watch)
        finally:
            watch.lock.release()


def call_unhooked(function: Any, arguments: Sequence[Any]) -> Any:
    """Call an AtomicFunction whose caller has seen to the flushing."""
    return function.function_type.pack_output(_originals[hooked.CALL](function, *arguments))


@functools.cache
def missing() -> list[str]:
    """The hooks that do not catch what they are for, in this release of TensorFlow. Each is tried on a variable."""
    with tf.init_scope(), _tf.context.eager_mode(), _tf.record.stop_recording(), tf.device("CPU:0"):
        variable = _tf.resource_variable_ops.ResourceVariable([0.0], trainable=False)
        probe = _Probe([variable.handle], None)
        probe.variables = [weakref.ref(variable)]
        function = tf.function(lambda: variable + 0, autograph=False).get_concrete_function()
        one = tf.data.Dataset.range(1)
        read = tf.autograph.experimental.do_not_convert(lambda *_: variable[0])
        trials = {
            "ResourceVariable._handle": variable.numpy,
            f"AtomicFunction.{hooked.CALL}": function,
            f"Dataset.{hooked.REDUCE}": lambda: one.take(0).reduce(0.0, read),
            f"Dataset.{hooked.DATASET}": one.map(read).cardinality,
        }
        acquire(probe)
        try:
            return [name for name, trial in trials.items() if not probe.notices(trial)]
        finally:
            release(probe)


class _Probe(Watch):
    visits = 0

    def make_plain(self, handles: Collection[int] | None = None) -> None:
        self.visits += 1

    def ban(self) -> None:
        self.visits += 1

    def notices(self, trial: Callable[[], object]) -> bool:
        before = self.visits
        try:
            trial()
        except Exception:  # a hook that no longer fits may fail in any way
            return False
        return self.visits > before


def _retire_if_unowned(watch: Watch) -> None:
    if watch.owners:
        return
    variables = [variable for reference in watch.variables if (variable := reference()) is not None]
    if variables:
        watch.exclusively(watch.make_plain)
    with _lock:
        if watch.owners:
            return
        watch.withdraw()
        for variable in variables:
            if hasattr(variable, _PLAIN_CLASS) and not watching([handle_behind(variable)]):
                variable.__class__ = getattr(variable, _PLAIN_CLASS)
        while _installed and not everything():
            name = _installed.pop()
            setattr(_HOOKS[name][0], name, _originals[name])


def _visit(tensors: Sequence[Any], action: Callable[[], Any], function: Any = None) -> Any:
    """While a graph is being built nothing is read: the call of that graph is the visit."""
    if not (found := watching(tensors)) or not tf.executing_eagerly():
        return action()
    result = long_visit(found, action) if function and function_may_wait(function) else visit(found, tensors, action)
    for watch in found:
        _retire_if_unowned(watch)
    return result


def _call_function(function: Any, *args: Any) -> Any:
    return _visit(args, functools.partial(_originals[hooked.CALL], function, *args), function)


@tf.autograph.experimental.do_not_convert
def _reduce_dataset(*args: Any, **kwargs: Any) -> Any:
    """Run eagerly, this is one op that calls a function, and what the function captures is not known beforehand."""
    reduce = functools.partial(_originals[hooked.REDUCE], *args, **kwargs)
    return long_visit(None, reduce) if tf.executing_eagerly() else reduce()


def _use_dataset(dataset: Any) -> Any:
    """A graph reads a captured pipeline only while it is called. Any other may read its tables whenever it likes."""
    tensor = eager_tensor_of(dataset)
    for watch in watching(captures_of(dataset)):
        if tensor is not None and not tf.executing_eagerly():
            watch.pipelines.append(tensor)
            watch.enrol()
        elif tensor is not None or watch in watching(own_captures(dataset)):
            watch.ban()
    return _originals[hooked.DATASET].fget(dataset)


_HOOKS: dict[str, tuple[type, Any]] = {
    hooked.CALL: (_tf.atomic_function.AtomicFunction, _call_function),
    hooked.REDUCE: (_tf.DatasetV2, _reduce_dataset),
    hooked.DATASET: (_tf.DatasetV2, _use_dataset),
}


def handle_behind(variable: Any) -> Any:
    """Without setting off a hook."""
    return None if variable is None else vars(variable)[private.handle.name]


def _hook_variable(item: Any) -> Any:
    if isinstance(item, _tf.resource_variable_ops.BaseResourceVariable) and not hasattr(item, _PLAIN_CLASS):
        item.__class__ = _hooked_class(item.__class__)
    return item


@functools.cache
def _hooked_class(plain: type) -> type:
    def get_handle(variable: Any) -> Any:
        return _visit([handle_behind(variable)], lambda: handle_behind(variable))

    def set_handle(variable: Any, handle: Any) -> None:
        get_handle(variable)
        vars(variable)[private.handle.name] = handle

    def held(method: Callable[..., Any]) -> Callable[..., Any]:
        """Another thread's step must not fall between the flush and the op."""

        @functools.wraps(method)
        def call(variable: Any, *args: Any, **kwargs: Any) -> Any:
            result = _visit([handle_behind(variable)], functools.partial(method, variable, *args, **kwargs))
            return _hook_variable(result) if tf.executing_eagerly() else result  # an assignment returns an alias

        return tf.autograph.experimental.do_not_convert(call)

    names = [name for name in dir(plain) if name.startswith(hooked.VARIABLE_METHODS)]
    members: dict[str, Any] = {name: held(getattr(plain, name)) for name in names}
    members |= {
        private.handle.name: property(get_handle, set_handle),
        "device": property(lambda variable: handle_behind(variable).device),
        _PLAIN_CLASS: plain,
        "__module__": plain.__module__,
        "__slots__": (),
    }
    return type(plain)(plain.__name__, (plain,), members)
