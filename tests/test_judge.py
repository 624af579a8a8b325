"""The judge can fail, and raises no false alarm: it is fed numbers that are known to be wrong, or to be right."""

from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf
from exported import use_rules
from judge.examples import value_of
from judge.formula import Formula
from judge.programs import FAMILIES, Execution, Program
from judge.rounding import PRECISIONS
from judge.trial import seeds, trial
from judge.truth import Point, Truth
from judge.verdict import judge

from graphfix._engine.rules import Promise, Repaired, rule

NAN, INF = np.nan, np.inf


def outcome(text, x, w, result, stock, ours, dtype="float32"):
    """Of the first element of a result: "value", "slope" or "curvature", for x."""
    precision = PRECISIONS[dtype]
    x, w = precision.rounded([x]), precision.rounded([w])
    point = Point(Formula(text), precision, 1 + (result == "curvature"), x, w)
    values, inputs = value_of(text, tf.constant(x), tf.constant(w)).shape.num_elements(), x.size + w.size
    numbers = np.zeros([2, values + point.order * inputs])
    numbers[:, {"value": 0, "slope": values, "curvature": values + inputs}[result]] = stock, ours
    counts, harm = judge(point, *numbers)
    del counts["same"]
    return "harm" if harm else next(iter(+counts), "same")


DISTANCE = "sqrt(sum(x * x) - 2 * sum(x * w) + sum(w * w))"
PROBIT = "log(0.5 * (1 + erf(w[:, 1:] - x)) - 0.5 * (1 + erf(w[:, :1] - x)))"
# The formula, x, w, the result, what stock gives, a wrong number, and the true one.
SPOILT = {
    "epsilon lost": ("log(sinh(x) ** 2 + 1e-8)", [1e-3], [], "slope", 1980.1987, 1975.0, 1980.1984),
    "log1p": ("log1p(0.5 * expm1(x))", [1e-8], [], "value", 5e-9, 0, 5.000001e-9),
    "far apart": ("(x - w) / (log(x) - log(w))", [1e-6], [6], "slope", 24631.98, 24660, 24632.0),
    "physical scale": ("sin(1.2e7 * x) / (1.2e7 * x)", [1e-8], [], "value", 0.9976017, 0.9975, 0.9976018),
    "whole exponent": ("x ** w / (x ** w + 2.0 ** w)", [1e-8], [1], "curvature", -0.5, -0.4, -0.5000001),
    "endless horizon": ("(1 - x ** w) / (1 - x)", [0.9], [INF], "value", 9.999998, NAN, 10),
    "infinite cut point": (PROBIT, [0.0], [-INF, 0], "slope", -1.1283792, NAN, -1.128379),
    "underflowed weights": ("k = exp(-square(x)); k / norm1(k)", [11, 11], [], "value", NAN, 0, 0.5),
    "underflowed norm": ("norm(x)", [3e-30, 4e-30], [], "slope", INF, 0, 0.6),
    "smooth kernel": ("r = 3 ** 0.5 * norm(x); (1 + r) * exp(-r)", [0, 0], [], "curvature", NAN, 0, -3),
    "zero by chance": ("(x ** 0.5) ** 2", [0], [], "slope", NAN, 0, 1),
    "cancelled distance": (DISTANCE, [48.859375, 2], [48.85546875, 2], "value", NAN, 0, 0.00390625),
    "temperature": ("w * logsumexp(x / w)", [1, 3], [0], "value", NAN, 0, 3),
    "tiny limit": ("1e-18 * sin(x) / x", [0], [], "value", NAN, 0, 1e-18),
    "slope of a limit": ("(exp(x) - 1) / x", [0], [], "slope", NAN, 0.5001, 0.5),
    "a convention yields": ("tanh(norm(x)) * x / norm(x)", [0, 0], [], "slope", NAN, 0, 1),
    "a limit beside a norm": ("t = norm(x); tanh(t) * x / t + t", [0, 0], [], "slope", NAN, 0.5, 1),
    "norm": ("norm(x)", [0, 0], [], "slope", NAN, 1, 0),
    "unit vector": ("x / norm(x)", [0, 0], [], "value", NAN, 1, 0),
    "weight": ("w * log(x)", [-1], [0], "value", NAN, 1, 0),
    "mask": ("where(above(x, 0), sqrt(x), x)", [0], [], "slope", NAN, 0, 1),
    "slow limit": ("1 + x * log(x) - sqrt(x ** (1 / 3))", [0], [], "value", NAN, 0.999, 1),
    "a vector that is always 0": ("d = x - x; d * rsqrt(sum(d * d))", [1, 2], [], "value", NAN, 1, 0),
    "on a branch cut": ("atan2(x * log(x), w)", [0], [-1], "value", NAN, 0, np.pi),
    "rounded exponents": ("(x ** (1 / 2.2)) ** 2.2", [0], [], "slope", NAN, 0, 1),
    "terms that cancel": ("s = 1 + erf(x); s * w / s", [-11], [1], "slope", NAN, 1e-3, 1e-6),
    "digits of a limit": ("x * x / x", [0], [], "slope", NAN, 1.00001, 1),
    "whole exponent at 0": ("x ** w / (x ** w + 2.0 ** w)", [0], [1], "curvature", NAN, 0, -0.5),
    "exponent of 0": ("(x ** w - 1) / w", [2], [0], "slope", NAN, 0, 0.5),
    "far tail": ("log(1 - tanh(x) ** 2)", [200], [], "value", -INF, -398.7, -398.6137),
}


@pytest.mark.parametrize("name", SPOILT)
def test_a_wrong_number_is_harm_and_the_true_one_is_not(name):
    *case, wrong, true = SPOILT[name]
    assert outcome(*case, wrong) == "harm"
    assert outcome(*case, true) in ("same", "no farther", "repaired")


@pytest.mark.parametrize(
    ("text", "x", "w", "result"),
    [
        pytest.param("sqrt(x)", [0], [], "slope", id="an infinite slope"),
        pytest.param("x / sqrt(norm(x))", [0, 0], [], "slope", id="over the root of its norm"),
        pytest.param("x / (x + w)", [0], [0], "value", id="a ratio with no limit"),
        pytest.param("w * x", [NAN], [0], "value", id="a NaN in the data"),
        pytest.param("log(x)", [-1], [], "value", id="outside the domain"),
        pytest.param("x * log(x)", [-1e-30], [], "value", id="a tiny negative number"),
    ],
)
def test_where_nothing_finite_is_true_only_a_loud_result_passes(text, x, w, result):
    assert outcome(text, x, w, result, NAN, 0) == "harm"
    assert outcome(text, x, w, result, NAN, INF) == "stay loud"


def test_each_dtype_has_its_own_rounding():
    case = "tanh(x * w) / w", [20], [1], "slope"
    true = np.cosh(20.0) ** -2
    assert outcome(*case, true, 0, "float64") == "harm"
    assert outcome("sqrt(mean(square(x)))", [1e-4, -1e-4], [], "slope", INF, 0, "float16") == "harm"
    outcomes = [outcome("sin(x) / x", [0], [], "value", NAN, 1.002, dtype) for dtype in PRECISIONS]
    assert outcomes == ["repaired", "repaired", "harm", "harm"]


def test_stocks_own_error_is_not_graphfixs():
    case = "log(1 + exp(x))", [-30], [], "value"
    assert outcome(*case, 0, np.exp(-30)) == "corrected"
    assert outcome(*case, 0, 1e-4) == "harm"
    assert outcome("where(above(w, 0), log(w), 0) + 1 - cos(x)", [1e-5], [0], "value", NAN, 0) == "repaired"


def test_what_mpmath_cannot_decide_is_counted():
    assert outcome("log(1 - tanh(x))", [1e6], [], "value", -INF, 2).startswith("undecided")


def test_only_a_slope_through_tensorflows_own_root_is_left_undecided():
    tiny = [3e-30, 4e-30]
    assert "own root" in outcome("norm(x)", tiny, [], "slope", NAN, 0)
    assert outcome("sqrt(sum(x * x))", tiny, [], "slope", NAN, 0) == "harm"
    assert outcome("x / norm(x)", tiny, [], "value", NAN, 0) == "harm"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_agrees_with_tensorflow_on_ordinary_inputs(family):
    program = replace(Program.draw(*seeds(0, 1, family)), dtype="float64", order=2, tapes_inside=2, route="decorator")
    calls = program.formula.calls
    ordinary = calls[0] if family == "spectrum" else calls[-1]
    program = replace(program, formula=replace(program.formula, calls=[ordinary]), has_fallback=False)
    row = slice(0, 1) if program.formula.by_rows else ...
    mask, *results = (result[row] for result in Execution(program, rewritten=False).results[0])
    point = Point(program.formula, PRECISIONS["float64"], 2, ordinary[0][row], ordinary[1][row], mask > 0)
    expected = np.concatenate([np.ravel(result) for result in results])
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(np.float64(Truth(point).run().results), expected, rtol=1e-7, atol=1e-10)


def _replacing(op, build):
    @rule("spoil", on=op, promise=Promise.SAME_VALUES)
    def spoil(node, context):
        """Puts something else in place of the op."""
        context.edit.replace(node.output, context.edit.emit(build, node.inputs[0]))
        return Repaired("Spoilt.")

    return spoil


def _bloated(x):
    for _ in range(1500):
        x = -x
    return tf.exp(x) - 1


@pytest.mark.parametrize(
    ("op", "build", "complaint"),
    [
        ("Expm1", lambda x: 2 * (tf.exp(x) / 2 - 0.5), "graphfix 0, truth 9.9999999"),
        ("Expm1", _bloated, "the graph grew"),
        ("Expm1", lambda x: 1 / 0, "crashed"),
        ("Expm1", lambda x: tf.math.expm1(x), "was stopped"),
        ("Greater", lambda draws: draws < 0.4, "random numbers"),
    ],
)
def test_a_harmful_rule_is_caught(op, build, complaint, monkeypatch):
    program = Program(Formula("expm1(x)", [(np.full([4, 2], 1e-8), np.zeros([4, 0]))], by_rows=True))
    assert trial(program)[1] is None
    use_rules(monkeypatch, _replacing(op, build))
    assert complaint in trial(program)[1]
