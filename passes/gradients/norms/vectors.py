"""Finds the values that hold the same vector, and the places where the code measures it.

A formula may take a norm of `v`, and then divide a reshaped or cast copy of `v` by it. Both are one vector here.
"""

import functools
from collections import defaultdict

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.constants import Constants
from graphfix._analysis.equality import Definition, Equality
from graphfix._analysis.links import sources
from graphfix._analysis.provenance import Provenance
from graphfix._analysis.slicing import is_reshape, slice_masks
from graphfix._ir.graph import Value
from graphfix.passes.gradients.backward.gates import gated
from graphfix.passes.gradients.ranges.norm_forms import NormForms

_SPELLINGS = {"SquaredDifference": "Sub", "Add": "AddV2"}
# A mask's shield may compute a vector again for one of its norms and not for another, so any formula is compared.
_COMPARED = kinds.ADDS | kinds.SUMS | kinds.PICKS | kinds.CURVED | kinds.CLAMPS | kinds.SELECTS
_COMPARED |= {"Mul", "Neg", "Sub", "SquaredDifference", "ReadVariableOp"}
MEASURING = kinds.CONTRACTIONS | kinds.MAGNITUDES | kinds.NORMS | kinds.SQUARES | {"Mul", "Pow"}


class Vectors(Equality):
    """Values count as equal if they hold the same elements, whatever their layout or type."""

    def original(self, value: Value) -> Value | None:
        node, copied = value.node, sources(self.facts, value) or gated(value)
        is_copy = len(copied) == 1 or node.op == "Cast" or node.op in kinds.COPIES or is_reshape(node)
        return (copied or node.inputs)[0] if is_copy else None

    def definition(self, value: Value) -> Definition | None:
        node = value.node
        if (known := self.facts[Constants](value)) is not None:
            return tuple(known.ravel().tolist()), ()
        if node.op not in _COMPARED:
            return None
        return (_SPELLINGS.get(node.op, node.op), *slice_masks(node).values()), node.inputs

    @functools.cached_property
    def measures(self) -> dict[int, list[Value]]:
        """The squares, absolute values and inner products of each vector, from which its norms start."""
        found, forms, provenance = defaultdict(list), self.facts[NormForms], self.facts[Provenance]
        for graph in self.facts.module.graphs():
            for node in graph.nodes.values():
                if node.op in MEASURING and not provenance.is_backward(node):
                    for base, _ in forms(node.output).bases:
                        found[self(base)].append(node.output)
        return found
