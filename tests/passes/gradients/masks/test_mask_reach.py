"""A mask cancels only what it masks, wherever it stands."""

import numpy as np
import pytest
import tensorflow as tf
from gradient_cases import (
    Case,
    assert_true_or_loud,
    conventions,
    function,
    in_branch,
    optimize,
    run,
    square,
    total,
)


def encode(v):
    return v ** (1 / 2.2)


def looped(v):
    return tf.while_loop(lambda i, _: i < 1, lambda i, y: (i + 1, encode(y)), (0, v))[1]


PLACES = {"branch": in_branch(encode), "compiled": function(encode, jit_compile=True), "loop": looped}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "decode", [lambda m, y: tf.where(m, y**2.2, 0), lambda m, y: tf.where(m, y, 0) ** 2.2], ids=["before", "after"]
)
def test_a_mask_beyond_a_function_cancels_only_what_it_masks(place, decode):
    case = Case(lambda v, m: decode(m, PLACES[place](v)), [0.0, 0.4, 0.0], None, ([True, True, False],))
    _, gradient, _ = run(case, conventions)
    assert_true_or_loud(gradient, [1, 1, 0])
    assert gradient[2] == 0


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("place", ["branch", "compiled", "loop"])
def test_a_mask_within_a_function_cancels_only_what_it_masks(place, jit_compile):
    def loss(v, m):
        y = encode(v)

        def decode(y):
            return tf.where(m, y**2.2, 0)

        if place == "loop":
            turn = lambda i, y: (i + 1, decode(y))  # noqa: E731
            return tf.while_loop(lambda i, _: i < 1, turn, (0, y), maximum_iterations=1)[1]
        return (in_branch(decode) if place == "branch" else function(decode, jit_compile=True))(y)

    case = Case(loss, [0.0, 0.4, 0.0], None, ([True, True, False],))
    _, gradient, _ = run(case, optimize(jit_compile=jit_compile))
    assert_true_or_loud(gradient, [1, 1, 0])
    assert gradient[2] == 0


def test_a_mask_beyond_a_matrix_product_cancels_only_what_it_masks():
    case = Case(lambda v, m: tf.where(m, square(v**0.5 @ tf.eye(2)), 0), [[0, 1], [0, 1]], None, ([[True], [False]],))
    _, gradient, _ = run(case, conventions)
    assert_true_or_loud(gradient[0], [1, 1])
    assert not gradient[1].any()


@pytest.mark.parametrize("tape", ["inside", "outside"])
def test_a_fallback_hides_no_overflow_from_the_elements_beside_it(tape):
    def loss(v):
        shares = (e := tf.exp(v)) / total(e, 1, True)
        return tf.where(tf.math.is_nan(shares), 7.0, shares)

    _, gradient, _ = run(Case(loss, [[88, 89], [-np.inf, -np.inf]], None), optimize, tape)
    assert_true_or_loud(gradient[0], np.array([1, -1]) * np.e / (1 + np.e) ** 2)
    assert not gradient[1].any()
