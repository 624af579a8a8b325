"""A repaired model goes wherever the original went."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import op_types

import graphfix
from graphfix._ir.protos import read_node
from graphfix.passes.devices.portable_ops import _FORMULAS

raw, v1 = tf.raw_ops, tf.compat.v1
ODD = np.float32([0, 1, -2, np.inf, np.nan])
GRID = {"x": ODD[:, None], "y": ODD}
SAMPLES = [
    (raw.AddV2, GRID),
    (raw.BroadcastTo, {"input": ODD[:, None], "shape": [2, 5, 3]}),
    (raw.BroadcastTo, {"input": np.ones([0, 1], np.float32), "shape": [0, 3]}),
    (raw.BroadcastGradientArgs, {"s0": [2, 1, 3], "s1": [4, 3]}),
    (raw.ConcatOffset, {"concat_dim": -1, "shape": [[2, 3], [2, 5], [2, 1]]}),
    (raw.DivNoNan, GRID),
    (raw.DynamicStitch, {"indices": [[0, 1, 2], 1], "data": [[7, 8, 9], 1]}),
    (raw.EnsureShape, {"input": ODD, "shape": [5]}),
    (raw.InvertPermutation, {"x": [2, 0, 1]}),
    (raw.MulNoNan, GRID),
    (raw.ReluGrad, {"gradients": ODD[:3] + 5, "features": ODD[:3]}),
    (raw.SelectV2, {"condition": ODD[:, None] > 0, "t": ODD, "e": 7.0}),
    (raw.ShapeN, {"input": [ODD, ODD[None]]}),
    (
        raw.StridedSliceGrad,
        {"shape": [2, 5], "begin": [1, 4], "end": [2, 0], "strides": [1, -2], "dy": ODD[1:3], "shrink_axis_mask": 1},
    ),
    (raw.Xdivy, {"x": ODD[:, None], "y": ODD[:3]}),
    (raw.Xlog1py, {"x": ODD[:, None], "y": ODD - 1}),
    (raw.Xlogy, GRID),
]


def test_each_formula_gives_what_its_op_gives():
    tried = set()
    for op, arguments in SAMPLES:
        with tf.Graph().as_default(), v1.Session() as session:
            want = tf.nest.flatten(op(**arguments))
            operation = want[0].op
            got = _FORMULAS[operation.type](read_node(None, operation.node_def, {}), *operation.inputs)
            for ours, theirs in zip(*session.run([got, want]), strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-6, err_msg=operation.type, strict=True)
            tried.add(operation.type)
    assert tried == set(_FORMULAS)


def masked_log(x):
    joined = tf.concat([tf.math.log(x)[:, 1:], x[:, :1]], 1)
    return tf.where(tf.concat([x[:, 1:], x[:, :1]], 1) > 0, joined, 0.0)


def test_a_repaired_model_converts_to_tflite_and_keeps_its_safe_gradient():
    step = graphfix.optimize(masked_log, input_signature=[tf.TensorSpec([None, 3])], autograph=False)
    x = tf.constant([[1.0, 0.0, 2.0]])
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = step(x)
    np.testing.assert_allclose(tape.gradient(y, x), [[1, 0, 0.5]])
    assert not set(op_types(step.get_concrete_function())) & {"StridedSliceGrad", "ConcatOffset"}
    converted = tf.lite.TFLiteConverter.from_concrete_functions([step.get_concrete_function()], step).convert()
    assert converted[4:8] == b"TFL3"


def old_graph():
    """In the ops and attributes of TensorFlow 1.12: an entropy and a norm, with their gradient."""
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [2, 2], name="x")
        loss = raw.Add(x=tf.sqrt(tf.reduce_sum(tf.square(x), 1)), y=tf.reduce_sum(x * tf.math.log(x), 1), name="loss")
        tf.identity(tf.gradients(tf.sqrt(tf.reduce_sum(tf.square(x), 1)), x)[0], name="slope")
        meta = v1.train.export_meta_graph(graph=graph, strip_default_attrs=True)
    meta.graph_def.versions.producer = 27
    return meta.graph_def, [loss.op.name, "slope"]


def test_an_old_graph_gains_no_later_op_and_no_default_attribute():
    source, outputs = old_graph()
    repaired, _ = graphfix.rewrite_graph_def(source, outputs)
    assert not {node.op for node in repaired.node} & {"SelectV2", "MulNoNan", "DivNoNan", "Xlogy", "AddV2"}
    assert not [node.name for node in repaired.node if {"Truncate", "out_type", "index_type"} & set(node.attr)]
    assert graphfix.rewrite_graph_def(repaired, outputs)[0] == repaired
    with tf.Graph().as_default(), v1.Session() as session:
        tf.graph_util.import_graph_def(repaired, name="")
        loss, slope = session.run(["loss:0", "slope:0"], {"x:0": [[0, 0], [3, 4]]})
    np.testing.assert_allclose(loss, [0, 5 + 3 * np.log(3) + 4 * np.log(4)], rtol=1e-6)
    np.testing.assert_allclose(slope, [[0, 0], [0.6, 0.8]], rtol=1e-6)


@pytest.mark.parametrize("mark", ["_tpu_replicate", "_xla_compile_id"])
def test_new_ops_join_the_cluster_of_what_they_repair(mark):
    source, outputs = old_graph()
    for node in source.node[1:]:
        node.attr[mark].s = b"cluster"
    repaired, _ = graphfix.rewrite_graph_def(source, outputs)
    assert len(repaired.node) > len(source.node)
    assert [node.name for node in repaired.node if mark not in node.attr] == ["x"]


@pytest.mark.parametrize("root", [tf.sqrt, tf.identity], ids=["repaired", "unchanged"])
def test_the_log_says_when_keras_would_rebuild_a_model_without_its_repairs(root, tmp_path):
    x = tf_keras.Input([3])
    tf_keras.Model(x, root(tf.reduce_sum(tf.square(x), 1))).save(tmp_path / "old")
    report = graphfix.rewrite_saved_model(tmp_path / "old", None)
    assert any("load_model" in remark.message for remark in report.remarks) == (root is tf.sqrt)
