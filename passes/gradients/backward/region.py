"""The one mechanism of this folder: restate a region of the forward graph, and derive its gradient again.

The new form is made of ordinary ops, so a tape outside the function, or whoever loads the SavedModel, differentiates
it as usual. A gradient that is already in the graph is replaced by the gradient of the new form.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.equality import Definition, Equality
from graphfix._analysis.provenance import SCOPE, Provenance, is_float
from graphfix._engine.rules import Context, Decline
from graphfix._ir.calls import bodies
from graphfix._ir.edit import replay
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import SHAPES, is_pure, is_removable, operation_key
from graphfix._ir.paths import descendants, postorder
from graphfix.passes.gradients.backward.crossing import carry_to_backward
from graphfix.passes.gradients.backward.fallbacks import has_fallback
from graphfix.passes.gradients.backward.passes import Backward, Passes
from graphfix.passes.gradients.backward.patterns import dense
from graphfix.passes.gradients.backward.promises import is_restated
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.backward.shortcut import Shortcut, may_take_shortcut, select

_DEEPEST_COMPARISON = 4
# Equal results of these need not have equal gradients, or have sparse ones that must stay so.
_NEVER_EQUAL = frozenset({"StopGradient", "PreventGradient", "IdentityN", "GatherV2", "Gather"})
_NEED_EQUAL_SHAPES = frozenset({"AddN", "Betainc", "ClipByValue"})


class Names(Equality):
    """Finds the values that have both the same value and the same gradient, such as two reads of a variable."""

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._first: dict[Hashable, Value] = {}
        self._names: dict[Value, Value] = {}

    def of(self, value: Value) -> Value:
        """The one Value that stands for all that equal this one."""
        if value not in self._names:
            key = value.node.graph, self.key(value, _DEEPEST_COMPARISON)
            self._names[value] = self._first.setdefault(key, value)
        return self._names[value]

    def definition(self, value: Value) -> Definition | None:
        node = value.node
        if node.op == "ReadVariableOp":
            return (node.inputs[0], frozenset(node.controls)), ()
        is_compared = node.op == "Const" or (is_plain(node) and node.op not in _NEVER_EQUAL)
        return ((operation_key(node), value.index), node.inputs) if is_compared else None


def is_plain(node: Node) -> bool:
    """Whether the op can be run again, and is differentiated by its registered gradient."""
    return is_pure(node) and is_removable(node) and not bodies(node) and "_gradient_op_type" not in node.attrs


def is_elementwise(node: Node) -> bool:
    """Whether the op works element by element, and takes operands of any shapes that broadcast."""
    return node.op == "Identity" or (node.op in kinds.BROADCASTING and node.op not in _NEED_EQUAL_SHAPES)


class Region:
    """The ops that compute a result from some inputs: those above it that `inside` accepts."""

    def __init__(self, facts: Facts, result: Value, inside: Callable[[Value], object]) -> None:
        self.result, self.name = result, facts[Names].of
        taken = {result}

        def operands(node: Node) -> list[Node]:
            return [x.node for x in node.inputs if x in taken or (is_float(x) and is_plain(x.node) and inside(x))]

        while True:
            self.nodes = postorder([result.node], operands)
            self.inputs = list(dict.fromkeys(x for n in self.nodes for x in n.inputs if x.node not in self.nodes))
            equals = defaultdict(list)
            for value in self.inputs:
                if is_float(value) and value.node.inputs and value.op != "ReadVariableOp":
                    equals[self.name(value)].append(value)
            # Equal inputs become one, so the region must reach up to where their gradients meet.
            if not (repeated := [value for values in equals.values() if len(values) > 1 for value in values]):
                break
            taken.update(repeated)
        self.closed_to = [value for value in self.inputs if is_float(value) and inside(value)]  # see `is_plain`


class Written:
    """While a new form is built: a tensor for each value of the region, computed as the user wrote it."""

    def __init__(self, region: Region, inputs: Sequence[tf.Tensor]) -> None:
        self._region, self._name = region, region.name
        self._makers = {region.name(value): value.node for node in region.nodes for value in node.outputs}
        self.tensors = {region.name(value): tensor for value, tensor in zip(region.inputs, inputs)}
        self._inputs = dict(self.tensors)

    def again(self, change: Callable[[Value, tf.Tensor], tf.Tensor] = lambda _, tensor: tensor) -> "Written":
        """Another copy of the region, which shares no op with this one. Each input first passes through `change`."""
        inputs, name = self._region.inputs, self._name
        changed = {
            name(value): change(value, self._inputs[name(value)]) for value in {name(x): x for x in inputs}.values()
        }
        return Written(self._region, [changed[name(value)] for value in inputs])

    def __call__(self, value: Value) -> tf.Tensor:
        name, tensors = self._name, self.tensors

        def missing(values: Iterable[Value]) -> list[Node]:
            return [self._makers[name(x)] for x in values if name(x) not in tensors]

        for node in postorder(missing([value]), lambda node: missing(node.inputs)):
            outputs = copy_op(node, [tensors[name(x)] for x in node.inputs])
            tensors.update(zip(map(name, node.outputs), outputs))
        return tensors[name(value)]


def copy_op(node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The node's op on other inputs. Those of an elementwise op may have been stretched, so it finds its own shape."""
    outputs = replay(node, inputs)
    if not is_elementwise(node):
        for tensor, value in zip(outputs, node.outputs):
            tensor.set_shape(value.shape)
    return outputs


Build = Callable[[Written], tf.Tensor | Shortcut]


@dataclass(frozen=True)
class _Restated:
    """A new form while it is built. It has `usual` and `all_sound` if it takes its shortcut."""

    written: Written
    general: tf.Tensor
    usual: tf.Tensor | None = None
    all_sound: tf.Tensor | None = None

    def through(self, function: Callable[[tf.Tensor], list[tf.Tensor]]) -> list[tf.Tensor]:
        if self.usual is None:
            return function(self.general)
        return select(self.all_sound, function(self.usual), function(self.general))


def restate(context: Context, region: Region, build: Build, fault: str, advice: str) -> dict[Value, Value]:
    """Replace the region's result by what `build` computes, which must equal it in real numbers.

    If a gradient in the graph cannot follow, the rule is declined with `fault` and `advice`. Returns the inner
    values that were replaced by copies for the sake of their other users, each with its copy.
    """
    edit, facts, result = context.edit, context.facts, region.result
    passes = _passes(facts, region)
    if passes is None:
        why = "its gradient is differentiated again here, or is in a form that cannot be derived again"
        raise Decline(f"{fault} It was left as it is, because {why}.", advice, result.node)
    _sweep_dead_users(context, region, passes)
    here = [backward for backward in passes if backward.upstream.node.graph is result.node.graph]
    inner = [value for node in region.nodes for value in node.outputs if value is not result]

    is_quick = len(here) == len(passes) and may_take_shortcut(context, result.node)

    def forward(inputs: Sequence[tf.Tensor]) -> _Restated:
        written = Written(region, inputs)
        built = build(written)
        new = tf.cast(built.general if isinstance(built, Shortcut) else built, result.dtype)
        new.set_shape(result.shape)
        if is_quick and isinstance(built, Shortcut):
            return _Restated(written, new, built.usual(), tf.reduce_all(built.sound))
        return _Restated(written, new)

    def both(*inputs: tf.Tensor) -> Any:
        new = forward(inputs)
        gradients = [_derive(context, backward, new) for backward in here]
        [value] = new.through(lambda tensor: [tensor])
        return value, [new.written.tensors.get(region.name(x)) for x in inner], gradients

    def again(backward: Backward, *inputs: tf.Tensor) -> list[tf.Tensor]:
        with tf.name_scope(SCOPE):
            new = forward(inputs)
        return _derive(context, backward, new)

    for backward in passes:
        if backward not in here:  # a backward function computes the new form again, from the region's inputs
            like = backward.ops[0][0].node
            inputs = carry_to_backward(context, region.inputs, region.nodes, like.graph)
            if inputs is None:
                raise Decline(f"{fault} Its gradient is in a function that cannot be changed.", advice, result.node)
            _redirect(backward, edit.emit(lambda *xs, b=backward: again(b, *xs), *inputs, like=like))
    new, copies, gradients = edit.emit(both, *region.inputs, like=result.node)
    for backward, totals in zip(here, gradients):
        _redirect(backward, totals)
    edit.replace(result, new)
    # The gradient of such a value is now written in terms of its copy.
    replaced = {value: new for value, new in zip(inner, copies) if new is not None and len(here) == len(passes)}
    for value, new in replaced.items():
        edit.replace(value, new)
    edit.sweep()
    return replaced


def _passes(facts: Facts, region: Region) -> list[Backward] | None:
    """The gradients through the region, or None if there is one that cannot be replaced whole."""
    finder, last = facts[Passes], region.result.node
    closed: list[Backward] = []
    others = []
    for backward in finder.through(region.nodes, region.result, region.name):
        if not finder.is_closed(backward):
            others.append(backward)
        elif not any(_totals(backward) & _totals(other) for other in closed):
            closed.append(backward)
    others = [other for other in others if not any(_explains(backward, other) for backward in closed)]
    if any(other.served > 1 or len(last.inputs) == 1 for other in others):
        return None
    return closed if closed or not any(map(facts[Reach].is_differentiated, _only_for_result(facts, region))) else None


def _explains(whole: Backward, partial: Backward) -> bool:
    """Whether a match is chance: it starts at a slope, or serves another product that shares one factor."""
    return partial.upstream in whole.read or partial.entered < whole.entered


def _only_for_result(facts: Facts, region: Region) -> list[Node]:
    """The ops of the region that no gradient can reach, except through its result."""
    found = [region.result.node]
    for node in reversed(region.nodes[:-1]):
        users = (user for value in node.outputs for user in value.users if user.op not in SHAPES)
        if all(user in found or facts[Provenance].is_backward(user) for user in users):
            found.append(node)
    return found


def _totals(backward: Backward) -> set[Value]:
    return {value for part in backward.inputs.values() for value in part.total}


def _derive(context: Context, backward: Backward, new: _Restated) -> list[tf.Tensor]:
    """For each input, what takes the place of its `GradientSum` in the graph."""
    tensor, written = context.edit.tensor, new.written
    inputs = [written(value) for value in backward.inputs]
    inner = list(map(written, backward.side))

    def gradients(result: tf.Tensor) -> list[tf.Tensor]:
        found = tf.gradients(result, inputs, tensor(backward.upstream), unconnected_gradients="zero")
        return list(map(dense, found))

    with tf.name_scope(SCOPE):
        entering = [_total(map(tensor, parts)) for parts in backward.side.values()]
        sides = tf.gradients(inner, inputs, entering) if inner else [None] * len(inputs)
        return [
            _total([own, *([] if side is None else [dense(side)]), *map(tensor, part.others)])
            for own, side, part in zip(new.through(gradients), sides, backward.inputs.values())
        ]


def _total(terms: Iterable[tf.Tensor]) -> tf.Tensor:
    first, *others = terms
    return tf.add_n([first, *others]) if others else first


def _redirect(backward: Backward, totals: Sequence[Value]) -> None:
    """Unlike `edit.replace`, this keeps none of the control edges by which the old backward ops wait for each other."""
    for part, new in zip(backward.inputs.values(), totals):
        for old in part.total:
            if new is not old and new.shape.is_compatible_with(old.shape):
                new.shape = new.shape.merge_with(old.shape)
            for user, index in list(old.uses):
                user.graph.set_input(user, index, new)


def _sweep_dead_users(context: Context, region: Region, passes: Sequence[Backward]) -> None:
    """A tape writes gradients that nobody takes. They would keep the old ops in the graph, for others to warn of.

    An unused result keeps its users: they hold the new forward ops in the graph, and the mask rules need those.
    """
    is_used, last = context.facts[Reach].is_used, region.result.node
    nodes = [*region.nodes[:-1], *(x.node for backward in passes for values in backward.ops for x in values)]
    outputs = (value for node in nodes for value in node.outputs)
    dead = descendants(outputs, lambda node: node is not last and not is_used(node))
    context.edit.module.loosened.update(dict.fromkeys(value.node for value in dead))


def is_users_own(facts: Facts, node: Node) -> bool:
    """Whether the op belongs to the user's model or loss, and has no fallback of the user's, which would come first."""
    if not is_plain(node) or facts[Provenance].is_backward(node):
        return False
    return facts[Reach].is_model_code(node) and not has_fallback(facts, node.output)


def is_formula(facts: Facts, node: Node) -> bool:
    """Whether the op may be restated."""
    return not is_restated(node) and is_users_own(facts, node)


def scalar(facts: Facts, value: Value) -> Fraction | None:
    """A finite constant of rank 0, as the user most likely wrote it: 1/10 for the float nearest to 0.1."""
    known = facts[Constants](value) if value.shape.rank == 0 else None
    if known is None or not math.isfinite(known):
        return None
    exact = Fraction(float(known))
    simple = (exact.limit_denominator(10**digits) for digits in (0, 1, 2, 3))
    return next((guess for guess in simple if known.dtype.type(float(guess)) == known), exact)


def rerun(node: Node, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The node's op on other inputs, whose floating type may differ from its own."""
    dtype = next(tensor.dtype for tensor in inputs if tensor.dtype.is_floating)
    retyped_node, own = copy.copy(node), tf.as_dtype(node.output.dtype).as_datatype_enum
    retyped = {name: _tf.AttrValue(type=dtype.as_datatype_enum) for name, a in node.attrs.items() if a.type == own}
    retyped_node.attrs = node.attrs | retyped
    retyped_node.outputs = [Value(retyped_node, value.index, dtype, value.shape, value.port) for value in node.outputs]
    return copy_op(retyped_node, inputs)


def working_type(values: Iterable[Value]) -> tf.DType:
    """The type in which a new form is computed. Half precision has too few digits for a logarithm or a series."""
    return tf.float64 if any(value.dtype == tf.float64 for value in values) else tf.float32


def data_inputs(node: Node) -> list[Value]:
    return [value for value in node.inputs if value.dtype is not None and value.dtype.is_floating]
