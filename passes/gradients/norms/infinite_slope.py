"""Hazards that are recognised, but that only a change to the model can remove."""

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.links import sources
from graphfix._analysis.provenance import Provenance
from graphfix._engine.rules import Context, Outcome, Promise, Warned, rule
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import may_find, walk
from graphfix._source import as_written
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges, is_steep

_PIECEWISE_LINEAR = kinds.LINEAR | kinds.CLAMPS | kinds.MOVES | kinds.SUMS


@rule("infinite-slope", on=("Sqrt", "Pow", "Asin", "Acos", "Acosh"), promise=Promise.ONLY_WARNS)
def infinite_slope(node: Node, context: Context) -> Outcome | None:
    """Warn of a root or an inverse sine or cosine whose slope is really infinite where its input can reach."""
    facts = context.facts
    if not is_steep(facts[Ranges], node) or not facts[Reach].is_model_code(node):
        return None
    if node.op in kinds.ROOTS:
        root = node.op == "Sqrt" or 0 < facts[Ranges](node.inputs[1]).low < 1
        if not root or not _crosses_zero(facts, node.inputs[0]) or not _has_bare_gradient(facts, node):
            return None
        return Warned(
            "The input of this root may be 0 and is not a sum of squares, so its slope there is really infinite.",
            "If the input can reach 0, bound it away from 0 or add an epsilon of your choice.",
        )
    clipped = node.inputs[0].op in kinds.CLAMPS
    if not (clipped and facts[Reach].is_exposed(node)) and not _has_bare_gradient(facts, node):
        return None
    return Warned(
        f"The input of this {as_written(node.op)} may be exactly 1 or -1, where its slope is really infinite.",
        "Clip the input strictly inside its domain, or compute the angle with atan2.",
    )


def _crosses_zero(facts: Facts, value: Value) -> bool:
    """Whether the value is a plain or clamped linear function of inputs, which can therefore be 0 with a slope.

    Of anything else, such as a variance or an eigenvalue, it is not known that it reaches 0 or how.
    """

    def earlier(value: Value) -> list[Value]:
        return [x for x in sources(facts, value) or value.node.inputs if not facts[NormForms].is_fixed(x)]

    def is_linear(value: Value) -> bool:
        scales = value.op in kinds.CONTRACTIONS or value.op == "Mul"
        return (
            value.op in _PIECEWISE_LINEAR
            or bool(sources(facts, value))
            or (scales and not facts[NormForms](value).flat)
        )

    behind = walk([value], lambda x: earlier(x) if is_linear(x) else ())
    return not may_find(lambda x: not is_linear(x) and earlier(x), behind)


def _has_bare_gradient(facts: Facts, node: Node) -> bool:
    """Whether the op is differentiated here, by a gradient that no mask or guard stands before."""
    masked = all(user.op in kinds.SELECTS for user in node.output.users if not facts[Provenance].is_backward(user))
    return facts[Reach].is_differentiated(node) and not masked
