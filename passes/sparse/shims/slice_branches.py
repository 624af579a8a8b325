"""One branch of a conditional may give IndexedSlices where the other gives a tensor."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._tracing.shims import Shim
from graphfix.passes.sparse.shims.slices import RULE, dense, is_slices


def _match_branches(true: Any, false: Any) -> tuple[list[bool], list[bool]] | None:
    """For each branch, which of its results are slices where the other's is a plain tensor."""
    results = tf.nest.flatten(true), tf.nest.flatten(false)
    if len(results[0]) != len(results[1]):
        return None
    first, second = (
        [is_slices(a) and tf.is_tensor(b) and not is_slices(b) for a, b in zip(*pair)]
        for pair in (results, results[::-1])
    )
    return (first, second) if any(first + second) else None


def _build_cond(
    original: Callable[..., Any], pred: Any, true_graph: Any, false_graph: Any, *args: Any, **kwargs: Any
) -> Any:
    graphs = true_graph, false_graph
    for graph, marks in zip(graphs, _match_branches(*(graph.structured_outputs for graph in graphs)) or ()):
        with graph.as_default():
            flat = [
                dense(item) if mark else item for item, mark in zip(tf.nest.flatten(graph.structured_outputs), marks)
            ]
        graph.structured_outputs = tf.nest.pack_sequence_as(graph.structured_outputs, flat)
        graph.outputs = [t for t in _tf.func_graph.flatten(graph.structured_outputs) if t is not None]
    return original(pred, true_graph, false_graph, *args, **kwargs)


def _verify_cond_vars(original: Callable[..., Any], body_vars: Any, orelse_vars: Any, symbol_names: Any) -> None:
    kept = [item for item in zip(body_vars, orelse_vars, symbol_names) if not _match_branches(*item[:2])]
    original(*(tuple(item[i] for item in kept) for i in range(3)))


SHIMS = (
    Shim("tensorflow.python.ops.cond_v2", "_build_cond", _build_cond, RULE),
    Shim("tensorflow.python.autograph.operators.control_flow", "_verify_tf_cond_vars", _verify_cond_vars, RULE),
)
