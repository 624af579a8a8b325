"""What happens when a later TensorFlow or Keras moves a private name."""

import functools
import inspect
import sys
import types

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.src.backend.tensorflow.optimizer import TFOptimizer
from support import remarks
from tensorflow.python.ops import clip_ops, cond_v2
from tensorflow.python.util import traceback_utils

import graphfix
from graphfix import _cli
from graphfix._errors import GraphfixError
from graphfix._tf import private
from graphfix._tracing import shims
from graphfix.passes.shims import SHIMS


@pytest.fixture
def untried(monkeypatch):
    """Has graphfix try the shims of these names again."""

    def forget(*names):
        shims.failed_shims(SHIMS)
        monkeypatch.setattr(shims, "_failures", {s: why for s, why in shims._failures.items() if s.name not in names})

    return forget


def bypass_apply(monkeypatch):
    """Keras's subclass gains an `apply` of its own, and the one that graphfix patches is still there."""
    f = TFOptimizer.apply
    copy = types.FunctionType(f.__code__, f.__globals__, "apply", f.__defaults__, f.__closure__)
    monkeypatch.setattr(TFOptimizer, "apply", copy, raising=False)


def test_every_shim_takes_in_this_release():
    assert shims.failed_shims(SHIMS) == {}


def test_a_shim_that_is_passed_by_turns_off_its_repairs_and_deferral(untried, monkeypatch):
    untried("BaseOptimizer.apply")
    bypass_apply(monkeypatch)
    table, optimizer, seen = tf.Variable(tf.ones([9, 2])), keras.optimizers.SGD(), []

    def train(ids):
        seen.append(shims.current_session().options)
        optimizer.apply([tf.IndexedSlices(tf.ones([2, 2]), ids, tf.constant([9, 2]))], [table])

    step = graphfix.optimize(train, autograph=False)
    step(tf.constant([1, 1]))
    found = graphfix.report(step).remarks  # one for each of the two shims on that method
    assert [remark.outcome for remark in found] == ["warning"] * 2
    assert all("BaseOptimizer.apply in this release of Keras" in remark.message for remark in found)
    assert (seen[0].disable, seen[0].may_keep_state) == ({"repeated-ids", "select"}, False)


@pytest.mark.parametrize("change", ["no code", "gone", "its shim crashes"])
def test_a_shim_that_cannot_work_is_named_and_nothing_stays_patched(change, untried, monkeypatch):
    untried("include_frame", "indexed_case", "_case_helper")
    if change == "no code":
        name = "include_frame"
        monkeypatch.setattr(traceback_utils, name, functools.partial(traceback_utils.include_frame))
    elif change == "gone":
        monkeypatch.delattr(cond_v2, name := "indexed_case")
    else:
        monkeypatch.setattr(cond_v2, name := "indexed_case", lambda index, branches, **_: branches[0]())
        monkeypatch.setattr(
            "graphfix.passes.conditionals.shims.is_tensor_wide", lambda x: x.dtype == tf.int32 and 1 / 0
        )
    functions = [inspect.unwrap(f) for f in (cond_v2.cond_v2, clip_ops.clip_by_norm, tf.gather)]
    before = [f.__code__ for f in functions]
    step = graphfix.optimize(lambda x: 2 * x, autograph=False)
    assert step(tf.constant(1.0)) == 2
    assert [name in remark.message for remark in remarks(step, outcome="warning")] == [True]
    assert [f.__code__ for f in functions] == before


def test_a_missing_attribute_is_named(monkeypatch):
    monkeypatch.setattr(private, "functions", private.Attribute("FuncGraph", "_renamed"))
    assert private.missing() == ["FuncGraph._renamed"]
    with pytest.raises(GraphfixError, match=r"FuncGraph\._renamed.*graphfix doctor"):
        graphfix.optimize(lambda x: x, autograph=False)(tf.ones(1))


def test_another_backend_is_named(monkeypatch):
    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
    monkeypatch.setattr(sys.modules["keras.src.backend.config"], "_BACKEND", "jax")
    with pytest.raises(GraphfixError, match="jax backend"):
        graphfix.optimize(model)
    np.testing.assert_array_equal(graphfix.optimize(lambda x: -x, autograph=False)(tf.ones(1)), [-1])


def doctor(capsys):
    return _cli.run(_cli.parse(["graphfix", "doctor"])), capsys.readouterr().out


def test_doctor_passes(capsys):
    status, out = doctor(capsys)
    assert status == 0 and f"TensorFlow {tf.__version__}" in out and "FAILED" not in out


def test_doctor_fails_with_advice(untried, monkeypatch, capsys):
    untried("BaseOptimizer.apply")
    bypass_apply(monkeypatch)
    status, out = doctor(capsys)
    assert status == 1 and "FAILED shims" in out and "BaseOptimizer.apply" in out and "Install" in out


def test_the_shims_take_while_functions_run_eagerly(untried):
    untried("make_function_context")
    tf.config.run_functions_eagerly(True)
    try:
        assert shims.failed_shims(SHIMS) == {}
    finally:
        tf.config.run_functions_eagerly(False)
