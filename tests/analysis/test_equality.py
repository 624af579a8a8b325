"""Each purpose has its own idea of which values are equal."""

import pytest
import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.equality import same
from graphfix._ir.live import read_concrete_function
from graphfix._ir.ops import skip
from graphfix.passes.gradients.backward.region import Names
from graphfix.passes.gradients.norms.vectors import Vectors


def around_a_write(x, variable):
    before = variable.read_value()
    variable.assign_add(x)
    return before, variable.read_value()


@pytest.mark.parametrize(
    ("pair", "in_value", "in_gradient_too", "as_vectors"),
    [
        (lambda x, v: (tf.sin(x + 1), tf.sin(x + 1)), True, True, True),
        (lambda x, v: (tf.sin(x + 1), tf.sin(x + 2)), False, False, False),
        (lambda x, v: (tf.sin(x), tf.sin(tf.stop_gradient(x))), True, False, True),
        (lambda x, v: (tf.sin(x), tf.sin(x[:, None])), False, False, True),
        (lambda x, v: (tf.random.normal([2]), tf.random.normal([2])), False, False, False),
        (lambda x, v: (v * x, v * x), True, True, True),
    ],
)
def test_who_takes_two_values_for_equal(pair, in_value, in_gradient_too, as_vectors):
    facts, a, b = results_of(pair)
    assert same(facts, a, b) == in_value
    assert (facts[Names].of(a) is facts[Names].of(b)) == in_gradient_too
    assert (facts[Vectors](a) == facts[Vectors](b)) == as_vectors


def test_reads_on_either_side_of_a_write_differ():
    facts, a, b = results_of(around_a_write)
    assert not same(facts, a, b) and facts[Names].of(a) is not facts[Names].of(b)


def results_of(pair):
    variable = tf.Variable([1.0, 2.0])
    traced = tf.function(lambda x: pair(x, variable), autograph=False).get_concrete_function(tf.ones(2))
    module = read_concrete_function(traced)
    return Facts(module), *(skip(value, ["Identity"]) for value in module.main.results)
