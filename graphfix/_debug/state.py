"""Runs a step several times from one state, and with the same random numbers."""

import contextlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.variables import written_variables
from graphfix._debug.call import Call, Input, named_results
from graphfix._debug.differences import Arrays, beyond_rounding
from graphfix._engine.rules import Context, Outcome, Promise, Repaired, rule
from graphfix._ir.graph import Node
from graphfix._ir.ops import is_pure
from graphfix._tracing.rewrite import REMARKS
from graphfix.passes.nonfinite.runtime import Skips

_STATELESS: dict[str, Callable[..., tf.Tensor]] = {
    "RandomUniform": lambda seed, dtype, shape: tf.random.stateless_uniform(shape, seed, dtype=dtype),
    "RandomUniformInt": lambda seed, dtype, shape, *ends: tf.random.stateless_uniform(shape, seed, *ends, dtype),
    "RandomStandardNormal": lambda seed, dtype, shape: tf.random.stateless_normal(shape, seed, dtype=dtype),
    "TruncatedNormal": lambda seed, dtype, shape: tf.random.stateless_truncated_normal(shape, seed, dtype=dtype),
    "Multinomial": lambda seed, dtype, logits, count: tf.random.stateless_categorical(logits, count, seed, dtype),
}


@rule("same-noise", on=None, promise=Promise.CHANGES_TRAINING)
def same_noise(node: Node, context: Context) -> Outcome | None:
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


class State:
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
