"""What a contraction or a slice does with each axis of its inputs."""

import itertools
from dataclasses import dataclass

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._ir.graph import Node, Value

SLICES = frozenset({"GatherV2", "Slice", "Split", "SplitV", "StridedSlice", "Unpack"})
SHIFTING = (SLICES - {"GatherV2", "Unpack"}) | {"ConcatV2", "Pad", "StridedSliceGrad", "TensorScatterUpdate"}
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
    node, is_gradient = piece.node, piece.op == "StridedSliceGrad"  # whose result has the shape that was sliced
    whole = piece if is_gradient else sliced(piece)
    arguments = [facts[Constants](x) for x in (node.inputs[1:4] if is_gradient else node.inputs) if x is not whole]
    known = [argument for argument in arguments if argument is not None]
    if len(known) < len(arguments) or not all(x.shape.is_fully_defined() for x in (whole, *node.outputs)):
        return None
    runs = [range(length) for length in whole.shape]
    if node.op.startswith("StridedSlice"):
        runs = [run[index] for run, index in zip(runs, _indices(node, list(zip(*known)), len(runs)))]
    elif node.op == "GatherV2":
        if known[0].ndim or node.attr("batch_dims") or int(known[0]) not in runs[int(known[1])]:
            return None
        runs[int(known[1])] = range(int(known[0]), int(known[0]) + 1)
    elif node.op == "Slice":
        runs = [range(start, start + length) for start, length in zip(known[0], piece.shape)]
    else:
        axis = node.attr("axis", 0) if node.op == "Unpack" else int(known[-1])
        lengths = (1 if node.op == "Unpack" else output.shape[axis] for output in node.outputs)
        runs[axis] = range(*list(itertools.accumulate(lengths, initial=0))[piece.index : piece.index + 2])
    return runs if all(run.step == 1 for run in runs) else None


@dataclass(frozen=True)
class Block:
    """Row i of a tensor is row `i + offset` of the source, if the source has one. A Value holds the offset first."""

    source: Value
    offset: int | Value
    covered: range = range(0)  # the tensor's rows that a later block gives instead


def row_blocks(value: Value, facts: Facts) -> list[Block]:
    """Where an op that slices, pads, joins or sets whole rows takes them from. Any other rows are zeros."""
    node, shape = value.node, value.shape
    if node.op not in SHIFTING:
        return []
    data = {"ConcatV2": slice(-1), "StridedSliceGrad": slice(4, 5), "TensorScatterUpdate": slice(0, 3, 2)}
    sources = node.inputs[data[node.op]] if node.op in data else [sliced(value)]
    if not all(x.shape.rank and x.shape.num_elements() and x.shape[1:] == shape[1:] for x in (value, *sources)):
        return []
    if node.op == "Slice":  # a gradient computes where it begins
        return [Block(sources[0], node.inputs[1])]
    if node.op == "ConcatV2":  # it is along the rows, since the other axes have not grown
        starts = itertools.accumulate((x.shape[0] for x in sources), initial=0)
        return [Block(source, -start) for source, start in zip(sources, starts)]
    if node.op == "TensorScatterUpdate":
        ids = facts[Constants](node.inputs[1])
        run = range(0) if ids is None else range(int(ids.min()), int(ids.max()) + 1)
        is_run = ids is not None and ids.tolist() == [[row] for row in run] and 0 <= run.start < run.stop <= shape[0]
        return [Block(sources[0], 0, run), Block(sources[1], -run.start)] if is_run else []
    if node.op == "Pad":
        paddings = facts[Constants](node.inputs[1])
        return [] if paddings is None else [Block(sources[0], -int(paddings[0, 0]))]
    runs = taken(value, facts)
    if runs is None or list(map(len, runs[1:])) != shape[1:].as_list():
        return []
    return [Block(sources[0], -runs[0].start if node.op == "StridedSliceGrad" else runs[0].start)]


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
