"""Finds the sums of squares that can overflow on the way to a value.

Beyond 1e19, a float32 vector has an infinite norm, and is 0 once normalised. The value that follows is wrong, and
shows no sign of it. So a repair must not take such a value for a real zero, or hide the NaN that it leads to.
"""

import functools
import operator
from collections.abc import Generator, Iterable

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.links import sources
from graphfix._analysis.provenance import Provenance
from graphfix._ir.calls import bodies
from graphfix._ir.edit import LASTING
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.ops import SHAPES, WHILES
from graphfix._ir.paths import may_find, walk
from graphfix.passes.gradients.backward.promises import is_restated
from graphfix.passes.gradients.backward.shortcut import is_shortcut
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges

FROM_CALLER = 1  # the bit that stands for whatever lies behind the arguments of a function
_MARK = f"{LASTING}unspoilt"
_KEEP_INFINITY = kinds.LINEAR | kinds.MOVES | kinds.SUMS | kinds.CLAMPS | kinds.WINDOWS | kinds.SELECTS
_KEEP_INFINITY |= {"Abs", "Cast", "Mul"}


def or_overflowed(test: tf.Tensor) -> tf.Tensor:
    """Marks a test that is true where a repair keeps off. `after-overflow` makes it true after an overflow too."""
    return tf.identity(test, name=_MARK)


def is_marked_test(node: Node) -> bool:
    return node.op == "Identity" and _MARK in node.name


class Squares(Analysis[int]):
    """A bit for each op behind a value, in its own function, that can hide an overflow or whose functions can."""

    unknown = 0

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._bits: dict[Node, int] = {}

    def transfer(self, value: Value) -> Generator[Value, int, int]:
        node, found = value.node, 0
        if value.index:
            return (yield node.outputs[0])
        if node.op == ARG or node.op in SHAPES:
            return FROM_CALLER if node.op == ARG else 0
        for operand in node.inputs[1:2] if is_shortcut(node) else node.inputs:  # the other side is seldom computed
            found |= yield operand
        hides = self.overflowing(node) is not None
        for result in (result for body in bodies(node) for result in body.results):
            hides |= (yield result) > FROM_CALLER
        return found | self._bits.setdefault(node, 2 << len(self._bits)) if hides else found

    def of_all(self, values: Iterable[Value]) -> int:
        return functools.reduce(operator.or_, map(self, values), 0)

    def nodes(self, bits: int) -> list[Node]:
        return [node for node, bit in self._bits.items() if bit & bits]

    def hides_any(self, node: Node) -> bool:
        return bool(self.of_all(node.outputs[:1]) & self._bits.get(node, 0))

    def lie_behind(self, *values: Value) -> bool:
        """Whether there is such an op behind the values of one function, there or in its callers."""
        if (bits := self.of_all(values)) != FROM_CALLER:
            return bool(bits)
        sites = self.facts.sites.enclosing(values[0].node.graph)
        return any(self.of_all(x.inputs) > FROM_CALLER or (x.op in WHILES and self.hides_any(x)) for x in sites)

    def overflowing(self, node: Node) -> Value | None:
        """The value whose infinity shows that the op's result is wrong: the squares under a root or a division."""
        if node.op == "EuclideanNorm" or (node.op.startswith("FusedBatchNorm") and node.attr("is_training", True)):
            found = node.outputs[0 if node.op == "EuclideanNorm" else 2]
        elif (operand := self._shrunk(node)) is not None and self._holds_squares(operand):
            *_, found = walk([operand], self._under_guard)
        else:
            return None
        is_real = found.dtype is not None and found.dtype.is_floating
        return found if is_real and not is_restated(node) and not self.facts[Provenance].is_backward(node) else None

    def _shrunk(self, node: Node) -> Value | None:
        if node.op in kinds.DIVISIONS or node.op == "DivNoNan":
            return node.inputs[1]
        if node.op == "Pow":
            return node.inputs[0] if self.facts[Ranges](node.inputs[1]).low < 1 else None
        return node.inputs[0] if node.op in kinds.RECIPROCALS or node.op in ("Sqrt", "Rsqrt") else None

    def _under_guard(self, value: Value) -> list[Value]:
        """A guard may select infinity on purpose, as `unit-vector` does for the divisor at the origin."""
        branches = value.node.inputs[1:] if value.op in kinds.SELECTS else []
        computed = [x for x in branches if not self.facts[NormForms].is_fixed(x) and not is_restated(x.node)]
        return computed if len(computed) == 1 else []

    def _holds_squares(self, total: Value) -> bool:
        forms = self.facts[NormForms]

        def is_square(value: Value) -> bool:
            return forms(value).degree > 1 or any(degree > 1 for _, degree in forms(value).bases)

        def terms(value: Value) -> list[Value]:
            found = value.node.inputs if value.op in _KEEP_INFINITY else sources(self.facts, value)
            return [x for x in found if not forms.is_fixed(x) and not is_restated(x.node)]

        return may_find(is_square, walk([total], terms))
