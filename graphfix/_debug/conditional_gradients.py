"""Checks the gradient of each conditional on a tensor, with none of the code that repaired it.

NumPy splits a trial gradient among the branches, by which one each element takes. Each part goes back through its
branch, traced by itself. The sum must equal the gradient that the repaired conditional gives.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix._debug.differences import at, beyond_rounding
from graphfix._debug.findings import FIND_THE_RULE, Findings
from graphfix._debug.numpy_meaning import Branch, ConditionalWatch, Selection, as_tensor, leaves
from graphfix._log.remarks import Remark, counted
from graphfix._source import Line, describe


class GradientCheck(ConditionalWatch):
    def __init__(self, lines: set[Line | None]) -> None:
        """`lines` have the conditionals whose values agree with NumPy's."""
        super().__init__()
        self._lines = lines
        self._agreed: set[Line | None] = set()
        self._unsure: set[Line | None] = set()
        self._wrong: dict[Line | None, str] = {}

    def findings(self, failure: str = "") -> Findings:
        found = Findings()
        for line, problem in self._wrong.items():
            message = f"The gradient of this conditional differs from that of its branches: {problem}."
            found.wrong.append(Remark("verify", "warning", message, FIND_THE_RULE, *(line or (None, None))))
        for line in sorted(self._lines if failure else self._unsure - self._wrong.keys(), key=str):
            reason = failure or "for some elements, a branch has no finite slope"
            found.unchecked.append(f"the gradient of the conditional {describe(line)}: {reason}")
        if not failure and (agreed := self._agreed - self._unsure - self._wrong.keys()):
            found.confirmed.append(f"the gradients of {counted(len(agreed), 'conditional')}, against their branches")
        return found

    def check(self, line: Line | None, selector: Any, result: Any, branches: Sequence[Branch], is_index: bool) -> None:
        graph = tf.compat.v1.get_default_graph()
        earlier = set(graph.get_operations())
        values = [[as_tensor(leaf, tf.identity) for leaf in leaves(branch(), result)] for branch in branches]
        read = {x.ref(): x for op in graph.get_operations() if op not in earlier for x in op.inputs if x.op in earlier}
        inputs = [x for x in read.values() if x.dtype.is_floating or x.dtype == tf.resource]
        for got, *given in zip(tf.nest.flatten(result), *values) if line in self._lines and inputs else ():
            if isinstance(got, tf.Tensor) and got.dtype.is_floating and any(x is not None for x in given):
                own = {branch: tf.cast(x, got.dtype) for branch, x in enumerate(given) if x is not None}
                with _tf.record.stop_recording():
                    split = functools.partial(_split_a_trial, is_index, len(branches), list(own))
                    self._check_result(line, split, selector, got, list(own.values()), inputs)

    def _check_result(
        self, line: Line | None, split: Any, selector: Any, got: tf.Tensor, values: list[Any], inputs: list[Any]
    ) -> None:
        trial, *parts = tf.numpy_function(split, [selector, got, *values], [got.dtype] * (1 + len(values)))
        parts = [tf.reshape(part, tf.shape(value)) for part, value in zip(parts, values)]
        repaired = tf.gradients(got, inputs, tf.reshape(trial, tf.shape(got)), stop_gradients=inputs)
        for own, plain in zip(repaired, tf.gradients(values, inputs, parts, stop_gradients=inputs)):
            if plain is not None:
                plain = tf.convert_to_tensor(plain)
                own = tf.zeros_like(plain) if own is None else tf.convert_to_tensor(own)
                tf.numpy_function(functools.partial(self._compare, line), [own, plain], tf.bool)

    def _compare(self, line: Line | None, got: Any, want: Any) -> bool:
        got, want = np.asarray(got), np.asarray(want)
        known = np.isfinite(want)
        (self._agreed if known.all() else self._unsure).add(line)
        if got.shape != want.shape:
            self._wrong[line] = f"its shape is {list(got.shape)}, not {list(want.shape)}"
        elif (differs := beyond_rounding(np.where(known, got, want), want)).any():
            index, place = at(int(np.argmax(differs)), got.shape)
            self._wrong[line] = f"for a trial gradient, {place}it is {got[index]:g}, not {want[index]:g}"
        return True


def _split_a_trial(
    is_index: bool, count: int, setters: list[int], selector: Any, got: Any, *values: Any
) -> list[np.ndarray]:
    """A gradient for the result, and the part of it that belongs to each branch's value.

    Of the `count` branches, only the `setters` give a value. The elements that take another get no gradient.
    """
    got, arrays = np.asarray(got), dict(zip(setters, map(np.asarray, values)))
    selection = min(Selection.readings(selector, is_index, count, got), key=lambda way: bool(way.problem(arrays)))
    trial = np.random.default_rng(0).uniform(1, 2, got.shape) * np.isin(selection.lined_up(selection.choice), setters)
    parts = []
    for branch, value in arrays.items():
        shape = (1,) * (got.ndim - selection.lined_up(value).ndim) + selection.lined_up(value).shape
        own = np.where(selection.lined_up(selection.choice) == branch, trial, 0)
        parts.append(own.sum(tuple(axis for axis, size in enumerate(shape) if size == 1)))
    return [np.asarray(array, got.dtype) for array in (trial, *parts)]
