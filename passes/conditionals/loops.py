"""Keeps the shapes of a graph loop's values, where a conditional in its body has the branches' shape at one element.

Such a loop runs under tf.function, so it must not fail to trace. With more elements, a value that grows stops the run.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._log.remarks import Remark
from graphfix._source import Line
from graphfix._tracing.shims import current_session
from graphfix.passes.conditionals import wording
from graphfix.passes.conditionals.plan import may_be_one
from graphfix.passes.conditionals.select import shaped_like

_MARK = "_graphfix_reshaping"  # on a loop's body: the line of the first such conditional


def note_reshaping(line: Line | None) -> None:
    """Tell each loop around the default graph of a conditional whose result has another shape with more elements."""
    graph = tf.compat.v1.get_default_graph()
    while graph is not None:
        if isinstance(graph, _tf.WhileBodyFuncGraph) and not hasattr(graph, _MARK):
            setattr(graph, _MARK, line)
        graph = getattr(graph, "outer_graph", None)


def is_reshaping() -> bool:
    """Whether the default graph is the body of such a loop."""
    return hasattr(tf.compat.v1.get_default_graph(), _MARK)


def keeping_shapes(body: Callable[..., Any]) -> Callable[..., Any]:
    def wrapped(*given: Any) -> Any:
        session = current_session()
        assert session is not None
        logged, results = len(session.remarks), body(*given)
        before, after = tf.nest.flatten(given), tf.nest.flatten(results)
        if not is_reshaping() or len(before) != len(after):
            return results
        line, obstacle = getattr(tf.compat.v1.get_default_graph(), _MARK), wording.loop_variable_grows()
        changed = [position for position, pair in enumerate(zip(before, after)) if _may_keep_shape(*pair)]
        for position in changed:
            after[position] = shaped_like(after[position], before[position], obstacle.error(line))
        if any(before[position].shape.is_fully_defined() for position in changed):  # the loop takes no larger batch
            session.remarks[logged:] = [remark for remark in session.remarks[logged:] if not _is_selection(remark)]
            declined = obstacle.declined()
            session.note(wording.RULE, declined.kind, declined.message, declined.advice, line)
        return tf.nest.pack_sequence_as(results, after)

    return wrapped


def _may_keep_shape(old: Any, new: Any) -> bool:
    """Whether a value has lost its static shape, though a run with one element would keep it."""
    if not (isinstance(old, tf.Tensor) and isinstance(new, tf.Tensor)) or new.shape.is_subtype_of(old.shape):
        return False
    return new.shape.rank is None or (old.shape.num_elements() == 1 and may_be_one(new.shape))


def _is_selection(remark: Remark) -> bool:
    return remark.rule == wording.RULE and remark.outcome == "repaired"
