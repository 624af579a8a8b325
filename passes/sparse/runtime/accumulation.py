"""A table of accumulated gradients, which is zero but for the rows that were added to since it was last cleared."""

import functools
from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix._runtime.watch import Watch
from graphfix._tf.eager import eagerly
from graphfix.passes.sparse.runtime import flushing, xla
from graphfix.passes.sparse.runtime.store import HANDLE, Table, once_all_are_ready

IDENTITY = "accumulation"


class Accumulation(Watch):
    """Lists those rows. The table itself is always current; after any use from outside, the list is made anew."""

    def __init__(self, table: Table) -> None:
        super().__init__([table.handle], IDENTITY)
        self.table = table
        # The list fills the start of a buffer. Grappler would take a variable of changing length for one of fixed.
        self._buffer = Table.new("accumulated", np.zeros(table.shape[0], np.int64), table.handle.device)
        self._length = Table.new("length", np.int64(0), table.handle.device)
        self._is_listed = False

    @property
    def state(self) -> list[Table]:
        return [self._buffer, self._length]

    def listed(self) -> tf.Tensor:
        return self._buffer.gather(tf.range(self._length.read()))

    def list_only(self, ids: tf.Tensor) -> None:
        length = tf.size(ids, tf.int64)
        with once_all_are_ready([places := tf.range(length)]):
            self._buffer.scatter(places, ids)
            self._length.assign(length)

    def make_plain(self, handles: Collection[int] | None = None) -> None:
        self._is_listed = False

    def before_call(self, steps: int | None) -> None:
        if not self._is_listed:
            table = self.table
            scan = _scanning(table.dtype, tuple(table.shape[1:]))
            pieces = flushing.pieces(table.shape[0], table.shape[1:].num_elements())
            ids = np.concatenate([xla.run(scan, table.handle.device, table.handle, *piece)[0] for piece in pieces])
            with eagerly():
                self.list_only(tf.constant(ids))
            self._is_listed = True


@functools.cache
def _scanning(dtype: tf.DType, row: tuple[int, ...]) -> Any:
    def graphfix_scan(handle: tf.Tensor, start: tf.Tensor, stop: tf.Tensor) -> tf.Tensor:
        rows = Table(handle, dtype, tf.TensorShape([None, *row])).gather(tf.range(start, stop))
        return start + tf.where(flushing.is_not_zero([rows]))[:, 0]

    return xla.traced(graphfix_scan, HANDLE, flushing.ROW, flushing.ROW)
