"""Whether a step grows with the table, for each optimizer, and what `fit` gains.

python tools/benchmark.py optimizers
"""

import gc
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import graphfix
from benchmarks.headline import Workload, with_keras
from benchmarks.timing import interleaved

optimizers = keras.optimizers
OPTIMIZERS: dict[str, Callable[[], Any]] = {
    "SGD, global_clipnorm": lambda: optimizers.SGD(global_clipnorm=1.0),
    "Momentum": lambda: optimizers.SGD(momentum=0.9),
    "Nesterov, weight_decay": lambda: optimizers.SGD(momentum=0.9, nesterov=True, weight_decay=0.01),
    "Adagrad": optimizers.Adagrad,
    "RMSprop": optimizers.RMSprop,
    "RMSprop, centered, momentum": lambda: optimizers.RMSprop(centered=True, momentum=0.9),
    "Adadelta": optimizers.Adadelta,
    "Adam, clipnorm": lambda: optimizers.Adam(clipnorm=1.0),
    "Adam, amsgrad": lambda: optimizers.Adam(amsgrad=True),
    "Adam, beta_2=0.95": lambda: optimizers.Adam(beta_2=0.95),
    "AdamW": optimizers.AdamW,
    "Adamax": optimizers.Adamax,
    "Nadam": optimizers.Nadam,
    "Adam, loss scaling": lambda: optimizers.LossScaleOptimizer(optimizers.Adam()),
}


def growth(make: Callable[[], Any]) -> str:
    workloads = {str(rows): Workload(rows, width=32, batch=64) for rows in (10_000, 1_000_000)}
    steps = {name: with_keras(workload, 100, graphfix.optimize, make()).step for name, workload in workloads.items()}
    short, long = interleaved(steps, seconds=0.03, warm_up=20).values()
    return long.over(short)


def epoch(decorate: Callable[[Any], Any], steps: int) -> Callable[[], object]:
    workload = Workload()
    head = keras.layers.Lambda(lambda rows: tf.reduce_sum(tf.tanh(rows), [1, 2]))
    model = decorate(keras.Sequential([keras.Input([4], dtype="int32"), workload.layer(), head]))
    model.compile(optimizers.Adam(clipnorm=1.0), "mse")
    ids, targets = (np.concatenate(parts) for parts in zip(*workload.batches(steps)))

    def run() -> None:
        model.fit(ids, targets, batch_size=workload.batch, verbose=0)
        graphfix.flush()

    return run


def main() -> None:
    print("a step on a million rows over one on 10,000 (256 ids, width 32)")
    for name, make in OPTIMIZERS.items():
        print(f"{name:30}{growth(make)}", flush=True)
        gc.collect()
    epochs = {"stock": epoch(lambda model: model, 50), "graphfix": epoch(graphfix.optimize, 50)}
    stock, ours = interleaved(epochs, rounds=2, warm_up=1).values()
    print("fit for 50 steps of the headline workload, stock over graphfix with a flush at the end:", stock.over(ours))
