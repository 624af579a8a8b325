"""Lets AutoGraph convert the user's code where Keras calls it, so that a Python `if` on a tensor works there."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._tracing.shims import Shim, current_session
from graphfix.passes.conditionals import wording

Original = Callable[..., Any]

# Where layers, losses and metrics keep code that may be the user's.
_LAYER_CODE = ("call", "activation", "recurrent_activation", "function", "activity_regularizer")
_LOSS_CODE = ("call", "fn")
_METRIC_CODE = ("_fn",)
_MODEL_CODE = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")

_lock = threading.Lock()  # replicas trace the same layers on threads of their own


class _Converting(threading.local):
    depth = 0


_converting = _Converting()


def _is_users(function: Any) -> bool:
    if not (inspect.isfunction(function) or inspect.ismethod(function)) or hasattr(function, "autograph_info__"):
        return False
    if _tf.is_allowlisted(function):
        return False
    try:
        inspect.getsourcelines(function)
    except (OSError, TypeError):
        return False
    return True


def _converted(function: Callable[..., Any]) -> Callable[..., Any]:
    enabled = _tf.ag_ctx.ControlStatusCtx(_tf.ag_ctx.Status.ENABLED)
    convert = _tf.autograph_api.convert(recursive=True, user_requested=False, conversion_ctx=enabled)
    converted = convert(function)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly() or current_session() is None:
            return function(*args, **kwargs)
        _converting.depth += 1
        try:
            return converted(*args, **kwargs)
        finally:
            _converting.depth -= 1

    return _tf.autograph_api.autograph_artifact(run)


@contextlib.contextmanager
def _converting_in(owners: Iterable[Any], names: Iterable[str]) -> Iterator[None]:
    """Shadow the user's functions with converted ones for a while, behind the back of Keras's attribute tracking."""
    with _lock:
        found: list[Any] = [(vars(owner), name, getattr(owner, name, None)) for owner in owners for name in names]
        swaps = [(state, name, state.get(name), code) for state, name, code in found if _is_users(code)]
        for state, name, _, code in swaps:
            state[name] = _converted(code)
    try:
        yield
    finally:
        with _lock:
            for state, name, own, _ in swaps:
                if own is None:
                    del state[name]
                else:
                    state[name] = own


def _calling(names: tuple[str, ...], original: Original, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _converting_in([owner], names):
        return original(owner, *args, **kwargs)


def _run_step(original: Original, strategy: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras 3 hands a strategy the model's step itself, and tf-keras a closure over the model."""
    kinds = tuple(sys.modules[name].Model for name in ("keras", "tf_keras") if name in sys.modules)
    held = inspect.getclosurevars(fn).nonlocals.values() if inspect.isfunction(fn) else [getattr(fn, "__self__", None)]
    models = {id(item): item for item in held if isinstance(item, kinds)}
    if models and inspect.ismethod(fn) and _is_users(fn):
        fn = _converted(fn)
    with _converting_in(models.values(), _MODEL_CODE):
        return original(strategy, fn, *args, **kwargs)


def _is_eager(item: Any) -> bool:
    """Unconverted code may use such a tensor as a Python value, and must still be able to."""
    return bool(_converting.depth) and isinstance(item, tf.Tensor) and not tf.is_symbolic_tensor(item)


def _is_graph_condition(original: Original, item: Any) -> bool:
    return not (_is_eager(item) and item.shape.num_elements() == 1) and original(item)


def _builtin(original: Original, builtin: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        tensors = [item for item in args if tf.is_tensor(item)]
        return (builtin if tensors and all(map(_is_eager, tensors)) else original(builtin))(*args, **kwargs)

    return call if _converting.depth else original(builtin)


def _for_statement(original: Original, items: Any, *args: Any) -> Any:
    return original(list(items) if _is_eager(items) else items, *args)


def _entry(module: str, name: str, code: tuple[str, ...]) -> Shim:
    return Shim(module, name, functools.partial(_calling, code), wording.RULE)


SHIMS = (
    _entry("keras.src.layers.layer", "Layer.__call__", _LAYER_CODE),
    _entry("keras.src.losses.loss", "Loss.__call__", _LOSS_CODE),
    _entry("keras.src.metrics.reduction_metrics", "MeanMetricWrapper.update_state", _METRIC_CODE),
    _entry("tf_keras.src.engine.base_layer", "Layer.__call__", _LAYER_CODE),
    _entry("tf_keras.src.losses", "Loss.__call__", _LOSS_CODE),
    Shim("tensorflow.python.distribute.distribute_lib", "StrategyBase.run", _run_step, wording.RULE),
    Shim("tensorflow.python.autograph.utils.tensors", "is_dense_tensor", _is_graph_condition, wording.RULE),
    Shim("tensorflow.python.autograph.operators.py_builtins", "overload_of", _builtin, wording.RULE),
    Shim("tensorflow.python.autograph.operators.control_flow", "for_stmt", _for_statement, wording.RULE),
)
