"""A region is the part of a forward graph that a rule restates: the ops between some inputs and one result."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from fractions import Fraction

import tensorflow as tf

from graphfix import _tf
from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.equality import Definition, Equality
from graphfix._analysis.provenance import Provenance, is_float
from graphfix._ir.calls import bodies
from graphfix._ir.edit import replay
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import SHAPES, is_pure, is_removable, operation_key
from graphfix._ir.paths import postorder
from graphfix.passes.gradients.backward.fallbacks import has_fallback
from graphfix.passes.gradients.backward.promises import is_restated
from graphfix.passes.gradients.backward.reach import Reach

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

    def __init__(
        self, region: Region, inputs: Sequence[tf.Tensor], twice_here: bool = False, is_exposed: bool = False
    ) -> None:
        self._region, self._name = region, region.name
        self._is_exposed = is_exposed
        self.twice_here = twice_here  # whether the graph takes a second derivative
        self.twice = twice_here or is_exposed  # or a later tape may
        self._makers = {region.name(value): value.node for node in region.nodes for value in node.outputs}
        self.tensors = {region.name(value): tensor for value, tensor in zip(region.inputs, inputs)}
        self._inputs = dict(self.tensors)

    def again(self, change: Callable[[Value, tf.Tensor], tf.Tensor] = lambda _, tensor: tensor) -> "Written":
        """Another copy of the region, which shares no op with this one. Each input first passes through `change`."""
        inputs, name = self._region.inputs, self._name
        changed = {
            name(value): change(value, self._inputs[name(value)]) for value in {name(x): x for x in inputs}.values()
        }
        return Written(self._region, [changed[name(value)] for value in inputs], self.twice_here, self._is_exposed)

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


def is_users_own(facts: Facts, node: Node) -> bool:
    """Whether the op belongs to the user's model or loss, and has no fallback of the user's, which would come first."""
    if not is_plain(node) or facts[Provenance].is_backward(node):
        return False
    return facts[Reach].is_model_code(node) and not has_fallback(facts, node.output)


def is_formula(facts: Facts, node: Node) -> bool:
    """Whether the op may be restated."""
    return not is_restated(node) and is_users_own(facts, node)


def forward_users(facts: Facts, value: Value) -> list[Node]:
    """The ops of the formula that read the elements of a value."""
    return [user for user in value.users if user.op not in SHAPES and not facts[Provenance].is_backward(user)]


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
