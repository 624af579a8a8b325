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


def test_each_op_exists_and_stands_in_one_row():
    ops = " ".join(kinds._TABLE.values()).split()
    assert len(ops) == len(set(ops)) and all(map(op_def, ops))


def test_the_ops_that_keep_zero_are_those_whose_kernel_does():
    zero = tf.zeros([1])
    undefined = {"Atan2", "Igamma", "ClipByValue"}  # two have no limit there, and the bounds of a clip are no data
    kept = {op for op in ON_REALS - undefined if (y := apply(op, zero)).dtype == tf.float32 and y == 0}
    assert kept == kinds.KEEPS_ZERO & ON_REALS


@pytest.mark.parametrize("op", sorted(kinds.LINEAR & ON_REALS))
def test_a_linear_op_scales_with_its_inputs(op):
    x = tf.constant([-2.0, 0.5])
    np.testing.assert_array_equal(apply(op, -4 * x), -4 * apply(op, x))
