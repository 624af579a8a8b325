"""Judges the repairs of formulas and gradients, by the step without them in float64.

An element is disputed if the repairs changed it. Float64 settles a dispute that overflow or cancellation caused. At a
singular point float64 fails too, so the step is run at nearby points, to see whether the repair gave their limit.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix._debug.blame import Seen
from graphfix._debug.call import Call
from graphfix._debug.differences import Arrays, at, beyond_rounding, gaps, is_inexact, largest, rounding
from graphfix._debug.findings import FIND_THE_RULE, Findings
from graphfix._debug.interpreter import Held, Interpreter, Variable, result_names
from graphfix._debug.kernels import widened
from graphfix._ir.graph import Node
from graphfix._ir.ops import is_pure
from graphfix._log.remarks import Remark, counted
from graphfix.passes.nonfinite.runtime import LOSS, label_of

# Pairs of distances, relative to 1 + |x|. The second pair is for formulas that cancel too much at the first.
_CLOSE, _WIDER = (1e-5, 1e-4), (1e-3, 1e-2)
_RESOLUTION = 1e-12  # float64 can itself lose a smaller value, as in log(1 + exp(-50))
_OVERFLOWS = frozenset({"Exp", "Expm1", "Cosh", "Sinh", "Pow"})


def check_repairs(repaired: Call, plain: Call) -> Findings:
    """Both calls must be traced with marks on their gradients."""
    shared = _Shared()
    got = _Run(shared).values(repaired)
    shared.gradients = {name: value for name, value in got.items() if name.startswith("the gradient")}
    stock = _Run(shared, decides=True).values(plain)
    before = {f"variable {item.name}": np.asarray(item.read()) for item in plain.inputs if item.dtype is not None}
    reference, findings = _Reference(plain, shared), Findings()
    for name, value in got.items():
        if name in stock and is_inexact(value) and value.shape == stock[name].shape:
            disputed = beyond_rounding(value, stock[name], before.get(name.rpartition(" #")[0]))
            if disputed.any():
                _judge(name, value, stock[name], disputed, reference, findings)
    return findings


@np.errstate(all="ignore")
def _judge(
    name: str, got: np.ndarray, stock: np.ndarray, disputed: np.ndarray, reference: "_Reference", findings: Findings
) -> None:
    name_shown, exact = name.rpartition(" #")[0], reference.at_the_point[name]
    tolerance = 10 * rounding(got) + _RESOLUTION
    got, stock = got.astype(exact.dtype), stock.astype(exact.dtype)
    is_open = disputed & ~(np.isfinite(got) & (gaps(got, exact) <= tolerance))
    direct, wrong, want = np.count_nonzero(disputed & ~is_open), np.zeros_like(is_open), exact
    for distances in (_CLOSE, _WIDER):
        if not is_open.any():
            break
        near, far = (np.stack([values[name] for values in reference.nearby(distance)]) for distance in distances)
        (middle, spread), (_, far_spread) = _middle_and_spread(near), _middle_and_spread(far)
        has_limit, miss = spread <= far_spread / 2 + tolerance, gaps(got, middle)
        # Without a limit, a convention may give the mean of opposite sides, as for the gradient of a norm.
        is_bounded = np.abs(near).max(0) <= 2 * np.abs(far).max(0)
        is_mean = is_bounded & (gaps(got, near.mean(0)) <= tolerance + 1e-3 * np.abs(near).max(0))
        is_open &= ~(np.isfinite(got) & ((has_limit & (miss <= tolerance + 2 * spread)) | is_mean))
        if distances is _CLOSE and not reference.overflows:
            was_right = np.isfinite(exact) & (gaps(stock, exact) <= 1e-3 * largest(exact))
            wrong = is_open & np.where(has_limit, miss > tolerance + 2 * far_spread, was_right)
            is_open, want = is_open & ~wrong, np.where(has_limit, middle, exact)
    unknown, failed = np.count_nonzero(is_open), np.count_nonzero(wrong)
    ways = {"in float64": direct, "in float64 at nearby points": np.count_nonzero(disputed) - direct - unknown - failed}
    for way, count in ways.items():
        findings.confirmed += [f"{counted(count, 'repaired element')} of {name_shown}, {way}"] if count else []
    if unknown:
        reason = "float64 overflows too" if reference.overflows else "the plain step has no finite limit there"
        findings.unchecked.append(f"{counted(unknown, 'repaired element')} of {name_shown}: {reason}")
    if failed:
        index, place = at(int(np.argmax(wrong)), got.shape)
        message = f"A repair changed {name_shown}: {place}it is {got[index]:g}, and in float64 it is {want[index]:g}."
        findings.wrong.append(Remark("verify", "warning", message, FIND_THE_RULE))


def _middle_and_spread(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of the finite samples, since one side may be outside a function's domain. Fewer than two tell nothing."""
    finite = np.isfinite(samples)
    middle = np.where(finite, samples, 0).sum(0) / finite.sum(0)
    spread = 2 * np.where(finite, np.abs(samples - middle), 0).max(0)
    return middle, np.where(finite.sum(0) >= 2, spread, np.nan)


@dataclass
class _Shared:
    """What the runs take over from one another, so that they differ only in their arithmetic."""

    outputs: dict[Any, Sequence[Held]] = field(default_factory=dict)  # of random ops, py_funcs and comparisons
    # The repaired gradients. Once a run has noted its own, it goes on with these, so that the optimizer does not
    # carry a dispute over a gradient into the variables.
    gradients: Arrays = field(default_factory=dict)


class _Reference:
    """The plain step in float64."""

    def __init__(self, call: Call, shared: _Shared) -> None:
        self.call, self.shared, self.overflows = call, shared, False
        self.nearby = functools.cache(self._nearby)

    @functools.cached_property
    def at_the_point(self) -> Arrays:
        return self._values(0.0, 0)

    def _nearby(self, distance: float) -> list[Arrays]:
        """Both ways along two directions."""
        return [self._values(sign * distance, direction) for direction in range(2) for sign in (1, -1)]

    def _values(self, distance: float, direction: int) -> Arrays:
        random = np.random.default_rng(direction)

        def move(tensor: tf.Tensor) -> tf.Tensor:
            if not (distance and tensor.dtype.is_floating):
                return tensor
            x = tensor.numpy()
            # Positive steps keep a root or a log of 0 in its domain, in both directions.
            steps = random.uniform(0.1, 1, x.shape)
            moved = np.where(np.isfinite(x), x + distance * steps * (1 + np.abs(x)), x)
            return tf.constant(np.where(np.isnan(x), steps, moved))  # if a NaN is masked out, any number will do

        run = _Run(self.shared, wide=True)
        with np.errstate(all="ignore"):
            values = run.values(self.call, move)
        self.overflows |= run.overflows
        return values


class _Run(Interpreter):
    def __init__(self, shared: _Shared, decides: bool = False, wide: bool = False) -> None:
        super().__init__(wide=wide)
        self.shared, self.decides, self.overflows = shared, decides, False
        self.turns: Counter[Any] = Counter()
        self.found: Arrays = {}

    def values(self, call: Call, move: Any = lambda tensor: tensor) -> Arrays:
        """The gradients, the results and the written variables. `move` shifts the batch and the weights."""
        arguments: list[Held] = []
        for item in call.inputs:
            tensor = self._own(item.tensor if item.dtype is None else item.read())
            moves = item.trainable or not (item.is_capture or item.dtype)
            seen = Seen(move(tensor) if moves else tensor)
            arguments.append(seen if item.dtype is None else Variable(item, seen))
        with call.rewinding():
            results = self.run(call.module.main, arguments, xla=False)
        ends = [(name, seen) for name, seen in zip(result_names(call), results) if isinstance(seen, Seen)]
        ends += [(f"variable {v.item.name}", v.contents) for v in arguments if isinstance(v, Variable) and v.written]
        for name, seen in ends:
            if seen.tensor.dtype not in (tf.resource, tf.variant):
                self.found[f"{name} #{self._turn(name)}"] = np.asarray(seen.tensor)
        return self.found

    def _own(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.cast(tensor, widened(tensor.dtype)) if self.wide and widened(tensor.dtype) != tensor.dtype else tensor

    def _turn(self, key: Any) -> int:
        self.turns[key] += 1
        return self.turns[key]

    def step(self, node: Node, inputs: list[Held], xla: bool) -> Sequence[Held]:
        outputs = list(super().step(node, inputs, xla=False))
        for value, seen in zip(node.outputs, outputs):
            marks = [user for user in value.users if label_of(user) not in ("", LOSS)]
            if marks and isinstance(seen, Seen):
                key = f"{label_of(marks[0])} #{marks[0].name.rpartition('/')[2]}"
                self.found[name := f"{key} {self._turn(key)}"] = np.asarray(seen.tensor)
                if (repaired := self.shared.gradients.get(name)) is not None and repaired.shape == seen.tensor.shape:
                    outputs[value.index] = Seen(self._own(tf.constant(repaired)))
        return outputs

    def op(self, node: Node, inputs: list[Held], xla: bool) -> Sequence[Held]:
        """Comparisons keep the answers that they have at the point itself, or moving would also lift every mask."""
        key = node.name, node.op, self._turn((node.name, node.op))
        if any(isinstance(held, Variable) for held in inputs):
            return super().op(node, inputs, xla)
        if key in self.shared.outputs:
            return [
                Seen(self._own(held.tensor)) if isinstance(held, Seen) else held for held in self.shared.outputs[key]
            ]
        outputs = super().op(node, inputs, xla)
        is_discrete = all(v.dtype and (v.dtype.is_bool or v.dtype.is_integer) for v in node.outputs)
        is_random = node.op.startswith("Stateless")  # in float64 it would draw other numbers
        if not is_pure(node) or (self.decides and (is_discrete or is_random)):
            self.shared.outputs[key] = outputs
        return outputs

    def observe(self, node: Node, inputs: Sequence[Seen], run: Any, outputs: Sequence[tf.Tensor]) -> list[Seen]:
        if node.op in _OVERFLOWS and all(np.isfinite(seen.tensor).all() for seen in inputs):
            lost = np.isinf(outputs[0]) & (np.asarray(inputs[0].tensor) != 0)
            self.overflows |= bool(lost.any() or (node.op == "Exp" and (np.asarray(outputs[0]) == 0).any()))
        return [Seen(tensor) for tensor in outputs]
