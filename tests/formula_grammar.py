"""Random formulas of the four families, judged by mpmath.

A formula is written once against `m`, which is TensorFlow or an array version of mpmath, and is a function of one
matrix v. It is tried on an ordinary v, on one near its singular point and on one at it.
"""

import random
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import mpmath
import numpy as np
import tensorflow as tf

import graphfix

_ELEMENTWISE = "exp expm1 log log1p sqrt sin cos tan sinh cosh tanh asin acos atan asinh atanh erf erfc atan2"

TF = SimpleNamespace(
    **{name: getattr(tf.math, name) for name in f"{_ELEMENTWISE} sigmoid softplus square rsqrt reciprocal".split()},
    sum=lambda x, axis=-1, keepdims=True: tf.reduce_sum(x, axis, keepdims),
    mean=lambda x, axis=-1, keepdims=True: tf.reduce_mean(x, axis, keepdims),
    prod=lambda x: tf.reduce_prod(x, -1, True),
    cumsum=lambda x: tf.cumsum(x, -1),
    softmax=tf.nn.softmax,
    segments=lambda x, ids: tf.math.unsorted_segment_sum(x, ids, max(ids) + 1),
    norm=lambda x: tf.norm(x, axis=-1, keepdims=True),
    unit=lambda x: tf.math.l2_normalize(x, -1),
    like=lambda array, x: tf.constant(array, x.dtype),
    svd=tf.linalg.svd,
    eigh=tf.linalg.eigh,
    diag=tf.linalg.diag,
    cross=tf.linalg.cross,
    **{name: getattr(tf, name) for name in ("transpose", "reshape", "concat", "stack", "einsum", "gather", "where")},
    floor=tf.floor,
)


def _array(matrix):
    return np.array(matrix.tolist(), object)


def _eigh(a):
    values, vectors = mpmath.eigsy(mpmath.matrix(a.tolist()))
    return _array(values)[:, 0], _array(vectors)


def _svd(a):
    u, s, vt = mpmath.svd_r(mpmath.matrix(a.tolist()))
    return _array(s)[:, 0], _array(u), _array(vt).T


def _clean(function):
    """Finite digits can leave 1 - cos**2 at -1e-100, whose root is then not quite real."""
    return np.frompyfunc(lambda *xs: mpmath.re(function(*xs)), 2 if function is mpmath.atan2 else 1, 1)


MP = SimpleNamespace(
    **{name: _clean(getattr(mpmath, name)) for name in f"{_ELEMENTWISE} sigmoid".split()},
    softplus=lambda x: MP.log1p(MP.exp(x)),
    square=lambda x: x * x,
    rsqrt=lambda x: 1 / MP.sqrt(x),
    reciprocal=lambda x: 1 / x,
    sum=lambda x, axis=-1, keepdims=True: x.sum(axis, keepdims=keepdims),
    mean=lambda x, axis=-1, keepdims=True: x.sum(axis, keepdims=keepdims) / x.shape[axis],
    prod=lambda x: x.prod(-1, keepdims=True),
    cumsum=lambda x: x.cumsum(-1),
    softmax=lambda x: MP.exp(x) / MP.sum(MP.exp(x)),
    segments=lambda x, ids: np.array([x[np.equal(ids, i)].sum(0) for i in range(max(ids) + 1)]),
    norm=lambda x: MP.sqrt(MP.sum(x * x)),
    unit=lambda x: x / MP.norm(x),
    like=lambda array, x: np.frompyfunc(mpmath.mpf, 1, 1)(np.float64(array)),
    gather=lambda x, ids: x[ids],
    concat=np.concatenate,
    svd=_svd,
    eigh=_eigh,
    **{name: getattr(np, name) for name in ("transpose", "reshape", "stack", "einsum", "where", "diag", "cross")},
)


@dataclass
class Formula:
    text: str  # statements that end with an expression
    points: list
    digits: int = 150
    tolerance: float = 3e-4  # of the largest number in the value or in the gradient, or of 1
    is_cone: bool = False  # it is a norm or an angle, whose gradient at the origin is 0 by convention

    def loss(self, m, v):
        names = vars(m) | {"v": v, "c": lambda array: m.like(array, v)}
        *statements, last = self.text.split("; ")
        exec("\n".join(statements), names)
        flat = m.reshape(eval(last, names), [-1])
        return m.sum(flat * m.like(np.resize([1, -0.5, 2, 0.75, 1.5, -1, 0.25], flat.shape[0]), v), 0, False)


def _table(rng, rows, columns, choices=(-2, -1, -0.5, 0.25, 0.5, 1, 1.5, 3)):
    return [[rng.choice(choices) for _ in range(columns)] for _ in range(rows)]


def _normal(rng, *shape):
    return np.random.default_rng(rng.getrandbits(32)).standard_normal(shape)


def overflow(rng):
    pick = rng.choice

    def positive(depth):
        x = pick(["v", "v", "-v", "0.5 * v", "(v / 2 + 1)"])
        if not depth:
            return pick([f"exp({x})"] * 3 + [
                f"sigmoid({x})", f"(1 - sigmoid({x}))", f"softmax({x})", f"cosh({x})", f"softplus({x})",
                f"2.0 ** ({x})",
                f"(1 - tanh({x}) ** 2)", f"(1 / (1 + exp({x})))", f"(0.5 + 0.5 * tanh({x}))", "exp(-square(v) / 64)",
                f"(1 - exp({x}) / (1 + exp({x})))", "(1 + erf(v / 8))",
                "(sigmoid(v + 1) - sigmoid(v - 1))", "(exp(square(v) / 64 + 0.5) - 1)",
            ])  # fmt: skip
        a, b = positive(depth - 1), positive(rng.randrange(depth))
        mask = pick([[[1, 0, 1], [0, 0.5, 2]], [[0, 1, 1], [3, 0, 0]]])
        return pick([
            f"({a} * {b})", f"({a} / {b})", f"({a} + {b})", f"({a} + 1)", f"(3 * {a})", f"sqrt({a})", f"square({a})",
            f"(sum({a}) * {b})", f"(sum({a} * c({mask})) * {b})", f"({b} / mean({a}, 0))", f"(prod({a}) * {b})",
            f"cumsum({a})", f"({a} @ c({_table(rng, 3, 3, (0.5, 1, 2))}))", f"({a} @ (transpose({b}) @ {b}))",
            f"transpose(gather(segments(transpose({a}), [1, 0, 1]), [0, 1, 1]))", f"{a}[:, ::-1]",
            f"concat([{a}[:, :1], {b}[:, 1:]], 1)", f"({a} + where(c({mask}) > 0, {b}, c(0)))",
        ])  # fmt: skip

    e = positive(rng.randrange(3))
    end = pick([
        "log(e)", "log(e)", "log(sum(e))", "log1p(e)", "e / sum(e)", "e * (1 / sum(e))", "e / (1 + e)",
        "log(e / sum(e))", f"e / (e + {positive(0)})", f"sum(e * c({_table(rng, 2, 3)})) / sum(e)",
        "e / reshape(sum(e, 1, False), [-1, 1])", "p = e / sum(e); p * log(p)",
    ])  # fmt: skip
    spread = _normal(rng, 2, 3)
    return Formula(f"e = {e}; {end}", [spread, 25 * spread, 3 * spread + [[120], [-130]]], 400, 1e-3)


def singularity(rng):
    pick = rng.choice

    def vanishing(t, order):
        x = pick([t, t, f"(0.5 * {t})", f"(2 * {t})"])
        bounded = f"({t} / 4)"
        if order == 1:
            return pick([
                t, f"sin({x})", f"tanh({x})", f"(exp({x}) - 1)", f"(1 - exp(-{x}))", f"expm1({x})", f"sinh({x})",
                f"log(1 + {bounded})", f"log1p({bounded})", f"atan({x})", f"asinh({x})",
                f"atanh({bounded})", f"erf({x})",
                f"(sqrt(1 + {bounded}) - 1)", f"(sigmoid({x}) - 0.5)", f"(3.0 ** {x} - 1)", f"tan({bounded})",
                f"(c([[0.5], [3]]) ** {x} - 1)", f"sin(c([[0.25], [0.75]]) * {t})",
            ])  # fmt: skip
        if order == 2:
            return pick([
                f"{t} ** 2", f"(1 - cos({x}))", f"(cosh({x}) - 1)", f"(exp({x}) - 1 - {x})", f"log(cosh({x}))",
                f"({vanishing(t, 1)} * {vanishing(t, 1)})",
            ])  # fmt: skip
        return pick([f"{t} ** 3", f"({x} - sin({x}))", f"({vanishing(t, 1)} * {vanishing(t, 2)})"])

    start = 0.5 * np.clip(_normal(rng, 2, 3), -1.5, 1.5)
    points = [start, start * 10.0 ** -rng.randrange(1, 7), start * [[0], [1]]]
    shape, order = rng.randrange(10), pick([1, 1, 2, 2, 3])
    if shape < 5:
        shift = pick([0, 0, 1, -40])
        quotient = pick(["{} / {}", "{} / {}", "{} * (1 / {})", "2 * {} * v / {}"])
        below = vanishing("t", lower_order := min(3, order + pick([0] * 8 + [1, -1]) or 1))
        above = vanishing("t", order)
        text = f"t = v - {shift}; " + quotient.format(above, f"({below})")
        if lower_order > order:  # a real pole stays as it is, so it loses digits nearby as it does in stock
            points = [np.sign(start) * (0.25 + np.abs(start)) * [[scale], [1]] for scale in (1, 0)]
        return Formula(text, [point + shift for point in points])
    if shape == 5 and order == 2:
        pairs = ["(exp(a) - exp(b)) / (a - b)", "(a - b) / (log(a) - log(b))", "(b ** v - (2 * b) ** v) / v"]
        return Formula(f"b = c({_table(rng, 2, 3, (1, 1.5, 3))}); a = b + v; {pick(pairs)}", points)
    if shape == 5:
        return Formula(
            pick(["1 / v - 1 / tan(v)", "1 / v - 1 / expm1(v)", "(1 + v) ** (1 / v)", "(sin(v) / v - 1) / v"]), points
        )
    if shape == 6:
        text = pick(["t ** 2", "t / sin(t)", "sin(0.3 * t) / sin(t)", "t / sqrt(1 - k ** 2)", "square(t * 3)"])
        return Formula(f"k = cos(v); t = acos(k); {text}", points)
    norm = pick(
        [
            "norm(v)",
            "sqrt(sum(v * v))",
            "sum(v ** 2) ** 0.5",
            "sqrt(einsum('ij,ij->i', v, v))[:, None]",
            "sqrt(sum(square(v), 1, False))[:, None]",
        ]
    )
    p = f"c({_table(rng, 2, 3)})"
    even, odd = pick(["(1 - cos(t))", "(sin(t / 2) ** 2)", "(cosh(t) - 1)"]), vanishing("t", 1)
    text = pick([
        f"{odd} * u", f"{odd} * v / t", f"cross(u, {p}) * {odd}", f"u * sum(u * {p}) * {even}", "u * t",
        f"{p} * cos(t) + cross(u, {p}) * sin(t) + cross(u, cross(u, {p})) * {even}",
        "concat([cos(t / 2), sin(t / 2) * u], 1)",
        f"{even}[:, :, None] * u[:, :, None] @ u[:, None, :]", f"stack([u[:, 1], -u[:, 0]], 1) * {odd}",
        f"x, y = u[:, 0], u[:, 1]; stack([x * x * {even}[:, 0], x * y * {even}[:, 0] - y * sin(t)[:, 0]], 1)",
        "2 * atan2(t, c([[1], [0.5]])) * u",
    ])  # fmt: skip
    return Formula(f"t = {norm}; u = {pick(['v / t', 'v * (1 / t)'])}; {text}", points)


def spectrum(rng):
    pick = rng.choice
    f = pick(["sqrt(s)", "log(s)", "rsqrt(s + 0.001)", "exp(-s)", "1 / s", "s ** 0.3", "tanh(s) * s", "s / sum(s, 0)"])
    x = f"c({_table(rng, 2, 3)})"
    if rng.random() < 0.6:
        start = f"s, a = eigh({pick(['v @ transpose(v)', '(v + transpose(v)) / 2'])}); b = a"
    else:
        start, f = "s, a, b = svd(v)" + pick(["", "", "; b = a", "; a = b"]), pick([f, f, "c([1, 1, 1])"])
    product = pick([
        "a @ diag(f) @ transpose(b)", "a @ (diag(f) @ transpose(b))", "(a * f) @ transpose(b)", "a @ transpose(b * f)",
        "a @ (f[:, None] * transpose(b))", "einsum('ik,k,jk->ij', a, f, b)", f"({x} @ a * f) @ transpose(b)",
        "(a * f) @ transpose(b / (1 + s))", f"sum(({x} @ a) * f * ({x} @ b))", f"sum(square({x} @ a) * f)",
        "sum(a[:, None, :] * b[None, :, :] * f)",
    ])  # fmt: skip
    turn = np.linalg.qr(_normal(rng, 3, 3))[0]
    spectra = [[0.5, 1.25, 2], [1, 1 + 10.0 ** -rng.randrange(2, 7), 2], pick([[1, 1, 1], [0.5, 2, 2]])]
    return Formula(f"{start}; f = {f}; {product}", [turn * values @ turn.T for values in spectra], 70, 1e-3)


def rounding(rng):
    """A clamp cannot restore the digits that have cancelled: the root of a rounding error, 1e-3, is the tolerance."""
    pick, shape = rng.choice, rng.randrange(4)
    target = np.array(_table(rng, 2, 3), float) * rng.choice([1, 0.3, 0.7])
    target = np.float32(target).astype(float)
    away = _normal(rng, 2, 3)
    points, b = [target + away, target + 0.2 * away, target], f"b = c({target.tolist()})"
    if shape == 0:
        cosine = pick([
            "sum(v * b) / (norm(v) * norm(b))", "sum(unit(v) * unit(b))", "unit(v) @ transpose(unit(b))",
            "sum(v * b) * rsqrt(sum(v * v) * sum(b ** 2))", "(v @ transpose(b)) / norm(v) / transpose(norm(b))",
            "einsum('ij,ij->i', v / norm(v), b / norm(b))",
        ])  # fmt: skip
        end = pick(
            ["acos(k)", "asin(k)", "sqrt(1 - k * k)", "sqrt(2 - 2 * k)", "acos(k) ** 2", "(1 - square(k)) ** 0.5"]
        )
        return Formula(f"{b}; k = {cosine}; {end}", points, 60, 5e-3, True)
    if shape == 1:
        square = pick([
            "sum(v * v) - 2 * sum(v * b) + sum(b * b)", "mean(v ** 2) + mean(square(b)) - mean(2 * v * b)",
            "sum(square(v)) + transpose(sum(square(b))) - 2 * v @ transpose(b)",
        ])  # fmt: skip
        return Formula(
            f"{b}; d = {square}; {pick(['sqrt(d)', 'd ** 0.5', 'sqrt(d / 3 + 1e-12)'])}", points, 60, 5e-3, True
        )
    if shape == 2:
        variance = pick(
            ["mean(v * v) - mean(v) ** 2", "sum(square(v)) / 3 - square(sum(v) / 3)", "sum(v ** 2) - 3 * mean(v) ** 2"]
        )
        end = pick(["sqrt(d)", "rsqrt(d + 0.01)", "log(d + 1e-3)", "sqrt(d + 1e-6)"])
        level = rng.choice([3.3, 128.2, 1000.1])
        start = pick(["", "v = 2 * v; ", "v = c([[1], [2]]) - v; ", "v = v / 3 + 2 * mean(v); "])
        spread = 1 if "mean" in start else 0.1  # that start rounds away most of a smaller one before the formula begins
        return Formula(f"{start}d = {variance}; {end}", [away, level + spread * away, level + 0 * away], 60, 5e-3, True)
    start = f"{b}; p, q, r = v[:, 0], b[:, 0], v[:, 1] - b[:, 1]"
    haversine = pick(
        [
            "sin((q - p) / 2) ** 2 + cos(p) * cos(q) * sin(r / 2) ** 2",
            "(1 - cos(p - q) + cos(p) * cos(q) * (1 - cos(r))) / 2",
        ]
    )
    end = pick(
        [
            f"h = {haversine}; asin(sqrt(h))",
            f"h = {haversine}; atan2(sqrt(h), sqrt(1 - h))",
            "acos(sin(p) * sin(q) + cos(p) * cos(q) * cos(r))",
        ]
    )
    return Formula(f"{start}; {end}", points, 60, 5e-3, True)


FAMILIES = {family.__name__: family for family in (overflow, singularity, spectrum, rounding)}


def exact(formula, point):
    """The value and the gradient. A limit is taken from a point 1e-15 away, or closer for a formula of high order."""

    def loss(x):
        return mpmath.re(formula.loss(MP, x))  # as in `_clean`, for a root that is written as a power

    with mpmath.workdps(formula.digits):
        x, step = MP.like(point, None), mpmath.mpf(10) ** -(formula.digits // (5 if formula.is_cone else 3))
        if not formula.is_cone:
            nudge = MP.like(_normal(random.Random(0), *x.shape), None)
            x = x + (nudge + nudge.T if x.shape[0] == x.shape[1] else nudge) * mpmath.mpf(10) ** -15
        value = loss(x)
        moves = (np.eye(x.size, dtype=int).reshape(-1, *x.shape)).astype(object) * step
        behind = [loss(x - move) if formula.is_cone else value for move in moves]
        slopes = [(loss(x + move) - before) / step / (1 + formula.is_cone) for move, before in zip(moves, behind)]
        return np.float64(value), np.reshape([float(slope) for slope in slopes], x.shape)


def stepper(formula, decorate, tape, dtype):
    """A function from a point to the value and the gradient there, and the decorated function behind it."""
    v = tf.Variable(formula.points[0], dtype=dtype)
    kept = tf.Variable(v)

    def with_gradient(loss):
        with tf.GradientTape() as recorder:
            value = loss()
        return value, tf.convert_to_tensor(recorder.gradient(value, v))

    def train():
        value, gradient = with_gradient(loss)
        kept.assign(gradient)
        return value

    def loss():
        return formula.loss(TF, tf.identity(v))

    step = decorate({"outside": loss, "returned": lambda: with_gradient(loss), "training": train}[tape])

    def run(point):
        v.assign(point)
        found = with_gradient(step) if tape == "outside" else step() if tape == "returned" else (step(), kept)
        return [np.float64(x.numpy()) for x in found]

    return run, step


def verdict(formula, got, want):
    """`right`; `loud`, if a NaN or an infinity is left where the truth is finite; or `wrong`."""
    if max(np.abs(x).max() for x in want) > 1e12:  # a real pole
        return (
            "right"
            if not all(np.isfinite(x).all() for x in got) or max(np.abs(x).max() for x in got) > 1e9
            else "wrong"
        )
    size = [formula.tolerance * max(1, np.abs(x).max()) for x in want]
    with np.errstate(invalid="ignore"):
        if any((np.isfinite(g) & (np.abs(g - w) > limit)).any() for g, w, limit in zip(got, want, size)):
            return "wrong"
    return "right" if all(np.isfinite(x).all() for x in got) else "loud"


def trial(family, seed, decorate=None):
    """The worst verdict on one random formula, with what is needed to understand it."""
    rng = random.Random(f"{family} {seed}")
    formula = FAMILIES[family](rng)
    tape, dtype = rng.choice(["outside", "returned", "training"]), rng.choice([tf.float32] * 4 + [tf.float64])
    run, step = stepper(formula, decorate or graphfix.optimize(autograph=False), tape, dtype)
    results = []
    for point in (np.float32(point).astype(float) for point in formula.points):
        got, want = run(point), exact(formula, point)
        story = f"{family} {seed}, {tape}, {dtype.name}: {formula.text}\nat {point.tolist()}\ngot {got}\nwant {want}"
        results.append((verdict(formula, got, want), story))
    return (*max(results, key=lambda result: ["right", "loud", "wrong"].index(result[0])), step)


def survey(family, seeds):
    """How many formulas got each verdict, and the stories of the wrong ones."""
    results = [trial(family, seed)[:2] for seed in seeds]
    return Counter(outcome for outcome, _ in results), [story for outcome, story in results if outcome == "wrong"]
