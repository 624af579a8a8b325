"""Rewrites one traced function."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from absl import logging

from graphfix import _tf
from graphfix._engine import driver
from graphfix._engine.options import Options
from graphfix._engine.rules import Rule, Stage
from graphfix._ir.graph import Module
from graphfix._ir.live import read_concrete_function
from graphfix._log.report import Remark, Report
from graphfix._runtime.twin import Twin, attach
from graphfix._tracing.bare import BareFunction
from graphfix._tracing.lower import rebuild
from graphfix._tracing.shims import Shim, session_of

REMARKS = "_graphfix_remarks"  # the attribute under which a function or a model keeps its log


@dataclass(frozen=True)
class Recipe:
    """Everything that decides how a function is traced and rewritten."""

    rules: Sequence[Rule]
    shims: Sequence[Shim]
    options: Options
    raising: Callable[..., Any] | None = None  # for on_nonfinite="raise": a context around each eager call
    story: Callable[..., str] = lambda *_: ""  # tells where the NaN of a dropped step came from


@driver.without_collections()
def rewrite(function: Any, recipe: Recipe, noted: Sequence[Remark] = (), log: list[Remark] | None = None) -> Any:
    """The rewritten ConcreteFunction, which is `function` itself if no rule changed it.

    Remarks go to `log`. Without one, this is a trace that the user will not call, so it is quiet and defers nothing.
    """
    module = read_concrete_function(function)
    options = replace(recipe.options, traced_with_shims=session_of(function.graph) is not None)
    if _tf.control_flow_util.GraphOrParentsInXlaContext(function.graph):  # it is called from a compiled function
        options = replace(options, target="xla")

    def run(*stages: Stage) -> list[Remark]:
        return driver.run(module, [rule for rule in recipe.rules if rule.stage in stages], options)

    remarks = [*noted, *run(Stage.MEANING)]
    logs = [remarks] if log is None else [remarks, log]
    needs_rebuilding = _is_changed(module)
    faster = run(Stage.SPEED)
    fitted = run(Stage.TARGET)
    needs_rebuilding |= any(remark.outcome == "repaired" for remark in fitted)

    if module.could_defer and log is not None and not _tf.save_context.in_save_context():
        # The graph that defers nothing has a dense update anyway, so it is not rebuilt for speed alone.
        plain = rebuild(function, module) if needs_rebuilding else function
        module.deferrals = []
        again = run(Stage.SPEED, Stage.TARGET)
        undeferred = [remark for remark in faster if remark.outcome == "declined" and remark not in again]
        remarks += [remark for remark in (*faster, *fitted, *again) if remark not in undeferred]
        if module.deferrals:
            rewritten, on_nested_call = copy.copy(plain), functools.partial(_note, undeferred, logs)
            attach(rewritten, Twin(BareFunction(plain, module), module.deferrals, on_nested_call))
        else:
            rewritten = rebuild(function, module) if _is_changed(module) else plain
    else:
        remarks += [*faster, *fitted]
        rewritten = rebuild(function, module) if _is_changed(module) else function

    setattr(rewritten, REMARKS, remarks)
    _note(remarks, logs)
    if log is not None and any(remark.outcome == "repaired" for remark in remarks):
        summary = Report(remarks)._summary()
        logging.info("graphfix: %s: %s. Print graphfix.report(...) for the log.", function.graph.name, summary)
    return rewritten


def _is_changed(module: Module) -> bool:
    return any(graph.changed for graph in module.graphs())


def _note(remarks: Sequence[Remark], logs: Sequence[list[Remark]]) -> None:
    for log in logs:
        known = set(log)
        log.extend(remark for remark in dict.fromkeys(remarks) if remark not in known)
