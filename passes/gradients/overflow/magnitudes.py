"""Finds the values that may overflow or underflow, though their sign and their logarithm are ordinary numbers.

Such a value is *wide*. `exp(x)` is, and so are sums, products, powers and rearrangements of wide values. Each can be
computed again as `weight * exp(log)`, where the weight holds the sign and any exact zero; that is its *log form*.

A wide value alone is no fault. One arises where an op brings wide operands back into range, as the division in
`exp(a) / sum(exp(a))` does. This analysis marks that op with `needs_log_form`.
"""

import enum
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.axes import contraction, named_axes
from graphfix._analysis.base import Analysis
from graphfix._analysis.constants import Constants
from graphfix._analysis.links import sources
from graphfix._ir.calls import bodies
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.ops import skip
from graphfix._ir.paths import RanOut, ancestors, bounded, may_find
from graphfix.passes.gradients.algebra import rational
from graphfix.passes.gradients.algebra.norm_guard import guarded_root
from graphfix.passes.gradients.algebra.powers import POWERS, power_of
from graphfix.passes.gradients.algebra.rational import Rational
from graphfix.passes.gradients.backward.marked_tanh import is_marked_tanh
from graphfix.passes.gradients.backward.promises import KEPT, is_promised, is_restated
from graphfix.passes.gradients.backward.region import Names, data_inputs, is_plain, scalar
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges

MOVES = kinds.MOVES | kinds.SPLITS
ADDS = kinds.ADDS | {"AddN"}
SUMS = kinds.SUMS | kinds.SEGMENT_SUMS | {"Cumsum"}
QUOTIENTS = kinds.DIVISIONS | kinds.RECIPROCALS
_ARITHMETIC = ADDS | kinds.DIVISIONS | {*POWERS, "Sub", "Neg", "Mul", "Pow", "Identity", "Cast"}
_KNOWN = (
    _ARITHMETIC
    | MOVES
    | kinds.STACKS
    | SUMS
    | kinds.LONG_PRODUCTS
    | kinds.CONTRACTIONS
    | kinds.EXTREMES
    | {"SelectV2", "Abs"}
)
_CARRYING = _KNOWN - kinds.CONTRACTIONS - kinds.EXTREMES
_SCALING = ADDS | MOVES | kinds.DIVISIONS | kinds.SELECTS | {"Cast", "Identity", "Minimum", "Mul", "Neg"}

_LARGEST_EXPONENT = {tf.float16: 9, tf.float64: 700}  # of a number that the type can hold; otherwise 80
_MAGNIFYING = 16  # a larger constant factor would bring a quotient that underflows well back into range
_CANCELLING_EXPONENT = 8  # beyond this, `1 - sigmoid(x)` has lost half of its digits


class Weight(enum.IntEnum):
    """What the value holds besides an exponential."""

    NONE = 0
    POSITIVE = 1  # a sum of exponentials
    SIGNED = 2  # a difference of exponentials, or a constant that may be zero or negative
    ANY = 3  # an ordinary number, which may be zero or negative


@dataclass(frozen=True)
class Magnitude:
    under: bool = False  # it may underflow to 0
    over: bool = False  # it may overflow to infinity
    weight: Weight = Weight.NONE
    summed: bool = False  # it holds a sum or a long product, so whoever divides by it means something to cancel
    shifted: bool = False  # the code took the largest exponent off, so a sum of such values is at least 1
    needs_log_form: bool = False  # its operands may leave the range of floats although it does not
    ratio: Rational | None = None  # the value as a ratio of polynomials in one `exp(x)`, as a sigmoid is
    crossing: Value | None = None  # a wide operand, however far back, that comes from another function
    depth: int = 0  # the longest chain of ops that its log form needs
    normalised: bool = False  # it is made of shares of a sum, as a softmax is, and so does not really overflow

    @property
    def wide(self) -> bool:
        return self.under or self.over


_ORDINARY = Magnitude(weight=Weight.ANY)


def _combined(parts: Sequence[Magnitude], under: bool, over: bool, weight: Weight = Weight.NONE) -> Magnitude:
    """The magnitude of an op's result, which inherits all else from its operands."""
    wide = [part for part in parts if part.wide]
    depth = 1 + max(part.depth for part in parts)
    if not (under or over):
        return _ORDINARY
    crossing = next((part.crossing for part in wide if part.crossing), None)
    weight = max(weight, *(part.weight for part in parts))
    summed, normalised = any(part.summed for part in wide), bool(wide) and all(part.normalised for part in wide)
    return Magnitude(under, over, weight, summed, crossing=crossing, depth=depth, normalised=normalised)


def _quotient(dividend: Magnitude, divisor: Magnitude) -> Magnitude:
    found = _combined([dividend, divisor], dividend.under or divisor.over, dividend.over or divisor.under)
    leave_together = (dividend.under and divisor.under) or (dividend.over and divisor.over)
    is_meant_to_cancel = divisor.summed or max(dividend.weight, divisor.weight) <= Weight.POSITIVE
    comes_back = (divisor.over and divisor.summed) or (leave_together and is_meant_to_cancel)
    return replace(found, needs_log_form=comes_back, normalised=leave_together and divisor.summed)


def _product(node: Node, first: Magnitude, second: Magnitude) -> Magnitude:
    found = _combined([first, second], first.under or second.under, first.over or second.over)
    are_opposed = (first.over and second.under) or (first.under and second.over)
    is_square = node.inputs[0] is node.inputs[1]
    is_meant_to_cancel = found.summed or all(x.op == "Exp" for x in node.inputs)
    return replace(found, needs_log_form=are_opposed and not is_square and is_meant_to_cancel and found.wide)


class Magnitudes(Analysis[Magnitude]):
    unknown = _ORDINARY

    def transfer(self, value: Value) -> Generator[Value, Magnitude, Magnitude]:
        node = value.node
        if value.dtype is None or not value.dtype.is_floating:
            return _ORDINARY
        if (number := scalar(self.facts, value)) is not None:
            weight = Weight.NONE if number > 0 else Weight.SIGNED
            return Magnitude(weight=weight, ratio=Rational(number) if number else None)
        if (node.op == ARG or bodies(node)) and len(copied := sources(self.facts, value)) == 1:
            return replace((yield copied[0]), crossing=value, needs_log_form=False)
        if self.facts[Constants](value) is not None:
            return Magnitude(weight=Weight.SIGNED)
        if is_marked_tanh(value):
            return (yield node.inputs[0])
        if not is_plain(node) or is_restated(node):
            return _ORDINARY
        if energy := guarded_root(self.facts, node):
            squares = yield energy
            is_positive = squares.wide and squares.weight <= Weight.POSITIVE
            return replace(self._power(squares, Fraction(1, 2)), needs_log_form=False) if is_positive else _ORDINARY
        if node.op not in _KNOWN:
            return self._source(node)
        parts = []
        for operand in data_inputs(node):
            parts.append((yield operand))
        if not parts:
            return _ORDINARY
        found = self._compute(node, parts)
        if found.under and any(part.needs_log_form for part in parts) and abs(self.scaled(value)[1]) > _MAGNIFYING:
            found = replace(found, needs_log_form=True)
        if (ratio := self._ratio(node, parts)) is None or ratio.exponent is None or not ratio.is_small:
            return found
        crossing = next((part.crossing for part in parts if part.crossing), None)
        if node.op in ADDS or node.op == "Sub":
            found = self.of_ratio(
                ratio, value, cancels=not all(x.ratio and x.ratio.is_positive for x in parts), node=node
            )
            found = replace(found, summed=True)
        elif not found.wide:
            found = self.of_ratio(ratio, value)
        elif found.needs_log_form and found.under:  # once it is restated, a sigmoid no longer overflows
            found = replace(found, over=found.over and self.of_ratio(ratio, value).over)
        return replace(found, ratio=ratio, crossing=crossing)

    def of_ratio(
        self, ratio: Rational, value: Value, cancels: bool = False, node: Node | None = None, positive: bool = False
    ) -> Magnitude:
        """Whether a ratio in `exp(x)` is wide, from how it behaves at the two ends of the range of x.

        If the formula `cancels` on the way, it loses its digits long before it underflows, and counts as wide sooner.
        With `positive`, an end counts only if the ratio is above 0 there, as it must be under a log.
        """
        assert ratio.exponent is not None
        cancels |= node is not None and node.op == "Sub"
        known, limit = self.facts[Ranges](ratio.exponent.value), _LARGEST_EXPONENT.get(value.dtype, 80)
        ends = [
            (known.low, ratio.power, ratio.coefficient > 0),
            (known.high, ratio.top_power, ratio.is_positive_at_top),
        ]
        ends = [end for end, side in zip(ends, (-1, 1)) if end[0] * side > 0 and end[1] and (end[2] or not positive)]
        sizes = [x * (abs(x) if ratio.exponent.gaussian else 1) * power for x, power, _ in ends]
        under = any(size < -(_CANCELLING_EXPONENT if cancels else limit) for size in sizes)
        under |= cancels and node is not None and ratio.vanishes_at_zero and known.includes(0)
        weight = Weight.NONE if ratio.is_positive else Weight.SIGNED
        return Magnitude(under, any(size > limit for size in sizes), weight, ratio=ratio)

    def scaled(self, value: Value, by_sign_only: bool = False) -> tuple[list[Value], Fraction]:
        """The value as a constant times another. The list leads from the value to that other."""
        path, scale = [value], Fraction(1)
        while is_plain(node := path[-1].node):
            numbers = [scalar(self.facts, x) for x in node.inputs]
            if node.op in ("Neg", "Identity"):
                factor, operand = Fraction(-1 if node.op == "Neg" else 1), node.inputs[0]
            elif node.op == "Mul" and (number := numbers[0] or numbers[1]) and not by_sign_only:
                factor, operand = number, node.inputs[bool(numbers[0])]
            elif node.op in kinds.DIVISIONS and numbers[1] and not by_sign_only:
                factor, operand = 1 / numbers[1], node.inputs[0]
            else:
                break
            path.append(operand)
            scale *= factor
        return path, scale

    def _source(self, node: Node) -> Magnitude:
        """For an op that makes a wide value from an ordinary one, as an exponential does."""
        if node.op == "Softmax":
            known = self.facts[Ranges](node.inputs[0])
            spread = known.high - known.low > _LARGEST_EXPONENT.get(node.output.dtype, 80)
            return Magnitude(under=True, summed=True) if spread else _ORDINARY
        if node.op == "Softplus":
            low = self.facts[Ranges](node.inputs[0]).low
            return Magnitude(under=True) if low < -_LARGEST_EXPONENT.get(node.output.dtype, 80) else _ORDINARY
        if node.op not in rational.FUNCTIONS:
            return _ORDINARY
        try:
            shift = _shift(node.inputs[0]) if node.op.startswith("Exp") else None
        except RanOut:
            return _ORDINARY
        if shift is not None:
            is_final = shift.op == "StopGradient" or node.op != "Exp"
            return _ORDINARY if is_final else Magnitude(under=True, shifted=True)
        path, scale = self.scaled(node.inputs[0], by_sign_only=node.op.startswith("Erf"))
        found = self.of_ratio(rational.of_function(node.op, self.facts[Names].of(path[-1]), scale), node.output)
        return replace(found, summed=node.op in ("Cosh", "Sinh", "Expm1"))

    def _ratio(self, node: Node, parts: list[Magnitude]) -> Rational | None:
        """The op's result as a ratio, if all of its operands are ratios in the same `exp(x)`."""
        ratios = [part.ratio for part in parts if part.ratio is not None]
        if node.op not in _ARITHMETIC or len(ratios) != len(parts) or not ratios[0].fits(ratios[-1]):
            return None
        first, last = ratios[0], ratios[-1]
        if node.op in POWERS or node.op == "Pow":
            power = power_of(self.facts, node)
            return first ** int(power) if power is not None and power in range(-4, 5) else None
        if node.op == "Mul" or node.op in kinds.DIVISIONS:
            return first * (last if node.op == "Mul" else last**-1)
        if len(ratios) == 2:
            return first.plus(-last if node.op == "Sub" else last)
        return None if len(ratios) > 2 else -first if node.op == "Neg" else first

    def _compute(self, node: Node, parts: list[Magnitude]) -> Magnitude:
        """The transfer function of an op that has a log form, given the magnitudes of its float inputs."""
        op, first, last = node.op, parts[0], parts[-1]
        under, over = any(part.under for part in parts), any(part.over for part in parts)
        if op in kinds.LONG_PRODUCTS:
            is_sign = any(x.op == "Sign" for x in (node.inputs[0], *node.inputs[0].node.inputs))
            is_count = self.facts[NormForms].is_fixed(node.inputs[0])
            return _ORDINARY if is_sign or is_count else replace(_combined(parts, True, over or not under), summed=True)
        if op == "Pow" and power_of(self.facts, node) is None:
            is_guarded = node.inputs[0].op in kinds.SELECTS or self.facts[Constants](node.inputs[1]) is not None
            return _ORDINARY if is_guarded else _combined([first], True, True)
        if not (under or over):
            return _ORDINARY
        if op == "Abs" and first.weight > Weight.POSITIVE:
            return _ORDINARY
        if op in MOVES or op in ("Identity", "Cast", "Abs"):
            return replace(first, needs_log_form=False, ratio=None)
        if op in POWERS or op == "Pow":
            return self._power(first, power_of(self.facts, node))
        if op in kinds.DIVISIONS:
            return _quotient(first, last)
        if op == "Mul":
            return _product(node, first, last)
        if op == "Neg":
            return _combined(parts, under, over, Weight.ANY)
        if op == "Sub":
            return self._difference(node, first, last)
        if op == "SelectV2":
            return self._selection(node, parts)
        if op in kinds.EXTREMES:
            is_signed = first.weight > Weight.POSITIVE
            return _ORDINARY if is_signed else replace(first, needs_log_form=False, ratio=None, weight=Weight.NONE)
        if op in kinds.STACKS:
            return _combined(parts, under, over)
        if op in kinds.CONTRACTIONS and (len(parts) != 2 or contraction(node) is None):
            return _ORDINARY
        if op in ADDS:
            if _ORDINARY in parts and all(part.normalised for part in parts if part.wide):
                return _ORDINARY  # or each layer of a residual network would take in all the layers before it
            under = all(part.under for part in parts) and not all(part.shifted for part in parts)
        elif op in SUMS:
            under &= not (first.shifted and op != "Cumsum") and not self._sums_softmax(node)
        found = _combined(parts, under, over, Weight.POSITIVE)
        return replace(found, summed=found.wide)

    def _selection(self, node: Node, parts: list[Magnitude]) -> Magnitude:
        """A mask keeps a value wide. Any other ordinary branch is the user's own guard, which must be left to act."""
        zeros = [(known := self.facts[Ranges](x)).low == known.high == 0 for x in node.inputs[1:]]
        is_mask = all(part.wide or zero for part, zero in zip(parts, zeros))
        joins_a_series = KEPT in node.name and is_promised(node)  # the repair of a removable singularity made it
        if not is_mask and not joins_a_series:
            return _ORDINARY
        return _combined(parts, any(part.under for part in parts), any(part.over for part in parts))

    def _power(self, base: Magnitude, power: Fraction | None) -> Magnitude:
        if not power or (base.weight == Weight.ANY and power != -1):
            return _ORDINARY
        # A root of squares that may be 0 is a norm, which has a rule of its own. So no root follows such a square.
        weight = Weight.ANY if base.weight == Weight.SIGNED and not power % 2 else base.weight
        found = _combined([base], *((base.under, base.over) if power > 0 else (base.over, base.under)), weight)
        return replace(found, needs_log_form=base.summed and (-1 < power < 1 or (power < 0 and base.over)))

    def _difference(self, node: Node, first: Magnitude, last: Magnitude) -> Magnitude:
        """Only two plain exponentials are subtracted without loss, by expm1. Digits that a sum has dropped are gone."""
        is_one = scalar(self.facts, node.inputs[0]) == 1
        if first.weight or last.weight or (not last.over and _holds_softmax(node)):
            return _ORDINARY
        under = last.under and (first.under or is_one)
        return _combined([first, last], under, first.over or last.over, Weight.SIGNED)

    def _sums_softmax(self, node: Node) -> bool:
        operand = skip(node.inputs[0], ("Identity", "Cast"))
        whole = node.op in kinds.SUMS and -1 in (named_axes(self.facts, operand, node.inputs[1]) or ())
        return whole and operand.op == "Softmax"


def _holds_softmax(node: Node) -> bool:
    return may_find(lambda value: value.op == "Softmax", ancestors(node.inputs, lambda each: each.op in _CARRYING))


def _shift(exponent: Value) -> Value | None:
    """What the code takes off an exponent to keep it in range: a maximum, or the guarded one of a logsumexp."""
    near = bounded(ancestors([exponent], lambda node: node.op in _SCALING))
    taken = [value.node.inputs[1] for value in near if value.op == "Sub"]
    for value in bounded(ancestors(taken, lambda node: node.op in _SCALING or node.op == "StopGradient")):
        is_guarded = value.op == "StopGradient" and value.node.inputs[0].op in kinds.SELECTS
        if is_guarded or value.op.endswith(("Max", "Maximum")):
            return value
    return None
