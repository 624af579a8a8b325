"""Layers with the same repair share one derivation of its gradients, and others do not."""

import numpy as np
import tensorflow as tf

import graphfix
from graphfix.passes.gradients.backward.new_form import Derivation

X = np.array([[300, -2, 0.5], [-200, 1, 95]])


def derivatives(softplus, rates, x):
    """Of the first and the second order. Each layer has its rate, and is scaled by a number of its own."""
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = x
            for depth, rate in enumerate(rates):
                y = softplus(rate, y - depth - 0.5) * (0.5 + depth)
        slope = inner.gradient(y, x)
        loss = tf.reduce_sum(tf.square(slope) + y)
    return slope, outer.gradient(loss, x)


def derivations(monkeypatch, rates):
    """How many a step needs, once its results are seen to be right. It never uses its loss."""
    monkeypatch.undo()
    made, start = [], Derivation.__init__
    monkeypatch.setattr(Derivation, "__init__", lambda self, form: made.append(start(self, form)))
    kept = [tf.Variable(X, dtype=tf.float32) for _ in range(2)]

    @graphfix.optimize
    def step(x):
        for variable, found in zip(kept, derivatives(lambda k, y: tf.math.log(1 + tf.exp(k * y)), rates, x)):
            variable.assign(found)

    step(tf.constant(X, tf.float32))
    expected = derivatives(lambda k, y: tf.nn.softplus(k * y), rates, tf.constant(X))
    np.testing.assert_allclose(kept, expected, rtol=1e-4, atol=1e-30)
    return len(made)


def test_more_layers_of_a_kind_need_no_more_derivations(monkeypatch):
    assert derivations(monkeypatch, [2] * 5) == derivations(monkeypatch, [2] * 3)


def test_layers_that_differ_in_a_constant_share_none(monkeypatch):
    assert derivations(monkeypatch, [2, 3, 4, 5]) == 4
