"""An update that a conditional chooses by a scalar is as sparse as one that `tf.where` chooses."""

import keras
import pytest
import tensorflow as tf
from support import remarks
from training import assert_same_state, assert_trains_as_dense, batches, graph_that_runs, pair


class ByHand:
    def build(self, tables):
        self.variables = [tf.Variable(tf.zeros_like(tables[0])) for _ in range(2)]
        self.count = tf.Variable(0.0)

    def apply_gradients(self, pairs):
        [(gradient, table)] = pairs
        self.update(tf.convert_to_tensor(gradient), table, self.count.assign_add(1.0), *self.variables)


class Rectified(ByHand):
    def update(self, g, table, t, m, v):
        mean, root = m.assign(0.9 * m + 0.1 * g), tf.sqrt(v.assign(0.99 * v + 0.01 * g * g)) + 1e-7
        table.assign_sub(0.01 * tf.cond(t > 5, lambda: mean / root, lambda: mean))


class Lookahead(ByHand):
    def update(self, g, table, t, m, slow):
        table.assign_sub(0.01 * m.assign(0.9 * m + g))
        tf.cond(t % 5 == 0, lambda: (table.assign(slow.assign_add(0.5 * (table - slow))), None)[1], lambda: None)


class WritingOnBothSides(ByHand):
    def update(self, g, table, t, m, average):
        def keep():
            average.assign(0.5 * average + 0.5 * table)
            m.assign(0.5 * m + g)

        def move():
            table.assign_sub(0.01 * m.assign(0.9 * m + g))

        tf.cond(t % 3 == 0, keep, move)


class Rolling(ByHand):
    def update(self, g, table, t, m, _):
        table.assign_sub(0.01 * m.assign(0.9 * m + g))
        tf.cond(t % 5 == 0, lambda: (table.assign(table / tf.norm(table)), None)[1], lambda: None)


def overwriting():
    return keras.optimizers.Adam(0.01, use_ema=True, ema_momentum=0.5, ema_overwrite_frequency=4)


@pytest.mark.parametrize("make", [Rectified, Lookahead, WritingOnBothSides, overwriting])
def test_it_is_sparse_and_equals_dense(make, path):
    assert_trains_as_dense(make, batches(17))


def test_an_average_beside_accumulation_takes_one_pass_and_says_why():
    ours, dense = pair(lambda: keras.optimizers.Adam(0.01, use_ema=True, gradient_accumulation_steps=3))
    ours.run(batches(10)), dense.run(batches(10))
    assert_same_state(ours, dense)
    [table] = [remark.table for remark in remarks(ours.step, "sparse-apply")]
    assert table.method == "one pass" and "use_ema" in table.cause


def test_a_conditional_stays_where_running_both_sides_would_gain_nothing():
    ours, dense = pair(Rolling)
    ours.run(batches(7)), dense.run(batches(7))
    assert_same_state(ours, dense)
    assert any("If" in op.type for op in graph_that_runs(ours.step, *batches(1)[0]).get_operations())
