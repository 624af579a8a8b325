"""Decides where the conventions for the origin apply: what is a vector over its own norm, and what has a limit.

`v / norm(v)` has no limit at the origin, so a convention picks its value. `tanh(norm(v)) * v / norm(v)` has one, as
the factor that vanishes with the norm cancels the jump, so the convention must yield.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Iterable
from itertools import islice

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.links import receivers, sources
from graphfix._analysis.provenance import Provenance, is_float
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import SHAPES
from graphfix._ir.paths import walk
from graphfix.passes.gradients.analysis.gates import gated, is_block
from graphfix.passes.gradients.analysis.norms import Forms
from graphfix.passes.gradients.analysis.ranges import Ranges

_FARTHEST = 200  # how many values after a norm or a direction are looked at
_DEEPEST = 12  # how many ops of a numerator are taken apart
_SPELLINGS = {"SquaredDifference": "Sub", "Add": "AddV2"}
# A mask's shield may compute a vector again for one of its norms and not for another, so any formula is compared.
_COMPARED = kinds.ADDS | kinds.SUMS | kinds.PICKS | kinds.CURVED | kinds.CLAMPS | kinds.SELECTS
_COMPARED |= {"Mul", "Neg", "Sub", "SquaredDifference", "ReadVariableOp"}
_MEASURING = kinds.CONTRACTIONS | {"Abs", "ComplexAbs", "EuclideanNorm", "L2Loss", "Mul", "Pow", "Square"}
_MEASURING |= {"SquaredDifference"}
_MULTIPLYING = kinds.CONTRACTIONS | kinds.DIVISIONS | {"Cross", "DivNoNan", "Mul", "MulNoNan", "Pow", "Xdivy"}
_UNFOLLOWED = SHAPES | kinds.FINITENESS_TESTS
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

    def is_own_norm(self, numerator: Value, norm: Value, exponent: float) -> bool:
        """Whether `numerator / norm ** exponent` is linear in the direction of each vector, as a cosine is.

        A Dice score, `sum(p * t) / (sum(abs(p)) + sum(abs(t)))`, is not: its numerator has degree 2. Nor is
        `v / sqrt(norm(v))`, whose slope at the origin is really infinite.
        """
        form = self.facts[Forms](norm)
        degree = self._degree(numerator, form.rooted or exponent < 1, _DEEPEST)
        surplus = degree - form.degree * exponent
        return form.degree > 0 and (abs(surplus) < 0.001 or (surplus > 0.999 and len(self._numbers) == 1))

    def cancelling_factor(self, direction: Value, numerator: Value | None = None) -> Value | None:
        """A function of the norm that may vanish with it, and that multiplies the direction or is in its numerator."""
        inside = self._factors(numerator) if numerator is not None else []
        later = self._after([direction], lambda user, index: True)
        outside = (
            x for value in later if value.op in _MULTIPLYING and value is not direction for x in value.node.inputs
        )
        factors = (x for x in (*inside, *outside) if x in self._of_norm and x not in later)
        return next((factor for factor in factors if self._may_cancel(factor)), None)

    def turns(self, angle: Value) -> list[Value]:
        """The sines, cosines and complex exponentials that make a direction of an angle again."""
        later = self._after([angle], lambda user, index: user.op not in kinds.CONTRACTIONS)
        return [value for value in later if value.op in ("Cos", "Exp", "Sin")]

    def is_handled(self, direction: Value) -> bool:
        """Whether the code picks another value for a small norm, or for a small vector."""
        tests = self._of_norm | {x for vector in self._vectors for x in self._after([vector], _compares)}
        later = self._after([direction], lambda user, index: True)
        selects = (value.node for value in later if value.op in kinds.SELECTS and not is_block(value.node))
        return any(select.inputs[0] in tests for select in selects)

    def _may_cancel(self, factor: Value) -> bool:
        """A factor that vanishes faster than the norm, as the squared norm does, leaves value and gradient 0."""
        return self.facts[Ranges](factor).zero and self.facts[Forms](factor).degree < 1.001

    @functools.cached_property
    def _of_norm(self) -> set[Value]:
        """The norms of the vectors, and what is computed from them before it is divided by them or mixed."""

        def passes(user: Node, index: int) -> bool:
            divides = user.op in kinds.DIVISIONS and index == 1 and self.facts[Ranges](user.inputs[1]).zero
            return not divides and user.op not in kinds.CONTRACTIONS and user.op not in kinds.CONVOLUTIONS

        measures = self.facts[Vectors].measures
        return set(self._after((value for number in self._numbers for value in measures[number]), passes))

    def _after(self, values: Iterable[Value], passes: Callable[[Node, int], bool]) -> dict[Value, None]:
        def later(value: Value) -> list[Value]:
            uses = [use for use in value.uses if use[0].op not in _UNFOLLOWED and passes(*use)]
            forward = [use for use in uses if not self.facts[Provenance].is_backward(use[0])]
            return [result for use in forward for result in receivers(self.facts, *use)]

        return dict.fromkeys(islice(walk(values, later), _FARTHEST))

    def _factors(self, numerator: Value) -> list[Value]:
        """What multiplies the vectors in a numerator."""

        def parts(value: Value) -> list[Value]:
            has_vector = not self._is_vector(value) and self._degree(value, True, _DEEPEST)
            return list(filter(is_float, sources(self.facts, value) or value.node.inputs)) if has_vector else []

        return [x for x in islice(walk([numerator], parts), _FARTHEST) if not self._degree(x, True, _DEEPEST)]

    def _is_vector(self, value: Value) -> bool:
        """Whether it is one of the vectors, or the tensor whose components they all are."""
        vectors = self.facts[Vectors]
        wholes = {vectors(x.node.inputs[0]) if x.op in kinds.PICKS else None for x in self._vectors}
        return vectors(value) in self._numbers or (len(self._numbers) > 1 and wholes == {vectors(value)})

    def _degree(self, value: Value, combines: bool, depth: int) -> int:
        """The power to which the value grows with the vectors. Only with `combines` may it add their elements up."""
        node = (value := self.facts.root(value)).node
        if not is_float(value) or not depth:
            return 0
        if value.op != "SquaredDifference" and self._is_vector(value):
            return 1
        degrees = (self._degree(x, combines, depth - 1) for x in gated(value) or node.inputs if is_float(x))
        if node.op == "Mul" or (combines and node.op in kinds.CONTRACTIONS):
            return sum(degrees)
        if node.op in kinds.DIVISIONS:
            return 0 if node.inputs[1] in self._of_norm and self.facts[Ranges](node.inputs[1]).zero else next(degrees)
        if node.op in _SCALING or gated(value) or (combines and node.op in kinds.SUMS):
            return next(degrees, 0)  # a mask that is cast to float has no float input
        return min(degrees) if combines and node.op in kinds.ADDS | kinds.JOINS | {"AddN", "Sub"} else 0


def _compares(user: Node, index: int) -> bool:
    """Whether the op is a comparison, or combines comparisons."""
    return bool(user.outputs) and user.output.dtype is not None and user.output.dtype.is_bool
