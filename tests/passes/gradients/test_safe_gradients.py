"""Every case of gradient_cases.py, and a few of them in each place where a gradient can be taken."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from gradient_cases import FORMULAS, MASKS, NORMS, REAL, check, function, optimize, run, tensors, total
from support import remarks

import graphfix

LOST = NORMS | MASKS | FORMULAS
SAMPLE = ["power", "row clip", "shared scale", "labels masked", "log softmax, reused", "zero label", "unit vector"]
# The CPU kernels of SqrtGrad and RsqrtGrad absorb a zero gradient.
FINE_WITHOUT_XLA = {"hinge", "zero weight", "root", "row clip", "rsqrt clip", "squash"}


@pytest.mark.parametrize("name", sorted(LOST.keys() - FINE_WITHOUT_XLA))
def test_tensorflow_loses_it(name):
    value, gradient, _ = run(LOST[name], lambda step: step)
    assert not np.isfinite(value) or np.isnan(gradient).any()


@pytest.mark.parametrize("tape", ["inside", "outside"])
@pytest.mark.parametrize("name", LOST)
def test_it_is_repaired(name, tape):
    step = check(LOST[name], optimize, tape)
    assert remarks(step, outcome="repaired")
    assert {remark.rule for remark in remarks(step, outcome="declined")} <= {"sparse-apply"}


@pytest.mark.parametrize("tape", ["inside", "outside"])
@pytest.mark.parametrize("name", REAL)
def test_nothing_real_is_hidden(name, tape):
    check(REAL[name], optimize, tape)


@pytest.mark.parametrize("name", sorted({*SAMPLE, *FINE_WITHOUT_XLA, "root of relu"}))
def test_under_xla(name):
    check(LOST[name], optimize(jit_compile=True))


@pytest.mark.parametrize("name", [*SAMPLE, "weighted"])
def test_in_a_function_that_returns_its_gradient(name):
    check(LOST[name], optimize, "returned")


@pytest.mark.parametrize("name", SAMPLE)
def test_through_tf_gradients(name):
    check(LOST[name], optimize, "tf.gradients")


@pytest.mark.parametrize("dtype, rtol", [(tf.float16, 1e-2), (tf.bfloat16, 5e-2), (tf.float64, 1e-12)])
@pytest.mark.parametrize("name", ["power", "exp", "log softmax"])
def test_in_other_types(name, dtype, rtol):
    check(LOST[name], optimize, "inside", dtype, rtol)


def in_branch(loss, v, *inputs):
    return tf.cond(tf.reduce_all(v < 1e4), lambda: total(loss(v, *inputs)), lambda: total(2 * v))


def in_loop(loss, v, *inputs):
    return tf.while_loop(lambda i, _: i < 2, lambda i, s: (i + 1, s + total(loss(v, *inputs)) / 2), (0, 0.0))[1]


def in_compiled_call(loss, v, *inputs):
    return function(loss, jit_compile=True)(v, *inputs)


@pytest.mark.parametrize("tape", ["inside", "outside"])
@pytest.mark.parametrize("place", [in_branch, in_loop, in_compiled_call])
@pytest.mark.parametrize("name", ["power", "shared scale", "log softmax, reused"])
def test_inside_control_flow(name, place, tape):
    case = LOST[name]
    check(dataclasses.replace(case, loss=lambda *args: place(case.loss, *args)), optimize, tape)


@pytest.mark.parametrize("tape", ["inside", "outside"])
@pytest.mark.parametrize("name", [*SAMPLE, "entropy", "attention row", "expanded"])
def test_a_second_run_changes_nothing(name, tape):
    case = LOST[name]
    traced = run(case, function, tape)[2].get_concrete_function(*tensors(case, tf.float32))
    once = graphfix.rewrite_concrete_function(traced)
    assert remarks(once, outcome="repaired")
    assert not remarks(graphfix.rewrite_concrete_function(once), outcome="repaired")
