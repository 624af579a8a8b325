"""A lookup between steps catches up only its own rows, and a reader of the whole table cannot make deferring lose."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import line_of, remarks
from training import ROWS, WIDTH, Trainer, adam, assert_same_state, batches, lookup_loss, pair

import graphfix
from graphfix.passes.sparse.runtime import deferral
from graphfix.passes.sparse.runtime.deferral import Deferral
from graphfix.passes.sparse.updates import detours

DATA = batches(12)


@pytest.fixture
def flushes():
    """Counts the flushes that have rows to catch up. Every reader is rewritten as soon as it comes again."""
    counting = mock.patch.object(Deferral, "_count_early_flushes", autospec=True)
    with mock.patch.object(detours, "ELEMENTS_FOR_AN_OP", 0), counting as counted:
        yield counted


def in_a_loop(table):
    def add(index, total, ids):
        return index + 1, total + tf.gather(table, ids[index]), ids

    return lambda ids: tf.while_loop(lambda index, *_: index < 5, add, (0, tf.zeros([WIDTH]), ids))[1]


READERS = {
    "gather": lambda table: lambda ids: tf.gather(table, ids),
    "embedding_lookup": lambda table: lambda ids: tf.nn.embedding_lookup(table, ids.numpy()),
    "Keras's take": lambda table: lambda ids: keras.ops.take(table, ids - 3, axis=0),
    "tf.function": lambda table: tf.function(lambda ids: keras.ops.take(table, ids - 3, axis=0)),
    "optimized": lambda table: graphfix.optimize(lambda ids: tf.gather(table + 0, ids)),
    "compiled": lambda table: tf.function(lambda ids: tf.gather(table, ids), jit_compile=True),
    "in a loop": lambda table: tf.function(in_a_loop(table), autograph=False),
    "gather_nd": lambda table: tf.function(lambda ids: tf.gather_nd(table, tf.stack([ids, ids % 3], 1))),
}


@pytest.mark.parametrize("name", READERS)
def test_a_lookup_between_steps_flushes_nothing(name, flushes, path):
    ours, dense = pair(adam)
    read, reference = READERS[name](ours.table), READERS[name](dense.table)
    for index, (batch, (ids, _)) in enumerate(zip(DATA, [DATA[0], *DATA])):
        ours.step(*batch), dense.step(*batch)
        np.testing.assert_allclose(read(ids), reference(ids), atol=1e-5)
        if index == 2:
            flushes.reset_mock()
    assert not flushes.called
    assert_same_state(ours, dense)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf-keras"])
def test_a_model_scores_between_its_steps(library, flushes):
    def scores(prepare):
        library.utils.set_random_seed(0)
        layers = [library.layers.Embedding(ROWS, WIDTH), library.layers.Dense(1)]
        model = library.Sequential([library.Input([], dtype="int32"), *layers])
        model.set_weights([np.random.default_rng(0).normal(size=x.shape) for x in model.weights])
        prepare(model).compile(library.optimizers.SGD(0.1, 0.9), "mse")
        found = []
        for index, (ids, targets) in enumerate(DATA[:7]):
            model.train_on_batch(ids, targets)
            found += [model.predict_on_batch(DATA[0][0]), model(DATA[1][0]), model.predict(DATA[2][0], verbose=0)]
            if index == 2:
                flushes.reset_mock()
        assert not flushes.called
        return found

    np.testing.assert_allclose(scores(graphfix.optimize), scores(lambda model: model), atol=1e-4)


def in_turn(decorate, makers):
    first = Trainer(decorate, makers[0], densify=True)
    optimizer = makers[1]()

    @decorate
    def second(*batch):
        with tf.GradientTape() as tape:
            loss = lookup_loss(first.table, *batch)
        optimizer.apply([tf.convert_to_tensor(tape.gradient(loss, first.table))], [first.table])

    return first, second


def decaying():
    return keras.optimizers.AdamW(0.01, 0.5)


@pytest.mark.parametrize(
    ("makers", "can_skip"),
    [
        ((adam, adam), True),
        ((decaying, keras.optimizers.SGD), True),
        ((adam, keras.optimizers.Adagrad), True),
        ((adam, decaying), False),  # the order of the two idle steps matters
    ],
    ids=["Adam twice", "SGD", "Adagrad", "weight decay"],
)
def test_two_steps_train_one_table_in_turn(makers, can_skip, flushes):
    runs = [in_turn(decorate, makers) for decorate in (graphfix.optimize(autograph=False), tf.function)]
    for index, (batch, other) in enumerate(zip(DATA, batches(12, seed=1))):
        for first, second in runs:
            first.step(*batch), second(*other)
        if index == 2:
            flushes.reset_mock()
    assert flushes.called != can_skip
    assert_same_state(runs[0][0], runs[1][0])


def test_a_lookup_from_outside_under_a_tape_and_with_a_bad_id():
    ours, dense = pair(adam)
    gradients = []
    for trainer in (ours, dense):
        trainer.run(DATA)
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf.gather(trainer.table, [1, ROWS])
        with tf.GradientTape() as tape:
            loss = lookup_loss(trainer.table, *DATA[0])
        gradients.append(tape.gradient(loss, trainer.table).values)
    np.testing.assert_allclose(*gradients, atol=1e-4)


def test_a_table_that_is_read_whole_after_every_step_is_no_longer_deferred(monkeypatch):
    monkeypatch.setattr(deferral, "WASTED_ELEMENTS", 0)
    ours, dense = pair(adam)

    def train(trainer):
        for batch in batches(24):
            trainer.step(*batch)
            trainer.table.numpy()

    train(ours), train(dense)
    assert_same_state(ours, dense)
    [remark] = remarks(ours.step, "sparse-apply")
    assert remark.table.method == "one pass" and f":{line_of(train, 'numpy')} " in remark.message


def test_a_large_first_batch_leaves_later_ones_sparse():
    ours, dense = pair(adam)
    data = [*batches(1, size=ROWS), *DATA]
    ours.run(data), dense.run(data)
    assert [remark.table.method for remark in remarks(ours.step, "sparse-apply")] == ["dense", "sparse"]
    assert_same_state(ours, dense)
