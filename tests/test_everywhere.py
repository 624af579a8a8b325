"""`graphfix.enable` and `graphfix run` reach code that the user cannot edit."""

import gc
import json
import subprocess
import sys
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import remarks

import graphfix
from graphfix import _everywhere, _tf
from graphfix._errors import GraphfixError

ORIGIN = tf.zeros([2])


@pytest.fixture(autouse=True)
def fresh_log():
    _everywhere.everything.clear()
    _everywhere.everything.is_traced = False


def direction(v):
    return v / tf.norm(v)


class Solver:
    """As a library has them: a decorated method, and a step that is made on demand."""

    @tf.function
    def method(self, v):
        return direction(v)

    def step(self):
        return tf.function(lambda v: self.method(v) + 1)


def test_functions_are_optimized_until_the_block_ends():
    early, code = tf.function(direction), _tf.Function._get_concrete_function_garbage_collected.__code__
    with graphfix.enable():
        solver = Solver()
        results = [early(ORIGIN), solver.step()(ORIGIN) - 1, solver.method(ORIGIN)]
        results.append(tf.function(direction).get_concrete_function(ORIGIN)(ORIGIN))
    np.testing.assert_array_equal(results, np.zeros([4, 2]))
    assert {remark.file for remark in remarks(None, "unit-vector")} == {__file__}
    assert np.isnan(tf.function(direction)(ORIGIN)).all()
    assert _tf.Function._get_concrete_function_garbage_collected.__code__ is code


def test_an_optimized_step_keeps_its_own_options_in_all_that_it_calls():
    with graphfix.enable():
        inner = tf.function(direction)
        assert np.isnan(graphfix.optimize(lambda v: inner(v), disable=["formulas"])(ORIGIN)).all()
        np.testing.assert_array_equal(inner(ORIGIN), [0, 0])


def test_tensorflows_own_functions_are_left_alone():
    with graphfix.enable():
        list(tf.data.Dataset.from_tensors(ORIGIN).map(direction))
        tf.vectorized_map(direction, tf.ones([2, 2]))
    assert "nothing was traced" in str(graphfix.report())


def test_a_wrong_option_raises_at_once():
    with pytest.raises(GraphfixError, match="no such rule"):
        graphfix.enable(disable=["nonsense"])
    assert not _everywhere.is_enabled()


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf-keras"])
def test_a_clone_is_optimized_and_is_not_kept_alive(library):
    def fit_a_clone():
        layers = [library.Input([], dtype="int32"), library.layers.Embedding(10_000, 8), library.layers.Dense(1)]
        clone = library.models.clone_model(library.Sequential(layers))
        clone.compile("adam", "mse")
        clone.fit(np.arange(6), np.ones(6), batch_size=4, verbose=0)
        assert remarks(clone, "sparse-apply", "repaired")
        return weakref.ref(clone)

    with graphfix.enable():
        clone = fit_a_clone()
        library.backend.clear_session()
        gc.collect(), gc.collect()
        assert clone() is None
    assert remarks(None, "sparse-apply", "repaired")


def test_stock_stays_stock_in_a_comparison():
    with graphfix.enable():
        report = graphfix.verify(graphfix.optimize(direction), ORIGIN)
    assert "differs from stock" in str(report) and not remarks(None, "same-noise")


def test_optimize_may_take_the_place_of_tf_function(monkeypatch):
    monkeypatch.setattr(tf, "function", graphfix.optimize)
    np.testing.assert_array_equal(tf.function(direction)(ORIGIN), [0, 0])


PROGRAM = """
import os, sys
assert "tensorflow" not in sys.modules
os.chdir(os.sep)
import sibling, tensorflow as tf
print(__name__, sys.argv[1:], input(), tf.function(lambda v: v / tf.norm(v))(tf.zeros(1)).numpy())
"""


def run(folder, *arguments):
    command = [sys.executable, "-m", "graphfix", "run", *arguments]
    return subprocess.run(command, cwd=folder, input="typed\n", capture_output=True, text=True)


def test_a_script_runs_as_under_python(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "sibling.py").write_text("")
    (tmp_path / "code" / "my script.py").write_text(f"{PROGRAM}sys.exit(7)")
    done = run(tmp_path, "--report", "log.json", "--html", "log.html", "code/my script.py", "--report", "-h", "--")
    assert (done.returncode, done.stdout) == (7, "__main__ ['--report', '-h', '--'] typed [0.]\n")
    assert "[unit-vector]" in done.stderr.rpartition("graphfix: ")[2]
    assert json.loads((tmp_path / "log.json").read_text())["remarks"][0]["rule"] == "unit-vector"
    assert "unit-vector" in (tmp_path / "log.html").read_text()


def test_a_module_that_fails_still_gets_its_log(tmp_path):
    (tmp_path / "sibling.py").write_text("")
    (tmp_path / "program.py").write_text(f"{PROGRAM}raise KeyError('mine')")
    done = run(tmp_path, "--disable", "formulas", "-m", "program")
    assert done.returncode == 1 and "[nan]" in done.stdout
    assert "nothing to repair" in done.stderr.partition("KeyError: 'mine'")[2]


@pytest.mark.parametrize("arguments", [[], ["gone.py"], ["-m", "gone"], ["--report", "kept.py", "kept.py"]], ids=str)
def test_bad_arguments_run_nothing(arguments, tmp_path):
    (tmp_path / "kept.py").write_text("print('ran')")
    done = run(tmp_path, *arguments)
    assert (done.returncode, done.stdout) == (2, "") and done.stderr.startswith("graphfix: error: ")
    assert (tmp_path / "kept.py").read_text() == "print('ran')"
