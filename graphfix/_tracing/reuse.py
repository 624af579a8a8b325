"""Spares a step the traces that would only give the same graph again.

tf.function traces a second time if the first trace made variables, as an optimizer's slots are. Under Keras it traces
a third time for the short last batch. One trace serves for all, where Python's state shows that they would be alike.
"""

import contextlib
import copy
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._ir.paths import walk
from graphfix._tf import private
from graphfix._tracing.attempts import Arguments, keras_frame
from graphfix._tracing.python_state import Snapshot
from graphfix._tracing.shims import Shim


@dataclass(frozen=True, eq=False)
class Trace:
    function: Any  # a ConcreteFunction
    asked: Any  # the FunctionType that tf.function wanted. The trace's own may leave the batch size open
    context: Any
    state: Snapshot | None  # Python's state after it. None if another trace might differ

    @property
    def is_opened(self) -> bool:
        return self.asked.parameters != self.function.function_type.parameters

    def serves(self, asked: Any, context: Any) -> bool:
        """Whether a new trace for this type would compute what this one does."""
        is_alike = context.context == self.context.context and asked.is_supertype_of(self.function.function_type)
        return is_alike and self.state is not None and self.state.again().is_as(self.state)


class Reuse:
    """What one tf.function knows of the trace that it is making, and of the one that made its variables."""

    def __init__(self, python_function: Callable[..., Any], may_open: bool) -> None:
        self._python_function, self.may_open = python_function, may_open
        self.first: Trace | None = None
        self.asked: Any = None  # the type of the trace under way, if its batch size was opened
        self._before: Snapshot | None = None

    def opened(self, asked: Any) -> Any:
        """The type to trace for: with any batch size, if the data leave that open and the step cannot tell."""
        self.asked, general = None, _type_of_any_batch(asked) if self.may_open else None
        if general is not None:
            self._before = Snapshot([self._python_function])
            if self._before.is_whole and not (self._before.may_read_batch_size or self._before.has_unbuilt_parts):
                self.asked = asked
                return general
        return asked

    def begin(self, inputs: Arguments, may_make_variables: bool) -> None:
        if self.asked is None:
            self._before = Snapshot([self._python_function, inputs]) if may_make_variables else None

    def give_up_opening(self) -> bool:
        """After a trace has failed: whether it is worth another with the batch size that was asked for."""
        was_open, self.asked, self._before = self.asked is not None, None, None
        self.may_open &= not was_open
        return was_open

    def end(self, function: Any, context: Any, made_variables: bool) -> Trace:
        before, asked, self._before, self.asked = self._before, self.asked, None, None
        state = None
        if before and before.is_whole and (asked or made_variables) and not _holds_state_of_its_own(function):
            state = before.again()
            state = state if state.is_as_before_trace(before) else None
        if asked is not None and state is None and not made_variables:
            self.may_open = False
        trace = Trace(function, asked or function.function_type, context, state)
        if made_variables and state is not None:
            self.first = Trace(copy.copy(function), trace.asked, context, state)
        return trace


def _type_of_any_batch(asked: Any) -> Any:
    """For Keras's step on one batch, if the dataset leaves the size of its batches open, and nothing else."""
    frame = keras_frame()
    iterator = frame and frame.f_locals.get("iterator")
    if not isinstance(iterator, tf.data.Iterator) or len(asked.parameters) != 1 or not tf.executing_eagerly():
        return None
    [parameter], specs = asked.parameters.values(), tf.nest.flatten(iterator.element_spec)
    if not all(type(x) is tf.TensorSpec and x.shape.rank and x.shape[1:].is_fully_defined() for x in specs):
        return None
    general = _tf.trace_type.from_value(iterator.element_spec)
    if general == parameter.type_constraint or not parameter.type_constraint.is_subtype_of(general):
        return None
    if any(spec.shape[0] in (0, 1) for spec in parameter.type_constraint.flatten()):
        return None  # Keras squeezes an axis of one, and a conditional on one element is no select
    return type(asked)([type(parameter)(parameter.name, parameter.kind, parameter.optional, general)], asked.captures)


def _holds_state_of_its_own(function: Any) -> bool:
    """Each trace of a seeded op starts the stream anew, and a trace that initializes variables is unlike the next."""
    return any(node.op == "VarIsInitializedOp" or _is_seeded(node) for node in _nodes(function))


def _nodes(function: Any) -> Iterator[Any]:
    for atomic in walk([private.inference_function(function)], lambda item: item.children):
        yield from atomic.cached_definition.node_def


def _is_seeded(node: Any) -> bool:
    return "seed2" in node.attr and bool(node.attr["seed"].i or node.attr["seed2"].i)


def _add_variable_eagerly(original: Callable[..., Any], metric: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras builds a metric in the first trace, which would then hold the ops that give its variables their zeros."""
    initializer = inspect.signature(original).bind(metric, *args, **kwargs).arguments.get("initializer")
    is_zero = isinstance(initializer, sys.modules["keras"].initializers.Zeros) or initializer == "zeros"
    with tf.init_scope() if is_zero and not tf.distribute.has_strategy() else contextlib.nullcontext():
        return original(metric, *args, **kwargs)


EAGER_METRICS = Shim("keras.src.metrics.metric", "Metric.add_variable", _add_variable_eagerly)
