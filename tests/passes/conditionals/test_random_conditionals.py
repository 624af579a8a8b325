"""Random nested conditionals, and their first and second derivatives, against NumPy.

The reference follows each element down its own branches, so it never computes what an element did not take.
"""

from dataclasses import dataclass

import numpy as np
import pytest
import tensorflow as tf

import graphfix

# Name: the function in TensorFlow; its value, slope and curvature; and the least argument that it may be given.
UNARY = {
    "log": (tf.math.log, lambda u: (np.log(u), 1 / u, -1 / u**2), 0.1),
    "sqrt": (tf.sqrt, lambda u: (u**0.5, 0.5 * u**-0.5, -0.25 * u**-1.5), 0.1),
    "inverse": (lambda u: 1 / u, lambda u: (1 / u, -1 / u**2, 2 / u**3), 0.1),
    "power": (lambda u: u**1.5, lambda u: (u**1.5, 1.5 * u**0.5, 0.75 * u**-0.5), 0.1),
    "sin": (tf.sin, lambda u: (np.sin(u), np.cos(u), -np.sin(u)), -0.3),
}


@dataclass
class Jet:
    """A value with its gradient and Hessian by (x, w)."""

    value: float
    slope: np.ndarray
    curvature: np.ndarray


def grow(rng, depth):
    """An expression tree. A risky function only appears in a branch that its own predicate protects."""
    kind = rng.choice(["guarded", "if", "index", "+", "*"], p=[0.4, 0.2, 0.2, 0.1, 0.1]) if depth else "leaf"
    if kind == "leaf":
        return (rng.choice(["x", "w", "xw", "number"], p=[0.4, 0.15, 0.3, 0.15]), round(rng.uniform(-2, 2), 2))
    if kind == "guarded":
        argument = ("+", ("x", 0), grow(rng, depth - 1)) if rng.random() < 0.5 else ("x", 0)
        return (kind, rng.choice(list(UNARY)), argument, grow(rng, depth - 1), grow(rng, depth - 1))
    if kind in "+*":
        return (kind, grow(rng, depth - 1), grow(rng, depth - 1))
    count = 2 if kind == "if" else 3
    return (kind, round(rng.uniform(-1, 1), 2) + 0.005, *(grow(rng, depth - 1) for _ in range(count)))


def build(tree, x, w):
    kind, *parts = tree
    if kind == "guarded":
        (function, _, least), argument = UNARY[parts[0]], build(parts[1], x, w)
        return tf.cond(
            argument > least, lambda: function(argument) * build(parts[2], x, w), lambda: build(parts[3], x, w)
        )
    branches = [lambda part=part: build(part, x, w) for part in parts[1:]]
    if kind == "if":
        return tf.cond(x > parts[0], *branches)
    if kind == "index":
        return tf.switch_case(tf.cast(x > parts[0], tf.int32) + tf.cast(x > 1.25, tf.int32), branches)
    if kind in "+*":
        left, right = (build(part, x, w) for part in parts)
        return left + right if kind == "+" else left * right
    return x if kind == "x" else w * 1 if kind == "w" else x * w if kind == "xw" else tf.constant(parts[0], x.dtype)


def times(a, b):
    mixed = np.outer(a.slope, b.slope)
    curvature = a.curvature * b.value + b.curvature * a.value + mixed + mixed.T
    return Jet(a.value * b.value, a.slope * b.value + b.slope * a.value, curvature)


def reference(tree, x, w):
    kind, *parts = tree
    if kind == "guarded":
        (_, derivatives, least), u = UNARY[parts[0]], reference(parts[1], x, w)
        if not u.value > least:
            return reference(parts[3], x, w)
        value, slope, curvature = derivatives(u.value)
        applied = Jet(value, slope * u.slope, slope * u.curvature + curvature * np.outer(u.slope, u.slope))
        return times(applied, reference(parts[2], x, w))
    if kind in ("if", "index"):
        taken = int(x <= parts[0]) if kind == "if" else int(x > parts[0]) + int(x > 1.25)
        return reference(parts[1 + taken], x, w)
    if kind in "+*":
        a, b = (reference(part, x, w) for part in parts)
        return times(a, b) if kind == "*" else Jet(a.value + b.value, a.slope + b.slope, a.curvature + b.curvature)
    jets = {name: Jet(value, np.eye(2)[axis], np.zeros([2, 2])) for axis, (name, value) in enumerate(zip("xw", (x, w)))}
    return times(*jets.values()) if kind == "xw" else jets.get(kind, Jet(parts[0], np.zeros(2), np.zeros([2, 2])))


def derivatives(forward, x, w, order):
    """The value, the gradient of its sum and, at order 2, the gradient of the sum of that gradient."""

    def differentiate(function):
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            results = function()
            total = tf.add_n([tf.reduce_sum(result) for result in results[-2:]])
        return [*results, *tape.gradient(total, [x, w], unconnected_gradients="zero")]

    def first():
        return differentiate(lambda: [forward(x, w)])

    return first() if order == 1 else differentiate(first)


def repaired(way, forward, spec, order, jit_compile):
    signature = [spec, tf.TensorSpec([], tf.float64)]
    options = {"input_signature": signature, "jit_compile": jit_compile, "autograph": False}
    if way == "tape outside":
        step = graphfix.optimize(forward, **options)
        return lambda x, w: derivatives(step, x, w, order)
    if way == "tape inside":
        return graphfix.optimize(lambda x, w: derivatives(forward, x, w, order), **options)
    traced = tf.function(lambda x, w: derivatives(forward, x, w, order), **options)
    return graphfix.rewrite_concrete_function(traced.get_concrete_function())


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("way", "order"), [("tape inside", 2), ("tape outside", 2), ("already traced", 1)])
def test_values_and_derivatives(seed, way, order):
    rng = np.random.default_rng(seed)
    tree, w = grow(rng, 2), 0.7
    if tree[0] in "+*":
        tree = ("if", 0.005, tree, ("x", 0))
    x = np.concatenate([[0.0, -1.0, -0.7], rng.uniform(-2, 2, 13)])
    spec = tf.TensorSpec([None] if seed % 2 else x.shape, tf.float64)

    def forward(x, w):
        return build(tree, x, w)

    got = repaired(way, forward, spec, order, jit_compile=seed % 4 > 1)(tf.constant(x), tf.constant(w, tf.float64))
    jets = [reference(tree, element, w) for element in x]
    slopes, curvatures = np.array([jet.slope for jet in jets]), np.array([jet.curvature.sum(0) for jet in jets])
    want = [[jet.value for jet in jets], slopes[:, 0], slopes[:, 1].sum(), curvatures[:, 0], curvatures[:, 1].sum()]
    for mine, theirs in zip(got, want):
        np.testing.assert_allclose(mine, theirs, rtol=1e-9, atol=1e-9, equal_nan=False)
