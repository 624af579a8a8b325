"""Each transfer function of the series and of the ratios in exp(x), against mpmath at concrete points."""

import functools
import itertools
import operator
from fractions import Fraction

import mpmath
import pytest

from graphfix.passes.gradients.algebra import rational, series
from graphfix.passes.gradients.algebra.series import NoSeries, Series

mp = mpmath.mp.clone()
mp.dps = 200
LENGTH = 8


def number(fraction):
    return mp.mpf(fraction.numerator) / fraction.denominator


@functools.cache
def reference(op):
    return functools.cache((lambda x: mp.log1p(mp.exp(x))) if op == "Softplus" else getattr(mp, op.lower()))


# Polynomials in z: at 0 to the first and second order, at other points, steep, and outside most domains.
POLYNOMIALS = [(0, 1), (0, 0, -3, 1), (0.5, 2, -1), (1, -1), (-0.25, 1e7), (-3, 1, 1), (2, 0, 1)]


def as_series(polynomial):
    return Series.of([*map(Fraction, polynomial), *[Fraction(0)] * (LENGTH + 2)])


def as_function(polynomial):
    return lambda z: sum(c * z**power for power, c in enumerate(polynomial))


INTERPOLATE = mp.inverse(mp.matrix([[mp.mpf(k + 1) ** power for power in range(12)] for k in range(12)]))


def assert_expands(found, function, scale=1):
    """The coefficients are those of the polynomial through the function over its power of z, at points just above 0."""
    step = mp.mpf(10) ** -8 / scale
    fitted = INTERPOLATE * mp.matrix([function(z := (k + 1) * step) / z**found.order for k in range(12)])
    want = [fitted[power] / step**power for power in range(LENGTH)]
    assert abs(want[0]) > 1e-12, "the order is too low"
    for power, (got, true) in enumerate(zip(found.coefficients[:LENGTH], want, strict=True)):
        assert abs(number(got) - true) <= 1e-12 * (abs(true) + abs(want[0]) * scale**power)


@pytest.mark.parametrize("op", series.FUNCTIONS)
def test_the_series_of_a_function(op):
    expanded = 0
    for polynomial in POLYNOMIALS:
        try:
            found = series.FUNCTIONS[op](as_series(polynomial))
        except NoSeries:
            continue
        assert_expands(found, lambda z, p=polynomial: reference(op)(as_function(p)(z)), max(map(abs, polynomial)))
        expanded += 1
    assert expanded >= 3


@pytest.mark.parametrize("op", series.FUNCTIONS)
def test_a_function_of_a_pole_has_no_series(op):
    with pytest.raises(NoSeries):
        series.FUNCTIONS[op](as_series((0, 1)) ** -1)


@pytest.mark.parametrize("combine", [operator.add, operator.mul, lambda a, b: a * b**-1, lambda a, b: a**3 + b * -2])
def test_the_arithmetic_of_series(combine):
    for a, b in itertools.combinations(POLYNOMIALS[:4], 2):
        found = combine(as_series(a), as_series(b))
        assert_expands(found, lambda z, a=a, b=b: combine(as_function(a)(z), as_function(b)(z)), 4)


POINTS = [mp.mpf(x) for x in (-6, -0.7, 1e-9, 0.3, 5)]


def value_of(ratio, x):
    e = reference("Erfc")(-x) / reference("Erfc")(x) if ratio.exponent.gaussian else mp.exp(x)
    value = number(ratio.coefficient) * e ** number(ratio.power)
    for polynomial, times in ratio.factors:
        value *= sum(number(c) * e ** number(power) for power, c in polynomial) ** times
    return value


def ratios():
    """Each function at some scales, with its meaning."""
    for op in sorted(rational.FUNCTIONS):
        for scale in map(Fraction, (1, -1) if op.startswith("Erf") else (1, -2, 0.5)):
            yield rational.of_function(op, "x", scale), lambda x, op=op, s=scale: reference(op)(number(s) * x)


def assert_describes(ratio, function):
    values = [function(x) for x in POINTS]
    assert all(mp.almosteq(value_of(ratio, x), true, 1e-20, 0) for x, true in zip(POINTS, values))
    assert not ratio.is_positive or min(values) > 0
    assert not ratio.vanishes_at_zero or abs(function(mp.mpf(10) ** -20)) < 1e-15
    # No factor may cancel, unless it is a difference of two terms, which expm1 computes.
    assert all(len(polynomial) == 2 or all(c > 0 for _, c in polynomial) for polynomial, _ in ratio.factors)
    if not ratio.exponent.gaussian:
        for x, power in ((mp.mpf(-70), ratio.power), (mp.mpf(70), ratio.top_power)):
            assert abs(mp.log(abs(function(1.25 * x) / function(x))) / (x / 4) - number(power)) < 0.01
        assert ratio.is_positive_at_top == (function(mp.mpf(70)) > 0)


def test_a_function_as_a_ratio_and_its_powers():
    for (ratio, function), times in itertools.product(ratios(), (1, 2, -1, -3)):
        assert_describes(ratio**times, lambda x, f=function, n=times: f(x) ** n)
        assert_describes(-ratio, lambda x, f=function: -f(x))


def test_sums_and_products_of_ratios():
    constants = [(rational.Rational(c), lambda x, c=c: number(c)) for c in map(Fraction, (1, -1, 1e-8))]
    summed = 0
    for (a, f), (b, g) in itertools.product(ratios(), [*constants, *list(ratios())[::2]]):
        if a.fits(b):
            assert_describes(a * b, lambda x, f=f, g=g: f(x) * g(x))
            for times in (1, 2):
                if (total := (a**times).plus(b)) is not None:
                    assert_describes(total, lambda x, f=f, g=g, n=times: f(x) ** n + g(x))
                    summed += 1
    assert summed > 200
