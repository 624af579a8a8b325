"""A rule that declines, crashes, loops or ties a knot leaves a working graph, and the log says so."""

import logging
from functools import reduce

import numpy as np
import pytest
import tensorflow as tf
from support import line_of, op_types, remarks, with_rules

import graphfix
from graphfix._engine.rules import Decline, Declined, Promise, Repaired, Restructured, Warned, rule
from graphfix._ir.paths import REACH, ancestors, bounded

X = tf.constant([1.0, 4.0])


def body(x):
    return tf.cond(x[0] > 0, lambda: tf.sqrt(x) + 1, lambda: x)


def vandalize(node, context):
    context.edit.replace(node.output, context.edit.emit(tf.function(tf.exp), node.inputs[0]))
    context.edit.remove(node)


def crash():
    raise KeyError("oops")


def decline():
    raise Decline("not today")


@pytest.mark.parametrize(
    ("finish", "words"), [(crash, "KeyError"), (decline, "not today"), (lambda: Declined("not today"), "not today")]
)
def test_an_edit_that_is_not_finished_is_undone(finish, words):
    @rule("vandal", on="Sqrt", promise=Promise.SAME_VALUES)
    def vandal(node, context):
        vandalize(node, context)
        return finish()

    step = with_rules(vandal)(body)
    np.testing.assert_array_equal(step(X), [2, 3])
    ours, stock = (function.get_concrete_function(X) for function in (step, tf.function(body)))
    assert sorted(op_types(ours)) == sorted(op_types(stock))
    (remark,) = remarks(step, "vandal", "declined")
    assert words in remark.message and (remark.file, remark.line) == (__file__, line_of(body, "sqrt"))


def test_an_edit_that_makes_a_cycle_is_undone():
    @rule("knot", on="Sqrt", promise=Promise.SAME_VALUES)
    def knot(node, context):
        context.edit.set_input(node, 0, node.output.users[0].output)
        return Repaired("tied")

    step = with_rules(knot)(body)
    np.testing.assert_array_equal(step(X), [2, 3])
    assert [remark.outcome for remark in remarks(step)] == ["declined"]


def test_a_rule_that_never_stops_is_named():
    @rule("runaway", on="Sqrt", promise=Promise.SAME_VALUES)
    def runaway(node, context):
        context.edit.replace(node.output, context.edit.emit(tf.sqrt, node.inputs[0]))
        return Restructured()

    step = with_rules(runaway)(body)
    np.testing.assert_array_equal(step(X), [2, 3])
    assert "was stopped" in remarks(step, "runaway", "warning")[0].message


def test_each_trace_that_changed_something_logs_one_line(caplog):
    step = graphfix.optimize(lambda x: tf.cond(x > 2, lambda: x, lambda: -x))
    with caplog.at_level(logging.INFO, logger="absl"):
        step(X), step(X), graphfix.optimize(tf.sqrt)(X)
    assert [record.getMessage().count("1 repaired") for record in caplog.records if record.name == "absl"] == [1]


@pytest.mark.parametrize("copies", [2, 5000], ids=["on its own output", "at once"])
def test_a_rule_that_overruns_its_budget_is_undone_and_named(copies):
    @rule("glutton", on="Sqrt", promise=Promise.SAME_VALUES)
    def glutton(node, context):
        mean = context.edit.emit(lambda x: tf.add_n([tf.sqrt(x) for _ in range(copies)]) / copies, node.inputs[0])
        context.edit.replace(node.output, mean)
        return Restructured()

    step = with_rules(glutton)(body)
    np.testing.assert_array_equal(step(X), [2, 3])
    (remark,) = remarks(step, "glutton", "declined")
    assert "was undone" in remark.message and remark.line == line_of(body, "sqrt")
    assert op_types(step.get_concrete_function(X)).count("Sqrt") <= (1 if copies > 2 else 512)


@pytest.mark.parametrize("depth", [REACH - 10, REACH + 10])
def test_a_search_that_runs_out_is_a_decline_and_no_answer(depth):
    @rule("searcher", on="Sqrt", promise=Promise.ONLY_WARNS)
    def searcher(node, context):
        has_exp = any(value.op == "Exp" for value in bounded(ancestors(node.inputs)))
        return Warned("found" if has_exp else "not there")

    step = with_rules(searcher, autograph=False)(lambda x: tf.sqrt(reduce(lambda y, _: -y, range(depth), tf.exp(x))))
    step(X)
    (remark,) = remarks(step)
    assert (remark.message == "found") if depth < REACH else (remark.outcome == "declined")
