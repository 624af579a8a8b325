"""Values that are flat wherever they are zero, as a sum of squares is. The root of such a value is a norm."""

import enum
from collections.abc import Generator
from dataclasses import dataclass, replace

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.axes import einsum_terms
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.equality import same
from graphfix._analysis.links import sources
from graphfix._analysis.provenance import is_float
from graphfix._analysis.slicing import is_reshape
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import REACH
from graphfix.passes.gradients.backward.gates import comparison_in, gated
from graphfix.passes.gradients.backward.promises import is_promised
from graphfix.passes.gradients.ranges.ingredients import Ingredients
from graphfix.passes.gradients.ranges.ranges import Ranges

_GROUPED = 8  # how many ops of a product are regrouped to pair its factors; what lies behind them is one factor
_KEEP_FORM = kinds.MOVES | kinds.SUMS | kinds.SEGMENT_SUMS | {"Cast", "Max", "Relu"}
_KEEP_FIXED = kinds.MOVES | kinds.SUMS | {"Cast", "Identity"}


class Flatness(enum.IntEnum):
    NO = 0
    WEIGHTED = 1  # flat in the squared values; a weight that is itself differentiated may not be
    YES = 2


@dataclass(frozen=True)
class NormForm:
    flat: Flatness = Flatness.NO
    bases: tuple[tuple[Value, float], ...] = ()  # what it measures, each with the power to which it grows with it
    degree: float = 0  # the power to which it grows with all of them together; 0 if other terms are added to them
    rooted: bool = False  # a root was taken, as in the Euclidean norm

    def power(self, exponent: float) -> "NormForm":
        bases = tuple((base, degree * exponent) for base, degree in self.bases)
        return NormForm(self.flat, bases, self.degree * exponent, self.rooted or exponent < 1)


def _measure(base: Value, degree: float) -> NormForm:
    return NormForm(Flatness.YES, ((base, degree),), degree)


def _bases_of(forms: list[NormForm]) -> tuple[tuple[Value, float], ...]:
    """All of them. A value that measures too many to list is not known to measure any, and so is no vector's norm."""
    bases = tuple(dict.fromkeys(base for form in forms for base in form.bases))
    return bases if len(bases) <= REACH else ()


class _Fixed(Analysis[bool]):
    unknown = False

    def transfer(self, value: Value) -> Generator[Value, bool, bool]:
        if value.op in kinds.BARRIERS or not is_float(value) or self.facts[Constants](value) is not None:
            return True
        return value.op in _KEEP_FIXED and (yield value.node.inputs[0])


class NormForms(Analysis[NormForm]):
    unknown = NormForm()

    def transfer(self, value: Value) -> Generator[Value, NormForm, NormForm]:
        node, op = value.node, value.op
        if self.is_fixed(value):
            return NormForm(Flatness.YES)
        if copied := sources(self.facts, value) or gated(value):
            return (yield from self._all(copied))
        if op in ("Abs", "ComplexAbs", "EuclideanNorm"):
            return replace(_measure(node.inputs[0], 1), rooted=op == "EuclideanNorm")
        if op in ("Square", "L2Loss", "SquaredDifference"):
            return _measure(value if op == "SquaredDifference" else node.inputs[0], 2)
        if op == "Real" and (number := self._times_its_conjugate(node.inputs[0])):
            return _measure(number, 2)
        if op in kinds.UNDERFLOWING:  # zero only by underflow
            return NormForm(Flatness.YES)
        if op in kinds.ROOTS:
            return (yield from self._power(node))
        if (op in kinds.DIAGONALS and (gram := self._gram(node.inputs[0], diagonal=True))) or (
            gram := self._gram(value)
        ):
            return gram
        if op in ("Min", "Minimum"):  # it can be 0 where the vector is not, so it measures nothing
            return NormForm((yield from self._all([x for x in node.inputs if is_float(x)])).flat)
        if op in _KEEP_FORM:
            return (yield node.inputs[0])
        if op in kinds.WINDOWS or (op in kinds.CONTRACTIONS | kinds.CONVOLUTIONS and self._is_filter(node.inputs[-1])):
            return NormForm((yield node.inputs[0]).flat)
        if op in kinds.ADDS | kinds.JOINS or op in ("AddN", "Maximum"):
            terms = [operand for operand in node.inputs if is_float(operand)]
            form = yield from self._all(terms)
            padded = any(self.is_fixed(term) and abs(self.facts[Ranges](term)).high > 0 for term in terms)
            return replace(form, degree=0) if padded and op != "Maximum" else form
        if op in kinds.SELECTS:
            form = yield from self._all(node.inputs[1:])
            test = comparison_in(self.facts.root(node.inputs[0]))
            own_guard = test.op in kinds.COMPARISONS and (yield test.inputs[0]).bases
            return form if own_guard else NormForm(form.flat)
        if op in ("Mul", "MulNoNan", "DivNoNan") or op in kinds.DIVISIONS:
            return (yield from self._product(value))
        return NormForm()

    def is_fixed(self, value: Value) -> bool:
        """Whether no gradient passes through the value: a constant, a mask or a count."""
        return self.facts[_Fixed](value)

    def is_gram(self, value: Value) -> bool:
        """Whether the value is a matrix of inner products that has each vector's own on its diagonal."""
        return self._gram(value, diagonal=True) is not None

    def _is_filter(self, weights: Value) -> bool:
        return self.is_fixed(weights) and self.facts[Ranges](weights).low >= 0

    def _times_its_conjugate(self, product: Value) -> Value | None:
        pairs = (product.node.inputs, product.node.inputs[::-1]) if product.op == "Mul" else ()
        return next((z for z, other in pairs if other.op == "Conj" and same(self.facts, other.node.inputs[0], z)), None)

    def _all(self, values: list[Value]) -> Generator[Value, NormForm, NormForm]:
        forms = []
        for value in values:
            negative = self.facts[Ranges](value).high <= 0 and self.facts[Ranges](value).low < 0
            forms.append(NormForm() if negative else (yield value))
        flat = min((form.flat for form in forms), default=Flatness.NO)
        measured = [form for form in forms if form.bases and flat]
        bases = _bases_of(measured)
        degree = min((form.degree for form in measured), default=0)
        return NormForm(flat, bases, degree, all(form.rooted for form in measured))

    def _power(self, node: Node) -> Generator[Value, NormForm, NormForm]:
        base, form = node.inputs[0], (yield node.inputs[0])
        if node.op == "Sqrt":
            return form.power(0.5)
        exponent = self.facts[Ranges](node.inputs[1])
        if exponent.low == exponent.high and exponent.low > 0:
            even = _measure(base, exponent.low) if exponent.low % 2 == 0 else form
            return form.power(exponent.low) if form.bases else even
        return NormForm(form.flat) if exponent.high > 0 else NormForm()

    def _product(self, value: Value) -> Generator[Value, NormForm, NormForm]:
        """Factors that come in pairs are squares. The others must be flat too, or else be weights."""
        ranges, factors, forms = self.facts[Ranges], _factors(self.facts, value), []
        weights = []
        while factors:
            factor = factors.pop()
            twin = next((other for other in factors if self._is_image(other, factor)), None)
            if twin is not None and not self.is_fixed(factor):
                factors.remove(twin)
                forms.append(_measure(factor, 2))
            elif ranges(factor).high <= 0 and ranges(factor).low < 0:
                return NormForm()
            elif ranges(factor).zero:
                forms.append((yield factor))
                weights += [] if forms[-1].flat else [factor]
        measured = [form for form in forms if form.bases]
        flat = min((form.flat for form in forms), default=Flatness.NO)
        if len(measured) < len(forms):
            related = self.facts[Ingredients].are_related  # x * x * x is no weighted square
            weighted = measured and not any(related(x, base) for x in weights for f in measured for base, _ in f.bases)
            return NormForm(flat or (Flatness.WEIGHTED if weighted else Flatness.NO))
        bases = _bases_of(forms)
        return NormForm(flat, bases, sum(form.degree for form in forms), all(form.rooted for form in forms))

    def _gram(self, value: Value, diagonal: bool = False) -> NormForm | None:
        """A vector's product with itself, written as a matrix product."""
        node = self.facts.root(value).node
        if node.op not in kinds.CONTRACTIONS or len(node.inputs) != 2:
            return None
        first, second = (self._unshaped(operand) for operand in node.inputs)
        if node.op == "Einsum":
            left, right, out = map(set, einsum_terms(node))
            one_each = out <= left & right
        else:
            one_each = value.shape.rank is not None and value.shape.as_list()[-2:] == [1, 1]
        return _measure(second, 2) if (diagonal or one_each) and self._is_image(first, second) else None

    def _is_image(self, first: Value, second: Value) -> bool:
        """Whether one is the other, or a matrix times the other: their product is then a quadratic form."""
        if same(self.facts, first, second):
            return True
        return any(
            same(self.facts, self._unshaped(operand), self._unshaped(other))
            for one, other in ((first, second), (second, first))
            if (product := self._unshaped(one)).op in kinds.CONTRACTIONS
            for operand in product.node.inputs
        )

    def _unshaped(self, value: Value) -> Value:
        while is_reshape((value := self.facts.root(value)).node):
            value = value.node.inputs[0]
        return value


def _factors(facts: Facts, product: Value) -> list[Value]:
    """The factors of a product, divisors left out."""
    found, pending = [], [product]
    for turn, value in enumerate(pending):
        room = turn < _GROUPED
        if value.op == "Mul" and same(facts, value.node.inputs[0], value.node.inputs[1]):
            found += value.node.inputs
        elif room and value.op in kinds.PRODUCTS:
            pending += value.node.inputs
        elif room and (value.op in kinds.DIVISIONS or value.op == "DivNoNan"):
            pending.append(value.node.inputs[0])
        else:
            found.append(value)
    return found


def is_root_of_zero(facts: Facts, node: Node) -> bool:
    """Whether the op is a root, of any order, of something that may be zero."""
    ranges = facts[Ranges]
    if is_promised(node):
        return False
    if node.op == "Pow":
        power = ranges(node.inputs[1])
        return power.low < 1 and power.high > 0 and not power.zero and ranges(node.inputs[0]).zero
    return node.op == "Sqrt" and ranges(node.inputs[0]).zero
