"""Computes a formula near a removable singularity, from its plan: each factor that vanishes there becomes a series."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix._analysis.axes import long_axes
from graphfix._ir.graph import Value
from graphfix._ir.paths import components
from graphfix.passes.gradients.algebra.tensors import Tensors, arrange, call, raised
from graphfix.passes.gradients.algebra.terms import Atom, Term, leaves
from graphfix.passes.gradients.backward.promises import CHOSEN, FINITE, NONZERO
from graphfix.passes.gradients.backward.region import Region, Written
from graphfix.passes.gradients.singularities.expansion import Expansion, Variable, evaluate
from graphfix.passes.gradients.singularities.factored import ANGLES, POSITIVE, SMALL, Factored, is_root_atom
from graphfix.passes.gradients.singularities.vanishing import Factoring

_SMALL_ANGLE = 0.01  # of 1 - cos
_SMALL_FACTOR = 2**-6  # the gradient of a factor on both sides is rounding noise over that factor


@dataclass(frozen=True)
class Smooth:
    """Some factors over their power of z. Where `abs(z) < radius`, that is `first * polynomial(z / scale)`.

    Scaled so, the polynomial has coefficients of ordinary size, whatever the constants of the formula are.
    """

    variable: Variable
    factors: Term
    z: Term
    order: int
    first: Fraction
    polynomial: tuple[Fraction, ...]
    scale: Fraction
    radius: float
    in_square: bool  # z is a root, and the factors are even in it, so the root need not be taken

    @classmethod
    def expand(cls, terms: Factored, variable: Variable, factors: Term, z: Term, dtype: tf.DType) -> "Smooth":
        trial = Expansion(terms, factors, variable)
        lost = max(1, trial.pole, abs(trial.series.order))  # the user's formula loses digits as z**-lost
        degree = (13 if dtype == tf.float64 else 7) + 2 * lost
        found = Expansion(terms, factors, variable, degree + 6 + 3 * lost)
        first, *others = coefficients = found.series.coefficients
        # Inside the radius the terms shrink, and those left out change not even the curvature beyond rounding.
        eps, log_radii = float(np.finfo(dtype.as_numpy_dtype).eps), []
        for power, coefficient in enumerate(others, 1):
            if coefficient:
                log_share = power * math.log(0.5) if power <= degree else math.log(eps / (16 * power) ** 2)
                log_radii.append((log_share + _log(first / coefficient)) / power)
        radius = min(found.radius, math.exp(min(log_radii, default=0)))
        scale = Fraction(2) ** math.floor(math.log2(radius))
        polynomial = tuple(c * scale**power / first for power, c in enumerate(coefficients[: degree + 1]))
        roots = [is_root_atom(terms, atom) for atom in z.atoms]
        is_even = not variable.point and not any(coefficients[1::2])
        in_square = is_even and (any(roots) if math.isinf(found.radius) else all(roots))  # past a kink it is not even
        return cls(variable, factors, z, found.series.order, first, polynomial, scale, float(radius), in_square)


def _log(number: Fraction) -> float:
    """Of its size, which may be beyond the range of floats."""
    return math.log(abs(number.numerator)) - math.log(number.denominator)


def _horner(coefficients: Sequence[Fraction | float], x: tf.Tensor) -> tf.Tensor:
    total = tf.constant(float(coefficients[-1]), x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + float(coefficient) if coefficient else total * x
    return total


def _all(tests: Sequence[tf.Tensor]) -> tf.Tensor:
    return functools.reduce(operator.and_, tests)


class NearPoint(Tensors):
    """Computes the factored form, which is smooth at the singular point, and finds where it is needed.

    `gaps` has, for each cosine whose distance from 1 is measured apart, the input of the region that holds it.
    """

    def __init__(
        self,
        region: Region,
        written: Written,
        terms: Factored,
        factoring: Factoring,
        parts: Sequence[Smooth],
        gaps: Mapping[Value, Value],
    ) -> None:
        super().__init__(region, written)
        self.terms, self.factoring, self.parts, self.gaps = terms, factoring, parts, gaps
        self._conditions: list[tf.Tensor] = []  # true where the factored form equals the user's
        self._squares: dict[Atom, tf.Tensor] = {}
        # The zeros that no series stands for: factors that simply cancel, and angles that are squared.
        expanded = {atom for part in parts for atom in part.z.atoms}
        angles = [
            atom for atom, power in factoring.rest.factors if atom.kind in ANGLES and power > 0 and power % 2 == 0
        ]
        self._plain_zeros = [atom for atom in dict.fromkeys([*factoring.cancelled, *angles]) if atom not in expanded]

    def value(self) -> tf.Tensor:
        rest = self.factoring.rest * math.prod((part.first for part in self.parts), start=Fraction(1))
        factors = [self._smooth(part) for part in self.parts]
        if rest.factors or rest.coefficient != 1 or not factors:
            factors.append(self(rest))
        return functools.reduce(tf.multiply, factors)

    def is_needed(self) -> tf.Tensor:
        """Where the user's formula is 0 / 0, or loses digits for being near that."""
        reasons = [self._is_small(atom) for atom in self._plain_zeros]
        sizes = {part: self._size(part) for part in self.parts}
        related = {a: [b for b in self.parts if set(leaves(a.z)) & set(leaves(b.z))] for a in self.parts}
        for group in components(related):
            members = [part for part in self.parts if part in group]
            # In `(1 - g**n) / (1 - g)`, nothing cancels while `n * log(g)` is large, however near g is to 1.
            reasons.append(_all([sizes[part] < self._reach(part) for part in members]))
            reasons += [tf.equal(sizes[part], 0) for part in members if len(members) > 1]
        self(self.factoring.rest.bare)  # for its conditions
        return _all([functools.reduce(operator.or_, reasons), *self._conditions])

    def _is_small(self, atom: Atom) -> tf.Tensor:
        if is_root_atom(self.terms, atom):
            square = self.atom(atom) if atom in self.terms.norms else self.power(atom, Fraction(2))
            return square < (2 * _SMALL_ANGLE if atom.kind in ANGLES else _SMALL_FACTOR**2)
        return tf.abs(self.atom(atom)) < _SMALL_FACTOR

    def _offset(self, part: Smooth) -> tf.Tensor:
        """z over its scale, or the square of that."""
        if part.in_square:
            return self(part.z**2) * self.number(part.scale**-2)
        x, point = self(part.variable.monomial), part.variable.point
        return (x - self.number(point) if point else x) * self.number(1 / part.scale)

    def _size(self, part: Smooth) -> tf.Tensor:
        return self._offset(part) if part.in_square else tf.abs(self._offset(part))

    def _reach(self, part: Smooth) -> float:
        return float(part.radius / part.scale) ** (2 if part.in_square else 1)

    def compute(self, atom: Atom) -> tf.Tensor:
        if atom.kind not in (POSITIVE, SMALL):
            return super().compute(atom)
        x, *floor = map(self, atom.args)
        holds = tf.abs(x) < 1 if atom.kind == SMALL else (x > (tf.abs(floor[0]) if floor else 0)) & (x < math.inf)
        self._conditions.append(holds)
        with tf.name_scope(FINITE if atom.kind == SMALL else NONZERO):
            return tf.where(holds, x, self.number(1))

    def power(self, atom: Atom, power: Fraction) -> tf.Tensor:
        if power % 2 or not (atom.kind in ANGLES or atom.kind == "Sqrt"):
            return super().power(atom, power)
        if atom not in self._squares:
            x = self(atom.args[0])
            if atom.kind == "Sqrt":
                self._conditions.append(x >= 0)
            self._squares[atom] = x if atom.kind == "Sqrt" else self._squared_angle(atom, x)
        return raised(self._squares[atom], power / 2)

    def _squared_angle(self, angle: Atom, cosine: tf.Tensor) -> tf.Tensor:
        """acos(c)**2 is a power series in 1 - c, and so is -acosh(c)**2."""
        sign = 1 if angle.kind == "Acos" else -1
        gap, leaf = 1 - cosine if sign > 0 else cosine - 1, angle.args[0].only
        if sign > 0 and leaf is not None and angle.args[0].coefficient == 1 and leaf.data in self.gaps:
            # Rounding has spoilt the value of this gap, and not its gradient.
            precise = self.plain(self.gaps[leaf.data])
            precise = arrange(precise, long_axes(leaf.data), leaf.axes) if leaf.axes else precise
            gap = gap - tf.stop_gradient(gap) + precise
        self._conditions.append(gap >= 0)
        near, count = gap < _SMALL_ANGLE, 10 if self.dtype == tf.float64 else 5
        series = [0.0] + [sign ** (n - 1) * 2 ** (n + 1) / (n * n * math.comb(2 * n, n)) for n in range(1, count + 1)]
        with tf.name_scope(FINITE):
            small = _horner(series, tf.where(near, gap, self.number(0)))
            far = tf.where(near, self.number(0 if sign > 0 else 2), cosine)
            return tf.where(near, small, tf.square(call(angle.kind, far)))

    def _smooth(self, part: Smooth) -> tf.Tensor:
        """The part over its `first`."""
        offset = self._offset(part)
        near = (offset if part.in_square else tf.abs(offset)) < self._reach(part)
        is_alone = len(self.parts) == 1 and not self._plain_zeros  # then it serves only where it is near
        with tf.name_scope(f"{CHOSEN}/{FINITE}"):
            inside = tf.where(near, offset, self.number(0))
            series = _horner(part.polynomial[::2] if part.in_square else part.polynomial, inside)
        if is_alone:
            return series
        with tf.name_scope(f"{CHOSEN}/{NONZERO}"):
            far = tf.where(near, self.number(1), offset)
            far, point = tf.sqrt(far) if part.in_square else far, part.variable.point
            if point:  # an x that is far smaller than the point has left no digits in its offset
                x = tf.where(near, self.number(point + part.scale), self(part.variable.monomial))
            else:
                x = far * self.number(part.scale)
            return tf.where(near, series, self._divided(part, x, far))

    def _divided(self, part: Smooth, x: tf.Tensor, offset: tf.Tensor) -> tf.Tensor:
        """The part away from its point, for the elements that another zero has brought here."""

        def power(base: tf.Tensor, times: Fraction) -> tf.Tensor:
            return raised(base, times) if times > 0 else 1 / raised(base, -times)

        def function(op: str, *args: Any) -> tf.Tensor:
            if op not in ("Add", "Mul"):
                return call(op, *(self.number(arg) if isinstance(arg, Fraction) else arg for arg in args))
            *tensors, number = args
            if op == "Add":
                return functools.reduce(tf.add, tensors + ([self.number(number)] if number else []))
            return functools.reduce(tf.multiply, tensors + ([self.number(number)] if number != 1 else []))

        factors = evaluate(self.terms, part.factors, part.variable.monomial, x, function, power)
        whole = factors * self.number(1 / (part.first * part.scale**part.order))
        return whole * power(offset, Fraction(-part.order)) if part.order else whole
