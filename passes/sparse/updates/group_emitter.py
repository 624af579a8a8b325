"""What building a group's update takes on either path: with TensorFlow's ops, or with the native kernels."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from graphfix._analysis.liveness import Liveness
from graphfix._analysis.variables import handle_of, outermost
from graphfix._engine.rules import Context
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import IFS, WHILES
from graphfix.passes.sparse.rows import costs
from graphfix.passes.sparse.rows.merging import Merge, pieces
from graphfix.passes.sparse.rows.reads import Lookup, gather_in_place, release
from graphfix.passes.sparse.runtime.deferral import Deferral, Setup
from graphfix.passes.sparse.runtime.settling import Settling
from graphfix.passes.sparse.runtime.store import Store, Table
from graphfix.passes.sparse.updates import arithmetic
from graphfix.passes.sparse.updates.batches import Style
from graphfix.passes.sparse.updates.layouts import is_proved_to_fit, span_for
from graphfix.passes.sparse.updates.plan import Group, Site, TablePlan
from graphfix.passes.sparse.updates.program import totalling
from graphfix.passes.sparse.updates.totals import Total, multiple_of_squares
from graphfix.passes.sparse.updates.watchability import Watchability


class GroupEmitter:
    """A subclass builds the updates, and replaces the lookups and totals that it has its own way for."""

    def __init__(self, group: Group, merges: dict[Any, Merge], context: Context) -> None:
        self.group, self.first, self.context, self._merges = group, group.tables[0], context, merges
        self.edit, self.facts, self.options = context.edit, context.facts, context.options
        self._watchability = context.facts[Watchability]
        self.deferral: Deferral | None = None
        self.stores: dict[TablePlan, Store] = {}
        self.replacements: dict[Node, Value] = {}  # for the lookups and totals that are built already
        self.device = self.first.device

    def update(self) -> None:
        raise NotImplementedError

    def replace_reads(self) -> None:
        edit, facts = self.edit, self.facts
        for table in self.group.tables:
            for uses in table.reads:
                release(uses, edit, facts)
                for lookup in uses.lookups:
                    self._replace_lookup(lookup, table)
            for total in table.totals:
                edit.replace(
                    total.reduction.output, self.replacements.get(total.reduction) or self._total(total, table)
                )

    def _emit_update(self, build: Callable[[], Any], sites: Sequence[Site]) -> None:
        writes = [write for site in sites for write in site.update.writes]
        reads = [read for site in sites for read in site.update.follows]
        self.facts[Liveness].let_go(value for site in sites for value in site.update.values)
        self._emit(build, like=sites[0].update.last_table_write, in_place_of=[*writes, *reads], after=reads)

    def _emit(self, build: Callable[[], Any], **placement: Any) -> Any:
        mark, result = self.edit.mark, self.edit.emit(build, share=True, **placement)
        for node in self.edit.created_since(mark) if self.device is not None else ():
            if node.op in IFS:  # lowered to Switch and Merge, it would put the whole step on a slower executor
                node.graph.set_attr(node, "_lower_using_switch_merge", None)
        return result

    def _steps_in_a_call(self, span: int) -> int | None:
        """None where the host cannot tell when a flush is due, so that the graph must."""
        sites = self.first.sites
        callers = (node for site in sites for node in self.facts.sites.enclosing(site.update.writes[0].graph))
        fits = all(site.idle_step and is_proved_to_fit(site.idle_step) for site in sites) and len(sites) <= span
        return len(sites) if fits and not any(node.op in WHILES for node in callers) else None

    def _variables(self, table: TablePlan) -> list[Table]:
        update, handles = table.update, table.sites[0].handles
        return [
            Table(root.node.binding, update.variables[handle].dtype, update.shape(handle), table.by_columns)
            for root, handle in zip(table.roots, handles)
        ]

    def _deferral(self) -> Deferral:
        tables, layout = self.group.tables, self.first.layout
        assert layout is not None
        variables = list(map(self._variables, tables))
        elements = sum(max(variable.shape.num_elements() for variable in own) for own in variables)
        on_gpu, is_native = self.first.costs is costs.GPU, self.first.is_native
        summed = {(i, self._index(total.reads[0], table)) for i, table in enumerate(tables) for total in table.totals}
        may_compile = self.options.may_compile and self.device is not None
        setup = Setup(
            replace(layout, span=span_for(layout, elements, is_native)),
            on_gpu,
            may_compile,
            is_native,
            tuple(sorted(summed)),
        )
        flat, steps = [x for own in variables for x in own], self._steps_in_a_call(setup.layout.span)
        self.deferral = self._watchability.keep(flat, setup, lambda: Deferral(variables, setup), steps, self.options)
        self.stores = dict(zip(tables, self.deferral.stores))
        return self.deferral

    def _settling(self) -> Settling:
        variables, found = self._variables(self.first), self.first.sites[0].arithmetic
        size = sum(found.scalars[index].shape.num_elements() for index in found.program.idle_scalars)
        make = functools.partial(Settling, variables, found.program, size)
        return self._watchability.keep(variables, found.program, make, None, self.options)

    def _merge(self, site: Site, style: Style) -> Merge:
        """Tables that share ids share one merge."""
        update, like = site.update, site.update.writes[-1]
        ids = tuple(dict.fromkeys(piece for ids in update.sources for piece in pieces(ids, self.facts)))
        if (key := (ids, update.rows, like.graph, style, self.device)) not in self._merges:
            self._merges[key] = Merge(update.sources, update.rows, like, self.context, padded=style is not Style.OPS)
        return self._merges[key]

    def _index(self, read: Node, table: TablePlan) -> int:
        return table.roots.index(outermost(handle_of(read), self.facts))

    def _replace_lookup(self, lookup: Lookup, table: TablePlan) -> None:
        edit, index, store, deferral = self.edit, self._index(lookup.read, table), self.stores.get(table), self.deferral
        if lookup.gather in self.replacements:
            edit.replace(lookup.gather.output, self.replacements[lookup.gather])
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
