import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from replicas import START, ReplicaTrainer, dense_run, fitted, ops_run_by, table_sized_ops, whole_batch_run
from support import remarks
from training import ROWS, assert_equal_to_dense, assert_sparse, batches, lookup_loss

import graphfix
from graphfix._ir.paths import walk
from graphfix.passes.sparse.shims import slices

DATA = batches(10, size=25)  # the shares have 13 and 12 ids


def adam():
    return keras.optimizers.Adam(0.01)


def adagrad():
    return keras.optimizers.Adagrad(0.01)


def tall_ops(trainer):
    return table_sized_ops(lambda: trainer.run(DATA[:1]))


def gathers_rows(trainer):
    """Whether replicas exchange slices. A dense gradient goes through an all-reduce instead."""
    return any(op.type == "CollectiveGatherV2" for op in ops_run_by(lambda: trainer.run(DATA[:1])))


def check(trainer, want):
    first, second = trainer.copies()
    np.testing.assert_array_equal(first, second)
    assert_equal_to_dense(first, want, START)
    assert_sparse(trainer.optimized)
    trainer.run(DATA[:2])  # a table that is read after every step is updated densely
    assert not tall_ops(trainer)


@pytest.mark.parametrize(
    ("make_optimizer", "per_replica"),
    [
        (lambda: keras.optimizers.SGD(0.01), False),
        (lambda: keras.optimizers.AdamW(0.01), True),
        (lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.RMSprop(0.01), initial_scale=2.0), False),
        (lambda: tf_keras.optimizers.Adam(0.01, global_clipnorm=1.0), True),
        (lambda: tf_keras.optimizers.legacy.Adam(0.01, clipnorm=1.0), False),
    ],
    ids=["sgd", "adamw", "loss scale", "tf-keras", "legacy"],
)
def test_two_replicas_train_as_one_does_on_the_whole_batch(strategy, make_optimizer, per_replica):
    trainer = ReplicaTrainer(strategy, graphfix.optimize, make_optimizer, per_replica=per_replica).run(DATA)
    check(trainer, whole_batch_run(make_optimizer, DATA))


@pytest.mark.parametrize("option", ["clipnorm", "global_clipnorm", "clipvalue"])
def test_keras_3_goes_on_clipping_each_share(strategy, option):
    def make_optimizer():
        return keras.optimizers.SGD(0.1, **{option: 0.5})

    trainer = ReplicaTrainer(strategy, graphfix.optimize, make_optimizer).run(DATA)
    with pytest.raises(AssertionError):
        assert_equal_to_dense(trainer.copies()[0], whole_batch_run(make_optimizer, DATA), START)
    check(trainer, dense_run(strategy, make_optimizer, DATA))
    assert "each replica" in remarks(trainer.optimized, "repeated-ids", "warning")[0].message


def test_clipping_after_an_all_reduce_equals_the_whole_batch(strategy):
    def clip_the_sum(gradient):
        context = tf.distribute.get_replica_context()
        (clipped,), _ = tf.clip_by_global_norm(context.all_reduce("SUM", [gradient]), 0.5)
        return clipped / context.num_replicas_in_sync

    trainer = ReplicaTrainer(strategy, graphfix.optimize, adagrad, transform=clip_the_sum).run(DATA)
    check(trainer, whole_batch_run(adagrad, DATA, transform=lambda g: tf.clip_by_norm(g, 0.5)))


@pytest.mark.parametrize("transform", [None, tf.convert_to_tensor], ids=["slices", "made dense"])
def test_on_a_gpu_the_copies_sum_repeated_ids_in_a_fixed_order(strategy, monkeypatch, transform):
    """The merge after such a sum has no id twice, so the order of its own additions cannot matter."""
    monkeypatch.setattr(slices, "_is_gpu", lambda device: True)
    trainer = ReplicaTrainer(strategy, graphfix.optimize, adagrad, transform=transform).run(DATA)
    check(trainer, whole_batch_run(adagrad, DATA))
    ops = ops_run_by(lambda: trainer.run(DATA[:1]))
    ordered = [op for op in ops if op.type == "SparseSegmentSumWithNumSegments"]
    before = [{x.type for x in walk([op], lambda op: (tensor.op for tensor in op.inputs))} for op in ordered]
    assert ["CollectiveGatherV2" in types for types in before] == [True, True]


def test_a_penalty_of_zero_does_not_make_the_table_cross(strategy):
    def with_a_tiled_zero(gradient):
        return tf.add_n([tf.convert_to_tensor(gradient), tf.tile(tf.reshape(0.0, [1, 1]), START.shape) * START])

    trainer = ReplicaTrainer(strategy, graphfix.optimize, adagrad, transform=with_a_tiled_zero).run(DATA)
    check(trainer, whole_batch_run(adagrad, DATA))


def test_without_graphfix_the_whole_table_crosses(strategy):
    trainer = ReplicaTrainer(strategy, tf.function, lambda: keras.optimizers.SGD(0.1, global_clipnorm=0.5))
    assert tall_ops(trainer) and not gathers_rows(trainer)


@pytest.mark.parametrize(
    "transform",
    [
        lambda g: tf.clip_by_norm(g, 0.5),
        lambda g: tf.clip_by_value(g, -0.5, 0.5) * tf.range(8.0),
        lambda g: tf.add_n([g, tf.square(g), tf.math.unsorted_segment_sum(tf.ones([2, 1, 8]), [[9], [-1]], ROWS)]),
    ],
    ids=["norm", "value", "sum"],
)
def test_a_gradient_that_was_made_dense_crosses_as_rows(strategy, transform):
    trainer = ReplicaTrainer(
        strategy, graphfix.optimize, adagrad, transform=lambda g: transform(tf.convert_to_tensor(g))
    )
    check(trainer.run(DATA), dense_run(strategy, adagrad, DATA, transform))
    assert remarks(trainer.optimized, "sparse-all-reduce", "repaired")


@pytest.mark.parametrize(
    "transform",
    [lambda g: g + 0.1, lambda g: tf.maximum(g, 0.1), lambda g: g + START, lambda g: g[::-1]],
    ids=["shifted", "floor", "dense term", "reversed"],
)
def test_a_gradient_that_is_really_dense_crosses_whole(strategy, transform):
    trainer = ReplicaTrainer(
        strategy, graphfix.optimize, adagrad, transform=lambda g: transform(tf.convert_to_tensor(g))
    )
    assert_equal_to_dense(trainer.run(DATA[:2]).copies()[1], dense_run(strategy, adagrad, DATA[:2], transform), START)
    assert not remarks(trainer.optimized, "sparse-all-reduce")


@pytest.mark.parametrize("aggregation", [tf.VariableAggregation.SUM, tf.VariableAggregation.MEAN])
def test_an_update_written_by_hand(strategy, aggregation):
    def train(decorate):
        with strategy.scope():
            table = tf.Variable(START, aggregation=aggregation)

        def replica(ids, targets):
            own = tf.distribute.get_replica_context().replica_id_in_sync_group
            with tf.GradientTape() as tape:
                loss = lookup_loss(table, ids[own::2], targets[own::2])
            table.assign_sub(0.1 * tf.convert_to_tensor(tape.gradient(loss, table)))

        step = decorate(lambda *batch: strategy.run(replica, batch))
        for batch in DATA:
            step(*batch)
        return table.values[1].numpy(), step

    got, step = train(graphfix.optimize)
    assert_equal_to_dense(got, train(tf.function)[0], START)
    assert_sparse(step)
    assert not table_sized_ops(lambda: step(*DATA[0]))


def test_an_empty_share_and_a_checkpoint_in_mid_training(strategy, tmp_path):
    data = [*DATA[:5], *batches(1, size=1), *DATA[5:]]
    trainer = ReplicaTrainer(strategy, graphfix.optimize(reduce_retracing=True), adam).run(data[:7])
    checkpoint = tf.train.Checkpoint(table=trainer.table, optimizer=trainer.optimizer)
    path = checkpoint.write(tmp_path / "state")
    saved = tf.train.load_variable(path, "table/.ATTRIBUTES/VARIABLE_VALUE")
    assert_equal_to_dense(saved, whole_batch_run(adam, data[:7]), START)
    check(trainer.run(data[7:]), whole_batch_run(adam, data))


def test_inside_a_plain_function_rows_cross_but_nothing_is_deferred(strategy):
    trainer = ReplicaTrainer(strategy, graphfix.optimize, adam, per_replica=True)
    trainer.step = tf.function(trainer.step)
    assert_equal_to_dense(trainer.run(DATA).copies()[1], whole_batch_run(adam, DATA), START)
    assert "outermost" in remarks(trainer.optimized, "sparse-apply", "declined")[0].advice
    assert gathers_rows(trainer)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf-keras"])
def test_fit(strategy, library):
    ours = fitted(strategy, library, graphfix.optimize, global_clipnorm=0.5)
    reference = strategy if library is keras else tf.distribute.get_strategy()  # Keras 3 clips each share
    dense = fitted(reference, library, lambda model: model, densify=True, global_clipnorm=0.5)
    assert_sparse(ours)
    assert_equal_to_dense(ours.get_weights()[0], dense.get_weights()[0], START)
    batch = tf.data.Dataset.from_tensors((tf.ones([8, 3], tf.int32), tf.ones([8, 1])))
    assert not table_sized_ops(lambda: ours.fit(batch, verbose=0))
