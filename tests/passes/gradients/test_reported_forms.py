"""Formulas from public reports, against central differences of the same formula in NumPy's float64."""

import contextlib

import numpy as np
import pytest
import tensorflow as tf

import graphfix

RNG = np.random.default_rng(0)
SCORES = RNG.normal(size=(3, 4))
ALLOWED = np.array([[1, 1, 0, 1], [1, 0, 1, 0], [1, 1, 1, 1]], bool)
CLASSES = np.eye(4, dtype=np.float32)[[1, 0, 2]]
START, MOVES = np.float32([1, 0, 0]), np.float32([[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]])
TIMES = np.linspace(0, 1, 60, dtype=np.float32)[:, None]
GAPS, EYE = (TIMES - TIMES.T) ** 2, np.eye(60, dtype=np.float32)
CHANNELS = np.float32([[1, 2, -1], [-1, 0, -3]])
SCALE = np.float16(np.linspace(-100, 200, 8))


def mask(x):
    """Known only when the step runs."""
    return tf.logical_and(ALLOWED, x < 1e9)


def softmax(x):
    return np.exp(x) * ALLOWED / (np.exp(x) * ALLOWED).sum(1, keepdims=True)


def forward(x):
    alpha = tf.math.log(START) + x[0]
    for row in tf.unstack(x)[1:]:
        alpha = tf.reduce_logsumexp(alpha[:, None] + tf.math.log(MOVES), 0) + row
    return tf.reduce_logsumexp(alpha)


def exact_forward(x):
    alpha = START * np.exp(x[0])
    for row in x[1:]:
        alpha = alpha @ MOVES * np.exp(row)
    return np.log(alpha.sum())


def kernel(x, library):
    return library.exp(-x[0] * GAPS) + x[1] * EYE


def standardised(x):
    mean, variance = tf.nn.moments(x, [1], keepdims=True)
    return (x - mean) * tf.math.rsqrt(variance + 1e-3) * SCALE


CASES = {  # the formula, the same in NumPy, and the point
    "attention": (
        lambda x: tf.nn.softmax(x + (1 - tf.cast(mask(x), x.dtype)) * -np.inf) * [1, 2, 3, 4],
        lambda x: softmax(x) * [1, 2, 3, 4],
        SCORES,
    ),
    "cross-entropy": (
        lambda x: tf.nn.softmax_cross_entropy_with_logits(CLASSES, tf.where(mask(x), x, -np.inf)),
        lambda x: -np.log((softmax(x) * CLASSES).sum(1)),
        SCORES,
    ),
    "forward algorithm": (forward, exact_forward, SCORES.T),
    "generalized mean": (
        lambda p: tf.reduce_mean(tf.nn.relu(CHANNELS + 0 * tf.stop_gradient(p)) ** p, 1) ** (1 / p),
        lambda p: (np.maximum(CHANNELS, 0) ** p).mean(1) ** (1 / p),
        [3.0],
    ),
    "geometric mean": (
        lambda x: tf.reduce_prod(tf.stack([tf.nn.relu(part) for part in tf.unstack(x, axis=1)], 1) ** [0.3, 0.7], 1),
        lambda x: (np.maximum(x, 0) ** [0.3, 0.7]).prod(1),
        [[-0.5, -0.25], [0.5, -0.25], [1.0, 2.0]],
    ),
    "log of a determinant": (
        lambda x: tf.math.log(1 / tf.sqrt(6.3 * tf.abs(tf.linalg.det(kernel(x, tf))))),
        lambda x: -0.5 * (np.log(6.3) + np.linalg.slogdet(kernel(x, np))[1]),
        [1, 0.05],
    ),
    "root of a determinant": (
        lambda x: tf.linalg.det(kernel(x, tf)) ** (1 / 60),
        lambda x: np.exp(np.linalg.slogdet(kernel(x, np))[1] / 60),
        [1, 0.05],
    ),
    "instance norm": (
        standardised,
        lambda x: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-3) * SCALE,
        np.float16(400 * RNG.normal(size=(2, 8))),
    ),
    "RMS norm": (
        lambda x: x / tf.sqrt(tf.reduce_mean(x * x, 1, keepdims=True) + 1e-3) * SCALE,
        lambda x: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-3) * SCALE,
        np.float16(400 * RNG.normal(size=(2, 8))),
    ),
}


def results(decorate, formula, point, is_tape_inside):
    def differentiated(function, x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(function(x))
        return loss, tape.gradient(loss, x)

    step = decorate(lambda x: differentiated(formula, x)) if is_tape_inside else None
    found = step(point) if step else differentiated(decorate(formula), point)
    return np.concatenate([np.ravel(part) for part in found])


@pytest.mark.parametrize("place", ["inside", "outside", "xla"])
@pytest.mark.parametrize("name", CASES)
def test_stock_fails_and_the_repair_is_right(name, place):
    formula, exact, point = CASES[name]
    if place == "xla" and "determinant" in name:
        pytest.skip("XLA has no determinant")
    point = np.asarray(point, np.float16 if "norm" in name else np.float32)
    nudges, x = 1e-6 * np.eye(point.size).reshape(-1, *point.shape), np.float64(point)
    want = np.array([np.sum(exact(x)), *(np.sum(exact(x + h) - exact(x - h)) / 2e-6 for h in nudges)])
    share = 2e-2 if "norm" in name else 1e-3

    def is_right(decorator):
        decorate = decorator(autograph=False, jit_compile=place == "xla")
        got = results(decorate, formula, tf.constant(point), place != "outside")
        return np.allclose(got, want, rtol=share, atol=share * np.abs(want[1:]).max())

    assert is_right(graphfix.optimize)
    assert place == "xla" or not is_right(tf.function)


def test_multiscale_similarity_has_a_finite_gradient():
    image = tf.random.stateless_uniform([1, 24, 24, 1], [0, 1])

    def similarity(x):
        return tf.image.ssim_multiscale(x, 1 - image, 1.0, power_factors=(0.4, 0.6), filter_size=5)

    assert np.isnan(results(tf.function, similarity, image, True)).any()
    np.testing.assert_array_equal(results(graphfix.optimize, similarity, image, True), 0)


def test_an_impossible_sequence_stays_loud():
    def never(x):
        return forward(x + tf.math.log([[0.0, 1, 1], [1, 1, 1], [1, 1, 1], [1, 1, 1]]))

    assert not np.isfinite(results(graphfix.optimize, never, tf.constant(SCORES.T, tf.float32), True)[:2]).any()


@pytest.mark.parametrize("smallest", [1e-9, 0.0])
def test_the_slope_of_a_log_determinant_keeps_a_small_singular_value(smallest):
    @graphfix.optimize
    def slopes(diagonal):
        with tf.GradientTape() as tape:
            tape.watch(diagonal)
            value = tf.math.log(tf.linalg.det(tf.linalg.diag(diagonal)))
        return tape.gradient(value, diagonal)

    diagonal = np.float32([*[0.01] * 30, smallest])
    if smallest:
        np.testing.assert_allclose(slopes(diagonal), 1 / diagonal, rtol=1e-5)
    else:
        with contextlib.suppress(tf.errors.InvalidArgumentError):  # older releases cannot invert it
            assert not np.isfinite(slopes(diagonal)[-1])
