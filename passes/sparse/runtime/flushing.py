"""Stores every row of a table as it is now.

A flush changes no logical value. It works in pieces, and in each the rows and their stamps change together, so it
can be interrupted or repeated at any point.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix.passes.sparse.kernels import ops
from graphfix.passes.sparse.kernels.ops import Moment
from graphfix.passes.sparse.runtime import xla
from graphfix.passes.sparse.runtime.store import HANDLE, RowKind, Store, once_all_are_ready

PIECE_ELEMENTS = 2**18  # a piece of this size stays in a CPU's cache
NATIVE_PIECE_ELEMENTS = 2**25  # some tens of milliseconds of work
ROW, _STAMP = tf.TensorSpec([], tf.int64), tf.TensorSpec([])


def piece_rows(width: int, on_gpu: bool = False) -> int:
    return max(PIECE_ELEMENTS * (64 if on_gpu else 1) // width, 1)


def pieces(rows: int, width: int, on_gpu: bool = False) -> list[tuple[np.int64, np.int64]]:
    """Where each piece of a table starts and stops."""
    size = piece_rows(width, on_gpu)
    return [(np.int64(start), np.int64(min(start + size, rows))) for start in range(0, rows, size)]


def is_not_zero(variables: Iterable[tf.Tensor]) -> tf.Tensor:
    """For each row: whether it holds anything but zeros in any of the variables."""
    return tf.not_equal(tf.add_n([tf.reduce_sum(tf.abs(x), list(range(1, x.shape.rank))) for x in variables]), 0)


def moved_rows(store: Store, now: np.float32, on_gpu: bool) -> np.ndarray:
    """The ids of the rows that idle steps have changed. The others, such as those never used, are stamped here."""
    scan, bounds = _scanning(store.kind), pieces(store.rows, store.kind.width, on_gpu)
    return np.concatenate([xla.run(scan, _device(store), now, *pair, *store.handles)[0] for pair in bounds])


def flush_rows(store: Store, entries: tf.Tensor, now: np.float32, ids: np.ndarray, on_gpu: bool) -> None:
    size = piece_rows(store.kind.width, on_gpu)
    for start in range(0, len(ids), size):
        xla.run(_flushing_rows(store.kind), _device(store), entries, now, ids[start : start + size], *store.handles)


def flush_natively(stores: Sequence[Store], entries: tf.Tensor, steps: float) -> None:
    """Ctrl-C is noticed only between ops, so each op takes one range of rows, of all the stores that are that long."""
    moment, start = Moment(entries, np.array([steps])), 0
    while stores := [store for store in stores if store.rows > start]:
        stop = start + max(NATIVE_PIECE_ELEMENTS // sum(store.kind.width for store in stores), 1)
        with tf.device(_device(stores[0])):
            ops.flush([store.native_work for store in stores], stores[0].kind.dtype, moment, start, stop)
        start = stop


@functools.cache
def flushing_whole(kind: RowKind, rows: int) -> Any:
    """One XLA computation, for a GPU: a function of the history, the newest stamp and a store's handles."""

    def graphfix_flush(entries: tf.Tensor, now: tf.Tensor, *handles: tf.Tensor) -> None:
        _flush_whole(Store.of_handles(kind, handles, rows), entries, now)

    return xla.traced(graphfix_flush, kind.history_spec, _STAMP, *_handles(kind), compiled=True)


@functools.cache
def flushing_in_graph(kind: RowKind, on_gpu: bool) -> Any:
    """For a graph that flushes by itself: a function of the history, the newest stamp, the length and handles."""
    size = piece_rows(kind.width, on_gpu)

    def graphfix_flush(entries: tf.Tensor, now: tf.Tensor, rows: tf.Tensor, *handles: tf.Tensor) -> None:
        def flush_piece(start: tf.Tensor) -> list[tf.Tensor]:
            _flush_rows(Store.of_handles(kind, handles), entries, now, tf.range(start, tf.minimum(start + size, rows)))
            return [start + size]

        tf.while_loop(lambda start: start < rows, flush_piece, [np.int64(0)], parallel_iterations=1)

    return xla.traced(graphfix_flush, kind.history_spec, _STAMP, ROW, *_handles(kind))


def flush_under_xla(store: Store, entries: tf.Tensor, now: tf.Tensor, needed: tf.Tensor, on_gpu: bool) -> None:
    """In a compiled step, once its rows are stored. XLA updates a table in place in a loop, but not in a branch."""
    size = store.rows if on_gpu else min(store.rows, piece_rows(store.kind.width))

    def flush_piece(start: tf.Tensor) -> list[tf.Tensor]:
        if on_gpu:
            _flush_whole(store, entries, now)
        else:
            ids = start + tf.range(size, dtype=tf.int64)  # XLA's scatter ignores those past the end
            stamps = _restamped(store, store.stamps.gather(ids), now)
            for index, rows in store.current(entries, ids, store.kind.layout.moving).items():
                store.tables[index].scatter(ids, rows)
            store.stamps.scatter(ids, stamps)
        return [start + size]

    end = tf.cast(needed, tf.int64) * store.rows
    tf.while_loop(lambda start: start < end, flush_piece, [np.int64(0)], parallel_iterations=1)


def _flush_whole(store: Store, entries: tf.Tensor, now: tf.Tensor) -> None:
    stamps, stored = store.stamps.read(), dict(enumerate(table.read() for table in store.tables))
    for index, rows in store.kind.caught_up(entries, stamps, stored, store.kind.layout.moving).items():
        store.tables[index].assign(rows)
    store.stamps.assign(_restamped(store, stamps, now))


def _restamped(store: Store, stamps: tf.Tensor, now: tf.Tensor) -> tf.Tensor:
    """A row that the step in progress has just stored keeps its stamp, which is one ahead."""
    return tf.where(tf.equal(stamps, (now + 1) % store.kind.layout.entries), stamps, now)


def _flush_rows(store: Store, entries: tf.Tensor, now: tf.Tensor, ids: tf.Tensor) -> None:
    current = store.current(entries, ids, store.kind.layout.moving)
    with once_all_are_ready(current.values()):
        for index in store.kind.layout.moving:
            store.tables[index].scatter(ids, current[index])
        store.stamps.scatter(ids, now)


@functools.cache
def _flushing_rows(kind: RowKind) -> Any:
    def graphfix_flush(entries: tf.Tensor, now: tf.Tensor, ids: tf.Tensor, *handles: tf.Tensor) -> None:
        _flush_rows(Store.of_handles(kind, handles), entries, now, ids)

    return xla.traced(graphfix_flush, kind.history_spec, _STAMP, tf.TensorSpec([None], tf.int64), *_handles(kind))


@functools.cache
def _scanning(kind: RowKind) -> Any:
    def graphfix_scan(now: tf.Tensor, start: tf.Tensor, stop: tf.Tensor, *handles: tf.Tensor) -> tf.Tensor:
        store, ids = Store.of_handles(kind, handles), tf.range(start, stop)
        stamps = store.stamps.gather(ids)
        moved = is_not_zero(store.tables[index].gather(ids) for index in kind.layout.movers)
        moved &= tf.not_equal(stamps, now)
        store.stamps.scatter(ids, tf.where(moved, stamps, now))
        return start + tf.where(moved)[:, 0]

    return xla.traced(graphfix_scan, _STAMP, ROW, ROW, *_handles(kind))


def _handles(kind: RowKind) -> list[tf.TensorSpec]:
    return [HANDLE] * (kind.layout.size + 1)


def _device(store: Store) -> str:
    return store.stamps.handle.device
