import keras
import numpy as np
import pytest
import tensorflow as tf
from support import with_rules
from training import ROWS, assert_same_state, batches, pair

import graphfix
from graphfix._engine.rules import Promise, Repaired, rule

IDS, PULL = tf.constant([1, 4, 1, 1]), tf.constant([[0.6, 0.8], [0.3, -0.4], [0.6, 0.8], [0.9, -0.2]])


@rule("wrong", on="AssignSubVariableOp", promise=Promise.SAME_VALUES)
def climbs(node, context):
    def climb(handle, step):
        tf.raw_ops.AssignAddVariableOp(resource=handle, value=step)

    context.edit.emit(climb, *node.inputs, in_place_of=[node])
    context.edit.remove(node)
    return Repaired("Added in place of subtracting.")


@rule("slightly-wrong", on="Tanh", promise=Promise.SAME_VALUES)
def drops_tanh(node, context):
    context.edit.replace(node.output, node.inputs[0])
    return Repaired("Took tanh(x) for x.")


def embedding_step(decorate, noise=lambda x: x, optimizer=None):
    table = tf.Variable(np.arange(12, dtype=np.float32).reshape(6, 2) / 10, name="table")

    @decorate
    def step(ids, pull):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(noise(tf.tanh(tf.gather(table, ids))) * pull)
        gradient = tape.gradient(loss, table)
        if optimizer is None:
            table.scatter_sub(gradient)
        else:
            optimizer.apply([tf.convert_to_tensor(gradient)], [table])
        return {"loss": loss, "gradient": gradient}

    return step, lambda: [variable.numpy() for variable in (table, *optimizer.variables)]


def test_a_right_step_agrees_and_training_goes_on_as_if_unchecked():
    (step, state), (unchecked, want) = (
        embedding_step(decorate, optimizer=keras.optimizers.Adam(0.1, clipnorm=1.0))
        for decorate in (graphfix.optimize, tf.function)
    )
    for ids in IDS, IDS + 1:
        report = graphfix.verify(step, ids, PULL)
        assert not report.remarks and max(report.differences.values()) < 1e-5
        step(ids, PULL), unchecked(ids, PULL)
    assert {"result['loss']", "result['gradient']", "variable table"} < report.differences.keys()
    assert "variable table" in str(report)
    for got, wanted in zip(state(), want()):
        np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_catches_a_wrong_update():
    weight = tf.Variable([1.0, 2.0], name="weight")
    step = with_rules(climbs)(lambda x: (weight.assign_sub(x), x * 2)[1])
    report = graphfix.verify(step, tf.constant([0.0, 0.25]))
    assert report.differences == {"result": 0.0, "variable weight": 0.5}
    assert "at [1] it is 2.25, not 1.75" in report.remarks[0].message
    np.testing.assert_array_equal(weight, [1, 2])


def test_catches_a_small_error_in_an_inner_function():
    inner = with_rules(drops_tanh)(lambda x: tf.tanh(x))
    report = graphfix.verify(lambda x: inner(x) + 0, tf.constant(0.1))
    assert report.differences["result"] == pytest.approx(0.1 - np.tanh(0.1), rel=1e-3)
    assert len(report.remarks) == 1


def test_both_runs_draw_the_same_noise(jit_compile):
    def noise(x):
        return tf.nn.dropout(x, 0.5) + tf.cast(tf.random.uniform([], 0, 1000, tf.int32), tf.float32)

    assert not graphfix.verify(embedding_step(graphfix.optimize(jit_compile=jit_compile), noise)[0], IDS, PULL).remarks
    assert graphfix.verify(embedding_step(with_rules(drops_tanh, jit_compile=jit_compile), noise)[0], IDS, PULL).remarks


def test_a_repaired_nan_is_not_a_difference():
    weight = tf.Variable([[3.0, 4.0], [0.0, 0.0]])

    @graphfix.optimize
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sqrt(tf.reduce_sum(weight * weight, axis=1)))
        weight.assign_sub(tape.gradient(loss, weight))

    report = graphfix.verify(step)
    assert not report.remarks and "NaN repairs" in str(report)


@pytest.mark.parametrize(("mode", "jit_compile"), [("skip", False), ("raise", False), ("raise", True)])
def test_a_dropped_batch_changes_nothing_and_is_not_counted(mode, jit_compile):
    step, _ = embedding_step(graphfix.optimize(on_nonfinite=mode, jit_compile=jit_compile))
    report = graphfix.verify(step, IDS, PULL * np.nan)
    assert not report.remarks and "dropped" in str(report)
    step(IDS, PULL)
    assert graphfix.report(step).skipped == 0


def test_state_is_put_back_when_the_step_fails():
    count, batches = tf.Variable(0), iter(tf.data.Dataset.range(3))

    @graphfix.optimize
    def step():
        tf.debugging.assert_less(count.assign_add(1) + tf.cast(next(batches), tf.int32), 0)

    with pytest.raises(tf.errors.InvalidArgumentError):
        graphfix.verify(step)
    assert (int(count), int(next(batches))) == (0, 0)


def test_results_of_every_kind():
    @graphfix.optimize
    def step(x):
        halves = tf.cast(x, tf.bfloat16), tf.cast(x, tf.float16), tf.complex(x, x)
        return halves, x > 0, tf.strings.as_string(x), tf.RaggedTensor.from_row_lengths(x, [2, 0]), None, x[:0]

    report = graphfix.verify(step, tf.constant([1.0, np.nan]))
    [remark] = report.remarks
    assert "not finite" in remark.message and list(report.differences.values()) == [0] * 8


def test_in_the_middle_of_a_run_with_deferred_rows():
    ours, dense = pair(lambda: keras.optimizers.Adam(0.01))
    data = batches(20)
    ours.run(data[:10])
    assert not graphfix.verify(ours.step, *data[0]).remarks and not graphfix.explain(ours.step, *data[1]).remarks
    ours.run(data[10:]), dense.run(data)
    assert_same_state(ours, dense)


@pytest.mark.parametrize(("sparse", "differs"), [("exact", False), ("lazy", True)])
def test_an_optimized_model_is_checked_with_its_own_options(sparse, differs):
    model = keras.Sequential([keras.Input([], dtype="int32"), keras.layers.Embedding(ROWS, 1)])
    model.compile("adam", "mse")
    first, second = batches(2)
    graphfix.optimize(model, sparse=sparse).train_on_batch(*first)
    assert bool(graphfix.verify(model, *second).remarks) == differs


@pytest.mark.parametrize("nested", [False, True])
def test_a_step_that_xla_cannot_compile_unrewritten(nested):
    table, total = tf.Variable(tf.ones([6, 2]), name="table"), tf.Variable(tf.ones([6, 2]))

    def update(ids, pull):
        tf.raw_ops.ResourceSparseApplyAdagrad(var=table.handle, accum=total.handle, lr=0.1, grad=pull, indices=ids)

    inner = tf.function(update, jit_compile=True) if nested else update
    step = graphfix.optimize(lambda *batch: inner(*batch), jit_compile=not nested)
    report = graphfix.verify(step, tf.range(4), PULL)
    assert not report.remarks and len(report.differences) == 2
    np.testing.assert_array_equal(table, np.ones([6, 2]))


def test_an_elementwise_conditional_is_part_of_the_plain_meaning():
    step = graphfix.optimize(lambda x: tf.cond(x > 0, lambda: x * 2, lambda: -x))
    assert graphfix.verify(step, tf.constant([1.0, -3.0])).differences == {"result": 0}
