"""Rewrites one traced function."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from logging import INFO
from typing import Any

from absl import logging

from graphfix import _tf
from graphfix._engine import driver
from graphfix._engine.host import Host
from graphfix._engine.options import Options
from graphfix._engine.rules import Decline, Rule
from graphfix._ir.graph import Module
from graphfix._ir.live import read_concrete_function
from graphfix._log.progress import announced, announced_once
from graphfix._log.remarks import Log, Remark
from graphfix._log.report import Report
from graphfix._tf import private
from graphfix._tracing.bare import BareFunction
from graphfix._tracing.lower import rebuild
from graphfix._tracing.on_demand import Variants, on_demand, variants_of
from graphfix._tracing.shims import Shim, session_of

REMARKS = "_graphfix_remarks"  # the attribute under which a function or a model keeps its log


@dataclass(frozen=True)
class Pipeline:
    """Everything that decides how a function is traced and rewritten."""

    rules: Sequence[Rule]
    shims: Sequence[Shim]
    options: Options
    raising: Callable[..., Any] | None = None  # for on_nonfinite="raise": a context around each eager call
    explanation: Callable[..., str] = lambda *_: ""  # tells where the NaN of a dropped step came from
    outermost_only: bool = False  # its functions call each other with no tape between, so one rewrite serves them all
    is_implicit: bool = False  # nobody asked for this function by name, so in an optimized caller it is a plain one
    shared_log: Log | None = None  # gets the remarks of all such functions


@driver.without_collections()
def rewrite(function: Any, pipeline: Pipeline, noted: Sequence[Remark] = (), log: list[Remark] | None = None) -> Any:
    """The rewritten ConcreteFunction, which is `function` itself if no rule changed it.

    Remarks go to `log`. Without one, this is a trace that the user will not call, so it is quiet and keeps no state.
    """
    is_hosted = log is not None and not _tf.save_context.in_save_context()
    host = Host() if is_hosted else None
    module, found = _run_rules(function, pipeline, host)
    try:
        if host is not None and host.wrapper is not None:
            host.wrapper.finish(module)
    except Decline as decline:
        host = Host(obstacle=(decline.outcome.message, decline.outcome.advice))
        module, found = _run_rules(function, pipeline, host)
    remarks = [*noted, *found]
    logs = [remarks]
    for each in (log, pipeline.shared_log) if log is not None else ():
        if each is not None:
            logs.append(each)
        if isinstance(each, Log):
            each.is_traced = True
    if not _is_changed(module):
        rewritten = function
    elif host is None:
        rewritten = rebuild(function, module)
    elif host.wrapper is not None or host.relied_on:
        bare = BareFunction(private.inference_function(function), module)
        wrapped = host.wrapper.wrap(bare) if host.wrapper else None
        call = announced_once(f"on the first run of {function.graph.name}", wrapped or bare.call_preflattened)
        plain = functools.partial(_for_any_caller, function, pipeline, logs)
        forms = Variants(function, plain, bare, call, wrapped.accepts if wrapped else None)
        if wrapped is not None and log is not None:
            again = functools.partial(_rewrite_again, function, pipeline, noted, log, found)
            forms.renewed = lambda: again() if wrapped.is_outdated else None
        rewritten = on_demand(function, forms)
    else:
        rewritten = on_demand(function, Variants.of_module(function, module))
    if host is not None and (variants := variants_of(rewritten)) is not None:
        variants.before_first_call = host.before_first_call

    setattr(rewritten, REMARKS, remarks)
    _note(remarks, logs)
    is_heard = logging.get_absl_logger().isEnabledFor(INFO)
    if log is not None and is_heard and any(remark.outcome == "repaired" for remark in remarks):
        summary = Report(remarks)._summary()
        logging.info("graphfix: %s: %s. Print graphfix.report(...) for the log.", function.graph.name, summary)
    return rewritten


def _rewrite_again(
    function: Any, pipeline: Pipeline, noted: Sequence[Remark], log: list[Remark], old: list[Remark]
) -> Any:
    log[:] = [remark for remark in log if remark.table is None or remark not in old]
    return rewrite(copy.copy(function), pipeline, noted, log)


def rewrite_when_needed(function: Any, pipeline: Pipeline, log: list[Remark]) -> Any:
    """For a trace that made variables. It is followed by one that finds them, and is itself seldom run."""
    rewritten = on_demand(
        function, Variants(function, functools.partial(_for_any_caller, function, pipeline, [log], False))
    )
    setattr(rewritten, REMARKS, [])
    return rewritten


def _run_rules(function: Any, pipeline: Pipeline, host: Host | None) -> tuple[Module, list[Remark]]:
    module = read_concrete_function(function)
    options = replace(pipeline.options, traced_with_shims=session_of(function.graph) is not None, host=host)
    if _tf.control_flow_util.GraphOrParentsInXlaContext(function.graph):  # it is called from a compiled function
        options = replace(options, target="xla")
    with announced(f"rewriting the graph of {function.graph.name}, which it does once for each trace"):
        return module, driver.run(module, pipeline.rules, options)


@driver.without_collections()
def _for_any_caller(
    function: Any, pipeline: Pipeline, logs: Sequence[list[Remark]], explains: bool = True
) -> tuple[Any, Callable[[], None]]:
    """The function rewritten with none of graphfix's state, and a way to log what that gives up."""
    module, remarks = _run_rules(function, pipeline, None)
    _note([remark for remark in remarks if remark.skips], logs)  # dropped steps are counted for each graph
    declined = [remark for remark in remarks if explains and remark.outcome == "declined"]
    return rebuild(function, module) if _is_changed(module) else function, functools.partial(_note, declined, logs)


def _is_changed(module: Module) -> bool:
    return any(graph.changed for graph in module.graphs())


def _note(remarks: Sequence[Remark], logs: Sequence[list[Remark]]) -> None:
    for log in logs:
        known = set(log)
        log.extend(remark for remark in dict.fromkeys(remarks) if remark not in known)
