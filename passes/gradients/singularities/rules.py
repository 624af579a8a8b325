"""Removable singularities: a formula that is 0 / 0 at a point, or has slope 0 * inf there, and yet has a limit."""

import functools
from collections.abc import Hashable, Iterable
from fractions import Fraction

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.axes import long_axes
from graphfix._analysis.base import Facts
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import skip
from graphfix._ir.paths import postorder
from graphfix.passes.gradients.algebra.powers import power_of
from graphfix.passes.gradients.algebra.tensors import opened_region
from graphfix.passes.gradients.algebra.terms import Atom, Term, leaves
from graphfix.passes.gradients.backward.choice import Choice
from graphfix.passes.gradients.backward.edits import FORMULAS
from graphfix.passes.gradients.backward.marked_tanh import unmark
from graphfix.passes.gradients.backward.promises import KEPT, OFF_ZERO, is_promised
from graphfix.passes.gradients.backward.region import Region, Written, working_type
from graphfix.passes.gradients.backward.restating import restate
from graphfix.passes.gradients.backward.shortcut import Shortcut
from graphfix.passes.gradients.norms.half_norm import widen_norm
from graphfix.passes.gradients.overflow.magnitudes import Magnitudes
from graphfix.passes.gradients.ranges.ranges import Ranges
from graphfix.passes.gradients.rounding.rules import gap_below_one
from graphfix.passes.gradients.singularities.factored import ANGLES, DIVIDING, Factored
from graphfix.passes.gradients.singularities.near_point import NearPoint, Smooth
from graphfix.passes.gradients.singularities.surroundings import Surroundings, is_open
from graphfix.passes.gradients.singularities.vanishing import Factoring, Vanishing

_OPS = DIVIDING | {"Square", *ANGLES, *ANGLES.values()}
_FEW_HEADS = 3  # a formula with more parts to restate, as a rotation matrix has, would need too many conditionals

_FAULT = "This formula is 0 / 0, or has the slope 0 * inf, at a point where it has a limit."
_ADVICE = "Near that point, select its Taylor series with tf.where, and keep the division away from 0 with another."


@rule("removable-singularity", on=_OPS, promise=Promise.KEEPS_FINITE_VALUES, group=FORMULAS)
def removable_singularity(node: Node, context: Context) -> Outcome | None:
    """Give `sin(t) / t`, Rodrigues' formula, `acos(c)**2` and their kin their limits, from a series near the point."""
    facts = context.facts
    if not _may_be_singular(facts, node) or not is_open(facts, node):
        return None
    around = Surroundings(facts, node)
    terms = Factored(facts, around.opened)
    if not around.opened or not (heads := _heads(terms, list(around.later))):
        return None
    regions = [opened_region(facts, terms, value) for value, _ in heads]
    roots = [x for region in regions for x in region.nodes if x.op in kinds.ROOTS]
    if any(widen_norm(root, context) for root in roots):  # no rule could reach its squares behind the gates
        facts.module.restructurings += 1
        return removable_singularity.apply(node, context)
    if unmark(context, [x for region in regions for x in region.closed_to]):
        return removable_singularity.apply(node, context)
    for value, factoring in heads:
        if value.node.alive:
            region = opened_region(facts, terms, value)
            angles = {region.name(each.inputs[0]): each for each in region.nodes if each.op == "Acos"}
            gaps = {cosine: gap for cosine, angle in angles.items() if (gap := gap_below_one(context, angle))}
            region.inputs += gaps.values()
            build = functools.partial(_build, terms, region, factoring, gaps, len(heads) <= _FEW_HEADS)
            copies = restate(context, region, build, _FAULT, _ADVICE)
            terms.opened.update(copy.node for old, copy in copies.items() if old.node in terms.opened)
    return Repaired(f"{_FAULT} Near that point it is now computed from its series.")


def _may_be_singular(facts: Facts, node: Node) -> bool:
    if not node.output.dtype.is_floating or is_promised(node):  # type: ignore[union-attr]
        return False
    operand = facts[Ranges](node.inputs[node.op in kinds.DIVISIONS])
    if operand.low == operand.high:
        return False
    if node.op in ANGLES:
        return operand.includes(1)
    if power_of(facts, node) == 2:  # the square of a norm is smooth, and has a second derivative that the norm hides
        return operand.zero and skip(node.inputs[0], kinds.RESHAPES | {"Identity"}).op in {
            "Sqrt",
            "Pow",
            *kinds.SELECTS,
        }
    return operand.zero and (node.op != "Pow" or (power_of(facts, node) or 0) < 0)


def _heads(terms: Factored, later: list[Value]) -> list[tuple[Value, Factoring]]:
    """The values after a singular op at which more of it cancels than in their operands, last first."""
    vanishing, among = Vanishing(terms), set(later)
    gains: dict[Value, Fraction] = {}
    found = []
    for value in postorder(later, lambda value: [x for x in value.node.inputs if x in among]):
        earlier = [gains[x] for x in value.node.inputs if x in gains]
        if value is not later[0] and not earlier:
            continue  # the singularity is out of sight, behind an op that could not be read
        # A product of two parts that have their limits gains what both do, and needs no repair of its own.
        gain = sum(earlier, Fraction(0)) * abs(power_of(terms.facts, value.node) or Fraction(1))
        term, factoring = terms.term(value), None
        if terms.is_opened(value):
            factoring = vanishing.factoring(_exponent(terms, term) or term, _divided_by(terms, value.node))
        factoring = factoring or _cancelling(vanishing, value.node)
        free = term.free.union(*(atom.free for atom in factoring.cancelled)) if factoring else None
        keeps_shape = value.shape.rank is None or free == set(long_axes(value))
        if (
            factoring is not None
            and keeps_shape
            and (factoring.gain > gain or _cancels_its_divisor(terms, value.node, factoring))
        ):
            gain = max(gain, factoring.gain)
            found.append((value, factoring))
        if terms.is_opened(value):
            gains[value] = gain
    return found[::-1]


def _cancels_its_divisor(terms: Factored, node: Node, factoring: Factoring) -> bool:
    """In `(1 - cos(t)) / t**2`, both operands have a gain of their own if t is a norm, and it is still 0 / 0."""
    factors = terms.term(node.inputs[1]).factors if node.op in kinds.DIVISIONS else ()
    return all(power > 0 for _, power in factors) and any(atom in factoring.cancelled for atom, _ in factors)


def _divided_by(terms: Factored, node: Node) -> list[Atom]:
    """The norms that a product or a quotient divides by, or whose root a square undoes."""
    if power_of(terms.facts, node) == 2:
        return [atom for atom, power in terms.term(node.inputs[0]).factors if power % 1 and power > 0]
    if node.op != "Mul" and node.op not in kinds.DIVISIONS:
        return []
    first, second = map(terms.term, node.inputs)
    return terms.divisors(first) + terms.divisors(second if node.op == "Mul" else second.bare**-1)


def _cancelling(vanishing: Vanishing, node: Node) -> Factoring | None:
    """For a product or a quotient with a factor on both sides."""
    if node.op != "Mul" and node.op not in kinds.DIVISIONS:
        return None
    first, second = map(vanishing.terms.term, node.inputs)
    if not first.coefficient * second.coefficient:
        return None
    return vanishing.cancel(first, second if node.op == "Mul" else second**-1)


def _exponent(terms: Factored, term: Term) -> Term | None:
    """The log of a power such as `(1 + x) ** (1 / x)`, since that is where the division cancels."""
    spelt = terms.spelt_out(term.only) if term.only and term.only.kind == "Pow" else None
    return spelt.atoms[0].args[0] if spelt else None


def _build(
    terms: Factored, region: Region, factoring: Factoring, gaps: dict[Value, Value], may_branch: bool, written: Written
) -> tf.Tensor | Shortcut:
    facts, term = terms.facts, terms.term(region.result)
    dtype = working_type([*region.inputs, *(node.output for node in region.nodes)])
    parts = [Smooth.expand(terms, variable, *pair, dtype) for variable, pair in factoring.smooth.items()]

    def new_form(gated: Written) -> tf.Tensor:
        near = NearPoint(region, gated, terms, factoring, parts, gaps)
        if _exponent(terms, term) is None:
            return near.value()
        return tf.exp(near.value()) * near.number(term.coefficient)

    choice = Choice(facts, region, written)
    with choice.probing():
        sound = tf.equal(NearPoint(region, written.again(), terms, factoring, parts, gaps).is_needed(), False)
        sound = choice.or_spoilt(sound)
    promise_of = _promises(terms, region, factoring).get
    general = choice.choose(sound, choice.new_form(new_form, sound), KEPT, promise_of)
    # The rules for overflow could not follow the gradient of a shortcut.
    if not may_branch or facts[Magnitudes](region.result).wide:
        return general
    return Shortcut(general, sound, lambda: choice.as_written(KEPT, promise_of))


def _promises(terms: Factored, region: Region, factoring: Factoring) -> dict[Value, str]:
    """Where the user's formula is used, nothing is 0 that it divides by or takes the root of, and that cancels."""

    def in_any_layout(atoms: Iterable[Atom]) -> set[Hashable]:
        return {(atom.kind, atom.size, frozenset(leaf.data for leaf in leaves(Term.of(atom)))) for atom in atoms}

    factors = (atom for pair in factoring.smooth.values() for part in pair for atom in part.atoms)
    vanishing = in_any_layout([*factoring.cancelled, *factors])
    vanishing -= in_any_layout(atom for atom, power in factoring.rest.factors if power < 0)
    found = {}
    for value in (*region.inputs, *(x for node in region.nodes for x in node.outputs)):
        is_steep_in_it = any(user.op in DIVIDING or user.op == "Sqrt" for user in value.users if user in region.nodes)
        if is_steep_in_it and (atoms := terms.term(value).atoms) and vanishing >= in_any_layout(atoms):
            found[value] = OFF_ZERO
    return found
