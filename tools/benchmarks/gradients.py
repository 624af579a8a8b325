"""What the gradient repairs cost a training step: python tools/benchmark.py gradients

Each step trains a two-layer network under tf.function and under graphfix.optimize, on data where both are finite.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

import graphfix
from benchmarks.timing import interleaved

BATCH, WIDTH, OUTPUTS = 512, 512, 64

LOSSES: dict[str, Callable[[Any, Any], Any]] = {
    "no hazard": lambda out, y: tf.square(out - y),
    "distance": lambda out, y: tf.sqrt(tf.reduce_sum(tf.square(out - y), axis=1)),
    "unit vector": lambda out, y: -y * (out / tf.sqrt(tf.reduce_sum(out * out, axis=1, keepdims=True))),
    "masked exp": lambda out, y: tf.square(tf.where(out > 0, out, tf.exp(out) - 1) - y),
    "missing labels": lambda out, y: tf.where(tf.math.is_nan(y), 0.0, tf.square(out - y)),
    "log of softmax": lambda out, y: -y * tf.math.log(tf.nn.softmax(out)),
    "zero label": lambda out, y: -y * tf.math.log(tf.square(out + 3)),
}


def make_step(decorate: Callable[..., Any], loss: Callable[[Any, Any], Any]) -> Callable[[], object]:
    x, y = tf.random.stateless_normal([BATCH, WIDTH], [1, 0]), tf.random.stateless_uniform([BATCH, OUTPUTS], [2, 0])
    weights = [tf.Variable(tf.random.stateless_normal([WIDTH, size], [3, size]) / WIDTH) for size in (WIDTH, OUTPUTS)]

    @decorate
    def train(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            value = tf.reduce_mean(loss(tf.tanh(x @ weights[0]) @ weights[1], y))
        for weight, gradient in zip(weights, tape.gradient(value, weights)):
            weight.assign_sub(1e-4 * gradient)
        return value

    return lambda: train(x, y).numpy()


def main() -> None:
    print(f"{'loss':16}{'tf.function':>14}  graphfix over tf.function")
    for name, loss in LOSSES.items():
        steps = {"stock": make_step(tf.function, loss), "graphfix": make_step(graphfix.optimize, loss)}
        timings = interleaved(steps)
        print(f"{name:16}{timings['stock'].median * 1e3:11.2f} ms  {timings['graphfix'].over(timings['stock'])}")
