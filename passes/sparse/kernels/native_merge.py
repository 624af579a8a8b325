"""TensorFlow's two ops for summing repeated ids take several times as long as one native op."""

from graphfix._analysis.kernels import Target, target_of
from graphfix._engine.rules import Context, Outcome, Promise, Restructured, Stage, rule
from graphfix._ir.edit import is_emitted
from graphfix._ir.graph import Node
from graphfix.passes.sparse.kernels import library, lowering, ops
from graphfix.passes.sparse.rows.merging import LOOKED_UP

_AFTER_THE_GRADIENT = frozenset({"Size", "UnsortedSegmentSum", ops.UPDATE, ops.SWEEP})


@rule("native-merge", on="UnsortedSegmentSum", promise=Promise.SAME_VALUES, group=library.RULE, stage=Stage.TARGET)
def native_merge(total: Node, context: Context) -> Outcome | None:
    """On a CPU, sum the rows of repeated ids with one of graphfix's own kernels, where a gradient is measured."""
    (rows, places, count), edit, options = total.inputs, context.edit, context.options
    merge = places.node
    if not is_emitted(total) or not (merge.op == ops.MERGE or (merge.op == "Unique" and LOOKED_UP in merge.attrs)):
        return None
    is_whole = places.index == 1 and count.op == "Size" and count.node.inputs[0] is merge.outputs[0]
    if not is_whole or rows.dtype not in lowering.TYPES or options.host is None or library.library().failure:
        return None
    # The ids will come out only once the gradient is there, which is too late for a lookup that shares them.
    serves_only_sums = all(user.op in _AFTER_THE_GRADIENT for value in merge.outputs[:2] for user in value.users)
    if not serves_only_sums or target_of(total, context.facts, options) is not Target.CPU:
        return None
    options.rely_on_host()
    distinct, new_places, sums = edit.emit(ops.merge, merge.inputs[0], rows)
    if merge.op == "Unique":  # all its users must agree on the order of the ids
        for old, new in zip(merge.outputs, (distinct, new_places)):
            edit.replace(old, new)
    edit.replace(total.output, sums)
    return Restructured()
