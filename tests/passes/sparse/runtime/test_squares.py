"""The reported L2 penalty is that of the table as it is, whatever values have passed through its running sum."""

from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import with_rules
from training import ROWS, WIDTH, Trainer, assert_sparse, batches, function_that_runs, lookup_loss, watch_of, with_costs

import graphfix
from graphfix import _tf
from graphfix.passes import RULES
from graphfix.passes.sparse.runtime import flushing

DECORATORS = {
    "plain": graphfix.optimize(autograph=False),
    "compiled": graphfix.optimize(autograph=False, jit_compile=True),
    "for a GPU": with_rules(*RULES, target="gpu", autograph=False),
}


def penalties(decorate, outlier, dtype=np.float32, momentum=0.0, steps=12, in_one_call=False):
    """Row 0 starts far out. Each step takes it nearly to zero, and also touches one other row."""
    start = np.random.default_rng(0).normal(0, 0.003, [ROWS, WIDTH]).astype(dtype)
    start[0] = outlier
    table, optimizer = tf.Variable(start), keras.optimizers.SGD(0.125, momentum)
    optimizer.build([table])

    def step(row):
        with tf.GradientTape() as tape:
            penalty = 1e-3 * tf.reduce_sum(tf.square(table))
            loss = 4 * tf.reduce_sum(tf.square(tf.gather(table, tf.stack([0, row])))) + penalty
        optimizer.apply([tape.gradient(loss, table)], [table])
        return penalty

    def loop():
        return tf.while_loop(lambda row, _: row <= steps, lambda row, _: (row + 1, step(row)), (1, dtype(0)))[1]

    function = decorate(loop if in_one_call else step)
    with with_costs(fixed=1), mock.patch.object(flushing, "PIECE_ELEMENTS", 3000 * WIDTH):  # the last piece is short
        found = [function()] if in_one_call else [function(tf.constant(row)) for row in range(1, steps + 1)]
    return np.array(found), function


@pytest.mark.parametrize(
    ("how", "options"),
    [
        *((how, {"outlier": -1e6}) for how in DECORATORS),
        ("plain", {"outlier": 1e3, "momentum": 0.1, "steps": 25}),
        ("plain", {"outlier": 1e6, "in_one_call": True}),
        ("plain", {"outlier": 1e160, "dtype": np.float64, "steps": 50}),
    ],
    ids=[*DECORATORS, "momentum", "in a loop", "after an overflow"],
)
def test_every_penalty_is_right_while_an_outlier_shrinks(how, options):
    got, step = penalties(DECORATORS[how], **options)
    assert_sparse(step)
    np.testing.assert_allclose(got, penalties(tf.function(autograph=False), **options)[0], rtol=1e-4)


def penalised(table, ids, targets):
    return lookup_loss(table, ids, targets) + 0.01 * tf.reduce_sum(tf.square(table))


def test_ordinary_training_never_sums_the_table_again():
    trainer, data = Trainer(DECORATORS["plain"], lambda: keras.optimizers.SGD(0.01, 0.9), penalised), batches(60)
    trainer.run(data[:1])
    (state,) = watch_of(trainer.table).products.values()
    state.assign(2 * state.read())  # a mark that summing anew would erase
    trainer.run(data[1:])
    kept = state.read().numpy()[:2].diagonal().max()
    assert kept > 1.5 * np.square(trainer.table.numpy(), dtype=np.float64).sum()


def test_the_loop_that_sums_anew_makes_xla_copy_no_table():
    trainer, batch = Trainer(DECORATORS["compiled"], lambda: keras.optimizers.SGD(0.01, 0.9), penalised), batches(1)[0]
    bare, captured = (
        function_that_runs(trainer.step, *batch),
        trainer.step.get_concrete_function(*batch).captured_inputs,
    )
    arguments = [*batch, *captured, *bare.state]
    program = _tf.context.context().get_compiler_ir("/device:CPU:0", None, bare.name, arguments, [], "optimized_hlo")
    lines = program.decode().splitlines()
    assert any(" while(" in line for line in lines)
    assert not [line for line in lines if f"= f32[{ROWS},{WIDTH}]" in line and " copy(" in line]
