"""How a value that is 0 in floats may be another number in the reals, and which operands tell the two apart."""

import enum
from collections.abc import Generator
from dataclasses import dataclass

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.links import sources
from graphfix._analysis.provenance import is_float
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import IDENTITIES, skip
from graphfix._ir.paths import ancestors, may_find
from graphfix.passes.gradients.backward.gates import gated
from graphfix.passes.gradients.ranges.ingredients import Ingredients
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges, is_steep

_POWERS = kinds.DIVISIONS | kinds.RECIPROCALS | kinds.MAGNITUDES | kinds.ROOTS | {"Rsqrt", "Square"}
_TOTALS = kinds.ADDS | kinds.SUMS | kinds.SEGMENT_SUMS | kinds.EXTREMES | kinds.WINDOWS | kinds.CLAMPS | {"AddN"}
_PASSING = IDENTITIES | {"CheckNumerics", "EnsureShape", "IdentityN"}
_MATRIX_PRODUCTS = kinds.CONTRACTIONS | kinds.CONVOLUTIONS
_ASYMPTOTIC = kinds.UNDERFLOWING | (kinds.LEVELLING_OFF & kinds.S_SHAPED)
_ALGEBRAIC = _POWERS | _PASSING | kinds.ADDS | kinds.MOVES | {"Mul", "Neg", "Sub"}


class Nonzero(enum.Enum):
    """Where a value is not 0 in the reals."""

    AS_COMPUTED = enum.auto()  # where the float is not 0
    AS_OPERAND = enum.auto()  # where its one operand is not 0
    AS_BOTH = enum.auto()  # where neither factor is 0
    AS_ANY = enum.auto()  # where the op gives no 0 for 1 in place of each nonzero element: none can cancel another
    AS_GUARDED = enum.auto()  # as the branch that it picks, or where the norm that it tests for 0 only underflowed
    AS_EXPONENTIAL = enum.auto()  # wherever its argument is finite
    ANYWHERE = enum.auto()  # no zero of it is known to be real, as `1 - sigmoid(x)` only rounds to 0
    AS_SIGNED = enum.auto()  # where the float is not 0, or one of its terms underflowed
    AS_ELSEWHERE = enum.auto()  # as the value of another function that it is a copy of


@dataclass(frozen=True)
class Underflow:
    nonzero: Nonzero = Nonzero.AS_COMPUTED
    operands: tuple[Value, ...] = ()
    exponential: bool = False  # an exponential stands behind it, which underflows for inputs of ordinary size
    mixed: bool = False  # that exponential has been through a matrix product; it is not followed through a second
    steep: bool = False  # a root that is no norm stands behind it, so its slope may be infinite where it is 0
    premature: bool = False  # it may round to 0 though a float could hold it, as a norm and `log(1 + x)` may

    def __bool__(self) -> bool:
        return self.nonzero != Nonzero.AS_COMPUTED


class Underflows(Analysis[Underflow]):
    """Terms of either sign that add up to 0 make a real zero, as the difference of two equal vectors does."""

    unknown = Underflow()

    def transfer(self, value: Value) -> Generator[Value, Underflow, Underflow]:
        if not is_float(value):
            return Underflow()
        if value.op in kinds.UNDERFLOWING:
            return Underflow(Nonzero.AS_EXPONENTIAL, exponential=True)
        if value.op == "MatrixDeterminant":  # its operand does not show whether it is singular, or only small
            return Underflow(Nonzero.ANYWHERE)
        if self._only_nears_zero(value):
            return Underflow(Nonzero.ANYWHERE, exponential=True)
        nonzero, operands, rounds = self._rule(value)
        parts = []
        for operand in operands:
            parts.append((yield operand))
        behind = [(operand, part) for operand, part in zip(operands, parts) if part.exponential]
        is_product = value.op in _MATRIX_PRODUCTS
        if nonzero == Nonzero.AS_SIGNED:
            if is_product:
                behind = [(x, part) for x, part in behind if not part.mixed]
            followed = [x for x, part in zip(operands, parts) if part.premature and not is_product]
            operands = list(dict.fromkeys([operand for operand, _ in behind] + followed))
            if not operands and not rounds:
                return Underflow()
        elif not rounds and not any(parts):
            return Underflow()
        is_activation = nonzero == Nonzero.AS_BOTH and self._gates_itself(value)
        mixed = is_product or is_activation or all(part.mixed for _, part in behind)
        steep = nonzero != Nonzero.AS_SIGNED and (is_bare_root(self.facts, value) or any(part.steep for part in parts))
        passes_on = not is_product and any(part.premature for part in parts)
        premature = passes_on or self._is_norm(value) or self._added_to_one(value.node) is not None
        return Underflow(nonzero, tuple(operands), bool(behind), mixed, steep, premature)

    def _is_norm(self, value: Value) -> bool:
        form = self.facts[NormForms](value)
        return form.rooted and bool(form.bases)

    def _added_to_one(self, node: Node) -> Value | None:
        """The `x` of `log(1 + x)` or `log(1 - x)`."""
        if node.op != "Log" or (total := node.inputs[0].node).op not in kinds.ADDS | {"Sub"}:
            return None
        ranges = self.facts[Ranges]
        others = [x for x in total.inputs if not ranges(x).low == ranges(x).high == 1]
        return others[0] if len(others) == 1 and (total.op != "Sub" or others[0] is total.inputs[1]) else None

    def _only_nears_zero(self, value: Value) -> bool:
        """Whether 0 is an end of the range of a difference or a log, which a function behind it may only approach."""
        ranges, node = self.facts[Ranges], value.node
        if node.op not in kinds.ADDS | {"Sub", "Log"} or 0 not in (ranges(value).low, ranges(value).high):
            return False
        if node.op in kinds.ADDS and all(ranges(x).low >= 0 for x in node.inputs):
            return False  # its terms tell
        behind = ancestors(node.inputs, lambda earlier: earlier.op in _ALGEBRAIC)
        return may_find(lambda x: x.op in _ASYMPTOTIC, behind)

    def _tested_norm(self, select: Node) -> Value | None:
        """The `s` of `where(s == 0, 0, sqrt(s))`, as tf.norm is written."""
        test = skip(select.inputs[0], ["Identity", "LogicalNot"]).node
        tested = [x for x in test.inputs if self.facts[NormForms](x).bases] if test.op in kinds.COMPARISONS else []
        lines_up = select.op == "SelectV2" or select.inputs[0].shape.rank == select.output.shape.rank
        return tested[0] if tested and lines_up else None

    def _gates_itself(self, product: Value) -> bool:
        """Whether it is like `x * sigmoid(x)`. To follow those would repeat a matrix product in most networks."""
        return self.facts[Ranges](product).low < 0 and self.facts[Ingredients].are_related(*product.node.inputs)

    def _rule(self, value: Value) -> tuple[Nonzero, list[Value], bool]:
        """How the op's zeros follow from which operands, and whether the op itself may round a number to 0."""
        node, op, forms = value.node, value.op, self.facts[NormForms]
        floats = [operand for operand in node.inputs if is_float(operand)]
        if copied := gated(value) or sources(self.facts, value):
            is_local = op in _PASSING or bool(gated(value))
            return (Nonzero.AS_OPERAND if is_local else Nonzero.AS_ELSEWHERE), copied, False
        if op in kinds.PRODUCTS:
            return Nonzero.AS_BOTH, floats, True
        if op in _POWERS or (op == "Real" and forms(value).bases):
            return Nonzero.AS_OPERAND, floats[:1], True
        if (small := self._added_to_one(node)) is not None:
            return Nonzero.AS_OPERAND, [small], True
        if op in kinds.LINEAR_AT_ZERO or op == "Cast":
            return Nonzero.AS_OPERAND, floats, any(x.dtype != value.dtype for x in floats)
        if op in kinds.LONG_PRODUCTS | kinds.NORMS:
            return Nonzero.AS_ANY, floats, True
        if op in kinds.SELECTS and (norm := self._tested_norm(node)) is not None:
            return Nonzero.AS_GUARDED, [*floats, norm], False
        if op in kinds.MOVES | kinds.JOINS | kinds.SELECTS:
            return Nonzero.AS_ANY, floats, False
        if op in _MATRIX_PRODUCTS and (forms(value).flat or forms.is_gram(value)):
            return Nonzero.AS_ANY, floats, True
        if op in _TOTALS and (forms(value).flat or all(self.facts[Ranges](x).low >= 0 for x in floats)):
            return Nonzero.AS_ANY, floats, False
        if op in _TOTALS | _MATRIX_PRODUCTS | {"Sub", "SquaredDifference"}:
            return Nonzero.AS_SIGNED, floats, op == "SquaredDifference" or bool(saturating_arguments(node))
        return Nonzero.AS_COMPUTED, [], False


def is_bare_root(facts: Facts, value: Value) -> bool:
    return is_steep(facts[Ranges], value.node) and not facts[NormForms](value.node.inputs[0]).flat


def saturating_arguments(node: Node) -> list[Value]:
    """The `a` and `b` of a difference like `sigmoid(a) - sigmoid(b)`, which is really 0 only where they are equal."""
    if node.op not in ("Sub", "SquaredDifference"):
        return []
    first, second = (skip(x, IDENTITIES).node for x in node.inputs)
    return [first.inputs[0], second.inputs[0]] if first.op == second.op and first.op in kinds.S_SHAPED else []
