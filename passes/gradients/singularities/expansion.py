"""Expands a term as a power series in z, the quantity that is 0 at the singular point."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from graphfix.passes.gradients.algebra import series
from graphfix.passes.gradients.algebra.series import NoSeries, Series
from graphfix.passes.gradients.algebra.terms import GROUP, LEAF, SUM, Atom, Term
from graphfix.passes.gradients.singularities.factored import ANGLES, POSITIVE, SMALL, Factored, is_root_atom

_TRIAL_TERMS = 9  # enough to find an order of vanishing


@dataclass(frozen=True)
class Variable:
    """z is `monomial - point`."""

    monomial: Term
    point: Fraction = Fraction(0)


def evaluate(terms: Factored, term: Term, monomial: Term, x: Any, function: Callable[..., Any], power: Any) -> Any:
    """The term as a function of the monomial alone, whose value is x: a Series or a tensor. Else raises NoSeries.

    `function(op, *args)` and `power(x, p)` do the arithmetic.
    """
    first, own_power = monomial.factors[0]

    def of_term(term: Term) -> Any:
        if (times := term.power(first) / own_power) % 1:
            raise NoSeries
        parts = [power(x, times)] if times else []
        if (rest := term / monomial**times).part(monomial.atoms).factors:
            raise NoSeries
        parts += [power(of_atom(atom), p) for atom, p in rest.factors]
        return function("Mul", *parts, term.coefficient) if parts else term.coefficient

    @functools.cache
    def of_atom(atom: Atom) -> Any:
        if first.kind in ANGLES and monomial.only and first.args[0] == Term.of(atom):
            return function(ANGLES[first.kind], x)
        if atom.kind in (LEAF, POSITIVE, SMALL):
            raise NoSeries
        if (spelt := terms.spelt_out(atom)) is not None:
            return of_term(spelt)
        args = [of_term(arg) for arg in atom.args]
        if atom.kind == SUM:
            return function("Add", *args, atom.data)
        return args[0] if atom.kind == GROUP else power(*args) if atom.kind == "Pow" else function(atom.kind, *args)

    return of_term(term)


class Expansion:
    """The series of a term in z, and what was met on the way."""

    def __init__(self, terms: Factored, term: Term, variable: Variable, length: int = _TRIAL_TERMS) -> None:
        self.pole, self.radius = 0, math.inf  # the highest order divided by; the distance to the nearest kink
        self._is_signed = variable.point != 0 or not all(is_root_atom(terms, atom) for atom in variable.monomial.atoms)
        x = Series.of([variable.point, Fraction(1), *[Fraction(0)] * length])
        self.series: Series = evaluate(terms, term, variable.monomial, x, self._function, self._power)

    def _power(self, x: Any, power: Any) -> Series:
        if not isinstance(x, Series) or isinstance(power, Series) or (power % 1 and x.order and self._is_signed):
            raise NoSeries
        self.pole += max(0, int(-x.order * power))
        return x**power

    def _function(self, op: str, *args: Any) -> Series:
        first, *others = sorted(args, key=lambda arg: not isinstance(arg, Series))
        if op in ("Add", "Mul"):
            return functools.reduce(Series.__add__ if op == "Add" else Series.__mul__, others, first)
        if op in ("Maximum", "Minimum") and not isinstance(others[0], Series):
            gap = first + -others[0]
            if gap.order or not gap[1] or any(gap.coefficients[2:]) or (gap[0] > 0) != (op == "Maximum"):
                raise NoSeries
            self.radius = min(self.radius, abs(gap[0] / gap[1]) / 2)
            return first
        if op not in series.FUNCTIONS or not isinstance(first, Series):
            raise NoSeries
        return self._power(first, Fraction(1, 2)) if op == "Sqrt" else series.FUNCTIONS[op](first)
