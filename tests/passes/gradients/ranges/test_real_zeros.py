"""A convention is for a real zero. A number that only underflowed gets its true result, or stays as loud as it was."""

import numpy as np
import pytest
import tensorflow as tf
from gradient_cases import (
    Case,
    assert_true_or_loud,
    check,
    conventions,
    function,
    in_branch,
    log,
    norm,
    optimize,
    run,
    sqrt,
    square,
    total,
)

TINY = {tf.float16: 2e-5, tf.bfloat16: 1e-25, tf.float32: 1e-25, tf.float64: 1e-170}  # their squares underflow


def twice(f):
    return lambda v: (f(v) + f(v + 0)) / 2


def in_loop(f):
    return lambda v: tf.while_loop(lambda i, _: i < 2, lambda i, s: (i + 1, s + total(f(v)) / 2), (0, total(0 * v)))[1]


LENGTHS = {
    "sqrt": norm,
    "pow": lambda v: total(v**2, 1) ** 0.5,
    "rms": lambda v: sqrt(2 * tf.reduce_mean(square(v), 1)),
    "einsum": lambda v: sqrt(tf.einsum("ij,ij->i", v, v)),
    "squared difference": lambda v: sqrt(total(tf.math.squared_difference(v, 0), 1)),
    "components": lambda v: sqrt(v[:, 0] * v[:, 0] + square(v[:, 1])),
    "weighted": lambda v: sqrt(total(tf.stop_gradient(0 * v + 1) * v * v, 1)),
    "squares in a call": lambda v: sqrt(function(lambda u: total(u * u, 1))(v)),
    "root in a call": lambda v: function(sqrt)(total(v * v, 1)),
    "called twice": twice(function(norm)),
    "compiled, called twice": twice(function(norm, jit_compile=True)),
    "branch": in_branch(norm),
    "loop": in_loop(norm),
}


@pytest.mark.parametrize("tape", ["inside", "outside"])
@pytest.mark.parametrize(
    "name, dtype", [*((name, tf.float32) for name in LENGTHS), *(("sqrt", t) for t in TINY if t != tf.float32)]
)
def test_a_norm_tells_its_origin_from_squares_that_underflow(name, dtype, tape):
    rows = [[3, 4], [0, 0], [3 * TINY[dtype], 4 * TINY[dtype]]]
    _, gradient, _ = run(Case(LENGTHS[name], rows, None), optimize, tape, dtype)
    np.testing.assert_allclose(gradient[:2], [[0.6, 0.8], [0, 0]], rtol=0.02)
    assert_true_or_loud(gradient[2], [0.6, 0.8])


@pytest.mark.parametrize("tape", ["inside", "outside"])
@pytest.mark.parametrize("name", ["pow", "rms", "einsum", "squared difference", "components", "called twice", "loop"])
def test_a_float16_norm_is_right_where_its_squares_are_out_of_range(name, tape):
    case = Case(LENGTHS[name], [[3e-5, 4e-5], [0, 0], [300, 400]], [[0.6, 0.8], [0, 0], [0.6, 0.8]], value=500)
    check(case, optimize, tape, tf.float16, rtol=5e-3)


@pytest.mark.parametrize("tape", ["inside", "outside"])
def test_a_float16_vector_whose_squares_underflow_has_its_direction(tape):
    case = Case(lambda v: v / norm(v), [[1.2e-4, 1.6e-4], [0, 0]], [[800, -600], [0, 0]], value=1.4)
    check(case, optimize, tape, tf.float16, rtol=2e-2)


@pytest.mark.parametrize("tape", ["inside", "outside"])
def test_an_angle_tells_its_origin_from_squares_that_underflow(tape):
    case = Case(lambda v: tf.atan2(v[:, 0], v[:, 1]), [[0, 0], [3e-25, 4e-25]], None)
    _, gradient, _ = run(case, optimize, tape)
    assert not gradient[0].any()
    assert_true_or_loud(gradient[1], [4 / 25e-25, -3 / 25e-25])


UNITS = {
    "l1": (lambda k: k / total(tf.abs(k), 1, True), 1),
    "l2": (lambda k: k / norm(k), 2),
    "tf.norm": (lambda k: k / tf.norm(k, axis=1, keepdims=True), 2),
    "rsqrt": (lambda k: k * tf.math.rsqrt(total(square(k), 1, True)), 2),
    "inverse": (lambda k: k * (1 / norm(k)), 2),
    "called": (function(lambda k: k / norm(k)), 2),
    "mixed": (lambda k: (mixed := k @ tf.eye(2)) / norm(mixed), 2),
}


@pytest.mark.parametrize("decorate", [optimize, conventions], ids=["all rules", "conventions"])
@pytest.mark.parametrize("name", UNITS)
def test_weights_that_underflow_have_a_direction_and_masked_ones_have_none(name, decorate):
    unit, order = UNITS[name]
    step = decorate(lambda d, mask: unit(mask * tf.exp(-d)))
    got = step(tf.constant([[200.0, 201.0], [200.0, 201.0]]), tf.constant([[1.0], [0.0]])).numpy()
    assert_true_or_loud(got[0], np.exp([0, -1]) / np.linalg.norm(np.exp([0, -1]), order))
    assert decorate is optimize or not got[1].any()


@pytest.mark.parametrize("tape", ["inside", "outside"])
@pytest.mark.parametrize("loss", [norm, lambda v: v / norm(v)], ids=["norm", "unit"])
def test_a_zero_row_that_a_sigmoid_gates_is_a_real_zero(loss, tape):
    gated = Case(lambda v, z: loss(v * tf.sigmoid(z)), [[0.0, 0.0]], [[0, 0]], ([[1.0, -200.0]],), 0)
    check(gated, optimize, tape)


@pytest.mark.parametrize("tape", ["inside", "outside"])
def test_a_root_of_an_exponential_has_slope_zero_only_where_that_is_the_nearest_float(tape):
    _, gradient, _ = run(Case(lambda v: tf.exp(v) ** 0.01, [-1e9, -200.0], None), conventions, tape)
    assert gradient[0] == 0
    assert_true_or_loud(gradient[1], 0.01 * np.exp(-2))


Q = np.float32([1, 3])
SOFT_MAXIMA = {
    "logsumexp": lambda t: t * tf.reduce_logsumexp(Q / t),
    "by hand": lambda t: log(total(tf.exp(Q * (1 / t)))) * t,
    "scaled": lambda t: (2 * t) * tf.reduce_logsumexp(Q / t) / 2,
    "softplus": lambda t: t * log(1 + tf.exp(3 / t)),
    "power": lambda t: t * log(total(np.exp(Q) ** (1 / t))),
    "called": lambda t: t * function(tf.reduce_logsumexp)(Q / t),
    "quotient": lambda t: t * (3 / t),
}


@pytest.mark.parametrize("name", SOFT_MAXIMA)
def test_a_factor_that_stands_inside_its_term_is_no_weight(name):
    f = SOFT_MAXIMA[name]
    step = conventions(lambda t, count: [f(t), f(tf.cast(count, tf.float32)), f(tf.constant(0.0))])
    assert_true_or_loud(step(tf.constant(0.0), tf.constant(0)), 3)


def test_a_weight_and_an_entropy_still_drop_a_term_that_has_a_temperature():
    @conventions
    def step(w, t):
        p = tf.nn.softmax(Q / t)
        return w * log(p), p * log(p)

    np.testing.assert_array_equal(step(tf.constant([0.0, 1.0]), tf.constant(1e-3)), np.zeros([2, 2]))


def test_a_factor_that_vanishes_as_slowly_as_a_log_is_no_weight():
    assert_true_or_loud(conventions(lambda x: 1 / (1 + tf.abs(log(x))) * log(x))(tf.constant(0.0)), -1)


@pytest.mark.parametrize("tape", ["inside", "outside"])
def test_a_weight_that_underflows_drops_nothing(tape):
    inputs = ([-200.0, -200.0], [1.0, 0.0])
    _, gradient, _ = run(Case(lambda v, z, m: m * tf.sigmoid(z) * v**0.5, [0.0, 0.0], None, inputs), conventions, tape)
    assert not np.isfinite(gradient[0]) and gradient[1] == 0
    value = conventions(lambda z, m, x: m * tf.sigmoid(z) * log(x))(*map(tf.constant, inputs), tf.zeros(2)).numpy()
    assert not np.isfinite(value[0]) and value[1] == 0


def test_a_negative_number_that_underflows_has_no_entropy():
    entropy = conventions(lambda x, y: (p := x * y) * log(p))
    np.testing.assert_array_equal(entropy(tf.constant([-1e-30, 0]), tf.constant(1e-30)), [np.nan, 0])


def test_a_direction_that_has_a_limit_is_not_zero():
    @conventions
    def step(x, v):
        rays = [tf.stack([sqrt(x), sqrt(x)]), x * x * tf.ones(2)]
        unit = v / norm(v)
        return [ray / norm(ray) for ray in rays], total(unit * unit), total(v * v) / (norm(v) * norm(v))

    rays, length, cosine = step(tf.constant(0.0), tf.zeros(2))
    assert_true_or_loud(rays, 0.5**0.5)
    assert_true_or_loud([length, cosine[0]], 1)


@pytest.mark.parametrize("tape", ["inside", "outside"])
@pytest.mark.parametrize("length", [norm, tf.norm])
def test_the_norm_of_a_root_keeps_its_infinite_slope(length, tape):
    assert not np.isfinite(run(Case(lambda v: length(tf.sin(v**0.5)), [0.0], None), conventions, tape)[1]).any()


@pytest.mark.parametrize("place", ["call", "branch"])
def test_the_norm_of_a_root_in_another_function_keeps_its_infinite_slope(place):
    root = function(sqrt) if place == "call" else in_branch(sqrt)
    assert not np.isfinite(run(Case(lambda v: norm(root(v)), [0.0], None), conventions)[1]).any()


def test_the_tests_for_real_zeros_compile_and_convert():
    def model(v, w):
        kernel = w * tf.exp(-square(v))
        return kernel / tf.norm(kernel, axis=1, keepdims=True) + tf.exp(-square(norm(v))) + w * log(v)

    v, w = np.float32([[0, 0], [1, 1]]), np.float32([[0, 0], [3, 4]])
    expected = [[1, 1], np.array([0.6, 0.8]) + np.exp(-2)]
    np.testing.assert_allclose(conventions(model)(v, w), expected, rtol=1e-5)
    np.testing.assert_allclose(optimize(model, jit_compile=True)(v, w), expected, rtol=1e-5)
    step = conventions(model)
    converter = tf.lite.TFLiteConverter.from_concrete_functions([step.get_concrete_function(v, w)], step)
    lite = tf.lite.Interpreter(model_content=converter.convert())
    lite.allocate_tensors()
    for details, array in zip(lite.get_input_details(), (v, w)):
        lite.set_tensor(details["index"], array)
    lite.invoke()
    np.testing.assert_allclose(lite.get_tensor(lite.get_output_details()[0]["index"]), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "small", [lambda x: 1 - tf.sigmoid(x), lambda x: 1 - tf.tanh(x / 2), lambda x: tf.math.log(1 + tf.exp(-x))]
)
def test_a_vector_that_only_rounded_to_zero_has_its_direction_or_none(small):
    got = optimize(lambda x: (e := small(x)) / tf.norm(e))(tf.constant([120.0, 121.0])).numpy()
    assert np.isnan(got).all() or np.allclose(got, np.array([np.e, 1]) / np.hypot(np.e, 1))


@pytest.mark.parametrize("squash", [tf.sigmoid, tf.tanh, tf.math.erf])
def test_a_difference_lost_to_saturation_has_a_direction_and_equal_arguments_have_none(squash):
    @conventions
    def direction(a, b):
        gap = squash(a) - squash(b)
        return gap / norm(gap)

    found = direction(tf.constant([[31.0, 5.0], [31.0, 5.0]]), tf.constant([[30.0, 5.0], [31.0, 5.0]])).numpy()
    assert_true_or_loud(found[0], [1, 0])
    np.testing.assert_array_equal(found[1], [0, 0])


def test_a_share_of_an_infinite_sum_is_no_masked_one():
    shares = optimize(lambda x, w: w * (e := tf.exp(x)) * (1 / total(e)))
    found = shares(tf.constant([0.0, 1.0, np.inf]), tf.constant([2.0, 2.0, 2.0])).numpy()
    np.testing.assert_array_equal(found[:2], [0, 0])
    assert_true_or_loud(found[2], 2)


def test_a_log_keeps_its_slope_at_an_infinite_exponent():
    case = Case(lambda x: log(tf.exp(x) / (1 + tf.exp(2 * x))), [-np.inf, np.inf, 200.0], None)
    _, gradient, _ = run(case, optimize, "inside")
    assert_true_or_loud(gradient, [1, -1, -1])


def test_a_share_that_rounds_to_one_leaves_a_complement_with_a_direction():
    @conventions
    def direction(x):
        rest = 1 - tf.exp(x) / (1 + tf.exp(x))
        return rest / norm(rest)

    assert_true_or_loud(direction(tf.constant([[30.0, 30.0]])).numpy(), [[0.5**0.5, 0.5**0.5]])


@pytest.mark.parametrize("product", [lambda p: tf.reduce_prod(p, 1), lambda p: tf.math.cumprod(p, 1)[:, -1]])
def test_a_long_product_is_a_real_zero_only_if_a_factor_is(product):
    direction = conventions(lambda p: (v := product(p)) / norm(v))
    factors = np.full([2, 5, 2], 1e-10, np.float32)
    factors[1, 3] = 0
    found = direction(tf.constant(factors)).numpy()
    assert_true_or_loud(found[0], [0.5**0.5, 0.5**0.5])
    np.testing.assert_array_equal(found[1], [0, 0])


def test_a_finite_product_over_an_infinite_norm_is_zero():
    direction = optimize(lambda x: (v := tf.math.cumprod(x, 1)) / sqrt(total(v * v, 1, True)))
    np.testing.assert_array_equal(direction(tf.constant([[1, 2, -np.inf]])), [[0, 0, np.nan]])
