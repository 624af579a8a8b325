"""The length of a dense gradient is written as a constant, where XLA would have to work it out from a call or a branch.

XLA takes every operand of those for a constant, the table included. It then compiles anew on each step, and after
a loop or a conditional it reads the table as it was before.
"""

import tensorflow as tf

from graphfix._analysis.constants import Constants
from graphfix._analysis.kernels import Target, target_of
from graphfix._ir.calls import bodies
from graphfix._ir.graph import Node
from graphfix._ir.paths import upstream
from graphfix._rules import Context, Outcome, Promise, Repaired, Stage, rule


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
