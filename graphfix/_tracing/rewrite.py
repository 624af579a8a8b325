"""Rewrites one traced function."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from absl import logging

from graphfix import _driver, _tf
from graphfix._deferred.twin import Twin, attach
from graphfix._ir.live import read_concrete_function
from graphfix._options import Options
from graphfix._report import Remark, Report
from graphfix._rules import Rule
from graphfix._tracing.lower import rebuild
from graphfix._tracing.shims import Shim, session_of

REMARKS = "_graphfix_remarks"  # the attribute under which a function or a model keeps its log


@dataclass(frozen=True)
class Recipe:
    """Everything that decides how a function is traced and rewritten."""

    rules: Sequence[Rule]
    shims: Sequence[Shim]
    options: Options
    story: Callable[..., str] = lambda *_: ""  # tells where the NaN of a dropped step came from


def rewrite(function: Any, recipe: Recipe, noted: Sequence[Remark] = (), log: list[Remark] | None = None) -> Any:
    """The rewritten ConcreteFunction, which is `function` itself if no rule changed it.

    Remarks go to `log`. Without one, this is a trace that the user will not call, so it is quiet and defers nothing.
    """
    module = read_concrete_function(function)
    options = replace(recipe.options, traced_with_shims=session_of(function.graph) is not None)
    if _tf.control_flow_util.GraphOrParentsInXlaContext(function.graph):  # it is called from a compiled function
        options = replace(options, target="xla")
    remarks = [*noted, *_driver.run(module, recipe.rules, options)]
    rewritten = rebuild(function, module) if any(graph.changed for graph in module.graphs()) else function
    logs = [remarks] if log is None else [remarks, log]

    if module.could_defer and log is not None and not _tf.save_context.in_save_context():
        module.deferrals = []
        again = _driver.run(module, recipe.rules, options)
        undeferred = [remark for remark in remarks if remark.outcome == "declined" and remark not in again]
        remarks[:] = [remark for remark in remarks if remark not in undeferred] + again
        if module.deferrals:
            twin = Twin(rebuild(function, module), module.deferrals, functools.partial(_note, undeferred, logs))
            rewritten = copy.copy(rewritten)
            attach(rewritten, twin)

    setattr(rewritten, REMARKS, remarks)
    _note(remarks, logs)
    if log is not None and any(remark.outcome == "repaired" for remark in remarks):
        summary = Report(remarks)._summary()
        logging.info("graphfix: %s: %s. Print graphfix.report(...) for the log.", function.graph.name, summary)
    return rewritten


def _note(remarks: Sequence[Remark], logs: Sequence[list[Remark]]) -> None:
    for log in logs:
        known = set(log)
        log.extend(remark for remark in dict.fromkeys(remarks) if remark not in known)
