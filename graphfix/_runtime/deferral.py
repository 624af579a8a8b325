"""Tables whose idle rows are deferred, and the one history that they share."""

import contextlib
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from graphfix._log.progress import announced
from graphfix._runtime import flushing, squares, xla
from graphfix._runtime.history import Layout
from graphfix._runtime.store import RowKind, Store, Table
from graphfix._runtime.watch import Watch
from graphfix._tf.eager import eagerly

ELEMENTS_THAT_REPAY_COMPILING = 2**24  # flushed so far


@dataclass(frozen=True)
class Setup:
    """Steps can share a deferral only if they agree on this."""

    layout: Layout
    on_gpu: bool
    may_compile: bool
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
        self.size_counts: dict[tuple[Store, ...], Table] = {}  # how often each size of batch has been met
        self._behind: set[Store] = set()
        self._unsummed = set(self.products)
        self._steps, self._limit = 0.0, layout.span  # as in `clock`, when last looked at
        self._pending: float = 0  # no fewer than the steps since the last flush
        self._flushed_elements = 0

    @property
    def state(self) -> list[Table]:
        return [self.history, self.clock, *self.products.values(), *(store.stamps for store in self.stores)]

    @property
    def compiles_flushes(self) -> bool:
        """For flushes that a graph makes by itself, which pass over every row."""
        return self._is_large and self.setup.may_compile and xla.works_on(self.device)

    @property
    def _is_large(self) -> bool:
        return sum(store.rows * store.kind.width for store in self.stores) >= ELEMENTS_THAT_REPAY_COMPILING

    def before_call(self, steps: int | None) -> None:
        span = self.setup.layout.span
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
            entries, now = self.history.read(), np.float32(self._steps % self.setup.layout.entries)
            with announced("catching up idle rows") if self._is_large else contextlib.nullcontext():
                for store in filter(self._behind.__contains__, stores):
                    self._flush_store(store, entries, now)
                    self._behind.discard(store)
            if not self._behind:
                self.clock.assign(np.array([self._steps, self._steps, self._limit]))
                self._pending = self._under_way()

    def _flush_store(self, store: Store, entries: tf.Tensor, now: np.float32) -> None:
        on_gpu, may_compile = self.setup.on_gpu, self.setup.may_compile
        if on_gpu and may_compile and xla.works_on(self.device):
            xla.run(flushing.flushing_whole(store.kind, store.rows), self.device, entries, now, *store.handles)
            return
        ids = flushing.moved_rows(store, now, on_gpu)
        self._flushed_elements += len(ids) * store.kind.width
        repays = self._flushed_elements >= ELEMENTS_THAT_REPAY_COMPILING
        flushing.flush_rows(store, entries, now, ids, on_gpu, may_compile and repays and xla.works_on(self.device))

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
    return Store(kind, list(tables), Table.new("stamps", np.zeros(tables[0].shape[0], np.float32), device))
