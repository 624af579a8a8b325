"""What people do with a tf.function, besides calling it, works on an optimized one."""

import contextlib
import copy
import logging
import pickle
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import remarks

import graphfix
from graphfix._log import progress

P = tf.constant([0.0, 0.5, 0.5])
COPIERS = pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "deepcopy", "pickle"]
)


def entropy(p):
    return -tf.reduce_sum(p * tf.math.log(p))


class Holder(tf.Module):
    def __init__(self):
        self.step = graphfix.optimize(entropy)


@COPIERS
def test_a_copy_of_a_step_repairs_with_the_same_options(duplicate):
    np.testing.assert_allclose(duplicate(graphfix.optimize(entropy))(P), np.log(2), rtol=1e-6)
    np.testing.assert_allclose(duplicate(Holder()).step(P), np.log(2), rtol=1e-6)
    assert np.isnan(duplicate(graphfix.optimize(entropy, disable="formulas"))(P))


def test_a_step_is_copied_after_a_call():
    step = graphfix.optimize(entropy)
    step(P), step(P)
    np.testing.assert_allclose(copy.copy(step)(P), np.log(2), rtol=1e-6)


@pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf-keras"])
def test_a_pickled_model_trains_itself_and_not_the_original(library):
    layers = [library.Input([1]), library.layers.Dense(1, use_bias=False, kernel_initializer="ones")]
    model = graphfix.optimize(library.Sequential(layers))
    twin = pickle.loads(pickle.dumps(model))
    twin.compile(library.optimizers.SGD(0.25), "mse")
    twin.train_on_batch(np.ones([1, 1]), np.zeros([1, 1]))
    assert (twin.get_weights()[0], model(np.ones([1, 1]))) == (0.5, 1)


@pytest.mark.parametrize("outer", [graphfix.optimize, tf.function])
def test_autograph_does_not_warn_of_a_nested_step(outer, caplog):
    inner = graphfix.optimize(entropy)
    tf.get_logger().addHandler(caplog.handler)
    try:
        np.testing.assert_allclose(outer(lambda p: inner(p) + 1)(P), 1 + np.log(2), rtol=1e-6)
    finally:
        tf.get_logger().removeHandler(caplog.handler)
    assert "AutoGraph" not in caplog.text


@pytest.fixture
def checked_numerics():
    tf.debugging.enable_check_numerics()
    yield
    tf.debugging.disable_check_numerics()


def test_check_numerics_passes_what_is_finite_and_stops_what_is_not(checked_numerics):
    def slope(v):
        with tf.GradientTape() as tape:
            tape.watch(v)
            loss = tf.sqrt(tf.reduce_sum(v * v)) - entropy(v)
        return tape.gradient(loss, v)

    step = graphfix.optimize(slope, autograph=False)
    np.testing.assert_allclose(step(tf.constant([3.0, 4.0])), np.log([3, 4]) + 1 + [0.6, 0.8], rtol=1e-6)
    with pytest.raises(tf.errors.InvalidArgumentError, match="NaN"):
        step(tf.constant([-3.0, 4.0]))


def test_check_numerics_lets_a_table_train(checked_numerics):
    def train(decorate, prepare):
        table, optimizer = tf.Variable(tf.ones([100_000, 8])), keras.optimizers.Adam(0.1, clipnorm=1.0)
        optimizer.build([table])

        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.gather(table, ids) ** 2)
            optimizer.apply([prepare(tape.gradient(loss, table))], [table])

        step = decorate(step, autograph=False)
        for ids in ([0, 0, 1], [2, 3, 3], [1, 2, 2]):
            step(tf.constant(ids))
        return table.numpy()[:5]

    np.testing.assert_allclose(train(graphfix.optimize, lambda g: g), train(tf.function, tf.convert_to_tensor), 1e-5)


def decode(token):
    tokens = tf.TensorArray(tf.int32, 0, dynamic_size=True)
    for position in tf.range(8):
        token += 1
        tokens = tokens.write(position, token)
        if token == 3:
            break
    return tokens.concat()


def steps_to_three(token):
    count, done = 0, tf.constant(False)
    while not done:
        token += 1
        count += 1
        done = True if token == 3 else done
    return count


def position_of_three(token):
    found = -1
    for position in tf.range(8):
        if token + position != 3:
            continue
        found = position
    return found


def by_hand(token):
    def body(count, token):
        return tf.cond(token > 0, lambda: count + 2, lambda: count + 1), token + 1

    return tf.while_loop(lambda count, _: count < 4, body, (0, token))[0]


@pytest.mark.parametrize("loop", [decode, steps_to_three, position_of_three, by_hand])
def test_a_loop_over_a_dynamic_batch_of_one(loop):
    signature = [tf.TensorSpec([None], tf.int32)]
    step = graphfix.optimize(loop, input_signature=signature)
    np.testing.assert_array_equal(step([0]), tf.function(loop, input_signature=signature)([0]), strict=True)
    assert {remark.outcome for remark in remarks(step, "select")} == {"declined"}
    with pytest.raises(tf.errors.InvalidArgumentError, match="loop"):
        step([0, 1])


def test_one_line_is_logged_only_if_the_work_lasts(monkeypatch, caplog):
    with caplog.at_level(logging.WARNING):
        with progress.announced("quick"):
            pass
        monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0)
        with progress.announced("rewriting"):
            for _ in range(1000):
                if not caplog.messages:
                    time.sleep(0.01)
    assert caplog.messages == ["graphfix is still rewriting."]


def test_only_the_first_run_of_a_sparse_step_is_announced(monkeypatch):
    table, optimizer, works = tf.Variable(tf.ones([2**14, 8])), keras.optimizers.Adam(), []
    optimizer.build([table])
    monkeypatch.setattr(progress, "announced", lambda work: contextlib.nullcontext(works.append(work)))
    step = graphfix.optimize(lambda: optimizer.apply(tf.gradients(tf.gather(table, [3]), table), [table]))
    step(), step()
    assert len(works) == 1 and "first run" in works[0]


def test_a_tf_function_keeps_its_experimental_options():
    def checked(p):
        assert tf.reduce_all(p <= 1), "too large"
        return entropy(p)

    asserts = tf.autograph.experimental.Feature.ASSERT_STATEMENTS
    step = graphfix.optimize(
        tf.function(checked, experimental_implements="mine", experimental_autograph_options=asserts)
    )
    assert step.get_concrete_function(P).function_def.attr["_implements"].s == b"mine"
    assert remarks(step, outcome="repaired")
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        step(P + 1)
