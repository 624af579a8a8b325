"""The decoder of StridedSlice, against NumPy's own indexing."""

import numpy as np
import pytest
import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.slicing import Kind, indices, is_reshape
from graphfix._ir.live import read_concrete_function

X = np.arange(60.0).reshape(3, 4, 5)
s = np.s_


@pytest.mark.parametrize(
    "brackets", [s[1], s[-1, :2], s[:, None], s[..., 1:4:2], s[None, ..., None], s[::-1, 2, None, -3:], s[1:, ..., 0]]
)
def test_the_decoded_indices_take_what_was_written(brackets):
    module = read_concrete_function(tf.function(lambda x: x[brackets]).get_concrete_function(tf.constant(X)))
    [node] = [node for node in module.main.nodes.values() if node.op == "StridedSlice"]
    bounds = [Facts(module)[Constants](value) for value in node.inputs[1:]]
    decoded = tuple(None if x.kind is Kind.NEW_AXIS else x.in_python(*bounds) for x in indices(node, X.ndim))
    np.testing.assert_array_equal(X[decoded], X[brackets], strict=True)
    assert is_reshape(node) == (X[brackets].size == X.size)
