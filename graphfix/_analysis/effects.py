"""Which nodes change state, looking through calls, conditionals and loops."""

import re
from collections.abc import Callable, Iterator

from graphfix._ir.calls import bodies, is_folded_call
from graphfix._ir.graph import Node
from graphfix._ir.ops import IFS, skip

PY_FUNCS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
TABLE_WRITES = frozenset({"LookupTableInsertV2", "LookupTableRemoveV2", "LookupTableImportV2"})

_VARIABLE_WRITE = re.compile(
    r"Assign(Add|Sub)?VariableOp|Resource((Sparse)?Apply|Scatter).*|ResourceStridedSliceAssign|ResourceCountUpTo"
    r"|Graphfix(Update|Sweep)"
)
GENERATOR_STEP = re.compile(r"Rng(ReadAnd)?Skip|Stateful(Uniform|StandardNormal|TruncatedNormal|RandomBinomial).*")


def is_variable_write(node: Node) -> bool:
    return bool(_VARIABLE_WRITE.fullmatch(node.op) or GENERATOR_STEP.fullmatch(node.op)) or is_folded_call(node)


def is_collective(node: Node) -> bool:
    return node.op.startswith(("Collective", "Nccl")) and not node.op.startswith("CollectiveAssignGroup")


def is_initializer(node: Node) -> bool:
    """Whether this gives its first value to a variable that a function's first call makes."""
    return node.op in IFS and skip(node.inputs[0], {"Identity", "Squeeze"}).op == "VarIsInitializedOp"


def within(node: Node) -> Iterator[Node]:
    """The node and all that it runs, except initializers."""
    if is_initializer(node):
        return
    yield node
    for body in dict.fromkeys(bodies(node)):
        for inner in body.nodes.values():
            yield from within(inner)


def holds(node: Node, test: Callable[[Node], bool]) -> bool:
    return any(map(test, within(node)))


def is_write(node: Node) -> bool:
    return is_variable_write(node) or node.op in TABLE_WRITES
