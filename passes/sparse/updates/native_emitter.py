"""Builds a group's lookups and update from the native kernels: one op for each, however many tables the group has."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from graphfix._analysis.variables import handle_of
from graphfix._ir.graph import Node
from graphfix._ir.ops import skip
from graphfix.passes.sparse.kernels import lowering, ops
from graphfix.passes.sparse.kernels.assembler import Bytecode
from graphfix.passes.sparse.rows.merging import Merge, is_looked_up
from graphfix.passes.sparse.rows.reads import Lookup
from graphfix.passes.sparse.rows.rowwise import RowValues
from graphfix.passes.sparse.runtime import squares
from graphfix.passes.sparse.runtime.deferral import Deferral
from graphfix.passes.sparse.runtime.penalties import Penalties
from graphfix.passes.sparse.runtime.settling import Settling
from graphfix.passes.sparse.runtime.store import once_all_are_ready
from graphfix.passes.sparse.updates import arithmetic
from graphfix.passes.sparse.updates.batches import Style
from graphfix.passes.sparse.updates.group_emitter import GroupEmitter
from graphfix.passes.sparse.updates.plan import Method, Site, TablePlan
from graphfix.passes.sparse.updates.program import RowProgram
from graphfix.passes.sparse.updates.storing import HistoryStep, renew_sums, settled_under
from graphfix.passes.sparse.updates.totals import Total
from graphfix.passes.sparse.updates.watchability import watches_of

_SAME_ELEMENTS = ("Identity", "Reshape")  # a kernel needs only the elements of ids and gradients, in their order


class NativeEmitter(GroupEmitter):
    """The methods that give tensors or `Work` are for use inside `build`."""

    penalties: Penalties | None = None

    @property
    def dtype(self) -> tf.DType:
        return self.first.sites[0].arithmetic.program.instructions[0].dtype

    def update(self) -> None:
        self.options.rely_on_host()
        method = self.group.method
        if method is Method.DEFERRED:
            self._deferral()
        elif self.first.keeps_totals:
            self.penalties = self._penalties()
        settling = self._settling() if method is Method.SETTLED else None
        for index in range(len(self.first.sites)):
            sites = [table.sites[index] for table in self.group.tables]
            merges = [None if self._densifier(site) else self._merge(site, Style.OPS) for site in sites]
            self._emit_update(functools.partial(self._update, index, merges, settling), sites)

    def _densifier(self, site: Site) -> Node | None:
        """The op that makes the site's one gradient dense, if the kernel can take its ids and rows as they are."""
        [gradient, *others] = site.arithmetic.gradient_values
        if gradient is None or others or (node := skip(gradient).node).op != "UnsortedSegmentSum":
            return None
        # A densifier drops a negative id and the kernel refuses it, which is the same if a lookup refuses it anyway.
        return node if gradient.dtype == self.dtype and is_looked_up(node, self.facts) else None

    def _update(self, index: int, merges: Sequence[Merge | None], settling: Settling | None) -> None:
        tables = self.group.tables
        # Equal scalars are taken from one table, so that the others' copies of that arithmetic go unused.
        scalars = {
            table: list(map(self.edit.tensor, batch[0].sites[index].arithmetic.scalars))
            for batch in self.group.batches[index]
            for table in batch
        }
        work = [self._work(table, table.sites[index], merge, scalars[table]) for table, merge in zip(tables, merges)]
        if self.deferral is not None:
            self._update_deferred(work, self.deferral, self.first.sites[index])
        elif settling is not None:
            was_settled, now = settled_under(settling, self.first.sites[index].arithmetic.program, work[0].scalars)
            changing = ops.sweep(work, self.dtype, idle_rows_change=~was_settled)[0, 0]
            settling.settled_under.assign(tf.where(tf.equal(changing, 0), now, np.float64(np.nan)))
        elif self.penalties is not None:
            sums = ops.sweep(work, self.dtype)
            places = [[row, column] for row, table in enumerate(tables) for column in range(len(table.totals))]
            self.penalties.sums.assign(tf.gather_nd(sums, places))
        elif self.group.method is Method.ONE_PASS:
            ops.sweep(work, self.dtype)
        else:
            ops.update(work, self.dtype, ops.Moment())

    def _work(self, table: TablePlan, site: Site, merge: Merge | None, scalars: list[tf.Tensor]) -> ops.Work:
        tensor, store = self.edit.tensor, self.stores.get(table)
        if merge is None:
            densifier = self._densifier(site)
            assert densifier is not None
            gradient, ids = (tensor(skip(value, _SAME_ELEMENTS)) for value in densifier.inputs[:2])
            gradients = [gradient]
        else:
            ids, rows = tensor(merge.ids), RowValues(merge, self.edit, self.facts)
            gradients = [tf.cast(rows_of(rows), self.dtype) for rows_of in site.arithmetic.gradients]
        return ops.Work(
            list(map(tensor, site.handles)),
            store.native_catch_up if store else None,
            self._bytecode(table, site.arithmetic.program),
            scalars,
            [ids],
            gradients=list(zip(gradients, lowering.gradients_are_wide(site.arithmetic.program))),
            by_columns=table.by_columns,
        )

    def _bytecode(self, table: TablePlan, program: RowProgram) -> Bytecode:
        if table.method is Method.SETTLED:
            return lowering.update_with_check(program)
        if table.method is Method.DEFERRED and table.totals:
            return lowering.update_with_products(program)
        kept = table.totals if table.keeps_totals else ()
        return lowering.update(program, tuple((self._index(x.reads[0], table), self._summing(x)) for x in kept))

    def _update_deferred(self, work: list[ops.Work], deferral: Deferral, site: Site) -> None:
        """The kernel writes all rows or none. The history and the clock wait for it, and cannot fail."""
        assert site.idle_step is not None
        flushes = watches_of(self.options).steps[deferral] is None
        step = HistoryStep(deferral, site.idle_step, self.edit, flushes)
        moment, ready = ops.Moment(step.entries, step.clock), [value for _, value in step.state]
        if flushes:
            stop = tf.cast(step.flush_needed, tf.int64) * max(store.rows for store in deferral.stores)
            stores = [ops.Work(own.handles, own.catch_up, by_columns=own.by_columns) for own in work]
            ready.append(ops.flush(stores, self.dtype, moment, 0, stop))
        with once_all_are_ready(ready):
            totals = ops.update(work, self.dtype, moment)
        products, size = {}, deferral.setup.layout.size
        for row, store in enumerate(deferral.stores):
            if store in deferral.products:
                old, new = tf.unstack(tf.reshape(totals[row], [2, size, size]))
                products[store] = squares.stepped(deferral.products[store].read(), step.coefficients, old, new)
        with tf.control_dependencies([totals]):
            for state, value in [*step.state, *((deferral.products[store], x) for store, x in products.items())]:
                state.assign(value)
        if products:
            renew_sums(deferral, step.advanced, products, Style.OPS)

    def replace_reads(self) -> None:
        # A catch-up rounds. Each replica looks up other rows, so in place their copies would drift apart.
        is_mirrored = self.deferral is not None and bool(self.deferral.mirrors)
        for together in () if is_mirrored else self.group.lookups:
            if by_rows := [(table, lookup) for table, lookup in together if not lookup.by_coordinates]:
                self._emit_lookups(by_rows)
            for table, lookup in together:
                if lookup.by_coordinates:
                    self._emit_lookups([(table, lookup)])
        for totals in self.group.totals if self.deferral is None else ():
            reads = [read for _, total in totals for read in total.reads]
            results = self._emit(
                functools.partial(self._totals, totals), like=totals[0][1].reduction, in_place_of=reads
            )
            self.replacements.update(zip((total.reduction for _, total in totals), results))
        super().replace_reads()

    def _emit_lookups(self, lookups: Sequence[tuple[TablePlan, Lookup]]) -> None:
        """One op for all. A lookup by coordinates comes alone."""
        (table, first), tensor = lookups[0], self.edit.tensor

        def build() -> list[tf.Tensor]:
            if first.by_coordinates:
                return [first.take(tensor(first.ids), lambda ids: self._rows([(table, first.read, ids)])[0])]
            rows = self._rows([(table, lookup.read, tensor(lookup.ids)) for table, lookup in lookups])
            return [lookup.finish(own) for (_, lookup), own in zip(lookups, rows)]

        results = self._emit(build, like=first.gather, in_place_of=[lookup.read for _, lookup in lookups])
        self.replacements.update(zip((lookup.gather for _, lookup in lookups), results))

    def _rows(self, wanted: Sequence[tuple[TablePlan, Node, tf.Tensor]]) -> list[tf.Tensor]:
        """The current rows for each table, read and tensor of ids."""
        indices = [self._index(read, table) for table, read, _ in wanted]
        # The reads of one store's moving variables go together, as only one thread may catch a row up.
        places: dict[tuple[TablePlan, int | None], list[int]] = {}
        for place, ((table, _, _), index) in enumerate(zip(wanted, indices)):
            is_behind = table.layout is not None and table.layout.moves(index)
            places.setdefault((table, None if is_behind else index), []).append(place)
        work = []
        for (table, only), own in places.items():
            ids = [wanted[place][2] for place in own]
            if only is None:
                handles, catch_up = list(map(self.edit.tensor, table.roots)), self.stores[table].native_catch_up
                wanted_from = [indices[place] for place in own]
                work.append(ops.Work(handles, catch_up, ids=ids, looked_up=wanted_from, by_columns=table.by_columns))
            else:
                work.append(ops.Work([self.edit.tensor(table.roots[only])], ids=ids, by_columns=table.by_columns))
        deferral = self.deferral if any(own.catch_up for own in work) else None
        moment = ops.Moment(deferral.history.read(), deferral.clock.read()) if deferral else ops.Moment()
        results = dict(zip(itertools.chain(*places.values()), ops.lookup(work, self.dtype, moment)))
        for place, ((table, _, ids), index) in enumerate(zip(wanted, indices)):
            row = table.update.shape(table.sites[0].handles[index])[1:]
            results[place].set_shape(ids.shape.concatenate(row))
        return [results[place] for place in range(len(wanted))]

    def _summing(self, total: Total) -> RowProgram:
        return arithmetic.of_total(total, self.facts).program

    def _penalties(self) -> Penalties:
        penalties = [
            (self._variables(table)[self._index(total.reads[0], table)], lowering.only_total(self._summing(total)))
            for table in self.group.tables
            for total in table.totals
        ]
        variables = list({id(variable.handle): variable for variable, _ in penalties}.values())
        identity = tuple((id(variable.handle), program) for variable, program in penalties)
        make = functools.partial(Penalties, variables, penalties, identity)
        return self._watchability.keep(variables, identity, make, None, self.options)

    def _totals(self, totals: Sequence[tuple[TablePlan, Total]]) -> list[tf.Tensor]:
        """From the last pass if their sums are kept, and otherwise by a pass that only reads."""
        programs = [self._summing(total) for _, total in totals]
        if self.penalties is not None:
            places = {
                total.reduction: at for at, total in enumerate(x for own in self.group.tables for x in own.totals)
            }
            sums = tf.gather(self.penalties.sums.read(), [places[total.reduction] for _, total in totals])
        else:
            handles = [self.edit.tensor(handle_of(total.reads[0])) for _, total in totals]
            work = [ops.Work([handle], update=lowering.only_total(x)) for handle, x in zip(handles, programs)]
            sums = ops.sweep(work, self.dtype)[:, 0]
        factors = np.array([lowering.total_factor(x, table.update.rows) for x, (table, _) in zip(programs, totals)])
        values = tf.unstack(tf.cast(sums * factors, self.dtype))
        shapes = [total.reduction.output.shape for _, total in totals]
        return [tf.reshape(value, shape) if shape.rank else value for value, shape in zip(values, shapes)]
