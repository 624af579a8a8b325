"""Each kind of fault is exported, rewritten, and run in a process that cannot import graphfix."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from exported import export, export_v1, ops_of, python, read_model, tree, v1, v1_conds

import graphfix

X = np.array([[-1.0, 2.0], [3.0, -4.0]])
ZERO_ROW = np.array([[0.0, 0.0], [3.0, 4.0]])
FAR = np.array([[0.0, 200.0]])


@dataclass
class Case:
    write: Callable
    batches: list
    want: np.ndarray
    ways: tuple = ("load", "session")
    options: dict = field(default_factory=dict)
    was_wrong: bool = True


def function(serve, **options):
    def write(path):
        module = tf.Module()
        module.serve = tf.function(serve, input_signature=[tf.TensorSpec([None, None])], **options)
        export(module, path)

    return write


def keras_model(call):
    def write(path):
        x = keras.Input([2])
        dense = keras.layers.Dense(2, kernel_initializer="identity")
        keras.Model(x, keras.layers.Lambda(call, output_shape=(2,))(dense(x))).export(str(path), verbose=False)

    return write


def tf1(serve, shape):
    def build():
        x = v1.placeholder(tf.float32, shape)
        return {"x": x}, {"y": serve(x * v1.Variable(1.0, use_resource=False))}

    def write(path):
        with v1_conds():
            export_v1(path, build)

    return write


def leaky(x):
    return tf.cond(x > 0, lambda: x, lambda: 0.1 * x)


def python_if(x):
    if x > 0:
        return x
    return 0.1 * x


def root(x):
    return tf.cond(x > 0, lambda: x**0.5, lambda: x)


def signs(x):
    return tf.cond(x > 0, lambda: 1.0, lambda: -1.0)


def in_a_loop(x):
    return tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, leaky(y)), [0, x])[1]


def log_softmax(x):
    return tf.math.log(tf.nn.softmax(x))


def softplus(x):
    return tf.math.log(1 + tf.exp(x))


def norms(x):
    return tf.sqrt(tf.reduce_sum(x * x, 1))


def masked_log(x):
    return tf.where(x > 0, tf.math.log(x), 0.0)


LEAKY = np.where(X > 0, X, 0.1 * X)
ALL_WAYS = ("load", "session", "layer")

CASES = {
    "cond": Case(function(leaky), [X], LEAKY, ALL_WAYS),
    "python if": Case(function(python_if), [X], LEAKY),
    "cond under xla": Case(function(leaky, jit_compile=True), [X], LEAKY),
    "cond that gains a shape": Case(function(signs), [X], np.sign(X), ALL_WAYS),
    "cond in a call that gains a shape": Case(function(lambda x: tf.function(signs)(x) * 2), [X], 2 * np.sign(X)),
    "cond in a loop": Case(function(in_a_loop), [X], np.where(X > 0, X, 0.01 * X)),
    "cond in keras": Case(keras_model(leaky), [X], LEAKY, ALL_WAYS),
    "switch and merge": Case(tf1(leaky, None), [X], LEAKY),
    "cond, fine-tuned": Case(function(root), [[[-1, 4]]], [[1, 0.25]], ("tape",)),
    "log of a softmax, fine-tuned": Case(function(log_softmax), [FAR], [[1, -1]], ("tape",)),
    "overflow in keras": Case(keras_model(softplus), [FAR], np.logaddexp(0, FAR), ALL_WAYS),
    "overflow in tf1": Case(tf1(softplus, [None, 2]), [FAR], np.logaddexp(0, FAR)),
    "entropy": Case(function(lambda p: p * tf.math.log(p)), [[[0, 0.5]]], [[0, 0.5 * np.log(0.5)]]),
    "norm, fine-tuned": Case(function(norms), [ZERO_ROW], ZERO_ROW / 5, ("tape",)),
    "masked log, fine-tuned": Case(function(masked_log), [ZERO_ROW], [[0, 0], [1 / 3, 1 / 4]], ("tape",)),
}  # fmt: skip

TABLE = np.arange(400_000.0).reshape(-1, 4) / 10_000
BATCHES = [[1, 4, 1, 1], [0, 4, 4, 2]]


def training(make_optimizer, transform=lambda gradient: gradient):
    """A signature that takes a step on sum(table[ids] ** 2) / 2 and returns the first rows."""

    def write(path):
        module = tf.Module()
        table, optimizer = tf.Variable(TABLE, dtype=tf.float32), make_optimizer()
        optimizer.build([table])
        module.state = [table, *(variable.value for variable in optimizer.variables)]

        @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
        def serve(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.gather(table, ids) ** 2) / 2
            optimizer.apply_gradients([(transform(tape.gradient(loss, table)), table)])
            return tf.gather(table, tf.range(6))

        module.serve = serve
        export(module, path)

    return write


def trained(update):
    """The first rows after `update(gradient, step)` has given each dense move."""
    table = TABLE[:6].copy()
    for step, ids in enumerate(BATCHES, 1):
        table -= update(np.bincount(ids, minlength=6)[:, None] * table, step)
    return table


def adam(lazy):
    m, v = np.zeros([2, 6, 4])

    def update(g, step):
        live = g.any(1, keepdims=True) | (not lazy)
        m[:], v[:] = np.where(live, 0.9 * m + 0.1 * g, m), np.where(live, 0.999 * v + 0.001 * g * g, v)
        return live * 0.1 * np.sqrt(1 - 0.999**step) / (1 - 0.9**step) * m / (np.sqrt(v) + 1e-7)

    return trained(update)


def sgd():
    return keras.optimizers.SGD(0.1)


CASES |= {
    "clipped rows, merged": Case(
        training(sgd, lambda g: tf.clip_by_norm(g, 1e-3)),
        BATCHES,
        trained(lambda g, _: 0.1 * g * min(1, 1e-3 / np.linalg.norm(g))),
        options={"merge_rows": True},
    ),
    "densified sgd": Case(training(sgd, tf.convert_to_tensor), BATCHES, trained(lambda g, _: 0.1 * g), was_wrong=False),
    "lazy adam": Case(
        training(lambda: keras.optimizers.Adam(0.1), tf.convert_to_tensor),
        BATCHES,
        adam(True),
        options={"sparse": "lazy"},
    ),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@pytest.fixture(scope="module")
def reports(folder):
    for name, case in CASES.items():
        case.write(folder / name / "old")
    return {
        name: graphfix.rewrite_saved_model(folder / name / "old", folder / name / "new", **case.options)
        for name, case in CASES.items()
    }


@pytest.fixture(scope="module")
def results(folder, reports):
    keys = [(name, "new", way) for name, case in CASES.items() for way in case.ways]
    keys += [(name, "old", case.ways[0]) for name, case in CASES.items()]
    jobs = [(way, str(folder / name / age), np.asarray(CASES[name].batches).tolist()) for name, age, way in keys]
    (folder / "jobs.json").write_text(json.dumps(jobs))
    process = python(Path(__file__).with_name("stock.py"), folder / "jobs.json")
    assert process.returncode == 0, process.stderr
    return dict(zip(keys, json.loads(process.stdout)))


def agrees(got, want):
    return np.shape(got) == np.shape(want) and np.allclose(got, want, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("name", CASES)
def test_the_rewritten_model_is_right(name, reports, results):
    case = CASES[name]
    assert {remark.outcome for remark in reports[name].remarks} == {"repaired"}, reports[name]
    assert agrees(results[name, "old", case.ways[0]], case.want) != case.was_wrong
    for way in case.ways:
        assert agrees(results[name, "new", way], case.want), (way, results[name, "new", way])


@pytest.mark.parametrize("name", CASES)
def test_a_second_rewrite_changes_nothing(name, folder, reports):
    report = graphfix.rewrite_saved_model(folder / name / "new", folder / name / "again", **CASES[name].options)
    assert not report.remarks
    assert tree(folder / name / "again") == tree(folder / name / "new")


def test_the_signature_states_the_shape_that_a_conditional_gained(folder, reports):
    model = tf.saved_model.load(str(folder / "cond that gains a shape" / "new"))
    signature = read_model(folder / "cond that gains a shape" / "new").meta_graphs[0].signature_def["serving_default"]
    assert tf.TensorShape(signature.outputs["output_0"].tensor_shape).is_compatible_with([5, 2])
    assert tf.function(model.serve).get_concrete_function(tf.zeros([5, 2])).output_shapes.is_compatible_with([5, 2])


def test_a_densified_update_touches_only_its_rows(folder, reports):
    ops = ops_of(read_model(folder / "densified sgd" / "new").meta_graphs[0].graph_def)
    assert "AssignSubVariableOp" not in ops and any(op.startswith("ResourceScatter") for op in ops)


def test_unmerged_rows_get_a_warning_that_names_the_flag(folder, reports):
    (remark,) = graphfix.rewrite_saved_model(folder / "clipped rows, merged" / "old", None).remarks
    assert remark.outcome == "warning" and "--merge-rows" in remark.advice


def test_no_rows_are_deferred(folder, reports):
    report = graphfix.rewrite_saved_model(folder / "lazy adam" / "old", folder / "exact adam")
    assert any(remark.outcome == "declined" and "lazy" in remark.advice for remark in report.remarks)
    model = tf.saved_model.load(str(folder / "exact adam"))
    for ids in BATCHES:
        model.serve(ids)
    assert agrees(model.state[0].numpy()[:6], adam(lazy=False))
