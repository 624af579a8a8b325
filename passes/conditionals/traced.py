"""Recognises, in a finished graph, a conditional on a whole tensor and the conditionals that are its gradients."""

import re
from dataclasses import dataclass

from graphfix._engine.rules import Context
from graphfix._ir.calls import CallSites, bodies
from graphfix._ir.graph import Module, Node, Value
from graphfix._ir.ops import CASES, IFS, skip

CONDITIONALS = IFS | CASES

# Only the names of its functions record that a conditional is a gradient, and of what: cond_true_81_grad_112.
_LINEAGE = re.compile(r".*((?:true|branch0)_\d+)(.*)")


def narrowed(scalar: Value) -> Value | None:
    """The tensor, not known to have one element, that TensorFlow handed to an op that wants a scalar."""
    node = scalar.node
    squeezes = node.op == "Squeeze" and not node.attr("squeeze_dims")
    if squeezes or (node.op == "Reshape" and scalar.shape.rank == 0 and _is_autographs(node)):
        wide = node.inputs[0]
    elif scalar.shape.rank:
        wide = scalar
    else:
        return None
    while wide.op == "Identity" and wide.shape.rank is None:
        wide = wide.node.inputs[0]
    return None if wide.shape.num_elements() == 1 else wide


def _is_autographs(reshape: Node) -> bool:
    """A user who reshapes a predicate to a scalar means a scalar. Without source, the two look alike."""
    return not reshape.trace or any(frame.name == "_verify_tf_condition" for frame in reshape.trace)


def wide_selector(node: Node) -> Value | None:
    """The predicate or index of an If or a Case that is no gradient, if it may have many elements."""
    return narrowed(node.inputs[0]) if node.op in CONDITIONALS and bodies(node) and not lineage(node).steps else None


def is_stored_flag(selector: Value, context: Context) -> bool:
    """In a file, an input whose shape was not recorded, such as `training`, is taken for the scalar it has been."""
    source = context.facts.root(selector).node
    fed = not source.inputs or source.op == "PlaceholderWithDefault"
    return context.options.offline and selector.shape.rank is None and fed


@dataclass(frozen=True)
class Lineage:
    root: str  # the same for a conditional and all its gradients
    steps: tuple[str, ...] = ()  # one for each differentiation


def lineage(node: Node) -> Lineage:
    name = bodies(node)[0].name
    match = _LINEAGE.fullmatch(name)
    return Lineage(match[1], tuple(re.findall(r"_grad_(\d+)", match[2]))) if match else Lineage(name)


def relatives(module: Module, root: str) -> list[Node]:
    """Every copy of a conditional and of its gradients."""
    sites = CallSites(module)
    nodes = dict.fromkeys(
        node for name in module.functions if root in name for node in sites.of(module.functions[name])
    )
    return [node for node in nodes if node.op in CONDITIONALS and bodies(node) and lineage(node).root == root]


def _decide_together(first: Node, second: Node) -> bool:
    return skip(first.inputs[0]) is skip(second.inputs[0])


def gradients_beside(forward: Node) -> list[Node]:
    """The gradients, of any order, that are in the conditional's own graph, in an order in which they can run."""
    family = relatives(forward.graph.module, lineage(forward).root)
    found = {node for node in family if lineage(node).steps and _decide_together(node, forward)}
    return [node for node in forward.graph.ordered() if node in found] if len(found) > 1 else list(found)


def gradients_elsewhere(module: Module, root: str) -> list[Node]:
    """The gradients that have no forward conditional beside them."""
    family = relatives(module, root)
    forwards = [node for node in family if not lineage(node).steps]
    return [node for node in family if not any(_decide_together(node, forward) for forward in forwards)]
