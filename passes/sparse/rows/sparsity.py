"""Row sparsity: which tensors are the same in every row but those that some ids name.

A *densifier* adds rows into a table of zeros. An op is *row-wise* if row i of its result needs only row i of its
*table-shaped* inputs, which are those as long as the table. Its other inputs, such as a scalar, serve every row alike.
"""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import numpy as np

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.axes import Contraction, contraction
from graphfix._analysis.base import Analysis, Facts
from graphfix._analysis.constants import Constants, fold
from graphfix._analysis.slicing import Kind, indices
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import IDENTITIES, op_def

# The number is the position of the input that holds the rows.
_DENSIFIERS = {"UnsortedSegmentSum": 0, "ScatterNd": 1, "TensorScatterAdd": 2}
DENSIFIERS = frozenset(_DENSIFIERS)
# An integer division is left out because it could fail on a row that is only padding.
ELEMENTWISE = (kinds.ELEMENTWISE - kinds.INTEGER_DIVISIONS).union(kinds.FUSED_GRADIENTS)
REDUCTIONS = kinds.REDUCTIONS - {"Prod"}
REGROUPING = frozenset({"ExpandDims", "Reshape", "Squeeze", "StridedSlice"})
ZERO_AT_ZERO = frozenset(op for op in kinds.KEEPS_ZERO - {"AddN"} if len(getattr(op_def(op), "input_arg", ())) == 1)

_KEEP_RANK = kinds.ROW_WISE | {"BroadcastTo", "ConcatV2", "Pad", "Slice", "Tile"}
_MAYBE_ROW_WISE = ELEMENTWISE | REDUCTIONS | REGROUPING | _KEEP_RANK | kinds.CONTRACTIONS
_MAYBE_ROW_WISE |= {"BiasAdd", "Pack", "StridedSliceGrad"}


@dataclass(frozen=True)
class Height:
    rows: int
    rank: int


@dataclass(frozen=True)
class Sparse:
    """Every row that no densifier among `leaves` names is the same, and holds `fill` (None if that is not known)."""

    height: Height
    leaves: tuple[Node, ...]
    fill: np.ndarray | None

    @property
    def is_zero_elsewhere(self) -> bool:
        return _is_zero(self.fill)


HeightOf = Callable[[Value], Height | None]


class Rows(Analysis[Sparse | None]):
    """Stays within one graph. Zero times or over anything counts as zero, as the second law has it."""

    unknown = None

    def height(self, value: Value) -> Height | None:
        sparse = self(value)
        return sparse.height if sparse else static_height(value)

    def table_shaped_inputs(self, node: Node) -> list[Value] | None:
        """The table-shaped inputs of a row-wise op; None for any other op."""
        row_wise = self._row_wise(node, self.height) if node.op in _MAYBE_ROW_WISE else None
        return row_wise and row_wise[1]

    def reduced_inputs(self, node: Node) -> list[Value] | None:
        """The table-shaped inputs of an op that combines all rows, each of which it could treat on its own first."""
        if node.op in kinds.CONTRACTIONS:
            if (product := contraction(node)) is None:
                return None
            summed = next((own[0] for x, own in zip(node.inputs, product.operands) if own and self(x)), None)
            return None if summed in product.result else self._led_by(summed, node, product, self.height)
        height = self.height(node.inputs[0]) if node.op in REDUCTIONS | {"BiasAddGrad", "L2Loss"} else None
        if height and node.op in REDUCTIONS:
            axes = self.facts[Constants](node.inputs[1])
            return node.inputs[:1] if axes is not None and 0 in axes.ravel() % height.rank else None
        return node.inputs[:1] if height else None

    def transfer(self, value: Value) -> Generator[Value, Sparse | None, Sparse | None]:
        node = value.node
        if value.shape.rank == 0:
            return None
        if node.op == "TensorScatterAdd":
            start = yield node.inputs[0]
            if start is None or start.leaves or not start.is_zero_elsewhere or node.attr("bad_indices_policy"):
                return None
        if node.op in DENSIFIERS:
            return self._densified(node)
        if node.op == "Fill" and (height := static_height(value)):
            return Sparse(height, (), self._uniform(node.inputs[1]))
        if node.op not in _MAYBE_ROW_WISE:
            return None
        known = {}
        for operand in node.inputs:
            known[operand] = yield operand
        if not any(known.values()):
            return None
        row_wise = self._row_wise(node, lambda x: fact.height if (fact := known[x]) else static_height(x))
        if row_wise is None:
            return None
        height, table_shaped = row_wise
        sparse = {x: fact for x in table_shaped if (fact := known[x])}
        fill = _fill(node, [sparse[x].fill if x in sparse else self._uniform(x) for x in node.inputs])
        if not sparse or (fill is None and not all(x in sparse for x in table_shaped)):
            return None
        return Sparse(height, tuple(dict.fromkeys(leaf for fact in sparse.values() for leaf in fact.leaves)), fill)

    def _uniform(self, value: Value) -> np.ndarray | None:
        known = self.facts[Constants](value)
        is_uniform = known is not None and known.size and (known == known.flat[0]).all()
        return np.asarray(known.flat[0]) if known is not None and is_uniform else None

    def _densified(self, node: Node) -> Sparse | None:
        shape, dtype = node.output.shape, node.output.dtype
        rank, size = shape.rank, None if node.op == "TensorScatterAdd" else self.facts[Constants](node.inputs[2])
        if node.op == "UnsortedSegmentSum":
            values, ids = (operand.shape.rank for operand in node.inputs[:2])
            rank = None if values is None or ids is None else values - ids + 1
        elif not (coordinates := node.inputs[_DENSIFIERS[node.op] - 1].shape).rank or not coordinates[-1]:
            return None
        rows = int(size.flat[0]) if size is not None and size.size else shape[0] if shape.rank else None
        if not rows or not rank or dtype is None or not dtype.is_floating:
            return None
        return Sparse(Height(rows, rank), (node,), np.zeros((), dtype.as_numpy_dtype))

    def _row_wise(self, node: Node, height_of: HeightOf) -> tuple[Height, list[Value]] | None:
        """The height of the result, and the table-shaped inputs."""
        if node.op in kinds.CONTRACTIONS:
            product = contraction(node)
            table_shaped = (
                self._led_by(product.result[0], node, product, height_of) if product and product.result else None
            )
            height = height_of(table_shaped[0]) if table_shaped else None
            return (Height(height.rows, node.output.shape.rank), table_shaped) if table_shaped and height else None
        inputs = _data_inputs(node)
        heights = [height_of(x) for x in inputs]
        if node.op in ELEMENTWISE or node.op == "BiasAdd":
            ranks = [height.rank if height else x.shape.rank for x, height in zip(inputs, heights)]
            if None in ranks or (node.op == "Select" and ranks[0] not in (0, ranks[1])):
                return None
            top = [(x, height) for x, height, rank in zip(inputs, heights, ranks) if rank == max(ranks)]
            inputs = [x for x, height in top if height is None or height.rows != 1]
            heights = [height for x, height in top if x in inputs]
        height = heights[0] if len(set(heights)) == 1 else None
        rank = height and self._rank_if_rows_stay(node, height)
        return (Height(height.rows, rank), inputs) if height and rank else None

    def _led_by(self, label: str | None, node: Node, product: Contraction, height_of: HeightOf) -> list[Value] | None:
        """The inputs of a contraction that have this label first, if no input has it anywhere else."""
        inputs = list(zip(node.inputs, product.operands))
        table_shaped = [x for x, own in inputs if label in own[:1]]
        lengths = {height and height.rows for height in map(height_of, table_shaped)}
        # An input that is needed whole must not look like the table, or its read would pass for a row-wise one.
        mixed = any(label in own[1:] or (own and own[0] != label and x.shape[0] in lengths) for x, own in inputs)
        return table_shaped if len(lengths) == 1 and None not in lengths and not mixed else None

    def _rank_if_rows_stay(self, node: Node, height: Height) -> int | None:
        op, result = node.op, static_height(node.output)
        if op in ELEMENTWISE or op == "BiasAdd":
            return height.rank
        if op == "Squeeze":  # with no axes named, it would also drop that of a single row
            axes = {axis % height.rank for axis in node.attr("squeeze_dims", [])}
            return height.rank - len(axes) if axes and 0 not in axes else None
        if op == "Pack":
            return height.rank + 1 if node.attr("axis", 0) % (height.rank + 1) else None
        if op in _KEEP_RANK or op in ("Reshape", "StridedSliceGrad"):
            if result is None or result.rows != height.rows or not node.output.shape.is_fully_defined():
                return None
            if op == "StridedSliceGrad":
                strides = self.facts[Constants](node.inputs[3])
                return result.rank if strides is not None and _sliced_rank(node, strides, result.rank) else None
            return result.rank if op == "Reshape" or result.rank == height.rank > (op in kinds.ROW_WISE) else None
        argument = self.facts[Constants](node.inputs[-1])
        if argument is None:
            return None
        if op == "ExpandDims":
            return height.rank + 1 if int(argument.flat[0]) % (height.rank + 1) else None
        if op == "StridedSlice":
            return _sliced_rank(node, argument, height.rank)
        axes = {int(axis) % height.rank for axis in argument.flat}
        return None if 0 in axes else height.rank if node.attr("keep_dims") else height.rank - len(axes)


def _sliced_rank(node: Node, strides: np.ndarray, rank: int) -> int | None:
    """The rank of a slice that takes all rows in order, as `x[:, None]` and `x[..., 0]` do."""
    found = indices(node, rank)
    if not found or not found[0].is_open or found[0].stride(strides.tolist()) != 1:
        return None
    return sum(index.kind is not Kind.SINGLE for index in found)


def rows_of(densifier: Node) -> Value:
    return densifier.inputs[_DENSIFIERS[densifier.op]]


def static_height(value: Value) -> Height | None:
    shape = value.shape
    return Height(shape[0], shape.rank) if shape.rank and shape[0] else None


def _data_inputs(node: Node) -> list[Value]:
    """The inputs that are neither axes nor sizes."""
    if node.op in ELEMENTWISE or node.op in ("BiasAdd", "Pack"):
        return node.inputs
    return {"ConcatV2": node.inputs[:-1], "StridedSliceGrad": node.inputs[-1:]}.get(node.op, node.inputs[:1])


def gives_zero(node: Node, zero: Sequence[bool]) -> bool:
    """Whether the op gives 0 where the inputs that `zero` marks are 0, whatever the others hold."""
    op = node.op
    if op in kinds.CONTRACTIONS or op in ("Mul", "MulNoNan", "DivNoNan"):
        return any(zero)
    if op in kinds.FUSED_GRADIENTS:
        return zero[kinds.FUSED_GRADIENTS[op]]
    if op in kinds.SELECTS:
        return zero[1] and zero[2]
    if op == "RealDiv":
        return zero[0] and not zero[1]
    rearranges = op in kinds.MOVES or op in ("ConcatV2", "Pack", "Pad", "StridedSliceGrad", "Unpack")
    data = _data_inputs(node) if rearranges or op in kinds.KEEPS_ZERO else None
    return op == "ZerosLike" or (data is not None and all(z for x, z in zip(node.inputs, zero) if x in data))


def is_zero(value: Value, facts: Facts) -> bool:
    """Whether a value is a small constant of floats that are all 0."""
    known = facts[Constants](value) if value.dtype is not None and value.dtype.is_floating else None
    return known is not None and bool(known.size) and not known.any()


def _is_zero(fill: np.ndarray | None) -> bool:
    return fill is not None and not fill.any()


def _fill(node: Node, fills: list[np.ndarray | None]) -> np.ndarray | None:
    op, dtype = node.op, node.output.dtype
    if dtype is None:
        return None
    if gives_zero(node, list(map(_is_zero, fills))):
        return np.zeros((), dtype.as_numpy_dtype)
    if op in IDENTITIES or op in kinds.MOVES or op in ("Mean", "Max", "Min", "All", "Any"):
        return fills[0]
    if op in kinds.SELECTS:
        condition, chosen, other = fills
        if condition is not None:
            return chosen if condition else other
        return chosen if chosen is not None and other is not None and chosen == other else None
    return None if any(fill is None for fill in fills) else fold(op, dtype, *fills)
