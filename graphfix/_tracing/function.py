"""A tf.function that traces with shims and rewrites each trace before anyone sees it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._collector import without_collections
from graphfix._log.remarks import Log, Remark
from graphfix._tf import private
from graphfix._tf.steps import STAYS_PLAIN
from graphfix._tracing.attempts import attempted, tracing, until_traced
from graphfix._tracing.cache import RewritingCache
from graphfix._tracing.on_demand import with_graph
from graphfix._tracing.reuse import Reuse
from graphfix._tracing.rewrite import Pipeline
from graphfix._tracing.shims import Shim, current_session, shimmed
from graphfix._tracing.shortcuts import Shortcuts


class OptimizedFunction(_tf.Function):
    """Arguments, variables, AutoGraph and retracing are all left to tf.function."""

    _pipeline: Pipeline
    _graphfix_remarks: list[Remark]
    _shortcuts: Shortcuts
    _reuse: Reuse | None = None
    autograph_info__ = None  # tells AutoGraph to call it as it is, like any tf.function

    def _generate_tracing_options(self, fn: Any, scope_type: Any) -> Any:
        options = super()._generate_tracing_options(fn, scope_type)
        traced, pipeline = options.python_function, self._pipeline
        is_first = scope_type.name == "VARIABLE_CREATION"
        if self._reuse is None:  # XLA compiles again for each size of batch, so nothing is gained by leaving that open
            self._reuse = Reuse(self.python_function, pipeline.outermost_only and not private.jit_compile(self))
        reuse = self._reuse

        @without_collections()
        def trace(*args: Any, **kwargs: Any) -> Any:
            outer = current_session()
            if outer is not None and pipeline.is_implicit:
                return traced(*args, **kwargs)
            with shimmed(pipeline.shims, pipeline.options) as session:
                session.attempt.outer = outer.attempt if outer else None
                reuse.begin((args, kwargs), may_make_variables=is_first)
                with tracing(session.attempt, traced, (args, kwargs), pipeline.outermost_only, reuse.give_up_opening):
                    return traced(*args, **kwargs)

        options.python_function = _tf.tf_decorator.make_decorator(traced, trace)
        created = private.created_variables(self) if is_first else []
        options.function_cache = RewritingCache(
            options.function_cache, pipeline, self._graphfix_remarks, created, self._shortcuts, reuse
        )
        return options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._pipeline.is_implicit and current_session() is not None:
            return super().__call__(*args, **kwargs)
        if tf.config.functions_run_eagerly() and tf.executing_eagerly():
            with shimmed(self._pipeline.shims, self._pipeline.options):
                return super().__call__(*args, **kwargs)
        if self._pipeline.raising and self._pipeline.options.on_nonfinite == "raise" and tf.executing_eagerly():
            with self._pipeline.raising(self, args, kwargs):
                return super().__call__(*args, **kwargs)
        if (outer := current_session()) is not None and outer.options.one_pipeline:
            return super()._clone(self.python_function)(*args, **kwargs)
        return super().__call__(*args, **kwargs)

    def _initialize(self, *args: Any, **kwargs: Any) -> None:
        """The variables that a failed attempt made still need their first values."""
        initialize, created = super()._initialize, list[Any]()

        def once() -> None:
            try:
                initialize(*args, **kwargs)
            finally:
                created.extend(private.created_variables(self) or ())

        until_traced(once)
        private.created_variables(self)[:] = created

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        return attempted(self._call_once, args, kwargs)

    def _call_once(self, /, *args: Any, **kwargs: Any) -> Any:
        if kwargs or private.created_variables(self) is None:
            return super()._call(*args, **kwargs)
        return self._shortcuts.call(self, args)

    def _get_concrete_function_garbage_collected(self, *args: Any, **kwargs: Any) -> Any:
        return with_graph(attempted(super()._get_concrete_function_garbage_collected, args, kwargs))

    def __get__(self, instance: Any, owner: Any) -> Any:
        bound = super().__get__(instance, owner)
        if isinstance(bound, OptimizedFunction) and "_pipeline" not in vars(bound):
            adopt(bound, self._pipeline)
        return bound

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_shortcuts": Shortcuts(), "_reuse": None}

    def _clone(self, python_function: Any) -> Any:
        """A strategy clones a per-replica function, to trace all replicas together."""
        return adopt(super()._clone(python_function), self._pipeline, self._graphfix_remarks)


def adopt(function: Any, pipeline: Pipeline, log: list[Remark] | None = None) -> OptimizedFunction:
    """Make a tf.function that has not been traced yet an optimized one."""
    for overridden in (private.generate_tracing_options, private.get_concrete_function):
        overridden(function)  # if one were gone, the graph would silently stay as it was traced
    function.__class__ = OptimizedFunction
    function._pipeline, function._shortcuts = pipeline, Shortcuts()
    function._graphfix_remarks = Log() if log is None else log
    return function


def adopt_if_untraced(function: Any, pipeline: Pipeline) -> bool:
    """For `graphfix.enable`. A function that was traced before keeps its graphs."""
    if private.created_variables(function) is not None or hasattr(function, STAYS_PLAIN):
        return False
    options = replace(pipeline.options, may_compile=private.jit_compile(function) is not False)
    adopt(function, replace(pipeline, options=options))
    return True


def _separate_traces(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A nested tf.function must not share traces made with shims and without."""
    context, session = original(*args, **kwargs), current_session()
    assert session is not None
    return context._replace(context=(context.context, "graphfix", session.options, session.attempt.number))


SEPARATE_TRACES = Shim(
    "tensorflow.python.eager.polymorphic_function.function_context", "make_function_context", _separate_traces
)
