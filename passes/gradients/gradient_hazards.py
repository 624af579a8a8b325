"""Hazards that are recognised, but that only a change to the model can remove."""

from itertools import islice

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.links import sources
from graphfix._analysis.provenance import Provenance
from graphfix._engine.rules import Context, Declined, Outcome, Promise, Warned, rule
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import walk
from graphfix.passes.gradients.analysis.gates import is_block
from graphfix.passes.gradients.analysis.norms import Forms
from graphfix.passes.gradients.analysis.ranges import Ranges, is_steep
from graphfix.passes.gradients.analysis.reach import Reach

_NEAREST = 8
_PIECEWISE_LINEAR = kinds.LINEAR | kinds.CLAMPS | kinds.MOVES | kinds.SUMS


@rule("infinite-slope", on=("Sqrt", "Pow", "Asin", "Acos", "Acosh"), promise=Promise.ONLY_WARNS)
def infinite_slope(node: Node, context: Context) -> Outcome | None:
    """Warn of a root or an inverse sine or cosine whose slope is really infinite where its input can reach."""
    facts = context.facts
    if not is_steep(facts[Ranges], node) or not facts[Reach].is_model_code(node):
        return None
    if node.op in ("Sqrt", "Pow"):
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
        f"The input of this {node.op} may be exactly 1 or -1, where its slope is really infinite.",
        "Clip the input strictly inside its domain, or compute the angle with atan2.",
    )


def _crosses_zero(facts: Facts, value: Value) -> bool:
    """Whether the value is a plain or clamped linear function of inputs, which can therefore be 0 with a slope.

    Of anything else, such as a variance or an eigenvalue, it is not known that it reaches 0 or how.
    """

    def earlier(value: Value) -> list[Value]:
        return [x for x in sources(facts, value) or value.node.inputs if not facts[Forms].is_fixed(x)]

    def is_linear(value: Value) -> bool:
        scales = value.op in kinds.CONTRACTIONS or value.op == "Mul"
        return value.op in _PIECEWISE_LINEAR or bool(sources(facts, value)) or (scales and not facts[Forms](value).flat)

    behind = islice(walk([value], lambda x: earlier(x) if is_linear(x) else ()), _NEAREST * _NEAREST)
    return all(is_linear(x) or not earlier(x) for x in behind)


def _has_bare_gradient(facts: Facts, node: Node) -> bool:
    """Whether the op is differentiated here, by a gradient that no mask or guard stands before."""
    masked = all(user.op in kinds.SELECTS for user in node.output.users if not facts[Provenance].is_backward(user))
    return facts[Reach].is_differentiated(node) and not masked


@rule("unstable-log", on="Log", promise=Promise.ONLY_WARNS)
def unstable_log(node: Node, context: Context) -> Outcome | None:
    """Point out log(1 - softmax(x)) and log(sum(exp(x))), and in a saved graph the log of a clipped softmax."""
    facts = context.facts
    ops = [value.op for value in _chain(facts, node.inputs[0])]
    if ops[-1] not in ("Softmax", "Exp") or not facts[Reach].is_model_code(node):
        return None
    between, known = set(ops[:-1]), facts[Ranges](node.inputs[0])
    if ops[-1] == "Exp":
        if between & kinds.SUMS and known.inf and not _is_shifted(facts, _chain(facts, node.inputs[0])[-1]):
            return Warned("log(sum(exp(x))) overflows for large x.", "Write it as tf.reduce_logsumexp(x).")
    elif known.zero and between & {"Sub", "Sum", *kinds.CLAMPS}:
        return Warned(
            "This log of a value made from a softmax is infinite once the softmax saturates.",
            "Work from tf.nn.log_softmax, or use tf.nn.softmax_cross_entropy_with_logits.",
        )
    elif not known.zero and context.options.offline:
        return Declined(
            "This log of a softmax is kept finite by a clip or an epsilon, which was left as written.",
            "The guard also zeroes the gradient of confident mistakes. tf.nn.log_softmax needs none.",
        )
    return None


def _chain(facts: Facts, value: Value) -> list[Value]:
    """Follow the one input that is not a constant or a mask, through sums, shifts, scales and clamps."""
    found = [value]
    while len(found) < _NEAREST:
        node = found[-1].node
        passes = node.op in kinds.LINEAR | kinds.CLAMPS | kinds.MOVES | kinds.SUMS or node.op == "Mul"
        inputs = sources(facts, found[-1]) or [x for x in node.inputs if passes and not facts[Forms].is_fixed(x)]
        if len(inputs) != 1:
            break
        found += inputs
    return found


def _is_shifted(facts: Facts, exponential: Value) -> bool:
    """Whether something was subtracted first, as a stable logsumexp subtracts the maximum."""
    exponent = facts.root(exponential.node.inputs[0]).node
    return (facts.root(exponent.inputs[1]).op if is_block(exponent) else exponent.op) == "Sub"
