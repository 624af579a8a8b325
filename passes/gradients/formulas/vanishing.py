"""Orders of vanishing: splits each factor of a term into `z**order` and a part that is smooth where z is 0.

For `(x**p - 1) / p`, z is `p * log(x)`. The powers of p then cancel, which leaves `log(x) * (exp(z) - 1) / z`.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import walk
from graphfix.passes.gradients.analysis.ranges import Ranges
from graphfix.passes.gradients.formulas import series
from graphfix.passes.gradients.formulas.axes import axis_map, long_axes
from graphfix.passes.gradients.formulas.series import NoSeries, Series
from graphfix.passes.gradients.formulas.tensors import Rerun
from graphfix.passes.gradients.formulas.terms import GROUP, LEAF, ONE, SUM, Atom, Term, Terms, leaves

SMALL = "small"  # an atom: its argument, where that is between -1 and 1. Elsewhere, no repair.
POSITIVE = "positive"  # an atom: its first argument, where that exceeds the size of the second. Elsewhere, no repair.
ANGLES = {"Acos": "Cos", "Acosh": "Cosh"}  # these are steep where they are 0, but their squares are smooth
DIVIDING = kinds.DIVISIONS | kinds.RECIPROCALS | {"Rsqrt", "Pow"}

_JOINS = frozenset({"Pack", "ConcatV2"})
# The ops that are linear in each operand, so that a division by a norm can be taken out of them.
MULTILINEAR = _JOINS | kinds.CONTRACTIONS | kinds.COPIES | kinds.SUMS
MULTILINEAR |= {"Cross", "Split", "SplitV", "StridedSlice", "Unpack"}
_TRIAL_TERMS = 9  # enough to find an order of vanishing
_MOST_FACTORS = 8


class Factored(Terms):
    """Reads the given ops alone. It takes a division by a norm out of them: `cross(v / t, p)` is `cross(v, p) / t`."""

    def __init__(self, facts: Facts, opened: set[Node]) -> None:
        super().__init__(facts)
        self.opened = opened

    def reads(self, node: Node) -> bool:
        if any(user.op in ANGLES for value in node.outputs for user in value.users):
            return False  # a cosine is one tensor, so that it can be seen again in sqrt(1 - cosine**2)
        return node in self.opened

    def divisors(self, term: Term) -> list[Atom]:
        return [atom for atom, power in term.factors if power < 0 and atom in self.norms]

    def add(self, parts: Any) -> Term:
        common = self._common(parts)
        return super().add([part / common for part in parts if part.coefficient]) * common

    def _common(self, parts: list[Term]) -> Term:
        atoms = dict.fromkeys(atom for part in parts for atom in self.divisors(part))
        return math.prod((Term.of(atom) ** min(part.power(atom) for part in parts) for atom in atoms), start=ONE)

    def combine(self, value: Value, parts: list[Term]) -> Term | None:
        node, ranges = value.node, self.facts[Ranges]
        data = [i for i, x in enumerate(node.inputs) if x.dtype == value.dtype and abs(ranges(x)).high]
        common = self._common([parts[i] for i in data])
        taken, rests = ONE, list[Term | None]([None] * len(parts))
        for position in data if common.factors else ():
            term, axes = parts[position], axis_map(self.facts, value, position)
            along = term.part(self.divisors(term)).free
            own = common if node.op in _JOINS else term.part([atom for atom in term.atoms if atom.free <= along])
            rests[position] = rest = term / own
            if axes is None or not own.free <= axes.keys() or rest.free != set(long_axes(node.inputs[position])):
                return None
            taken = self.moved(own, axes) * (ONE if node.op in _JOINS else taken)
        if not taken.factors:
            return None
        return taken * Term.of(self.atom(LEAF, (), Rerun(value, tuple(zip(node.inputs, rests))), long_axes(value)))

    def _difference(self, atom: Atom, op: str) -> list[Term]:
        """The a and b of `op(a) - op(b)`, if that is what the atom is."""
        if atom.kind != SUM or atom.data or [term.coefficient for term in atom.args] != [1, -1]:
            return []
        sides = [term.only and (self.spelt_out(term.only) or term).only for term in atom.args]
        found = [side.args[0] for side in sides if side and side.kind == op]
        return found if len(found) == 2 else []

    def without_differences(self, term: Term) -> Term:
        """With `exp(a) - exp(b)` written as `exp(b) * expm1(a - b)`, which vanishes with one quantity."""
        for atom, power in term.factors:
            if exponents := self._difference(atom, "Exp"):
                a, b = exponents
                common = Term(Fraction(1), tuple(factor for factor in a.factors if factor in b.factors))
                gap = self.apply(SMALL, self.add([a / common, b / common * -1]) * common)
                term *= (self.apply("Exp", b) * self.apply("Expm1", gap) / Term.of(atom)) ** power
        return term

    def spelt_out(self, atom: Atom) -> Term | None:
        """A power or an angle as a function of one argument, which holds where a POSITIVE atom does."""
        if atom.kind == "Atan2":
            return self.apply("Atan", atom.args[0] / self.apply(POSITIVE, atom.args[1], atom.args[0]))
        if logs := self._difference(atom, "Log"):
            gap = self.add([logs[0], logs[1] * -1])
            return self.apply("Log1p", gap / self.apply(POSITIVE, logs[1], gap))
        if atom.kind != "Pow" or not atom.args[1].factors:
            return None
        base, power = atom.args
        if not base.factors:
            return (
                self.apply("Exp", power * Fraction(math.log(base.coefficient))) if 0 < base.coefficient != 1 else None
            )
        return self.apply("Exp", power * self.apply("Log", self.apply(POSITIVE, base)))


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
        self._is_signed = variable.point != 0 or not all(is_root(terms, atom) for atom in variable.monomial.atoms)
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


def is_root(terms: Terms, atom: Atom) -> bool:
    return atom in terms.norms or atom.kind in ANGLES or atom.kind == "Sqrt"


@dataclass(frozen=True)
class Zero:
    """A way in which an atom is `z**order` times something smooth."""

    variable: Variable
    z: Term
    order: int
    inner: int  # what is gained by its series alone: a pole that cancels inside it, or a root that it is even in


@dataclass(frozen=True)
class Plan:
    """The term is `rest`, times each smooth part: a product of factors, over their power of z."""

    rest: Term
    smooth: dict[Variable, tuple[Term, Term]]  # the product, and z
    gain: Fraction  # how much singularity is removed
    cancelled: tuple[Atom, ...]  # the formula divides by these, or takes their roots, and `rest` does not


def _common_variables(term: Term) -> tuple[Variable, ...]:
    """What any factor may vanish with, though it does not hold it: an angle, or one of several shifts of a value.

    With `t = x + 40`, `1 + t / 4` is `(x + 44) / 4`, and only another factor shows that -40 is the point.
    """
    # What is inside a select may be NaN, as acos(2) is, where the term is not.
    inside = list(walk(term.atoms, lambda atom: (x for arg in atom.args for x in arg.atoms if atom.kind != "SelectV2")))
    shifts = [Variable(atom.args[0], -atom.data) for atom in inside if atom.kind == SUM and len(atom.args) == 1]
    counts = Counter(shift.monomial for shift in shifts)
    angles = (Variable(Term.of(atom)) for atom in inside if atom.kind in ANGLES)
    return *angles, *(shift for shift in shifts if counts[shift.monomial] > 1)


class Vanishing:
    def __init__(self, terms: Factored) -> None:
        self.terms = terms
        self._zeros: dict[tuple[Atom, tuple[Variable, ...]], list[Zero]] = {}

    def plan(self, term: Term, divisors: list[Atom]) -> Plan | None:
        """`divisors` are the norms that the formula divides by, even where the term has cancelled them."""
        found = self._plan(term, divisors)
        respelt = self.terms.without_differences(term)
        return found or (self._plan(respelt, []) if respelt != term else None)

    def cancel(self, first: Term, second: Term) -> Plan | None:
        """The product of two terms, if one divides by a factor of the other that passes through zero."""
        whole = first * second
        shared = [atom for atom, power in first.factors if power * second.power(atom) < 0]
        orders = {atom: -min(first.power(atom), second.power(atom)) for atom in shared}
        if any(whole.power(atom) < 0 or (first.power(atom) % 1, second.power(atom) % 1) != (0, 0) for atom in shared):
            return None

        def vanishes(atom: Atom) -> bool:
            tensors = [leaf.data for leaf in leaves(Term.of(atom)) if isinstance(leaf.data, Value)]
            if all(x.op in kinds.BARRIERS or x.op == "Cast" for x in tensors):  # a mask or a count jumps to 0
                return False
            if any(zero.order for zero in self._ways(atom, _common_variables(Term.of(atom)))):
                return True
            # `x * m / m` and `x * (1 - m) / (1 - m)` are ways to make NaNs on purpose.
            return atom.kind in (LEAF, SUM) and (orders[atom] > 1 or whole.power(atom) > 0)

        gain = sum((orders[atom] for atom in shared if vanishes(atom)), Fraction(0))
        return Plan(whole, {}, gain, tuple(filter(vanishes, shared))) if gain else None

    def _plan(self, term: Term, divisors: list[Atom]) -> Plan | None:
        common = _common_variables(term)
        smooth: dict[Variable, tuple[Term, Term]] = {}
        above: dict[Atom, Fraction] = defaultdict(Fraction, {a: p for a, p in term.factors if p > 0})
        below: dict[Atom, Fraction] = defaultdict(Fraction, {a: -p for a, p in term.factors if p < 0})
        gain = Fraction(0)
        for _ in range(_MOST_FACTORS):
            if (found := self._next(term, common)) is None:
                break
            atom, zero = found
            factor, z_power = Term.of(atom) ** term.power(atom), zero.z ** (zero.order * term.power(atom))
            smooth[zero.variable] = smooth.get(zero.variable, (ONE,))[0] * factor, zero.z
            term, gain = term / factor * z_power, gain + zero.inner
            for inner, power in z_power.factors:
                (above if power > 0 else below)[inner] += abs(power)
        cancelled = [atom for atom in below if above[atom]]
        if any(term.power(atom) < 0 for atom in cancelled):  # a real pole is left
            return None
        gain += sum(below[atom] for atom in cancelled)
        undone = [atom for atom in divisors if term.power(atom) >= 0]
        gain += 0 if smooth else len(undone)
        gain += sum(atom.kind in ANGLES and power > 0 and power % 2 == 0 for atom, power in term.factors)
        return Plan(term, smooth, gain, tuple(dict.fromkeys(cancelled + undone))) if gain else None

    def _next(self, term: Term, common: tuple[Variable, ...]) -> tuple[Atom, Zero] | None:
        """A factor that vanishes together with one on the other side of the fraction."""
        for atom, power in term.factors:
            opposite = [other for other, own in term.factors if own * power < 0]
            shared = {cause for other in opposite for cause in self._causes(other, common)}
            for zero in self._ways(atom, common):
                causes = {cause for inner, p in zero.z.factors if p > 0 for cause in self._causes(inner, common)}
                whole = power % 1 == 0 or (
                    zero.order * power % 1 == 0 and all(is_root(self.terms, a) for a in zero.z.atoms)
                )
                if whole and atom not in shared and (zero.inner or (zero.order and causes & shared)):
                    return atom, zero
        return None

    def _causes(self, atom: Atom, common: tuple[Variable, ...], depth: int = 2) -> set[Atom]:
        """The atom, and those whose vanishing makes it vanish."""
        inner = [a for zero in self._ways(atom, common) if zero.order and depth for a, p in zero.z.factors if p > 0]
        return {atom}.union(*(self._causes(other, common, depth - 1) for other in inner))

    def _ways(self, atom: Atom, common: tuple[Variable, ...]) -> list[Zero]:
        if (atom, common) not in self._zeros:
            own = (Variable(monomial, Fraction(point)) for monomial in self._monomials(atom) for point in (0, 1))
            found = (self._zero(atom, variable) for variable in dict.fromkeys([*common, *own]) if atom.args)
            self._zeros[atom, common] = [zero for zero in found if zero is not None]
        return self._zeros[atom, common]

    def _monomials(self, atom: Atom) -> list[Term]:
        """The products and the single atoms inside an atom, outermost first."""
        if atom.kind in (POSITIVE, SMALL):
            return []
        spelt = self.terms.spelt_out(atom)
        args = [arg for arg in (spelt.atoms[0] if spelt else atom).args if arg.factors]
        found = [arg.bare for arg in args] + [Term.of(inner) for arg in args for inner in arg.atoms]
        return found + [monomial for arg in args for inner in arg.atoms for monomial in self._monomials(inner)]

    def _zero(self, atom: Atom, variable: Variable) -> Zero | None:
        monomial, only = variable.monomial, variable.monomial.only
        z = self.terms.add(
            [only.args[0] if only and only.kind in (POSITIVE, SMALL) else monomial, Term(-variable.point)]
        )
        if not z.factors or z.only is atom or all(power < 0 for _, power in z.factors):
            return None
        try:
            found = Expansion(self.terms, Term.of(atom), variable)
        except NoSeries:
            return None
        order, is_even = found.series.order, not any(found.series.coefficients[1::2])
        in_root = not variable.point and any(
            is_root(self.terms, a) and (p % 1 or a not in self.terms.norms) for a, p in z.factors
        )
        inner = found.pole or int(in_root and is_even and atom.kind in ("Cos", "Cosh"))
        return Zero(variable, z, order, inner) if order > 0 or (order == 0 and inner) else None
