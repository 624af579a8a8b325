"""Finds the sums of squares that can overflow on the way to a value.

Beyond 1e19, a float32 vector has an infinite norm, and is 0 once normalised. The value that follows is wrong, and
shows no sign of it. So a repair must not take such a value for a real zero, or hide the NaN that it leads to.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator

import tensorflow as tf

from graphfix._analysis import op_kinds as kinds
from graphfix._analysis.base import Analysis, Facts
from graphfix._ir.calls import bodies, operands
from graphfix._ir.edit import LASTING, is_emitted
from graphfix._ir.graph import ARG, Graph, Node, Value
from graphfix._ir.ops import SHAPES, WHILES
from graphfix._ir.paths import walk
from graphfix.passes.gradients.backward.shortcut import is_shortcut
from graphfix.passes.gradients.ranges.hidden_overflow import hides_overflow

_MARK = f"{LASTING}unspoilt"


def or_overflowed(test: tf.Tensor) -> tf.Tensor:
    """Marks a test that is true where a repair keeps off. `after-overflow` makes it true after an overflow too."""
    return tf.identity(test, name=_MARK)


def is_marked_test(node: Node) -> bool:
    return node.op == "Identity" and _MARK in node.name


def is_crossing(value: Value) -> bool:
    """Whether the value comes from another function."""
    return value.op == ARG or bool(bodies(value.node))


class Squares(Analysis[int]):
    """A bit for each *start* behind a value in its own function: an op that can hide an overflow, or a crossing."""

    unknown = 0

    def __init__(self, facts: Facts) -> None:
        super().__init__(facts)
        self._starts: dict[Graph, list[Value]] = defaultdict(list)
        self._may_be_spoilt: dict[Value, bool] = {}

    def transfer(self, value: Value) -> Generator[Value, int, int]:
        node, found = value.node, 0
        if is_crossing(value):
            is_data = value.dtype != tf.resource and not (node.op == ARG and node.graph is self.facts.module.main)
            return self._new_bit(value) if is_data else 0
        if value.index:
            return (yield node.outputs[0])
        for operand in _data(node):
            found |= yield operand
        return found | self._new_bit(value) if hides_overflow(self.facts, node) else found

    def _new_bit(self, start: Value) -> int:
        starts = self._starts[start.node.graph]
        starts.append(start)
        return 1 << len(starts) - 1

    def starts(self, graph: Graph, bits: int) -> Iterator[Value]:
        while bits:
            place = bits.bit_length() - 1
            bits ^= 1 << place
            yield self._starts[graph][place]

    def behind(self, values: Iterable[Value]) -> Iterator[Value]:
        return (start for value in values for start in self.starts(value.node.graph, self(value)))

    def earlier(self, start: Value) -> Iterator[Value]:
        """The starts in other functions that a crossing follows from."""
        node = start.node
        if node.op in WHILES and is_crossing(start):
            return self.behind([bodies(node)[1].args[start.index].output])
        if node.op != ARG:
            return self.behind(body.results[start.index] for body in bodies(node))
        index, sites = node.graph.args.index(node), [x for x in self.facts.sites.of(node.graph) if bodies(x)]
        loops = [site for site in sites if site.op in WHILES]
        return self.behind([*(operands(x)[index] for x in sites), *(bodies(x)[1].results[index] for x in loops)])

    def may_be_spoilt(self, start: Value) -> bool:
        known, seen = self._may_be_spoilt, []
        for other in walk([start], lambda x: () if x in known else self.earlier(x)):
            if known.get(other, not is_crossing(other)):
                return known.setdefault(start, True)
            seen.append(other)
        known.update(dict.fromkeys(seen, False))
        return False

    def lie_behind(self, *values: Value) -> bool:
        return any(map(self.may_be_spoilt, self.behind(values)))


def _data(node: Node) -> list[Value]:
    """A mask of the user's does not count, since an infinite norm compares as a huge one does."""
    if is_shortcut(node):
        return node.inputs[1:2]  # the other side is seldom computed
    if node.op in SHAPES:
        return []
    is_masking = (node.op in kinds.SELECTS or node.op == "Cast") and not is_emitted(node)
    return [x for x in node.inputs if not (is_masking and x.dtype == tf.bool)]
