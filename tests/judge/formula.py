"""A formula as text, which runs both on tensors and on high-precision numbers."""

import ast
import functools
from dataclasses import dataclass, field

import numpy as np

FALLBACK = 7.25  # what a program with a fallback puts in place of a NaN


@dataclass(frozen=True)
class Formula:
    """Statements that end with an expression, in the inputs `x` and `w` and a random boolean mask `m`."""

    text: str
    calls: list = field(default_factory=list)  # the (x, w) of each call
    by_rows: bool = False  # rows never mix, so each is judged alone and the batch size may be left open

    def evaluate(self, names):
        statements, last = _compiled(self.text)
        names = dict(names)
        exec(statements, names)
        return eval(last, names)

    def uses(self, name):
        return name in _names(self.text)

    def constants(self):
        nodes = ast.walk(ast.parse(self.text))
        return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, float)]


@functools.cache
def _compiled(text):
    statements, _, last = text.rpartition("; ")
    return compile(statements, "formula", "exec"), compile(last, "formula", "eval")


@functools.cache
def _names(text):
    return {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}


def loss_weights(shape):
    """The loss is the sum of a formula's results times these. They differ, so that errors do not cancel."""
    return np.resize([1, -0.5, 2, 0.75, 1.5, -1, 0.25], shape)


def direction(shape):
    """The second derivatives are the gradients of the sum of these times the gradient for x."""
    return np.resize([1, 0.5, -0.75, 2, -1.5], shape)
