"""The NaNs that the user's own code replaces, as in `where(is_nan(y), fallback, y)`. No rule may take them away."""

import functools

from graphfix._analysis.base import Facts
from graphfix._analysis.links import receivers, sources
from graphfix._analysis.op_kinds import SELECTS
from graphfix._analysis.provenance import Provenance, carries, is_float
from graphfix._ir.calls import bodies
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import CASES, IFS, SHAPES
from graphfix._ir.paths import walk
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.ranges.ranges import is_nan_test


def has_fallback(facts: Facts, value: Value) -> bool:
    """Whether the code tests this value, or one made from it, for NaN or infinity, and picks another value if so.

    A test that only skips a step, stops it or is returned picks no value.
    """
    return value in facts[_Fallbacks].covered


class _Fallbacks:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts

    @functools.cached_property
    def covered(self) -> set[Value]:
        nodes = (node for graph in self.facts.module.graphs() for node in graph.nodes.values())
        tested = [node.inputs[0] for node in nodes if is_nan_test(node) and self._picks_a_value(node)]
        return set(walk(tested, lambda value: filter(carries, sources(self.facts, value) or value.node.inputs)))

    def _picks_a_value(self, test: Node) -> bool:
        if self.facts[Provenance].from_gradient(test.inputs[0]):
            return False

        def later(value: Value) -> list[Value]:
            """Follows the outcome of the test through logic, counts and indices, until it meets float data."""
            uses = [(user, i) for user, i in value.uses if user.op not in SHAPES and not _chooses(user, i)]
            return [result for use in uses for result in receivers(self.facts, *use)]

        outcomes = walk([test.output], later)
        return any(self._is_forward(user) for x in outcomes for user, i in x.uses if _chooses(user, i))

    def _is_forward(self, chooser: Node) -> bool:
        # The guard on the shift of a logsumexp is no fallback: the result does not depend on the shift.
        is_shift = _guards_shift(chooser)
        results = [value for value in chooser.outputs if is_float(value) and value.uses and not is_shift]
        inside = [node for body in bodies(chooser) for node in body.nodes.values()]
        provenance = self.facts[Provenance]
        if any(provenance.from_gradient(x) for node in (chooser, *inside) for x in node.inputs):
            return False
        return bool(results) and self.facts[Reach].is_model_code(chooser)


def _guards_shift(chooser: Node) -> bool:
    is_of_maximum = chooser.op in SELECTS and chooser.inputs[1].op in ("Max", "Maximum")
    return is_of_maximum and any(user.op == "StopGradient" for user in chooser.output.users)


def _chooses(user: Node, index: int) -> bool:
    """Whether the op combines its input at this index, the outcome of a test, with other data."""
    if bodies(user):
        return user.op in IFS | CASES and index == 0
    others = [value for position, value in enumerate(user.inputs) if position != index]
    passes_on = user.op == "IdentityN" or user is user.graph.sink
    return any(map(is_float, others)) and not passes_on
