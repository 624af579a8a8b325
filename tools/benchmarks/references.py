"""Dense Adam on the headline workload, and the controls that show how much of a distance from it is rounding."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

import graphfix
from benchmarks.headline import RATE, Run, Workload, loss_of, with_keras


def dense_adam(workload: Workload, count: int) -> tuple[Run, Callable[[], np.ndarray]]:
    """The reference, which is the same optimizer given the dense gradient, and the table of a follower.

    The follower is graphfix on the reference's gradients, so the model cannot amplify a difference between the two.
    """
    leader, follower = workload.layer(), workload.layer()
    dense, sparse = (keras.optimizers.Adam(RATE, clipnorm=workload.clipnorm) for _ in range(2))

    @tf.function
    def lead(ids: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            rows = leader(ids)
            loss = loss_of(rows, targets)
        slopes, gradient = tape.gradient(loss, [rows, leader.embeddings])
        dense.apply([tf.convert_to_tensor(gradient)], leader.trainable_variables)
        return loss, slopes

    @graphfix.optimize
    def follow(ids: tf.Tensor, slopes: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(follower(ids) * slopes)
        sparse.apply(tape.gradient(loss, follower.trainable_variables), follower.trainable_variables)

    def train(ids: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        loss, slopes = lead(ids, targets)
        follow(ids, slopes)
        return loss

    return Run(train, leader.embeddings.numpy, workload.tensors(count)), follower.embeddings.numpy


def in_float64(workload: Workload, count: int) -> Run:
    """The reference with no rounding to speak of in its tables. Its scalars stay as float32 has them."""
    table = tf.Variable(np.float64(workload.start()))
    m, v = (tf.Variable(tf.zeros_like(table)) for _ in range(2))
    rate_1, rate_2, epsilon = (float(np.float32(x)) for x in (1 - 0.9, 1 - 0.999, 1e-7))
    steps = tf.Variable(0.0)

    @tf.function(jit_compile=True)
    def update(ids: tf.Tensor, targets: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = loss_of(tf.gather(table, ids), targets)
        g = tf.convert_to_tensor(tape.gradient(loss, table))
        g = tf.clip_by_norm(g, workload.clipnorm) if workload.clipnorm else g
        m.assign_add((g - m) * rate_1)
        v.assign_add((g * g - v) * rate_2)
        table.assign_sub(m * rate / (tf.sqrt(v) + epsilon))
        return loss

    def train(ids: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        t = steps.assign_add(1.0)
        rate = RATE * tf.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        return update(ids, tf.cast(targets, tf.float64), tf.cast(rate, tf.float64))

    return Run(train, table.numpy, workload.tensors(count))


CONTROLS: dict[str, Callable[[Workload, int], Run]] = {
    "dense Adam, float64": in_float64,
    "dense Adam, XLA": lambda workload, count: with_keras(workload, count, tf.function(jit_compile=True), densify=True),
}
