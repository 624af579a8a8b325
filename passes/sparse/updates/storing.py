"""Inside `build`: updates a group's rows and stores them, by each method."""

import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from graphfix._ir.edit import Edit
from graphfix.passes.sparse.runtime import flushing, history, squares
from graphfix.passes.sparse.runtime.deferral import Deferral
from graphfix.passes.sparse.runtime.history import Coefficients
from graphfix.passes.sparse.runtime.settling import Settling
from graphfix.passes.sparse.runtime.store import Store, once_all_are_ready
from graphfix.passes.sparse.updates.batches import Batch, Style
from graphfix.passes.sparse.updates.idle import IdleStep
from graphfix.passes.sparse.updates.layouts import coefficients, is_proved_to_fit
from graphfix.passes.sparse.updates.program import RowProgram, passing


class _Updated:
    """A batch's rows before and after the update."""

    def __init__(self, batch: Batch, gradients: list[list[tf.Tensor]] | None = None) -> None:
        self.batch, self.loaded = batch, batch.load()
        self.joined = batch.updated(self.loaded, gradients or batch.gradients(self.loaded))
        self.parts = [batch.split(rows, self.loaded) for rows in self.joined]

    @property
    def rows(self) -> list[tf.Tensor]:
        return [rows for column in self.parts for rows in column]

    def store(self) -> None:
        self.batch.scatter(self.parts)


def store_rows(batches: Sequence[Batch], style: Style, deferral: Deferral | None = None, flushes: bool = False) -> None:
    """With a deferral, idle rows take a step too. If it `flushes`, the graph itself sees to a full history."""
    # A gradient's shape follows the batch's, so its rows are summed outside a compiled call.
    loads = [batch.load() if any(x.arithmetic.needs_rows for x in batch.sites) else None for batch in batches]
    summed = [batch.gradients(loaded) for batch, loaded in zip(batches, loads)]

    def build() -> None:
        updates = [_Updated(batch, gradients) for batch, gradients in zip(batches, summed)]
        if deferral is not None:
            return _store_deferred(updates, deferral, style, flushes)
        with once_all_are_ready(rows for update in updates for rows in update.rows):
            for update in updates:
                update.store()

    style.section(build)


def store_after_pass(batch: Batch, settling: Settling | None, compiled: bool) -> None:
    """Every row takes the idle step, unless it is known to change none. Then the touched rows are put right."""
    update, program, scalars = _Updated(batch), batch.program, batch.scalars
    tables = batch.tables(0)
    idle_step = passing(program, tables[0].shape[0], compiled, settling is not None)

    def pass_over_all() -> tf.Tensor:
        return idle_step([table.handle for table in tables], scalars)

    with tf.control_dependencies(update.rows):
        if settling is None:
            pass_over_all()
        else:
            was_settled, now = settled_under(settling, program, scalars)
            settled = tf.cond(was_settled, lambda: tf.constant(True), pass_over_all)
            settled &= program.is_settled(program.merged(update.loaded["rows"], update.joined), scalars)
            settling.settled_under.assign(tf.where(settled, now, np.float64(np.nan)))
    update.store()


def settled_under(settling: Settling, program: RowProgram, scalars: Sequence[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
    """Whether the idle rows are known to rest under this step's scalars; and those, as `settling` remembers them."""
    flat = (tf.cast(tf.reshape(scalars[index], [-1]), tf.float64) for index in program.idle_scalars)
    now = tf.concat([*flat, np.zeros(1)], 0)
    return tf.reduce_all(tf.equal(settling.settled_under.read(), now)), now


class HistoryStep:
    """Inside `build`: the history and the clock, before and after one more idle step."""

    def __init__(self, deferral: Deferral, idle_step: IdleStep, edit: Edit, flushes: bool) -> None:
        """If the graph `flushes` by itself, `flush_needed` says whether it must do so before this step is stored."""
        layout = deferral.setup.layout
        self.coefficients = coefficients(idle_step, edit)
        self.entries, self.clock = deferral.history.read(), deferral.clock.read()
        steps, flushed, limit = tf.unstack(self.clock)
        self.now = tf.cast(steps % layout.entries, tf.float32)
        self.flush_needed, clock = None, self.clock
        if flushes:
            self.flush_needed = steps - flushed >= limit
            if not is_proved_to_fit(idle_step):
                self.flush_needed |= ~history.fits(layout, self.entries, self.now, steps - flushed, self.coefficients)
            clock = tf.stack([steps, tf.where(self.flush_needed, steps, flushed), limit])
        self.advanced = history.advance(layout, self.entries, self.now, self.coefficients)
        self.state = [(deferral.history, self.advanced), (deferral.clock, clock + np.array([1.0, 0.0, 0.0]))]


def _store_deferred(updates: Sequence[_Updated], deferral: Deferral, style: Style, flushes: bool) -> None:
    """The touched rows, their stamps, the history and the clock all change together."""
    first = updates[0].batch
    assert first.sites[0].idle_step is not None
    step = HistoryStep(deferral, first.sites[0].idle_step, first.edit, flushes)
    stamp = (step.now + 1) % deferral.setup.layout.entries
    ready = [rows for update in updates for rows in update.rows]
    if flushes and style is Style.OPS:
        with tf.control_dependencies(ready):
            ready.append(tf.cond(step.flush_needed, lambda: _flush(deferral, step.entries, step.now), lambda: step.now))
    products = dict(pair for update in updates for pair in _products(update, deferral, step.coefficients))
    state = [*step.state, *((deferral.products[store], value) for store, value in products.items())]
    with once_all_are_ready([*ready, stamp, *(value for _, value in state)]):
        for update in updates:
            update.store()
            for member, (store, ids) in enumerate(zip(update.batch.stores, update.batch.ids)):
                own = stamp if style is Style.OPS else _after_the_reads(stamp, [x[member] for x in update.parts])
                update.batch.scatter_into(store.stamps, ids, own)
        for table, value in state:
            table.assign(value)
    for store in deferral.stores if flushes and style is not Style.OPS else ():
        flushing.flush_under_xla(store, step.entries, step.now, step.flush_needed, deferral.setup.on_gpu)
    if products:
        renew_sums(deferral, step.advanced, products, style)


def renew_sums(deferral: Deferral, entries: tf.Tensor, products: dict[Store, tf.Tensor], style: Style) -> None:
    """Once the step is stored: sum anew the squares of each table whose running sum has lost its digits."""
    lost = {store: squares.has_lost_digits(value, deferral.summed[store]) for store, value in products.items()}
    on_gpu = deferral.setup.on_gpu

    def renew() -> None:
        for store, needed in lost.items():
            state = deferral.products[store]
            if style is Style.OPS:
                squares.summing_anew(store.kind, store.rows, on_gpu)(entries, needed, state.handle, *store.handles)
            else:
                squares.sum_anew_in_graph(store, entries, state, needed, on_gpu)

    if style is Style.OPS:  # a loop that takes no turn is dearer here than a branch that is not taken
        tf.cond(functools.reduce(tf.logical_or, lost.values()), renew, lambda: None)
    else:
        renew()


def _flush(deferral: Deferral, entries: tf.Tensor, now: tf.Tensor) -> tf.Tensor:
    for store in deferral.stores:
        flush = flushing.flushing_in_graph(store.kind, deferral.setup.on_gpu)
        flush(entries, now, tf.constant(store.rows, tf.int64), *store.handles)
    return now


def _after_the_reads(stamp: tf.Tensor, rows: Sequence[tf.Tensor]) -> tf.Tensor:
    """The stamp for each row, seeming to depend on the new rows. Otherwise XLA would copy the stamps to write them."""
    firsts = (new[(slice(None), *[0] * (new.shape.rank - 1))] for new in rows)
    return tf.maximum(stamp, -tf.cast(tf.math.is_nan(sum(firsts)), tf.float32))


def _products(update: _Updated, deferral: Deferral, step: Coefficients) -> list[tuple[Store, tf.Tensor]]:
    """The new value of each sum of squares that is kept."""
    batch, found = update.batch, []
    if deferral.products.keys().isdisjoint(batch.stores):
        return []
    old = [batch.split(rows, update.loaded) for rows in update.loaded["rows"]]
    new = batch.program.merged(old, update.parts)
    for member, (store, ids) in enumerate(zip(batch.stores, batch.ids)):
        if products := deferral.products.get(store):
            before, after = ([column[member] for column in columns] for columns in (old, new))
            if batch.merges[member].padded:
                before, after = (squares.without_padding(rows, ids, store.rows) for rows in (before, after))
            found.append((store, squares.stepped(products.read(), step, *map(squares.products_of, (before, after)))))
    return found
