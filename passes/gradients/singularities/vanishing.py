"""Cancels the zeros of a formula that is 0 / 0 at a point, by finding the order to which each factor vanishes.

Take `(x**p - 1) / p` at p = 0:

1. The numerator depends on p only through `z = p * log(x)`, and its series in z starts with `z**1`. So it is
   `z * smooth`, where the *smooth part* `(exp(z) - 1) / z` is finite and not 0 at z = 0.
2. With z in the numerator's place, the powers of p cancel. The *rest* is `log(x)`.
3. The formula is the rest times the smooth part, which a series can compute near z = 0.

A formula is read as a *term*: a coefficient times powers of *atoms*, each of which is a tensor, a sum or a function.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from fractions import Fraction

from graphfix._analysis import op_kinds as kinds
from graphfix._ir.graph import Value
from graphfix._ir.paths import walk
from graphfix.passes.gradients.algebra.series import NoSeries
from graphfix.passes.gradients.algebra.terms import LEAF, ONE, SUM, Atom, Term, leaves
from graphfix.passes.gradients.singularities.expansion import Expansion, Variable
from graphfix.passes.gradients.singularities.factored import ANGLES, POSITIVE, SMALL, Factored, is_root_atom

_MOST_FACTORS = 8


@dataclass(frozen=True)
class Zero:
    """A way in which an atom is `z**order` times something smooth."""

    variable: Variable
    z: Term
    order: int
    # The order of a singularity inside the atom that its own series removes. That is a pole which cancels, as in
    # `1 / x - 1 / tan(x)`, or a root that the atom is even in, as in `cos(sqrt(x))`.
    removed_order: int


@dataclass(frozen=True)
class Factoring:
    """The term is `rest`, times each smooth part: a product of factors, over their power of z."""

    rest: Term
    smooth: dict[Variable, tuple[Term, Term]]  # for each variable: the product, and z
    gain: Fraction  # the total order of the poles and roots that the factoring removes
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
    """Finds factorings. It remembers how each atom vanishes, since each trial expands a series."""

    def __init__(self, terms: Factored) -> None:
        self.terms = terms
        self._zeros: dict[tuple[Atom, tuple[Variable, ...]], list[Zero]] = {}

    def factoring(self, term: Term, divisors: list[Atom]) -> Factoring | None:
        """`divisors` are the norms that the formula divides by, even where the term has cancelled them."""
        found = self._factoring(term, divisors)
        respelt = self.terms.without_differences(term)
        return found or (self._factoring(respelt, []) if respelt != term else None)

    def cancel(self, first: Term, second: Term) -> Factoring | None:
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
        return Factoring(whole, {}, gain, tuple(filter(vanishes, shared))) if gain else None

    def _factoring(self, term: Term, divisors: list[Atom]) -> Factoring | None:
        """Replace one vanishing factor after another by its power of z, and see what then cancels."""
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
            term, gain = term / factor * z_power, gain + zero.removed_order
            for inner, power in z_power.factors:
                (above if power > 0 else below)[inner] += abs(power)
        cancelled = [atom for atom in below if above[atom]]
        if any(term.power(atom) < 0 for atom in cancelled):  # a real pole is left
            return None
        gain += sum(below[atom] for atom in cancelled)
        undone = [atom for atom in divisors if term.power(atom) >= 0]
        if not smooth:  # the normal form has cancelled these norms by itself, which is a gain too
            gain += len(undone)
        gain += sum(atom.kind in ANGLES and power > 0 and power % 2 == 0 for atom, power in term.factors)
        return Factoring(term, smooth, gain, tuple(dict.fromkeys(cancelled + undone))) if gain else None

    def _next(self, term: Term, common: tuple[Variable, ...]) -> tuple[Atom, Zero] | None:
        """A factor that vanishes together with one on the other side of the fraction."""
        for atom, power in term.factors:
            opposite = [other for other, own in term.factors if own * power < 0]
            shared = {cause for other in opposite for cause in self._causes(other, common)}
            for zero in self._ways(atom, common):
                causes = {cause for inner, p in zero.z.factors if p > 0 for cause in self._causes(inner, common)}
                whole = power % 1 == 0 or (
                    zero.order * power % 1 == 0 and all(is_root_atom(self.terms, a) for a in zero.z.atoms)
                )
                if whole and atom not in shared and (zero.removed_order or (zero.order and causes & shared)):
                    return atom, zero
        return None

    def _causes(self, atom: Atom, common: tuple[Variable, ...], depth: int = 2) -> set[Atom]:
        """The atom, and those whose vanishing makes it vanish."""
        inner = [a for zero in self._ways(atom, common) if zero.order and depth for a, p in zero.z.factors if p > 0]
        return {atom}.union(*(self._causes(other, common, depth - 1) for other in inner))

    def _ways(self, atom: Atom, common: tuple[Variable, ...]) -> list[Zero]:
        """Each way in which the atom vanishes: with a `common` variable, or where something inside it is 0 or 1."""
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
        """None unless the atom is a function of this variable alone, and vanishes or hides a singularity with it."""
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
            is_root_atom(self.terms, a) and (p % 1 or a not in self.terms.norms) for a, p in z.factors
        )
        removed = found.pole or int(in_root and is_even and atom.kind in ("Cos", "Cosh"))
        return Zero(variable, z, order, removed) if order > 0 or (order == 0 and removed) else None
