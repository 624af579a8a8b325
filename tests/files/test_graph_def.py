import numpy as np
import pytest
import tensorflow as tf
from exported import negate, ops_of, run_graph, use_rules, v1
from google.protobuf import text_format

import graphfix
from graphfix import _tf
from graphfix._engine.rules import Promise, Repaired, rule
from graphfix._errors import GraphfixError
from graphfix._files.graph_def import read
from graphfix._ir.edit import replay

pytestmark = pytest.mark.usefixtures("negating")


def graph_of(build):
    with tf.Graph().as_default() as graph:
        build(v1.placeholder(tf.float32, [None], name="x"))
    return graph.as_graph_def()


def parse(text):
    return text_format.Parse(text, _tf.GraphDef())


FLOAT = 'attr { key: "T" value { type: DT_FLOAT } }'
X = 'node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } } }'


@pytest.mark.parametrize("outputs", [["y"], ["y:0"], "y", None])
def test_a_replaced_output_keeps_its_name(outputs):
    original = graph_of(lambda x: tf.negative(x, name="y"))
    before = original.SerializeToString(deterministic=True)
    rewritten, report = graphfix.rewrite_graph_def(original, outputs)
    assert [(r.rule, r.outcome, r.file, r.line) for r in report.remarks] == [("negate", "repaired", None, None)]
    assert "Neg" not in ops_of(rewritten)
    assert run_graph(rewritten, "y:0", {"x:0": [1, -2]}).tolist() == [-1, 2]
    assert original.SerializeToString(deterministic=True) == before
    assert graphfix.rewrite_graph_def(rewritten, outputs)[0] == rewritten


def test_an_output_that_others_use_keeps_its_name():
    rewritten, _ = graphfix.rewrite_graph_def(graph_of(lambda x: tf.add(tf.negative(x, "y"), 1, "z")), ["y", "z"])
    assert np.ravel(run_graph(rewritten, ["y:0", "z:0"], {"x:0": [3]})).tolist() == [-3, -2]


def test_a_graph_with_nothing_to_repair_comes_back_equal():
    original = graph_of(lambda x: tf.exp(x, name="y"))
    rewritten, report = graphfix.rewrite_graph_def(original, ["y"])
    assert rewritten == original and rewritten is not original and not report.remarks


def test_a_later_output_of_a_replaced_node_keeps_its_name(monkeypatch):
    @rule("halves", on="Split", promise=Promise.SAME_VALUES)
    def halves(node, context):
        for old, new in zip(node.outputs, context.edit.emit(lambda x: (x[:1], x[1:]), node.inputs[1])):
            context.edit.replace(old, new)
        return Repaired("Sliced.")

    use_rules(monkeypatch, halves)
    rewritten, _ = graphfix.rewrite_graph_def(graph_of(lambda x: tf.split(x, 2, name="parts")), ["parts:1"])
    assert "Split" not in ops_of(rewritten)
    assert run_graph(rewritten, "parts:1", {"x:0": [4, 5]}).tolist() == [5]


def test_a_replaced_target_keeps_its_name_and_its_effect(monkeypatch):
    @rule("subtract", on="AssignSubVariableOp", promise=Promise.SAME_VALUES)
    def subtract(node, context):
        def add(handle, amount):
            tf.raw_ops.AssignAddVariableOp(resource=handle, value=amount * -1.0)

        context.edit.emit(add, *node.inputs, in_place_of=[node])
        context.edit.remove(node)
        return Repaired("Added instead.")

    def build(x):
        total = v1.Variable(10.0, use_resource=True, name="total")
        tf.raw_ops.AssignSubVariableOp(resource=total.handle, value=tf.reduce_sum(x), name="train")
        tf.identity(total, name="read")

    use_rules(monkeypatch, subtract)
    rewritten, _ = graphfix.rewrite_graph_def(graph_of(build), ["train", "read"])
    assert "AssignSubVariableOp" not in ops_of(rewritten)
    assert run_graph(rewritten, "read:0", {"x:0": [1, 2]}, first=["total/Assign", "train"]) == 7


def test_an_inlined_call_still_has_its_side_effects(monkeypatch):
    @rule("inline", on="StatefulPartitionedCall", promise=Promise.SAME_VALUES)
    def inline(node, context):
        context.edit.inline_call(node)
        return Repaired("Inlined.")

    def build(x):
        count = v1.Variable(0.0, use_resource=True, name="count")

        @tf.function
        def counted(x):
            count.assign_add(1.0)
            return x

        tf.identity(counted(x), name="y")
        tf.identity(count, name="read")

    original = graph_of(build)
    for node in original.library.function[0].node_def:  # as older releases wrote it: only a control output
        node.input[:] = [name for name in node.input if name != "^NoOp"]
    use_rules(monkeypatch, inline)
    rewritten, _ = graphfix.rewrite_graph_def(original, ["y", "read"])
    assert not rewritten.library.function
    assert run_graph(rewritten, "read:0", {"x:0": [1]}, first=["count/Assign", "y:0"]) == 1


def test_new_constants_join_tf1_loops(v1_control_flow):
    def build(x):
        def outer(i, y):
            _, y = tf.while_loop(lambda j, _: -j > -3.0, lambda j, z: (j + 1, -z * 2), [0.0, y])
            return i + 1, tf.cond(i < 1, lambda: -y, lambda: y + 1)

        tf.identity(tf.while_loop(lambda i, _: i < 2, outer, [0, x])[1], name="y")

    original = graph_of(build)
    assert "Enter" in ops_of(original)
    rewritten, _ = graphfix.rewrite_graph_def(original, ["y"])
    assert "Neg" not in ops_of(rewritten)
    assert run_graph(rewritten, "y:0", {"x:0": [1]}).tolist() == [-63]


@pytest.mark.parametrize("pruned", [False, True])
def test_a_new_constant_is_dead_in_a_branch_that_is_not_taken(monkeypatch, v1_control_flow, pruned):
    @rule("seven", on="Neg", promise=Promise.CHANGES_TRAINING)
    def seven(node, context):
        context.edit.replace(node.output, context.edit.emit(lambda: tf.constant([7.0])))
        return Repaired("Seven.")

    original = graph_of(lambda x: tf.identity(tf.cond(x[0] > 0, lambda: -x, lambda: tf.exp(tf.abs(x))), name="y"))
    if pruned:  # which takes out the pivots
        original = v1.graph_util.extract_sub_graph(original, ["y"])
    use_rules(monkeypatch, seven)
    rewritten, _ = graphfix.rewrite_graph_def(original, ["y"])
    assert run_graph(rewritten, "y:0", {"x:0": [1]}).tolist() == [7]
    np.testing.assert_allclose(run_graph(rewritten, "y:0", {"x:0": [-1]}), [np.e], rtol=1e-6)


def test_rules_do_not_look_through_the_read_of_a_reference_variable(monkeypatch):
    roots = []

    @rule("root", on="Neg", promise=Promise.ONLY_WARNS)
    def root(node, context):
        roots.append(context.facts.root(node.inputs[0]).node.name)

    use_rules(monkeypatch, root)
    graphfix.rewrite_graph_def(graph_of(lambda x: -tf.identity(v1.Variable(1.0, use_resource=False, name="w").value())))
    assert roots == ["w/read"]


def test_changed_functions_run_beside_the_old_ones(monkeypatch):
    @rule("absolute", on="Neg", promise=Promise.CHANGES_TRAINING)
    def absolute(node, context):
        context.edit.replace(node.output, context.edit.emit(tf.abs, node.inputs[0]))
        return Repaired("Absolute.")

    inner = tf.function(lambda x: -x)
    middle = tf.function(lambda x: inner(x) + 1)
    concrete = tf.function(lambda x: middle(x)).get_concrete_function(tf.TensorSpec([], name="x"))
    use_rules(monkeypatch, absolute)
    rewritten, _ = graphfix.rewrite_graph_def(concrete.graph.as_graph_def(), concrete.outputs)

    imported = v1.wrap_function(lambda: tf.graph_util.import_graph_def(rewritten, name=""), [])
    assert concrete(tf.constant(2.0)) == -1
    assert imported.prune("x:0", concrete.outputs[0].name)(tf.constant(2.0)) == 3


def test_missing_shapes_are_worked_out_past_unknown_ops_and_into_functions():
    def build(x):
        pairs = tf.function(lambda x: tf.stack([x, x], 1, name="pairs"))(x)
        tf.matmul(pairs, tf.ones([2, 900]) * np.ones([2, 900], np.float32), name="y")

    graph_def = graph_of(build)
    graph_def.MergeFrom(
        parse(f'node {{ name: "c" op: "Custom" input: "x" }} node {{ name: "d" op: "Exp" input: "c" {FLOAT} }}')
    )
    for node in graph_def.library.function[0].node_def:
        node.attr.pop("_output_shapes", None)
    nodes = read(graph_def).main.nodes
    assert nodes["y"].output.shape.as_list() == [None, 900]
    assert nodes["d"].output.shape.rank is None


def test_rules_see_default_attributes_which_are_not_written_back(monkeypatch):
    @rule("leaky", on="LeakyRelu", promise=Promise.SAME_VALUES)
    def leaky(node, context):
        if node.inputs[0].op == "Mul":
            return None
        assert node.attr("alpha") == pytest.approx(0.2)
        context.edit.replace(node.output, context.edit.emit(lambda x: replay(node, [x * 1.0])[0], node.inputs[0]))
        return Repaired("Replayed.")

    use_rules(monkeypatch, leaky)
    original = parse(
        X + 'node { name: "y" op: "LeakyRelu" input: "x" } node { name: "n" op: "Softmax" input: "x" ' + FLOAT + "}"
    )
    rewritten, report = graphfix.rewrite_graph_def(original)
    assert [remark.outcome for remark in report.remarks] == ["repaired"]
    assert list(next(node for node in rewritten.node if node.name == "x").attr) == ["dtype"]


def test_unknown_ops_pass_through():
    custom = 'node { name: "c" op: "Custom" input: "n" device: "/gpu:1" attr { key: "k" value { s: "v" } } }'
    users = f'node {{ name: "y" op: "Exp" input: "c:2" {FLOAT} }} node {{ name: "z" op: "Other" input: "c" }}'
    rewritten, _ = graphfix.rewrite_graph_def(
        parse(f'{X} node {{ name: "n" op: "Neg" input: "x" {FLOAT} }} {custom} {users}'), ["y", "z:3"]
    )
    nodes = {node.name: node for node in rewritten.node}
    assert (nodes["c"].op, nodes["c"].device, nodes["c"].attr["k"].s) == ("Custom", "/gpu:1", b"v")
    assert nodes[nodes["c"].input[0]].op == "Mul"
    assert (nodes["y"].input, nodes["z"].op) == (["c:2"], "Other")


def calls(name, callee):
    return f'function {{ signature {{ name: "{name}" }} node_def {{ name: "call" op: "{callee}" }} }}'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            f'node {{ name: "a" op: "Exp" input: "b" {FLOAT} }} node {{ name: "b" op: "Exp" input: "a" {FLOAT} }}',
            "'a'.*cycle",
        ),
        ('node { name: "a" op: "NoOp" input: "^a" }', "'a'.*cycle"),
        (f"{X} library {{ {calls('f', 'g')} {calls('g', 'f')} }}", "cycle of calls"),
        (f"{X} library {{ {' '.join(calls(f'f{i}', f'f{i + 1}') for i in range(150))} }}", "100 levels"),
        (f'node {{ name: "a" op: "Exp" input: "gone" {FLOAT} }}', "no node named 'gone'"),
        (f'{X} node {{ name: "a" op: "Exp" input: "x:1" {FLOAT} }}', "no tensor named 'x:1'"),
        (f'node {{ name: "a" op: "Exp" {FLOAT} }}', "0 inputs, not 1"),
        (f'{X} node {{ name: "a" op: "Exp" input: "x" }}', "lacks its attribute 'T'"),
        (X + X, "two nodes"),
        (
            f'{X} node {{ name: "a" op: "Unpack" input: "x" {FLOAT} attr {{ key: "num" value {{ i: 9000000000 }} }} }}',
            "past the limit",
        ),
    ],
    ids=lambda item: item[:20],
)
def test_a_malformed_graph_is_refused(text, cause):
    with pytest.raises(GraphfixError, match=cause):
        graphfix.rewrite_graph_def(parse(text))


def test_wrong_arguments_are_named():
    with pytest.raises(GraphfixError, match="no node or tensor named 'y:0'"):
        graphfix.rewrite_graph_def(parse(X), ["y:0"])
    with pytest.raises(TypeError, match="takes a GraphDef, not Graph"):
        graphfix.rewrite_graph_def(tf.Graph(), ["y"])
    with pytest.raises(TypeError, match="outputs takes"):
        graphfix.rewrite_graph_def(parse(X), [1])
    with pytest.raises(GraphfixError, match=f"The rules are: .*{negate.name}"):
        graphfix.rewrite_graph_def(parse(X), disable=["nope"])


@pytest.mark.parametrize(
    ("name", "text"), [("graph.pb", False), ("graph.pbtxt", True), ("a graph", True), ("graph.txt", False)]
)
def test_a_file_is_read_by_its_contents_and_written_in_kind(tmp_path, name, text):
    original = graph_of(lambda x: tf.negative(x, name="y"))
    (tmp_path / name).write_bytes(str(original).encode() if text else original.SerializeToString())
    graphfix.rewrite_saved_model(tmp_path / name, tmp_path / "new" / name)
    data = (tmp_path / "new" / name).read_bytes()
    rewritten = parse(data) if text else _tf.GraphDef.FromString(data)
    assert "Neg" not in ops_of(rewritten)
    assert run_graph(rewritten, "y:0", {"x:0": [1]}).tolist() == [-1]


def test_a_text_graph_with_nothing_to_repair_keeps_its_spelling(tmp_path):
    text = b"# a comment\r\nnode { name: 'x' op: 'Placeholder' attr { key: 'dtype' value { type: 1 } } }"
    (tmp_path / "old").write_bytes(text)
    for name in ("same", "same.pbtxt", "binary.pb"):
        graphfix.rewrite_saved_model(tmp_path / "old", tmp_path / name)
    assert (tmp_path / "same").read_bytes() == (tmp_path / "same.pbtxt").read_bytes() == text
    assert _tf.GraphDef.FromString((tmp_path / "binary.pb").read_bytes()).node[0].name == "x"
