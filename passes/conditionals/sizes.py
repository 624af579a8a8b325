"""Sizes as they are where each earlier conditional is elementwise."""

from graphfix._analysis.sizes import ExactSizes
from graphfix._ir.calls import bodies, operands
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import CASES, IFS, skip


class Sizes(ExactSizes):
    """Takes each earlier conditional for elementwise. This says which axes belong together.

    Where such a conditional has one element when run, the true shape may be a smaller one that broadcasts to this.
    """

    def source(self, value: Value) -> Value | None:
        if (position := elementwise_path(value.node)) is None:
            return before_narrowing(value) or super().source(value)
        selected = skip(bodies(value.node)[position].results[value.index])
        return selected.node.inputs[0] if selected.op == "PlaceholderWithDefault" else selected


def before_narrowing(value: Value) -> Value | None:
    """The selection from which `narrow` cuts this value."""
    if value.op in IFS and (sides := bodies(value.node)):
        passed = [(side.args, skip(side.results[value.index]).node) for side in sides]
        if any(result not in args for args, result in passed):
            return None
        found = {before_narrowing(skip(operands(value.node)[args.index(result)])) for args, result in passed}
        return found.pop() if len(found) == 1 else None
    if value.op != "Reshape" or value.node.inputs[0].op != "Slice":
        return None
    selected, _, sizes = value.node.inputs[0].node.inputs
    if sizes.op != "SelectV2":
        return None
    full = sizes.node.inputs[2]
    return selected if full.op == "Shape" and full.node.inputs[0] is selected else None


def elementwise_path(node: Node) -> int | None:
    """Which branch selects, if this is a Case on `path_index(selector)` or on one minus that."""
    if node.op not in CASES or len(bodies(node)) != 2:
        return None
    is_reversed = node.inputs[0].op == "Sub"
    index = node.inputs[0].node.inputs[1] if is_reversed else node.inputs[0]
    for op in ("Cast", "NotEqual", "Size"):
        if index.op != op:
            return None
        index = index.node.inputs[0]
    return 0 if is_reversed else 1
