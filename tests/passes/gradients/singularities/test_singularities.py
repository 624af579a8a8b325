"""Formulas that are 0 / 0 at a point where they have a limit."""

import numpy as np
import pytest
import tensorflow as tf
from judge.examples import graded, run
from support import remarks

import graphfix

optimize, function = graphfix.optimize(autograph=False), tf.function(autograph=False)
ZERO = [[0.0, 0, 0], [0.3, -0.4, 0.5]]


def test_a_factor_on_both_sides_keeps_a_gradient_and_its_nan():
    one, x = optimize(lambda x: (f := tf.math.log1p(x)) / f), tf.constant([0.0, -2.0, np.nan])
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = one(x)
    np.testing.assert_array_equal(value, [1, np.nan, np.nan])
    assert tape.gradient(value, x)[0] == 0


@pytest.mark.parametrize(
    ("text", "slope"),
    [
        pytest.param("(x ** 3 / x) ** 0.5", 0, id="the tip of abs(x)"),
        pytest.param("norm(x * x / x)", 0, id="the tip of norm(x)"),
        pytest.param("(x * x / x) ** 0.5", np.inf, id="sqrt(x) is steep"),
    ],
)
def test_a_root_of_a_cancelled_quotient_has_the_slope_of_what_remains(text, slope):
    origin = tf.zeros([2], tf.float64)
    assert np.isnan(run(text, origin, function, "returned")[0]).all()
    value, gradient, _ = run(text, origin, optimize, "returned")
    np.testing.assert_array_equal(value, 0)
    np.testing.assert_array_equal(gradient, [slope, -slope])  # the loss gives its second element a negative weight


def test_a_series_needs_no_further_guard():
    step = graded("sin(x) / x", ZERO, optimize, "training")[1]
    assert [remark.rule for remark in remarks(step)] == ["removable-singularity"]


def test_a_power_keeps_its_value_where_the_base_is_not_positive():
    box_cox = optimize(lambda x, power: (x**power - 1) / power)
    np.testing.assert_allclose(box_cox(tf.constant([0.0, -3, 2]), tf.constant([2.0, 2, 0])), [-0.5, 4, np.log(2)], 1e-6)


def test_the_users_fallback_comes_first():
    guarded = optimize(lambda x: tf.where(tf.math.is_nan(y := tf.sin(x) / x), 7.0, y))
    assert guarded(tf.constant(0.0)) == 7
