"""Which run of positions a slice takes, and from where an op that shifts whole rows takes each of them."""

import itertools
from dataclasses import dataclass

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.slicing import Kind, indices
from graphfix._ir.graph import Value

SLICES = kinds.SPLITS | {"GatherV2", "Slice", "StridedSlice"}
SHIFTING = (SLICES - {"GatherV2", "Unpack"}) | {"ConcatV2", "Pad", "StridedSliceGrad", "TensorScatterUpdate"}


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
        cuts = [index for index in indices(node, len(runs)) or () if index.kind is not Kind.NEW_AXIS]
        bounds = [argument.tolist() for argument in known]
        runs = [run[_as_slice(index.in_python(*bounds))] for run, index in zip(runs, cuts)]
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


def _as_slice(index: int | slice) -> slice:
    return index if isinstance(index, slice) else slice(index, index + 1 or None)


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
