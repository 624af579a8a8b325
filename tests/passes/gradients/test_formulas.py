"""The four families of formulas. mpmath gives every expected value."""

import os

import numpy as np
import pytest
import tensorflow as tf
from formula_grammar import FAMILIES, TF, Formula, exact, stepper, survey, verdict
from support import line_of, op_types, remarks

import graphfix

optimize, function = graphfix.optimize(autograph=False), tf.function(autograph=False)
FAR, ZERO, EYE = [[100.0, 101, 99], [-120, -121, 2]], [[0.0, 0, 0], [0.3, -0.4, 0.5]], np.eye(3).tolist()
RODRIGUES = "t = norm(v); u = v / t; p = c([[1, 2, 3], [-1, 0.5, 2]]); "
RODRIGUES += "p * cos(t) + cross(u, p) * sin(t) + u * sum(u * p) * (1 - cos(t))"
COSINE = "b = c([[1, 1, 4]]); k = sum(v * b) / (norm(v) * norm(b)); "

LOST = {
    "mixture": Formula("s = exp(v / 99); log(sum(softmax(v / 50) * exp(-square(v) / s) / s))", [FAR], 400),
    "softmax": Formula("e = exp(v); e / sum(e)", [FAR], 400),
    "running sum": Formula("log(cumsum(exp(v)))", [FAR], 400),
    "squashed": Formula("log(1 - tanh(v) ** 2)", [FAR], 400),
    "rodrigues": Formula(RODRIGUES, [ZERO]),
    "box-cox": Formula("(c([[0.5], [3]]) ** v - 1) / v", [ZERO]),
    "shifted": Formula("t = v + 40; (sqrt(1 + t / 4) - 1) / t", [[[-40.0, -40.0001, -39]]]),
    "on both sides": Formula("f = log(1 + v / 4); 2 * f * v / f", [ZERO]),
    "cube over cube": Formula("v ** 3 * (1 / v ** 3)", [[[0.0, 1e-6, 0.3]]]),
    "square over itself": Formula("v * v / v", [ZERO]),
    "root of a bin": Formula("e = sqrt(sigmoid(v + 1) - sigmoid(v - 1)); e / sum(e)", [[[-20.0, 18, 22]]], 400),
    "masked square": Formula("e = square(sum(exp(v) * c([[0, 1, 2]]))); log(e)", [FAR], 400),
    "matrix log": Formula("s, a = eigh(v @ transpose(v)); (a * log(s)) @ transpose(a)", [EYE], 70),
    "nearest rotation": Formula("s, a, b = svd(v); a @ transpose(b)", [EYE], 70),
    "angle": Formula(COSINE + "acos(k)", [[[1.0, 1, 4]]], 60, is_cone=True),
    "variance": Formula("sqrt(mean(v * v) - mean(v) ** 2 + 1e-4)", [[[128.2] * 7]], 60, is_cone=True),
}


def judge(formula, decorate, tape, dtype=tf.float32):
    run, step = stepper(formula, decorate, tape, dtype)
    point = np.float32(formula.points[0]).astype(float)
    return verdict(formula, run(point), exact(formula, point)), step


@pytest.mark.parametrize("name", LOST)
def test_tensorflow_loses_it_and_graphfix_does_not(name):
    assert judge(LOST[name], function, "training")[0] != "right"
    outcome, step = judge(LOST[name], optimize, "training")
    assert outcome == "right" and remarks(step) == remarks(step, outcome="repaired")


@pytest.mark.parametrize("family", FAMILIES)
def test_random_formulas(family):
    count = max(3, int(os.environ.get("GRAPHFIX_LONG", 0)) // len(FAMILIES))
    outcomes, wrong = survey(family, range(count))
    print(f"{family}: {dict(outcomes)}")
    assert not wrong, wrong[0]
    assert outcomes["right"] >= 0.9 * count


@pytest.mark.parametrize("name", ["softmax", "angle"])
def test_under_xla(name):
    assert judge(LOST[name], graphfix.optimize(autograph=False, jit_compile=True), "training")[0] == "right"


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_half_precision_is_computed_in_float32(dtype):
    formula = Formula("log(sum(exp(v))) + sin(v) / v", [[[0.0, 96, 100]]], tolerance=2e-2)
    assert judge(formula, optimize, "training", dtype)[0] == "right"


def test_a_tape_in_whoever_loads_the_rewritten_model(tmp_path):
    formula = Formula("t = norm(v); log(cumsum(exp(400 * v))) + tanh(t) * v / t", [ZERO], 400)
    model = tf.Module()
    model.loss = tf.function(lambda v: formula.loss(TF, v), [tf.TensorSpec([2, 3])], autograph=False)
    tf.saved_model.save(model, tmp_path / "plain", signatures=model.loss)
    graphfix.rewrite_saved_model(tmp_path / "plain", tmp_path / "repaired")
    loaded, v = tf.saved_model.load(tmp_path / "repaired"), tf.Variable(ZERO)
    with tf.GradientTape() as tape:
        value = loaded.loss(v)
    want = exact(formula, v.numpy().astype(float))
    assert verdict(formula, [value.numpy(), tape.gradient(value, v).numpy()], want) == "right"
    assert tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "repaired")).convert()


def hessian(formula, point):
    v = tf.Variable(point)
    loss = optimize(lambda: formula.loss(TF, tf.identity(v)))
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            value = loss()
        first = inner.gradient(value, v)[0, 0]
    return outer.gradient(first, v).numpy()


def test_second_derivatives_are_true_or_nan():
    np.testing.assert_allclose(hessian(Formula("cos(norm(v)) + norm(v) ** 2", []), [[0.0, 0]]), [[1, 0]], atol=1e-6)
    square = Formula("s, a = eigh(v); ((a * s**2) @ transpose(a))[0, 0]", [])  # v[0, 0]**2 + v[1, 0]**2
    np.testing.assert_allclose(hessian(square, [[1.0, 0], [0.5, 3]]), [[2, 0], [0, 0]], atol=1e-5)
    assert np.isnan(hessian(square, [[1.0, 0], [0, 1]])).any()


def test_a_gradient_that_is_differentiated_again_is_declined():
    @optimize
    def curvature(x):
        first = tf.gradients(tf.math.log(1 + tf.exp(x)), x)[0]
        return tf.gradients(first, x)[0]

    np.testing.assert_allclose(curvature(tf.constant(0.0)), 0.25)
    assert remarks(curvature, "stable-log", "declined")


UNTOUCHED = {
    "real overflow": "sum(exp(v))",
    "real pole": "sin(v) / v**2",
    "no limit": "v[0] * v[1] / (v[0] ** 2 + v[1] ** 2)",
    "other argument": "sin(v) / v[::-1]",
    "norm along the other axis": "sin(transpose(norm(v))) * v / norm(v)",
    "not normalised": "acos(sum(v * v[::-1]))",
    "norms of other rows": "acos(sum(v * v[::-1]) / (norm(v) * transpose(norm(v[::-1]))))",
    "not a square": "sqrt(sum(v * v) - sum(v) ** 2)",
    "eigenvectors": "s, a = eigh(v); (a * s) @ a",
    "epsilon": "log(sigmoid(v) + 1e-7)",
    "scale": "v / exp(v[0])",
    "a mask that makes NaNs": "m = v[0]; v * m / m + v * (1 - m) / (1 - m)",
    "a mask has no limit": "m = floor(v); v * m**2 / m**2",
    "a clamp that makes NaNs": "m = where(v > 0, v, c(0)); v * m / m",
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
    loss = optimize(lambda v: Formula(UNTOUCHED[name], []).loss(TF, v))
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
        pytest.param("(v ** 3 / v) ** 0.5", 0, id="the tip of abs(v)"),
        pytest.param("norm(v * v / v)", 0, id="the tip of norm(v)"),
        pytest.param("(v * v / v) ** 0.5", np.inf, id="sqrt(v) is steep"),
    ],
)
def test_a_root_of_a_cancelled_quotient_has_the_slope_of_what_remains(text, slope):
    origin = [0.0, 0.0]
    stock, ours = (stepper(Formula(text, [origin]), how, "returned", tf.float64)[0] for how in (function, optimize))
    assert np.isnan(stock(origin)[0])
    value, gradient = ours(origin)
    assert value == 0
    np.testing.assert_array_equal(gradient, [slope, -slope])  # the loss gives its second element a negative weight


def test_a_series_needs_no_further_guard():
    step = judge(Formula("sin(v) / v", [ZERO]), optimize, "training")[1]
    assert [remark.rule for remark in remarks(step)] == ["removable-singularity"]


def test_a_tanh_with_a_custom_gradient_gets_advice_that_works():
    @tf.custom_gradient
    def own(x):
        return tf.raw_ops.Tanh(x=x), lambda gradient: gradient / tf.cosh(x) ** 2

    x = tf.constant(-30.0, tf.float64)
    hidden, guarded = optimize(lambda x: tf.math.log(1 + own(x))), optimize(lambda x: tf.math.log(2 + own(x)))
    plain = optimize(lambda x: tf.math.log(1 + tf.raw_ops.Tanh(x=x)))
    assert hidden(x) == -np.inf and remarks(hidden, "hidden-tanh", "warning")
    beside_a_small_term = optimize(lambda x: (1 + own(x)) / (1 + own(x) + tf.exp(2 * x)))
    assert beside_a_small_term(x) == 0 and remarks(beside_a_small_term, "hidden-tanh", "warning")  # in truth, 2 / 3
    assert guarded(x) == 0 and not remarks(guarded)
    np.testing.assert_allclose(plain(x), np.log(2) - 60)


def test_stable_code_is_untouched():
    def stable(x):
        shifted = tf.exp(x - tf.reduce_max(x, -1, keepdims=True))
        losses = tf.nn.sigmoid_cross_entropy_with_logits(x, x)
        return tf.reduce_logsumexp(x), shifted / tf.reduce_sum(shifted, -1, keepdims=True), losses

    traces = [decorate(stable).get_concrete_function(tf.TensorSpec([None, 3])) for decorate in (optimize, function)]
    assert not RULES & {remark.rule for remark in remarks(traces[0])}
    assert op_types(traces[0]).count("Exp") == op_types(traces[1]).count("Exp")


def test_a_weight_of_zero_keeps_its_gradient_and_hides_an_overflow():
    @optimize
    def slopes(w, x):
        return tf.gradients(tf.math.log(tf.reduce_sum(w * tf.exp(x))), [w, x])

    by_weight, by_exponent = slopes(tf.constant([0.0, 2, 0]), tf.constant([201.0, 200, 400]))
    np.testing.assert_allclose(by_weight, [np.e / 2, 0.5, np.inf], rtol=1e-4)
    np.testing.assert_allclose(by_exponent, [0, 1, 0], atol=1e-6)


def test_a_large_matrix_product_is_right_or_not_finite():
    scores = tf.constant([[200.0, 199, -50], [-200, -201, -203], [300, -100, -101]])
    picks = tf.constant([[1.0, 0], [1, 1], [0, 1]])
    logs = graphfix.optimize(lambda x: tf.math.log(tf.exp(x) @ picks), input_signature=[tf.TensorSpec([None, 3])])
    got = logs(scores).numpy()
    want = np.logaddexp(scores[:, :2], scores[:, 1:])
    np.testing.assert_allclose(got.flat[:5], want.flat[:5], rtol=1e-6)
    assert not np.isfinite(got[2, 1])


def test_a_power_keeps_its_value_where_the_base_is_not_positive():
    box_cox = optimize(lambda x, power: (x**power - 1) / power)
    np.testing.assert_allclose(box_cox(tf.constant([0.0, -3, 2]), tf.constant([2.0, 2, 0])), [-0.5, 4, np.log(2)], 1e-6)


def test_the_users_fallback_comes_first():
    guarded = optimize(lambda x: tf.where(tf.math.is_nan(y := tf.sin(x) / x), 7.0, y))
    assert guarded(tf.constant(0.0)) == 7


def test_explain_names_the_cause():
    def loss(x):
        scores = tf.exp(x)
        return scores / tf.reduce_sum(scores)

    [remark] = graphfix.explain(tf.function(loss), tf.constant([100.0, 99])).remarks
    assert f":{line_of(loss, 'scores / ')}: The parts of this quotient or power can overflow" in remark.message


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
