"""Sound models train to the same weights as under tf.function, and get no warning. GRAPHFIX_LONG adds larger ones."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from support import remarks
from training import assert_equal_to_dense

import graphfix

CLASSES, WORDS, LENGTH = 5, 40, 6

long = pytest.mark.skipif(not os.environ.get("GRAPHFIX_LONG"), reason="set GRAPHFIX_LONG to run it")


def flat(variables):
    return np.concatenate([np.ravel(variable) for variable in variables])


def assert_no_harm(train):
    """`train(optimized)` gives what has the log, and the weights before and after."""
    keras.utils.set_random_seed(0)
    logged, start, got = train(True)
    keras.utils.set_random_seed(0)
    assert_equal_to_dense(got, train(False)[2], start)
    assert not remarks(logged, outcome="warning"), graphfix.report(logged)
    assert all("too small" in remark.message for remark in remarks(logged, outcome="declined")), graphfix.report(logged)


def assert_fits_the_same(make_model, inputs, labels):
    def train(optimized):
        model = make_model()
        # Stock momentum is linear, so it is right on the repeated ids of an embedding too.
        model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])
        start = flat(model.weights)
        (graphfix.optimize(model) if optimized else model).fit(inputs, labels, batch_size=4, shuffle=False, verbose=0)
        return model, start, flat(model.weights)

    assert_no_harm(train)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("MobileNet", {"alpha": 0.25}),
        *(
            pytest.param(name, {}, marks=long)
            for name in ("VGG16", "MobileNetV3Small", "ResNet50", "EfficientNetB0", "ConvNeXtTiny")
        ),
    ],
)
def test_keras_applications(name, options):
    def make_model():
        base = getattr(keras.applications, name)(
            weights=None, include_top=False, pooling="avg", input_shape=(32, 32, 3), **options
        )
        return keras.Model(base.input, layers.Dense(CLASSES, activation="softmax")(base.output))

    random = np.random.default_rng(0)
    assert_fits_the_same(make_model, random.random((8, 32, 32, 3), np.float32), random.integers(0, CLASSES, 8))


def lstm():
    embedding = layers.Embedding(WORDS, 8, mask_zero=True)
    recurrent = layers.Bidirectional(layers.LSTM(8, return_sequences=True, dropout=0.1))
    return keras.Sequential(
        [keras.Input([LENGTH], dtype="int32"), embedding, recurrent, layers.Dense(WORDS, "softmax")]
    )


def transformer():
    words = keras.Input([LENGTH], dtype="int32")
    x = layers.Embedding(WORDS, 16, mask_zero=True)(words)
    for _ in range(2):
        x = layers.LayerNormalization()(x)
        x = layers.Add()([x, layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x, use_causal_mask=True)])
        x = layers.Add()([x, layers.Dense(16)(layers.Dense(32, "gelu")(x))])
    return keras.Model(words, layers.Dense(WORDS, "softmax")(x))


@pytest.mark.parametrize("make_model", [lstm, transformer])
def test_language_models_on_padded_text(make_model):
    random = np.random.default_rng(0)
    text = random.integers(1, WORDS, (16, LENGTH + 1)) * (np.arange(LENGTH + 1) < random.integers(2, 8, (16, 1)))
    assert_fits_the_same(make_model, text[:, :-1], text[:, 1:])


def test_a_gan_with_two_optimizers():
    def train(optimized):
        artist = keras.Sequential([keras.Input([4]), layers.Dense(16, "relu"), layers.Dense(3, "tanh")])
        critic = keras.Sequential([keras.Input([3]), layers.Dense(16, "leaky_relu"), layers.Dense(1)])
        optimizers = {model: keras.optimizers.Adam(0.01, beta_1=0.5) for model in (artist, critic)}
        entropy, noise = keras.losses.BinaryCrossentropy(from_logits=True), tf.random.Generator.from_seed(0)

        @(graphfix.optimize if optimized else tf.function)
        def step(real):
            with tf.GradientTape(persistent=True) as tape:
                on_real, on_fake = critic(real), critic(artist(noise.normal([8, 4])))
                losses = {
                    artist: entropy(tf.ones_like(on_fake), on_fake),
                    critic: entropy(tf.ones_like(on_real), on_real) + entropy(tf.zeros_like(on_fake), on_fake),
                }
            gradients = {model: tape.gradient(loss, model.trainable_weights) for model, loss in losses.items()}
            for model, optimizer in optimizers.items():
                optimizer.apply_gradients(zip(gradients[model], model.trainable_weights))

        start = flat(artist.weights + critic.weights)
        for real in np.random.default_rng(0).random((20, 8, 3), np.float32):
            step(tf.constant(real))
        return step, start, flat(artist.weights + critic.weights)

    assert_no_harm(train)
