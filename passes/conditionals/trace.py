"""Traces a conditional on a tensor as what it means, so that every tape differentiates that meaning."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix._engine.rules import Outcome
from graphfix._tf import private
from graphfix._tracing.mirror import current_mirror
from graphfix._tracing.shims import current_line, current_session
from graphfix.passes.conditionals import promotion, wording
from graphfix.passes.conditionals.guards import STEEP
from graphfix.passes.conditionals.plan import Plan, make_plan, may_be_one
from graphfix.passes.conditionals.select import guarded, line_up, only_element, path_index, select
from graphfix.passes.conditionals.wording import Obstacle

Branch = Callable[[], Any]

_DEPTH = "_graphfix_open_branches"  # on a graph: how many elementwise branches are being traced into it
_GUARDABLE = "_graphfix_guardable"


class _Loops(threading.local):
    widened = 0  # how many conditionals that may have one element gave a result more axes than its branches have
    must_keep_shapes = False


_loops = _Loops()


def trace_loop(trace: Callable[[], Any]) -> Any:
    """A loop's variables cannot change shape. If selecting makes one grow, its conditionals are traced as scalars."""
    session = current_session()
    assert session is not None
    widened, logged = _loops.widened, len(session.remarks)
    try:
        return trace()
    except (ValueError, TypeError):
        if _loops.widened == widened or _loops.must_keep_shapes:
            raise
    del session.remarks[logged:]
    _loops.must_keep_shapes = True
    try:
        return trace()
    finally:
        _loops.must_keep_shapes = False


def guardable(operand: Any) -> Any:
    """A tape keeps the inputs that it saw, so in a branch they pass through an op that a guard can precede."""
    if not isinstance(operand, tf.Tensor) or not getattr(tf.compat.v1.get_default_graph(), _DEPTH, 0):
        return operand
    operand = tf.identity(operand)
    setattr(operand, _GUARDABLE, True)
    return operand


def is_tensor_wide(selector: Any) -> bool:
    """Whether a predicate or an index is a tensor that is not known to be a scalar, in a graph being traced."""
    if tf.executing_eagerly() or not isinstance(selector, tf.Tensor | tf.Variable | np.ndarray):
        return False
    return tf.TensorShape(selector.shape).rank != 0


@dataclass
class _Traced:
    """Every branch, traced straight into the current graph."""

    structure: Any
    items: list[list[Any]]  # for each result that is not None: what each branch gave
    values: list[list[tf.Tensor]]  # the same, as tensors of one type
    gaps: set[tuple[int, int]]  # each result and branch where the branch gave nothing, and has another's value
    plan: Plan


class Conditional:
    """`stock` traces it as TensorFlow would, given a scalar; `complete` may fill gaps in the branches' results."""

    def __init__(
        self,
        selector: Any,
        branches: Sequence[Branch],
        stock: Callable[[tf.Tensor], Any],
        complete: Callable[[list[Any]], list[Any]] = list,
    ) -> None:
        self.selector = tf.convert_to_tensor(selector)
        self.branches, self.stock, self.complete = branches, stock, complete
        self.line = current_line()

    def trace(self) -> Any:
        shape, graph = self.selector.shape, tf.compat.v1.get_default_graph()
        if shape.num_elements() == 1:
            with contextlib.suppress(TypeError, ValueError):  # what only a larger batch allows, a batch of one must
                return self.stock(self.selector if self.selector.dtype == tf.bool else only_element(self.selector))
        # Ops cannot be taken back, so branches that may have to keep their side effects are first tried aside.
        aside = may_be_one(shape) and not getattr(graph, _DEPTH, 0)
        try:
            with _tf.FuncGraph("trial").as_default() if aside else contextlib.nullcontext():
                traced = self._trace_branches()
            if traced.plan.splits:
                self._check_loop_can_grow(traced)
            if may_be_one(shape) and self._widens(traced):
                _loops.widened += 1
                if _loops.must_keep_shapes:
                    raise wording.loop_variable_grows()
        except Obstacle as obstacle:
            if not may_be_one(shape):
                raise obstacle.error(self.line) from None
            self._note(obstacle.declined())
            return self.stock(only_element(self.selector, obstacle.error(self.line)))
        for remark in traced.plan.remarks:
            self._note(remark)
        if traced.plan.splits:
            # Under nested tapes a Case takes on the static shapes of its first branch, so the general one goes first.
            paths = [lambda: self._select(self._trace_branches()), lambda: self._one_branch(traced)]
            return tf.switch_case(1 - path_index(self.selector), paths)
        return self._select(self._trace_branches() if aside else traced)

    def _trace_branches(self) -> _Traced:
        graph = tf.compat.v1.get_default_graph()
        mark = len(graph.get_operations())
        setattr(graph, _DEPTH, getattr(graph, _DEPTH, 0) + 1)
        try:
            given = [branch() for branch in self.branches]
            results = self.complete(given)
        finally:
            setattr(graph, _DEPTH, getattr(graph, _DEPTH) - 1)
        rows = [row for row in self._rows(results) if row[0] is not None]
        own = [set(map(id, tf.nest.flatten(result))) for result in given]
        gaps = {(i, branch) for i, row in enumerate(rows) for branch, x in enumerate(row) if id(x) not in own[branch]}
        items = [[self._leaf(item) for item in row] for row in rows]
        values = [[promotion.convert(item, promotion.common_type(row)) for item in row] for row in items]
        mirror = current_mirror()
        nodes = [mirror.node(operation) for operation in graph.get_operations()[mark:]]
        mirrored = [[mirror.value(value) for value in row] for row in values]
        plan = make_plan(mirror.value(self.selector), mirrored, nodes, mirror.facts, gaps)
        return _Traced(results[0], items, values, gaps, plan)

    def _rows(self, results: Sequence[Any]) -> list[tuple[Any, ...]]:
        try:
            for other in results[1:]:
                tf.nest.assert_same_structure(results[0], other, check_types=False)
        except (ValueError, TypeError) as error:
            raise self._mismatch(results) from error
        rows = list(zip(*map(tf.nest.flatten, results)))
        if any(len({item is None for item in row}) > 1 for row in rows):
            raise self._mismatch(results)
        return rows

    def _mismatch(self, results: Sequence[Any]) -> Obstacle:
        outlines = [tf.nest.map_structure(lambda item: item if item is None else "tensor", x) for x in results]
        return wording.structures_differ(outlines)

    def _leaf(self, item: Any) -> Any:
        if isinstance(item, tf.Operation | tf.TensorArray | _tf.CompositeTensor) and not isinstance(item, tf.Variable):
            raise wording.not_a_tensor(f"a {type(item).__name__}")
        if isinstance(item, bool | int | float | complex | str | bytes | np.number | tf.Tensor):
            return item
        try:
            return tf.convert_to_tensor(item)
        except (TypeError, ValueError):
            raise wording.not_a_tensor(f"a {type(item).__name__}") from None

    def _select(self, traced: _Traced) -> Any:
        for guard in traced.plan.guards:
            operation, position = guard.node.origin, guard.position
            if hasattr(operation.inputs[position], _GUARDABLE):
                operation, position = operation.inputs[position].op, 0
            elif operation.type in STEEP:
                continue
            operand = guarded(self.selector, operation.inputs[position], guard, len(self.branches))
            private.update_input(operation)(position, operand)
        selected, unsettled = [], {result for result, _ in traced.gaps}
        for result, (items, values, alignment) in enumerate(zip(traced.items, traced.values, traced.plan.alignments)):
            selector, values = line_up(self.selector, values, alignment, self.line)
            if selector.dtype == tf.bool and items[0] is True and items[1] is False:
                selected.append(tf.identity(selector))
            elif result in unsettled and selector.shape.rank and values[0].shape == selector.shape:
                selected.append(tf.identity(values[0]))  # a later conditional selects it
            else:
                selected.append(select(selector, values))
            remake = functools.partial(_select_as, selector, items)
            promotion.remember_numbers(selected[-1], items, remake)
        return _pack(traced.structure, selected)

    def _one_branch(self, traced: _Traced) -> Any:
        """A real conditional, with the types that selecting gives."""

        def run(branch: Branch) -> Any:
            given = branch()
            own, result = set(map(id, tf.nest.flatten(given))), self.complete([given, traced.structure])[0]
            items = [item for item in tf.nest.flatten(result) if item is not None]
            values = []
            for item, row, like, alignment in zip(items, traced.items, traced.values, traced.plan.alignments):
                value = promotion.convert(self._leaf(item), like[0].dtype) if id(item) in own else _filler(like[0])
                shape = alignment.shape_at_one
                if isinstance(item, bool) and set(shape or ()) <= {1} and self._are_flags(row, like):
                    value = tf.broadcast_to(value, tf.shape(self.selector))  # so that it has one shape on both paths
                stretch = shape and value.shape.rank in range(len(shape))
                values.append(tf.broadcast_to(value, shape) if stretch else value)
            return _pack(traced.structure, values)

        branches, scalar = [functools.partial(run, branch) for branch in self.branches], only_element(self.selector)
        return tf.cond(scalar, *branches) if scalar.dtype == tf.bool else tf.switch_case(scalar, branches)

    def _are_flags(self, items: Sequence[Any], values: Sequence[tf.Tensor]) -> bool:
        """Whether a result is one truth value for each element of the selector, as AutoGraph's own flags are."""
        rank = self.selector.shape.rank
        fits = (isinstance(item, bool) or value.shape.rank == rank for item, value in zip(items, values))
        return rank is not None and values[0].dtype == tf.bool and all(fits)

    def _widens(self, traced: _Traced) -> bool:
        """Whether some branch has fewer axes than the selector."""
        rank = self.selector.shape.rank
        ranks = (value.shape.rank for values in traced.values for value in values)
        return any(own is not None and (rank is None or own < rank) for own in ranks)

    def _check_loop_can_grow(self, traced: _Traced) -> None:
        """A scalar that a loop carries must stay one, and a predicate of unknown rank is most likely a scalar."""
        graph: Any = tf.compat.v1.get_default_graph()
        while graph is not None and not isinstance(graph, _tf.WhileBodyFuncGraph):
            graph = getattr(graph, "outer_graph", None)
        scalars = any(alignment.rank == 0 for alignment in traced.plan.alignments)
        if graph is not None and scalars and self.selector.shape.rank is None:
            problem = "its scalar results would take on a shape that is unknown, inside a loop"
            raise Obstacle(problem, "State the shape of the predicate with tf.ensure_shape.")

    def _note(self, outcome: Outcome) -> None:
        if session := current_session():
            session.note(wording.RULE, outcome.kind, outcome.message, outcome.advice, self.line)


def _filler(like: tf.Tensor) -> tf.Tensor:
    """A value that is never read, in a shape that broadcasts to that of `like`."""
    return tf.zeros([1 if size is None else size for size in like.shape] if like.shape.rank else [], like.dtype)


def _select_as(selector: tf.Tensor, items: Sequence[Any], dtype: tf.DType) -> tf.Tensor:
    return select(selector, [promotion.convert(item, dtype) for item in items])


def _pack(structure: Any, values: Sequence[tf.Tensor]) -> Any:
    rest = iter(values)
    return tf.nest.map_structure(lambda item: None if item is None else next(rest), structure)
