import pytest
import tensorflow as tf

import graphfix
from graphfix._analysis.base import Facts
from graphfix._analysis.provenance import Provenance
from graphfix._ir.live import read_concrete_function


def analysed(loss, gradients=None):
    v = tf.Variable([[1.0, 2.0], [3.0, 4.0]])

    @tf.function(autograph=False)
    def step():
        with tf.GradientTape() as tape:
            value = tf.reduce_sum(loss(v))
        return gradients(value, v) if gradients else tape.gradient(value, v)

    module = read_concrete_function(step.get_concrete_function())
    return Facts(module)[Provenance], [node for graph in module.graphs() for node in graph.nodes.values()]


def served(provenance, nodes, op):
    return {getattr(provenance.forward(node), "op", None) for node in nodes if node.op == op}


PLACES = {
    "plain": lambda f: f,
    "call": tf.function,
    "two calls": lambda f: lambda v, g=tf.function(f): g(tf.identity(v)) + g(2 * v),  # noqa: B008
    "cond": lambda f: lambda v: tf.cond(v[0, 0] > 0, lambda: f(v), lambda: 1 * v),
    "loop": lambda f: lambda v: tf.while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, f(x)), (0, 1 * v))[1],
}


@pytest.mark.parametrize("gradients", [None, tf.gradients])
@pytest.mark.parametrize("place", PLACES)
def test_backward_ops_lead_to_their_forward_ops(place, gradients):
    provenance, nodes = analysed(PLACES[place](lambda x: tf.math.log(tf.sqrt(x) + 1)), gradients)
    assert served(provenance, nodes, "Reciprocal") == {"Log"}
    assert served(provenance, nodes, "SqrtGrad") == {"Sqrt"}
    assert served(provenance, nodes, "Log") == {None}


def test_both_products_of_a_matmul_serve_it():
    provenance, nodes = analysed(lambda v: tf.tanh(v @ tf.exp(v)))
    forward, *backward = [node for node in nodes if node.op == "MatMul"]
    assert [provenance.forward(node) for node in backward] == [forward, forward]


def test_a_custom_gradient_has_no_steps():
    @tf.custom_gradient
    def exp(x):
        y = tf.exp(x)
        return y, lambda upstream: upstream * y

    provenance, nodes = analysed(lambda v: exp(tf.identity(v)))
    assert not any(map(provenance.step, nodes))


@tf.custom_gradient
def reversed_gradient(x):
    return x, lambda upstream: -upstream


def scaled_by_a_closure(x):
    scale = tf.stop_gradient(x * 0 + 1)
    return tf.custom_gradient(lambda y: (y * scale, lambda upstream: upstream))(tf.identity(x))


@pytest.mark.parametrize("after", [tf.nn.silu, reversed_gradient, scaled_by_a_closure])
def test_what_comes_before_a_custom_gradient_is_still_repaired(after):
    @graphfix.optimize(input_signature=[tf.TensorSpec([None, 2])])
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = after(tf.sqrt(tf.reduce_sum(x * x, 1)))
        return tape.gradient(y, x)

    assert slope(tf.zeros([1, 2])).numpy().tolist() == [[0, 0]]
