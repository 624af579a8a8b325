import numpy as np
import pytest
import tensorflow as tf
from support import line_of, remarks

import graphfix
from graphfix._errors import GraphfixError


def python_loop(x):
    while x < 10:
        x *= 2
    return x


def graph_loop(x):
    return tf.while_loop(lambda v: v < 10, lambda v: [v * 2], [x])[0]


def bounded_loop(x):
    return tf.while_loop(lambda v: v < 10, lambda v: [v * 2], [x], maximum_iterations=50)[0]


LOOPS = pytest.mark.parametrize("loop", [python_loop, graph_loop, bounded_loop])


@LOOPS
def test_a_loop_on_many_elements_is_an_error_with_its_line(loop):
    with pytest.raises(GraphfixError, match=rf"(?s):{line_of(loop, 'while')} .*reduce_any"):
        graphfix.optimize(loop)(tf.constant([1.0, 3.0]))


def test_so_is_a_break_on_many_elements():
    def loop(x):
        for _ in tf.range(5):
            if x > 2:
                break
            x += 1
        return x

    with pytest.raises(GraphfixError, match=rf":{line_of(loop, 'if x')} "):
        graphfix.optimize(loop)(tf.constant([1.0, 3.0]))


@LOOPS
def test_an_unknown_size_is_checked_when_run(loop):
    step = graphfix.optimize(loop, input_signature=[tf.TensorSpec([None])])
    np.testing.assert_array_equal(step([3.0]), [12])
    with pytest.raises(tf.errors.InvalidArgumentError, match="A loop cannot work elementwise"):
        step([1.0, 3.0])


@LOOPS
@pytest.mark.parametrize("start", [3.0, [3.0]])
def test_a_loop_on_one_element_is_left_alone(loop, start):
    step = graphfix.optimize(loop)
    assert step(tf.constant(start)) == 12
    assert remarks(step) == []
