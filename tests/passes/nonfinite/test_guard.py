"""A run with skipped steps ends where a run that never saw those batches does."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import line_of, op_types, remarks

import graphfix
from graphfix._engine import driver
from graphfix._engine.options import Options
from graphfix._ir.live import read_concrete_function
from graphfix.passes.nonfinite.guard import nonfinite_guard

RANDOM = np.random.default_rng(0)
GOOD = [(RANDOM.permutation(12)[:4].astype(np.int32), RANDOM.normal(size=(4, 1)).astype(np.float32)) for _ in range(4)]
BAD = [(GOOD[0][0], np.float32([[1], [bad], [2], [3]])) for bad in (np.nan, np.inf)]
MIXED = [BAD[0], *GOOD[:2], BAD[1], *GOOD[2:]]
ONES, NANS = tf.ones(2), tf.constant([1.0, np.nan])


def gradient(loss, variable):
    with tf.GradientTape() as tape:
        value = loss()
    return tape.gradient(value, variable)


def descend(weight, x):
    weight.assign_sub(gradient(lambda: tf.reduce_sum(weight * x), weight))


def train(decorate, data, make_optimizer):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential([layers.Embedding(12, 3), layers.Dropout(0.3), layers.Dense(1, use_bias=False)])
    optimizer, mean = make_optimizer(), keras.metrics.Mean()
    normalize = layers.BatchNormalization(center=False, scale=False)

    @decorate
    def step(ids, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(normalize(model(ids, training=True) - y, training=True) - y))
        weights = model.trainable_variables
        optimizer.apply([tf.convert_to_tensor(g) for g in tape.gradient(loss, weights)], weights)
        mean.update_state(loss)
        return loss, mean.result()

    results = [step(tf.constant(ids), tf.constant(y)) for ids, y in data]
    variables = model.variables + normalize.variables + optimizer.variables + mean.variables
    return step, results, [variable.numpy() for variable in variables]


@pytest.mark.parametrize(
    ("make_optimizer", "jit_compile"),
    [
        (lambda: keras.optimizers.Adam(0.1, epsilon=1e-3, clipvalue=1.0), True),
        (lambda: keras.optimizers.SGD(0.1, momentum=0.9, gradient_accumulation_steps=2, use_ema=True), False),
    ],
    ids=["adam", "accumulating"],
)
def test_weights_slots_counters_seeds_and_metrics_never_saw_the_bad_batches(make_optimizer, jit_compile):
    _, clean_results, want = train(tf.function(jit_compile=jit_compile), GOOD, make_optimizer)
    step, results, got = train(graphfix.optimize(on_nonfinite="skip", jit_compile=jit_compile), MIXED, make_optimizer)
    for a, b in zip(got, want):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)
    assert graphfix.report(step).skipped == 2
    assert "2 steps skipped" in str(graphfix.report(step))
    loss, mean = results[3]
    assert not np.isfinite(loss)
    np.testing.assert_allclose(mean, clean_results[1][1], rtol=1e-5)


def test_a_bad_batch_spoils_an_unguarded_step():
    weight, step = tf.Variable(ONES), graphfix.optimize(descend)
    step(weight, NANS)
    assert np.isnan(weight).any() and not remarks(step, "nonfinite-guard")


@pytest.mark.parametrize(
    ("loss", "skipped"),
    [
        (lambda w: tf.reduce_sum(w) + np.inf, 1),  # only the loss, which is not even returned
        (lambda w: tf.reduce_sum(tf.sqrt(w - 1)), 1),  # only the gradient, which clipping would hide
        (lambda w: tf.reduce_sum((w - 1) * 3e38), 0),  # large, but finite
        (lambda w: tf.reduce_sum(tf.nn.softmax(w + tf.constant([0, -np.inf]))), 0),
    ],
)
def test_what_counts_as_not_finite(loss, skipped, jit_compile):
    weight, steps = tf.Variable(ONES), tf.Variable(0)

    @graphfix.optimize(on_nonfinite="skip", jit_compile=jit_compile)
    def step():
        steps.assign_add(1)
        weight.assign_sub(tf.clip_by_value(gradient(lambda: loss(weight), weight), -1, 1))
        return tf.constant(-np.inf)

    step()
    assert (graphfix.report(step).skipped, int(steps)) == (skipped, 1 - skipped)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float64, tf.complex64])
def test_every_dtype_inside_a_function_that_graphfix_does_not_own(dtype, jit_compile):
    weight = tf.Variable(tf.zeros(2, dtype))

    @graphfix.optimize(on_nonfinite="skip")
    def step(x):
        with tf.GradientTape() as tape:
            y = weight + 1
        weight.assign_sub(tape.gradient(y, weight, output_gradients=x))

    outer = tf.function(lambda x: step(tf.cast(x, dtype)), jit_compile=jit_compile)
    outer(NANS), outer(ONES * 2**15), outer(ONES * np.inf)
    assert weight.numpy().tolist() == [-(2**15)] * 2


def test_only_the_touched_rows_of_a_gradient_are_checked(jit_compile):
    table = tf.Variable(tf.ones([1000, 2]))

    @graphfix.optimize(on_nonfinite="skip", jit_compile=jit_compile)
    def step(x):
        table.scatter_sub(gradient(lambda: tf.reduce_sum(tf.gather(table, [3]) * x), table))

    step(NANS), step(ONES)
    np.testing.assert_array_equal(table[2:4], [[1, 1], [0, 0]])
    assert not {"ReadVariableOp", "UnsortedSegmentSum"} & set(op_types(step.get_concrete_function(ONES)))


def in_a_call(weight, x):
    return tf.function(lambda: gradient(lambda: tf.reduce_sum(weight * x), weight))()


def in_a_compiled_call(weight, x):
    return tf.function(lambda: gradient(lambda: tf.reduce_sum(weight * x), weight), jit_compile=True)()


def in_a_branch(weight, x):
    return tf.cond(x[0] > 0, lambda: gradient(lambda: tf.reduce_sum(weight * x), weight), lambda: x * 0)


def in_a_loop(weight, x):
    total = tf.zeros(2)
    for i in tf.range(2):
        total += gradient(lambda: weight[1 - i] * x[1 - i], weight)  # noqa: B023
    return total


def by_tf_gradients(weight, x):
    return tf.gradients(tf.reduce_sum(weight * x), weight)[0]


def per_example(weight, x):
    return tf.reduce_sum(tf.vectorized_map(lambda i: gradient(lambda: weight[i] * x[i], weight), tf.range(2)), 0)


def by_hand(weight, x):
    return x


@pytest.mark.parametrize(
    ("take", "jit_compile"),
    [
        *((take, False) for take in (in_a_call, in_a_compiled_call, in_a_branch, in_a_loop)),
        *((take, False) for take in (by_tf_gradients, per_example, by_hand)),
        *((take, True) for take in (in_a_compiled_call, in_a_branch, in_a_loop)),  # where compiling changes the guard
    ],
)
def test_wherever_the_gradient_is_taken(take, jit_compile):
    weight, steps = tf.Variable(ONES), tf.Variable(0)

    @graphfix.optimize(on_nonfinite="skip", jit_compile=jit_compile)
    def step(x):
        steps.assign_add(1)
        weight.assign_sub(take(weight, x))
        return steps + 0

    assert [int(step(x)) for x in (ONES, NANS, ONES)] == [1, 1, 2]
    np.testing.assert_array_equal(weight, [-1, -1])
    assert graphfix.report(step).skipped == 1


def test_each_turn_of_a_training_loop_is_a_step(jit_compile):
    weight = tf.Variable(ONES)

    @graphfix.optimize(on_nonfinite="skip", jit_compile=jit_compile)
    def epoch(xs):
        for x in xs:
            descend(weight, x)

    epoch(tf.stack([ONES, NANS, ONES]))
    np.testing.assert_array_equal(weight, [-1, -1])
    assert graphfix.report(epoch).skipped == 1


def test_a_loop_over_a_dataset_is_guarded_through_its_step_or_refused():
    weight, dataset = tf.Variable(ONES), tf.data.Dataset.from_tensor_slices([ONES, NANS, ONES])

    def epoch(step):
        for x in dataset:
            step(weight, x)

    with pytest.raises(ValueError, match=r"iter\(dataset\)"):
        graphfix.optimize(epoch, on_nonfinite="skip")(descend)
    step = graphfix.optimize(descend, on_nonfinite="skip")
    graphfix.optimize(epoch, on_nonfinite="skip")(step)
    np.testing.assert_array_equal(weight, [-1, -1])
    assert graphfix.report(step).skipped == 1


def test_a_second_update_that_fails_takes_the_first_back(jit_compile):
    first, second = tf.Variable(ONES), tf.Variable(ONES)

    @graphfix.optimize(on_nonfinite="skip", jit_compile=jit_compile)
    def step(x):
        descend(first, ONES * 3)
        descend(second, first * x)
        return first + 0

    np.testing.assert_array_equal([step(NANS), first, second], np.ones([3, 2]))
    np.testing.assert_array_equal([step(ONES), first, second], [[-2, -2], [-2, -2], [3, 3]])


@pytest.mark.parametrize("x", [NANS, ONES * 1e30], ids=["nan", "overflowing square"])
@pytest.mark.parametrize("mode", ["skip", "raise"])
def test_a_py_func_is_never_shown_the_bad_values(x, mode):
    weight, energy, shown = tf.Variable(ONES), tf.Variable(0.0), []

    def rate(value):
        shown.append(float(value))
        return np.float32(np.roots([value, -1.0])[0])

    @graphfix.optimize(on_nonfinite=mode)
    def step(x):
        g = gradient(lambda: tf.reduce_sum(weight * x), weight)
        energy.assign_add(tf.reduce_sum(g * g))
        size = tf.numpy_function(rate, [energy], tf.float32)
        weight.assign_sub(size * g)
        return size

    if mode == "skip":
        assert np.isnan(step(x))
    else:
        with pytest.raises(FloatingPointError):
            step(x)
    assert step(ONES) == 0.5
    assert (shown, float(energy), list(weight.numpy())) == ([2.0], 2.0, [0.5, 0.5])


def test_raise_changes_nothing_names_the_cause_and_can_go_on(jit_compile):
    weight = tf.Variable([1.0, 4.0], name="scale")

    @graphfix.optimize(on_nonfinite="raise", jit_compile=jit_compile)
    def step(x):
        with tf.GradientTape() as tape:
            root = tf.sqrt(weight - x)
            loss = tf.reduce_sum(root)
        weight.assign_sub(tape.gradient(loss, weight))

    with pytest.raises(FloatingPointError, match=rf"(?s)gradient of `scale`.*guard.py:{line_of(step, 'tf.sqrt')}"):
        step(ONES)
    step(ONES * 0)
    np.testing.assert_allclose(weight, [0.5, 3.75])
    assert graphfix.report(step).skipped == 1


def test_raise_inside_a_plain_function_and_on_a_concrete_function():
    weight = tf.Variable(ONES)
    inner = graphfix.optimize(lambda x: descend(weight, x), on_nonfinite="raise")
    traced = tf.function(lambda x: descend(weight, x)).get_concrete_function(ONES)
    for step in tf.function(lambda x: inner(x)), graphfix.rewrite_concrete_function(traced, on_nonfinite="raise"):
        with pytest.raises(tf.errors.InvalidArgumentError, match="graphfix dropped this step"):
            step(NANS)
    np.testing.assert_array_equal(weight, ONES)


def test_loss_scaling_still_sees_its_overflows():
    weight = keras.Variable(ONES)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), initial_scale=2.0**16)

    @graphfix.optimize(on_nonfinite="skip")
    def step(x):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.cast(tf.reduce_sum(tf.cast(weight * x, tf.float16)), tf.float32))
        optimizer.apply(tape.gradient(loss, [weight]), [weight])

    step(NANS)
    assert optimizer.dynamic_scale.numpy() == 2**16
    step(ONES), step(ONES)
    assert (optimizer.dynamic_scale.numpy(), list(weight.numpy())) == (2**15, [0, 0])


def test_a_scaled_loss_may_overflow_in_float16():
    tf_keras = pytest.importorskip("tf_keras")
    weight = tf.Variable(ONES)
    optimizer = tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.SGD(1.0))

    @graphfix.optimize(on_nonfinite="skip")
    def step(x):
        optimizer.minimize(lambda: tf.reduce_sum(tf.cast(weight * x, tf.float16)) + 100, [weight])

    step(NANS), step(ONES)
    assert (float(optimizer.loss_scale), list(weight.numpy())) == (2**15, [0, 0])


def test_variables_made_from_the_first_batch():
    made = []

    @graphfix.optimize(on_nonfinite="skip")
    def step(x):
        if not made:
            made.extend([tf.Variable(tf.ones_like(x)), tf.Variable(tf.size(x))])
        weight, counter = made
        descend(weight, x * tf.cast(counter.assign_add(1), x.dtype))

    step(NANS), step(ONES)
    assert (list(made[0].numpy()), int(made[1]), graphfix.report(step).skipped) == ([-2, -2], 3, 1)


def test_one_bad_replica_drops_the_step_on_all(strategy):
    with strategy.scope():
        weight, optimizer = keras.Variable(ONES), keras.optimizers.SGD(1.0)
        optimizer.build([weight])

    def replica(xs):
        x = xs[tf.distribute.get_replica_context().replica_id_in_sync_group]
        optimizer.apply([gradient(lambda: tf.reduce_sum(weight * x), weight)], [weight])

    step = graphfix.optimize(lambda xs: strategy.run(replica, [xs]), on_nonfinite="skip")
    step(tf.stack([ONES, NANS])), step(tf.stack([ONES, ONES]))
    np.testing.assert_array_equal(strategy.experimental_local_results(weight.value), np.full([2, 2], -1))
    assert int(optimizer.iterations.numpy()) == 1


def test_an_exported_step_still_skips(tmp_path):
    module = tf.Module()
    module.weight = tf.Variable(ONES)
    module.step = graphfix.optimize(lambda x: descend(module.weight, x), on_nonfinite="skip")
    module.step(ONES)
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    loaded.step(NANS), loaded.step(ONES)
    np.testing.assert_array_equal(loaded.weight, [-1, -1])


def test_the_guard_does_not_guard_itself():
    weight = tf.Variable(ONES)
    step = graphfix.optimize(lambda x: descend(weight, x), on_nonfinite="skip")
    module = read_concrete_function(step.get_concrete_function(ONES))
    assert len(remarks(step, "nonfinite-guard", "repaired")) == 1
    assert not driver.run(module, [nonfinite_guard], Options(on_nonfinite="skip"))


def test_running_eagerly_fails_loudly_before_the_update():
    weight = tf.Variable(ONES)
    step = graphfix.optimize(descend, on_nonfinite="skip")
    tf.config.run_functions_eagerly(True)
    try:
        step(weight, ONES)
        with pytest.raises(FloatingPointError, match="eagerly"):
            step(weight, NANS)
    finally:
        tf.config.run_functions_eagerly(False)
    np.testing.assert_array_equal(weight, [0, 0])
