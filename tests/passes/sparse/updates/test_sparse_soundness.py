"""Hand-written updates that look like ones which can be made sparse. Whatever is done, the result is the dense one."""

import numpy as np
import pytest
import tensorflow as tf
from training import ROWS, WIDTH, assert_equal_to_dense, assert_sparse, batches, lookup_loss

import graphfix


def train(decorate, update, variants):
    start = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float32)
    w, m, v = (tf.Variable(value) for value in (start, 0 * start, 0 * start))

    @decorate(autograph=False)
    def step(ids, targets, *variant):
        with tf.GradientTape() as tape:
            loss = lookup_loss(w, ids, targets)
        update(tf.convert_to_tensor(tape.gradient(loss, w)), w, m, v, *variant)

    for index, batch in enumerate(batches(12)):
        step(*batch, *variants[index % len(variants)])
    return w.numpy(), start


def assert_same_as_dense(update, variants=((),)):
    assert_equal_to_dense(train(graphfix.optimize, update, variants)[0], *train(tf.function, update, variants))


def scaled_by_a_function_of_the_table(g, w, m, v):
    m.assign(0.9 * m + g * tf.nn.softmax(w))
    w.assign_sub(0.5 * m)


def scaled_by_neighbouring_rows(g, w, m, v):
    m.assign(0.9 * m + g * tf.roll(w, 1, 0))
    w.assign_sub(0.01 * m)


def scaled_by_a_function_of_the_new_slot(g, w, m, v):
    m.assign_add(g * g)
    w.assign_sub(0.01 * g * tf.nn.softmax(m) * tf.sqrt(m))


def reading_before_and_after_another_write(g, w, m, v):
    old = m.read_value()
    m.scatter_nd_add([[0], [1]], tf.ones([2, WIDTH]))
    w.assign_sub(0.1 * g * (1 + m - old))


def maximum_of_a_negated_row(g, w, m, v):
    w.assign(tf.maximum(g - 0.9 * w, 0))


def maximum_with_a_signed_slot(g, w, m, v):
    v.assign(0.5 * v + g)
    w.assign(tf.maximum(w, v))


def dividing_by_a_signed_slot(g, w, m, v):
    m.assign(0.8 * m + g)
    v.assign(0.95 * v + g)
    w.assign_sub(0.01 * m / (v + 0.3))


@pytest.mark.parametrize(
    "update",
    [
        scaled_by_a_function_of_the_table,
        scaled_by_neighbouring_rows,
        scaled_by_a_function_of_the_new_slot,
        reading_before_and_after_another_write,
        maximum_of_a_negated_row,
        maximum_with_a_signed_slot,
        dividing_by_a_signed_slot,
    ],
)
def test_look_alikes_equal_dense(update):
    assert_same_as_dense(update)


def test_traces_with_different_constants_take_turns():
    def adam(g, w, m, v, epsilon):
        m.assign(0.9 * m + 0.1 * g)
        v.assign(0.999 * v + 0.001 * g * g)
        w.assign_sub(0.1 * m / (tf.sqrt(v) + epsilon))

    assert_same_as_dense(adam, [(0.1,), (1e-7,)])


@pytest.mark.parametrize("keep", [lambda m, reset: 0.0, lambda m, reset: tf.where(reset, 0.0, m)], ids=["always", "if"])
def test_an_overwritten_row_loses_its_nan(keep):
    latest = tf.Variable(tf.zeros([ROWS, WIDTH]))

    @graphfix.optimize
    def record(ids, value):
        rows = tf.math.unsorted_segment_sum(tf.fill([1, WIDTH], value), ids, ROWS)
        latest.assign(keep(latest, value > 0) + rows)

    record(tf.constant([3]), tf.constant(np.nan))
    record(tf.constant([5]), tf.constant(2.0))
    assert_sparse(record)
    np.testing.assert_array_equal(latest.numpy()[:, 0], 2.0 * (np.arange(ROWS) == 5))
