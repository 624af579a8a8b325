import json

import pytest
from exported import ROOT, python, serve_v1, tree

from graphfix import _cli, _pipeline
from graphfix._log.remarks import Remark
from graphfix._log.report import Report
from graphfix._sparse_options import SparseOptions


@pytest.fixture
def command(capsys):
    def run(*arguments):
        status = _cli.run(_cli.parse(["graphfix", *map(str, arguments)]))
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def log(tmp_path):
    drawing = {"nodes": [{"op": "Drawn", "detail": "", "name": "", "role": "kept"}], "edges": []}
    remarks = [
        Remark("first", "repaired", "one <b>", file=__file__, line=1, source="", before=drawing),
        Remark("second", "declined", "two \x1b[2J", "try this"),
        Remark("second", "warning", "three"),
    ]
    data = json.loads(Report(remarks).to_json())
    data["remarks"][1]["from the future"] = [1]
    (tmp_path / "log.json").write_text(json.dumps(data))
    return tmp_path / "log.json"


def test_check_gates_a_pipeline(command, model, tmp_path, negating):
    before = tree(tmp_path)
    status, out, _ = command("check", model)
    assert status == 1 and "repaired [negate]" in out and tree(tmp_path) == before
    assert command("check", model, "--disable", "negate")[0] == 0
    assert command("rewrite", model, tmp_path / "new", "--report", tmp_path / "log.json")[:2] == (0, out)
    assert command("log", tmp_path / "log.json")[:2] == (0, out)
    assert command("check", tmp_path / "new")[:2] == (0, "graphfix: nothing to repair\n")
    status, out, err = command("check", tmp_path / "absent")
    assert (status, out, err.count("\n")) == (2, "", 1) and "does not exist" in err


def test_a_crash_is_an_error_and_not_a_finding(command, model, monkeypatch):
    monkeypatch.setattr(_pipeline, "RULES", None)
    status, _, err = command("check", model)
    assert status == 2 and err.count("\n") == 1 and "report this" in err


def test_flags_reach_the_rules(command, model, monkeypatch):
    seen = []
    monkeypatch.setattr("graphfix._engine.driver.run", lambda module, rules, options: seen.append(options) or [])
    command("check", model, "--sparse=lazy", "--merge-rows", "--target", "gpu")
    assert [(o.of(SparseOptions), o.target, o.offline) for o in seen] == [(SparseOptions("lazy", True), "gpu", True)]


@pytest.mark.parametrize("report", ["my model/log.json", "new", "new/saved_model.pb", "."])
def test_the_report_takes_no_model_s_place(command, model, tmp_path, report):
    before = tree(tmp_path)
    assert command("rewrite", model, tmp_path / "new", "--report", tmp_path / report)[0] == 2
    assert tree(tmp_path) == before


def test_log_filters(command, log):
    out = command("log", log, "--rule", "second")[1]
    assert "one" not in out and "two ?[2J" in out and "three" in out
    assert command("log", log, "--rule=first,second", "--outcome=warning")[1].count("[second]") == 1
    assert command("log", log, "--rule=first", "--outcome=warning")[1] == "graphfix: no remark matches\n"
    (kept,) = json.loads(command("log", log, "--outcome=declined", "--json")[1])["remarks"]
    assert kept["from the future"] == [1]


def test_log_writes_a_page_without_opening_the_files_that_it_names(command, log, tmp_path):
    assert command("log", log, "--html", tmp_path / "log.html")[0] == 0
    page = (tmp_path / "log.html").read_text()
    assert "one &lt;b&gt;" in page and "Drawn" in page and "import json" not in page
    assert command("log", log, "--html")[1] == page
    assert command("log", log, "--html", log)[0] == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "is empty"),
        ('{"version": 1, "rem', "Unterminated string"),
        ("[]", "not an object"),
        ('{"version": 2, "remarks": []}', "version is 2"),
        ('{"version": 1, "remarks": [{"rule": "r", "outcome": "lost", "message": ""}]}', "outcome of remark 1"),
        ('{"version": 1, "remarks": [{"rule": "r", "outcome": "warning", "message": "", "line": "7"}]}', "'line'"),
        pytest.param("[" * 100_000, "nests past", id="deep"),
    ],
)
def test_a_damaged_log_is_refused(command, log, text, cause):
    log.write_text(text)
    status, out, err = command("log", log)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


def test_rules_lists_each_rule_with_its_promise(command):
    out = command("rules")[1]
    assert _pipeline.RULES and all(f"{rule.name}: {rule.promise.value}" in out for rule in _pipeline.RULES)


def test_help_logs_and_bad_paths_do_not_import_tensorflow(log, tmp_path):
    for arguments, status in [(["--help"], 0), (["rewrite", "--help"], 0), (["log", log], 0), (["check", tmp_path], 2)]:
        result = python("-X", "importtime", "-m", "graphfix", *arguments)
        assert result.returncode == status
        assert "| graphfix._cli" in result.stderr and " tensorflow" not in result.stderr


@pytest.mark.parametrize("arguments", [[], ["check"], ["check", "model", "--nope"], ["check", "model", "--sparse=no"]])
def test_a_usage_error_exits_with_2(arguments):
    assert python("-m", "graphfix", *arguments).returncode == 2


def test_the_script_rewrites_and_is_otherwise_silent(model, tmp_path):
    result = python(ROOT / "tools" / "rewrite_saved_model.py", model.name, "new", cwd=tmp_path)
    assert (result.returncode, result.stdout, result.stderr) == (0, "graphfix: nothing to repair\n", "")
    assert serve_v1(tmp_path / "new", x=[[1, 1]])["y"].tolist() == [[-2, -3]]
