"""Ops that pick rows of a table, or add rows into one, without being a gather or a segment sum.

Each is spelt as that, and the other rules take it from there. `_SPELLINGS` says which rows each kind of op uses.
"""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.axes import Contraction, contraction
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.liveness import Liveness, reaches_a_result
from graphfix._analysis.slicing import Kind, indices
from graphfix._analysis.variables import outermost
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Restructured, Stage, rule
from graphfix._ir.edit import Edit, replay
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import skip
from graphfix._ir.paths import ancestors, within_reach
from graphfix.passes.sparse.rows.reads import describe_table, is_large, may_change_gradients
from graphfix.passes.sparse.runtime.store import OWN_STATE

_BAG_GRADIENTS = {f"SparseSegment{kind}Grad" for kind in ("Sum", "Mean", "SqrtN")}
_LONG_VECTOR = 1024
_KEEP_ONE_HOT = {"Cast", "Identity", "Reshape"}


@dataclass(frozen=True)
class _Spelling:
    build: Callable[[], tf.Tensor]  # the op's result, for use in `emit`
    table: Value | None = None  # what it picks rows of; None if it adds rows into zeros
    how: str = ""  # what the user wrote


def _is_table(value: Value) -> bool:
    shape = value.shape
    return bool(shape.rank and shape.is_fully_defined() and is_large(shape[0], shape))


def _one_hot_behind(value: Value, facts: Facts) -> tuple[Node, int] | None:
    """The op that made a value of zeros and ones, whose ones are along its last axis, and the length of that axis."""
    while (value := skip(value, _KEEP_ONE_HOT)).op == "Transpose" and _keeps_order(value.node, facts):
        value = value.node.inputs[0]
    node = value.node
    if node.op != "OneHot" or node.attr("axis", -1) not in (-1, node.inputs[0].shape.rank):
        return None
    depth, on, off = (facts[Constants](x) for x in node.inputs[1:])
    return (node, int(depth)) if depth is not None and on == 1 and off == 0 else None


def _keeps_order(transpose: Node, facts: Facts) -> bool:
    order = facts[Constants](transpose.inputs[1])
    return order is not None and order.tolist() == sorted(order.tolist())


def _hot_places(value: Value, edit: Edit) -> tf.Tensor:
    """Inside `build`: where the one is, for each of the value's vectors. Their length must be the one-hot's own."""
    if value.op == "OneHot":
        return tf.cast(edit.tensor(value.node.inputs[0]), tf.int64)
    places = _hot_places(value.node.inputs[0], edit)
    places = tf.reshape(places, edit.tensor(value.node.inputs[1])[:-1]) if value.op == "Reshape" else places
    places.set_shape(value.shape[:-1])
    return places


def _permuted(x: tf.Tensor, labels: list[str], wanted: list[str]) -> tf.Tensor:
    return x if labels == wanted else tf.transpose(x, list(map(labels.index, wanted)))


def _product_with_one_hot(node: Node, edit: Edit, facts: Facts) -> _Spelling | None:
    product = contraction(node)
    for side in (0, 1) if product and len(node.inputs) == 2 else ():
        assert product is not None
        if (found := _one_hot_behind(node.inputs[side], facts)) and product.operands[side]:
            is_summed = product.operands[side][-1] in product.summed
            return (_picking if is_summed else _adding)(node, product, side, found[1], edit)
    return None


def _picking(node: Node, product: Contraction, side: int, depth: int, edit: Edit) -> _Spelling | None:
    hot, table = node.inputs[side], node.inputs[1 - side]
    (*leading, label), own = product.operands[side], list(product.operands[1 - side])
    if own[:1] != [label] or sorted(leading + own[1:]) != sorted(product.result):
        return None
    if not _is_table(table) or table.shape[0] != depth:
        return None

    def build() -> tf.Tensor:
        # The product shows the length of the vectors, which a reshape may have hidden. The gradient needs it too.
        hot.node.graph.assign(hot, "shape", hot.shape[:-1].concatenate([depth]))
        ids = _hot_places(hot, edit)
        is_inside = (ids >= 0) & (ids < depth)
        rows = tf.gather(edit.tensor(table), tf.where(is_inside, ids, tf.zeros_like(ids)))
        rows = tf.where(is_inside[(..., *[None] * len(own[1:]))], rows, tf.zeros([], rows.dtype))
        return _permuted(rows, leading + own[1:], list(product.result))

    return _Spelling(build, table, "a product with one-hot vectors")


def _adding(node: Node, product: Contraction, side: int, depth: int, edit: Edit) -> _Spelling | None:
    """The gradient of such a product. A batched matmul keeps the batch's axes, which a sum then takes away."""
    hot, gradient = node.inputs[side], node.inputs[1 - side]
    (*leading, label), own = product.operands[side], list(product.operands[1 - side])
    row = [x for x in own if x not in leading]
    kept = [x for x in leading if x in product.result]
    sizes = [gradient.shape[own.index(x)] for x in row]
    if hot.shape[-1] != depth or label in own or not set(leading) <= set(own) or not set(row) <= set(product.result):
        return None
    if None in sizes or not is_large(depth, tf.TensorShape([depth, *sizes])) or kept != leading[: len(kept)]:
        return None
    if any(hot.shape[at] != gradient.shape[own.index(x)] and 1 in (hot.shape[at], gradient.shape[own.index(x)])
           for at, x in enumerate(leading)):  # fmt: skip
        return None

    def build() -> tf.Tensor:
        ids, rows = _hot_places(hot, edit), _permuted(edit.tensor(gradient), own, leading + row)
        is_inside, shape = (ids >= 0) & (ids < depth), tf.shape(ids, tf.int64)
        count = tf.reduce_prod(shape[: len(kept)]) if kept else 1
        if kept:
            starts = tf.reshape(tf.range(count) * depth, shape[: len(kept)])
            ids += starts[(..., *[None] * len(leading[len(kept) :]))]
        ids = tf.reshape(tf.where(is_inside, ids, tf.constant(-1, tf.int64)), [-1])
        summed = tf.math.unsorted_segment_sum(tf.reshape(rows, [-1, *sizes]), ids, count * depth)
        if kept:
            summed = tf.reshape(summed, tf.concat([shape[: len(kept)], [depth, *sizes]], 0))
            summed.set_shape([*hot.shape[: len(kept)], depth, *sizes])
        return _permuted(summed, [*kept, label, *row], list(product.result))

    return _Spelling(build)


def _shape_of_one_hot(node: Node, edit: Edit, facts: Facts) -> _Spelling | None:
    """`tensordot` asks for it, which alone would keep the vectors computed."""
    found = _one_hot_behind(node.inputs[0], facts) if skip(node.inputs[0]).op == "OneHot" else None
    if found is None or found[1] < _LONG_VECTOR:
        return None
    dtype = node.output.dtype
    return _Spelling(lambda: tf.concat([tf.shape(edit.tensor(found[0].inputs[0]), dtype), [found[1]]], 0))


def _product_with_sparse_tensor(node: Node, edit: Edit, facts: Facts) -> _Spelling | None:
    """Its gradient is the same op, with the SparseTensor transposed."""
    places, values, size, dense = node.inputs
    is_transposed = bool(node.attr("adjoint_a"))
    if node.attr("adjoint_b") or not node.output.dtype.is_floating:  # type: ignore[union-attr]
        return None
    length = node.output.shape[0] if is_transposed else None
    width = tf.TensorShape([length, dense.shape[1]])
    if not (_is_table(dense) or (width.is_fully_defined() and is_large(width[0], width))):
        return None

    def build() -> tf.Tensor:
        for other in places.users if not is_transposed else ():  # only the table shows the length of its gradient
            if other.op == node.op and other.attr("adjoint_a") and other.inputs[2] is size:
                other.graph.assign(other.output, "shape", dense.shape[:1].concatenate(other.output.shape[1:]))
        into, source = tf.unstack(edit.tensor(places), 2, axis=1)[:: -1 if is_transposed else 1]
        rows = tf.gather(edit.tensor(dense), source) * edit.tensor(values)[:, None]
        return tf.math.unsorted_segment_sum(rows, into, length or edit.tensor(size)[int(is_transposed)])

    return _Spelling(build, dense if _is_table(dense) else None, "a product with a SparseTensor")


def _gradient_of_bags(node: Node, edit: Edit, facts: Facts) -> _Spelling | None:
    gradient, ids, segments, length = node.inputs
    known = facts[Constants](length)
    if known is None or not is_large(int(known), tf.TensorShape([None]).concatenate(gradient.shape[1:])):
        return None

    def build() -> tf.Tensor:
        count = tf.size(edit.tensor(ids))
        one_each = tf.cast(tf.range(count), ids.dtype)
        rows = replay(node, [edit.tensor(gradient), one_each, edit.tensor(segments), count])[0]
        rows.set_shape(ids.shape.concatenate(gradient.shape[1:]))
        return tf.math.unsorted_segment_sum(rows, edit.tensor(ids), int(known))

    return _Spelling(build)


def _one_row(node: Node, edit: Edit, facts: Facts) -> _Spelling | None:
    """`table[i]`, or its gradient."""
    is_gradient = node.op == "StridedSliceGrad"
    whole = node.output if is_gradient else node.inputs[0]
    found = indices(node, whole.shape.rank) if _is_table(whole) else None
    if not found or found[0].kind is not Kind.SINGLE or found[0].position != 0:
        return None

    def build() -> tf.Tensor:
        first, begin, end, *rest = map(edit.tensor, node.inputs)
        ids = tf.where(begin[:1] < 0, begin[:1] + whole.shape[0], begin[:1])
        ends = tf.concat([[0], begin[1:]], 0), tf.concat([[1], end[1:]], 0)
        if not is_gradient:
            return replay(node, [tf.gather(first, ids), *ends, *rest])[0]
        shape = [1, *whole.shape[1:]]
        row = tf.ensure_shape(replay(node, [tf.constant(shape, first.dtype), *ends, *rest])[0], shape)
        return tf.math.unsorted_segment_sum(row, ids, whole.shape[0])

    return _Spelling(build, None if is_gradient else whole, "an index")


_SPELLINGS: dict[str, Callable[[Node, Edit, Facts], _Spelling | None]] = {
    **dict.fromkeys(kinds.CONTRACTIONS, _product_with_one_hot),
    **dict.fromkeys(_BAG_GRADIENTS, _gradient_of_bags),
    **dict.fromkeys(("StridedSlice", "StridedSliceGrad"), _one_row),
    "Shape": _shape_of_one_hot,
    "SparseTensorDenseMatMul": _product_with_sparse_tensor,
}


@rule("hidden-lookup", on=_SPELLINGS, promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def hidden_lookup(node: Node, context: Context) -> Outcome | None:
    """Look rows up where a table is multiplied by one-hot vectors or a SparseTensor, or is indexed."""
    edit, facts = context.edit, context.facts
    spelling = _SPELLINGS[node.op](node, edit, facts)
    if spelling is None or not facts[Liveness](node.output):
        return None
    table, reads = spelling.table, []
    if table is not None:
        behind = within_reach(ancestors([table], lambda x: any(y.shape[:1] == table.shape[:1] for y in x.outputs)))
        reads = [value for value in behind if value.op == "ReadVariableOp" and _is_table(value)]
        handles = [read.node.inputs[0] for read in reads]
        if any(hasattr(outermost(handle, facts).node.binding, OWN_STATE) for handle in handles):
            return None
        if not reads or (reaches_a_result(node.output) and not may_change_gradients(handles, context)):
            return None
    facts[Liveness].let_go(node.inputs)
    edit.replace(node.output, edit.emit(spelling.build))
    if not reads:
        return Restructured()
    name = describe_table(reads[0].node.inputs[0], reads[0].shape, facts)
    return Restructured(also=(Repaired(f"Rows of {name} were picked by {spelling.how}. Now they are looked up."),))
