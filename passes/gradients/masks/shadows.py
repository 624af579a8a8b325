"""Builds the *shadow* of a gradient: a tensor of its shape that is 0 exactly where the loss leaves a value out.

A gradient can also be 0 by chance, as that of `sqrt(x) ** 2` is at 0 before it meets the root's infinite slope. So a
repair does not test the gradient itself. It tests the shadow, which has no such zeros.

For `where(m, f(g(x)), 0)`, the backward pass computes `where(m, upstream, 0)`, times the slope of f, times that of g.
The shadow is `where(m, 1, 0)` at all three points. In general it starts as ones at the first mask, and then:

- An op that moves, adds up or drops elements is repeated on the shadow.
- A multiplication by a slope leaves the shadow as it is, unless the slope's zeros are true ones, as a weight's are.
- At any other op, the gradient's own zeros become the shadow, provided that none of them can be accidental.
- At the boundary of a function, the shadow becomes one more argument, result or loop variable beside the gradient.
"""

import functools
import operator

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.provenance import Provenance, Step, is_float
from graphfix._ir import calls
from graphfix._ir.edit import Edit, replay
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.ops import WHILES
from graphfix._ir.paths import postorder
from graphfix.passes.gradients.backward.edits import in_float32, is_zero, number, ones32
from graphfix.passes.gradients.backward.gates import ALARM, is_alarm
from graphfix.passes.gradients.backward.promises import RESTATED
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.masks.cotangents import Cotangents, carriers, has_true_zeros, loop_of
from graphfix.passes.gradients.ranges.norm_forms import NormForms
from graphfix.passes.gradients.ranges.ranges import is_always_zero
from graphfix.passes.gradients.ranges.real_zeros import Supports

_REPEATED = kinds.MOVES | kinds.JOINS | kinds.SELECTS | {"Sum", *kinds.ZERO_FILLS}
_SCALING = kinds.DIVISIONS | {"Cast", "DivNoNan", "Identity", "Mul", "MulNoNan", "Neg"}


class Shadows:
    """The repairs of one backward pass share their shadows, so that each is built once."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._built: dict[tuple[Value, bool], Value | None] = {}
        self._varying: set[Value] = set()
        self._open: list[tuple[Value, Value]] = []  # a loop's argument and its shadow, which the body must still update

    def of(self, edit: Edit, gradient: Value, weights: bool) -> Value | None:
        """None if nothing is left out. With `weights`, zero weights and clamps leave values out too."""
        cotangents, built = self.facts[Cotangents], self._built

        def is_wanted(value: Value) -> bool:
            if (value, weights) in built and ((shadow := built[value, weights]) is None or shadow.node.alive):
                return False
            if (loop := loop_of(self.facts, value)) is not None:  # the loop's result knows all that may come round
                value = loop.outputs[value.node.graph.args.index(value.node)]
            return bool(cotangents(value).zeros) or (weights and cotangents(value).weighted)

        for value in postorder(filter(is_wanted, [gradient]), lambda x: filter(is_wanted, self._operands(x))):
            given = {x: shadow for x in self._operands(value) if (shadow := built.get((x, weights)))}
            built[value, weights] = shadow = self._build(edit, value, given, weights)
            if shadow is not None and not self._varying.isdisjoint(given.values()):
                self._varying.add(shadow)
        while self._open:
            argument, own = self._open.pop()
            body = argument.node.graph
            result = body.results[body.args.index(argument.node)]
            updated = self.of(edit, result, weights) or self._plain(edit, result)
            body.set_input(body.sink, body.args.index(own.node), updated)
        return built.get((gradient, weights))

    def varies(self, shadow: Value) -> bool:
        """Whether the shadow has a derivative by a weight, at the places where that weight is 0."""
        return shadow in self._varying

    def _operands(self, value: Value) -> list[Value]:
        """The gradients whose shadows this one's is made from."""
        if self._can_follow(value.node):
            return carriers(value.node)
        return self._across(value) if self.facts[Cotangents](value).may_have_accidental_zeros else []

    def _across(self, value: Value) -> list[Value]:
        """What an argument or a result stands for in the other function. Empty if that has several callers."""
        node, sites = value.node, self.facts.sites
        site = sites.only(node.graph) if node.op == ARG else node
        functions = calls.bodies(site) if site is not None else []
        if site is None or not functions or any(sites.only(body) is not site for body in functions):
            return []
        if node.op == ARG:
            return [calls.operands(site)[node.graph.args.index(node)]]
        if node.op in WHILES:
            return [functions[1].args[value.index].output]
        return [body.results[value.index] for body in functions]

    def _cross(self, edit: Edit, value: Value, given: dict[Value, Value]) -> Value | None:
        """The shadow of an argument or a result."""
        node, others = value.node, self._across(value)
        if (loop := loop_of(self.facts, value)) is not None and others:
            first = edit.emit(tf.identity, given.get(others[0]) or self._plain(edit, others[0]), like=loop)
            first.shape = value.shape
            own = calls.add_operand(loop, first)[node.graph]
            self._open.append((value, own))
            return own
        if not given or node.op == ARG:
            return next(iter(given.values()), None)
        if node.op in WHILES:
            own, body = given[others[0]], calls.bodies(node)[1]
            return node.outputs[body.args.index(own.node)] if own.op == ARG else own
        results = [calls.carry_in(given.get(x) or self._plain(edit, x), x.node.graph) for x in others]
        return calls.add_result(node, results, value.shape)

    def _plain(self, edit: Edit, gradient: Value) -> Value:
        """The shadow of a gradient that no mask has touched."""
        build = _zeros32 if is_always_zero(self.facts, gradient) else ones32
        return edit.emit(build, gradient, like=gradient.node)

    def _can_follow(self, node: Node) -> bool:
        """Whether it is known what the op does to the zeros of a gradient."""
        known = node.op in _REPEATED or node.op in kinds.ADDITIVE or node.op in _SCALING
        known |= node.op in kinds.CONTRACTIONS and self.facts[Cotangents](node.output).may_have_accidental_zeros
        # Once `safe-norm` has changed its divisor, a SqrtGrad no longer matches its forward op.
        scales = node.op == "SqrtGrad" or (node.op.endswith("Grad") and self.facts[Provenance].step(node) is not None)
        return (known or scales) and not any(x.dtype is not None and x.dtype.is_complex for x in node.inputs)

    def _build(self, edit: Edit, value: Value, given: dict[Value, Value], weights: bool) -> Value | None:
        """The shadow of one gradient. `given` has those of its operands that have one."""
        node, step = value.node, self.facts[Provenance].step(value.node)
        if not self._can_follow(node):
            if self.facts[Cotangents](value).may_have_accidental_zeros:
                return self._cross(edit, value, given)
            return edit.emit(_nonzero, value, like=node)
        if is_alarm(node):
            return given.get(node.inputs[0])
        if self.facts[Provenance].is_guard(value):
            return given.get(node.inputs[2])
        if node.op in kinds.SELECTS and not weights and not self.facts[Cotangents].made(node):  # that of a clamp
            return next(iter(given.values()), None)
        if node.op in _REPEATED | kinds.ADDITIVE | kinds.CONTRACTIONS:
            return self._repeat(edit, node, given)
        return self._scale(edit, value, step, given, weights)

    def _scale(
        self, edit: Edit, value: Value, step: Step | None, given: dict[Value, Value], weights: bool
    ) -> Value | None:
        """The shadow after an op that multiplies or divides a gradient by something."""
        node = value.node
        # These ops give 0 wherever their second input is 0, whatever the first holds.
        has_zeroing_input = node.op == "MulNoNan" or (weights and node.op == "DivNoNan")
        by_second_input = has_zeroing_input and node.inputs[1] not in given
        by_slope = step if weights and step is not None and has_true_zeros(self.facts, step) else None
        keeps_shape = len(node.inputs) == 1 or (step is not None and step.forward.op in kinds.ELEMENTWISE)
        if not by_second_input and not by_slope and (not given or (len(given) == 1 and keeps_shape)):
            return next(iter(given.values()), None)
        support = self._support_of_weight(edit, by_slope) if by_slope else None
        weight = by_slope.factor if by_slope else None
        if by_second_input:
            weight = node.inputs[1]
        if node.op not in kinds.PRODUCTS or weight is None or not self._may_be_differentiated(node, weight):
            weight = None

        def product(*factors: tf.Tensor) -> tf.Tensor:
            others = functools.reduce(operator.mul, factors, 1.0)
            if by_second_input:
                factors += (_nonzero(edit.tensor(node.inputs[1])),)
            if support is not None:
                factors += (tf.cast(edit.tensor(support), tf.float32),)
            elif by_slope:
                factors += (_nonzero(slope_of(node, by_slope.position, edit.tensor(by_slope.factor))),)
            found = functools.reduce(operator.mul, factors)
            if weight is not None:  # this term is 0, and lets a later tape see that the shadow varies with the weight
                w = edit.tensor(weight)
                with tf.name_scope(RESTATED), tf.name_scope(ALARM):
                    found += others * tf.cast(tf.where(is_zero(w), w, number(0, w)), tf.float32)
            fits = found.shape.is_fully_defined() and found.shape == value.shape
            return found if fits else tf.broadcast_to(found, tf.shape(edit.tensor(value)))

        shadow = edit.emit(product, *given.values(), like=node)
        if weight is not None:
            self._varying.add(shadow)
        return shadow

    def _may_be_differentiated(self, product: Node, weight: Value) -> bool:
        return self.facts[Reach].is_exposed(product) and not self.facts[NormForms].is_fixed(weight)

    def _support_of_weight(self, edit: Edit, step: Step) -> Value | None:
        """Where the weight of a product is not really 0, if it may underflow."""
        if step.forward.op != "Mul":
            return None
        origin, (first, second) = self.facts[Provenance].origin, step.forward.inputs
        return self.facts[Supports].of_weight(
            edit, step.factor, second if origin(first) is origin(step.factor) else first
        )

    def _repeat(self, edit: Edit, node: Node, given: dict[Value, Value]) -> Value | None:
        """The op again, on shadows. An input that has none counts everywhere, unless it is a fill of zeros."""
        floats = [x for x in node.inputs if is_float(x)]
        zeros = [x for x in floats if is_always_zero(self.facts, x)]
        if node.op in kinds.ADDITIVE and not all(x in given or x in zeros for x in floats):
            return None
        if not given and not zeros and node.op not in kinds.ZERO_FILLS:
            return None

        def shadow(x: Value) -> tf.Tensor:
            if x in given or x not in floats:
                return edit.tensor(given.get(x, x))
            return _zeros32(edit.tensor(x)) if x in zeros else ones32(edit.tensor(x))

        # A maximum cannot overflow, but has a derivative by only one of its inputs.
        join = tf.maximum if self._varying.isdisjoint(given.values()) else tf.add

        def repeated() -> tf.Tensor:
            inputs = map(shadow, node.inputs)
            return functools.reduce(join, inputs) if node.op in kinds.ADDITIVE else in_float32(node)(*inputs)

        return edit.emit(repeated, like=node)


def slope_of(node: Node, position: int, factor: tf.Tensor) -> tf.Tensor:
    """What a backward op of two inputs multiplies the gradient by, which is its input at `position`."""
    return factor if node.op == "Mul" else replay(node, [factor, tf.ones_like(factor)][:: 1 if position else -1])[0]


def _zeros32(x: tf.Tensor) -> tf.Tensor:
    return tf.zeros_like(x, tf.float32)


def _nonzero(x: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.not_equal(x, 0), tf.float32)
