"""Keeps a table's sum of squares, the value of an L2 penalty, without passing over the table.

The state is the matrix of products `sum(x[i] * x[j])` between the table's variables. An idle step that multiplies
every row by a matrix A turns it into `A @ products @ A.T`, and the touched rows then correct their own share.

Such a running sum keeps the rounding errors of the largest values that have passed through it. So one more row of the
state holds each variable's *peak* sum of squares, and a sum that has fallen far below its peak is made anew.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix._tf.eager import eagerly
from graphfix.passes.sparse.runtime import flushing, xla
from graphfix.passes.sparse.runtime.history import Coefficients, exceeds
from graphfix.passes.sparse.runtime.store import HANDLE, RowKind, Store, Table

_LARGEST_FALL = 16.0  # so the sum is at most four bits less accurate than the rows


def blank(variables: int) -> np.ndarray:
    return np.zeros([variables + 1, variables])


def products_of(rows: Sequence[tf.Tensor]) -> tf.Tensor:
    flat = tf.cast(tf.reshape(tf.stack(rows), [len(rows), -1]), tf.float64)
    return tf.matmul(flat, flat, transpose_b=True)


def stepped(state: tf.Tensor, step: Coefficients, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
    """The state after a step, given the products of the touched rows alone, before it and after."""
    size, zero = old.shape[0], tf.zeros([], tf.float64)
    products, peaks = tf.split(state, [size, 1])
    matrix = tf.stack([tf.stack([step.matrix.get((i, j), zero) for j in range(size)]) for i in range(size)])
    products = tf.matmul(matrix @ (products - old), matrix, transpose_b=True) + new
    carried = tf.reduce_max(tf.square(matrix) * peaks, 1)  # an error shrinks, and spreads, as the rows themselves do
    return tf.concat([products, tf.maximum(carried, _diagonal(products))[None]], 0)


def has_lost_digits(state: tf.Tensor, variables: Sequence[int]) -> tf.Tensor:
    """Whether the sum of squares of any of these variables must be made anew. So must one that has overflowed."""
    excess = [state[-1, index] - _LARGEST_FALL * state[index, index] for index in variables]
    return functools.reduce(tf.logical_or, [exceeds(x, 0.0) for x in excess])


def sum_anew(store: Store, state: Table) -> None:
    """From rows that are current."""
    device, bounds = state.handle.device, flushing.pieces(store.rows, store.kind.width)
    total = sum(xla.run(_summing(store.kind), device, *pair, *store.handles)[0].numpy() for pair in bounds)
    with eagerly():
        state.assign(np.vstack([total, np.diag(total)]))


def sum_anew_in_graph(store: Store, entries: tf.Tensor, state: Table, needed: tf.Tensor, on_gpu: bool) -> None:
    """Catches the rows up piece by piece, and stores none. Unless it is `needed`, the loop takes no turn."""
    size, variables = min(store.rows, flushing.piece_rows(store.kind.width, on_gpu)), range(len(store.tables))

    def add_piece(start: tf.Tensor, total: tf.Tensor) -> list[tf.Tensor]:
        ids = start + tf.range(size, dtype=tf.int64)  # XLA needs pieces of one size
        rows = list(store.current(entries, tf.minimum(ids, store.rows - 1), variables).values())
        return [start + size, total + products_of(without_padding(rows, ids, store.rows))]

    end, start = tf.cast(needed, tf.int64) * store.rows, [np.int64(0), np.zeros([len(variables)] * 2)]
    total = tf.while_loop(lambda start, _: start < end, add_piece, start, parallel_iterations=1)[1]
    state.assign(tf.where(needed, tf.concat([total, _diagonal(total)[None]], 0), state.read()))


@functools.cache
def summing_anew(kind: RowKind, rows: int, on_gpu: bool) -> Any:
    """`sum_anew_in_graph` as a function of the history, whether it is needed, and the state's and a store's handles."""

    def graphfix_total(entries: tf.Tensor, needed: tf.Tensor, state: tf.Tensor, *handles: tf.Tensor) -> None:
        table = Table(state, tf.float64, tf.TensorShape(blank(kind.layout.size).shape))
        sum_anew_in_graph(Store.of_handles(kind, handles, rows), entries, table, needed, on_gpu)

    return xla.traced(graphfix_total, kind.history_spec, tf.TensorSpec([], tf.bool), *[HANDLE] * (kind.layout.size + 2))


def without_padding(variables: Sequence[tf.Tensor], ids: tf.Tensor, rows: int) -> list[tf.Tensor]:
    """Each variable's rows, with zeros where the id is past the table's end."""
    is_real = (ids < rows)[(..., *[None] * (variables[0].shape.rank - 1))]
    return [tf.where(is_real, x, tf.zeros_like(x)) for x in variables]


def _diagonal(matrix: tf.Tensor) -> tf.Tensor:
    return tf.reshape(matrix, [-1])[:: matrix.shape[0] + 1]


@functools.cache
def _summing(kind: RowKind) -> Any:
    def graphfix_products(start: tf.Tensor, stop: tf.Tensor, *handles: tf.Tensor) -> tf.Tensor:
        ids = tf.range(start, stop)
        return products_of([table.gather(ids) for table in Store.of_handles(kind, handles).tables])

    return xla.traced(graphfix_products, flushing.ROW, flushing.ROW, *[HANDLE] * (kind.layout.size + 1))
