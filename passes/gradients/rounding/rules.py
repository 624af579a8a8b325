"""Rounding past a range: a root or an angle whose input is provably inside its domain, though not in floats.

Near the edge of the domain the input has lost its digits, and a clamp would not bring them back. There the op is
computed from the input's gap: its distance from the edge, in a form in which nothing cancels.
"""

import functools
import math
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, named_repair, rule
from graphfix._ir.graph import Node, Value
from graphfix.passes.gradients.algebra.indexed import Indexed
from graphfix.passes.gradients.algebra.powers import power_of
from graphfix.passes.gradients.algebra.tensors import call, opened_region, with_rank
from graphfix.passes.gradients.algebra.terms import HALF
from graphfix.passes.gradients.backward.edits import FORMULAS
from graphfix.passes.gradients.backward.promises import FINITE, NONZERO, RESTATED, is_promised
from graphfix.passes.gradients.backward.region import Region, Written, forward_users, is_formula
from graphfix.passes.gradients.backward.restating import restate
from graphfix.passes.gradients.backward.shortcut import Shortcut
from graphfix.passes.gradients.norms.kinks import may_be_flat_in_norm
from graphfix.passes.gradients.ranges.ranges import Ranges
from graphfix.passes.gradients.rounding.bounds import Bounds
from graphfix.passes.gradients.rounding.distances import UNKNOWN, ZERO, Measured, cancelling_share
from graphfix.passes.gradients.rounding.gaps import Gap, nearer
from graphfix.passes.gradients.rounding.meter import Meter
from graphfix.passes.gradients.rounding.operands import formula_of, shortest_reading
from graphfix.passes.gradients.rounding.variances import Variance, centred, correct_mean, find_variance

_OPS = kinds.ARCS | {"Sqrt", "Rsqrt", "Pow", "Log"}
_WIDEST_MARGIN = 1 / 256  # of a bounded range: rounding does not cross a wider one

_FAULT = "The input of this op is inside its domain in real numbers, but can round to the edge of it or past it."
_ADVICE = "Compute the difference first and square it, as in tf.norm(a - b), or take the angle with atan2."

expanded_distance = named_repair(
    "expanded-distance",
    "Treat the root of an expanded squared distance, or of `mean(x*x) - mean(x)**2`, as the norm that it is.",
    promise=Promise.KEEPS_FINITE_VALUES,
    group=FORMULAS,
)


@dataclass(frozen=True)
class _Edge:
    """An end of the input's real range, which rounding can take to the edge of the op's domain or past it."""

    side: int  # -1 for the low end, 1 for the high one, and 0 for whichever is nearer
    margin: float  # how far the end is inside the domain
    gap: Gap = field(compare=False)


# Users come first: in asin(sqrt(h)), the proof for the arcsine is lost once the root is restated.
@rule("rounded-range", on=_OPS, promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS, users_first=True)
def rounded_range(node: Node, context: Context) -> Outcome | None:
    """Near the end of its range, compute a cosine, a distance or a haversine from differences. No epsilon is added."""
    facts = context.facts
    terms = shortest_reading(facts, node, functools.partial(_edge, facts, node)) if _is_at_risk(facts, node) else None
    if terms is None or (edge := _edge(facts, node, terms)) is None or not is_formula(facts, node):
        return None
    is_square = math.isinf(Bounds(facts, terms)(terms.term(node.inputs[0])).high)
    name = expanded_distance.name if is_square else None
    if is_square and not facts.is_on(expanded_distance.name):
        return None
    variance = find_variance(facts, terms, node.inputs[0]) if is_square else None
    # A variance may underflow, and its root must not then pass for 0. Beside an epsilon or in a divisor it cannot.
    if variance and (edge.margin or _only_divides(facts, node.output)):
        region = opened_region(facts, terms, variance.value)
        restate(context, region, functools.partial(centred, facts, region, variance), _FAULT, _ADVICE)
        message = "This variance was a difference of raw moments, which can round below 0."
        return Repaired(f"{message} It is now the mean square about the mean.", rule=name)
    region = _region(facts, terms, node)
    restate(context, region, functools.partial(_build, facts, region, terms, edge, variance), _FAULT, _ADVICE)
    return Repaired(f"{_FAULT} Near the edge it is now computed from differences; no epsilon was added.", rule=name)


def _is_at_risk(facts: Facts, node: Node) -> bool:
    if not node.output.dtype.is_floating or is_promised(node):  # type: ignore[union-attr]
        return False
    known = facts[Ranges](node.inputs[0])
    if node.op in kinds.ARCS:
        return known.low <= -1 or known.high >= 1
    return (known.low < 0 or known.zero) and (node.op != "Pow" or (power_of(facts, node) or 0) % 1 != 0)


def _only_divides(facts: Facts, value: Value) -> bool:
    users = forward_users(facts, value)
    return bool(users) and all(user.op in kinds.DIVISIONS and user.inputs[0] is not value for user in users)


def _edge(facts: Facts, node: Node, terms: Indexed) -> _Edge | None:
    known, bound = facts[Ranges](node.inputs[0]), Bounds(facts, terms)(terms.term(node.inputs[0]))
    if node.op in kinds.ARCS:
        ends = [(-1, bound.low + 1, bound.low_gap if known.low <= -1 else None)]
        ends += [(1, 1 - bound.high, bound.high_gap if known.high >= 1 else None)]
    else:
        is_pole = not bound.low and (power_of(facts, node) or 0) <= 0
        ends = [] if is_pole else [(-1, bound.low, bound.low_gap)]
    widest = _WIDEST_MARGIN * (bound.high - bound.low)
    edges = [_Edge(side, margin, gap) for side, margin, gap in ends if gap and widest and 0 <= margin <= widest]
    if len(edges) == 2 and edges[0].margin == edges[1].margin:
        return _Edge(0, edges[0].margin, nearer(edges[1].gap, edges[0].gap))
    return min(edges, key=lambda edge: edge.margin, default=None)


def _region(facts: Facts, terms: Indexed, node: Node) -> Region:
    return Region(facts, node.output, set(formula_of(terms, node)).__contains__)


def _coarsest_share(region: Region) -> float:
    return max(cancelling_share(node.output.dtype) for node in region.nodes)


def _build(
    facts: Facts, region: Region, terms: Indexed, edge: _Edge, variance: Variance | None, written: Written
) -> Shortcut:
    if variance and not set(forward_users(facts, variance.total.output)).issubset(region.nodes):
        correct_mean(region, variance, written)
    node, meter = region.result.node, Meter(region, written, terms)
    x, *others = map(written, node.inputs)
    share = _coarsest_share(region)

    def as_written(operand: tf.Tensor) -> tf.Tensor:
        with tf.name_scope(f"{RESTATED}/{FINITE if node.op in kinds.ARCS else NONZERO}"):
            return call(node.op, operand, *others)

    with tf.name_scope(f"{RESTATED}/{NONZERO}"):  # the meter guards its own divisions, so no other rule need
        distance, size = meter.plain(node.inputs[0]), edge.gap.size(meter)
        if node.op in kinds.ARCS:
            distance, size = 1 - (distance * edge.side if edge.side else tf.abs(distance)), tf.maximum(size, 1)
        limit = meter.finite(size) * share
        meter.near, meter.deep = distance <= limit, distance <= limit * share
        gap, known = edge.gap.measure(meter), edge.gap.always_zero(meter)
        if not edge.margin and (written.twice_here or (written.twice and may_be_flat_in_norm(facts, node))):
            # A root of exactly 0 has no curvature to hand on. Where the user's own misses 0 by a rounding, it has.
            gap = Measured(gap.value, tf.where(tf.equal(gap.state, ZERO) & (distance > 0), UNKNOWN, gap.state))

    def repaired(used: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
        with tf.name_scope(f"{RESTATED}/{FINITE}"):
            used, value = (with_rank(part, x.shape.rank) for part in (used, value))
            if node.op == "Acos":
                value = tf.where(x > 0, value, math.pi - value)
            elif node.op == "Asin":
                value = tf.where(x > 0, math.pi / 2 - value, value - math.pi / 2)
            rest = as_written(tf.where(used, tf.constant(0.5, x.dtype), x))
            if facts[Ranges](node.inputs[0]).nonfinite:  # the rule for zero weights would guard a product
                return tf.where(used, tf.cast(value, x.dtype), rest)
            # Inside a branch, the gradient of a select passes for that of a mask. Both sides are finite where unwanted.
            weight = tf.cast(used, x.dtype)
            with tf.name_scope(NONZERO if edge.margin and power_of(facts, node) else FINITE):
                return tf.cast(value, x.dtype) * weight + rest * (1 - weight)

    with tf.name_scope(f"{RESTATED}/{FINITE}"):
        general = repaired(*_from_gap(facts, node, edge, gap, written.twice))
        if known is None:
            return Shortcut(general, ~meter.near, lambda: as_written(x))
        # A matrix of all pairs always has its diagonal at the edge, and must not lose its shortcut by that.
        known &= meter.near
        at_edge = _from_distance(facts, node, meter.number(edge.margin))
        return Shortcut(
            general, ~meter.near | known, lambda: repaired(known, tf.where(known, at_edge, meter.number(0)))
        )


def gap_below_one(context: Context, angle: Node) -> Value | None:
    """For an arccosine whose input k is provably at most 1: `1 - k` with all its digits, as a constant.

    It is NaN where k is near 1 and the gap cannot be measured.
    """
    facts, cosine = context.facts, angle.inputs[0]

    def top(terms: Indexed) -> _Edge | None:
        bound = Bounds(facts, terms)(terms.term(cosine))
        return _Edge(1, 1 - bound.high, bound.high_gap) if bound.high_gap and bound.high <= 1 else None

    if (terms := shortest_reading(facts, angle, top)) is None or (edge := top(terms)) is None:
        return None
    region = _region(facts, terms, angle)
    share = _coarsest_share(region)

    def measure(*inputs: tf.Tensor) -> tf.Tensor:
        with tf.name_scope(f"{RESTATED}/{NONZERO}"):
            meter = Meter(region, Written(region, inputs), terms)
            rough = 1 - meter.plain(cosine)
            limit = meter.finite(tf.maximum(edge.gap.size(meter), 1)) * share
            meter.near, meter.deep = rough <= limit, rough <= limit * share
            gap = edge.gap.measure(meter)
            precise = tf.where(gap.state < UNKNOWN, gap.value + edge.margin, meter.number(math.nan))
        with tf.name_scope(RESTATED):
            return tf.stop_gradient(with_rank(tf.where(meter.near, precise, rough), cosine.shape.rank))

    return context.edit.emit(measure, *region.inputs, like=angle)


def _from_distance(facts: Facts, node: Node, distance: tf.Tensor) -> tf.Tensor:
    """The op, given how far its input is from the edge of the domain. An angle is counted from that edge."""
    if node.op in kinds.ARCS:
        return 2 * tf.asin(tf.sqrt(distance / 2))
    return distance ** float(power_of(facts, node) or 0) if node.op == "Pow" else call(node.op, distance)


def _from_gap(facts: Facts, node: Node, edge: _Edge, gap: Measured, twice: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """Where the op can be computed from the gap, and what it gives there."""
    distance, power = gap.value + edge.margin if edge.margin else gap.value, power_of(facts, node)
    zero, one = tf.zeros([], distance.dtype), tf.ones([], distance.dtype)
    is_apart = (gap.state < UNKNOWN) & (distance > np.finfo(distance.dtype.as_numpy_dtype).tiny)
    is_apart &= distance < (1 if node.op in kinds.ARCS else math.inf)
    with tf.name_scope(NONZERO):
        value = _from_distance(facts, node, tf.where(is_apart, distance, one))
    if edge.margin:
        return is_apart, value
    is_tip, at_tip = tf.equal(gap.state, ZERO), zero
    if power is not None and power < HALF:  # below the root of a square, the slope is really infinite
        at_tip = tf.where(is_tip, tf.where(is_tip, distance, one) ** float(power), zero)
    elif twice:
        # The slope is 0 by convention. What follows may have a curvature there, so that must be NaN and not 0.
        at_tip = tf.where(is_tip, tf.where(is_tip, distance, one) ** 1.5, zero)
    return is_apart | (gap.state <= ZERO), tf.where(is_apart, value, at_tip)
