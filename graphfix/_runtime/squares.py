"""Keeps a table's sum of squares, the value of an L2 penalty, without passing over the table.

The state is the matrix of products `sum(x[i] * x[j])` between the table's variables. An idle step that multiplies
every row by a matrix A turns it into `A @ products @ A.T`, and the touched rows then correct their own share.
"""

import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._runtime import flushing, xla
from graphfix._runtime.history import Coefficients
from graphfix._runtime.store import HANDLE, RowKind, Store, Table


def products_of(rows: Sequence[tf.Tensor]) -> tf.Tensor:
    flat = tf.cast(tf.reshape(tf.stack(rows), [len(rows), -1]), tf.float64)
    return tf.matmul(flat, flat, transpose_b=True)


def stepped(products: tf.Tensor, step: Coefficients, old: Sequence[tf.Tensor], new: Sequence[tf.Tensor]) -> tf.Tensor:
    """The products after a step that turned the `old` rows into the `new` ones, and left the others idle."""
    indices, zero = range(len(old)), tf.zeros([], tf.float64)
    matrix = tf.stack([tf.stack([step.matrix.get((i, j), zero) for j in indices]) for i in indices])
    return tf.matmul(matrix @ (products - products_of(old)), matrix, transpose_b=True) + products_of(new)


def sum_anew(store: Store, products: Table) -> None:
    """From rows that are current."""
    device, bounds = products.handle.device, flushing.pieces(store.rows, store.kind.width)
    total = sum(xla.run(_summing(store.kind), device, *pair, *store.handles)[0].numpy() for pair in bounds)
    with tf.init_scope(), _tf.context.eager_mode():
        products.assign(total)


@functools.cache
def _summing(kind: RowKind) -> Any:
    def graphfix_products(start: tf.Tensor, stop: tf.Tensor, *handles: tf.Tensor) -> tf.Tensor:
        ids = tf.range(start, stop)
        return products_of([table.gather(ids) for table in Store.of_handles(kind, handles).tables])

    return xla.traced(graphfix_products, flushing.ROW, flushing.ROW, *[HANDLE] * (kind.layout.size + 1))
