"""A step is traced once where later traces would be alike, and as often as under tf.function where they might not."""

import itertools
import random
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphfix
from graphfix._tracing.reuse import Reuse

X = np.random.default_rng(0).normal(size=(19, 3)).astype(np.float32)  # two batches of 8, and a short one
Y = X[:, :1] ** 2


@pytest.fixture
def traces():
    with mock.patch.object(Reuse, "end", autospec=True, side_effect=Reuse.end) as end:
        yield end


def fitted(prepare, make_layer, library=keras, callbacks=(), built=True, **compiling):
    library.utils.set_random_seed(0)
    layers = [library.layers.Dense(4), make_layer(), library.layers.Dense(1)]
    model = library.Sequential([library.Input([3]), *layers] if built else layers)
    model.compile(library.optimizers.Adam(0.1), "mse", metrics=["mae"], **compiling)
    history = prepare(model).fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0, callbacks=list(callbacks))
    return np.concatenate([*map(np.ravel, model.get_weights()), history.history["loss"], history.history["mae"]])


def assert_as_stock(*args, **kwargs):
    got, want = (fitted(prepare, *args, **kwargs) for prepare in (graphfix.optimize, lambda model: model))
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6)


def calling(make_function):
    """A layer whose `call` is the function, which is made anew for each model."""

    def make_layer():
        function = make_function()

        class Custom(keras.layers.Layer):
            def build(self, shape):
                self.count = 0

            def compute_output_shape(self, shape):
                return shape

            def call(self, x):
                return function(self, x)

        return Custom()

    return make_layer


def counting_on_itself(layer, x):
    layer.count += 1
    return x * layer.count


def counting_in_a_list():
    seen = []
    return lambda _, x: (seen.append(None), x * len(seen))[1]


def counting_in_an_array():
    seen = np.zeros(1, np.float32)
    return lambda _, x: x * np.add(seen, 1, out=seen).copy()


def counting_with_an_iterator():
    numbers = itertools.count(1)
    return lambda _, x: x * next(numbers)


def with_its_own_generator():
    generator = np.random.default_rng(0)
    return lambda _, x: x * generator.random()


def counting_by_name(layer, x):
    setattr(layer, "count", getattr(layer, "count") + 1)  # noqa: B009, B010
    return x * getattr(layer, "count")  # noqa: B009


def needing_a_fixed_batch(_, x):
    return tf.stack([row * index for index, row in enumerate(tf.unstack(x))])


ALIKE = {
    "Keras's layers": keras.layers.BatchNormalization,
    "dropout": lambda: keras.layers.Dropout(0.5),
    "the user's code": calling(lambda: lambda _, x: tf.tanh(x) / tf.cast(tf.shape(x)[0], x.dtype)),
}
UNLIKE = {
    "an attribute": calling(lambda: counting_on_itself),
    "a list": calling(counting_in_a_list),
    "an array": calling(counting_in_an_array),
    "an iterator": calling(counting_with_an_iterator),
    "an object that cannot be read": calling(lambda: lambda _, x, masked=np.ma.masked: x),
    "getattr": calling(lambda: counting_by_name),
    "Python's generator": calling(lambda: lambda _, x: x * random.random()),
    "NumPy's generator": calling(lambda: lambda _, x: x * np.random.rand()),
    "a generator of its own": calling(with_its_own_generator),
    "a seeded op": calling(lambda: lambda _, x: x + tf.random.normal(tf.shape(x))),
    "the batch size": calling(lambda: lambda _, x: x * (x.shape[0] or 1)),
}


@pytest.mark.parametrize("name", ALIKE)
def test_one_trace_serves_a_whole_fit(name, traces):
    assert_as_stock(ALIKE[name])
    assert traces.call_count == 1


@pytest.mark.parametrize("name", UNLIKE)
def test_a_step_whose_traces_differ_gives_stocks_results(name):
    assert_as_stock(UNLIKE[name])


def test_a_loss_scale_that_grows_reaches_the_loss():
    def fitted(prepare):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1)])
        model.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), dynamic_growth_steps=2), "mse")
        prepare(model).fit(X, Y, batch_size=8, epochs=2, shuffle=False, verbose=0)
        return model.get_weights()[0]

    np.testing.assert_allclose(fitted(graphfix.optimize), fitted(lambda model: model), rtol=1e-5)


def test_a_step_that_needs_a_fixed_batch_gets_it():
    def train(prepare):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input([3]), keras.layers.Dense(1), calling(lambda: needing_a_fixed_batch)()])
        model.compile("sgd", "mse")
        prepare(model).fit(tf.data.Dataset.from_tensor_slices((X[:16], Y[:16])).batch(8), shuffle=False, verbose=0)
        return model.get_weights()[0]

    np.testing.assert_allclose(train(graphfix.optimize), train(lambda model: model), rtol=1e-5)


def test_a_step_that_lists_the_metrics_before_they_are_built():
    class Forgetful(keras.Sequential):
        def train_step(self, data):
            for metric in self.metrics:
                metric.reset_state()
            return super().train_step(data)

    def history(prepare):
        keras.utils.set_random_seed(0)
        model = Forgetful([keras.Input([3]), keras.layers.Dense(1)])
        model.compile("sgd", "mse", metrics=["mae"])
        return prepare(model).fit(X, Y, batch_size=8, shuffle=False, verbose=0).history["mae"]

    np.testing.assert_allclose(history(graphfix.optimize), history(lambda model: model), rtol=1e-5)


def test_a_setting_that_a_callback_changes_reaches_the_short_batch_as_in_stock():
    class Steeper(keras.callbacks.Callback):
        def on_train_batch_end(self, *_, **__):
            self.model.layers[1].negative_slope = 0.9

    assert_as_stock(lambda: keras.layers.LeakyReLU(0.1), callbacks=[Steeper()])


@pytest.mark.parametrize(
    ("options", "count"),
    [({"built": False}, 2), ({"library": tf_keras}, 1), ({"steps_per_execution": 2}, 2), ({"jit_compile": True}, 2)],
    ids=["unbuilt", "tf-keras", "steps_per_execution", "xla"],
)
def test_other_ways_to_fit(options, count, traces):
    assert_as_stock(options.get("library", keras).layers.ReLU, **options)
    assert traces.call_count == count


@pytest.mark.parametrize(("prints", "count"), [(False, 1), (True, 2)])
def test_a_function_whose_optimizer_makes_its_slots(prints, count, traces, capsys):
    weight, optimizer = tf.Variable([1.0]), keras.optimizers.Adam(0.5)

    def quiet():
        optimizer.apply([weight * 2], [weight])

    def loud():
        print("traced")
        quiet()

    graphfix.optimize(loud if prints else quiet)()
    np.testing.assert_allclose(weight, [0.5], rtol=1e-4)
    assert traces.call_count == count and capsys.readouterr().out == "traced\n" * 2 * prints
