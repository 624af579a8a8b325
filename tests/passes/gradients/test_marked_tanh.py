"""TensorFlow 2.22 wraps `tf.tanh` in a custom gradient in float64. mpmath gives every expected value."""

import numpy as np
import pytest
import tensorflow as tf
from formula_grammar import TF, Formula, exact, stepper, verdict
from support import op_types, remarks

import graphfix

optimize, function = graphfix.optimize(autograph=False), tf.function(autograph=False)
FAR, ZERO = [[30.0, -40, 0.5]], [[0.0, 0, 0], [0.3, -0.4, 0.5]]

LOST = {
    "log": Formula("log(1 - tanh(v) ** 2)", [FAR]),
    "two of one argument": Formula("log((1 + tanh(v)) * (1 - tanh(v)))", [FAR]),
    "used elsewhere too": Formula("y = tanh(v); log(1 + y) + sin(y)", [FAR]),
    "quotient": Formula("e = 1 - tanh(v + 70) ** 2; e / sum(e)", [FAR]),
    "exponential map": Formula("t = norm(v); tanh(t) * v / t", [ZERO]),
    "matrix": Formula("s, a = eigh(v @ transpose(v)); (a * tanh(s)) @ transpose(a)", [np.eye(3).tolist()], 70),
}


def judge(formula, decorate, tape):
    run, step = stepper(formula, decorate, tape, tf.float64)
    point = np.array(formula.points[0])
    return verdict(formula, run(point), exact(formula, point)), step


@pytest.mark.parametrize("tape", ["outside", "training"])
@pytest.mark.parametrize("name", LOST)
def test_tensorflow_loses_it_and_graphfix_does_not(name, tape):
    assert judge(LOST[name], function, tape)[0] != "right"
    outcome, step = judge(LOST[name], optimize, tape)
    assert outcome == "right" and remarks(step) == remarks(step, outcome="repaired")


def value_and_gradient(loss, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = loss(x)
    return value, tape.gradient(value, x)


@pytest.mark.parametrize("place", ["call", "branch"])
def test_a_gradient_in_a_backward_function(place):
    formula = LOST["log"]

    def loss(v):
        if place == "call":
            return function(lambda x: formula.loss(TF, x))(v)
        return tf.cond(v[0, 0] > 0, lambda: formula.loss(TF, v), lambda: v[0, 0])

    got = optimize(lambda v: value_and_gradient(loss, v))(tf.constant(FAR, tf.float64))
    assert verdict(formula, [x.numpy() for x in got], exact(formula, np.array(FAR))) == "right"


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
