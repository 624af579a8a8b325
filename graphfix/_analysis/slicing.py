"""The one decoder of StridedSlice, which packs what stands in the brackets of `x[...]` into five bit masks."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

from graphfix._analysis import op_kinds as kinds
from graphfix._ir.graph import Node

_MASKS = "begin_mask", "end_mask", "ellipsis_mask", "new_axis_mask", "shrink_axis_mask"


class Kind(enum.Enum):
    RANGE = enum.auto()  # x[a:b]
    SINGLE = enum.auto()  # x[a], which drops the axis
    NEW_AXIS = enum.auto()  # x[None]
    ELLIPSIS = enum.auto()  # x[...]


@dataclass(frozen=True)
class Index:
    """One entry in the brackets. `position` is its place in the op's begin, end and strides; None if it is implied."""

    kind: Kind
    position: int | None = None
    has_begin: bool = False
    has_end: bool = False

    def stride(self, strides: Sequence[int]) -> int:
        return 1 if self.position is None else int(strides[self.position])

    @property
    def is_open(self) -> bool:
        """Whether it is a range with neither end, as in `x[:]` and `x[::2]`."""
        return self.kind is Kind.RANGE and not self.has_begin and not self.has_end

    def in_python(self, begin: Sequence[int], end: Sequence[int], strides: Sequence[int]) -> int | slice:
        """For a range or a single index."""
        if self.position is None:
            return slice(None)
        start, stop = int(begin[self.position]), int(end[self.position])
        if self.kind is Kind.SINGLE:
            return start
        return slice(start if self.has_begin else None, stop if self.has_end else None, self.stride(strides))


def slice_masks(node: Node) -> dict[str, int]:
    """As keyword arguments for `tf.strided_slice`."""
    return {name: node.attr(name, 0) for name in _MASKS}


def written_indices(node: Node) -> list[Index] | None:
    """For a StridedSlice or its gradient. None if even their number is unknown."""
    if (count := node.inputs[1].shape.num_elements()) is None:
        return None
    masks, found = slice_masks(node).values(), []
    for position in range(count):
        no_begin, no_end, is_ellipsis, is_new, is_single = (mask >> position & 1 for mask in masks)
        if is_ellipsis or is_new:
            found.append(Index(Kind.ELLIPSIS if is_ellipsis else Kind.NEW_AXIS, position))
        else:
            found.append(Index(Kind.SINGLE if is_single else Kind.RANGE, position, not no_begin, not no_end))
    return found


def indices(node: Node, rank: int) -> list[Index] | None:
    """With no ellipsis: one entry for each axis of a tensor of this rank, and the new axes between them."""
    if (written := written_indices(node)) is None:
        return None
    named = sum(index.kind in (Kind.RANGE, Kind.SINGLE) for index in written)
    at = next((place for place, index in enumerate(written) if index.kind is Kind.ELLIPSIS), len(written))
    return [*written[:at], *[Index(Kind.RANGE)] * (rank - named), *written[at + 1 :]]


def is_reshape(node: Node) -> bool:
    """Whether the op keeps every element once. A slice such as `x[:, None]` does too."""
    if node.op != "StridedSlice":
        return node.op in kinds.RESHAPES
    written = written_indices(node) or []
    adds_an_axis = any(index.kind is Kind.NEW_AXIS for index in written)
    return adds_an_axis and all(index.is_open or index.kind in (Kind.NEW_AXIS, Kind.ELLIPSIS) for index in written)
