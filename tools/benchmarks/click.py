"""The first epoch of a click model with 52 tables, through `fit`, beside PyTorch. Each run has a process of its own.

The epoch includes tracing, a short last batch and a final flush. PyTorch needs `pip install ".[benchmark]"`.
"""

import argparse
import importlib.util
import itertools
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.click_data import BATCH, FIELD_ROWS, click_batch

# What graphfix sets by itself. The others get it too, so that no ratio rests on their page faults.
KEEP_MEMORY = {"MALLOC_TOP_PAD_": str(64 << 20), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}

Batches = list[list[np.ndarray]]
Epoch = Callable[[Callable[[], None]], None]  # trains, and calls its argument after each step


def with_keras(optimized: bool, rows: tuple[int, ...], batches: Batches, l2: float | None) -> Epoch:
    import keras
    import tensorflow as tf

    import graphfix
    from benchmarks.click_keras import click_model

    keras.utils.set_random_seed(0)
    model = click_model(rows, l2)
    model.compile(keras.optimizers.Adam(), "binary_crossentropy")
    pairs = [((*np.hsplit(ids, len(rows)), numbers), clicks) for ids, numbers, clicks in batches]
    signature = tf.nest.map_structure(lambda x: tf.TensorSpec([None, x.shape[1]], x.dtype), pairs[0])
    options = tf.data.Options()
    options.autotune.enabled = False  # waiting for its thread would add seconds, at random, to the epoch
    data = tf.data.Dataset.from_generator(lambda: pairs, output_signature=signature)
    data = data.apply(tf.data.experimental.assert_cardinality(len(pairs))).cache().with_options(options)
    for _ in data:  # so that `fit` times no input pipeline
        pass

    def epoch(after_step: Callable[[], None]) -> None:
        clock = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: after_step())
        (graphfix.optimize(model) if optimized else model).fit(data, shuffle=False, verbose=0, callbacks=[clock])
        graphfix.flush()

    return epoch


def with_pytorch(sparse: bool, rows: tuple[int, ...], batches: Batches, l2: float | None) -> Epoch:
    import torch

    from benchmarks.torch_models import click_step

    step = click_step(sparse, rows=rows, l2=l2 or 0.0)
    tensors = [list(map(torch.from_numpy, batch)) for batch in batches]

    def epoch(after_step: Callable[[], None]) -> None:
        for batch in tensors:
            step(*batch)
            after_step()

    return epoch


CONTENDERS: dict[str, tuple[Callable[..., Epoch], bool]] = {
    "Keras": (with_keras, False),
    "graphfix": (with_keras, True),
    "PyTorch fused Adam": (with_pytorch, False),
    "PyTorch SparseAdam": (with_pytorch, True),
}


def measure(name: str, rows: tuple[int, ...], steps: int, l2: float | None) -> dict[str, float]:
    rng = np.random.default_rng(0)
    batches = [click_batch(rng, size, rows) for size in [BATCH] * (steps - 1) + [BATCH // 3]]
    make, variant = CONTENDERS[name]
    epoch = make(variant, rows, batches, l2)
    marks = [time.perf_counter()]
    epoch(lambda: marks.append(time.perf_counter()))
    end = time.perf_counter()
    gaps = [after - before for before, after in itertools.pairwise(marks)]
    return {
        "epoch, s": end - marks[0],
        "first step, s": gaps[0],
        "last step, s": gaps[-1],
        "mean step, ms": 1000 * statistics.mean(gaps[1 + steps // 10 : -1]),
        "flush, s": end - marks[-1],
        "peak, MB": _peak_megabytes(),
    }


def _peak_megabytes() -> float:
    """On Linux. The figure from `getrusage` would start at the parent's."""
    status = Path("/proc/self/status")
    peak: Any = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) / 1024 if peak else float("nan")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200, help="batches in the epoch, at least 5")
    parser.add_argument("--l2", type=float, help="the strength of an L2 regularizer on every table")
    parser.add_argument("--repeat", type=int, default=1, help="have the fields this many times, cut to 100,000 rows")
    parser.add_argument("--only", default="", help="run the contenders whose names match this pattern")
    arguments = parser.parse_args()
    if arguments.steps < 5:
        parser.error("--steps must be at least 5")
    rows = FIELD_ROWS if arguments.repeat == 1 else tuple(min(n, 100_000) for n in FIELD_ROWS) * arguments.repeat
    has_pytorch = importlib.util.find_spec("torch") is not None
    names = [name for name in CONTENDERS if has_pytorch or "PyTorch" not in name]
    names = [name for name in names if re.search(arguments.only, name)]
    for name in (name for name in names if not (arguments.l2 and "Sparse" in name)):  # SparseAdam has no penalty
        environment = mock.patch.dict(os.environ, {} if name == "graphfix" else KEEP_MEMORY)
        with environment, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            figures = pool.submit(measure, name, rows, arguments.steps, arguments.l2).result()
        if name == names[0]:
            print(f"{'':20}" + "".join(f"{column:>15}" for column in figures))
        print(f"{name:20}" + "".join(f"{figure:15,.2f}" for figure in figures.values()), flush=True)
