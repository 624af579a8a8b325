"""An optimizer whose ops are copied from one variable to the next gives what its own code gives."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import op_types

import graphfix

SHAPES = [((3, 2), "float32"), ((4,), "float32"), ((), "float32"), ((2, 2), "float64"), ((5, 3), "float32")]
NAMES = ["Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "Lion", "RMSprop", "SGD"]


class ByName(keras.optimizers.SGD):
    def assign_sub(self, variable, value):
        super().assign_sub(variable, value * len(variable.name))


OPTIMIZERS = {
    **{
        f"{library.__name__} {name}": getattr(library.optimizers, name)
        for library in (keras, tf_keras)
        for name in NAMES
    },
    "Adafactor": tf_keras.optimizers.Adafactor,
    "Nadam": keras.optimizers.Nadam,
    "amsgrad": lambda rate: keras.optimizers.Adam(rate, amsgrad=True),
    "centered": lambda rate: keras.optimizers.RMSprop(rate, momentum=0.5, centered=True),
    "nesterov": lambda rate: keras.optimizers.SGD(rate, 0.9, nesterov=True),
    "Lamb": keras.optimizers.Lamb,
    "a helper that tells variables apart": ByName,
}


def trained(decorate, make_optimizer):
    rng = np.random.default_rng(0)
    variables = [
        tf.Variable(rng.normal(size=shape), dtype=dtype, name="w" * (1 + index))
        for index, (shape, dtype) in enumerate(SHAPES)
    ]
    optimizer = make_optimizer(0.1)
    step = decorate(lambda: optimizer.apply_gradients([(tf.sin(3 * x), x) for x in variables]), autograph=False)
    step(), step(), step()
    return step, np.concatenate([np.ravel(x) for x in variables])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_it_gives_stocks_weights(name):
    got, want = (trained(decorate, OPTIMIZERS[name])[1] for decorate in (graphfix.optimize, tf.function))
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf-keras"])
def test_adams_powers_are_computed_once_for_each_type(library):
    step, _ = trained(graphfix.optimize, library.optimizers.Adam)
    assert op_types(step.get_concrete_function()).count("Pow") == 2 * 2
