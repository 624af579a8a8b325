"""Tables whose idle rows are deferred, and the one history that they share."""

import contextlib
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix._log.progress import announced
from graphfix._runtime.watch import Watch
from graphfix._source import describe, user_line
from graphfix._tf.eager import eagerly
from graphfix.passes.sparse.kernels import ops
from graphfix.passes.sparse.runtime import flushing, squares, xla
from graphfix.passes.sparse.runtime.history import Layout
from graphfix.passes.sparse.runtime.store import RowKind, Store, Table

_SLOW_FLUSH_ELEMENTS = 2**24  # a flush of more may take long enough to be announced
_MOST_VISITS_BY_ROWS = 32  # with no step between. A longer run, such as a validation, is better off with a flush
# A table that is flushed this soon after the last flush would have been updated faster in one pass on every step.
# It is given up after so many such flushes in a row, once they have also cost as much as a new rewrite does.
_FEW_STEPS, _EARLY_FLUSHES, WASTED_ELEMENTS = 2, 16, 2**27


@dataclass(frozen=True)
class Setup:
    """Steps can share a deferral only if they agree on this."""

    layout: Layout
    on_gpu: bool
    may_compile: bool
    is_native: bool  # the native kernels can catch these rows up
    summed: tuple[tuple[int, int], ...] = ()  # each table and variable whose sum of squares the step needs


class Deferral(Watch):
    def __init__(self, variables: Sequence[Sequence[Table]], setup: Setup) -> None:
        super().__init__([table.handle for tables in variables for table in tables], setup)
        self.setup, layout = setup, setup.layout
        self.device = device = variables[0][0].handle.device
        self.stores = [_new_store(tables, layout, device) for tables in variables]
        self.history = Table.new("history", np.repeat(layout.blank, layout.entries, 0), device)
        # The steps so far, the steps up to the last flush, and how many may pass between flushes.
        self.clock = Table.new("clock", np.array([0.0, 0.0, layout.span]), device)
        self.summed: dict[Store, list[int]] = {}
        for table, variable in setup.summed:
            self.summed.setdefault(self.stores[table], []).append(variable)
        self.products = {store: Table.new("products", squares.blank(layout.size), device) for store in self.summed}
        self._behind: set[Store] = set()
        self._unsummed = set(self.products)
        self._steps, self._limit = 0.0, layout.span  # as in `clock`, when last looked at
        self._pending: float = 0  # no fewer than the steps since the last flush
        self._visits = 0  # since the last step
        self._flushed_at: dict[Store, float] = {}
        self._early_flushes: Counter[Store] = Counter()
        self._whole_readers: dict[Store, str] = {}  # for each table that is given up: where it is read

    @property
    def state(self) -> list[Table]:
        return [self.history, self.clock, *self.products.values(), *(store.stamps for store in self.stores)]

    @property
    def _is_large(self) -> bool:
        return sum(store.rows * store.kind.width for store in self.stores) >= _SLOW_FLUSH_ELEMENTS

    def place_of(self, handle: Any) -> tuple[Store, int]:
        """A variable's store, and its index there."""
        return next((store, at) for store in self.stores for at, x in enumerate(store.tables) if x.handle is handle)

    def only_adds_to(self, handle: Any) -> bool:
        """Whether a catch-up adds something to the variable that does not depend on it. Two such may be swapped."""
        layout, index = self.setup.layout, self.place_of(handle)[1]
        return not self.products and index not in layout.movers

    def whole_reader_of(self, handle: Any) -> str | None:
        return next((line for x, line in self._whole_readers.items() if any(own is handle for own in x.handles)), None)

    def native_rows(self, handle: Any, ids: tf.Tensor) -> tf.Tensor:
        """A variable's rows, which are caught up in place together with their slots."""
        store, index = self.place_of(handle)
        work = replace(store.native_work, ids=[ids], looked_up=[index])
        [rows] = ops.lookup([work], store.kind.dtype, ops.Moment(self.history.read(), self.clock.read()))
        rows.set_shape(ids.shape.concatenate(store.tables[index].shape[1:]))
        return rows

    def elements_at_stake(self) -> int:
        self._visits += 1
        is_behind = self.has_stepped or self.running or self._behind
        return self.element_count if is_behind and self._visits <= _MOST_VISITS_BY_ROWS * len(self.stores) else 0

    def before_rows_are_read(self, handle: Any, ids: Any) -> None:
        store = self.place_of(handle)[0]
        if store.tables[0].by_columns or not self.elements_at_stake():
            return self.make_plain([id(handle)])
        with eagerly(), tf.device(None), tf.device(self.device):
            rows = np.ravel(np.asarray(ids)).astype(np.int64)
            rows = rows[(rows >= 0) & (rows < store.rows)]  # what becomes of the others is up to the lookup
            if self.setup.is_native:
                self.native_rows(handle, tf.constant(rows))
            else:
                now = np.float32(self._read_clock()[0] % self.setup.layout.entries)
                flushing.flush_rows(store, self.history.read(), now, np.unique(rows), self.setup.on_gpu)

    def before_call(self, steps: int | None) -> None:
        span, self._visits = self.setup.layout.span, 0
        if steps is None:  # the graph flushes by itself
            self._set_limit(0 if self.is_exposed else span)
        elif self._pending + steps > span:
            done, flushed, _ = self._read_clock()
            self._pending = done - flushed + self._under_way()
            if self._pending + steps > span:
                self._flush(self.stores)
        if self._unsummed:
            self._flush(list(self._unsummed))
            for store in list(self._unsummed):
                squares.sum_anew(store, self.products[store])
                self._unsummed.discard(store)
        self._pending += math.inf if steps is None else steps

    def make_plain(self, handles: Collection[int] | None = None) -> None:
        stores = [s for s in self.stores if handles is None or any(id(t.handle) in handles for t in s.tables)]
        if None in self.running.values() and self.is_exposed:
            self._set_limit(0)
        self._flush(stores)

    def _flush(self, stores: Sequence[Store]) -> None:
        self._unsummed.update(self.products.keys() & stores)
        if self.has_stepped or self.running:
            if (steps := self._read_clock()[0]) != self._steps:
                self._behind = set(self.stores)
                self._steps = steps
            self.has_stepped = False
        if self._behind.isdisjoint(stores):
            return
        with eagerly(), tf.device(None):
            behind = [store for store in stores if store in self._behind]
            with announced("catching up idle rows") if self._is_large else contextlib.nullcontext():
                if self.setup.is_native:
                    flushing.flush_natively(behind, self.history.read(), self._steps)
                else:
                    self._flush_with_ops(behind)
            self._behind.difference_update(behind)
            self._count_early_flushes(behind)
            if not self._behind:
                self.clock.assign(np.array([self._steps, self._steps, self._limit]))
                self._pending = self._under_way()

    def _count_early_flushes(self, stores: Sequence[Store]) -> None:
        elements = sum(store.rows * store.kind.width for store in stores)
        for store in stores:
            is_early = self._steps - self._flushed_at.get(store, -math.inf) <= _FEW_STEPS and not self.mirrors
            self._flushed_at[store] = self._steps
            self._early_flushes[store] = count = self._early_flushes[store] + 1 if is_early else 0
            if count >= _EARLY_FLUSHES and count * elements >= WASTED_ELEMENTS and store not in self._whole_readers:
                self._whole_readers[store] = describe(user_line(_tf.tf_stack.extract_stack()))
                self.is_outdated = True

    def _flush_with_ops(self, stores: Sequence[Store]) -> None:
        entries, now = self.history.read(), np.float32(self._steps % self.setup.layout.entries)
        on_gpu = self.setup.on_gpu
        for store in stores:
            if on_gpu and self.setup.may_compile and xla.works_on(self.device):
                xla.run(flushing.flushing_whole(store.kind, store.rows), self.device, entries, now, *store.handles)
            else:
                flushing.flush_rows(store, entries, now, flushing.moved_rows(store, now, on_gpu), on_gpu)

    def _under_way(self) -> float:
        return sum(math.inf if steps is None else steps for steps in self.running.values())

    def _read_clock(self) -> list[float]:
        with eagerly():
            return self.clock.read().numpy().tolist()

    def _set_limit(self, limit: int) -> None:
        if limit != self._limit:
            with eagerly():
                self.clock.assign(np.array([*self._read_clock()[:2], limit]))
            self._limit = limit


def _new_store(tables: Sequence[Table], layout: Layout, device: str) -> Store:
    kind = RowKind(layout, tuple(tuple(table.shape[1:]) for table in tables), tables[0].dtype)
    return Store(kind, list(tables), Table.new("stamps", lambda: tf.zeros(tables[0].shape[0]), device))
