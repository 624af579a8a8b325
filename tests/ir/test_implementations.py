"""No node calls the cuDNN form of a tf-keras LSTM: Grappler swaps it in, so a call's signature must not change."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from exported import export, read_model

import graphfix

X = np.float32([[[0.5], [-1.0]], [[0.0], [0.0]]])  # the second example leaves the state at the origin


def encoder(decorate, trains):
    module = tf.Module()
    lstm = tf_keras.layers.LSTM(2, kernel_initializer="ones", recurrent_initializer="ones")
    lstm(X)

    def serve(x):
        state = lstm(x)
        return state / tf.sqrt(tf.reduce_sum(state * state, 1, keepdims=True))

    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            length = tf.norm(lstm(x), axis=1, ord=3)
        return tape.gradient(length, x)

    module.weights = lstm.weights
    module.serve = decorate(slope if trains else serve, input_signature=[tf.TensorSpec([None, 2, 1])])
    return module


def implementations(path):
    """The device and the signature of each, and whether a node calls it."""
    functions = read_model(path).meta_graphs[0].graph_def.library.function
    called = {node.attr["f"].func.name for function in functions for node in function.node_def if "f" in node.attr}
    return sorted(
        (
            f.attr["api_preferred_device"].s,
            len(f.signature.input_arg),
            len(f.signature.output_arg),
            f.signature.name in called,
        )
        for f in functions
        if "api_implements" in f.attr
    )


def served(path):
    loaded = tf.saved_model.load(str(path))
    return loaded.serve(X)


@pytest.mark.parametrize("trains", [False, True])
def test_every_implementation_is_kept_as_it_was(trains, tmp_path):
    stock = export(encoder(tf.function, trains), tmp_path / "stock")
    optimized = export(encoder(graphfix.optimize, trains), tmp_path / "optimized")
    graphfix.rewrite_saved_model(stock, tmp_path / "rewritten")
    wanted, original = implementations(stock), served(stock)
    assert {device for device, *_ in wanted} == {b"CPU", b"GPU"} and np.isnan(original[1]).all()
    for path in (optimized, tmp_path / "rewritten"):
        assert implementations(path) == wanted
        np.testing.assert_allclose(served(path), np.nan_to_num(original), atol=1e-6)
