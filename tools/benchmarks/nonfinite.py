"""What on_nonfinite costs: a guarded step over the same step unguarded, on finite batches.

The ids change from step to step, so that the cost of catching idle rows up is counted on both sides.

python tools/benchmark.py nonfinite [--rows 1000000]
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

import graphfix
from benchmarks import headline
from benchmarks.timing import interleaved

BATCHES = 200

Workload = tuple[Any, Any, list[Any]]  # a model, an optimizer, and batches with their targets


def embedding(rows: int, optimizer: Any) -> Workload:
    total = keras.layers.Lambda(lambda x: tf.reduce_sum(tf.tanh(x), axis=[1, 2]))
    model = keras.Sequential([keras.layers.Embedding(rows, 64), total])
    return model, optimizer, headline.Workload(rows).tensors(BATCHES)


def perceptron() -> Workload:
    layers = [keras.layers.Dense(256, "relu"), keras.layers.Dense(256, "relu"), keras.layers.Dense(1)]
    batches = [(tf.random.normal([256, 128]), tf.random.normal([256, 1])) for _ in range(BATCHES)]
    return keras.Sequential(layers), keras.optimizers.Adam(), batches


def make_step(workload: Workload, **options: Any) -> Callable[[], object]:
    model, optimizer, batches = workload
    model(batches[0][0])
    stream = itertools.cycle(batches)

    @graphfix.optimize(**options)
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x) - y))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return lambda: step(*next(stream)).numpy()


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
            allow, *guarded = interleaved(steps, rounds=41, seconds=0.04, warm_up=BATCHES).values()
            cells = [name, "yes" if xla else "no", f"{allow.median * 1e3:.2f}", *(t.over(allow) for t in guarded)]
            print(f"| {' | '.join(cells)} |", flush=True)
