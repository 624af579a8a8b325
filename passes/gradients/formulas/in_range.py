"""Tests, for each element, whether the user's formula of exponentials keeps its digits and stays in range."""

import functools
import math
import operator
from collections.abc import Iterator

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._ir.graph import Node, Value
from graphfix.passes.gradients.analysis.ranges import Ranges
from graphfix.passes.gradients.formulas import magnitudes
from graphfix.passes.gradients.formulas.lanes import Lanes
from graphfix.passes.gradients.formulas.magnitudes import Magnitudes, power_of
from graphfix.passes.gradients.formulas.region import Written

# These cannot take a number much beyond the size of their operands.
_KEEP_SIZE = magnitudes.MOVES | magnitudes.JOINS | magnitudes.ADDS | magnitudes.SUMS | kinds.EXTREMES
_KEEP_SIZE |= {"Abs", "Identity", "Neg", "Select", "SelectV2", "Sub"}


def _large(dtype: tf.DType) -> float:
    """A second derivative squares each number, so one beyond the root of the type's range is already at risk."""
    return math.sqrt(float(dtype.max)) / 2


def _cancelled(dtype: tf.DType) -> float:
    """A difference below this share of its operands has lost too many digits. Half precision has few to spare."""
    return 2**-2 if dtype.size == 2 else 2**-6


def is_finite(x: tf.Tensor) -> tf.Tensor:
    return tf.abs(x) <= x.dtype.max  # TFLite has no IsFinite of its own


class InRange:
    def __init__(self, facts: Facts, lanes: Lanes, probe: Written) -> None:
        self.facts, self.lanes, self.probe = facts, lanes, probe
        self.found, self.region = facts[Magnitudes], lanes.region

    def at_result(self) -> tf.Tensor:
        """True for each element of the result that no number out of range, and no cancellation, reaches."""
        tests = (self.lanes.to_result(test, node.output) for node in self.region.nodes for test in self._tests(node))
        return functools.reduce(operator.and_, tests, is_finite(self.probe(self.region.result)))

    def _tests(self, node: Node) -> Iterator[tf.Tensor]:
        value, probe = node.output, self.probe
        if value is not self.region.result and node.op not in _KEEP_SIZE and self.found(value).over:
            yield self._size(value) < _large(value.dtype)
        small = 1 / _large(value.dtype)
        if (steep := self._steep_operand(node)) is not None and abs(self.facts[Ranges](steep)).low < small:
            yield self._size(steep) > small
        if node.op in kinds.DIVISIONS and all(self.found(x).under for x in node.inputs):
            # A small divisor would bring a dividend that has underflowed back into range.
            yield (self._size(node.inputs[0]) > small * small) | (self._size(node.inputs[1]) > small**0.5)
        if node.op == "Log1p" and self.facts[Ranges](node.inputs[0]).low < 0:
            yield probe(node.inputs[0]) > _cancelled(value.dtype) - 1
        if self._may_cancel(node):
            first = self._size(node.inputs[0])
            keeps_digits = self._size(value) >= _cancelled(value.dtype) * first
            # Logarithms tell two numbers apart better than the numbers do only near 1.
            yield keeps_digits if self.found(value).ratio else keeps_digits | (tf.abs(first - 1) > 0.25)

    def _size(self, value: Value) -> tf.Tensor:
        is_signed = self.facts[Ranges](value).low < 0 or value.op == "Sub"
        return tf.abs(self.probe(value)) if is_signed else self.probe(value)

    def _steep_operand(self, node: Node) -> Value | None:
        """The operand of a log, a quotient or a root that the op is steep in, if the formula may have let it vanish."""
        if node.op in kinds.DIVISIONS or node.op in ("Log", "Xlogy"):
            operand = node.inputs[-1]
        elif node.op == "Pow" or node.op in magnitudes.POWERS:
            power, operand = power_of(self.facts, node), node.inputs[0]
            if power is not None and power >= 1:
                return None
        else:
            return None
        return operand if operand.node in self.region.nodes else None

    def _may_cancel(self, node: Node) -> bool:
        """Whether the op is a difference that the new form takes without loss. A signed sum cancels in both forms."""
        if node.op in magnitudes.ADDS and self.found(node.output).ratio:
            return any(self.facts[Ranges](x).low < 0 for x in node.inputs)
        return node.op == "Sub"
