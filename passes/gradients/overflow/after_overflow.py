"""Turns the repairs off that come after a norm, in a run in which its squares overflow.

A *flag* is a scalar that is true if a value follows from such a norm. At the boundary of a function, it becomes one
more argument, result or loop variable beside that value, and so is not computed unless the value is.
"""

import functools
import operator
from collections import defaultdict

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._engine.rules import Context, Outcome, Promise, Restructured, Stage, rule
from graphfix._ir import calls
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import WHILES, cluster_of
from graphfix._ir.paths import walk
from graphfix.passes.gradients.backward.across_calls import has_stored_gradient
from graphfix.passes.gradients.ranges.hidden_overflow import emit_overflow_test
from graphfix.passes.gradients.ranges.squares import Squares, is_crossing, is_marked_test


# It runs late, as a test on the squares would keep a normalised table from being read by its rows.
@rule("after-overflow", on="Identity", promise=Promise.KEEPS_FINITE_VALUES, stage=Stage.TARGET)
def after_overflow(node: Node, context: Context) -> Outcome | None:
    """Keep the NaN that follows a norm whose squares overflowed, since a repair would start from wrong numbers."""
    if not is_marked_test(node):
        return None
    edit, facts = context.edit, context.facts
    for _ in facts.module.graphs():  # a turn for each level of nesting, which has no end if a function is recursive
        if not (rigid := _rigid_calls(facts)):
            break
        for site in rigid:
            calls.specialize(site, facts.sites)
    flags = _Flags(context)
    found = {mark: flags.of(mark.inputs[0], mark) for mark in _marks(facts)}
    flags.connect()
    for mark, flag in found.items():
        edit.replace(
            mark.output,
            mark.inputs[0] if flag is None else edit.emit(_any, mark.inputs[0], flag, like=mark, share=True),
        )
        edit.remove(mark)
    return Restructured()


def _marks(facts: Facts) -> list[Node]:
    return [node for graph in facts.module.graphs() for node in graph.ordered() if is_marked_test(node)]


def _rigid_calls(facts: Facts) -> list[Node]:
    """The calls that a flag must cross, and that need functions of their own for that."""
    squares = facts[Squares]
    starts = walk(squares.behind(mark.inputs[0] for mark in _marks(facts)), squares.earlier)
    functions = dict.fromkeys(_function(x) for x in starts if is_crossing(x) and squares.may_be_spoilt(x))
    sites = (site for body in functions if not _can_grow(facts, body) for site in facts.sites.of(body))
    return [site for site in sites if calls.bodies(site) and not any(map(has_stored_gradient, calls.bodies(site)))]


def _function(crossing: Value) -> Graph:
    return crossing.node.graph if crossing.op == ARG else calls.bodies(crossing.node)[-1]


def _can_grow(facts: Facts, body: Graph) -> bool:
    """Whether the function's signature can change for all of its callers at once."""
    sites = facts.sites.of(body)
    functions = calls.bodies(sites[0]) if sites else []
    is_private = all(x.name not in facts.module.exported and facts.sites.of(x) == sites for x in functions)
    return bool(functions) and is_private and all(calls.bodies(site) == functions for site in sites)


class _Flags:
    """None stands for a flag that is never true."""

    def __init__(self, context: Context) -> None:
        self.edit, self.facts, self.squares = context.edit, context.facts, context.facts[Squares]
        self._of_start: dict[Value, Value | None] = {}
        self._joined: dict[Graph, dict[int, Value | None]] = defaultdict(dict)
        # An input of a call or a sink, and the value whose flag it takes.
        self._open: list[tuple[Node, int, Value]] = []

    def of(self, value: Value, like: Node) -> Value | None:
        """For use beside `like`. Each layer of a stack adds one test to the flag of the layer before."""
        graph, wanted = like.graph, self.squares(value)
        is_plain = not graph.frames.of(like) and not cluster_of(like)
        joined, missing, parts = self._joined[graph] if is_plain else {}, wanted, []
        for bits, flag in reversed(joined.items()):
            if bits & missing and not bits & ~wanted:
                missing &= ~bits
                parts.append(flag)
        parts += [self._own(start) for start in self.squares.starts(graph, missing) if _can_reach(start.node, like)]
        flags = list(filter(None, parts))
        joined[wanted] = self.edit.emit(_any, *flags, like=like) if len(flags) > 1 else next(iter(flags), None)
        return joined[wanted]

    def connect(self) -> None:
        while self._open:
            node, position, value = self._open.pop()
            if flag := self.of(value, node):
                node.graph.set_input(node, position, flag)

    def _own(self, start: Value) -> Value | None:
        if start in self._of_start:
            return self._of_start[start]
        if not is_crossing(start):
            self._of_start[start] = emit_overflow_test(self.edit, self.facts, start.node)
        elif self.squares.may_be_spoilt(start) and _can_grow(self.facts, body := _function(start)):
            index = body.args.index(start.node) if start.op == ARG else start.index
            add = self._add_argument if start.op in (ARG, *WHILES) else self._add_result
            add(self.facts.sites.of(body), index)
        return self._of_start.setdefault(start, None)

    def _add_argument(self, sites: list[Node], index: int) -> None:
        functions = calls.bodies(sites[0])
        arguments = calls.add_operand_to_all({site: self.edit.emit(_false, like=site) for site in sites})
        self._of_start |= {body.args[index].output: flag for body, flag in arguments.items()}
        self._open += [(site, len(site.inputs) - 1, calls.operands(site)[index]) for site in sites]
        if sites[0].op in WHILES:
            self._of_start |= {site.outputs[index]: site.outputs[-1] for site in sites}
            self._await_result(functions[1], index)

    def _add_result(self, sites: list[Node], index: int) -> None:
        functions = calls.bodies(sites[0])
        results = [self.edit.emit(_false, like=body.sink) for body in functions]
        flags = calls.add_result_to_all(sites, results, tf.TensorShape([]))
        self._of_start |= {site.outputs[index]: flag for site, flag in zip(sites, flags)}
        for body in functions:
            self._await_result(body, index)

    def _await_result(self, body: Graph, index: int) -> None:
        self._open.append((body.sink, len(body.results) - 1, body.results[index]))


def _can_reach(node: Node, user: Node) -> bool:
    """No edge may leave a TF1 branch, a TF1 loop or a TPU cluster by itself."""
    frames = node.graph.frames
    return frames.of(node) == frames.of(user) and cluster_of(node) == cluster_of(user)


def _any(*tests: tf.Tensor) -> tf.Tensor:
    return functools.reduce(operator.or_, tests)


def _false() -> tf.Tensor:
    return tf.constant(False)
