"""Random formulas of the four kinds that graphfix restates: overflow, 0/0, repeated eigenvalues and rounded ranges.

Each is tried on ordinary inputs, near its singular point and at it.
"""

import numpy as np

from .formula import Formula

_NO_W = np.zeros([0])


def by_rows(text, rows, ordinary):
    """A formula in x alone. One call has the hard rows, and the other has none, as a repair may branch on that."""
    rows = np.array(rows, float)
    w = np.zeros([len(rows), 0])
    return Formula(text, [(rows, w), (np.resize(ordinary, rows.shape), w)], by_rows=True)


def whole(text, points):
    """A formula in x alone whose rows mix, with one call for each point."""
    return Formula(text, [(np.array(point, float), _NO_W) for point in points])


def overflow(draw):
    pick, rows_mix = draw.choice, draw.chance(0.2)

    def positive(depth):
        x = pick(["x", "x", "-x", "0.5 * x", "(x / 2 + 1)"])
        if not depth:
            return pick([f"exp({x})"] * 4 + [
                f"sigmoid({x})", f"(1 - sigmoid({x}))", f"softmax({x})", f"cosh({x})", f"softplus({x})",
                f"2.0 ** ({x})", f"(1 - tanh({x}) ** 2)", f"(1 / (1 + exp({x})))", f"(0.5 + 0.5 * tanh({x}))",
                "exp(-square(x) / 64)", f"(1 - exp({x}) / (1 + exp({x})))", "(1 + erf(x / 8))",
                "(sigmoid(x + 1) - sigmoid(x - 1))", "(exp(square(x) / 64 + 0.5) - 1)", "expm1(square(x) / 64)",
                f"sinh({x}) ** 2", f"square(tanh({x}))",
            ])  # fmt: skip
        a, b = positive(depth - 1), positive(draw.randrange(depth))
        mask = pick([[1, 0, 1], [0, 0.5, 2], [3, 0, 0]])
        if rows_mix and draw.chance(0.6):
            return pick([
                f"({b} / mean({a}, 0))", f"({a} @ (transpose({b}) @ {b}))",
                f"transpose(gather(segments(transpose({a}), [1, 0, 1]), [0, 1, 1]))",
            ])  # fmt: skip
        return pick([
            f"({a} * {b})", f"({a} / {b})", f"({a} + {b})", f"({a} + 1)", f"(3 * {a})", f"sqrt({a})", f"square({a})",
            f"({draw.scale()} * {a})", f"({a} + {draw.epsilon()})", f"(sum({a}) * {b})", f"(prod({a}) * {b})",
            f"(sum({a} * c({mask})) * {b})", f"cumsum({a})", f"({a} @ c({draw.table(3, 3, (0.5, 1, 2))}))",
            f"({a})[:, ::-1]", f"concat([({a})[:, :1], ({b})[:, 1:]], 1)",
            f"({a} + where(above(c({mask}), 0), {b}, 0))",
        ])  # fmt: skip

    end = pick([
        "log(e)", "log(e)", "log(sum(e))", "log1p(e)", "e / sum(e)", "e * (1 / sum(e))", "e / (1 + e)",
        "log(e / sum(e))", f"e / (e + {positive(0)})", f"sum(e * c({draw.table(1, 3)})) / sum(e)",
        "e / reshape(sum(e, 1, False), [-1, 1])", "p = e / sum(e); p * log(p)", "e / norm1(e)", "e / norm(e)",
    ])  # fmt: skip
    text, far = f"e = {positive(pick([0, 1, 1, 2]))}; {end}", draw.overflowing
    x = draw.normal(6, 3)
    if rows_mix:
        return whole(text, [x[:2], far / 4 * x[2:4], 3 * x[4:] + [[1.2 * far], [-1.3 * far]]])
    odd = pick([draw.small() * x[4], draw.tiny() * x[4], [x[4, 0], x[4, 1], pick([-np.inf, -np.inf, np.inf, 0])]])
    rows = [far / 4 * x[0], far * x[1], 3 * x[2] + 1.2 * far, 3 * x[3] - 1.3 * far, odd]
    return by_rows(text, rows, x[5])


def _vanishing(draw, t, order):
    """An expression that vanishes with t, to this order."""
    x, bounded = draw.choice([t, t, f"(0.5 * {t})", f"(2 * {t})"]), f"({t} / 4)"
    if order == 1:
        return draw.choice([
            t, f"sin({x})", f"tanh({x})", f"(exp({x}) - 1)", f"(1 - exp(-{x}))", f"expm1({x})", f"sinh({x})",
            f"log(1 + {bounded})", f"log1p({bounded})", f"atan({x})", f"asinh({x})", f"atanh({bounded})", f"erf({x})",
            f"(sqrt(1 + {bounded}) - 1)", f"(sigmoid({x}) - 0.5)", f"(3.0 ** {x} - 1)", f"tan({bounded})",
            f"(c([0.5, 3, 2]) ** {x} - 1)", f"sin(c([0.25, 0.75, 1]) * {t})",
        ])  # fmt: skip
    if order == 2:
        return draw.choice([
            f"{t} ** 2", f"(1 - cos({x}))", f"(cosh({x}) - 1)", f"(exp({x}) - 1 - {x})", f"log(cosh({x}))",
            f"({_vanishing(draw, t, 1)} * {_vanishing(draw, t, 1)})",
        ])  # fmt: skip
    return draw.choice([f"{t} ** 3", f"({x} - sin({x}))", f"({_vanishing(draw, t, 1)} * {_vanishing(draw, t, 2)})"])


def singularity(draw):
    pick, shape = draw.choice, draw.randrange(10)
    x = 0.5 * np.clip(draw.normal(4, 3), -1.5, 1.5)
    if shape < 7:  # elementwise, so one row can hold three cases
        rows = np.array([[0, draw.tiny(), -draw.small()], x[0] * [draw.small(), 0.1, 1], x[1] * [1, 4, 30]])
    else:
        rows = np.array([0 * x[0], draw.tiny() * x[0], draw.small() * x[1], x[2] * [1, 0, 0] * pick([1, 0.1, 10])])
    if shape < 5:
        order = pick([1, 1, 2, 2, 3])
        above = _vanishing(draw, "t", order)
        below = _vanishing(draw, "t", min(3, order + pick([0] * 8 + [1, -1]) or 1))
        quotient = pick(["{} / ({})", "{} / ({})", "{} * (1 / ({}))", "2 * {} * x / ({})"]).format(above, below)
        if draw.chance(0.3):
            k = draw.scale()
            return by_rows(f"t = {k} * x; {quotient}", rows / k, x[3] / k)
        shift = pick([0, 0, 0, 1, -40])
        return by_rows(f"t = {f'x - {shift}' if shift else 'x'}; {quotient}", rows + shift, x[3] + shift)
    if shape == 5:
        text = pick([
            "1 / x - 1 / tan(x)", "1 / x - 1 / expm1(x)", "(1 + x) ** (1 / x)", "(sin(x) / x - 1) / x", "x * x / x",
            "b = c([1, 1.5, 3]); (b ** x - (2 * b) ** x) / x", f"sin(x) / (x + {draw.epsilon()})",
        ])  # fmt: skip
        return by_rows(text, rows, x[3])
    if shape == 6:
        text = pick(["t ** 2", "t / sin(t)", "sin(0.3 * t) / sin(t)", "t / sqrt(1 - k ** 2)", "square(t * 3)"])
        return by_rows(f"k = cos(x); t = acos(k); {text}", rows, x[3])
    norm = pick([
        "norm(x)", "sqrt(sum(x * x))", "sum(x ** 2) ** 0.5", "sqrt(einsum('ij,ij->i', x, x))[:, None]",
        "sqrt(sum(square(x), 1, False))[:, None]",
    ])  # fmt: skip
    p = f"like(c({draw.table(1, 3)}), x)"
    even, odd = pick(["(1 - cos(t))", "(sin(t / 2) ** 2)", "(cosh(t) - 1)"]), _vanishing(draw, "t", 1)
    text = pick([
        f"{odd} * u", f"{odd} * x / t", f"cross(u, {p}) * {odd}", f"u * sum(u * {p}) * {even}", "u * t",
        f"p = {p}; p * cos(t) + cross(u, p) * sin(t) + cross(u, cross(u, p)) * {even}",
        "concat([cos(t / 2), sin(t / 2) * u], 1)", f"{even}[:, :, None] * u[:, :, None] @ u[:, None, :]",
        f"stack([u[:, 1], -u[:, 0], u[:, 2]], 1) * {odd}", "2 * atan2(t, c([0.5])) * u",
        f"a, b = u[:, 0], u[:, 1]; stack([a * a * {even}[:, 0], a * b * {even}[:, 0] - b * sin(t)[:, 0]], 1)",
    ])  # fmt: skip
    return by_rows(f"t = {norm}; u = {pick(['x / t', 'x * (1 / t)'])}; {text}", rows, x[3])


def spectrum(draw):
    pick = draw.choice
    f = pick([
        "sqrt(s)", "log(s)", "rsqrt(s + 0.001)", "exp(-s)", "1 / s", "s ** 0.3", "tanh(s) * s", "s / sum(s, 0)",
        "relu(s - 0.75)", "relu(s - 0.75)", "log1p(s)", "s * s",
    ])  # fmt: skip
    data = f"c({draw.table(2, 3)})"
    if draw.chance(0.6):
        start = f"s, a = eigh({pick(['x @ transpose(x)', '(x + transpose(x)) / 2'])}); b = a"
    else:
        start, f = "s, a, b = svd(x)" + pick(["", "", "; b = a", "; a = b"]), pick([f, f, f, "c([1, 1, 1])"])
    product = pick([
        "a @ diag(f) @ transpose(b)", "a @ (diag(f) @ transpose(b))", "(a * f) @ transpose(b)", "a @ transpose(b * f)",
        "a @ (f[:, None] * transpose(b))", "einsum('ik,k,jk->ij', a, f, b)", f"({data} @ a * f) @ transpose(b)",
        "(a * f) @ transpose(b / (1 + s))", f"sum(({data} @ a) * f * ({data} @ b))", f"sum(square({data} @ a) * f)",
        "sum(a[:, None, :] * b[None, :, :] * f)",
    ])  # fmt: skip
    turn = np.linalg.qr(draw.normal(3, 3))[0]
    spectra = [[0.5, 1.25, 2], pick([[1, 1 + draw.small(), 2], [0.5, 2, 2], [0.01, 1, 30]])]
    repeated = [np.eye(3), np.diag([0.5, 2, 2])]
    if "relu" in f or "s * s" in f:
        repeated = [np.diag([2.0, 0, 0])]  # padded with zeros
    return whole(f"{start}; f = {f}; {product}", [*(turn * values @ turn.T for values in spectra), pick(repeated)])


def rounding(draw):
    pick, shape = draw.choice, draw.randrange(4)
    away = draw.normal(5, 3)
    if shape == 2:
        variance = pick([
            "mean(v * v) - mean(v) ** 2", "sum(square(v)) / 3 - square(sum(v) / 3)", "sum(v ** 2) - 3 * mean(v) ** 2",
        ])  # fmt: skip
        end = pick(["sqrt(d)", f"rsqrt(d + {draw.epsilon()})", f"log(d + {draw.epsilon()})", "sqrt(d + 1e-4)"])
        level = pick([3.3, 128.2, 1000.1] if draw.decades > 5 else [0.7, 3.3, 50.2])
        v = pick(["x", "x", "2 * x", "1 - x", "x / 3 + 2 * mean(x)"])
        rows = level + away[:4] * [[0], [0.1], [level * draw.small()], [level * draw.small()]]
        return by_rows(f"v = {v}; d = {variance}; {end}", rows, away[4])
    if shape == 0:
        cosine = pick([
            "sum(x * w) / (norm(x) * norm(w))", "sum(normalize(x) * normalize(w))",
            "sum(x * w) * rsqrt(sum(x * x) * sum(w ** 2))", "einsum('ij,ij->i', x / norm(x), w / norm(w))",
            "normalize(x) @ transpose(normalize(w))", "(x @ transpose(w)) / norm(x) / transpose(norm(w))",
        ])  # fmt: skip
        end = pick(["acos(k)", "asin(k)", "sqrt(1 - k * k)", "sqrt(2 - 2 * k)", "acos(k) ** 2", "(1 - k ** 2) ** 0.5"])
        text = f"k = {cosine}; {end}"
    elif shape == 1:
        square = pick([
            "sum(x * x) - 2 * sum(x * w) + sum(w * w)", "mean(x ** 2) + mean(square(w)) - mean(2 * x * w)",
            "sum(square(x)) + transpose(sum(square(w))) - 2 * x @ transpose(w)",
        ])  # fmt: skip
        text = f"d = {square}; {pick(['sqrt(d)', 'd ** 0.5', f'sqrt(d / 3 + {draw.epsilon()})'])}"
    else:
        haversine = pick([
            "sin((q - p) / 2) ** 2 + cos(p) * cos(q) * sin(r / 2) ** 2",
            "(1 - cos(p - q) + cos(p) * cos(q) * (1 - cos(r))) / 2",
        ])  # fmt: skip
        end = pick([
            f"h = {haversine}; asin(sqrt(h))", f"h = {haversine}; atan2(sqrt(h), sqrt(1 - h))",
            "acos(sin(p) * sin(q) + cos(p) * cos(q) * cos(r))",
        ])  # fmt: skip
        text = f"p, q, r = x[:, 0], w[:, 0], x[:, 1] - w[:, 1]; {end}"
    w = draw.normal(5, 3) * 0.5 + (pick([0, 0, 48.9]) if shape == 1 else 0)
    hard = w + away * [[0], [draw.small()], [draw.precision.eps**0.5 / 4], [0], [0.2]]
    if "transpose" in text:
        return Formula(text, [(hard[:2], w[:2]), (hard[2:4], w[2:4]), (w[:2] + away[:2], w[:2])])
    return Formula(text, [(hard, w), (w + away, w)], by_rows=True)
