"""A watched variable that gets no gradient is named, with the op that cut it off."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import line_of, remarks

import graphfix


def warnings_of(forward, make=tf.Variable, **options):
    used, other = make([1.0, 2.0], name="used"), make([3.0, 4.0], name="other")

    @graphfix.optimize(autograph=False, **options)
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(used * forward(other))
        return tape.gradient(loss, {"a": used, "b": other})

    step()
    return remarks(step, "no-gradient", "warning")


@pytest.mark.parametrize(
    ("op", "cut"),
    [
        ("StopGradient", tf.stop_gradient),
        ("Round", tf.round),
        ("Floor", tf.floor),
        ("Round", tf.function(lambda x: tf.round(x) * 2)),
        ("Round", lambda x: tf.cond(tf.random.uniform([]) > 0, lambda: tf.round(x), lambda: tf.ones(2))),
        ("ArgMax", lambda x: tf.one_hot(tf.argmax(x), 2)),
        ("Greater", lambda x: tf.cast(x > 0, tf.float32)),
        ("PyFunc", lambda x: tf.numpy_function(np.sort, [x], tf.float32)),
    ],
)
def test_names_the_op_that_cuts(op, cut):
    (remark,) = warnings_of(lambda w: tf.exp(cut(w * 2)))
    assert "`other`" in remark.message and f"{op} cuts" in remark.message
    assert remark.before["nodes"][0]["op"] == op


@pytest.mark.parametrize("make", [tf.Variable, keras.Variable])
def test_points_at_the_line_of_the_cut(make):
    def forward(w):
        hard = tf.round(w)
        return hard * 2

    assert [remark.line for remark in warnings_of(forward, make)] == [line_of(forward, "tf.round")]


def test_an_unused_variable():
    assert "does not depend" in warnings_of(lambda w: 1.0)[0].message


def test_work_done_outside_the_tape():
    weight = tf.Variable(1.0)

    @graphfix.optimize
    def step():
        doubled = weight * 2
        with tf.GradientTape() as tape:
            loss = doubled * 3
        return tape.gradient(loss, weight)

    assert step() is None
    assert "did not record" in remarks(step, "no-gradient")[0].message


def test_a_straight_through_estimator_and_a_disabled_rule_are_quiet():
    assert not warnings_of(lambda w: w + tf.stop_gradient(tf.round(w) - w))
    assert not warnings_of(tf.round, disable=["no-gradient"])
