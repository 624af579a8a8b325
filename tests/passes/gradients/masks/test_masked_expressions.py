"""Random masked expressions against forward-mode derivatives in NumPy, which never touch a masked element."""

import numpy as np
import pytest
import tensorflow as tf
from gradient_cases import Case, run

import graphfix

# TensorFlow's op, NumPy's, and its derivative.
UNARY = [
    (tf.math.log, np.log, lambda x: 1 / x),
    (tf.sqrt, np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    (tf.math.rsqrt, lambda x: x**-0.5, lambda x: -0.5 * x**-1.5),
    (tf.exp, np.exp, np.exp),
    (tf.asin, np.arcsin, lambda x: (1 - x * x) ** -0.5),
    (tf.square, np.square, lambda x: 2 * x),
    (tf.sin, np.sin, np.cos),
    (tf.atan, np.arctan, lambda x: 1 / (1 + x * x)),
    (lambda x: x**1.5, lambda x: x**1.5, lambda x: 1.5 * x**0.5),
    (lambda x: 1 / x, lambda x: 1 / x, lambda x: -1 / (x * x)),
]
BINARY = [
    (tf.add, lambda a, da, b, db: (a + b, da + db)),
    (tf.multiply, lambda a, da, b, db: (a * b, da * b + a * db)),
    (tf.divide, lambda a, da, b, db: (a / b, da / b - a * db / (b * b))),
]
SPECIAL = [0.0, 0.0, 1.0, -1.0, 1000.0, np.inf, -np.inf]
SIZE = 64


def expression(rng, depth):
    """The expression in TensorFlow, and in NumPy with its derivative. The latter notes every number on the way."""
    if depth == 0:
        if rng.random() < 0.7:
            return lambda v, y: v, lambda v, y, seen: (v, np.ones_like(v))
        return lambda v, y: v - y, lambda v, y, seen: (v - y, np.ones_like(v))
    traced, reference = expression(rng, depth - 1)
    if rng.random() < 0.65:
        op, value, slope = UNARY[rng.integers(len(UNARY))]

        def unary(v, y, seen):
            x, dx = reference(v, y, seen)
            seen += [x, value(x), slope(x)]
            return value(x), slope(x) * dx

        return lambda v, y: op(traced(v, y)), unary
    (op, rule), (other, other_reference) = BINARY[rng.integers(len(BINARY))], expression(rng, depth - 1)

    def binary(v, y, seen):
        operands = (*reference(v, y, seen), *other_reference(v, y, seen))
        seen += [*operands, *rule(*operands)]
        return rule(*operands)

    return lambda v, y: op(traced(v, y), other(v, y)), binary


MASKINGS = [lambda x, keep: tf.where(keep, x, 0), tf.boolean_mask]


def check_random_expression(seed):
    rng = np.random.default_rng(seed)
    traced, reference = expression(rng, rng.integers(1, 4))
    v, y = (np.where(rng.random(SIZE) < 0.4, rng.choice(SPECIAL, SIZE), rng.uniform(0.1, 0.9, SIZE)) for _ in range(2))
    seen = [v]
    with np.errstate(all="ignore"):
        _, slope = reference(v, y, seen)
    keep = (np.abs(seen) < 1e6).all(axis=0) & (rng.random(SIZE) < 0.8)
    masking = MASKINGS[rng.integers(len(MASKINGS))]
    case = Case(lambda v, y, keep: masking(traced(v, y), keep), v, None, (y, keep))
    decorate = graphfix.optimize(autograph=False, jit_compile=seed % 8 == 0 and masking is not tf.boolean_mask)
    _, gradient, _ = run(case, decorate, "outside" if seed % 2 else "inside", tf.float64)
    np.testing.assert_allclose(gradient, np.where(keep, slope, 0), rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("seed", range(40))
def test_a_masked_element_adds_nothing_and_the_rest_is_exact(seed):
    check_random_expression(seed)


def test_a_wide_mask_does_not_stretch_one_term_of_a_sum_that_cannot_broadcast():
    @graphfix.optimize
    def masked(x, w):
        return tf.where(x > 0, tf.add_n([tf.math.log(w), x[:, :1]]) * x, x)

    x, w = tf.constant([[1.0, -1.0], [-1.0, -1.0]]), tf.constant([[4.0], [0.0]])
    with tf.GradientTape() as tape:
        tape.watch(w)
        y = masked(x, w)
    np.testing.assert_array_equal(tape.gradient(y, w), [[0.25], [0]])
