"""Python's `if`, `max` and whole numbers, in all the code that Keras calls during a step."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import graphfix

X = np.float32([[1, 2], [-1, 0.5], [3, 0], [0.2, -0.1]])
Y = np.float32([[1], [-1], [1], [-1]])


def parts(library, positive):
    """Each part of a model that takes the user's code. `positive(x)` is `x if x > 0 else 0`, in some spelling."""

    class Constraint(library.constraints.Constraint):
        def __call__(self, weights):
            return positive(weights)

    class Regularizer(library.regularizers.Regularizer):
        def __call__(self, x):
            return tf.reduce_sum(positive(x))

    class Schedule(library.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 * tf.reduce_sum(positive(tf.cast(step, tf.float32) + np.float32([1, -1])))

    class Metric(library.metrics.Mean):
        def update_state(self, true, predicted, sample_weight=None):
            super().update_state(positive(predicted))

    return {
        "constraint": {"kernel_constraint": Constraint()},
        "regularizer": {"kernel_regularizer": Regularizer()},
        "activity regularizer": {"activity_regularizer": Regularizer()},
        "schedule": {"rate": Schedule()},
        "metric": {"metrics": [Metric()]},
    }


def fitted(prepare, library, rate=0.1, metrics=None, **layer):
    model = library.Sequential([library.Input([2]), library.layers.Dense(1, use_bias=False, **layer)])
    model.set_weights([np.float32([[1], [-2]])])
    model.compile(library.optimizers.SGD(rate), "mse", metrics=metrics)
    history = prepare(model).fit(X, Y, epochs=3, shuffle=False, verbose=0).history
    return np.concatenate([model.get_weights()[0].ravel(), *history.values()])


def by_if(x):
    return x if x > 0 else 0.0


@pytest.mark.parametrize(
    ("library", "part"),
    [*((keras, part) for part in parts(keras, by_if)), (tf_keras, "constraint")],
    ids=lambda item: getattr(item, "__name__", item),
)
def test_an_if_in_code_that_keras_calls(library, part):
    want = fitted(lambda model: model, library, **parts(library, tf.nn.relu)[part])
    np.testing.assert_allclose(fitted(graphfix.optimize, library, **parts(library, by_if)[part]), want, rtol=1e-5)
    with pytest.raises((TypeError, ValueError)):
        fitted(lambda model: model, library, **parts(library, by_if)[part])


SPELLINGS = [
    (lambda x: max(0.0, 1 - x), [3, 0.5, 0]),
    (lambda x: min(x, 1, 2 * x), [-4, 0.5, 1]),
    (lambda x: max(abs(x), x[1] * 5), [2.5, 2.5, 3]),
    (lambda x: x * max([1, 2]) * min(3, 4) * max("a", "bb", key=len).count("b"), [-24, 6, 36]),
    (lambda x: (10 if x > 0 else 1) * x, [-2, 5, 30]),
    (lambda x: x / (10 if x > 0 else 1), [-2, 0.05, 0.3]),
    (lambda x: x - (10 if x[0] > 0 else 1), [-3, -0.5, 2]),
    (lambda x: tf.cast(x, tf.float64) * (0.1 if x > 0 else 1), [-2, 0.05, 0.3]),
    (lambda x: tf.gather([5, 6], 1 if x > 0 else 0), [5, 6, 6]),
]


@pytest.mark.parametrize(("function", "want"), SPELLINGS)
def test_builtins_and_plain_numbers(function, want):
    np.testing.assert_allclose(graphfix.optimize(function)(tf.constant([-2, 0.5, 3])), want, rtol=1e-6)


def test_a_fraction_does_not_become_a_whole_number():
    with pytest.raises(TypeError):
        graphfix.optimize(lambda x: x * (0.5 if x > 0 else 1))(tf.constant([1, 2]))
