"""Training equals dense under TensorFlow's process-wide switches."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import keras
import pytest
import tensorflow as tf
from support import with_rules
from training import (
    Trainer,
    adam,
    assert_equal_to_dense,
    assert_same_state,
    assert_sparse,
    batches,
    pair,
    with_costs,
    without_kernels,
)

from graphfix import _tf
from graphfix.passes import RULES
from graphfix.passes.sparse.runtime import flushing, xla

DATA = batches(6)


def queue_slow_work():
    tf.linalg.inv(tf.eye(900))


def test_asynchronous_execution_outlives_no_function_of_graphfixs(monkeypatch):
    monkeypatch.setattr(xla, "_probed", {})
    ours, dense = pair(adam)
    with _tf.context.execution_mode(_tf.context.ASYNC), without_kernels():
        queue_slow_work()
        assert xla.works_on(ours.table.device)
        ours.run(DATA)
    dense.run(DATA)
    assert_same_state(ours, dense)


def test_another_thread_does_not_overtake_a_queued_step():
    ours, dense = pair(adam)
    ours.run(DATA[:3]), dense.run(DATA[:4]), ours.table.numpy()
    seen = []
    with _tf.context.execution_mode(_tf.context.ASYNC):
        queue_slow_work()
        ours.step(*DATA[3])
        reader = threading.Thread(target=lambda: seen.append(ours.table.numpy()))
        reader.start(), reader.join()
    assert_equal_to_dense(seen[0], dense.table.numpy(), dense.start)
    assert_same_state(ours, dense)


@pytest.fixture
def without_tensor_equality():
    for traced_once in (flushing._scanning, flushing.flushing_whole):
        traced_once.cache_clear()
    tf.compat.v1.disable_tensor_equality()
    yield
    tf.compat.v1.enable_tensor_equality()


@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (adam, {}),
        (adam, {"jit_compile": True}),
        (adam, {"target": "gpu"}),
        (lambda: keras.optimizers.Ftrl(0.1), {}),
    ],
    ids=["plain", "compiled", "for a GPU", "settling"],
)
def test_without_tensor_equality(without_tensor_equality, optimizer, options):
    ours = Trainer(with_rules(*RULES, autograph=False, **options), optimizer)
    dense = Trainer(tf.function(autograph=False), optimizer, densify=True)
    with with_costs(fixed=1):
        ours.run(DATA), dense.run(DATA)
    assert_sparse(ours.step)
    assert_same_state(ours, dense)


CLUSTERED = """
from training import *

for optimizer in (adam, keras.optimizers.SGD):
    trainer = Trainer(graphfix.optimize(autograph=False), optimizer, shape=(50_000, 8))
    for _ in range(3):
        trainer.run(batches(2)), graphfix.flush()
    assert_sparse(trainer.step)
"""


def test_auto_clustering_compiles_nothing_that_returns_a_table(tmp_path):
    tests = Path(__file__).parents[3]
    flags = "--tf_xla_auto_jit=2 --tf_xla_cpu_global_jit"
    changes = {"TF_XLA_FLAGS": flags, "XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_backend_optimization_level=0"}
    changes["PYTHONPATH"] = os.pathsep.join(map(str, [tests, tests.parent]))
    done = subprocess.run([sys.executable, "-c", CLUSTERED], env=os.environ | changes, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    programs = [path.read_text() for path in tmp_path.glob("*cluster*before_optimizations.txt")]
    results = [program.partition("\n")[0].partition(")->")[2] for program in programs]
    assert results and not [result for result in results if "[50000" in result]
