"""Damaged input either works or gets a clear refusal. GRAPHFIX_MUTANTS sets how many mutants each test tries."""

import json
import os
import random
import resource
import signal

import pytest
import tensorflow as tf
from exported import export, read_model, run_graph, use_rules, v1
from google.protobuf import text_format

import graphfix
from graphfix import _cli, _tf
from graphfix._engine.rules import Promise, rule
from graphfix._log.remarks import Remark
from graphfix._log.report import Report

MUTANTS = int(os.environ.get("GRAPHFIX_MUTANTS", 40))
NUMBERS = [0, 1, -1, -2, 2, 3, 7, 20, 101, 2**20, 2**31 - 1, -(2**31), 2**62]


class Faulty(tf.Module):
    def __init__(self):
        self.table = tf.Variable(tf.ones([4, 2]))

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def serve(self, ids):
        rows = tf.gather(self.table, ids)
        chosen = tf.cond(rows > 0, lambda: tf.math.log(tf.nn.softmax(rows)), lambda: -rows)
        return tf.sqrt(tf.reduce_sum(chosen * chosen))


def tf1_graph():
    with tf.Graph().as_default() as graph:
        x, weight = v1.placeholder(tf.float32, [None, 2]), v1.Variable([1.0, 2.0], use_resource=False)
        loss = tf.reduce_sum(tf.math.log(tf.nn.softmax(x * weight)))
        v1.train.GradientDescentOptimizer(0.1).minimize(loss)
        y = tf.cond(v1.placeholder(tf.bool), lambda: x * 2, lambda: -x)
        tf.while_loop(lambda i, _: i < 2, lambda i, z: (i + 1, tf.sqrt(tf.reduce_sum(z * z)) * z), [0, y])
    return graph.as_graph_def()


def mutate_bytes(data, rng):
    data, at = bytearray(data), rng.randrange(len(data))
    other = rng.randrange(len(data))
    data[at : at + rng.choice([1, 1, 1, 8, len(data)])] = rng.choice([rng.randbytes(1), data[other : other + 8], b""])
    return bytes(data)


def fields(message):
    """Each container and key under which a proto holds something."""
    for field, content in message.ListFields():
        if hasattr(content, "ListFields") or isinstance(content, str | bytes | int | float):
            items, places = [content], [(message, field.name)]
        else:
            keys = sorted(content) if hasattr(content, "keys") else range(len(content))
            items, places = [content[key] for key in keys], [(content, key) for key in keys]
        for item, place in zip(items, places):
            yield *place, item
            if hasattr(item, "ListFields"):
                yield from fields(item)


def mutate_fields(original, rng):
    """A mutant that still parses, and so gets further in."""
    message = type(original).FromString(original.SerializeToString())
    places = list(fields(message))
    owner, key, old = rng.choice(places)
    alike = [item for _, _, item in places if type(item) is type(old)]
    new = rng.choice(NUMBERS if type(old) is int else alike)
    try:
        if rng.random() < 0.25 or hasattr(old, "ListFields"):
            owner.ClearField(key) if hasattr(owner, "ClearField") else owner.__delitem__(key)
        else:
            setattr(owner, key, new) if hasattr(owner, "ClearField") else owner.__setitem__(key, new)
    except (ValueError, TypeError):  # out of the field's range
        return mutate_fields(original, rng)
    return message


@pytest.fixture
def survives(capsys):
    """Runs the command for at most 20 seconds, with at most 4 GB more address space."""

    def too_slow(*_):
        pytest.fail("The command ran out of time.")

    def run(seed, *arguments):
        signal.alarm(20)
        status = _cli.run(_cli.parse(["graphfix", *map(str, arguments)]))
        signal.alarm(0)
        out, err = capsys.readouterr()
        assert status == 0 or (status == 2 and err.count("\n") == 1), (seed, err)
        assert "report this" not in " ".join((out + err).split()) and "Out of memory" not in err, (seed, err)
        return status

    limits, handler = resource.getrlimit(resource.RLIMIT_AS), signal.signal(signal.SIGALRM, too_slow)
    if os.path.exists("/proc/self/statm"):
        with open("/proc/self/statm") as sizes:
            used = int(sizes.read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (4 << 30), limits[1]))
    yield run
    resource.setrlimit(resource.RLIMIT_AS, limits)
    signal.signal(signal.SIGALRM, handler)


def test_mutated_saved_models(survives, tmp_path):
    model, statuses = export(Faulty(), tmp_path / "model", save_debug_info=True), set()
    files, saved = sorted(path for path in model.rglob("*") if path.is_file()), read_model(model)
    for seed in range(MUTANTS):
        rng = random.Random(seed)
        path = model / "saved_model.pb" if seed % 4 else rng.choice(files)
        original = path.read_bytes()
        path.write_bytes(mutate_fields(saved, rng).SerializeToString() if seed % 4 > 1 else mutate_bytes(original, rng))
        statuses.add(status := survives(seed, "rewrite", model, tmp_path / str(seed)))
        assert (tmp_path / str(seed)).exists() == (status == 0)
        path.write_bytes(original)
    assert statuses == {0, 2}


def test_mutated_graph_defs(survives, tmp_path, v1_control_flow):
    graph_def, statuses = tf1_graph(), set()
    encodings = graph_def.SerializeToString(deterministic=True), text_format.MessageToString(graph_def).encode()
    for seed in range(MUTANTS):
        rng = random.Random(seed)
        data = (
            mutate_bytes(encodings[seed % 4], rng)
            if seed % 4 < 2
            else mutate_fields(graph_def, rng).SerializeToString()
        )
        (tmp_path / "graph").write_bytes(data)
        statuses.add(survives(seed, "rewrite", tmp_path / "graph", tmp_path / "new", "--overwrite"))
    assert statuses == {0, 2}


def test_mutated_reports(survives, tmp_path):
    remark = Remark("rule", "repaired", "message", "advice", "file.py", 3, "x = 1", {"nodes": [], "edges": []})
    text, statuses = Report([remark], "summary").to_json(), set()
    for seed in range(5 * MUTANTS):
        rng, data = random.Random(seed), json.loads(text)
        owner = rng.choice([data, data["remarks"][0]])
        owner[rng.choice([*owner, "skipped"])] = rng.choice(
            [None, True, -1, 1e999, 10**400, "", "\ud800", [], [[]], {}]
        )
        (tmp_path / "log").write_bytes(json.dumps(data).encode() if seed % 2 else mutate_bytes(text.encode(), rng))
        statuses.add(
            survives(seed, "log", tmp_path / "log", *rng.choice([[], ["--html"], ["--json"], ["--rule=rule"]]))
        )
    assert statuses == {0, 2}


def test_a_chain_50_000_ops_deep():
    with tf.Graph().as_default() as graph:
        tf.math.log(tf.nn.softmax(tf.identity(v1.placeholder(tf.float32, [2], name="x"), "last")), name="y")
    graph_def = graph.as_graph_def()
    last, attrs = next(node for node in graph_def.node if node.name == "last"), {"T": _tf.AttrValue(type=1)}
    for index in range(50_000):
        graph_def.node.add(name=f"n{index}", op="Neg" if index % 2 else "Identity", input=last.input, attr=attrs)
        last.input[0] = f"n{index}"
    rewritten, report = graphfix.rewrite_graph_def(graph_def, ["y"])
    assert [remark.outcome for remark in report.remarks] == ["repaired"]
    assert len(rewritten.node) > 50_000
    tail = [node for node in rewritten.node if not node.name.startswith("n")]
    next(node for node in tail if node.name == "last").input[0] = "x"
    assert run_graph(_tf.GraphDef(node=tail), "y:0", {"x:0": [0, 200]}).tolist() == [-200, 0]


def wrong_device(nodes):
    nodes["Softmax"].device = "/duvice:CPU:0"


def wrong_rank(nodes):
    nodes["Softmax"].attr["_output_shapes"].list.shape[0].dim.add(size=4)


def negative_size(nodes):
    nodes["x"].attr["_output_shapes"].list.shape[0].dim[0].size = -(2**52)


def log_softmax():
    with tf.Graph().as_default() as graph:
        tf.math.log(tf.nn.softmax(v1.placeholder(tf.float32, [3, 2], "x")))
    return graph.as_graph_def(add_shapes=True)


@rule("fragile", on="Log", promise=Promise.SAME_VALUES)
def fragile(node, context):
    raise KeyError("crash")


@pytest.mark.parametrize(
    ("damage", "words"),
    [(wrong_device, "duvice"), (wrong_rank, "TensorFlow rejects"), (negative_size, "negative size")],
)
def test_damage_that_crashes_a_rule_is_refused(damage, words, monkeypatch):
    use_rules(monkeypatch, fragile)
    graph_def = log_softmax()
    damage({node.name: node for node in graph_def.node})
    with pytest.raises(ValueError, match=f"malformed.*{words}"):
        graphfix.rewrite_graph_def(graph_def, ["Log"])


@pytest.mark.parametrize(("op", "words"), [("Softmax", "report this as a bug"), ("Softmay", "not know: 'Softmay'")])
def test_a_crash_on_a_sound_graph_is_a_bug_unless_an_op_is_unknown(op, words, monkeypatch):
    use_rules(monkeypatch, fragile)
    graph_def = log_softmax()
    graph_def.node[1].op = op
    [remark] = graphfix.rewrite_graph_def(graph_def, ["Log"])[1].remarks
    assert words in remark.advice
