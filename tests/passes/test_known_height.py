import numpy as np
import tensorflow as tf
from support import remarks

import graphfix


def after_a_loop(decorate, call=tf.function):
    """The step, and the rows that it reads after two turns that each halve the looked-up ones."""
    table = tf.Variable(tf.ones([8, 2]))

    @decorate(jit_compile=True)
    def step(ids):
        for _ in tf.range(2):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(call(lambda: tf.gather(table, ids))() ** 2)
            table.assign(tf.sort(table - tf.convert_to_tensor(tape.gradient(loss, table)) / 4))
        return tf.gather(table, ids)

    return step, step(tf.constant([1, 5])).numpy()


def test_stock_xla_reads_the_table_as_it_was_before_the_loop():
    np.testing.assert_array_equal(after_a_loop(tf.function)[1], 1)


def test_the_rows_are_current():
    step, rows = after_a_loop(graphfix.optimize)
    np.testing.assert_array_equal(rows, 0.25)
    assert remarks(step, "known-height", "repaired")


def test_a_lookup_in_the_step_itself_is_left_alone():
    step, rows = after_a_loop(graphfix.optimize, call=lambda function: function)
    np.testing.assert_array_equal(rows, 0.25)
    assert not remarks(step, "known-height")
