"""Formulas from public reports: minus infinity as a mask, clamped powers, determinants and half precision."""

import numpy as np

from .formula import Formula

MINUS_INFINITY = "c(-1e999)"


def infinite_masks(draw):
    pick, off = draw.choice, MINUS_INFINITY
    test = pick(["m", "above(w, 0)"])
    masked = pick([
        f"where({test}, x, {off})", f"x + (1 - weight({test})) * {off}", f"x + log(weight({test}))",
        f"x * weight({test}) + (1 - weight({test})) * {off}",
    ])  # fmt: skip
    moves = pick([[0.5, 0.5, 0], [0, 1, 0], [0, 0, 0.25]]), pick([[0, 0.5, 0.5], [0, 0, 0]]), [0, 0.25, 1]
    start = pick([f"log(c({pick([[1, 0, 0], [0.5, 0, 0.5]])})) + x", masked, "log(w) + x"])
    step = f"a = logsumexp(a[:, None, :] + log(c({np.transpose(moves).tolist()})))[:, :, 0] + {pick(['x', 'tanh(x)'])}"
    labels = pick([f"softmax(where({test}, w, {off}))", f"weight({test}) * w / sum(weight({test}) * w)"])
    text = pick([
        f"softmax({masked}) * c([1, 2, -1])", f"logsumexp({masked})", f"cross_entropy({labels}, {masked})",
        f"a = {start}; {step}; logsumexp(a)", f"a = {start}; {step}; {step}; {pick(['logsumexp(a)', 'exp(a)', 'a'])}",
    ])  # fmt: skip
    x = draw.normal(4, 3) * [[1], [1], [5], [draw.overflowing / 3]]
    w = draw.sprinkled(draw.positive(4, 3), [0], 0.35)
    return Formula(text, [(x, w), (draw.normal(4, 3), draw.positive(4, 3))], by_rows=True)


def clamped_powers(draw):
    pick = draw.choice
    clamped = pick(["relu(x)", "relu(x)", "maximum(x, 0)", "relu(relu(x))", "relu(x - 0.5)"])
    stacked = "stack([relu(x[:, 0]), relu(x[:, 1]), relu(x[:, 2] + x[:, 0])], 1)"
    p = pick(["w[:, :1]", "(w[:, :1] + 1)", "3.0", "0.5"])
    text = pick([
        f"p = {p}; {pick(['mean', 'sum'])}({clamped} ** p) ** (1 / p)", f"prod({pick([clamped, stacked])} ** w)",
        f"prod({pick([clamped, stacked])} ** c([0.3, 0.5, 0.2]))", f"{clamped} ** w", f"log({clamped} ** w + 0.01)",
        f"{clamped} ** 0.3 * relu(w - 1) ** 0.7", f"square({clamped} ** 0.5 * x)",
    ])  # fmt: skip
    x = draw.normal(5, 3)
    x[0], x[1] = -abs(x[0]), draw.sprinkled(x[1], [0, draw.tiny(), draw.small()], 0.6)
    x[2, 0] = pick([x[2, 0], np.nan])
    w = draw.sprinkled(2 * draw.positive(5, 3), [0, 1, 2], 0.2)
    return Formula(text, [(x, w), (draw.positive(5, 3), draw.positive(5, 3))], by_rows=True)


def determinants(draw):
    pick = draw.choice
    d = pick(["det(x)", "det(x @ transpose(x))", "det(x + diag(w * w))"])
    text = pick([
        f"log({d})", f"log(abs({d}))", f"sqrt({d})", f"{d} ** (1 / 3)", f"log(248.05 * {d})",
        f"log(1 / sqrt({d} * sum(w * w)))", f"log({d} / det(diag(w)))", f"rsqrt(abs({d}))", f"log({d} + 0.001)",
        f"log(square({d})) + log(1 + tanh({d}) ** 2)",
    ])  # fmt: skip
    x = draw.normal(3, 3) * 0.3 + np.diag([pick([1, 1, -1]), 1, 1.5])
    far = 10.0 ** (draw.decades / pick([2.2, 2.5, 3.5, 5]))
    w = draw.positive(3)
    return Formula(f"{text} * c([1])", [(x * far, w), (x / far, w / far**0.5), (x, w)])


def half_precision(draw):
    pick, e = draw.choice, draw.epsilon()
    square = pick(["square(v)", "v * v", "v ** 2"])
    sums = [f"mean({square}) + {e}", f"{e} + sum({square})", f"maximum(sum({square}), {e})"]
    energy = pick([*sums, f"variance(x) + {e}"])
    text = pick(["v * rsqrt(d)", "v / sqrt(d)", "v * rsqrt(d) * w", "sqrt(d)", "v * (w * rsqrt(d))"])
    x = draw.normal(4, 3) * [[draw.small()], [1], [300], [pick([2000, 15000])]]
    x[0] *= pick([0, 1])
    calls = [(x, draw.positive(4, 3)), (draw.normal(4, 3), draw.positive(4, 3))]
    return Formula(f"v = {pick(['x', 'x - mean(x)'])}; d = {energy}; {text}", calls, by_rows=True)
