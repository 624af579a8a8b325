"""Rewrites one traced function."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from absl import logging

from graphfix import _tf
from graphfix._engine import driver
from graphfix._engine.options import Options
from graphfix._engine.rules import Decline, Rule
from graphfix._ir.graph import Module
from graphfix._ir.live import read_concrete_function
from graphfix._log.progress import announced, announced_once
from graphfix._log.remarks import Remark
from graphfix._log.report import Report
from graphfix._runtime.calls import Host, WatchedCall
from graphfix._tracing.bare import BareFunction
from graphfix._tracing.lower import rebuild
from graphfix._tracing.on_demand import Forms, on_demand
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
    outermost_only: bool = False  # its functions call each other with no tape between, so one rewrite serves them all


@driver.without_collections()
def rewrite(
    function: Any,
    recipe: Recipe,
    noted: Sequence[Remark] = (),
    log: list[Remark] | None = None,
    batch_sizes: dict[int, int] | None = None,
) -> Any:
    """The rewritten ConcreteFunction, which is `function` itself if no rule changed it.

    Remarks go to `log`. Without one, this is a trace that the user will not call, so it is quiet and defers nothing.
    """
    host = (
        None if log is None or _tf.save_context.in_save_context() else Host({} if batch_sizes is None else batch_sizes)
    )
    module, found = _run_rules(function, recipe, host)
    try:
        if host is not None and host.finish is not None:
            host.finish(module, host.watches)
    except Decline as decline:
        host = Host({}, obstacle=(decline.outcome.message, decline.outcome.advice))
        module, found = _run_rules(function, recipe, host)
    remarks = [*noted, *found]
    logs = [remarks] if log is None else [remarks, log]
    if not _is_changed(module):
        rewritten = function
    elif host is None:
        rewritten = rebuild(function, module)
    elif host.watches or host.relied_on:
        bare = BareFunction(function, module)
        watched = WatchedCall(bare, host.watches) if host.watches else None
        call = watched or bare.call_preflattened
        call = announced_once(f"on the first run of {function.graph.name}, in which its updates are compiled", call)
        plain = functools.partial(_for_any_caller, function, recipe, logs)
        rewritten = on_demand(function, Forms(function, plain, bare, call, watched.accepts if watched else None))
    else:
        rewritten = on_demand(function, Forms.of_module(function, module))

    setattr(rewritten, REMARKS, remarks)
    _note(remarks, logs)
    if log is not None and any(remark.outcome == "repaired" for remark in remarks):
        summary = Report(remarks)._summary()
        logging.info("graphfix: %s: %s. Print graphfix.report(...) for the log.", function.graph.name, summary)
    return rewritten


def rewrite_when_needed(function: Any, recipe: Recipe, log: list[Remark]) -> Any:
    """For a trace that made variables. It is followed by one that finds them, and is itself seldom run."""
    rewritten = on_demand(function, Forms(function, functools.partial(_for_any_caller, function, recipe, [log], False)))
    setattr(rewritten, REMARKS, [])
    return rewritten


def _run_rules(function: Any, recipe: Recipe, host: Host | None) -> tuple[Module, list[Remark]]:
    module = read_concrete_function(function)
    options = replace(recipe.options, traced_with_shims=session_of(function.graph) is not None, host=host)
    if _tf.control_flow_util.GraphOrParentsInXlaContext(function.graph):  # it is called from a compiled function
        options = replace(options, target="xla")
    with announced(f"rewriting the graph of {function.graph.name}, which it does once for each trace"):
        return module, driver.run(module, recipe.rules, options)


@driver.without_collections()
def _for_any_caller(
    function: Any, recipe: Recipe, logs: Sequence[list[Remark]], explains: bool = True
) -> tuple[Any, Callable[[], None]]:
    """The function rewritten with none of graphfix's state, and a way to log what that gives up."""
    module, remarks = _run_rules(function, recipe, None)
    _note([remark for remark in remarks if remark.skips], logs)  # dropped steps are counted for each graph
    declined = [remark for remark in remarks if explains and remark.outcome == "declined"]
    return rebuild(function, module) if _is_changed(module) else function, functools.partial(_note, declined, logs)


def _is_changed(module: Module) -> bool:
    return any(graph.changed for graph in module.graphs())


def _note(remarks: Sequence[Remark], logs: Sequence[list[Remark]]) -> None:
    for log in logs:
        known = set(log)
        log.extend(remark for remark in dict.fromkeys(remarks) if remark not in known)
