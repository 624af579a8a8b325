"""Decides what history an idle step needs."""

import math
from collections.abc import Generator
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.variables import outermost, spread
from graphfix._engine.rules import Decline
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Value
from graphfix._ir.paths import walk
from graphfix.passes.sparse.runtime.history import Coefficients, Damping, Layout
from graphfix.passes.sparse.runtime.interpolation import choose_points
from graphfix.passes.sparse.updates.idle import IdleStep
from graphfix.passes.sparse.updates.scalars import Scalar, evaluate, may_drop

# Relative errors allowed in an idle row's move, tried from the tightest. The interpolation errs alike in all of a
# row's elements, so in a sum over them it outweighs rounding.
_TOLERANCES = {tf.float32: (1e-7, 1e-6, 1e-5), tf.float64: (1e-12,)}


class Settings(Constants):
    """Constants, and what follows from the present values of variables that the step only reads."""

    def transfer(self, value: Value) -> Generator[Value, np.ndarray | None, np.ndarray | None]:
        if value.op != "ReadVariableOp" or value.shape.num_elements() != 1:
            return (yield from super().transfer(value))
        handle = outermost(value.node.inputs[0], self.facts)
        if handle.node.binding is None or any(n.op != "ReadVariableOp" for n in spread(handle, self.facts)[1]):
            return None
        with tf.init_scope():
            return tf.raw_ops.ReadVariableOp(resource=handle.node.binding, dtype=value.dtype).numpy()

    def number(self, scalar: Scalar) -> float | None:
        def leaf(item: float | Value) -> Any:
            known = item if isinstance(item, float) else self(item)
            return np.float64(np.nan if known is None else np.ravel(known)[0])

        with np.errstate(all="ignore"):
            result = float(evaluate(scalar, leaf, np))
        return None if math.isnan(result) else result


def layout_for(step: IdleStep, dtype: tf.DType, facts: Facts) -> Layout:
    """Its span is left at 0, since that depends on all the tables that come to share the history."""
    if dtype not in _TOLERANCES:
        raise Decline(
            f"the variables are {dtype.name}, where the rounding of each step decides the result",
            "Keep the variables in float32 and cast the rows, as mixed precision does.",
        )
    reach = {j: set(walk([j], lambda k: (i for i, source in step.matrix if source == k))) for j in range(step.size)}
    in_cycle = {j for j in reach for k in reach[j] if k != j and j in reach[k]}
    unit = {j for j in reach if step.matrix.get((j, j)) == 1.0 and j not in in_cycle}
    pairs = sorted((i, j) for j in reach for i in reach[j] if i != j or j not in unit)
    moved = sorted({i for j in step.pushes for i in reach[j]})
    damping = _damping(step, tuple(moved), _TOLERANCES[dtype], facts) if step.push else None
    floors = tuple(sorted((index, other) for index, (other, _) in step.floors.items()))
    erased = tuple(j for j in reach if may_drop(step.matrix.get((j, j), 0.0)))
    return Layout(0, step.size, tuple(pairs), floors, damping, _proved_constants(step), erased)


def span_for(layout: Layout, elements: int, is_native: bool) -> int:
    """The steps between flushes. A longer history makes each step dearer, and a shorter one makes flushes commoner.

    A step costs about six times as much for a number in the history as a flush does for an element of the tables.
    Beside the native kernels' flush, it costs some twenty times as much.
    """
    ratio = 20 if is_native else 6
    return 2 ** min(max(round(math.log2(elements / (ratio * layout.blank.size)) / 2), 8), 14)


def _damping(step: IdleStep, moved: tuple[int, ...], tolerances: tuple[float, ...], facts: Facts) -> Damping:
    assert step.push is not None
    damper, numerator, base = step.push.damper, step.push.slot.index, step.push.damper.slot.index
    momentum, decay = (facts[Settings].number(step.matrix.get((index, index), 0.0)) for index in (numerator, base))
    gain = facts[Settings].number(damper.gain)
    if momentum is None or decay is None or not (gain is None or 0 < gain < math.inf):
        raise Decline(
            "the optimizer's decay rates change from step to step, or its epsilon is not positive",
            'Use fixed betas and an epsilon above 0, or sparse="lazy" if idle rows may stand still.',
        )
    for tolerance in tolerances:
        if chosen := choose_points(momentum, decay, damper.inner, damper.outer, gain is None, tolerance):
            return Damping(numerator, base, damper.inner, damper.outer, moved, *chosen, tolerance)
    raise Decline(
        f"with decay rates of {momentum:.6g} and {decay:.6g}, an idle row's moves die away too slowly to be summed",
        "Keep beta_1 well below the square root of beta_2.",
    )


def is_proved_to_fit(step: IdleStep) -> bool:
    """Whether the coefficients that the layout was sized for are constants, so that no step needs checking."""
    return _proved_constants(step) is not None


def _proved_constants(step: IdleStep) -> tuple[Scalar, ...] | None:
    watched: list[Scalar] = []
    if step.push:
        slots = (step.push.slot.index, step.push.damper.slot.index)
        watched += [step.push.damper.gain, *(step.matrix.get((index, index), 0.0) for index in slots)]
    for index, (other, ratio) in step.floors.items():
        own = step.matrix.get((index, index), 0.0)
        floor = 0.0 if other is None else step.matrix.get((other, other), 0.0)
        if not (isinstance(own, float) and isinstance(floor, float) and own >= floor >= 0):
            return None
        watched += [ratio, own, floor]
    return tuple(watched) if all(isinstance(scalar, float) for scalar in watched) else None


def coefficients(step: IdleStep, edit: Edit) -> Coefficients:
    """Inside `build`: the step's scalars in float64."""

    def leaf(item: float | Value) -> tf.Tensor:
        if isinstance(item, float):
            return tf.constant(item, tf.float64)
        scalar = tf.reshape(edit.tensor(item), []) if item.shape.rank else edit.tensor(item)
        return scalar if scalar.dtype == tf.bool else tf.cast(scalar, tf.float64)

    def tensor(scalar: Scalar) -> tf.Tensor:
        return evaluate(scalar, leaf, tf)

    return Coefficients(
        {pair: tensor(scalar) for pair, scalar in step.matrix.items()},
        {index: tensor(scalar) for index, scalar in step.pushes.items()},
        tensor(step.push.damper.gain) if step.push else None,
        {index: tensor(ratio) for index, (_, ratio) in step.floors.items()},
    )
