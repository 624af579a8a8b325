"""Catches reads and writes from outside the step. The hooks are in place only while some rows can be deferred."""

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._runtime import deferral as deferrals
from graphfix._runtime.census import Census, captures_of, eager_tensor_of, own_captures
from graphfix._runtime.deferral import Deferral, visiting, watching
from graphfix._runtime.history import Layout
from graphfix._runtime.store import Table

_VARIABLE_METHODS = ("_read_variable_op", "sparse_read", "gather_nd", "assign", "scatter_")
_FUNCTION_HOOKS = ((_tf.atomic_function.AtomicFunction, "call_flat"), (_tf.DatasetV2, "_variant_tensor"))

_lock = threading.RLock()
_originals: dict[str, Any] = {}


class _Thread(threading.local):
    inside = False  # graphfix is making this call itself, and has seen to the flushing


own_call = _Thread()


def are_available() -> bool:
    return all(hasattr(owner, name) for owner, name in _FUNCTION_HOOKS) and hasattr(
        _tf.context.Context, "call_function"
    )


def deferral_for(tables: Sequence[Table], layout: Layout, census: Census) -> Deferral:
    """Steps that treat the same variables in the same way share their state, and so need no flush in between."""
    for known in watching([tables[0].handle]):
        if known.store.layout == layout and list(map(id, known.handles)) == [id(table.handle) for table in tables]:
            return known
    handles = [id(table.handle) for table in tables]
    deferral = Deferral(tables, layout, [reference for handle in handles for reference in census.variables[handle]])
    deferral.pipelines = [tensor for handle in handles for tensor in census.pipelines[handle]]
    return deferral


def acquire(deferral: Deferral) -> None:
    with _lock:
        deferral.owners += 1
        deferral.enrol()
        for variable in (reference() for reference in deferral.variables):
            _watch(variable)
        if not _originals:
            for (owner, name), hook in zip(_FUNCTION_HOOKS, (_call_flat, property(_use_dataset, _plain_dataset.fset))):
                _originals[name] = getattr(owner, name)
                setattr(owner, name, hook)


def release(deferral: Deferral) -> None:
    """A step was collected. This may run anywhere, so where a flush is not safe it is left to the next visit."""
    deferral.owners -= 1
    if not sys.is_finalizing() and tf.executing_eagerly() and deferral.lock.acquire(blocking=False):
        try:
            _retire_if_unowned(deferral)
        finally:
            deferral.lock.release()


def _retire_if_unowned(deferral: Deferral) -> None:
    if deferral.owners:
        return
    variables = [variable for reference in deferral.variables if (variable := reference()) is not None]
    if variables:
        deferral.flush()
    with _lock:
        if deferral.owners:
            return
        deferral.withdraw()
        for variable in variables:
            if hasattr(variable, "_graphfix_plain_class") and not watching([vars(variable)["_handle"]]):
                variable.__class__ = variable._graphfix_plain_class
        if not deferrals.everything() and _originals:
            for owner, name in _FUNCTION_HOOKS:
                setattr(owner, name, _originals[name])
            _originals.clear()


def flush() -> None:
    """Bring every deferred row up to date now."""
    for deferral in deferrals.everything():
        deferral.flush()
        _retire_if_unowned(deferral)


def _visit(found: list[Deferral], action: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with visiting(found):
        result = action(*args, **kwargs)
    for deferral in found:
        _retire_if_unowned(deferral)
    return result


_plain_call_flat = _tf.atomic_function.AtomicFunction.call_flat
_plain_dataset: Any = getattr(_tf.DatasetV2, "_variant_tensor", None)


def _call_flat(function: Any, *args: Any) -> Any:
    call = _originals.get("call_flat", _plain_call_flat)
    if own_call.inside:
        own_call.inside = False  # calls that this one leads to, through a py_func, are not graphfix's own
        return call(function, *args)
    found = watching(args)
    return _visit(found, call, function, *args) if found and tf.executing_eagerly() else call(function, *args)


def _use_dataset(dataset: Any) -> Any:
    """A graph reads a captured pipeline only while it is called. Any other may read its tables whenever it likes."""
    tensor = eager_tensor_of(dataset)
    for deferral in watching(captures_of(dataset)):
        if tensor is not None and not tf.executing_eagerly():
            deferral.pipelines.append(tensor)
            deferral.enrol()
        elif tensor is not None or deferral in watching(own_captures(dataset)):
            deferral.ban()
    return _plain_dataset.fget(dataset)


def _watch(item: Any) -> Any:
    if isinstance(item, _tf.resource_variable_ops.BaseResourceVariable) and not hasattr(item, "_graphfix_plain_class"):
        item.__class__ = _watched_class(item.__class__)
    return item


@functools.cache
def _watched_class(plain: type) -> type:
    def get_handle(variable: Any) -> Any:
        handle = vars(variable)["_handle"]
        return _visit(watching([handle]), lambda: handle)

    def set_handle(variable: Any, handle: Any) -> None:
        get_handle(variable)
        vars(variable)["_handle"] = handle

    def held(method: Callable[..., Any]) -> Callable[..., Any]:
        """Another thread's step must not defer between the flush and the op."""

        @functools.wraps(method)
        def call(variable: Any, *args: Any, **kwargs: Any) -> Any:
            result = _visit(watching([vars(variable)["_handle"]]), method, variable, *args, **kwargs)
            return _watch(result) if tf.executing_eagerly() else result  # an assignment returns an alias

        return tf.autograph.experimental.do_not_convert(call)

    members: dict[str, Any] = {
        name: held(getattr(plain, name)) for name in dir(plain) if name.startswith(_VARIABLE_METHODS)
    }
    members |= {
        "_handle": property(get_handle, set_handle),
        "device": property(lambda variable: vars(variable)["_handle"].device),
        "_graphfix_plain_class": plain,
        "__module__": plain.__module__,
        "__slots__": (),
    }
    return type(plain)(plain.__name__, (plain,), members)
