"""The two ways to repair a conditional: under the decorator, and by the pass alone after tf.function."""

import numpy as np
import tensorflow as tf

import graphfix

X = np.float32([[-2.0, 0.5, 3.0], [1.5, -0.25, 0.0]])
ANY_ROWS = tf.TensorSpec([None, 3])
ANY_VECTOR = tf.TensorSpec([None])


def decorated(fn, *specs, jit_compile=False, autograph=False):
    return graphfix.optimize(fn, jit_compile=jit_compile, autograph=autograph).get_concrete_function(*specs)


def rewritten(fn, *specs, jit_compile=False, autograph=False):
    traced = tf.function(fn, jit_compile=jit_compile, autograph=autograph).get_concrete_function(*specs)
    return graphfix.rewrite_concrete_function(traced)


def run(repair, fn, *arrays, specs=None, **options):
    tensors = [tf.constant(array) for array in arrays]
    return repair(fn, *(specs or tensors), **options)(*tensors)


def check(got, want):
    tf.nest.assert_same_structure(got, want, check_types=False)
    for mine, theirs in zip(tf.nest.flatten(got), tf.nest.flatten(want)):
        mine = tf.convert_to_tensor(mine).numpy()
        assert np.shape(mine) == np.shape(theirs)
        np.testing.assert_allclose(mine, theirs, rtol=1e-5, atol=1e-6)


def leaky(x):
    return tf.cond(x > 0, lambda: x, lambda: x / 4)
