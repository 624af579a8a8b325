"""Says when an update that the user's optimizer chose leaves idle rows standing."""

from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._ir.graph import Node
from graphfix._ir.ops import named_inputs
from graphfix._rules import Context, Outcome, Promise, Warned, rule
from graphfix.passes.sparse_apply_ops import FORMULAS


@rule("lazy-update", on=[*FORMULAS, *(op.removeprefix("Resource") for op in FORMULAS)], promise=Promise.ONLY_WARNS)
def lazy_update(node: Node, context: Context) -> Outcome | None:
    """Point out a sparse update of a legacy or v1 optimizer that is lazy, and so differs from dense training."""
    return laziness(node, context.facts)


def laziness(node: Node, facts: Facts) -> Warned | None:
    if not _is_lazy(node, facts):
        return None
    return Warned(
        f"The optimizer chose {node.op}, which is lazy: rows that a batch does not touch stand still, with their "
        "slots, where a dense update would go on changing them. It keeps that meaning.",
        "For the dense result at the cost of the touched rows, use the optimizer from keras.optimizers.",
    )


def _is_lazy(node: Node, facts: Facts) -> bool:
    """Whether the op's dense twin may change a row whose gradient is zero."""
    inputs, method = named_inputs(node), node.op.partition("SparseApply")[2]
    if method in ("Adagrad", "AdagradV2"):
        return False
    if method in ("Momentum", "KerasMomentum"):
        movers = [inputs["momentum"]]
    elif method.startswith("Proximal"):
        movers = [inputs["l1"], inputs["l2"]]
    else:
        return True
    return any(known is None or known.any() for known in map(facts[Constants], movers))
