"""Makes a forward graph safe for a gradient that is taken later, by an outer tape or after export."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.equality import same
from graphfix._analysis.links import sources
from graphfix._analysis.provenance import Provenance, carries, is_float
from graphfix._analysis.slicing import is_reshape
from graphfix._engine.rules import Context, Declined, Outcome, Promise, Repaired, Restructured, Warned, rule
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.ops import CALLS, is_pure
from graphfix._ir.paths import REACH, components, finds, postorder, walk
from graphfix._source import an_op, as_written
from graphfix.passes.gradients.backward.across_calls import calls_across, inline_across, nodes_of
from graphfix.passes.gradients.backward.gates import comparison_in, is_alarm, is_block
from graphfix.passes.gradients.backward.promises import is_promised, is_restated
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.masks.risks import TRANSPARENT, Hazard, Risks
from graphfix.passes.gradients.masks.selects import (
    Zeros,
    guards_steep_norm,
    is_safe_divisor,
    is_same_test,
    picks_by_mask,
    select_zeros,
)
from graphfix.passes.gradients.masks.shields import PICKERS, Shield, weighs
from graphfix.passes.gradients.ranges.growth import saturates
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges

_MASKS = kinds.SELECTS | PICKERS
_OPS = _MASKS | kinds.SATURATING | kinds.PRODUCTS
_ADVICE = "Take the gradient inside the optimized function, or mask the input of the risky op as well."


@rule("masked-branch", on=_OPS, promise=Promise.KEEPS_FINITE_VALUES, users_first=True)
def masked_branch(node: Node, context: Context) -> Outcome | None:
    """Keep a masked value out of a gradient that is taken later, by an outer tape or after export."""
    facts = context.facts
    if not (wanted := _hidden_by(facts, node)):
        return None
    maskers = facts[_Groups].take(node)
    region, beyond = _region(facts, maskers, wanted)
    if any(value.op not in TRANSPARENT and calls_across(facts, value) for value in beyond):
        inline_across(_all_crossings(facts), context)
        return Restructured()
    missed = _missed(facts, node, beyond)
    risky = [inner for inner in region if facts[Risks].own(inner) & wanted and inner not in maskers]
    if not risky:
        return missed[0] if missed else None
    shield = Shield(context.edit, facts, maskers, region)
    shielded = context.edit.emit(shield.build, share=True)
    if not shield.has_new_gate:  # the copy would be as risky as the original, and be shielded again for ever
        return missed[0] if missed else None
    for needed in _needed_by(facts, maskers) if len(maskers) > 1 else ():  # the shared copy needs every mask first
        for control in _hints(facts, needed):
            needed.graph.remove_control(needed, control)
    for masker, value in zip(maskers, shielded):
        context.edit.replace(masker.output, value)
    facts[_Bypassed].add(region)
    return Repaired(
        f"Where {an_op(node.op)} leaves out the value of this {as_written(risky[-1].op)}, a gradient could be "
        "zero times infinity or NaN. It is now 0 there, also for a tape outside this function.",
        at=risky[-1],
        also=missed,
    )


class _Groups:
    """The selects that guard the slopes of one backward pass, and that can share a shield.

    Each slope is computed from the forward ops before it, so a shield for each would copy those ops again and again.
    """

    def __init__(self, facts: Facts) -> None:
        guards = [node for node in nodes_of(facts, kinds.SELECTS) if facts[Provenance].is_guard(node.output)]
        guards = [node for node in guards if _hidden_by(facts, node) == ~Hazard.DATA]
        feeding = _needed_by(facts, guards)
        guards = [node for node in guards if node not in feeding]  # these would have to wait for their own copy
        region = _region(facts, guards, ~Hazard.DATA)[0]
        neighbours: dict[Node, list[Node]] = {node: [] for node in region}
        for node in region:
            for source in (value.node for value in node.inputs if value.node in neighbours):
                neighbours[node].append(source)
                neighbours[source].append(node)
        labels = {node: label for label, component in enumerate(components(neighbours)) for node in component}
        groups: dict[int, list[Node]] = defaultdict(list)
        for guard in guards:
            groups[labels[guard]].append(guard)
        self._groups = {guard: groups[labels[guard]] for guard in guards}

    def take(self, masker: Node) -> list[Node]:
        """The masker and the rest of its group, which is handed out once."""
        group = [node for node in self._groups.get(masker, [masker]) if node.alive]
        for node in group:
            self._groups.pop(node, None)
        return group


def _needed_by(facts: Facts, maskers: list[Node]) -> set[Node]:
    def needs(node: Node) -> list[Node]:
        hints = _hints(facts, node)
        return [value.node for value in node.inputs] + [control for control in node.controls if control not in hints]

    return set(walk((value.node for node in maskers for value in node.inputs), needs))


def _hints(facts: Facts, node: Node) -> list[Node]:
    """TensorFlow makes a slope wait for the gradient that it will multiply, only to save memory."""
    is_backward = facts[Provenance].is_backward
    if not node.controls or not is_backward(node) or not is_pure(node) or node.graph.frames.pivot(node) is not None:
        return []
    return [control for control in node.controls if is_backward(control) and is_pure(control)]


class _Bypassed:
    """The ops that a shield has copied and that no gradient passes any more, so they need no shield of their own."""

    def __init__(self, facts: Facts) -> None:
        self._nodes: set[Node] = set()

    def __contains__(self, node: Node) -> bool:
        return node in self._nodes

    def add(self, region: list[Node]) -> None:
        for node in region:
            users = (user for user in node.output.users if user.op not in kinds.BARRIERS and user not in self._nodes)
            if all(user.outputs and not any(map(carries, user.outputs)) for user in users):
                self._nodes.add(node)


def _hidden_by(facts: Facts, node: Node) -> Hazard:
    if not is_float(node.output) or not facts[Reach].is_exposed(node) or node in facts[_Bypassed] or is_alarm(node):
        return Hazard.NONE
    return _wanted(facts, node) if any(facts[Risks](value).hazards for value in node.inputs) else Hazard.NONE


def _all_crossings(facts: Facts) -> Iterator[Value]:
    """The risky values that come from another function on their way to any mask, and those that feed such calls."""
    beyond: dict[Hazard, list[Value]] = defaultdict(list)
    for masker in nodes_of(facts, _OPS):
        if wanted := _hidden_by(facts, masker):
            beyond[wanted] += [value for value in _region(facts, [masker], wanted)[1] if value.op not in TRANSPARENT]

    def earlier(wanted: Hazard, value: Value) -> list[Value]:
        inputs = value.node.inputs if value.op in TRANSPARENT or value.op in CALLS else []
        return [x for x in inputs if facts[Risks](x).hazards & wanted]

    for wanted, values in beyond.items():
        yield from values
        yield from (value for value in walk(values, functools.partial(earlier, wanted)) if value.op in CALLS)


def _wanted(facts: Facts, node: Node) -> Hazard:
    """The hazards that an op can hide from the loss."""
    if facts[Provenance].is_backward(node) and node.op not in kinds.SELECTS | {"MulNoNan"}:
        return Hazard.NONE  # the slices and clamps in a gradient formula are no masks
    if guards_steep_norm(facts, node):
        return Hazard.NONE
    if node.op in _MASKS:
        if is_reshape(node) or is_block(node) or is_promised(node) or is_restated(node) or _guards_a_norm(facts, node):
            return Hazard.NONE
        if node.op in PICKERS:
            masks = picks_by_mask(facts, node)
        else:
            masks = any(select_zeros(facts, node, position) == Zeros.MASKED for position in (1, 2))
        return ~Hazard.NONE if masks and not facts[Provenance].is_backward(node) else ~Hazard.DATA
    if node.op == "MulNoNan":
        return ~Hazard.DATA
    if node.op == "Mul":
        steep = [position for position in (0, 1) if facts[Risks](node.inputs[position]).hazards & Hazard.STEEP]
        return Hazard.STEEP if any(weighs(facts, node, 1 - position) for position in steep) else Hazard.NONE
    if node.op in kinds.CLAMPS | kinds.EXTREMES:
        return Hazard.STEEP | Hazard.INF
    return Hazard.INF if saturates(facts, node) else Hazard.NONE


def _guards_a_norm(facts: Facts, node: Node) -> bool:
    """Whether a Select only replaces a norm where that is 0. No infinity or NaN is left out there."""
    if node.op not in kinds.SELECTS:
        return False
    test = comparison_in(facts.root(node.inputs[0]))
    return (test.op == "Equal" and bool(facts[NormForms](node.output).bases)) or is_safe_divisor(facts, node.output)


def _region(facts: Facts, maskers: list[Node], wanted: Hazard) -> tuple[list[Node], list[Value]]:
    """The maskers and the ops that lead to them from risky ones, users first; and the risky values that lie beyond.

    The region has at most `REACH` ops for each masker, which keeps the graph's growth linear.
    """
    products = {masker for masker in maskers if masker.op == "MulNoNan"}
    through_products = Hazard.DATA in wanted or bool(products)  # only a mask is followed through a MatMul

    def risky_inputs(node: Node) -> list[Value]:
        inputs = node.inputs[:1] if node in products else node.inputs  # the other is the weight
        risky = [value for value in inputs if facts[Risks](value).hazards & wanted]
        return [value for value in risky if through_products or not facts[Ranges](value).mixed]

    behind = walk(maskers, lambda node: (x.node for x in risky_inputs(node) if x.op in TRANSPARENT))
    near = set(islice(behind, REACH * len(maskers)))
    order = postorder(maskers, lambda node: (value.node for value in risky_inputs(node) if value.node in near))
    return order[::-1], [value for node in order for value in risky_inputs(node) if value.node not in near]


def _missed(facts: Facts, masker: Node, beyond: list[Value]) -> tuple[Outcome, ...]:
    """A remark, if a mask that the user wrote leaves out a risky value that is out of its shield's reach."""
    written = masker.op in kinds.SELECTS or (masker.op in PICKERS and picks_by_mask(facts, masker))
    risky = [value for value in beyond if facts[Risks](value).hazards & ~Hazard.DATA]
    if masker.op in kinds.SELECTS and not any(map(facts[NormForms].is_fixed, masker.inputs[1:])):
        risky = [value for value in risky if value.op != ARG]  # a piecewise function of an argument masks nothing
    if not written or not risky or facts[Provenance].is_backward(masker) or _masks_its_input(facts, masker, risky):
        return ()
    far = all(value.op in TRANSPARENT for value in risky)
    place = f"more than {REACH} ops earlier" if far else "in another compiled function, branch or loop"
    message = (
        f"A value that this op leaves out may be infinite or NaN, and is computed {place}. "
        "A gradient that is taken outside this function may be NaN."
    )
    return ((Declined if far else Warned)(message, _ADVICE),)


def _masks_its_input(facts: Facts, select: Node, risky: list[Value]) -> bool:
    """Whether the same test also selects what the risky ops start from, which is the usual double `where`."""

    def test(node: Node) -> Value:
        predicate = facts[Provenance].origin(node.inputs[0])
        while is_same_test(facts, predicate.node):
            predicate = facts[Provenance].origin(predicate.node.inputs[0])
        return predicate

    def is_masked(value: Value) -> bool:
        behind = walk([value], lambda x: filter(is_float, sources(facts, x) or x.node.inputs))
        return finds(lambda x: x.op in kinds.SELECTS and same(facts, test(x.node), test(select)), behind)

    return all(map(is_masked, risky))
