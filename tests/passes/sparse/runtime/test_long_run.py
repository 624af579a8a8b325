import os
import resource

import keras
import numpy as np
import pytest
import tensorflow as tf
from training import (
    ROWS,
    Trainer,
    assert_same_state,
    assert_sparse,
)

import graphfix


@pytest.mark.skipif(not os.environ.get("GRAPHFIX_LONG"), reason="a long test: set GRAPHFIX_LONG=1")
def test_a_million_steps_neither_drift_nor_grow():
    def train(decorate):
        # A linear loss makes the gradient independent of the weights, so rounding is not amplified.
        trainer = Trainer(
            lambda body: body,
            lambda: keras.optimizers.AdamW(1e-3, weight_decay=0.1),
            loss=lambda table, ids, pull: tf.reduce_sum(tf.gather(table, ids) * pull),
            densify=True,
        )

        @decorate(jit_compile=True)
        def thousand_steps(ids, targets):
            for index in tf.range(1000):
                trainer.body(ids[index], targets[index])

        peaks = []
        for seed in range(1000):
            rng = np.random.default_rng(seed)
            ids = (ROWS ** rng.random((1000, 8))).astype(np.int32) - 1
            thousand_steps(ids, rng.normal(size=(1000, 8, 1)).astype(np.float32))
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        assert peaks[-1] - peaks[50] < 20_000  # kilobytes
        return trainer, thousand_steps

    (ours, step), (dense, _) = train(graphfix.optimize), train(tf.function)
    assert_sparse(step)
    assert_same_state(ours, dense)
