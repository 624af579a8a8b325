"""Random formulas with masks, weights, norms and poles, and programs that differentiate them.

A formula is a nested tuple over two differentiated inputs x and w. Each has rows of two elements, and rows never mix.
"""

import functools
import tempfile
from dataclasses import dataclass

import exact
import numpy as np
import tensorflow as tf

import graphfix

ROWS, FALLBACK = 16, 7.25
SPECIAL = [0.0, 0.0, 0.0, 1.0, 1.0, -1.0, 750.0, -750.0]  # exp(750) overflows float64
DIRECTION = [1.0, 0.5]  # the second derivative is that of the gradient for x, along this


class OnTensors:
    log, exp, sin, cos, sigmoid, tanh = tf.math.log, tf.exp, tf.sin, tf.cos, tf.sigmoid, tf.tanh
    acos, abs, sqrt, square, where, maximum = tf.acos, tf.abs, tf.sqrt, tf.square, tf.where, tf.maximum
    call = functools.partial(tf.function, autograph=False)

    def made(x):
        return x

    def total(x):
        return tf.broadcast_to(tf.reduce_sum(x, 1, keepdims=True), x.shape)

    def norm(x):
        return tf.sqrt(tf.reduce_sum(x * x, 1, keepdims=True))

    def unit(x):
        return x / OnTensors.norm(x)

    def tangent_at_origin(x, y):
        return y

    def first(x):
        return tf.tile(x[:, :1], [1, 2])

    def weight(mask):
        return tf.cast(mask, tf.float64)


# Each takes a back end `m`, the inputs `v`, and its operands.
UNARY = {
    **{name: lambda m, v, a, name=name: getattr(m, name)(a) for name in (*exact.FUNCTIONS, "sqrt", "square")},
    **{f"power {p}": lambda m, v, a, p=p: a**p for p in (0.5, 1 / 3, 1.5, 3)},
    "inverse": lambda m, v, a: 1 / a,
    "one plus": lambda m, v, a: 1 + a,
    "one minus": lambda m, v, a: 1 - a,
    "halved": lambda m, v, a: a / 2,
    "clamp": lambda m, v, a: m.maximum(a, 0.25),
    "total": lambda m, v, a: m.total(a),
    "first": lambda m, v, a: m.first(a),
    "norm": lambda m, v, a: m.norm(a) + 0.5 * v["w"],
    "scaled by the norm": lambda m, v, a: m.norm(a) * v["w"],
    "unit": lambda m, v, a: m.unit(a),
    "exponential map": lambda m, v, a: m.tangent_at_origin(a, m.tanh(m.norm(a)) * m.unit(a)),
    "entropy": lambda m, v, a: a * m.log(a),
    "logistic": lambda m, v, a: 1 / (1 + m.exp(-a)),
    "softplus": lambda m, v, a: m.log(1 + m.exp(a)),
    "weighted": lambda m, v, a: v["w"] * a,
    "times a mask": lambda m, v, a: m.weight(v["drawn"]) * a,
    "masked": lambda m, v, a: m.where(v["drawn"], a, v["w"]),
    "where positive": lambda m, v, a: m.where(v["positive"], a, v["x"]),
}
BINARY = {
    "+": lambda m, v, a, b: a + b,
    "-": lambda m, v, a, b: a - b,
    "*": lambda m, v, a, b: a * b,
    "/": lambda m, v, a, b: a / b,
    "where": lambda m, v, a, b: m.where(v["drawn"], a, b),
}
MASKINGS = ["weighted", "times a mask", "masked", "where positive"]


def draw_formula(rng, depth):
    kind = rng.random()
    if depth == 0:
        return "x" if kind < 0.75 else "w"
    if kind < 0.25:
        return str(rng.choice(list(BINARY))), draw_formula(rng, depth - 1), draw_formula(rng, rng.integers(depth))
    if kind < 0.28:
        return "call", draw_formula(rng, depth)
    return str(rng.choice(MASKINGS if kind < 0.4 and depth > 1 else list(UNARY))), draw_formula(rng, depth - 1)


def evaluate(formula, m, v):
    if isinstance(formula, str):
        return v[formula]
    name, *operands = formula
    if name == "call":
        return m.call(lambda v: evaluate(operands[0], m, v))(v)
    return m.made((UNARY | BINARY)[name](m, v, *(evaluate(operand, m, v) for operand in operands)))


@dataclass(frozen=True)
class Program:
    seed: int
    formula: tuple
    fallback: bool  # the program replaces a NaN in the result with a value of its own
    order: int  # of the highest derivative
    tapes_inside: int  # how many of the tapes stand inside the function
    route: str

    @classmethod
    def draw(cls, seed):
        rng = np.random.default_rng(seed)
        formula, order = draw_formula(rng, rng.integers(2, 5)), 1 + int(rng.random() < 0.3)
        route = str(rng.choice(["decorator", "concrete function", "xla", "saved model"], p=[0.8, 0.16, 0.03, 0.01]))
        return cls(seed, formula, bool(rng.random() < 0.08), order, int(rng.integers(order + 1)), route)

    def inputs(self):
        """Exact zeros and ones, values that overflow, rows of zeros, and ties."""
        rng, shape = np.random.default_rng([self.seed, 1]), (2, ROWS, 2)
        x, w = np.where(rng.random(shape) < 0.5, rng.choice(SPECIAL, shape), rng.uniform(-0.5, 1.5, shape))
        x[:2], w[1:3], w[3], x[4, 1] = 0, 0, x[3], x[4, 0]
        return x, w

    def run(self, rewritten):
        """Two calls' results, the Python side effects, and the log."""
        effects, calls = [], tf.Variable(0)

        def forward(x, w):
            effects.append("traced")
            calls.assign_add(1)
            drawn = draws.uniform([ROWS, 2]) > 0.4 if self.route != "decorator" else tf.random.uniform([ROWS, 2]) > 0.4
            y = evaluate(self.formula, OnTensors, {"x": x, "w": w, "drawn": drawn, "positive": x > 0})
            return [drawn, tf.where(tf.math.is_nan(y), np.float64(FALLBACK), y) if self.fallback else y]

        tf.random.set_seed(self.seed)
        draws = tf.random.Generator.from_seed(self.seed) if self.route != "decorator" else None
        inputs, function = list(map(tf.constant, self.inputs())), forward
        for order in range(self.order + 1):
            function = _differentiated(function, order) if order else function
            if order == self.tapes_inside:
                function, log = self._compiled(function, inputs, [calls, draws], rewritten)
        results = [[result.numpy() for result in function(*inputs)] for _ in range(2)]
        return results, (effects, int(calls)), log() if rewritten else None

    def _compiled(self, function, inputs, state, rewritten):
        decorate = graphfix.optimize if rewritten and self.route in ("decorator", "xla") else tf.function
        step = decorate(function, autograph=False, jit_compile=self.route == "xla" or None)
        if self.route == "concrete function":
            step = step.get_concrete_function(*inputs)
            step = graphfix.rewrite_concrete_function(step) if rewritten else step
        if self.route != "saved model":
            return step, lambda: graphfix.report(step)
        model = tf.Module()
        model.step, model.state = step, state
        step.get_concrete_function(*inputs)
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(model, f"{folder}/stock")
            report = graphfix.rewrite_saved_model(f"{folder}/stock", f"{folder}/rewritten") if rewritten else None
            loaded = tf.saved_model.load(f"{folder}/{'rewritten' if rewritten else 'stock'}")
        return lambda *args: loaded.step(*args), lambda: report


def _differentiated(function, order):
    """The function, with two more results: the gradients for x and w of its value, or of its gradient for x."""

    def with_gradients(x, w):
        with tf.GradientTape() as tape:
            tape.watch([x, w])
            results = function(x, w)
            target = tf.reduce_sum(results[1] if order == 1 else results[2] * DIRECTION)
        return [*results, *tape.gradient(target, [x, w], unconnected_gradients="zero")]

    return with_gradients
