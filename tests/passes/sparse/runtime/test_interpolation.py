"""A catch-up against the same idle steps taken one by one in float64."""

import numpy as np
import pytest
import tensorflow as tf
from training import ROWS, WIDTH, assert_sparse

import graphfix

RATE, EPSILON = np.float32(1e-3), np.float32(1e-7)


def worst_relative_error(beta_1, beta_2):
    """Over gaps up to 300 steps, and slots from far below epsilon to far above it."""
    scales = np.geomspace(1e-10, 1, ROWS * WIDTH, dtype=np.float32).reshape(ROWS, WIDTH)
    table, m, v = (tf.Variable(start) for start in (0 * scales, scales, scales**2))

    @graphfix.optimize
    def step(ids):
        g = tf.convert_to_tensor(tf.IndexedSlices(tf.ones([1, WIDTH]), ids, tf.constant([ROWS, WIDTH])))
        m.assign(beta_1 * m + (1 - beta_1) * g)
        v.assign(beta_2 * v + (1 - beta_2) * g * g)
        table.assign_sub(RATE * m / (tf.sqrt(v) + EPSILON))

    errors = []
    for gap in (1, 10, 300):
        table.assign(0 * scales), m.assign(scales), v.assign(scales**2)
        want, exact_m, exact_v = 0.0, np.float64(scales), np.float64(scales**2)
        for _ in range(gap):
            step(tf.constant([0]))
            exact_m, exact_v = exact_m * np.float32(beta_1), exact_v * np.float32(beta_2)
            want = want - RATE * exact_m / (np.sqrt(exact_v) + EPSILON)
        errors.append(np.abs(table.numpy() / want - 1)[1:].max())
    assert_sparse(step)
    return max(errors)


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.9, 0.99), (0.9, 0.95)], ids=str)
def test_an_idle_move_is_right_to_a_few_roundings(betas):
    assert worst_relative_error(*betas) <= 5 * np.finfo(np.float32).eps


@pytest.mark.parametrize("betas", [(0.97, 0.98), (0.9, 0.915)], ids=str)
def test_close_betas_stay_sparse_and_within_the_loosest_tolerance(betas):
    assert worst_relative_error(*betas) <= 1e-5
