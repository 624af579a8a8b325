"""A step that `on_nonfinite` drops is no idle step: deferred rows catch up over the others alone."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import remarks
from training import Trainer, assert_same_state, assert_sparse, batches, whole_table_ops

import graphfix

ROWS = 20_000


@pytest.mark.parametrize(
    ("make_optimizer", "mode", "jit_compile"),
    [
        (lambda: keras.optimizers.AdamW(0.01, clipnorm=1.0), "skip", False),
        (lambda: keras.optimizers.SGD(0.01, 0.9, global_clipnorm=1.0), "raise", True),
    ],
    ids=["adamw", "momentum"],
)
def test_deferred_rows_catch_up_over_the_good_steps_only(make_optimizer, mode, jit_compile):
    ours = Trainer(graphfix.optimize(on_nonfinite=mode, jit_compile=jit_compile), make_optimizer, shape=(ROWS, 4))
    dense, data = Trainer(tf.function, make_optimizer, shape=(ROWS, 4), densify=True), batches(30)
    for index, (ids, targets) in enumerate(data):
        if index in (0, 11):
            with pytest.raises(FloatingPointError) if mode == "raise" else contextlib.nullcontext():
                ours.step(data[index + 5][0], targets * np.nan)
        ours.step(ids, targets)
    dense.run(data)
    assert_sparse(ours.step)
    assert not whole_table_ops(ours.step, *data[0], rows=ROWS)
    assert_same_state(ours, dense)
    assert graphfix.report(ours.step).skipped == 2


@pytest.mark.parametrize(
    ("library", "settings"),
    [("keras", {"jit_compile": True}), ("keras", {"steps_per_execution": 2}), ("tf_keras", {})],
    ids=str,
)
def test_under_fit(library, settings):
    keras = pytest.importorskip(library)
    ids, y = (np.concatenate(part) for part in zip(*batches(5, size=8)))
    spoilt = np.where(np.arange(40)[:, None] == 19, np.nan, y)
    good = np.arange(40) // 8 != 2

    def make(mode):
        keras.utils.set_random_seed(0)
        layers = [keras.layers.Embedding(ROWS, 4), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
        model = keras.Sequential([keras.Input([], dtype="int32"), *layers])
        model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "mse", **settings)
        return graphfix.optimize(model, on_nonfinite=mode, sparse="exact" if mode == "skip" else "immediate")

    def fit(model, x, y):
        return model.fit(x, y, batch_size=8, shuffle=False, verbose=0).history["loss"]

    guarded, clean = make("skip"), make("allow")
    np.testing.assert_allclose(fit(guarded, ids, spoilt), fit(clean, ids[good], y[good]), rtol=1e-5)
    for got, want in zip(guarded.get_weights(), clean.get_weights()):
        np.testing.assert_allclose(got, want, atol=1e-6)
    assert graphfix.report(guarded).skipped == 1 and remarks(guarded, "sparse-apply", "repaired")
    assert np.isnan(guarded.evaluate(ids, spoilt, verbose=0))
    with pytest.raises(FloatingPointError, match="the loss"):
        fit(make("raise"), ids, spoilt)
