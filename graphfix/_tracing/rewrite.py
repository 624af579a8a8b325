"""Rewrites one traced function."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from absl import logging

from graphfix import _driver, _tf
from graphfix._ir.live import read_concrete_function
from graphfix._options import Options
from graphfix._report import Remark, Report
from graphfix._rules import Rule
from graphfix._tracing.lower import rebuild
from graphfix._tracing.shims import Shim


@dataclass(frozen=True)
class Recipe:
    """Everything that decides how a function is traced and rewritten."""

    rules: Sequence[Rule]
    shims: Sequence[Shim]
    options: Options


def rewrite(function: Any, recipe: Recipe, noted: Sequence[Remark] = ()) -> tuple[Any, list[Remark]]:
    """The rewritten ConcreteFunction, which is `function` itself if no rule changed it, and the log."""
    module = read_concrete_function(function)
    options = recipe.options
    if _tf.control_flow_util.GraphOrParentsInXlaContext(function.graph):  # it is called from a compiled function
        options = replace(options, target="xla")
    remarks = [*noted, *_driver.run(module, recipe.rules, options)]
    changed = any(graph.changed for graph in module.graphs())
    rewritten = rebuild(function, module) if changed else function
    if any(remark.outcome == "repaired" for remark in remarks):
        summary = Report(remarks)._summary()
        logging.info("graphfix: %s: %s. Print graphfix.report(...) for the log.", function.graph.name, summary)
    return rewritten, remarks
