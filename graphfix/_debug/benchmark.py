"""Times a step under tf.function and under graphfix, on the user's own batches."""

import itertools
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf
from tqdm import tqdm

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.effects import is_variable_write
from graphfix._debug.call import Call
from graphfix._debug.from_stock import distance_from_stock
from graphfix._debug.state import State, same_noise
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, Rule
from graphfix._ir.graph import Node
from graphfix._log.outline import TableGroup, table_groups
from graphfix._log.remarks import Remark, counted
from graphfix._log.report import Report
from graphfix._pipeline import make_pipeline
from graphfix._runtime.hooks import flush
from graphfix._tf.steps import untraced_copy
from graphfix._tracing.function import adopt
from graphfix._tracing.rewrite import REMARKS

_MOST_BATCHES = 200
_ROUNDS = 5
_ROUND_SECONDS, _ROUND_STEPS = 0.2, 4  # a round lasts until both are reached
_MOST_TRIALS = 3  # groups of tables whose cost is measured, at one more trace each


@dataclass(frozen=True)
class _Times:
    """In seconds."""

    first_step: float
    other_shapes: float  # the first step on each other shape of batch, beyond what a warm step takes
    warm_step: float
    flush: float

    @property
    def once(self) -> float:
        """What a run costs beyond its warm steps."""
        return self.first_step - self.warm_step + self.other_shapes + self.flush


def benchmark(step_or_model: Any, *args: Any, **kwargs: Any) -> Report:
    """Time the first step and a warm step, stock against graphfix, and leave all state as it was.

    Args:
      step_or_model: A `tf.function`, optimized or not, a Python function or a Keras model.
      *args: The step's arguments, or one `tf.data.Dataset` of them. For a model: whatever `fit` takes.
    """
    calls = Call.over(step_or_model, args, kwargs, _MOST_BATCHES, takes_dataset=False)
    if not calls[0].can_retrace:
        raise TypeError("benchmark traces the step again, so it needs the tf.function itself.")
    pipeline = calls[0].pipeline or make_pipeline()

    def copy(*rules: Rule) -> Any:
        return adopt(untraced_copy(calls[0].function), replace(pipeline, rules=rules))

    # This trace is never run. It makes the step's variables, so that neither side is charged for them.
    state = replace(calls[0], function=copy())
    with tqdm(total=2 * (_ROUNDS + 1), desc="graphfix.benchmark", leave=False, disable=None) as bar:

        def measure(function: Any, what: str) -> _Times:
            bar.set_postfix_str(what)
            with state.restoring():
                return _time([replace(call, function=function) for call in calls], bar)

        ours = measure(function := copy(*pipeline.rules), "graphfix")
        groups = table_groups(getattr(function, REMARKS))
        costly = [group for group in groups if group.first.method != "sparse" and group.members[0][1].advice]
        bar.total = (_ROUNDS + 1) * (2 + len(costly[:_MOST_TRIALS]))
        floors = [measure(copy(*pipeline.rules, _without(g)), g.first.name).warm_step for g in costly[:_MOST_TRIALS]]
        stock: _Times | str
        try:
            # AutoGraph converts the source once, and for graphfix it did so in the trace that was never run.
            untraced_copy(function).get_concrete_function(*calls[0].args, **calls[0].kwargs)
            stock = replace(measure(untraced_copy(function), "tf.function"), flush=0.0)
        except Exception as error:  # as a conditional on a tensor does
            stock = type(error).__name__
    note = ""
    if not isinstance(stock, str):
        seeded = calls[0].under(replace(pipeline, rules=(same_noise, *pipeline.rules)))
        before = State(seeded)
        note = distance_from_stock(seeded, pipeline, before, before.after(seeded)[0])
    return _report(stock, ours, calls, groups, dict(zip(map(id, costly), floors)), note)


def _time(calls: Sequence[Call], bar: Any) -> _Times:
    """A warm step is the median of the rounds' means: a mean counts work that only some steps do."""

    def seconds(action: Any) -> float:
        began = time.perf_counter()
        action()
        tf.test.experimental.sync_devices()
        return time.perf_counter() - began

    by_shape = {str([getattr(x, "shape", None) for x in tf.nest.flatten(call.args)]): call for call in calls[::-1]}
    first = seconds(calls[0].run)
    others = [seconds(call.run) for call in by_shape.values() if call is not calls[0]]
    bar.update()
    stream, means = itertools.cycle(calls), []
    for _ in range(_ROUNDS):
        began, steps = time.perf_counter(), 0
        while steps < _ROUND_STEPS or time.perf_counter() - began < _ROUND_SECONDS:
            next(stream).run()
            steps += 1
        tf.test.experimental.sync_devices()
        means.append((time.perf_counter() - began) / steps)
        bar.update()
    warm = statistics.median(means)
    return _Times(first, max(0.0, sum(others) - warm * len(others)), warm, seconds(flush))


def _without(group: TableGroup) -> Rule:
    """A rule that drops all work on the whole of these tables. The step is then wrong, and fit only to be timed."""
    shapes = {table.shape for table, _ in group.members}

    def drop(node: Node, context: Context) -> Outcome | None:
        if not any(value.shape.rank and tuple(value.shape) in shapes for value in node.inputs):
            return None
        if is_variable_write(node):
            context.edit.remove(node)
        elif node.op in kinds.SUMS | {"L2Loss"} and node.output.shape.rank == 0 and node.output.uses:
            context.edit.replace(node.output, context.edit.emit(tf.ones, [], node.output.dtype))
        else:
            return None
        return Repaired("Dropped.")

    return Rule("without-tables", Promise.CHANGES_TRAINING, "", drop)


def break_even(stock: _Times, ours: _Times) -> float:
    """The number of steps from which graphfix has taken less time in all; infinity if it does not stay ahead."""
    gain = stock.warm_step - ours.warm_step
    return max(1, math.floor((ours.once - stock.once) / gain) + 1) if gain > 0 else math.inf


def _report(
    stock: _Times | str,
    ours: _Times,
    calls: Sequence[Call],
    groups: Sequence[TableGroup],
    floors: dict[int, float],
    note: str,
) -> Report:
    sides = {"graphfix": ours} if isinstance(stock, str) else {"stock": stock, "graphfix": ours}
    timings = {f"{side}_{name}": value for side, times in sides.items() for name, value in vars(times).items()}
    if isinstance(stock, str):
        headline = f"only graphfix was timed, because the step fails under tf.function with {stock}"
    elif (steps := break_even(stock, ours)) == math.inf:
        headline = f"no gain: a warm step takes {ours.warm_step / stock.warm_step:.2f} times as long as stock's"
    else:
        timings["break_even_steps"] = steps
        speed = stock.warm_step / ours.warm_step
        headline = f"a warm step is {speed:.1f} times as fast as stock's, and graphfix is ahead from step {steps:,}"
    timed = f"  Timed on the first {len(calls):,} batches of the data, in turn."
    if len(calls) == 1:
        timed = "  Timed on one repeated batch, which hides the cost of catching idle rows up. A dataset shows it."
    rows = {"first step": "first_step", "other batch shapes": "other_shapes", "warm step": "warm_step"}
    lines = [headline, timed, f"  {'':20}" + "".join(f"{side:>12}" for side in sides)]
    for label, name in (rows | {"final flush": "flush"}).items():
        if any(cells := [getattr(times, name) for times in sides.values()]):
            lines.append(f"  {label:20}" + "".join(f"{_duration(cell):>12}" for cell in cells))
    lines += [f"  {note}"] if note else []
    remarks = [
        _cost(group, ours.warm_step, floors.get(id(group))) for group in groups if group.first.method != "sparse"
    ]
    report = Report(remarks, "\n".join(lines))
    report.timings = timings | {"batches": len(calls)}
    return report


def _cost(group: TableGroup, step: float, floor: float | None) -> Remark:
    table, remark = group.members[0]
    others = f" and {counted(len(group.members) - 1, 'more table')}" if group.members[1:] else ""
    message = f"Each step still costs the whole of {table.label}{others}" + (
        f": {table.cause}." if table.cause else "."
    )
    if floor is not None and floor < step:
        message += f" Changing that would save up to {_duration(step - floor)} a step, or {1 - floor / step:.0%}."
    elif floor is not None:
        message += " Changing that would save too little to measure."
    return Remark("benchmark", "declined", message, remark.advice, remark.file, remark.line)


def _duration(seconds: float) -> str:
    if not seconds:
        return "-"
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1e3:.{1 if seconds >= 0.001 else 2}f} ms"
