"""Elementwise work on a flattened gradient is done in the gradient's own shape, where its rows can be followed."""

import tensorflow as tf

from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Stage, rule
from graphfix._ir.edit import replay
from graphfix._ir.graph import Node, Value
from graphfix.passes.sparse.flattened_norm import holds_rows
from graphfix.passes.sparse.rows import ELEMENTWISE


@rule("flattened-clipping", on="Reshape", promise=Promise.SAME_VALUES, stage=Stage.SPEED, group="sparse-clipping")
def flattened_clipping(node: Node, context: Context) -> Outcome | None:
    """Clip `g` itself where it is flattened, clipped and given its shape back, so that it can stay sparse."""
    edit, flat, shape = context.edit, node.inputs[0], node.output.shape
    if not (shape.is_fully_defined() and flat.shape.is_fully_defined()) or flat.shape == shape:
        return None
    steps: dict[Value, None] = {}
    sources: dict[Value, Value] = {}
    pending = [flat]
    while pending:
        value = pending[-1]
        if value.shape != flat.shape:
            return None
        if value.op == "Reshape" and value.node.inputs[0].shape == shape:
            sources[value] = pending.pop().node.inputs[0]
        elif value.op not in ELEMENTWISE:
            return None
        elif waiting := [x for x in value.node.inputs if not (x in steps or x in sources or _is_one_number(x))]:
            pending += waiting
        else:
            steps[pending.pop()] = None
    if not any(holds_rows(source, context.facts) for source in sources.values()):
        return None

    def build() -> tf.Tensor:
        shaped = {value: edit.tensor(source) for value, source in sources.items()}
        for value in steps:
            operands = [shaped[x] if x in shaped else tf.reshape(edit.tensor(x), []) for x in value.node.inputs]
            shaped[value] = replay(value.node, operands)[0]
        return shaped[flat]

    edit.replace(node.output, edit.emit(build))
    context.facts.forget()
    return Repaired("")


def _is_one_number(value: Value) -> bool:
    return value.shape.num_elements() == 1
