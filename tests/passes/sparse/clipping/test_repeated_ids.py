"""Training signatures that were exported from stock TensorFlow."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from training import Trainer, assert_equal_to_dense, batches, lookup_loss

import graphfix

DATA = batches(6)


def twice(table, ids, targets):
    return lookup_loss(table, ids, targets) + lookup_loss(table, ids[:5], -targets[:5])


def rewritten(trainer, folder, **options):
    """The table after training the rewritten export, and the log."""
    root = tf.train.Checkpoint(table=trainer.table, state=[variable.value for variable in trainer.optimizer.variables])
    root.step = trainer.step.get_concrete_function(*DATA[0])
    tf.saved_model.save(root, str(folder / "source"))
    report = graphfix.rewrite_saved_model(folder / "source", folder / "repaired", **options)
    again = graphfix.rewrite_saved_model(folder / "repaired", folder / "again", **options)
    assert not [remark for remark in again.remarks if remark.outcome == "repaired"]
    model = tf.saved_model.load(str(folder / "repaired"))
    for batch in DATA:
        model.step(*batch)
    return model.table.numpy(), {(remark.rule, remark.outcome) for remark in report.remarks}


def trained(trainer):
    trainer.run(DATA)
    return trainer.table.numpy()


@pytest.mark.parametrize(
    ("make", "loss"),
    [
        (lambda: keras.optimizers.SGD(0.1, clipnorm=1.0), twice),
        (lambda: keras.optimizers.Adam(0.1, clipvalue=0.5), lookup_loss),
    ],
)
def test_the_flag_gives_the_dense_result(make, loss, tmp_path):
    stock = Trainer(tf.function, make, loss)
    got, log = rewritten(stock, tmp_path, merge_rows=True)
    want = trained(Trainer(tf.function, make, loss, densify=True))
    assert ("repeated-ids", "repaired") in log and not np.allclose(trained(stock), want, atol=1e-3)
    assert_equal_to_dense(got, want, stock.start)


def test_without_the_flag_it_warns_and_keeps_the_values(tmp_path):
    stock = Trainer(tf.function, lambda: keras.optimizers.Adam(0.1))
    got, log = rewritten(stock, tmp_path)
    assert {("repeated-ids", "warning"), ("sparse-apply", "declined")} <= log
    assert_equal_to_dense(got, trained(stock), stock.start)


def test_linear_work_draws_no_warning(tmp_path):
    assert not rewritten(Trainer(tf.function, lambda: keras.optimizers.SGD(0.1)), tmp_path)[1]


def test_a_dense_clip_and_a_stateless_update_become_sparse(tmp_path):
    stock = Trainer(tf.function, lambda: keras.optimizers.Adagrad(0.1, clipnorm=1.0), densify=True)
    got, log = rewritten(stock, tmp_path)
    assert log == {("sparse-clipping", "repaired"), ("sparse-apply", "repaired")}
    assert_equal_to_dense(got, trained(stock), stock.start)


@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_lazy_on_request(name, tmp_path):
    def make():
        return getattr(keras.optimizers, name)(0.1)

    stock = Trainer(tf.function, make)
    got, log = rewritten(stock, tmp_path, sparse="lazy", merge_rows=True)
    assert ("sparse-apply", "repaired") in log
    assert_equal_to_dense(got, trained(Trainer(graphfix.optimize(sparse="lazy"), make)), stock.start)
