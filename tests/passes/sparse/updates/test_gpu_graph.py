"""The graph that is made for a GPU, examined and run on a CPU."""

import dataclasses
import re
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import remarks, with_rules
from training import (
    ROWS,
    Trainer,
    assert_same_state,
    assert_sparse,
    batches,
    function_that_runs,
    with_costs,
)

from graphfix import _tf
from graphfix._analysis.kernels import find_kernel
from graphfix._ir.live import read_concrete_function
from graphfix._ir.ops import op_def
from graphfix._ir.paths import walk
from graphfix._pipeline import make_pipeline
from graphfix._tracing.function import adopt
from graphfix.passes import RULES
from graphfix.passes.sparse.rows import costs, merging

DATA = batches(10)
# The host must see the device's result to size an output, or to choose what runs next.
WAITS = {"Unique", "Where", "If", "StatelessIf", "While", "StatelessWhile", "Range", "DynamicPartition"}
FREE = {"Const", "Identity", "NoOp", "ReadVariableOp", "Reshape", "ExpandDims", "Shape", "Size", "VariableShape"}


def clipping_adam():
    return keras.optimizers.Adam(0.01, clipnorm=1.0)


@pytest.fixture(autouse=True)
def small_tables():
    with with_costs(fixed=1):
        yield


def uncompiled_ops(step):
    """Those that launch something, with each compiled call counted once."""

    def uncompiled(function):
        return [child for child in function.children if "_XlaMustCompile" not in child.cached_definition.attr]

    reached = walk([function_that_runs(step, *DATA[0])], uncompiled)
    return [node.op for function in reached for node in function.cached_definition.node_def if node.op not in FREE]


def test_the_step_never_waits_for_the_device_and_launches_no_more_than_stock():
    ours = Trainer(with_rules(*RULES, target="gpu"), clipping_adam)
    dense, stock = Trainer(tf.function, clipping_adam, densify=True), Trainer(tf.function, clipping_adam)
    ours.run(DATA), dense.run(DATA)
    assert_sparse(ours.step)
    assert_same_state(ours, dense)
    assert not remarks(ours.step, "host-trip")
    assert not WAITS.intersection(uncompiled_ops(ours.step))
    assert len(uncompiled_ops(ours.step)) <= len(uncompiled_ops(stock.step))


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (clipping_adam, {"input_signature": [tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, 1])]}),
        (keras.optimizers.Nadam, {}),
        (keras.optimizers.Nadam, {"jit_compile": True}),
        (keras.optimizers.Adagrad, {}),
    ],
    ids=["any batch", "flushing in the graph", "compiled", "no deferral"],
)
def test_it_equals_dense_past_a_flush(make, options):
    ours, dense = Trainer(with_rules(*RULES, target="gpu", **options), make), Trainer(tf.function, make, densify=True)
    data = batches(260) + batches(2, size=70 if "input_signature" in options else 24)
    ours.run(data), dense.run(data)
    assert_sparse(ours.step)
    assert_same_state(ours, dense)


def test_the_scatters_into_tables_are_marked_as_unique_and_work_in_place():
    ours = Trainer(with_rules(*RULES, target="gpu", jit_compile=True), clipping_adam)
    bare, captured = function_that_runs(ours.step, *DATA[0]), ours.step.get_concrete_function(*DATA[0]).captured_inputs
    arguments = [*DATA[0], *captured, *bare.state]

    def table_sized(stage, op):
        program = _tf.context.context().get_compiler_ir("/device:CPU:0", None, bare.name, arguments, [], stage)
        return [line for line in program.decode().splitlines() if f"[{ROWS}" in line and f" {op}(" in line]

    assert ["unique_indices=true" in line for line in table_sized("hlo", "scatter")] == [True] * 4
    assert not table_sized("optimized_hlo", "copy")


def test_a_wide_id_out_of_range_lands_on_no_row():
    distinct, places = merging._merge_on_gpu(tf.constant([2**32 + 5, 7, -1, 7], tf.int64), ROWS)
    assert 5 not in distinct.numpy()
    np.testing.assert_array_equal(places.numpy() < 0, [True, False, True, False])
    assert distinct.numpy()[places[1]] == distinct.numpy()[places[3]] == 7


@pytest.mark.parametrize("optimizer", [keras.optimizers.SGD, keras.optimizers.Adagrad])
def test_a_wide_id_reaches_no_plain_scatter(optimizer):
    """A GPU's kernel would narrow it. A CPU's refuses it, and so tells which id it was given."""

    def loss(table, ids):
        return tf.reduce_sum(tf.gather(table, ids % ROWS))

    wide = tf.constant([2**32 + 5], tf.int64)
    trainer = Trainer(
        lambda body: adopt(tf.function(body, autograph=False), make_pipeline(target="gpu", may_compile=False)),
        optimizer,
        loss,
        transform=lambda gradient: tf.IndexedSlices(gradient.values, wide, gradient.dense_shape),
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"= {ROWS} is not in"):
        trainer.step(wide)
    assert_sparse(trainer.step)


def test_the_merge_has_no_scatter_that_determinism_makes_serial():
    """XLA keeps a scatter parallel if its result cannot depend on the order of its updates."""
    merge = tf.function(lambda ids: merging._merge_on_gpu(ids, ROWS), jit_compile=True, autograph=False)
    program = merge.experimental_get_compiler_ir(tf.range(64, dtype=tf.int64))("hlo")
    combiners = re.findall(r" scatter\(.*to_apply=%?([\w.-]+)", program)
    roots = [re.search(rf"^%?{re.escape(name)} .*?ROOT \S+ = \S+ (\w+)", program, re.S | re.M)[1] for name in combiners]
    assert sorted(roots) == ["maximum", "minimum"]


@pytest.mark.parametrize(("size", "padded"), [(0, 64), (64, 64), (65, 128), (1000, 1024)])
def test_a_batch_of_unknown_size_is_padded_by_ops_that_a_gpu_runs_on_the_host(size, padded):
    merge = tf.function(lambda ids: merging._merge_on_gpu(ids, ROWS), autograph=False)
    concrete = merge.get_concrete_function(tf.TensorSpec([None], tf.int64))
    distinct, places = concrete(tf.range(size, dtype=tf.int64))
    assert len(distinct) == padded
    np.testing.assert_array_equal(tf.gather(distinct, places), range(size))
    nodes = read_concrete_function(concrete).main.nodes.values()
    on_sizes = [node for node in nodes if node.op != "Const" and any(x.dtype == tf.int32 for x in node.outputs)]
    assert on_sizes
    for node in on_sizes:
        assert op_def(node.op).output_arg[0].name in find_kernel(node, "GPU").host_memory_arg, node.op


def test_an_accumulator_is_cleared_by_whole_rows():
    """A GPU's scatter of one scalar overflows on a table of 2**31 elements."""
    trainer = Trainer(with_rules(*RULES, target="gpu"), lambda: keras.optimizers.SGD(gradient_accumulation_steps=2))
    functions = walk([function_that_runs(trainer.step, *DATA[0])], lambda function: function.children)
    scatters = [op for each in functions for op in each.graph.get_operations() if op.type == "ResourceScatterUpdate"]
    assert scatters and all(op.inputs[2].shape.rank != 0 for op in scatters)


@pytest.mark.parametrize(
    ("fixed", "sparse", "cause"), [(1, "exact", None), (2**24, "exact", "too small"), (1, "immediate", "never defers")]
)
def test_an_update_that_tf_keras_compiles_becomes_sparse_or_stays_compiled(fixed, sparse, cause):
    def compiling_adam():
        optimizer = tf_keras.optimizers.Adam(0.01)
        optimizer.jit_compile = True  # as on a machine with a GPU
        return optimizer

    pipeline = make_pipeline(target="gpu", sparse=sparse)
    ours = Trainer(lambda body: adopt(tf.function(body, autograph=False), pipeline), compiling_adam)
    dense = Trainer(tf.function(autograph=False), compiling_adam, densify=True)
    with mock.patch.object(costs, "GPU", dataclasses.replace(costs.GPU, fixed=fixed)):
        ours.run(DATA), dense.run(DATA)
    assert_same_state(ours, dense)
    declined = remarks(ours.step, outcome="declined")
    assert [cause in remark.message for remark in declined] == ([True] if cause else [])
    assert "AssignSubVariableOp" not in uncompiled_ops(ours.step)
