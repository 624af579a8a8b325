"""explain names the user's forward line. In each case below, that line ends in `# here`."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import line_of

import graphfix

NAN, INF = np.nan, np.inf


def norm(v):
    energy = tf.reduce_sum(v * v, axis=1)
    length = tf.sqrt(energy)  # here
    return length * 2


def library_norm(v):
    shifted = v + 0.0
    length = keras.ops.norm(shifted, axis=1)  # here
    return length * 2


def global_clip(v):
    row = v[1]
    (clipped,), _ = tf.clip_by_global_norm([row], 1.0)  # here
    return clipped * 2


def compiled_squash(v):
    @tf.function(jit_compile=True)
    def squash(v):
        energy = tf.reduce_sum(v * v, axis=1, keepdims=True)
        length = tf.sqrt(energy)  # here
        return v * length / (energy + 1)

    return squash(tf.identity(v))


def deviation(v):
    spread = tf.math.reduce_std(v, axis=1)  # here
    return spread * 2


def zero_coefficient(v):
    scaled = (v + 1) * [1.0, 0.0]
    root = tf.sqrt(scaled)  # here
    return root * 2


def unpicked_overflow(v):
    grown = tf.exp(v * 100)  # here
    return tf.where(v > 0, v, grown - 1)


def unpicked_log(v):
    x = tf.stop_gradient(v) - 1
    logs = tf.math.log(x)  # here
    return tf.where(x > 0, v * logs, 0.0)


def zero_times_log_zero(v):
    logs = tf.math.log(v)  # here
    return tf.stop_gradient(v) * logs


def fully_masked_row(v):
    scores = v + tf.where(v > 0, 0.0, -INF)
    attention = tf.nn.softmax(scores)  # here
    return tf.where(v > 0, attention, 0.0)


def after_a_harmless_nan(v):
    x = tf.stop_gradient(v)
    harmless = tf.sqrt(x - 1)
    mixed = harmless + tf.math.log(4 - x)  # here
    return tf.where(x > 1, mixed, 0.0) + v


def in_a_branch(v):
    def then():
        root = tf.sqrt(v)  # here
        return root * 2

    return tf.cond(tf.reduce_sum(v) > 0, then, lambda: v + 0)


def in_a_loop(v):
    x = v + 2
    for _ in tf.range(3):
        root = tf.sqrt(x)  # here
        x = tf.round(root * root) - 1 + (root - tf.stop_gradient(root))
    return x


def through_a_tensor_array(v):
    def one(row):
        logs = tf.math.log(row - 1)  # here
        return logs * 2

    return tf.map_fn(one, v)


def sum_over_a_mask(v):
    masked = tf.where(v > 0, v, -INF)
    total = tf.reduce_sum(masked)  # here
    return total * 2


def half_precision(v):
    narrow = tf.cast(v * 1e5, tf.float16)  # here
    return tf.cast(narrow, tf.float32)


def training_step(forward, decorate=tf.function):
    weight = tf.Variable([[3.0, 4.0], [0.0, 0.0]], name="weight")

    @decorate
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(forward(weight))
        weight.assign_sub(tape.gradient(loss, weight))
        return loss

    return step, weight


def only(report):
    (remark,) = report.remarks
    assert remark.outcome == "warning" and len(str(report).splitlines()) <= 12
    return remark


@pytest.mark.parametrize(
    "forward",
    [
        *(norm, library_norm, global_clip, compiled_squash, deviation, zero_coefficient, unpicked_overflow),
        *(unpicked_log, zero_times_log_zero, fully_masked_row, after_a_harmless_nan, in_a_branch, in_a_loop),
        *(through_a_tensor_array, sum_over_a_mask, half_precision),
    ],
)
def test_names_the_forward_line_and_changes_nothing(forward):
    step, weight = training_step(forward)
    remark = only(graphfix.explain(step.get_concrete_function()))
    assert (remark.file, remark.line) == (inspect.getfile(forward), line_of(forward, "# here"))
    np.testing.assert_array_equal(weight, [[3, 4], [0, 0]])
    assert not (np.isfinite(step()) and np.isfinite(weight).all())


@pytest.mark.parametrize("forward", [lambda v: v * tf.sqrt(v), lambda v: tf.sqrt(tf.nn.relu(v))])
def test_follows_the_back_end_that_the_step_uses(forward, jit_compile):
    step, weight = training_step(forward, tf.function(jit_compile=jit_compile))
    alarmed = bool(graphfix.explain(step).remarks)
    step()
    assert alarmed == (not np.isfinite(weight).all())


def test_tells_the_values_the_path_and_the_cure():
    @tf.function
    def step(x, scale=2.0):
        return {"fine": x, "score": tf.reduce_sum(tf.math.log(x) * scale)}

    remark = only(graphfix.explain(step, np.float32([[1, 2, 3], [4, -5, 6]]), scale=3.0))
    assert "1 of 6 in shape [2, 3]; at [1, 1] Log(-5) = nan" in remark.message
    assert "Log -> Mul -> Sum -> `result['score']`" in remark.message
    assert "above zero" in remark.advice


def test_recommends_optimize_only_where_it_helps():
    assert "graphfix.optimize" in only(graphfix.explain(training_step(norm)[0])).advice
    assert "graphfix.optimize" not in only(graphfix.explain(training_step(half_precision)[0])).advice
    assert not graphfix.explain(training_step(norm, graphfix.optimize)[0]).remarks


def test_the_constants_of_a_repair_are_not_blamed():
    def forward(v):
        shifted = tf.sqrt(tf.stop_gradient(v) - 1)
        return v * tf.math.log(shifted)

    step, _ = training_step(forward, graphfix.optimize)
    assert only(graphfix.explain(step)).line == line_of(forward, "tf.sqrt")


def test_says_when_the_nan_was_in_the_inputs_or_the_weights():
    weight = tf.Variable([1.0, 2.0], name="scale")

    @tf.function
    def step(x, labels):
        errors = weight * x - labels
        return tf.reduce_sum(errors)

    remark = only(graphfix.explain(step, tf.ones(2), tf.constant([0, NAN])))
    assert "already in the inputs, in `labels`" in remark.message and remark.line == line_of(step, "errors =")
    weight.assign([INF, 1])
    assert "already in the weights, in `scale`" in only(graphfix.explain(step, tf.ones(2), tf.ones(2))).message


def test_sees_past_the_guard_and_counts_no_skip():
    step, _ = training_step(half_precision, graphfix.optimize(on_nonfinite="raise"))
    assert only(graphfix.explain(step)).line == line_of(half_precision, "# here")
    assert graphfix.report(step).skipped == 0


def test_leaves_iterators_tables_and_generators_alone():
    batches = iter(tf.data.Dataset.from_tensor_slices([NAN, 2.0]))
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)
    generator = tf.random.Generator.from_seed(1)
    seed = generator.state.numpy()

    @tf.function
    def step(batches):
        table.insert(tf.constant(1, tf.int64), 5.0)
        return next(batches) + generator.normal([])

    assert "iterator's batch" in only(graphfix.explain(step, batches)).message
    assert np.isnan(next(batches)) and table.size() == 0 and (generator.state.numpy() == seed).all()


def test_a_loop_over_a_dataset():
    total = tf.Variable(0.0)

    @tf.function
    def epoch(batches):
        for x in batches:
            if x > 5:
                break
            total.assign_add(tf.math.log(x))

    def explain(*numbers):
        return graphfix.explain(epoch, tf.data.Dataset.from_tensor_slices(list(numbers)))

    assert only(explain(1.0, -2.0, 3.0)).line == line_of(epoch, "tf.math.log")
    assert "already in the inputs" in only(explain(1.0, NAN)).message
    assert not explain(2.0, 6.0, -2.0).remarks and total == 0


def test_a_py_func_that_chokes_is_the_end_of_the_path():
    def step(x):
        logs = tf.math.log(x)
        return tf.numpy_function(np.roots, [logs], tf.float32)

    remark = only(graphfix.explain(step, tf.constant([2.0, -1.0])))
    assert remark.line == line_of(step, "logs =") and "PyFunc, which fails on it" in remark.message


def test_a_healthy_masked_transformer_raises_no_alarm():
    layers = keras.layers
    embed, mix, normalize, head = layers.Embedding(9, 4), layers.Dense(12), layers.LayerNormalization(), layers.Dense(9)
    attend, optimizer = layers.MultiHeadAttention(2, 2, dropout=0.1), keras.optimizers.Adam(clipnorm=1.0)

    @tf.function
    def step(ids):
        causal = tf.linalg.band_part(tf.ones([4, 4]), -1, 0) > 0
        with tf.GradientTape() as tape:
            x = embed(ids)
            q, k, v = tf.split(mix(x), 3, axis=-1)
            scores = tf.matmul(q, k, transpose_b=True) + tf.where(causal, 0.0, -INF)
            x = normalize(x + tf.nn.softmax(scores / 2) @ v)
            logits = head(attend(x, x, use_causal_mask=True, training=True))
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(ids, logits))
        optimizer.apply(tape.gradient(loss, tape.watched_variables()), tape.watched_variables())
        return loss, scores

    report = graphfix.explain(step, tf.constant([[1, 2, 3, 1]]))
    assert not report.remarks and "finite" in str(report)


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_a_keras_model(library):
    keras = pytest.importorskip(library)

    class Root(keras.layers.Layer):
        def call(self, x):
            return tf.sqrt(x)

    model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1, kernel_initializer="ones"), Root()])
    model.compile("adam", "mse")
    good, flat, y = np.ones([3, 2]), np.zeros([3, 2]), np.ones([3, 1])
    assert not graphfix.explain(model, good, y).remarks and not graphfix.explain(model, flat).remarks
    assert only(graphfix.explain(model, flat, y)).line == line_of(Root, "tf.sqrt")
    assert only(graphfix.explain(model, -good)).line == line_of(Root, "tf.sqrt")
    assert (model.get_weights()[0] == 1).all() and int(model.optimizer.iterations.numpy()) == 0


def test_a_concrete_function_and_bad_steps():
    concrete = tf.function(lambda x: 1 / x).get_concrete_function(tf.TensorSpec([None]))
    assert "divisor" in only(graphfix.explain(concrete, tf.zeros(1))).advice
    with pytest.raises(TypeError, match="function or a Keras model"):
        graphfix.explain(3)
