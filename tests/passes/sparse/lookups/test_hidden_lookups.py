"""However a lookup is spelt, a step costs its rows and gives dense training's weights."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import remarks
from training import (
    ROWS,
    WIDTH,
    adam,
    assert_same_state,
    assert_trains_as_dense,
    batches,
    native_ops,
    pair,
    whole_table_ops,
)

import graphfix

ANY_BATCH = {"input_signature": [tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, 1])]}
BATCH = batches(1)[0]


def fit(rows, targets):
    return tf.reduce_sum(tf.square(tf.tanh(tf.reshape(rows, [-1, WIDTH])) - tf.reduce_mean(targets)))


def hot(ids):
    return tf.one_hot(ids, ROWS)


def features(ids):
    places = tf.cast(tf.stack([tf.range(tf.size(ids)) // 2, ids], 1), tf.int64)
    return tf.SparseTensor(places, tf.cast(ids % 3 + 1, tf.float32), [tf.cast(tf.size(ids), tf.int64) // 2, ROWS])


SPELLINGS = {
    "one-hot matmul": lambda w, i: hot(i) @ w,
    "ids out of range": lambda w, i: hot(tf.where(i % 5 == 0, i * (ROWS + 1) - 1, i)) @ w,
    "batched matmul": lambda w, i: hot(tf.reshape(i, [-1, 4])) @ w,
    "einsum": lambda w, i: tf.einsum("btk,kd->btd", hot(tf.reshape(i, [-1, 4])), w),
    "einsum, turned": lambda w, i: tf.transpose(tf.einsum("kd,bk->db", w, hot(i))),
    "tensordot": lambda w, i: tf.tensordot(hot(tf.reshape(i, [-1, 4])), w, 1),
    "Keras's one-hot": lambda w, i: keras.ops.matmul(keras.ops.one_hot(i, ROWS), w),
    "SparseTensor": lambda w, i: tf.sparse.sparse_dense_matmul(features(i), w),
    "segment_sum": lambda w, i: tf.sparse.segment_sum(w, i, tf.range(tf.size(i)) // 5),
    "segment_mean": lambda w, i: tf.sparse.segment_mean(w, i, tf.range(tf.size(i)) // 5),
    "segment_sqrt_n": lambda w, i: tf.sparse.segment_sqrt_n(w, i, tf.range(tf.size(i)) // 5, num_segments=7),
    "index": lambda w, i: w[i[0]] * w[-1 - i[1]] + w[3, 2],
    "recompute_grad": lambda w, i: tf.recompute_grad(lambda scale: tf.gather(w, i) * scale)(tf.ones([WIDTH])),
}


@pytest.mark.parametrize("options", [{}, ANY_BATCH], ids=["fixed batch", "any batch"])
@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name, options):
    ours = assert_trains_as_dense(adam, batches(8), loss=lambda w, i, y: fit(SPELLINGS[name](w, i), y), options=options)
    assert "GraphfixUpdate" in native_ops(ours.step, *BATCH)


def test_the_zeros_of_a_one_hot_are_a_mask():
    table = tf.Variable(tf.tensor_scatter_nd_update(tf.ones([ROWS, WIDTH]), [[0, 0]], [np.nan]))

    def look_up(ids):
        return (hot(ids) @ table)[:, 0]

    np.testing.assert_array_equal(graphfix.optimize(look_up)(tf.constant([5, -1, ROWS, 0])), [1, 0, 0, np.nan])


def test_a_tape_around_the_step_still_gets_a_dense_gradient():
    table = tf.Variable(tf.ones([ROWS, WIDTH]))
    with tf.GradientTape() as tape:
        rows = graphfix.optimize(lambda ids: hot(ids) @ table)(tf.constant([1, 1]))
    np.testing.assert_array_equal(tape.gradient(rows, table)[:3, 0], [0, 2, 0])


def clipping_adam():
    return keras.optimizers.Adam(0.01, clipnorm=0.5)


BY_COLUMNS = {
    "gather": lambda w, i, y: fit(tf.transpose(tf.gather(w, tf.reshape(i, [-1, 4]), axis=1), [1, 2, 0]), y),
    "transposed": lambda w, i, y: fit(tf.gather(tf.transpose(w), i), y) + fit(tf.gather(tf.transpose(w), i // 2), y),
}
OPTIMIZERS = {"SGD": keras.optimizers.SGD, "Adam": clipping_adam, "Lion": keras.optimizers.Lion}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("name", BY_COLUMNS)
def test_a_table_that_is_looked_up_by_columns(name, optimizer):
    ours, dense = pair(OPTIMIZERS[optimizer], loss=BY_COLUMNS[name], shape=(WIDTH, ROWS))
    for data in (batches(6), batches(5, seed=1)):
        np.testing.assert_allclose(ours.run(data), dense.run(data), rtol=1e-4)
        np.testing.assert_allclose(tf.gather(ours.table, [2]), tf.gather(dense.table, [2]), atol=1e-5)
    assert_same_state(ours, dense)
    [remark] = remarks(ours.step, "sparse-apply")
    assert remark.outcome == "repaired" and remark.table.shape == (WIDTH, ROWS) and not remarks(ours.step, "dense-copy")


@pytest.mark.parametrize(
    ("options", "extra", "words"),
    [({"disable": ["native-kernels"]}, 0, "CPU kernels"), ({}, 1, "tells its axes apart")],
    ids=["no kernels", "a sum along one axis"],
)
def test_a_table_that_cannot_be_turned_stays_right_and_says_why(options, extra, words):
    def loss(w, i, y):
        return BY_COLUMNS["gather"](w, i, y) + (extra and tf.reduce_max(tf.reduce_sum(w, 0)))

    ours, dense = pair(adam, loss=loss, shape=(WIDTH, ROWS), options=options)
    ours.run(batches(4)), dense.run(batches(4))
    assert_same_state(ours, dense)
    assert words in remarks(ours.step, "sparse-apply", "declined")[0].message


CLIPS = {
    "by norm": lambda g: tf.clip_by_norm(g, 0.5),
    "by global norm": lambda g: tf.clip_by_global_norm([g], 0.5)[0][0],
    "by value": lambda g: tf.tanh(g),
}


@pytest.mark.parametrize("clip", CLIPS)
@pytest.mark.parametrize("mapped", [tf.vectorized_map, tf.map_fn])
def test_per_example_gradients(mapped, clip):
    def train(decorate):
        table, optimizer = tf.Variable(tf.random.stateless_normal([ROWS, WIDTH], [0, 1])), adam()

        def clipped(example):
            with tf.GradientTape() as tape:
                loss = fit(tf.gather(table, tf.cast(example, tf.int32)), 1.0)
            return CLIPS[clip](tf.convert_to_tensor(tape.gradient(loss, table)))

        def step(ids, _):
            optimizer.apply([tf.reduce_mean(mapped(clipped, tf.cast(tf.reshape(ids, [6, 4]), tf.float32)), 0)], [table])

        step = decorate(step, autograph=False)
        for batch in batches(5):
            step(*batch)
        return step, table.numpy()

    step, got = train(graphfix.optimize)
    np.testing.assert_allclose(got, train(tf.function)[1], atol=1e-5)
    if (mapped, clip) == (tf.vectorized_map, "by global norm"):  # TensorFlow falls back on a loop over whole tables
        return
    assert not whole_table_ops(step, *BATCH) and not whole_table_ops(step, *BATCH, rows=6 * ROWS)
