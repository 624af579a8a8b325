"""Turns a Keras model, and whatever its `fit` takes, into a step function and batches."""

import sys
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._errors import GraphfixError
from graphfix._tracing.function import adopt
from graphfix._tracing.models import pipeline_of

_WHOLE = 2**30  # as a batch size: arrays are one batch
_OVERRIDDEN = {"epochs": 1, "initial_epoch": 0, "shuffle": False, "verbose": 0, "callbacks": None}


def fit_batches(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], most: int) -> list[Any]:
    """The first batches that `fit` would hand to `train_step`.

    A stand-in model is fitted, which only keeps them. So Keras itself unpacks, converts and weights the data.
    """
    if len(args) > 3:
        raise TypeError("After a model come x, y and sample_weight. Pass other arguments of fit by keyword.")
    third = "batch_size" if args[2:] and isinstance(args[2], int) else "sample_weight"
    options = dict(**dict(zip(("x", "y", third), args)), **kwargs) | _OVERRIDDEN | {"validation_data": None}
    if (x := options.get("x")) is None:
        raise TypeError("A model needs a batch to run on: pass what you would pass to fit.")
    if isinstance(x, tf.data.Dataset):
        options |= {"x": x.take(most), "steps_per_epoch": None}
    batches: list[Any] = []

    class Collector(_library(model).Model):  # type: ignore[misc]
        def call(self, inputs: Any) -> Any:
            return inputs

        def train_step(self, data: Any) -> dict[str, int]:
            batches.append(data)
            self.stop_training = len(batches) >= most
            return {"batches": len(batches)}

    collector = Collector(name="graphfix_collector")
    collector.compile("sgd", run_eagerly=True)
    if not isinstance(x, tf.data.Dataset) or any(True for _ in x.take(1)):
        collector.fit(**options | {"batch_size": options.get("batch_size") or _WHOLE})
    if not batches:
        raise GraphfixError("The data has no batch in it.")
    return batches


def as_arguments(batch: Any) -> tuple[Any, ...]:
    """The arguments of `step_of` for a batch. They are apart so that messages can name x, y and sample_weight."""
    return batch if type(batch) is tuple and 1 <= len(batch) <= 3 else (batch,)


def step_of(model: Any, batch: Any) -> Any:
    """A compiled model's training step, as `fit` builds it. Without labels for its loss, the forward pass."""
    count, is_tuple = len(as_arguments(batch)), as_arguments(batch) is batch
    labelled = any(part is not None for part in as_arguments(batch)[1:2])
    trains = getattr(model, "optimizer", None) is not None and (labelled or not getattr(model, "loss", None))

    def step(x: Any, y: Any = None, sample_weight: Any = None) -> Any:
        if not trains:
            return model(x)
        strategy = model.distribute_strategy
        results = strategy.run(model.train_step, args=((x, y, sample_weight)[:count] if is_tuple else x,))
        return strategy.experimental_local_results(results)[0]

    converts = _library(model).__name__ == "tf_keras"  # Keras 3 runs without AutoGraph
    function = _tf.function(
        step if converts else tf.autograph.experimental.do_not_convert(step),
        jit_compile=getattr(model, "jit_compile", None) is True,
        reduce_retracing=True,
    )
    pipeline = pipeline_of(model)
    return function if pipeline is None else adopt(function, pipeline)


def _library(model: Any) -> Any:
    legacy = sys.modules.get("tf_keras")
    return legacy if legacy and isinstance(model, legacy.Model) else sys.modules["keras"]
