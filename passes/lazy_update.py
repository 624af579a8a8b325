"""Says when an update that the user's optimizer chose leaves idle rows standing."""

import numpy as np

from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._ir.graph import Node
from graphfix._ir.ops import named_inputs
from graphfix._rules import Context, Outcome, Promise, Warned, rule
from graphfix.passes.sparse_apply_ops import FORMULAS

LAZY = (
    "The update is lazy: rows that a batch does not touch stand still, with their slots, where a dense update "
    "would go on changing them. It keeps that meaning."
)
LAZY_ADVICE = "For the dense result at the cost of the touched rows, use the optimizer from keras.optimizers."


def is_lazy(node: Node, facts: Facts) -> bool:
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
    return not all(np.array_equal(facts[Constants](mover), 0) for mover in movers)  # type: ignore[arg-type]


@rule("lazy-update", on=[*FORMULAS, *(op.removeprefix("Resource") for op in FORMULAS)], promise=Promise.ONLY_WARNS)
def lazy_update(node: Node, context: Context) -> Outcome | None:
    """Point out a sparse update of a legacy or v1 optimizer that is lazy, and so differs from dense training."""
    return Warned(f"The optimizer chose {node.op}. {LAZY}", LAZY_ADVICE) if is_lazy(node, context.facts) else None
