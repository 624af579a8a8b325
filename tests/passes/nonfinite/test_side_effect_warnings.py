import numpy as np
import pytest
import tensorflow as tf
from support import line_of, remarks

import graphfix
from graphfix._engine import driver
from graphfix._engine.options import Options
from graphfix._ir.protos import read_graph_def
from graphfix.passes.nonfinite.side_effect_warnings import dead_assert


def test_an_assert_is_named_only_where_xla_drops_it(jit_compile):
    @graphfix.optimize(jit_compile=jit_compile)
    def step(x):
        tf.debugging.assert_positive(x)
        return tf.debugging.check_numerics(x, "x") + tf.math.bincount([1], minlength=2, maxlength=2, dtype=x.dtype)

    x = tf.constant([-1.0, 1.0])
    step.get_concrete_function(x)
    lines = [line_of(step, "assert_positive"), line_of(step, "check_numerics")]
    assert sorted(remark.line for remark in remarks(step, "dead-assert")) == (lines if jit_compile else [])


def test_a_librarys_own_assert_is_not_named():
    @graphfix.optimize(jit_compile=True)
    def step(labels):
        return tf.math.confusion_matrix(labels, labels, 3)

    step.get_concrete_function(tf.constant([1, 2]))
    assert not remarks(step, "dead-assert")


@pytest.mark.parametrize("waited_for", [False, True])
def test_an_assert_that_no_output_waits_for(waited_for):
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, [])
        check = tf.debugging.assert_positive(x)
        with tf.control_dependencies([check] if waited_for else []):
            tf.identity(x, name="y")
    found = driver.run(read_graph_def(graph.as_graph_def(), ["y"]), [dead_assert], Options(offline=True))
    assert ["no result depends" in remark.message for remark in found] == ([] if waited_for else [True])


@pytest.mark.parametrize("wrap", [tf.numpy_function, tf.py_function])
def test_a_py_func_is_named(wrap, jit_compile):
    @graphfix.optimize(jit_compile=jit_compile)
    def step(x):
        return wrap(np.sort, [x], tf.float32)

    step.get_concrete_function(tf.ones(2))
    (remark,) = remarks(step, "py-func", "warning")
    assert remark.line == line_of(step, "np.sort")
    assert ("will fail" if jit_compile else "exported") in remark.message
