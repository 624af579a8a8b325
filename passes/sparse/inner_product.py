"""A gradient's inner product is spelt as a product and a sum, which `sparse-clipping` can follow row by row."""

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.links import same
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Stage, rule
from graphfix._ir.graph import Node
from graphfix._ir.ops import skip
from graphfix.passes.sparse.flattened_norm import REARRANGING, holds_rows

_ON = kinds.CONTRACTIONS | {"Mul"}


@rule("inner-product", on=_ON, promise=Promise.SAME_VALUES, stage=Stage.SPEED, group="sparse-clipping")
def inner_product(node: Node, context: Context) -> Outcome | None:
    """Measure `einsum("ij,ij->", g, g)` or `tensordot(g, g, 2)` as `sum(g * g)`, so that `g` can stay sparse."""
    edit, facts = context.edit, context.facts
    if len(node.inputs) != 2 or not all(x.shape.is_fully_defined() for x in (*node.inputs, node.output)):
        return None
    first, second = node.inputs
    axes: list[int] | None = None
    if node.op == "Mul":  # of two flattened copies, which `flattened-norm` can follow as one
        if first is second or first.op not in REARRANGING or not same(facts, first, second):
            return None
        axes = []
    elif node.op == "Einsum":
        if (axes := _summed_axes(node)) is None:
            return None
    elif node.output.shape.num_elements() == 1:
        first, second = (skip(x, ["Reshape", "ExpandDims", "Identity"]) for x in node.inputs)
    else:
        return None
    alike = first.shape.is_fully_defined() and first.shape == second.shape
    # In half precision a contraction adds up in float32, where the products would round or overflow.
    wide = first.dtype == second.dtype == node.output.dtype and first.dtype in (tf.float32, tf.float64)
    if not (alike and wide and (holds_rows(first, facts) or holds_rows(second, facts))):
        return None
    squares = same(facts, first, second)

    def build(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        product = tf.square(first) if squares else first * second
        total = product if axes == [] else tf.reduce_sum(product, axes)
        return total if total.shape == node.output.shape else tf.reshape(total, node.output.shape)

    edit.replace(node.output, edit.emit(build, first, second))
    facts.forget()
    return Repaired("")


def _summed_axes(einsum: Node) -> list[int] | None:
    """If both operands have the same labels, and those that the result keeps stay in order: the others' axes."""
    left, right, kept = einsum.attr("equation").replace("...", ".").replace("->", ",").split(",")
    if left != right or len(set(left)) < len(left) or kept != "".join(label for label in left if label in kept):
        return None
    labels = left.replace(".", "." * (einsum.inputs[0].shape.rank - len(left) + 1))
    return [axis for axis, label in enumerate(labels) if label not in kept]
