"""Warnings about asserts and py_funcs, which fail quietly or late."""

import re

from graphfix._analysis.effects import PY_FUNCS
from graphfix._engine.rules import Context, Outcome, Promise, Warned, rule
from graphfix._ir.graph import Node
from graphfix._ir.paths import downstream
from graphfix._source import called_by_user
from graphfix.passes.nonfinite.runtime import label_of

_ASSERTING = re.compile("assert|check_numerics|all_finite", re.IGNORECASE)


@rule("dead-assert", on=("Assert", "CheckNumerics", "CheckNumericsV2"), promise=Promise.ONLY_WARNS)
def dead_assert(node: Node, context: Context) -> Outcome | None:
    """Name each assert that will never run."""
    if label_of(node) or (node.trace and not _ASSERTING.search(called_by_user(node.trace))):
        return None  # a library's own check, which the user can do nothing about
    if context.facts.sites.compiles(node) or context.options.target == "xla":
        return Warned(
            f"This {node.op} will never run: XLA drops it.",
            'Return the condition and test it outside, or use on_nonfinite="raise" to catch NaNs.',
        )
    if not _runs(node, context):
        return Warned(
            f"This {node.op} will never run: no result depends on it.",
            "Put the ops that it protects under tf.control_dependencies on it.",
        )
    return None


def _runs(node: Node, context: Context) -> bool:
    """Whether a result or a kept side effect waits for the node, and for some call of its function."""
    graph = node.graph
    if graph is graph.module.main and not any(True for _ in graph.sink.predecessors()):
        return True  # a file that names no outputs may be asked for anything
    sites = context.facts.sites.of(graph)
    outermost = not sites or graph.name in graph.module.exported
    return graph.sink in downstream([node]) and (outermost or any(_runs(site, context) for site in sites))


@rule("py-func", on=PY_FUNCS, promise=Promise.ONLY_WARNS)
def py_func(node: Node, context: Context) -> Outcome | None:
    """Name each py_func, since it blocks XLA and export."""
    advice = "Write it in TensorFlow ops, or call it outside the step."
    if context.facts.sites.compiles(node):
        return Warned("XLA cannot compile a py_func, so this step will fail when it runs.", advice)
    if context.options.offline:
        return Warned("The Python code of this py_func was not exported, so the graph fails when it gets here.", advice)
    return Warned("This py_func keeps the step from being compiled by XLA, and from running once exported.", advice)
