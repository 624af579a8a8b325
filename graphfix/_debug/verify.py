"""Compares a rewritten step with its plain dense meaning."""

import contextlib
import copy
import zlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix._debug.call import Call, Input, named_results
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Rule, rule
from graphfix._ir.calls import must_compile
from graphfix._ir.graph import SINK, Node
from graphfix._ir.ops import CALLS, is_pure
from graphfix._ir.state import written_variables
from graphfix._log.report import Remark, Report
from graphfix._recipe import make_recipe
from graphfix._tracing.rewrite import REMARKS, Recipe
from graphfix.passes.nonfinite.runtime import Skips

Arrays = dict[str, np.ndarray]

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
    A step that is not optimized is checked as `graphfix.optimize` would rewrite it.
    """
    call = Call.of(step, args, kwargs)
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
        want = {name: state.was(name) for name in state.before}
        headline = "on_nonfinite dropped this batch, so every variable should be as it was"
    else:
        try:
            want, _ = state.after(plain)
        except tf.errors.InvalidArgumentError:  # XLA may lack a kernel that a rule did away with
            want, _ = state.after(_meaning(call, recipe, _uncompiled))
        headline = "the largest differences from the plain dense step"
        if any(_rescued(got[name], want[name]).any() for name in want.keys() & got.keys()):
            repairs = (rule for rule in recipe.rules if rule.promise is Promise.KEEPS_FINITE_VALUES)
            repaired, _ = state.after(_meaning(call, recipe, *repairs))
            want = {name: np.where(_rescued(got.get(name, x), x), repaired[name], x) for name, x in want.items()}
            headline += ";\n  where that is not finite, from the dense step with its NaN repairs"
    return _compare(got, want, state, headline, recipe)


def _meaning(call: Call, recipe: Recipe, *more: Rule) -> Call:
    """The shims write the plain meaning down. It needs only the rules without which the graph would not run."""
    rules = (_same_noise, *(rule for rule in recipe.rules if rule.promise is Promise.WAS_AN_ERROR), *more)
    return call.under(replace(recipe, rules=rules), on_nonfinite="allow", sparse="immediate", one_recipe=True)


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

    def _read(self) -> dict[str, tf.Tensor]:
        return {name: item.read() for name, item in self.variables.items()}

    def was(self, name: str) -> np.ndarray:
        return np.asarray(self.before[name])

    def after(self, call: Call) -> tuple[Arrays, bool]:
        """The results and variables after one call, and whether the call was dropped."""
        counts = [r.skips for r in getattr(call.concrete, REMARKS, ()) if isinstance(r.skips, Skips)]
        before = sum(count() for count in counts)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.plain.rewinding())
            stack.callback(self._restore)
            for count in counts:
                stack.enter_context(count.uncounted())
            try:
                results = call.run()
            except FloatingPointError:
                results = None
                if sum(count() for count in counts) == before:
                    raise
            arrays = dict(_arrays(results)) | {name: np.asarray(value) for name, value in self._read().items()}
            return arrays, sum(count() for count in counts) > before

    def _restore(self) -> None:
        for name, item in self.variables.items():
            item.write(self.before[name])


def _arrays(results: Any) -> Iterator[tuple[str, np.ndarray]]:
    for name, item in named_results(results):
        if isinstance(item, tf.IndexedSlices | tf.Variable):
            item = tf.convert_to_tensor(item)
        parts = [part for part in tf.nest.flatten(item, expand_composites=True) if isinstance(part, tf.Tensor)]
        for index, part in enumerate(parts):
            if part.dtype not in (tf.resource, tf.variant):
                yield name + f" part {index}" * (len(parts) > 1), np.asarray(part)


def _is_inexact(array: np.ndarray) -> bool:
    return array.dtype != object and not np.can_cast(array.dtype, np.int64) and array.dtype != np.uint64


def _rescued(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    comparable = _is_inexact(want) and got.shape == want.shape
    return np.isfinite(got) & ~np.isfinite(want) if comparable else np.asarray(False)


def _gaps(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """The difference in each element. It is infinite where only one side is a number, or the shapes differ."""
    if got.shape != want.shape:
        return np.asarray(np.inf)
    if want.dtype == object:
        return np.where(got == want, 0.0, np.inf)
    wide = np.result_type(want.dtype, np.float32) if want.dtype.kind in "fc" else np.float64
    with np.errstate(all="ignore"):
        gaps = np.nan_to_num(np.abs(got.astype(wide) - want.astype(wide)), nan=np.inf, posinf=np.inf)
        return np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0.0, gaps)


def _largest(array: np.ndarray) -> float:
    return float(np.max(np.abs(array), initial=0, where=np.isfinite(array)))


def _compare(got: Arrays, want: Arrays, state: _State, headline: str, recipe: Recipe) -> Report:
    differences, remarks = {}, []
    advice = "Find the rule at fault by passing names from graphfix.report(step) to disable=, and report it as a bug."
    if recipe.options.sparse == "lazy":
        advice = f'sparse="lazy" leaves idle rows standing, so tables and slots do differ. For anything else: {advice}'
    for name, wanted in want.items():
        gaps = _gaps(got[name], wanted) if name in got else np.asarray(np.inf)
        largest = float(gaps.max(initial=0))
        if largest or name not in state.before or name in state.written or _gaps(wanted, state.was(name)).any():
            differences[name] = largest
        if largest and (largest == np.inf or (gaps > _allowed(wanted, state.before.get(name))).any()):
            message = f"{name} differs from the plain dense step by {largest:.3g}"
            if name in got and got[name].shape == wanted.shape:
                index = tuple(int(i) for i in np.unravel_index(np.argmax(gaps), gaps.shape))
                message += f": {f'at {list(index)} ' if index else ''}it is {got[name][index]}, not {wanted[index]}"
            remarks.append(Remark("verify", "warning", f"{message}.", advice))
    verdict = f"{len(remarks)} of {len(differences)} differ" if remarks else f"all {len(differences)} agree"
    table = [f"  {largest:<9.3g} {name}" for name, largest in differences.items()]
    return Report(
        remarks, "\n".join([f"of the results and variables, {verdict}", f"  {headline}:", *table]), differences
    )


def _allowed(want: np.ndarray, before: tf.Tensor | None) -> np.ndarray | float:
    """Rounding: a thousandth of a variable's farthest move, or a ten-thousandth of a result's largest element."""
    if not _is_inexact(want):
        return 0.0
    epsilon = float(np.finfo(want.dtype).eps) if want.dtype.kind in "fc" else 2**-7  # bfloat16
    if before is None or before.shape != want.shape:
        return max(1e-4, 4 * epsilon) * _largest(want)
    return max(1e-3, 4 * epsilon) * _largest(_gaps(want, np.asarray(before))) + 2 * epsilon * np.abs(want)
