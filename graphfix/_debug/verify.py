"""Compares a rewritten step with its plain dense meaning."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from graphfix._analysis.base import Facts
from graphfix._analysis.provenance import Provenance
from graphfix._debug.call import Call
from graphfix._debug.conditional_gradients import GradientCheck
from graphfix._debug.differences import Arrays, at, gaps, is_inexact
from graphfix._debug.findings import FIND_THE_RULE, Findings
from graphfix._debug.float64 import check_repairs
from graphfix._debug.from_stock import distance_from_stock
from graphfix._debug.numpy_meaning import ConditionalCheck, ConditionalWatch
from graphfix._debug.state import State, same_noise
from graphfix._engine.rules import Context, Outcome, Promise, Restructured, Rule, rule
from graphfix._ir.calls import must_compile
from graphfix._ir.graph import SINK, Module, Node
from graphfix._ir.ops import CALLS
from graphfix._log.remarks import Remark, counted
from graphfix._log.report import Report
from graphfix._pipeline import make_pipeline
from graphfix._sparse_options import SparseOptions
from graphfix._tracing.rewrite import REMARKS, Pipeline
from graphfix.passes.nonfinite.runtime import GUARD

_MOST_LINES = 10  # of each list in the text


def verify(step: Any, *args: Any, **kwargs: Any) -> Report:
    """Run the rewritten step and its plain dense meaning from the same state, and leave the state as it was.

    The report lists the largest difference in each result and variable, and warns of each that is beyond rounding.
    Conditionals are also checked against NumPy, and repaired formulas and gradients against float64. What cannot be
    checked is listed as unchecked. A step that is not optimized is checked as `graphfix.optimize` would rewrite it.

    Args:
      step: A `tf.function`, optimized or not, a Python function or a Keras model.
      *args: The step's arguments. For a model: whatever `fit` takes, of which the first batch is used.
    """
    (call,) = Call.over(step, args, kwargs, most=1)
    if not call.can_retrace:
        raise TypeError("verify traces the step again for its plain meaning, so it needs the tf.function itself.")
    pipeline = call.pipeline or make_pipeline()
    plain = _meaning(call, pipeline)
    if any(remark.rule == same_noise.name for remark in getattr(plain.concrete, REMARKS)):
        call = call.under(replace(pipeline, rules=(same_noise, *pipeline.rules)))
    elif call.pipeline is None:
        call = call.under(pipeline)
    state = State(plain)
    got, skipped = state.after(call)
    if skipped:
        headline = "on_nonfinite dropped this batch, so every variable should be as it was"
        return _compare(got, state.before, state, headline, pipeline, [])

    def dense(*rules: Rule) -> Arrays:
        try:
            return state.after(_meaning(call, pipeline, *rules) if rules else plain)[0]
        except tf.errors.InvalidArgumentError:  # XLA may lack a kernel that a rule did away with
            return state.after(_meaning(call, pipeline, *rules, _uncompiled))[0]

    want, headline = dense(), "the largest differences from the plain dense step"
    findings = _check_conditionals(call, pipeline, state)
    repairs = [rule for rule in pipeline.rules if rule.promise is Promise.KEEPS_FINITE_VALUES]
    logged = {remark.rule for remark in getattr(call.concrete, REMARKS, ()) if remark.outcome == "repaired"}
    if repairs and state.differ(got, want) and state.differ(repaired := dense(*repairs), want):
        found, is_judged = _check_repairs(call, pipeline, repairs)
        findings.append(found)
        want = repaired if is_judged else {name: _mended(x, repaired.get(name, x)) for name, x in want.items()}
        headline = "the largest differences from the dense step with its NaN repairs"
    elif idle := sorted(logged & {rule.name for rule in repairs}):
        findings.append(Findings(unchecked=[f"{', '.join(idle)}: this batch meets no point that needs the repair"]))
    return _compare(got, want, state, headline, pipeline, findings, distance_from_stock(call, pipeline, state, got))


def _meaning(call: Call, pipeline: Pipeline, *more: Rule, on_nonfinite: str = "allow") -> Call:
    """The shims write the plain meaning down. It needs only the rules without which the graph would not run."""
    rules = (same_noise, *(rule for rule in pipeline.rules if rule.promise is Promise.WAS_AN_ERROR), *more)
    return call.undeferred(replace(pipeline, rules=rules), on_nonfinite=on_nonfinite)


def _check_conditionals(call: Call, pipeline: Pipeline, state: State) -> list[Findings]:
    remarks = [
        r for r in getattr(state.plain.concrete, REMARKS) if r.outcome == "repaired" and r.rule.startswith("select")
    ]
    if not remarks:
        return []

    def error_in(check: ConditionalWatch, doing: str) -> str:
        try:
            state.after(_meaning(call, replace(pipeline, shims=(*pipeline.shims, *check.shims())), _uncompiled))
        except Exception as error:  # such as a lookup that is out of range for the elements that take another branch
            logging.vlog(1, "graphfix: could not check the conditionals", exc_info=True)
            return f"the branches cannot be {doing} on every element ({type(error).__name__})"
        return ""

    values, lines = ConditionalCheck(), {(r.file, r.line) if r.file and r.line else None for r in remarks}
    found = [values.findings(lines, error_in(values, "run"))]
    if values.agreed and _differentiates(state.plain.module):
        gradients = GradientCheck(values.agreed)
        found.append(gradients.findings(error_in(gradients, "differentiated")))
    return found


def _differentiates(module: Module) -> bool:
    is_backward = Facts(module)[Provenance].is_backward
    return any(is_backward(node) for graph in module.graphs() for node in graph.nodes.values())


def _check_repairs(call: Call, pipeline: Pipeline, repairs: list[Rule]) -> tuple[Findings, bool]:
    """The findings, and whether float64 could be asked. With "skip" but no guard, the gradients keep their marks."""
    pipeline = replace(pipeline, options=replace(pipeline.options, disable=pipeline.options.disable - {GUARD}))
    try:
        return check_repairs(*(_meaning(call, pipeline, *rules, on_nonfinite="skip") for rules in (repairs, ()))), True
    except Exception as error:  # such as an op without a float64 kernel
        logging.vlog(1, "graphfix: could not run the step in float64", exc_info=True)
        reason = f"the step cannot be run op by op in float64 ({type(error).__name__})"
        return Findings(unchecked=[f"the repairs of formulas and gradients: {reason}"]), False


def _mended(plain: np.ndarray, repaired: np.ndarray) -> np.ndarray:
    comparable = is_inexact(plain) and plain.shape == repaired.shape
    return np.where(np.isfinite(plain), plain, repaired) if comparable else plain


@rule("uncompiled", on=CALLS | {SINK}, promise=Promise.SAME_VALUES)
def _uncompiled(node: Node, context: Context) -> Outcome | None:
    """Run with ordinary kernels what was to be compiled."""
    graph = node.graph
    if node.attr("_XlaMustCompile"):
        graph.set_attr(node, "_XlaMustCompile", None)
    elif node.op == SINK and must_compile(graph):
        graph.assign(graph, "proto", copy.deepcopy(graph.proto))
        del graph.proto.attr["_XlaMustCompile"]
    else:
        return None
    return Restructured()


def _compare(
    got: Arrays, want: Arrays, state: State, headline: str, pipeline: Pipeline, checks: list[Findings], note: str = ""
) -> Report:
    differences, remarks, advice = {}, [], FIND_THE_RULE
    if pipeline.options.of(SparseOptions).is_lazy:
        advice = f'sparse="lazy" leaves idle rows standing, so tables and slots do differ. For anything else: {advice}'
    for name, wanted in want.items():
        apart, before = gaps(got[name], wanted) if name in got else np.asarray(np.inf), state.before.get(name)
        most = float(apart.max(initial=0))
        if most or before is None or name in state.written or gaps(wanted, before).any():
            differences[name] = most
        if most and state.differ(got, {name: wanted}):
            message = f"{name} differs from the plain dense step by {most:.3g}"
            if name in got and got[name].shape == wanted.shape:
                index, place = at(int(np.argmax(apart)), apart.shape)
                message += f": {place}it is {got[name][index]}, not {wanted[index]}"
            remarks.append(Remark("verify", "warning", f"{message}.", advice))
    wrong, unchecked = [r for found in checks for r in found.wrong], [x for found in checks for x in found.unchecked]
    verdict = f"{len(remarks)} of {len(differences)} differ" if remarks else f"all {len(differences)} agree"
    if spoilt := [name for name in _not_finite(got, state) if name in want]:
        verdict = f"{len(spoilt)} of {len({*differences, *spoilt})} hold a NaN or an infinity" + (
            f"; {verdict}" if remarks else ""
        )
        message = f"The step is not finite on this batch: {spoilt[0]} holds a NaN or an infinity, which proves nothing."
        remarks.insert(
            0, Remark("verify", "warning", message, "graphfix.explain(step, ...) finds where it comes from.")
        )
    verdict += f"; {counted(len(wrong), 'repair')} failed an independent check" if wrong else ""
    verdict += f"; {counted(len(unchecked), 'item')} unchecked" if unchecked else ""
    ranked = sorted(differences.items(), key=lambda item: -item[1])
    lines = [f"of the results and variables, {verdict}", f"  {headline}:"]
    lines += _first([f"{most:<9.3g} {name}" for name, most in ranked])
    for title, items in (("confirmed", [x for found in checks for x in found.confirmed]), ("unchecked", unchecked)):
        lines += [f"  {title}:", *_first(items)] if items else []
    lines += [f"  {note}"] if note else []
    report = Report([*wrong, *remarks], "\n".join(lines), differences)
    report.unchecked = unchecked
    return report


def _not_finite(got: Arrays, state: State) -> list[str]:
    """The results and variables that hold a NaN or an infinity, where they did not before the step."""

    def spoilt(name: str) -> bool:
        before = state.before.get(name)
        was_finite = np.isfinite(before) if before is not None and before.shape == got[name].shape else True
        # An infinite result may well be meant, as a masked logit is.
        bad = ~np.isfinite(got[name]) if before is not None or not got[name].ndim else np.isnan(got[name])
        return bool((bad & was_finite).any())

    return [name for name, array in got.items() if is_inexact(array) and spoilt(name)]


def _first(items: list[str]) -> list[str]:
    rest = [f"and {len(items) - _MOST_LINES:,} more"] if items[_MOST_LINES:] else []
    return [f"    {item}" for item in (*items[:_MOST_LINES], *rest)]
