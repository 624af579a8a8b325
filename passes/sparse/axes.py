"""What a contraction or a slice does with each axis of its inputs."""

import itertools

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._ir.graph import Node, Value

SLICES = frozenset({"Slice", "Split", "SplitV", "StridedSlice", "Unpack"})
MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")  # of a StridedSlice

Labels = list[str | int]  # one for each axis, as in einsum; the axes of an ellipsis count back from -1


def einsum_labels(node: Node) -> tuple[list[Labels], Labels] | None:
    """The labels of a contraction's inputs and of its result, unless it takes a diagonal or a rank is unknown."""
    ranks = [value.shape.rank for value in (*node.inputs, *node.outputs)]
    if node.op not in kinds.CONTRACTIONS or None in ranks:
        return None
    first = "ki" if node.attr("transpose_a") or node.attr("adj_x") else "ik"
    second = "jk" if node.attr("transpose_b") or node.attr("adj_y") else "kj"
    terms = node.attr("equation", f"...{first},...{second}->...ij").replace("->", ",").split(",")
    labels: list[Labels] = []
    for term, rank in zip(terms, ranks):
        before, _, after = term.partition("...")
        labels.append([*before, *range(len(before + after) - rank, 0), *after])
    return (labels[:-1], labels[-1]) if all(len(set(own)) == len(own) for own in labels) else None


def sliced(piece: Value) -> Value:
    """The tensor that a slice is taken from."""
    return piece.node.inputs[piece.op == "Split"]


def taken(piece: Value, facts: Facts) -> list[range] | None:
    """For each axis of the sliced tensor, the run of positions that a slice takes. None if it skips, or is unknown."""
    node, shape = piece.node, sliced(piece).shape
    arguments = [facts[Constants](x) for x in node.inputs if x is not sliced(piece)]
    known = [argument for argument in arguments if argument is not None]
    if len(known) < len(arguments) or not all(x.shape.is_fully_defined() for x in (sliced(piece), *node.outputs)):
        return None
    runs = [range(length) for length in shape]
    if node.op == "StridedSlice":
        runs = [run[index] for run, index in zip(runs, _indices(node, list(zip(*known)), shape.rank))]
    elif node.op == "Slice":
        runs = [range(start, start + length) for start, length in zip(known[0], piece.shape)]
    else:
        axis = node.attr("axis", 0) if node.op == "Unpack" else int(known[-1])
        lengths = (1 if node.op == "Unpack" else output.shape[axis] for output in node.outputs)
        runs[axis] = range(*list(itertools.accumulate(lengths, initial=0))[piece.index : piece.index + 2])
    return runs if all(run.step == 1 for run in runs) else None


def _indices(node: Node, specs: list[tuple[int, ...]], rank: int) -> list[slice]:
    """A StridedSlice's begin, end and stride for each position in the brackets, as one Python slice for each axis."""
    indices: list[slice] = []
    ellipsis = None
    for position, (begin, end, stride) in enumerate(specs):
        marks = {name for name in MASKS if node.attr(f"{name}_mask", 0) >> position & 1}
        if "ellipsis" in marks:
            ellipsis = len(indices)
        elif "new_axis" in marks:
            continue
        elif "shrink_axis" in marks:
            indices.append(slice(begin, begin + 1 or None))
        else:
            indices.append(slice(None if "begin" in marks else begin, None if "end" in marks else end, stride))
    at = len(indices) if ellipsis is None else ellipsis
    return [*indices[:at], *[slice(None)] * (rank - len(indices)), *indices[at:]]
