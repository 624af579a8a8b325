"""The conventions hold at any depth, and the graph grows in step with it."""

import pytest
import tensorflow as tf
from gradient_cases import assert_true_or_loud, conventions, log, norm, slope, total
from support import remarks


def blocks(count, normalise):
    def network(x):
        for index in range(count):
            x = normalise(x + tf.nn.relu(x @ tf.fill([4, 4], 0.1 + index)))
        return x

    return network


def chain(count):
    def loss(x):
        y = x
        for _ in range(count):
            y = log(y)
        return tf.where(x > 0, y, 0)

    return lambda x: slope(loss, x)


@pytest.mark.parametrize(
    "make",
    [
        lambda count: blocks(count, lambda x: x / norm(x)),
        lambda count: blocks(count, lambda x: x * tf.math.rsqrt(total(x * x, 1, True))),
        lambda count: lambda x: slope(blocks(count, lambda x: x / norm(x)), x),
        lambda count: chain(4 * count),
    ],
    ids=["unit", "rsqrt", "unit, with its gradient", "logs"],
)
def test_twice_the_layers_make_twice_the_ops(make):
    def ops(count):
        step = conventions(make(count))
        size = len(step.get_concrete_function(tf.TensorSpec([None, 4])).function_def.node_def)
        assert {remark.outcome for remark in remarks(step)} == {"repaired"}
        return size

    assert ops(8) < 2.15 * ops(4)


def test_a_deep_network_keeps_every_convention():
    step = conventions(blocks(70, lambda x: x / norm(x)))
    assert not step(tf.zeros([1, 4])).numpy().any()
    assert {remark.outcome for remark in remarks(step)} == {"repaired"}


def test_a_factor_far_from_its_direction_is_still_found():
    def exponential_map(v):
        direction = v / norm(v)
        for _ in range(300):
            direction = -direction
        return direction * tf.tanh(norm(v))

    assert_true_or_loud(slope(conventions(exponential_map), tf.zeros(2)), 1)
