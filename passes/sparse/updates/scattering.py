"""An update that is linear in the gradient is one scatter, for which repeated ids need no merging."""

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.kernels import Target, target_of
from graphfix._analysis.liveness import Liveness
from graphfix._analysis.variables import handle_of
from graphfix._engine.rules import Context
from graphfix._ir.graph import Node
from graphfix._ir.paths import upstream
from graphfix.passes.sparse.rows.merging import unable_to_wrap
from graphfix.passes.sparse.rows.sparsity import Rows
from graphfix.passes.sparse.runtime.store import keep_out_of_clusters
from graphfix.passes.sparse.updates.updates import Update


def linear_leaf(update: Update, facts: Facts) -> Node | None:
    """The one densifier that a lone `+=` or `-=` takes a multiple of."""
    if len(update.writes) > 1 or update.writes[0].op not in ("AssignAddVariableOp", "AssignSubVariableOp"):
        return None
    leaf, *others = (value.node for value in update.values)
    for node in others:
        table_shaped = facts[Rows].table_shaped_inputs(node) or []
        scales = node.op == "Mul" or (node.op == "RealDiv" and node.inputs[0] in table_shaped)
        if len(table_shaped) != 1 or not (scales or node.op in ("Identity", "Neg", "StopGradient")):
            return None
    return leaf if leaf.op == "UnsortedSegmentSum" and leaf.inputs[1].shape.rank == 1 else None


def is_measured(update: Update, leaf: Node) -> bool:
    """Whether the multiple depends on the gradient, as in a clip. The ids are merged then, and fewer rows cost less."""
    factors = [x.node for value in update.values[1:] for x in value.node.inputs if x not in update.values]
    return leaf.inputs[0].node in upstream(factors)


def scatter_directly(update: Update, leaf: Node, context: Context, checked: bool) -> None:
    """Unless a lookup has `checked` the ids, negative ones are dropped, as the densifier dropped them.

    The caller removes the write.
    """
    edit, write = context.edit, update.writes[0]
    on_gpu = target_of(write, context.facts, context.options) is Target.GPU

    def build(handle: tf.Tensor, rows: tf.Tensor, ids: tf.Tensor) -> None:
        if not checked:
            kept = tf.reshape(ids >= 0, [-1] + [1] * (rows.shape.rank - 1))
            rows, ids = tf.where(kept, rows, tf.zeros_like(rows)), tf.maximum(ids, 0)
        scatter = tf.raw_ops.ResourceScatterAdd if "Add" in write.op else tf.raw_ops.ResourceScatterSub
        ids = unable_to_wrap(ids, update.rows) if on_gpu else ids
        keep_out_of_clusters(scatter(resource=handle, indices=ids, updates=edit.replay_path(update.values, rows)))

    context.facts[Liveness].let_go(update.values)
    edit.emit(build, handle_of(write), *leaf.inputs[:2], in_place_of=[write])
