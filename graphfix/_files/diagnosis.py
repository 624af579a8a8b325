"""Tells a damaged graph from a bug, once a rewrite has crashed on it.

These checks are too slow for every file, and too strict: TensorFlow writes and runs graphs with a stale shape.
"""

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from graphfix._files.inference import check_types_and_shapes
from graphfix._files.validate import malformed
from graphfix._ir.calls import bodies, operands
from graphfix._ir.graph import ARG, Module, Node, Value, function_names
from graphfix._ir.ops import CALLS, CASES, IFS, WHILES, op_def
from graphfix._log.remarks import Remark


def is_crash(remark: Remark) -> bool:
    return "report this as a bug" in remark.advice


def refuse_if_damaged(module: Module) -> None:
    """`module` must be as it was read."""
    for graph in module.graphs():
        for node in graph.nodes.values():
            if problem := _problem(node):
                raise malformed(f"the {node.op!r} node {node.name!r} in {graph.name!r} {problem}")
        try:
            check_types_and_shapes(graph, module.main.proto.versions)
        except (ValueError, TypeError, tf.errors.OpError) as error:
            raise malformed(f"TensorFlow rejects {graph.name!r}: {str(error)[:200]!r}") from error


def blame_unknown_ops(module: Module, remarks: Sequence[Remark]) -> list[Remark]:
    """A rule cannot build on a value that has no type. Its op may be a custom one, or have a damaged name."""
    ops = {node.op for graph in module.graphs() for node in graph.nodes.values()}
    unknown = sorted(op for op in ops if op != ARG and op not in module.functions and op_def(op) is None)
    advice = (
        f"The graph has ops that this TensorFlow does not know: {', '.join(map(repr, unknown[:5]))}. "
        "Load their library before rewriting it from Python or, if there is none, export the model again."
    )
    return [replace(remark, advice=advice) if unknown and is_crash(remark) else remark for remark in remarks]


def _problem(node: Node) -> str | None:
    try:
        tf.DeviceSpec.from_string(node.device)
    except ValueError:
        return f"has the device {node.device!r}"
    for name in function_names(node):
        if name not in node.graph.module.functions and op_def(name) is None:
            return f"calls the function {name!r}, which is missing"
    if node.op not in CALLS | IFS | CASES | WHILES or any(map(node.graph.module.is_sealed, function_names(node))):
        return None
    called = bodies(node)
    if not called or not all(_agree([x.output for x in body.args], operands(node)) for body in called):
        return "passes arguments that its function does not take"
    giving = called[1:] if node.op in WHILES else called
    if not all(_agree(body.results, node.outputs, shapes=len(giving) == 1) for body in giving):
        return "expects results that its function does not give"
    return None


def _agree(first: Sequence[Value], second: Sequence[Value], shapes: bool = True) -> bool:
    if len(first) != len(second):
        return False
    known = [(a, b) for a, b in zip(first, second) if a.dtype is not None and b.dtype is not None]
    return all(
        a.dtype.base_dtype == b.dtype.base_dtype  # type: ignore[union-attr]
        and (not shapes or a.dtype == tf.resource or a.shape.is_compatible_with(b.shape))
        for a, b in known
    )
