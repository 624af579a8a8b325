"""Gradients through an elementwise conditional, against derivatives worked by hand."""

import numpy as np
import pytest
import tensorflow as tf
from conditionals import ANY_ROWS, X, check, decorated, leaky, rewritten, run

from graphfix._errors import GraphfixError

W = 1.5


@pytest.fixture(params=[decorated, rewritten])
def repair(request):
    return request.param


def piece(x, w):
    return tf.cond(x > 0, lambda: w * tf.exp(x), lambda: w * w)


def slopes(fn, x, w):
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.reduce_sum(fn(x, w) ** 2)
    return tape.gradient(loss, [x, w])


def by_hand():
    w, grown = W, np.exp(2 * X)
    return [np.where(X > 0, 2 * w * w * grown, 0), np.where(X > 0, 2 * w * grown, 4 * w**3).sum()]


@pytest.mark.parametrize("spec", [tf.TensorSpec([2, 3]), tf.TensorSpec([None, None])])
def test_tape_inside(repair, jit_compile, spec):
    w = tf.Variable(W)
    got = run(repair, lambda x: slopes(piece, x, w), X, specs=[spec], jit_compile=jit_compile)
    check(got, by_hand())


def test_tape_outside(repair, jit_compile):
    w = tf.Variable(W)
    step = repair(lambda x: piece(x, w), ANY_ROWS, jit_compile=jit_compile)
    check(slopes(lambda x, _: step(x), tf.constant(X), w), by_hand())


def test_through_a_called_function(repair):
    w = tf.Variable(W)
    check(run(repair, lambda x: slopes(tf.function(piece), x, w), X), by_hand())


def test_second_order(repair, jit_compile):
    w = tf.Variable(W)

    def step(x):
        with tf.GradientTape() as outer:
            outer.watch(x)
            slope = slopes(piece, x, w)[1]
        return outer.gradient(slope, [x, w])

    want = [
        np.where(X > 0, 4 * W * np.exp(2 * X), 0),
        np.where(X > 0, 2 * np.exp(2 * X), 12 * W**2).sum(),
    ]
    check(run(repair, step, X, jit_compile=jit_compile), want)


def test_nested_cases_with_one_flag_an_example(repair, jit_compile):
    def step(x, index):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.switch_case(index, [lambda: tf.cond(x > 0, lambda: tf.exp(x), lambda: x * x), lambda: tf.sin(x)])
        return tape.gradient(y, x)

    want = np.stack([np.where(X > 0, np.exp(X), 2 * X)[0], np.cos(X)[1]])
    check(run(repair, step, X, np.int32([0, 1]), jit_compile=jit_compile), want)


def test_a_lookup_keeps_its_sparse_gradient(repair):
    table = tf.Variable(np.ones([4, 3], np.float32))

    def step(ids):
        with tf.GradientTape() as tape:
            y = tf.cond(ids > 1, lambda: 2 * tf.gather(table, ids), lambda: 5 * tf.gather(table, (ids + 1) % 4))
        return tape.gradient(y, table)

    gradient = run(repair, step, np.int32([3, 0, 3, 1, 2]), specs=[tf.TensorSpec([None], tf.int32)])
    assert isinstance(gradient, tf.IndexedSlices)
    check(tf.convert_to_tensor(gradient), np.outer([0, 5, 7, 4], np.ones(3)))


def test_a_loop_that_was_differentiated_needs_the_source():
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.while_loop(lambda i, v: i < 2, lambda i, v: (i + 1, leaky(v)), [0, x])[1]
        return tape.gradient(y, x)

    check(run(decorated, step, X), np.where(X > 0, 1, 1 / 16))
    with pytest.raises(GraphfixError, match="gradient has been taken already"):
        run(rewritten, step, X)
