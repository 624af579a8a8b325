"""Decides whether a conditional can be elementwise, and which axes its predicate stands for."""

import enum
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import tensorflow as tf

from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.op_kinds import BROADCASTING, INTEGER_DIVISIONS, REDUCTIONS
from graphfix._analysis.sizes import ExactSizes, Layout, Size, broadcast, related
from graphfix._engine.rules import Outcome, Repaired, Warned
from graphfix._ir.calls import bodies
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.ops import IDENTITIES, SHAPES
from graphfix._ir.paths import walk
from graphfix.passes.conditionals import wording
from graphfix.passes.conditionals.effects import side_effects
from graphfix.passes.conditionals.guards import Guard, find_guards
from graphfix.passes.conditionals.sizes import Sizes, before_narrowing, elementwise_path

# With these, no one can tell whether a branch that was not taken has run.
_NEVER_FAIL = (
    BROADCASTING
    | IDENTITIES
    | REDUCTIONS
    | {ARG, "Const", "ReadVariableOp", "Shape", "Size", "Rank", "Fill", "Pack", "Range", "ExpandDims", "Reshape"}
    | {"MatMul", "BatchMatMulV2", "BiasAdd", "Conv2D", "Softmax", "LogSoftmax", "Transpose", "IdentityN", "NoOp"}
    | {"EnsureShape", "PlaceholderWithDefault"}
)


class Reading(enum.Enum):
    """How a predicate is lined up with a result."""

    PLAIN = "element by element"
    LEADING = "the leading axes (one flag an example)"
    TRAILING = "the trailing axes (one flag a unit)"
    WHEN_RUN = "whichever axes it fits when run; it is an error if both the leading and the trailing ones do"


@dataclass(frozen=True)
class Alignment:
    reading: Reading
    rank: int | None = None  # of the branches, broadcast together
    spare: int = 0  # how many more axes they have than the predicate
    shape_at_one: tuple[int, ...] | None = None  # theirs when the predicate has one element, if that settles it
    followers: frozenset[int] = frozenset()  # the branches that are lined up as the predicate is


@dataclass(frozen=True)
class SelectPlan:
    alignments: list[Alignment]  # one for each result
    guards: list[Guard]
    remarks: list[Outcome]
    # How selecting by one element would differ from running one branch:
    may_fail: bool = False  # a branch that is not taken may stop the step, or draw random numbers
    reshaped: frozenset[int] = frozenset()  # the results whose shape may differ
    unlike_a_batch: frozenset[int] = frozenset()  # those of them that would differ by more than a last batch may
    lost: frozenset[int] = frozenset()  # those of them whose branch's value cannot be cut back out of the selection

    def splits(self, widened: Collection[int] = ()) -> bool:
        """Whether one element needs a path of its own. The `widened` results may take the shape of a last batch."""
        return self.may_fail or bool(self.unlike_a_batch or self.lost.difference(widened))


def may_be_one(shape: tf.TensorShape) -> bool:
    return shape.rank is None or all(size in (1, None) for size in shape)


def make_plan(
    selector: Value,
    results: Sequence[Sequence[Value]],
    nodes: Sequence[Node],
    facts: Facts,
    gaps: Collection[tuple[int, int]] = (),
) -> SelectPlan:
    """`results` has, for each result, its value in each branch; `nodes` are the branches. Raises Obstacle.

    `gaps` has each result and branch whose value only fills a place, and will never be read.
    """
    for effect in side_effects(nodes, facts):
        raise wording.side_effect(effect)
    for value in (value for values in results for value in values):
        if value.dtype in (None, tf.variant, tf.resource):
            raise wording.not_a_tensor("a TensorArray, a dataset or a handle")
    sizes = facts[Sizes]
    own = sizes(selector)
    alignments = [_align(own, [sizes(value) for value in values]) for values in results]
    guards = list(find_guards(selector, _ends(own, results, alignments, gaps), nodes, facts))
    readings = [alignment.reading.value for alignment in alignments if alignment.reading is not Reading.PLAIN]
    remarks: list[Outcome] = [Repaired(wording.repaired(own, readings))]
    if any(_summarizes(values, facts) for values in results):
        remarks.append(Warned(wording.WHOLE_BATCH, wording.REDUCE_FIRST))
    if not may_be_one(selector.shape):
        return SelectPlan(alignments, guards, remarks)
    may_fail = not all(map(_never_fails, set(nodes) - {guard.node for guard in guards}))
    reshaped = frozenset(i for i, values in enumerate(results) if not _keeps_shape(selector, values, facts))
    unlike_a_batch = frozenset(i for i in reshaped if not _is_like_a_batch(selector, results[i], facts))
    lost = frozenset(i for i in reshaped if not _can_narrow(selector, results[i], facts))
    return SelectPlan(alignments, guards, remarks, may_fail, reshaped, unlike_a_batch, lost)


def _followers(own: Layout, branches: Sequence[Layout]) -> frozenset[int]:
    """The branches that have the predicate's shape beside one of higher rank, such as p in `p and q`."""
    highest = max((layout for layout in branches if isinstance(layout, tuple)), key=len, default=())
    if not isinstance(own, tuple) or not 0 < len(own) < len(highest):
        return frozenset()
    if all(isinstance(size, int) for size in own) and _fit(own, highest[-len(own) :]) is not False:
        return frozenset()  # NumPy may have a meaning for these
    return frozenset(branch for branch, layout in enumerate(branches) if related(own, layout))


def _ends(
    own: Layout,
    results: Sequence[Sequence[Value]],
    alignments: Sequence[Alignment],
    gaps: Collection[tuple[int, int]],
) -> dict[Value, tuple[int, int]]:
    ends: dict[Value, tuple[int, int]] = {}
    for result, (values, alignment) in enumerate(zip(results, alignments)):
        whole = alignment.reading is Reading.PLAIN and isinstance(own, tuple) and alignment.rank == len(own)
        rank = alignment.rank if alignment.rank and (whole or alignment.reading is Reading.LEADING) else -1
        for branch, value in enumerate(values):
            if (result, branch) in gaps:
                continue
            end = (branch, -1 if branch in alignment.followers else rank)
            ends[value] = end if ends.get(value, end) == end else (branch, -1)
    return ends


def _align(own: Layout, branches: Sequence[Layout]) -> Alignment:
    followers = _followers(own, branches)
    full = broadcast(layout for branch, layout in enumerate(branches) if branch not in followers)
    if full is None and all(isinstance(layout, tuple) for layout in branches):
        raise wording.branches_differ(branches)
    if not isinstance(full, tuple):
        return Alignment(Reading.PLAIN if full == own else Reading.WHEN_RUN)
    if not isinstance(own, tuple):
        return Alignment(Reading.WHEN_RUN if len(full) > 1 else Reading.PLAIN, len(full))
    if len(own) >= len(full) and broadcast([own, full]) is None:
        raise wording.no_fit(own, full)
    settled = all(isinstance(size, int) or any(related(size, other) for other in own) for size in full)
    at_one = tuple(size if isinstance(size, int) else 1 for size in full) if settled else None
    spare = max(len(full) - len(own), 0) if own else 0
    return Alignment(_reading(own, full) if spare else Reading.PLAIN, len(full), spare, at_one, followers)


def _reading(own: tuple[Size, ...], full: tuple[Size, ...]) -> Reading:
    """A sure fit wins over one that would be a coincidence of the sizes in some run."""
    leading, trailing = _fit(own, full[: len(own)]), _fit(own, full[-len(own) :])
    if leading is trailing is True and any(size != 1 for size in own):
        raise wording.ambiguous(own, full)
    if leading is trailing is None:
        return Reading.WHEN_RUN
    if trailing is True or (trailing is None and leading is False):
        return Reading.TRAILING
    if leading is not False:
        return Reading.LEADING
    if broadcast([own, full]) is None:
        raise wording.no_fit(own, full)
    return Reading.TRAILING  # an axis of size 1 stretches, as in NumPy


def _fit(own: tuple[Size, ...], axes: tuple[Size, ...]) -> bool | None:
    """None where only a run can tell."""
    doubts = [(size, axis) for size, axis in zip(own, axes) if size != 1 and not related(size, axis)]
    if any(isinstance(size, int) and isinstance(axis, int) for size, axis in doubts):
        return False
    if len(own) == 1 and doubts and axes == (1,):  # it fits only as one element, which any reading takes alike
        return False
    return None if doubts else True


def _never_fails(node: Node) -> bool:
    if (position := elementwise_path(node)) is not None:  # its other path does no more than this one
        return all(map(_never_fails, bodies(node)[position].nodes.values()))
    if node.op == "Slice" and any(before_narrowing(user.output) for user in node.output.users if user.op == "Reshape"):
        return True
    if node.op in ("ConcatV2", "StridedSlice") and _holds_sizes(node.inputs[0]):
        return True
    if functions := bodies(node):
        return "While" not in node.op and all(_never_fails(n) for body in functions for n in body.nodes.values())
    if node.op in INTEGER_DIVISIONS and node.output.dtype is not None and node.output.dtype.is_integer:
        return node.inputs[1].op == "Const"
    return node.op in _NEVER_FAIL


def _holds_sizes(value: Value) -> bool:
    """Whether it is a shape, or is put together from shapes and constants."""
    sources = walk([value], lambda part: [] if part.op in SHAPES else part.node.inputs)
    is_vector = value.dtype is not None and value.dtype.is_integer and value.shape.rank == 1
    return is_vector and value.op != "Const" and all(part.node.inputs or part.op == "Const" for part in sources)


def _keeps_shape(selector: Value, values: Sequence[Value], facts: Facts) -> bool:
    """Whether selecting by one element is sure to give the shape of the branch that is taken."""
    own, *branches = map(facts[ExactSizes], (selector, *values))
    if not isinstance(own, tuple):
        return all(isinstance(layout, frozenset) and own <= layout == branches[0] for layout in branches)
    shapes = {_at_one(layout, own) for layout in branches}
    return len(shapes) == 1 and all(shape is not None and len(shape) >= len(own) for shape in shapes)


def _can_narrow(selector: Value, values: Sequence[Value], facts: Facts) -> bool:
    """Whether selecting by one element works, and leaves a copy of the branch's value to cut out."""
    own = facts[ExactSizes](selector)
    shapes = [_at_one(facts[Sizes](value), own) for value in values]
    ranked = [shape for shape in shapes if shape is not None]
    if len(ranked) < len(shapes):
        return False
    columns = [set(column) - {1} for column in itertools.zip_longest(*map(reversed, ranked), fillvalue=1)]
    # A size that is open may be 0, and then leaves nothing of a scalar beside it.
    may_be_empty = any(not isinstance(size, int) or not size for column in columns for size in column)
    return all(len(column) <= 1 for column in columns) and not (may_be_empty and len(set(map(len, ranked))) > 1)


def _at_one(layout: Layout, own: Layout) -> tuple[Size, ...] | None:
    """A layout in a run where a selector with the layout `own` has one element. None if a rank is unknown."""
    if not (isinstance(layout, tuple) and isinstance(own, tuple)):
        return None
    ones = frozenset().union(*(size for size in own if isinstance(size, frozenset)))
    return tuple(size if isinstance(size, int) else size - ones or 1 for size in layout)


def _is_like_a_batch(selector: Value, values: Sequence[Value], facts: Facts) -> bool:
    """Whether selecting by one element gives the shape of a branch, except that a scalar takes that of the rest."""
    own = facts[Sizes](selector)
    layouts = [layout for layout in map(facts[Sizes], values) if layout != ()]
    followers = _followers(own, layouts)
    layouts = [layout for branch, layout in enumerate(layouts) if branch not in followers]
    if not layouts:
        computed = bool(facts.root(selector).node.inputs)  # from a batch, where an input may be a lone flag
        return isinstance(own, tuple) and (computed or all(facts[Constants](value) is not None for value in values))
    full = broadcast(layouts)
    if not (isinstance(own, tuple) and isinstance(full, tuple)):
        return (len(layouts) == 1 and isinstance(full, tuple)) or any(related(own, layout) for layout in layouts)
    alike = all(related(layout, layouts[0]) for layout in layouts)
    return len(full) >= len(own) and (alike or related(own, full[: len(own)]))


def _summarizes(values: Sequence[Value], facts: Facts) -> bool:
    """Whether every branch gives a scalar, and one of them reduces a tensor to get it."""
    return all(value.shape.rank == 0 for value in values) and any(
        node.op in REDUCTIONS and node.inputs[0].shape.rank != 0 for node in _scalar_ancestors(values, facts)
    )


def _scalar_ancestors(values: Iterable[Value], facts: Facts) -> Iterable[Node]:
    found = walk(values, lambda value: [x for x in facts.root(value).node.inputs if x.shape.num_elements() == 1])
    return (facts.root(value).node for value in found)
