"""Where a node stands in TF1 control flow. An op with no inputs joins a branch or a loop only by a control edge."""

from __future__ import annotations

from itertools import takewhile
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphfix._ir.graph import Graph, Node, Value

SWITCHES = frozenset({"Switch", "RefSwitch"})
MERGES = frozenset({"Merge", "RefMerge"})
_ENTERS = frozenset({"Enter", "RefEnter"})
_EXITS = frozenset({"Exit", "RefExit"})

# Outermost first: a loop's name, or a predicate and the side of it that is taken.
Frame = tuple[Any, ...]


class Frames:
    """Empty until `survey` is called, as it stays for a traced function."""

    def __init__(self) -> None:
        self._frames: dict[Node, Frame] = {}
        self._pivots: dict[Frame, list[Value]] = {}

    def survey(self, graph: Graph) -> None:
        if any(node.op in SWITCHES for node in graph.nodes.values()):
            for node in graph.ordered():
                self._place(node)

    def of(self, node: Node) -> Frame:
        """The frame in which the node's outputs live. It is empty outside every branch and loop."""
        return self._frames.get(node, ())

    def join(self, node: Node, like: Node) -> None:
        if frame := self.of(like):
            self._frames[node] = frame

    def pivot(self, node: Node) -> Value | None:
        """A value that is live just when the node's frame runs. A frame that a rule has dissolved is passed over."""
        frame = self.of(node)
        for depth in range(len(frame), 0, -1):
            if found := next((value for value in self._pivots.get(frame[:depth], ()) if value.node.alive), None):
                return found
        return None

    def _place(self, node: Node) -> None:
        placed = [value for value in node.inputs if value.node in self._frames]  # all but a loop's back edge
        frames = [self.of_value(value) for value in placed]
        if node.op in MERGES:
            frame = tuple(steps[0] for steps in takewhile(lambda steps: len(set(steps)) == 1, zip(*frames)))
        else:
            frame = max([*frames, *map(self.of, node.controls)], key=len, default=())
        if node.op in _ENTERS:
            frame += (node.attr("frame_name"),)
        elif node.op in _EXITS:
            frame = frame[: max((depth for depth, step in enumerate(frame) if isinstance(step, str)), default=0)]
        self._frames[node] = frame
        if node.op in MERGES and len(placed) < len(node.inputs):
            self._pivots.setdefault(frame, []).append(node.output)
        elif node.op in SWITCHES:
            for value in node.outputs:
                self._pivots.setdefault(self.of_value(value), []).append(value)

    def of_value(self, value: Value) -> Frame:
        if value.op not in SWITCHES:
            return self.of(value.node)
        predicate = value.node.inputs[1]
        while predicate.op == "Identity":
            predicate = predicate.node.inputs[0]
        return (*self.of(value.node), (predicate, value.index))
