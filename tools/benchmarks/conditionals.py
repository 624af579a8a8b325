"""Times repaired conditionals against the safe tf.where that one would write by hand."""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import graphfix
from benchmarks.timing import interleaved

_UNITS = 256

Formula = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def huber(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    gap = tf.abs(x * w)
    return gap * gap / 2 if gap < 1 else gap - 0.5


def huber_by_hand(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    gap = tf.abs(x * w)
    return tf.where(gap < 1, gap * gap / 2, gap - 0.5)


def guarded_log(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    z = x * w
    return w * tf.math.log(z) if z > 0 else z


def guarded_log_by_hand(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    z = x * w
    return tf.where(z > 0, w * tf.math.log(tf.where(z > 0, z, 1.0)), z)


def three_pieces(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    z = x * w
    if z > 1:
        return tf.sqrt(z)
    elif z < -1:
        return 1 / z
    return z


def three_pieces_by_hand(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    z = x * w
    return tf.where(z > 1, tf.sqrt(tf.where(z > 1, z, 1.0)), tf.where(z < -1, 1 / tf.where(z < -1, z, 1.0), z))


def per_example(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    z = x * w
    return tf.tanh(z) if z[:, 0] > 0 else z / 4


def per_example_by_hand(x: tf.Tensor, w: tf.Tensor) -> tf.Tensor:
    z = x * w
    return tf.where(z[:, :1] > 0, tf.tanh(z), z / 4)


PAIRS = [
    (huber, huber_by_hand),
    (guarded_log, guarded_log_by_hand),
    (three_pieces, three_pieces_by_hand),
    (per_example, per_example_by_hand),
]


def make_step(decorate: Any, formula: Formula, x: tf.Tensor, jit_compile: bool) -> Callable[[], list[np.ndarray]]:
    """The loss and its gradient, for a batch whose size is unknown while tracing."""
    w = tf.Variable(np.linspace(0.5, 1.5, _UNITS, dtype=np.float32))

    @decorate(input_signature=[tf.TensorSpec([None, _UNITS])], jit_compile=jit_compile)
    def step(batch: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(formula(batch, w))
        return [loss, tape.gradient(loss, w)]

    return lambda: [result.numpy() for result in step(x)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1024, help="rows of the batch")
    parser.add_argument("--seconds", type=float, default=0.05, help="how long each step runs in each round")
    options = parser.parse_args()
    if options.rows < 2 or options.seconds < 0:
        parser.error("--rows must be at least 2, and --seconds at least 0")
    x = tf.constant(np.random.default_rng(0).standard_normal([options.rows, _UNITS], np.float32))
    print(f"Loss and gradient on {options.rows} x {_UNITS} float32\n")
    print("| Conditional | XLA | By hand | Repaired | Ratio (quartiles) |\n|---|---|---|---|---|")
    for jit_compile in (False, True):
        for written, by_hand in PAIRS:
            steps = {
                "by hand": make_step(tf.function, by_hand, x, jit_compile),
                "repaired": make_step(graphfix.optimize, written, x, jit_compile),
            }
            for got, want in zip(steps["repaired"](), steps["by hand"]()):
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-7, equal_nan=False)
            hand, repaired = interleaved(steps, seconds=options.seconds).values()
            times = f"{hand.median * 1e3:.2f} ms | {repaired.median * 1e3:.2f} ms"
            print(f"| {written.__name__} | {'yes' if jit_compile else 'no'} | {times} | {repaired.over(hand)} |")
