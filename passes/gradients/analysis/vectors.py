"""Decides where the conventions for the origin apply: what is a vector over its own norm, and what has a limit.

`v / norm(v)` has no limit at the origin, so a convention picks its value. `tanh(norm(v)) * v / norm(v)` has one, as
the factor that vanishes with the norm cancels the jump, so the convention must yield.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.links import receivers, sources
from graphfix._analysis.provenance import Provenance, is_float
from graphfix._ir.calls import bodies
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import SHAPES
from graphfix._ir.paths import REACH, RanOut, bounded, finds, may_find, walk
from graphfix.passes.gradients.analysis.gates import gated, is_block
from graphfix.passes.gradients.analysis.ingredients import Ingredients
from graphfix.passes.gradients.analysis.masks import is_safe_divisor
from graphfix.passes.gradients.analysis.norms import Forms
from graphfix.passes.gradients.analysis.ranges import Ranges

_SPELLINGS = {"SquaredDifference": "Sub", "Add": "AddV2"}
# A mask's shield may compute a vector again for one of its norms and not for another, so any formula is compared.
_COMPARED = kinds.ADDS | kinds.SUMS | kinds.PICKS | kinds.CURVED | kinds.CLAMPS | kinds.SELECTS
_COMPARED |= {"Mul", "Neg", "Sub", "SquaredDifference", "ReadVariableOp"}
_MEASURING = kinds.CONTRACTIONS | {"Abs", "ComplexAbs", "EuclideanNorm", "L2Loss", "Mul", "Pow", "Square"}
_MEASURING |= {"SquaredDifference"}
_MULTIPLYING = kinds.CONTRACTIONS | kinds.DIVISIONS | {"Cross", "DivNoNan", "Mul", "MulNoNan", "Pow", "Xdivy"}
_UNFOLLOWED = SHAPES | kinds.FINITENESS_TESTS
_KEEPING_LENGTH = kinds.COPIES | {"Cast", "Identity", "Neg"}
_SCALING = kinds.MOVES | {"Cast", "Neg", "Relu"}


class Vectors(Analysis[int]):
    """A number that two values share if they hold the same elements, whatever their layout or type."""

    unknown = -1

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._numbers: dict[Hashable, int] = {}

    def transfer(self, value: Value) -> Generator[Value, int, int]:
        node, copied = value.node, sources(self.facts, value) or gated(value)
        if len(copied) == 1 or node.op == "Cast" or node.op in kinds.COPIES or kinds.is_reshape(node):
            return (yield (copied or node.inputs)[0])
        key: Hashable = value
        if (known := self.facts[Constants](value)) is not None:
            key = tuple(known.ravel().tolist())
        elif node.op in _COMPARED:
            operands = []
            for operand in node.inputs:
                operands.append((yield operand))
            masks = [node.attr(name) for name in sorted(node.attrs) if name.endswith("_mask")]
            key = _SPELLINGS.get(node.op, node.op), *operands, *masks
        return self._numbers.setdefault(key, len(self._numbers))

    @functools.cached_property
    def measures(self) -> dict[int, list[Value]]:
        """The squares, absolute values and inner products of each vector, from which its norms start."""
        found, forms, provenance = defaultdict(list), self.facts[Forms], self.facts[Provenance]
        for graph in self.facts.module.graphs():
            for node in graph.nodes.values():
                if node.op in _MEASURING and not provenance.is_backward(node):
                    for base, _ in forms(node.output).bases:
                        found[self(base)].append(node.output)
        return found


class Origin:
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
        form = self.facts[Forms](norm)
        if form.degree <= 0:
            return False
        degree = self._degrees[form.rooted or exponent < 1](numerator)
        surplus = degree - form.degree * exponent
        if abs(surplus) < 0.001:  # a vector's cosine with itself is 1
            return len(self._numbers) > 1 or not self.facts[Forms](numerator).bases
        return surplus > 0.999 and len(self._numbers) == 1

    def is_only_measured(self, direction: Value) -> bool:
        """Whether nothing but the length of a direction is used. That has the limit 1, and not the convention's 0."""

        def measures(user: Node, value: Value) -> bool:
            return any(vectors(base) == vectors(value) for base, _ in self.facts[Forms](user.output).bases)

        def scales(user: Node, index: int) -> bool:
            is_product = user.op == "Mul" and self.facts[Constants](user.inputs[1 - index]) is not None
            return is_product or user.op in _KEEPING_LENGTH or bool(bodies(user)) or user is user.graph.sink

        def has_other_use(value: Value) -> bool:
            uses = [(user, index) for user, index in self._uses(value) if not scales(user, index)]
            is_returned = value.node.graph is self.facts.module.main and value.node.graph.sink in value.users
            return is_returned or any(user.op not in _MEASURING or not measures(user, value) for user, _ in uses)

        vectors, copies = self.facts[Vectors], list(bounded(self._after([direction], scales)))
        is_measured = any(user.op in _MEASURING and measures(user, x) for x in copies for user, _ in self._uses(x))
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
        return [value for value in self.of_norm if is_float(value) and self._may_cancel(value)]

    def _may_cancel(self, factor: Value) -> bool:
        """A factor that vanishes faster than the norm, as the squared norm does, leaves value and gradient 0."""
        return self.facts[Ranges](factor).zero and self.facts[Forms](factor).degree < 1.001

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
        is_backward = self.facts[Provenance].is_backward
        return [(user, index) for user, index in value.uses if user.op not in _UNFOLLOWED and not is_backward(user)]

    def _after(
        self, values: Iterable[Value], passes: Callable[[Node, int], bool] = lambda user, index: True
    ) -> Iterator[Value]:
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

    def __init__(self, facts: Facts, origin: Origin, combines: bool) -> None:
        super().__init__(facts)
        self.origin, self.combines = origin, combines

    def transfer(self, value: Value) -> Generator[Value, int, int]:
        node = (value := self.facts.root(value)).node
        if not is_float(value) or not self.origin.may_be_in(value):
            return 0
        if value.op != "SquaredDifference" and self.origin.is_vector(value):
            return 1
        if len(self._known) > REACH:
            raise RanOut
        operands = [x for x in gated(value) or node.inputs if is_float(x)]
        if node.op in kinds.DIVISIONS:
            divisor = node.inputs[1]
            return 0 if divisor in self.origin.of_norm and self.facts[Ranges](divisor).zero else (yield operands[0])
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
