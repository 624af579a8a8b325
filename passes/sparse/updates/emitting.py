"""Builds the ops that a plan calls for."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from graphfix._analysis.kernels import Target, target_of
from graphfix._analysis.liveness import Liveness
from graphfix._engine.rules import Context
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import IFS, WHILES
from graphfix._runtime import xla
from graphfix._runtime.deferral import Deferral, Setup
from graphfix._runtime.settling import Settling
from graphfix._runtime.store import Store, Table
from graphfix._runtime.unique_scatter import scatter_unique
from graphfix.passes.sparse import costs
from graphfix.passes.sparse.merging import Merge, compiles_for_gpu, ids_of, is_looked_up, pieces
from graphfix.passes.sparse.placement import colocate
from graphfix.passes.sparse.updates import arithmetic
from graphfix.passes.sparse.updates.batches import Batch, Style, new_size_counts, size_chooser
from graphfix.passes.sparse.updates.layouts import is_proved_to_fit, span_for
from graphfix.passes.sparse.updates.plan import Group, Method, Plan, Site, TablePlan
from graphfix.passes.sparse.updates.planning import can_compile_pass
from graphfix.passes.sparse.updates.program import totalling
from graphfix.passes.sparse.updates.scattering import linear_leaf, scatter_directly
from graphfix.passes.sparse.updates.storing import store_after_pass, store_rows
from graphfix.passes.sparse.updates.totals import Total, multiple_of_squares
from graphfix.passes.sparse.updates.watchability import Watchability
from graphfix.passes.sparse.variables import Lookup, gather_in_place, handle_of, outermost, release


def emit(plan: Plan, context: Context) -> None:
    """The plan refers to the graph as it was, so nothing is replaced or removed until every update is built."""
    edit, facts = context.edit, context.facts
    merges: dict[Any, Merge] = {}
    emitters = [_GroupEmitter(group, merges, context) for group in plan.groups]
    scattered = [table for table in plan.tables if table.method is Method.SCATTER]
    steps: list[tuple[TablePlan, Callable[[], None]]] = [(emitter.first, emitter.update) for emitter in emitters]
    steps += [(table, functools.partial(_scatter, table, context)) for table in scattered]
    steps += [(emitter.first, emitter.replace_reads) for emitter in emitters]
    for table, step in steps:
        mark = edit.mark
        step()
        colocate(edit, table.update.table, facts, since=mark)
    updates = [table.update for table in scattered]
    updates += [site.update for group in plan.groups for table in group.tables for site in table.sites]
    for write in (write for update in updates for write in update.writes):
        edit.remove(write)


def _scatter(table: TablePlan, context: Context) -> None:
    leaf = linear_leaf(table.update, context.facts)
    assert leaf is not None
    scatter_directly(table.update, leaf, context, checked=is_looked_up(leaf, context.facts))


class _GroupEmitter:
    def __init__(self, group: Group, merges: dict[Any, Merge], context: Context) -> None:
        self.group, self.first, self.context, self._merges = group, group.tables[0], context, merges
        self.edit, self.facts, self.options = context.edit, context.facts, context.options
        self._watchability = context.facts[Watchability]
        self.deferral: Deferral | None = None
        self.stores: dict[TablePlan, Store] = {}
        self._looked_up: dict[Lookup, Value] = {}
        self.device = self.first.device

    def update(self) -> None:
        deferral = self._deferral() if self.group.method is Method.DEFERRED else None
        flushes = deferral is not None and self.options.host.watches[deferral] is None
        for index, parts in enumerate(self.group.batches):
            sites = [table.sites[index] for table in self.group.tables]
            style = self._style(sites[0])
            batches = [self._batch(tables, index, style, deferral) for tables in parts]
            if self.group.method in (Method.SETTLED, Method.ONE_PASS):
                build = self._passing(batches[0])
            else:
                build = functools.partial(store_rows, batches, style, deferral, flushes)
            writes = [write for site in sites for write in site.update.writes]
            reads = [read for site in sites for read in site.update.follows]
            self.facts[Liveness].let_go(value for batch in batches for value in batch.values)
            self._emit(build, like=sites[0].update.last_table_write, in_place_of=[*writes, *reads], after=reads)

    def replace_reads(self) -> None:
        edit, facts = self.edit, self.facts
        for table in self.group.tables:
            for uses in table.reads:
                release(uses, edit, facts)
                for lookup in uses.lookups:
                    self._replace_lookup(lookup, table)
            for total in table.totals:
                edit.replace(total.reduction.output, self._total(total, table))

    def _emit(self, build: Callable[[], Any], **placement: Any) -> Any:
        mark, result = self.edit.mark, self.edit.emit(build, share=True, **placement)
        for node in self.edit.created_since(mark) if self.device is not None else ():
            if node.op in IFS:  # lowered to Switch and Merge, it would put the whole step on a slower executor
                node.graph.set_attr(node, "_lower_using_switch_merge", None)
        return result

    def _style(self, site: Site) -> Style:
        target = target_of(site.update.last_table_write, self.facts, self.options)
        if target is Target.XLA:
            return Style.XLA
        fits = self.device and self.group.method not in (Method.SETTLED, Method.ONE_PASS)
        compiles = fits and site.arithmetic.program.has_static_shapes and compiles_for_gpu(target, self.options)
        return Style.CALLS if compiles else Style.OPS

    def _steps_in_a_call(self, span: int) -> int | None:
        """None where the host cannot tell when a flush is due, so that the graph must."""
        sites = self.first.sites
        callers = (node for site in sites for node in self.facts.sites.enclosing(site.update.writes[0].graph))
        fits = all(site.idle_step and is_proved_to_fit(site.idle_step) for site in sites) and len(sites) <= span
        return len(sites) if fits and not any(node.op in WHILES for node in callers) else None

    def _variables(self, table: TablePlan) -> list[Table]:
        update, handles = table.update, table.sites[0].handles
        return [Table(r.node.binding, update.variables[x].dtype, update.shape(x)) for r, x in zip(table.roots, handles)]

    def _deferral(self) -> Deferral:
        tables, layout = self.group.tables, self.first.layout
        assert layout is not None
        variables = list(map(self._variables, tables))
        elements = sum(max(variable.shape.num_elements() for variable in own) for own in variables)
        on_gpu = self.first.costs is costs.GPU
        summed = {(i, self._index(total.reads[0], table)) for i, table in enumerate(tables) for total in table.totals}
        may_compile = self.options.may_compile and self.device is not None
        setup = Setup(replace(layout, span=span_for(layout, elements)), on_gpu, may_compile, tuple(sorted(summed)))
        flat, steps = [x for own in variables for x in own], self._steps_in_a_call(setup.layout.span)
        self.deferral = self._watchability.keep(flat, setup, lambda: Deferral(variables, setup), steps, self.options)
        self.stores = dict(zip(tables, self.deferral.stores))
        return self.deferral

    def _passing(self, batch: Batch) -> Callable[[], None]:
        settling, program = None, batch.program
        self.options.host.relied_on = True
        if self.group.method is Method.SETTLED:
            variables = self._variables(self.first)
            size = sum(batch.sites[0].arithmetic.scalars[index].shape.num_elements() for index in program.idle_scalars)
            make = functools.partial(Settling, variables, program, size)
            settling = self._watchability.keep(variables, program, make, None, self.options)
        return functools.partial(store_after_pass, batch, settling, can_compile_pass(self.first, self.options))

    def _merge(self, site: Site, style: Style) -> Merge:
        """Tables that share ids share one merge."""
        update, like = site.update, site.update.writes[-1]
        ids = tuple(dict.fromkeys(piece for ids in update.sources for piece in pieces(ids, self.facts)))
        if (key := (ids, update.rows, like.graph, style, self.device)) not in self._merges:
            self._merges[key] = Merge(update.sources, update.rows, like, self.context, padded=style is not Style.OPS)
        return self._merges[key]

    def _batch(self, tables: list[TablePlan], index: int, style: Style, deferral: Deferral | None) -> Batch:
        sites = [table.sites[index] for table in tables]
        batch = Batch(sites, [self._merge(site, style) for site in sites], self.context)
        sized = style is Style.CALLS or all(merge.ids.shape.is_fully_defined() for merge in batch.merges)
        sized &= batch.program.has_static_shapes
        if self.first.costs is costs.GPU and style is not Style.OPS and sized and self.options.host is not None:
            batch.scatter_into, self.options.host.relied_on = scatter_unique, True
        if deferral is not None:
            batch.deferral, batch.stores = deferral, [self.stores[table] for table in tables]
            if style is Style.OPS and (counts := self._size_counts(tables, batch, deferral)):
                batch.choose_size = size_chooser(counts, batch.stores[0].kind.width, self.first.costs)
            if sites[0].shared:
                self._load_for_lookups(batch, tables, style)
        return batch

    def _size_counts(self, tables: list[TablePlan], batch: Batch, deferral: Deferral) -> Table | None:
        """None where the arithmetic is never compiled."""
        key, setup = tuple(batch.stores), deferral.setup
        rows = sum(table.ids or table.update.rows for table in tables)
        large = rows * key[0].kind.width >= self.first.costs.compiled_rows
        fits = setup.may_compile and not setup.on_gpu and batch.program.has_static_shapes
        if not (large and fits and xla.works_on(deferral.device)):
            return None
        if key not in deferral.size_counts:
            deferral.size_counts[key] = new_size_counts(deferral.device)
        return deferral.size_counts[key]

    def _load_for_lookups(self, batch: Batch, tables: list[TablePlan], style: Style) -> None:
        """Catch the rows up once, for the lookups and for the update."""
        lookups = [(member, lookup) for member, site in enumerate(batch.sites) for lookup in site.shared]
        variables = [self._index(lookup.read, tables[member]) for member, lookup in lookups]

        def load() -> tuple[dict[str, Any], dict[int, list[tf.Tensor]]]:
            loaded = batch.load()
            return loaded, {index: batch.split(loaded["rows"][index], loaded) for index in set(variables)}

        def look_up(parts: dict[int, list[tf.Tensor]], member: int, index: int, lookup: Lookup) -> tf.Tensor:
            places = batch.merges[member].indices(ids_of(lookup.gather), reading=True)
            return lookup.finish((tf.gather_nd if lookup.by_coordinates else tf.gather)(parts[index][member], places))

        reads = [lookup.read for _, lookup in lookups]
        batch.loaded, parts = self._emit(lambda: style.section(load), like=lookups[0][1].gather, in_place_of=reads)
        for (member, lookup), index in zip(lookups, variables):
            own = {index: {member: parts[index][member]}}
            self._looked_up[lookup] = self.edit.emit(look_up, own, member, index, lookup, like=lookup.gather)

    def _index(self, read: Node, table: TablePlan) -> int:
        return table.roots.index(outermost(handle_of(read), self.facts))

    def _replace_lookup(self, lookup: Lookup, table: TablePlan) -> None:
        edit, index, store, deferral = self.edit, self._index(lookup.read, table), self.stores.get(table), self.deferral
        if lookup in self._looked_up:
            edit.replace(lookup.gather.output, self._looked_up[lookup])
        elif store is None or not store.kind.layout.moves(index):
            gather_in_place(lookup, edit)
        else:
            assert deferral is not None

            def build(ids: tf.Tensor) -> tf.Tensor:
                return lookup.take(ids, lambda rows: store.current(deferral.history.read(), rows, [index])[index])

            edit.replace(
                lookup.gather.output, edit.emit(build, lookup.ids, like=lookup.gather, in_place_of=[lookup.read])
            )

    def _total(self, total: Total, table: TablePlan) -> Value:
        result, index = total.reduction.output, self._index(total.reads[0], table)

        def from_products() -> tf.Tensor:
            assert self.deferral is not None
            squares = tf.nn.relu(self.deferral.products[self.stores[table]].read()[index, index])
            return tf.reshape(tf.cast(squares * multiple_of_squares(total, self.facts), result.dtype), result.shape)

        def in_one_pass() -> tf.Tensor:
            found = arithmetic.of_total(total, self.facts)
            scalars = list(map(self.edit.tensor, found.scalars))
            return totalling(found.program, table.update.rows)([self.edit.tensor(handle_of(total.reads[0]))], scalars)

        build = from_products if table in self.stores else in_one_pass
        return self.edit.emit(build, like=total.reduction, in_place_of=total.reads)
