"""A tf.data pipeline can read a table where no hook runs."""

import gc

import numpy as np
import pytest
import tensorflow as tf
from support import remarks
from training import (
    Trainer,
    adam,
    assert_equal_to_dense,
    assert_sparse,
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


def reading(table):
    """With no prefetching, each element is the table at the moment at which it is asked for."""
    options = tf.data.Options()
    options.autotune.enabled = options.experimental_optimization.inject_prefetch = False
    read = tf.autograph.experimental.do_not_convert(lambda _: table + 0)
    return tf.data.Dataset.range(99).map(read).with_options(options), options


def returned_iterator(table):
    return tf.function(lambda: iter(reading(table)[0]), autograph=False)()


def returned_dataset(table):
    return tf.function(lambda: reading(table)[0], autograph=False)().with_options(reading(tf.zeros([]))[1])


def interleaved(table):
    dataset, options = reading(table)
    return tf.data.Dataset.from_tensor_slices([dataset] * 2).interleave(lambda x: x, 1).with_options(options)


def captured_by_another(table):
    dataset, options = reading(table)
    return tf.data.Dataset.range(1).flat_map(lambda _: dataset).with_options(options)


def as_an_element(table):
    return next(iter(tf.data.Dataset.from_tensors(reading(table)[0]))).with_options(reading(tf.zeros([]))[1])


@pytest.mark.parametrize("make", [returned_iterator, returned_dataset, interleaved, captured_by_another, as_an_element])
@pytest.mark.parametrize(("made", "opened"), [(0, 0), (0, 4), (4, 4)], ids=["early", "opened late", "late"])
def test_a_pipeline_that_hides_its_table_sees_current_rows(make, made, opened):
    ours, dense = pair(adam)
    ours.run(DATA[:made])
    pipeline = make(ours.table)
    gc.collect(0)
    ours.run(DATA[made:opened])
    iterator = iter(pipeline)
    del pipeline
    ours.run(DATA[opened:8]), dense.run(DATA[:8])
    assert_equal_to_dense(next(iterator).numpy(), dense.table.numpy(), dense.start)
    if not opened:
        assert "tf.data" in remarks(ours.step, "sparse-apply", "declined")[0].message


def test_a_hidden_pipeline_that_is_older_than_the_table_cannot_read_it():
    iterators = [iter(make(tf.zeros([]))) for make in (returned_iterator, interleaved)]
    trainer = Trainer(graphfix.optimize(autograph=False), adam)
    trainer.run(DATA[:2]), next(iterators[0]), next(iterators[1]), trainer.run(DATA[:2])
    assert_sparse(trainer.step)
    assert watch_of(trainer.table).has_stepped


def test_ordinary_open_pipelines_leave_the_table_deferred(strategy):
    trainer = Trainer(graphfix.optimize(autograph=False), adam)
    numbers = tf.data.Dataset.range(8)
    pipelines = [
        tf.data.Dataset.from_tensor_slices(tf.ragged.constant([[1], [2, 3]])),
        tf.data.Dataset.sample_from_datasets([numbers, numbers]),
        numbers.window(2).flat_map(lambda window: window.batch(2)),
        numbers.apply(tf.data.experimental.prefetch_to_device("CPU:1")),
        strategy.experimental_distribute_dataset(numbers.batch(2)),
    ]
    iterators = list(map(iter, pipelines))
    trainer.run(DATA[:2]), [next(iter(x)) for x in (*pipelines, *iterators)], trainer.run(DATA[:2])
    assert_sparse(trainer.step)
    assert watch_of(trainer.table).has_stepped


def test_a_distributed_iterator_that_reads_the_table_keeps_it_dense(strategy):
    trainer = Trainer(graphfix.optimize(autograph=False), adam)
    iterator = iter(strategy.distribute_datasets_from_function(lambda _: reading(trainer.table)[0]))
    trainer.run(DATA[:2]), next(iterator)
    assert "reads the table" in remarks(trainer.step, "sparse-apply", "declined")[0].message


def test_a_dataset_that_is_an_argument_of_the_step_sees_the_steps_own_update():
    ours, dense = pair(adam)

    @graphfix.optimize(autograph=False)
    def step(dataset, *batch):
        ours.body(*batch)
        with tf.control_dependencies(tf.compat.v1.get_default_graph().get_operations()):
            return dataset.take(1).get_single_element()

    dataset = reading(ours.table)[0]
    seen = [step(dataset, *batch) for batch in DATA[:6]]
    dense.run(DATA[:6])
    assert_equal_to_dense(seen[-1].numpy(), dense.table.numpy(), dense.start)


def test_an_iterator_that_only_a_traced_function_still_holds():
    ours, dense = pair(adam)
    iterators = [iter(reading(ours.table)[0])]
    take = tf.function(lambda: next(iterators[0]), autograph=False).get_concrete_function()
    iterators.clear()
    ours.run(DATA[:6]), dense.run(DATA[:6])
    assert_equal_to_dense(take().numpy(), dense.table.numpy(), dense.start)
