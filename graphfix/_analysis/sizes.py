"""Which sizes are the same, where they are not known until the graph runs."""

import functools
from collections.abc import Generator, Iterable

import tensorflow as tf

from graphfix._analysis.base import Analysis
from graphfix._analysis.constants import Constants
from graphfix._analysis.op_kinds import BROADCASTING, REDUCTIONS
from graphfix._analysis.slicing import Kind, indices
from graphfix._ir.graph import Node, Value

Symbols = frozenset[tuple[Value, int | None]]  # the broadcast of these axes, or of these whole shapes
Size = int | Symbols
Layout = tuple[Size, ...] | Symbols  # the second, where even the rank is unknown

_Steps = Generator[Value, Layout, Layout | None]

_SHAPED_LIKE_FIRST = frozenset(
    {"BiasAdd", "Cumprod", "Cumsum", "EnsureShape", "FusedBatchNormV3", "LogSoftmax", "ReverseV2", "Softmax", "Switch"}
)
_SHAPE_OPERAND = {"BroadcastTo": 1, "Fill": 0, "RandomStandardNormal": 0, "RandomUniform": 0, "Reshape": 1}
_KEEPS_BATCH = frozenset({"AvgPool", "Conv2D", "Conv3D", "DepthwiseConv2dNative", "MaxPool"})


def related(first: Layout | Size, second: Layout | Size) -> bool:
    """Whether two sizes, or two whole layouts, are known to come from the same place."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(related, first, second))
    if isinstance(first, frozenset) and isinstance(second, frozenset):
        return bool(first & second)
    return first == second


def broadcast(layouts: Iterable[Layout]) -> Layout | None:
    """NumPy's rule. None if the layouts cannot fit, or if ranks are known for some and unknown for others."""
    layouts = [layout for layout in layouts if layout != ()]
    ranked = [layout for layout in layouts if isinstance(layout, tuple)]
    if len(ranked) < len(layouts):
        return None if ranked else frozenset().union(*layouts)  # type: ignore[arg-type]
    rank = max(map(len, ranked), default=0)
    sizes: list[Size] = []
    for column in zip(*((1,) * (rank - len(layout)) + layout for layout in ranked)):
        known = {size for size in column if isinstance(size, int) and size != 1}
        symbols = [size for size in column if isinstance(size, frozenset)]
        if len(known) > 1:
            return None
        sizes.append(known.pop() if known else functools.reduce(frozenset.union, symbols) if symbols else 1)
    return tuple(sizes)


def _as_symbols(value: Value, layout: Layout) -> Symbols:
    return layout if isinstance(layout, frozenset) else frozenset({(value, None)} if layout else ())


def _keeps_rows(before: tf.TensorShape, after: tf.TensorShape) -> bool:
    """Whether a reshape leaves the first axis alone, as flattening each example does."""
    row = before[1:].num_elements() if before.rank and after.rank else None
    return bool(row) and row == after[1:].num_elements()


class ExactSizes(Analysis[Layout]):
    """A value's shape, with a symbol for each size that is unknown."""

    unknown = frozenset()

    def transfer(self, value: Value) -> Generator[Value, Layout, Layout]:
        shape = value.shape
        if shape.is_fully_defined():
            return tuple(shape)
        derived = yield from self._derive(value)
        if shape.rank is None:
            return frozenset({(value, None)}) if derived is None or derived == self.unknown else derived
        if not isinstance(derived, tuple) or len(derived) != shape.rank:
            derived = (self.unknown,) * shape.rank
        return tuple(
            stated if stated is not None else found if found != self.unknown else frozenset({(value, axis)})
            for axis, (stated, found) in enumerate(zip(shape, derived))
        )

    def stretches_only_ones(self, operand: Value, result: Value) -> bool:
        """Whether an elementwise op broadcasts its operand along no axes but those that are known to have length 1."""
        small, large = self(operand), self(result)
        if not isinstance(small, tuple) or not isinstance(large, tuple):
            return False
        return all(own in (1, stretched) for own, stretched in zip(small[::-1], large[::-1]))

    def source(self, value: Value) -> Value | None:
        """A value that has the same shape."""
        return self.facts.source(value)

    def _derive(self, value: Value) -> _Steps:
        node = value.node
        if (source := self.source(value)) is not None:
            return (yield source)
        if node.op == "Select":
            return (yield node.inputs[1])
        if node.op in BROADCASTING:
            layouts = []
            for operand in node.inputs:
                layouts.append((yield operand))
            if any(isinstance(layout, frozenset) for layout in layouts):
                return frozenset().union(*map(_as_symbols, node.inputs, layouts))
            return broadcast(layouts)
        if node.op == "Reshape" and _keeps_rows(node.inputs[0].shape, value.shape):
            source_layout = yield node.inputs[0]
            return (source_layout[0], *value.shape[1:]) if isinstance(source_layout, tuple) else None
        if node.op in _SHAPE_OPERAND:
            return (yield from self._spelled(node.inputs[_SHAPE_OPERAND[node.op]]))
        if node.op == "Range" and [self._integers(node.inputs[i]) for i in (0, 2)] == [[0], [1]]:
            return (yield from self._spelled(node.inputs[1]))
        if not node.inputs or (value.index and node.op != "Switch"):
            return None
        if node.op in _SHAPED_LIKE_FIRST:
            return (yield node.inputs[0])
        if node.op in ("GatherV2", "ResourceGather", "OneHot"):
            return (yield from self._looked_up(value))
        first = yield node.inputs[0]
        return self._rearranged(value, first) if isinstance(first, tuple) else None

    def _rearranged(self, value: Value, first: tuple[Size, ...]) -> Layout | None:
        """For an op whose axes are some of those of its first input."""
        node, rank = value.node, len(first)
        axes = self._integers(node.inputs[-1]) if len(node.inputs) > 1 else None
        if node.op in REDUCTIONS | {"ArgMax", "ArgMin"} and axes is not None and rank:
            gone = {axis % rank for axis in axes}
            sizes = [1 if axis in gone else size for axis, size in enumerate(first)]
            return tuple(size for axis, size in enumerate(sizes) if node.attr("keep_dims") or axis not in gone)
        if node.op == "Squeeze" and rank and (axes := node.attr("squeeze_dims")):
            return tuple(size for axis, size in enumerate(first) if axis not in {axis % rank for axis in axes})
        if node.op == "ExpandDims" and axes:
            return (*first[: axes[0] % (rank + 1)], 1, *first[axes[0] % (rank + 1) :])
        if node.op == "Transpose" and axes:
            return tuple(first[axis] for axis in axes)
        if node.op == "ConcatV2" and axes:
            return tuple(self.unknown if axis == axes[0] % rank else size for axis, size in enumerate(first))
        if node.op == "MatMul":
            return first[bool(node.attr("transpose_a"))], self.unknown
        if node.op == "BatchMatMulV2" and not node.attr("adj_x") and node.inputs[1].shape.rank in (2, rank):
            return (*first[:-1], self.unknown)
        if node.op in _KEEPS_BATCH:
            return (first[0], *[self.unknown] * (rank - 1))
        return self._sliced(node, first) if node.op == "StridedSlice" else None

    def _sliced(self, node: Node, first: tuple[Size, ...]) -> Layout | None:
        strides = self._integers(node.inputs[3])
        if strides is None:
            return None
        rest, sizes = iter(first), list[Size]()
        for index in indices(node, len(first)) or ():
            size = 1 if index.kind is Kind.NEW_AXIS else next(rest)
            is_whole = index.kind is Kind.NEW_AXIS or (index.is_open and abs(index.stride(strides)) == 1)
            if index.kind is not Kind.SINGLE:
                sizes.append(size if is_whole else self.unknown)
        return tuple(sizes)

    def _looked_up(self, value: Value) -> _Steps:
        """The leading axes of a lookup are those of its ids."""
        node = value.node
        ids = yield node.inputs[node.op != "OneHot"]
        other_axis = node.op == "GatherV2" and self._integers(node.inputs[2]) != [0]
        if other_axis or node.attr("axis", -1) != -1 or not isinstance(ids, tuple) or value.shape.rank is None:
            return None
        return (*ids, *[self.unknown] * (value.shape.rank - len(ids)))

    def _spelled(self, vector: Value) -> _Steps:
        """The sizes that the elements of an integer vector, or a scalar, stand for."""
        node = self.facts.root(vector).node
        if (known := self._integers(vector)) is not None:
            return tuple(size if size >= 0 else self.unknown for size in known)
        if node.op == "Shape":
            return (yield node.inputs[0])
        if node.op == "Pack":
            sizes: list[Size] = []
            for part in node.inputs:
                spelled = yield from self._spelled(part)
                sizes.append(spelled[0] if isinstance(spelled, tuple) and spelled else self.unknown)
            return tuple(sizes)
        if node.op == "StridedSlice" and node.attr("shrink_axis_mask") and (start := self._integers(node.inputs[1])):
            whole = yield from self._spelled(node.inputs[0])
            return (whole[start[0]],) if isinstance(whole, tuple) else None
        return None

    def _integers(self, value: Value) -> list[int] | None:
        known = self.facts[Constants](value) if value.dtype is not None and value.dtype.is_integer else None
        return None if known is None else known.ravel().tolist()
