"""Work on flattened, joined or stacked gradients is done on each one in its own shape, where it can stay sparse."""

from graphfix._analysis import op_kinds as kinds
from graphfix._engine.rules import Context, Outcome, Promise, Restructured, Stage, rule
from graphfix._ir.graph import Node
from graphfix.passes.sparse.clipping.parts import COMBINING, Parts, is_apart
from graphfix.passes.sparse.rows.blocks import SLICES


@rule("joined-gradients", on=COMBINING | kinds.RESHAPES | SLICES, promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def joined_gradients(node: Node, context: Context) -> Outcome | None:
    """Compute what comes of flattened, joined or stacked gradients from each gradient in its own shape."""
    edit, facts = context.edit, context.facts
    found = {
        value: joined
        for value in node.outputs
        if value.uses and (joined := facts[Parts](value)) and is_apart(value, joined)
    }
    built = found and edit.emit(lambda: [joined.build(tuple(value.shape), edit) for value, joined in found.items()])
    for value, new in zip(found, built):
        edit.replace(value, new)
    return Restructured() if found else None
