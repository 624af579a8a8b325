"""What scoring between training steps costs: python tools/benchmark.py reads"""

import argparse
import itertools
from collections.abc import Callable

import keras
import numpy as np

import graphfix
from benchmarks.timing import Timing, interleaved

LENGTHS = (100_000, 1_000_000)
WIDTH, BATCH, FIELDS = 64, 256, 4
_SETTLING_ROUNDS = 20  # a reader is rewritten only once its flushes have cost as much as that does


def contenders(rows: int) -> dict[str, Callable[[], object]]:
    """Each has a model of its own, so that none finds rows that another left behind."""
    ids = itertools.cycle(np.random.default_rng(0).integers(rows, size=(499, BATCH, FIELDS), dtype="int32"))
    targets = np.ones((BATCH, 1), "float32")

    def new_model() -> keras.Model:
        layers = [keras.layers.Embedding(rows, WIDTH), keras.layers.Flatten(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input([FIELDS], dtype="int32"), *layers])
        model.compile(keras.optimizers.Adam(), "mse")
        return graphfix.optimize(model)

    trained, scored, both = new_model(), new_model(), new_model()
    return {
        f"train {rows}": lambda: trained.train_on_batch(next(ids), targets),
        f"predict {rows}": lambda: scored.predict_on_batch(next(ids)),
        f"round {rows}": lambda: (both.predict_on_batch(next(ids)), both.train_on_batch(next(ids), targets)),
    }


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    steps = {name: step for rows in LENGTHS for name, step in contenders(rows).items()}
    timings = interleaved(steps, warm_up=_SETTLING_ROUNDS)
    for rows in LENGTHS:
        train, predict, both = (timings[f"{name} {rows}"] for name in ("train", "predict", "round"))
        apart = Timing([np.median(a, keepdims=True) + np.median(b) for a, b in zip(train.rounds, predict.rounds)])
        print(f"{rows:9,} rows: a round takes {1000 * both.median:.1f} ms, {both.over(apart)} of the two apart")
    short, long = (timings[f"round {rows}"] for rows in LENGTHS)
    print(f"a round on the longer table over one on the shorter: {long.over(short)}")
