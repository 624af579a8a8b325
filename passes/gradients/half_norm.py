"""The squares of float16 numbers leave its range below 2e-4 and above 255. In float32 they never do."""

import tensorflow as tf

from graphfix._analysis.provenance import is_float
from graphfix._engine.rules import Context, Decline
from graphfix._ir.graph import Node, Value
from graphfix.passes.gradients.analysis.norms import Forms
from graphfix.passes.gradients.formulas.region import Region, Written, is_formula, rerun, restate
from graphfix.passes.gradients.gradient_edits import FORMULAS


def widen_norm(root: Node, context: Context) -> bool:
    """Compute a float16 norm in float32, from its vector to its root. False if it is left as it is."""
    facts, forms = context.facts, context.facts[Forms]
    measured = forms(root.inputs[0]).bases
    if root.output.dtype != tf.float16 or not facts.is_on(FORMULAS) or not is_formula(facts, root):
        return False
    vectors = {base for base, _ in measured if base.op != "SquaredDifference"}

    def is_on_the_way(value: Value) -> bool:
        is_half = all(x.dtype == tf.float16 for x in (value, *value.node.inputs) if is_float(x))
        return is_half and value not in vectors and bool(forms(value).bases) and len(value.node.outputs) == 1

    region = Region(facts, root.output, is_on_the_way)
    if not any(degree > 1 for _, degree in measured) or len(region.nodes) == 1:
        return False

    def widened(written: Written) -> tf.Tensor:
        tensors = {x: tf.cast(written(x), tf.float32) if is_float(x) else written(x) for x in region.inputs}
        for node in region.nodes:
            inputs = [tensors[x] for x in node.inputs]
            tensors.update(zip(node.outputs, rerun(node, inputs)))
        return tensors[root.output]

    try:
        restate(context, region, widened, "", "")
    except Decline:
        return False  # its origin is still repaired, and an underflow stays loud
    return True
