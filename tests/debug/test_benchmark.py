"""Nothing here depends on how long anything takes."""

import json
import math
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import op_types, with_rules

import graphfix
from graphfix._debug import benchmark
from graphfix._engine.rules import Declined, Promise, rule
from graphfix._log.outline import table_groups
from graphfix._log.remarks import TableRecord


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    monkeypatch.setattr(benchmark, "_ROUND_SECONDS", 0)


def test_a_model_on_a_dataset_is_left_as_it_was():
    layers = [keras.Input([], dtype="int32"), keras.layers.Embedding(70_000, 1), keras.layers.Dropout(0.5)]
    model = keras.Sequential(layers)
    model.compile(keras.optimizers.SGD(momentum=0.9), "mse")
    data = tf.data.Dataset.from_tensor_slices((np.arange(7), np.ones(7))).batch(3)
    graphfix.optimize(model).train_on_batch(np.arange(3), np.ones(3))

    def state():
        variables = [
            variable.numpy() for variable in model.variables + model.optimizer.variables + model.metrics_variables
        ]
        return variables, random.getstate(), np.random.get_state(), graphfix.report(model).remarks

    tf.random.set_seed(1)
    before, number = state(), tf.random.uniform([])
    tf.random.set_seed(1)
    report = graphfix.benchmark(model, data)
    assert tf.random.uniform([]) == number
    tf.random.set_seed(None)
    np.testing.assert_equal(state(), before)
    assert "first 3 batches" in str(report) and not report.remarks
    timings = json.loads(report.to_json())["timings"]
    assert all(timings[f"{side}_{step}_step"] > 0 for side in ("stock", "graphfix") for step in ("first", "warm"))


def test_both_sides_see_every_batch_from_the_same_start():
    total, seen = tf.Variable(0), []

    def step(x, y):
        tf.numpy_function(lambda value: seen.append(int(value)), [total.assign_add(x * y)], [])

    graphfix.benchmark(step, tf.data.Dataset.from_tensor_slices(([1, 10, 100], [1, 1, 1])))
    assert [seen.pop(), seen.pop()] == [1, 1]  # one step of each, for the distance from stock
    assert seen[:4] == [1, 2, 12, 112] and seen[: len(seen) // 2] == seen[len(seen) // 2 :] and total == 0


def test_a_step_that_stock_cannot_run_is_timed_alone():
    report = graphfix.benchmark(lambda x: tf.cond(x > 0, lambda: x, lambda: -x), tf.ones(3))
    assert "fails under tf.function" in str(report) and "one repeated batch" in str(report)
    assert "stock_warm_step" not in report.timings


def test_it_names_a_dense_table_and_times_the_step_without_it():
    @rule("stays-dense", on="AssignSubVariableOp", promise=Promise.ONLY_WARNS)
    def stays_dense(node, context):
        return Declined("Dense.", "Drop the penalty.", table=TableRecord("items", (50, 2), "dense", "an L2 penalty"))

    table, count = tf.Variable(tf.ones([50, 2])), tf.Variable(0)

    def train(ids):
        loss = tf.reduce_max(tf.gather(table, ids)) + tf.reduce_sum(table * table)
        table.assign_sub(0.1 * table), count.assign_add(1)
        return loss

    step, ids = with_rules(stays_dense)(train), tf.range(3)
    (remark,) = graphfix.benchmark(step, ids).remarks
    assert "'items' (50 x 2): an L2 penalty. Changing that would save" in remark.message
    assert remark.advice == "Drop the penalty."
    step.get_concrete_function(ids)
    (group,) = table_groups(graphfix.report(step).remarks)
    ops = set(op_types(with_rules(benchmark._without(group))(train).get_concrete_function(ids)))
    assert {"ResourceGather", "AssignAddVariableOp"} <= ops and not {"ReadVariableOp", "AssignSubVariableOp"} & ops


@pytest.mark.parametrize(
    ("ours", "steps"),
    [((21, 0, 1, 0), 9), ((21, 2, 1, 2), 11), ((1, 0, 1, 0), 1), ((1, 0, 4, 0), math.inf)],
)
def test_the_step_from_which_graphfix_is_ahead(ours, steps):
    """Stock has taken 6 + 3 (n - 1) after n steps. The first row, 21 + (n - 1), is less from n = 9."""
    assert benchmark.break_even(benchmark._Times(6, 0, 3, 0), benchmark._Times(*ours)) == steps
