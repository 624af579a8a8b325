"""Builds a group's update from TensorFlow's own ops, which serve on every device, under XLA and in exports."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix._analysis.kernels import Target, target_of
from graphfix.passes.sparse.rows import costs
from graphfix.passes.sparse.rows.merging import compiles_for_gpu, ids_of
from graphfix.passes.sparse.rows.reads import Lookup
from graphfix.passes.sparse.runtime.deferral import Deferral
from graphfix.passes.sparse.runtime.unique_scatter import scatter_unique
from graphfix.passes.sparse.updates.batches import Batch, Style
from graphfix.passes.sparse.updates.group_emitter import GroupEmitter
from graphfix.passes.sparse.updates.plan import Method, Site, TablePlan
from graphfix.passes.sparse.updates.planning import can_compile_pass
from graphfix.passes.sparse.updates.storing import store_after_pass, store_rows
from graphfix.passes.sparse.updates.watchability import watches_of


class OpsEmitter(GroupEmitter):
    def update(self) -> None:
        deferral = self._deferral() if self.group.method is Method.DEFERRED else None
        flushes = deferral is not None and watches_of(self.options).steps[deferral] is None
        for index, parts in enumerate(self.group.batches):
            sites = [table.sites[index] for table in self.group.tables]
            style = self._style(sites[0])
            batches = [self._batch(tables, index, style, deferral) for tables in parts]
            if self.group.method in (Method.SETTLED, Method.ONE_PASS):
                build = self._passing(batches[0])
            else:
                build = functools.partial(store_rows, batches, style, deferral, flushes)
            self._emit_update(build, sites)

    def _style(self, site: Site) -> Style:
        target = target_of(site.update.last_table_write, self.facts, self.options)
        if target is Target.XLA:
            return Style.XLA
        fits = self.device and self.group.method not in (Method.SETTLED, Method.ONE_PASS)
        compiles = fits and site.arithmetic.program.has_static_shapes and compiles_for_gpu(target, self.options)
        return Style.CALLS if compiles else Style.OPS

    def _passing(self, batch: Batch) -> Callable[[], None]:
        self.options.rely_on_host()
        settling = self._settling() if self.group.method is Method.SETTLED else None
        return functools.partial(store_after_pass, batch, settling, can_compile_pass(self.first, self.options))

    def _batch(self, tables: list[TablePlan], index: int, style: Style, deferral: Deferral | None) -> Batch:
        sites = [table.sites[index] for table in tables]
        batch = Batch(sites, [self._merge(site, style) for site in sites], self.context)
        sized = style is Style.CALLS or all(merge.ids.shape.is_fully_defined() for merge in batch.merges)
        sized &= batch.program.has_static_shapes
        if self.first.costs is costs.GPU and style is not Style.OPS and sized and self.options.host is not None:
            batch.scatter_into = scatter_unique
            self.options.rely_on_host()
        if deferral is not None:
            batch.deferral, batch.stores = deferral, [self.stores[table] for table in tables]
            if sites[0].shared:
                self._load_for_lookups(batch, tables, style)
        return batch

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
            self.replacements[lookup.gather] = self.edit.emit(look_up, own, member, index, lookup, like=lookup.gather)
