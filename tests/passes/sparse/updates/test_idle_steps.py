"""Penalties, constraints, accumulation and Ftrl: each gets its method, and the dense weights and losses."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import remarks
from training import (
    ROWS,
    WIDTH,
    Trainer,
    adam,
    assert_same_state,
    assert_sparse,
    batches,
    lookup_loss,
    pair,
    whole_table_ops,
    with_costs,
)

import graphfix

DATA = batches(14)


@pytest.fixture(autouse=True)
def passes_over_small_tables():
    with with_costs(compiled_pass=0):
        yield


def penalised(penalty):
    return lambda table, ids, targets: lookup_loss(table, ids, targets) + penalty(table)


def constrained(make, constraint):
    """As Keras applies a constraint."""

    def make_constrained():
        optimizer = make()
        apply = optimizer.apply_gradients

        def apply_and_constrain(pairs):
            apply(pairs)
            pairs[0][1].assign(constraint(pairs[0][1]))

        optimizer.apply_gradients = apply_and_constrain
        return optimizer

    return make_constrained


def sgd(**options):
    return lambda: keras.optimizers.SGD(0.05, **options)


def accumulating(kind, **options):
    return lambda: kind(0.01, gradient_accumulation_steps=3, **options)


L2 = penalised(keras.regularizers.L2(0.01))
SPARSE = {
    "L2 under SGD": (sgd(), L2),
    "L2 under momentum": (sgd(momentum=0.9, nesterov=True), L2),
    "L2 of tf-keras": (lambda: tf_keras.optimizers.SGD(0.05, 0.9), penalised(tf_keras.regularizers.L2(0.01))),
    "a mean of squares": (sgd(momentum=0.5), penalised(lambda w: 500 * tf.reduce_mean(w * w))),
    "Ftrl": (lambda: keras.optimizers.Ftrl(0.1, l1_regularization_strength=0.01), lookup_loss),
    "Ftrl of tf-keras": (lambda: tf_keras.optimizers.Ftrl(0.1), lookup_loss),
    "NonNeg under Adagrad": (constrained(keras.optimizers.Adagrad, keras.constraints.NonNeg()), lookup_loss),
    "a clip under SGD": (constrained(sgd(), lambda w: tf.clip_by_value(w, -0.1, 0.15)), lookup_loss),
    "accumulation under SGD": (accumulating(keras.optimizers.SGD), lookup_loss),
    "accumulation under Adam": (accumulating(keras.optimizers.AdamW, clipnorm=1.0), lookup_loss),
}
ONE_PASS = {
    "L2 regularizer": (adam, L2),
    "a regularizer": (sgd(), penalised(keras.regularizers.L1(0.01))),
    "constraint": (constrained(adam, keras.constraints.UnitNorm(axis=1)), lookup_loss),
    "a constraint": (constrained(sgd(), keras.constraints.MaxNorm(0.2, axis=1)), lookup_loss),
    "cannot be caught up": (lambda: keras.optimizers.Lion(0.01), lookup_loss),
}


def train_with_visits(make, loss, **kwargs):
    """An outside write, in the middle of an accumulation cycle, voids whatever the step knew of the variables."""
    ours, dense = pair(make, loss=loss, **kwargs)
    losses = []
    for trainer in (ours, dense):
        first = trainer.run(DATA[:7])
        trainer.table.assign(trainer.table - 0.05)
        for slot in trainer.optimizer.variables:
            if "accumulator" in slot.name and "gradient" in slot.name:
                slot.assign(slot.numpy() + 0.5 * (np.arange(ROWS) == 9000)[:, None])
        losses.append(first + trainer.run(DATA[7:]))
    np.testing.assert_allclose(*losses, rtol=1e-5)
    assert_same_state(ours, dense)
    return ours


@pytest.mark.parametrize("name", SPARSE)
def test_what_has_a_closed_form_costs_only_its_rows(name):
    ours = train_with_visits(*SPARSE[name])
    assert_sparse(ours.step)
    assert [remark.table.method for remark in remarks(ours.step, "sparse-apply")] == ["sparse"]
    assert not whole_table_ops(ours.step, *DATA[0])


@pytest.mark.parametrize("cause", ONE_PASS)
def test_what_has_none_is_one_pass_and_names_its_cause(cause):
    ours = train_with_visits(*ONE_PASS[cause])
    (remark,) = remarks(ours.step, "sparse-apply")
    assert remark.table.method == "one pass" and cause in remark.message
    assert ("AdamW" in remark.advice) == (cause == "L2 regularizer")
    assert not whole_table_ops(ours.step, *DATA[0])


@pytest.mark.parametrize("name", ["L2 under momentum", "Ftrl", "accumulation under Adam"])
def test_under_xla(name):
    train_with_visits(*SPARSE[name], options={"jit_compile": True})


def test_a_penalty_that_the_gradient_divides_by():
    train_with_visits(sgd(), penalised(lambda w: tf.sqrt(tf.reduce_sum(tf.square(w)))))


def test_a_changed_rate_moves_the_rows_that_had_settled():
    ours, dense = pair(lambda: keras.optimizers.Ftrl(0.1))
    for trainer in (ours, dense):
        trainer.run(DATA[:7])
        trainer.optimizer.learning_rate = 0.3
        trainer.run(DATA[7:9])
    assert_same_state(ours, dense)


def test_a_constraint_that_only_seems_to_settle():
    """No weight of the made-up rows that guide the plan is above 3, where this goes on moving it."""
    make = constrained(sgd(), lambda w: tf.where(w > 3, w - 0.25, w))
    ours, dense = pair(make)
    for trainer in (ours, dense):
        trainer.table.assign(trainer.start + 5 * (np.arange(ROWS) % 999 == 998)[:, None].astype(np.float32))
        trainer.run(DATA)
    assert_sparse(ours.step)
    assert_same_state(ours, dense)


def test_an_accumulation_cycle_resumes_from_a_checkpoint(tmp_path):
    make = accumulating(keras.optimizers.Adam)
    (ours, dense), resumed = pair(make), Trainer(graphfix.optimize, make)
    ours.run(DATA[:5]), dense.run(DATA), resumed.run(DATA[:-5:-1])
    path = tf.train.Checkpoint(table=ours.table, optimizer=ours.optimizer).write(str(tmp_path / "checkpoint"))
    tf.train.Checkpoint(table=resumed.table, optimizer=resumed.optimizer).read(path).assert_consumed()
    resumed.run(DATA[5:])
    assert_same_state(resumed, dense)


def test_accumulation_by_hand():
    class Accumulating:
        def __init__(self):
            self.inner, self.total, self.count = adam(), tf.Variable(tf.zeros([ROWS, WIDTH])), tf.Variable(0)
            self.build, self.variables = self.inner.build, [self.total]

        def apply_gradients(self, pairs):
            ((gradient, table),) = pairs
            self.total.assign_add(gradient)

            def apply():
                self.inner.apply([self.total / 4], [table])
                self.total.assign(tf.zeros_like(self.total))

            tf.cond(self.count.assign_add(1) % 4 == 0, apply, lambda: None)

    ours = train_with_visits(Accumulating, lookup_loss)
    assert_sparse(ours.step)
    assert not whole_table_ops(ours.step, *DATA[0])


def test_with_jit_compile_false_nothing_is_compiled():
    ours = train_with_visits(adam, L2, options={"jit_compile": False, "disable": ["native-kernels"]})
    assert "L2 regularizer" in remarks(ours.step, "sparse-apply", "declined")[0].message


def test_a_penalty_under_loss_scaling_stays_dense_and_says_so():
    ours = train_with_visits(lambda: keras.optimizers.LossScaleOptimizer(adam(), 4.0), L2)
    assert "regularizer" in remarks(ours.step, "sparse-apply", "declined")[0].advice
