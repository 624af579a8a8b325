"""One program for each kind of harm that a repair has done, judged as the random programs are."""

import numpy as np
import pytest
from judge.draws import Draws
from judge.formula import Formula
from judge.masks import special_calls
from judge.programs import Program
from judge.rounding import PRECISIONS
from judge.trial import trial

INF = np.inf
TRAINS_TWICE = {"order": 2, "tapes_inside": 2, "is_training": True}


def rows(text, x, w=None, **setting):
    x = np.array(x, float)
    return Program(Formula(text, [(x, x[:, :0] if w is None else np.array(w, float))], by_rows=True), **setting)


def special(text, **setting):
    calls = special_calls(Draws(text, PRECISIONS["float64"]))
    return Program(Formula(text, calls, by_rows=True), "float64", **setting)


def stack(layer, count):
    text = "; ".join(["k = c([[1, 0.5], [-0.25, 1.5]])", *[layer] * count, "x"])
    return rows(text, [[0, 0], [0.3, -0.2]], tapes_inside=0, has_open_batch=True)


def at_equal_points(kernel, **setting):
    """The square of the distance rounds to either side of 0, by the point."""
    text = f"d = sqrt(sum(x * x) - 2 * (x @ transpose(w)) + transpose(sum(w * w))); {kernel}"
    points = np.random.default_rng(0).normal(size=[24, 1, 7])
    return Program(Formula(text, [(x, x) for x in points]), order=2, **setting)


PLACES = 51.5 + 0.003 * np.random.default_rng(1).normal(size=[2, 12, 2])
HUGE = [[7.8e17, 1.2e18, 5e17]]
PADDED = np.array([[1.5, 1, 0, 0], [-0.5, 2, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0]])
PROGRAMS = {
    "the user's epsilon under a log": rows("log(sinh(x) ** 2 + 1e-8)", [[2e-4, -6e-4]]),
    "guards of two widths on one backward pass": rows(
        "atan2(where(above(x, 0), square(w * rsqrt(sum(square(w)))), x), w)", [[1, -1], [1, 1]], [[1, 2], [3, 1]]
    ),
    "a shield's copy, with one use of a cancelled value behind a gate": Program.draw(1_000_079),
    "the second derivative of a tiny matrix's determinant": Program.draw(1_000_077),
    "a derivative in the loss, through a join": rows(
        "log(concat([square(tanh(x))[:, :1], expm1(square(x) / 64)[:, 1:]], 1))", [[1, 90, -2]], **TRAINS_TWICE
    ),
    "a derivative in the loss, at repeated eigenvalues": Program.draw(1_000_394),
    "a derivative in the loss, through a constant factor of a sum": Program.draw(1_000_584),
    "the curvature of a far tail of erf": rows("log(sum(1 + erf(x / 8)))", [[61.7, 29.3, -35]], **TRAINS_TWICE),
    "a running sum far from 1": rows(
        "e = cumsum(cumsum(2.0 ** -x)); log(e / sum(e))", [[124.903801, 116.033241, 124.677986]], is_training=True
    ),
    "a weight beside the log of a negative number": rows(
        "sqrt(sum(square(log(w)))) * w", [[1, 1], [1, 1]], [[0, -0.3], [0, 0]]
    ),
    "a determinant of entries that nearly underflow": Program.draw(1_000_137),
    "a determinant that underflows beside a norm": Program.draw(1_000_267),
    "the digits of a large determinant's root": Program.draw(1_000_397),
    "the root of a negative determinant under a log": Program.draw(1_000_847),
    "an angle between float16 vectors, whose epsilon is 0": Program.draw(1_001_174),
    "the curvature after a float16 variance": Program.draw(1_001_924),
    "an op with no gradient inside a region": Program.draw(540),
    "a common factor whose logarithm is large": Program.draw(1361),
    "a float16 norm of roots": rows("norm(x ** (1 / 3))", [[0, 0]], dtype="float16"),
    "log1p and expm1": rows("log1p(0.25 * expm1(x))", [[2e-8, 1e-5]]),
    "operands far apart": rows("(x - w) / (log(x) - log(w))", [[5e-7, 2e-6]], [[4, 9]]),
    "a physical constant": rows("(sin(1.5e7 * x) / (1.5e7 * x)) ** 2", [[0, 1e-9, 1e-8]]),
    "an endless horizon": rows("(1 - x ** w) / (1 - x)", [[0.5, 0.99]], [[INF, 5]]),
    "an infinite cut point": rows(
        "log(0.5 * (1 + erf(w[:, 1:] - x)) - 0.5 * (1 + erf(w[:, :1] - x)))",
        [[0.4], [-0.3]],
        [[-INF, 0], [0, INF]],
        tapes_inside=0,
    ),
    "an infinite input beside a cancelled one": rows(
        "e = 1 - tanh(x) ** 2; e / sum(e)", [[0.5, 0.1, INF], [-INF, 12, 13]], tapes_inside=0
    ),
    "a padded matrix": Program(
        Formula("s, a, b = svd(x); a @ diag(relu(s - 0.25)) @ transpose(b)", [(PADDED, np.zeros([0]))]), "float64"
    ),
    "a saturated tanh": rows("tanh(x * w) / w", [[17, 22]], [[1, 1]], dtype="float64"),
    "curvature at a low dose": rows("x ** w / (x ** w + 2.0 ** w)", [[1e-8, 1e-6]], [[1, 1]], order=2, tapes_inside=0),
    "weights that underflow": rows("k = exp(-square(x)); k / norm1(k)", [[12, 12.1]]),
    "a norm that overflows behind a repair": rows("e = sigmoid(x / 2) * cosh(x); e / norm(e)", [[-131, -133]]),
    "a saturated vector, differentiated twice": rows(
        "e = 1 - tanh(x) ** 2; e / norm(e)", [[500, 480]], dtype="float64", order=2, tapes_inside=2
    ),
    "squares that underflow": rows("sqrt(mean(square(x)))", [[1e-4, 5e-5]], dtype="float16"),
    "curvature of a kernel": rows("r = 3 ** 0.5 * sqrt(sum(square(x))); (1 + r) * exp(-r)", [[0, 0]], order=2),
    "a zero by chance across a cond": rows(
        "e = cond(lambda: x ** 0.4, lambda: x); where(above(w, 0), e ** 2.5, 0)", [[0, 0.5, 0]], [[1, 1, 0]]
    ),
    "a distance that cancels": rows("sqrt(sum(x * x) - 2 * sum(x * w) + sum(w * w))", *PLACES),
    "a temperature of 0": rows("w * logsumexp(x / w)", [[2, 4]], [[0]]),
    "a large power": rows("(1 - x ** 3000) / (1 - x)", [[0.5, 1]]),
    "a ratio of products": rows(
        "prod(x) / prod(w)", [[0.2, 0.4, 0.9, 0.5]], [[0.5, 0.3, 0.6, 0.5]], has_open_batch=True, tapes_inside=0
    ),
    "normalised blocks": stack("x = x + relu(x @ k); x = x / norm(x)", 6),
    "hyperbolic layers": stack("v = x @ k; t = norm(v); x = tanh(t) * v / t", 6),
    "a limit beside a norm": special("1 - norm(x) * w + tanh(norm(x)) * x / norm(x)", tapes_inside=0),
    "the series of a constant": special("s = sigmoid(x); log(s * log(s)) + (x + x) / call(lambda: x ** 1.5)"),
    "a mask in a numerator": special("weight(m) * like(sum(norm(x) + 0.5 * w), x) / abs(x * w)"),
    "a vector over the root of its norm": special("w * (1 / sqrt(abs(w)))", tapes_inside=0),
    "a zero by chance across a call": special("like(sum(log(1 + exp(x)) / call(lambda: 1 / x)), x) ** 1.5", order=2),
    "a masked angle beside its cosine": special("where(m, sin(acos(x)), x) / cos(x)", tapes_inside=0),
    "a vector behind a mask": special(
        "v = tanh(w) / x; where(above(x, 0), tanh(norm(v)) * v / norm(v), x)", order=2, tapes_inside=0
    ),
    "a cosine whose norm overflows, behind a fallback": rows(
        "sum(x * w) / (norm(x) * norm(w))", [[7e175, -5e175]], [[2.25, 0.5]], dtype="float64", has_fallback=True
    ),
    "vectors that are one ulp apart": rows(
        "sqrt(2 - 2 * sum(x * w) / (norm(x) * norm(w)))",
        [[0.665610433, -0.0534932055, -0.58166784]],
        [[0.665610433, -0.0534932092, -0.58166784]],
    ),
    "a cube that underflows beside an overflow": rows(
        "log(sum((1 / (1 + exp(x))) * c([0, 0.5, 2])) * (1 - exp(0.5 * x) / (1 + exp(0.5 * x))))",
        [[-31.25, 35.42, 30.78]],
        order=2,
        tapes_inside=0,
    ),
    "a temperature of 0, with the tape outside": rows("w * logsumexp(x / w)", [[-1, -0.7]], [[0]], tapes_inside=0),
    "a root of a low power": rows("sqrt((x * rsqrt(sum(square(x)))) ** 1.5)", [[1.25, 0]], is_training=True),
    "an angle whose operands vanish together": rows("atan2(square(x * rsqrt(sum(square(x)))), x)", [[0, -0.36]]),
    "the length of a unit vector": rows("norm(x * rsqrt(sum(square(x)))) + w", [[0, 0]], [[0, 0]], tapes_inside=0),
    "a zero by chance after a weight": rows("square(w * x ** 0.5)", [[-100, 1]], [[0, 0]], tapes_inside=0),
    "a weight whose norm underflows": rows("log(x) * (norm(w) + 0.5 * w)", [[-100, -1]], [[3e-27, 0]]),
    "a log that rounds to 0": rows("b = w - log(1 - x); b / norm1(b)", [[-9e-30, 1e-30]], [[0, 0]]),
    "a spline whose radius underflows": rows("r = sum(square(x)); r * log(r)", [[-5e-31, 2e-31]], tapes_inside=0),
    "the curvature of a log of a negative number": rows("x * log(x)", [[-0.5, 2]], order=2, tapes_inside=2),
    "products near the end of the range": rows(
        "prod(x) / (prod(x) + prod(w))", [[2.59e8, 9.68e7, 3.23e8, 3.2e8]], [[2.88e8, 3.01e8, 5.82e7, 2.64e8]]
    ),
    "a huge exponent beside an epsilon": rows(
        "(exp(x) - 1) / (exp(x) + 1e-12)", [[113.05, 1001.2585608105142]], dtype="float64", tapes_inside=0
    ),
    "the slope of two saturated terms": rows(
        "e = (0.5 + 0.5 * tanh(x)) + (0.5 + 0.5 * tanh(0.5 * x)); e * (1 / sum(e))",
        [[-4.47180843, -13.1093998, 14.0450888]],
        tapes_inside=0,
    ),
    "a root at 0 that gets no gradient": rows("abs(sqrt(expm1(w)))", [[1, 1]], [[0.99, 0]], is_training=True),
    "an entropy of error functions, whose graph grew thirtyfold": rows(
        "e = (1 + erf(x / 8)) * cosh(-x); p = e / sum(e); p * log(p)", [[1, -2, 3]], is_training=True
    ),
    "a slope that underflows before an epsilon magnifies it": rows(
        "log(sum(1 / (1 + exp(-x)) + 1e-18))", [[-110, -112, -113]], order=2, tapes_inside=2
    ),
    "a slope that underflows under a large weight": rows("1e18 * log(sum(exp(x)))", [[200, 90, 105]], order=2),
    "a quotient that underflows under a large factor": rows("1e18 * (exp(x) / sum(exp(x)))", [[200, 90, 105]]),
    "a magnified quotient that has another user": rows("p = exp(x) / sum(exp(x)); 1e18 * p + p", [[200, 190, 105]]),
    "a smooth kernel at equal points, with the tapes outside": at_equal_points("(1 + d) * exp(-d)", tapes_inside=0),
    "a smooth kernel at equal points, in a loss": at_equal_points("(1 + d) * exp(-d)", tapes_inside=2),
    "the curvature of an angle beside a nearly parallel pair": Program.draw(4726),
    "a spread that a shift rounds to noise": Program.draw(1_001_974),
    "a curvature that underflows between two factors": Program.draw(1_000_264),
    "the slope of an even function at 0, beside a saturated one": Program.draw(1_000_354),
    "a fallback under an open batch, whose graph grew thirtyfold": Program.draw(1171),
    "a curvature that underflows between a dividend and its divisor": rows(
        "log(prod(x / w))", [[7.8e17, 1.2e18, 5e17]], [[2e-18, 1e-18, 3e-18]], order=2, tapes_inside=2
    ),
    "a curvature that underflows in a computed factor": rows("log(prod(square(x) + 1))", HUGE, order=2, tapes_inside=2),
    "a curvature that underflows in a computed weight": rows(
        "log(sum(square(x) * exp(w)))", HUGE, [[100, 101, 99]], order=2, tapes_inside=0
    ),
    "an exponential that underflows beside a huge weight": rows("log(square(x) + exp(w))", HUGE, [[89, 80, 82]]),
    "a variance that overflows in either form": rows("rsqrt(mean(x * x) - mean(x) ** 2 + 1e-5)", [[1e29, 3e29, 2e29]]),
    "the slope between two probabilities that round alike": rows(
        "log(sigmoid(w[:, 1:] - x) - sigmoid(w[:, :1] - x))", [[9e-26]], [[3e-26, 2e-25]]
    ),
    "a zero weight on the log of a negative number": rows(
        "log1p(w + x) * square(x)", [[0, 0]], [[0, -3]], tapes_inside=0
    ),
    "a float16 norm that overflows inside a singularity": rows(
        "t = norm(x); x = tanh(t) * x / t; t = norm(x); tanh(t) * x / t",
        [[180, 373], [0, 0], [1e-4, 0]],
        dtype="float16",
    ),
    "a weight beside an exponent with no digits after the point": rows("log1p(w * expm1(x))", [[2e28]], [[4e-8]]),
    "a constant factor of a reshaped sum, beside a huge exponent": rows(
        "e = square(cosh(x)) * square(1 / (1 + exp(x))); e / reshape(sum(e, 1, False), [-1, 1])", [[-6e8, -1e8, 3]]
    ),
    "a slope that is 0 after squares have overflowed": Program.draw(2_000_034),
    "a quotient that is 0 by underflow, under a root": Program.draw(2_000_287),
    "a cube that underflows under a root": rows("sqrt((w * (x - w)) ** 3)", [[0]], [[7.6e-15]]),
    "a base far below the singular point": rows("(1 - x ** w) / (1 - x)", [[2e-20, 3e-7]], [[0, 1e-4]]),
    "an infinite factor in a long divisor": rows("prod(x) / prod(w)", [[2e9] * 4], [[INF] * 4], is_training=True),
    "a huge factor that a whole row shares": rows(
        "e = prod(exp(square(x))) * exp(w); e / sum(e)", [[1e16, 2e16, 3e16]], [[1, 5, 9]]
    ),
    "a large factor that a whole row shares, through a slice": rows(
        "e = (prod(exp(square(x))) * exp(w))[:, ::-1]; e / sum(e)", [[1e3, 2e3, 1e3]], [[1.1, 1.2, 1.3]]
    ),
    "zeros and infinities in a long product of quotients": special("log(prod(x / w))"),
    "a numerator that has lost some digits": rows(
        "(sigmoid(-x) - 0.5) / (exp(-x) + 0.001)", [[-0.015633612775687922]], dtype="float64"
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_it_is_not_harmed(name):
    harm = trial(PROGRAMS[name])[1]
    assert harm is None, harm
