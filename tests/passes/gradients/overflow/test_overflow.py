"""Logs and quotients of numbers that leave the range of floats."""

import numpy as np
import tensorflow as tf
from support import line_of, remarks

import graphfix

optimize, function = graphfix.optimize(autograph=False), tf.function(autograph=False)


def test_a_tanh_with_a_custom_gradient_gets_advice_that_works():
    @tf.custom_gradient
    def own(x):
        return tf.raw_ops.Tanh(x=x), lambda gradient: gradient / tf.cosh(x) ** 2

    x = tf.constant(-30.0, tf.float64)
    for formula, warns in [
        (lambda x: tf.math.log(1 + own(x)), True),
        (lambda x: (1 + own(x)) / (1 + own(x) + tf.exp(2 * x)), True),
        (lambda x: tf.math.log(2 + own(x)), False),
    ]:
        step = optimize(formula)
        assert step(x) == function(formula)(x)  # what stock loses here is left as it is
        assert remarks(step, "hidden-tanh", "warning") if warns else not remarks(step)
    plain = optimize(lambda x: tf.math.log(1 + tf.raw_ops.Tanh(x=x)))
    np.testing.assert_allclose(plain(x), np.log(2) - 60)


def test_a_weight_of_zero_keeps_its_gradient_and_hides_an_overflow():
    @optimize
    def slopes(w, x):
        return tf.gradients(tf.math.log(tf.reduce_sum(w * tf.exp(x))), [w, x])

    by_weight, by_exponent = slopes(tf.constant([0.0, 2, 0]), tf.constant([201.0, 200, 400]))
    np.testing.assert_allclose(by_weight, [np.e / 2, 0.5, np.inf], rtol=1e-4)
    np.testing.assert_allclose(by_exponent, [0, 1, 0], atol=1e-6)


def test_a_large_matrix_product_is_right_or_not_finite():
    scores = tf.constant([[200.0, 199, -50], [-200, -201, -203], [300, -100, -101]])
    picks = tf.constant([[1.0, 0], [1, 1], [0, 1]])
    logs = graphfix.optimize(lambda x: tf.math.log(tf.exp(x) @ picks), input_signature=[tf.TensorSpec([None, 3])])
    got = logs(scores).numpy()
    want = np.logaddexp(scores[:, :2], scores[:, 1:])
    np.testing.assert_allclose(got.flat[:5], want.flat[:5], rtol=1e-6)
    assert not np.isfinite(got[2, 1]) or np.isclose(got[2, 1], want[2, 1], rtol=1e-6)


def test_explain_names_the_cause():
    def loss(x):
        scores = tf.exp(x)
        return scores / tf.reduce_sum(scores)

    [remark] = graphfix.explain(tf.function(loss), tf.constant([100.0, 99])).remarks
    assert f":{line_of(loss, 'scores / ')}: The parts of this quotient or power can overflow" in remark.message
