"""What IndexedSlices say of their shape, and which optimizers are still handed them."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import remarks

import graphfix

IDS, VALUES = np.int32([1, 3, 1]), np.float32([[1, 2], [3, 4], [5, 6]])
DENSE = np.float32([[0, 0], [6, 8], [0, 0], [3, 4]])


def test_slices_answer_for_their_shape_as_a_tensor_does():
    @graphfix.optimize(autograph=False)
    def step(values):
        g = tf.IndexedSlices(values, tf.constant(IDS), tf.constant([4, 2]))
        assert (g.get_shape().as_list(), g.ndim) == ([4, 2], 2)
        g.set_shape([4, None])
        assert values.shape == [3, 2] and not hasattr(g, "numpy")
        with pytest.raises(ValueError, match="not compatible"):
            g.set_shape([5, 2])
        with pytest.raises(TypeError):
            list(g)  # indexing alone would make Python iterate for ever
        with tf.init_scope():
            assert not hasattr(g, "get_shape")

    step.get_concrete_function(tf.TensorSpec([None, None]))
    assert not hasattr(tf.IndexedSlices(VALUES, IDS), "get_shape")


def lazy_momentum(optimizer, gradient, variable):
    velocity = getattr(optimizer.velocity, "_value", optimizer.velocity)
    if isinstance(gradient, tf.IndexedSlices):
        rows = 0.9 * tf.gather(velocity, gradient.indices) + gradient.values
        velocity.scatter_update(tf.IndexedSlices(rows, gradient.indices))
        variable.scatter_sub(tf.IndexedSlices(rows, gradient.indices))
    else:
        variable.assign_sub(velocity.assign(0.9 * velocity + gradient))


class Lazy(keras.optimizers.SGD):
    def build(self, variables):
        super().build(variables)
        self.velocity = self.add_variable_from_reference(variables[0], "velocity")

    def update_step(self, gradient, variable, learning_rate):
        lazy_momentum(self, gradient, variable)


class LazyInTfKeras(tf_keras.optimizers.SGD):
    def build(self, variables):
        super().build(variables)
        if not hasattr(self, "velocity"):
            self.velocity = self.add_variable_from_reference(variables[0], "velocity")

    def update_step(self, gradient, variable):
        self.move(gradient, variable)

    def move(self, gradient, variable):
        lazy_momentum(self, gradient, variable)


class WithoutABranch(keras.optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        self.assign(variable, keras.ops.subtract(variable, keras.ops.square(gradient)))


def train(decorate, optimizer, gradients):
    table = tf.Variable(tf.zeros([4, 2]))
    optimizer.build([table])
    step = decorate(
        lambda ids, rows: optimizer.apply_gradients([(tf.IndexedSlices(rows, ids, tf.shape(table)), table)])
    )
    for ids, rows in gradients:
        step(tf.constant(ids), tf.constant(rows))
    return table.numpy(), step


@pytest.mark.parametrize(
    ("make", "jit_compile"),
    [
        (Lazy, True),
        (lambda: Lazy(clipnorm=1.0), False),
        (lambda: Lazy(global_clipnorm=1.0), False),
        (lambda: keras.optimizers.LossScaleOptimizer(Lazy(), 2.0), False),
        (lambda: LazyInTfKeras(clipvalue=7.0), False),
    ],
    ids=["plain", "clipnorm", "global_clipnorm", "loss scale", "tf-keras"],
)
def test_an_optimizer_s_own_branch_gets_each_id_once(make, jit_compile):
    summed = [([1, 3], DENSE[[1, 3]]), ([0, 2], DENSE[[1, 3]])]
    optimize = graphfix.optimize(autograph=False, jit_compile=jit_compile)
    got, step = train(optimize, make(), [(IDS, VALUES), (IDS - 1, VALUES)])
    np.testing.assert_allclose(got, train(lambda step: step, make(), summed)[0], rtol=1e-6)
    assert any("own branch" in remark.message for remark in remarks(step, "repeated-ids"))


def test_an_optimizer_without_a_branch_gets_the_dense_gradient():
    got, step = train(graphfix.optimize(autograph=False), WithoutABranch(), [(IDS, VALUES)])
    np.testing.assert_array_equal(got, -(DENSE**2))
    assert not any("own branch" in remark.message for remark in remarks(step))
