"""Which nodes change state, looking through calls, conditionals and loops."""

import re
from collections.abc import Callable, Iterator

import tensorflow as tf

from graphfix._ir.calls import bodies, operands
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import IFS, WHILES, skip

PY_FUNCS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
TABLE_WRITES = frozenset({"LookupTableInsertV2", "LookupTableRemoveV2", "LookupTableImportV2"})

_VARIABLE_WRITE = re.compile(
    r"Assign(Add|Sub)?VariableOp|Resource((Sparse)?Apply|Scatter).*|ResourceStridedSliceAssign|ResourceCountUpTo"
)
_GENERATOR_STEP = re.compile(r"Rng(ReadAnd)?Skip|Stateful(Uniform|StandardNormal|TruncatedNormal|RandomBinomial).*")


def is_variable_write(node: Node) -> bool:
    return bool(_VARIABLE_WRITE.fullmatch(node.op) or _GENERATOR_STEP.fullmatch(node.op))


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


def handle_of(value: Value) -> Value:
    """The first value of its graph that is the same handle."""
    value = skip(value)
    return handle_of(value.node.inputs[value.index]) if value.op in WHILES else value


def written_variables(node: Node, only: Graph | None = None) -> dict[Value, tf.DType]:
    """The handle and dtype of each variable that a node, or one of its functions, may write."""
    if is_variable_write(node):
        dtype = tf.int64 if _GENERATOR_STEP.fullmatch(node.op) else node.attr("dtype") or node.attr("T")
        return {handle_of(value): dtype for value in node.inputs if value.dtype == tf.resource}
    if not holds(node, is_variable_write):
        return {}
    return {
        handle_of(operands(node)[body.args.index(handle.node)]): dtype
        for body in ([only] if only else bodies(node))
        for inner in body.nodes.values()
        for handle, dtype in written_variables(inner).items()
        if handle.op == ARG
    }
