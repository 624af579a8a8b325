"""Decides whether a convention for the origin applies, from the formula around a vector that is all zeros.

`v / norm(v)` has no limit at the origin, so a convention picks its value. `tanh(norm(v)) * v / norm(v)` has one: the
factor `tanh(norm(v))` vanishes with the norm and cancels the jump, so the convention must yield.

Here the *direction* is the quotient `v / norm(v)`, and a value's *degree* is the power to which it grows with v.
"""

import functools
import operator
from collections.abc import Callable, Generator, Iterable, Iterator

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.links import receivers, sources
from graphfix._analysis.provenance import Provenance, is_float
from graphfix._ir.calls import bodies
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import SHAPES
from graphfix._ir.paths import REACH, RanOut, bounded, finds, may_find, walk
from graphfix.passes.gradients.backward.gates import gated, is_block
from graphfix.passes.gradients.masks.selects import is_safe_divisor
from graphfix.passes.gradients.norms.vectors import MEASURING, Vectors
from graphfix.passes.gradients.ranges.ingredients import Ingredients
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges

_MULTIPLYING = kinds.CONTRACTIONS | kinds.DIVISIONS | {"Cross", "DivNoNan", "Mul", "MulNoNan", "Pow", "Xdivy"}
_UNFOLLOWED = SHAPES | kinds.FINITENESS_TESTS
_KEEPING_LENGTH = kinds.COPIES | {"Cast", "Identity", "Neg", "StopGradient"}
_SCALING = kinds.MOVES | {"Cast", "Neg", "Relu"}


class Neighbourhood:
    """The forward formulas around the point where some vectors are all zero."""

    def __init__(self, facts: Facts, vectors: Iterable[Value]) -> None:
        self.facts, self._vectors = facts, list(vectors)
        self._numbers = set(map(facts[Vectors], self._vectors))
        self._degrees = {combines: _Degrees(facts, self, combines) for combines in (False, True)}

    def is_own_norm(self, numerator: Value, norm: Value, exponent: float) -> bool:
        """Whether `numerator / norm ** exponent` is linear in the direction of each vector, as a cosine is.

        A Dice score, `sum(p * t) / (sum(abs(p)) + sum(abs(t)))`, is not: its numerator has degree 2. Nor is
        `v / sqrt(norm(v))`, whose slope at the origin is really infinite.
        """
        form = self.facts[NormForms](norm)
        if form.degree <= 0:
            return False
        degree = self._degrees[form.rooted or exponent < 1](numerator)
        surplus = degree - form.degree * exponent
        if abs(surplus) < 0.001:  # a vector's cosine with itself is 1
            return len(self._numbers) > 1 or not self.facts[NormForms](numerator).bases
        return surplus > 0.999 and len(self._numbers) == 1  # as in `v * v / norm(v)`, whose limit is 0 anyway

    def is_only_measured(self, direction: Value) -> bool:
        """Whether nothing but the length of a direction is used. That has the limit 1, and not the convention's 0."""

        def measures(user: Node, value: Value) -> bool:
            return any(vectors(base) == vectors(value) for base, _ in self.facts[NormForms](user.output).bases)

        def scales(user: Node, index: int) -> bool:
            is_product = user.op == "Mul" and self.facts[Constants](user.inputs[1 - index]) is not None
            passes_on = bool(bodies(user)) or user is user.graph.sink or is_block(user)
            return is_product or user.op in _KEEPING_LENGTH or passes_on

        def has_other_use(value: Value) -> bool:
            uses = [(user, index) for user, index in self._uses(value) if not scales(user, index)]
            is_returned = value.node.graph is self.facts.module.main and value.node.graph.sink in value.users
            return is_returned or any(user.op not in MEASURING or not measures(user, value) for user, _ in uses)

        vectors, copies = self.facts[Vectors], list(bounded(self._after([direction], scales)))
        is_measured = any(user.op in MEASURING and measures(user, x) for x in copies for user, _ in self._uses(x))
        return is_measured and not any(map(has_other_use, copies))

    def cancelling_factor(self, direction: Value, numerator: Value | None = None) -> Value | None:
        """A function of the norm that may vanish with it, and that multiplies the direction or is in its numerator."""
        inside = set(self._factors(numerator)) if numerator is not None else set()
        for factor in self._vanishing:
            products = [user for user, _ in self._uses(factor) if user.op in _MULTIPLYING]
            others = [x for user in products if user.output is not direction for x in user.inputs if x is not factor]
            multiplies = factor in inside or any(self._may_follow(direction, other) for other in others)
            if multiplies and not finds(functools.partial(operator.is_, factor), self._after([direction])):
                return factor
        return None

    def turns(self, angle: Value) -> list[Value]:
        """The sines, cosines and complex exponentials that make a direction of an angle again, beside its radius."""
        if not self._vanishing:
            return []
        later = bounded(self._after([angle], lambda user, index: user.op not in kinds.CONTRACTIONS))
        return [value for value in later if value.op in ("Cos", "Exp", "Sin")]

    def is_handled(self, direction: Value) -> bool:
        """Whether the code picks another value for a small norm, or for a small vector."""
        tests = {*self.of_norm, *self._after(self._vectors, _compares)}

        def is_choice(value: Value) -> bool:
            return value.op in kinds.SELECTS and not is_block(value.node) and value.node.inputs[0] in tests

        return finds(is_choice, self._after([direction]))

    def _may_follow(self, direction: Value, value: Value) -> bool:
        """Whether the value may be computed from the direction. A search from either end can rule that out."""
        behind = walk([value], lambda x: sources(self.facts, x) or x.node.inputs)
        return may_find(lambda x: x is direction, behind) and may_find(lambda x: x is value, self._after([direction]))

    @functools.cached_property
    def _vanishing(self) -> list[Value]:
        """The functions of the norm that may be 0 at the origin, and so may cancel the jump of a direction."""
        return [value for value in self.of_norm if is_float(value) and self._may_cancel(value)]

    def _may_cancel(self, factor: Value) -> bool:
        """A factor that vanishes faster than the norm, as the squared norm does, leaves value and gradient 0."""
        return self.facts[Ranges](factor).zero and self.facts[NormForms](factor).degree < 1.001

    @functools.cached_property
    def of_norm(self) -> dict[Value, None]:
        """The norms of the vectors, and what is computed from them before it is inverted or mixed."""
        ranges = self.facts[Ranges]

        def passes(user: Node, index: int) -> bool:
            if user.op in kinds.CONTRACTIONS | kinds.CONVOLUTIONS or (
                user.outputs and is_safe_divisor(self.facts, user.output)
            ):
                return False
            if user.op in kinds.DIVISIONS and index == 1:  # v / (norm + epsilon) is no function of the norm alone
                return not ranges(user.inputs[1]).zero and not self.is_vector(user.inputs[0])
            inverts = user.op in kinds.RECIPROCALS | {"Rsqrt"} or (user.op == "Pow" and ranges(user.inputs[1]).high < 0)
            if inverts and ranges(user.inputs[0]).zero:
                return False
            return not any(self._is_direction(operand) for operand in user.inputs)

        measures = self.facts[Vectors].measures
        starts = [value for number in self._numbers for value in measures[number]]
        return dict.fromkeys(bounded(self._after(starts, passes)))

    def _is_direction(self, value: Value) -> bool:
        return value.op in kinds.DIVISIONS and self.is_vector(value.node.inputs[0])

    def _uses(self, value: Value) -> list[tuple[Node, int]]:
        """The forward ops that compute with the value's elements."""
        is_backward = self.facts[Provenance].is_backward
        return [(user, index) for user, index in value.uses if user.op not in _UNFOLLOWED and not is_backward(user)]

    def _after(
        self, values: Iterable[Value], passes: Callable[[Node, int], bool] = lambda user, index: True
    ) -> Iterator[Value]:
        """The values, and all that is computed from them through the uses that `passes` accepts."""
        return walk(values, lambda x: (y for use in self._uses(x) if passes(*use) for y in receivers(self.facts, *use)))

    def _factors(self, numerator: Value) -> list[Value]:
        """What multiplies the vectors in a numerator."""
        degree = self._degrees[True]

        def parts(value: Value) -> list[Value]:
            has_vector = not self.is_vector(value) and degree(value)
            return list(filter(is_float, sources(self.facts, value) or value.node.inputs)) if has_vector else []

        return [x for x in bounded(walk([numerator], parts)) if not degree(x)]

    def is_vector(self, value: Value) -> bool:
        """Whether it is one of the vectors, or the tensor whose components they all are."""
        vectors = self.facts[Vectors]
        wholes = {vectors(x.node.inputs[0]) if x.op in kinds.PICKS else None for x in self._vectors}
        return vectors(value) in self._numbers or (len(self._numbers) > 1 and wholes == {vectors(value)})

    def may_be_in(self, value: Value) -> bool:
        """False if the value lacks one of the inputs of each vector."""
        ingredients = self.facts[Ingredients]
        return any(not ingredients(vector) & ~ingredients(value) for vector in self._vectors)


class _Degrees(Analysis[int]):
    """The power to which a value grows with some vectors. Only with `combines` may it add their elements up."""

    unknown = 0

    def __init__(self, facts: Facts, around: Neighbourhood, combines: bool) -> None:
        super().__init__(facts)
        self.around, self.combines = around, combines

    def transfer(self, value: Value) -> Generator[Value, int, int]:
        node = (value := self.facts.root(value)).node
        if not is_float(value) or not self.around.may_be_in(value):
            return 0
        if value.op != "SquaredDifference" and self.around.is_vector(value):
            return 1
        if len(self._known) > REACH:
            raise RanOut
        operands = [x for x in gated(value) or node.inputs if is_float(x)]
        if node.op in kinds.DIVISIONS:
            divisor = node.inputs[1]
            return 0 if divisor in self.around.of_norm and self.facts[Ranges](divisor).zero else (yield operands[0])
        if node.op in _SCALING or gated(value) or (self.combines and node.op in kinds.SUMS):
            return (yield operands[0]) if operands else 0  # a mask that is cast to float has no float input
        multiplies = node.op == "Mul" or (self.combines and node.op in kinds.CONTRACTIONS)
        if not multiplies and not (self.combines and node.op in kinds.ADDS | kinds.JOINS | {"AddN", "Sub"}):
            return 0
        degrees = []
        for operand in operands:
            degrees.append((yield operand))
        return sum(degrees) if multiplies else min(degrees)


def _compares(user: Node, index: int) -> bool:
    """Whether the op is a comparison, or combines comparisons."""
    return bool(user.outputs) and user.output.dtype is not None and user.output.dtype.is_bool
