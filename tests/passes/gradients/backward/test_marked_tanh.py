"""TensorFlow 2.22 wraps `tf.tanh` in a custom gradient in float64. mpmath gives every expected value."""

import numpy as np
import pytest
import tensorflow as tf
from judge.examples import graded, value_and_gradient, value_of, verdict
from support import op_types, remarks

import graphfix

optimize, function = graphfix.optimize(autograph=False), tf.function(autograph=False)
FAR, ZERO = [[30.0, -40, 0.5]], [[0.0, 0, 0], [0.3, -0.4, 0.5]]

LOST = {
    "log": ("log(1 - tanh(x) ** 2)", FAR),
    "two of one argument": ("log((1 + tanh(x)) * (1 - tanh(x)))", FAR),
    "used elsewhere too": ("y = tanh(x); log(1 + y) + sin(y)", FAR),
    "quotient": ("e = 1 - tanh(x + 70) ** 2; e / sum(e)", FAR),
    "exponential map": ("t = norm(x); tanh(t) * x / t", ZERO),
    "matrix": ("s, a = eigh(x @ transpose(x)); (a * tanh(s)) @ transpose(a)", np.eye(3).tolist()),
}


@pytest.mark.parametrize("tape", ["outside", "training"])
@pytest.mark.parametrize("name", LOST)
def test_tensorflow_loses_it_and_graphfix_does_not(name, tape):
    assert graded(*LOST[name], function, tape, tf.float64)[0] != "right"
    outcome, step = graded(*LOST[name], optimize, tape, tf.float64)
    assert outcome == "right" and remarks(step) == remarks(step, outcome="repaired")


@pytest.mark.parametrize("place", ["call", "branch"])
def test_a_gradient_in_a_backward_function(place):
    text, x = LOST["log"][0], tf.constant(FAR, tf.float64)

    def loss(x):
        if place == "call":
            return function(lambda x: value_of(text, x))(x)
        return tf.cond(x[0, 0] > 0, lambda: value_of(text, x), lambda: x)

    assert verdict(text, x, *optimize(lambda x: value_and_gradient(loss, x))(x)) == "right"


def test_a_tanh_in_no_hazard_keeps_its_slope_and_its_ops():
    def step(x):
        return value_and_gradient(lambda x: tf.math.log(2 + tf.tanh(x)) + tf.tanh(x) / (x - 3), x)

    stock, repaired, x = function(step), optimize(step), tf.constant(25.0, tf.float64)
    np.testing.assert_array_equal(repaired(x), stock(x))
    own, plain = (op_types(each.get_concrete_function(x)) for each in (repaired, stock))
    assert own.count("IdentityN") == plain.count("IdentityN")


def test_a_straight_through_tanh_keeps_the_gradient_that_the_user_gave_it():
    @tf.custom_gradient
    def straight(x):
        return tf.raw_ops.Tanh(x=x), lambda gradient: gradient

    step = optimize(lambda x: value_and_gradient(lambda x: tf.math.log(1 + straight(x)), x))
    np.testing.assert_allclose(step(tf.constant(1.0, tf.float64))[1], 1 / (1 + np.tanh(1)))


def test_in_a_file_it_is_repaired_or_warned_of(tmp_path):
    model = tf.Module()
    model.loss = tf.function(lambda x: tf.math.log(1 + tf.tanh(x)), [tf.TensorSpec([], tf.float64)], autograph=False)
    is_marked = "IdentityN" in op_types(model.loss.get_concrete_function())
    tf.saved_model.save(model, tmp_path / "plain")
    report = graphfix.rewrite_saved_model(tmp_path / "plain", tmp_path / "repaired")
    assert {remark.rule for remark in report.remarks} == {"hidden-tanh" if is_marked else "stable-log"}
    got = value_and_gradient(tf.saved_model.load(tmp_path / "repaired").loss, tf.constant(1.0, tf.float64))
    np.testing.assert_allclose(got, [np.log1p(np.tanh(1)), 1 - np.tanh(1)])
