"""Finds what a piece of a graph does besides computing values."""

import re
from collections.abc import Iterable, Iterator

from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._ir.calls import bodies
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.ops import IFS, SHAPES, VARIABLE_READS, is_pure
from graphfix._ir.paths import walk

_ONLY_LOOKS = VARIABLE_READS | {
    ARG,
    "HashTableV2",
    "LookupTableFindV2",
    "LookupTableSizeV2",
    "TensorArrayReadV3",
    "VarHandleOp",
    "VarIsInitializedOp",
    "VariableV2",
}
_DRAWS = re.compile("Random|Rng|Normal$|NormalV2$|Uniform|Multinomial|CandidateSampler")


def side_effects(nodes: Iterable[Node], facts: Facts) -> Iterator[Node]:
    """The nodes, here or in functions that these run, whose running can be noticed.

    Drawing random numbers, checking shapes and giving a new variable its first value do not count.
    """
    for node in nodes:
        if node.op in IFS | {"Assert"} and _is_bookkeeping(node, facts):
            continue
        if functions := bodies(node):
            yield from side_effects((inner for body in functions for inner in body.nodes.values()), facts)
        elif not (is_pure(node) or node.op in _ONLY_LOOKS or _draws(node)):
            yield node


def _draws(node: Node) -> bool:
    """Keras 3 keeps the state of its random numbers in an ordinary variable."""
    seeds = node.op == "AssignVariableOp" and any(f.filename.endswith("seed_generator.py") for f in node.trace or ())
    return seeds or bool(_DRAWS.search(node.op))


def _is_bookkeeping(node: Node, facts: Facts) -> bool:
    if facts.root(node.inputs[0]).op == "VarIsInitializedOp":
        return True
    inside = (inner for body in bodies(node) for inner in body.nodes.values())
    return all(inner.op == "Assert" for inner in side_effects(inside, facts)) and _rests_on_shapes(
        node.inputs[0], facts
    )


def _rests_on_shapes(condition: Value, facts: Facts) -> bool:
    """Whether no element of any input can change the condition, and it is not plainly false."""
    if (known := facts[Constants](condition)) is not None:
        return bool(known.all())

    def operands(value: Value) -> list[Value]:
        node = facts.root(value).node
        return [] if node.op in SHAPES else node.inputs

    nodes = (facts.root(value).node for value in walk([condition], operands))
    return all(node.op in SHAPES or node.op == "Const" or (node.inputs and is_pure(node)) for node in nodes)
