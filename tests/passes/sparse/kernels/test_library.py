"""Where the kernels are used, where they must not be, and what happens without them."""

from unittest import mock

import pytest
import tensorflow as tf
from support import op_types, remarks
from training import adam, assert_trains_as_dense, batches, native_ops, pair

from graphfix import _cli
from graphfix.passes.sparse.kernels import library

BATCH = batches(1)[0]


def test_an_export_and_a_concrete_function_hold_no_native_op(tmp_path):
    ours, _ = pair(adam)
    ours.step(*BATCH)
    assert native_ops(ours.step, *BATCH)
    assert not [op for op in op_types(ours.step.get_concrete_function(*BATCH)) if op.startswith("Graphfix")]
    module = tf.Module()
    module.step, module.state = ours.step, [ours.table, *(variable.value for variable in ours.optimizer.variables)]
    tf.saved_model.save(module, str(tmp_path))
    assert b"Graphfix" not in (tmp_path / "saved_model.pb").read_bytes()


@pytest.mark.parametrize("options", [{"disable": ["native-kernels"]}, {"jit_compile": True}], ids=["off", "xla"])
def test_steps_that_keep_tensorflows_ops(options):
    step = assert_trains_as_dense(adam, options=options).step
    assert not native_ops(step, *BATCH) and not remarks(step, "native-kernels")


def test_a_build_that_does_not_load_costs_only_speed(tmp_path, monkeypatch, capsys):
    (tmp_path / "damaged.so").write_bytes(b"no library")
    monkeypatch.setenv("GRAPHFIX_KERNELS", str(tmp_path / "damaged.so"))
    with mock.patch.object(library, "_load", library._load.__wrapped__):
        step = assert_trains_as_dense(adam).step
        assert _cli.run(_cli.parse(["graphfix", "doctor"])) == 0
    [warning] = remarks(step, "native-kernels", "warning")
    assert "do not load" in warning.message and "C compiler" in warning.advice
    assert not native_ops(step, *BATCH)
    assert "do not load" in capsys.readouterr().out


@pytest.mark.parametrize(("configured", "variable", "want"), [(3, "5", 3), (0, "5", 5), (-1, "", 1)])
def test_tensorflows_thread_settings_hold(configured, variable, want, monkeypatch):
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", variable)
    monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: configured)
    assert library.thread_count() == want
