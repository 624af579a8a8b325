import mixture_density
import numpy as np
import tensorflow as tf

import graphfix


def test_graphfix_trains_what_tf_function_loses():
    stock, repaired = (
        mixture_density.train(mixture_density.make_step(decorate(autograph=False)), 200)
        for decorate in (tf.function, graphfix.optimize)
    )
    np.testing.assert_allclose(repaired[:10], stock[:10], rtol=1e-3, atol=1e-4)
    assert np.isnan(stock[-1]) and np.isfinite(repaired).all()
    assert repaired[-1] < -0.5  # the best single Gaussian for each input scores about -0.4
