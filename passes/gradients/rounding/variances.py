"""A variance from raw moments, `mean(x*x) - mean(x)**2`, is computed about the mean instead.

Short of an underflow, that form is nowhere less accurate, and the rule for standard scores knows it.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.axes import long_axes, named_axes
from graphfix._analysis.base import Facts
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import ancestors, descendants
from graphfix.passes.gradients.algebra.indexed import Indexed, addends
from graphfix.passes.gradients.algebra.tensors import Tensors, arrange, with_rank
from graphfix.passes.gradients.algebra.terms import ONE
from graphfix.passes.gradients.backward.promises import FINITE, RESTATED
from graphfix.passes.gradients.backward.region import Region, Written, forward_users, scalar
from graphfix.passes.gradients.rounding.bounds import Bounds


@dataclass(frozen=True)
class Variance:
    """`value` is `factor * total((x - mean(x))**2) + constant`, where `total` is the user's own sum or mean of x."""

    value: Value
    total: Node
    factor: float
    constant: float
    is_leading: bool  # the summed axes come first, so the mean lines up with x even without them


def find_variance(facts: Facts, terms: Indexed, start: Value) -> Variance | None:
    """A variance from which the value is made."""

    def behind(value: Value) -> list[Value]:
        return [x for x in ancestors([value], lambda node: terms.is_opened(node.output)) if terms.is_opened(x)]

    for value in (x for x in reversed(behind(start)) if x.op == "Sub" or x.op in kinds.ADDS):
        parts = addends(terms.term(value))
        constant = parts.pop(ONE, 0)
        if (found := Bounds(facts, terms).variance(parts)) is None:
            continue
        atom, scale = found
        for total in (x for x in behind(value) if x.op in kinds.SUMS and len(long_axes(x)) == len(long_axes(value))):
            own = terms.moved(terms.term(total), dict(zip(long_axes(total), long_axes(value))))
            if own.only is atom:
                # The op's input is c times the atom's summand, so on the squares it gives c**2 * share of their sum.
                share = Fraction(1, atom.data) if total.op == "Mean" else 1
                x, axes = total.node.inputs
                is_leading = max(summed := named_axes(facts, x, axes) or [0]) + x.shape.rank < len(summed)
                return Variance(
                    value, total.node, float(scale * share / own.coefficient**2), float(constant), is_leading
                )
    return None


def _with_mean(region: Region, written: Written, value: Value, total: Node) -> tuple[tf.Tensor, tf.Tensor]:
    x, axes = map(Tensors(region, written).plain, (value, total.inputs[1]))
    mean = tf.reduce_mean(x, axes, keepdims=True)
    error = tf.stop_gradient(tf.reduce_mean(x - mean, axes, keepdims=True))
    return x, mean + tf.where(tf.math.is_finite(error), error, tf.zeros([], x.dtype))


def correct_mean(region: Region, variance: Variance, written: Written) -> tuple[tf.Tensor, tf.Tensor]:
    """x and its mean. All users of the user's mean get this one, as a standard score would magnify its rounding."""
    total = variance.total
    x, mean = _with_mean(region, written, total.inputs[0], total)
    if total.op == "Mean":
        own = mean if total.attr("keep_dims", False) else tf.reduce_mean(mean, written(total.inputs[1]))
        written.tensors[region.name(total.output)] = tf.cast(own, total.output.dtype)
        mean = own if variance.is_leading else mean  # `x - mean` is then known for the user's own numerator
    return x, mean


def _unshifted(facts: Facts, region: Region, total: Node) -> tuple[Value, Fraction]:
    """What x was before it was shifted and scaled for this variance alone, and the scale."""
    value, scale, summed = total.inputs[0], Fraction(1), set(named_axes(facts, *total.inputs) or ())
    while value.node in region.nodes and set(forward_users(facts, value)).issubset(region.nodes):
        spread = [x for x in value.node.inputs if x.shape.rank is None or summed.intersection(long_axes(x))]
        if len(spread) != 1 or len(value.node.inputs) != 2 or spread[0].shape != value.shape:
            break
        is_first = spread[0] is value.node.inputs[0]
        number = scalar(facts, value.node.inputs[is_first])
        if value.op in kinds.ADDS or value.op == "Sub":
            scale *= -1 if value.op == "Sub" and not is_first else 1
        elif number and (value.op == "Mul" or (value.op in kinds.DIVISIONS and is_first)):
            scale *= number if value.op == "Mul" else 1 / number
        else:
            break
        value = spread[0]
    return value, scale


def centred(facts: Facts, region: Region, variance: Variance, written: Written) -> tf.Tensor:
    """The new form of the variance."""
    total, (x, mean) = variance.total, correct_mean(region, variance, written)
    axes, keeps, deviations = written(total.inputs[1]), total.attr("keep_dims", False), x - mean
    source, scale = _unshifted(facts, region, total)
    if source is not total.inputs[0]:  # the shift has rounded a small spread to noise
        exact = tf.subtract(*_with_mean(region, written, source, total)) * float(scale)
        deviations -= tf.stop_gradient(deviations - exact)
    squares = (tf.reduce_mean if total.op == "Mean" else tf.reduce_sum)(tf.square(deviations), axes, keeps)
    squares = squares if variance.factor == 1 else squares * variance.factor
    squares = squares + variance.constant if variance.constant else squares
    new = with_rank(arrange(squares, long_axes(total.output), long_axes(variance.value)), variance.value.shape.rank)
    return _nan_as_written(region, total, written, new)


def _nan_as_written(region: Region, total: Node, written: Written, new: tf.Tensor) -> tf.Tensor:
    """Where both forms overflow, the user's is `inf - inf`. A mere infinity would give quiet zeros in what follows."""
    nodes = [node for node in region.nodes if node.op not in kinds.ADDS | {"Sub"}]
    of_mean = descendants([total.output], nodes.__contains__)
    terms = [x for x in of_mean if any(user in region.nodes and user not in nodes for user in x.users)]
    with tf.name_scope(f"{RESTATED}/{FINITE}"):
        for term in map(written, terms):
            is_lost = (new > new.dtype.max) & (tf.abs(term) > term.dtype.max)
            new += tf.where(is_lost, tf.constant(math.nan, new.dtype), tf.zeros([], new.dtype))
    return new
