"""Helpers for tests of exported graphs."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

from graphfix import _pipeline, _tf
from graphfix._engine.rules import Promise, Repaired, rule

v1 = tf.compat.v1

ROOT = Path(__file__).parent.parent
OUTSIDE = ROOT.parent / "shared" / "outside"
needs_outside = pytest.mark.skipif(not OUTSIDE.is_dir(), reason="other people's models are not kept in the project")


@rule("negate", on="Neg", promise=Promise.SAME_VALUES)
def negate(node, context):
    """Multiply by -1 instead, which takes a new constant."""
    context.edit.replace(node.output, context.edit.emit(lambda x: x * -1.0, node.inputs[0]))
    return Repaired("Multiplied by -1.")


def use_rules(monkeypatch, *rules):
    monkeypatch.setattr(_pipeline, "RULES", rules)


class Negator(tf.Module):
    def __init__(self):
        self.scale = tf.Variable([2.0, 3.0])

    @tf.function(input_signature=[tf.TensorSpec([None, 2], name="x")])
    def serve(self, x):
        return {"y": -(x * self.scale)}


def export(module, path, **options):
    tf.saved_model.save(module, str(path), signatures=module.serve, options=tf.saved_model.SaveOptions(**options))
    return path


def export_v1(path, build):
    """`build` makes a graph and returns the inputs and the outputs of its signature."""
    with tf.Graph().as_default(), v1.Session() as session:
        inputs, outputs = build()
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(path), inputs, outputs)
    return path


def serve_v1(path, tags=("serve",), **inputs):
    with tf.Graph().as_default(), v1.Session() as session:
        signature = v1.saved_model.load(session, tags, str(path)).signature_def["serving_default"]
        feeds = {signature.inputs[name].name: value for name, value in inputs.items()}
        return session.run({name: info.name for name, info in signature.outputs.items()}, feeds)


def run_graph(graph_def, fetches, feeds=None, first=()):
    with tf.Graph().as_default(), v1.Session() as session:
        tf.graph_util.import_graph_def(graph_def, name="")
        for target in first:
            session.run(target, feeds)
        return session.run(fetches, feeds)


@contextlib.contextmanager
def v1_conds():
    """Build conds and loops from Switch and Merge."""
    v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


def read_model(path):
    return _tf.SavedModel.FromString((path / "saved_model.pb").read_bytes())


def ops_of(graph_def):
    return [n.op for nodes in (graph_def.node, *(f.node_def for f in graph_def.library.function)) for n in nodes]


def tree(path):
    """Every file under a folder, with its bytes."""
    return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}


def python(*arguments, **options):
    """Run a new Python that can import graphfix."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": paths}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, **options)
