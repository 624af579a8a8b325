"""Turns the repairs off that come after a norm, in a run in which its squares overflow."""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._engine.rules import Context, Outcome, Promise, Restructured, Stage, rule
from graphfix._ir import calls
from graphfix._ir.graph import Graph, Node, Value
from graphfix._ir.ops import WHILES, cluster_of
from graphfix._ir.paths import walk
from graphfix.passes.gradients.backward.across_calls import has_stored_gradient
from graphfix.passes.gradients.backward.edits import number
from graphfix.passes.gradients.ranges.squares import FROM_CALLER, Squares, is_marked_test


# It runs late, as a test on the squares would keep a normalised table from being read by its rows.
@rule("after-overflow", on="Identity", promise=Promise.KEEPS_FINITE_VALUES, stage=Stage.TARGET)
def after_overflow(node: Node, context: Context) -> Outcome | None:
    """Keep the NaN that follows a norm whose squares overflowed, since a repair would start from wrong numbers."""
    if not is_marked_test(node):
        return None
    edit, facts = context.edit, context.facts
    for _ in facts.module.graphs():  # a turn for each level of nesting, which has no end if a function is recursive
        if not (shared := _shared_calls(facts)):
            break
        for site in shared:
            calls.specialize(site, facts.sites)
    flags = _Flags(context)
    for mark in _marks(facts):
        test, flag = mark.inputs[0], flags.behind(mark.inputs, mark)
        edit.replace(mark.output, test if flag is None else edit.emit(_any, test, flag, like=mark))
        edit.remove(mark)
    return Restructured()


def _marks(facts: Facts) -> list[Node]:
    return [node for graph in facts.module.graphs() for node in graph.ordered() if is_marked_test(node)]


def _shared_calls(facts: Facts) -> list[Node]:
    """The calls that a flag must go into or come out of, and whose functions have other callers."""
    squares, sites = facts[Squares], facts.sites

    def earlier(node: Node) -> list[Node]:
        own, inner = squares.of_all(node.inputs), squares.of_all(x for body in calls.bodies(node) for x in body.results)
        return [*filter(calls.bodies, squares.nodes(own | inner)), *(sites.of(node.graph) if own & FROM_CALLER else ())]

    on_the_way = (
        site for site in walk(_marks(facts), earlier) if calls.bodies(site) and not _owns_functions(facts, site)
    )
    return [site for site in on_the_way if not any(map(has_stored_gradient, calls.bodies(site)))]


def _owns_functions(facts: Facts, site: Node) -> bool:
    return all(facts.sites.only(body) is site for body in calls.bodies(site))


class _Flags:
    """Builds scalars that are true if squares overflowed. None stands for a flag that is never true."""

    def __init__(self, context: Context) -> None:
        self.edit, self.facts, self.squares = context.edit, context.facts, context.facts[Squares]
        self._own: dict[Node, Value | None] = {}
        self._passed: dict[Graph, Value | None] = {}
        self._joined: dict[Graph, dict[int, Value | None]] = defaultdict(dict)

    def behind(self, values: Iterable[Value], like: Node, ignored: int = 0) -> Value | None:
        """For use beside `like`. Each layer of a stack adds one test to the flag of the layer before."""
        graph, wanted = like.graph, self.squares.of_all(values) & ~ignored
        is_plain = not graph.frames.of(like) and not cluster_of(like)
        joined, missing, parts = self._joined[graph] if is_plain else {}, wanted, []
        for bits, flag in reversed(joined.items()):
            if bits & missing and not bits & ~wanted:
                missing &= ~bits
                parts.append(flag)
        parts += [self._of(node) for node in self.squares.nodes(missing) if _can_reach(node, like)]
        parts += [self._from_caller(graph)] if missing & FROM_CALLER else []
        flags = list(filter(None, parts))
        joined[wanted] = self.edit.emit(_any, *flags, like=like) if len(flags) > 1 else next(iter(flags), None)
        return joined[wanted]

    def _of(self, node: Node) -> Value | None:
        if node not in self._own:
            if (squares := self.squares.overflowing(node)) is not None:
                self._own[node] = self.edit.emit(_has_infinity, squares, like=node)
            elif not _owns_functions(self.facts, node):
                self._own[node] = None
            elif node.op in WHILES:
                self._own[node] = self._round_the_loop(node)
            else:
                results = [self._or_false(self._inside(body), body.sink) for body in calls.bodies(node)]
                self._own[node] = calls.add_result(node, results, tf.TensorShape([]))
        return self._own[node]

    def _inside(self, body: Graph) -> Value | None:
        return self.behind(body.results, body.sink, ignored=FROM_CALLER)

    def _round_the_loop(self, loop: Node) -> Value:
        """One more loop variable, which stays true once it is."""
        body = calls.bodies(loop)[1]
        inside = self._or_false(self._inside(body), body.sink)
        self._passed |= calls.add_operand(loop, self._or_false(self.behind(loop.inputs, loop), loop))
        so_far = self.edit.emit(_any, self._passed[body], inside, like=body.sink)
        body.set_input(body.sink, len(body.results) - 1, so_far)
        return loop.outputs[-1]

    def _from_caller(self, graph: Graph) -> Value | None:
        site = self.facts.sites.only(graph)
        if site is None or not _owns_functions(self.facts, site):
            return None
        if site.op in WHILES and self.squares.hides_any(site):
            self._of(site)
        elif graph not in self._passed:
            outer = self.behind(site.inputs, site)
            self._passed[graph] = outer and calls.carry_in(outer, graph)
        return self._passed[graph]

    def _or_false(self, flag: Value | None, like: Node) -> Value:
        return flag or self.edit.emit(_false, like=like)


def _can_reach(node: Node, user: Node) -> bool:
    """No edge may leave a TF1 branch, a TF1 loop or a TPU cluster by itself."""
    frames = node.graph.frames
    return frames.of(node) == frames.of(user) and cluster_of(node) == cluster_of(user)


def _has_infinity(squares: tf.Tensor) -> tf.Tensor:
    return tf.reduce_any(tf.equal(squares, number(math.inf, squares)))


def _any(*tests: tf.Tensor) -> tf.Tensor:
    return functools.reduce(operator.or_, tests)


def _false() -> tf.Tensor:
    return tf.constant(False)
