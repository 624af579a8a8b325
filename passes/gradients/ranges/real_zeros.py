"""Builds the run-time test that tells a real zero from a number that only underflowed.

The *support* of a value is true where the value may be other than 0 in real numbers. It is computed beside the value,
from the operands: that of `sum(x * x)` is `any(x != 0)`.
"""

import enum
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.equality import same
from graphfix._analysis.provenance import is_float
from graphfix._engine.rules import Context
from graphfix._ir import calls
from graphfix._ir.edit import Edit
from graphfix._ir.graph import Graph, Node, Value
from graphfix._ir.paths import postorder
from graphfix.passes.gradients.backward.across_calls import inline_across
from graphfix.passes.gradients.backward.crossing import carry_to_backward
from graphfix.passes.gradients.backward.edits import in_float32, is_zero, number
from graphfix.passes.gradients.ranges.ingredients import Ingredients
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import Ranges
from graphfix.passes.gradients.ranges.squares import Squares, or_overflowed
from graphfix.passes.gradients.ranges.underflow import Nonzero, Underflows, is_bare_root, saturating_arguments

_LOG_OF_SMALLEST = {tf.float16: math.log(2**-25), tf.float64: -745.2}  # what lies below rounds to 0
_LOG_OF_SMALLEST_FLOAT32 = math.log(2**-150)
_SQUARING = kinds.CONTRACTIONS | kinds.SQUARES
_REPEATING = kinds.JOINS | kinds.GATHERS | {"BroadcastTo", "Tile"}


class Part(enum.Enum):
    """What a value is to the convention that asks about it."""

    FACTOR = enum.auto()  # a weight or a slope
    NORM = enum.auto()  # a norm, or a step on the way to it from its vector
    VECTOR = enum.auto()  # the vector of a norm, or what that is made of
    SHARED = enum.auto()  # the same, and several of the vector's elements may be made of one of these


class Query(NamedTuple):
    """`power` is that to which the result grows with the value: 0.5 under a square root, and 0 for a direction.

    An exponential that is still too small for a float after that power counts as 0, as the true result rounds to 0.
    """

    value: Value
    power: float
    part: Part = Part.NORM


class Supports:
    """The repairs of one sweep share their supports, so that each is built once."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._built: dict[Query, Value] = {}

    def real_zeros(self, edit: Edit, query: Query) -> Value:
        """True where the value is 0, and not by underflow or after an overflow."""
        if (support := self._needed(edit, query, self._rule(query) != Nonzero.AS_COMPUTED)) is None:
            return edit.emit(is_zero, query.value, like=_place(edit, query.value))
        return edit.emit(_is_real_zero, query.value, support, like=_place(edit, query.value))

    def of_weight(self, edit: Edit, weight: Value, term: Value) -> Value | None:
        """The support of a weight, or None if all of its zeros count.

        They do where the term is singular because of the same small number, as in `p * log(p)`, which tends to 0.
        The squares of a norm are the exception: they underflow long before the slope of `r**2 * log(r)` does.
        """
        ingredients, query = self.facts[Ingredients], Query(weight, 0, Part.FACTOR)
        together = ingredients.are_related(weight, term) and self.facts[Ranges](weight).low >= 0
        together &= not self.facts[NormForms](weight).bases
        both_small = ingredients.may_underflow(weight) and ingredients.may_underflow(term)
        return self._needed(edit, query, not (together or both_small or self._rule(query) == Nonzero.AS_COMPUTED))

    def _needed(self, edit: Edit, query: Query, may_underflow: bool) -> Value | None:
        """The support, or None if the value's own zeros tell it."""
        value, support = query.value, self.of(edit, query) if may_underflow else None
        if not self.facts[Squares].lie_behind(support or value):
            return support
        emit = functools.partial(edit.emit, like=_place(edit, value), share=True)
        return emit(or_overflowed, support or emit(_is_nonzero, value))

    def of(self, edit: Edit, query: Query) -> Value:
        for wanted in self._missing(query):
            self._built[wanted] = self._build(edit, wanted, [self._built[x] for x in self._operands(wanted)])
        return self._built[query]

    def crossings(self, query: Query) -> list[Value]:
        """The values of other functions whose support is needed and out of reach. They count as never really 0."""
        elsewhere = (x for x in self._missing(query) if self._rule(x) == Nonzero.AS_ELSEWHERE)
        return [wanted.value for wanted in elsewhere if not self._operands(wanted)]

    def _missing(self, query: Query) -> list[Query]:
        def unbuilt(queries: Iterable[Query]) -> list[Query]:
            return [x for x in queries if x not in self._built or not self._built[x].node.alive]

        return postorder(unbuilt([query]), lambda wanted: unbuilt(self._operands(wanted)))

    def _rule(self, query: Query) -> Nonzero:
        value, known = query.value, self.facts[Underflows](query.value)
        magnified = known.exponential and query.power < 1
        if known.exponential and query.power == 0 and self._is_complement(value.node):
            return Nonzero.ANYWHERE
        if known.nonzero == Nonzero.AS_ELSEWHERE:
            is_steep_vector = known.steep and query.part != Part.FACTOR
            is_needed = (
                magnified or is_steep_vector or query.part == Part.NORM or self.facts.sites.passed(value) is not None
            )
        elif known.nonzero in (Nonzero.AS_EXPONENTIAL, Nonzero.AS_SIGNED):
            is_needed = magnified or known.premature or value.op == "SquaredDifference"
            is_needed |= bool(_arguments_to_compare(query))
        else:
            is_needed = True
        return known.nonzero if is_needed else Nonzero.AS_COMPUTED

    def _is_complement(self, node: Node) -> bool:
        """Whether the op is like `1 - e / (1 + e)`: a share of exponentials may round to 1, whatever its range."""
        if node.op != "Sub":
            return False
        ranges = self.facts[Ranges]
        others = [x for x in node.inputs if not ranges(x).low == ranges(x).high == 1]
        return len(others) == 1 and others[0].op != "Exp"

    def _has_a_limit(self, query: Query) -> bool:
        """Whether the formula may have a limit where this value is 0, so that no convention applies.

        `[x * x, 2 * x * x]` comes to the origin from one direction only. The norm of `sqrt(x)` has an infinite slope.
        """
        value, forms = query.value, self.facts[NormForms]
        if query.part == Part.SHARED and query.power == 0 and forms(value).bases:
            return True
        is_vector = query.part in (Part.VECTOR, Part.SHARED)
        return is_vector and is_bare_root(self.facts, value)

    def _operands(self, query: Query) -> list[Query]:
        value, rule = query.value, self._rule(query)
        if rule == Nonzero.AS_COMPUTED or self._has_a_limit(query):
            return []
        operands: Sequence[Value] = self.facts[Underflows](value).operands
        if rule == Nonzero.AS_ELSEWHERE:
            passed = self.facts.sites.passed(value)
            operands = [] if passed is None else [passed]
        power = min(1.0, query.power * self._exponent(value.node))
        return [Query(operand, power, self._part(query, operand)) for operand in operands]

    def _exponent(self, node: Node) -> float:
        if node.op == "Pow":
            return max(0.0, self.facts[Ranges](node.inputs[1]).low)
        if node.op in _SQUARING:
            return 2 if self.facts[NormForms](node.output).degree == 2 else 1
        if node.op == "Mul" and same(self.facts, node.inputs[0], node.inputs[1]):
            return 2
        return 0.5 if node.op == "Sqrt" else 1

    def _part(self, query: Query, operand: Value) -> Part:
        value = query.value
        if query.part == Part.NORM:
            is_vector = any(base in (operand, value) for base, _ in self.facts[NormForms](value).bases)
            return Part.VECTOR if is_vector else Part.NORM
        is_broadcast = value.op in kinds.BROADCASTING and not _has_shape_of(operand, value)
        return Part.SHARED if query.part == Part.VECTOR and (is_broadcast or value.op in _REPEATING) else query.part

    def _build(self, edit: Edit, query: Query, given: list[Value]) -> Value:
        value, node, rule = query.value, query.value.node, self._rule(query)
        emit = functools.partial(edit.emit, like=_place(edit, value), share=True)
        if rule == Nonzero.AS_COMPUTED:
            return emit(_is_nonzero, value)
        if rule == Nonzero.ANYWHERE or self._has_a_limit(query) or (rule == Nonzero.AS_ELSEWHERE and not given):
            return emit(_everywhere, value)
        if rule == Nonzero.AS_EXPONENTIAL:
            return emit(lambda x: _exponential_support(node.op, query.power, x), node.inputs[0])
        if rule == Nonzero.AS_BOTH:
            return given[0] if given[0] is given[1] else emit(_both, *given)
        if rule in (Nonzero.AS_OPERAND, Nonzero.AS_ELSEWHERE):
            may_broadcast = node.op in kinds.DIVISIONS | {"Pow"} and node.inputs[1].shape.rank != 0
            return emit(_or_nonzero, given[0], value) if may_broadcast else given[0]
        operands = self.facts[Underflows](value).operands
        supports = dict(zip(operands, given))

        def combined() -> tf.Tensor:
            known = {x: edit.tensor(support) for x, support in supports.items()}
            if rule == Nonzero.AS_ANY:
                return _repeat(edit, node, known)
            if rule == Nonzero.AS_GUARDED:
                return _repeat(edit, node, known) | (known[operands[-1]] & is_zero(edit.tensor(operands[-1])))
            inputs = [edit.tensor(x) for x in node.inputs[:2]]
            is_difference = node.op == "SquaredDifference"
            found = tf.not_equal(*inputs) if is_difference else _is_nonzero(edit.tensor(value))
            if arguments := _arguments_to_compare(query):
                found |= tf.not_equal(*map(edit.tensor, arguments))
            lost = {x: support & is_zero(edit.tensor(x)) for x, support in known.items()}
            return functools.reduce(operator.or_, _spread(edit, node, lost), found)

        return emit(combined)


def _place(edit: Edit, value: Value) -> Node:
    """The op whose device and cluster a support takes: the repaired one, unless that is in another function."""
    return edit.anchor if edit.anchor.graph is value.node.graph else value.node


def _arguments_to_compare(query: Query) -> list[Value]:
    """Only a direction magnifies a difference that was lost to saturation. A norm and its slope round to 0 with it."""
    return saturating_arguments(query.value.node) if query.power == 0 else []


def _spread(edit: Edit, node: Node, lost: dict[Value, tf.Tensor]) -> list[tf.Tensor]:
    """The elements of the op's result that the underflowed elements of its operands have a part in."""
    if node.op in kinds.BROADCASTING:
        return list(lost.values())
    return [_repeat(edit, node, {operand: where}) for operand, where in lost.items()]


def _repeat(edit: Edit, node: Node, supports: dict[Value, tf.Tensor]) -> tf.Tensor:
    """The op again, on the supports of its float inputs."""
    if node.op in kinds.SUMS:
        return tf.reduce_any(supports[node.inputs[0]], edit.tensor(node.inputs[1]), bool(node.attr("keep_dims")))
    if node.op in kinds.ADDS | {"AddN"}:
        return functools.reduce(operator.or_, supports.values())

    def operand(x: Value) -> tf.Tensor:
        if not is_float(x):
            return edit.tensor(x)
        return tf.cast(supports[x] if x in supports else _is_nonzero(edit.tensor(x)), tf.float32)

    return _is_nonzero(in_float32(node)(*map(operand, node.inputs)))


def _exponential_support(op: str, power: float, x: tf.Tensor) -> tf.Tensor:
    log = x
    if op == "Softmax":
        log = x - tf.reduce_max(x, -1, keepdims=True)
    elif op == "Erfc":
        log = -x * tf.nn.relu(x)
    smallest = _LOG_OF_SMALLEST.get(x.dtype, _LOG_OF_SMALLEST_FLOAT32)
    return tf.math.real(log) > (smallest / power if power else -math.inf)


def _has_shape_of(operand: Value, result: Value) -> bool:
    return operand.shape.rank is not None and operand.shape == result.shape


def _is_nonzero(x: tf.Tensor) -> tf.Tensor:
    return tf.not_equal(x, number(0, x))


def _is_real_zero(x: tf.Tensor, support: tf.Tensor) -> tf.Tensor:
    return is_zero(x) & ~support


def _or_nonzero(support: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    return support | _is_nonzero(x)


def _both(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
    return first & second


def _everywhere(x: tf.Tensor) -> tf.Tensor:
    return tf.ones_like(x, tf.bool)


def clear_the_way(context: Context, queries: Iterable[Query], forward: Node, backward: Iterable[Node]) -> bool:
    """Restructure the calls that keep a test from being built beside a forward op, or from reaching its gradient.

    True if any was changed. The facts are then void, and the rule must start again.
    """
    facts = context.facts
    if inline_across([value for query in queries for value in facts[Supports].crossings(query)], context):
        return True
    others = dict.fromkeys(node.graph for node in backward if node.graph is not forward.graph)
    sites = [site for graph in (forward.graph, *others) if others for site in facts.sites.enclosing(graph)]
    shared = [site for site in sites if any(len(facts.sites.of(body)) > 1 for body in calls.bodies(site))]
    for site in dict.fromkeys(shared):
        calls.specialize(site)
    return bool(shared)


class Handover:
    """Takes a test that stands beside a forward op to the functions that hold the op's gradient."""

    def __init__(self, context: Context, test: Value, forward: Node) -> None:
        self.context, self.test = context, test
        self._beside = [forward, *(x.node for x in forward.inputs if is_float(x) and x.op != "Const")]
        self._copies: dict[Graph, Value | None] = {forward.graph: test}

    def to(self, backward: Node) -> Value | None:
        """None if there is no route."""
        if backward.graph not in self._copies:
            carried = carry_to_backward(self.context, [self.test], self._beside, backward.graph)
            self._copies[backward.graph] = carried[0] if carried else None
        return self._copies[backward.graph]
