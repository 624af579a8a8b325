"""A convention for a slope must not give a wrong second derivative."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from gradient_cases import (
    Case,
    assert_true_or_loud,
    conventions,
    function,
    log,
    norm,
    run,
    slope,
    square,
    total,
)


def with_tapes_inside(count, f, order=2):
    for taken in range(order + 1):
        f = conventions(f) if taken == count else f
        if taken < order:
            f = lambda v, inner=f: slope(inner, v)  # noqa: E731
    return f


SMOOTH = {
    "Gaussian": (lambda v: tf.exp(-square(norm(v)) / 2), -1),
    "Matern": (lambda v: (1 + (r := norm(v))) * tf.exp(-r), -1),
    "Matern, by pow": (lambda v: (1 + (r := total(v * v) ** 0.5)) * tf.exp(-r), -1),
    "Matern, called": (lambda v: (1 + (r := function(norm)(v))) * tf.exp(-r), -1),
    "sum": (lambda v: (r := norm(v)) + tf.exp(-r), 1),
    "two norms": (lambda v: norm(v) * norm(v), 2),
    "norm of a square": (lambda v: norm(v * v), 2),
    "norm of a versine": (lambda v: norm(1 - tf.cos(v)), 1),
}


@pytest.mark.parametrize("tapes_inside", [0, 1, 2])
@pytest.mark.parametrize("name", SMOOTH)
def test_a_formula_that_is_smooth_at_the_origin_does_not_get_curvature_zero(name, tapes_inside):
    f, curvature = SMOOTH[name]
    assert with_tapes_inside(min(tapes_inside, 1), f, order=1)(tf.zeros(1)) == 0
    assert_true_or_loud(with_tapes_inside(tapes_inside, f)(tf.zeros(1)), curvature)


def test_a_kernel_outside_the_function_does_not_get_curvature_zero():
    distance = conventions(norm)
    first = functools.partial(slope, lambda v: tf.exp(-square(distance(v)) / 2))
    assert first(tf.zeros(1)) == 0
    assert_true_or_loud(slope(first, tf.zeros(1)), -1)


@pytest.mark.parametrize("tapes_inside", [1, 2])
def test_the_force_at_a_masked_distance_has_no_curvature(tapes_inside):
    def energy(v):
        return tf.where([[True], [False]], tf.exp(-norm(v)), 0)

    np.testing.assert_allclose(
        with_tapes_inside(tapes_inside, energy)(tf.constant([[1.0], [0]])), [[1 / np.e], [0]], 1e-5
    )


def test_a_force_at_the_origin_does_not_vary_with_a_parameter():
    step = conventions(lambda k, v: slope(lambda k: slope(lambda v: tf.exp(-k * norm(v)), v), k))
    assert step(tf.constant(2.0), tf.constant([[0.0], [1.0]])).numpy() == pytest.approx(np.exp(-2))


@pytest.mark.parametrize("tapes_inside", [0, 1, 2])
@pytest.mark.parametrize("first", [0, 1], ids=["by the weight first", "by the term first"])
@pytest.mark.parametrize(
    "term, slope_at_one",
    [(log, 1), (lambda x: x**0.5, 0.5), (lambda x: total(x[:, None] ** 0.5, 1), 0.5)],
    ids=["log", "root", "sum"],
)
def test_a_weight_of_zero_does_not_hide_an_infinite_mixed_derivative(term, slope_at_one, first, tapes_inside):
    def by(index, f):
        return lambda *xs: slope(lambda x: f(*xs[:index], x, *xs[index + 1 :]), xs[index])

    f = lambda w, x: w * term(x)  # noqa: E731
    for taken, index in enumerate([first, 1 - first, None]):
        f = conventions(f) if taken == tapes_inside else f
        f = f if index is None else by(index, f)
    mixed = f(tf.zeros(2), tf.constant([0.0, 1.0])).numpy()
    assert not np.isfinite(mixed[0]) and mixed[1] == slope_at_one


def test_a_mask_still_hides_the_mixed_derivative_by_a_weight():
    step = conventions(lambda w, x: tf.where([False, False, True], w * log(x), 0))
    mixed = slope(lambda x: slope(lambda w: step(w, x), tf.zeros(3)), tf.constant([0.0, 1.0, 1.0]))
    assert mixed.numpy().tolist() == [0, 0, 1]


def test_a_weight_is_none_in_its_second_product_with_the_same_pole():
    assert np.isnan(run(Case(lambda w, x: w * (w * (1 / x)), [0.0], None, ([0.0],)), conventions)[1])


def test_a_factor_that_vanishes_with_a_pole_is_no_weight_at_second_order():
    def loss(x, w):
        length = tf.norm(x)
        return tf.tanh(length) * x / length * tf.where([True, False], x, w)

    mixed = conventions(lambda x, w: slope(lambda w: slope(lambda x: loss(x, w), x), w))
    assert_true_or_loud(mixed(tf.zeros(2), tf.zeros(2))[1], 1)


@pytest.mark.parametrize("tapes_inside", [0, 1, 2])
def test_an_entropy_has_no_finite_curvature_where_its_slope_is_infinite(tapes_inside):
    curvature = with_tapes_inside(tapes_inside, lambda p: p * log(p))(tf.constant([0.0, 0.5])).numpy()
    assert not np.isfinite(curvature[0]) and curvature[1] == 2
