"""A repair that reaches past an op still waits for that op's control inputs."""

import keras
import networkx as nx
import numpy as np
import pytest
import tensorflow as tf
from exported import run_graph, v1
from training import ROWS, adam, assert_sparse, graph_that_runs

import graphfix

X = np.float32([[0.5, 1.0], [2.0, 0.25]])


def dense(x):
    return tf.math.unsorted_segment_sum(x, [3, 3], 100_000)


# What is computed before the check, under it, and from that.
FORMULAS = {
    "log of softmax": (tf.identity, tf.nn.softmax, tf.math.log),
    "norm": (dense, tf.identity, tf.norm),
    "flattened norm": (dense, lambda g: tf.reshape(g, [-1]), tf.norm),
    "flattened and back": (dense, lambda g: tf.reshape(g, [-1]), lambda g: tf.norm(tf.reshape(g * g, [-1, 2]))),
    "stacked": (dense, lambda g: tf.stack([g, g]), lambda g: tf.norm(tf.reduce_sum(g, 0))),
    "inner product": (dense, lambda g: tf.reshape(g, [1, -1]), lambda g: tf.matmul(g, g, transpose_b=True)),
}


def checked_graph(name, beside=False):
    """With `beside`, only another output waits for the check."""
    before, under, after = FORMULAS[name]
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, X.shape, name="x")
        start = before(x)
        with tf.control_dependencies([tf.raw_ops.Assert(condition=x[0, 0] > 0, data=["not positive"])]):
            checked = under(start)
        tf.identity(checked, name="other")
        tf.identity(after(under(start) if beside else checked), name="y")
    return graph.as_graph_def()


@pytest.mark.parametrize(
    ("name", "outputs"), [*((name, ["y"]) for name in FORMULAS), ("log of softmax", ["y", "other"])]
)
def test_an_output_still_runs_its_check(name, outputs):
    original = checked_graph(name)
    rewritten, report = graphfix.rewrite_graph_def(original, outputs)
    assert {remark.outcome for remark in report.remarks} == {"repaired"}
    np.testing.assert_allclose(*(run_graph(graph, "y:0", {"x:0": X}) for graph in (rewritten, original)), rtol=1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not positive"):
        run_graph(rewritten, "y:0", {"x:0": -X})
    assert graphfix.rewrite_graph_def(rewritten, outputs)[0] == rewritten


def test_an_output_takes_on_no_check_of_another():
    original = checked_graph("log of softmax", beside=True)
    rewritten, report = graphfix.rewrite_graph_def(original, ["y", "other"])
    assert [remark.rule for remark in report.remarks] == ["stable-log"]
    np.testing.assert_allclose(*(run_graph(graph, "y:0", {"x:0": -X}) for graph in (rewritten, original)), rtol=1e-6)


@pytest.mark.parametrize("make_optimizer", [keras.optimizers.SGD, keras.optimizers.Adagrad, adam])
def test_an_update_waits_for_the_check_on_its_gradient(make_optimizer, path):
    table, optimizer = tf.Variable(tf.zeros([ROWS, 8])), make_optimizer()

    @graphfix.optimize
    def step(ids, fine):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(table, ids))
        gradient = tf.convert_to_tensor(tape.gradient(loss, table))
        with tf.control_dependencies([tf.raw_ops.Assert(condition=fine, data=["not fine"])]):
            gradient = tf.identity(gradient)
        optimizer.apply([gradient], [table])

    batch = tf.constant([1, 2, 2]), tf.constant(True)
    step(*batch)
    assert_sparse(step)
    operations = graph_that_runs(step, *batch).get_operations()
    order = nx.DiGraph((before, op) for op in operations for before in [*op.control_inputs, *(x.op for x in op.inputs)])
    (check,) = (op for op in operations if op.type == "Assert")
    scatters = {op for op in operations if op.type.startswith(("ResourceScatter", "GraphfixUpdate"))}
    assert scatters and scatters <= nx.descendants(order, check)
