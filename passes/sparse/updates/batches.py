"""Loads, updates and splits the touched rows of tables that have the same arithmetic, joined end to end."""

import enum
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from graphfix._analysis.variables import handle_of
from graphfix._engine.rules import Context
from graphfix.passes.sparse.rows.merging import Merge
from graphfix.passes.sparse.rows.rowwise import RowValues
from graphfix.passes.sparse.runtime import xla
from graphfix.passes.sparse.runtime.deferral import Deferral
from graphfix.passes.sparse.runtime.store import Store, Table
from graphfix.passes.sparse.updates.plan import Site
from graphfix.passes.sparse.updates.program import GRADIENT


class Style(enum.Enum):
    OPS = enum.auto()  # TensorFlow gathers, computes and scatters, op by op
    XLA = enum.auto()  # the step is compiled anyway. Ids are padded with one past the last row.
    CALLS = enum.auto()  # as XLA, in one compiled call to load and one to store, so that a GPU never waits

    def section(self, build: Callable[[], Any]) -> Any:
        return xla.call_compiled(build) if self is Style.CALLS else build()


class Batch:
    """The methods that give tensors are for use inside `build`."""

    def __init__(self, sites: Sequence[Site], merges: Sequence[Merge], context: Context) -> None:
        self.sites, self.merges, self.edit, self.facts = sites, merges, context.edit, context.facts
        self.program = sites[0].arithmetic.program
        self.deferral: Deferral | None = None
        self.stores: list[Store] = []
        self.scatter_into: Callable[[Table, tf.Tensor, tf.Tensor], None] = Table.scatter
        self.loaded: dict[str, Any] = {}  # what `load` gave, if that was emitted ahead of the update

    def tables(self, member: int) -> list[Table]:
        if self.stores:
            return self.stores[member].tables
        update, handles = self.sites[member].update, self.sites[member].handles
        return [Table(self.edit.tensor(x), update.variables[x].dtype, update.shape(x)) for x in handles]

    @property
    def ids(self) -> list[tf.Tensor]:
        return [self.edit.tensor(merge.ids) for merge in self.merges]

    def load(self) -> dict[str, Any]:
        """The current "rows" of each variable, and the "sizes" of their parts."""
        if self.loaded:
            return tf.nest.map_structure(self.edit.tensor, self.loaded)
        ids, loaded = self.ids, dict[str, Any]()
        if not self.merges[0].padded and len(ids) > 1:
            loaded["sizes"] = tf.stack([self.edit.tensor(merge.count) for merge in self.merges])
        columns = zip(*([table.gather(x) for table in self.tables(member)] for member, x in enumerate(ids)))
        rows = list(map(_joined, columns))
        if self.deferral:
            kind, entries = self.stores[0].kind, self.deferral.history.read()
            stamps = _joined([store.stamps.gather(x) for store, x in zip(self.stores, ids)])
            rows = list(kind.caught_up(entries, stamps, dict(enumerate(rows)), range(len(rows))).values())
        return loaded | {"rows": rows}

    def split(self, joined: tf.Tensor, loaded: dict[str, Any]) -> list[tf.Tensor]:
        """Each table's own rows."""
        if "sizes" in loaded:
            return tf.split(joined, loaded["sizes"], num=len(self.sites))
        if len(self.sites) == 1:
            return [joined]
        return tf.split(joined, [tf.size(x) if x.shape[0] is None else x.shape[0] for x in self.ids])

    def gradients(self, loaded: dict[str, Any] | None) -> list[list[tf.Tensor]]:
        """For each table. `loaded` is needed only where a gradient is computed from the variables' rows."""
        needs_rows = any(site.arithmetic.needs_rows for site in self.sites)
        parts = [self.split(rows, loaded) for rows in loaded["rows"]] if loaded and needs_rows else []
        found = []
        for member, (site, merge) in enumerate(zip(self.sites, self.merges)):
            rows = RowValues(merge, self.edit, self.facts)
            before = [read for read, write in site.update.follows.items() if write is None and parts]
            rows.known |= {read.output: parts[site.handles.index(handle_of(read))][member] for read in before}
            found.append([gradient(rows) for gradient in site.arithmetic.gradients])
            for tensor, expected in zip(found[-1], self.program.inputs(GRADIENT)):
                tensor.set_shape([None, *(expected.shape or ())])  # a scatter's rows may have lost their shape
        return found

    @property
    def scalars(self) -> list[tf.Tensor]:
        """The first table's, to which the others' are equal."""
        return list(map(self.edit.tensor, self.sites[0].arithmetic.scalars))

    def updated(self, loaded: dict[str, Any], gradients: list[list[tf.Tensor]]) -> list[tf.Tensor]:
        """The joined new rows of the variables that are written."""
        return self.program.run(loaded["rows"], list(map(_joined, zip(*gradients))), self.scalars)

    def scatter(self, parts: Sequence[Sequence[tf.Tensor]]) -> None:
        """`parts` has each written variable's rows, split."""
        for member, ids in enumerate(self.ids):
            tables = self.tables(member)
            for index, column in zip(self.program.written, parts):
                self.scatter_into(tables[index], ids, column[member])


def _joined(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    return parts[0] if len(parts) == 1 else tf.concat(list(parts), 0)
