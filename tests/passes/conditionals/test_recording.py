"""A branch is traced in a graph of its own: nothing leaves it but its results, and its gradients stay right."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from conditionals import check
from support import with_rules

import graphfix

X = np.float32([0.5, 3, -2])
SHAPES = pytest.mark.parametrize("shape", [[3], [None]], ids=["known", "unknown"])


def replaces_last(x):
    layers = [x, x + 0]
    if x > 1:
        layers[-1] = 10 * x
    return layers[-1]


def appends(x):
    terms = [x]
    if x > 1:
        terms.append(10 * x)
    return tf.add_n(terms)


def updates(x):
    named = {"y": x}
    tf.cond(x > 1, lambda: named.update(y=tf.constant(0.0)) or x, lambda: x)
    return named["y"] + x


def reaches_the_other_branch(x):
    kept = []
    return tf.cond(x > 1, lambda: kept.append(10 * x) or x, lambda: kept[0])


class Penalized(keras.layers.Layer):
    def call(self, x):
        if x > 1:
            self.add_loss(tf.reduce_sum(x))
        return x


def adds_loss(x, layer=Penalized()):  # noqa: B008
    return tf.reduce_sum(layer(x)) + sum(layer.losses)


@SHAPES
@pytest.mark.parametrize("fn", [replaces_last, appends, updates, reaches_the_other_branch, adds_loss])
def test_a_tensor_that_escapes_its_branch_is_out_of_scope(fn, shape):
    with pytest.raises(Exception, match="out of scope"):
        graphfix.optimize(fn, input_signature=[tf.TensorSpec(shape)])(X)


class Fined(keras.layers.Layer):
    def call(self, x):
        fine = tf.reduce_sum(x)
        if x > 1:
            self.add_loss(fine)
        return x


def swaps_last(x, other):
    layers = [x]
    if x > 1:
        layers[-1] = other
    return layers[-1]


def swaps_in_a_tensor(x):
    return swaps_last(x, -x)


def swaps_in_a_number(x):
    return swaps_last(x, 0.0)


@pytest.mark.parametrize("fn", [swaps_in_a_tensor, swaps_in_a_number, Fined()])
def test_a_list_that_would_change_for_every_element_is_refused(fn):
    with pytest.raises(ValueError, match="which tensors a Python list or dict holds"):
        graphfix.optimize(lambda x: fn(x))(tf.constant(X))


def test_with_one_element_such_a_list_changes_as_under_tf_function():
    ours, stock = (
        decorate(swaps_in_a_tensor, input_signature=[tf.TensorSpec([None])])
        for decorate in (graphfix.optimize, tf.function)
    )
    check(ours(X[:1]), stock(X[:1]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="which tensors a Python list or dict holds"):
        ours(X)


def test_an_item_that_autograph_tracks_is_selected():
    def replaces(x):
        layers, named = [x], {"y": x}
        if x > 1:
            layers[0], named["y"] = 10 * x, -x
        return layers[0], named["y"]

    check(graphfix.optimize(replaces)(tf.constant(X)), (np.where(X > 1, 10 * X, X), np.where(X > 1, -X, X)))


@tf.custom_gradient
def steeper(x):
    square = x * x
    return x, lambda upstream: upstream * square


@SHAPES
@pytest.mark.parametrize("is_inside", [True, False], ids=["tape inside", "tape outside"])
@pytest.mark.parametrize("special", [steeper, tf.function(steeper)], ids=["direct", "in a call"])
def test_a_custom_gradient_in_a_branch_keeps_its_tensors(shape, is_inside, special):
    w, labels = tf.Variable(2.0), np.float32([1, 2, np.nan])

    def forward(x, y):
        return (tf.math.log(special(w * x)) - y) ** 2 if x > 0 else w * x

    def slope(fn, x, y):
        with tf.GradientTape() as tape:
            result = fn(x, y)
        return tape.gradient(result, w)

    options = {"input_signature": [tf.TensorSpec(shape)] * 2}
    if is_inside:
        got = graphfix.optimize(lambda x, y: slope(forward, x, y), **options)(X, labels)
    else:
        got = slope(graphfix.optimize(forward, **options), X, labels)
    x, y = X[:2], labels[:2]
    check(got, (2 * (np.log(2 * x) - y) * 2 * x * x).sum() + X[2])


DOMAINS = {
    "log": (tf.math.log, 0.0),
    "log1p": (tf.math.log1p, -1.0),
    "sqrt": (tf.sqrt, -1.0),
    "rsqrt": (tf.math.rsqrt, 0.0),
    "reciprocal": (tf.math.reciprocal, 0.0),
    "pow": (lambda x: x**1.5, -1.0),
    "exp": (tf.exp, 200.0),
    "lgamma": (tf.math.lgamma, 0.0),
    "sinh": (tf.sinh, 200.0),
    "custom gradient": (lambda x: tf.nn.silu(tf.sqrt(x)), -1.0),
    "asin": (tf.asin, 2.0),
    "acos": (tf.acos, 2.0),
    "atanh": (tf.atanh, 1.0),
    "divide": (lambda x: 1 / (x + 1), -1.0),
}


@pytest.mark.parametrize(("steep", "harmful"), DOMAINS.values(), ids=DOMAINS)
def test_an_element_outside_a_domain_is_guarded_before_any_rule_runs(steep, harmful):
    def slope(x, formula):
        with tf.GradientTape() as tape:
            tape.watch(w := tf.constant(1.0))
            y = formula(x, lambda: w * steep(w * x))
        return tape.gradient(y, w)

    step = with_rules()(lambda x: slope(x, lambda x, fn: tf.cond(tf.equal(x, 0.25), fn, lambda: 0.0)))
    check(step(tf.constant([0.25, harmful])), slope(0.25, lambda _, fn: fn()))


def test_numbers_that_their_default_type_cannot_tell_apart_are_not_guessed():
    def step(x):
        return x if x > 1 else 1e-50 if x > 0 else 0.0

    with pytest.raises(ValueError, match=r"float32 cannot tell .* tf\.float64"):
        graphfix.optimize(step)(tf.constant(X, tf.float64))


@pytest.mark.parametrize("call", [tf.identity, tf.function(tf.identity)], ids=["copied", "kept as a function"])
def test_a_custom_gradient_may_close_over_a_tensor_from_outside_its_branch(call):
    def forward(x):
        doubled = 2 * x
        return (call(steeper_by(doubled, doubled)) if x > 0 else x) + tf.sqrt(tf.reduce_sum(x * x))

    def steeper_by(factor, x):
        return tf.custom_gradient(lambda x: (x, lambda upstream: upstream * factor))(x)

    with tf.GradientTape() as tape:
        tape.watch(x := tf.constant(X))
        y = graphfix.optimize(forward)(x)
    check(tape.gradient(y, x), np.where(X > 0, 4 * X, 1) + 3 * X / np.linalg.norm(X))
