"""The summary, order and grouping of the log, from records made by hand and from a stored file."""

import json
from pathlib import Path

import pytest
from logs import many_tables, table_remark

from graphfix._errors import GraphfixError
from graphfix._files.log import read_log, to_report
from graphfix._log.remarks import Remark
from graphfix._log.report import Report

VERSION_1 = Path(__file__).with_name("version_1.json")  # written by release 0.1.0


def test_a_small_model_lists_every_table():
    report = Report(
        [
            Remark("safe-norm", "repaired", "A norm.", file="train.py", line=9),
            table_remark("genres", 20, "dense", "too small to gain", line=3),
            table_remark("users", 50_000, "sparse", "idle rows stand still", line=1),
            Remark("py-func", "warning", "A py_func."),
            table_remark("items", 9_000, "one pass", "an L2 regularizer", "Drop it.", line=2),
        ]
    )
    lines = str(report).splitlines()
    assert lines[:7] == [
        "graphfix: 2 repaired, 2 declined, 1 warning",
        "1 table is sparse: idle rows stand still",
        "    users   50,000 x 16  model.py:1",
        "1 table takes one pass: an L2 regularizer",
        "    items    9,000 x 16  model.py:2",
        "1 table is dense: too small to gain",
        "    genres      20 x 16  model.py:3",
    ]
    assert [line for line in lines if " [" in line] == [
        "declined [sparse-apply] at model.py:2",
        "warning [py-func]",
        "declined [sparse-apply] at model.py:3",
        "repaired [sparse-apply] at model.py:1",
        "repaired [safe-norm] at train.py:9",
    ]


def test_hundreds_of_tables_fit_a_screen_and_json_keeps_them_all():
    report = many_tables(600)
    text = str(report)
    assert len(text.splitlines()) <= 40
    assert "200 tables are sparse" in text and "and 197 more, of 589,000 x 16 down to 1,000 x 16" in text
    assert len(json.loads(report.to_json())["remarks"]) == 600


def test_the_costliest_decline_comes_first():
    cheap = table_remark("a", 9_000, "dense", "tied weights", "Untie them.")
    costly = [table_remark(name, 5_000, "dense", "Lamb needs every row", "Use Adam.") for name in "bc"]
    text = str(Report([cheap, *costly]))
    assert text.index("Use Adam.") < text.index("Untie them.")


def test_like_warnings_are_grouped_and_still_named_but_unlike_ones_are_not():
    like = [Remark("r", "warning", f"The tape's `{x}` isn't used.", file="f.py", line=ord(x)) for x in "abc"]
    text = str(Report([*like, Remark("r", "warning", "The tape's `a` really isn't used.")]))
    assert "And 2 more like it: `b` at f.py:98; `c` at f.py:99." in text and "really" in text


def test_repairs_that_differ_only_in_a_size_are_one_entry():
    text = str(Report(Remark("r", "repaired", f"A gradient of {1000 * n:,} rows.") for n in range(1, 10)))
    assert text.splitlines()[2:] == [
        "    A gradient of 1,000 rows.",
        "    And 8 more like it: 2,000; 3,000; 4,000; ...",
    ]


def test_a_stored_log_reads_as_the_live_one(tmp_path):
    report = many_tables(30)
    (tmp_path / "log.json").write_text(report.to_json())
    assert str(to_report(read_log(tmp_path / "log.json"))) == str(report)


@pytest.mark.parametrize("damage", [{"shape": ["many"]}, {"name": None}])
def test_a_damaged_table_is_refused(tmp_path, damage):
    data = json.loads(many_tables(1).to_json())
    data["remarks"][0]["table"] |= damage
    (tmp_path / "log.json").write_text(json.dumps(data))
    with pytest.raises(GraphfixError, match="the table of remark 1"):
        read_log(tmp_path / "log.json")


def test_a_report_of_the_first_release_still_opens():
    report = to_report(read_log(VERSION_1))
    assert json.loads(report.to_json()) == json.loads(VERSION_1.read_text())
    text = str(report)
    assert "1 step skipped" in text and all(name in text for name in ("field_2", "`spare`"))
    assert text.index("warning [") < text.index("repaired [")
    assert report.to_html().count("<article>") == len(report.remarks)
