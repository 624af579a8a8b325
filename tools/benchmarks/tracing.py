"""The time to trace and rewrite a large step, over the time that tf.function takes to trace it.

python tools/benchmark.py tracing [--rounds N] [CASE ...]
"""

import argparse
import functools
import gc
import time
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import graphfix
from benchmarks.timing import Timing

Case = tuple[Callable[[], Callable[..., Any]], tf.TensorSpec]  # what makes an untraced step, and its argument


def application(name: str) -> Case:
    """A training step of a model from keras.applications."""
    model = getattr(keras.applications, name)(weights=None, input_shape=(96, 96, 3), classes=10)
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)

    def step(images: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            predicted = model(images, training=True)
            loss = tf.reduce_mean(keras.losses.sparse_categorical_crossentropy(tf.zeros([8]), predicted))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return lambda: step, tf.TensorSpec([8, 96, 96, 3])


def nested(count: int) -> Case:
    """The gradient through a chain of tf.functions of linear algebra. Each has a norm that is repaired."""
    weight = tf.Variable(tf.eye(4))

    def block(jitter: float) -> Any:
        @tf.function
        def whiten(x: tf.Tensor) -> tf.Tensor:
            factor = tf.linalg.cholesky(x @ tf.transpose(x) + jitter * tf.eye(4))
            log_determinant = tf.reduce_sum(tf.math.log(tf.linalg.diag_part(factor)))
            return tf.linalg.triangular_solve(factor, x @ weight) + log_determinant + tf.sqrt(tf.reduce_sum(x * x))

        return whiten

    def make() -> Callable[..., Any]:
        blocks = [block(1.0 + index) for index in range(count)]

        def step(x: tf.Tensor) -> tf.Tensor:
            with tf.GradientTape() as tape:
                for whiten in blocks:
                    x = whiten(x)
                loss = tf.reduce_sum(x)
            return tape.gradient(loss, weight)

        return step

    return make, tf.TensorSpec([4, 4])


def masked_logs(count: int) -> Case:
    """A chain of logs behind one mask. Each needs a repair, and its gradient is returned, so each repair does too."""

    def step(x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x
            for _ in range(count):
                y = tf.math.log(y)
            loss = tf.reduce_sum(tf.where(x > 0, y, 0.0))
        return tape.gradient(loss, x)

    return lambda: step, tf.TensorSpec([4, 4])


def derivative_in_loss(layers: int) -> Case:
    """A network that trains on its own slope. Each layer has a softplus that is repaired, to second order."""
    hidden = [keras.layers.Dense(64, lambda x: tf.math.log(1 + tf.exp(x))) for _ in range(layers)]
    model, optimizer = keras.Sequential([keras.Input([2]), *hidden, keras.layers.Dense(1)]), keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)

    def step(x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                inner.watch(x)
                u = model(x)
            loss = tf.reduce_mean(tf.square(inner.gradient(u, x) - u))
        optimizer.apply(outer.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return lambda: step, tf.TensorSpec([1024, 2])


def small_layers(layers: int) -> Case:
    """A deep stack under Adam, with one norm that is repaired."""
    model = keras.Sequential([keras.Input([8]), *(keras.layers.Dense(8, "tanh") for _ in range(layers))])
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)

    def step(x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.sqrt(tf.reduce_sum(tf.square(model(x) - x)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return lambda: step, tf.TensorSpec([4, 8])


CASES: dict[str, Callable[[], Case]] = {
    **{name: functools.partial(application, name) for name in ("ResNet50", "EfficientNetB0")},
    "small-layers": functools.partial(small_layers, 100),
    "derivative-in-loss": functools.partial(derivative_in_loss, 6),
    **{f"nested-{count}": functools.partial(nested, count) for count in (50, 200)},
    **{f"masked-logs-{count}": functools.partial(masked_logs, count) for count in (80, 320)},
}


def measure(case: Case, rounds: int) -> str:
    make, spec = case
    stock, ours = Timing([]), Timing([])
    for _ in range(rounds):
        for decorate, timing in ((tf.function, stock), (graphfix.optimize, ours)):
            step = decorate(make())
            gc.collect()  # the last trace's garbage is not this one's cost
            began = time.process_time()
            step.get_concrete_function(spec)
            timing.rounds.append(np.array([time.process_time() - began]))
    return f"{stock.median:.2f} s | {ours.median:.2f} s | {ours.over(stock)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}; by default, all")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    began = time.process_time()
    graphfix.optimize(lambda: None)()
    print(f"Once in a process, loading graphfix and trying its shims takes {time.process_time() - began:.1f} s.\n")
    print("| Step | tf.function | graphfix | Ratio (quartiles) |\n|---|---|---|---|")
    for name in arguments.cases or CASES:
        print(f"| {name} | {measure(CASES[name](), arguments.rounds)} |", flush=True)
