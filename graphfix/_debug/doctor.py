"""`graphfix doctor`: whether graphfix works with the TensorFlow and Keras that are installed."""

import importlib
import importlib.util
import platform
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

import graphfix
from graphfix import _tf
from graphfix._pipeline import make_pipeline
from graphfix._runtime import hooks
from graphfix._tf import private
from graphfix._tracing.models import other_backend
from graphfix._tracing.shims import failed_shims
from graphfix.passes.sparse.kernels import library

ADVICE = (
    "graphfix supports TensorFlow 2.16 to 2.22, with Keras on its tensorflow backend and tf-keras of the same release "
    "as TensorFlow. Install such releases. If you have them, please report this output as a bug."
)


def versions() -> str:
    found = [f"Python {platform.python_version()}", f"TensorFlow {tf.__version__}"]
    for name in ("keras", "tf_keras", "numpy"):
        if importlib.util.find_spec(name):
            found.append(f"{name} {importlib.import_module(name).__version__}")  # which also loads it for its shims
    return ", ".join([*found, f"GPUs: {len(tf.config.list_physical_devices('GPU'))}"])


def examine() -> Iterator[tuple[str, list[str]]]:
    """Each check, and what it found wrong."""
    checks: dict[str, Callable[[], list[str]]] = {
        "Keras backend": lambda: [f"it is {backend}, not tensorflow"] if (backend := other_backend()) else [],
        "private attributes": private.missing,
        "shims": lambda: [f"{shim}: {why}" for shim, why in failed_shims(make_pipeline().shims).items()],
        "hooks for deferred rows": hooks.missing,
        "a conditional on a tensor": _conditional,
        "the gradient of a norm at zero": _norm,
        "sparse Adam against dense Adam": _sparse_adam,
    }
    for name, check in checks.items():
        try:
            yield name, check()
        except Exception as error:
            yield name, [f"{type(error).__name__}: {str(error).strip().splitlines()[-1:]}"]


def slowdowns() -> list[str]:
    """What is no fault, but costs speed."""
    failure = library.library().failure
    return [f"{failure}. {library.LOSS} {library.ADVICE}"] if failure else []


def _differences(got: Any, expected: Any) -> list[str]:
    gap = np.max(np.abs(np.asarray(got) - expected))
    return [] if gap < 1e-4 else [f"the result is off by {gap:.3g}"]


def _conditional() -> list[str]:
    step = graphfix.optimize(lambda x: tf.cond(x > 0, lambda: x, lambda: -x))
    return _differences(step(tf.constant([-1.0, 2.0])), [1, 2])


def _norm() -> list[str]:
    def slope(x: tf.Tensor) -> tf.Tensor:
        return tf.gradients(tf.sqrt(tf.reduce_sum(x * x, 1)), x)[0]

    return _differences(graphfix.optimize(slope)(tf.constant([[0.0, 0.0], [3.0, 4.0]])), [[0, 0], [0.6, 0.8]])


def _sparse_adam() -> list[str]:
    got, step = _train(graphfix.optimize, lambda gradient: gradient)
    outcomes = {remark.outcome for remark in graphfix.report(step).remarks if remark.rule == "sparse-apply"}
    dense = [] if "repaired" in outcomes else ["the update stayed dense"]
    return dense + _differences(got, _train(_tf.function, tf.convert_to_tensor)[0])


def _train(decorate: Callable[..., Any], prepare: Callable[[Any], Any]) -> tuple[np.ndarray, Any]:
    """Three batches that repeat an id and leave rows idle."""
    with tf.device("CPU:0"):  # on a GPU, a table of this size is rightly left dense
        table, optimizer = tf.Variable(tf.ones([200_000, 16])), importlib.import_module("keras").optimizers.Adam(0.1)

        def train(ids: tf.Tensor) -> None:
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.gather(table, ids) ** 2)
            optimizer.apply([prepare(tape.gradient(loss, table))], [table])

        step = decorate(train, autograph=False)
        for ids in ([0, 0, 1], [2, 3, 3], [1, 2, 2]):
            step(tf.constant(ids))
    return table.numpy()[:5], step
