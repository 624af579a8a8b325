"""Losses that hold a derivative, against the same model written with stable ops, run eagerly in float64."""

import math

import numpy as np
import pytest
import tensorflow as tf
from support import remarks

import graphfix

RNG = np.random.default_rng(0)
SHAPES = [(2, 4), (4, 4), (4, 1)]
WEIGHTS = [RNG.normal(size=shape) for shape in SHAPES]
NEAR = np.float32(RNG.normal(size=(5, 2)))
FAR = NEAR * np.float32([[1], [1], [1], [900], [0]])


def log_of_one_plus_exp(x):
    return tf.math.log(1 + tf.exp(x))


def sinc_series(square):
    return tf.math.polyval([tf.constant(1 / math.factorial(2 * n + 1), tf.float64) for n in range(20, -1, -1)], -square)


def radial(x):
    r = tf.norm(tf.tanh(x), axis=1, keepdims=True)
    return tf.sin(r) / r * (x + 1)


FORMULAS = {  # as people write it, and a stable form
    "softplus": (log_of_one_plus_exp, tf.nn.softplus),
    "swish": (lambda x: x * (tf.exp(x) / (1 + tf.exp(x))), lambda x: x * tf.sigmoid(x)),
    "log of a softmax": (
        lambda x: tf.math.log(tf.exp(x) / tf.reduce_sum(tf.exp(x), 1, keepdims=True)),
        tf.nn.log_softmax,
    ),
    "log of a tanh": (lambda x: tf.math.log(1 + tf.tanh(x)), lambda x: np.log(2) - tf.nn.softplus(-2 * x)),
    "radial basis": (radial, lambda x: sinc_series(tf.reduce_sum(tf.square(tf.tanh(x)), 1, keepdims=True)) * (x + 1)),
}


def network(activation, weights, x):
    for kernel in weights[:-1]:
        x = activation(x @ kernel)
    return x @ weights[-1]


def residual(model, x):
    """A loss on both the output and its slope."""
    with tf.GradientTape() as tape:
        tape.watch(x)
        u = model(x)
    return tf.reduce_mean(tf.square(tape.gradient(u, x) - 1)) + 1e-3 * tf.reduce_mean(tf.abs(u + 0.1))


def two_derivatives(model, x):
    """One tape is asked twice, for the slopes by space and by time."""
    space, time = x[:, :1], x[:, 1:]
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([space, time])
        u = model(tf.concat([space, time], 1))
    return tf.reduce_mean(tf.square(tape.gradient(u, time) + tf.tanh(u) * tape.gradient(u, space)))


def penalty(model, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        score = tf.reduce_sum(model(x))
    return tf.reduce_mean(tf.square(tf.norm(tape.gradient(score, x), axis=1) - 1))


def trained(decorate, loss, activation, dtype):
    """The loss and all gradients of a step that writes those to variables, as a training step does."""
    weights = [tf.Variable(w, dtype=dtype) for w in (np.float32(w).astype(dtype) for w in WEIGHTS)]
    kept = [tf.Variable(w) for w in weights]

    def train(x):
        with tf.GradientTape() as tape:
            value = loss(lambda x: network(activation, weights, x), x)
        for variable, gradient in zip(kept, tape.gradient(value, weights)):
            variable.assign(gradient)
        return value

    step = decorate(train)
    return lambda x: np.concatenate([[step(tf.constant(x, dtype))], *map(np.ravel, kept)])


@pytest.mark.parametrize(
    ("formula", "loss", "dtype", "options"),
    [
        *((name, residual, "float32", {}) for name in FORMULAS),
        ("softplus", two_derivatives, "float32", {}),
        ("softplus", penalty, "float32", {}),
        ("softplus", residual, "float32", {"jit_compile": True}),
        ("softplus", residual, "float32", {"input_signature": [tf.TensorSpec([None, 2])]}),
        ("log of a tanh", residual, "float64", {}),
    ],
)
def test_stock_fails_and_the_repair_is_right(formula, loss, dtype, options):
    written, stable = FORMULAS[formula]
    exact = trained(lambda train: train, loss, stable, "float64")
    step = trained(graphfix.optimize(autograph=False, **options), loss, written, dtype)
    for x in (FAR, NEAR):
        want = exact(x)
        np.testing.assert_allclose(step(x), want, rtol=1e-4, atol=1e-5 * np.abs(want[1:]).max())
    assert (
        options.get("jit_compile") or np.isnan(trained(tf.function(autograph=False), loss, written, dtype)(FAR)).any()
    )


def derivative(order, x):
    y = log_of_one_plus_exp(x)
    for _ in range(order):
        [y] = tf.gradients(y, x)
    return y


def test_gradients_without_a_tape_are_followed():
    step = graphfix.optimize(lambda x: derivative(2, x))
    np.testing.assert_allclose(step(tf.constant([0.0, 80, 200])), [0.25, np.exp(-80), 0], rtol=1e-5)


def test_a_third_derivative_is_declined():
    step, x = graphfix.optimize(lambda x: derivative(3, x)), np.float32([1, -2])
    s = 1 / (1 + np.exp(-x))
    np.testing.assert_allclose(step(x), s * (1 - s) * (1 - 2 * s), rtol=1e-5)
    assert "third derivative" in remarks(step, "stable-log", "declined")[0].message
