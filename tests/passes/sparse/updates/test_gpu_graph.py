"""The graph that is made for a GPU, examined and run on a CPU."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import remarks, with_rules
from training import ROWS, Trainer, assert_same_state, assert_sparse, batches, function_that_runs, with_costs

from graphfix import _tf
from graphfix._ir.paths import walk
from graphfix.passes import RULES
from graphfix.passes.sparse import merging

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
