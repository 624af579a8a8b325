"""Finds the ops that differentiate a *region*: some forward ops that lead from a few inputs to one result.

A rule that restates the region must replace those ops too. They cannot be found by name, since a file may have lost its
names and each kind of tape writes other ones. So they are found by what they compute:

1. Guess which value is the gradient of the region's result, among the backward ops near it.
2. Take the region's ops from last to first. Run TensorFlow's own gradient function for each on a scratch graph, and
   look for what it wrote in the real one. That gives the op's *share* of the gradient of each of its inputs.
3. Where a value has several users, find the AddN that sums their shares, and go on from there.

A wrong guess finds no match in step 2. A match proves what a value computes.
"""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphfix import _tf
from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.links import Origins
from graphfix._analysis.provenance import Provenance, is_float
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.ops import SHAPES
from graphfix._ir.paths import ancestors, bounded, walk, within_reach
from graphfix.passes.gradients.backward.patterns import Equals, Match, Pattern, bare, kind_of, real_users
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.ranges.ranges import is_always_zero

# How many backward ops after a forward value are searched for the gradient that enters a region: enough for the
# slope of any one op. A gradient that is missed keeps TensorFlow's ops, and if all are missed the rule declines.
_SLOPE_OPS = 24
_LINEAR = kinds.LINEAR | kinds.COPIES | kinds.JOINS | kinds.SUMS | {"Slice", "Unpack"}
_SPREADING = (_LINEAR - {"AddN"}) | kinds.DIVISIONS  # what their gradients are made of
# A gradient ends in slices, sums and selects more often than a formula does.
SPREADING_TWICE = _SPREADING | {"AddN", "Pad", *kinds.ZERO_FILLS, *kinds.SELECTS}
_FILLS = frozenset({"OnesLike", "ZerosLike"})  # they take only a shape from their input, and give it no gradient
_FIXED = _FILLS | {"Const"}
_RECEIVERS = frozenset({ARG, "OptionalGetValue", "TensorListPopBack"})  # how a backward function gets forward values


@dataclass
class GradientSum:
    """The place in the graph where the region's shares of one gradient have all been added up."""

    total: Equals  # the values that hold the sum. There are several if the graph computes it more than once
    others: Sequence[Value] = ()  # the terms of the sum that come from outside the region
    adders: Sequence[Value] = ()  # the AddN ops that make the total


@dataclass(eq=False)
class Backward:
    """The way of one gradient through a region."""

    upstreams: dict[Value, Value]  # the gradient of each result. Only a pass of second order has several
    side: dict[Value, list[Value]] = field(default_factory=dict)  # gradients that enter at inner values, from elsewhere
    inputs: dict[Value, GradientSum] = field(default_factory=dict)  # where the gradient of each input ends up
    ops: list[Equals] = field(default_factory=list)  # the backward ops that were matched
    read: set[Value] = field(default_factory=set)  # all that its ops were found to read, slopes included
    entered: int = 0  # how many operands of the region's last op were found to get a gradient
    served: int = 0  # how many forward ops were found to have backward ops

    @property
    def upstream(self) -> Value:
        [only] = self.upstreams.values()
        return only

    @property
    def totals(self) -> set[Value]:
        return {value for part in self.inputs.values() for value in part.total}

    @property
    def nodes(self) -> set[Node]:
        return {value.node for values in self.ops for value in values}


class Passes:
    """Finds backward passes. Patterns are traced once for each kind of op."""

    sees_unused = False  # a tape writes gradients that nobody takes

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._patterns: dict[tuple, Pattern] = {}

    def through(self, nodes: Sequence[Node], result: Value, name: Callable[[Value], Value]) -> list[Backward]:
        """Every gradient that enters the nodes at the result. `name` gives one Value for the inputs that are equal."""
        found = [self.follow(nodes, {result: upstream}, name) for upstream in self.candidates(nodes, result)]
        return [backward for backward in found if backward.served]

    def is_closed(self, backward: Backward, also_replaced: Iterable[Node] = ()) -> bool:
        """Whether the pass's ops feed only each other and the gradients of the inputs, so that all can be replaced."""
        ends, adders = backward.totals, (value.node for part in backward.inputs.values() for value in part.adders)
        inner = backward.nodes.union(adders, also_replaced)
        is_used = self.facts[Reach].is_used

        def escapes(value: Value) -> bool:
            readers = (user for user in real_users(value) if user not in inner)
            return value not in ends and any(map(is_used, readers))

        return bool(ends) and not any(all(map(escapes, values)) for values in backward.ops)

    def holders(self, value: Value) -> list[Value]:
        """The value, and what stands for it in backward functions."""
        return [value, *self._received.get(self.facts[Origins].of(value), ())]

    @functools.cached_property
    def _received(self) -> dict[Value, list[Value]]:
        found = defaultdict(list)
        nodes = (node for graph in self.facts.module.graphs() for node in graph.nodes.values() if node.op in _RECEIVERS)
        for value in filter(is_float, (value for node in nodes for value in node.outputs)):
            found[self.facts[Origins].of(value)].append(value)
        return found

    @functools.cached_property
    def _scratch(self) -> Any:
        with _tf.context.eager_mode():
            return _tf.FuncGraph("patterns")

    def _pattern(self, node: Node, skipped: tuple[int, ...]) -> Pattern:
        if (key := (node, skipped, *node.inputs)) not in self._patterns:
            kind, traced = kind_of(self.facts, node, skipped), self.facts.module.sketches
            if kind not in traced:
                with _tf.context.eager_mode(), _tf.record.stop_recording(), self._scratch.as_default():
                    traced[kind] = Pattern.of_gradient(self.facts, node, skipped)
            self._patterns[key] = traced[kind].for_node(node)
        return self._patterns[key]

    def candidates(self, nodes: Sequence[Node], result: Value, spreading: frozenset[str] = _SPREADING) -> list[Value]:
        """Values that may be the result's gradient: what backward ops combine with the last nonlinear operands.

        `spreading` are the ops that the gradient may have passed on its way to them.
        """
        is_backward, inside = self.is_backward, set(nodes)
        linear = _LINEAR | (spreading - _SPREADING)
        last = list(ancestors([result], lambda node: node in inside and node.op in linear))
        anchors = [x for value in last if value.node in inside for x in (value, *value.node.inputs) if is_float(x)]

        def later(value: Value) -> list[Value]:
            return [out for user in value.users if is_backward(user) for out in user.outputs if is_float(out)]

        near = [within_reach(walk(later(held), later), _SLOPE_OPS) for x in anchors for held in self.holders(x)]
        operands = [operand for value in itertools.chain(*near) for operand in value.node.inputs]
        operands += [step.gradient for value in last for step in self.facts[Provenance].steps(value.node)]
        earlier = ancestors(operands, lambda node: node.op in spreading and is_backward(node))
        fitting = (x for x in earlier if x.dtype == result.dtype and x.shape.is_compatible_with(result.shape))
        return list(dict.fromkeys(map(bare, fitting)))

    def follow(
        self,
        nodes: Sequence[Node],
        upstreams: dict[Value, Value],
        name: Callable[[Value], Value],
        idle: Iterable[Node] = (),
    ) -> Backward:
        """Follow a guess at the gradient of each result back through the nodes, for as long as the graph matches.

        The `idle` nodes are guessed to get no gradient.
        """
        known = {*nodes, *idle}
        nodes = [node for node in nodes if node.op not in _FILLS]
        backward, inside = Backward({}), set(nodes)
        shares: dict[Value, list[Equals]] = defaultdict(list)
        for node in reversed(nodes):
            # Where a result has shares from the other nodes, their sum shows its gradient better than a guess.
            guessed = {value: upstreams[value] for value in node.outputs if value in upstreams and not shares[value]}
            backward.upstreams |= guessed
            choices = [
                [GradientSum((guessed[x],))] if x in guessed else self._sums(shares[x], self.is_private(x, known))
                for x in node.outputs
            ]
            if any(shares[value] and not sums for value, sums in zip(node.outputs, choices)):
                return backward
            found: Sequence[Equals] = ()
            for choice in itertools.product(*(sums or [GradientSum(())] for sums in choices)) if any(choices) else ():
                if any(found := self._step(node, choice, backward)):
                    break
            if node is nodes[-1]:
                backward.entered = sum(map(bool, found))
            for operand, share in zip(node.inputs, found or [()] * len(node.inputs)):
                if share:
                    shares[operand if operand.node in inside else name(operand)].append(share)
        paths = Counter(name(x) for node in nodes for x in node.inputs if x.node not in inside and x.op not in _FIXED)
        whole = [x for x in paths if len(shares[x]) == paths[x] and self._all_arrive(x, nodes, shares, name)]
        backward.inputs = {x: sums[0] for x in whole if (sums := self._sums(shares[x], alone=True))}
        # A gradient that passes to an input unchanged needs no replacing.
        given = set(backward.upstreams.values())
        backward.inputs = {x: part for x, part in backward.inputs.items() if given.isdisjoint(part.total)}
        return backward

    def is_backward(self, node: Node) -> bool:
        """In a graph whose names were stripped, only the way from the seed shows it."""
        provenance = self.facts[Provenance]
        return provenance.is_backward(node) or any(map(provenance.from_gradient, node.outputs))

    def is_private(self, value: Value, inside: set[Node]) -> bool:
        """Whether no forward op outside the region uses the value, so that its gradient has no other share."""
        readers = (user for user in value.users if user not in inside and user.op not in SHAPES)
        return all(self.facts[Provenance].is_backward(user) or user is user.graph.sink for user in readers)

    def _all_arrive(
        self, start: Value, nodes: Sequence[Node], shares: dict[Value, list[Equals]], name: Callable[[Value], Value]
    ) -> bool:
        """Whether every path from an input to the result was differentiated. A tape may have missed some."""
        inside, after = set(nodes), set[Value]()
        for node in nodes:
            if any(x in after or (x.node not in inside and name(x) is start) for x in node.inputs):
                after.update(node.outputs)
        return all(len(shares[x]) == sum(user in inside for user, _ in x.uses) for x in after)

    def _sums(self, shares: Sequence[Equals], alone: bool) -> list[GradientSum]:
        """The places where these shares of a gradient may be added up, likeliest first.

        If the shares are `alone`, a single one is likely to be the whole gradient.
        """
        wanted = {value for share in shares for value in share}

        def adders(value: Value) -> list[Value]:
            return [user.output for user in real_users(value) if user.op == "AddN"]

        def nested(total: Value) -> list[Value]:
            inner = (x for x in map(bare, total.node.inputs) if x.op == "AddN" and x not in wanted)
            return [x for x in inner if len(set(real_users(x))) == 1 and wanted.intersection(map(bare, x.node.inputs))]

        found = []
        for total in bounded(walk((x for value in shares[0] for x in adders(value)) if shares else (), adders)):
            tree = list(walk([total], nested))
            others = [x for part in tree for x in part.node.inputs if bare(x) not in tree]
            for share in shares:
                if (term := next((x for x in others if bare(x) in share), None)) is None:
                    break
                others.remove(term)
            else:
                found.append(GradientSum((total,), others, tree))
        single = [GradientSum(shares[0])] if len(shares) == 1 else []
        return single + found if alone else found + single

    def _step(self, node: Node, upstream: Sequence[GradientSum], backward: Backward) -> Sequence[Equals]:
        """What one op adds to the gradient of each of its inputs."""
        has_scalar = len(node.inputs) == 2 and node.op in kinds.BROADCASTING and node.inputs[1].shape.rank == 0
        for skipped in ((), (1,)) if has_scalar else ((),):  # a tape has a shortcut for a scalar that it does not watch
            pattern = self._pattern(node, skipped)
            match = Match(self.facts, pattern, [part.total for part in upstream], self.sees_unused)
            shares = [() if tensor is None else match.find(tensor) for tensor in pattern.results]
            if any(shares):
                break
        written = [values for key, values in match.found.items() if values and key not in match.given]
        if not any(shares) or not all(self.is_backward(values[0].node) for values in written):
            return ()
        backward.served += bool(written)
        backward.read.update(value for (_, value), is_equal in match.compared.items() if is_equal)
        backward.ops += written + [(total,) for part in upstream for total in part.adders]
        for value, seed, part in zip(node.outputs, pattern.seeds, upstream):
            # An output that nothing uses gets zeros, which would meet the slopes that the new form is to avoid.
            entering = filter(None, (*part.others, match.free.get(id(seed))))
            others = [x for x in entering if not is_always_zero(self.facts, x)]
            backward.side |= {value: others} if others else {}
        return shares


class UnusedPasses(Passes):
    """Also finds a gradient that is not used itself, as where only its own gradient is."""

    sees_unused = True
