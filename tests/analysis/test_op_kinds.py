"""The table of ops against TensorFlow's registry and kernels."""

import numpy as np
import pytest
import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._ir.ops import op_def

NOT_ON_REALS = {"AddN", "Angle", "Cast", "Complex", "ComplexAbs", "Conj", "Imag", "Real", "Select", "SelectV2"}
ON_REALS = {op for op in kinds.ELEMENTWISE - NOT_ON_REALS if not op.startswith(("Logical", "Bitwise"))}


def apply(op, x):
    return getattr(tf.raw_ops, op)(**{argument.name: x for argument in op_def(op).input_arg})


def test_each_op_and_each_fused_gradient_exists():
    assert all(map(op_def, [*kinds._TABLE, *kinds.FUSED_GRADIENTS]))


@pytest.mark.parametrize("op", sorted(kinds.S_SHAPED))
def test_an_s_shaped_op_is_monotonic_and_flat_at_both_ends(op):
    y = apply(op, tf.constant([-1e30, -1e20, -1, 0, 1, 1e20, 1e30])).numpy()
    assert y[0] == y[1] and y[-1] == y[-2] and abs(np.sign(np.diff(y[1:-1])).sum()) == 4


def test_the_ops_that_underflow_are_those_whose_kernel_is_0_only_far_out():
    far, near = tf.constant([-200.0, 200.0]), tf.linspace(-3.0, 3.0, 13)
    unary = {op for op in ON_REALS & kinds.CURVED - kinds.SPECIAL if len(op_def(op).input_arg) == 1}
    found = {op for op in unary if np.any(apply(op, far) == 0) and np.all(apply(op, near) > 0)}
    assert found == kinds.UNDERFLOWING & ON_REALS


def test_the_ops_that_keep_zero_are_those_whose_kernel_does():
    zero = tf.zeros([1])
    undefined = {"Atan2", "Igamma", "ClipByValue"}  # two have no limit there, and the bounds of a clip are no data
    kept = {op for op in ON_REALS - undefined if (y := apply(op, zero)).dtype == tf.float32 and y == 0}
    assert kept == kinds.KEEPS_ZERO & ON_REALS


@pytest.mark.parametrize("op", sorted(kinds.LINEAR & ON_REALS))
def test_a_linear_op_scales_with_its_inputs(op):
    x = tf.constant([-2.0, 0.5])
    np.testing.assert_array_equal(apply(op, -4 * x), -4 * apply(op, x))
