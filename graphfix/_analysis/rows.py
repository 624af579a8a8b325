"""Row sparsity: which tensors are the same in every row but those that some ids name."""

from collections.abc import Callable, Generator
from dataclasses import dataclass

import numpy as np

from graphfix._analysis.base import Analysis
from graphfix._analysis.constants import Constants, fold
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import IDENTITIES

DENSIFIERS = frozenset({"UnsortedSegmentSum", "ScatterNd"})
REDUCTIONS = frozenset({"Sum", "Mean", "Max", "Min", "All", "Any", "EuclideanNorm"})
ELEMENTWISE = IDENTITIES | frozenset(
    """Abs Add AddN AddV2 Atan Cast Ceil ClipByValue DivNoNan Equal Exp Expm1 Floor Greater GreaterEqual Inv IsFinite
    IsInf IsNan Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum Minimum Mul MulNoNan Neg NotEqual
    OnesLike Pow RealDiv Reciprocal Relu Round Rsqrt Select SelectV2 Sigmoid Sign Softsign Sqrt Square
    SquaredDifference Sub Tanh ZerosLike""".split()  # noqa: SIM905
)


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
        if node.op not in ELEMENTWISE and node.op not in REDUCTIONS and node.op not in ("ExpandDims", "Reshape"):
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
        if node.op not in REDUCTIONS and node.op not in ("ExpandDims", "Reshape"):
            return None
        source, height = node.inputs[0], height_of(node.inputs[0])
        argument = self.facts[Constants](node.inputs[1])
        if height is None or argument is None:
            return None
        if node.op == "ExpandDims":
            rank = height.rank + 1 if int(argument.flat[0]) % (height.rank + 1) else 0
        elif node.op == "Reshape":
            same_rows = static_height(node.output) == Height(height.rows, argument.size)
            rank = argument.size if same_rows and node.output.shape.is_fully_defined() else 0
        else:
            axes = {int(axis) % height.rank for axis in argument.flat}
            rank = 0 if 0 in axes else height.rank if node.attr("keep_dims") else height.rank - len(axes)
        return (Height(height.rows, rank), [source]) if rank else None


def static_height(value: Value) -> Height | None:
    shape = value.shape
    return Height(shape[0], shape.rank) if shape.rank and shape[0] else None


def _fill(node: Node, fills: list[np.ndarray | None]) -> np.ndarray | None:
    op, dtype = node.op, node.output.dtype
    if dtype is None:
        return None
    zero = [fill is not None and not fill.any() for fill in fills]
    if op in IDENTITIES or op in ("ExpandDims", "Reshape", "Mean", "Max", "Min", "All", "Any"):
        return fills[0]
    if (
        op == "ZerosLike"
        or (op in ("Mul", "MulNoNan") and any(zero))
        or (op in ("DivNoNan", "Sum", "EuclideanNorm") and zero[0])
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
