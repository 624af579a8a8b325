"""A sparse step gives dense results on the native kernels, and on TensorFlow's ops."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from training import (
    ROWS,
    assert_equal_to_dense,
    assert_same_state,
    assert_sparse,
    assert_trains_as_dense,
    batches,
    graph_that_runs,
    lookup_loss,
    native_ops,
    pair,
)

import graphfix
from graphfix.passes.sparse.updates import group_emitter

ANY_BATCH = {"input_signature": [tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, 1])]}


pytestmark = pytest.mark.usefixtures("path")


def clipping_adam():
    return keras.optimizers.Adam(0.01, clipnorm=1.0)


def assert_reads_once_and_writes_once(step, path, *args):
    assert native_ops(step, *args) == (["GraphfixLookup", "GraphfixUpdate"] if path == "kernels" else [])


def test_batches_of_any_size_past_a_flush(path):
    data = [*batches(260), *batches(2, size=0), *batches(5, size=90)]
    with mock.patch.object(group_emitter, "span_for", lambda *_: 128):
        assert_reads_once_and_writes_once(assert_trains_as_dense(clipping_adam, data, options=ANY_BATCH).step, path)


def by_largest(gradient):
    gradient = tf.convert_to_tensor(gradient)
    return gradient / tf.reduce_max(tf.abs(gradient))


def by_shifted_total(gradient):
    """The idle rows count too."""
    gradient = tf.convert_to_tensor(gradient)
    return gradient * 1e-3 / tf.reduce_sum(tf.square(gradient) + 1.0)


def twice(table, ids, targets):
    return lookup_loss(table, ids, targets) + lookup_loss(table, tf.cast(ids[:6], tf.int64) // 2, targets[:6])


def by_coordinates(table, ids, targets):
    return tf.reduce_sum(tf.square(tf.gather_nd(table, tf.stack([ids, ids % 3], 1)) - targets[:, 0]))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"transform": by_largest},
        {"transform": by_shifted_total},
        {"loss": twice},
        {"loss": by_coordinates},
    ],
)
def test_a_step_takes_one_op_to_read_and_one_to_write(options, path):
    ours = assert_trains_as_dense(clipping_adam, **options)
    assert_reads_once_and_writes_once(ours.step, path, *batches(1)[0])


@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm"])
def test_two_tables_with_the_same_ids_share_them(clip, path):
    def train(decorate):
        tables = [tf.Variable(tf.random.stateless_normal([ROWS, 8], [seed, 0])) for seed in (1, 2)]
        optimizer = keras.optimizers.Adam(0.01, **{clip: 1.0})

        @decorate
        def step(ids, targets):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(tf.gather(tables[0], ids) * tf.gather(tables[1], ids) - targets))
            optimizer.apply(list(map(tf.convert_to_tensor, tape.gradient(loss, tables))), tables)

        start = np.stack(tables)
        for batch in batches(20):
            step(*batch)
        return step, start, np.stack(tables)

    step, start, got = train(graphfix.optimize)
    assert_reads_once_and_writes_once(step, path, *batches(1)[0])
    assert_equal_to_dense(got, train(tf.function)[2], start)


def test_a_batch_that_touches_every_row_has_no_idle_zero():
    def by_least(gradient):
        gradient = tf.convert_to_tensor(gradient)
        return gradient * tf.reduce_min(tf.abs(gradient))

    rows = 8209
    ours, dense = pair(lambda: keras.optimizers.SGD(0.1, 0.9), transform=by_least, shape=(rows, 8), options=ANY_BATCH)
    data = [(tf.range(rows), tf.fill([rows, 1], 2.0))] * 3
    ours.run(data), dense.run(data)
    assert_sparse(ours.step)
    assert_same_state(ours, dense)


@pytest.mark.parametrize("options", [{}, ANY_BATCH], ids=["fixed batch", "any batch"])
def test_an_id_out_of_range_is_still_refused(options):
    ours, dense = pair(clipping_adam, options=options)
    ours.run(batches(4)), dense.run(batches(4))
    ids, targets = batches(1)[0]
    for bad in (-1, ROWS):
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"= {bad} is not in"):
            ours.step(tf.tensor_scatter_nd_update(ids, [[5]], [bad]), targets)
    assert_same_state(ours, dense)


@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm"])
def test_a_nan_spoils_the_touched_rows_that_it_spoils_in_a_dense_step(clip):
    ours, dense = pair(lambda: keras.optimizers.Adam(0.01, **{clip: 1.0}))
    ids, targets = batches(1)[0]
    for trainer in (ours, dense):
        trainer.step(ids, tf.tensor_scatter_nd_update(targets, [[0, 0]], [np.nan]))
    np.testing.assert_array_equal(*(np.isnan(trainer.table.numpy()[ids]) for trainer in (ours, dense)))


def test_a_clipped_gradient_is_merged_by_a_kernel_if_there_are_any(path):
    step = assert_trains_as_dense(clipping_adam).step
    ops = {op.type for op in graph_that_runs(step, *batches(1)[0]).get_operations()}
    assert ops & {"GraphfixMerge", "Unique"} == {"GraphfixMerge" if path == "kernels" else "Unique"}
