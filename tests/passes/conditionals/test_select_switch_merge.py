import numpy as np
import pytest
import tensorflow as tf
from exported import export_v1, serve_v1, v1

import graphfix

X = np.float32([[-2.0, 0.5, 3.0], [1.5, -0.25, 0.0]])


@pytest.fixture(autouse=True)
def control_flow_v1():
    v1.disable_control_flow_v2()
    yield
    v1.enable_control_flow_v2()


def graph_of(build):
    """`build` takes the placeholder x, of unknown shape, and returns the outputs."""
    with tf.Graph().as_default() as graph:
        outputs = build(v1.placeholder(tf.float32, name="x"))
        names = [tf.identity(output).name for output in outputs]
    return graph.as_graph_def(), names


def run(graph_def, names, x=X, **feeds):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.graph_util.import_graph_def(graph_def, name="")
        return session.run(names, {f"{name}:0": value for name, value in (feeds | {"x": x}).items()})


def repaired(build):
    graph_def, names = graph_of(build)
    rewritten, report = graphfix.rewrite_graph_def(graph_def, names)
    return rewritten, names, [remark.outcome for remark in report.remarks if remark.rule == "select-switch-merge"]


def nested(x):
    return [tf.cond(x > 0, lambda: tf.cond(x > 1, lambda: 7.0, lambda: x * 2), lambda: -x)]


def test_the_original_fails():
    with pytest.raises(tf.errors.InvalidArgumentError, match="scalar"):
        run(*graph_of(nested))


@pytest.mark.parametrize("x", [X, np.float32(0.5)])
def test_nested_conditionals_select(x):
    graph_def, names, outcomes = repaired(nested)
    np.testing.assert_array_equal(run(graph_def, names, x)[0], np.where(x > 0, np.where(x > 1, 7, x * 2), -x))
    assert set(outcomes) == {"repaired"}
    assert not {"Switch", "Merge"} & {node.op for node in graph_def.node}


def test_plain_numbers_and_their_sum():
    graph_def, names, _ = repaired(lambda x: [tf.reduce_sum(tf.cond(x > 0, lambda: 1, lambda: 0))])
    assert run(graph_def, names) == [3]


def test_a_gradient_that_was_taken():
    def build(x):
        w = tf.constant(1.5)
        return tf.gradients(tf.cond(x > 0, lambda: w * tf.exp(x), lambda: w * w) ** 2, [x, w])

    by_x, by_w = run(*repaired(build)[:2])
    np.testing.assert_allclose(by_x, np.where(X > 0, 4.5 * np.exp(2 * X), 0), rtol=1e-5)
    np.testing.assert_allclose(by_w, np.where(X > 0, 3 * np.exp(2 * X), 13.5).sum(), rtol=1e-5)


def test_inside_a_loop():
    def build(x):
        return v1.while_loop(
            lambda i, v: i < 2, lambda i, v: (i + 1, tf.cond(v > 0, lambda: v - 1, lambda: v * 3)), [0, x]
        )

    once = np.where(X > 0, X - 1, X * 3)
    np.testing.assert_array_equal(run(*repaired(build)[:2])[1], np.where(once > 0, once - 1, once * 3))


def training_flag(x):
    return [tf.cond(v1.placeholder(tf.bool), lambda: x * 2, lambda: x)]


def reduced(x):
    return [tf.cond(tf.reduce_sum(x) > 0, lambda: x * 2, lambda: x)]


def printing(x):
    return [tf.cond(x > 0, lambda: v1.Print(x, [x]), lambda: x)]


def other_data(x):
    return [tf.cond(v1.placeholder(tf.int32) > 9, lambda: x * 2, lambda: x)]


@pytest.mark.parametrize("build", [training_flag, reduced, printing, other_data])
def test_what_may_well_be_a_scalar_is_left_alone(build):
    graph_def, _, outcomes = repaired(build)
    assert outcomes == [] and "Merge" in {node.op for node in graph_def.node}


def test_a_saved_model_loads_in_a_session(tmp_path):
    def build():
        x, scale = v1.placeholder(tf.float32), v1.get_variable("scale", initializer=3.0)
        return {"x": x}, {"y": tf.cond(x > 0, lambda: x * scale, lambda: 0.0)}

    graphfix.rewrite_saved_model(export_v1(tmp_path / "old", build), tmp_path / "new")
    np.testing.assert_array_equal(serve_v1(tmp_path / "new", x=X)["y"], np.maximum(3 * X, 0))
