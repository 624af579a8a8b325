"""Tests, for each element, whether the user's formula of exponentials keeps its digits and stays in range."""

import functools
import operator
from collections.abc import Callable, Iterator

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._ir.graph import ARG, Node, Value
from graphfix.passes.gradients.algebra.powers import POWERS, power_of
from graphfix.passes.gradients.backward.lanes import Lanes
from graphfix.passes.gradients.backward.region import Written
from graphfix.passes.gradients.overflow import magnitudes
from graphfix.passes.gradients.overflow.log_form import weights
from graphfix.passes.gradients.overflow.magnitudes import Magnitudes
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges

# These cannot take a number much beyond the size of their operands.
_KEEP_SIZE = magnitudes.MOVES | kinds.STACKS | magnitudes.ADDS | magnitudes.SUMS | kinds.EXTREMES
_KEEP_SIZE |= {"Abs", "Identity", "Neg", "Select", "SelectV2", "Sub"}
_GIVEN = {ARG, "Placeholder", "ReadVariableOp"}


def _large(dtype: tf.DType, power: int) -> float:
    """A number beyond this overflows when a derivative raises it to the power."""
    return (float(dtype.max) / 4) ** (1 / power)


def _cancelled(dtype: tf.DType) -> float:
    """A difference below this share of its operands has lost too many digits. Half precision has few to spare."""
    return 2**-2 if dtype.size == 2 else 2**-6


def is_finite(x: tf.Tensor) -> tf.Tensor:
    return tf.abs(x) <= x.dtype.max  # TFLite has no IsFinite of its own


class InRange:
    def __init__(self, facts: Facts, lanes: Lanes, probe: Written) -> None:
        self.facts, self.lanes, self.probe = facts, lanes, probe
        self.found, self.region = facts[Magnitudes], lanes.region

    def stays_in_range(self) -> tf.Tensor:
        """True for each element of the result that no number out of range reaches, nor the square of one."""
        found = self._everywhere(functools.partial(self._range_tests, 2), is_finite(self.probe(self.region.result)))
        if self.lanes.is_elementwise or not self.probe.twice:
            return found
        # Second derivatives also take cubes. Where one is lost, stock is quietly wrong unless a neighbour makes it NaN.
        # Such an element therefore gets the new form whenever a neighbour does.
        cubes_fit = self._everywhere(functools.partial(self._range_tests, 3), found)
        return cubes_fit | self._with_neighbours(found)

    def hides_curvature(self) -> list[tf.Tensor]:
        """For each computed weight, the elements of the result that it reaches with a number whose square overflows.

        The curvature in that weight underflows in any form, and the slopes of the ops that made it would magnify it.
        """
        is_fixed, found = self.facts[NormForms].is_fixed, []
        for x in weights(self.found, self.region) if self.probe.twice else []:
            large, is_given = _large(x.dtype, 2), self.facts.root(x).op in _GIVEN
            if x.dtype != tf.float16 and not is_given and not is_fixed(x) and abs(self.facts[Ranges](x)).high > large:
                found.append(tf.equal(self.lanes.to_result(tf.abs(self.probe(x)) < large, x), False))
        return found

    def has_no_log(self) -> list[tf.Tensor]:
        """For each long product of an input, the elements of the result that an infinite factor reaches."""
        factors = (node.inputs[0] for node in self.region.nodes if node.op in kinds.LONG_PRODUCTS)
        given = [x for x in factors if x in self.region.inputs]
        return [tf.equal(self.lanes.to_result(is_finite(self.probe(x)), x), False) for x in given]

    def keeps_digits(self) -> tf.Tensor:
        """True for each element of the result that no cancellation reaches."""
        return self._everywhere(self._cancellation_tests, tf.constant(True))

    def _everywhere(self, tests_of: Callable[[Node], Iterator[tf.Tensor]], first: tf.Tensor) -> tf.Tensor:
        tests = (self.lanes.to_result(test, node.output) for node in self.region.nodes for test in tests_of(node))
        return functools.reduce(operator.and_, tests, first)

    def _with_neighbours(self, holds: tf.Tensor) -> tf.Tensor:
        """Where a test holds for an element of the result, and for all others that share an input with it."""
        lanes, is_fixed = self.lanes, self.facts[NormForms].is_fixed
        inputs = {frozenset(lanes.layout(x)): x for x in self.region.inputs if not is_fixed(x)}
        for x in inputs.values():
            holds &= lanes.to_result(lanes.from_result(holds, tf.reduce_all, lanes.layout(x), x), x)
        return holds

    def _range_tests(self, power: int, node: Node) -> Iterator[tf.Tensor]:
        value, large = node.output, _large(node.output.dtype, power)
        if value is not self.region.result and node.op not in _KEEP_SIZE and self.found(value).over:
            yield self._size(value) < large
        small = 1 / large
        if (steep := self._steep_operand(node)) is not None and abs(self.facts[Ranges](steep)).low < small:
            yield self._size(steep) > small
        if power == 2 and node.op in kinds.DIVISIONS and all(self.found(x).under for x in node.inputs):
            # A small divisor would bring a dividend that has underflowed back into range.
            yield (self._size(node.inputs[0]) > small * small) | (self._size(node.inputs[1]) > small**0.5)

    def _cancellation_tests(self, node: Node) -> Iterator[tf.Tensor]:
        value = node.output
        if node.op == "Log1p" and self.facts[Ranges](node.inputs[0]).low < 0:
            yield self.probe(node.inputs[0]) > _cancelled(value.dtype) - 1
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
        elif node.op == "Pow" or node.op in POWERS:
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
