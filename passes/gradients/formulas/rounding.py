"""Rounding past a range: a root or an angle whose input is provably inside its domain, though not in floats."""

import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, named_repair, rule
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import ancestors, descendants
from graphfix.passes.gradients.analysis.promises import FINITE, NONZERO
from graphfix.passes.gradients.analysis.ranges import Ranges
from graphfix.passes.gradients.formulas.axes import long_axes
from graphfix.passes.gradients.formulas.bounds import Bound, Bounds, Indexed, addends
from graphfix.passes.gradients.formulas.magnitudes import power_of
from graphfix.passes.gradients.formulas.region import Region, Written, is_formula, restate
from graphfix.passes.gradients.formulas.tensors import Tensors, arrange, call, opened_region, with_rank
from graphfix.passes.gradients.formulas.terms import ONE
from graphfix.passes.gradients.gradient_edits import FORMULAS

_ANGLES = frozenset({"Acos", "Asin"})
_OPS = _ANGLES | {"Sqrt", "Rsqrt", "Pow", "Log"}
_SLACK = 1 / 16  # of a bounded range: a value that is farther out was not put there by rounding
_NEAREST = 12

_FAULT = "The input of this op is inside its domain in real numbers, but can round to the edge of it or past it."
_ADVICE = "Compute the difference first and square it, as in tf.norm(a - b), or take the angle with atan2."

expanded_distance = named_repair(
    "expanded-distance",
    "Treat the root of an expanded squared distance, or of `mean(x*x) - mean(x)**2`, as the norm that it is.",
    promise=Promise.KEEPS_FINITE_VALUES,
    group=FORMULAS,
)


def within_range(
    function: Callable[[tf.Tensor], tf.Tensor],
    x: tf.Tensor,
    edges: Sequence[tuple[float, int]],
    inside: float,
    slack: float,
) -> tf.Tensor:
    """The function of x, which is taken to be at an edge if it is at most `slack` past it. There its gradient is 0.

    Each edge comes with the side that is outside: -1 for below. `inside` is a point where the slope is finite.
    """
    reached = [
        (x >= edge) & (x < edge + slack) if side > 0 else (x <= edge) & (x > edge - slack) for edge, side in edges
    ]
    with tf.name_scope(NONZERO if inside else FINITE):
        result = function(
            tf.where(reached[0] | reached[-1] if reached[1:] else reached[0], tf.constant(inside, x.dtype), x)
        )
    for (edge, _), there in zip(edges, reached):
        result = tf.where(there, function(tf.constant(edge, x.dtype)), result)
    return result


@rule("rounded-range", on=_OPS, promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def rounded_range(node: Node, context: Context) -> Outcome | None:
    """Keep a cosine, a variance or a haversine inside the range that it has in real numbers. No epsilon is added."""
    facts = context.facts
    if not _edges(facts, node) or not is_formula(facts, node):
        return None
    is_square = math.isinf(_bound(facts, node).high)
    name = expanded_distance.name if is_square else None
    if is_square and not facts.is_on(expanded_distance.name):
        return None
    if is_square and _centre_variance(node, context):
        message = "This variance was a difference of raw moments, which can round below 0."
        return Repaired(f"{message} It is now the mean square about the mean.", rule=name)
    # In asin(sqrt(h)), the proof for the arcsine is lost once the root is guarded.
    later = itertools.islice(descendants([node.output], lambda user: user.op in kinds.ELEMENTWISE), _NEAREST)
    for each in [value.node for value in later if value.op in _OPS and is_formula(facts, value.node)][::-1]:
        if edges := _edges(facts, each):
            _clamp(each, edges, context)
    return Repaired(
        f"{_FAULT} It is now held to its range, with gradient 0 at the edge; no epsilon was added.", rule=name
    )


def _bound(facts: Facts, node: Node) -> Bound:
    return facts[Bounds](facts[Indexed].term(node.inputs[0]))


def _edges(facts: Facts, node: Node) -> list[tuple[float, int]]:
    """The ends of the input's real range that rounding can take to the edge of the op's domain."""
    power, known = power_of(facts, node), facts[Ranges](node.inputs[0])
    domain = {-1: -1.0, 1: 1.0} if node.op in _ANGLES else {-1: 0.0}
    reachable = [side for side, edge in domain.items() if (known.low <= edge if side < 0 else known.high >= edge)]
    is_root = power is not None and power % 1 != 0
    if not reachable or not node.output.dtype.is_floating or (node.op == "Pow" and not is_root):  # type: ignore[union-attr]
        return []
    if node.op not in _ANGLES and (not known.zero or not _is_clamped(node.inputs[0])) and known.low >= 0:
        return []
    bound, found = _bound(facts, node), []
    for side in reachable:
        end, tight = (bound.low, bound.tight_low) if side < 0 else (bound.high, bound.tight_high)
        margin = (domain[side] - end) * side
        is_pole = not margin and node.op not in _ANGLES and (power or 0) <= 0
        if tight and 0 <= margin <= _SLACK**2 * (bound.high - bound.low) and bound.low < bound.high and not is_pole:
            found.append((end, side))
    return found


def _is_clamped(value: Value) -> bool:
    """Whether the user's own clamp may be what keeps the value from being negative. A sum of squares needs none."""
    near = itertools.islice(ancestors([value], lambda node: node.op not in ("Square", "Abs")), _NEAREST)
    return any(x.op in kinds.CLAMPS for x in near)


def _clamp(node: Node, edges: list[tuple[float, int]], context: Context) -> None:
    bound = _bound(context.facts, node)
    region = Region(context.facts, node.output, lambda value: False)

    def build(written: Written) -> tf.Tensor:
        x, *others = map(written, node.inputs)
        slack = _SLACK * (bound.high - bound.low)
        return within_range(lambda y: call(node.op, y, *others), x, edges, 0 if node.op in _ANGLES else 1, slack)

    restate(context, region, build, _FAULT, _ADVICE)


def _centre_variance(node: Node, context: Context) -> bool:
    """Clamping is not enough for a variance, since the digits that cancel are also lost when it stays above 0."""
    facts, terms = context.facts, context.facts[Indexed]
    near = [x for x in itertools.islice(ancestors(node.inputs[:1]), 4 * _NEAREST) if terms.is_opened(x)]
    for value in (x for x in reversed(near) if x.op == "Sub" or x.op in kinds.ADDS):
        parts = addends(terms.term(value))
        constant = parts.pop(ONE, 0)
        if (found := facts[Bounds].variance(parts)) is None:
            continue
        atom, scale = found
        region = opened_region(facts, terms, value)
        for total in (each for each in region.nodes if each.op in kinds.SUMS):
            own = terms.term(total.output)
            axes = dict(zip(long_axes(total.output), long_axes(value)))
            same_shape = len(long_axes(total.output)) == len(long_axes(value))
            if same_shape and (own := terms.moved(own, axes)).only is atom:
                # The op's input is c times the atom's summand, so on the squares it gives c**2 * share of their sum.
                share = Fraction(1, atom.data) if total.op == "Mean" else 1
                factor = scale * share / own.coefficient**2
                restate(context, region, _centred(region, total, float(factor), float(constant)), _FAULT, _ADVICE)
                return True
    return False


def _centred(region: Region, total: Node, factor: float, constant: float) -> Callable[[Written], tf.Tensor]:
    def build(written: Written) -> tf.Tensor:
        x, axes = map(Tensors(region, written).plain, total.inputs)
        mean = tf.reduce_mean(x, axes, keepdims=True)
        mean += tf.stop_gradient(tf.reduce_mean(x - mean, axes, keepdims=True))  # the rounding error of that sum
        if total.op == "Mean":  # a standard score divides the same error by the deviation, so all users get this mean
            own = mean if total.attr("keep_dims", False) else tf.reduce_mean(mean, axes)
            written.tensors[region.name(total.output)] = tf.cast(own, total.output.dtype)
        x -= mean
        reduce = tf.reduce_mean if total.op == "Mean" else tf.reduce_sum
        squares = reduce(tf.square(x), axes, total.attr("keep_dims", False))
        variance = squares if factor == 1 else squares * factor
        variance = arrange(
            variance + constant if constant else variance, long_axes(total.output), long_axes(region.result)
        )
        return with_rank(variance, region.result.shape.rank)

    return build
