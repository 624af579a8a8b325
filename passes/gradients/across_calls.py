"""Brings a formula that is spread over nested functions into one graph."""

from collections.abc import Sequence

from graphfix._analysis.base import Facts
from graphfix._analysis.provenance import Provenance
from graphfix._engine.rules import Context
from graphfix._ir.calls import bodies, is_compiled
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.ops import CALLS


def inline_across(value: Value, context: Context) -> bool:
    """Inline the calls that a value comes out of or goes into, and their gradients. Compiled calls are left whole."""
    facts, graph = context.facts, value.node.graph
    calls = list(facts.sites.of(graph)) if value.op == ARG and graph.name not in graph.module.exported else [value.node]
    provenance = facts[Provenance]
    inside = [node for call in calls for body in bodies(call) for node in body.nodes.values()]
    backward = dict.fromkeys(step.node.graph for node in inside for step in provenance.steps(node))
    own = {node.graph for node in inside}
    gradients = [site for function in backward if function not in own for site in facts.sites.of(function)]
    calls = list(dict.fromkeys(calls + gradients))
    return all(can_inline(facts, call) for call in calls) and inline_all(calls, context)


def can_inline(facts: Facts, call: Node) -> bool:
    if call.op not in CALLS or not bodies(call) or facts[Provenance].in_custom_gradient(call):
        return False
    if is_compiled(call) and not facts.sites.under_xla(call.graph):
        return False
    # A custom gradient that was read from a file finds its tensors by the name of their function.
    return not any("_gradient_op_type" in node.attrs and node.origin is None for node in bodies(call)[0].nodes.values())


def inline_all(calls: Sequence[Node], context: Context) -> bool:
    for call in calls:
        context.edit.inline_call(call)
    context.edit.sweep()
    return bool(calls)
