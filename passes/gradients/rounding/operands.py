"""Where a distance or a cosine begins: at the user's own vectors, and not in the layers that made them."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Generator

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.axes import long_axes
from graphfix._analysis.base import Facts
from graphfix._analysis.equality import same
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import RanOut, bounded, postorder, walk
from graphfix.passes.gradients.algebra.indexed import MEAN, TOTAL, Indexed
from graphfix.passes.gradients.algebra.norm_guard import is_guard_part
from graphfix.passes.gradients.algebra.terms import Atom, Term, leaves
from graphfix.passes.gradients.backward.region import Names, scalar
from graphfix.passes.gradients.rounding.variances import find_variance

_PRODUCTS = kinds.CONTRACTIONS | kinds.DIVISIONS | {"Mul", "Square", "Pow"}
_MIXES = kinds.ADDITIVE | kinds.CONTRACTIONS | {"Maximum", "Minimum"}


class Cut(Indexed):
    """Reads only the given values. Any other counts as a tensor of its own, whatever it is computed from."""

    def __init__(self, facts: Facts, values: Collection[Value]) -> None:
        super().__init__(facts)
        self.values = values

    def transfer(self, value: Value) -> Generator[Value, Term | None, Term | None]:
        if value not in self.values and scalar(self.facts, value) is None:
            return None
        return (yield from super().transfer(value))


def formula_of(terms: Indexed, node: Node) -> list[Value]:
    """The op's result, and the values that are read on the way to the leaves of its input's term. Users come first."""

    def operands(value: Value) -> list[Value]:
        return [x for x in value.node.inputs if terms.is_opened(x) or is_guard_part(terms.facts, x)]

    return postorder([node.output], operands)[::-1]


def shortest_reading(facts: Facts, node: Node, prove: Callable[[Indexed], object]) -> Indexed | None:
    """Terms for the op's input that stop as early as the proof allows. None if `prove` finds nothing."""
    # Behind many layers, a whole term is too large. In a distance of normalised vectors, their norms are in the way.
    shorter = (_up_to(facts, node, ops) for ops in (_MIXES, _MIXES | _PRODUCTS))
    readings = itertools.chain([facts[Indexed]], (Cut(facts, values) for values in shorter if values))
    terms = next((each for each in readings if prove(each)), None)
    if terms is None:
        return None
    proof = prove(terms)
    names, remaining = facts[Names], formula_of(terms, node)
    terms = Cut(facts, set(remaining))  # an earlier repair may have replaced what the shared terms speak of
    # An operand is read twice, as in a norm and in a product, or else it is the angle of a wave.
    readers = Counter(names(x) for value in remaining for x in value.node.inputs)
    is_spread, operands = find_variance(facts, terms, node.inputs[0]) is not None, set[Value]()
    for value in remaining[1:]:
        is_operand = readers[names(value)] > 1 or any(user.op in ("Sin", "Cos") for user in value.users)
        if not (is_operand or value in operands) or value not in remaining:
            continue
        if is_spread and _shifts_or_scales(facts, value):  # that would round away a small spread
            operands.update(value.node.inputs)
        else:
            trial = Cut(facts, {x for x in remaining if names(x) is not names(value)})
            if prove(trial) == proof:
                terms, remaining = trial, formula_of(trial, node)
    return None if _repeats_a_layer(terms.term(node.inputs[0])) else terms


def _shifts_or_scales(facts: Facts, value: Value) -> bool:
    inputs = value.node.inputs
    if value.op in kinds.ADDS or value.op == "Sub":
        return value.shape.rank is not None and any(long_axes(x) != long_axes(value) for x in inputs)
    return (value.op == "Mul" or value.op in kinds.DIVISIONS) and any(scalar(facts, x) is not None for x in inputs)


def _up_to(facts: Facts, node: Node, ops: Collection[str]) -> set[Value]:
    """The values behind an op, up to its layers: what `ops` make of two tensors, and is then multiplied and summed.

    Empty if there is no such value, or if the walk runs out.
    """
    reads, layers = facts[Indexed].reads, set()

    def earlier(item: tuple[Value, bool, bool]) -> list[tuple[Value, bool, bool]]:
        value, is_summed, is_multiplied = item
        tensors = [x for x in value.node.inputs if x.dtype == value.dtype and scalar(facts, x) is None]
        mixes = len(tensors) > 1 and value.op in ops and not same(facts, tensors[0], tensors[1])
        if is_multiplied and (mixes or value.op == "Relu"):
            layers.add(value)
        if value in layers or not reads(value.node):
            return []
        is_summed |= value.op in kinds.SUMS | kinds.CONTRACTIONS
        is_product = value.op in _PRODUCTS and (len(tensors) > 1 or value.op in ("Square", "Pow"))
        inputs = value.node.inputs if value.op == "Cast" else tensors
        return [(x, is_summed, is_multiplied or (is_summed and is_product)) for x in inputs]

    try:
        found = {value for value, _, _ in bounded(walk([(node.inputs[0], False, False)], earlier))}
    except RanOut:
        return set()
    return found - layers if layers else set()


def _repeats_a_layer(term: Term) -> bool:
    """Whether a matrix product is still part of a vector whose norm is taken, so that it would be computed again."""

    def is_product(atom: Atom) -> bool:
        return atom.kind in (TOTAL, MEAN) and all(leaf.free != atom.args[0].free for leaf in leaves(atom.args[0]))

    sums = (atom for own in term.atoms for atom in own.inside() if atom.kind in (TOTAL, MEAN))
    squared = (x for atom in sums for x, power in atom.args[0].factors if power > 1)
    return any(is_product(inner) for atom in squared for inner in atom.inside())
