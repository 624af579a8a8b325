"""Decides whether the native CPU kernels update a table."""

from collections.abc import Sequence

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.kernels import Target, target_of
from graphfix._analysis.variables import spread
from graphfix._engine.options import Options
from graphfix._engine.rules import Declined, Outcome, Promise, Stage, Warned, named_repair
from graphfix._ir.ops import cluster_of
from graphfix.passes.sparse.kernels import library, lowering
from graphfix.passes.sparse.kernels.assembler import Unsupported
from graphfix.passes.sparse.updates import arithmetic
from graphfix.passes.sparse.updates.plan import TablePlan

native_kernels = named_repair(
    library.RULE,
    "On a CPU, look rows up, update them and flush them with graphfix's own kernels, in place of TensorFlow's ops.",
    promise=Promise.SAME_VALUES,
    stage=Stage.SPEED,
)


def is_place_for_kernels(table: TablePlan, facts: Facts, options: Options) -> bool:
    """Whether the step is called eagerly, and reaches the table on a CPU and outside XLA."""
    if options.host is None or not facts.is_on(native_kernels.name) or table.device is None:
        return False
    on_cpu = tf.DeviceSpec.from_string(table.device).device_type in ("CPU", None)
    users = (user for root in table.roots for user in spread(root, facts)[1])
    places = {(user.graph, user.device, bool(cluster_of(user))): user for user in users}
    return on_cpu and all(target_of(user, facts, options) is Target.CPU for user in places.values())


def try_kernels(table: TablePlan, facts: Facts, options: Options) -> None:
    """Sets `is_native` for a table whose sites and totals are known."""
    table.is_native, table.native_obstacle = False, ""
    if not is_place_for_kernels(table, facts, options) or library.library().failure:
        return
    try:
        for site in table.sites:
            if site.arithmetic.needs_rows:
                raise Unsupported("it moves numbers about within a row")
            lowering.update(site.arithmetic.program)
        for total in table.totals if table.layout is None else ():
            lowering.only_total(arithmetic.of_total(total, facts).program)
    except Unsupported as obstacle:
        table.native_obstacle = str(obstacle)
    else:
        table.is_native = True


def missing_kernels(tables: Sequence[TablePlan], facts: Facts, options: Options) -> list[Outcome]:
    """Remarks on the tables that would be faster with the kernels, and do not get them."""
    without = [table for table in tables if table.sites and not table.is_native]
    found: list[Outcome] = []
    for table in (table for table in without if table.native_obstacle):
        message = f"The update of {table.record.label} runs on TensorFlow's ops, and not on graphfix's faster kernels"
        advice = (
            "The results are the same. The kernels run elementwise arithmetic, and sums or maxima over a whole row."
        )
        found.append(
            Declined(f"{message}: {table.native_obstacle}.", advice, table.update.writes[-1], rule=library.RULE)
        )
    first = next((table for table in without if is_place_for_kernels(table, facts, options)), None)
    if first is not None and (failure := library.library().failure):
        message = f"graphfix's CPU kernels are not used, as {failure}. {library.LOSS}"
        found.append(Warned(message, library.ADVICE, first.update.writes[-1], rule=library.RULE))
    return found
