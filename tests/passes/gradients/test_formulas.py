"""The four families of formulas. mpmath gives every expected value."""

import numpy as np
import pytest
import tensorflow as tf
from judge.examples import graded, value_and_gradient, value_of, verdict
from support import op_types, remarks

import graphfix

optimize, function = graphfix.optimize(autograph=False), tf.function(autograph=False)
FAR, ZERO, EYE = [[100.0, 101, 99], [-120, -121, 2]], [[0.0, 0, 0], [0.3, -0.4, 0.5]], np.eye(3).tolist()
RODRIGUES = "t = norm(x); u = x / t; p = c([[1, 2, 3], [-1, 0.5, 2]]); "
RODRIGUES += "p * cos(t) + cross(u, p) * sin(t) + u * sum(u * p) * (1 - cos(t))"
COSINE = "b = c([[1, 1, 4]]); k = sum(x * b) / (norm(x) * norm(b)); "

LOST = {
    "mixture": ("s = exp(x / 99); log(sum(softmax(x / 50) * exp(-square(x) / s) / s))", FAR),
    "softmax": ("e = exp(x); e / sum(e)", FAR),
    "running sum": ("log(cumsum(exp(x)))", FAR),
    "squashed": ("log(1 - tanh(x) ** 2)", FAR),
    "rodrigues": (RODRIGUES, ZERO),
    "box-cox": ("(c([[0.5], [3]]) ** x - 1) / x", ZERO),
    "shifted": ("t = x + 40; (sqrt(1 + t / 4) - 1) / t", [[-40.0, -40.0001, -39]]),
    "on both sides": ("f = log(1 + x / 4); 2 * f * x / f", ZERO),
    "cube over cube": ("x ** 3 * (1 / x ** 3)", [[0.0, 1e-6, 0.3]]),
    "square over itself": ("x * x / x", ZERO),
    "root of a bin": ("e = sqrt(sigmoid(x + 1) - sigmoid(x - 1)); e / sum(e)", [[-20.0, 18, 22]]),
    "masked square": ("e = square(sum(exp(x) * c([[0, 1, 2]]))); log(e)", FAR),
    "matrix log": ("s, a = eigh(x @ transpose(x)); (a * log(s)) @ transpose(a)", EYE),
    "nearest rotation": ("s, a, b = svd(x); a @ transpose(b)", EYE),
    "angle": (COSINE + "acos(k)", [[1.0, 1, 4]]),
    "variance": ("sqrt(mean(x * x) - mean(x) ** 2 + 1e-4)", [[128.2] * 7]),
}


@pytest.mark.parametrize("name", LOST)
def test_tensorflow_loses_it_and_graphfix_does_not(name):
    assert graded(*LOST[name], function, "training")[0] != "right"
    outcome, step = graded(*LOST[name], optimize, "training")
    assert outcome == "right" and remarks(step) == remarks(step, outcome="repaired")


@pytest.mark.parametrize("name", ["softmax", "angle"])
def test_under_xla(name):
    assert graded(*LOST[name], graphfix.optimize(autograph=False, jit_compile=True), "training")[0] == "right"


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_half_precision_is_computed_in_float32(dtype):
    assert graded("log(sum(exp(x))) + sin(x) / x", [[0.0, 96, 100]], optimize, "training", dtype)[0] == "right"


def test_a_tape_in_whoever_loads_the_rewritten_model(tmp_path):
    text = "t = norm(x); log(cumsum(exp(400 * x))) + tanh(t) * x / t"
    model = tf.Module()
    model.loss = tf.function(lambda x: value_of(text, x), [tf.TensorSpec([2, 3])], autograph=False)
    tf.saved_model.save(model, tmp_path / "plain", signatures=model.loss)
    graphfix.rewrite_saved_model(tmp_path / "plain", tmp_path / "repaired")
    loaded, x = tf.saved_model.load(tmp_path / "repaired"), tf.constant(ZERO)
    assert verdict(text, x, *value_and_gradient(loaded.loss, x)) == "right"
    assert tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "repaired")).convert()


def hessian(text, point):
    x = tf.Variable(point)
    loss = optimize(lambda: value_of(text, tf.identity(x)))
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            value = loss()
        first = inner.gradient(value, x)[0, 0]
    return outer.gradient(first, x).numpy()


def test_second_derivatives_are_true_or_nan():
    np.testing.assert_allclose(hessian("cos(norm(x)) + norm(x) ** 2", [[0.0, 0]]), [[1, 0]], atol=1e-6)
    square = "s, a = eigh(x); ((a * s**2) @ transpose(a))[0, 0]"  # x[0, 0]**2 + x[1, 0]**2
    np.testing.assert_allclose(hessian(square, [[1.0, 0], [0.5, 3]]), [[2, 0], [0, 0]], atol=1e-5)
    repeated = hessian(square, [[1.0, 0], [0, 1]])
    assert (np.isnan(repeated) | np.isclose(repeated, [[2, 0], [0, 0]], atol=1e-5)).all()


UNTOUCHED = {
    "real overflow": "sum(exp(x))",
    "real pole": "sin(x) / x**2",
    "no limit": "x[0] * x[1] / (x[0] ** 2 + x[1] ** 2)",
    "other argument": "sin(x) / x[::-1]",
    "norm along the other axis": "sin(transpose(norm(x))) * x / norm(x)",
    "not normalised": "acos(sum(x * x[::-1]))",
    "norms of other rows": "acos(sum(x * x[::-1]) / (norm(x) * transpose(norm(x[::-1]))))",
    "not a square": "sqrt(sum(x * x) - sum(x) ** 2)",
    "eigenvectors": "s, a = eigh(x); (a * s) @ a",
    "epsilon": "log(sigmoid(x) + 1e-7)",
    "scale": "x / exp(x[0])",
    "a mask that makes NaNs": "m = x[0]; x * m / m + x * (1 - m) / (1 - m)",
    "a mask has no limit": "m = floor(x); x * m**2 / m**2",
    "a clamp that makes NaNs": "m = where(x > 0, x, c(0)); x * m / m",
}
RULES = {
    "stable-log",
    "stable-quotient",
    "removable-singularity",
    "matrix-function",
    "rounded-range",
    "expanded-distance",
}


@pytest.mark.parametrize("name", UNTOUCHED)
def test_a_look_alike_is_left_alone(name):
    loss = optimize(lambda x: value_of(UNTOUCHED[name], x))
    loss.get_concrete_function(tf.TensorSpec([3, 3]))
    assert not RULES & {remark.rule for remark in remarks(loss)}


def test_an_input_that_cancels_keeps_a_gradient_and_its_nan():
    share = optimize(lambda a, b: tf.exp(a) * (e := tf.exp(b)) / (e * tf.reduce_sum(tf.exp(a))))
    a, b = tf.constant([100.0, 100.0]), tf.constant([1.0, np.nan])
    with tf.GradientTape() as tape:
        tape.watch(b)
        value = share(a, b)
    np.testing.assert_allclose(value, [0.5, np.nan], rtol=1e-6)
    assert tape.gradient(value, b)[0] == 0


def test_stable_code_is_untouched():
    def stable(x):
        shifted = tf.exp(x - tf.reduce_max(x, -1, keepdims=True))
        losses = tf.nn.sigmoid_cross_entropy_with_logits(x, x)
        return tf.reduce_logsumexp(x), shifted / tf.reduce_sum(shifted, -1, keepdims=True), losses

    traces = [decorate(stable).get_concrete_function(tf.TensorSpec([None, 3])) for decorate in (optimize, function)]
    assert not RULES & {remark.rule for remark in remarks(traces[0])}
    assert op_types(traces[0]).count("Exp") == op_types(traces[1]).count("Exp")


@pytest.mark.parametrize("masked", [False, True])
def test_the_root_of_a_negative_number_keeps_its_nan_gradient_unless_masked(masked):
    @graphfix.optimize(autograph=False)
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.cos(tf.sqrt(x))
            y = tf.where(x >= 0, y, 0.0) if masked else y
        return tape.gradient(y, x)

    want = [0 if masked else np.nan, -0.5, -np.sin(2) / 4]
    np.testing.assert_allclose(slope(tf.constant([-1.0, 0.0, 4.0])), want, rtol=1e-5)
