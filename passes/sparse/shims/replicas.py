"""A gradient that was made dense on each replica crosses between replicas as rows, and is made dense again after.

This cannot be a pass: a collective's keys are handed out while tracing, and dense tensors are packed into one. Workers
must all make the same choice, so it rests on the ops and on the table's shape, never on the size of a batch.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix._analysis import op_kinds as kinds
from graphfix._engine.rules import Promise, named_repair
from graphfix._ir.paths import postorder, walk
from graphfix._tf import private
from graphfix._tracing.shims import Shim, current_session
from graphfix.passes.sparse.rows.reads import is_large
from graphfix.passes.sparse.shims.slices import dense_of_shape, is_same_for_all_rows

RULE = "sparse-all-reduce"
sparse_all_reduce = named_repair(
    RULE, "Replicas exchange the rows of a sparse gradient, and not a dense table.", promise=Promise.SAME_VALUES
)

_MODULE = "tensorflow.python.distribute.distribute_lib"
_SUMS = kinds.ADDS | {"AddN"}


def _tall_inputs(tensor: tf.Tensor) -> list[tf.Tensor] | None:
    """If the tensor's rows come one by one from those of some inputs, and zeros give zeros: those inputs."""
    kind, inputs = tensor.op.type, list(tensor.op.inputs)
    table_shaped = [x for x in inputs if x.shape == tensor.shape]
    others = [x for x in inputs if x.shape != tensor.shape]
    if kind in _SUMS:
        table_shaped = [x for x in table_shaped if not _is_zero_penalty(x)]
    if not table_shaped or not all(is_same_for_all_rows(x, tensor.shape.rank) for x in others):
        return None
    if kind in ("Maximum", "Minimum"):
        bounds = [tf.get_static_value(x) for x in others]
        keeps_zero = all(b is not None and not getattr(np, kind.lower())(b, 0).any() for b in bounds)
    elif kind == "RealDiv":
        keeps_zero = len(table_shaped) == 1 and table_shaped[0] is inputs[0]
    else:
        keeps_zero = kind == "Mul" or (kind in kinds.KEEPS_ZERO & kinds.ELEMENTWISE and not others)
    return table_shaped if keeps_zero else None


def _is_zero_penalty(term: tf.Tensor) -> bool:
    """Whether a term has the constant 0 for a factor, so that the rule `zero-penalty` would drop it later."""
    session = current_session()

    def factors(op: tf.Operation) -> list[tf.Operation]:
        return [x.op for x in op.inputs][: 2 if op.type == "Mul" else int(op.type in kinds.COPIES)]

    scalars = (x for op in walk([term.op], factors) for x in op.outputs if x.shape.rank == 0)
    is_on = session is not None and "zero-penalty" not in session.options.disable
    return is_on and any(tf.get_static_value(x) == 0 for x in scalars)


def _made_from_rows(tensor: Any) -> list[tf.Operation] | None:
    """The ops that make a large tensor out of densified slices alone, each after its inputs."""
    if not (tf.is_symbolic_tensor(tensor) and tensor.dtype.is_floating and tensor.shape.is_fully_defined()):
        return None
    if not tensor.shape.rank or not is_large(tensor.shape[0], tensor.shape):
        return None
    ops = postorder([tensor.op], lambda op: (x.op for x in _tall_inputs(op.outputs[0]) or ()))
    return ops if all(op.type == "UnsortedSegmentSum" or _tall_inputs(op.outputs[0]) for op in ops) else None


def _as_slices(ops: list[tf.Operation]) -> tf.IndexedSlices:
    """The result of the last op, with each touched row once."""
    whole, leaves = ops[-1].outputs[0], [op for op in ops if op.type == "UnsortedSegmentSum"]
    with tf.device(whole.device):
        parts = [tf.reshape(tf.cast(leaf.inputs[1], tf.int64), [-1]) for leaf in leaves]
        joined = tf.concat(parts, 0)
        ids, places = tf.unique(tf.maximum(joined, 0))
        places = tf.where(joined < 0, -1, places)  # a densifier drops these
        rows = {}
        for leaf, own in zip(leaves, tf.split(places, tf.stack([tf.size(part) for part in parts]), num=len(parts))):
            own = tf.reshape(own, tf.shape(leaf.inputs[1]))
            rows[leaf] = tf.math.unsorted_segment_sum(leaf.inputs[0], own, tf.size(ids))
        for op in (op for op in ops if op not in leaves):
            if op.type in _SUMS:
                rows[op] = tf.add_n([rows[x.op] for x in op.inputs if x.op in rows])
                continue
            inputs = [rows.get(x.op, x) for x in op.inputs]
            attrs = {name: attr for name, attr in op.node_def.attr.items() if not name.startswith("_")}
            graph = tf.compat.v1.get_default_graph()
            rows[op] = private.create_op(graph)(op.type, inputs, [op.outputs[0].dtype], attrs=attrs).outputs[0]
        return tf.IndexedSlices(rows[ops[-1]], ids, tf.constant(whole.shape.as_list(), tf.int64))


def _shrunk(extended: Any, value: Any) -> tuple[Any, Callable[[Any], Any]]:
    """What to send in place of a value, and how to get the dense sum from what comes back."""
    copies = value.values if isinstance(value, _tf.PerReplica) else [value]
    # One tensor that stands for several local replicas does not cross at all.
    crosses = private.replicas_in_sync(extended) > 1 and len(copies) == len(extended.worker_devices)
    pipelines = {id(copy): ops for copy in copies if crosses and (ops := _made_from_rows(copy))}
    if len(pipelines) < len(copies) or _tf.record.could_possibly_record():
        return value, lambda reduced: reduced
    if (session := current_session()) is not None:
        message = f"A gradient of {copies[0].shape[0]:,} rows was made dense before it crossed between replicas."
        session.note(RULE, "repaired", f"{message} Now only the rows in the batch cross.")

    def densified(slices: tf.IndexedSlices) -> tf.Tensor:
        with tf.device(slices.device):
            return dense_of_shape(slices, copies[0].shape)

    return _for_each_copy(lambda copy: _as_slices(pipelines[id(copy)]), value), partial(_for_each_copy, densified)


def _for_each_copy(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, tf.distribute.DistributedValues):
        return type(value)([function(copy) for copy in private.replica_values(value)])
    return function(value)


def _reduce_to(
    original: Callable[..., Any], extended: Any, reduce_op: Any, value: Any, *args: Any, **kwargs: Any
) -> Any:
    sent, restore = _shrunk(extended, value)
    return restore(original(extended, reduce_op, sent, *args, **kwargs))


def _batch_reduce_to(
    original: Callable[..., Any],
    extended: Any,
    reduce_op: Any,
    value_destination_pairs: Iterable[Any],
    options: Any = None,
) -> Any:
    pairs = [(*_shrunk(extended, value), destination) for value, destination in value_destination_pairs]
    reduced = original(extended, reduce_op, [(sent, destination) for sent, _, destination in pairs], options)
    return [restore(result) for (_, restore, _), result in zip(pairs, reduced)]


SHIMS = (
    Shim(_MODULE, "StrategyExtendedV2.reduce_to", _reduce_to, RULE),
    Shim(_MODULE, "StrategyExtendedV2.batch_reduce_to", _batch_reduce_to, RULE),
)
