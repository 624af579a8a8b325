import shutil

import numpy as np
import pytest
import tensorflow as tf
from exported import Negator, export, export_v1, ops_of, read_model, serve_v1, tree, use_rules, v1
from google.protobuf import text_format
from support import line_of

import graphfix
from graphfix import _tf
from graphfix._engine.rules import Promise, Repaired, rule

pytestmark = pytest.mark.usefixtures("negating")


def assert_rewritten(path):
    assert "Neg" not in ops_of(read_model(path).meta_graphs[0].graph_def)
    assert serve_v1(path, x=[[1, 1]])["y"].tolist() == [[-2, -3]]


def test_a_model_is_rewritten_and_the_rest_is_kept(model, tmp_path):
    (model / "assets.extra").mkdir()
    (model / "assets.extra" / "warmup").write_text("requests")
    before, new = tree(model), tmp_path / "new"
    (remark,) = graphfix.rewrite_saved_model(model, new).remarks
    assert (remark.file, remark.line) == (Negator.__init__.__code__.co_filename, line_of(Negator.serve, "return"))
    assert_rewritten(new)
    loaded = tf.saved_model.load(str(new))
    assert loaded.serve(tf.ones([1, 2]))["y"].numpy().tolist() == [[-2, -3]]
    after = tree(new)
    assert tree(model) == before and after.keys() == before.keys() and (new / "assets").is_dir()
    assert {name for name in before if before[name] != after[name]} == {"saved_model.pb", "fingerprint.pb"}
    old_meta, new_meta = (read_model(path).meta_graphs[0] for path in (model, new))
    assert new_meta.signature_def == old_meta.signature_def and new_meta.object_graph_def == old_meta.object_graph_def
    old_print, new_print = (tf.saved_model.experimental.read_fingerprint(str(path)) for path in (model, new))
    assert new_print.saved_model_checksum != old_print.saved_model_checksum
    assert new_print.checkpoint_hash == old_print.checkpoint_hash


def test_a_second_rewrite_changes_no_byte(model, tmp_path):
    graphfix.rewrite_saved_model(model, tmp_path / "once")
    assert not graphfix.rewrite_saved_model(tmp_path / "once", tmp_path / "twice").remarks
    assert tree(tmp_path / "twice") == tree(tmp_path / "once")


@pytest.mark.parametrize("name", ["model.keras", "graph.pb", "[ü] 1"])
@pytest.mark.parametrize("ending", ["", "/", "/saved_model.pb"])
def test_spellings_of_the_path(model, tmp_path, name, ending):
    source = model.rename(tmp_path / name)
    graphfix.rewrite_saved_model(f"{source}{ending}", f"{tmp_path}/a/new one/")
    assert_rewritten(tmp_path / "a" / "new one")


def test_each_numbered_version_is_rewritten(model, tmp_path):
    for version in ("0002", "10"):
        shutil.copytree(model, tmp_path / "served" / version)
    (tmp_path / "served" / "latest").symlink_to(tmp_path / "served" / "10")
    report = graphfix.rewrite_saved_model(tmp_path / "served", tmp_path / "new")
    assert [remark.message.partition(":")[0] for remark in report.remarks] == ["Version 0002", "Version 10"]
    for version in ("0002", "10", "latest"):
        assert_rewritten(tmp_path / "new" / version)


def test_a_text_model_stays_text(model, tmp_path):
    (model / "saved_model.pbtxt").write_text(text_format.MessageToString(read_model(model)))
    (model / "saved_model.pb").unlink()
    graphfix.rewrite_saved_model(model, tmp_path / "new")
    assert 'op: "Mul"' in (tmp_path / "new" / "saved_model.pbtxt").read_text()
    assert not {"saved_model.pb", "fingerprint.pb"} & tree(tmp_path / "new").keys()
    assert serve_v1(tmp_path / "new", x=[[1, 1]])["y"].tolist() == [[-2, -3]]


@pytest.mark.parametrize("nested", [False, True])
def test_a_custom_gradient_finds_a_tensor_that_a_repair_replaced(nested, tmp_path, monkeypatch):
    monkeypatch.undo()  # the real rules

    @tf.custom_gradient
    def squared(x):
        return x * x, lambda upstream: 2 * x * upstream

    def inner(x):
        return squared(tf.where(x > 0, tf.math.log(x), 0.0)) + tf.math.log(x)

    module, part = tf.Module(), tf.function(inner) if nested else inner
    module.serve = tf.function(lambda x: tf.where(x < 5, part(x), 0.0), [tf.TensorSpec([2])])
    old = export(module, tmp_path / "old", experimental_custom_gradients=True)
    assert "masked-branch" in {remark.rule for remark in graphfix.rewrite_saved_model(old, tmp_path / "new").remarks}
    loaded, x = tf.saved_model.load(str(tmp_path / "new")), tf.Variable([2.0, 7.0])
    with tf.GradientTape() as tape:
        y = loaded.serve(x)
    np.testing.assert_allclose(tape.gradient(y, x), [np.log(2) + 0.5, 0], rtol=1e-6)


def test_assets_tables_and_custom_gradients_still_work(tmp_path):
    (tmp_path / "words.txt").write_text("a\nb\n")

    @tf.custom_gradient
    def reversed_gradient(x):
        return tf.identity(x), lambda upstream: -upstream

    class Words(tf.Module):
        table = None

        @tf.function(input_signature=[tf.TensorSpec([], tf.string), tf.TensorSpec([])])
        def serve(self, word, x):
            return -tf.cast(self.table.lookup(word), tf.float32) * reversed_gradient(x)

    module = Words()
    words = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(words, -1)
    graphfix.rewrite_saved_model(export(module, tmp_path / "old", experimental_custom_gradients=True), tmp_path / "new")
    shutil.rmtree(tmp_path / "old")
    (tmp_path / "words.txt").unlink()
    assert "Neg" not in ops_of(read_model(tmp_path / "new").meta_graphs[0].graph_def)
    loaded, x = tf.saved_model.load(str(tmp_path / "new")), tf.constant(5.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = loaded.serve(tf.constant("b"), x)
    assert (y, tape.gradient(y, x)) == (-5, 1)


def test_a_saved_function_keeps_its_own_meaning_when_another_calls_it(monkeypatch, tmp_path):
    roots = []

    @rule("root", on="Neg", promise=Promise.ONLY_WARNS)
    def root(node, context):
        roots.append(context.facts.root(node.inputs[0]).op)

    module = tf.Module()
    module.inner = tf.function(lambda x: -x, input_signature=[tf.TensorSpec([])])
    module.outer = tf.function(lambda: module.inner(tf.constant(1.0)), input_signature=[])
    tf.saved_model.save(module, str(tmp_path / "old"), signatures={})
    use_rules(monkeypatch, root)
    graphfix.rewrite_saved_model(tmp_path / "old", None)
    assert roots == ["_Arg"]


def test_an_unknown_op_in_a_rewritten_function_is_kept(model, tmp_path):
    def custom_nodes(saved):
        functions = saved.meta_graphs[0].graph_def.library.function
        return [node for function in functions for node in function.node_def if node.name == "mul"]

    saved = read_model(model)
    (custom,) = custom_nodes(saved)
    custom.op, custom.attr["speed"].i = "TheirFastMul", 11
    (model / "saved_model.pb").write_bytes(saved.SerializeToString())
    assert graphfix.rewrite_saved_model(model, tmp_path / "new").remarks
    assert custom_nodes(read_model(tmp_path / "new")) == [custom]


def test_every_tf1_meta_graph_is_rewritten(tmp_path):
    builder = v1.saved_model.Builder(str(tmp_path / "old"))
    with tf.Graph().as_default(), v1.Session() as session:
        x, weight = v1.placeholder(tf.float32, []), v1.Variable(2.0, use_resource=False)
        y = -(x * weight)
        v1.add_to_collection("kept", tf.negative(x, name="collected"))
        tf.exp(v1.get_collection("kept")[0])
        session.run(weight.initializer)
        signatures = {"serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y})}
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        v1.train.GradientDescentOptimizer(0.5).minimize(y, name="train")
        builder.add_meta_graph(["train"], signatures)
    builder.save()
    graphfix.rewrite_saved_model(tmp_path / "old", tmp_path / "new")
    assert ["Neg" in ops_of(meta.graph_def) for meta in read_model(tmp_path / "new").meta_graphs] == [False, False]
    assert serve_v1(tmp_path / "new", x=3)["y"] == -6
    with tf.Graph().as_default(), v1.Session() as session:
        v1.saved_model.load(session, ["train"], str(tmp_path / "new"))
        assert session.run(v1.get_collection("kept"), {x.name: 3}) == [-3]
        session.run("train", {x.name: 3})
        assert session.run(v1.trainable_variables()) == [3.5]


@pytest.mark.parametrize("op", [tf.identity, tf.negative])
def test_a_signature_may_feed_the_middle_of_a_graph(monkeypatch, tmp_path, op):
    @rule("shortcut", on="Neg", promise=Promise.SAME_VALUES)
    def shortcut(node, context):
        context.edit.replace(node.output, context.edit.emit(lambda x: x * -1.0, context.facts.root(node.inputs[0])))
        return Repaired("Skipped identities.")

    def build():
        middle = op(tf.constant(1.0))
        return {"x": middle}, {"y": -middle}

    use_rules(monkeypatch, shortcut)
    assert graphfix.rewrite_saved_model(export_v1(tmp_path / "old", build), tmp_path / "new").remarks
    assert serve_v1(tmp_path / "new", x=5)["y"] == -5


def test_tf1_control_flow_can_be_loaded_and_differentiated(tmp_path, v1_control_flow):
    def build():
        x = v1.placeholder(tf.float32, [], name="x")

        def body(i, y):
            return i + 1, tf.cond(i < 1, lambda: -(y * y), lambda: -y * 2)

        return {"x": x}, {"y": tf.identity(-tf.while_loop(lambda i, _: i < 2, body, [0, x])[1], name="y")}

    graphfix.rewrite_saved_model(export_v1(tmp_path / "old", build), tmp_path / "new")
    with tf.Graph().as_default() as graph, v1.Session() as session:
        assert "Neg" not in ops_of(v1.saved_model.load(session, ["serve"], str(tmp_path / "new")).graph_def)
        x, y = graph.get_tensor_by_name("x:0"), graph.get_tensor_by_name("y:0")
        assert session.run([y, *tf.gradients(y, x)], {x: 3}) == [-18, -12]


def test_source_lines_are_read_in_the_older_format(model):
    path = model / "debug" / "saved_model_debug_info.pb"
    (key,) = (
        key for key in _tf.GraphDebugInfo.FromString(path.read_bytes()).name_to_trace_id if key.startswith("Neg@")
    )
    places = [{"file_index": 0, "line": 7}, {"file_index": 9, "line": 1}]
    older = _tf.GraphDebugInfo(files=[__file__])
    for place in places:
        older.traces[key].file_line_cols.add(**place)
    path.write_bytes(older.SerializeToString())
    (remark,) = graphfix.rewrite_saved_model(model, None).remarks
    assert (remark.file, remark.line, remark.source_text) == (__file__, 7, "")


def test_no_code_of_the_model_is_run(tmp_path):
    def build():
        written = tf.io.write_file(str(tmp_path / "proof"), "ran")
        with tf.control_dependencies([written]):
            size = tf.strings.length(tf.io.read_file(str(tmp_path / "proof")))
        return {"x": v1.placeholder(tf.float32, [])}, {"y": -tf.ones([size])}

    graphfix.rewrite_saved_model(export_v1(tmp_path / "old", build), tmp_path / "new")
    assert not (tmp_path / "proof").exists()
    np.testing.assert_array_equal(serve_v1(tmp_path / "new")["y"], [-1, -1, -1])


def aliased(path, head, rest):
    module, head = tf.Module(), tf.function(head)
    module.serve = tf.function(lambda x: rest(head(x)), input_signature=[tf.TensorSpec([1])])
    return export(module, path, function_aliases={"head": head})


def calls_of_aliases(path):
    meta = read_model(path).meta_graphs[0]
    nodes = [node for function in meta.graph_def.library.function for node in function.node_def]
    return [
        node.name
        for node in nodes
        if "f" in node.attr and node.attr["f"].func.name in meta.meta_info_def.function_aliases
    ]


@pytest.mark.parametrize(
    ("head", "rest", "outcome", "want"),
    [
        (tf.sigmoid, tf.math.log, "declined", -float("inf")),
        (lambda x: tf.math.log(tf.sigmoid(x)), tf.identity, "repaired", -200),
    ],
    ids=["across its call", "inside it"],
)
def test_a_function_with_an_alias_is_still_called(head, rest, outcome, want, tmp_path, monkeypatch):
    monkeypatch.undo()  # the real rules
    old, new = aliased(tmp_path / "old", lambda x: head(x), rest), tmp_path / "new"
    [remark] = graphfix.rewrite_saved_model(old, new).remarks
    assert remark.outcome == outcome and ("'head'" in remark.message) == (outcome == "declined")
    assert len(calls_of_aliases(new)) == len(calls_of_aliases(old)) == 1
    loaded = tf.saved_model.load(str(new), options=tf.saved_model.LoadOptions(experimental_load_function_aliases=True))
    assert list(loaded.function_aliases) == ["head"] and loaded.serve([-200.0]) == want


def test_a_change_inside_a_function_changes_the_programs_fingerprint(model, tmp_path):
    graphfix.rewrite_saved_model(model, tmp_path / "new")
    old, new = (tf.saved_model.experimental.read_fingerprint(str(path)) for path in (model, tmp_path / "new"))
    assert new.graph_def_program_hash != old.graph_def_program_hash and new.singleprint() != old.singleprint()
