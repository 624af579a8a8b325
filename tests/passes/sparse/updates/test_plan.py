"""The plan for a step's tables, read without running the step; and that groups of tables train as dense ones."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from training import ROWS, assert_equal_to_dense, batches, watch_of

import graphfix
from graphfix._analysis.base import Facts
from graphfix._engine import driver
from graphfix._engine.host import Host
from graphfix._engine.options import Options
from graphfix._ir.live import read_concrete_function
from graphfix._sparse_options import SparseOptions
from graphfix.passes import RULES
from graphfix.passes.sparse.updates.plan import Method
from graphfix.passes.sparse.updates.planning import make_plan

SHAPES = {"wide": (ROWS, 8), "other": (2 * ROWS, 8), "narrow": (8 * ROWS, 1), "small": (50, 8)}


def model(rates=(0.01,), chained=False, **options):
    """With several rates, the tables take turns among optimizers. If `chained`, ids come from looked-up rows."""
    tables = [tf.Variable(tf.random.stateless_normal(shape, [0, 1]), name=name) for name, shape in SHAPES.items()]
    optimizers = [keras.optimizers.Adam(rate, **options) for rate in rates]
    for index, optimizer in enumerate(optimizers):
        optimizer.build(tables[index :: len(rates)])

    def step(ids, targets):
        with tf.GradientTape() as tape:
            loss = 0.0
            for table in tables:
                rows = tf.gather(table, ids % table.shape[0])
                loss += tf.reduce_sum(tf.square(rows - targets))
                ids = ids + tf.cast(rows[:, 0] > 9, tf.int32) if chained else ids
        gradients = list(map(tf.convert_to_tensor, tape.gradient(loss, tables)))
        for index, optimizer in enumerate(optimizers):
            optimizer.apply(gradients[index :: len(rates)], tables[index :: len(rates)])

    return tables, step


def plan_of(step, sparse="exact", **options):
    module = read_concrete_function(tf.function(step, autograph=False).get_concrete_function(*batches(1)[0]))
    options = Options(**{"host": Host()} | options).having(SparseOptions(sparse))
    driver.run(module, list(itertools.takewhile(lambda rule: rule.name != "sparse-apply", RULES)), options)
    return make_plan(Facts(module), options)


def batch_names(plan):
    return [[[table.record.name for table in batch] for batch in group.batches[0]] for group in plan.groups]


def test_tables_under_one_optimizer_share_a_history_and_those_of_one_width_their_arithmetic():
    plan = plan_of(model()[1])
    assert [table.method for table in plan.tables] == [Method.DEFERRED] * 3 + [Method.ONE_PASS]
    assert "so small" in plan.tables[-1].reason
    assert batch_names(plan) == [[["wide", "other"], ["narrow"]], [["small"]]]


def test_another_rate_is_another_history():
    assert batch_names(plan_of(model(rates=(0.01, 0.02))[1])) == [[["wide"], ["narrow"]], [["other"]], [["small"]]]


def test_tables_whose_ids_come_from_each_other_are_loaded_apart():
    assert batch_names(plan_of(model(chained=True)[1])) == [[["wide"]], [["other"]], [["narrow"]], [["small"]]]


@pytest.mark.parametrize(
    ("options", "words"), [({"host": None}, "does not call itself"), ({"target": "gpu"}, "too small")], ids=str
)
def test_the_caller_and_the_device_bear_on_the_plan(options, words):
    plan = plan_of(model()[1], **options)
    assert not plan.groups and words in plan.tables[0].reason


@pytest.mark.parametrize(
    ("options", "jit_compile"), [({"clipnorm": 1.0}, None), ({"chained": True}, None), ({}, True)], ids=str
)
def test_groups_train_as_dense_tables_and_a_new_shape_keeps_their_state(options, jit_compile):
    def train(decorate):
        tables, step = model(**options)
        start, step = (
            [table.numpy() for table in tables],
            decorate(step, reduce_retracing=True, jit_compile=jit_compile),
        )
        for batch in (*batches(9), *batches(2, size=5)):
            step(*batch)
        return tables, start, step

    (tables, start, _step), (dense, _, _) = train(graphfix.optimize), train(tf.function)
    assert len({watch_of(table) for table in tables[:3]}) == (3 if "chained" in options else 1)
    np.testing.assert_array_equal(watch_of(tables[0]).clock.read()[:2], [11, 0])
    for got, want, first in zip(tables, dense, start):
        assert_equal_to_dense(got.numpy(), want.numpy(), first)
