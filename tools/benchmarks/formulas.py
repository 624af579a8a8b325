"""What a restated formula costs: python tools/benchmark.py formulas

Each step takes a loss and its gradient, and nothing else, so that the formula is all of the time. The textbook form
runs under graphfix.optimize, and the stable form that an expert would write runs under tf.function.
"""

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import graphfix
from benchmarks.timing import interleaved

Loss = Callable[[Any], Any]
log, exp = tf.math.log, tf.exp


def total(x: Any) -> Any:
    return tf.reduce_sum(x, -1, keepdims=True)


def mean(x: Any) -> Any:
    return tf.reduce_mean(x, -1, keepdims=True)


def near_zero(x: Any, small: Any, series: Loss, whole: Loss) -> Any:
    return tf.where(small, series(tf.where(small, x, 0.0)), whole(tf.where(small, 1.0, x)))


def stable_sinc(x: Any) -> Any:
    return near_zero(x, tf.abs(x) < 0.3, lambda t: 1 + t * t * (t * t / 120 - 1 / 6), lambda t: tf.sin(t) / t)


def stable_map(v: Any) -> Any:
    s = total(v * v)
    return v * near_zero(s, s < 0.01, lambda s: 1 + s * (s * 2 / 15 - 1 / 3), lambda s: tf.tanh(t := tf.sqrt(s)) / t)


def covariance(x: Any) -> Any:
    return tf.matmul(x, x, transpose_a=True) / x.shape[0]


def matrix_root(x: Any) -> Any:
    values, vectors = tf.linalg.eigh(covariance(x))
    return tf.matmul(vectors * tf.sqrt(values), vectors, transpose_b=True)


@tf.custom_gradient
def stable_root(a: Any) -> Any:
    values, v = tf.linalg.eigh(a)
    roots = tf.sqrt(values)

    def gradient(g: Any) -> Any:
        return tf.matmul(v @ (tf.matmul(v, g @ v, transpose_a=True) / (roots[:, None] + roots)), v, transpose_b=True)

    return tf.matmul(v * roots, v, transpose_b=True), gradient


def cosines(x: Any) -> Any:
    return tf.matmul(tf.math.l2_normalize(x, -1), tf.math.l2_normalize(x[:64], -1), transpose_b=True)


def stable_sine(x: Any) -> Any:
    square = 1 - tf.square(cosines(x))
    return tf.where(edge := square <= 0, 0.0, tf.sqrt(tf.where(edge, 1.0, square)))


FORMS: dict[str, tuple[Loss, Loss]] = {
    "log of softmax": (lambda x: log(tf.nn.softmax(x)), tf.nn.log_softmax),
    "log-sum-exp": (lambda x: log(total(exp(x))), lambda x: tf.reduce_logsumexp(x, -1, keepdims=True)),
    "mixture": (
        lambda x: log(total(tf.nn.softmax(x) * exp(-tf.square(x)))),
        lambda x: tf.reduce_logsumexp(tf.nn.log_softmax(x) - tf.square(x), -1, keepdims=True),
    ),
    "softmax": (lambda x: (e := exp(x)) / total(e), tf.nn.softmax),
    "sigmoid": (lambda x: 1 / (1 + exp(-x)), tf.sigmoid),
    "log-cosh": (lambda x: log(tf.cosh(x)), lambda x: x + tf.nn.softplus(-2 * x) - np.log(2)),
    "running sum": (lambda x: log(tf.cumsum(exp(x), -1)), lambda x: tf.math.cumulative_logsumexp(x, -1)),
    "sin(x) / x": (lambda x: tf.sin(x) / x, stable_sinc),
    "exponential map": (lambda v: tf.tanh(t := tf.norm(v, axis=-1, keepdims=True)) * v / t, stable_map),
    "matrix root": (matrix_root, lambda x: stable_root(covariance(x))),
    "sine of a cosine": (lambda x: tf.sqrt(1 - tf.square(cosines(x))), stable_sine),
    "deviation": (lambda x: tf.sqrt(mean(x * x) - mean(x) ** 2), lambda x: tf.sqrt(mean(tf.square(x - mean(x))))),
}


def make_step(decorate: Callable[..., Any], loss: Loss, shape: list[int]) -> Callable[[], object]:
    x = tf.Variable(tf.random.stateless_normal(shape, [1, 0]))
    gradient, weights = tf.Variable(x), tf.random.stateless_normal(loss(x).shape, [2, 0])

    @decorate
    def step() -> Any:
        with tf.GradientTape() as tape:
            value = tf.reduce_sum(loss(tf.identity(x)) * weights)
        gradient.assign(tape.gradient(value, x))
        return value

    return lambda: step().numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--xla", action="store_true", help="compile both forms")
    parser.add_argument("--rounds", type=int, default=21)
    arguments, shape = parser.parse_args(), [2048, 128]
    print(f"{'formula':18}{'by hand':>11}  graphfix over by hand; over the textbook form under tf.function")
    for name, (textbook, stable) in FORMS.items():
        forms = {"hand": (tf.function, stable), "graphfix": (graphfix.optimize, textbook)}
        forms["stock"] = tf.function, textbook
        options = {"jit_compile": arguments.xla, "autograph": False}
        steps = {key: make_step(decorate(**options), loss, shape) for key, (decorate, loss) in forms.items()}
        timings = interleaved(steps, arguments.rounds)
        ratios = "; ".join(str(timings["graphfix"].over(timings[other])) for other in ("hand", "stock"))
        print(f"{name:18}{timings['hand'].median * 1e3:8.2f} ms  {ratios}")
