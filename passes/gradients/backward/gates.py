"""Recognises the selects that keep a value and stop its gradient in places. The repairs leave these in a graph."""

from graphfix._ir.edit import LASTING
from graphfix._ir.graph import Node, Value

ALARM = f"{LASTING}alarm"  # the name scope of a term that is 0, and is there only for its infinite derivative


def is_alarm(node: Node) -> bool:
    return ALARM in node.name


def is_gate(node: Node) -> bool:
    """`where(keep, x, stop_gradient(x))`: the value of x, with a gradient only where it is kept."""
    return node.op == "SelectV2" and node.inputs[2].op == "StopGradient"


def is_block(node: Node) -> bool:
    """A gate, or `where(drop, stop_gradient(x), x)`, which closes for one reason and leaves other risks open."""
    return node.op == "SelectV2" and any(branch.op == "StopGradient" for branch in node.inputs[1:])


def gated(value: Value) -> list[Value]:
    """The value that a gate or a block passes on, or that an alarm is added to. Empty for any other op."""
    if value.op == "AddV2" and is_alarm(value.node) and not is_alarm(value.node.inputs[0].node):
        return value.node.inputs[:1]
    branches = value.node.inputs[1:] if value.op == "SelectV2" else []
    return [x for x, other in zip(branches, branches[::-1]) if other.op == "StopGradient" and other.node.inputs[0] is x]


def comparison_in(predicate: Value) -> Node:
    """The op that makes a predicate. Of `(x == 0) & ...`, as a repair tests for a real zero, it is the comparison."""
    node = predicate.node
    return node.inputs[0].node if node.op == "LogicalAnd" and node.inputs[0].op == "Equal" else node
