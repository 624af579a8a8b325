"""Gives a result that was computed from logarithms the last digits of the user's own, where that one is sound."""

import numpy as np
import tensorflow as tf

from graphfix.passes.gradients.backward.promises import NONZERO, RESTATED


def with_digits_of(old: tf.Tensor, new: tf.Tensor, keeps_digits: tf.Tensor | bool, is_log: bool) -> tf.Tensor:
    """A large logarithm has few digits after the point. A value of the user's that agrees that far has them all."""
    limits = np.finfo(new.dtype.as_numpy_dtype)
    noise = float(4 * limits.eps * np.log(limits.max))
    with tf.name_scope(f"{RESTATED}/{NONZERO}"):
        neutral = tf.constant(0 if is_log else 1, new.dtype)
        correction = old - new if is_log else old / new
        is_better = keeps_digits & (tf.abs(correction - neutral) < noise)
        correction = tf.stop_gradient(tf.where(is_better, correction, neutral))
    with tf.name_scope(RESTATED):
        return new + correction if is_log else new * correction
