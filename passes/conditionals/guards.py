"""Finds the operands that could stop a step, or give a NaN, at elements which do not take their branch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.op_kinds import BROADCASTING, INTEGER_DIVISIONS, REDUCTIONS
from graphfix._analysis.sizes import related
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import IDENTITIES
from graphfix._ir.paths import walk
from graphfix.passes.conditionals.sizes import Sizes

# Ops with a pole, a bounded domain or overflow, and the input that decides it. All their derivatives are finite at 0.5.
STEEP = dict.fromkeys(sorted(kinds.RISKY), 0) | {"RealDiv": 1}


@dataclass(frozen=True)
class Guard:
    """An input of `node` may be `harmless` wherever `branch` is not taken."""

    node: Node
    position: int
    branch: int
    harmless: float


def find_guards(
    selector: Value, ends: Mapping[Value, tuple[int, int]], nodes: Sequence[Node], facts: Facts
) -> Iterator[Guard]:
    """`ends` has the branch of each result, and its rank, or -1 unless the selector stands for its leading axes."""
    sizes, inside = facts[Sizes], set(nodes)
    own = sizes(selector)
    for node in nodes:
        harmless = _harmless(node, facts)
        if harmless is None or not isinstance(own, tuple):
            continue
        position = STEEP.get(node.op, 1)
        layout = sizes(node.inputs[position])
        if not isinstance(layout, tuple) or not related(own, layout + (1,) * (len(own) - len(layout))):
            continue
        if node.op in BROADCASTING and node.output.shape.rank != len(layout):
            continue
        reached = _ends_reached(node.output, len(layout), ends, inside, facts)
        if reached is not None and len(reached) == 1:
            yield Guard(node, position, reached.pop(), harmless)


def _harmless(node: Node, facts: Facts) -> float | None:
    if node.op in STEEP:
        return 0.5 if node.inputs[STEEP[node.op]].shape.rank else None
    if node.op in INTEGER_DIVISIONS and node.output.dtype is not None and node.output.dtype.is_integer:
        return 1 if facts[Constants](node.inputs[1]) is None else None
    if node.op == "GatherV2":
        axis = facts[Constants](node.inputs[2])
        return 0 if axis is not None and axis == 0 else None
    return 0 if node.op == "ResourceGather" and not node.attr("batch_dims") else None


def _ends_reached(
    start: Value, axes: int, ends: Mapping[Value, tuple[int, int]], inside: set[Node], facts: Facts
) -> set[int] | None:
    """The branches whose results a value reaches, or None if on the way it may leave its place on the first axes."""

    def users(value: Value) -> list[Node]:
        return [user for user in value.users if user in inside and user.op not in ("Shape", "OptionalFromValue")]

    branches = set()
    for value in walk([start], lambda value: [output for user in users(value) for output in _passed(user, value)]):
        if value.shape.rank is None or not all(_keeps_places(user, value, axes, facts) for user in users(value)):
            return None
        if value in ends:
            branch, rank = ends[value]
            if rank != value.shape.rank:
                return None
            branches.add(branch)
    return branches


def _passed(user: Node, value: Value) -> list[Value]:
    """The outputs that depend on the value. An IdentityN, as of a custom gradient, passes each input on by itself."""
    if user.op == "IdentityN":
        return [output for output, operand in zip(user.outputs, user.inputs) if operand is value]
    return [user.output]


def _keeps_places(user: Node, value: Value, axes: int, facts: Facts) -> bool:
    rank = value.shape.rank
    if user.op == "IdentityN":
        return True
    if user.op in BROADCASTING | IDENTITIES | {"BiasAdd", "EnsureShape"}:
        return user.output.shape.rank == rank
    if user.op in REDUCTIONS and value is user.inputs[0]:
        reduced = facts[Constants](user.inputs[1])
        return reduced is not None and bool((reduced % rank >= axes).all())
    return user.op == "MatMul" and axes == 1 and value is not user.inputs[1] and not user.attr("transpose_a")
