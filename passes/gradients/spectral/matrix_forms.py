"""Finds functions of a matrix that are written with its eigenvectors or singular vectors, however multiplied out.

`V f(L) V^T` is linear in each of its two copies of V, and the only thing that acts along their last axis, the
spectral axis, is a weight. The analysis follows that axis until a sum over it joins the two copies.
"""

from collections.abc import Generator
from dataclasses import dataclass, replace

import numpy as np

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.axes import AxisMap, axis_map, contraction, long_axes
from graphfix._analysis.base import Analysis
from graphfix._analysis.constants import Constants
from graphfix._ir.graph import Node, Value
from graphfix.passes.gradients.algebra.powers import power_of
from graphfix.passes.gradients.algebra.terms import GROUP, ONE, Term, Terms
from graphfix.passes.gradients.backward.region import is_plain

DECOMPOSITIONS = frozenset({"SelfAdjointEigV2", "Svd"})
SPECTRAL = -1  # the axis of the eigenvalues. Those before it run over a batch of matrices.

_ONE_INPUT = kinds.RESHAPES | kinds.SUMS | {"Identity", "Neg", "StridedSlice", "Conj"}
_PRODUCTS = kinds.CONTRACTIONS | kinds.DIVISIONS | {"Mul"}
OPS = _ONE_INPUT | _PRODUCTS | {"Square", "Pow"}


class Literal(Terms):
    """Keeps each product whole, as the user wrote it. Multiplied out, `(s / scale)**4` could overflow on the way."""

    def transfer(self, value: Value) -> Generator[Value, Term | None, Term | None]:
        term = yield from super().transfer(value)
        if term is None or (term.only and term.coefficient == 1):
            return term
        return self.apply(GROUP, term)


@dataclass(frozen=True)
class MatrixForm:
    vectors: tuple[Value, ...]  # the one or two copies that it is linear in
    axes: AxisMap  # where each axis of the eigenvalues lies. Without SPECTRAL, the sum is taken and the form closed.
    weight: Term = ONE  # laid out as the eigenvalues are
    carriers: tuple[int, ...] = ()  # the inputs of its op that hold the vectors
    skip: AxisMap | None = None  # if its op only weighs: where that moves the carrier's axes

    @property
    def is_open(self) -> bool:
        return SPECTRAL in self.axes


def diagonal_of(forms: "SpectralForms", value: Value) -> Value | None:
    """The vector from which a diagonal matrix is made."""
    node = value.node
    if node.op == "MatrixDiag" or (node.op == "Diag" and value.shape.rank == 2):
        return node.inputs[0]
    if node.op not in ("MatrixDiagV2", "MatrixDiagV3"):
        return None
    known = [forms.facts[Constants](x) for x in node.inputs[1:]]
    is_plain_square = all(x is not None and np.array_equal(x, wanted) for x, wanted in zip(known, (0, -1, -1, 0)))
    return node.inputs[0] if is_plain_square else None


class SpectralForms(Analysis[MatrixForm | None]):
    unknown = None

    def transfer(self, value: Value) -> Generator[Value, MatrixForm | None, MatrixForm | None]:
        node, op = value.node, value.op
        if value.dtype is None or not value.dtype.is_floating or value.shape.rank is None or not is_plain(node):
            return None
        if op in DECOMPOSITIONS:
            batch = {axis + 1: axis for axis in long_axes(value) if axis < -2}
            return MatrixForm((value,), batch | {SPECTRAL: -1}) if value.index else None
        if op not in OPS or (op == "Pow" and power_of(self.facts, node) != 2):
            return None
        forms = {}
        for position, operand in enumerate(node.inputs[: 2 if op in _PRODUCTS else 1]):
            if (form := (yield operand)) is not None and form.is_open:
                forms[position] = form
        if not forms or (op in kinds.DIVISIONS and 1 in forms) or (len(node.inputs) > 2 and op == "Einsum"):
            return None
        if op in ("Square", "Pow"):
            return self._pair(value, [(0, forms[0])] * 2)
        if len(forms) == 2:
            return self._pair(value, list(forms.items()))
        [(position, form)] = forms.items()
        if op in _PRODUCTS and len(node.inputs) == 2:
            return self._product(value, position, form)
        return self._carried(value, position, form)

    def _carried(self, value: Value, position: int, form: MatrixForm) -> MatrixForm | None:
        axes = axis_map(self.facts, value, position)
        if axes is None:
            return None
        moved = {own: axes[axis] for own, axis in form.axes.items() if axis in axes}
        closes = len(form.vectors) == 2 and SPECTRAL not in moved and value.op in kinds.SUMS | kinds.CONTRACTIONS
        return (
            MatrixForm(form.vectors, moved, form.weight, (position,))
            if closes or len(moved) == len(form.axes)
            else None
        )

    def _pair(self, value: Value, forms: list[tuple[int, MatrixForm]]) -> MatrixForm | None:
        (left, first), (right, second) = forms
        vectors = first.vectors + second.vectors
        if len(vectors) != 2 or vectors[0].node is not vectors[1].node:
            return None
        if _labels(value.node, left, first) != _labels(value.node, right, second):
            return None
        joined = MatrixForm(vectors, first.axes, first.weight * second.weight)
        found = self._carried(value, left, joined)
        return found and replace(found, carriers=(left, right))

    def _product(self, value: Value, position: int, form: MatrixForm) -> MatrixForm | None:
        node, terms = value.node, self.facts[Literal]
        other, labels = node.inputs[1 - position], _labels(node, position, form)
        if other.shape.rank is None:
            return None
        own = {_label(node, 1 - position, axis): axis for axis in long_axes(other)}
        if labels[SPECTRAL] not in own:
            return self._carried(value, position, form)
        moves, places = axis_map(self.facts, value, position), {own[x]: axis for axis, x in labels.items() if x in own}
        if moves is None or node.inputs[position].shape.rank != value.shape.rank:
            return None
        vector = diagonal_of(self, other) if node.op in kinds.CONTRACTIONS else None
        if vector is not None and own[labels[SPECTRAL]] >= -2 and form.axes[SPECTRAL] not in moves:
            renamed = (axis_map(self.facts, value, 1 - position) or {}).get(-3 - own[labels[SPECTRAL]])
            moves = moves | ({} if renamed is None else {form.axes[SPECTRAL]: renamed})
            other, places = vector, {min(axis + 1, -1): place for axis, place in places.items()}
        weight = terms.term(other)
        if not weight.free <= places.keys() or sorted(moves.values()) != list(range(-value.shape.rank, 0)):
            return None
        weight = terms.moved(weight, places) ** (-1 if node.op in kinds.DIVISIONS else 1)
        axes = {own_axis: moves[axis] for own_axis, axis in form.axes.items()}
        return MatrixForm(form.vectors, axes, form.weight * weight, (position,), moves)


def _label(node: Node, position: int, axis: int) -> object:
    """Axes of two operands have the same label if the op lines them up."""
    product = contraction(node)
    return product.operands[position][axis] if product else axis


def _labels(node: Node, position: int, form: MatrixForm) -> dict[int, object]:
    return {own: _label(node, position, axis) for own, axis in form.axes.items()}
