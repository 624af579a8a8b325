"""The log as text, JSON and a page. The page is tested in Chromium."""

import html
import json
import os
import shutil
import subprocess
import sys

import pytest
import tensorflow as tf
from logs import many_tables
from support import with_rules

import graphfix
from graphfix._engine.rules import Declined, Promise, Repaired, rule
from graphfix._log.remarks import Remark, TableRecord
from graphfix._log.report import Report

MARKUP = '</script><img src=x onerror="document.title=1"> & <b>"bold"</b> <!--'


@rule("square", on="Mul", promise=Promise.SAME_VALUES)
def square(node, context):
    x, y = node.inputs
    if x is not y:
        return Declined("The factors differ.", "Use one factor.")
    context.edit.replace(node.output, context.edit.emit(tf.square, x))
    return Repaired("Squared.")


@pytest.fixture(scope="module")
def report():
    @with_rules(square)
    def step(x):
        y = tf.exp(x)
        z = tf.sin(y * y)
        return z * 3.0

    step(tf.ones(2))
    return graphfix.report(step)


@pytest.fixture(scope="module")
def browser():
    webdriver = pytest.importorskip("selenium.webdriver")
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    options.add_argument("--headless")
    for feature in ("gpu", "quic", "background-networking", "component-update", "sync"):
        options.add_argument(f"--disable-{feature}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as chrome:
        chrome.implicitly_wait(20)
        yield chrome


@pytest.fixture
def show(browser, tmp_path):
    def show(page):
        path = tmp_path / "log.html"
        path.write_text(page, encoding="utf-8")
        browser.get(path.as_uri())
        return browser

    return show


def texts(browser, selector):
    return [element.get_property("textContent") for element in browser.find_elements("css selector", selector)]


def count(browser, selector):
    return browser.execute_script("return document.querySelectorAll(arguments[0]).length", selector)


def edges(drawing):
    ops = [node["op"] for node in drawing["nodes"]]
    return {(ops[start], ops[end]) for start, end in drawing["edges"]}


def test_json_carries_the_source_and_the_subgraph_before_and_after(report):
    repaired, declined = json.loads(report.to_json())["remarks"]
    assert repaired["source"] == "z = tf.sin(y * y)"
    assert edges(repaired["before"]) == {("Exp", "Mul"), ("Mul", "Sin")}
    assert edges(repaired["after"]) == {("Exp", "Square"), ("Square", "Sin")}
    assert edges(declined["before"]) == {("Square", "Sin"), ("Sin", "Mul"), ("Const", "Mul"), ("Mul", "Identity")}
    assert "after" not in declined


def test_a_page_is_written_without_tensorflow():
    code = "import sys, graphfix; graphfix.Report().to_html(); sys.exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_page_shows_the_line_and_draws_both_graphs(show, report):
    browser = show(report.to_html())
    assert texts(browser, "article code") == ["return z * 3.0", "z = tf.sin(y * y)"]
    assert texts(browser, "[data-role=removed] text:not(.detail)") == ["Mul"]
    assert texts(browser, "[data-role=added] text:not(.detail)") == ["Square"]
    boxes = browser.find_elements("css selector", "section:last-of-type figure:first-child g")
    assert [box.text.split()[0] for box in sorted(boxes, key=lambda box: box.rect["y"])] == ["Exp", "Mul", "Sin"]
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0


def test_filters_combine_and_a_long_log_draws_only_what_is_in_view(show, report):
    drawn = report.remarks[0]
    outcomes = ("repaired", "declined")
    many = [
        Remark(f"rule-{i % 5}", outcomes[i % 2], f"Remark{i}", before=drawn.before, after=drawn.after)
        for i in range(1000)
    ]
    browser = show(Report(many).to_html())
    browser.find_element("css selector", "svg")
    assert count(browser, "svg") < 40
    browser.find_element("css selector", "#rule [value=rule-3]").click()
    assert count(browser, "section:not([hidden])") == 200
    browser.find_element("css selector", "#outcome [value=declined]").click()
    assert texts(browser, "#shown") == ["100 of 1000 shown"]
    assert not browser.find_element("css selector", "article").is_displayed()
    browser.execute_script("document.querySelectorAll('article')[496].scrollIntoView()")
    assert browser.find_element("css selector", "section:nth-of-type(497) svg")


def test_hundreds_of_tables_open_folded_and_unfold(show, report):
    browser = show(many_tables(600, before=report.remarks[0].before, after=report.remarks[0].after).to_html())
    browser.find_element("css selector", "svg")
    visible = "return [...document.querySelectorAll(arguments[0])].filter((x) => x.checkVisibility()).length"
    assert [browser.execute_script(visible, name) for name in ("li", "article")] == [12, 3]
    assert count(browser, "svg") <= 6 and count(browser, "li") == count(browser, "article") == 600
    assert texts(browser, "aside h2")[0] == "200 tables are dense: too small to gain"
    assert browser.execute_script("return document.body.scrollWidth <= innerWidth && document.body.scrollHeight < 3000")
    browser.find_element("css selector", "aside summary").click()
    assert browser.execute_script(visible, "li") == 208
    browser.execute_script("const x = document.querySelector('section details'); x.open = true; x.scrollIntoView()")
    assert browser.find_element("css selector", "details svg") and count(browser, "svg") < 40


def test_names_and_source_stay_text(show):
    drawing = {"nodes": [{"op": MARKUP, "detail": MARKUP, "name": MARKUP, "role": MARKUP}], "edges": []}
    table = TableRecord(MARKUP, (2, 3), MARKUP, MARKUP)
    remark = Remark(MARKUP, "warning", MARKUP, MARKUP, MARKUP, 3, source=MARKUP, before=drawing, table=table)
    browser = show(Report([remark], summary=f"{MARKUP}\n{MARKUP}").to_html())
    for selector in ("svg text", "svg title", "li code", "pre code", "article p", "h1 span", "main > pre"):
        assert texts(browser, selector)[0] == MARKUP
    assert count(browser, "img") == 0


def test_a_malformed_drawing_spoils_only_itself(show, report):
    browser = show(Report([Remark("a", "warning", "b", before={"nodes": 3}), *report.remarks]).to_html())
    browser.find_element("css selector", "svg")
    assert "malformed" in texts(browser, "figure")[0]


def test_a_notebook_shows_the_page_in_a_frame(show, report):
    assert html.escape(report.to_html()) in report._repr_html_()
    browser = show(f"<!doctype html><meta charset=utf-8>{report._repr_html_()}")
    browser.switch_to.frame(0)
    assert texts(browser, "[data-role=marked] text:not(.detail)") == ["Mul"]


def test_no_text_of_the_users_steers_a_terminal_or_forges_a_line():
    text = "a\x1b[2J\x9b\r\u202e\nrepaired [forged]"
    remark = Remark(text, "warning", text, text, text, 1, text, table=TableRecord(text, (2, 2), text, text))
    report = Report([remark, Remark("rule", "warning", f"'{text}'"), Remark("rule", "warning", "'other'")], "\x1b[2J")
    for shown in (str(report), repr(report), str(remark), report.to_html(), report.to_json()):
        assert not set(shown) & set("\x1b\x9b\r\u202e")
    assert not [line for line in str(report).splitlines() if line.startswith("repaired")]
    assert json.loads(report.to_json())["remarks"][0]["table"]["name"] == text


def test_a_huge_shape_is_neither_multiplied_out_nor_used_to_pad_other_lines():
    huge, small = TableRecord("huge", (10**4000,) * 3), TableRecord("small", (2, 2))
    assert small.elements < huge.elements <= 2**63
    lines = str(Report([Remark("rule", "declined", "", table=table) for table in (huge, small)])).splitlines()
    assert [len(line) < 100 for line in lines if "small" in line] == [True]
