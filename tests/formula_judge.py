"""What one element of a random program's result should be, by mpmath, and which known limit explains a miss."""

import functools
import itertools
from dataclasses import dataclass, replace

import exact
import numpy as np
from exact import Jet, mp
from formula_programs import DIRECTION, FALLBACK, evaluate


class OnJets:
    """The same on one row, as an array of two jets."""

    where, square = np.where, np.square

    def made(x):
        return x

    def call(function):
        return function

    def sqrt(x):
        return x**0.5

    def maximum(x, bound):
        return np.array([exact.jet(bound) if element.value < bound else element for element in x])

    def total(x):
        return np.array([x[0] + x[1]] * 2)

    def norm(x):
        return np.array([exact.origin()] * 2) if x[0].value == x[1].value == 0 else OnJets.total(x * x) ** 0.5

    def unit(x):
        return OnJets.norm(x) if x[0].value == x[1].value == 0 else x / OnJets.norm(x)

    def tangent_at_origin(x, y):
        """y, which equals x to second order at the origin, even where another part of the formula has no limit."""
        return x if x[0].value == x[1].value == 0 else y

    def first(x):
        return x[[0, 0]]

    def weight(mask):
        return np.array([exact.jet(int(kept)) for kept in mask])


for _name, _function in exact.FUNCTIONS.items():
    setattr(OnJets, _name, np.frompyfunc(lambda x, f=_function: x.through(*f(x.value)), 1, 1))


class InFloats(OnJets):
    """Each op's result is rounded to float64, so that a tiny negative number is 0 and has a root."""

    def made(x):
        return np.array([replace(element, value=mp.mpf(float(element.value))) for element in x])


class Pinned:
    """For a limit in which the named ops stay at their convention, wherever their input is 0 at the point itself."""

    def __init__(self, *names):
        self.names, self.zeros, self.turns, self.met_a_steep_input = names, [], None, False

    def __getattr__(self, name):
        return functools.partial(self._apply, name) if name in self.names else getattr(OnJets, name)

    def _apply(self, name, x):
        if self.turns is None:
            zero = np.array([element.value == 0 for element in x])
            self.zeros.append(zero if name in ("abs", "sqrt") else np.full(2, zero.all()))
            self.met_a_steep_input |= self.zeros[-1].any() and not all(element.is_finite() for element in x)
        return np.where(
            self.zeros[-1] if self.turns is None else next(self.turns), Jet(exact.ZERO), getattr(OnJets, name)(x)
        )


# How far each of a row's four inputs is moved to look for a limit, as powers of ten, and to which side.
# The first three come from above.
_APPROACHES = [
    ([40, 40, 40, 40], [1, 2, 3, 5]),
    ([30, 50, 60, 60], [3, 1, 2, 1]),
    ([150, 130, 30, 30], [1, 1, 1, 2]),
    ([35, 35, 45, 45], [-1, -3, -2, -1]),
    ([50, 40, 40, 30], [-2, -1, -1, -3]),
    ([45, 45, 35, 50], [2, -1, -1, 3]),
    ([40, 50, 45, 35], [1, -2, 1, -1]),
    ([50, 40, 35, 45], [-1, 2, 3, -2]),
    ([35, 45, 50, 40], [-3, 1, -2, 1]),
]


@dataclass
class Element:
    """`result` counts as in RESULTS. `fallen` is where the program's own fallback was taken."""

    formula: tuple
    x: np.ndarray
    w: np.ndarray
    drawn: np.ndarray
    fallen: np.ndarray
    result: int
    column: int

    def at(self, powers=(), sides=(), m=OnJets):
        """Near the row's inputs, or at them."""
        point = [mp.mpf(float(number)) for number in (*self.x, *self.w)]
        point = [p + side * mp.mpf(10) ** -e for p, e, side in zip(point, powers, sides)] or point
        result, which = self.result, self.column + 2 * (self.result % 2)
        a, b = [result > 1 and index == which for index in range(4)], [*DIRECTION, 0, 0]
        jets = np.array([Jet(p, mp.mpf(int(da)), mp.mpf(db * (result > 3))) for p, da, db in zip(point, a, b)])
        y = evaluate(self.formula, m, {"x": jets[:2], "w": jets[2:], "drawn": self.drawn, "positive": self.x > 0})
        y = np.where(self.fallen, exact.jet(FALLBACK), y)
        return float(y[self.column].value if result == 1 else (y[0] + y[1]).a if result < 4 else (y[0] + y[1]).ab)

    def meaning(self):
        """Its limit if it has one, or else what the conventions give."""
        exact.SINGULARITIES.clear()
        there = self.at()
        limit = self._limit(one_sided=np.isnan(there)) if exact.SINGULARITIES else there
        if limit is None:  # one part may have a convention, and another a limit
            limit = self._pinned(Pinned("norm", "unit", "abs")) if np.isnan(there) else there
        return limit

    def _limit(self, one_sided, m=OnJets):
        near = []
        for way in _APPROACHES:
            if isinstance(m, Pinned):
                m.turns = iter(m.zeros)
            near.append(self.at(*way, m=m))
        # At a pole of one side, as in exp(-1 / x), a float 0 stands for the side above.
        for values in (near, near[:3]) if one_sided else (near,):
            found = [value for value in values if not np.isnan(value)]
            if len(found) > 1 and np.isfinite(found).all() and np.allclose(found, found[0], rtol=1e-7, atol=1e-7):
                return found[0]
        return None

    def _pinned(self, m):
        """NaN if no op is pinned."""
        there = self.at(m=m)
        limit = self._limit(one_sided=True, m=m) if np.isnan(there) else None
        return np.nan if not np.any(m.zeros) else there if limit is None else limit

    def tends_to(self, got):
        """For a limit that is reached as slowly as 1 / log(x): each far smaller step at least halves the gap."""
        gaps = [abs(self.at([power] * 4, [1, 2, 3, 5]) - got) for power in (20, 80, 320)]
        return 0 < gaps[0] < np.inf and all(later <= earlier / 2 for earlier, later in itertools.pairwise(gaps))

    def known_limit(self, got):
        """Which entry under "Limits" in docs/gradients.md gives this number, if any."""
        exact.SINGULARITIES.clear()
        there = self.at()
        if exact.DROP in exact.SINGULARITIES and self.result > 1 and (np.isnan(there) or self.result > 3):
            return "a term of weight 0 adds nothing to a second derivative, or to a slope that is 0 * inf"
        if is_close(got, there) and self._has_a_direction_with_a_limit():
            return "a direction that has a limit is still 0 at the origin"
        norms = Pinned("norm")
        under_a_norm = is_close(got, self._pinned(norms))
        if is_close(got, self._pinned(Pinned("sqrt"))) or (under_a_norm and norms.met_a_steep_input):
            return "the kernel for the gradient of sqrt"
        if is_close(got, self._pinned(Pinned("abs"))):
            return "abs has the slope 0 at 0, as in stock"
        if under_a_norm and self.result > 3:
            return "a norm has the second derivative 0 at the origin"
        if is_close(got, self.at(m=InFloats)) and self._divides_an_underflow_by_its_norm():
            return "a vector that underflows to 0"
        if (
            self.result > 1
            and self.fallen.any()
            and np.isfinite([x.at() for x in self._values_of(self.formula)]).all()
            and not exact.SINGULARITIES
        ):
            return "the user's fallback keeps an overflow from being repaired"
        values = [replace(self, result=1, column=i) for i in ((self.column,) if self.result == 1 else (0, 1))]
        undefined = any(np.isnan(value.at()) and np.isfinite(value.at(m=InFloats)) for value in values)
        if undefined and (self.result > 1 or is_close(got, self.at(m=InFloats))):
            return "a negative number that underflows to 0"
        return None

    def _divides_an_underflow_by_its_norm(self):
        units = [self._values_of(part) for part, _ in _parts(self.formula) if part[0] == "unit"]
        return any(any(x.at() for x in own) and not any(x.at(m=InFloats) for x in own) for own in units)

    def _values_of(self, part):
        return [replace(self, formula=part, fallen=np.zeros(2, bool), result=1, column=i) for i in (0, 1)]

    def _has_a_direction_with_a_limit(self):
        """Whether a unit vector comes to the origin along one ray, or only its length is used."""
        for part, around in _parts(self.formula):
            if part[0] == "unit":
                own = self._values_of(part)
                has_limit = any(element._limit(one_sided=True) for element in own)
                if not any(element.at() for element in own) and (has_limit or around & _OF_LENGTHS):
                    return True
        return False


_OF_LENGTHS = {"norm", "scaled by the norm", "unit", "exponential map"}


def _parts(formula, around=frozenset()):
    """Each op of a formula, with the names of those that it is inside."""
    if not isinstance(formula, str):
        yield formula, around
        for operand in formula[1:]:
            yield from _parts(operand, around | {formula[0]})


def is_close(got, true):
    return np.isclose(got, true, rtol=1e-6, atol=1e-6)
