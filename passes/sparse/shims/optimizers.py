"""Keras optimizers are handed the dense gradient, because their sparse branches mishandle repeated ids.

An optimizer whose author wrote a branch for IndexedSlices keeps it, and is handed each touched row once.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import tensorflow as tf

from graphfix._log.remarks import RESULTS
from graphfix._tf import private
from graphfix._tracing.shims import Shim, current_session
from graphfix.passes.sparse.shims.like_variables import keeps_to_its_updates, once_for_each_kind
from graphfix.passes.sparse.shims.own_branch import has_own_branch
from graphfix.passes.sparse.shims.slices import KEEP_STOCK, RULE, dense_of_shape, distinct, is_slices, merged

_KERAS = "keras.src.backend.tensorflow.optimizer"
_KERAS_BASE = "keras.src.optimizers.base_optimizer"
_KERAS_SCALING = "keras.src.optimizers.loss_scale_optimizer"
_SUMMED = "The optimizer sees an embedding gradient with its repeated ids summed, as in the dense gradient."
_DIFFERS = "Stock does not, so training now differs from stock's wherever an id repeats in a batch."


def _has_remote_variables() -> bool:
    """There a dense gradient would cross the network, and other workers write between a gather and its scatter."""
    return "ParameterServer" in type(tf.distribute.get_strategy()).__name__


def _note(outcome: str, message: str, advice: str = "", effect: str = "") -> None:
    if (session := current_session()) is not None:
        session.note(RULE, outcome, message, advice, effect=effect)


def _differs_on_repeats(optimizer: Any) -> bool:
    """Whether stock works on each occurrence of an id by itself, in a way that is not linear.

    Both libraries clip so. tf-keras sums the repeats before its update, and Keras 3 only where it accumulates.
    """
    if getattr(optimizer, "gradient_accumulation_steps", None):
        return False
    names = getattr(getattr(type(optimizer).update_step, "__code__", None), "co_names", ())
    is_keras_3 = any(base.__module__.startswith("keras.") for base in type(optimizer).__mro__)
    clips = optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue
    return bool(clips) or (is_keras_3 and not {"abs", "square"}.isdisjoint(names))


def _converter(optimizer: Any) -> Callable[[Any, Any], Any]:
    """A function from a gradient and its variable to what the optimizer is handed. It logs once, not for each table."""
    own_branch = has_own_branch(optimizer)

    @functools.cache
    def note() -> None:
        if own_branch:
            message = f"{type(optimizer).__name__} has its own branch for IndexedSlices, so it still gets slices"
            advice = "That branch decides what idle rows do. Without it, graphfix would make the dense update sparse."
            _note("repaired", f"{message}, with repeated ids summed.", advice)
        elif _differs_on_repeats(optimizer):
            _note("repaired", f"{_SUMMED} {_DIFFERS}", KEEP_STOCK, RESULTS)
        else:
            _note("repaired", _SUMMED)

    def convert(gradient: Any, variable: Any) -> Any:
        if not is_slices(gradient):
            return gradient
        note()
        if own_branch:
            return distinct(gradient)
        shape = tf.TensorShape(variable.shape)
        if _has_remote_variables() or not shape.is_fully_defined():
            return merged(gradient)
        return dense_of_shape(gradient, shape)

    return convert


def _in_this_graph(gradient: Any) -> Any:
    """The all-reduce of dense gradients refuses a mix of tensors from a branch and from around it."""
    outside = tf.is_symbolic_tensor(gradient) and gradient.graph is not tf.compat.v1.get_default_graph()
    return tf.identity(gradient) if outside else gradient


def _keras_apply(original: Callable[..., Any], optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    """With several replicas, gradients stay slices until they have crossed between them."""
    if trainable_variables is not None:
        trainable_variables = list(trainable_variables)
    variables = trainable_variables or private.keras_trainable_variables.get(optimizer, ())
    if tf.distribute.get_strategy().num_replicas_in_sync == 1 and len(variables) == len(grads):
        convert = _converter(getattr(optimizer, "inner_optimizer", optimizer))
        grads = [_in_this_graph(convert(gradient, variable)) for gradient, variable in zip(grads, variables)]
    return original(optimizer, grads, trainable_variables)


def _keras_clip(original: Callable[..., Any], optimizer: Any, grads: Any) -> Any:
    """Each of Keras's clips keeps zeros, so merged values can stand in for the dense gradient."""
    if not (optimizer.clipnorm or optimizer.global_clipnorm or optimizer.clipvalue):
        return original(optimizer, grads)
    replicas = tf.distribute.get_strategy().num_replicas_in_sync
    if replicas > 1 and any(map(is_slices, grads)):
        _note(
            "warning",
            "Keras 3 clips each replica's gradient before the replicas' gradients are added, and graphfix keeps that. "
            "Where the clip takes effect, the step differs from one on the whole batch.",
            "To clip the sum, use an optimizer of tf_keras; see docs/distribution.md.",
        )
    if has_own_branch(optimizer):  # Keras decides which clips give slices, and so which branch runs
        return original(optimizer, list(map(distinct, grads)))
    clipped = original(optimizer, [merged(g).values if is_slices(g) else g for g in grads])
    return [tf.IndexedSlices(c, g.indices, g.dense_shape) if is_slices(g) else c for g, c in zip(grads, clipped)]


def _keras_check_finite(original: Callable[..., Any], optimizer: Any, grads: Any) -> Any:
    """Keras would spread the answers for slices over a tensor as long as the table."""
    return original(optimizer, [merged(g).values if is_slices(g) else g for g in grads])


@contextlib.contextmanager
def _updating_with(optimizer: Any, update_step: Callable[..., Any]) -> Iterator[None]:
    own = vars(optimizer)
    saved = {name: own[name] for name in ("update_step",) if name in own}
    own["update_step"] = update_step
    try:
        yield
    finally:
        del own["update_step"]
        own.update(saved)


def _keras_update(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    convert = _converter(optimizer)

    def on_plain_gradient(gradient: Any, variable: Any, learning_rate: Any) -> Any:
        return update_step(convert(gradient, variable), variable, learning_rate)

    with once_for_each_kind(optimizer, may_wait=True) as update_step, _updating_with(optimizer, on_plain_gradient):
        return original(optimizer, *args, **kwargs)


def _tf_keras_apply(
    original: Callable[..., Any], optimizer: Any, grads_and_vars: Iterable[Any], *args: Any, **kwargs: Any
) -> Any:
    """This runs after the replicas' gradients have been added up."""
    convert = _converter(optimizer)
    return original(optimizer, [(convert(g, variable), variable) for g, variable in grads_and_vars], *args, **kwargs)


def _tf_keras_update(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    may_wait = keeps_to_its_updates(optimizer)
    with once_for_each_kind(optimizer, may_wait) as update_step, _updating_with(optimizer, update_step):
        return original(optimizer, *args, **kwargs)


SHIMS = (
    Shim(_KERAS_BASE, "BaseOptimizer.apply", _keras_apply, RULE),
    Shim(_KERAS_SCALING, "LossScaleOptimizer.apply", _keras_apply, RULE),
    Shim(_KERAS_SCALING, "LossScaleOptimizer.check_finite", _keras_check_finite, RULE),
    Shim(_KERAS_BASE, "BaseOptimizer._clip_gradients", _keras_clip, RULE),
    Shim(_KERAS, "TFOptimizer._distributed_tf_update_step", _keras_update, RULE),
    Shim("tf_keras.src.optimizers.optimizer", "_BaseOptimizer.apply_gradients", _tf_keras_apply, RULE),
    Shim("tf_keras.src.optimizers.optimizer", "Optimizer._distributed_apply_gradients_fn", _tf_keras_update, RULE),
)
