"""Any betas give the dense weights, in the graph as Grappler and XLA leave it.

GRAPHFIX_LONG=1 sweeps a grid of betas for each optimizer.
"""

import itertools
import os

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from training import assert_equal_to_dense, pair, with_costs

OPTIMIZERS = {
    "Adam": lambda first, second: keras.optimizers.Adam(0.001, first, second),
    "amsgrad": lambda first, second: keras.optimizers.Adam(0.001, first, second, amsgrad=True),
    "Adamax": lambda first, second: keras.optimizers.Adamax(0.001, first, second),
    "Nadam": lambda first, second: keras.optimizers.Nadam(0.001, first, second),
    "AdamW of tf-keras": lambda first, second: tf_keras.optimizers.AdamW(0.001, 0.01, first, second),
    "legacy Adam": lambda first, second: tf_keras.optimizers.legacy.Adam(0.001, first, second),
    "RMSprop": lambda first, second: keras.optimizers.RMSprop(0.001, second, first),
}
# With these, some idle step lands exactly on the middle point of the interpolation.
CASES = [("Adam", 0.85, 0.96), ("Adam", 0.7, 0.8), ("Adamax", 0.5, 0.85)]
if os.environ.get("GRAPHFIX_LONG"):
    CASES += itertools.product(OPTIMIZERS, (0.0, 0.1, 0.5, 0.7, 0.85, 0.95), (0.0, 0.5, 0.8, 0.96, 0.992, 0.9999))


def linear_loss(table, ids):
    """Its gradient does not depend on the weights, so rounding is not amplified."""
    return tf.reduce_sum(tf.gather(table, ids) * np.float32([1, 1e-3, 1e-6, 1e-9]))


@pytest.mark.parametrize(("name", "first", "second"), CASES)
def test_rows_that_idle_for_any_time_equal_dense(name, first, second, jit_compile):
    options = {"loss": linear_loss, "shape": (200, 4), "options": {"jit_compile": jit_compile or None}}
    ours, dense = pair(lambda: OPTIMIZERS[name](first, second), **options)
    start = np.zeros_like(dense.start)  # on larger weights, the dense step's own rounding of a decay would decide
    ours.table.assign(start), dense.table.assign(start)
    data = [(tf.constant([row]),) for row in range(100)]
    with with_costs(fixed=1):
        ours.run(data), dense.run(data)
    assert_equal_to_dense(ours.table.numpy(), dense.table.numpy(), start)
