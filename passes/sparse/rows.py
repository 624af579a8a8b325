"""Row sparsity: which tensors are the same in every row but those that some ids name."""

from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np

from graphfix._analysis.base import Analysis
from graphfix._analysis.constants import Constants, fold
from graphfix._analysis.op_kinds import SCATTERS
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import IDENTITIES

DENSIFIERS = frozenset({"UnsortedSegmentSum", "ScatterNd"})
REDUCTIONS = frozenset({"Sum", "Mean", "Max", "Min", "All", "Any", "EuclideanNorm"})
REGROUPING = frozenset({"ExpandDims", "Reshape", "Squeeze", "StridedSlice"})
ZERO_AT_ZERO = frozenset(
    "Abs Asinh Atan Cast Ceil Erf Expm1 Floor Log1p Relu Round Sign Softsign Sqrt Square Tanh".split()  # noqa: SIM905
)
ELEMENTWISE = frozenset(
    """Add AddN AddV2 ClipByValue DivNoNan Equal Exp Greater GreaterEqual Inv IsFinite IsInf IsNan Less LessEqual Log
    LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow RealDiv Reciprocal Rsqrt
    Select SelectV2 Sigmoid SquaredDifference Sub ZerosLike""".split()  # noqa: SIM905
).union(IDENTITIES, ZERO_AT_ZERO)


@dataclass(frozen=True)
class Height:
    rows: int
    rank: int


@dataclass(frozen=True)
class Sparse:
    """Outside the rows that its `leaves` were given, the tensor holds `fill` (None if that is not known)."""

    height: Height
    leaves: tuple[Node, ...]
    fill: np.ndarray | None

    @property
    def is_zero_elsewhere(self) -> bool:
        return self.fill is not None and not self.fill.any()


class Rows(Analysis[Sparse | None]):
    """Stays within one graph. Zero times or over anything counts as zero, as the second law has it."""

    unknown = None

    def height(self, value: Value) -> Height | None:
        sparse = self(value)
        return sparse.height if sparse else static_height(value)

    def tall_inputs(self, node: Node) -> list[Value] | None:
        """If row i of the node's result needs only row i of some inputs: those. The other inputs are broadcast."""
        local = self._local(node, self.height)
        return local and local[1]

    def axes(self, reduction: Node, rank: int) -> set[int] | None:
        axes = self.facts[Constants](reduction.inputs[1])
        return None if axes is None else {int(axis) % rank for axis in axes.flat}

    def transfer(self, value: Value) -> Generator[Value, Sparse | None, Sparse | None]:
        node = value.node
        if value.shape.rank == 0:
            return None
        if node.op in DENSIFIERS:
            return self._densified(node)
        if node.op == "Fill" and (height := static_height(value)):
            return Sparse(height, (), self._uniform(node.inputs[1]))
        if node.op not in ELEMENTWISE and node.op not in REDUCTIONS and node.op not in REGROUPING:
            return None
        known = {}
        for operand in node.inputs:
            known[operand] = yield operand
        if not any(known.values()):
            return None
        local = self._local(node, lambda x: fact.height if (fact := known[x]) else static_height(x))
        if local is None:
            return None
        height, tall = local
        facts = [known[x] if x in tall else None for x in node.inputs]
        fills = [fact.fill if fact else None if x in tall else self._uniform(x) for x, fact in zip(node.inputs, facts)]
        fill = _fill(node, fills)
        if not any(facts) or (fill is None and not all(known[x] for x in tall)):
            return None
        leaves = dict.fromkeys(leaf for fact in facts if fact for leaf in fact.leaves)
        return Sparse(height, tuple(leaves), fill)

    def _uniform(self, value: Value) -> np.ndarray | None:
        known = self.facts[Constants](value)
        return (
            np.asarray(known.flat[0]) if known is not None and known.size and (known == known.flat[0]).all() else None
        )

    def _densified(self, node: Node) -> Sparse | None:
        size, rank, dtype = self.facts[Constants](node.inputs[2]), node.output.shape.rank, node.output.dtype
        if node.op == "UnsortedSegmentSum":
            values, ids = (operand.shape.rank for operand in node.inputs[:2])
            rank = None if values is None or ids is None else values - ids + 1
        elif not node.inputs[0].shape.rank or not node.inputs[0].shape[-1]:
            return None
        rows = int(size.flat[0]) if size is not None and size.size else node.output.shape[0] if rank else None
        if not rows or not rank or dtype is None or not dtype.is_floating:
            return None
        return Sparse(Height(rows, rank), (node,), np.zeros((), dtype.as_numpy_dtype))

    def _local(self, node: Node, height_of: Callable[[Value], Height | None]) -> tuple[Height, list[Value]] | None:
        if node.op in ELEMENTWISE:
            heights = [height_of(operand) for operand in node.inputs]
            ranks = [height.rank if height else x.shape.rank for x, height in zip(node.inputs, heights)]
            if None in ranks or (node.op == "Select" and ranks[0] not in (0, ranks[1])):
                return None
            top = [(x, height) for x, height, rank in zip(node.inputs, heights, ranks) if rank == max(ranks)]
            tall = [(x, height) for x, height in top if height is None or height.rows != 1]
            found = {height for _, height in tall}
            only = found.pop() if len(found) == 1 else None
            return None if only is None else (only, [x for x, _ in tall])
        if node.op not in REDUCTIONS and node.op not in REGROUPING:
            return None
        source, height = node.inputs[0], height_of(node.inputs[0])
        rank = height and self._rank_if_rows_stay(node, height)
        return (Height(height.rows, rank), [source]) if height and rank else None

    def _rank_if_rows_stay(self, node: Node, height: Height) -> int | None:
        if node.op == "Squeeze":  # with no axes named, it would also drop that of a single row
            axes = {axis % height.rank for axis in node.attr("squeeze_dims", [])}
            return height.rank - len(axes) if axes and 0 not in axes else None
        argument = self.facts[Constants](node.inputs[-1])
        if argument is None:
            return None
        if node.op == "ExpandDims":
            return height.rank + 1 if int(argument.flat[0]) % (height.rank + 1) else None
        if node.op == "Reshape":
            same_rows = static_height(node.output) == Height(height.rows, argument.size)
            return argument.size if same_rows and node.output.shape.is_fully_defined() else None
        if node.op == "StridedSlice":
            return _sliced_rank(node, argument, height.rank)
        axes = {int(axis) % height.rank for axis in argument.flat}
        return None if 0 in axes else height.rank if node.attr("keep_dims") else height.rank - len(axes)


def _sliced_rank(node: Node, strides: np.ndarray, rank: int) -> int | None:
    """For a slice that takes all rows in order, as `x[:, None]` and `x[..., 0]` do."""
    names = "begin", "end", "ellipsis", "new_axis", "shrink_axis"
    begin, end, ellipsis, new, shrunk = (node.attr(f"{name}_mask", 0) for name in names)
    if ellipsis & 1:
        whole = strides.size - 1 - new.bit_count() < rank
    else:
        whole = strides.size and begin & end & ~new & ~shrunk & 1 and strides.flat[0] == 1
    one_meaning_each = not (ellipsis & new or (ellipsis | new) & shrunk or (new | shrunk) >> strides.size)
    return rank + new.bit_count() - shrunk.bit_count() if whole and one_meaning_each else None


def rows_of(densifier: Node) -> Value:
    return densifier.inputs[SCATTERS[densifier.op]]


def static_height(value: Value) -> Height | None:
    shape = value.shape
    return Height(shape[0], shape.rank) if shape.rank and shape[0] else None


def _fill(node: Node, fills: list[np.ndarray | None]) -> np.ndarray | None:
    op, dtype = node.op, node.output.dtype
    if dtype is None:
        return None
    zero = [fill is not None and not fill.any() for fill in fills]
    if op in IDENTITIES or op in REGROUPING or op in ("Mean", "Max", "Min", "All", "Any"):
        return fills[0]
    if (
        op == "ZerosLike"
        or (op in ("Mul", "MulNoNan") and any(zero))
        or ((op in ZERO_AT_ZERO or op in ("DivNoNan", "Sum", "EuclideanNorm")) and zero[0])
        or (op == "RealDiv" and zero[0] and not zero[1])
        or (op == "AddN" and all(zero))
    ):
        return np.zeros((), dtype.as_numpy_dtype)
    if op in ("Select", "SelectV2"):
        condition, chosen, other = fills
        if condition is not None:
            return chosen if condition else other
        return chosen if chosen is not None and other is not None and chosen == other else None
    return None if any(fill is None for fill in fills) else fold(op, dtype, *fills)
