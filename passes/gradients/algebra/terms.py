"""Elementwise formulas in a normal form, so that equal things look equal however they were written.

A `Term` is a number times atoms to powers. An `Atom` is a tensor of the graph, a sum of terms, or a function of terms.
Reshapes and transposes leave no trace, except in where the axes of each tensor lie.
"""

import math
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.axes import axis_map, long_axes
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.equality import same
from graphfix._analysis.slicing import is_reshape
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import skip
from graphfix._ir.paths import walk
from graphfix.passes.gradients.algebra.norm_guard import guarded_root
from graphfix.passes.gradients.algebra.powers import power_of
from graphfix.passes.gradients.backward.marked_tanh import is_marked_tanh
from graphfix.passes.gradients.backward.promises import is_restated
from graphfix.passes.gradients.backward.region import Names, is_plain, scalar
from graphfix.passes.gradients.ranges.norm_forms import Flatness, NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges

LEAF, SUM, GROUP = "leaf", "sum", "group"  # the kind of any other atom is the name of an op
HALF = Fraction(1, 2)

_FUNCTIONS = (kinds.CURVED | kinds.CLAMPS | {"SelectV2"}) - {"MulNoNan", "DivNoNan"}
_READ = (kinds.LINEAR | kinds.SELECTS | _FUNCTIONS) - {"BiasAdd"}
_LARGEST = 120  # a formula of more atoms, or with a higher power, counts as one tensor


@dataclass(frozen=True, eq=False)
class Atom:
    """Atoms are made once, by `Terms.atom`, so equal ones are the same object."""

    kind: str
    args: tuple["Term", ...]
    data: Any  # for a leaf, its tensor; for a sum, its constant
    axes: tuple[int, ...]  # for a leaf, where the long axes of its tensor lie
    free: frozenset[int]  # the axes along which it varies
    size: int
    serial: int

    def inside(self) -> Iterator["Atom"]:
        return walk([self], lambda atom: (inner for term in atom.args for inner in term.atoms))


@dataclass(frozen=True)
class Term:
    coefficient: Fraction
    factors: tuple[tuple[Atom, Fraction], ...] = ()

    @staticmethod
    def of(atom: Atom) -> "Term":
        return Term(Fraction(1), ((atom, Fraction(1)),))

    @property
    def atoms(self) -> list[Atom]:
        return [atom for atom, _ in self.factors]

    @property
    def bare(self) -> "Term":
        return Term(Fraction(1), self.factors)

    @property
    def only(self) -> Atom | None:
        """The atom of which this is a multiple."""
        return self.factors[0][0] if [power for _, power in self.factors] == [1] else None

    @property
    def free(self) -> frozenset[int]:
        return frozenset().union(*(atom.free for atom in self.atoms))

    def power(self, atom: Atom) -> Fraction:
        return dict(self.factors).get(atom, Fraction(0))

    def part(self, atoms: Iterable[Atom]) -> "Term":
        return Term(Fraction(1), tuple(factor for factor in self.factors if factor[0] in atoms))

    def __mul__(self, other: "Term | Fraction | int") -> "Term":
        if not isinstance(other, Term):
            return Term(self.coefficient * other, self.factors)
        powers = dict(self.factors)
        for atom, power in other.factors:
            powers[atom] = powers.get(atom, Fraction(0)) + power
        factors = sorted((factor for factor in powers.items() if factor[1]), key=lambda factor: factor[0].serial)
        return Term(self.coefficient * other.coefficient, tuple(factors))

    def __pow__(self, power: Fraction | int) -> "Term":
        factors = tuple((atom, own * power) for atom, own in self.factors if power)
        return Term(Fraction(self.coefficient**power), factors)

    def __truediv__(self, other: "Term") -> "Term":
        return self * other**-1


ONE = Term(Fraction(1))


class Terms(Analysis[Term | None]):
    unknown = None

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._atoms: dict[tuple, Atom] = {}
        self.norms: set[Atom] = set()  # atoms that cannot be negative, and whose root is taken

    def term(self, value: Value) -> Term:
        return self(value) or self.leaf(value)

    def is_opened(self, value: Value) -> bool:
        """Whether the value is read in terms of its op's inputs."""
        return self(value) is not None and bool(self.term(value).factors)

    def atom(self, kind: str, args: Sequence[Term] = (), data: Any = None, axes: tuple[int, ...] = ()) -> Atom:
        if (key := (kind, tuple(args), data, axes)) not in self._atoms:
            free = frozenset().union(*(term.free for term in args))
            free = frozenset(axes) if kind == LEAF else free.difference(axes)  # a reduction binds its axes
            size = 1 + sum(atom.size for term in args for atom in term.atoms)
            self._atoms[key] = Atom(*key, free, size, len(self._atoms))
        return self._atoms[key]

    def leaf(self, value: Value) -> Term:
        axes = () if value.shape.rank is None else long_axes(value)
        return Term.of(self.atom(LEAF, (), self.facts[Names].of(value), axes))

    def apply(self, op: str, *args: Term) -> Term:
        return Term.of(self.atom(op, args))

    def add(self, parts: Sequence[Term]) -> Term:
        """Inner sums stay whole, so that the order of additions is kept. Only constants are merged."""
        constant = sum((part.coefficient for part in parts if not part.factors), Fraction(0))
        terms = sorted((part for part in parts if part.factors), key=lambda t: [(a.serial, p) for a, p in t.factors])
        if len(terms) == 1 and (inner := terms[0].only) and inner.kind == SUM:
            constant += terms[0].coefficient * inner.data
            terms = [term * terms[0].coefficient for term in inner.args]
        if not terms or (len(terms) == 1 and not constant):
            return terms[0] if terms else Term(constant)
        scale = terms[0].coefficient
        return Term.of(self.atom(SUM, [term * (1 / scale) for term in terms], constant / scale)) * scale

    def moved(self, term: Term, axes: Mapping[int, int]) -> Term:
        """The term with its axes in other places. An axis that is not named stays where it is."""
        found = Term(term.coefficient)
        for atom, power in term.factors:
            own = {old: new for old, new in axes.items() if old in atom.free and old != new}
            args = [self.moved(arg, own) for arg in atom.args] if own else []
            if not own:
                new = Term.of(atom)
            elif atom.kind == SUM:
                new = self.add([*args, Term(atom.data)])
            else:
                new = Term.of(self.atom(atom.kind, args, atom.data, tuple(own.get(axis, axis) for axis in atom.axes)))
            if atom in self.norms:
                new = new if new.coefficient > 0 else self.apply(GROUP, new)
                self.norms.update(new.atoms)
            found *= new**power
        return found

    def transfer(self, value: Value) -> Generator[Value, Term | None, Term | None]:
        node, op = value.node, value.op
        if value.dtype is None or not value.dtype.is_floating:
            return None
        if (number := scalar(self.facts, value)) is not None:
            return Term(number)
        if is_marked_tanh(value):
            return (yield node.inputs[0])
        if not is_plain(node) or is_restated(node) or not self.reads(node):
            return None
        operands = [energy] if (energy := guarded_root(self.facts, node)) else node.inputs
        parts = []
        for operand in operands:
            parts.append((yield operand) or self.leaf(operand))
        if op == "Cast" and not node.inputs[0].dtype.is_floating:  # type: ignore[union-attr]
            return None
        found = self._root(parts[0], energy) if energy else self._compute(value, parts)
        if found is None or not found.coefficient or not found.factors:
            return None
        is_small = sum(atom.size for atom in found.atoms) <= _LARGEST
        return found if is_small and all(abs(power) <= _LARGEST for _, power in found.factors) else None

    def reads(self, node: Node) -> bool:
        return is_algebra(node)

    def combine(self, value: Value, parts: list[Term]) -> Term | None:
        """For a subclass that reads more ops than the elementwise ones."""
        return None

    def _compute(self, value: Value, parts: list[Term]) -> Term | None:
        node, op, first = value.node, value.op, parts[0]
        if op in ("Identity", "Cast"):
            return first
        if op in kinds.ADDS or op in ("AddN", "Sub"):
            return self.add([first, parts[1] * -1] if op == "Sub" else parts)
        if op in ("Neg", "Mul"):
            return first * (-1 if op == "Neg" else parts[1])
        if op in kinds.DIVISIONS:
            return first / parts[1] if parts[1].coefficient else None
        if op == "SquaredDifference":
            return self.add([first, parts[1] * -1]) ** 2
        if (power := power_of(self.facts, node)) is not None and -8 <= power <= 8 and (2 * power) % 1 == 0:
            if not first.coefficient:
                return None
            return first**power if power % 1 == 0 else self._root(first, node.inputs[0]) ** int(2 * power)
        if op in _FUNCTIONS:
            return self.apply(op, *parts)
        if op == "Select":  # it lines its predicate up in a way of its own
            return None
        axes = axis_map(self.facts, value) if _is_move(node) else None
        if axes is not None and set(long_axes(node.inputs[0])) <= axes.keys():
            known = all(atom.data.shape.rank is not None for atom in leaves(first) if isinstance(atom.data, Value))
            return self.moved(first, axes) if known else None
        return self.combine(value, parts)

    def _root(self, term: Term, value: Value) -> Term:
        """Only the root of what cannot be negative is a power, which may cancel against another."""
        if self.facts[Ranges](value).low < 0 and not _is_gram(self.facts, value):
            return self.apply("Sqrt", term)
        if term.only is None or term.coefficient < 0:
            term = self.apply(GROUP, term * (1 / abs(term.coefficient))) * abs(term.coefficient)
        self.norms.update(term.atoms)
        return term.bare**HALF * Fraction(math.sqrt(term.coefficient))


def is_algebra(node: Node) -> bool:
    """Whether `Terms` reads the op."""
    return node.op in _READ or _is_move(node)


def _is_gram(facts: Facts, value: Value) -> bool:
    """Whether the value is a vector's product with itself, written as a matrix product."""
    product = skip(value, kinds.RESHAPES | kinds.DIAGONALS).node
    if product.op not in kinds.CONTRACTIONS or facts[NormForms](value).flat != Flatness.YES:
        return False
    first, second = (skip(operand, kinds.RESHAPES | {"StridedSlice"}) for operand in product.inputs)
    return same(facts, first, second)


def _is_move(node: Node) -> bool:
    """Whether the op keeps every element once, as `x[:, 0]` does if that axis has length 1."""
    if node.op != "StridedSlice" or None in (node.inputs[0].shape.rank, node.output.shape.rank):
        return is_reshape(node)
    return len(long_axes(node.inputs[0])) == len(long_axes(node.output))


def leaves(term: Term) -> list[Atom]:
    return [inner for atom in term.atoms for inner in atom.inside() if inner.kind == LEAF]
