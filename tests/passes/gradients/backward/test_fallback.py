"""A restated formula serves only the elements that need it. mpmath gives every expected value."""

from types import SimpleNamespace

import mpmath
import numpy as np
import pytest
import tensorflow as tf
from support import op_types, remarks

import graphfix

optimize, function = graphfix.optimize(autograph=False), tf.function(autograph=False)
NAMES = ["log", "log1p", "exp", "expm1", "sin", "cos", "sinh", "cosh", "tanh", "erf", "sigmoid"]
TF, MP = (SimpleNamespace(**{name: getattr(module, name) for name in NAMES}) for module in (tf.math, mpmath))
INF = np.inf


def probit(m, x, lower, upper):
    return m.log(0.5 * (1 + m.erf(upper - x)) - 0.5 * (1 + m.erf(lower - x)))


# Each has rows of inputs that TensorFlow gets right, and last a row that it loses. The first input is differentiated.
FORMULAS = {
    "an epsilon": (lambda m, x: m.log(m.sinh(x) ** 2 + 1e-8), [[-1e-4], [3e-4], [100]]),
    "a tiny epsilon": (lambda m, x: m.log(m.expm1(x) ** 2 + 1e-24), [[-1e-12], [3e-11], [100]]),
    "log1p": (lambda m, x: m.log1p(0.5 * m.expm1(x)), [[1e-8], [-1e-6], [100]]),
    "log1p of a square": (lambda m, x: m.log1p(3 * m.sinh(x) ** 2), [[1e-8], [0.5], [-100]]),
    "a double root": (lambda m, x: m.log(m.cosh(x) - 1), [[1], [100], [1e-5]]),
    "far apart": (lambda m, a, b: (a - b) / (m.log(a) - m.log(b)), [[1e-6, 6], [6, 1e-9], [2, 2]]),
    "a large constant": (lambda m, x: m.sin(1.2e7 * x) / (1.2e7 * x), [[1e-7], [1e-6], [0]]),
    "a huge constant": (lambda m, x: m.expm1(1e17 * x) / x, [[1e-17], [-3e-17], [0]]),
    "a tiny constant": (lambda m, x: (1 - m.exp(-1e-12 * x)) / x, [[1e12], [-3e12], [0]]),
    "an infinite power": (lambda m, g, n: (1 - g**n) / (1 - g), [[0.9, 3], [0.97, 1e30], [1, 5]]),
    "a large power": (lambda m, g: (1 - g**3650) / (1 - g), [[0.5], [0.99], [1]]),
    "infinite cut points": (probit, [[0.1, -INF, 0], [0.3, 1, INF], [-6, 1, INF]]),
    "two zeros": (lambda m, a, b: m.sin(a) * m.sin(b) / (a * b), [[1, 2], [0.5, -3], [0, 2]]),
}


def truth(formula, row, order):
    """Beside the point, so that a removable singularity gives its limit."""
    with mpmath.workdps(400):
        x, *others = (mpmath.mpf(float(number)) for number in row)
        step = mpmath.mpf(10) ** -80
        return float(mpmath.diff(lambda x: formula(MP, x, *others), x + mpmath.mpf(10) ** -60, order, h=step))


def slope(f, x, *others):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = f(x, *others)
    return y, tape.gradient(y, x)


def stepper(f, decorate, tape):
    """A function that gives the value and the slope, and the decorated function behind it."""
    if tape == "outside":
        step = decorate(f)
        return lambda *inputs: np.array(slope(step, *inputs)), step
    kept = {}

    def train(*inputs):
        if not kept:
            with tf.init_scope():
                kept["both"] = tf.Variable(tf.zeros([], inputs[0].dtype), shape=tf.TensorShape(None))
        kept["both"].assign(tf.stack(slope(f, *inputs)))

    def run(*inputs):
        step(*inputs)
        return kept["both"].numpy()

    step = decorate(train)
    return run, step


@pytest.mark.parametrize("tape", ["outside", "training"])
@pytest.mark.parametrize("name", FORMULAS)
def test_sound_elements_stay_right_beside_one_that_is_repaired(name, tape):
    formula, rows = FORMULAS[name]
    rows = np.float32(rows)
    want = np.array([[truth(formula, row, order) for row in rows] for order in (0, 1)])
    stock, (ours, step) = (stepper(lambda *xs: formula(TF, *xs), how, tape) for how in (function, optimize))
    assert not np.allclose(stock[0](*tf.unstack(rows.T))[:, -1], want[:, -1], rtol=1e-2)
    np.testing.assert_allclose(ours(*tf.unstack(rows.T)), want, rtol=1e-4, atol=1e-30)
    sound = [0, 1, 0]  # a batch in which no element needs the fallback
    np.testing.assert_allclose(ours(*tf.unstack(rows[sound].T)), want[:, sound], rtol=1e-4, atol=1e-30)
    assert remarks(step) == remarks(step, outcome="repaired")


def test_an_infinite_horizon():
    step = optimize(lambda g, n: (1 - g**n) / (1 - g))
    np.testing.assert_allclose(
        step(tf.constant([[0.9], [0.99]]), tf.constant([3, INF])), [[2.71, 10], [2.9701, 100]], 1e-5
    )


def test_a_curvature_is_the_users_where_that_is_sound():
    dose, hill = tf.constant([1e-8, 1e-5]), optimize(lambda x, n: x**n / (x**n + 2.0**n))
    curvature = slope(lambda x: slope(hill, x, tf.constant(1.0))[1], dose)[1]
    np.testing.assert_allclose(curvature, -4 / (dose.numpy() + 2) ** 3, rtol=1e-4)
    assert remarks(hill, "stable-quotient", "repaired")


@pytest.mark.parametrize("tape", ["outside", "training"])
def test_a_row_that_overflows_spoils_neither_its_neighbour_nor_a_shared_weight(tape):
    x = np.array([[1e-8, 2e-8], [100, 99]])

    def loss(w, x):
        return tf.reduce_sum(tf.math.log1p(tf.math.expm1(x) @ w) * [[1e8], [1]]) * tf.ones_like(w)

    w = np.array([[0.5], [2.0]])
    scaled = np.expm1(x) / (1 + np.expm1(x) @ w) * [[1e8], [1]]
    value, gradient = stepper(loss, optimize, tape)[0](tf.constant(w, tf.float32), tf.constant(x, tf.float32))
    np.testing.assert_allclose(value[0], np.sum(np.log1p(np.expm1(x) @ w) * [[1e8], [1]]), rtol=1e-5)
    np.testing.assert_allclose(gradient[:, 0], 2 * scaled.sum(0), rtol=1e-4)


@pytest.mark.parametrize("tape", ["outside", "training"])
@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x: m.tanh(x) / x,
        lambda m, x: m.log(1 + m.tanh(x)),
        lambda m, x: 1e-30 * m.log(1 - (y := m.tanh(x))) + y,
    ],
    ids=["quotient", "log", "used elsewhere too"],
)
def test_a_float64_tanh_keeps_its_small_slope(formula, tape):
    x = np.array([0.0, 0.5, 15, 20])
    got = stepper(lambda x: formula(TF, x), optimize, tape)[0](tf.constant(x))[1]
    np.testing.assert_allclose(got, [truth(formula, [each], 1) for each in x], rtol=1e-9, atol=1e-50)


def test_a_training_step_computes_the_fallback_in_a_conditional():
    run, step = stepper(lambda x: tf.math.log(tf.nn.softmax(x)), optimize, "training")
    x = tf.constant([0.0, -200])
    np.testing.assert_allclose(run(x), [[0, -200], [-1, 1]])
    concrete = step.get_concrete_function(x)
    assert "LogSoftmax" in op_types(concrete)
    assert "LogSoftmax" not in [operation.type for operation in concrete.graph.get_operations()]


def exponential_map(x):
    v = x @ tf.constant([[0.5, 1], [-1, 0.25]])
    length = tf.norm(v, axis=1, keepdims=True)
    return tf.tanh(length) * v / length


LAYERS = {
    "exponential map": exponential_map,
    "sinc": lambda x: tf.sin(x) / x,
    "softplus": lambda x: x + tf.math.log(1 + tf.exp(x)),
    "ratio of products": lambda x: x + tf.reduce_prod(x, 1, True) / tf.reduce_prod(x + 1, 1, True),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_of_a_stack_adds_the_same_number_of_ops(name):
    def size(depth):
        def network(x):
            for _ in range(depth):
                x = LAYERS[name](x)
            return x

        concrete = optimize(network).get_concrete_function(tf.TensorSpec([None, 2]))
        assert remarks(concrete) and remarks(concrete) == remarks(concrete, outcome="repaired")
        return len(op_types(concrete))

    two, three, six = map(size, (2, 3, 6))
    assert six - three <= 3 * (three - two)


def test_a_power_is_not_unrolled():
    def size(power):
        return len(op_types(optimize(lambda g: (1 - g**power) / (1 - g)).get_concrete_function(tf.TensorSpec([None]))))

    assert size(3650) == size(365)


def pairwise_shares(x):
    strength = tf.exp(x)
    return (strength[:, None] / (strength[:, None] + strength[None]))[:, 0]


def two_of_three(x):
    first, _, last = tf.split(tf.exp(x), 3, 1)
    return tf.math.log(first + last) * tf.ones_like(x)


@pytest.mark.parametrize("tape", ["outside", "training"])
@pytest.mark.parametrize("formula", [pairwise_shares, two_of_three])
def test_rearranged_exponentials_with_an_open_batch(formula, tape):
    x = np.array([[100, 101, 99], [0.5, -1, 2], [98, 0, -120]])  # float64 holds all their exponentials
    decorate = graphfix.optimize(autograph=False, input_signature=[tf.TensorSpec([None, 3])])
    got = stepper(formula, decorate, tape)[0](tf.constant(x, tf.float32))
    np.testing.assert_allclose(got, slope(formula, tf.constant(x)), rtol=1e-4, atol=1e-30)
