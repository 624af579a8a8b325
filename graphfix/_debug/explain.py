"""Says where a batch's NaN or infinity comes from."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from absl import logging

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.provenance import Provenance
from graphfix._debug.blame import Event, Link, Seen, trace_back
from graphfix._debug.call import Call
from graphfix._debug.interpreter import faulty_ends
from graphfix._ir.graph import Node
from graphfix._ir.ops import VARIABLE_READS
from graphfix._ir.paths import walk
from graphfix._log.drawing import draw_path
from graphfix._log.remarks import Remark
from graphfix._log.report import Report
from graphfix._pipeline import make_pipeline
from graphfix._source import Line
from graphfix._tracing.models import is_model
from graphfix._tracing.rewrite import REMARKS
from graphfix._tracing.shims import current_line

_MOST_BATCHES = 10
_MOST_CHAINS = 12
_MOVES = kinds.MOVES | VARIABLE_READS | {"Cast"}  # these only hand a bad value on to the op that uses it

_CURES = {
    ("Log", "Log1p", "Xlogy", "Xlog1py"): "Keep the log's argument above zero, or work with logits (log_softmax).",
    ("Sqrt", "Rsqrt", "Pow"): "Keep the base above zero: a root has no value below zero, and no slope at zero.",
    ("RealDiv", "Div", "Reciprocal", "Inv"): "Keep the divisor away from zero, or use tf.math.divide_no_nan.",
    ("Exp", "Expm1", "Sinh", "Cosh"): "Bound the argument, or subtract its maximum first (softmax, logsumexp).",
    ("Softmax", "LogSoftmax"): "Leave one entry of each row unmasked, or mask with a large finite number.",
    ("Acos", "Asin", "Atanh", "Acosh", "Atan2"): "Keep the argument strictly inside the function's domain.",
    ("Cast",): "The value is too large for the narrower dtype: scale it down, or keep this part in float32.",
    ("Cholesky", "MatrixInverse", "MatrixSolve"): "The matrix is singular or indefinite: add to its diagonal.",
    ("Mean",): "If the mean is over no elements, divide a sum by the count with tf.math.divide_no_nan.",
    ("Const",): "The program itself writes this NaN. Drop it with tf.where before it is used.",
    ("SparseSoftmaxCrossEntropyWithLogits",): "Check that each label is in range, and that its logit is not masked.",
}


def explain(step: Any, *args: Any, **kwargs: Any) -> Report:
    """Run one batch without changing any state, and say where its NaN or infinity comes from.

    Args:
      step: A `tf.function`, optimized or not, a ConcreteFunction, a Python function or a Keras model.
      *args: The step's arguments. For a model: whatever `fit` takes, or `x` alone for the forward pass. Of several
        batches the first ten are tried, each from the present state.
    """
    calls = Call.over(step, args, kwargs, _MOST_BATCHES)
    function = _unguarded(calls[0]).function
    for number, call in enumerate(calls, 1):
        if remark := _explain(replace(call, function=function), spare_python=False):
            if is_model(step) and (remark.file, remark.line) == current_line():  # the fault is in a built-in layer
                remark = replace(remark, file=None, line=None)
            batch = f"batch {number}" if calls[1:] else "this batch"
            return Report([remark], summary=f"{batch} is not finite: `{remark.source_text}`".removesuffix(": ``"))
    batch = f"the first {len(calls)} batches" if calls[1:] else "this batch"
    return Report(summary=f"every result and variable of {batch} is finite, apart from intended masks")


def explanation(step: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """The explanation for the error of a dropped step, if its batch can be run again."""
    try:
        call = Call(step, args, kwargs)
        if any(node.op.startswith("IteratorGetNext") for item in call.inputs for node in item.users()):
            return ""
        return str(_explain(_unguarded(call), spare_python=True) or "")
    except Exception:  # the error that is about to be raised matters more
        logging.vlog(1, "graphfix: could not explain a dropped step", exc_info=True)
        return ""


def _unguarded(call: Call) -> Call:
    """An optimized step keeps its repairs, but holds back no write and defers no row."""
    pipeline = call.pipeline
    return call.undeferred(pipeline, on_nonfinite="allow") if pipeline else call


def _explain(call: Call, spare_python: bool) -> Remark | None:
    ends = sorted(faulty_ends(call, spare_python), key=lambda end: end[1].since)
    visited: set[Event] = set()
    chains = [(name, chain) for name, seen in ends[:_MOST_CHAINS] if (chain := trace_back(seen, visited))]
    if not chains:
        return None
    end, chain = min(chains, key=lambda item: item[1][0].event.time)
    words = _Explanation(Facts(call.module), chain)
    others = f" (and {len(ends) - 1} more results or variables)" if len(ends) > 1 else ""
    lines = [words.origin(), words.values(), *words.turn(), f"Path: {words.path()} -> {end}{others}"]
    advice = words.cure()
    optimized = _optimized(call) if call.pipeline is None and call.can_retrace else None
    cures = optimized is not None and _is_finite(optimized)
    if cause := _formula_at_fault(optimized or call, [words.line(link.event.node) for link in chain], cures):
        lines.append(f"Cause, at {cause.file}:{cause.line}: {cause.message.partition('. ')[0].removesuffix('.')}.")
    if cures:
        advice = f"Use graphfix.optimize in place of tf.function: this batch is then finite. Or by hand: {advice}"
    file, line = words.line(words.culprit) or (None, None)
    drawing = draw_path([link.event.node for link in chain])
    return Remark("explain", "warning", "\n".join(lines), advice, file, line, before=drawing)


def _optimized(call: Call) -> Call:
    return call.undeferred(make_pipeline())


def _formula_at_fault(call: Call, lines: list[Line | None], cured: bool) -> Remark | None:
    """What a rule for formulas says of a line on the bad value's path. A repair counts only if the batch is cured."""
    formulas = {rule.name for rule in make_pipeline().rules if rule.group == "formulas"}
    try:
        remarks = [remark for remark in getattr(call.concrete, REMARKS, ()) if remark.rule in formulas]
    except Exception:  # only one line of the explanation depends on this
        logging.vlog(1, "graphfix: could not trace the repaired step", exc_info=True)
        return None
    remarks = [remark for remark in remarks if cured or remark.outcome != "repaired"]
    return next((remark for line in lines for remark in remarks if line and (remark.file, remark.line) == line), None)


def _is_finite(optimized: Call) -> bool:
    try:
        return not faulty_ends(optimized, spare_python=True)
    except Exception:  # only the advice depends on this
        logging.vlog(1, "graphfix: could not try the repaired step", exc_info=True)
        return False


class _Explanation:
    """Puts into words a chain of ops that leads from the origin of a NaN or infinity to a result."""

    def __init__(self, facts: Facts, chain: list[Link]) -> None:
        self.facts, self.chain, self.first = facts, chain, chain[0]
        nodes = [link.event.node for link in chain]
        users = (node for node in nodes[1:] if node.op not in _MOVES and not node.op.startswith("TensorList"))
        self.culprit = next(users, nodes[-1]) if self.first.event.given else nodes[0]

    def forward(self, node: Node) -> Node:
        """The op itself, or the one that it differentiates, to any order."""
        return [*walk([node], lambda later: filter(None, [self.facts[Provenance].forward(later)]))][-1]

    def line(self, node: Node) -> Line | None:
        return self.facts.sites.line(self.forward(node))

    def name(self, node: Node) -> str:
        forward = self.forward(node)
        return node.op if forward is node else f"{node.op}, in the gradient of {forward.op},"

    def label(self, node: Node) -> str:
        return f"{node.op} (node {self.forward(node).name})"

    def origin(self) -> str:
        event, what = self.first.event, _word(self.first.number)
        if event.given:
            use = f" It is first used by {self.label(self.culprit)}." if self.culprit is not event.node else ""
            return f"The {what} was already in {event.given}.{use}"
        return f"{self.name(event.node)} makes the first {what} (node {self.forward(event.node).name})."

    def values(self) -> str:
        seen, event = self.first.seen, self.first.event
        shape = tuple(seen.tensor.shape)
        index = tuple(int(i) for i in np.unravel_index(self.first.element, shape))
        count = np.count_nonzero(np.asarray(seen.faulty))
        where = f"{count} of {np.prod(shape)} in shape {list(shape)}; at {list(index)}" if shape else "a scalar;"
        operands = [_show(item, index, shape) for item in event.inputs if item.tensor.dtype.is_floating][:4]
        formula = f"{event.node.op}({', '.join(operands)}) = " if operands and not event.given else "it is "
        return f"Values: {where} {formula}{self.first.number:g}"

    def turn(self) -> Iterator[str]:
        """Where an infinity becomes a NaN."""
        turn = next((link for link in self.chain if np.isnan(link.number)), self.first)
        if turn is not self.first:
            line = self.line(turn.event.node)
            place = f" at {line[0]}:{line[1]}" if line and line != self.line(self.culprit) else ""
            yield f"{self.name(turn.event.node)} turns it into NaN{place}."

    def path(self) -> str:
        nodes = (link.event.node for link in self.chain if not link.event.given)
        ops = [op for op, _ in itertools.groupby(node.op for node in nodes if node.op not in VARIABLE_READS)]
        return " -> ".join([*ops[:3], f"({len(ops) - 5} more)", *ops[-2:]] if len(ops) > 6 else ops or ["unchanged"])

    def cure(self) -> str:
        event = self.first.event
        if "weights" in event.given:
            return 'An earlier step spoilt it. Restore a checkpoint, and train with on_nonfinite="raise" to find it.'
        if event.given:
            return "Clean the data, or replace such values with tf.where before any arithmetic is done on them."
        op = self.forward(event.node).op
        if cure := next((cure for ops, cure in _CURES.items() if op in ops), None):
            return cure
        if any(item.meant is not None for item in event.inputs):
            return "A mask's infinity is used as a number here. Select with tf.where, or mask with a finite number."
        return 'The values have grown too large: lower the learning rate, clip gradients, or use on_nonfinite="skip".'


def _word(number: float) -> str:
    return "NaN" if np.isnan(number) else "infinity"


def _show(seen: Seen, index: tuple[int, ...], shape: tuple[int, ...]) -> str:
    """An operand's element at the index, if it lines up with the result, or else its range."""
    array = np.asarray(seen.tensor).astype(np.float64)
    if not array.size:
        return "no elements"
    try:
        return f"{np.broadcast_to(array, shape)[index]:g}"
    except ValueError:
        return f"{array.min():g} to {array.max():g}"
