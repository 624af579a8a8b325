"""What graphfix costs where it has little to gain.

python tools/benchmark.py overheads [--crossover]
"""

import argparse
import dataclasses
import gc
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import graphfix
from benchmarks.headline import Workload, with_keras
from benchmarks.timing import Timing, interleaved
from graphfix.passes.sparse.rows import costs

DECORATORS = {"stock": tf.function, "graphfix": graphfix.optimize}


def ours_over_stock(make: Callable[[Any], Callable[[], object]], **options: Any) -> str:
    stock, ours = interleaved({name: make(decorate) for name, decorate in DECORATORS.items()}, **options).values()
    return ours.over(stock)


def training_step(model: Any, decorate: Any) -> Any:
    optimizer = keras.optimizers.Adam()
    optimizer.build(model.trainable_variables)

    def step(inputs: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(inputs, training=True)))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return decorate(step)


def perceptron(decorate: Any) -> Callable[[], object]:
    layers = [keras.Input([64]), keras.layers.Dense(128, "relu"), keras.layers.Dense(1)]
    step, inputs = training_step(keras.Sequential(layers), decorate), tf.random.normal([128, 64])
    return lambda: step(inputs).numpy()


def reading_every_step(decorate: Any) -> Callable[[], object]:
    run = with_keras(Workload(), 20, decorate)
    return lambda: (run.step(), run.table())


def transformer(embedded: bool) -> Any:
    layers = keras.layers
    inputs = keras.Input([16], dtype="int32") if embedded else keras.Input([16, 64])
    x = layers.Embedding(30_000, 64)(inputs) if embedded else inputs
    for _ in range(12):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 16)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(64)(layers.Dense(128, "gelu")(x)))
    return keras.Model(inputs, x)


def tracing(embedded: bool) -> str:
    model = transformer(embedded)
    spec = tf.TensorSpec([8, *model.input_shape[1:]], model.input.dtype)
    timings = {name: Timing([]) for name in DECORATORS}
    for _ in range(5):
        for name, decorate in DECORATORS.items():
            step = training_step(model, decorate)
            gc.collect()  # the last trace's garbage is not this one's cost
            began = time.perf_counter()
            step.get_concrete_function(spec)
            timings[name].rounds.append(np.array([time.perf_counter() - began]))
    return timings["graphfix"].over(timings["stock"])


def crossover() -> None:
    """The thresholds in passes/sparse/rows/costs.py come from where these ratios pass 1."""
    print("the sparse update over the dense one, at width 32")
    for batch, rows in [(16, 2**power) for power in range(8, 14)] + [(1024, 2**power) for power in range(10, 15)]:
        steps = {}
        for name, fewest in (("dense", 2**62), ("sparse", 0)):
            with mock.patch.object(costs, "CPU", dataclasses.replace(costs.CPU, fixed=fewest, rows_per_id=0)):
                steps[name] = with_keras(Workload(rows, 32, batch), 100, graphfix.optimize).step
                steps[name]()
        dense, sparse = interleaved(steps, seconds=0.03, warm_up=20).values()
        print(f"{4 * batch:6} ids {rows:8,} rows   {sparse.over(dense)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crossover", action="store_true", help="measure where the sparse update starts to gain")
    if parser.parse_args().crossover:
        return crossover()
    print("graphfix over tf.function")
    print("a perceptron, with nothing to repair:", ours_over_stock(perceptron))
    for batch, rows in ((16, 100), (16, 1000), (16, 4000), (1024, 1000), (1024, 10_000)):
        workload = Workload(rows, 32, batch)
        ratio = ours_over_stock(lambda decorate, w=workload: with_keras(w, 100, decorate).step)  # type: ignore[misc]
        print(f"{4 * batch} ids in {rows:,} rows of 32:", ratio, flush=True)
    print("the headline workload, reading the table after every step:", ours_over_stock(reading_every_step, rounds=7))
    print("tracing a 12-layer transformer:", tracing(embedded=False))
    print("the same with an embedding whose rows are deferred:", tracing(embedded=True))
