"""Finds the gradient of a gradient through a region, as a loss that holds a derivative has it.

The region and the ops of its *inner* passes make one larger function. It takes the region's inputs and each inner
upstream, and gives the result and each inner gradient. An *outer* pass goes back through that function, and is
matched as any other pass is, from a guess at the gradient of each thing that it gives.
"""

import itertools
from collections.abc import Iterator, Sequence

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.provenance import is_float
from graphfix._ir.graph import Node, Value
from graphfix._ir.paths import postorder
from graphfix.passes.gradients.backward.passes import SPREADING_TWICE, Backward, Passes
from graphfix.passes.gradients.backward.reach import Reach
from graphfix.passes.gradients.backward.region import Region

_MOST_GUESSES = 48  # sets of upstream gradients that are tried. If the right one is not among them, the rule declines


def both_orders(
    facts: Facts, region: Region, found: Sequence[Backward]
) -> tuple[list[Backward], list[Backward]] | None:
    """Of the passes found through a region, those of first order; and the outer ones that differentiate them.

    None if there is no outer pass, or if not all can be replaced whole.
    """
    finder, graph = facts[Passes], region.result.node.graph
    whole = _disjoint([backward for backward in found if backward.inputs and backward.upstream.node.graph is graph])
    suspects = [b for b in whole if not finder.is_closed(b) or any(map(facts[Reach].is_differentiated, b.nodes))]
    guesses = {backward: _guesses(facts, region, backward) for backward in suspects}
    inner = [backward for backward in suspects if any(guesses[backward].values())]
    if not inner:
        return None
    choices = {total: upstreams for backward in inner for total, upstreams in guesses[backward].items()}
    choices[region.result] = _likeliest([b for b in found if b not in inner and (b.inputs or b.served > 1)])
    outer: list[Backward] = []
    for match in _outer_passes(facts, region, inner, choices):
        outer = _disjoint([*outer, match])
        readers = {node for backward in outer for node in (*backward.nodes, *(x.node for x in backward.read))}
        if all(finder.is_closed(backward, readers) for backward in inner):
            break
    else:
        return None
    taken = readers.union(*(backward.nodes for backward in inner))
    ends = set[Value]().union(*(backward.totals for backward in outer))
    plain = [b for b in whole if taken.isdisjoint(b.nodes) and ends.isdisjoint(b.totals) and finder.is_closed(b)]
    taken.update(*(backward.nodes for backward in plain))
    is_unexplained = any(b.served > 1 and not b.nodes <= taken for b in found)
    return None if is_unexplained else ([*inner, *plain], outer)


def _disjoint(passes: Sequence[Backward]) -> list[Backward]:
    """Where two matches end in one sum, the longer is the pass, and the other is a part of it."""
    kept: list[Backward] = []
    for backward in sorted(passes, key=lambda backward: -backward.served):
        if not any(backward.totals & other.totals for other in kept):
            kept.append(backward)
    return kept


def _handed(backward: Backward) -> set[Value]:
    """The gradients that a pass is given."""
    others = (x for part in backward.inputs.values() for x in part.others)
    return {backward.upstream, *itertools.chain(*backward.side.values()), *others}


def _between(facts: Facts, region: Region, inner: Sequence[Backward], ends: Sequence[Value]) -> list[Node]:
    """The ops of the region and of its inner passes from which the ends are computed, each after its operands."""
    starts, forward = set(region.inputs).union(*map(_handed, inner)), set(region.nodes)

    def is_inside(value: Value) -> bool:
        if value in starts or not is_float(value):
            return False
        is_slope = value.op != "Const" and value.op not in kinds.BARRIERS
        return value.node in forward or (is_slope and facts[Passes].is_backward(value.node))

    return postorder((end.node for end in ends), lambda node: (x.node for x in node.inputs if is_inside(x)))


def _guesses(facts: Facts, region: Region, backward: Backward) -> dict[Value, list[Value]]:
    """For each gradient that a pass gives, the values that may be its own gradient, likeliest first."""
    finder, found = facts[Passes], {}
    for total in (value for part in backward.inputs.values() for value in part.total):
        nodes = _between(facts, region, [backward], [total])
        candidates = finder.candidates(nodes, total, SPREADING_TWICE)
        found[total] = _likeliest([finder.follow(nodes, {total: x}, region.name, region.nodes) for x in candidates])
    return found


def _likeliest(matches: Sequence[Backward]) -> list[Value]:
    """A wrong guess may match an op or two by chance, where the right one matches many."""
    most = max((match.served for match in matches), default=0)
    return [match.upstream for match in sorted(matches, key=lambda match: -match.served) if 2 * match.served > most]


def _outer_passes(
    facts: Facts, region: Region, inner: Sequence[Backward], choices: dict[Value, list[Value]]
) -> Iterator[Backward]:
    finder, name = facts[Passes], region.name
    everything = set(_between(facts, region, inner, list(choices)))
    handed = set[Value]().union(*map(_handed, inner))
    derived_from = handed | set(region.inputs)
    reads = (x for node in everything for x in node.inputs if is_float(x) and x.node not in everything)
    if any(x not in derived_from and x.op != "Const" and x.op not in kinds.BARRIERS for x in reads):
        return
    if any(x.node in everything or (x in region.inputs and x.op != "Const") for x in handed):
        return
    inputs = set(map(name, region.inputs))
    shared = {x for node in region.nodes for x in node.outputs if not finder.is_private(x, everything)}

    def named(value: Value) -> Value:
        return value if value in handed else name(value)

    combinations = itertools.product(*([*upstreams, None] for upstreams in choices.values()))
    for combination in itertools.islice(combinations, _MOST_GUESSES):
        upstreams = {end: upstream for end, upstream in zip(choices, combination) if upstream is not None}
        if upstreams.keys() <= {region.result}:
            continue
        outer = finder.follow(_between(facts, region, inner, list(upstreams)), upstreams, named, everything)
        outer.inputs = {x: part for x, part in outer.inputs.items() if x in inputs or x in handed}
        if outer.side.keys() <= shared | {region.result} and finder.is_closed(outer):
            yield outer
