"""benchmark, explain and verify take whatever fit takes."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import graphfix
from graphfix._debug.models import fit_batches

A, B, Y = np.float64([[1], [2], [3], [4]]), np.int32([[5], [6], [7], [8]]), np.float32([[0], [1], [1], [0]])
X, WEIGHTS = {"a": A, "b": B}, np.float32([1, 2, 2, 1])


def two_inputs(keras):
    inputs = {"a": keras.Input([1], name="a"), "b": keras.Input([1], name="b")}
    model = keras.Model(inputs, keras.layers.Dense(1, use_bias=False)(keras.layers.Add()(list(inputs.values()))))
    model.compile(keras.optimizers.SGD(), "mse")
    return model


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_every_form_of_data_gives_the_same_batch(library):
    keras = pytest.importorskip(library)

    class Sequence(keras.utils.Sequence):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return X, Y, WEIGHTS

    model = two_inputs(keras)
    for args, kwargs in [
        ((X, Y, WEIGHTS), {}),
        ((), {"x": X, "y": Y, "class_weight": {0: 1.0, 1: 2.0}, "epochs": 9}),
        ((tf.data.Dataset.from_tensors((X, Y, WEIGHTS)).repeat(),), {}),
        (((X, Y, WEIGHTS) for _ in range(9)), {}),
        ((Sequence(),), {}),
    ]:
        ((x, y, weights),) = fit_batches(model, args if isinstance(args, tuple) else (args,), kwargs, most=1)
        np.testing.assert_array_equal(np.hstack([x["a"], x["b"], y]), np.hstack([A, B, Y]))
        np.testing.assert_array_equal(np.ravel(weights), WEIGHTS)
    assert [len(y) for _, y in fit_batches(model, ([A, B], Y, 3), {}, most=5)] == [3, 1]
    with pytest.raises(ValueError, match="no batch"):
        fit_batches(model, (tf.data.Dataset.from_tensors((X, Y)).take(0),), {}, most=1)


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_explain_names_the_batch_and_verify_agrees(library):
    model = graphfix.optimize(two_inputs(pytest.importorskip(library)))
    data = tf.data.Dataset.from_tensor_slices((X, Y, np.float32([1, 1, np.nan, 1]))).batch(2)
    report = graphfix.explain(model, data)
    assert "batch 2 is not finite" in str(report) and "`sample_weight`" in report.remarks[0].message
    report = graphfix.verify(model, X, Y)
    assert not report.remarks and any("kernel" in name for name in report.differences)


def test_a_function_of_several_parameters_takes_the_elements_of_a_dataset():
    data = tf.data.Dataset.from_tensor_slices(([1.0, 2.0], [1.0, 0.0]))
    assert "batch 2" in str(graphfix.explain(lambda x, y: x / y, data))


def test_a_model_without_data_is_a_clear_error():
    with pytest.raises(TypeError, match="pass to fit"):
        graphfix.verify(two_inputs(keras))
