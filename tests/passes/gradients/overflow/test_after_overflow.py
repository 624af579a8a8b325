"""A normalised vector whose squares overflowed is a false 0. No repair may start from it, wherever that repair is."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from judge.examples import run
from support import op_types, remarks

import graphfix

HUGE, ORDINARY = np.float32([[3e21, -4e21]]), np.float32([[3, -4], [0, 0]])
unchecked = graphfix.optimize(disable="after-overflow")


def guarded(x):
    return x * tf.math.rsqrt(tf.reduce_sum(x * x, -1, keepdims=True) + 1e-12)


def unit(x):
    x = x @ np.eye(2, dtype=np.float32)  # as in a network, a product hides where a zero came from
    return x / tf.sqrt(tf.reduce_sum(x * x, -1, keepdims=True))


def unit_by_inverse(x):
    x = x @ np.eye(2, dtype=np.float32)
    return x * tf.math.rsqrt(tf.reduce_sum(x * x, -1, keepdims=True))


def looped(*layers):
    def body(turn, x):
        for layer in layers:
            x = layer(x)
        return turn + 1, x

    return lambda x: tf.while_loop(lambda turn, _: turn < 2, body, [0, x], maximum_iterations=2)[1]


def branched(layer):
    return lambda x: tf.cond(x[0, 0] >= 0, lambda: layer(x), lambda: x)


def twice(layer):
    return lambda x: layer(layer(x))


PLACES = {
    "one graph": lambda: [guarded, unit],
    "two repaired inverses": lambda: [unit_by_inverse, unit_by_inverse],
    "the norm in a call": lambda: [tf.function(guarded), unit],
    "the repair in a call": lambda: [guarded, tf.function(unit)],
    "each in a call": lambda: [tf.function(guarded), tf.function(unit)],
    "one function, called twice": lambda: [twice(tf.function(unit))],
    "the norm in a compiled call": lambda: [tf.function(guarded, jit_compile=True), unit],
    "the norm in a branch": lambda: [branched(guarded), unit],
    "the norm in a loop": lambda: [looped(guarded), unit],
    "the repair in a loop": lambda: [guarded, looped(unit)],
    "the turn before": lambda: [looped(unit)],
    "nested loops": lambda: [looped(looped(guarded)), unit],
    "the repair in nested loops": lambda: [looped(looped(unit))],
    "the repair in a branch in a loop": lambda: [looped(branched(unit))],
    "the repair in a loop in a branch": lambda: [branched(looped(unit))],
    "a function with a loop, called twice": lambda: [twice(tf.function(looped(unit)))],
    "the norm in a call in a loop": lambda: [looped(tf.function(guarded)), unit],
}


def network_of(layers):
    def network(x):
        for layer in layers:
            x = layer(x)
        return x

    return network


def with_gradient(network):
    def both(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            value = network(x)
            loss = tf.reduce_sum(value[:, 0])
        return value, tape.gradient(loss, x)

    return both


def check(both):
    """Every network here computes `x / norm(x)`. The slope of its first element is `[y * y, -x * y] / norm ** 3`."""
    assert np.isnan(both(tf.constant(HUGE))[0]).all()
    value, gradient = both(tf.constant(ORDINARY))
    np.testing.assert_allclose(value, [[0.6, -0.8], [0, 0]], rtol=1e-6)
    np.testing.assert_allclose(gradient, [[16 / 125, 12 / 125], [0, 0]], rtol=1e-5)


@pytest.mark.parametrize("inside", [False, True], ids=["tape outside", "tape inside"])
@pytest.mark.parametrize("place", PLACES)
def test_a_false_zero_stays_loud_and_a_real_one_is_repaired(place, inside):
    def built(decorate):
        network = network_of(PLACES[place]())
        return decorate(with_gradient(network)) if inside else with_gradient(decorate(network))

    assert np.isnan(built(tf.function)(tf.constant(ORDINARY))[0][1]).all()
    check(built(graphfix.optimize))
    np.testing.assert_array_equal(built(unchecked)(tf.constant(HUGE))[0], [[0, 0]])


@pytest.mark.parametrize(
    "place", ["one graph", "the norm in a branch", "the turn before", "the repair in nested loops"]
)
def test_under_xla(place):
    check(graphfix.optimize(with_gradient(network_of(PLACES[place]())), jit_compile=True))


@pytest.mark.parametrize("place", ["each in a call", "one function, called twice", "the norm in a loop"])
def test_in_a_saved_model_that_is_rewritten_twice(place, tmp_path):
    model = tf.Module()
    model.f = tf.function(network_of(PLACES[place]()), input_signature=[tf.TensorSpec([None, 2])])
    tf.saved_model.save(model, tmp_path / "stock")
    graphfix.rewrite_saved_model(tmp_path / "stock", tmp_path / "once")
    again = graphfix.rewrite_saved_model(tmp_path / "once", tmp_path / "twice")
    assert not [remark for remark in again.remarks if remark.outcome == "repaired"]
    loaded = tf.saved_model.load(tmp_path / "twice")
    check(with_gradient(loaded.f))


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: tf.math.l2_normalize(x, -1),
        lambda: lambda x: tf.math.divide_no_nan(x, tf.norm(x, axis=-1, keepdims=True)),
        lambda: lambda x: x / tf.maximum(tf.math.reduce_euclidean_norm(x, -1, keepdims=True), 1e-6),
        lambda: lambda x: x / (1 + x * x),
        keras.layers.LayerNormalization,
        tf_keras.layers.LayerNormalization,
    ],
    ids=["l2_normalize", "tf.norm", "reduce_euclidean_norm", "a square", "Keras", "tf-keras"],
)
def test_each_way_to_hide_an_overflow(make):
    layer = make()
    np.testing.assert_array_equal(layer(tf.constant(HUGE)), [[0, 0]])
    step = graphfix.optimize(network_of([layer, unit]))
    assert np.isnan(step(tf.constant(HUGE))).all()
    np.testing.assert_array_equal(step(tf.zeros([1, 2])), [[0, 0]])
    assert remarks(step, outcome="repaired")


@pytest.mark.parametrize("tape", ["outside", "returned", "training"])
@pytest.mark.parametrize(
    "text",
    [
        "t = norm(x); x = tanh(t) * x / t; t = norm(x); tanh(t) * x / t",
        "log(cosh(norm(x)))",
        "sqrt(sum(square(normalize(x) @ c([[1, 2], [0, 1]]))))",
        "p = abs(normalize(x) @ c([[1, 2], [0, 1]])); p * log(p)",
    ],
)
def test_no_kind_of_repair_hides_it(text, tape):
    def is_finite(decorate):
        return [np.isfinite(result).any() for result in run(text, tf.constant(HUGE), decorate, tape)[:2]]

    assert is_finite(graphfix.optimize) == is_finite(tf.function)


def test_a_row_that_overflows_leaves_the_same_norm_safe_in_other_rows():
    value = graphfix.optimize(unit)(tf.concat([HUGE, ORDINARY], 0))
    np.testing.assert_allclose(value[1:], [[0.6, -0.8], [0, 0]], rtol=1e-6)


def test_a_mask_still_drops_rows_that_are_padded_with_huge_numbers():
    @graphfix.optimize
    def loss(x, mask):
        return tf.reduce_sum(mask * tf.math.log(tf.abs(guarded(x))))

    found = loss(tf.concat([HUGE, ORDINARY[:1]], 0), tf.constant([[0.0], [1.0]]))
    np.testing.assert_allclose(found, np.log(0.6 * 0.8), rtol=1e-6)


def _forces(points):
    gaps = points[:, None] - points[None]
    squares = tf.reduce_sum(gaps * gaps, -1) + np.diag(np.float32([np.inf] * 3))
    return unit(tf.einsum("ij,ijk->ik", 1 / squares, gaps))


def _nearest(points):
    weights = tf.exp(-tf.norm(points, axis=-1))
    return weights / tf.reduce_sum(weights)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (_forces, [[-1, 0], [0, 0], [1, 0]], [[-1, 0], [0, 0], [1, 0]]),
        (lambda x: unit(tf.where([[True], [False]], guarded(x), 0.0)), [[3, 4], [np.inf] * 2], [[0.6, 0.8], [0, 0]]),
        (lambda x: unit(x[1:] / tf.square(x[0])), [[1, np.inf], [3, 4], [0, 0]], [[1, 0], [0, 0]]),
        (_nearest, [[300, 400], [400, 300], [np.inf] * 2], [0.5, 0.5, 0]),
        (_nearest, [[300, 400], [400, 300], [1e30] * 2], [0.5, 0.5, 0]),
        (lambda x: tf.math.log(tf.nn.softmax(200 * guarded(x)))[0], [[3, -4], [1e30] * 2], [0, -280]),
        (lambda x: tf.cast(tf.norm(x[0]) < 9, tf.float32) * tf.math.log(x[1]), [[1e30] * 2, [0, 0]], [0, 0]),
    ],
    ids=["a diagonal", "a masked row", "a variance", "infinite padding", "huge padding", "a log-softmax", "a test"],
)
def test_an_infinity_that_spoils_nothing_leaves_the_repairs_on(function, x, expected):
    np.testing.assert_allclose(graphfix.optimize(function)(tf.constant(x, tf.float32)), expected, rtol=1e-6)


def test_an_overflow_shows_beside_a_masked_infinity():
    step = graphfix.optimize(lambda x: unit(tf.where([[True], [False]], guarded(x), 1.0)))
    assert np.isnan(step(tf.concat([HUGE, [[np.inf, 0]]], 0))[0]).all()


def test_a_result_that_the_caller_drops_is_still_not_computed():
    both = tf.function(lambda x, ids: (guarded(x), guarded(tf.gather(x, ids))))
    step = graphfix.optimize(lambda x, ids: unit(both(x, ids)[0]))
    np.testing.assert_allclose(step(tf.constant(ORDINARY), tf.constant([-1])), [[0.6, -0.8], [0, 0]], rtol=1e-6)


def test_a_function_with_many_callers_is_not_copied():
    concrete = graphfix.optimize(network_of([*[tf.function(guarded)] * 30, unit])).get_concrete_function(HUGE)
    assert op_types(concrete).count("Sum") == 2
    assert np.isnan(graphfix.optimize(network_of([*[tf.function(guarded)] * 30, unit]))(HUGE)).all()


def test_a_fused_norm_still_converts_to_tflite():
    step = graphfix.optimize(network_of([tf_keras.layers.LayerNormalization(), unit]))
    concrete = step.get_concrete_function(tf.TensorSpec([2, 2]))
    model = tf.lite.TFLiteConverter.from_concrete_functions([concrete], step).convert()
    lite = tf.lite.Interpreter(model_content=model)
    lite.allocate_tensors()
    lite.set_tensor(lite.get_input_details()[0]["index"], ORDINARY)
    lite.invoke()
    found = lite.get_tensor(lite.get_output_details()[0]["index"])
    np.testing.assert_allclose(found, [[0.5**0.5, -(0.5**0.5)], [0, 0]], rtol=1e-5)
