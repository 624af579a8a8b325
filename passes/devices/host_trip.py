"""Names the ops that make a step on the GPU copy data to the host."""

from collections.abc import Generator
from typing import Any

import tensorflow as tf

from graphfix._analysis.base import Analysis
from graphfix._analysis.kernels import Target, find_kernel, target_of, type_names
from graphfix._engine.rules import Context, Outcome, Promise, Stage, Warned, rule
from graphfix._ir.calls import bodies
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.ops import is_pure, op_def

_FED = frozenset({ARG, "Placeholder", "PlaceholderWithDefault"})
_WITHOUT_DATA = frozenset({"Const", "Rank", "Shape", "ShapeN", "Size", "VariableShape"})


@rule("host-trip", on=None, promise=Promise.ONLY_WARNS, stage=Stage.TARGET)
def host_trip(node: Node, context: Context) -> Outcome | None:
    """Name each op of a GPU step that runs on the host."""
    facts = context.facts
    if node.op in _FED or op_def(node.op) is None or target_of(node, facts, context.options) is not Target.GPU:
        return None
    if not all(map(bodies, facts.sites.enclosing(node.graph))):  # a dataset's function belongs on the host
        return None
    kernel = find_kernel(node, "GPU")
    data = [facts.root(value) for value in node.inputs if facts[_IsData](value)]
    if kernel is None and data and all(value.dtype != tf.string for value in node.inputs):  # text never leaves the host
        dtypes = f" on {', '.join(type_names(node))}" if type_names(node) else ""
        return Warned(
            f"{node.op}{dtypes} has no GPU kernel, so every step makes a trip to the host for it.",
            "Move it into the input pipeline, or use an op or a dtype that the GPU supports.",
        )
    if kernel is not None and _computes_on_host(node, kernel) and any(map(_left_on_gpu, data)):
        return Warned(
            f"{node.op} works on int32 in host memory, so every step makes a trip to the host with its input.",
            "Use int64 for integers that are data, such as ids.",
        )
    return None


class _IsData(Analysis[bool]):
    """Whether a value comes from more than constants and shapes."""

    unknown = True

    def transfer(self, value: Value) -> Generator[Value, bool, bool]:
        if value.op in _WITHOUT_DATA:
            return False
        source = self.facts.source(value)
        for operand in [source] if source else value.node.inputs:
            if (yield operand):
                return True
        return source is None and not (value.node.inputs and is_pure(value.node))


def _computes_on_host(node: Node, kernel: Any) -> bool:
    definition: Any = op_def(node.op)
    arguments = {argument.name for argument in (*definition.input_arg, *definition.output_arg)}
    return node.attr("T") == tf.int32 and arguments <= set(kernel.host_memory_arg)


def _left_on_gpu(value: Value) -> bool:
    """Whether a GPU kernel leaves the value in the GPU's memory."""
    kernel = None if value.op in _FED or bodies(value.node) else find_kernel(value.node, "GPU")
    return kernel is not None and value.port.partition(":")[0] not in kernel.host_memory_arg
