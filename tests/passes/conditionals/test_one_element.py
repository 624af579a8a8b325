"""With one element, a conditional of open size is that of tf.function: its number, its shape and its Python."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from conditionals import ANY_ROWS, ANY_VECTOR, check, decorated, rewritten
from support import op_types, remarks

import graphfix

COSTS = np.float32([5, 6, 7])
MANY = np.float32([-2, 0.5, 3])
COLUMN = tf.TensorSpec([None, 1])


@pytest.mark.parametrize("repair", [decorated, rewritten])
@pytest.mark.parametrize(("stated", "given"), [(None, []), (None, [1, 1]), ([None], [1])])
@pytest.mark.parametrize(
    "branches",
    [
        lambda costs: (lambda: 1.0, lambda: costs),
        lambda costs: (lambda: 1.0, lambda: 0.0),
        lambda costs: (lambda: costs[:1], lambda: costs),
    ],
    ids=["scalar beside tensor", "numbers", "short beside long"],
)
def test_the_result_has_its_branchs_shape(repair, stated, given, branches):
    def fn(flag, costs):
        result = tf.cond(flag, *branches(costs))
        return result, tf.reduce_sum(result)

    step = repair(fn, tf.TensorSpec(stated, tf.bool), ANY_VECTOR)
    for flag in (True, False):
        check(step(tf.fill(given, flag), tf.constant(COSTS)), fn(tf.constant(flag), tf.constant(COSTS)))


def by_tape(fn, fee):
    with tf.GradientTape() as tape:
        results = fn()
    return [*results, tape.gradient(results[-1], fee)]


def by_graph(fn, fee):
    results = fn()
    return results + tf.gradients(results[-1], fee)


@pytest.mark.parametrize(("repair", "with_slope"), [(decorated, by_tape), (rewritten, by_graph)])
def test_so_do_its_gradients(repair, with_slope):
    fee = tf.Variable(2.0)

    def total(x):
        return [tf.reduce_sum(tf.square(tf.cond(x[:, 0] < 0, lambda: fee * x, lambda: fee * fee)))]

    step = repair(lambda x: with_slope(lambda: with_slope(lambda: total(x), fee), fee), ANY_ROWS)
    flat, each = np.float32([16, 32, 48]), np.float32([440, 440, 220])
    for rows, want in (([COSTS], flat), ([-COSTS], each), ([COSTS, -COSTS], 3 * flat + each)):
        check(step(tf.constant(np.stack(rows))), list(want))


def clipped(x):
    return x if x > 0 else 0.0


def test_a_step_that_first_gets_one_element_takes_batches_too():
    step = graphfix.optimize(clipped, input_signature=[ANY_VECTOR])
    check(step([-1.0]), 0)
    check(step(MANY), np.maximum(MANY, 0))


def test_a_step_that_first_gets_a_batch_gives_its_last_one_the_same_rank():
    step = graphfix.optimize(lambda batch: clipped(batch["x"]), input_signature=[{"x": ANY_VECTOR}])
    check(step(batch={"x": MANY}), np.maximum(MANY, 0))
    check(step({"x": MANY[:1]}), np.zeros(1))
    assert "StatelessCase" not in op_types(step.get_concrete_function())


def test_a_batch_in_another_input_says_nothing_of_the_predicate():
    signature = [tf.TensorSpec([None], tf.bool), ANY_VECTOR]
    step = graphfix.optimize(lambda flag, costs: 1.0 if flag else costs, input_signature=signature)
    check(step([True], COSTS), 1)


@pytest.mark.parametrize("wrap", [lambda fn: fn, tf.function, graphfix.optimize], ids=["inline", "called", "optimized"])
def test_code_that_needs_the_rank_of_a_batch_gets_it(wrap):
    inner = wrap(clipped)
    before, after = (keras.layers.Dense(1, kernel_initializer="ones") for _ in range(2))
    step = graphfix.optimize(lambda x: after(inner(before(x))), input_signature=[COLUMN])
    check(step(MANY[:1, None]), np.zeros([1, 1]))
    check(step(MANY[:, None]), np.maximum(MANY, 0)[:, None])


def test_code_that_needs_the_branches_rank_gets_it():
    def rank(x):
        return len((1.0 if x > 0 else 0.0).shape)

    step = graphfix.optimize(rank, input_signature=[ANY_VECTOR])
    check(step([1.0]), 0)
    assert [remark.outcome for remark in remarks(step, "select")] == ["declined"]


def test_an_error_of_the_users_still_comes_through():
    with pytest.raises(Exception, match="division or modulo by zero"):
        graphfix.optimize(lambda x: clipped(x) * (1 // 0), input_signature=[ANY_VECTOR])([1.0])


def by_cond(x, rate):
    return tf.cond(x > 1, lambda: x * rate(), lambda: x - rate())


def by_if(x, rate):
    if x > 1:
        if x > 2:
            x = tf.cumsum(x) * rate()
        return x + rate()
    return x - rate()


def by_switch_case(x, rate):
    return tf.switch_case(tf.reshape(tf.cast(x, tf.int32), []), [lambda: x * rate(), lambda: x - rate()])


def by_lone_case(x, rate):
    return tf.case([(x > 0, lambda: x * rate())])


def with_side_effect(x, rate):
    if x > 1:
        tf.debugging.assert_positive(x)
        x *= rate()
    return x


def in_loop(x, rate):
    total = 0.0
    for _ in tf.range(3):
        if x > 1:
            total += rate()
        if x > 2:
            break
    return total


def in_graph_loop(x, rate):
    def body(i, total):
        return i + 1, total + tf.cond(x > 1, rate, lambda: 0.0)

    return tf.while_loop(lambda i, _: i < 2, body, (0, tf.ones(2)))[1]


@pytest.mark.parametrize("fn", [by_cond, by_if, by_switch_case, with_side_effect, in_loop, in_graph_loop])
def test_python_in_a_branch_runs_once(fn):
    def step(x):
        rates = itertools.count(2.0)
        return fn(x, lambda: next(rates)), next(rates)

    ours, stock = (decorate(step, input_signature=[ANY_VECTOR]) for decorate in (graphfix.optimize, tf.function))
    for x in (0.5, 1.5, 3.0):
        check(ours([x]), stock([x]))


def test_so_does_the_only_branch_of_a_case():
    rates = itertools.count(2.0)
    check(graphfix.optimize(lambda x: by_lone_case(x, lambda: next(rates)))(tf.constant(COSTS)), 2 * COSTS)
    assert next(rates) == 3


def test_a_value_that_outgrows_its_loop_stops_the_run():
    step = graphfix.optimize(lambda x: in_loop(x, lambda: 1.0), input_signature=[ANY_VECTOR])
    with pytest.raises(tf.errors.InvalidArgumentError, match="the loop around it carries"):
        step(MANY)
    assert remarks(step, "select", "declined")


def test_a_loop_that_carries_the_batch_takes_any_size():
    def climb(x):
        for _ in tf.range(2):
            x += 1.0 if x > 0 else -1.0
            x = x if x < 4 else 0.0
        return x

    step = graphfix.optimize(climb).get_concrete_function(ANY_VECTOR)
    check(step(tf.constant(MANY)), np.float32([-4, 2.5, -1]))
    check(step(tf.constant(MANY[2:])), np.float32([-1]))


def test_a_branch_draws_the_same_random_numbers():
    def draws(decorate):
        tf.random.set_seed(1)
        step = decorate(lambda x: x + tf.random.uniform([1]) if x > 0 else x, input_signature=[ANY_VECTOR])
        return [step([x]) for x in (1.0, -1.0, 1.0)]

    check(draws(graphfix.optimize), draws(tf.function))


def test_keras_switch_keeps_its_own_meanings():
    count = tf.Variable(0.0)
    signature = [tf.TensorSpec(None, tf.bool), tf.TensorSpec([None], tf.bool), tf.TensorSpec([None, 3])]

    def step(flag, flags, x):
        lazily = tf_keras.backend.switch(flag, lambda: count.assign_add(1.0), lambda: count + 0)
        return lazily, tf_keras.backend.switch(flags, x, tf.zeros([1, 1]))

    inputs = False, [False], COSTS[None]
    check(graphfix.optimize(step, input_signature=signature)(*inputs), (0, np.zeros([1, 1])))


def model_of(library, fn):
    class Model(library.Model):
        def call(self, x):
            return fn(tf.reshape(x, [-1, 3]))

    return Model()


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("as_dataset", [False, True])
def test_keras_gives_a_last_batch_of_one_the_shape_of_the_others(library, as_dataset):
    x = np.float32([COSTS, COSTS, -COSTS])
    model = graphfix.optimize(model_of(library, lambda x: tf.cond(x[:, 0] > 0, lambda: x, lambda: 0.0)))
    data = {"x": tf.data.Dataset.from_tensor_slices(x).batch(2)} if as_dataset else {"x": x, "batch_size": 2}
    check(model.predict(**data, verbose=0), np.maximum(x, 0))


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_keras_with_batches_of_one_gives_what_it_gave(library):
    model = model_of(library, lambda x: tf.reduce_sum(tf.cond(x[:, 0] > 0, lambda: 1.0, lambda: x))[None])
    data = tf.data.Dataset.from_tensor_slices(np.float32([COSTS, -COSTS])).batch(1)
    check(graphfix.optimize(model).predict(data, verbose=0), np.float32([1, -18]))
