"""Makes a forward graph safe for a gradient that is taken later, by an outer tape or after export."""

from collections.abc import Iterator
from itertools import islice

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.links import same, sources
from graphfix._analysis.provenance import Provenance, carries, is_float
from graphfix._engine.rules import Context, Declined, Outcome, Promise, Repaired, Warned, rule
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.ops import CALLS
from graphfix._ir.paths import postorder, walk
from graphfix.passes.gradients.across_calls import calls_across, inline_across, nodes_of
from graphfix.passes.gradients.analysis.gates import is_block
from graphfix.passes.gradients.analysis.growth import saturates
from graphfix.passes.gradients.analysis.masks import Zeros, is_safe_divisor, picks_by_mask, select_zeros
from graphfix.passes.gradients.analysis.norms import Forms
from graphfix.passes.gradients.analysis.promises import is_promised, is_restated
from graphfix.passes.gradients.analysis.ranges import Ranges
from graphfix.passes.gradients.analysis.reach import Reach
from graphfix.passes.gradients.analysis.risks import TRANSPARENT, Hazard, Risks
from graphfix.passes.gradients.shields import PICKERS, Shield, weighs

_PRODUCTS = frozenset({"Mul", "MulNoNan"})
_MASKS = kinds.SELECTS | PICKERS
_OPS = _MASKS | kinds.SATURATING | _PRODUCTS
_MOST_OPS = 256  # the most ops that are computed again for one mask, which keeps the graph's growth linear
_ADVICE = "Take the gradient inside the optimized function, or mask the input of the risky op as well."


@rule("masked-branch", on=_OPS, promise=Promise.KEEPS_FINITE_VALUES, users_first=True)
def masked_branch(node: Node, context: Context) -> Outcome | None:
    """Keep a masked value out of a gradient that is taken later, by an outer tape or after export."""
    facts = context.facts
    if not (wanted := _hidden_by(facts, node)):
        return None
    region, beyond = _region(facts, node, wanted)
    if any(value.op not in TRANSPARENT and calls_across(facts, value) for value in beyond):
        inline_across(_all_crossings(facts), context)
        return Repaired("")
    missed = _missed(facts, node, beyond)
    risky = [inner for inner in region[1:] if facts[Risks].own(inner) & wanted]
    if not risky:
        return missed[0] if missed else None
    shield = Shield(context.edit, facts, region)
    shielded = context.edit.emit(shield.build)
    if not shield.has_new_gate:  # the copy would be as risky as the original, and be shielded again for ever
        return missed[0] if missed else None
    context.edit.replace(node.output, shielded)
    facts[_Bypassed].add(region)
    return Repaired(
        f"Where a later {node.op} leaves out the value of this {risky[-1].op}, a gradient could be zero times infinity "
        "or NaN. It is now 0 there, also for a tape outside this function.",
        at=risky[-1],
        also=missed,
    )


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
    if not is_float(node.output) or not facts[Reach].is_exposed(node) or node in facts[_Bypassed]:
        return Hazard.NONE
    return _wanted(facts, node) if any(facts[Risks](value).hazards for value in node.inputs) else Hazard.NONE


def _all_crossings(facts: Facts) -> Iterator[Value]:
    """The risky values that come from another function on their way to any mask, and those that feed such calls."""
    for masker in nodes_of(facts, _OPS):
        if wanted := _hidden_by(facts, masker):

            def earlier(value: Value, wanted: Hazard = wanted) -> list[Value]:
                inputs = value.node.inputs if value.op in TRANSPARENT or value.op in CALLS else []
                return [x for x in inputs if facts[Risks](x).hazards & wanted]

            beyond = [value for value in _region(facts, masker, wanted)[1] if value.op not in TRANSPARENT]
            yield from beyond
            yield from (value for value in islice(walk(beyond, earlier), _MOST_OPS) if value.op in CALLS)


def _wanted(facts: Facts, node: Node) -> Hazard:
    """The hazards that an op can hide from the loss."""
    if facts[Provenance].is_backward(node) and node.op not in kinds.SELECTS | {"MulNoNan"}:
        return Hazard.NONE  # the slices and clamps in a gradient formula are no masks
    if node.op in _MASKS:
        if (
            kinds.is_reshape(node)
            or is_block(node)
            or is_promised(node)
            or is_restated(node)
            or _guards_a_norm(facts, node)
        ):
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
    test = facts.root(node.inputs[0]).node
    return (test.op == "Equal" and bool(facts[Forms](node.output).bases)) or is_safe_divisor(facts, node.output)


def _region(facts: Facts, masker: Node, wanted: Hazard) -> tuple[list[Node], list[Value]]:
    """The masker and the ops that lead to it from risky ones, users first; and the risky values that lie beyond."""
    through_products = Hazard.DATA in wanted or masker.op == "MulNoNan"  # only a mask is followed through a MatMul

    def risky_inputs(node: Node) -> list[Value]:
        inputs = node.inputs[:1] if node is masker and node.op == "MulNoNan" else node.inputs  # the other is the weight
        risky = [value for value in inputs if facts[Risks](value).hazards & wanted]
        return [value for value in risky if through_products or not facts[Ranges](value).mixed]

    near = set(islice(walk([masker], lambda n: (x.node for x in risky_inputs(n) if x.op in TRANSPARENT)), _MOST_OPS))
    order = postorder([masker], lambda node: (value.node for value in risky_inputs(node) if value.node in near))
    return order[::-1], [value for node in order for value in risky_inputs(node) if value.node not in near]


def _missed(facts: Facts, masker: Node, beyond: list[Value]) -> tuple[Outcome, ...]:
    """A remark, if a mask that the user wrote leaves out a risky value that is out of its shield's reach."""
    written = masker.op in kinds.SELECTS or (masker.op in PICKERS and picks_by_mask(facts, masker))
    risky = [value for value in beyond if facts[Risks](value).hazards & ~Hazard.DATA]
    if masker.op in kinds.SELECTS and not any(map(facts[Forms].is_fixed, masker.inputs[1:])):
        risky = [value for value in risky if value.op != ARG]  # a piecewise function of an argument masks nothing
    if not written or not risky or facts[Provenance].is_backward(masker) or _masks_its_input(facts, masker, risky):
        return ()
    far = all(value.op in TRANSPARENT for value in risky)
    place = f"more than {_MOST_OPS} ops earlier" if far else "in another compiled function, branch or loop"
    message = (
        f"A value that this op leaves out may be infinite or NaN, and is computed {place}. "
        "A gradient that is taken outside this function may be NaN."
    )
    return ((Declined if far else Warned)(message, _ADVICE),)


def _masks_its_input(facts: Facts, select: Node, risky: list[Value]) -> bool:
    """Whether the same test also selects what the risky ops start from, which is the usual double `where`."""

    def test(node: Node) -> Value:
        predicate = facts[Provenance].origin(node.inputs[0])
        while predicate.op == "LogicalNot" or kinds.is_reshape(predicate.node):
            predicate = facts[Provenance].origin(predicate.node.inputs[0])
        return predicate

    def is_masked(value: Value) -> bool:
        behind = islice(walk([value], lambda x: filter(is_float, sources(facts, x) or x.node.inputs)), _MOST_OPS)
        return any(x.op in kinds.SELECTS and same(facts, test(x.node), test(select)) for x in behind)

    return all(map(is_masked, risky))
