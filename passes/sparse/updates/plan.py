"""What will happen to each of a step's tables, as plain data. The emitter and the log both read it."""

import enum
from dataclasses import dataclass, field

from graphfix._ir.graph import Value
from graphfix._log.remarks import TableRecord
from graphfix._runtime.history import Layout
from graphfix.passes.sparse.costs import Costs
from graphfix.passes.sparse.updates.arithmetic import Arithmetic
from graphfix.passes.sparse.updates.idle import IdleStep
from graphfix.passes.sparse.updates.totals import Total
from graphfix.passes.sparse.updates.updates import Update
from graphfix.passes.sparse.variables import Lookup, Uses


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

    @property
    def method(self) -> Method:
        return self.tables[0].method


@dataclass
class Plan:
    tables: list[TablePlan] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    shared_handles: list[Value] = field(default_factory=list)  # first give the functions that take these one caller
