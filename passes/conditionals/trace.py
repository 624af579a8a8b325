"""Traces a conditional on a tensor as what it means, so that every tape differentiates that meaning."""

import contextlib
import enum
import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.sizes import ExactSizes
from graphfix._engine.rules import Outcome
from graphfix._log.remarks import ERROR
from graphfix._tf import private
from graphfix._tracing.mirror import current_mirror
from graphfix._tracing.shims import current_line, current_session
from graphfix.passes.conditionals import batches, loops, promotion, wording
from graphfix.passes.conditionals.containers import Containers
from graphfix.passes.conditionals.plan import SelectPlan, make_plan, may_be_one
from graphfix.passes.conditionals.recording import Branch, Recording
from graphfix.passes.conditionals.select import by_size, guarded, line_up, narrow, only_element, select, take_one
from graphfix.passes.conditionals.wording import Obstacle


class _Shape(enum.Enum):
    """Which shape a result gets, where one element under tf.function and selecting would give different ones."""

    BY_SIZE = enum.auto()  # each in its own case; so its rank may be unknown while tracing
    SELECTED = enum.auto()  # one element is taken for a last batch
    BRANCH = enum.auto()  # more elements are an error


def is_tensor_wide(selector: Any) -> bool:
    """Whether a predicate or an index is a tensor that is not known to be a scalar, in a graph being traced."""
    if tf.executing_eagerly() or not isinstance(selector, tf.Tensor | tf.Variable | np.ndarray):
        return False
    return tf.TensorShape(selector.shape).rank != 0


@dataclass
class _Results:
    """What the recorded branches give."""

    structure: Any
    items: list[list[Any]]  # for each result that is not None: what each branch gave
    values: list[list[tf.Tensor]]  # the same, as tensors of one type
    gaps: set[tuple[int, int]]  # each result and branch where the branch gave nothing, and has another's value
    hidden: set[int]  # the results that the user never sees
    plan: SelectPlan


class Conditional:
    """A conditional whose selector may have many elements.

    Args:
      stock: Traces it as TensorFlow would, given a scalar and, optionally, other functions for the branches.
      complete: May fill gaps in the branches' results.
      hidden: The positions, in a tuple of results, of AutoGraph's own flags. Their shape is free.
      is_elementwise: TensorFlow refuses it, or selects already, so one element has no other meaning to keep.
    """

    def __init__(
        self,
        selector: Any,
        branches: Sequence[Branch],
        stock: Callable[..., Any],
        complete: Callable[[list[Any]], list[Any]] = list,
        hidden: Collection[int] = (),
        is_elementwise: bool = False,
    ) -> None:
        self.selector = tf.convert_to_tensor(selector)
        self.branches, self.stock, self.complete = branches, stock, complete
        self.hidden, self.is_elementwise = hidden, is_elementwise
        self.line = current_line()

    def trace(self) -> Any:
        shape = self.selector.shape
        if shape.num_elements() == 1:
            with contextlib.suppress(TypeError, ValueError):  # what only a larger batch allows, a batch of one must
                return self.stock(self.selector if self.selector.dtype == tf.bool else only_element(self.selector))
            self.is_elementwise = True
        containers = Containers(self.branches)
        recordings = [Recording(branch) for branch in self.branches]
        try:
            if containers.moved_a_tensor([recording.graph for recording in recordings]):
                raise wording.container_changed()
            results = self._results(recordings)
            widened = self._widened(results)
        except Obstacle as obstacle:
            if not may_be_one(shape):
                raise obstacle.error(self.line) from None
            self._note(obstacle.declined())
            scalar = only_element(self.selector, obstacle.error(self.line))
            return self.stock(scalar, *(recording.giving(recording.result) for recording in recordings))
        for remark in results.plan.remarks:
            self._note(remark)
        if results.plan.reshaped:
            loops.note_reshaping(self.line)
        return _pack(results.structure, self._emit(recordings, results, widened))

    def _results(self, recordings: Sequence[Recording]) -> _Results:
        given = [recording.result for recording in recordings]
        completed = self.complete(given)
        rows = [row for row in _rows(completed) if row[0] is not None]
        own = [set(map(id, tf.nest.flatten(result))) for result in given]
        gaps = {(i, branch) for i, row in enumerate(rows) for branch, x in enumerate(row) if id(x) not in own[branch]}
        items, values = [], []
        for result, row in enumerate(rows):
            givers = [branch for branch in range(len(row)) if (result, branch) not in gaps]
            leaves = {branch: _in(recordings[branch], _leaf, row[branch]) for branch in givers}
            dtype = promotion.common_type(list(leaves.values()))
            tensors = {branch: _in(recordings[branch], promotion.convert, leaves[branch], dtype) for branch in givers}
            items.append([leaves.get(branch, leaves[givers[0]]) for branch in range(len(row))])
            values.append([tensors.get(branch, tensors[givers[0]]) for branch in range(len(row))])
        mirror = current_mirror()
        nodes = [mirror.node(operation) for recording in recordings for operation in recording.operations()]
        mirrored = [[mirror.value(value) for value in row] for row in values]
        plan = make_plan(mirror.value(self.selector), mirrored, nodes, mirror.facts, gaps)
        hidden = {_count(completed[0][:position]) for position in self.hidden}
        return _Results(completed[0], items, values, gaps, hidden, plan)

    def _widened(self, results: _Results) -> Collection[int]:
        """The results that take the shape which selecting gives, even at one element. Raises Obstacle."""
        shape = self._shape(results) if results.plan.reshaped - results.hidden else _Shape.SELECTED
        if shape is _Shape.BRANCH:
            raise wording.rank_needed()
        return results.hidden if shape is _Shape.BY_SIZE else range(len(results.values))

    def _shape(self, results: _Results) -> _Shape:
        """BY_SIZE is right for every size, so another is chosen only if tf.function's result cannot be meant.

        Or if the code that follows fails to trace, as it may when a rank is unknown. The step is then traced again.
        """
        session, mirror = current_session(), current_mirror()
        assert session is not None
        attempt = session.attempt
        elements = batches.elements(mirror.facts[ExactSizes](mirror.value(self.selector)), attempt)
        if self.is_elementwise or _tensorflow_refuses(results) or (elements or 0) > 1:
            return _Shape.SELECTED
        if elements is None and batches.may_take_batches(attempt):
            choices = [_Shape.BY_SIZE, _Shape.SELECTED, _Shape.BRANCH]
        else:
            choices = [_Shape.BY_SIZE, _Shape.BRANCH, _Shape.SELECTED]
        return attempt.choose(choices)

    def _emit(self, recordings: Sequence[Recording], results: _Results, widened: Collection[int]) -> list[tf.Tensor]:
        for guard in results.plan.guards:
            operation = guard.node.origin
            with operation.graph.as_default():
                operand = guarded(self.selector, operation.inputs[guard.position], guard, len(recordings))
            private.update_input(operation)(guard.position, operand)
        branches = []
        for branch, recording in enumerate(recordings):
            own = [
                None if (result, branch) in results.gaps else row[branch] for result, row in enumerate(results.values)
            ]
            branches.append(recording.giving(own))
        if results.plan.splits(widened):
            shapes = [[] if i in widened else [value.shape for value in row] for i, row in enumerate(results.values)]
            alone = [functools.partial(self._alone, branches, i, results, widened) for i in range(len(branches))]
            with_one = functools.partial(take_one, self.selector, alone, shapes)
            merged = by_size(self.selector, with_one, functools.partial(self._select, branches, results), shapes)
        else:
            merged = self._select(branches, results, results.plan.reshaped.difference(widened))
        for tensor, items in zip(merged, results.items):
            promotion.remember_numbers(tensor, items)
        return merged

    def _select(self, branches: Sequence[Branch], results: _Results, narrowed: Collection[int] = ()) -> list[tf.Tensor]:
        selected = []
        rows = zip(*(branch() for branch in branches))
        for result, (row, items, alignment) in enumerate(zip(rows, results.items, results.plan.alignments)):
            given = [value for value in row if value is not None]
            filled = [given[0] if value is None else value for value in row]
            selector, values = line_up(self.selector, filled, alignment, self.line)
            if selector.dtype == tf.bool and items[0] is True and items[1] is False:
                selected.append(tf.identity(selector))
            elif len(given) < len(row) and selector.shape.rank and values[0].shape == selector.shape:
                selected.append(tf.identity(values[0]))  # a later conditional selects it
            else:
                selected.append(select(selector, values))
            if result in narrowed:
                selected[-1] = narrow(self.selector, selected[-1], filled)
        return selected

    def _alone(
        self, branches: Sequence[Branch], branch: int, results: _Results, widened: Collection[int]
    ) -> list[tf.Tensor]:
        """What one branch gives in a real conditional, with the types that selecting gives."""
        values = []
        for result, value in enumerate(branches[branch]()):
            value = _filler(results.values[result][0]) if value is None else value
            values.append(self._widen(value, results, result, branch) if result in widened else value)
        return values

    def _widen(self, value: tf.Tensor, results: _Results, result: int, branch: int) -> tf.Tensor:
        """One branch's value, in the shape that selecting by one element gives, as far as that is known."""
        items, shape = results.items[result], results.plan.alignments[result].shape_at_one
        if (
            isinstance(items[branch], bool)
            and set(shape or ()) <= {1}
            and self._are_flags(items, results.values[result])
        ):
            value = tf.broadcast_to(value, tf.shape(self.selector))
        return tf.broadcast_to(value, shape) if shape and value.shape.rank in range(len(shape)) else value

    def _are_flags(self, items: Sequence[Any], values: Sequence[tf.Tensor]) -> bool:
        """Whether a result is one truth value for each element of the selector, as AutoGraph's own flags are."""
        rank = self.selector.shape.rank
        fits = (isinstance(item, bool) or value.shape.rank == rank for item, value in zip(items, values))
        return rank is not None and values[0].dtype == tf.bool and all(fits)

    def _note(self, outcome: Outcome) -> None:
        if session := current_session():
            effect = ERROR if outcome.kind == "repaired" else ""
            session.note(wording.RULE, outcome.kind, outcome.message, outcome.advice, self.line, effect=effect)


def _rows(results: Sequence[Any]) -> list[tuple[Any, ...]]:
    try:
        for other in results[1:]:
            tf.nest.assert_same_structure(results[0], other, check_types=False)
    except (ValueError, TypeError) as error:
        raise _mismatch(results) from error
    rows = list(zip(*map(tf.nest.flatten, results)))
    if any(len({item is None for item in row}) > 1 for row in rows):
        raise _mismatch(results)
    return rows


def _mismatch(results: Sequence[Any]) -> Obstacle:
    outlines = [tf.nest.map_structure(lambda item: item if item is None else "tensor", x) for x in results]
    return wording.structures_differ(outlines)


def _leaf(item: Any) -> Any:
    if isinstance(item, tf.Operation | tf.TensorArray | _tf.CompositeTensor):
        raise wording.not_a_tensor(f"a {type(item).__name__}")
    if isinstance(item, bool | int | float | complex | str | bytes | np.number | tf.Tensor):
        return item
    try:
        return tf.convert_to_tensor(item)
    except (TypeError, ValueError):
        raise wording.not_a_tensor(f"a {type(item).__name__}") from None


def _in(recording: Recording, build: Callable[..., Any], *args: Any) -> Any:
    with recording.graph.as_default():
        return build(*args)


def _count(structure: Any) -> int:
    return sum(item is not None for item in tf.nest.flatten(structure))


def _mixes_ranks(results: _Results) -> bool:
    rows = (row for result, row in enumerate(results.values) if result not in results.hidden)
    return any(len({value.shape.rank for value in row} - {None}) > 1 for row in rows)


def _tensorflow_refuses(results: _Results) -> bool:
    """Its branches must agree in type, and under XLA in rank too."""
    if any(len(set(map(promotion.own_type, row))) > 1 for row in results.items):
        return True
    return _mixes_ranks(results) and _tf.control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph())


def _filler(like: tf.Tensor) -> tf.Tensor:
    """A value that is never read, in a shape that broadcasts to that of `like`."""
    return tf.zeros([1 if size is None else size for size in like.shape] if like.shape.rank else [], like.dtype)


def _pack(structure: Any, values: Sequence[tf.Tensor]) -> Any:
    rest = iter(values)
    return tf.nest.map_structure(lambda item: None if item is None else next(rest), structure)
