"""Removable singularities: a formula that is 0 / 0 at a point, or has slope 0 * inf there, and yet has a limit."""

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import skip
from graphfix._ir.paths import descendants, postorder
from graphfix.passes.gradients.analysis.promises import FINITE, NONZERO, is_promised
from graphfix.passes.gradients.analysis.ranges import Ranges
from graphfix.passes.gradients.formulas.axes import long_axes
from graphfix.passes.gradients.formulas.bounds import Bounds, Indexed
from graphfix.passes.gradients.formulas.magnitudes import power_of
from graphfix.passes.gradients.formulas.marked_tanh import unmark
from graphfix.passes.gradients.formulas.region import Region, Written, is_formula, restate
from graphfix.passes.gradients.formulas.rounding import within_range
from graphfix.passes.gradients.formulas.tensors import Tensors, call, opened_region, with_rank
from graphfix.passes.gradients.formulas.terms import Atom, Term
from graphfix.passes.gradients.formulas.vanishing import (
    ANGLES,
    DIVIDING,
    POSITIVE,
    SMALL,
    Expansion,
    Factored,
    Plan,
    Vanishing,
    Variable,
    evaluate,
    is_root,
)
from graphfix.passes.gradients.gradient_edits import FORMULAS

_OPS = DIVIDING | {"Square", *ANGLES, *ANGLES.values()}
_FARTHEST = 200  # how many values after a division are searched for the one that has a limit
_SMALL_ANGLE = 0.01  # of 1 - cos

_FAULT = "This formula is 0 / 0, or has the slope 0 * inf, at a point where it has a limit."
_ADVICE = "Near that point, select its Taylor series with tf.where, and keep the division away from 0 with another."


@rule("removable-singularity", on=_OPS, promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def removable_singularity(node: Node, context: Context) -> Outcome | None:
    """Give `sin(t) / t`, Rodrigues' formula, `acos(c)**2` and their kin their limits, from a series near the point."""
    facts = context.facts
    if not _is_singular(facts, node) or not is_formula(facts, node) or not (heads := _heads(facts, node)):
        return None
    if unmark(context, [x for value, _ in heads for x in opened_region(facts, facts[Factored], value).closed_to]):
        return removable_singularity.apply(node, context)
    repaired = False
    for value, plan in heads:
        if value.node.alive and is_formula(facts, value.node):
            region = opened_region(facts, facts[Factored], value)
            restate(context, region, functools.partial(_build, facts, region, plan), _FAULT, _ADVICE)
            repaired = True
    return Repaired(f"{_FAULT} Near that point it is now computed from its series.") if repaired else None


def _is_singular(facts: Facts, node: Node) -> bool:
    if not node.output.dtype.is_floating or is_promised(node):  # type: ignore[union-attr]
        return False
    operand = facts[Ranges](node.inputs[node.op in kinds.DIVISIONS])
    if operand.low == operand.high:
        return False
    if node.op in ANGLES:
        return operand.includes(1)
    if power_of(facts, node) == 2:  # the square of a norm is smooth, and has a second derivative that the norm hides
        is_root_op = skip(node.inputs[0], kinds.RESHAPES | {"Identity"}).op in {"Sqrt", "Pow", *kinds.SELECTS}
        return operand.zero and is_root_op and facts[Factored].term(node.inputs[0]).only is None
    if node.op in ANGLES.values():
        terms = facts[Factored]
        return operand.zero and any(is_root(terms, atom) for atom in terms.term(node.inputs[0]).atoms)
    return operand.zero and (node.op != "Pow" or (power_of(facts, node) or 0) < 0)


def _heads(facts: Facts, node: Node) -> list[tuple[Value, Plan]]:
    """The values after a singular op at which more of it cancels than in their operands, last first."""
    terms = facts[Factored]

    def passes(user: Node) -> bool:
        is_read = user.outputs and (terms.is_opened(user.output) or _cancelling(facts, user))
        return bool(is_read) and not is_promised(user) and is_formula(facts, user)

    later = dict.fromkeys(itertools.islice(descendants([node.output], passes), _FARTHEST))
    gains: dict[Value, Fraction] = {}
    found = []
    for value in postorder(later, lambda value: [x for x in value.node.inputs if x in later]):
        earlier = [x for x in value.node.inputs if x in later]
        term, gains[value] = terms.term(value), max((gains[x] for x in earlier), default=Fraction(0))
        divided = _divided_by(facts, value.node)
        plan = facts[Vanishing].plan(_exponent(terms, term) or term, divided) if terms.is_opened(value) else None
        plan = plan or _cancelling(facts, value.node)
        free = term.free.union(*(atom.free for atom in plan.cancelled)) if plan else None
        keeps_shape = value.shape.rank is None or free == set(long_axes(value))
        if plan is not None and plan.gain > gains[value] and keeps_shape:
            gains[value] = plan.gain
            found.append((value, plan))
    return found[::-1]


def _divided_by(facts: Facts, node: Node) -> list[Atom]:
    """The norms that a product or a quotient divides by, or whose root a square undoes."""
    terms = facts[Factored]
    if power_of(facts, node) == 2:
        return [atom for atom, power in terms.term(node.inputs[0]).factors if power % 1 and power > 0]
    if node.op != "Mul" and node.op not in kinds.DIVISIONS:
        return []
    first, second = map(terms.term, node.inputs)
    return terms.divisors(first) + terms.divisors(second if node.op == "Mul" else second.bare**-1)


def _cancelling(facts: Facts, node: Node) -> Plan | None:
    """For a product or a quotient with a factor on both sides."""
    if node.op != "Mul" and node.op not in kinds.DIVISIONS:
        return None
    first, second = map(facts[Factored].term, node.inputs)
    if not first.coefficient * second.coefficient:
        return None
    return facts[Vanishing].cancel(first, second if node.op == "Mul" else second**-1)


def _exponent(terms: Factored, term: Term) -> Term | None:
    """The log of a power such as `(1 + x) ** (1 / x)`, since that is where the division cancels."""
    spelt = terms.spelt_out(term.only) if term.only and term.only.kind == "Pow" else None
    return spelt.atoms[0].args[0] if spelt else None


def _build(facts: Facts, region: Region, plan: Plan, written: Written) -> tf.Tensor:
    terms, near = facts[Factored], _Near(facts, region, written)
    term = terms.term(region.result)
    parts = [near.smooth(variable, *pair) for variable, pair in plan.smooth.items()]
    new = math.prod(parts[1:], start=parts[0]) if parts else near(plan.rest)
    if parts and (plan.rest.factors or plan.rest.coefficient != 1):
        new *= near(plan.rest)
    if _exponent(terms, term) is not None:
        new = tf.exp(new) * near.number(term.coefficient)
    if near.conditions:
        holds = math.prod(near.conditions[1:], start=near.conditions[0]) > 0
        new = tf.where(holds, new, _Elsewhere(region, written, holds)(term))
    for x in near.rooted:  # the NaN of a negative root was selected, which alone would give it the gradient 0
        new += tf.math.multiply_no_nan(tf.where(x < 0, near.number(math.nan), near.number(0)), x)
    for x in map(near.atom, plan.cancelled):  # its NaN must still show, and its gradient must be 0 and not None
        new *= x - x + 1
    return with_rank(new, region.result.shape.rank)


def _horner(coefficients: Sequence[Fraction | float], x: tf.Tensor) -> tf.Tensor:
    total = tf.constant(float(coefficients[-1]), x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = total * x + float(coefficient) if coefficient else total * x
    return total


def _from_point(x: tf.Tensor, variable: Variable) -> tf.Tensor:
    return x - float(variable.point) if variable.point else x


class _Near(Tensors):
    """Computes the factored form, which is smooth at the singular point."""

    def __init__(self, facts: Facts, region: Region, written: Written) -> None:
        super().__init__(region, written)
        self.facts, self.terms = facts, facts[Factored]
        self.conditions: list[tf.Tensor] = []  # 1 where the factored form holds, and 0 elsewhere
        self.rooted: list[tf.Tensor] = []  # values whose root was squared away, and that may be negative
        self._squares: dict[Atom, tf.Tensor] = {}

    def compute(self, atom: Atom) -> tf.Tensor:
        if atom.kind not in (POSITIVE, SMALL):
            return super().compute(atom)
        x, *floor = map(self, atom.args)
        holds = tf.abs(x) < 1 if atom.kind == SMALL else (x > (tf.abs(floor[0]) if floor else 0)) & (x < math.inf)
        self.conditions.append(tf.cast(holds, self.dtype))
        with tf.name_scope(FINITE if atom.kind == SMALL else NONZERO):
            return tf.where(holds, x, self.number(1))

    def power(self, atom: Atom, power: Fraction) -> tf.Tensor:
        if power % 2 or not (atom.kind in ANGLES or atom.kind == "Sqrt"):
            return super().power(atom, power)
        if atom not in self._squares:
            x = self(atom.args[0])
            self.rooted += [x] if atom.kind == "Sqrt" and self._may_root_a_negative() else []
            self._squares[atom] = (
                tf.where(x < 0, self.number(math.nan), x) if atom.kind == "Sqrt" else self._square(atom, x)
            )
        return math.prod([self._squares[atom]] * int(power / 2 - 1), start=self._squares[atom])

    def _may_root_a_negative(self) -> bool:
        roots = (node for node in self.region.nodes if node.op in ("Sqrt", "Rsqrt", "Pow"))
        return any(self.facts[Ranges](node.inputs[0]).low < 0 for node in roots)

    def _square(self, angle: Atom, cosine: tf.Tensor) -> tf.Tensor:
        """acos(c)**2 is a power series in 1 - c, and so is -acosh(c)**2."""
        nodes = (node for node in self.region.nodes if node.op == angle.kind)
        bounds = [self.facts[Bounds](self.facts[Indexed].term(node.inputs[0])) for node in nodes]
        is_cosine = angle.kind == "Acos" and all(bound.tight_high and bound.high <= 1 for bound in bounds)
        sign = 1 if angle.kind == "Acos" else -1
        gap = 1 - cosine if sign > 0 else cosine - 1
        near = (gap < _SMALL_ANGLE) & (gap >= (-_SMALL_ANGLE if is_cosine else 0))
        count = 8 if self.dtype == tf.float64 else 4
        series = [0.0] + [sign ** (n - 1) * 2 ** (n + 1) / (n * n * math.comb(2 * n, n)) for n in range(1, count + 1)]
        with tf.name_scope(FINITE):
            small = _horner(series, tf.where(near & (gap >= 0), gap, self.number(0)))
            far = tf.where(near, self.number(0 if sign > 0 else 2), cosine)
        if is_cosine and all(bound.tight_low and bound.low >= -1 for bound in bounds):
            return tf.where(near, small, tf.square(within_range(tf.acos, far, [(-1, -1)], 0, _SMALL_ANGLE)))
        with tf.name_scope(FINITE):
            return tf.where(near, small, tf.square(call(angle.kind, far)))

    def smooth(self, variable: Variable, factors: Term, z: Term) -> tf.Tensor:
        """The factors over their power of z: a polynomial near z = 0, and as they were written elsewhere."""
        trial = Expansion(self.terms, factors, variable)
        lost = max(1, trial.pole, abs(trial.series.order))  # the formula loses digits as z**-lost
        degree = (9 if self.dtype == tf.float64 else 3) + 2 * lost
        found = Expansion(self.terms, factors, variable, degree + 6 + 3 * lost)
        kept, tail = found.series.coefficients[: degree + 1], found.series.coefficients[degree + 1 :]
        error = np.finfo(self.dtype.as_numpy_dtype).eps * abs(kept[0])
        radii = [float(error / abs(c)) ** (1 / (degree + 1 + index)) for index, c in enumerate(tail) if c]
        radius = float(min(found.radius, *radii or [1]))
        roots = [is_root(self.terms, atom) for atom in z.atoms]
        is_even = not variable.point and not any(found.series.coefficients[1::2])
        in_square = is_even and (any(roots) if math.isinf(found.radius) else all(roots))  # past a kink it is not even
        x = self(z**2 if in_square else variable.monomial)
        offset = _from_point(x, variable)
        near = x < radius**2 if in_square else tf.abs(offset) < radius
        with tf.name_scope(FINITE):
            series = _horner(kept[::2] if in_square else kept, tf.where(near, offset, self.number(0)))
        with tf.name_scope(NONZERO):
            far = tf.where(near, self.number(radius**2 if in_square else variable.point + radius), x)
            far = tf.sqrt(far) if in_square else far
            whole = self._divide(variable, factors, far, found.series.order)
        return tf.where(near, series, whole)

    def _divide(self, variable: Variable, factors: Term, x: tf.Tensor, order: int) -> tf.Tensor:
        def power(base: tf.Tensor, times: Fraction) -> tf.Tensor:
            whole = math.prod([base] * (int(abs(times)) - 1), start=base)
            return base ** self.number(times) if times % 1 else whole if times > 0 else 1 / whole

        def function(op: str, *args: Any) -> tf.Tensor:
            if op not in ("Add", "Mul"):
                return call(op, *(self.number(arg) if isinstance(arg, Fraction) else arg for arg in args))
            *tensors, number = args
            total = sum(tensors[1:], tensors[0]) if op == "Add" else math.prod(tensors[1:], start=tensors[0])
            return total if number == (op == "Mul") else total + float(number) if op == "Add" else total * float(number)

        sides = []
        for sign in (1, -1):  # one quotient, so that an overflow in its divisor can be repaired as such
            side = factors.part([atom for atom, own in factors.factors if own * sign > 0]) ** sign
            parts = [evaluate(self.terms, side, variable.monomial, x, function, power)] if side.factors else []
            parts += [power(_from_point(x, variable), Fraction(abs(order)))] * (order * sign < 0)
            sides.append(math.prod(parts[1:], start=parts[0]) if parts else None)
        return sides[0] if sides[1] is None else (self.number(1) if sides[0] is None else sides[0]) / sides[1]


class _Elsewhere(Tensors):
    """Computes the formula as it was written. Where that is not wanted, it divides by 1 and raises 1."""

    def __init__(self, region: Region, written: Written, unwanted: tf.Tensor) -> None:
        super().__init__(region, written)
        self.unwanted = unwanted

    def divisor(self, x: tf.Tensor) -> tf.Tensor:
        return tf.where(self.unwanted, self.number(1), x)

    def compute(self, atom: Atom) -> tf.Tensor:
        if atom.kind == "Pow":
            return call(atom.kind, self.divisor(self(atom.args[0])), self(atom.args[1]))
        return super().compute(atom)
