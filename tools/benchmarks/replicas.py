"""The headline workload on two worker processes: the time of a step and the bytes exchanged, against table length.

python tools/benchmark.py replicas [--rows 10000 100000 1000000] [--steps 30]

The workers run in a network namespace of their own, whose loopback interface counts the bytes.
"""

import argparse
import functools
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import cluster
import keras
import numpy as np
import tensorflow as tf

import graphfix
from benchmarks.headline import RATE, Workload, loss_of
from benchmarks.timing import Timing

_ROUNDS = 5
_BATCHES = 16


def replicated_step(strategy: Any, rows: int, decorate: Any) -> Callable[[int], float]:
    workload, worker = Workload(rows), strategy.cluster_resolver.task_id
    with strategy.scope():
        layer, optimizer = workload.layer(), keras.optimizers.Adam(RATE, global_clipnorm=1.0)
        optimizer.build(layer.trainable_variables)

    def replica(ids: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = loss_of(layer(ids), targets) / strategy.num_replicas_in_sync
        optimizer.apply(tape.gradient(loss, layer.trainable_variables))
        return loss

    train = decorate(lambda *share: strategy.run(replica, share))
    shares = [[tf.constant(part[worker::2]) for part in batch] for batch in workload.batches(_BATCHES)]
    return lambda number: float(train(*shares[number % _BATCHES]))


def measure(lengths: list[int], steps: int, job: str) -> dict[tuple[str, int], tuple[Timing, float]]:
    """Steps are counted, not timed as elsewhere, because both workers must take the same number."""
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    contenders = {"graphfix": (graphfix.optimize, steps), "tf.function": (tf.function, 2)}
    runs = {
        (name, rows): replicated_step(strategy, rows, contenders[name][0]) for name in contenders for rows in lengths
    }
    for step in runs.values():
        step(0), step(1)

    @tf.function(autograph=False)
    def meet() -> tf.Tensor:
        return strategy.reduce("SUM", strategy.run(tf.zeros, [()]), axis=None)

    timings, sent = {key: Timing([]) for key in runs}, dict.fromkeys(runs, 0.0)
    for turn in range(_ROUNDS):
        for key, step in runs.items():
            count, before, marks = contenders[key[0]][1], cluster.bytes_sent(), [time.perf_counter()]
            for number in range(count):
                step(turn * count + number)
                marks.append(time.perf_counter())
            float(meet())
            timings[key].rounds.append(np.diff(marks))
            sent[key] += (cluster.bytes_sent() - before) / count / _ROUNDS
    return {key: (timings[key], sent[key]) for key in runs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--steps", type=int, default=30, help="steps of graphfix in each round")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.steps, *options.rows) < 1:
        parser.error("--rows and --steps must be positive")
    try:
        if not options.isolated:
            sys.exit(subprocess.call([*cluster.isolated_python(), *sys.orig_argv[1:], "--isolated"]))
        found = cluster.run_tasks({"worker": 2}, functools.partial(measure, options.rows, options.steps), 3600)[0]
    except cluster.NoNamespaceError as error:
        sys.exit(str(error))
    print("| Step | Rows | ms a step | Over the shortest table | kB exchanged a step |\n|---|---|---|---|---|")
    for (name, rows), (timing, sent) in found.items():
        growth = timing.over(found[name, min(options.rows)][0])
        print(f"| {name} | {rows:,} | {timing.median * 1e3:.1f} | {growth} | {sent / 1e3:,.0f} |")
