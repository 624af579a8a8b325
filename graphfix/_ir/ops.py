"""What the op registry and a few short lists say about a node."""

import functools
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir.frames import SWITCHES
from graphfix._ir.graph import ARG, SINK, Node, Value

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
IFS = frozenset({"If", "StatelessIf"})
CASES = frozenset({"Case", "StatelessCase"})
WHILES = frozenset({"While", "StatelessWhile"})
VARIABLE_READS = frozenset({"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"})
SHAPES = frozenset({"Shape", "ShapeN", "Size", "Rank"})
IDENTITIES = frozenset({"Identity", "Snapshot", "StopGradient", "PreventGradient"})

_CLUSTER_ATTRS = (
    *("_tpu_replicate", "_replication_info", "_xla_compile_device_type", "_xla_outside_compilation"),
    *("_xla_compile_id", "_XlaCompile", "_XlaScope", "_XlaSeparateCompiledGradients"),
)

# Stateless by the registry, but part of a graph's interface or of TF1 control flow.
_STRUCTURAL = frozenset(
    {ARG, SINK, "Placeholder", "PlaceholderWithDefault", "NoOp", "Switch", "Merge", "Enter", "Exit", "NextIteration"}
)


@functools.cache
def op_def(op: str) -> Any | None:
    return _tf.op_def_registry.get(op)


@functools.cache
def default_attrs(op: str) -> dict[str, Any]:
    known = getattr(op_def(op), "attr", ())
    return {attr.name: attr.default_value for attr in known if attr.HasField("default_value")}


def cluster_of(node: Node) -> dict[str, Any]:
    """The attributes that put a node in a TPU or XLA cluster. A new node without them would cut the cluster in two."""
    return {key: node.attrs[key] for key in _CLUSTER_ATTRS if key in node.attrs}


def is_reference(value: Value) -> bool:
    """Whether the value is a TF1 reference variable, which each user reads at its own moment."""
    return _gives_reference(value.op)


@functools.cache
def _gives_reference(op: str) -> bool:
    return any(argument.is_ref for argument in getattr(op_def(op), "output_arg", ()))


def is_pure(node: Node) -> bool:
    """Whether running the node again, or not at all, changes nothing. An unknown op is not pure."""
    return _is_pure_op(node.op)


@functools.cache
def _is_pure_op(op: str) -> bool:
    definition = op_def(op)
    if definition is None or definition.is_stateful:
        return False
    return not any(argument.is_ref for argument in definition.input_arg)


def is_removable(node: Node) -> bool:
    """Whether the node can go once its outputs are unused."""
    if node.control_users and any(value.op in SWITCHES for value in node.inputs):
        return False  # waiting for the Switch instead would not tell which side was taken
    return node.op in VARIABLE_READS or (is_pure(node) and node.op not in _STRUCTURAL)


def signature_outputs(signature: Any, attrs: dict[str, Any]) -> list[tuple[tf.DType | None, str]]:
    """The dtype and FunctionDef port of each output, for an OpDef and a node's attributes."""

    def attr(name: str) -> Any:
        if name in attrs:
            return attrs[name]
        return next((known.default_value for known in signature.attr if known.name == name), _tf.AttrValue())

    outputs: list[tuple[tf.DType | None, str]] = []
    for argument in signature.output_arg:
        if argument.type_list_attr:
            types = list(attr(argument.type_list_attr).list.type)
        else:
            count = attr(argument.number_attr).i if argument.number_attr else 1
            types = [attr(argument.type_attr).type if argument.type_attr else argument.type] * count
        outputs += [(_dtype(kind), f"{argument.name}:{i}") for i, kind in enumerate(types)]
    return outputs


@functools.cache
def _dtype(kind: int) -> tf.DType | None:
    return tf.as_dtype(kind) if kind else None


def named_inputs(node: Node) -> dict[str, Value]:
    """The inputs by their registered names, for a known op that takes no list."""
    definition: Any = op_def(node.op)
    return dict(zip((argument.name for argument in definition.input_arg), node.inputs, strict=True))


def skip(value: Value, ops: Iterable[str] = IDENTITIES) -> Value:
    """Follow first inputs back through the given ops."""
    while value.op in ops:
        value = value.node.inputs[0]
    return value


def operation_key(node: Node) -> tuple[str, tuple[tuple[str, bytes], ...]]:
    """The op with the attributes that bear on what it computes. Pure nodes with equal keys and inputs are equal."""
    named = sorted((name, attr) for name, attr in node.attrs.items() if not name.startswith("_"))
    return node.op, tuple((name, attr.SerializeToString(deterministic=True)) for name, attr in named)
