"""Catches reads and writes from outside the step. The hooks are in place only while some variable is watched."""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._runtime import escapes, keras_take
from graphfix._runtime.waiting import eager_op_may_wait, function_may_wait
from graphfix._runtime.watch import Watch, detoured, everything, locked, long_visit, visit, watching
from graphfix._tf import hooked, private
from graphfix._tf.eager import eagerly, synchronously

_PLAIN_CLASS = "_graphfix_plain_class"

_lock = threading.RLock()
_originals: dict[str, Any] = {}  # kept after the hooks are removed, as another thread may still be inside one
_installed: set[str] = set()
_undo: list[Callable[[], None]] = []
_this_thread = threading.local()


def flush() -> None:
    """Bring every deferred row up to date now."""
    for watch in everything():
        watch.flush()
        _retire_if_unowned(watch)


def acquire(watch: Watch) -> None:
    with _lock:
        watch.owners += 1
        watch.enrol()
        for reference in watch.variables:
            _hook_variable(reference())
        for name, (owner, hook) in _HOOKS.items():
            if name not in _installed and hasattr(owner, name):
                _originals[name] = getattr(owner, name)
                setattr(owner, name, hook)
                _installed.add(name)
        if not _undo:
            _undo.append(keras_take.install())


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
    """The flat results of an AtomicFunction whose caller has seen to the flushing."""
    return _originals[hooked.CALL](function, *arguments)


def execute_unhooked(op: str, inputs: Sequence[Any], attributes: tuple[Any, ...], output_count: int) -> Any:
    """The results of an eager op whose caller has seen to the flushing."""
    context = _tf.context.context()
    execute = _originals.get(hooked.SLOW_OP) or getattr(_tf.pywrap_tfe, hooked.SLOW_OP)
    arguments = private.context_handle(context), context.device_name, op, list(inputs), attributes, output_count
    try:
        return execute(*arguments)
    except _tf.NotOkStatusException as error:
        raise _tf.status_to_exception(error) from None


@functools.cache
def missing() -> list[str]:
    """The hooks that do not catch what they are for, in this release of TensorFlow. Each is tried on a variable."""
    with eagerly(), tf.device("CPU:0"):
        variable = _tf.resource_variable_ops.ResourceVariable([0.0], trainable=False)
        handle = variable.handle
        probe = _Probe([handle], None)
        probe.variables = [weakref.ref(variable)]
        read = tf.autograph.experimental.do_not_convert(lambda *_: variable + 0)
        function = _tf.function(read, autograph=False).get_concrete_function()
        dtype = ("dtype", variable.dtype.as_datatype_enum)
        trials = {
            "ResourceVariable._handle": lambda: tf.raw_ops.Neg(x=variable),
            f"AtomicFunction.{hooked.CALL}": function,
            hooked.FAST_OP: lambda: tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.dtype),
            hooked.SLOW_OP: lambda: _tf.execute.execute(b"ReadVariableOp", 1, [handle], dtype, _tf.context.context()),
        }
        acquire(probe)
        try:
            failed = [name for name, trial in trials.items() if not probe.notices(trial)]
            follows = probe.notices_escape(lambda: iter(tf.data.Dataset.range(0).map(read)))
            return failed if follows else [*failed, "the ops of tf.data"]
        finally:
            release(probe)


class _Probe(Watch):
    visits = 0

    def make_plain(self, handles: Collection[int] | None = None) -> None:
        self.visits += 1

    def ban(self) -> None:
        self.banned = True

    def notices(self, trial: Callable[[], object]) -> bool:
        before = self.visits
        try:
            trial()
        except Exception:  # a hook that no longer fits may fail in any way
            return False
        return self.visits > before

    def notices_escape(self, trial: Callable[[], object]) -> bool:
        return self.notices(trial) and self.banned


def _retire_if_unowned(watch: Watch) -> None:
    if watch.owners:
        return
    variables = [variable for reference in watch.variables if (variable := reference()) is not None]
    if variables:
        watch.flush()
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
        while _undo and not everything():
            _undo.pop()()


def _visit(tensors: Sequence[Any], action: Callable[[], Any]) -> Any:
    """While a graph is being built nothing is read: the call of that graph is the visit."""
    if not (found := watching(tensors)) or not tf.executing_eagerly():
        return action()
    return _visit_watches(found, tensors, action, may_wait=False)


def _visit_rows(handle: Any, ids: Any, action: Callable[[], Any]) -> Any:
    """For an action that only reads these rows. It passes further hooks, which must leave the variable alone."""
    found = watching([handle])
    if not found or not tf.executing_eagerly() or any(watch.mirrors for watch in found):
        return _visit([handle], action)

    def when_current() -> Any:
        for watch in found:
            watch.before_rows_are_read(handle, ids)
        try:
            _this_thread.reads_rows_of = handle
            return action()
        finally:
            _this_thread.reads_rows_of = None

    return locked(found, when_current)


def _visit_watches(watches: Sequence[Watch], tensors: Sequence[Any], action: Callable[[], Any], may_wait: bool) -> Any:
    if (handle := getattr(_this_thread, "reads_rows_of", None)) is not None:
        tensors = [tensor for tensor in tensors if tensor is not handle]
    result = long_visit(watches, action) if may_wait else visit(watches, tensors, action)
    for watch in watches:
        _retire_if_unowned(watch)
    return result


def _call_function(function: Any, *args: Any) -> Any:
    if not (found := watching(args)) or not tf.executing_eagerly():
        return _originals[hooked.CALL](function, *args)

    called, arguments, needed = detoured(found, function, args)

    def call() -> Any:
        results = _originals[hooked.CALL](called, *arguments)
        escapes.follow_call(watching(needed), function, results)
        return results

    if function_may_wait(function) and needed is not args:  # it takes the watches' mutexes where it needs them
        return synchronously(call)
    return _visit_watches(found, needed, call, function_may_wait(function))


def _run_fast_op(*args: Any) -> Any:
    """Every eager op passes here, and most are told apart by their name alone."""
    inputs: list[Any] = []
    for position, is_list in escapes.carrying_inputs(args[1]):
        given = args[3 + position]
        inputs += given if is_list and isinstance(given, (list, tuple)) else [given]
    if inputs and (found := watching(inputs)):
        return _visit_op(found, args[1], inputs, functools.partial(_originals[hooked.FAST_OP], *args))
    return _originals[hooked.FAST_OP](*args)


def _run_slow_op(*args: Any) -> Any:
    """Calls of functions pass here too, under the function's name. They have their own hook."""
    op, inputs = args[2] if isinstance(args[2], str) else args[2].decode(), args[3]
    if escapes.carrying_inputs(op) and (found := watching(inputs)):
        return _visit_op(found, op, inputs, functools.partial(_originals[hooked.SLOW_OP], *args))
    return _originals[hooked.SLOW_OP](*args)


def _visit_op(watches: Sequence[Watch], op: str, inputs: Sequence[Any], run: Callable[[], Any]) -> Any:
    def run_and_follow() -> Any:
        results = run()
        escapes.follow_op(watches, op, inputs, results)
        return results

    return _visit_watches(watches, inputs, run_and_follow, eager_op_may_wait(op))


_HOOKS: dict[str, tuple[Any, Any]] = {
    hooked.CALL: (_tf.atomic_function.AtomicFunction, _call_function),
    hooked.FAST_OP: (_tf.pywrap_tfe, _run_fast_op),
    hooked.SLOW_OP: (_tf.pywrap_tfe, _run_slow_op),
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

    @tf.autograph.experimental.do_not_convert
    def sparse_read(variable: Any, indices: Any, name: str | None = None) -> Any:
        read = functools.partial(plain.sparse_read, variable, indices, name)  # type: ignore[attr-defined]
        return _visit_rows(handle_behind(variable), indices, read)

    names = [name for name in dir(plain) if name.startswith(hooked.VARIABLE_METHODS)]
    members: dict[str, Any] = {name: held(getattr(plain, name)) for name in names}
    members |= {
        "sparse_read": sparse_read,
        private.handle.name: property(get_handle, set_handle),
        "device": property(lambda variable: handle_behind(variable).device),
        _PLAIN_CLASS: plain,
        "__module__": plain.__module__,
        "__slots__": (),
    }
    return type(plain)(plain.__name__, (plain,), members)
