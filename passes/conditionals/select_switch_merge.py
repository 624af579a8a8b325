"""TF1's form of a conditional on a whole tensor becomes Select.

Switch accepts no predicate that is known not to be a scalar, so all that shows is one of unknown shape. It is taken
for a tensor when the results have its shape, or are plain numbers: for a scalar, selecting then changes nothing.
"""

import dataclasses

from graphfix._analysis.constants import Constants
from graphfix._analysis.sizes import ExactSizes
from graphfix._engine.rules import Context, Outcome, Promise, rule
from graphfix._ir.frames import SWITCHES, Frames
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import is_pure, skip
from graphfix._ir.paths import walk
from graphfix.passes.conditionals import wording
from graphfix.passes.conditionals.plan import make_plan
from graphfix.passes.conditionals.replace import replace_by_select
from graphfix.passes.conditionals.select import own_share
from graphfix.passes.conditionals.traced import is_stored_flag
from graphfix.passes.conditionals.wording import Obstacle

_GRADIENT = "_grad/cond_grad"  # tf.gradients names each Switch and Merge after the one that it differentiates


@rule("select-switch-merge", on="Merge", promise=Promise.WAS_AN_ERROR, group=wording.RULE)
def select_switch_merge(node: Node, context: Context) -> Outcome | None:
    """A TF1 conditional on a whole tensor selects element by element, and so does its gradient."""
    flags = None if "_grad/" in node.name else _predicate(node)
    if flags is None or flags.shape.num_elements() == 1 or is_stored_flag(flags, context):
        return None
    branches = _Branches(flags)
    if node not in branches.results or any(merge.outputs[1].uses for merge in branches.merges):
        return None
    try:
        plan = make_plan(flags, list(branches.results.values()), branches.nodes, context.facts)
        numbers = all(context.facts[Constants](x) is not None for values in branches.results.values() for x in values)
        tied = not plan.splits(widened=plan.reshaped) and not any(alignment.rank for alignment in plan.alignments)
        tied = tied and all(_alike_for_a_scalar(flags, values, context) for values in branches.results.values())
        if not (tied or numbers) and flags.shape.rank is None:
            return None
        branches.check_gradients()
        lined_up = {
            merge: replace_by_select(merge.output, flags, values, alignment, context)
            for (merge, values), alignment in zip(branches.results.items(), plan.alignments)
        }
    except Obstacle as obstacle:
        return None if flags.shape.rank is None else obstacle.declined()
    _dissolve(branches, lined_up, context)
    return dataclasses.replace(plan.remarks[0], also=tuple(plan.remarks[1:]))


def _alike_for_a_scalar(flags: Value, values: list[Value], context: Context) -> bool:
    """Whether the branches have one shape in a run where the predicate is a scalar, as any run that works has it."""
    own, *layouts = map(context.facts[ExactSizes], (flags, *values))
    scalars = own if isinstance(own, frozenset) else frozenset()
    return len({layout - scalars or () if isinstance(layout, frozenset) else layout for layout in layouts}) == 1


def _predicate(merge: Node) -> Value | None:
    """The predicate from whose two sides the inputs come. The Merge of a loop has none."""
    frames = merge.graph.frames
    if not any(map(frames.of_value, merge.inputs)):  # a traced function has not been surveyed
        frames = Frames()
        frames.survey(merge.graph)
    if len(merge.inputs) != 2 or any(value.op == "NextIteration" for value in merge.inputs):
        return None
    parting = next(((a, b) for a, b in zip(*map(frames.of_value, merge.inputs)) if a != b), None)
    return parting[0][0] if parting and isinstance(parting[0], tuple) and parting[0][0] is parting[1][0] else None


class _Branches:
    """Everything that one predicate switches."""

    def __init__(self, flags: Value) -> None:
        graph = flags.node.graph
        self.switches: list[Node] = []
        self.merges: dict[Node, list[Value]] = {}  # with their inputs: from the true side, then from the false
        side: dict[Value | Node, int] = {}
        for node in graph.ordered():
            sides = {side[before] for before in (*node.inputs, *node.controls) if before in side}
            if node.op in SWITCHES and skip(node.inputs[1]) is flags:
                self.switches.append(node)
                side.update(zip(node.outputs, (1, 0)))
            elif node.op == "Merge" and len(sides) == len(node.inputs) == 2:
                self.merges[node] = sorted(node.inputs, key=side.__getitem__)
            elif sides:
                side.update(dict.fromkeys((node, *node.outputs), sides.pop()))
        self.results = {merge: values for merge, values in self.merges.items() if "_grad/" not in merge.name}
        earlier = Node.predecessors_in_one_turn
        needed = set(walk((before for merge in self.results for before in earlier(merge)), earlier))
        self.nodes = [node for node in side if isinstance(node, Node) and (node in needed or not is_pure(node))]

    def forward_of(self, switch: Node) -> Node | None:
        """The Merge whose gradient this Switch is."""
        named = [merge for merge in self.results if f"/{merge.name}{_GRADIENT}" in switch.name]
        return max(named, key=lambda merge: len(merge.name), default=None)

    def check_gradients(self) -> None:
        backward = [merge for merge in self.merges if merge not in self.results]
        if any(not m.name.endswith(_GRADIENT) or m.name.count("cond_grad") > 1 for m in backward):
            raise wording.gradient_taken("it is sparse or of second order")
        if any(s.op != "Switch" or (_GRADIENT in s.name and not self.forward_of(s)) for s in self.switches):
            raise wording.gradient_taken("it cannot be matched with a result")


def _dissolve(branches: _Branches, lined_up: dict[Node, Value], context: Context) -> None:
    """Both sides of a Switch get its input. For a gradient, each gets its own share, and a Merge adds them."""
    edit = context.edit
    for switch in branches.switches:
        if (merge := branches.forward_of(switch)) is not None:
            for branch, output in enumerate(reversed(switch.outputs)):
                shared = lined_up[merge], switch.inputs[0], branches.results[merge]
                edit.replace(output, edit.emit(own_share, *shared, branch, like=switch))
    for switch in branches.switches:
        for output in switch.outputs:
            edit.replace(output, switch.inputs[0])
    for merge in branches.merges:
        if merge not in lined_up:
            edit.replace(merge.output, edit.emit(lambda a, b: a + b, *merge.inputs, like=merge))
    for node in (*branches.merges, *branches.switches):
        edit.remove(node)
