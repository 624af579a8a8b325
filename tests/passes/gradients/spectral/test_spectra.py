"""Functions of a matrix where its spectrum repeats, vanishes or is far from 1. mpmath gives every expected value."""

import mpmath
import numpy as np
import pytest
import tensorflow as tf
from support import op_types, remarks

import graphfix

optimize, function = graphfix.optimize(autograph=False), tf.function(autograph=False)
EXACT = np.frompyfunc(mpmath.mpf, 1, 1)

# Each function of the spectrum, in TensorFlow and in mpmath.
WEIGHTS = {
    "root": (tf.sqrt, mpmath.sqrt),
    "log": (tf.math.log, mpmath.log),
    "one": (tf.ones_like, lambda s: 1),
    "exp": (lambda s: tf.exp(-s), lambda s: mpmath.exp(-s)),
    "bell": (lambda s: tf.exp(-s * s), lambda s: mpmath.exp(-s * s)),
    "quartic": (lambda s: s**4, lambda s: s**4),
    "relu": (tf.nn.relu, lambda s: max(s, 0)),
    "soft": (lambda s: tf.nn.relu(s - 0.5), lambda s: max(s - 0.5, 0)),
    "hard": (lambda s: tf.where(s > 0.5, s, 0), lambda s: s * (s > 0.5)),
    "clip": (lambda s: tf.minimum(s, 1.5), lambda s: min(s, 1.5)),
    "ridge": (lambda s: s / (s * s + 0.25), lambda s: s / (s * s + 0.25)),
    "tanh": (lambda s: tf.tanh(s * 1), mpmath.tanh),
    "power": (lambda s: 2.0**s + s**1.25, lambda s: 2**s + s**1.25),
}


def formula(form, f):
    """`form` names the two copies of the vectors: e for those of eigh, u and v for those of svd."""

    def matrix(a):
        if form == "ee":
            s, e = tf.linalg.eigh((a + tf.linalg.matrix_transpose(a)) / 2)
            vectors = {"e": e}
        else:
            s, u, v = tf.linalg.svd(a)
            vectors = {"u": u, "v": v}
        return tf.matmul(vectors[form[0]] * f(s)[..., None, :], vectors[form[1]], transpose_b=True)

    return matrix


def exact_matrix(form, f, a):
    a = mpmath.matrix(a.tolist())
    if form == "ee":
        s, e = mpmath.eigsy((a + a.T) / 2)
        vectors = {"e": e}
    else:
        u, s, v = mpmath.svd_r(a)
        vectors = {"u": u, "v": v.T}
    return np.array((vectors[form[0]] * mpmath.diag([f(x) for x in s]) * vectors[form[1]].T).tolist(), object)


def noise(seed, shape):
    return np.float32(np.random.default_rng(seed).normal(size=shape)).astype(float)


def truth(form, f, a):
    """The matrix; and for a sum of its elements, the slope along one direction and that slope's along another."""
    with mpmath.workdps(60):
        step = mpmath.mpf(10) ** -15 * (np.abs(a).max() or 1)
        first, second = (EXACT(noise(seed, a.shape)) * step for seed in (1, 2))
        corners = [exact_matrix(form, f, EXACT(a) + first * i + second * j) for i in (1, -1) for j in (1, -1)]
        both, one, other, neither = (np.sum(corner * EXACT(noise(0, corner.shape))) for corner in corners)
        slope, curvature = (both + one - other - neither) / (4 * step), (both - one - other + neither) / (4 * step**2)
        return np.float64(sum(corners) / 4), float(slope), float(curvature)


def derivatives(step, a):
    """What `truth` gives, with the last two still to be multiplied by their directions."""
    with tf.GradientTape() as outer:
        outer.watch(a)
        with tf.GradientTape() as inner:
            inner.watch(a)
            value = step(a)
            loss = tf.reduce_sum(value * noise(0, value.shape[-2:]))
        gradient = inner.gradient(loss, a)
        slope = tf.reduce_sum(gradient * noise(1, a.shape[-2:]))
    return [np.float64(x) for x in (value, gradient, outer.gradient(slope, a))]


def matrices(form, shape, spectra):
    """Each spectrum on the diagonal, where it repeats exactly, and turned, where it repeats up to rounding."""
    size = min(shape)
    left, right = (np.linalg.qr(noise(3 + i * (form != "ee"), [n, n]))[0][:, :size] for i, n in enumerate(shape))
    plain = [np.eye(shape[0], size) * spectrum @ np.eye(size, shape[1]) for spectrum in spectra]
    return np.array(plain + [left * spectrum @ right.T for spectrum in spectra])


APART, REPEATED, CLOSE, ALL = [2.25, 1.25, 0.75], [2, 2, 0.75], [2, 1.0001, 1], [1, 1, 1]
PADDED, ONE_ZERO, ZEROS = [2, 0, 0], [2, 2, 0], [0, 0, 0]
FULL, DEFICIENT = [APART, REPEATED, CLOSE, ALL], [APART, REPEATED, PADDED, ONE_ZERO, ZEROS]
SCALED = [np.multiply(spectrum, scale) for spectrum in (APART, REPEATED) for scale in (1e-12, 1e-5, 1e12)]
TOLERANCES = {tf.float32: (1e-5, 3e-4, 3e-3), tf.float64: (1e-12, 1e-8, 1e-5)}  # for each order of derivative
CASES = [
    ("ee", "root", (3, 3), FULL + SCALED),
    ("ee", "exp", (3, 3), DEFICIENT + SCALED[:2]),
    ("ee", "quartic", (3, 3), [[1, 1, -1], [1, 0, 0]]),
    ("ee", "power", (3, 3), FULL),
    ("uv", "soft", (3, 3), [*DEFICIENT, [2, 0.25, 0.25]]),
    ("uv", "relu", (3, 3), DEFICIENT),
    ("vu", "hard", (3, 3), DEFICIENT),
    ("uv", "clip", (5, 3), DEFICIENT),
    ("uv", "one", (3, 4), FULL + SCALED),
    ("vu", "ridge", (5, 3), DEFICIENT),
    ("vv", "bell", (5, 3), DEFICIENT),
    ("uu", "quartic", (3, 4), DEFICIENT),
]


@pytest.mark.parametrize(("form", "name", "shape", "spectra"), CASES, ids=[f"{c[0]} {c[1]} {c[2]}" for c in CASES])
def test_the_value_and_two_derivatives_are_true(form, name, shape, spectra):
    batch = np.float32(matrices(form, shape, spectra)).astype(float)
    wanted = [truth(form, WEIGHTS[name][1], a) for a in batch]
    step = optimize(formula(form, WEIGHTS[name][0]))
    for dtype, tolerances in list(TOLERANCES.items())[: 2 if name == "root" else 1]:
        for a, want, *got in zip(batch, wanted, *derivatives(step, tf.constant(batch, dtype))):
            for order, tolerance in enumerate(tolerances):
                found = np.sum(got[order] * noise(order, shape)) if order else got[0]
                size = max(np.abs(got[order]).sum(), 1 / max(1, np.abs(a).max()) ** order)
                assert np.abs(found - want[order]).max() <= tolerance * size < np.inf, (dtype, order, a)
    assert {remark.outcome for remark in remarks(step, "matrix-function")} == {"repaired"}


@pytest.mark.parametrize(("form", "name", "shape"), [("ee", "log", (3, 3)), ("uv", "tanh", (4, 3))])
def test_a_sound_matrix_keeps_the_users_formula_beside_one_that_is_not(form, name, shape):
    batch, matrix = tf.constant(matrices(form, shape, [APART, REPEATED]), tf.float32), formula(form, WEIGHTS[name][0])
    stock, ours = derivatives(function(matrix), batch), derivatives(optimize(matrix), batch)
    np.testing.assert_array_equal(ours[0], stock[0])
    np.testing.assert_array_equal(ours[1][::2], stock[1][::2])
    np.testing.assert_allclose(ours[2][::2], stock[2][::2], rtol=1e-4, atol=1e-5)
    assert np.abs(ours[1][1] - stock[1][1]).max() > 1e-3


@pytest.mark.parametrize(
    ("form", "f", "shape"),
    [("ee", tf.sqrt, (3, 3)), ("uv", tf.ones_like, (3, 3)), ("uv", lambda s: tf.sqrt(s) * tf.sqrt(s), (4, 3))],
)
def test_without_a_finite_slope_the_gradient_is_what_it_was(form, f, shape):
    batch = tf.constant(matrices(form, shape, [PADDED, ZEROS])[:2], tf.float32)
    only = graphfix.optimize(formula(form, f), autograph=False, disable=["safe-norm", "removable-singularity"])
    for ours, stock in zip(derivatives(only, batch)[:2], derivatives(function(formula(form, f)), batch)):
        np.testing.assert_array_equal(ours, stock)


@pytest.mark.parametrize(("form", "name", "shape"), [("ee", "exp", (3, 3)), ("vu", "soft", (3, 5))])
def test_in_a_training_step(form, name, shape, jit_compile):
    batch = np.float32(matrices(form, shape, DEFICIENT[:3]))
    a, gradient = tf.Variable(batch), tf.Variable(batch)

    @graphfix.optimize(autograph=False, jit_compile=jit_compile)
    def step():
        with tf.GradientTape() as tape:
            value = formula(form, WEIGHTS[name][0])(tf.identity(a))
            loss = tf.reduce_sum(value * noise(0, value.shape[1:]))
        gradient.assign(tape.gradient(loss, a))

    step()
    want = [truth(form, WEIGHTS[name][1], np.float64(matrix))[1] for matrix in batch]
    np.testing.assert_allclose(np.sum(gradient.numpy() * noise(1, shape), (1, 2)), want, atol=1e-4)


def test_a_mixed_derivative_by_a_parameter_of_the_function():
    step = optimize(lambda a, t: formula("ee", lambda s: tf.exp(t * s))(a)[0, 1])
    a, t = tf.Variable(2 * tf.eye(2)), tf.Variable(0.5)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            value = step(a + 0, t + 0)
        slope = inner.gradient(value, a)[0, 1]  # t * exp(2 * t) / 2
    np.testing.assert_allclose(outer.gradient(slope, t), np.e, rtol=1e-5)


def test_a_third_derivative_is_true_or_nan():
    step = optimize(lambda a: formula("ee", lambda s: s**3)(a)[:, 0, 0])
    a = tf.Variable([np.diag([2.0, 1.0]), np.eye(2)])

    def derivative(order):
        if not order:
            return step(a + 0)
        with tf.GradientTape() as tape:
            lower = derivative(order - 1)
        return tape.gradient(lower, a)[:, 0, 0]

    np.testing.assert_allclose(derivative(3), [6, np.nan])


def test_a_product_is_not_multiplied_out():
    a = tf.constant(1e12 * np.eye(2), tf.float32)
    step = optimize(lambda a, scale: formula("ee", lambda s: (s / scale) ** 4)(a))
    np.testing.assert_allclose(step(a, tf.constant(1e12)), np.eye(2), atol=1e-6)
    assert remarks(step, "matrix-function", "repaired")


def test_a_stack_of_layers_grows_in_step():
    def size(layers):
        def network(a):
            for _ in range(layers):
                a = formula("ee", tf.sqrt)(a) @ a
            return a

        traced = optimize(network).get_concrete_function(tf.TensorSpec([None, 3, 3]))
        assert op_types(traced).count("SelfAdjointEigV2") == layers
        return len(op_types(traced))

    one, two, four = map(size, (1, 2, 4))
    assert four - two <= 2 * (two - one)
