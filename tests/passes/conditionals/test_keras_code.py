"""A Python `if` on a tensor, in code that Keras calls."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import line_of, remarks

import graphfix

X = np.float32([[-2.0, 0.5, 3.0], [1.5, -0.25, 0.0]])
LEAKED = np.where(X > 0, X, X / 4)


@pytest.fixture(params=[keras, tf_keras], ids=["keras", "tf_keras"])
def library(request):
    return request.param


def leak(x):
    if x > 0:
        return x
    return x / 4


def huber(y_true, y_pred):
    gap = tf.abs(y_true - y_pred)
    return gap * gap / 2 if gap < 1 else gap - 0.5


def as_in_fit(fn, **options):
    """Keras 3 turns AutoGraph off around its steps."""
    return graphfix.optimize(tf.autograph.experimental.do_not_convert(fn), **options)


def layers_of(library):
    class Leak(library.layers.Layer):
        def call(self, x):
            return leak(x) if x < 100 else 0

    dense = library.layers.Dense(3, activation=leak, kernel_initializer="identity")
    return [Leak(), library.layers.Lambda(leak), library.layers.Activation(leak), dense]


@pytest.mark.parametrize("decorate", [graphfix.optimize, as_in_fit])
def test_layers_and_activations(library, decorate):
    layers = layers_of(library)
    step = decorate(lambda x: [layer(x) for layer in layers], jit_compile=decorate is as_in_fit)
    np.testing.assert_allclose(step(tf.constant(X)), [LEAKED] * 4)
    assert line_of(leak, "if x") in {remark.line for remark in remarks(step, "select")}
    assert "call" not in vars(layers[0]) and layers[3].activation is leak


def test_the_original_fails():
    with pytest.raises(TypeError, match="not allowed"):
        tf.function(tf.autograph.experimental.do_not_convert(lambda x: layers_of(keras)[0](x)))(tf.constant(X))


def test_losses(library):
    class Huber(library.losses.Loss):
        def call(self, y_true, y_pred):
            return huber(y_true, y_pred)

    got = as_in_fit(lambda x: Huber()(tf.zeros_like(x), x))(tf.constant(X))
    np.testing.assert_allclose(got, np.where(abs(X) < 1, X * X / 2, abs(X) - 0.5).mean(), rtol=1e-6)


def test_a_layer_that_is_first_built_in_a_branch_and_drops_out():
    dense, dropout = keras.layers.Dense(3, kernel_initializer="identity"), keras.layers.Dropout(1e-9)
    step = graphfix.optimize(lambda x: dropout(dense(x), training=True) if x > 0 else x / 4)
    np.testing.assert_allclose(step(tf.constant(X)), LEAKED, rtol=1e-6)


def test_code_that_works_unconverted_means_the_same():
    class Plain(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.enabled, self.repeats, self.seen = tf.constant(True), tf.constant(2), []

        def call(self, x):
            if self.enabled:
                self.seen.append("on")
            else:
                self.seen.append("off")
            return tf.add_n([x * index for index in range(1, int(self.repeats) + 1)]) / float(self.repeats)

    layer = Plain()
    np.testing.assert_allclose(as_in_fit(lambda x: layer(x))(tf.constant(X)), 1.5 * X)
    assert set(layer.seen) == {"on"}


def leak_by_hand(x):
    return tf.where(x > 0, x, x / 4)


def huber_by_hand(y_true, y_pred):
    gap = tf.abs(y_true - y_pred)
    return tf.where(gap < 1, gap * gap / 2, gap - 0.5)


def trained(library, activation, loss, prepare, **options):
    class Model(library.Model):
        def __init__(self):
            super().__init__()
            self.dense = library.layers.Dense(1, activation, kernel_initializer="ones")

        def call(self, x):
            return activation(self.dense(x))

        def train_step(self, data):
            x, y = data
            if activation is leak:
                y = y if y > -1 else -1
            return super().train_step((x, y if activation is leak else tf.maximum(y, -1)))

    model, x = Model(), np.concatenate([X, -X, X[:1] / 2])
    model.compile(library.optimizers.SGD(0.1), loss, metrics=[loss], **options)
    history = prepare(model).fit(x, x[:, :1], batch_size=2, epochs=2, shuffle=False, verbose=0).history
    return np.concatenate([history["loss"], history[loss.__name__], model.get_weights()[0].ravel()])


@pytest.mark.parametrize(("library", "jit_compile"), [(keras, True), (tf_keras, False)], ids=["keras", "tf_keras"])
def test_fit_with_a_last_batch_of_one(library, jit_compile):
    got = trained(library, leak, huber, graphfix.optimize, jit_compile=jit_compile)
    np.testing.assert_allclose(got, trained(library, leak_by_hand, huber_by_hand, lambda model: model), rtol=1e-5)


def noisy(x):
    print("traced with", type(x).__name__, x.shape)
    gains = iter([2.0, 3.0, 5.0])
    for _ in range(tf.constant(3)):
        x = x * next(gains)
    return x


def test_a_layer_runs_its_python_as_under_stock_fit(library, capsys):
    def predicted(prepare):
        model = library.Sequential([library.Input([3]), library.layers.Activation(noisy)])
        capsys.readouterr()
        return prepare(model).predict_on_batch(X).tolist(), capsys.readouterr().out

    assert predicted(graphfix.optimize) == predicted(lambda model: model)


def test_what_tensorflow_converts_keeps_autographs_meaning(library):
    """There `range` of a tensor is a graph loop, whose body is traced once."""
    rounds = []

    def doubled(x):
        for _ in range(tf.constant(3)):
            rounds.append(None)
            x *= 2
        return x

    class Doubler(library.layers.Layer):
        def call(self, x):
            return (tf.function(doubled) if library is keras else doubled)(x)

    layer = Doubler()
    np.testing.assert_array_equal(graphfix.optimize(lambda x: layer(x))(tf.constant(X)), 8 * X)
    assert len(rounds) == 1
