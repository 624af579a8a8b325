"""Computes a value of a region again as `weight * exp(log)`: one transfer function for each op of `Magnitudes`."""

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.axes import Contraction, contraction
from graphfix._analysis.constants import Constants
from graphfix._engine.rules import Context, Decline
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import postorder
from graphfix.passes.gradients.algebra.norm_guard import guarded_root
from graphfix.passes.gradients.algebra.powers import POWERS, power_of
from graphfix.passes.gradients.algebra.rational import ONE, Exponent, Polynomial, Rational
from graphfix.passes.gradients.backward.region import (
    Region,
    Written,
    data_inputs,
    is_formula,
    rerun,
    scalar,
    working_type,
)
from graphfix.passes.gradients.overflow import magnitudes
from graphfix.passes.gradients.overflow.magnitudes import Magnitudes
from graphfix.passes.gradients.overflow.scaled import LogArithmetic, Scaled, exp, is_infinite

_MOST_PRODUCTS = 1 << 16  # a matrix product of more terms is not written out term by term
_HEADROOM = 0.45  # the share of the exponent's range that each operand of a larger product may keep


def operands(found: Magnitudes, value: Value) -> list[Value]:
    """The values whose log form is needed for this one's."""
    node = value.node
    if not found(value).wide or found(value).ratio or node.op in ("Exp", "Softmax", "Softplus"):
        return []
    if energy := guarded_root(found.facts, node):
        return [energy]
    return node.inputs[:1] if node.op == "Pow" else data_inputs(node)


def factors_of(found: Magnitudes, value: Value) -> Value | None:
    """The plain product or quotient in a long product. Each operand gets a log, lest a curvature underflow between."""
    factors = value.node.inputs[0] if value.op in kinds.LONG_PRODUCTS and found(value).wide else None
    is_product = factors is not None and factors.op in ("Mul", "RealDiv") and not found(factors).wide
    return factors if is_product and factors and is_formula(found.facts, factors.node) else None


def weights(found: Magnitudes, region: Region) -> list[Value]:
    """The inputs that the log form multiplies or adds as they are, unlike those that it takes for exponents."""
    inner = [node.output for node in region.nodes]
    read = [x for value in inner for x in operands(found, value)]
    read += [x for value in inner if (factors := factors_of(found, value)) for x in factors.node.inputs]
    return [x for x in dict.fromkeys(read) if x in region.inputs]


class LogForm:
    def __init__(self, context: Context, region: Region, written: Written) -> None:
        self.facts, self.written, self.offline = context.facts, written, context.options.offline
        self.magnitudes = context.facts[Magnitudes]
        self.math = LogArithmetic(working_type([*region.inputs, *(node.output for node in region.nodes)]))
        self._name = region.name
        self._forms: dict[Value, Scaled] = {}
        self._plain: dict[Value | Exponent, tf.Tensor] = {}

    def __call__(self, value: Value) -> Scaled:
        for part in postorder([value], lambda x: operands(self.magnitudes, x)):
            if self._name(part) not in self._forms:
                self._forms[self._name(part)] = self._compute(part)
        return self._forms[self._name(value)]

    def plain(self, value: Value) -> tf.Tensor:
        if (name := self._name(value)) not in self._plain:
            tensor = self.written(value)
            self._plain[name] = tf.cast(tensor, self.math.dtype) if tensor.dtype.is_floating else tensor
        return self._plain[name]

    def of_ratio(self, ratio: Rational) -> Scaled:
        assert ratio.exponent is not None
        x, number = self._exponent(ratio.exponent), self.math.number
        if len(ratio.factors) + bool(ratio.power and ratio.top_power) < 2:
            return self._factors(ratio, x)
        # Each polynomial is divided by its largest power of E, so that large logs cancel exactly, and their slopes too.
        is_positive = x > 0
        up, down = exp(tf.where(is_positive, x, number(0))), exp(tf.where(is_positive, number(0), x))

        def growing(rate_up: Fraction, rate_down: Fraction) -> Scaled:
            parts = [side ** float(rate) for side, rate in ((up, rate_up), (down, rate_down)) if rate]
            return math.prod(parts, start=Scaled())

        found = self.math.constant(ratio.coefficient) * growing(ratio.top_power, ratio.power)
        for polynomial, times in ratio.factors:
            top = polynomial[-1][0]
            factor = self._sum(polynomial, [growing(power - top, power) for power, _ in polynomial])
            if ratio.is_positive and ratio.top_power == -ratio.power:  # as one log, its slope cancels exactly at 0
                factor = exp(self.math.log(factor))
            found *= factor**times
        return found

    def _factors(self, ratio: Rational, x: tf.Tensor) -> Scaled:
        power, found = ratio.power, self.math.constant(ratio.coefficient)
        for polynomial, times in ratio.factors:
            top, last = polynomial[-1]
            if abs(power + top * times) < abs(power):  # `E / (1 + E)` is best written as `1 / (1 + 1 / E)`
                polynomial = tuple((own - top, c / last) for own, c in reversed(polynomial))
                power, found = power + top * times, found * self.math.constant(last) ** times
            powers = [exp(x) ** float(own) if own else Scaled() for own, _ in polynomial]
            found *= self._sum(polynomial, powers) ** times
        return exp(x) ** float(power) * found if power or not ratio.factors else found

    def _sum(self, polynomial: Polynomial, powers: list[Scaled]) -> Scaled:
        """The polynomial, given the power of E in each of its terms."""
        terms = [self.math.constant(abs(c)) * power for (_, c), power in zip(polynomial, powers)]
        is_difference = polynomial[-1][1] < 0  # then it has two terms
        return self.math.subtract(*terms) if is_difference else self.math.add(terms)

    def _exponent(self, exponent: Exponent) -> tf.Tensor:
        x = self.plain(exponent.value)
        if exponent.gaussian and exponent not in self._plain:
            infinite = is_infinite(x)  # as an outer cut point is; its slope would be 0 * inf
            finite = tf.where(infinite, self.math.number(0), x)
            log_odds = self.math.log_erfc(-finite) - self.math.log_erfc(finite)
            self._plain[exponent] = tf.where(infinite, tf.stop_gradient(x), log_odds)
        return self._plain.get(exponent, x)

    def _compute(self, value: Value) -> Scaled:
        node, op, known, math_ = value.node, value.op, self.magnitudes(value), self.math
        if not known.wide:
            number = scalar(self.facts, value)
            return math_.constant(number) if number else Scaled(weight=self.plain(value))
        if known.ratio is not None:
            return self.of_ratio(known.ratio)
        if op in ("Exp", "Softmax", "Softplus"):
            logs = {"Exp": tf.identity, "Softmax": tf.nn.log_softmax, "Softplus": math_.log_softplus}
            return exp(logs[op](self.plain(node.inputs[0])))
        parts = [self._forms[self._name(operand)] for operand in operands(self.magnitudes, value)]
        first, last = parts[0], parts[-1]

        def again(*tensors: tf.Tensor) -> tf.Tensor:
            given = iter(tensors)
            return rerun(node, [next(given) if x in data_inputs(node) else self.plain(x) for x in node.inputs])[
                value.index
            ]

        if op in ("Identity", "Cast", "Abs"):  # an Abs gets here only if its operand is positive
            return first
        if guarded_root(self.facts, node):
            return first**0.5
        if op == "Sqrt" and first.weight is not None:  # its gradient at 0 is not that of a power
            return replace(replace(first, weight=None) ** 0.5, weight=tf.sqrt(first.weight))
        if op == "Neg":
            return first * math_.constant(-1)
        if op == "Mul" or op in kinds.DIVISIONS:
            return first * (last if op == "Mul" else last**-1)
        if op == "Pow" or op in POWERS:
            power = power_of(self.facts, node)
            return math_.power(first, self.plain(node.inputs[1])) if power is None else first ** float(power)
        if op in magnitudes.ADDS:
            return math_.add(parts)
        if op == "Sub":
            return self._subtract(node, first, last)
        if op in kinds.EXTREMES:
            return exp(again(math_.log(first)))
        if op in magnitudes.MOVES:
            return math_.move(first, again)
        if op in kinds.STACKS or op == "SelectV2":
            return self._join(parts, again)
        if op in kinds.SUMS:
            return math_.total(first, self.plain(node.inputs[1]), node.attr("keep_dims", False), again)
        if op in kinds.SEGMENT_SUMS:
            return self._segment_sum(node, first, again)
        if op == "Cumsum":
            return self._running_sum(node, first)
        if op in kinds.LONG_PRODUCTS:
            if factors := factors_of(self.magnitudes, value):
                first, last = (math_.as_log(self.plain(x)) for x in factors.node.inputs)
                return self._total_log(node, first * (last if factors.op == "Mul" else last**-1), again)
            return self._product(node, first, again)
        product = contraction(node)
        assert product is not None
        return self._contract(node, product, parts, again)

    def _subtract(self, node: Node, first: Scaled, last: Scaled) -> Scaled:
        """Two probabilities near 1, such as two values of a CDF, differ by what their small complements do."""
        logs = [self.math.log(first), self.math.log(last)]
        ratios = [self.magnitudes(value).ratio for value in node.inputs]
        complements = [ONE.plus(-ratio) if ratio and ratio.exponent else None for ratio in ratios]
        if len(small := [self.of_ratio(ratio) for ratio in complements if ratio and ratio.is_positive]) == 2:
            near_one = logs[0] > -math.log(2)
            logs = [tf.where(near_one, self.math.log(other), log) for log, other in zip(logs, small[::-1])]
        difference = self.math.subtract(*map(exp, logs))
        if all(ratio and not ratio.factors for ratio in ratios):  # the logs are the user's own exponents
            return difference
        # Two logs that differ by no more than their own rounding do not show which number is larger.
        is_noise = tf.abs(logs[0] - logs[1]) < 4 * self.math.limits.eps * tf.minimum(*map(tf.abs, logs))
        noise = tf.stop_gradient(tf.where(is_noise, difference.weight, self.math.number(0)))
        return replace(difference, weight=difference.weight - noise)  # 0, with the slopes of its two terms

    def _join(self, parts: list[Scaled], again: Callable[..., tf.Tensor]) -> Scaled:
        if all(part.weight is None for part in parts):
            return exp(again(*map(self.math.exponent, parts)))
        spread = [self.math.spread(replace(part, weight=self.math.factor(part), divides=False)) for part in parts]
        return exp(*(again(*column) for column in zip(*spread)))

    def _segment_sum(self, node: Node, x: Scaled, again: Callable[..., tf.Tensor]) -> Scaled:
        ids, *count = map(self.plain, node.inputs[1:])
        size = self.math.size(x)
        shift = self.math.shift(
            tf.math.unsorted_segment_max(size, ids, *count) if count else tf.math.segment_max(size, ids)
        )
        own = tf.gather(shift, tf.maximum(ids, 0))
        if count:  # an element with a negative id is dropped, and is shifted by its own size lest it overflow
            dropped = tf.reshape(
                ids < 0, tf.concat([tf.shape(ids), tf.ones([tf.rank(size) - tf.rank(ids)], tf.int32)], 0)
            )
            own = self.math.shift(tf.where(dropped, size, own))
        return exp(shift, again(self.math.below(x, own)))

    def _running_sum(self, node: Node, x: Scaled) -> Scaled:
        """TensorFlow's own op is the last resort: TFLite lacks it, and its derivatives lose digits or are NaN."""
        axis, shape = self.facts[Constants](node.inputs[1]), node.output.shape
        length = None if axis is None or shape.rank is None else shape[int(axis)]
        ends = node.attr("exclusive", False), node.attr("reverse", False)
        if x.weight is None and not ends[0] and length is None and not self.offline:
            return exp(tf.math.cumulative_logsumexp(self.math.exponent(x), self.plain(node.inputs[1]), *ends))
        if axis is None or not length:
            advice = "Write it with tf.math.cumulative_logsumexp, or give that axis a fixed length."
            raise Decline("This running sum of exponentials can overflow, and its length is not known.", advice, node)
        return self.math.running_total(x, int(axis), length, *ends)

    def _product(self, node: Node, x: Scaled, again: Callable[..., tf.Tensor]) -> Scaled:
        if x.weight is not None:
            x = replace(x, weight=None, divides=False) * self.math.as_log(self.math.factor(x))
        return self._total_log(node, x, again)

    def _total_log(self, node: Node, x: Scaled, again: Callable[..., tf.Tensor]) -> Scaled:
        """A long product of numbers whose weights are only signs and zeros."""
        log, weight = self.math.spread(x)
        axes = self.plain(node.inputs[1])

        def total(terms: tf.Tensor) -> tf.Tensor:
            if node.op == "Prod":
                return tf.reduce_sum(terms, axes, node.attr("keep_dims", False))
            return tf.cumsum(terms, axes, node.attr("exclusive", False), node.attr("reverse", False))

        whole = self.math.whole_part(log)  # whole numbers add up without rounding
        fraction = self.math.exponent(x * exp(whole) ** -1)
        return exp(total(whole)) * exp(total(fraction), None if weight is None else again(weight))

    def _contract(
        self, node: Node, product: Contraction, parts: list[Scaled], again: Callable[..., tf.Tensor]
    ) -> Scaled:
        labels = [*product.result, *product.summed]
        axes = list(range(len(product.result), len(labels)))

        def aligned(position: int) -> Callable[[tf.Tensor], tf.Tensor]:
            own = product.operands[position]
            order = [own.index(label) for label in labels if label in own]
            return lambda x: tf.transpose(x, order)[tuple(slice(None) if label in own else None for label in labels)]

        sizes = [(label, n) for own, x in zip(product.operands, node.inputs) for label, n in zip(own, x.shape)]
        lengths = [max(n or math.inf for other, n in sizes if other == label) for label in labels]
        if math.prod(lengths) <= _MOST_PRODUCTS:
            terms = self.math.move(parts[0], aligned(0)) * self.math.move(parts[1], aligned(1))
            return self.math.total(terms, tf.constant(axes, tf.int32), False, lambda x: tf.reduce_sum(x, axes))
        # Each operand is shifted as a whole along the summed axes, and no farther than it must be.
        limit, values, shifts = math.log(self.math.limits.max), [], []
        for position, part in enumerate(parts):
            if not part.terms:
                values.append(self.math.value(part))
                continue
            summed = [product.axis(position, label) for label in product.summed if label in product.operands[position]]
            largest = tf.reduce_max(self.math.size(part), summed, keepdims=True)
            shift = self.math.shift(largest - tf.minimum(tf.maximum(largest, 0), _HEADROOM * limit))
            values.append(self.math.below(part, shift))
            shifts.append(tf.squeeze(aligned(position)(shift), axes))
        total, shift = again(*values), sum(shifts[1:], shifts[0])
        # Where the largest terms have weight 0, the rest may have underflowed. That must not pass for a result.
        unsure = (tf.abs(total) < self.math.limits.tiny / self.math.limits.eps) & (shift > (1 - _HEADROOM) * limit)
        return exp(shift, tf.where(unsure, self.math.number(math.nan), total))
