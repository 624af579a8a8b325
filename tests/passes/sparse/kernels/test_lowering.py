"""Each op that the kernels take over gives what TensorFlow's own gives, inside a hand-written update."""

import numpy as np
import pytest
import tensorflow as tf
from support import remarks
from training import native_ops, with_costs

import graphfix

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-20, 1e20, np.inf, -np.inf, np.nan]


def number(condition):
    return lambda x, y: tf.cast(condition(x, y), x.dtype)


def along_a_row(reduce):
    return lambda x, y: tf.cast(reduce(x, axis=1, keepdims=True), y.dtype) + tf.zeros_like(y)


FORMULAS = {
    "arithmetic": lambda x, y: tf.add_n([x * y, -x, y / x]),
    "reciprocal": lambda x, y: tf.math.reciprocal(x),
    "maximum": tf.maximum,
    "minimum": tf.minimum,
    "clip": lambda x, y: tf.clip_by_value(x, -1.0, 2.0),
    "divide_no_nan": tf.math.divide_no_nan,
    "multiply_no_nan": tf.math.multiply_no_nan,
    "power": tf.pow,
    "square by a power": lambda x, y: x**2.0,
    "root by a power": lambda x, y: tf.abs(x) ** 0.5 + tf.abs(y) ** -0.5,
    "squared difference": tf.math.squared_difference,
    "select": lambda x, y: tf.where(x > y, x, y * 2),
    **{f.__name__: (lambda x, y, f=f: f(x)) for f in (tf.abs, tf.exp, tf.math.log, tf.nn.relu, tf.sign, tf.tanh)},
    **{f.__name__: (lambda x, y, f=f: f(x)) for f in (tf.sqrt, tf.math.rsqrt, tf.square)},
    **{f.__name__: number(f) for f in (tf.equal, tf.not_equal, tf.less, tf.less_equal, tf.greater, tf.greater_equal)},
    **{f.__name__: number(lambda x, y, f=f: f(x)) for f in (tf.math.is_finite, tf.math.is_inf, tf.math.is_nan)},
    "logic": number(lambda x, y: ((x > 0) & ~(y > 0)) | (x < y)),
    **{f.__name__: along_a_row(f) for f in (tf.reduce_sum, tf.reduce_mean, tf.reduce_max, tf.reduce_min)},
    "any": along_a_row(lambda x, **axes: tf.reduce_any(x > 0, **axes)),
    "all": along_a_row(lambda x, **axes: tf.reduce_all(x > 0, **axes)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FORMULAS)
def test_it_gives_what_tensorflow_gives(name, dtype):
    x, y = (np.reshape(grid, [-1, 4]).astype(dtype) for grid in np.meshgrid(SPECIAL, SPECIAL))
    weights, slot = tf.Variable(x), tf.Variable(y)

    @graphfix.optimize(autograph=False, disable=["formulas"])
    def step(ids, rows):
        gradient, other = tf.math.unsorted_segment_sum(rows, ids, len(x)), slot.read_value()
        weights.assign(FORMULAS[name](weights.read_value(), other) - gradient)
        slot.assign(tf.sign(other) - gradient)

    batch = tf.constant([0]), tf.zeros([1, 4], dtype)
    with with_costs(fixed=1):
        step(*batch)
    assert "GraphfixSweep" in native_ops(step, *batch), graphfix.report(step)
    want = FORMULAS[name](tf.constant(x), tf.constant(y))
    np.testing.assert_allclose(weights.numpy(), want, rtol=8 * np.finfo(dtype).eps, atol=np.finfo(dtype).tiny)


def test_an_op_that_the_kernels_lack_keeps_tensorflows_and_is_logged():
    table = tf.Variable(tf.ones([100_000, 2]))

    @graphfix.optimize
    def step(ids):
        table.assign_sub(tf.sin(tf.math.unsorted_segment_sum(tf.ones([2, 2]), ids, 100_000)))

    step(tf.constant([1, 1]))
    np.testing.assert_allclose(table[:2, 0], [1, 1 - np.sin(2)], rtol=1e-6)
    assert remarks(step, "sparse-apply", "repaired") and not native_ops(step, tf.constant([1, 1]))
    assert "Sin" in remarks(step, "native-kernels", "declined")[0].message
