"""Lookups as people write them, trained with an optimizer that defers idle rows."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import op_types, remarks
from training import (
    ROWS,
    WIDTH,
    assert_equal_to_dense,
    assert_same_state,
    assert_sparse,
    assert_trains_as_dense,
    batches,
    pair,
    watch_of,
)

import graphfix


def momentum():
    """Idle rows move, as under Adam, but the step is quicker to trace."""
    return keras.optimizers.SGD(0.01, 0.9, clipnorm=5.0)


def fit(rows, targets):
    return tf.reduce_sum(tf.square(tf.tanh(rows) - tf.reduce_mean(targets)))


def ragged(ids):
    return tf.RaggedTensor.from_row_lengths(ids, [3, 0, 20, 1])


def in_a_loop(table, ids, targets):
    total = 0.0
    for start in tf.range(3):
        total += fit(tf.gather(table, ids[start::3]), targets)
    return total


def in_a_branch(table, ids, targets):
    return tf.cond(targets[0, 0] > 0, lambda: fit(tf.gather(table, ids), targets), lambda: tf.reduce_sum(targets))


def in_both_branches(table, ids, targets):
    return tf.cond(
        targets[0, 0] > 0, lambda: fit(tf.gather(table, ids), targets), lambda: fit(tf.gather(table, ids[:5]), -targets)
    )


def mined(table, ids, targets):
    rows = tf.gather(table, ids)
    hardest = tf.gather(ids, tf.argsort(tf.cast(rows[:, 0] > 5, tf.int32), stable=True))[:4] // 2
    return fit(rows, targets) + fit(tf.gather(table, hardest), targets)


tower = tf.function(lambda table, ids: tf.tanh(tf.gather(table, ids)))

LOOKUPS = {
    "read twice": lambda w, i, y: fit(tf.gather(w, i), y) + fit(tf.gather(w, i[:7] // 2), -y),
    "ids of rank 3": lambda w, i, y: fit(tf.gather(w, tf.reshape(i, [2, 3, 4])), y),
    "one id": lambda w, i, y: fit(tf.gather(w, i[0]), y),
    "int16": lambda w, i, y: fit(keras.ops.take(w, tf.cast(tf.cast(i, tf.int16), tf.int32), axis=0), y),
    "wrapped negative ids": lambda w, i, y: fit(keras.ops.take(w, i - 5, axis=0), y),
    "max_norm": lambda w, i, y: fit(tf.nn.embedding_lookup(w, i, max_norm=0.2), y),
    "ragged": lambda w, i, y: fit(tf.reduce_sum(tf.nn.embedding_lookup(w, ragged(i)), 1), y),
    "safe sparse": lambda w, i, y: fit(
        tf.nn.safe_embedding_lookup_sparse(w, ragged(tf.cast(i, tf.int64)).to_sparse()), y
    ),
    "bags from a read": lambda w, i, y: fit(keras.ops.take(w, ragged(i).to_sparse(), axis=0), y),
    "fused bags": lambda w, i, y: fit(tf.sparse.segment_sqrt_n(w, i, tf.range(24) // 5, 6, sparse_gradient=True), y),
    "gather_nd of rows": lambda w, i, y: fit(tf.gather_nd(w, i[:, None]), y),
    "gather_nd of elements": lambda w, i, y: fit(tf.gather_nd(w, tf.stack([i, tf.range(24) % WIDTH], 1)), y),
    "gather_nd of a read": lambda w, i, y: fit(tf.gather_nd(tf.identity(w), tf.stack([i, i % WIDTH], 1)), y),
    "called twice": lambda w, i, y: fit(tower(w, i), y) + fit(tower(w, i // 3), y),
    "ids that depend on rows": mined,
    "in a loop": in_a_loop,
    "in a branch": in_a_branch,
    "in both branches": in_both_branches,
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_lookups(name):
    ours = assert_trains_as_dense(momentum, batches(15), loss=LOOKUPS[name], options={"autograph": name == "in a loop"})
    ours.step(*batches(1)[0])
    stamps = watch_of(ours.table).stores[0].stamps.read().numpy()
    assert np.count_nonzero(stamps == stamps.max()) <= 48, "more rows were touched than the batch names"


@pytest.mark.parametrize("name", ["read twice", "gather_nd of a read", "in a branch"])
def test_compiled_lookups(name):
    assert_trains_as_dense(momentum, batches(15), loss=LOOKUPS[name], options={"jit_compile": True})


def test_a_lookup_in_a_compiled_loop_stays_right_and_says_why():
    def loss(table, ids, targets):
        def body(index, total):
            return index + 1, total + fit(tf.gather(table, tf.reshape(ids, [3, 8])[index]), targets)

        return tf.while_loop(lambda index, _: index < 3, body, (0, 0.0), maximum_iterations=3)[1]

    ours, dense = pair(momentum, loss=loss, options={"jit_compile": True})
    ours.run(batches(5)), dense.run(batches(5))
    assert "before the loop" in remarks(ours.step, "sparse-loops", "declined")[0].advice
    assert_same_state(ours, dense)


def test_ids_of_unknown_rank():
    def loss(table, ids, targets):
        shapeless = tf.compat.v1.placeholder_with_default(tf.reshape(ids // 2, [4, 6]), None)
        return fit(tf.gather(table, ids) * tf.stop_gradient(tf.reshape(tf.gather(table, shapeless), [24, -1])), targets)

    assert_trains_as_dense(momentum, batches(15), loss=loss)


def test_a_table_of_rank_one():
    ours, dense = pair(momentum, shape=[ROWS * WIDTH], loss=lambda w, i, y: fit(tf.gather(w, i), y))
    ours.run(batches(15)), dense.run(batches(15))
    assert_sparse(ours.step)
    assert_same_state(ours, dense)


def test_an_unknown_batch_size_and_an_empty_batch(jit_compile):
    signature = [tf.TensorSpec([None], tf.int32), tf.TensorSpec([None, 1])]
    data = [*batches(4), *batches(2, size=0), *batches(3, size=5)]
    assert_trains_as_dense(momentum, data, options={"input_signature": signature, "jit_compile": jit_compile})


def test_an_id_out_of_range_behaves_as_under_tf_function(jit_compile):
    ours, dense = pair(momentum, options={"jit_compile": jit_compile})
    data = batches(8)
    data[2] = tf.concat([[0, ROWS - 1], data[2][0][2:]], 0), data[2][1]
    for bad, trainer in itertools.product([-1, ROWS + 3], [ours, dense]):
        wild = tf.concat([[bad], data[4][0][1:]], 0), data[4][1]
        trainer.run(data[:4])
        if jit_compile:
            trainer.step(*wild)
        else:
            with pytest.raises(tf.errors.InvalidArgumentError):
                trainer.step(*wild)
            trainer.optimizer.iterations.assign(4)
        trainer.run(data[4:])
    assert_same_state(ours, dense)


def test_several_tables_under_a_sampled_loss():
    rows = 70_000

    def train(decorate, prepare):
        rng = np.random.default_rng(0)
        shapes = [rows, 2], [rows, 6], [rows]
        weights = [tf.Variable(rng.normal(0, 0.3, shape).astype(np.float32)) for shape in shapes]
        starts, optimizer = [w.numpy() for w in weights], keras.optimizers.RMSprop(0.05, global_clipnorm=0.5)

        @decorate
        def step(context, word, noise):
            sampled = noise, tf.fill([8, 1], 0.1), tf.fill([4], 0.1)
            with tf.GradientTape() as tape:
                hidden = tf.reshape(tf.nn.embedding_lookup(weights[0], context), [8, 6])
                loss = tf.reduce_mean(tf.nn.nce_loss(*weights[1:], word, hidden, 4, rows, sampled_values=sampled))
            optimizer.apply([prepare(g) for g in tape.gradient(loss, weights)], weights)

        for _ in range(10):
            step(*[tf.constant(rng.integers(30, size=shape)) for shape in ([8, 3], [8, 1], [4])])
        return step, [w.numpy() for w in weights], starts

    (step, got, starts), (_, want, _) = train(graphfix.optimize, lambda g: g), train(tf.function, tf.convert_to_tensor)
    assert_sparse(step)
    for arrays in zip(got, want, starts):
        assert_equal_to_dense(*arrays)


def test_a_keras_lookup_stops_reading_the_table_unless_all_of_it_is_needed():
    layer, ids = keras.layers.Embedding(ROWS, WIDTH), tf.constant([3, -1])
    layer.build()
    want = layer.get_weights()[0][[3, -1]]
    assert "ReadVariableOp" in op_types(tf.function(lambda i: layer(i)).get_concrete_function(ids))

    step = graphfix.optimize(lambda i: layer(i))
    np.testing.assert_array_equal(step(ids), want)
    assert "ReadVariableOp" not in op_types(step.get_concrete_function(ids))

    tied = graphfix.optimize(lambda i: layer(i) @ tf.transpose(layer.embeddings))
    tied(ids)
    assert not remarks(tied)


def test_a_lookup_keeps_its_place_before_a_write():
    table = tf.Variable(tf.ones([ROWS, WIDTH]))

    @graphfix.optimize
    def step(ids):
        before = table.read_value()
        table.scatter_add(tf.IndexedSlices(tf.ones([1, WIDTH]), ids))
        return tf.gather(before, ids), tf.gather(table.read_value(), ids)

    assert [rows.numpy().max() for rows in step(tf.constant([2]))] == [1, 2]
    assert remarks(step, "sparse-lookup", "repaired")
