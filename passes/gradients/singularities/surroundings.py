"""Finds the ops that may take part in one singularity, so that the layers before and after it count as plain tensors.

They are the products and sums that a quotient goes into, and whatever makes their other operands from the same
quantity as its divisor. In `tanh(t) * v / t` that is the tanh, and nothing behind `v`.
"""

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.provenance import is_float
from graphfix._analysis.slicing import is_reshape
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import descendants, postorder, walk, within_reach
from graphfix.passes.gradients.algebra.norm_guard import guarded_root
from graphfix.passes.gradients.algebra.powers import power_of
from graphfix.passes.gradients.algebra.terms import is_algebra
from graphfix.passes.gradients.backward.marked_tanh import is_marked_tanh
from graphfix.passes.gradients.backward.promises import KEPT, is_restated
from graphfix.passes.gradients.backward.region import Names, is_formula, is_plain, scalar
from graphfix.passes.gradients.singularities.factored import DIVIDING, MULTILINEAR

_PRODUCTS = kinds.DIVISIONS | kinds.RECIPROCALS | {"Mul", "Pow", "Square"}
_RATIONAL = (kinds.LINEAR - {"BiasAdd"}) | _PRODUCTS | {"SquaredDifference"}


def is_open(facts: Facts, node: Node) -> bool:
    """Whether the op may be part of a formula that gets a series."""
    return KEPT not in node.name and is_formula(facts, node)


class Surroundings:
    """`later` holds the node's result and what is made from it. `opened` is empty if nothing can cancel there."""

    def __init__(self, facts: Facts, node: Node) -> None:
        self.facts, self._name = facts, facts[Names]
        subject = node.inputs[node.op in kinds.DIVISIONS]
        behind = within_reach(walk([subject], self._operands))
        has_norm = node.op == "Rsqrt" or any(self._is_root(value.node) for value in (node.output, *behind))
        self.later = dict.fromkeys(within_reach(descendants([node.output], lambda user: self._passes(user, has_norm))))

        names = set(map(self._name, behind))
        others = [x for value in self.later for x in self._data(value.node) if (value.node, x) != (node, subject)]
        others += [subject] if node.inputs.count(subject) > 1 else []

        def until_shared(value: Value) -> list[Value]:
            return [] if value in self.later or self._name(value) in names else self._operands(value)

        beside = within_reach(walk((x for x in others if x not in self.later), until_shared))
        shared = [value for value in beside if self._name(value) in names]
        if node.op not in DIVIDING or power_of(facts, node) == 2:  # a function that is even in a root, or in an angle
            factors = within_reach(walk([subject], lambda x: self._operands(x) if self._is_product(x.node) else ()))
            shared += [value for value in factors if self._is_root(value.node) or value.op in ("Acos", "Acosh")]
            shared += [subject] if node.op in ("Acos", "Acosh") else []
        elif any(x.op in kinds.DIVISIONS and x.node.inputs[1] in self.later for x in self.later):
            shared.append(subject)  # as in 1 / (1 + 1 / x)
        self.opened = self._between(shared, [*behind, *beside]) if shared else set()

    def _between(self, shared: list[Value], around: list[Value]) -> set[Node]:
        """The ops that lead from the shared values, or from the one tensor that each is a function of, to `later`."""

        def only_source(value: Value) -> list[Value]:
            operands = self._operands(value)
            return operands if len(set(map(self._name, operands))) == 1 else []

        sources = within_reach(walk(shared, only_source))
        reached, candidates = set(map(self._name, sources)), {*around, *sources} - self.later.keys()
        opened = {value.node for value in self.later}
        for value in postorder([*around, *sources], lambda x: (y for y in self._operands(x) if y in candidates)):
            if value in candidates and any(self._name(x) in reached for x in self._operands(value)):
                reached.add(self._name(value))
                opened.add(value.node)
        return opened

    def _passes(self, user: Node, has_norm: bool) -> bool:
        """A pole can cancel only on its way through sums and products. Any other function of it has no series."""
        is_rational = user.op in _RATIONAL or is_reshape(user) or (has_norm and user.op in MULTILINEAR)
        return is_rational and is_float(user.output) and not self._is_root(user) and is_open(self.facts, user)

    def _is_root(self, node: Node) -> bool:
        return bool((power_of(self.facts, node) or 0) % 1 or guarded_root(self.facts, node))

    def _is_product(self, node: Node) -> bool:
        scales = node.op in _PRODUCTS or node.op in ("Cast", "Identity", "Neg") or is_reshape(node)
        return scales and not self._is_root(node)

    def _data(self, node: Node) -> list[Value]:
        return [value for value in node.inputs if is_float(value) and scalar(self.facts, value) is None]

    def _operands(self, value: Value) -> list[Value]:
        """The tensors that a value is an elementwise function of."""
        node = value.node
        if is_marked_tanh(value):
            return node.inputs[:1]
        if not is_plain(node) or not is_algebra(node) or is_restated(node) or KEPT in node.name:
            return []
        return [energy] if (energy := guarded_root(self.facts, node)) else self._data(node)
