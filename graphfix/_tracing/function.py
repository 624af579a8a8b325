"""A tf.function that traces with shims and rewrites each trace before anyone sees it."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._log.remarks import Remark
from graphfix._tf import private
from graphfix._tracing.attempts import attempted, tracing, until_traced
from graphfix._tracing.on_demand import with_graph
from graphfix._tracing.rewrite import REMARKS, Recipe, rewrite, rewrite_when_needed
from graphfix._tracing.shims import Shim, current_session, session_of, shimmed
from graphfix._tracing.shortcuts import Shortcuts


class OptimizedFunction(_tf.Function):
    """Arguments, variables, AutoGraph and retracing are all left to tf.function."""

    _recipe: Recipe
    _graphfix_remarks: list[Remark]
    _shortcuts: Shortcuts
    autograph_info__ = None  # tells AutoGraph to call it as it is, like any tf.function

    def _generate_tracing_options(self, fn: Any, scope_type: Any) -> Any:
        options = super()._generate_tracing_options(fn, scope_type)
        traced, recipe = options.python_function, self._recipe

        def trace(*args: Any, **kwargs: Any) -> Any:
            outer = current_session()
            with shimmed(recipe.shims, recipe.options) as session:
                session.attempt.outer = outer.attempt if outer else None
                with tracing(session.attempt, traced, (args, kwargs), in_keras=recipe.outermost_only):
                    return traced(*args, **kwargs)

        options.python_function = _tf.tf_decorator.make_decorator(traced, trace)
        created = private.created_variables(self) if scope_type.name == "VARIABLE_CREATION" else []
        options.function_cache = _RewritingCache(
            options.function_cache, recipe, self._graphfix_remarks, created, self._shortcuts
        )
        return options

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tf.config.functions_run_eagerly() and tf.executing_eagerly():
            with shimmed(self._recipe.shims, self._recipe.options):
                return super().__call__(*args, **kwargs)
        if self._recipe.raising and self._recipe.options.on_nonfinite == "raise" and tf.executing_eagerly():
            with self._recipe.raising(self, args, kwargs):
                return super().__call__(*args, **kwargs)
        if (outer := current_session()) is not None and outer.options.one_recipe:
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
        if isinstance(bound, OptimizedFunction) and "_recipe" not in vars(bound):
            adopt(bound, self._recipe)
        return bound

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_shortcuts": Shortcuts()}

    def _clone(self, python_function: Any) -> Any:
        """A strategy clones a per-replica function, to trace all replicas together."""
        return adopt(super()._clone(python_function), self._recipe, self._graphfix_remarks)


def adopt(function: Any, recipe: Recipe, log: list[Remark] | None = None) -> OptimizedFunction:
    """Make a tf.function that has not been traced yet an optimized one."""
    for overridden in (private.generate_tracing_options, private.get_concrete_function):
        overridden(function)  # if one were gone, the graph would silently stay as it was traced
    function.__class__ = OptimizedFunction
    function._recipe, function._shortcuts = recipe, Shortcuts()
    function._graphfix_remarks = [] if log is None else log
    return function


class _RewritingCache:
    """tf.function files each new trace here and then goes on using it, so the trace is rewritten in place."""

    def __init__(self, cache: Any, recipe: Recipe, log: list[Remark], created: list[Any], shortcuts: Shortcuts) -> None:
        self._cache, self._recipe, self._log, self._created = cache, recipe, log, created
        self._shortcuts = shortcuts
        self._batch_sizes: dict[int, int] = {}
        self.lookup, self.generalize = cache.lookup, cache.generalize

    def __len__(self) -> int:
        return len(self._cache)

    def add(self, function: Any, context: Any) -> None:
        session = session_of(function.graph)
        noted, outer = session.remarks if session else [], current_session()
        recipe = replace(self._recipe, options=session.options) if session else self._recipe
        if self._created and outer is None:
            rewritten = rewrite_when_needed(copy.copy(function), recipe, self._log)
        elif recipe.outermost_only and outer is not None and outer.options is recipe.options:
            rewritten = copy.copy(function)
            setattr(rewritten, REMARKS, noted)
        else:  # an optimized caller finds again whatever was declined here
            log = self._log if outer is None else None
            rewritten = rewrite(copy.copy(function), recipe, noted, log, self._batch_sizes)
        function.__class__, function.__dict__ = rewritten.__class__, rewritten.__dict__
        if outer is not None:
            repairs = [remark for remark in getattr(function, REMARKS) if remark.outcome != "declined"]
            outer.remarks += repairs
            self._log += repairs
        self._cache.add(function, context)
        self._shortcuts.forget()


def _separate_traces(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A nested tf.function must not share traces made with shims and without."""
    context, session = original(*args, **kwargs), current_session()
    assert session is not None
    return context._replace(context=(context.context, "graphfix", session.options, session.attempt.number))


SEPARATE_TRACES = Shim(
    "tensorflow.python.eager.polymorphic_function.function_context", "make_function_context", _separate_traces
)
