"""Helpers that many tests share."""

import inspect

import tensorflow as tf

import graphfix
from graphfix._engine.options import Options
from graphfix._tracing.function import adopt
from graphfix._tracing.rewrite import Pipeline
from graphfix.passes.shims import SHIMS


def with_rules(*rules, target="auto", **tf_function_options):
    """A decorator like graphfix.optimize that runs only the given rules."""
    return lambda fn: adopt(tf.function(fn, **tf_function_options), Pipeline(rules, SHIMS, Options(target=target)))


def remarks(step, rule=None, outcome=None):
    found = graphfix.report(step).remarks
    return [r for r in found if rule in (None, r.rule) and outcome in (None, r.outcome)]


def op_types(concrete):
    """The ops of a ConcreteFunction and of the functions that it uses."""
    proto = concrete.graph.as_graph_def()
    return [node.op for nodes in (proto.node, *(f.node_def for f in proto.library.function)) for node in nodes]


def line_of(function, text):
    """The number of the first line of a function that contains the text."""
    lines, first = inspect.getsourcelines(getattr(function, "python_function", function))
    return first + next(index for index, line in enumerate(lines) if text in line)
