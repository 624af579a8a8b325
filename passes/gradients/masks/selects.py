"""Tells a mask, which leaves out data that may be no number, from other ops that drop values."""

import enum
import math

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.equality import same
from graphfix._analysis.provenance import is_float
from graphfix._analysis.slicing import is_reshape
from graphfix._ir.edit import is_emitted
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import RanOut, bounded, finds, walk
from graphfix.passes.gradients.backward.gates import comparison_in
from graphfix.passes.gradients.backward.promises import is_promised
from graphfix.passes.gradients.masks.makers import Maker, Makers
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges
from graphfix.passes.gradients.ranges.underflow import Underflows

_HUGE = 1e3  # a Select that fills with more than this is masking scores before a softmax
_PIECES = kinds.DIFFERENTIABLE | {"EnsureShape"}


class Zeros(enum.IntEnum):
    """Why elements of a gradient may be zero."""

    CHANCE = 0
    DROPPED = 1  # a value was not selected
    MASKED = 2  # a mask left a value out, which may be because the data there is no number


def select_zeros(facts: Facts, select: Node, position: int) -> Zeros:
    """How a forward Select leaves out its input at a position. Dropout, pieces and series are no masks."""
    predicate, other = select.inputs[0], select.inputs[3 - position]
    test, fill = facts.root(predicate).node, abs(facts[Ranges](other))
    if guards_steep_norm(facts, select):
        return Zeros.CHANCE
    if facts[NormForms].is_fixed(select.inputs[position]) or is_promised(select):
        return Zeros.DROPPED
    while is_same_test(facts, test) and _shares_data(facts, select.inputs[position], other):
        test = facts.root(test.inputs[0]).node
    piecewise = test.op in kinds.COMPARISONS and is_float(test.inputs[0])
    piecewise = piecewise and (
        not facts[NormForms].is_fixed(other) or same(facts, test.inputs[0], select.inputs[position])
    )
    piecewise = piecewise or is_norm_test(facts, test.output)
    piecewise = piecewise or _tests_what_it_passes(facts, select, position)
    is_dropout = Maker.RANDOM in facts[Makers](predicate)
    return Zeros.DROPPED if piecewise or fill.low > _HUGE or is_dropout else Zeros.MASKED


def is_same_test(facts: Facts, node: Node) -> bool:
    """Whether the op only negates or reshapes the predicate that is its first input."""
    return _negates(facts, node) or is_reshape(node)


def _negates(facts: Facts, node: Node) -> bool:
    """Repairs write `not p` as `p == False`, which Grappler does not turn into the opposite comparison."""
    if node.op == "Equal" and node.inputs[1].dtype == tf.bool:
        other = facts[Constants](node.inputs[1])
        return other is not None and not other.any()
    return node.op == "LogicalNot"


def is_norm_test(facts: Facts, predicate: Value) -> bool:
    """Whether the predicate picks out the places where a norm is 0."""
    test = comparison_in(facts.root(predicate))
    return test.op == "Equal" and bool(facts[NormForms](test.inputs[0]).bases)


def guards_steep_norm(facts: Facts, node: Node) -> bool:
    """Whether the op is part of the guard that tf.norm has at the origin, and the vector's slope there is infinite.

    The guard is then no mask: `tf.norm(sqrt(x))` really has an infinite slope at 0.
    """
    if node.op in kinds.SELECTS and is_norm_test(facts, node.inputs[0]):
        energy = comparison_in(facts.root(node.inputs[0])).inputs[0]
    elif node.op == "Maximum" and (_is_widened_copy(node) or any(user.op == "Equal" for user in node.inputs[0].users)):
        energy = node.inputs[0]
    else:
        return False
    return bool(facts[NormForms](energy).bases) and facts[Underflows](energy).steep


def _is_widened_copy(maximum: Node) -> bool:
    """Where a float16 norm is computed again in float32, the guard's test for 0 stays with the old sum."""
    return is_emitted(maximum) and maximum.inputs[1].op == "Cast"


def _tests_what_it_passes(facts: Facts, select: Node, position: int) -> bool:
    """Whether the test compares a value that reaches the input through other selections, as in an if-elif chain."""

    def chosen(value: Value) -> list[Value]:
        inputs = value.node.inputs
        return inputs[1:] if value.op in kinds.SELECTS else inputs if value.op in ("Identity", "EnsureShape") else []

    test = facts.root(select.inputs[0]).node
    if _negates(facts, test):
        test = facts.root(test.inputs[0]).node
    passed = walk([select.inputs[position]], chosen)
    return test.op in kinds.COMPARISONS and finds(lambda x: facts.root(x) is facts.root(test.inputs[0]), passed)


def picks_by_mask(facts: Facts, node: Node) -> bool:
    """Whether the indices of a gather or a scatter are the places where a mask is true."""
    return any(not is_float(indices) and Maker.PLACES in facts[Makers](indices) for indices in node.inputs)


def is_safe_divisor(facts: Facts, value: Value) -> bool:
    """Whether it is `where(zero, inf, divisor)`, with which a repair turns 0 / 0 into 0."""
    if value.op not in kinds.SELECTS:
        return False
    fill = value.node.inputs[1]
    return facts[Ranges](fill).low == math.inf or (
        fill.op == "Rsqrt" and is_promised(fill.node) and fill.shape.rank == 0
    )


def _shares_data(facts: Facts, branch: Value, other: Value) -> bool:
    """Whether a branch is an elementwise function of values that the other uses too: two pieces of one function."""

    def behind(end: Value, stops: set[Value]) -> set[Value]:
        def operands(value: Value) -> list[Value]:
            inputs = value.node.inputs if value not in stops and value.op in _PIECES else []
            return [facts.root(x) for x in inputs if is_float(x) and facts[Constants](x) is None]

        return set(bounded(walk([facts.root(end)], operands)))

    try:
        shared = behind(other, set())
        return all(value in shared or value.op in _PIECES for value in behind(branch, shared))
    except RanOut:
        return False  # the select then counts as a mask, which is sound, as it does leave the branch out
