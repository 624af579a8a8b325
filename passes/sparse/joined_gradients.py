"""Work on flattened, joined or stacked gradients is done on each one in its own shape, where it can stay sparse."""

from graphfix._analysis import op_kinds as kinds
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Rule, Stage, named_repair, rule
from graphfix._ir.graph import Node
from graphfix.passes.sparse.axes import SLICES
from graphfix.passes.sparse.parts import COMBINING, Parts, is_apart


def _name(name: str, summary: str, group: str | None = "sparse-clipping") -> Rule:
    return named_repair(name, summary, promise=Promise.SAME_VALUES, group=group, stage=Stage.SPEED)


stacked_sum = _name("stacked-sum", "Take the sum or mean of stacked gradients without stacking them.", group=None)
inner_product = _name("inner-product", "Take `einsum`, `tensordot` or `matmul` of gradients on their touched rows.")
flattened_norm = _name("flattened-norm", "Measure flattened or joined gradients one by one.")
flattened_clipping = _name("flattened-clipping", "Clip a gradient in its own shape where it is flattened and restored.")


@rule("joined-gradients", on=COMBINING | kinds.RESHAPES | SLICES, promise=Promise.SAME_VALUES, stage=Stage.SPEED)
def joined_gradients(node: Node, context: Context) -> Outcome | None:
    """Compute what comes of flattened, joined or stacked gradients from each gradient in its own shape."""
    edit, facts = context.edit, context.facts
    found = {
        value: joined
        for value in node.outputs
        if value.uses and (joined := facts[Parts](value)) and is_apart(value, joined)
        if facts.is_on(_name_of(node, joined.has_rows))
    }
    built = found and edit.emit(lambda: [joined.build(tuple(value.shape), edit) for value, joined in found.items()])
    for value, new in zip(found, built):
        edit.replace(value, new)
    return Repaired("") if found else None


def _name_of(node: Node, has_rows: bool) -> str:
    if node.op in kinds.CONTRACTIONS:
        return inner_product.name
    if node.op in COMBINING:
        return stacked_sum.name if has_rows else flattened_norm.name
    return flattened_clipping.name
