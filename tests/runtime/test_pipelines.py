"""A tf.data pipeline can read a table where no hook runs."""

import numpy as np
import pytest
import tensorflow as tf
from support import remarks
from training import (
    Trainer,
    adam,
    assert_equal_to_dense,
    batches,
    pair,
    stored,
    watch_of,
)

import graphfix

DATA = batches(12)


def test_a_pipeline_that_captures_the_table_stops_the_deferring():
    ours, dense = pair(adam)
    table = ours.table
    dataset = tf.data.Dataset.range(5).map(lambda _: table + 0).with_options(tf.data.Options())
    ours.run(DATA[:6]), dense.run(DATA[:6])
    assert_equal_to_dense(next(iter(dataset)).numpy(), dense.table.numpy(), dense.start)
    ours.run(DATA[6:]), dense.run(DATA[6:])
    assert_equal_to_dense(stored(vars(table)["_handle"]), dense.table.numpy(), dense.start)


def sum_of_rows(table):
    """As a retrieval metric scores all candidates."""
    rows = tf.data.Dataset.range(64).map(lambda row: tf.gather(table, row))
    return lambda: rows.reduce(tf.zeros(table.shape[1:]), tf.add)


@pytest.mark.parametrize("traced_early", [False, True])
def test_a_pipeline_that_only_a_graph_runs_sees_current_rows_and_the_deferring_goes_on(traced_early):
    ours, dense = pair(adam)
    totals = [tf.function(sum_of_rows(trainer.table)) for trainer in (ours, dense)]
    if traced_early:
        totals[0]()
    for _ in range(2):
        ours.run(DATA[:6]), dense.run(DATA[:6])
        assert watch_of(ours.table).has_stepped
        np.testing.assert_allclose(totals[0](), totals[1](), atol=1e-4)


@pytest.mark.parametrize("inside", [False, True], ids=["an open iterator", "run by the step"])
def test_a_pipeline_that_reads_the_table_during_training_keeps_it_dense(inside):
    def train(decorate, **options):
        trainer = Trainer(lambda body: body, adam, **options)
        total = sum_of_rows(trainer.table)
        dataset = tf.data.Dataset.range(12).map(lambda _: trainer.table[:1000, 0])
        stream = None if inside else iter(dataset)
        step = decorate(lambda *batch: (trainer.body(*batch), total() if inside else next(stream))[1])
        for batch in DATA[:12]:
            step(*batch)
        return step, trainer

    step, ours = train(graphfix.optimize)
    assert "tf.data pipeline" in remarks(step, "sparse-apply", "declined")[0].message
    dense = train(tf.function, densify=True)[1]
    assert_equal_to_dense(stored(vars(ours.table)["_handle"]), dense.table.numpy(), dense.start)


def test_a_pipeline_that_a_function_returns_stops_the_deferring(caplog):
    ours, dense = pair(adam)
    ours.run(DATA[:6]), dense.run(DATA[:6])
    dataset = tf.function(lambda: tf.data.Dataset.range(1).map(lambda _: ours.table + 0))()
    ours.run(DATA[6:12]), dense.run(DATA[6:12])
    assert_equal_to_dense(next(iter(dataset)).numpy(), dense.table.numpy(), dense.start)
    assert "from now on its updates are dense" in caplog.text


@pytest.mark.parametrize(("walk", "outcome"), [(lambda dataset: dataset, "declined"), (iter, "repaired")])
def test_a_loop_over_a_dataset_inside_the_step(walk, outcome):
    ours, dense = pair(adam)
    dataset = tf.data.Dataset.from_tensor_slices(tuple(map(tf.stack, zip(*DATA))))

    @graphfix.optimize
    def epoch():
        for batch in walk(dataset):
            ours.body(*batch)

    epoch(), dense.run(DATA)
    (remark,) = remarks(epoch, "sparse-apply")
    assert remark.outcome == outcome and ("iter(dataset)" in remark.advice) == (outcome == "declined")
    assert_equal_to_dense(ours.table.numpy(), dense.table.numpy(), dense.start)
