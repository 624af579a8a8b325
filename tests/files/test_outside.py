"""Models and graphs that other people wrote."""

import numpy as np
import pytest
import tensorflow as tf
from exported import OUTSIDE, needs_outside, ops_of, tree, use_rules, v1

import graphfix
from graphfix import _tf
from graphfix._engine.rules import Promise, Repaired, rule

pytestmark = needs_outside

MODELS = sorted(OUTSIDE.glob("saved_models/*"))
GRAPHS = sorted(OUTSIDE.glob("training_graphs/*.pb"))


@rule("restate", on=["Mul", "Add", "AddV2"], promise=Promise.SAME_VALUES)
def restate(node, context):
    """These models have few faults, so this has them written anew."""
    if node.name.startswith("graphfix") or node.output.dtype != tf.float32:
        return None
    context.edit.replace(node.output, context.edit.emit(tf.multiply if node.op == "Mul" else tf.add, *node.inputs))
    return Repaired("Restated.")


FEATURES = {name: tf.train.Feature(float_list={"value": [3.0]}) for name in ("x", "x2")}
EXAMPLES = [tf.train.Example(features=tf.train.Features(feature=FEATURES)).SerializeToString()]


def example(info):
    tensor = v1.get_default_graph().get_tensor_by_name(info.name)
    if tensor.dtype == tf.string:
        return EXAMPLES
    shape = [size or 1 for size in tensor.shape] if tensor.shape.rank else []
    return np.full(shape, 3, tensor.dtype.as_numpy_dtype)


def outputs(path):
    """Of every signature in turn."""
    (file,) = path.rglob("saved_model.pb")
    (meta,) = _tf.SavedModel.FromString(file.read_bytes()).meta_graphs
    found = {}
    misdescribed = [node.name for node in meta.graph_def.node if node.name == "tf_example"]  # in old signatures
    with tf.Graph().as_default(), v1.Session() as session:
        texts = {f"{name}:0": tf.constant(EXAMPLES, name="examples") for name in misdescribed}
        v1.saved_model.load(session, meta.meta_info_def.tags, str(file.parent), clear_devices=True, input_map=texts)
        for name, signature in sorted(meta.signature_def.items()):
            if not name.startswith("__"):
                feeds = {info.name: example(info) for info in signature.inputs.values() if info.name not in texts}
                found[name] = session.run({key: info.name for key, info in signature.outputs.items()}, feeds)
    return found


@pytest.mark.parametrize("forced", [False, True])
@pytest.mark.parametrize("model", MODELS, ids=lambda path: path.name)
def test_a_model_gives_the_same_outputs(model, tmp_path, monkeypatch, forced):
    if forced:
        use_rules(monkeypatch, restate)
    report = graphfix.rewrite_saved_model(model, tmp_path / "once")
    assert forced or not report.remarks
    want = outputs(model)
    assert want
    np.testing.assert_equal(outputs(tmp_path / "once"), want)
    graphfix.rewrite_saved_model(tmp_path / "once", tmp_path / "twice")
    assert tree(tmp_path / "twice") == tree(tmp_path / "once")


def after_a_step(graph_def, scale):
    """The variables after one step from seeded values, on a batch of inputs of about this size."""
    rng = np.random.default_rng(0)
    with tf.Graph().as_default() as graph, v1.Session() as session:
        tf.graph_util.import_graph_def(graph_def, name="")
        operations = sorted(graph.get_operations(), key=lambda operation: operation.name)
        variables = [operation.outputs[0] for operation in operations if operation.type == "VariableV2"]
        session.run(
            [
                v1.assign(x, rng.uniform(0.01, 0.1, x.shape) * rng.choice([1, -1], x.shape) if x.shape.rank else 0.9)
                for x in variables
            ]
        )
        session.run([v1.assign(x, tf.abs(x)) for x in variables if "Adam" in x.name])
        images, labels = sorted(
            (op.outputs[0] for op in operations if op.type == "Placeholder"), key=lambda x: -np.prod(x.shape[1:])
        )
        feeds = {images: scale * rng.random([4, *images.shape[1:]]), labels: np.eye(labels.shape[1])[[0, 1, 0, 1]]}
        session.run([operation for operation in operations if operation.type.startswith("Apply")], feeds)
        return session.run(variables)


@pytest.mark.parametrize("path", GRAPHS, ids=lambda path: path.name)
def test_the_log_of_a_softmax_is_found_in_a_training_graph(path, tmp_path):
    report = graphfix.rewrite_saved_model(path, tmp_path / "once.pb")
    assert any((remark.outcome, remark.rule) == ("repaired", "stable-log") for remark in report.remarks)
    original, once = (_tf.GraphDef.FromString(file.read_bytes()) for file in (path, tmp_path / "once.pb"))
    assert ops_of(once) != ops_of(original)
    graphfix.rewrite_saved_model(tmp_path / "once.pb", tmp_path / "twice.pb")
    assert (tmp_path / "twice.pb").read_bytes() == (tmp_path / "once.pb").read_bytes()
    for got, want in zip(after_a_step(once, 1), after_a_step(original, 1), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-5)
    warned = any(remark.outcome == "warning" for remark in report.remarks)  # one also takes log(1 - softmax)
    assert warned or all(np.isfinite(variable).all() for variable in after_a_step(once, 1e5))
