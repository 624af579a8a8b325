import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import remarks
from training import ROWS, WIDTH, assert_equal_to_dense, assert_sparse, batches, without_kernels

import graphfix
from graphfix._engine import driver

IDS = np.stack([ids.numpy() for ids, _ in batches(150, size=3)])
TARGETS = np.random.default_rng(0).normal(size=(150, 1)).astype(np.float32)
START = np.random.default_rng(1).normal(0, 0.1, (ROWS, WIDTH)).astype(np.float32)

libraries = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf-keras"])


def build(library, dtype=None):
    layers = library.layers
    model = library.Sequential(
        [
            library.Input([3], dtype="int32"),
            layers.Embedding(ROWS, WIDTH, dtype=dtype),
            layers.Flatten(),
            layers.Dense(1, use_bias=False),
        ]
    )
    model.set_weights([START, np.linspace(-1, 1, 3 * WIDTH)[:, None]])
    return model


def with_dense_gradients(library):
    class DenseAdam(library.optimizers.Adam):
        def apply_gradients(self, pairs, *args, **kwargs):
            return super().apply_gradients([(tf.convert_to_tensor(g), v) for g, v in pairs], *args, **kwargs)

    return DenseAdam(0.01, clipnorm=1.0)


def twins(library, dtype=None, **options):
    ours, dense = graphfix.optimize(build(library, dtype)), build(library, dtype)
    ours.compile(library.optimizers.Adam(0.01, clipnorm=1.0), "mse", **options)
    dense.compile(with_dense_gradients(library), "mse", **options)
    return ours, dense


def fit(model, **options):
    return model.fit(IDS, TARGETS, batch_size=8, shuffle=False, verbose=0, **options).history  # the last batch is short


def check(ours, dense):
    assert_sparse(ours)
    assert_equal_to_dense(ours.get_weights()[0], dense.get_weights()[0], START)


@pytest.mark.parametrize(  # each pair of settings is met once
    ("library", "steps_per_execution", "jit_compile"),
    [(keras, 1, False), (keras, 4, True), (tf_keras, 1, True), (tf_keras, 4, False)],
    ids=["keras-1-plain", "keras-4-xla", "tf-keras-1-xla", "tf-keras-4-plain"],
)
def test_fit_evaluate_and_predict(library, steps_per_execution, jit_compile):
    ours, dense = twins(library, steps_per_execution=steps_per_execution, jit_compile=jit_compile)
    histories = [fit(model, epochs=2, validation_data=(IDS[:16], TARGETS[:16])) for model in (ours, dense)]
    np.testing.assert_allclose(histories[0]["val_loss"], histories[1]["val_loss"], rtol=1e-4)
    np.testing.assert_allclose(ours.predict(IDS, verbose=0), dense.predict(IDS, verbose=0), atol=1e-5)
    check(ours, dense)


def test_a_loop_over_steps_is_rewritten_once(monkeypatch):
    ours, _ = twins(keras, steps_per_execution=4)
    rewritten, run = [], driver.run
    monkeypatch.setattr(driver, "run", lambda module, *args: rewritten.append(module.main.name) or run(module, *args))
    fit(ours)
    assert rewritten and all("multi_step" in name for name in rewritten)
    assert remarks(ours, "repeated-ids", "repaired") and remarks(ours, "sparse-apply", "repaired")


@libraries
def test_after_compile_and_on_batch(library):
    ours, dense = build(library), twins(library)[1]
    ours.compile(library.optimizers.Adam(0.01, clipnorm=1.0), "mse")
    ours.predict_on_batch(IDS[:2])
    assert graphfix.optimize(ours) is ours
    results = []
    for model in (ours, dense):
        for start in range(0, 80, 8):
            model.train_on_batch(IDS[start : start + 8], TARGETS[start : start + 8])
        results.append([model.predict_on_batch(IDS[:4]).sum(), model.test_on_batch(IDS, TARGETS)])
    np.testing.assert_allclose(*results, rtol=1e-4)
    check(ours, dense)


@libraries
def test_mixed_precision_casts_only_rows(library):
    ours, dense = twins(library, dtype="mixed_bfloat16")
    fit(ours), fit(dense)
    assert_sparse(ours)
    # One weight that rounds to another bfloat16 shifts later gradients, so compare the bulk.
    assert np.quantile(np.abs(ours.get_weights()[0] - dense.get_weights()[0]), 0.99) < 1e-5


@libraries
def test_callbacks_that_read_and_restore_weights(library):
    class Rewind(library.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 5:
                self.saved = self.model.get_weights()
            if batch == 12:
                self.model.set_weights(self.saved)

    ours, dense = twins(library)
    fit(ours, callbacks=[Rewind()]), fit(dense, callbacks=[Rewind()])
    check(ours, dense)


def test_custom_train_step():
    class Custom(keras.Model):
        def __init__(self, prepare):
            super().__init__()
            self.inner, self.prepare = build(keras), prepare

        def call(self, ids):
            return self.inner(ids)

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.abs(self(data[0]) - data[1]))
            gradients = [tf.clip_by_norm(self.prepare(g), 0.1) for g in tape.gradient(loss, self.trainable_variables)]
            self.optimizer.apply(gradients, self.trainable_variables)
            return {"loss": loss}

    ours, dense = graphfix.optimize(Custom(lambda g: g)), Custom(tf.convert_to_tensor)
    for model in (ours, dense):
        model.compile(keras.optimizers.Adam(0.01))
        fit(model)
    check(ours, dense)


def test_run_eagerly_still_sums_repeated_ids():
    ours, dense = twins(keras, run_eagerly=True)
    for model in (ours, dense):
        model.train_on_batch(IDS, TARGETS)
    assert not remarks(ours, "sparse-apply")
    assert_equal_to_dense(ours.get_weights()[0], dense.get_weights()[0], START)


def test_a_saved_model_opens_without_graphfix(tmp_path):
    ours, dense = twins(keras)
    fit(ours), fit(dense)
    ours.save(tmp_path / "model.keras")
    script = (
        "import sys, keras, numpy; model = keras.saving.load_model('model.keras'); "
        "numpy.save('table.npy', model.get_weights()[0]); assert 'graphfix' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    assert_equal_to_dense(np.load(tmp_path / "table.npy"), dense.get_weights()[0], START)


def test_tf_function_options_belong_in_compile():
    with pytest.raises(TypeError, match=r"model\.compile"):
        graphfix.optimize(build(keras), jit_compile=True)


def compiled(library, *settings):
    """Under Lion, whose pass over the table is either compiled or left dense. The last setting counts."""
    model = build(library)
    for setting in settings:
        model.compile(library.optimizers.Lion(), "mse", **setting)
    return model


def method_of(model):
    with without_kernels():
        model.train_on_batch(IDS[:4], TARGETS[:4])
    (method,) = {remark.table.method for remark in remarks(model, "sparse-apply") if remark.table}
    return method


@libraries
def test_only_an_explicit_jit_compile_false_rules_out_xla(library):
    off = {"jit_compile": False}
    assert method_of(graphfix.optimize(compiled(library, off))) == "dense"
    assert method_of(graphfix.optimize(compiled(library, off, {}))) == "one pass"


def test_xla_can_be_turned_off_after_optimize():
    model = graphfix.optimize(compiled(keras, {"jit_compile": True}))
    model.jit_compile = False
    assert method_of(model) == "dense"


def test_a_loaded_model_does_not_take_its_default_for_a_refusal_of_xla(tmp_path):
    compiled(keras, {}).save(tmp_path / "model.keras")
    assert method_of(graphfix.optimize(keras.saving.load_model(tmp_path / "model.keras"))) == "one pass"
