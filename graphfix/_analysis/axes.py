"""Which axis of an op's result each axis of an operand becomes. Axes are counted from the end, as broadcasting does."""

import math
from dataclasses import dataclass

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.slicing import Kind, indices
from graphfix._ir.graph import Node, Value

AxisMap = dict[int, int]  # an axis that the op sums, cuts or mixes is left out


def long_axes(value: Value | tf.Tensor) -> tuple[int, ...]:
    """The axes whose length may be other than 1. The rank must be known."""
    return tuple(axis - value.shape.rank for axis, size in enumerate(value.shape) if size != 1)


@dataclass(frozen=True)
class Contraction:
    """A product of tensors, with one label for each axis, as in an einsum. An ellipsis gets "-2", "-1"."""

    operands: tuple[tuple[str, ...], ...]
    result: tuple[str, ...]

    @property
    def summed(self) -> list[str]:
        return list(dict.fromkeys(label for labels in self.operands for label in labels if label not in self.result))

    def axes(self, position: int) -> AxisMap:
        labels, result = self.operands[position], self.result
        return {i - len(labels): result.index(x) - len(result) for i, x in enumerate(labels) if x in result}

    def axis(self, position: int, label: str) -> int:
        return self.operands[position].index(label) - len(self.operands[position])


def einsum_terms(node: Node) -> list[str]:
    """The labels of each operand and then those of the result, as they are written."""
    return node.attr("equation").replace(" ", "").replace("->", ",").split(",")


def contraction(node: Node) -> Contraction | None:
    """None for any other op, for an einsum that takes a diagonal, and where a rank is unknown."""
    ranks = [value.shape.rank for value in (*node.inputs, *node.outputs)]
    if node.op not in kinds.CONTRACTIONS or None in ranks:
        return None
    if node.op == "Einsum":
        texts = einsum_terms(node)
    else:
        flipped = [node.attr(a) or node.attr(b) for a, b in (("transpose_a", "adj_x"), ("transpose_b", "adj_y"))]
        texts = ["...ki" if flipped[0] else "...ik", "...jk" if flipped[1] else "...kj", "...ij"]
    labels = []
    for text, rank in zip(texts, ranks):
        before, _, after = text.partition("...")
        labels.append((*before, *map(str, range(len(before + after) - rank, 0)), *after))
    distinct = all(len(set(each)) == len(each) for each in labels)
    return Contraction(tuple(labels[:-1]), labels[-1]) if distinct else None


def named_axes(facts: Facts, operand: Value, axes: Value) -> list[int] | None:
    known, rank = facts[Constants](axes), operand.shape.rank
    return None if known is None or rank is None else [int(axis) % rank - rank for axis in known.flat]


def axis_map(facts: Facts, value: Value, position: int = 0) -> AxisMap | None:
    """The axes of one operand along which the op that makes `value` works element by element. None if unknown."""
    node = value.node
    operand, op = node.inputs[position], node.op
    if operand.shape.rank is None or value.shape.rank is None:
        return None
    old, new = list(range(-operand.shape.rank, 0)), list(range(-value.shape.rank, 0))
    if op in kinds.BROADCASTING or op == "Identity" or (op == "Select" and old == new):
        return dict(zip(old, old))
    if product := contraction(node):
        return product.axes(position)
    if op == "Transpose":
        order = named_axes(facts, operand, node.inputs[1])
        return None if order is None else dict(zip(order, new))
    if op in kinds.RESHAPES:
        return _reshaped(operand, value)
    if op == "StridedSlice":
        return _sliced(facts, node)
    if op in ("Tile", "BroadcastTo"):
        return {axis: axis for axis in old if operand.shape[axis] == value.shape[axis] is not None or op != "Tile"}
    if op in kinds.ROW_WISE or op in ("Cumsum", "Cumprod"):
        along = [-1] if op in kinds.ROW_WISE else named_axes(facts, operand, node.inputs[1])
        return None if along is None else {axis: axis for axis in old if axis not in along}
    if op == "Pack":
        return dict(zip(old, [axis for axis in new if axis != new[node.attr("axis", 0)]]))
    if op == "Unpack":
        return dict(zip([axis for axis in old if axis != old[node.attr("axis", 0)]], new))
    if op in kinds.REDUCTIONS or op in ("ConcatV2", "Split", "SplitV", "Cross"):
        touched = [-1] if op == "Cross" else named_axes(facts, operand, node.inputs[0 if op == "Split" else -1])
        kept = [axis for axis in old if axis not in (touched or ())]
        return None if touched is None else dict(zip(kept, kept if len(old) == len(new) else new))
    return None


def _reshaped(operand: Value, value: Value) -> AxisMap | None:
    """The long axes at either end that keep their lengths. With one unknown length each, the totals must agree."""
    old, new = long_axes(operand), long_axes(value)
    sizes, new_sizes = [operand.shape[axis] for axis in old], [value.shape[axis] for axis in new]
    if sizes == new_sizes and (value.op != "Reshape" or sizes.count(None) < 2):
        return dict(zip(old, new))
    if value.op != "Reshape":
        return None
    known, new_known = ([size for size in each if size is not None] for each in (sizes, new_sizes))
    same_unknown = sizes.count(None) == new_sizes.count(None) == 1 and math.prod(known) == math.prod(new_known)
    found = {}
    for axis, new_axis, size, new_size in zip(old, new, sizes, new_sizes):
        if size != new_size or (size is None and not same_unknown):
            break
        found[axis] = new_axis
    return found


def _sliced(facts: Facts, node: Node) -> AxisMap | None:
    strides, rank = facts[Constants](node.inputs[3]), node.inputs[0].shape.rank
    if strides is None:
        return None
    found: AxisMap = {}
    old, new = -rank, -node.output.shape.rank
    for index in indices(node, rank) or ():
        if index.is_open and index.stride(strides.tolist()) == 1:
            found[old] = new
        old += index.kind is not Kind.NEW_AXIS
        new += index.kind is not Kind.SINGLE
    return found
