"""A table is named by its layer's path, at the line that made the layer."""

import runpy

import pytest
import support
import tensorflow as tf
from support import with_rules

from graphfix._engine.rules import Promise, rule
from graphfix._ir.graph import SINK
from graphfix.passes.sparse.rows import owners
from graphfix.passes.sparse.rows.reads import table_record

# Each script leaves a `model`.
SUBCLASSED = """
class Recommender(keras.Model):
    def __init__(self):
        super().__init__(name="shop")
        self.users = keras.layers.Embedding(size, 2, name="buyers")
        self.first = keras.layers.Embedding(size, 3)
        self.second = keras.layers.Embedding(size, 3)

    def call(self, x):
        return self.users(x), self.first(x), self.second(x)

model = Recommender()
"""
FUNCTIONAL = """
def build():
    x = keras.Input((), dtype="int32")
    table = functools.partial(keras.layers.Embedding, size)
    wide = [table(1, name=f"wide_{i}")(x) for i in range(2)]
    return keras.Model(x, wide)

model = build()
"""
AMBIGUOUS = """
def build():
    x = keras.Input((), dtype="int32")
    rows = [keras.layers.Embedding(size, 2)(x)]
    return keras.Model(x, [*rows, keras.layers.Embedding(size, 2)(x)])

model = build()
"""
ENDING = "\nrecords = trace(lambda: model(ids))\n"


def trace(step):
    """The record of each table that the step captures."""
    found = {}

    @rule("tables", on=SINK, promise=Promise.ONLY_WARNS)
    def note(sink, context):
        for argument in sink.graph.module.main.args:
            if argument.output.dtype == tf.resource:
                found[id(argument.binding)] = table_record(argument.output, [5, 2], context.facts)

    with_rules(note, autograph=False)(step).get_concrete_function()
    return list(found.values())


def run(script, library, folder):
    (folder / "model.py").write_text("import functools" + script + ENDING)
    given = {"keras": pytest.importorskip(library), "size": 5, "trace": trace, "ids": tf.constant([1])}
    return runpy.run_path(str(folder / "model.py"), given)["records"]


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_a_subclassed_model(library, tmp_path):
    records = run(SUBCLASSED, library, tmp_path)
    assert [record.line for record in records] == [(str(tmp_path / "model.py"), line) for line in (5, 6, 7)]
    assert records[0].name.endswith("buyers/embeddings") and len({record.name for record in records}) == 3


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_a_functional_model_made_in_a_function_that_has_returned(library, tmp_path):
    lines = {record.name: record.line for record in run(FUNCTIONAL, library, tmp_path)}
    assert lines["wide_0/embeddings"] == lines["wide_1/embeddings"] == (str(tmp_path / "model.py"), 5)


@pytest.mark.parametrize("shim", owners.SHIMS, ids=lambda shim: shim.library)
def test_the_shim_is_needed(shim, tmp_path, monkeypatch):
    monkeypatch.setattr(
        support, "SHIMS", [other for other in support.SHIMS if other.replacement is not shim.replacement]
    )
    assert [record.line for record in run(SUBCLASSED, shim.library, tmp_path)] == [None] * 3


def test_no_line_is_guessed(tmp_path):
    assert [record.line for record in run(AMBIGUOUS, "keras", tmp_path)] == [None, None]


def test_variables_of_one_name_and_shape_are_told_apart():
    tables = [tf.Variable(tf.ones([5, 2]), name=name) for name in ("words", "words", None)]
    labels = [record.label for record in trace(lambda: tf.add_n(tables))]
    assert labels == ["'words' (5 x 2)", "'words #2' (5 x 2)", "a 5 x 2 table"]
