import functools

import numpy as np
import pytest
import tensorflow as tf
from support import remarks

import graphfix


def in_a_call(table, ids):
    return tf.function(lambda: tf.gather(table, ids))()


def in_a_branch(table, ids):
    return tf.cond(ids[0] > 0, lambda: tf.gather(table, ids), lambda: tf.zeros([2, 2]))


def after_a_loop(decorate, look_up):
    """The step, and the rows that it reads after two turns that each halve the looked-up ones."""
    table = tf.Variable(tf.ones([8, 2]))

    @decorate(jit_compile=True)
    def step(ids):
        for _ in tf.range(2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(look_up(table, ids) ** 2)
            table.assign(tf.sort(table - tf.convert_to_tensor(tape.gradient(loss, table)) / 4))
        return tf.gather(table, ids)

    return step, step(tf.constant([1, 5])).numpy()


@pytest.mark.parametrize("look_up", [in_a_call, in_a_branch])
def test_the_rows_are_current_where_stock_xla_reads_them_as_they_were(look_up):
    np.testing.assert_array_equal(after_a_loop(tf.function, look_up)[1], 1)
    step, rows = after_a_loop(graphfix.optimize, look_up)
    np.testing.assert_array_equal(rows, 0.25)
    assert remarks(step, "known-height", "repaired")


def test_a_lookup_in_the_step_itself_is_left_alone():
    step, rows = after_a_loop(graphfix.optimize, tf.gather)
    np.testing.assert_array_equal(rows, 0.25)
    assert not remarks(step, "known-height") and not remarks(step, "current-table")


@pytest.mark.parametrize("look_up", [in_a_call, in_a_branch])
def test_the_rows_are_current_even_where_the_table_stays_a_constant(look_up):
    step, rows = after_a_loop(functools.partial(graphfix.optimize, disable="known-height"), look_up)
    np.testing.assert_array_equal(rows, 0.25)
    assert remarks(step, "current-table", "repaired")
