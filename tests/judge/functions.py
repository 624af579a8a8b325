"""The value, the slope and the curvature of each scalar function, in mpmath, with infinities as floats have them."""

import mpmath

mp = mpmath.mp.clone()
ZERO, ONE, NAN, INF = mp.mpf(0), mp.mpf(1), mp.nan, mp.inf
UNDEFINED = NAN, NAN, NAN


def inverse(x):
    return 1 / x if x else INF


def log(x):
    return mp.log(x) if x >= 0 else NAN


def power(x, p):
    if not p:
        return ONE
    if mp.isnan(x) or mp.isnan(p):
        return NAN
    if mp.isinf(p):
        if abs(x) == 1:  # floats say 1, but only a limit can tell: that of (1 + x) ** (1 / x) is e
            return NAN
        return INF if (abs(x) > 1) == (p > 0) else ZERO
    if not x:
        return ZERO if p > 0 else INF
    if x == -INF and not mp.isint(p):  # as C's pow has it
        return INF if p > 0 else ZERO
    return x**p if x > 0 or mp.isint(p) else NAN


def _sqrt(x):
    y = mp.sqrt(x) if x >= 0 else NAN
    slope = inverse(2 * y)
    return y, slope, -2 * slope**3


def _log(x):
    slope = inverse(x)  # a tape finds this slope below 0 too
    return log(x), slope, -slope * slope


def _log1p(x):
    slope = inverse(1 + x)
    return mp.log1p(x) if -1 < x < INF else log(1 + x), slope, -slope * slope


def _expm1(x):
    slope = mp.exp(x)
    return mp.expm1(x) if abs(x) < 1 else slope - 1, slope, slope


def _sin(x):
    cos, sin = mp.cos_sin(x)
    return sin, cos, -sin


def _cos(x):
    cos, sin = mp.cos_sin(x)
    return cos, -sin, -cos


def _tan(x):
    y = mp.tan(x)
    return y, 1 + y * y, 2 * y * (1 + y * y)


def _sinh(x):
    y = mp.sinh(x)
    return y, mp.cosh(x), y


def _cosh(x):
    y = mp.cosh(x)
    return y, mp.sinh(x), y


def _tanh(x):
    y, slope = mp.tanh(x), 1 / mp.cosh(x) ** 2
    return y, slope, -2 * y * slope


def _sigmoid(x):
    falling = mp.exp(-x)
    y, rest = 1 / (1 + falling), 1 / (1 + inverse(falling))
    return y, y * rest, y * rest * (rest - y)


def _softplus(x):
    y = max(x, ZERO) + mp.log1p(mp.exp(-abs(x)))
    return y, *_sigmoid(x)[:2]


def _asin(x):
    if abs(x) > 1:
        return UNDEFINED
    slope = inverse(mp.sqrt((1 - x) * (1 + x)))
    return mp.asin(x), slope, x * slope**3


def _acos(x):
    if abs(x) > 1:
        return UNDEFINED
    slope = -inverse(mp.sqrt((1 - x) * (1 + x)))
    return mp.acos(x), slope, x * slope**3


def _atan(x):
    slope = 1 / (1 + x * x)
    return mp.atan(x), slope, -2 * x * slope * slope


def _asinh(x):
    slope = 1 / mp.sqrt(1 + x * x)
    return mp.asinh(x) if mp.isfinite(x) else x, slope, -x * slope**3


def _atanh(x):
    slope = inverse((1 - x) * (1 + x))
    return mp.atanh(x) if abs(x) <= 1 else NAN, slope, 2 * x * slope * slope


def _erf(x):
    slope = 2 / mp.sqrt(mp.pi) * mp.exp(-x * x)
    return mp.erf(x) if x * x < mp.prec else mp.sign(x), slope, -2 * x * slope


def _abs(x):
    return (abs(x), mp.sign(x), None) if x else (ZERO, NAN, NAN)


# A curvature of None is 0 for every argument, so it cancels even an infinity.
FUNCTIONS = {
    "exp": lambda x: (mp.exp(x),) * 3,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sqrt": _sqrt,
    "sin": _sin,
    "cos": _cos,
    "tan": _tan,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "asin": _asin,
    "acos": _acos,
    "atan": _atan,
    "asinh": _asinh,
    "atanh": _atanh,
    "erf": _erf,
    "abs": _abs,
}
# mpmath's work on these grows with the size of the argument, and not only with its digits.
EXPONENTIAL = {"exp", "expm1", "sin", "cos", "tan", "sinh", "cosh", "tanh", "sigmoid", "softplus", "erf"}
# These have a zero or a pole at 1 or -1, so they magnify the last digits of an argument that is near it.
EDGE_AT_ONE = {"log", "log1p", "asin", "acos", "atanh"}
