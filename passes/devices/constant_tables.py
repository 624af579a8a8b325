"""XLA takes a table for a constant if it needs a size from a call or a branch that was given the table.

It then compiles anew on each step, and misses the writes of a loop or a conditional when it next reads the table.
"""

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.kernels import Target, target_of
from graphfix._analysis.op_kinds import WRITES
from graphfix._analysis.variables import accesses, outermost, spread, written_variables
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Stage, rule
from graphfix._ir.calls import bodies
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import CASES, IFS, WHILES
from graphfix._ir.paths import downstream, upstream


@rule("known-height", on="UnsortedSegmentSum", promise=Promise.DENSE_RESULT, stage=Stage.TARGET)
def known_height(node: Node, context: Context) -> Outcome | None:
    """Keep XLA from taking a table for a constant when it is looked up in a called function or a branch."""
    size = node.inputs[2]
    if size.op == "Const" or target_of(node, context.facts, context.options) is not Target.XLA:
        return None
    known = context.facts[Constants](size)
    calls = filter(bodies, upstream([size.node]))
    if known is None or not any(value.dtype == tf.resource for call in calls for value in call.inputs):
        return None
    context.edit.set_input(node, 2, context.edit.emit(lambda: tf.constant(known)))
    return Repaired("XLA would have taken a table for a constant, and compiled anew on every step. It no longer does.")


@rule("current-table", on=IFS | CASES | WHILES, promise=Promise.DENSE_RESULT, stage=Stage.TARGET)
def current_table(node: Node, context: Context) -> Outcome | None:
    """Keep XLA from reading a table as it was before a loop or a conditional that wrote it."""
    if target_of(node, context.facts, context.options) is not Target.XLA:
        return None
    for handle, dtype in written_variables(node).items():
        if not _may_be_constant(handle, context.facts):
            continue
        before, after, users = upstream([node]), downstream([node]) - {node, node.graph.sink}, accesses(handle)
        if after.isdisjoint(users) or any(user.op in WRITES and user in before for user in users):
            continue

        def touch(resource: tf.Tensor, dtype: tf.DType = dtype) -> None:
            """This costs nothing, and XLA does notice a write outside a function."""
            value = tf.raw_ops.ReadVariableOp(resource=resource, dtype=dtype)
            tf.raw_ops.AssignVariableOp(resource=resource, value=value)

        context.edit.emit(touch, handle, after=[user for user in users if user in before and user is not node])
        node.graph.add_controls(node, context.edit.created[-1:])
        return Repaired("XLA could have read a variable as it was before this wrote it. It no longer can.")
    return None


def _may_be_constant(handle: Value, facts: Facts) -> bool:
    """Whether it goes into a call or a branch that gives a size, or that only reads, and so may have a gradient."""
    return any(
        value.uses and (not written_variables(user) or (value.dtype is not None and value.dtype.is_integer))
        for alias in spread(outermost(handle, facts), facts)[0]
        for user in accesses(alias)
        if bodies(user) and user.op not in WHILES
        for value in user.outputs
    )
