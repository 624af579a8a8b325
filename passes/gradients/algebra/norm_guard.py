"""Reads the guard that tf.norm puts round its root as the plain root that it stands for."""

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._ir.graph import Node, Value
from graphfix.passes.gradients.ranges.ranges import Ranges


def guarded_root(facts: Facts, select: Node) -> Value | None:
    """The `s` of `where(s == 0, 0, sqrt(s))`, where the root's own input may be guarded too, as in tf.norm."""
    if select.op not in kinds.SELECTS or [value.op for value in select.inputs[::2]] != ["Equal", "Sqrt"]:
        return None
    (energy, zero), ranges, inner = select.inputs[0].node.inputs, facts[Ranges], select.inputs[2].node.inputs[0]
    if any(abs(ranges(value)).high for value in (zero, select.inputs[1])):
        return None
    if inner.op == "Maximum" and ranges(inner.node.inputs[1]).high < (1e-4 if inner.dtype == tf.float16 else 1e-37):
        inner = inner.node.inputs[0]
    elif inner.op in kinds.SELECTS and inner.node.inputs[0] is select.inputs[0]:
        inner = inner.node.inputs[2]
    return energy if inner is energy else None


def is_guard_part(facts: Facts, value: Value) -> bool:
    """Whether the value lies between a guarded root and its input, and so is read with that root."""
    later = [value.node, *value.users, *(user for first in value.users for x in first.outputs for user in x.users)]
    return any((energy := guarded_root(facts, node)) and energy in _guard_inputs(value) for node in later)


def _guard_inputs(value: Value) -> list[Value]:
    return [*value.node.inputs, *(value.node.inputs[0].node.inputs if value.op == "Sqrt" else ())]
