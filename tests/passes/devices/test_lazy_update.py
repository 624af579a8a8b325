import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import line_of, remarks

import graphfix

legacy, v1 = tf_keras.optimizers.legacy, tf.compat.v1.train


def trained(optimizer, jit_compile=False):
    """The step, and row 0 before and after a batch that leaves it idle."""
    table = tf.Variable(tf.ones([4, 2]))

    @graphfix.optimize(jit_compile=jit_compile)
    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, ids))
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])

    step(tf.constant([0]))
    before = table.numpy()[0]
    step(tf.constant([1]))
    return step, before, table.numpy()[0]


@pytest.mark.parametrize(
    "make",
    [
        lambda: legacy.SGD(0.1, momentum=0.9),
        lambda: legacy.RMSprop(0.1, momentum=0.9),
        lambda: legacy.Adamax(0.1),
        lambda: legacy.Nadam(0.1),
        lambda: v1.MomentumOptimizer(0.1, 0.9),
        lambda: v1.ProximalAdagradOptimizer(0.1, l2_regularization_strength=1.0),
    ],
)
def test_a_lazy_update_stays_lazy_and_the_log_says_so(make, jit_compile):
    step, before, after = trained(make(), jit_compile)
    assert (before < 1).all()
    np.testing.assert_array_equal(after, before)
    [remark] = [remark for remark in remarks(step) if "is lazy" in remark.message]
    assert remark.line == line_of(trained, "apply_gradients")


@pytest.mark.parametrize(
    "make",
    [
        lambda: legacy.Adagrad(0.1),
        lambda: legacy.Adam(0.1),
        lambda: legacy.RMSprop(0.1, centered=True),
        lambda: v1.AdamOptimizer(0.1),
        lambda: v1.MomentumOptimizer(0.1, 0.0),
        lambda: v1.ProximalAdagradOptimizer(0.1),
    ],
)
def test_an_update_that_equals_the_dense_one_is_not_called_lazy(make):
    assert not remarks(trained(make())[0], "lazy-update")
