"""Value ranges: whether a value may be zero, negative, infinite or NaN."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Generator
from dataclasses import replace

import numpy as np
import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.constants import Constants, stored
from graphfix._analysis.equality import same
from graphfix._analysis.links import sources
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.paths import RanOut, bounded, walk
from graphfix.passes.gradients.backward.promises import is_promised, promised
from graphfix.passes.gradients.ranges.intervals import INF, TINIEST, Range, either, exactly, made_of

_INPUTS = frozenset({ARG, "Placeholder", "ReadVariableOp", "VariableV2", "IteratorGetNext"})
_CHOOSING = kinds.MOVES | kinds.JOINS | kinds.EXTREMES | {"Fill"}
_SUMMING = kinds.SUMS | kinds.SEGMENT_SUMS
_OF_THE_FIRST = kinds.MOVES | _SUMMING | kinds.EXTREMES | {"EuclideanNorm"}
_LARGEST = {tf.float16: 65504.0, tf.float64: 1.79e308}  # bfloat16 has the range of float32
_SMALLEST = {tf.float16: 2.0**-24, tf.float64: 2.0**-1022}  # only float16 keeps its subnormal numbers
_ROUNDS_DOWN = kinds.DIVISIONS | kinds.RECIPROCALS | {"Cast", "Mean", "SegmentMean", "Pow"}  # on integers
_SIDES = {"Greater": (1, True), "GreaterEqual": (1, False), "Less": (-1, True), "LessEqual": (-1, False)}
_LARGEST_EPSILON = 0.01
_LARGEST_TABLE = 1 << 20  # the most elements of a stored tensor that are read to find its range


def _bounded(low: float, high: float) -> Callable[[Range], Range]:
    return lambda x: replace(x, low=low, high=high, nonzero=False, inf=False)


def _sigmoid(x: Range) -> Range:
    """Soon after -8 and 8 it saturates in float16. That may only widen the range."""
    low = 0.0 if x.low < -8 else 1 / (1 + math.exp(-min(x.low, 8)))
    high = 1.0 if x.high > 8 else 1 / (1 + math.exp(-max(x.high, -8)))
    return _bounded(low, high)(x)


def _maximum(x: Range, y: Range) -> Range:
    low, high = max(x.low, y.low), max(x.high, y.high)
    positive = any(part.low >= 0 and not part.zero for part in (x, y))
    inf = (x.inf and x.high == INF) or (y.inf and y.high == INF) or (x.inf and y.inf)
    return replace(made_of([x, y], low, high, positive), inf=inf)


def _root(x: Range) -> Range:
    return replace(x.rising(np.sqrt, low=0), nonzero=not x.zero)


def _log(x: Range) -> Range:
    return replace(x.rising(np.log, low=0), inf=x.zero or x.inf)


def _log1p(x: Range) -> Range:
    return replace(x.rising(np.log1p, low=-1), inf=x.includes(-1) or x.inf)


def _unless_zero(gate: Range, other: Range) -> Range:
    """A product that is 0 wherever the gate is, whatever the other factor holds."""
    return replace(gate * other, nan=gate.nan or other.nan or (gate.inf and other.zero))


def _divide_no_nan(x: Range, y: Range) -> Range:
    inverse = replace(y.reciprocal(), inf=False)
    return x * (either([inverse, exactly(0.0)]) if y.zero else inverse)


def _log_gamma(x: Range) -> Range:
    if x.low <= 0:
        return replace(made_of([x]), inf=x.inf or x.low < 0 or x.zero)
    return made_of([x], high=max(1 - math.log(x.low), x.high * math.log(x.high)))


def _digamma(x: Range) -> Range:
    poles = x.low < 0 or x.zero
    return replace(made_of([x], nan=poles), inf=x.inf or poles)


_SIMPLE: dict[str, Callable[..., Range]] = {
    **dict.fromkeys((*kinds.ADDS, "BiasAdd", "AddN"), lambda *terms: functools.reduce(operator.add, terms)),
    **dict.fromkeys(kinds.DIVISIONS, lambda x, y: x * y.reciprocal()),
    **dict.fromkeys(kinds.RECIPROCALS, Range.reciprocal),
    **dict.fromkeys(("Tanh", "Erf", "Sign"), _bounded(-1, 1)),
    **dict.fromkeys(("Sin", "Cos", "Softsign"), lambda x: replace(_bounded(-1, 1)(x), nan=x.nonfinite)),
    **dict.fromkeys(("Asin", "Acos"), lambda x: replace(_bounded(-2, 4)(x), nan=x.nan or abs(x).high > 1)),
    **dict.fromkeys(("Abs", "ComplexAbs"), abs),
    "Sub": lambda x, y: x + -y,
    "Mul": operator.mul,
    "MulNoNan": lambda x, y: _unless_zero(y, x),
    "DivNoNan": _divide_no_nan,
    "Neg": operator.neg,
    "Square": lambda x: abs(x) * abs(x),
    "SquaredDifference": lambda x, y: abs(x + -y) * abs(x + -y),
    "Sqrt": _root,
    "Rsqrt": lambda x: _root(x).reciprocal(),
    "Log": _log,
    "Log1p": _log1p,
    "Xlogy": lambda x, y: _unless_zero(x, _log(y)),
    "Xdivy": lambda x, y: x * y.reciprocal(),
    "Atan": _bounded(-2, 2),
    "Atanh": lambda x: x.rising(np.arctanh, -1, 1),
    "Acosh": lambda x: x.rising(np.arccosh, low=1),
    "Erfinv": lambda x: replace(x.rising(np.arctanh, -1, 1) * Range(0, 1, nonzero=True), nonzero=False),
    "Ndtri": lambda x: replace(x.rising(lambda p: np.arctanh(2 * p - 1), 0, 1), low=-INF, high=INF),
    "Lgamma": _log_gamma,
    "Digamma": _digamma,
    **dict.fromkeys(kinds.SPECIAL, lambda *parts: replace(made_of(parts), inf=True, nan=True)),
    "Xlog1py": lambda x, y: _unless_zero(x, _log1p(y)),
    "Sigmoid": _sigmoid,
    "Softplus": lambda x: made_of([x], max(0.0, x.low), max(0.0, x.high) + 1, nonzero=x.low > -8),
    "Softmax": lambda x: replace(_bounded(0, 1)(x), nan=x.nonfinite, raw=False),
    "LogSoftmax": lambda x: made_of([x], high=0, nan=x.inf),
    "Maximum": _maximum,
    "Minimum": lambda x, y: -_maximum(-x, -y),
    "Relu": lambda x: _maximum(x, exactly(0.0)),
    "Relu6": _bounded(0, 6),
    "SqrtGrad": lambda y, gradient: gradient * y.reciprocal() * exactly(0.5),
}


class Ranges(Analysis[Range]):
    unknown = Range()

    def transfer(self, value: Value) -> Generator[Value, Range, Range]:
        node, op, dtype = value.node, value.op, value.dtype
        if dtype is None or dtype.is_bool:
            return Range(0, 1) if dtype else Range()
        if not dtype.is_complex and (known := self.facts[Constants](value)) is not None:
            return exactly(known)
        if dtype.is_floating and (known := stored(node, _LARGEST_TABLE)) is not None:
            return exactly(known)
        parts = []
        copied = sources(self.facts, value)
        for operand in copied or _operands(node):
            parts.append((yield operand))
        found = either(parts) if copied else promised(node, _held(self._compute(node, parts, dtype), dtype), parts)
        if dtype.is_complex:
            return replace(made_of([found]), nonzero=not found.zero and op in kinds.COPIES)
        if not dtype.is_floating:
            return Range(found.low, found.high, found.nonzero and op not in _ROUNDS_DOWN)
        tested = found.raw and any(is_nan_test(user) for user, _ in value.uses)  # then it is expected to hold some
        return replace(found, nan=True, inf=True) if tested else found

    def _compute(self, node: Node, parts: list[Range], dtype: tf.DType) -> Range:
        op = node.op
        if op == "Mul" and same(self.facts, node.inputs[0], node.inputs[1]):
            return _SIMPLE["Square"](parts[0])
        if op == "Rsqrt" and self._is_stored_variance(node.inputs[0]):
            return Range(0, INF, nonzero=True)
        if op == "Erf" and dtype == tf.float64:  # this kernel gives NaN where the square of its input overflows
            return replace(_SIMPLE[op](parts[0]), nan=_SIMPLE["Square"](parts[0]).nonfinite)
        if op in _SIMPLE and len(parts) == len(node.inputs):
            return _SIMPLE[op](*parts)
        if op in kinds.SELECTS:
            branches = zip(node.inputs[1:], parts, (True, False))
            return either([self.given(value, part, node.inputs[0], holds) for value, part, holds in branches])
        if op in _CHOOSING:
            return either([*parts, exactly(0.0)] if op == "MatrixBandPart" else parts)
        if op in _SUMMING:
            total = parts[0] if op == "Mean" else parts[0] * Range(1, INF)
            one_sided = total.low >= 0 or total.high <= 0
            total = replace(total, nonzero=total.nonzero and one_sided, nan=total.nan or (total.inf and not one_sided))
            return total if op in kinds.SUMS else either([total, exactly(0.0)])
        if op in kinds.CONTRACTIONS:
            sizes = [Range(0, abs(part).high) for part in parts]
            overflows = _held(functools.reduce(operator.mul, sizes), dtype).inf
            nonfinite = overflows or any(part.nonfinite and not part.mixed for part in parts)
            return Range(
                0 if all(part.low >= 0 for part in parts) else -INF, inf=overflows, nan=nonfinite, mixed=nonfinite
            )
        if op in kinds.EXPONENTIALS:
            grown = _exponential(parts[0] if op.startswith("Exp") else abs(parts[0]), dtype)
            return grown if op == "Exp" else _less_one(grown, parts[0]) if op == "Expm1" else made_of([grown])
        if op == "Pow":
            return _power(parts[0], parts[1], self.facts[Constants](node.inputs[1]), dtype)
        if op == "Cast":
            return parts[0]
        if op in ("ZerosLike", "OnesLike"):
            return exactly(float(op == "OnesLike"))
        if op == "OneHot":
            return either(parts)
        if op in ("Shape", "Size") or (op == "Prod" and dtype.is_integer and parts[0].low >= 1):
            return Range(1, INF)  # an empty tensor has no element to spoil
        if op.endswith("CandidateSampler") and dtype.is_floating:
            return Range(0, INF, nonzero=True)  # how often a class is expected to be drawn
        if op == "EuclideanNorm":
            return made_of([_held(_SIMPLE["Square"](parts[0]), dtype)], low=0)
        if op.startswith(("RandomUniform", "StatelessRandomUniform")) and dtype.is_floating:
            return Range(0, 1)
        return Range(raw=True) if op in _INPUTS else made_of(parts)

    def given(self, value: Value, known: Range, predicate: Value, holds: bool) -> Range:
        """The range of a value at the places where a predicate holds, or where it does not."""
        negated = False
        while value.op == "Neg":
            value, known, negated = value.node.inputs[0], -known, not negated
        with contextlib.suppress(RanOut):  # each test only narrows the range, so any of them may be left out
            for test, outcome in bounded(walk([(self.facts.root(predicate).node, holds)], self._implied)):
                known = self._narrowed(value, known, test, outcome)
        return -known if negated else known

    def _implied(self, fact: tuple[Node, bool]) -> list[tuple[Node, bool]]:
        """The tests whose outcome follows from the outcome of a logical op."""
        test, holds = fact
        if test.op not in ("LogicalNot", "LogicalAnd" if holds else "LogicalOr"):
            return []
        return [(self.facts.root(part).node, holds != (test.op == "LogicalNot")) for part in test.inputs]

    def _narrowed(self, value: Value, known: Range, test: Node, holds: bool) -> Range:
        if test.op == ("IsFinite" if holds else "IsNan") and same(self.facts, test.inputs[0], value):
            return replace(known, nan=False, inf=known.inf and not holds and not known.raw, raw=False)
        for index, subject in enumerate(test.inputs if test.op in kinds.COMPARISONS else ()):
            if same(self.facts, subject, value) and (bound := self._constant(test.inputs[1 - index])) is not None:
                return _compared(known, test.op, bound, holds, mirrored=index == 1)
        return known

    def _constant(self, value: Value) -> float | None:
        """The number that every element is, however large the tensor and whether or not its shape is known."""
        while (value := self.facts.root(value)).op in kinds.COPIES | {"Fill"}:
            value = value.node.inputs[value.op == "Fill"]
        known = self.facts[Constants](value)
        if known is None or not known.size:
            return {"ZerosLike": 0.0, "OnesLike": 1.0}.get(value.op)
        return float(known.flat[0]) if (known == known.flat[0]).all() else None

    def _is_stored_variance(self, value: Value) -> bool:
        """A variable plus an epsilon, as batch normalization keeps one, is taken to be positive."""
        if value.op not in kinds.ADDS or not 0 < (self._constant(value.node.inputs[1]) or 0) <= _LARGEST_EPSILON:
            return False
        value = self.facts.root(value.node.inputs[0])
        while value.op in kinds.COPIES or value.op == "Cast":
            value = self.facts.root(value.node.inputs[0])
        return value.op in ("ReadVariableOp", "VariableV2")


def is_nan_test(node: Node) -> bool:
    """Whether the op is a test for NaN or infinity in the user's code. A repair tests whatever may come."""
    with_itself = node.op in ("Equal", "NotEqual") and node.inputs[0] is node.inputs[1]
    is_own = "graphfix/" in node.name or is_promised(node)  # a copy in a branch keeps only its promise
    return (with_itself or node.op in kinds.FINITENESS_TESTS) and not is_own


def _operands(node: Node) -> list[Value]:
    """The inputs whose elements make the output's."""
    op, inputs = node.op, node.inputs
    if op in kinds.SELECTS or op == "Fill":
        return inputs[1:]
    if op in kinds.DIAGONALS and len(inputs) == 3 and inputs[1].shape.num_elements() != 1:
        return inputs[::2]  # the shorter ones among several diagonals are padded
    if op in _OF_THE_FIRST or (op == "Prod" and inputs[0].dtype.is_integer):  # type: ignore[union-attr]
        return inputs[:1]
    if op in kinds.OVERWRITES:
        return [value for value in inputs if value.dtype == node.output.dtype]
    if op in ("ConcatV2", "OneHot"):
        return inputs[:-1] if op == "ConcatV2" else inputs[2:]
    known = op in _SIMPLE or op in kinds.DIFFERENTIABLE or op in kinds.CONTRACTIONS or op == "Pack"
    return inputs if known or op in ("ReciprocalGrad", "RsqrtGrad") else []


def _held(x: Range, dtype: tf.DType) -> Range:
    """What becomes of real numbers in a tensor of this type."""
    if dtype.is_floating:
        return x.rounded(dtype.as_numpy_dtype, _SMALLEST.get(dtype, 2.0**-126))
    if not dtype.is_integer:
        return x
    low, high = float(np.floor(x.low)), float(np.ceil(x.high))
    wraps = any(math.isfinite(end) and not dtype.min <= end <= dtype.max for end in (low, high))
    return Range() if wraps else replace(x, low=low, high=high)


def _exponential(x: Range, dtype: tf.DType) -> Range:
    limit = math.log(_LARGEST.get(dtype, 3.4e38))
    low = 0.0 if x.low < -limit else math.exp(min(x.low, limit))
    high = INF if x.high > limit else max(math.exp(x.high), TINIEST)
    return replace(x, low=low, high=high, nonzero=False, inf=high == INF)


def _less_one(grown: Range, x: Range) -> Range:
    """expm1(x), given exp(x). Subtracting 1 from the ends would turn a small x into 0."""
    high = INF if grown.inf else math.expm1(x.high)
    return replace(grown, low=min(math.expm1(min(x.low, 700)), grown.low), high=high)


def _power(base: Range, power: Range, known: np.ndarray | None, dtype: tf.DType) -> Range:
    whole = known is not None and not (known % 1).any()
    never_odd = known is not None and not (known % 2 == 1).any()
    size = _exponential(power * _log(abs(base)), dtype)
    # Like a product, a constant power of a value with an open end counts as neither overflowing nor underflowing.
    ends = [end for end in (abs(base).low, abs(base).high) if 0 < end < INF]
    if known is not None:
        size = _exponential(power * _log(exactly(np.array(ends or [1.0]))), dtype)
    nonzero = known is not None and not base.zero and size.low > 0 and not (base.inf and power.low < 0)
    found = made_of([base, power], 0 if never_odd or base.low >= 0 else -INF, INF, nonzero, base.low < 0 and not whole)
    if abs(base).high <= 1 and power.low >= 0:
        found = found.within(-1, 1)
    return replace(found, inf=found.inf or size.inf or (base.zero and power.low < 0))


def _compared(known: Range, op: str, bound: float, holds: bool, mirrored: bool) -> Range:
    if op not in _SIDES:
        equal = holds == (op == "Equal")
        return exactly(bound) if equal else replace(known, nonzero=known.nonzero or bound == 0)
    side, strict = _SIDES[op]
    above, strict = (side > 0) == (holds != mirrored), strict == holds
    known = known.within(bound, INF) if above else known.within(-INF, bound)
    known = replace(known, nan=False, raw=False) if holds else known  # NaN fails every comparison
    return replace(known, nonzero=known.nonzero or (strict and bound == 0))


def is_steep(ranges: Ranges, node: Node) -> bool:
    """Whether the op's slope may be infinite where its value is finite."""
    if is_promised(node):
        return False
    if node.op in kinds.ROOTS:
        return ranges(node.inputs[0]).zero and (node.op == "Sqrt" or _below_one(ranges(node.inputs[1])))
    if node.op in ("Asin", "Acos", "Acosh"):
        x = ranges(node.inputs[0])
        return x.includes(1) or (node.op != "Acosh" and x.includes(-1))
    return False


def _below_one(power: Range) -> bool:
    return power.low < 1 and power.high >= 0


def is_always_zero(facts: Facts, value: Value) -> bool:
    known = facts[Ranges](value)
    return known.low == known.high == 0
