"""Brings a formula that is spread over nested functions into one graph.

Inlining drops all facts, so a rule that needs one call inlined finds all that it will need, and inlines them at once.
"""

from collections.abc import Iterable, Iterator

from graphfix._analysis.base import Facts
from graphfix._analysis.provenance import Provenance
from graphfix._engine.rules import Context
from graphfix._ir.calls import bodies, is_compiled
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import CALLS


def nodes_of(facts: Facts, ops: frozenset[str]) -> Iterator[Node]:
    return (node for graph in facts.module.graphs() for node in graph.nodes.values() if node.op in ops)


def calls_across(facts: Facts, value: Value) -> list[Node]:
    """The calls that a value comes out of or goes into, and their gradients. None, unless all can be inlined."""
    graph, provenance = value.node.graph, facts[Provenance]
    calls = list(facts.sites.of(graph)) if value.op == ARG and graph.name not in graph.module.exported else [value.node]
    inside = [node for body in {body: None for call in calls for body in bodies(call)} for node in body.nodes.values()]
    backward = dict.fromkeys(step.node.graph for node in inside for step in provenance.steps(node))
    own = {node.graph for node in inside}
    calls += [site for function in backward if function not in own for site in facts.sites.of(function)]
    return calls if all(can_inline(facts, call) for call in calls) else []


def can_inline(facts: Facts, call: Node) -> bool:
    if call.op not in CALLS or not bodies(call) or facts[Provenance].in_custom_gradient(call):
        return False
    if is_compiled(call) and not facts.sites.compiles(call):
        return False
    return not has_stored_gradient(bodies(call)[0])


def has_stored_gradient(body: Graph) -> bool:
    """A custom gradient that was read from a file finds its tensors by the name of their function."""
    return any("_gradient_op_type" in node.attrs and node.origin is None for node in body.nodes.values())


def inline_across(crossings: Iterable[Value], context: Context) -> bool:
    values = dict.fromkeys(crossings)
    return inline_all([call for value in values for call in calls_across(context.facts, value)], context)


def inline_all(calls: list[Node], context: Context) -> bool:
    """Callees go first, so that their callers are copied with the work done."""
    if not calls:
        return False
    depths = {graph: depth for depth, graph in enumerate(context.facts.module.graphs())}
    for call in sorted(dict.fromkeys(calls), key=lambda call: -depths[call.graph]):
        context.edit.inline_call(call)
    context.edit.sweep()
    return True
