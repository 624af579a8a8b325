"""The select rule on files."""

import numpy as np
import pytest
import tensorflow as tf
from exported import serve_v1, v1

import graphfix

X = np.float32([[-2.0, 0.5, 3.0], [1.5, -0.25, 0.0]])
ROWS = tf.TensorSpec([None, 3], name="x")


class Model(tf.Module):
    def __init__(self):
        self.scale = tf.Variable(2.0)

    @tf.function
    def leak(self, x):
        return tf.cond(x > 0, lambda: self.scale * x, lambda: x / 4)

    @tf.function(input_signature=[ROWS])
    def serve(self, x):
        with tf.GradientTape() as tape:
            y = self.leak(x)
        return {"y": y, "slope": tape.gradient(y, self.scale), "positive": tf.cond(x > 0, lambda: 1, lambda: 0)}


WANT = {"y": np.where(X > 0, 2 * X, X / 4), "slope": 5, "positive": X > 0}


def check(got):
    for name, want in WANT.items():
        assert np.shape(got[name]) == np.shape(want)
        np.testing.assert_allclose(got[name], want)


def rewritten(model, tmp_path):
    tf.saved_model.save(model, str(tmp_path / "old"), signatures=model.serve)
    return graphfix.rewrite_saved_model(tmp_path / "old", tmp_path / "new")


def test_a_saved_model_with_a_gradient_and_a_result_that_grows(tmp_path):
    assert {remark.outcome for remark in rewritten(Model(), tmp_path).remarks} == {"repaired"}
    loaded = tf.saved_model.load(str(tmp_path / "new"))
    check(loaded.serve(X))
    check(loaded.signatures["serving_default"](tf.constant(X)))
    check(serve_v1(tmp_path / "new", x=X))
    check(tf.function(lambda x: loaded.serve(x))(X))
    assert loaded.signatures["serving_default"].structured_outputs["positive"].shape.as_list() == [None, 3]
    assert tf.function(lambda x: loaded.serve(x)).get_concrete_function(ROWS).output_shapes["positive"].rank == 2


def test_a_loaded_model_is_repaired_in_a_step(tmp_path):
    model = Model()
    tf.saved_model.save(model, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    check(graphfix.optimize(lambda x: loaded.serve(x))(X))


@pytest.mark.parametrize("add_shapes", [False, True])
def test_a_graph_def(add_shapes):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 3], "x")
        y = tf.cond(tf.reduce_min(x, 1) < -1, lambda: x * x, lambda: tf.cond(x > 0, lambda: x, lambda: 0.0))
        names = [y.name, tf.gradients(y, x)[0].name]
    graph_def, _ = graphfix.rewrite_graph_def(graph.as_graph_def(add_shapes=add_shapes), names)
    with tf.Graph().as_default(), v1.Session() as session:
        tf.graph_util.import_graph_def(graph_def, name="")
        got = session.run(names, {"x:0": X})
    np.testing.assert_array_equal(got, [[X[0] ** 2, np.maximum(X[1], 0)], [2 * X[0], X[1] > 0]])


def test_what_cannot_be_repaired_is_declined_and_a_stored_flag_is_left_alone(tmp_path):
    class Counter(tf.Module):
        def __init__(self):
            self.count = tf.Variable(0.0)

        @tf.function(input_signature=[ROWS, tf.TensorSpec(None, tf.bool)])
        def serve(self, x, training):
            x = tf.cond(training, lambda: x * 2, lambda: x)
            return tf.cond(x > 0, lambda: self.count.assign_add(1.0), lambda: 0.0)

    [remark] = rewritten(Counter(), tmp_path).remarks
    assert remark.outcome == "declined" and "assigns" in remark.message


RATES = {
    "size": lambda hits: tf.reduce_sum(hits) / tf.cast(tf.size(hits), tf.float32),
    "named size": lambda hits: tf.reduce_sum(hits) / tf.cast(tf.size(hits, name="count"), tf.float32),
    "shape": lambda hits: tf.reduce_sum(hits) / tf.cast(tf.reduce_prod(tf.shape(hits)), tf.float32),
    "ones": lambda hits: tf.reduce_sum(hits) / tf.reduce_sum(tf.ones_like(hits)),
    "python": lambda hits: tf.reduce_sum(hits) / hits.shape.num_elements(),
    "rank": lambda hits: hits + tf.cast(tf.rank(hits), tf.float32),
    "zeros": lambda hits: (hits, tf.zeros_like(hits)),
    "size alone": lambda hits: tf.size(hits),
    "in a branch": lambda hits: tf.cond(tf.reduce_max(hits) > 0, lambda: tf.size(hits), lambda: 0),
    "in a call": tf.function(lambda hits: tf.reduce_sum(hits) / tf.cast(tf.size(hits), tf.float32)),
}


def scored(rate, shape):
    module = tf.Module()
    hits = tf.function(lambda x: tf.cond(x > 0, lambda: 1.0, lambda: 0.0))
    module.serve = tf.function(lambda x: rate(hits(x)), input_signature=[tf.TensorSpec(shape)])
    return module


@pytest.mark.parametrize("rate", RATES.values(), ids=RATES)
def test_a_result_whose_shape_may_have_been_folded_is_declined(tmp_path, rate):
    found = rewritten(scored(rate, [None]), tmp_path).remarks
    assert {remark.outcome for remark in found} == {"declined"} and "computed while tracing" in found[0].message


@pytest.mark.parametrize("shape", [[None], [None, 3]])
def test_a_rate_that_takes_its_size_from_the_graph_is_repaired(tmp_path, shape):
    rewritten(scored(lambda hits: 1 - tf.reduce_mean(hits * tf.ones_like(hits)), shape), tmp_path)
    x = X if len(shape) == 2 else X[0]
    np.testing.assert_allclose(tf.saved_model.load(str(tmp_path / "new")).serve(x), np.mean(x <= 0), rtol=1e-6)


def test_a_result_whose_shape_goes_by_the_size_converts_to_tflite_and_compiles(tmp_path):
    def serve(x, y):
        return tf.cond(x > 0, lambda: x, lambda: 0.0) + tf.cond(x > 0, lambda: x, lambda: y)

    module = tf.Module()
    module.serve = tf.function(serve, input_signature=[tf.TensorSpec([None])] * 2)
    rewritten(module, tmp_path)
    converted = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "new")).convert()
    lite, loaded = tf.lite.Interpreter(model_content=converted), tf.saved_model.load(str(tmp_path / "new"))
    x, y = X
    np.testing.assert_array_equal(lite.get_signature_runner()(x=x, y=y)["output_0"], np.where(x > 0, 2 * x, y))
    np.testing.assert_array_equal(tf.function(loaded.serve, jit_compile=True)(x, y), np.where(x > 0, 2 * x, y))
