"""For tests of one formula in x, written by hand, at one point."""

import numpy as np
import tensorflow as tf

from . import on_tensors
from .formula import Formula, loss_weights
from .rounding import PRECISIONS
from .truth import Point
from .verdict import grade


def value_of(text, x, w=None):
    return Formula(text).evaluate(on_tensors.names(x.dtype) | {"x": x, "w": w})


def value_and_gradient(function, x):
    """The function's value, and the gradient of the loss that the judge makes of it."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = function(x)
        loss = tf.reduce_sum(value * loss_weights(value.shape).astype(x.dtype.as_numpy_dtype))
    return value, tf.convert_to_tensor(tape.gradient(loss, x))


def run(text, x, decorate, tape):
    """The value, the gradient and the decorated function. `tape` is "outside", "returned" or "training"."""
    kept = tf.Variable(x)

    def forward(x):
        return value_of(text, x)

    def train(x):
        value, gradient = value_and_gradient(forward, x)
        kept.assign(gradient)
        return value

    if tape == "outside":
        step = decorate(forward)
        return *value_and_gradient(step, x), step
    if tape == "returned":
        step = decorate(lambda x: value_and_gradient(forward, x))
        return *step(x), step
    step = decorate(train)
    return step(x), tf.identity(kept), step


def verdict(text, x, value, gradient):
    """`right`, `loud` or `wrong`, by mpmath."""
    x64, *results = (tensor.numpy().astype(np.float64) for tensor in (x, value, gradient))
    point = Point(Formula(text), PRECISIONS[x.dtype.name], 1, x64, np.zeros([0]))
    return grade(point, np.concatenate([np.ravel(result) for result in results]))


def graded(text, point, decorate, tape, dtype=tf.float32):
    """The verdict, and the decorated function."""
    x = tf.constant(point, dtype)
    value, gradient, step = run(text, x, decorate, tape)
    return verdict(text, x, value, gradient), step
