"""Gradient provenance: which ops compute a gradient, and which forward op each of them serves."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.gradient_formulas import ANY, FORMULAS, OUT, SLOPE, SPELLINGS, G, Pattern, X, Y
from graphfix._analysis.links import Origins, receivers
from graphfix._analysis.op_kinds import ELEMENTWISE, SELECTS, SMOOTH
from graphfix._ir.calls import bodies
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import skip
from graphfix._ir.paths import descendants, walk

SCOPE = "gradient_tape"  # ops that a rule adds to a backward pass go in this name scope
_TAPE_SCOPE = re.compile(rf"(^|/){SCOPE}(_\d+)?/")
# tf.gradients names its ops `ROOT/FORWARD_grad/OP` and its seeds `ROOT/grad_ys_0`. The root is usually `gradients`.
_OP_SCOPE = re.compile(r"[^/]_grad(_\d+)?/")
_USUAL_ROOT = re.compile(r"(^|/)gradients(_\d+)?/.*[^/]_grad(_\d+)?/")
_SEED = re.compile(r"(.*/)grad_ys_\d+")
_FORWARD_NAME = re.compile(r"gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?/")
_BACKWARD_OP = re.compile(r"Grad(V\d)?$|Backprop")
_SLOPES = ELEMENTWISE - {"Identity"}
_SHAPE_ONLY = ("ZerosLike", "Shape", "ShapeN")
_NEAREST = 12  # how many ops are tried as the forward op of a backward one; with no match, nothing is repaired

_BY_ROOT: dict[str, list[tuple[frozenset[str], Pattern]]] = defaultdict(list)
for _ops, _pattern in FORMULAS:
    _BY_ROOT[_pattern[0]].append((frozenset(SPELLINGS.get(op, op) for op in _ops), _pattern))


@functools.cache
def _is_backward_op(op: str) -> bool:
    return bool(_BACKWARD_OP.search(op))


@functools.cache
def _formulas_that_fit(op: str, *operands: str) -> list[tuple[frozenset[str], Pattern]]:
    """Most formulas are ruled out by the ops of a node's operands alone."""
    return [
        (ops, pattern)
        for ops, pattern in _BY_ROOT[op]
        if all(isinstance(inner, str) or inner[0] == operand for inner, operand in zip(pattern[1:], operands))
    ]


def spelling(node: Node) -> str:
    return SPELLINGS.get(node.op, node.op)


@dataclass(frozen=True)
class Step:
    """The backward op `node` multiplies a gradient by a slope of the op `forward`."""

    node: Node
    forward: Node
    position: int  # the input of `node` that carries the gradient
    bound: dict[str, Value]  # G, X, Y and OUT of its formula, as the backward graph holds them
    parts: tuple[Node, ...]  # the other ops of its formula

    @property
    def gradient(self) -> Value:
        return self.node.inputs[self.position]

    @property
    def factor(self) -> Value:
        return self.node.inputs[1 - self.position]


class Provenance:
    """A scope or an op type says that an op may be backward; its formula and its inputs say what it serves.

    In a graph whose names were stripped, the gradient is followed from the ones that seed it.
    """

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.origin = facts[Origins].of
        self._nodes = [node for graph in facts.module.graphs() for node in graph.nodes.values()]
        self._order = {node: index for index, node in enumerate(self._nodes)}
        self._roots = tuple({seed[1] for n in self._nodes if "grad_ys_" in n.name and (seed := _SEED.match(n.name))})
        self._in_scope = functools.cache(functools.partial(_is_in_backward_scope, self._roots))
        self._named = any(self._in_scope(node) and "graphfix/" not in node.name for node in self._nodes)
        self._consumers: dict[str, dict[tuple[int, Value], list[Node]]] = {}

    def is_backward(self, node: Node) -> bool:
        """Whether differentiation wrote this op."""
        if self._is_declared(node):
            return True
        return not self._named and self.step(node) is not None

    def from_gradient(self, value: Value) -> bool:
        """Whether the value is a gradient, or is computed from one."""
        return value in self._descendants

    def step(self, node: Node) -> Step | None:
        """The node as the last op of a gradient formula. The ops of a user's custom gradient are no such thing."""
        return self._steps.get(node)

    def steps(self, forward: Node) -> list[Step]:
        """The steps that differentiate a forward op."""
        return [step for step in self._by_forward.get(forward, ()) if step.node.alive]

    def forward(self, node: Node) -> Node | None:
        """The forward op that a backward op serves. None for a forward op, or where the graph does not show it."""
        if step := self.step(node) or self._by_part.get(node):
            return step.forward
        if not self.is_backward(node):
            return None
        named = _FORWARD_NAME.search(node.name)
        if named and named[1] in node.graph.nodes:
            return node.graph.nodes[named[1]]
        leaves = list(self._forward_leaves(node))
        op = _BACKWARD_OP.split(spelling(node))[0]
        for leaf in leaves:
            for candidate in (leaf.node, *leaf.users):
                if spelling(candidate).startswith(op) and not self.is_backward(candidate):
                    return candidate
        return leaves[0].node if leaves else None

    def alike(self, select: Node) -> list[Node]:
        """The forward Selects on the same predicate, whose gradients cannot be told apart."""
        found = self._consumers_of("Select").get((0, self.origin(select.inputs[0])), [select])
        return [node for node in found[:_NEAREST] if node is select or not self.is_backward(node)]

    def is_guard(self, value: Value) -> bool:
        """Whether the value is a repair's test of an operand of a step. Differentiation joins no predicates."""
        test = value.node.inputs[0].node if value.op == "SelectV2" else None
        return test is not None and test.op in ("LogicalAnd", "LogicalOr") and SCOPE in test.name

    def in_custom_gradient(self, node: Node) -> bool:
        """Whether a `tf.custom_gradient` stands in for the gradient of this forward op."""
        return node in self._customized

    def _is_declared(self, node: Node) -> bool:
        return self._in_scope(node) or _is_backward_op(node.op)

    def _match(self, node: Node) -> Step | None:
        declared = self._is_declared(node)
        if not declared and (self._named or not any(map(self.from_gradient, node.inputs))):
            return None
        found = []
        operands = [spelling(x.node.inputs[2].node if self.is_guard(x) else x.node) for x in node.inputs]
        for ops, pattern in _formulas_that_fit(spelling(node), *operands):
            bound: dict[str, Value] = {}
            parts: list[Node] = []
            if not self._bind(pattern, node.output, bound, parts):
                continue
            position = next(index for index, operand in enumerate(pattern[1:]) if _mentions_gradient(operand))
            if node.op in SELECTS and not self._is_zero(node.inputs[3 - position]):
                continue
            bare = len(parts) == 1 and SLOPE not in pattern
            if bare and not self.from_gradient(bound[G]) and any(map(self.from_gradient, node.inputs)):
                continue
            for forward in self._candidates(ops, bound):
                plausible = declared or (self.from_gradient(bound[G]) and not self.from_gradient(forward.output))
                ordered = forward.graph is node.graph and self.from_gradient(forward.output)
                earlier = not ordered or self._age(forward) < self._age(node)
                if plausible and earlier and forward not in parts and not self.in_custom_gradient(forward):
                    found.append(Step(node, forward, position, bound, tuple(parts[1:])))
            if found and ops.isdisjoint({"Mul", "MatMul"}):
                break
        # The other steps of a product share its gradient, and so look like forward ops. The true one came first.
        found.sort(key=lambda step: self._age(step.forward))
        alike = [step for step in found if self._in_scope(step.forward) == self._in_scope(found[0].forward)]
        return next(filter(self._has_sibling, alike), found[0]) if len(alike) > 1 else next(iter(found), None)

    def _has_sibling(self, step: Step) -> bool:
        """Whether the step's gradient also meets the product's other factor. That tells two products of one weight apart."""
        if spelling(step.forward) != "Mul":
            return False
        others = {self.origin(x) for x in step.forward.inputs} - {self.origin(step.factor)}
        siblings = (user for user in step.gradient.users if user.op == "Mul" and user is not step.node)
        return any(self.origin(x) in others for user in siblings for x in user.inputs if x is not step.gradient)

    def _age(self, node: Node) -> tuple[bool, int]:
        return self._in_scope(node), self._order.get(node, len(self._order))

    def _is_zero(self, value: Value) -> bool:
        value = self.origin(value)
        known = self.facts[Constants](value.node.inputs[1] if value.op == "Fill" else value)
        return value.op in ("ZerosLike", "Const") if known is None else not known.any()

    def _bind(self, pattern: Pattern, value: Value, bound: dict[str, Value], parts: list[Node]) -> bool:
        if pattern == ANY:
            return True
        if pattern != G and self.is_guard(value):
            value = value.node.inputs[2]
        if pattern == SLOPE:
            bound[SLOPE] = value
            return value.op in _SLOPES and self._in_scope(value.node)
        if isinstance(pattern, str):
            return self.origin(bound.setdefault(pattern, value)) is self.origin(value)
        node = value.node
        if spelling(node) != pattern[0] or len(node.inputs) != len(pattern) - 1:
            return False
        if parts and self._named and not self._in_scope(node):
            return False
        parts.append(node)
        return all(self._bind(inner, operand, bound, parts) for inner, operand in zip(pattern[1:], node.inputs))

    def _candidates(self, ops: frozenset[str], bound: dict[str, Value]) -> Iterable[Node]:
        if SLOPE in bound:  # the forward op takes or gives a value that the slope is computed from
            leaves = islice(self._forward_leaves(bound[SLOPE].node), 3)
            near = (node for leaf in leaves for node in (*self._smooth_users.get(leaf, ()), leaf.node))
            return islice((node for node in near if spelling(node) in ops and not self._in_scope(node)), 1)
        if OUT in bound:
            producer = self.origin(bound[OUT]).node
            return [producer] if spelling(producer) in ops else []
        wanted = [(index, self.origin(bound[name])) for index, name in enumerate((X, Y)) if name in bound]
        wanted.sort(key=lambda entry: entry[1].op == "Const")
        return [
            node
            for op in ops
            for node in self._consumers_of(op).get(wanted[0], ())[:_NEAREST]
            if all(self.origin(node.inputs[index]) is value for index, value in wanted[1:])
        ]

    def _consumers_of(self, op: str) -> dict[tuple[int, Value], list[Node]]:
        if op not in self._consumers:
            index = self._consumers[op] = defaultdict[tuple[int, Value], list[Node]](list)
            for node in self._by_spelling.get(op, ()):
                for position, value in enumerate(node.inputs[:2]):
                    index[position, self.origin(value)].append(node)
        return self._consumers[op]

    def _forward_leaves(self, node: Node) -> Iterator[Value]:
        """The forward values from which a backward op is computed, nearest first."""

        def in_backward_pass(value: Value) -> bool:
            return self._in_scope(value.node) or self.from_gradient(value)

        nearby = walk([node], lambda n: (x.node for x in map(self.origin, n.inputs) if in_backward_pass(x)))
        operands = (self.origin(value) for current in islice(nearby, _NEAREST) for value in current.inputs)
        return (value for value in operands if value.op != "Const" and is_float(value) and not in_backward_pass(value))

    @functools.cached_property
    def _by_spelling(self) -> dict[str, list[Node]]:
        found = defaultdict(list)
        for node in self._nodes:
            found[spelling(node)].append(node)
        return found

    @functools.cached_property
    def _smooth_users(self) -> dict[Value, list[Node]]:
        found = defaultdict(list)
        for node in self._nodes:
            for value in node.inputs if node.op in SMOOTH else ():
                found[self.origin(value)].append(node)
        return found

    @functools.cached_property
    def _steps(self) -> dict[Node, Step]:
        """Matched all at once, before a repair of one step can disguise another."""
        found = [step for node in self._nodes if spelling(node) in _BY_ROOT and (step := self._match(node))]
        parts = {part for step in found for part in step.parts}
        return {step.node: step for step in found if step.node not in parts}

    @functools.cached_property
    def _by_forward(self) -> dict[Node, list[Step]]:
        found = defaultdict(list)
        for step in self._steps.values():
            found[step.forward].append(step)
        return found

    @functools.cached_property
    def _by_part(self) -> dict[Node, Step]:
        return {part: step for steps in self._by_forward.values() for step in steps for part in step.parts}

    @functools.cached_property
    def _descendants(self) -> set[Value]:
        seeds = (node for node in self._nodes if self._is_seed(node))
        start = [value for node in seeds if not bodies(node) for value in node.outputs if is_float(value)]
        return set(
            walk(start, lambda value: (x for use in value.uses for x in receivers(self.facts, *use) if carries(x)))
        )

    def _is_seed(self, node: Node) -> bool:
        if self._named or node.op not in ("Tile", "BroadcastTo") or SCOPE in node.name:
            return self._is_declared(node)
        start = skip(node.inputs[0], ("Reshape", "Neg", "Identity", "Mul"))
        known = self.facts[Constants](start.node.inputs[1] if start.op == "Fill" else start)
        return start is not node.inputs[0] and known is not None and bool((known == 1).all())

    @functools.cached_property
    def _customized(self) -> set[Node]:
        """The marker takes the results and the arguments of the user's function: what lies between is its body."""
        markers = [node for node in self._by_spelling.get("IdentityN", ()) if "_gradient_op_type" in node.attrs]
        found = [node for marker in markers for node in _between(marker)]
        return set(walk(found, lambda node: (inner for body in bodies(node) for inner in body.nodes.values())))


def _is_in_backward_scope(roots: tuple[str, ...], node: Node) -> bool:
    """Whether the node's name scope is one that differentiation opens. A user's scope may end in `_grad` too."""
    name = node.name
    if "grad" not in name:
        return False
    rooted = name.startswith(roots) and _OP_SCOPE.search(name)
    return bool(rooted or _TAPE_SCOPE.search(name) or _USUAL_ROOT.search(name))


def _between(marker: Node) -> list[Node]:
    """Results are the outputs whose values are used. A tape also asks the others for their shapes, to make zeros."""
    used = [i for i, output in enumerate(marker.outputs) if any(u.op not in _SHAPE_ONLY for u in output.users)]
    count = max(used, default=0) + 1
    arguments = set(marker.inputs[count:])
    behind = walk(
        marker.inputs[:count], lambda value: () if value in arguments else filter(is_float, value.node.inputs)
    )
    before = {value.node for value in behind if value not in arguments}
    # What the function only closes over is not computed from its arguments, and so is no part of it.
    return [value.node for value in descendants(arguments, before.__contains__) if value.node in before]


def _mentions_gradient(pattern: Pattern) -> bool:
    return pattern == G or (isinstance(pattern, tuple) and any(map(_mentions_gradient, pattern[1:])))


def is_float(value: Value) -> bool:
    return value.dtype is not None and (value.dtype.is_floating or value.dtype.is_complex)


def carries(value: Value) -> bool:
    """Whether a gradient can pass through a value of this type."""
    return is_float(value) or (value.dtype is not None and value.dtype.name == "variant")
