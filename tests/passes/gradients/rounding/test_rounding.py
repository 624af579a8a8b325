"""Distances and angles near the end of their range. Each reference is a stable formula in float64."""

import numpy as np
import pytest
import tensorflow as tf
from support import op_types, remarks

import graphfix

optimize, function = graphfix.optimize(autograph=False), tf.function(autograph=False)
RULES = {"rounded-range", "expanded-distance"}


def noise(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


def total(x):
    return tf.reduce_sum(x, -1)


def cross(a, b):
    return tf.matmul(a, b, transpose_b=True)


def unit(x):
    return x / tf.sqrt(total(x * x))[..., None]


def length(x):
    """With gradient 0 at the origin."""
    square = total(x * x)
    return tf.where(square > 0, tf.sqrt(tf.where(square > 0, square, 1)), 0)


def expanded(a, b):
    return total(a * a)[..., None] - 2 * cross(a, b) + total(b * b)[..., None, :]


def cosine(a, b):
    return total(a * b) / (tf.norm(a, axis=-1) * tf.norm(b, axis=-1))


def cosines(a, b):
    return cross(tf.math.l2_normalize(a, -1), tf.math.l2_normalize(b, -1))


def angle(a, b):
    return 2 * tf.atan2(length(unit(a) - unit(b)), length(unit(a) + unit(b)))


def sine(a, b):
    return length(unit(a) - unit(b)) * length(unit(a) + unit(b)) / 2


def paired(reference):
    return lambda a, b: reference(a[..., None, :], b[..., None, :, :])


def distance(a, b):
    return length(a - b)


def arc(a, b):
    def point(x):
        return tf.stack([tf.cos(x[:, 0]) * tf.cos(x[:, 1]), tf.cos(x[:, 0]) * tf.sin(x[:, 1]), tf.sin(x[:, 0])], -1)

    return angle(point(a), point(b))


def law_of_cosines(a, b):
    p, q = a[:, 0], b[:, 0]
    return tf.acos(tf.sin(p) * tf.sin(q) + tf.cos(p) * tf.cos(q) * tf.cos(a[:, 1] - b[:, 1]))


def haversine(a, b):
    p, q = a[:, 0], b[:, 0]
    return tf.sin((p - q) / 2) ** 2 + tf.cos(p) * tf.cos(q) * tf.sin((a[:, 1] - b[:, 1]) / 2) ** 2


def with_gradients(formula, a, b):
    with tf.GradientTape() as tape:
        tape.watch([a, b])
        value = formula(a, b)
        loss = tf.reduce_sum(value * (2 + tf.sin(tf.cumsum(tf.ones_like(value), -1))))
    return [value, *tape.gradient(loss, [a, b])]


def assert_true(got, reference, a, b, rtol=1e-4, atol=0.0, slopes=1e-3):
    value, *gradients = with_gradients(reference, tf.cast(a, tf.float64), tf.cast(b, tf.float64))
    assert np.isfinite(value).all() and np.isfinite(gradients[0]).all()
    np.testing.assert_allclose(np.float64(got[0]), value, rtol=rtol, atol=atol)
    for ours, true in zip(got[1:], gradients):
        np.testing.assert_allclose(np.float64(ours), true, atol=slopes * np.abs(true).max())


def neighbours(columns, sign=1):
    """Pairs of rows that are far apart, near, very near and equal."""
    a = np.float32(noise(0, 12, columns) * 0.5 + 0.25)
    b = a + np.resize([1, 0.1, 1e-2, 1e-3, 1e-4, 0], 12)[:, None] * noise(1, 12, columns)
    return tf.constant(a), tf.constant(sign * b, tf.float32)


ROW_BY_ROW = {
    "distance": (lambda a, b: tf.sqrt(total(a * a) - 2 * total(a * b) + total(b * b)), distance, 1),
    "summed last": (lambda a, b: total(a * a + 2 * a * b + b * b) ** 0.5, lambda a, b: length(a + b), -1),
    "clamped mean": (
        lambda a, b: tf.sqrt(tf.nn.relu(sum(k * tf.reduce_mean(x, 1) for k, x in ((1, a**2), (-2, a * b), (1, b**2))))),
        lambda a, b: distance(a, b) / 5**0.5,
        1,
    ),
    "angle": (lambda a, b: tf.acos(cosine(a, b)), angle, 1),
    "opposite": (lambda a, b: tf.asin(tf.clip_by_value(cosine(a, b), -1, 1)), lambda a, b: np.pi / 2 - angle(a, b), -1),
    "sine": (lambda a, b: tf.sqrt(1 - cosine(a, b) ** 2), sine, -1),
    "chord": (lambda a, b: tf.sqrt(2 - 2 * total(unit(a) * unit(b))), lambda a, b: distance(unit(a), unit(b)), 1),
    "area": (
        lambda a, b: tf.sqrt(total(a * a) * total(b * b) - total(a * b) ** 2),
        lambda a, b: sine(a, b) * length(a) * length(b),
        1,
    ),
    "own epsilon": (
        lambda a, b: tf.acos(total(a * b) / (tf.norm(a, axis=1) * tf.norm(b, axis=1) + 1e-8)),
        lambda a, b: tf.acos(total(a * b) / (length(a) * length(b) + 1e-8)),
        1,
    ),
    "law of cosines": (law_of_cosines, arc, 1),
    "haversine": (lambda a, b: 2 * tf.atan2(tf.sqrt(h := haversine(a, b)), tf.sqrt(1 - h)), arc, 1),
}


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_near_and_equal_rows(name):
    formula, reference, sign = ROW_BY_ROW[name]
    a, b = neighbours(5, sign)
    step = optimize(lambda a, b: with_gradients(formula, a, b))
    assert_true(step(a, b), reference, a, b, atol=3e-7 * (name == "opposite"))
    stock = function(lambda a, b: with_gradients(formula, a, b))(a, b)
    assert not np.isfinite(stock[1]).all() or name == "own epsilon"
    np.testing.assert_array_max_ulp(step(a, b)[0][::6], stock[0][::6], 1)
    assert remarks(step) == remarks(step, outcome="repaired")


def test_antipodes():
    a = tf.constant([[1.01379, 0], [0.5, 1], [0.25, -1]])
    b = tf.constant([[-1.01371, 3.14159], [-0.5, 4.1415], [-0.2501, 2.1416]])
    for formula in (law_of_cosines, lambda a, b: 2 * tf.asin(tf.sqrt(haversine(a, b)))):
        assert_true(with_gradients(optimize(formula), a, b), arc, a, b, rtol=2e-7, slopes=5e-3)


def test_parallel_vectors_have_no_angle_and_no_gradient():
    a = tf.constant([[1.0, 1, 4], [1, 5, 6], [0.1, 0.2, 0.7]])
    for result in with_gradients(optimize(lambda a, b: tf.acos(cosine(a, b))), a, a * [[3], [7], [0.5]]):
        np.testing.assert_array_equal(result, 0)


def clusters(columns):
    """Far-apart groups of near places, among them duplicates, and a group that has collapsed to one point."""
    centres = 40 + noise(0, 4, 1, columns) * np.reshape([0.2, 0.2, 0.2, 60], [4, 1, 1])
    points = centres + noise(1, 4, 8, columns) * np.reshape([1e-3, 2e-3, 0, 4e-3], [4, 1, 1])
    points[:, 5] = points[:, 3]
    return tf.constant(points.reshape(32, columns), tf.float32)


ALL_PAIRS = {
    "distance": (lambda a, b: tf.sqrt(expanded(a, b)), distance, 0),
    "own epsilon": (lambda a, b: tf.sqrt(expanded(a, b) + 1e-8), lambda a, b: tf.sqrt(total((a - b) ** 2) + 1e-8), 0),
    "angle": (lambda a, b: tf.acos(cosines(a, b)), angle, 1e-7),
    "sine": (lambda a, b: tf.sqrt(1 - tf.square(cosines(a, -b))), sine, 1e-7),
}


@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
@pytest.mark.parametrize("name", ALL_PAIRS)
def test_all_pairs_of_several_clusters(name, is_open):
    (formula, reference, atol), points = ALL_PAIRS[name], clusters(6)
    a, b = points, points[::-1][:27]
    specs = [tf.TensorSpec([None, 6])] * 2 if is_open else None
    step = graphfix.optimize(lambda a, b: with_gradients(formula, a, b), autograph=False, input_signature=specs)
    assert np.isnan(formula(a, b)).any()
    got = step(a, b)
    assert_true(got, paired(reference), a, b, atol=atol, slopes=3e-3)
    assert name == "own epsilon" or not got[0].numpy()[paired(distance)(a, b) == 0].any()
    if is_open:
        assert [x.shape for x in step(a, b[:0])] == [(32, 0), (32, 6), (0, 6)]
        shapes = [x.shape for op in step.get_concrete_function().graph.get_operations() for x in op.outputs if x.shape]
        assert not [shape for shape in shapes if shape.as_list() == [None, None, 6]]


@pytest.mark.parametrize("name", ["own epsilon", "angle"])
def test_a_training_step_with_and_without_near_pairs(name):
    formula, reference, atol = ALL_PAIRS[name]
    points, kept = tf.Variable(clusters(6), shape=[None, 6]), tf.Variable(clusters(6))

    def on_itself(pairs):
        return lambda a, b: pairs(a, a) + 0 * tf.reduce_sum(b)

    @optimize
    def step():
        value, gradient, _ = with_gradients(on_itself(formula), points + 0, points + 1)
        kept.assign(gradient)
        return value

    for batch in (clusters(6), tf.constant(noise(0, 32, 6), tf.float32)):
        points.assign(batch)
        assert_true([step(), kept], on_itself(paired(reference)), batch, batch, atol=atol, slopes=3e-3)


def test_a_crowd_is_true_or_as_it_was():
    """Points at every scale of distance, which no three rounds of clusters resolve."""
    points = tf.constant(50 + np.cumsum(noise(0, 200, 6) * 10 ** np.linspace(-5, 0.5, 200)[:, None], 0), tf.float32)
    formula = ALL_PAIRS["distance"][0]
    got = graphfix.optimize(formula, input_signature=[tf.TensorSpec([None, 6])] * 2)(points, points).numpy()
    stock, true = function(formula)(points, points).numpy(), paired(distance)(*[tf.cast(points, tf.float64)] * 2)
    assert (np.isclose(got, true, rtol=1e-4, atol=0) | (got == stock) | (np.isnan(got) & np.isnan(stock))).all()
    assert not np.diag(got).any() and np.isnan(got).sum() < np.isnan(stock).sum()


def test_batches_of_pairs_in_any_layout():
    def formula(a, b):  # b is shared by the batch, and its axis comes first
        return tf.sqrt(total(b * b)[:, None, None] + total(a * a) - 2 * tf.einsum("btd,cd->cbt", a, b))

    a, b = tf.reshape(clusters(6), [2, 16, 6]), clusters(6)[::3]
    step = graphfix.optimize(formula, input_signature=[tf.TensorSpec([None, None, 6]), tf.TensorSpec([None, 6])])
    assert_true(with_gradients(step, a, b), lambda a, b: distance(a, b[:, None, None]), a, b)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float64])
def test_other_types(dtype):
    a = tf.cast(noise(0, 8, 5) + 2, dtype)
    b = a * tf.cast(1 + noise(1, 8, 5) * (1e-11 if dtype == tf.float64 else 0.01), dtype)
    formula = ROW_BY_ROW["distance"][0]
    tolerance = {tf.float16: 2e-3, tf.bfloat16: 2e-2, tf.float64: 1e-12}[dtype]
    assert_true(with_gradients(optimize(formula), a, b), distance, a, b, rtol=tolerance, slopes=tolerance)


def test_a_distance_that_underflows_is_no_zero():
    a = tf.constant(noise(0, 64, 3) * 1e-15, tf.float32)
    formula, b = ROW_BY_ROW["distance"][0], a * (1 + 1e-6)
    stock = function(formula)(a, b)
    assert np.isnan(stock).any()
    np.testing.assert_array_equal(optimize(formula)(a, b), stock)


def test_rows_that_are_zero_or_not_finite_spoil_no_other():
    def slope(a, b):
        with tf.GradientTape() as tape:
            tape.watch(a)
            value = tf.acos(cosines(a, b))
        return value, tape.gradient(value, a)

    a = tf.constant([[0.0] * 6, [np.inf] * 6, [np.nan] * 6, [1e-9] * 6, [1, 2, 3, 4, 5, 6]])
    b = tf.constant([[0.0] * 6, [1, 0, 2, 0, 1, 1]])
    for specs in (None, [tf.TensorSpec([None, 6])] * 2):
        for ours, stock in zip(graphfix.optimize(slope, input_signature=specs)(a, b), function(slope)(a, b)):
            np.testing.assert_allclose(ours, stock, rtol=1e-5, atol=1e-7)


def curvature(step, x):
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            value = step(x)
        slope = inner.gradient(value, x)[0, 0]
    return outer.gradient(slope, x).numpy()


def test_second_derivatives_are_true_or_nan():
    def matern(r):
        return (1 + r) * tf.exp(-r)

    step, x = optimize(lambda x: matern(tf.sqrt(expanded(x, x)))), tf.constant([[3.0, 4], [3.01, 4.02], [1, 1]])
    true = curvature(lambda x: matern(paired(distance)(x, x)), tf.cast(x, tf.float64))
    np.testing.assert_allclose(curvature(step, x), true, atol=1e-4)
    assert np.isnan(curvature(step, tf.gather(x, [0, 0, 2]))[0, 0])  # the truth is not what a flat tip would give


def test_the_curvature_under_an_epsilon_at_equal_points():
    formula, reference, _ = ALL_PAIRS["own epsilon"]
    step = graphfix.optimize(lambda x: formula(x, x), input_signature=[tf.TensorSpec([None, 6])])
    x = tf.constant(noise(0, 2, 6)[[0, 0, 1]], tf.float32)
    true = curvature(lambda x: paired(reference)(x, x), tf.cast(x, tf.float64))
    np.testing.assert_allclose(curvature(step, x), true, rtol=1e-4, atol=1e-2)


def test_compiled_vectorized_and_converted():
    points, spec = clusters(6), tf.TensorSpec([None, 6])
    true = paired(distance)(*[tf.cast(points, tf.float64)] * 2)

    def formula(x):
        return tf.sqrt(expanded(x, x))

    step = graphfix.optimize(formula, input_signature=[spec])
    np.testing.assert_allclose(graphfix.optimize(formula, input_signature=[spec], jit_compile=True)(points), true, 1e-4)
    mapped = tf.vectorized_map(step, tf.stack([points] * 2), fallback_to_while_loop=False)
    np.testing.assert_allclose(mapped[1], true, 1e-4)
    model = tf.lite.TFLiteConverter.from_concrete_functions([step.get_concrete_function()], step).convert()
    lite = tf.lite.Interpreter(model_content=model)
    lite.resize_tensor_input(lite.get_input_details()[0]["index"], points.shape)
    lite.allocate_tensors()
    lite.set_tensor(lite.get_input_details()[0]["index"], points)
    lite.invoke()
    np.testing.assert_allclose(lite.get_tensor(lite.get_output_details()[0]["index"]), true, 1e-4)


def test_a_stack_of_layers_grows_in_step_and_none_is_computed_again():
    kernel, codes = tf.constant(noise(0, 3, 3), tf.float32), tf.constant(noise(1, 3, 3), tf.float32)

    def size(layers):
        def network(x, codes):
            for _ in range(layers):
                x = tf.sqrt(expanded(tf.nn.relu(x @ kernel) @ kernel + 1, codes))
            return x

        traced = optimize(lambda x: with_gradients(network, x, codes + x[:1])).get_concrete_function(codes)
        assert {remark.outcome for remark in remarks(traced) if remark.rule in RULES} == {"repaired"}
        assert op_types(traced).count("Relu") == layers
        return len(op_types(traced))

    two, three, six = map(size, (2, 3, 6))
    assert 100 < (six - three) / 3 <= three - two


def test_behind_a_deep_network():
    def network(x):
        for _ in range(12):
            x += 1e-3 * tf.nn.relu(x @ tf.eye(6))
        return x

    step = optimize(lambda x: (y := network(x), tf.sqrt(expanded(y, y)), tf.acos(cosines(y, y))))
    points, distances, angles = step(clusters(6))
    np.testing.assert_allclose(distances, paired(distance)(*[tf.cast(points, tf.float64)] * 2), rtol=1e-4)
    np.testing.assert_allclose(angles, paired(angle)(*[tf.cast(points, tf.float64)] * 2), rtol=1e-4, atol=1e-7)


def moments(x, epsilon=0.0):
    mean = tf.reduce_mean(x, 0)
    return mean, tf.sqrt(tf.reduce_mean(x * x, 0) - mean**2 + epsilon)


@pytest.mark.parametrize("epsilon", [0, 1e-4])
@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float32])
def test_a_variance_over_an_open_batch(dtype, epsilon):
    columns = [[1, 2, 4], [100, 100.5, 101], [128.2] * 3, [0.1, 0.1001, 0.1002], [1, np.inf, 2]]
    x = tf.cast(np.transpose(columns), dtype)
    step = graphfix.optimize(lambda x: moments(x, epsilon), input_signature=[tf.TensorSpec([None, 5], dtype)])
    (mean, deviation), exact = step(x), np.float64(x)
    tolerance = {tf.float16: 2e-3, tf.bfloat16: 2e-2, tf.float32: 1e-5}[dtype]
    np.testing.assert_allclose(np.float64(mean), exact.mean(0), rtol=tolerance)
    np.testing.assert_allclose(np.float64(deviation), [*np.sqrt(exact[:, :4].var(0) + epsilon), np.nan], rtol=tolerance)


def test_a_variance_that_underflows_is_no_zero():
    x = tf.constant(1e-14 * (1 + 1e-6 * noise(0, 3, 16)), tf.float32)
    deviation, stock = (decorate(lambda x: moments(x)[1])(x) for decorate in (optimize, function))
    assert np.isnan(stock).any()
    np.testing.assert_array_equal(deviation, stock)


@pytest.mark.parametrize("epsilon", [0, 1e-5])
def test_the_standard_score_of_a_constant_is_zero(epsilon):
    def score(x):
        mean, deviation = moments(x)
        return (x - mean) / (deviation + epsilon if epsilon else deviation)

    x = np.float32([[128.2] * 7, [1, 2, 3, 4, 5, 6, 8]]).T
    want = (x[:, 1] - x[:, 1].mean()) / (x[:, 1].std() + epsilon)
    np.testing.assert_allclose(optimize(score)(x), np.transpose([0 * want, want]), rtol=1e-5)


def test_the_distances_of_normalised_vectors():
    step = optimize(lambda x: (y := tf.math.l2_normalize(x, 1), tf.sqrt(expanded(y, y))))
    points, distances = step(clusters(6))
    np.testing.assert_allclose(distances, paired(distance)(*[tf.cast(points, tf.float64)] * 2), rtol=1e-4)


def test_a_shift_does_not_round_a_spread_away():
    x = tf.constant([[1.0, 5], [1.00001, 5], [1.00002, 5]])
    deviation = optimize(lambda x, shift: moments(x / 3 + shift)[1])(x, tf.constant([1000.0, 7]))
    np.testing.assert_allclose(deviation, np.float64(x).std(0) / 3, rtol=1e-5)
