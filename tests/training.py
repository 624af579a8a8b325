"""Trains a table twice, under graphfix and with dense gradients under tf.function, for tests to compare."""

import contextlib
import dataclasses
import functools
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from support import remarks

import graphfix
from graphfix import _tf
from graphfix._ir.paths import walk
from graphfix._runtime.watch import watching
from graphfix._tracing.on_demand import variants_of
from graphfix.passes.sparse.rows import costs
from graphfix.passes.sparse.runtime import flushing, xla
from graphfix.passes.sparse.runtime.store import HANDLE
from graphfix.passes.sparse.updates import native_choice

ROWS, WIDTH = 10_000, 8  # a little above the size at which graphfix keeps an update sparse


def batches(count, size=24, rows=ROWS, seed=0):
    """Skewed ids, so that some repeat within a batch and others stay idle for long."""
    rng = np.random.default_rng(seed)
    ids = np.floor(np.exp(rng.random((count, size)) * np.log(rows))).astype(np.int32) - 1
    return [(tf.constant(i), tf.constant(rng.normal(size=(size, 1)).astype(np.float32))) for i in ids]


def lookup_loss(table, ids, targets):
    return tf.reduce_sum(tf.square(tf.tanh(tf.gather(table, ids)) - tf.cast(targets, table.dtype)))


class Trainer:
    """`make_optimizer` gives a Keras-like optimizer. `transform` is applied to the gradient first."""

    def __init__(self, decorate, make_optimizer, loss=lookup_loss, transform=None, shape=(ROWS, WIDTH), **kwargs):
        self.start = np.random.default_rng(1).normal(0, 0.1, shape).astype(kwargs.get("dtype", np.float32))
        self.table, self.optimizer = tf.Variable(self.start), make_optimizer()
        table, optimizer, densify = self.table, self.optimizer, kwargs.get("densify", False)
        if hasattr(optimizer, "build"):
            optimizer.build([table])

        def body(*batch):
            with tf.GradientTape() as tape:
                value = loss(table, *batch)
            gradient = tape.gradient(value, table)
            gradient = tf.convert_to_tensor(gradient) if densify else gradient
            optimizer.apply_gradients([(transform(gradient) if transform else gradient, table)])
            return value

        self.body, self.step = body, decorate(body)

    def run(self, data):
        return [self.step(*batch).numpy() for batch in data]

    def slots(self):
        variables = self.optimizer.variables
        variables = variables() if callable(variables) and not isinstance(variables, list) else variables
        return [v.numpy() for v in variables if len(v.shape)]


def pair(make_optimizer, *, densify=True, options=None, **kwargs):
    """The trainer under test, and its reference."""
    options = {"autograph": False, **(options or {})}  # converting takes a quarter of a test's time
    reference = tf.function(jit_compile=options.get("jit_compile"), autograph=options["autograph"])
    return (
        Trainer(graphfix.optimize(**options), make_optimizer, **kwargs),
        Trainer(reference, make_optimizer, densify=densify, **kwargs),
    )


def assert_equal_to_dense(got, want, start):
    """Ten times inside the promise: a thousandth of the farthest that any weight moved."""
    moved = np.abs(want - start).max()
    assert moved > 0
    assert np.abs(got - want).max() <= 1e-4 * moved


def assert_same_state(ours, dense):
    assert_equal_to_dense(ours.table.numpy(), dense.table.numpy(), dense.start)
    for got, want in zip(ours.slots(), dense.slots(), strict=True):
        assert np.abs(got - want).max() <= 1e-3 * np.abs(want).max()


def assert_sparse(step):
    assert remarks(step, "sparse-apply", "repaired") and not remarks(step, outcome="declined"), graphfix.report(step)


def assert_trains_as_dense(make_optimizer, data=None, **kwargs):
    ours, dense = pair(make_optimizer, **kwargs)
    data = batches(40) if data is None else data
    losses = ours.run(data)
    assert_sparse(ours.step)
    assert not whole_table_ops(ours.step, *data[0]), "the step still computes a whole table"
    np.testing.assert_allclose(losses, dense.run(data), rtol=1e-4)
    assert_same_state(ours, dense)
    return ours


def function_that_runs(step, *args):
    """The AtomicFunction of an eager call. `get_concrete_function` would build the graph for other callers too."""
    forms = variants_of(_tf.Function._get_concrete_function_garbage_collected(step, *args))
    return forms.bare if forms and forms.bare else step.get_concrete_function(*args)._inference_function


def graph_that_runs(step, *args):
    return function_that_runs(step, *args).graph


def watch_of(variable):
    (watch,) = watching([vars(variable)["_handle"]])
    return watch


def whole_table_ops(step, *args, rows=ROWS):
    """The ops that give a tensor as long as the table, in any function but a flush or a pass that the log tells of."""
    graph = graph_that_runs(step, *args)
    ends = [*(tensor.op for tensor in graph.outputs), *graph.control_outputs]
    needed = {op.name for op in walk(ends, lambda op: [*(tensor.op for tensor in op.inputs), *op.control_inputs])}
    proto = graph.as_graph_def(add_shapes=True)
    bodies = {function.signature.name: function.node_def for function in proto.library.function}

    def look_in(nodes, function="", is_main=False):
        for node in nodes:
            if is_main and node.name not in needed:
                continue  # as a custom gradient or a vectorized map leaves behind, and TensorFlow prunes
            if any(shape.dim and shape.dim[0].size == rows for shape in node.attr["_output_shapes"].list.shape):
                yield node.op
            is_sweep = node.op == "While" and "graphfix" in function + node.name  # the flush of a compiled step
            called = [function.name for attr in node.attr.values() for function in (attr.func, *attr.list.func)]
            for name in called:
                if name and not (is_sweep or any(f"graphfix_{job}" in name for job in ("flush", "pass", "total"))):
                    body = bodies.get(name) or _tf.context.context().get_function_def(name).node_def
                    yield from look_in(body, name if "graphfix_compiled" in name else "")

    return list(look_in(proto.node, is_main=True))


@contextlib.contextmanager
def with_costs(**changes):
    """For every kind of device."""
    with mock.patch.multiple(
        costs, **{name: dataclasses.replace(getattr(costs, name), **changes) for name in ("CPU", "GPU")}
    ):
        yield


@contextlib.contextmanager
def without_kernels():
    """As where the kernels were not built, but with no remark on that. Small tables get what large ones do."""
    with (
        mock.patch.object(native_choice, "is_place_for_kernels", lambda *_: False),
        with_costs(compiled_pass=0),
        mock.patch.object(flushing, "PIECE_ELEMENTS", 300 * WIDTH),  # so that the last piece is short
    ):
        yield


def native_ops(step, *args):
    """Those that take tables."""
    proto = graph_that_runs(step, *args).as_graph_def()
    nodes = (node for nodes in (proto.node, *(f.node_def for f in proto.library.function)) for node in nodes)
    return sorted(node.op for node in nodes if node.op.startswith("Graphfix") and node.op != "GraphfixMerge")


def adam():
    return keras.optimizers.Adam(0.01)


def stored(handle):
    """What the variable holds, by a read that no hook can catch."""
    return xla.run(_reader(), handle.device, handle)[0].numpy()


@functools.cache
def _reader():
    return xla.traced(lambda handle: tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32), HANDLE)
