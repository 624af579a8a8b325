"""Law 0 for the gradient rules: a NaN gives way only to the true limit or a convention, and finite results stay."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
from gradient_cases import Case, conventions, expanded, function, log, norm, optimize, run, sqrt, square, total
from support import remarks

import graphfix
from graphfix._analysis import op_kinds as kinds
from graphfix._engine import driver
from graphfix._ir.ops import op_def

KEPT = ([True],)


def log_cosh(v):
    return log((tf.exp(v) + tf.exp(-v)) / 2)


def polar(v):
    return sqrt(square(v[0]) + square(v[1])) * tf.cos(tf.atan2(v[1], v[0]))


# Zero meets infinity in each, and the slope is not 0. Each gradient here is the limit.
LIMITS = {
    "acos squared": Case(lambda v: square(tf.acos(v)), [1.0], [-2]),
    "root squared, behind a mask": Case(lambda v, m: square(tf.where(m, v**0.5, 0)), [0.0], [1], KEPT),
    "two roots": Case(lambda v: v**0.5 * v**0.5, [0.0], [1]),
    "cube root of a cube": Case(lambda v: (v * v * v) ** (1 / 3), [0.0], [1]),
    "log-cosh": Case(log_cosh, [100.0, -100.0], [1, -1]),
    "log-cosh, behind a mask": Case(lambda v, m: tf.where(m, log_cosh(v), 0), [100.0], [1], KEPT),
    "exp of a log": Case(lambda v: tf.exp(log(v)), [0.0], [1]),
    "called acos, squared": Case(
        lambda v, w: w * square(function(tf.acos)(tf.clip_by_value(v, -1, 1))), [1.0], [-4], ([2.0],)
    ),
    "exp of a called log, behind a mask": Case(lambda v, m: tf.where(m, tf.exp(function(log)(v)), 0), [0.0], [1], KEPT),
    "inverse norm of a pole, behind a mask": Case(
        lambda v, m: tf.where(m, (1 + norm(tf.concat([1 / v, v], 0))) ** -1, 0), [0.0], [1], KEPT
    ),
    "harmonic": Case(lambda v: 1 / (1 + 1 / v), [0.0], [1]),
    "sine times a pole": Case(lambda v: tf.sin(v) * (1 / v), [0.0], [0], value=1),
    "underflow times overflow": Case(lambda v, y: tf.exp(-y) * tf.exp(v), [200.0], [1], ([200.0],), 1),
    "exponential map": Case(lambda v: tf.tanh(norm(v)) * v / norm(v), [0.0, 0.0], [1, 1]),
    "exponential map, by rsqrt": Case(lambda v: v * tf.math.rsqrt(total(v * v)) * tf.sin(norm(v)), [0.0, 0.0], [1, 1]),
    "clipped length": Case(lambda v: v / tf.norm(v) * tf.minimum(tf.norm(v), 1), [0.0, 0.0], [1, 1]),
    "direction from a call": Case(lambda v: function(lambda u: u / norm(u))(v) * norm(v), [0.0, 0.0], [1, 1]),
    "one component": Case(lambda v: v / norm(v) * [1, 0] * tf.sin(norm(v)), [0.0, 0.0], [1, 0]),
    "polar": Case(polar, [0.0, 0.0], [1, 0]),
}


@pytest.mark.parametrize("tape", ["inside", "outside"])
@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_is_found_or_the_result_stays_loud(name, tape):
    case = LIMITS[name]
    value, gradient, step = run(case, conventions, tape)
    assert not np.isfinite(gradient).all() or np.allclose(gradient, case.gradient)
    assert case.value is None or not np.isfinite(value) or np.isclose(value, case.value)
    if len(case.start) == 2 and case.start[0] == 0:
        assert remarks(step, outcome="warning")


@pytest.mark.parametrize(
    "ratio",
    [
        lambda p, t: 2 * total(p * t) / (total(tf.abs(p)) + total(tf.abs(t))),
        lambda p, t: total(p * t) / total(tf.abs(p)),
        lambda p, t: tf.abs(p - t) / (tf.abs(p) + tf.abs(t)),
    ],
    ids=["Dice", "precision", "relative error"],
)
def test_a_ratio_that_is_no_unit_vector_stays_nan(ratio):
    assert np.isnan(optimize(ratio)(tf.zeros(2), tf.zeros(2))).all()


@pytest.mark.parametrize("unit", [lambda v: v / norm(v), lambda v: v * tf.math.rsqrt(total(v * v))])
def test_a_vector_whose_norm_underflows_is_not_the_origin(unit):
    got = conventions(unit)(tf.constant([3e-30, 4e-30])).numpy()
    assert np.all(np.isclose(got, [0.6, 0.8]) | ~np.isfinite(got))


def slope(f, *inputs, of=0):
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        value = total(f(*inputs))
    return tape.gradient(value, inputs[of], unconnected_gradients="zero")


@pytest.mark.parametrize(
    "f",
    [lambda w, r: w * r**2 * log(r), lambda w, r: square(w) * log(r), lambda w, r: sqrt(total(w * r))],
    ids=["spline", "square", "root of a sum"],
)
def test_a_zero_changes_no_derivative_where_nothing_is_singular(f):
    def derivatives(g):
        w, r = tf.constant([0.0, 1.5]), tf.constant([2.0, 3.0])
        return [slope(g, w, r), *(slope(lambda *x, i=i: slope(g, *x, of=i), w, r) for i in (0, 1))]

    step = optimize(f)
    np.testing.assert_allclose(derivatives(step), derivatives(f), rtol=1e-5)
    assert remarks(step, outcome="repaired")


@pytest.mark.parametrize("tapes_inside", [False, True])
@pytest.mark.parametrize(
    "kernel", [lambda r: tf.exp(-square(r) / 2), lambda r: (1 + r) * tf.exp(-r)], ids=["Gaussian", "Matern"]
)
def test_a_kernel_that_is_smooth_at_the_origin_does_not_get_curvature_zero(kernel, tapes_inside):
    def derivatives(f, v):
        return slope(f, v), slope(lambda v: slope(f, v), v)

    f, origin = lambda v: kernel(norm(v)), tf.zeros(2)
    first, second = (
        conventions(lambda v: derivatives(f, v))(origin) if tapes_inside else derivatives(conventions(f), origin)
    )
    assert first.numpy().tolist() == [0, 0]
    assert np.isnan(second).all() or np.allclose(second, -1)


@pytest.mark.parametrize(
    "fall_back",
    [
        lambda y: tf.where(tf.math.is_nan(y), 7.0, y),
        lambda y: tf.where(y == y, y, 7.0),
        lambda y: tf.cond(tf.reduce_all(tf.math.is_finite(total(y))), lambda: y, lambda: tf.fill([2], 7.0)),
        function(lambda y: tf.where(~tf.math.is_finite(y), 7.0, y)),
    ],
)
def test_the_users_own_fallback_is_kept(fall_back):
    step = optimize(lambda v: [fall_back(v / norm(v)), fall_back(v * log(v))])
    np.testing.assert_array_equal(step(tf.zeros(2)), np.full([2, 2], 7))


def test_a_test_that_only_skips_the_step_sees_the_repaired_value():
    v = tf.Variable([0.0, 1.0])

    @optimize
    def step(label):
        with tf.GradientTape() as tape:
            loss = total(label * log(v))
        gradient, finite = tape.gradient(loss, v), tf.math.is_finite(loss)
        tf.cond(finite, lambda: v.assign_add(gradient), v.read_value)
        return finite, tf.where(finite, gradient, 0)

    assert step(tf.constant([0.0, 1.0]))[0] and v.numpy().tolist() == [0, 2]


@pytest.mark.parametrize("root", ["gradients", "backward"])
def test_a_scope_that_ends_in_grad_is_not_taken_for_a_gradient(root):
    @optimize
    def step(image):
        with tf.name_scope("image_grad"):
            length, entropy = norm(image), total(image * log(image))
        return tf.gradients(length, image, name=root)[0], entropy

    gradient, entropy = step(tf.zeros(2))
    assert gradient.numpy().tolist() == [0, 0] and entropy == 0


@pytest.mark.parametrize("tape", ["inside", "outside"])
def test_a_mask_reaches_every_special_function(tape):
    ops = sorted(kinds.SPECIAL | {"Digamma", "Lgamma", "Xdivy", "Xlog1py"})

    def apply(op, x):
        *parameters, last = (argument.name for argument in op_def(op).input_arg)
        return getattr(tf.raw_ops, op)(**dict.fromkeys(parameters, np.float64(2)), **{last: x})

    def loss(v, keep):
        return tf.stack([tf.where(keep, apply(op, x), 0) for op, x in zip(ops, tf.unstack(v))])

    start, h = np.tile([0.3, 0, -1, 1000], [len(ops), 1]), np.float64(1e-6)
    _, gradient, _ = run(Case(loss, start, None, ([True, False, False, False],)), optimize, tape, tf.float64)
    expected = {op: [float(apply(op, 0.3 + h) - apply(op, 0.3 - h)) / (2 * h), 0, 0, 0] for op in ops}
    assert not [op for op, row in zip(ops, gradient) if not np.allclose(row, expected[op], rtol=1e-5)]


def test_a_mask_that_is_too_far_away_is_logged():
    def loss(v):
        y = log(v)
        for _ in range(260):
            y = -y
        return tf.where(v > 0, y, 0)

    step = conventions(loss)
    step.get_concrete_function(tf.TensorSpec([2]))
    assert remarks(step, "masked-branch", "declined")


def test_many_masks_in_a_row_take_one_round(monkeypatch):
    monkeypatch.setattr(driver, "_MOST_ROUNDS", 3)

    def states(v):
        return tf.add_n(list(itertools.accumulate(range(6), lambda y, _: tf.where(v > 0, y, 0), initial=v**0.5))[1:])

    step = conventions(states)
    np.testing.assert_allclose(slope(step, tf.constant([4.0, -1.0])), [1.5, 0])
    assert not remarks(step, outcome="warning")


def test_a_returned_gradient_with_many_repairs_settles():
    def loss(v):
        mapped = tf.tanh(norm(v)) * (v / norm(v))
        return tf.where(v > 0, mapped / norm(mapped), v)

    step = conventions(lambda v: slope(loss, v))
    np.testing.assert_allclose(step(tf.constant([3.0, 4.0])), [0.032, -0.024], rtol=1e-4)
    assert not remarks(step, "masked-branch", "warning")


def ragged_std(v):
    return tf.math.reduce_std(tf.RaggedTensor.from_row_lengths(v, [2, 2]), axis=1)


@pytest.mark.parametrize(
    "f",
    [
        lambda v: tf.complex(v, v) / tf.cast(tf.abs(tf.complex(v, v)), tf.complex64),
        lambda v: slope(lambda v: tf.where(v > 0, tf.math.expm1(v[0] * v) / v, v[0]), v),
        lambda v: tf.where(m := v > 1, function(log, jit_compile=True)(tf.where(m, v, 1)), 0),
        lambda v: function(lambda y: tf.where(y < 1, y, 2 - y), jit_compile=True)(log(v)),
        lambda v: slope(ragged_std, v),
        lambda v: tf.where(norm(v) > 1e-3, tf.sin(norm(v)) * v / norm(v), v),
    ],
    ids=["phase", "returned gradient", "double where", "piecewise", "ragged std", "own series"],
)
def test_sound_code_gets_no_warning(f):
    step, v = optimize(f), tf.constant([1.0, 2.0, 3.0, 5.0])
    np.testing.assert_allclose(step(v), f(v), rtol=1e-5)
    assert not remarks(step, outcome="warning") and not remarks(step, outcome="declined")


def test_an_expanded_distance_allows_for_tf32():
    """A GPU rounds a matrix product's inputs to 10 bits of mantissa. Here that is done after the rewrite."""
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [None, 4], name="x")
        tf.identity(sqrt(expanded(x, x)), name="distances")
    repaired, _ = graphfix.rewrite_graph_def(graph.as_graph_def(), ["distances"])
    points = np.random.default_rng(0).standard_normal([100, 4], np.float32)
    rounded = ((points.view(np.int32) + 2**12) & -(2**13)).view(np.float32)
    products = {f"{node.name}:0": rounded @ rounded.T for node in repaired.node if node.op == "MatMul"}
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(repaired, name="")
        got = session.run("distances:0", {"x:0": points, **products})
    np.testing.assert_allclose(got, np.linalg.norm(points[:, None] - points, axis=-1), atol=0.2)


def test_a_weight_keeps_the_nan_gradient_of_a_term_that_is_nan():
    product, weight = optimize(lambda w, x: w * log(x)), tf.Variable([2.0, 2.0])
    with tf.GradientTape() as tape:
        value = product(weight, tf.constant([np.nan, np.e]))
    assert remarks(product, "zero-weight")
    np.testing.assert_allclose(tape.gradient(value, weight), [np.nan, 1], rtol=1e-6)


def test_the_slope_of_an_entropy_stays_infinite_in_a_factor_that_is_zero():
    entropy, weight = optimize(lambda w, x: (p := w * square(x)) * log(p)), tf.Variable(0.0)
    with tf.GradientTape() as tape:
        value = entropy(weight, tf.constant(2.0))
    assert value == 0 and not np.isfinite(tape.gradient(value, weight))


def test_a_factor_inside_a_log_does_not_drop_that_logs_domain_error():
    step = optimize(lambda x: [x * log(x - 1), x * log(x), tf.nn.relu(x - 1) * log(x - 1)])
    np.testing.assert_array_equal(step(tf.constant(0.0)), [np.nan, 0, 0])
