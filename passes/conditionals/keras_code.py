"""Lets AutoGraph convert the user's code where Keras calls it, so that a Python `if` on a tensor works there."""

import contextlib
import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._tf import private
from graphfix._tracing.shims import Shim, current_session
from graphfix.passes.conditionals import wording

Original = Callable[..., Any]

# Where layers, losses and metrics keep code that may be the user's.
_LAYER_CODE = ("call", "activation", "recurrent_activation", "function", "activity_regularizer")
_LOSS_CODE = ("call", "fn")
_METRIC_CODE = ("_fn",)
_MODEL_CODE = ("train_step", "test_step", "predict_step", "compute_loss", "compute_metrics")

_lock = threading.Lock()  # replicas trace the same layers on threads of their own


class _Converting(_tf.ag_ctx.ControlStatusCtx):
    """AutoGraph's state in code that only graphfix converts. Such code keeps Python's meaning wherever it has one."""

    def __init__(self) -> None:
        super().__init__(_tf.ag_ctx.Status.ENABLED)
        self.stock = _stock_status()


def _stock_status() -> Any:
    """The state that AutoGraph would be in without graphfix."""
    status = _tf.ag_ctx.control_status_ctx()
    return status.stock if isinstance(status, _Converting) else status


def is_plain_python() -> bool:
    """Whether the running code is converted only because of graphfix."""
    return isinstance(_tf.ag_ctx.control_status_ctx(), _Converting)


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
    converted = _tf.autograph_api.convert(recursive=True, user_requested=False)(function)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if tf.executing_eagerly() or current_session() is None:
            return function(*args, **kwargs)
        with _Converting():
            return converted(*args, **kwargs)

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


@contextlib.contextmanager
def _converting_calls(objects: Iterable[Any], name: str = "__call__") -> Iterator[None]:
    """The same for a method that is looked up on the class. Outside a trace, the converted one runs the plain one."""
    with _lock:
        kinds = {type(item) for item in objects if item is not None}
        owners = {next((base for base in kind.__mro__ if name in vars(base)), object) for kind in kinds}
        swaps: list[Any] = [(owner, code) for owner in owners if _is_users(code := vars(owner).get(name))]
        for owner, code in swaps:
            setattr(owner, name, _converted(code))
    try:
        yield
    finally:
        with _lock:
            for owner, code in swaps:
                setattr(owner, name, code)


def _calling(names: tuple[str, ...], original: Original, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _converting_in([owner], names), _converting_calls(getattr(owner, name, None) for name in names):
        return original(owner, *args, **kwargs)


def _calling_objects(
    objects_of: Callable[[Any], Iterable[Any]], original: Original, owner: Any, /, *args: Any, **kwargs: Any
) -> Any:
    with _converting_calls(objects_of(owner)):
        return original(owner, *args, **kwargs)


def _regularizers(layer: Any) -> list[Any]:
    return [variable.regularizer for variable in layer.trainable_weights]


def _applying(original: Original, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    variables = None if trainable_variables is None else list(trainable_variables)
    trained = variables or private.keras_trainable_variables.get(optimizer, ())
    objects = [private.keras_learning_rate.get(optimizer), *(getattr(x, "constraint", None) for x in trained)]
    with _converting_calls(objects), _converting_in([optimizer], [private.keras_learning_rate.name]):
        return original(optimizer, grads, variables)


def _applying_in_tf_keras(original: Original, optimizer: Any, pairs: Any, *args: Any, **kwargs: Any) -> Any:
    pairs = list(pairs)
    objects = [private.keras_learning_rate.get(optimizer), *(variable.constraint for _, variable in pairs)]
    with _converting_calls(objects):
        return original(optimizer, pairs, *args, **kwargs)


def _calling_metrics(name: str, original: Original, compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = tf.nest.flatten([private.keras_metrics.get(compiled), private.keras_weighted_metrics.get(compiled)])
    with _converting_calls(given, name):
        return original(compiled, *args, **kwargs)


def _calling_in_tf_keras(names: tuple[str, ...], original: Original, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Unless AutoGraph is off, tf-keras converts `call` and `fn` itself, and they keep that meaning."""
    with _stock_status() as status:
        if status.status != _tf.ag_ctx.Status.DISABLED:
            names = tuple(name for name in names if name not in ("call", "fn"))
        return _calling(names, original, owner, *args, **kwargs)


def _run_step(original: Original, strategy: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras 3 hands a strategy the model's step itself, and tf-keras a closure over the model."""
    if _stock_status().status == _tf.ag_ctx.Status.ENABLED and _is_users(fn):  # the strategy converts this itself
        return original(strategy, fn, *args, **kwargs)
    kinds = tuple(sys.modules[name].Model for name in ("keras", "tf_keras") if name in sys.modules)
    held = inspect.getclosurevars(fn).nonlocals.values() if inspect.isfunction(fn) else [getattr(fn, "__self__", None)]
    models = {id(item): item for item in held if isinstance(item, kinds)}
    if models and inspect.ismethod(fn) and _is_users(fn):
        fn = _converted(fn)
    with _converting_in(models.values(), _MODEL_CODE):
        return original(strategy, fn, *args, **kwargs)


def _has_truth_value(item: Any) -> bool:
    """Whether unconverted code could test this tensor while it is traced."""
    is_eager = isinstance(item, tf.Tensor) and not tf.is_symbolic_tensor(item)
    return is_eager and item.shape.num_elements() <= 1 and is_plain_python()


def _is_graph_condition(original: Original, item: Any) -> bool:
    return not _has_truth_value(item) and original(item)


def _logical(plain: Callable[..., Any], original: Original, first: Any, *rest: Any) -> Any:
    return (plain if _has_truth_value(first) else original)(first, *rest)


def _builtin(original: Original, builtin: Callable[..., Any]) -> Callable[..., Any]:
    """AutoGraph's `range`, `int`, `print` and the like are used only where Python's own cannot work."""
    overload = original(builtin)

    def call(*args: Any, **kwargs: Any) -> Any:
        if any(isinstance(item, tf.data.Dataset | tf.data.Iterator) for item in args):
            return overload(*args, **kwargs)
        with contextlib.suppress(TypeError) if any(map(tf.is_tensor, args)) else contextlib.nullcontext():
            return builtin(*args, **kwargs)
        return overload(*args, **kwargs)

    if builtin in (max, min):
        return functools.partial(_extreme, builtin)
    return call if overload is not builtin and is_plain_python() else overload


def _extreme(builtin: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`max(a, b)` is `b if b > a else a`. One iterable, or a key, keeps Python's meaning."""
    is_traced = any(tf.is_tensor(item) and not _has_truth_value(item) for item in args) and not tf.executing_eagerly()
    if len(args) < 2 or kwargs or not is_traced:
        return builtin(*args, **kwargs)

    def better(a: Any, b: Any) -> Any:
        return _tf.autograph_if_exp(b > a if builtin is max else b < a, lambda: b, lambda: a, builtin.__name__)

    with _Converting():  # Python's own raises for any such tensor, so one element has no other meaning to keep
        return functools.reduce(better, args)


def _entry(module: str, name: str, code: tuple[str, ...]) -> Shim:
    calling = _calling_in_tf_keras if module.startswith("tf_keras") else _calling
    return Shim(module, name, functools.partial(calling, code), wording.RULE)


def _operator(name: str, plain: Callable[..., Any]) -> Shim:
    return Shim(f"{_AUTOGRAPH}.operators.logical", name, functools.partial(_logical, plain), wording.RULE)


_AUTOGRAPH, _COMPILED = "tensorflow.python.autograph", "keras.src.trainers.compile_utils"
_REGULARIZING = functools.partial(_calling_objects, _regularizers)

SHIMS = (
    _entry("keras.src.layers.layer", "Layer.__call__", _LAYER_CODE),
    _entry("keras.src.losses.loss", "Loss.__call__", _LOSS_CODE),
    _entry("keras.src.metrics.reduction_metrics", "MeanMetricWrapper.update_state", _METRIC_CODE),
    Shim("keras.src.layers.layer", "Layer._get_regularization_losses", _REGULARIZING, wording.RULE),
    Shim(_COMPILED, "CompileMetrics.update_state", functools.partial(_calling_metrics, "update_state"), wording.RULE),
    Shim(_COMPILED, "CompileMetrics.result", functools.partial(_calling_metrics, "result"), wording.RULE),
    _entry("tf_keras.src.engine.base_layer", "Layer.__call__", _LAYER_CODE),
    _entry("tf_keras.src.losses", "Loss.__call__", _LOSS_CODE),
)
OPTIMIZER_SHIMS = (
    Shim("keras.src.optimizers.base_optimizer", "BaseOptimizer.apply", _applying, wording.RULE),
    Shim("tf_keras.src.optimizers.optimizer", "_BaseOptimizer.apply_gradients", _applying_in_tf_keras, wording.RULE),
)
AUTOGRAPH_SHIMS = (
    Shim("tensorflow.python.distribute.distribute_lib", "StrategyBase.run", _run_step, wording.RULE),
    Shim(f"{_AUTOGRAPH}.utils.tensors", "is_dense_tensor", _is_graph_condition, wording.RULE),
    Shim(f"{_AUTOGRAPH}.operators.py_builtins", "overload_of", _builtin, wording.RULE),
    _operator("_tf_lazy_and", lambda first, second: first and second()),
    _operator("_tf_lazy_or", lambda first, second: first or second()),
    _operator("_tf_not", operator.not_),
)
