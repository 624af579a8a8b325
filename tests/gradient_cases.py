"""Losses whose gradient TensorFlow loses, with values and gradients worked out by hand."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf
from support import with_rules

import graphfix
from graphfix.passes import RULES

# No case has Python control flow, and converting the code would take most of each test's time.
optimize, function = (
    functools.partial(graphfix.optimize, autograph=False),
    functools.partial(tf.function, autograph=False),
)

# Without the rules that restate whole formulas, which would repair many cases before the conventions are asked.
CONVENTIONS = [r for r in RULES if r.apply.__module__.split(".")[-2] in ("masks", "norms")]
assert {"masked-gradient", "safe-norm"} <= {r.name for r in CONVENTIONS}
conventions = with_rules(*CONVENTIONS, autograph=False)

NAN, INF = np.nan, np.inf
log, total, sqrt, square = tf.math.log, tf.reduce_sum, tf.sqrt, tf.square


@dataclass
class Case:
    """The gradient of sum(loss(v, *inputs)) at v = start; and that sum, where TensorFlow loses it too."""

    loss: Callable
    start: object
    gradient: object
    inputs: tuple = ()
    value: float | None = None


def tensors(case, dtype):
    return [tf.constant(x) if np.asarray(x).dtype.kind in "bi" else tf.cast(np.float64(x), dtype) for x in case.inputs]


def run(case, decorate, tape="inside", dtype=tf.float32):
    """The value, the gradient and the decorated function. A step with the tape inside trains, as real ones do."""
    v, inputs = tf.Variable(tf.cast(np.float64(case.start), dtype)), tensors(case, dtype)

    def with_gradient(*args):
        with tf.GradientTape() as inner:
            value = total(case.loss(tf.identity(v), *args))
        found = tf.gradients(value, v)[0] if tape == "tf.gradients" else inner.gradient(value, v)
        return value, tf.convert_to_tensor(found)

    if tape == "outside":
        step = decorate(lambda *args: total(case.loss(1 * v, *args)))
        with tf.GradientTape() as outer:
            value = step(*inputs)
        gradient = tf.convert_to_tensor(outer.gradient(value, v))
    elif tape == "returned":
        step = decorate(with_gradient)
        value, gradient = step(*inputs)
    else:
        gradient = tf.Variable(tf.zeros_like(v))

        @decorate
        def step(*args):
            value, found = with_gradient(*args)
            gradient.assign(found)
            return value

        value = step(*inputs)
    return float(value), gradient.numpy().astype(np.float64), step


def check(case, decorate, tape="inside", dtype=tf.float32, rtol=1e-4):
    value, gradient, step = run(case, decorate, tape, dtype)
    np.testing.assert_allclose(gradient, case.gradient, rtol=rtol, atol=rtol / 10)
    if case.value is not None:
        np.testing.assert_allclose(value, case.value, rtol=rtol, atol=rtol / 10)
    return step


def assert_true_or_loud(got, true, rtol=0.02):
    got = np.asarray(got, np.float64)
    assert np.all(np.isclose(got, true, rtol=rtol, atol=0) | ~np.isfinite(got)), got


def slope(f, x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        value = total(f(x))
    return tape.gradient(value, x, unconnected_gradients="zero")


ROWS, UNITS = [[3.0, 4.0], [0.0, 0.0]], [[0.6, 0.8], [0.0, 0.0]]


def norm(v):
    return sqrt(total(v * v, -1, keepdims=True))


def norm_case(loss, scale=1.0):
    return Case(loss, ROWS, np.multiply(UNITS, scale))


def squash(v):
    return v * norm(v) / (1 + total(square(v), -1, keepdims=True))


def penalty(v):
    with tf.GradientTape() as tape:
        tape.watch(v)
        critic = total(square(v)) / 2
    return square(norm(tape.gradient(critic, v)) - 1)


NORMS = {
    "product": norm_case(norm),
    "power": norm_case(lambda v: total(v**2, 1) ** 0.5),
    "components": norm_case(lambda v: sqrt(v[:, 0] * v[:, 0] + v[:, 1] ** 2)),
    "einsum": norm_case(lambda v: sqrt(tf.einsum("ij,ij->i", v, v))),
    "gram diagonal": norm_case(lambda v: sqrt(tf.linalg.diag_part(v @ tf.transpose(v)))),
    "batch matmul": norm_case(lambda v: sqrt(v[:, None, :] @ v[:, :, None])),
    "tensordot": Case(lambda v: sqrt(tf.tensordot(v, v, 1)), [0.0, 0.0], [0, 0]),
    "quadratic form": norm_case(lambda v: sqrt(total((v @ (4 * tf.eye(2, dtype=v.dtype))) * v, 1)), 2),
    "keras": norm_case(lambda v: keras.ops.norm(v, axis=1)),
    "order 3": Case(lambda v: tf.norm(v, 3, axis=1), ROWS, [np.square([3, 4]) / 91 ** (2 / 3), [0, 0]]),
    "rms": norm_case(lambda v: sqrt(tf.reduce_mean(square(v), 1)), 0.5**0.5),
    "difference twice": Case(lambda v, y: sqrt(total((v - y) * (v - y), 1)), ROWS, UNITS, ([0.0, 0.0],)),
    "squared difference": Case(lambda v, y: sqrt(total(tf.math.squared_difference(v, y), 1)), ROWS, UNITS, (0.0,)),
    "weighted": Case(lambda v, w: sqrt(total(w * square(v), 1)), ROWS, [[1, 0], [0, 0]], ([1.0, 0.0],)),
    "l2_loss": Case(lambda v: sqrt(2 * tf.nn.l2_loss(v[0])) + sqrt(2 * tf.nn.l2_loss(v[1])), ROWS, UNITS),
    "running": norm_case(lambda v: sqrt(tf.cumsum(v * v, 1))[:, 1]),
    "pooled": norm_case(lambda v: sqrt(2 * tf.nn.avg_pool1d(square(v)[..., None], 2, 1, "VALID"))),
    "filtered": norm_case(lambda v: sqrt(square(v) @ tf.constant([[4], [4]], v.dtype)), 2),
    "std": Case(lambda v: tf.math.reduce_std(v, 1), [[1.0, 3.0], [2.0, 2.0]], [[-0.5, 0.5], [0, 0]]),
    "row clip": Case(lambda v: v / tf.maximum(norm(v), 1), [[0.3, 0.4], [0.0, 0.0]], np.ones([2, 2])),
    "scale clip": Case(lambda v: v * tf.minimum(1 / norm(v), 1), [[0.3, 0.4], [0.0, 0.0]], np.ones([2, 2])),
    "rsqrt clip": Case(lambda v: v * tf.minimum(tf.math.rsqrt(total(v * v)), 1), [0.0, 0.0], [1, 1]),
    "global clip": Case(lambda v: tf.clip_by_global_norm([v], 1.0)[0][0], [0.0, 0.0], [1, 1]),
    "squash": Case(squash, [[0.0, 0.0]], [[0, 0]]),
    "hinge": norm_case(lambda v: tf.nn.relu(norm(v) - 1)),
    "gradient penalty": norm_case(penalty, 8),
    "angle": Case(lambda v: tf.math.angle(tf.complex(v[:, 1], v[:, 0])), ROWS, [[4 / 25, -3 / 25], [0, 0]]),
    "atan2": Case(lambda v: tf.atan2(v[:, 0], v[:, 1]), ROWS, [[4 / 25, -3 / 25], [0, 0]]),
}

X, KEEP = [2.0, 0.0, -1.0], [True, False, False]


def masked_attention(scores, keep):
    return tf.nn.softmax(scores + tf.where(keep, tf.zeros_like(scores), -INF))


P = 1 / (1 + np.e)
SCORES, SEEN = [[1.0, 2.0], [3.0, 4.0]], [[True, True], [False, False]]

MASKS = {
    "log": Case(lambda v: tf.where(v > 0, log(v), 0), X, [0.5, 0, 0]),
    "old select": Case(lambda v: tf.compat.v1.where(v > 0, log(v), tf.zeros_like(v)), X, [0.5, 0, 0]),
    "root": Case(lambda v, m: tf.where(m, sqrt(v), v), X, [8**-0.5, 1, 1], (KEEP,)),
    "fractional power": Case(lambda v: tf.where(v > 0, v**1.5, 0), X, [1.5 * 2**0.5, 0, 0]),
    "division": Case(lambda v, y: tf.where(y != 0, v / y, 0), [1.0, 1.0], [0.5, 0], ([2.0, 0.0],)),
    "sinc": Case(lambda v: tf.where(v == 0, tf.ones_like(v), tf.sin(v) / v), [0.0, np.pi], [0, -1 / np.pi]),
    "exp": Case(lambda v: tf.where(v > 0, v, tf.exp(v) - 1), [0.0, 1000.0], [1, 1]),
    "asin": Case(lambda v: tf.where(tf.abs(v) < 1, tf.asin(v), 0), [0.6, 1.0, 3.0], [1.25, 0, 0]),
    "far": Case(lambda v: tf.where(v > 0, functools.reduce(lambda y, _: -y, range(60), log(v)), 0), X, [0.5, 0, 0]),
    "diagonal": Case(lambda v: tf.linalg.diag_part(log(v)), [[1.0, 0.0], [0.0, 2.0]], [[1, 0], [0, 0.5]]),
    "weighted sum": Case(lambda v, w: w * (1 + v**0.5), [4.0, 0.0], [0.25, 0], ([1.0, 0.0],)),
    "constant zero": Case(lambda v: 0 * v**0.5 + v, [0.0], [1]),
    "shared scale": Case(lambda k, x: tf.where(x > 0, k * log(x), 0), 1.5, np.log(2), (X,)),
    "finite results": Case(lambda v: tf.where(tf.math.is_finite(y := log(v)), y * y, 0), X, [np.log(2), 0, 0]),
    "nested": Case(lambda v, m: tf.where(m, tf.where(v < 5, log(v), 0), 0), X, [0.5, 0, 0], (KEEP,)),
    "band": Case(lambda v: tf.linalg.band_part(log(v), 0, -1), [[1.0, 2.0], [0.0, 4.0]], [[1, 0.5], [0, 0.25]]),
    "set_diag": Case(
        lambda v: tf.linalg.set_diag(1 / v, tf.zeros(2, v.dtype)), [[0.0, 2.0], [1.0, 0.0]], [[0, -0.25], [-1, 0]]
    ),
    "overwritten": Case(
        lambda v: tf.tensor_scatter_nd_update(log(v), [[1]], tf.zeros(1, v.dtype)), [2.0, 0.0], [0.5, 0]
    ),
    "boolean_mask": Case(lambda v, m: tf.boolean_mask(square(log(v)), m), X, [np.log(2), 0, 0], (KEEP,)),
    "slice": Case(lambda v: log(v)[:1], X, [0.5, 0, 0]),
    "rows": Case(lambda v, m: tf.where(m, total(log(v), 1), 0), ROWS, [[1 / 3, 1 / 4], [0, 0]], ([True, False],)),
    "clamped log": Case(lambda v: tf.maximum(log(v), -100), [2.0, 0.0], [0.5, 0]),
    "clipped ratio": Case(lambda v: tf.clip_by_value(tf.exp(v), 0, 2), [0.0, 1000.0], [1, 0]),
    "logistic": Case(lambda v: 1 / (1 + tf.exp(-v)), [0.0, -1000.0], [0.25, 0]),
    "zero coefficient": Case(lambda v, c: sqrt(c * v), [4.0, 9.0], [0.25, 0], ([1.0, 0.0],)),
    "masked coefficient": Case(lambda v, c: tf.where(v > 0, sqrt(c * v), 0), X, [0, 0, 0], ([0.0, 1.0, 1.0],)),
    "zero weight": Case(lambda v, w: w * sqrt(v), [4.0, 0.0], [0.25, 0], ([1.0, 0.0],)),
    "root of relu": Case(lambda v: sqrt(tf.nn.relu(v)), [4.0, -1.0], [0.25, 0]),
    "zero exponent": Case(lambda v: v ** tf.constant([0, 1, 2], v.dtype), [0.0, 0.0, 0.0], [0, 1, 0]),
    "labels tested": Case(lambda v, y: tf.where(y == y, square(v - y), 0), [1.0, 1.0], [2, 0], ([0.0, NAN],)),
    "labels masked, prediction in both branches": Case(
        lambda v, y, m: tf.where(m, square((z := v * y[0]) - y), z), [2.0, 3.0], [8, 2], ([2.0, NAN], [True, False])
    ),
    "labels masked": Case(lambda v, y, m: tf.where(m, tf.abs(v - y), 0), X, [1, 0, 0], ([0.0, NAN, INF], KEEP)),
    "labels picked": Case(lambda v, y, m: square(v - y)[m], X, [4, 0, 0], ([0.0, NAN, INF], KEEP)),
    "labels hinge": Case(lambda v, y, m: tf.where(m, tf.nn.relu(9 - y * v), 0), X, [-1, 0, 0], ([1.0, NAN, INF], KEEP)),
    "softmax row": Case(
        lambda v, m: tf.where(m, masked_attention(v, m), 0)[:, 0],
        SCORES,
        [[P * (1 - P), -P * (1 - P)], [0, 0]],
        (SEEN,),
    ),
    "attention row": Case(
        lambda v, s, m: tf.where(m, masked_attention(s, m) @ v, 0), ROWS, [[P, P], [1 - P, 1 - P]], (SCORES, SEEN)
    ),
}


def expanded(v, y):
    return total(v * v, 1, keepdims=True) - 2 * tf.matmul(v, y, transpose_b=True) + total(square(y), 1)


FAR = [0.0, -1000.0]

FORMULAS = {
    "log softmax": Case(lambda v, y: y * log(tf.nn.softmax(v)), FAR, [-1, 1], ([0.0, 1.0],), -1000),
    "log softmax, reused": Case(lambda v: log(p := tf.nn.softmax(v)) + p, FAR, [-1, 1], (), -999),
    "log softmax, picked": Case(lambda v: log(tf.nn.softmax(v)[1]), FAR, [-1, 1], (), -1000),
    "log softmax, gathered": Case(lambda v: log(tf.gather(tf.nn.softmax(v), [1])), FAR, [-1, 1], (), -1000),
    "log softmax, axis 0": Case(lambda v: log(tf.nn.softmax(v[:, None], 0)), FAR, [-1, 1], (), -1000),
    "log softmax, called": Case(lambda v: log(function(tf.nn.softmax)(v)), FAR, [-1, 1], (), -1000),
    "log sigmoid": Case(lambda v: log(tf.sigmoid(v)), FAR, [0.5, 1], (), -1000 - np.log(2)),
    "both sigmoids": Case(lambda v: log(s := tf.sigmoid(-v)) + log(1 - s), FAR, [0, 1], (), -1000 - np.log(4)),
    "softplus": Case(lambda v: log(1 + tf.exp(-v)), FAR, [-0.5, -1], (), 1000 + np.log(2)),
    "log1p": Case(lambda v: tf.math.log1p(tf.exp(-v)), FAR, [-0.5, -1], (), 1000 + np.log(2)),
    "zero label": Case(lambda v, y: y * log(v), [0.25, 0.0], [4, 0], ([1.0, 0.0],), -np.log(4)),
    "mask": Case(lambda v, m: tf.cast(m, v.dtype) * square(log(v)), X, [np.log(2), 0, 0], (KEEP,), np.log(2) ** 2),
    "masked root": Case(lambda v: sqrt(v) * tf.cast(v > 0, v.dtype), X, [8**-0.5, 0, 0], (), 2**0.5),
    "masked call": Case(lambda v, m: tf.cast(m, v.dtype) * function(sqrt)(v), X, [8**-0.5, 0, 0], (KEEP,), 2**0.5),
    "label mask": Case(
        lambda v, y: tf.cast(tf.math.is_finite(y), v.dtype) * square(v - y), [1.0, 1.0], [2, 0], ([0.0, NAN],), 1
    ),
    "entropy": Case(lambda v: v * log(v), [1.0, 0.0], [1, -INF], (), 0),
    "softmax entropy": Case(lambda v: (p := tf.nn.softmax(v)) * log(p), [0.0, 0.0, -1000.0], [0, 0, 0], (), -np.log(2)),
    "masked entropy": Case(
        lambda v, m: (p := masked_attention(v, m)) * log(p),
        [1.0, 1.0, 1.0],
        [0, 0, 0],
        ([True, True, False],),
        -np.log(2),
    ),
    "unit vector": Case(lambda v: v / norm(v), ROWS, [[0.032, -0.024], [0, 0]], (), 1.4),
    "unit vector, tf.norm": Case(lambda v: v / tf.norm(v, axis=1)[:, None], ROWS, [[0.032, -0.024], [0, 0]], (), 1.4),
    "rsqrt": Case(lambda v: v * tf.math.rsqrt(total(v * v, 1)[:, None]), ROWS, [[0.032, -0.024], [0, 0]], (), 1.4),
    "inverse": Case(lambda v: v * (1 / norm(v)), ROWS, [[0.032, -0.024], [0, 0]], (), 1.4),
    "cosine": Case(
        lambda v, y: total(v * y, 1, True) / (norm(v) * norm(y)), ROWS, [[0.128, -0.096], [0, 0]], ([[2.0, 0.0]],), 0.6
    ),
    "capsule": Case(lambda v: (e := total(v * v)) / (1 + e) * v / sqrt(e), [0.0, 0.0], [0, 0], (), 0),
    "standard score": Case(lambda v: ((v - tf.reduce_mean(v)) / tf.math.reduce_std(v))[0], [2.0, 2.0], [0, 0], (), 0),
    "share": Case(lambda v: (v / total(tf.abs(v)))[0], [0.0, 0.0], [0, 0], (), 0),
    "spline": Case(lambda v, w: w * v**2 * log(v), [1.0, 0.0], [3, 0], ([3.0, 3.0],), 0),
    "expanded": Case(lambda v, y: sqrt(expanded(v, y)), ROWS, UNITS, ([[0.0, 0.0]],), 5),
    "expanded, clamped": Case(lambda v, y: sqrt(tf.maximum(expanded(v, y), 0)), ROWS, UNITS, ([[0.0, 0.0]],), 5),
    "expanded, power": Case(lambda v, y: (v * v - 2 * v * y + y * y) ** 0.5, [1.0, 3.0], [0, 1], ([1.0, 1.0],), 2),
    "tf.nn.moments": Case(lambda v: sqrt(tf.nn.moments(v, [1])[1]), [[1.0, 3.0], [2.0, 2.0]], [[-0.5, 0.5], [0, 0]]),
    "moments": Case(lambda v: sqrt(tf.reduce_mean(v * v) - tf.reduce_mean(v) ** 2), [2.0, 2.0], [0, 0], (), 0),
}


@tf.custom_gradient
def own_root(x):
    y = sqrt(total(x * x))
    return y, lambda upstream: upstream * x / y


@tf.custom_gradient
def own_softplus(x):
    e = tf.exp(x)
    return log(1 + e), lambda upstream: upstream * 7 * tf.ones_like(x)


REAL = {
    "bare root": Case(lambda v: 3 * sqrt(v), [0.0, 1.0], [INF, 1.5]),
    "root of a sum": Case(lambda v: sqrt(total(v)), [1.0, -1.0], [INF, INF]),
    "root of a dot product": Case(lambda v, y: sqrt(total(v * y)), [1.0, -1.0], [INF, INF], ([1.0, 1.0],)),
    "difference of squares": Case(lambda v: sqrt(square(v[0]) - square(v[1])), [1.0, 1.0], [INF, -INF]),
    "selected root": Case(lambda v: tf.where(v >= 0, sqrt(v), 0), [0.0, -1.0], [INF, 0]),
    "filtered with a sign": Case(
        lambda v: sqrt(square(v) @ tf.constant([[1], [-1]], v.dtype)), [[1.0, 1.0]], [[INF, -INF]]
    ),
    "acos": Case(tf.acos, [1.0], [-INF]),
    "used log": Case(lambda v, y: y * log(v), [0.0], [INF], ([1.0],), -INF),
    "tiny vector": Case(norm, [[3e-15, 4e-15]], [[0.6, 0.8]]),
    "epsilon": Case(lambda v: sqrt(total(v * v) + 1e-4), [3e-3, 4e-3], np.divide([3e-3, 4e-3], 1.25e-4**0.5)),
    "NaN in a norm": Case(lambda v, y: norm(v - y), ROWS, [[NAN, NAN], [0, 0]], ([[NAN, 0.0], [0.0, 0.0]],), NAN),
    "NaN selected": Case(lambda v, y, m: tf.where(m, square(v - y), 0), X, [NAN, 0, 0], ([NAN] * 3, KEEP), NAN),
    "NaN behind a hinge": Case(
        lambda v, y, m: tf.where(m, tf.maximum(square(v - y), 1), 0), X, [NAN, 0, 0], ([NAN] * 3, KEEP), NAN
    ),
    "NaN that fails the test": Case(lambda v: tf.where((y := v**0.5) < 1, 0.0, y), [-1.0], [NAN], (), NAN),
    "NaN with zero weight": Case(lambda v, y, w: w * log(v * y), [1.0, 1.0], [1, NAN], ([1.0, NAN], [1.0, 0.0]), NAN),
    "over another's norm": Case(lambda v, y: v / norm(y), [1.0, 0.0], [INF, INF], ([0.0, 0.0],), NAN),
    "negative, not by rounding": Case(lambda v: sqrt(total(v * v) - square(total(v))), [1.0, 1.0], [NAN, NAN], (), NAN),
    "over the smallest": Case(lambda v: (v / tf.reduce_min(tf.abs(v)))[1], [0.0, 2.0], [NAN, NAN], (), INF),
    "weight under a root": Case(lambda v, x: sqrt(total(v * x * x)), [0.0, 0.0], [INF, 0], ([1.0, 0.0],)),
    "custom gradient": Case(own_root, [0.0, 0.0], [NAN, NAN]),
    "custom formula": Case(own_softplus, [1.0], [7]),
}


def in_branch(f):
    return lambda v: tf.cond(tf.reduce_all(v < 9), lambda: f(v), lambda: 2 * f(v))
