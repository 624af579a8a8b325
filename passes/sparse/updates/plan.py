"""What will happen to each of a step's tables, as plain data. The emitter and the log both read it."""

import enum
from dataclasses import dataclass, field

from graphfix._ir.graph import Node, Value
from graphfix._log.remarks import TableRecord
from graphfix.passes.sparse.rows.costs import Costs
from graphfix.passes.sparse.rows.reads import Lookup, Uses
from graphfix.passes.sparse.runtime.history import Layout
from graphfix.passes.sparse.updates.arithmetic import Arithmetic
from graphfix.passes.sparse.updates.idle import IdleStep
from graphfix.passes.sparse.updates.totals import Total
from graphfix.passes.sparse.updates.updates import Update


class Method(enum.Enum):
    """An idle row is one that the batch does not touch."""

    SCATTER = enum.auto()  # the update is linear in the gradient
    ROWS = enum.auto()  # idle rows do not change
    LAZY = enum.auto()  # idle rows stand still, on request
    DEFERRED = enum.auto()  # idle rows change, and are caught up when they are next read
    SETTLED = enum.auto()  # idle rows change once, and then no more
    ONE_PASS = enum.auto()  # idle rows change with no closed form, so all are updated in one fused pass
    DENSE = enum.auto()


@dataclass(eq=False)
class Site:
    """One place in the step where a table is updated."""

    update: Update
    handles: list[Value]  # of the table and its slots, in the same order at each site
    arithmetic: Arithmetic
    idle_step: IdleStep | None = None
    shared: list[Lookup] = field(default_factory=list)  # the lookups that can use the rows loaded for this update


@dataclass(eq=False)
class TablePlan:
    record: TableRecord
    update: Update  # the first one
    costs: Costs
    ids: int  # in a batch; 0 if that is not known
    method: Method = Method.DENSE
    reason: str = ""  # why it is not sparse
    advice: str = ""
    sites: list[Site] = field(default_factory=list)
    roots: list[Value] = field(default_factory=list)  # the sites' handles, as the outermost graph has them
    reads: list[Uses] = field(default_factory=list)  # all that looks at the variables
    totals: list[Total] = field(default_factory=list)
    layout: Layout | None = None
    by_columns: bool = False  # it is looked up along its last axis, and the graph has been relabelled for that
    is_native: bool = False  # the native kernels update it
    native_obstacle: str = ""  # what in its arithmetic they cannot run, where they could otherwise be used
    keeps_totals: bool = False  # its one pass also sums its totals for the next step

    @property
    def device(self) -> str | None:
        """None if the variables are on several, where XLA cannot reach them all; empty if it is not known."""
        devices = {getattr(root.node.binding, "device", "") for root in self.roots}
        return devices.pop() if len(devices) == 1 else None


@dataclass(eq=False)
class Group:
    """Tables that are stored at the same moments. Deferred ones share one history."""

    tables: list[TablePlan]
    batches: list[list[list[TablePlan]]]  # for each site: the tables whose rows are joined and computed together
    # For the native kernels: reads that no write or other such read separates, so that one op can serve each list.
    lookups: list[list[tuple[TablePlan, Lookup]]] = field(default_factory=list)
    totals: list[list[tuple[TablePlan, Total]]] = field(default_factory=list)

    @property
    def method(self) -> Method:
        return self.tables[0].method


@dataclass
class StepPlan:
    tables: list[TablePlan] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    # What must be done before a plan can be made:
    to_unfold: list[Node] = field(default_factory=list)
    handles_to_specialize: list[Value] = field(default_factory=list)  # the functions that take these need one caller
