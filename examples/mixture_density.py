"""A mixture density network, written as in a textbook. tf.function loses it to NaN, and graphfix trains it.

The data follow a curve that folds back on itself, so that one input has up to three right outputs. A few targets are
outliers. Once the mixture is narrow, an outlier's density underflows to 0 under every component, and its log is -inf.
"""

import argparse
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from arguments import positive

import graphfix

COMPONENTS, BATCH = 5, 256


def batch(random: np.random.Generator, outliers: int) -> tuple[np.ndarray, np.ndarray]:
    y = random.uniform(0, 1, (BATCH, 1))
    x = y + 0.3 * np.sin(2 * np.pi * y) + random.uniform(-0.05, 0.05, y.shape)
    y[:outliers] += 30
    return x.astype(np.float32), y.astype(np.float32)


def make_step(decorate: Callable[..., Any]) -> Any:
    keras.utils.set_random_seed(0)
    layers = [keras.Input([1]), keras.layers.Dense(32, "tanh"), keras.layers.Dense(3 * COMPONENTS)]
    rate = keras.optimizers.schedules.InverseTimeDecay(0.02, decay_steps=25, decay_rate=1.0)  # or it would not settle
    network, optimizer = keras.Sequential(layers), keras.optimizers.Adam(rate, global_clipnorm=1.0)
    optimizer.build(network.trainable_variables)

    @decorate
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            logits, mean, log_sigma = tf.split(network(4 * x - 2), 3, axis=1)
            sigma = tf.exp(log_sigma)
            density = tf.exp(-tf.square(y - mean) / (2 * tf.square(sigma))) / (sigma * math.sqrt(2 * math.pi))
            loss = -tf.reduce_mean(tf.math.log(tf.reduce_sum(tf.nn.softmax(logits) * density, axis=1)))
        optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)
        return loss

    return step


def train(step: Any, steps: int) -> list[float]:
    """The loss at each step. Every fiftieth batch holds an outlier."""
    random = np.random.default_rng(0)
    return [float(step(*batch(random, outliers=index % 50 == 25))) for index in range(steps)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=500)
    steps = parser.parse_args().steps
    repaired = make_step(graphfix.optimize)
    losses = list(zip(train(make_step(tf.function), steps), train(repaired, steps)))
    print(f"{'step':>5}{'tf.function':>13}{'graphfix':>10}")
    for index in sorted({*range(0, steps, 50), steps - 1}):
        print(f"{index:5}{losses[index][0]:13.3f}{losses[index][1]:10.3f}")
    print(graphfix.report(repaired))


if __name__ == "__main__":
    main()
