import contextlib
from unittest import mock

import keras
import pytest
import tensorflow as tf
from support import with_rules
from training import Trainer, assert_same_state, assert_sparse, batches, graph_that_runs, watch_of, with_costs

import graphfix
from graphfix.passes import RULES
from graphfix.passes.devices.missing_kernel import missing_kernel
from graphfix.passes.sparse.runtime import xla

DATA = batches(6)


def on(device, decorate, make_optimizer, **kwargs):
    """Only the variables are pinned. The step asks for no device, and so runs on the first."""
    with tf.device(device):
        return Trainer(decorate, make_optimizer, **kwargs)


def new_ops(trainer):
    return [op for op in graph_that_runs(trainer.step, *DATA[0]).get_operations() if op.name.startswith("graphfix/")]


@pytest.mark.parametrize("optimizer", [keras.optimizers.SGD, keras.optimizers.Adam])
def test_new_ops_run_where_the_table_is(optimizer):
    ours, dense = on("CPU:1", graphfix.optimize, optimizer), Trainer(tf.function, optimizer, densify=True)
    ours.run(DATA), dense.run(DATA)
    assert_sparse(ours.step)
    assert_same_state(ours, dense)
    assert {op.device for op in new_ops(ours)} == {ours.table.device}


def test_new_state_lives_with_its_table(jit_compile, path):
    graphfix.flush()  # what other tests left
    decorate = graphfix.optimize(jit_compile=jit_compile)
    for device in ("CPU:0", "CPU:1"):
        trainer = on(device, decorate, keras.optimizers.Adam)
        with tf.device(device if jit_compile else None):  # XLA cannot reach a variable on another device
            trainer.run(DATA)
        deferral = watch_of(trainer.table)
        assert trainer.table.device.endswith(device)
        assert {table.handle.device for table in (deferral.history, deferral.clock, deferral.stores[0].stamps)} == {
            trainer.table.device
        }
        with mock.patch.object(xla, "run", wraps=xla.run) as run:
            graphfix.flush()
        by_ops = {trainer.table.device} if jit_compile or path == "ops" else set()
        assert {call.args[1] for call in run.call_args_list} == by_ops
        assert deferral.clock.read()[1] == len(DATA)


def test_a_lowered_kernel_runs_where_the_table_is():
    trainer = on(
        "CPU:1", with_rules(missing_kernel, target="xla"), lambda: tf.compat.v1.train.MomentumOptimizer(0.1, 0.9)
    )
    trainer.run(DATA[:1])
    assert {op.device for op in new_ops(trainer)} == {trainer.table.device}


def test_no_device_is_named_where_none_is_needed():
    trainer = Trainer(graphfix.optimize, keras.optimizers.Adagrad)
    trainer.run(DATA[:1])
    assert {op.device for op in new_ops(trainer)} == {""}


@pytest.mark.parametrize(
    ("optimizer", "target"),
    [(keras.optimizers.Lion, "auto"), (keras.optimizers.Ftrl, "auto"), (keras.optimizers.Adam, "gpu")],
    ids=["one pass", "settling", "compiled calls"],
)
def test_a_step_that_is_called_under_another_device(optimizer, target):
    ours = Trainer(with_rules(*RULES, target=target, autograph=False), optimizer)
    dense = Trainer(tf.function(autograph=False), optimizer, densify=True)
    with with_costs(fixed=1, compiled_pass=0):
        ours.run(DATA[:2])
        with tf.device("CPU:1"):
            ours.run(DATA[2:])
    dense.run(DATA)
    assert_sparse(ours.step)
    assert_same_state(ours, dense)


@pytest.mark.parametrize("mode", ["skip", "raise"])
def test_a_compiled_update_on_the_second_device_counts_its_skips_there(mode):
    with tf.device("CPU:1"):
        weight = tf.Variable(1.0)

    @tf.function(jit_compile=True, autograph=False)
    def descend(x):
        with tf.GradientTape() as tape:
            loss = weight * x
        weight.assign_sub(tape.gradient(loss, weight))

    @graphfix.optimize(on_nonfinite=mode, autograph=False)
    def step(x):
        with tf.device("CPU:1"):
            descend(x)

    step(tf.constant(0.25))
    with pytest.raises(FloatingPointError) if mode == "raise" else contextlib.nullcontext():
        step(tf.constant(float("inf")))
    assert weight.numpy() == 0.75
    assert graphfix.report(step).skipped == 1
