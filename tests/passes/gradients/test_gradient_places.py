"""Gradient repairs in saved graphs, at second order, in ordinary models, and what the log says."""

import pathlib

import keras
import numpy as np
import pytest
import tensorflow as tf
from gradient_cases import FORMULAS, MASKS, NORMS, ROWS, expanded, function, norm, optimize, run, tensors, total
from support import line_of, op_types, remarks, with_rules

import graphfix
from graphfix.passes import RULES

FIRST, LAST = (next(i for i, rule in enumerate(RULES) if rule.name == n) for n in ("log-across-calls", "unstable-log"))
gradient_rules = with_rules(*RULES[FIRST : LAST + 1], autograph=False)
TRAINING_GRAPHS = sorted((pathlib.Path(__file__).parents[4] / "shared/outside/training_graphs").glob("*.pb"))
SAVED = [NORMS["product"], MASKS["shared scale"], MASKS["boolean_mask"], FORMULAS["log softmax"]]


@pytest.mark.parametrize("case", SAVED)
@pytest.mark.parametrize("offline", [False, True])
def test_a_tape_after_export(case, offline, tmp_path):
    model, inputs = tf.Module(), tensors(case, tf.float32)
    model.v = tf.Variable(case.start)
    model.loss = (function if offline else optimize)(lambda *args: total(case.loss(1 * model.v, *args)))
    model.loss(*inputs)
    tf.saved_model.save(model, str(tmp_path / "saved"))
    if offline:
        graphfix.rewrite_saved_model(str(tmp_path / "saved"), str(tmp_path / "repaired"))
    loaded = tf.saved_model.load(str(tmp_path / ("repaired" if offline else "saved")))
    with tf.GradientTape() as tape:
        loss = loaded.loss(*inputs)
    np.testing.assert_allclose(tf.convert_to_tensor(tape.gradient(loss, loaded.v)), case.gradient, rtol=1e-5)


@pytest.mark.parametrize("case", SAVED)
@pytest.mark.parametrize("named", [True, False])
def test_a_tf1_graph_with_its_gradient(case, named):
    with tf.Graph().as_default() as graph:
        v = tf.compat.v1.placeholder(tf.float32, [None] * np.ndim(case.start), name="v")
        inputs = [tf.compat.v1.placeholder_with_default(x, x.shape) for x in tensors(case, tf.float32)]
        tf.identity(tf.convert_to_tensor(tf.gradients(total(case.loss(v, *inputs)), v)[0]), name="gradient")
    graph_def = graph.as_graph_def()
    if not named:
        names = {node.name: f"n{i}" for i, node in enumerate(graph_def.node) if node.name not in ("v", "gradient")}
        for node in graph_def.node:
            node.name = names.get(node.name, node.name)
            node.attr.pop("_class", None)
            for index, source in enumerate(node.input):
                name = source.lstrip("^").partition(":")[0]
                node.input[index] = source.replace(name, names.get(name, name))
    repaired, _ = graphfix.rewrite_graph_def(graph_def, ["gradient"])
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(repaired, name="")
        np.testing.assert_allclose(session.run("gradient:0", {"v:0": case.start}), case.gradient, rtol=1e-5)


@pytest.mark.parametrize("path", TRAINING_GRAPHS, ids=lambda path: path.name)
def test_the_log_of_a_softmax_is_found_in_outside_graphs(path):
    graph_def = tf.compat.v1.GraphDef.FromString(path.read_bytes())
    updates = [node.name for node in graph_def.node if node.op.startswith("Apply")]
    _, report = graphfix.rewrite_graph_def(graph_def, updates)
    assert ("stable-log", "repaired") in {(remark.rule, remark.outcome) for remark in report.remarks}


def slope_of(loss, v):
    with tf.GradientTape() as tape:
        tape.watch(v)
        value = total(loss(v))
    return tape.gradient(value, v)


CURVATURES = {
    "norm": (norm, ROWS, [[0.032, -0.024], [0, 0]]),
    "power": (lambda v: total(v * v, 1) ** 0.5, ROWS, [[0.032, -0.024], [0, 0]]),
    "masked log": (lambda v: tf.where(v > 0, tf.math.log(v), 0), [2.0, 0.0, -1.0], [-0.25, 0, 0]),
    "masked root": (lambda v: tf.where(v > 0, tf.sqrt(v), 0), [4.0, 0.0, -1.0], [-1 / 32, 0, 0]),
    "masked exp": (lambda v: tf.where(v < 1, tf.exp(v), 0), [0.0, 1000.0], [1, 0]),
    "zero residual": (lambda v: (tf.sqrt(v) - 2) ** 2, [4.0, 9.0], [1 / 8, 1 / 27]),
    "log sigmoid": (lambda v: tf.math.log(tf.sigmoid(v)), [0.0, 1.0], [-0.25, -np.e / (1 + np.e) ** 2]),
}


@pytest.mark.parametrize("tapes_inside", [0, 1, 2])
@pytest.mark.parametrize("name", CURVATURES)
def test_second_order(name, tapes_inside):
    f, start, expected = CURVATURES[name]
    if start is ROWS and not tapes_inside:  # the function cannot know that its caller keeps the kink at the origin
        expected = [expected[0], [np.nan, np.nan]]
    for order in range(3):
        f = optimize(f) if order == tapes_inside else f
        if order < 2:
            f = lambda v, inner=f: slope_of(inner, v)  # noqa: E731
    np.testing.assert_allclose(f(tf.constant(start)), expected, rtol=1e-4, atol=1e-6)


def transformer(x):
    x = keras.layers.Dense(8)(x)
    attended = keras.layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True)
    x = keras.layers.LayerNormalization()(x + keras.layers.Dropout(0.1)(attended))
    x = keras.layers.LayerNormalization()(x + keras.layers.Dense(8, "gelu")(x))
    return x[:, 0]


def cnn(x):
    x = keras.layers.BatchNormalization()(keras.layers.Conv1D(4, 2, activation="relu")(x))
    return keras.layers.Flatten()(keras.layers.MaxPooling1D()(x))


def mlp(x):
    return keras.layers.Dense(8, "swish")(keras.layers.Dropout(0.1)(keras.layers.Flatten()(x)))


@pytest.mark.parametrize("body", [mlp, cnn, transformer])
def test_an_ordinary_model_and_its_optimizer_are_left_alone(body):
    inputs = keras.Input([6, 4])
    model = keras.Model(inputs, keras.layers.Dense(3, "softmax")(body(inputs)))
    optimizer = keras.optimizers.Adam(global_clipnorm=1.0)
    optimizer.build(model.trainable_variables)

    @gradient_rules
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = keras.losses.SparseCategoricalCrossentropy()(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    step.get_concrete_function(tf.TensorSpec([None, 6, 4]), tf.TensorSpec([None], tf.int32))
    assert not remarks(step)


@pytest.mark.parametrize("applied", [True, False])
def test_clipping_by_hand_is_left_alone(applied):
    table, moment = tf.Variable(tf.ones([4, 2])), tf.Variable(tf.zeros([4, 2]))

    @gradient_rules
    def step(ids):
        with tf.GradientTape() as tape:
            loss = total(tf.tanh(tf.gather(table, ids)))
        g = tf.convert_to_tensor(tape.gradient(loss, table))
        length = tf.sqrt(total(g * g))
        g = g / length * tf.minimum(length, 1.0)
        if applied:
            table.assign_sub(g * (table / norm(table)) / tf.sqrt(moment.assign_add(g * g)))
        return g, length

    step.get_concrete_function(tf.TensorSpec([3], tf.int32))
    assert not remarks(step)


@pytest.mark.parametrize(
    "loss",
    [
        lambda v: tf.clip_by_norm(v, 1.0),
        lambda v: tf.math.l2_normalize(v, 1),
        lambda v: tf.where(v > 0, tf.math.log(tf.where(v > 0, v, 1.0)), 0),
        lambda v: tf.nn.sigmoid_cross_entropy_with_logits(tf.ones_like(v), v),
        lambda v: tf.math.log(tf.nn.softmax(v) + 1e-7),
        lambda v: v / (tf.stop_gradient(norm(v)) + 1e-7),
    ],
)
def test_a_guard_that_is_already_there_is_left_alone(loss):
    v = tf.Variable(ROWS)
    step = gradient_rules(lambda: slope_of(loss, 1 * v))
    assert np.isfinite(step()).all() and not remarks(step)


@pytest.mark.parametrize("rows", [2, 256, None])
@pytest.mark.parametrize("counts", [None, 0.1, 0.0])
def test_a_stable_cross_entropy_is_left_alone(rows, counts):
    """Only an expected count of zero makes a logit infinite."""
    weights, biases = tf.Variable(tf.ones([5000, 4])), tf.Variable(tf.ones([5000]))
    table = tf.fill([5000], counts or 0.0)

    @gradient_rules
    def gradient(labels, x, noise):
        sampled = None if counts is None else (noise, tf.gather(table, labels), tf.gather(table, noise))
        with tf.GradientTape() as tape:
            loss = tf.nn.nce_loss(weights, biases, labels, x, 64, 5000, sampled_values=sampled)
        return tape.gradient(loss, biases)

    gradient.get_concrete_function(
        tf.TensorSpec([rows, 1], tf.int64), tf.TensorSpec([rows, 4]), tf.TensorSpec([64], tf.int64)
    )
    assert bool(remarks(gradient)) == (counts == 0)
    assert not remarks(gradient, "stable-log")


def test_formulas_can_be_disabled_as_a_group():
    value, _, step = run(FORMULAS["softplus"], optimize(disable=["formulas"]))
    assert value == np.inf and "Softplus" not in op_types(step.get_concrete_function())


def test_remarks_point_at_the_forward_line():
    v = tf.Variable([0.5, 0.0])

    @optimize
    def step():
        with tf.GradientTape() as tape:
            length = tf.sqrt(total(v * v))
            angle = tf.acos(tf.clip_by_value(v, -1, 1))
            spread = tf.math.log(1 - tf.nn.softmax(v))
            loss = length + angle + spread
        v.assign_sub(tape.gradient(loss, v))

    step()
    assert {(remark.rule, remark.outcome, remark.line) for remark in remarks(step)} == {
        ("safe-norm", "repaired", line_of(step, "tf.sqrt")),
        ("infinite-slope", "warning", line_of(step, "tf.acos")),
        ("unstable-log", "warning", line_of(step, "tf.nn.softmax")),
    }
    assert all(remark.advice for remark in remarks(step, outcome="warning"))


def test_rounding_below_zero_in_an_expanded_distance():
    points = tf.random.stateless_normal([32, 7], [1, 2])
    distances = lambda v: tf.sqrt(expanded(v, v))  # noqa: E731
    assert np.isnan(distances(points)).any()
    exact = np.linalg.norm(points.numpy()[:, None] - points.numpy(), axis=-1)
    np.testing.assert_allclose(optimize(distances)(points), exact, atol=5e-3)  # the root of the rounding
    assert np.isfinite(optimize(lambda v: slope_of(distances, v))(points)).all()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_mask_outside_a_call(compiled):
    inner = function(lambda v: tf.math.log(v), jit_compile=compiled)
    loss = optimize(lambda v: tf.where(v > 0, inner(v), 0))
    gradient = slope_of(loss, tf.constant([2.0, 0.0]))
    if compiled:
        assert remarks(loss, "masked-branch", "warning")
    else:
        np.testing.assert_allclose(gradient, [0.5, 0])


def test_a_long_chain_needs_no_recursion():
    def loss(v):
        for _ in range(1100):
            v = -v
        return norm(v)

    np.testing.assert_allclose(gradient_rules(lambda v: slope_of(loss, v))(tf.constant(ROWS)), [[0.6, 0.8], [0, 0]])


def test_a_stable_logsumexp_behind_a_mask_gets_no_warning():
    step = optimize(
        lambda x: tf.where(tf.reduce_any(x > 0, 1), tf.reduce_logsumexp(tf.where(x > 0, x, -np.inf), 1), 0.0)
    )
    np.testing.assert_allclose(step(tf.constant([[0.0, 0.0], [1.0, -2.0]])), [0, 1])
    assert remarks(step, outcome="repaired") and not remarks(step, outcome="warning")
