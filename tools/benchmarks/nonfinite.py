"""What on_nonfinite costs: a guarded step over the same step unguarded, on finite batches.

python tools/benchmark.py nonfinite [--rows 1000000]
"""

import argparse
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import graphfix
from benchmarks.timing import interleaved

Workload = tuple[Any, Any, tf.Tensor, tf.Tensor]  # a model, an optimizer, a batch and its targets


def embedding(rows: int, optimizer: Any) -> Workload:
    random = np.random.default_rng(0)
    ids = np.floor(np.exp(random.uniform(size=(1024, 4)) * np.log(rows))).astype(np.int32) - 1
    total = keras.layers.Lambda(lambda x: tf.reduce_sum(tf.tanh(x), axis=[1, 2]))
    model = keras.Sequential([keras.layers.Embedding(rows, 64), total])
    return model, optimizer, tf.constant(ids), tf.random.normal([1024])


def perceptron() -> Workload:
    layers = [keras.layers.Dense(256, "relu"), keras.layers.Dense(256, "relu"), keras.layers.Dense(1)]
    return keras.Sequential(layers), keras.optimizers.Adam(), tf.random.normal([256, 128]), tf.random.normal([256, 1])


def make_step(workload: Workload, **options: Any) -> Callable[[], object]:
    model, optimizer, x, y = workload
    model(x)

    @graphfix.optimize(**options)
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return lambda: step(x, y).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    workloads: dict[str, Callable[[], Workload]] = {
        "Embedding, Adam(clipnorm=1)": lambda: embedding(rows, keras.optimizers.Adam(clipnorm=1.0)),
        "Perceptron, Adam": perceptron,
    }
    print("| Step | XLA | Unguarded, ms | skip / unguarded | raise / unguarded |\n|---|---|---|---|---|")
    for name, workload in workloads.items():
        for xla in False, True:
            modes = "allow", "skip", "raise"
            steps = {mode: make_step(workload(), on_nonfinite=mode, jit_compile=xla) for mode in modes}
            allow, *guarded = interleaved(steps, rounds=41, seconds=0.04).values()
            cells = [name, "yes" if xla else "no", f"{allow.median * 1e3:.2f}", *(t.over(allow) for t in guarded)]
            print(f"| {' | '.join(cells)} |", flush=True)
