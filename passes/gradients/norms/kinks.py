"""Whether a formula is sure to have a kink where its norm is 0. Only then may a convention pick its curvature."""

from collections.abc import Iterator

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.links import receivers, sources
from graphfix._analysis.provenance import Provenance, carries
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import may_find, walk
from graphfix.passes.gradients.masks.selects import is_safe_divisor
from graphfix.passes.gradients.ranges.ingredients import Ingredients
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges

_PRODUCTS = kinds.CONTRACTIONS | kinds.CONVOLUTIONS | kinds.PRODUCTS
_POLES = kinds.DIVISIONS | kinds.RECIPROCALS | {"Log", "Pow", "Rsqrt"}
_BENDING = kinds.CURVED | kinds.ROW_WISE | kinds.NORMS | {"Prod"}


def may_be_smooth(facts: Facts, root: Node) -> bool:
    """Whether the formula may have no kink at the origin, as `exp(-norm(v) ** 2)` and `norm(v * v)` have none."""
    has_high_power = any(degree > 1.001 for _, degree in facts[NormForms](root.output).bases)
    return has_high_power or _may_touch_origin(facts, root) or may_be_flat_in_norm(facts, root)


def may_be_returned(facts: Facts, root: Node) -> bool:
    """Whether the caller may get the norm, or a function of it with no pole, and so may make a smooth loss of it."""
    module = facts.module
    sinks = {graph.sink for graph in (module.main, *(module.functions[name] for name in module.exported))}
    return may_find(lambda value: not value.uses or sinks.intersection(value.users), _after(facts, root))


def _may_touch_origin(facts: Facts, root: Node) -> bool:
    """Whether the vector may have the slope 0 where it is 0."""
    forms = facts[NormForms]

    def earlier(value: Value) -> list[Value]:
        return [x for x in sources(facts, value) or value.node.inputs if not forms.is_fixed(x)]

    def is_curved(value: Value) -> bool:
        if value.op in _PRODUCTS | kinds.DIVISIONS:
            return facts[Ingredients].are_related(value.node.inputs[0], value.node.inputs[-1])
        return value.op in kinds.CURVED and value.op not in kinds.LINEAR_AT_ZERO

    vectors = []
    for base, _ in forms(root.inputs[0]).bases:
        vectors += earlier(base) if base.op == "SquaredDifference" else [base]
    return may_find(is_curved, walk(vectors, earlier))


def may_be_flat_in_norm(facts: Facts, root: Node) -> bool:
    """Whether the loss may have the slope 0 in the norm. A linear function or a pole has another."""

    def bends(user: Node, index: int) -> bool:
        if user.op in _PRODUCTS or (user.op in kinds.DIVISIONS and index == 0):
            others = (x for position, x in enumerate(user.inputs) if position != index)
            return any(facts[Ingredients].are_related(x, root.output) for x in others)
        return user.op in _BENDING

    return may_find(lambda value: any(bends(*use) for use in _uses(facts, value)), _after(facts, root))


def _after(facts: Facts, root: Node) -> Iterator[Value]:
    return walk([root.output], lambda x: (y for use in _uses(facts, x) for y in receivers(facts, *use) if carries(y)))


def _uses(facts: Facts, value: Value) -> list[tuple[Node, int]]:
    forward = [(user, index) for user, index in value.uses if not facts[Provenance].is_backward(user)]
    return [use for use in forward if use[0].op not in kinds.BARRIERS and not _is_pole(facts, *use)]


def _is_pole(facts: Facts, user: Node, index: int) -> bool:
    """Whether the op divides by its input, which vanishes with a norm. A direction has a convention of its own."""
    if user.op in kinds.SELECTS:
        return is_safe_divisor(facts, user.output)
    if user.op not in _POLES or index != int(user.op in kinds.DIVISIONS):
        return False
    is_power = user.op == "Pow" and facts[Ranges](user.inputs[1]).high >= 0
    return not is_power and facts[NormForms](user.inputs[index]).degree > 0
