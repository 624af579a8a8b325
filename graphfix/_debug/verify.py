"""Compares a rewritten step with its plain dense meaning."""

import contextlib
import copy
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from absl import logging

from graphfix import _tf
from graphfix._analysis.base import Facts
from graphfix._analysis.provenance import Provenance
from graphfix._debug.call import Call, Input, named_results
from graphfix._debug.conditional_gradients import GradientCheck
from graphfix._debug.differences import Arrays, at, beyond_rounding, gaps, is_inexact
from graphfix._debug.findings import FIND_THE_RULE, Findings
from graphfix._debug.float64 import check_repairs
from graphfix._debug.numpy_meaning import ConditionalCheck, ConditionalWatch
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Rule, rule
from graphfix._ir.calls import must_compile
from graphfix._ir.graph import SINK, Module, Node
from graphfix._ir.ops import CALLS, is_pure
from graphfix._ir.state import written_variables
from graphfix._log.remarks import Remark, counted
from graphfix._log.report import Report
from graphfix._recipe import make_recipe
from graphfix._tracing.rewrite import REMARKS, Recipe
from graphfix.passes.nonfinite.runtime import GUARD, Skips

_MOST_LINES = 10  # of each list in the text

_STATELESS: dict[str, Callable[..., tf.Tensor]] = {
    "RandomUniform": lambda seed, dtype, shape: tf.random.stateless_uniform(shape, seed, dtype=dtype),
    "RandomUniformInt": lambda seed, dtype, shape, *ends: tf.random.stateless_uniform(shape, seed, *ends, dtype),
    "RandomStandardNormal": lambda seed, dtype, shape: tf.random.stateless_normal(shape, seed, dtype=dtype),
    "TruncatedNormal": lambda seed, dtype, shape: tf.random.stateless_truncated_normal(shape, seed, dtype=dtype),
    "Multinomial": lambda seed, dtype, logits, count: tf.random.stateless_categorical(logits, count, seed, dtype),
}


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
    recipe = call.recipe or make_recipe()
    plain = _meaning(call, recipe)
    if any(remark.rule == _same_noise.name for remark in getattr(plain.concrete, REMARKS)):
        call = call.under(replace(recipe, rules=(_same_noise, *recipe.rules)))
    elif call.recipe is None:
        call = call.under(recipe)
    state = _State(plain)
    got, skipped = state.after(call)
    if skipped:
        headline = "on_nonfinite dropped this batch, so every variable should be as it was"
        return _compare(got, state.before, state, headline, recipe, [])

    def dense(*rules: Rule) -> Arrays:
        try:
            return state.after(_meaning(call, recipe, *rules) if rules else plain)[0]
        except tf.errors.InvalidArgumentError:  # XLA may lack a kernel that a rule did away with
            return state.after(_meaning(call, recipe, *rules, _uncompiled))[0]

    want, headline = dense(), "the largest differences from the plain dense step"
    findings = _check_conditionals(call, recipe, state)
    repairs = [rule for rule in recipe.rules if rule.promise is Promise.KEEPS_FINITE_VALUES]
    logged = {remark.rule for remark in getattr(call.concrete, REMARKS, ()) if remark.outcome == "repaired"}
    if repairs and state.differ(got, want) and state.differ(repaired := dense(*repairs), want):
        found, is_judged = _check_repairs(call, recipe, repairs)
        findings.append(found)
        want = repaired if is_judged else {name: _mended(x, repaired.get(name, x)) for name, x in want.items()}
        headline = "the largest differences from the dense step with its NaN repairs"
    elif idle := sorted(logged & {rule.name for rule in repairs}):
        findings.append(Findings(unchecked=[f"{', '.join(idle)}: this batch meets no point that needs the repair"]))
    return _compare(got, want, state, headline, recipe, findings)


def _meaning(call: Call, recipe: Recipe, *more: Rule, on_nonfinite: str = "allow") -> Call:
    """The shims write the plain meaning down. It needs only the rules without which the graph would not run."""
    rules = (_same_noise, *(rule for rule in recipe.rules if rule.promise is Promise.WAS_AN_ERROR), *more)
    return call.under(replace(recipe, rules=rules), on_nonfinite=on_nonfinite, sparse="immediate", one_recipe=True)


def _check_conditionals(call: Call, recipe: Recipe, state: "_State") -> list[Findings]:
    remarks = [
        r for r in getattr(state.plain.concrete, REMARKS) if r.outcome == "repaired" and r.rule.startswith("select")
    ]
    if not remarks:
        return []

    def error_in(check: ConditionalWatch, doing: str) -> str:
        try:
            state.after(_meaning(call, replace(recipe, shims=(*recipe.shims, *check.shims())), _uncompiled))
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


def _check_repairs(call: Call, recipe: Recipe, repairs: list[Rule]) -> tuple[Findings, bool]:
    """The findings, and whether float64 could be asked. With "skip" but no guard, the gradients keep their marks."""
    recipe = replace(recipe, options=replace(recipe.options, disable=recipe.options.disable - {GUARD}))
    try:
        return check_repairs(*(_meaning(call, recipe, *rules, on_nonfinite="skip") for rules in (repairs, ()))), True
    except Exception as error:  # such as an op without a float64 kernel
        logging.vlog(1, "graphfix: could not run the step in float64", exc_info=True)
        reason = f"the step cannot be run op by op in float64 ({type(error).__name__})"
        return Findings(unchecked=[f"the repairs of formulas and gradients: {reason}"]), False


def _mended(plain: np.ndarray, repaired: np.ndarray) -> np.ndarray:
    comparable = is_inexact(plain) and plain.shape == repaired.shape
    return np.where(np.isfinite(plain), plain, repaired) if comparable else plain


@rule("same-noise", on=None, promise=Promise.CHANGES_TRAINING)
def _same_noise(node: Node, context: Context) -> Outcome | None:
    """Seed each random op by its name, so that two traces draw the same numbers."""
    seed = zlib.crc32(node.name.encode())
    if "seed2" not in node.attrs or is_pure(node) or (node.attr("seed"), node.attr("seed2") > 0) == (-1, True):
        return None
    if draw := _STATELESS.get(node.op):  # XLA ignores the seed of a stateful op
        noise = context.edit.emit(draw, [1, seed], node.output.dtype, *node.inputs)
        context.edit.replace(node.output, noise)
        context.edit.remove(node)
    else:
        node.graph.set_attr(node, "seed", _tf.AttrValue(i=-1))
        node.graph.set_attr(node, "seed2", _tf.AttrValue(i=seed + 1))
    return Repaired("Seeded.")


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
    return Repaired("")


class _State:
    """The variables of a step, as they were before it."""

    def __init__(self, plain: Call) -> None:
        self.plain = plain
        self.variables: dict[str, Input] = {}
        for item in plain.inputs:
            if item.dtype is not None:
                names = (f"variable {item.name}" + f" ({n})" * (n > 1) for n in range(1, len(self.variables) + 2))
                self.variables[next(name for name in names if name not in self.variables)] = item
        handles = {handle for node in plain.module.main.nodes.values() for handle in written_variables(node)}
        self.written = {name for name, item in self.variables.items() if item.value in handles}
        self.before = self._read()

    def _read(self) -> Arrays:
        return {name: np.asarray(item.read()) for name, item in self.variables.items()}

    def differ(self, got: Arrays, want: Arrays) -> bool:
        return any(
            name not in got or beyond_rounding(got[name], x, self.before.get(name)).any() for name, x in want.items()
        )

    def after(self, call: Call) -> tuple[Arrays, bool]:
        """The results and variables after one call, and whether the call was dropped."""
        counts = [r.skips for r in getattr(call.concrete, REMARKS, ()) if isinstance(r.skips, Skips)]
        before = sum(count() for count in counts)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.plain.restoring())
            for count in counts:
                stack.enter_context(count.uncounted())
            try:
                results = call.run()
            except FloatingPointError:
                results = None
                if sum(count() for count in counts) == before:
                    raise
            return dict(_arrays(results)) | self._read(), sum(count() for count in counts) > before


def _arrays(results: Any) -> Iterator[tuple[str, np.ndarray]]:
    for name, item in named_results(results):
        if isinstance(item, tf.IndexedSlices | tf.Variable):
            item = tf.convert_to_tensor(item)
        parts = [part for part in tf.nest.flatten(item, expand_composites=True) if isinstance(part, tf.Tensor)]
        for index, part in enumerate(parts):
            if part.dtype not in (tf.resource, tf.variant):
                yield name + f" part {index}" * (len(parts) > 1), np.asarray(part)


def _compare(got: Arrays, want: Arrays, state: _State, headline: str, recipe: Recipe, checks: list[Findings]) -> Report:
    differences, remarks, advice = {}, [], FIND_THE_RULE
    if recipe.options.sparse == "lazy":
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
    verdict += f"; {counted(len(wrong), 'repair')} failed an independent check" if wrong else ""
    verdict += f"; {counted(len(unchecked), 'item')} unchecked" if unchecked else ""
    ranked = sorted(differences.items(), key=lambda item: -item[1])
    lines = [f"of the results and variables, {verdict}", f"  {headline}:"]
    lines += _first([f"{most:<9.3g} {name}" for name, most in ranked])
    for title, items in (("confirmed", [x for found in checks for x in found.confirmed]), ("unchecked", unchecked)):
        lines += [f"  {title}:", *_first(items)] if items else []
    report = Report([*wrong, *remarks], "\n".join(lines), differences)
    report.unchecked = unchecked
    return report


def _first(items: list[str]) -> list[str]:
    rest = [f"and {len(items) - _MOST_LINES:,} more"] if items[_MOST_LINES:] else []
    return [f"    {item}" for item in (*items[:_MOST_LINES], *rest)]
