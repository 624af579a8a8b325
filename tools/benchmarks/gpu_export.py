"""Export compiled training steps as StableHLO, so that `gpu-run` can time them on a machine without TensorFlow.

The folder gets a program for each contender, and `cases.json`, which says how to make each program's arguments.
"""

import argparse
import dataclasses
import gc
import itertools
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

from benchmarks.click_data import FIELD_ROWS, click_batch, single_table_batch
from benchmarks.click_keras import click_model
from graphfix import _tf
from graphfix._pipeline import make_pipeline
from graphfix._runtime.watch import watching
from graphfix._tracing.function import adopt
from graphfix._tracing.on_demand import variants_of
from graphfix.passes.sparse.rows import costs
from graphfix.passes.sparse.runtime import flushing
from graphfix.passes.sparse.runtime.deferral import Deferral
from graphfix.passes.sparse.runtime.store import OWN_STATE

_LARGEST_STORED = 2**16  # a variable with more elements is made anew on the device
_ALIAS = re.compile(r"parameter_number = (\d+) : i64}, output_index = array<i64(?:: (\d+))?>")


class Case:
    """One model. All contenders use its variables, so that the largest table is in memory only once."""

    def __init__(self, model: Any, loss: Callable[..., tf.Tensor], batch: list[np.ndarray], clip: float | None) -> None:
        self.weights, self.loss, self.clip = model.trainable_variables, loss, clip
        self.batch = list(map(tf.constant, batch))
        self.optimizer = keras.optimizers.Adam(clipnorm=clip)
        self.optimizer.build(self.weights)

    def gradients(self, *batch: tf.Tensor) -> tuple[tf.Tensor, list[Any]]:
        with tf.GradientTape() as tape:
            loss = self.loss(*batch)
        return loss, tape.gradient(loss, self.weights)

    def as_written(self, *batch: tf.Tensor) -> tf.Tensor:
        loss, gradients = self.gradients(*batch)
        self.optimizer.apply(gradients, self.weights)
        return loss

    def dense(self, *batch: tf.Tensor) -> tf.Tensor:
        loss, gradients = self.gradients(*batch)
        self.optimizer.apply(list(map(tf.convert_to_tensor, gradients)), self.weights)
        return loss

    def lazy(self, *batch: tf.Tensor) -> tf.Tensor:
        """Adam on the touched rows alone. Every shape is static, which is what XLA runs best."""
        loss, gradients = self.gradients(*batch)
        t = tf.cast(self.optimizer.iterations.value.assign_add(1), self.weights[0].dtype)
        rate = 1e-3 * tf.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        slots = zip(self.optimizer._momentums, self.optimizer._velocities)
        for weight, (m, v), g in zip(self.weights, slots, gradients):
            variables, ids = (weight.value, m.value, v.value), None
            if isinstance(g, tf.IndexedSlices):
                ids, g = _merged(g, weight.shape[0])
            g = tf.clip_by_norm(g, self.clip) if self.clip else g
            w, m, v = (x.read_value() if ids is None else x.sparse_read(ids) for x in variables)
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * tf.square(g)
            for x, new in zip(variables, (w - rate * m / (tf.sqrt(v) + 1e-7), m, v)):
                x.assign(new) if ids is None else x.scatter_update(tf.IndexedSlices(new, ids))
        return loss


def _merged(gradient: tf.IndexedSlices, rows: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Each id once, padded with an id out of range, and the sum of its rows."""
    size = gradient.indices.shape[0]
    ids, order = tf.math.top_k(gradient.indices, size)
    rank = tf.cumsum(tf.cast(ids != tf.concat([[rows], ids[:-1]], 0), tf.int32)) - 1
    distinct = tf.tensor_scatter_nd_update(tf.fill([size], rows), rank[:, None], ids)
    return distinct, tf.math.unsorted_segment_sum(tf.gather(gradient.values, order), rank, size)


def single_table(rows: int) -> Case:
    table = keras.layers.Embedding(rows, 64, embeddings_initializer="zeros")  # the device draws the real values
    table.build()

    def loss(ids: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(tf.square(tf.reduce_sum(tf.tanh(table(ids)), [1, 2]) - targets))

    return Case(table, loss, single_table_batch(np.random.default_rng(0), rows), clip=1.0)


def click(rows: tuple[int, ...], dtype: str) -> Case:
    """In float64, rounding stays so small that training does not amplify it past an error of graphfix's."""
    keras.config.set_floatx(dtype)
    keras.config.set_dtype_policy(dtype)
    model = click_model(rows)

    def loss(ids: tf.Tensor, numbers: tf.Tensor, clicks: tf.Tensor) -> tf.Tensor:
        predicted = model([*tf.split(ids, len(rows), 1), tf.cast(numbers, dtype)])
        return tf.reduce_mean(keras.losses.binary_crossentropy(clicks, predicted))

    return Case(model, loss, click_batch(np.random.default_rng(0), rows=rows), clip=None)


class Export:
    """The files of one case."""

    def __init__(self, folder: Path, name: str, case: Case) -> None:
        self.folder, self.name = folder, name
        self._tables = {id(vars(w.value)["_handle"]) for w in case.weights if w.name == "embeddings"}
        self._weights = {id(vars(w.value)["_handle"]) for w in case.weights}
        self._numbers: dict[int, int] = {}
        self._stored: dict[str, np.ndarray] = {}
        self.variables: list[dict[str, Any]] = []

    def program(self, title: str, function: str, batch: Sequence[tf.Tensor], handles: Sequence[Any]) -> dict[str, Any]:
        device = "/job:localhost/replica:0/task:0/device:CPU:0"
        text = _tf.context.context().get_compiler_ir(device, None, function, batch, handles, "stablehlo").decode()
        written = {int(argument): int(result or 0) for argument, result in _ALIAS.findall(text)}
        path = self.folder / f"{self.name}-{title}.mlir"
        path.write_text(_portable(text, written), encoding="utf-8")
        numbers = [self._number(handle) for handle in handles]
        updates = [[result, numbers[argument - len(batch)]] for argument, result in written.items()]
        return {"file": path.name, "arguments": numbers, "updates": updates}

    def finish(self) -> None:
        np.savez_compressed(self.folder / f"{self.name}.npz", allow_pickle=False, **self._stored)

    def _number(self, handle: Any) -> int:
        if id(handle) not in self._numbers:
            number = self._numbers[id(handle)] = len(self.variables)
            (kind,) = _tf.resource_variable_ops.get_eager_safe_handle_data(handle).shape_and_type
            shape, dtype = tf.TensorShape(kind.shape), tf.as_dtype(kind.dtype)
            start = "uniform" if id(handle) in self._tables else "zeros"
            is_weight, is_large = id(handle) in self._weights, shape.num_elements() > _LARGEST_STORED
            is_history = hasattr(handle, OWN_STATE) and dtype == tf.float64
            if start == "zeros" and (is_weight or not is_large or is_history):
                start, self._stored[str(number)] = "stored", tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
            self.variables.append({"shape": shape.as_list(), "dtype": dtype.name, "start": start, "weight": is_weight})
        return self._numbers[id(handle)]


def _portable(text: str, written: dict[int, int]) -> str:
    """TensorFlow's StableHLO as JAX takes it: donated arguments marked one by one, no source lines, no MHLO."""
    text = re.sub(r'(?m)^#loc.*\n| loc\((?:"[^"]*"|[^"()]|\([^()]*\))*\)', "", text)
    text = re.sub(r"(?m)^module .*$", "module @step {", text)
    text = re.sub(r"mhlo\.copy (%\S+)( \{.*\})? :", r"stablehlo.convert \1 :", text)

    def donate(argument: re.Match[str]) -> str:
        result = written.get(int(argument[1]))
        return argument[0] if result is None else f"{argument[0]} {{tf.aliasing_output = {result} : i32}}"

    return re.sub(r"func\.func @main.*", lambda line: re.sub(r"%arg(\d+): tensor<[^>]*>", donate, line[0]), text)


def _flush(deferral: Any) -> None:
    """What a flush from the host does on a GPU, as one program."""
    steps, _, limit = tf.unstack(deferral.clock.read())
    entries, now = deferral.history.read(), tf.cast(steps % deferral.setup.layout.entries, tf.float32)
    for store in deferral.stores:
        flushing.flushing_whole(store.kind, store.rows)(entries, now, *store.handles)
    deferral.clock.assign(tf.stack([steps, steps, limit]))


def export(folder: Path, name: str, case: Case, fewest_elements: int) -> dict[str, Any]:
    files = Export(folder, name, case)
    programs: dict[str, Any] = {}
    for title, step in (("dense", case.dense), ("lazy", case.lazy)):
        traced = tf.function(step, jit_compile=True).get_concrete_function(*case.batch)
        programs[title] = files.program(title, traced.name, case.batch, traced.captured_inputs)
    with mock.patch.object(costs, "GPU", dataclasses.replace(costs.GPU, fixed=fewest_elements)):
        step = adopt(tf.function(case.as_written, jit_compile=True), make_pipeline(target="gpu"))
        traced = step.get_concrete_function(*case.batch)
    forms, deferrals = variants_of(traced), watching(traced.captured_inputs)
    function, state = (forms.bare, forms.bare.state) if forms and forms.bare else (traced, [])
    programs["graphfix"] = files.program("graphfix", function.name, case.batch, [*traced.captured_inputs, *state])
    flushes, spans = [], [deferral.setup.layout.span for deferral in deferrals if isinstance(deferral, Deferral)]
    if spans:
        flush = tf.function(lambda: list(map(_flush, deferrals)), jit_compile=True).get_concrete_function()
        flushes.append(files.program("flush", flush.name, [], flush.captured_inputs))
    files.finish()
    return {
        "name": name,
        "variables": files.variables,
        "programs": programs,
        "flushes": flushes,
        "span": min(spans, default=0),
    }


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--rows", type=int, nargs="*", default=[30_000, 10**5, 300_000, 10**6, 10**7], help="of the single table"
    )
    parser.add_argument(
        "--click-scales",
        type=int,
        nargs="*",
        default=[1, 10],
        help="factors on the lengths of the click model's tables",
    )
    parser.add_argument(
        "--click-threshold",
        type=int,
        nargs="+",
        default=[costs.GPU.fixed],
        help="elements from which a table is sparse; one case for each",
    )
    parser.add_argument("--click-dtypes", nargs="+", choices=["float32", "float64"], default=["float32"])
    arguments = parser.parse_args(argv)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(0)
    cases = []
    for rows in arguments.rows:
        gc.collect()
        cases.append(export(arguments.folder, f"table-{rows}", single_table(rows), 0) | {"rows": rows})
    clicks = itertools.product(arguments.click_scales, arguments.click_threshold, arguments.click_dtypes)
    for scale, threshold, dtype in clicks:
        gc.collect()
        name, fields = f"click-{scale}x-from-{threshold}-{dtype}", tuple(scale * rows for rows in FIELD_ROWS)
        cases.append(export(arguments.folder, name, click(fields, dtype), threshold) | {"fields": fields})
    (arguments.folder / "cases.json").write_text(json.dumps(cases), encoding="utf-8")
