"""The log says what happened: no less, no more, and in the user's words."""

import sysconfig
from types import SimpleNamespace

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import remarks
from training import ROWS, WIDTH, adam, assert_same_state, batches, lookup_loss, native_ops, pair, whole_table_ops

import graphfix
from graphfix._source import user_line

BATCH = batches(1)[0]


def test_a_model_that_was_never_traced_says_so():
    model = graphfix.optimize(keras.Sequential([keras.Input([2]), keras.layers.Dense(1)]))
    model.compile("sgd", "mse")
    tf.function(model)(tf.ones([1, 2]))
    assert "nothing was traced" in str(graphfix.report(model)) and "custom loop" in str(graphfix.report(model))
    model.predict_on_batch(np.ones([1, 2]))
    assert "No training step was traced" in str(graphfix.report(model))
    model.train_on_batch(np.ones([1, 2]), np.ones([1, 1]))
    assert str(graphfix.report(model)) == "graphfix: nothing to repair"


def test_verify_does_not_pass_a_step_that_is_nan():
    report = graphfix.verify(lambda x: tf.reduce_sum(tf.math.log(x)), tf.constant([-1.0]))
    assert "NaN" in str(report).splitlines()[0] and "agree" not in str(report)
    assert "explain" in report.remarks[0].advice


TUNED = {
    "Adam": (adam, True),
    "Adagrad": (keras.optimizers.Adagrad, True),
    "RMSprop": (keras.optimizers.RMSprop, True),
    "clipped SGD": (lambda: keras.optimizers.SGD(clipnorm=0.1), True),
    "momentum": (lambda: keras.optimizers.SGD(0.01, 0.9), False),
    "Lion": (keras.optimizers.Lion, False),
    "tf-keras Adam": (tf_keras.optimizers.Adam, False),
}


@pytest.mark.parametrize("name", TUNED)
def test_the_log_says_that_training_differs_only_where_it_does(name):
    make, differs = TUNED[name]
    ours, stock = pair(make, densify=False)
    ours.run(batches(3)), stock.run(batches(3))
    assert np.allclose(ours.table, stock.table, rtol=0, atol=1e-6) != differs
    assert ("results differ from stock" in str(graphfix.report(ours.step))) == differs
    assert any('disable=["repeated-ids"]' in remark.advice for remark in remarks(ours.step)) == differs


@pytest.mark.parametrize("name", ["Adam", "Adagrad", "RMSprop", "clipped SGD", "momentum"])
def test_disabling_repeated_ids_keeps_stocks_results_and_the_speed(name, path):
    ours, stock = pair(TUNED[name][0], densify=False, options={"disable": ["repeated-ids"]})
    ours.run(batches(20)), stock.run(batches(20))
    assert_same_state(ours, stock)
    assert not whole_table_ops(ours.step, *BATCH), graphfix.report(ours.step)
    if name == "Adam":
        assert ("GraphfixUpdate" in native_ops(ours.step, *BATCH)) == (path == "kernels")


@pytest.mark.parametrize("tool", [graphfix.verify, graphfix.benchmark])
def test_the_tools_say_how_far_a_step_is_from_stocks(tool):
    repeated, distinct = (tf.fill([4], 7), tf.ones([4, 1])), (tf.range(4), tf.ones([4, 1]))
    # Stock's first move is sqrt(4) times the rate, where the dense one is the rate.
    assert "off by 50% of stock's largest move" in str(tool(pair(adam)[0].step, *repeated))
    if tool is graphfix.verify:
        assert "gives what stock TensorFlow gives" in str(tool(pair(adam)[0].step, *distinct))


def scores(table, ids, targets):
    return tf.reduce_sum(tf.tanh(tf.matmul(tf.ones([2, WIDTH]), table, transpose_b=True)))


@pytest.mark.parametrize("make", [adam, tf_keras.optimizers.legacy.Adam], ids=["keras", "legacy"])
@pytest.mark.parametrize(
    ("extra", "words"),
    [(scores, "tied weights"), (lambda table, *_: tf.reduce_sum(tf.sin(tf.cumsum(table))), "cumsum")],
    ids=["tied", "running sum"],
)
def test_a_dense_table_has_a_line_with_its_real_cause(make, extra, words):
    ours, _ = pair(make, loss=lambda *args: lookup_loss(*args) + extra(*args))
    ours.step(*BATCH)
    [table] = {remark.table for remark in remarks(ours.step) if remark.table}
    assert (table.shape, table.method) == ((ROWS, WIDTH), "dense") and words in table.cause
    assert "regularizer" not in table.cause


def test_guards_are_folded_and_come_last():
    @graphfix.optimize
    def step(x):
        logs = tf.where(x > 0, tf.math.log(x), 0.0)
        return tf.sqrt(tf.reduce_sum(x * x)), logs, (x if x > 1 else -x)

    step(tf.ones([3]))
    lines = str(graphfix.report(step)).splitlines()
    assert lines[0] == "graphfix: 1 repaired, 2 guards" and lines[1].startswith("repaired [select]")
    assert "[safe-norm]" in " ".join(lines[-3:]) and "SelectV2" not in " ".join(r.message for r in remarks(step))


def test_a_remark_points_past_an_installed_library():
    inner, own = (SimpleNamespace(filename=x, lineno=1) for x in (f"{sysconfig.get_path('purelib')}/a/b.py", "mine.py"))
    assert user_line([own, inner]) == ("mine.py", 1)
    assert user_line([inner]) == (inner.filename, 1)


def test_a_graph_with_no_source_lines_names_the_node():
    traced = tf.function(lambda x: tf.sqrt(tf.reduce_sum(x * x), name="length")).get_concrete_function(tf.ones([2]))
    assert "node 'length'" in str(graphfix.rewrite_graph_def(traced.graph.as_graph_def())[1])
