"""Says when an update that the user's optimizer chose leaves idle rows standing."""

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._engine.rules import Context, Outcome, Promise, Warned, rule
from graphfix._ir.graph import Node
from graphfix._ir.ops import named_inputs, skip
from graphfix._ir.paths import upstream
from graphfix.passes.sparse.updates.sparse_apply_ops import FORMULAS

_APPLY_OPS = {*FORMULAS, *(op.removeprefix("Resource") for op in FORMULAS)}
_SCATTERS = {"ResourceScatterAdd", "ResourceScatterSub"}


@rule("lazy-update", on=_APPLY_OPS | _SCATTERS, promise=Promise.ONLY_WARNS)
def lazy_update(node: Node, context: Context) -> Outcome | None:
    """Point out a sparse update of a legacy or v1 optimizer that is lazy, and so differs from dense training."""
    if not (_moves_without_gradient(node) if node.op in _SCATTERS else _is_lazy(node, context.facts)):
        return None
    return Warned(
        f"The optimizer's update by {node.op} is lazy: rows that a batch does not touch stand still, "
        "where a dense update would go on changing them. It keeps that meaning.",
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


def _moves_without_gradient(scatter: Node) -> bool:
    """Whether a scatter of a merged gradient's rows has a term, such as momentum, that is not zero where they are."""
    ids = skip(scatter.inputs[1])
    if ids.op != "Unique":
        return False
    before = upstream([scatter.inputs[2].node])
    zero = {user for user in ids.node.outputs[1].users if user.op == "UnsortedSegmentSum" and user in before}
    if not zero:
        return False
    for node in (node for node in scatter.graph.ordered() if node in before and node.inputs):
        inputs = [value.node in zero for value in node.inputs]
        if any(inputs) if node.op == "Mul" else all(inputs) if node.op in kinds.ADDITIVE else inputs[0]:
            zero.add(node)
    return scatter.inputs[2].node not in zero
