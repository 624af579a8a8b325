import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from distribution.workers import LOOPS, ON_A_SERVER, steps
from replicas import START, fitted, whole_batch_run
from support import remarks
from training import assert_equal_to_dense, assert_same_state, batches, pair

from graphfix.passes.sparse.rows import placement
from graphfix.passes.sparse.shims import optimizers
from tools import cluster

TESTS = Path(__file__).parent.parent


def run_cluster(kind, folder):
    try:
        python = cluster.isolated_python()
    except cluster.NoNamespaceError as error:
        pytest.skip(str(error))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(TESTS), str(TESTS.parent)])}
    command = [*python, TESTS / "distribution" / "workers.py", kind, folder / "found"]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stderr
    return pickle.loads((folder / "found").read_bytes())


def outcomes(found):
    return {outcome for rule, outcome, _ in found["log"] if rule == "sparse-apply"}


def test_two_workers(tmp_path):
    first, second = run_cluster("mirrored", tmp_path)
    wanted = {name: whole_batch_run(make_optimizer, steps()) for name, (make_optimizer, _) in LOOPS.items()}
    wanted["clipped shares"] = first["tf.function"]["table"]
    dense = fitted(tf.distribute.get_strategy(), tf_keras, lambda model: model, densify=True, global_clipnorm=0.5)
    wanted["fit"] = dense.get_weights()[0]
    for name, want in wanted.items():
        assert_equal_to_dense(first[name]["table"], want, START)
        np.testing.assert_array_equal(first[name]["table"], second[name]["table"])
        assert outcomes(first[name]) == outcomes(second[name]) == {"repaired"}
        assert name == "fit" or first[name]["sent"] < START.nbytes / 4
    assert first["tf.function"]["sent"] > START.nbytes


def test_a_parameter_server(tmp_path):
    (found,) = run_cluster("servers", tmp_path)
    for name, make_optimizer in ON_A_SERVER.items():
        assert_equal_to_dense(found[name]["table"], whole_batch_run(make_optimizer, steps()), START)
        assert outcomes(found[name]) == (set() if name == "sgd" else {"declined"})
    assert any("parameter server" in message for *_, message in found["adam"]["log"])


@pytest.mark.parametrize(
    ("name", "sparse"),
    [("Adadelta", "exact"), ("Adam", "lazy"), ("Adamax", "exact"), ("Ftrl", "exact"), ("RMSprop", "lazy")],
)
def test_the_optimizers_own_sparse_branch_is_right_for_a_remote_table(monkeypatch, name, sparse):
    monkeypatch.setattr(optimizers, "_has_remote_variables", lambda: True)
    chief = "/job:chief/replica:0/task:0/device:CPU:0"
    monkeypatch.setattr(placement._Here, "__init__", lambda here, facts: setattr(here, "device", chief))
    ours, dense = pair(lambda: getattr(keras.optimizers, name)(0.1), options={"sparse": sparse})
    ours.run(batches(4)), dense.run(batches(4))
    assert_same_state(ours, dense)
    assert {remark.outcome for remark in remarks(ours.step, "sparse-apply")} == {"declined"}


def test_no_server_starts_where_it_could_be_reached(monkeypatch):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    with pytest.raises(cluster.NoNamespaceError, match="eth0"):
        cluster.run_tasks({"worker": 1}, sys.exit, seconds=1)


def test_a_missing_namespace_is_explained(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(cluster.NoNamespaceError, match="unshare"):
        cluster.isolated_python()
