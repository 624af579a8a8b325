"""Formulas as people write them, most of which stock gets right: with their own epsilons, log1p and expm1."""

import numpy as np

from .formula import Formula


def guarded(draw):
    """An elementwise formula in which the user has already taken care of small values."""
    pick = draw.choice
    t, e = pick(["x", "x", "-x", "0.5 * x", "w * x"]), draw.epsilon()
    small = pick([f"sinh({t})", f"tanh({t})", f"expm1({t})", f"(sigmoid({t}) - 0.5)", f"erf({t})", f"(exp({t}) - 1)"])
    positive = pick([f"exp({t})", f"sigmoid({t})", f"softplus({t})", f"{small} ** 2", f"(1 - tanh({t}) ** 2)"])
    text = pick([
        f"log({small} ** 2 + {e})", f"log({positive} + {e})", f"log1p({pick(['w', 0.5, draw.scale()])} * expm1({t}))",
        f"log1p({positive})", f"log1p(-{pick(['w', 0.5])} * sigmoid({t}))", f"log(-expm1(-abs({t})))",
        f"log(expm1(abs({t})) + {e})", f"{small} / ({positive} + {e})", f"{small} / (abs(x) + {e})",
        f"expm1({t}) / (expm1({t}) + 2)", "tanh(x * w) / w", f"log({draw.scale()} * {positive})",
        f"{positive} / ({positive} + {draw.scale()})", f"log1p({small} ** 2)",
    ])  # fmt: skip
    far = draw.overflowing
    sizes = [[0, draw.tiny(), draw.small()], [draw.small(), e**0.5, e], [1, 5, 20], [far / 3, far, 2 * far]]
    x = sizes * draw.normal(4, 3)
    x[3, 2] = pick([x[3, 2], np.inf, -np.inf])
    w = draw.sprinkled(draw.positive(4, 3), [0, 1, 1, 1, draw.small()], 0.4)
    return Formula(text, [(x, w), (draw.normal(4, 3), draw.positive(4, 3))], by_rows=True)


def textbook(draw):
    text, x, w = draw.choice([_means, _discount, _dose, _ordinal, _temperature, _kernel, _error, _products])(draw)
    x, w = np.array(x, float), np.array(w, float)
    ordinary = np.resize(draw.positive(*x.shape[1:]), x.shape), np.resize(np.sort(draw.positive(*w.shape[1:])), w.shape)
    return Formula(text, [(x, w), ordinary], by_rows=True)


def _means(draw):
    """Divided differences, of operands that are equal, close or far apart."""
    text = draw.choice([
        "(x - w) / (log(x) - log(w))", "(log(x) - log(w)) / (x - w)", "(exp(x) - exp(w)) / (x - w)",
        "(exp(-x) - exp(-w)) / (w - x)", "(x ** 3 - w ** 3) / (x - w)", "(x - w) / log(x / w)",
    ])  # fmt: skip
    w = 4 * draw.positive(4, 2)
    ratios = [[1, 1 + draw.small()], [1.1, draw.small()], [draw.precision.eps, draw.large()], [draw.tiny(), 0]]
    return text, w * ratios, w


def _discount(draw):
    """Geometric sums and annuities, over horizons that may be long or endless."""
    n = draw.choice(["w", "w", 12, 200, 3650 if draw.decades > 5 else 30])
    text = draw.choice([f"(1 - x ** {n}) / (1 - x)", f"r = 1 - x; (1 - (1 + r) ** -{n}) / r"])
    x = [[1, 1 - draw.small()], [0.9, 0.99], [0, draw.small()], [0.5, 0.9]]
    return text, x, [[3, 10], [np.inf, 100], [2, 1], [0, np.inf]]


def _dose(draw):
    """Powers with a trained exponent, which often starts at a whole number."""
    text = draw.choice(["x ** w / (x ** w + 2.0 ** w)"] * 2 + ["1 / (1 + (2 / x) ** w)", "(x ** w - 1) / w"])
    x = [[draw.small(), draw.precision.eps / 10], [0, draw.tiny()], [draw.large(), 3], [0.5, 2]]
    return text, x, [[1, 1], [draw.choice([1, 2, 2.5])] * 2, [draw.choice([2, 20]), 0], [draw.small(), 2]]


def _ordinal(draw):
    """The chance of a bin, whose outer cut points are infinite."""
    cdf = draw.choice(["0.5 * (1 + erf({}))", "sigmoid({})", "0.5 * (1 + tanh({}))"])
    text = f"log({cdf.format('w[:, 1:] - x')} - {cdf.format('w[:, :1] - x')})"
    x = draw.normal(5, 1) * [[1], [1], [1], [6], [30]]
    return text, x, [[-np.inf, 0], [1, np.inf], [0, draw.small()], [0, 1], [-1, draw.choice([1, np.inf])]]


def _temperature(draw):
    """A factor that also stands inside its term, and so is no weight."""
    text = draw.choice([
        "w * logsumexp(x / w)", "w * log(sum(exp(x / w)))", "w * softplus(x / w)", "w * log(1 + exp(x / w))",
        "w * tanh(x / w)", "w * sqrt(1 + square(x / w))", "w * log(w / abs(x))", "w * exp(x / w)", "w * (x / w)",
    ])  # fmt: skip
    return text, 2 * draw.normal(4, 2), [[0], [draw.small()], [draw.tiny()], [0.01]]


def _kernel(draw):
    """Smooth functions of a distance, and kernel weights for a query that is far from every point."""
    r = draw.choice(["norm(x - w)", "3 ** 0.5 * sqrt(sum(square(x - w)))"])
    text = draw.choice([
        f"r = {r}; (1 + r) * exp(-r)", f"r = {r}; (1 + r + r * r / 3) * exp(-r)", f"r = {r}; exp(-r ** 2)",
        f"r = {r}; exp(-r)", f"r = {r}; r * r * log(r)", f"r = {r}; log(cosh(r))",
        "k = exp(-square(x - w)); k / norm1(k)", "k = exp(-square(x - w)); k / norm(k)",
    ])  # fmt: skip
    w = draw.normal(5, 2) * [[1], [0], [0], [1], [1]]
    offsets = draw.normal(5, 2) * [[0], [0], [draw.tiny()], [draw.small()], [0.05]]
    offsets[4] += 1.1 * draw.overflowing**0.5
    return text, w + offsets, w


def _error(draw):
    """Roots of sums of squares that underflow or overflow, though the errors do not."""
    text = draw.choice([
        "sqrt(mean(square(x - w)))", "norm(x - w)", "d = x - w; d / norm(d)", "atan2(x[:, :1], x[:, 1:])",
        "d = x - mean(x); d / sqrt(mean(d * d))", "sum(x * w) / (norm(x) * norm(w))", "sqrt(sum(abs(w) * x * x))",
    ])  # fmt: skip
    sizes = [[0], [draw.tiny()], [draw.precision.tiny**0.5 / 100], [1 / draw.tiny()], [1]]
    w = draw.normal(5, 3) * ([[1]] if "* w" in text or "(w) *" in text else [[1], [0], [0], [0], [1]])
    return text, draw.normal(5, 3) * sizes + (w if "x - w" in text else 0), w


def _products(draw):
    """Likelihood ratios, whose products underflow or hold a zero."""
    text = draw.choice(["prod(x) / prod(w)", "prod(x) / prod(w)", "log(prod(x * w))", "prod(x) / (prod(x) + prod(w))"])
    sizes = np.array([[1], [draw.tiny()], [draw.large()], [draw.small()]])
    x, w = draw.positive(4, 4) * sizes, draw.positive(4, 4) * sizes
    x[0, 0] = 0
    return text, x, w


def layers(draw):
    """A stack of layers that each need a repair. The graph must grow in step with their number."""
    layer = draw.choice([
        "v = x @ k; t = norm(v); x = tanh(t) * v / t", "x = x + relu(x @ k); x = x / norm(x)",
        "v = x @ k; x = log(1 + exp(v))", "e = exp(x @ k); x = e / sum(e)", "v = x @ k; x = sin(v) / v",
        "v = x @ k; x = v * norm(v) / (1 + norm(v))", "v = x @ k; x = where(above(v, 0), sqrt(v), v)",
        "v = x @ k; x = v / (1 + exp(-v))",
    ])  # fmt: skip
    kernel = draw.choice([[[1, 0.5], [-0.25, 1.5]], [[0.75, -1], [0.5, 0.25]]])
    text = "; ".join([f"k = c({kernel})", *[layer] * draw.choice([2, 2, 2, 2, 3, 5]), "x"])
    x, w = (
        draw.normal(3, 2) * [[0], [draw.choice([draw.small(), draw.tiny()])], [2 * draw.overflowing]],
        np.zeros([3, 0]),
    )
    return Formula(text, [(x, w), (np.resize(draw.normal(2), x.shape), w)], by_rows=True)
