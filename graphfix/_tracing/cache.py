"""Stands in for a tf.function's cache of traces, where each new one is filed before it is used."""

import copy
from dataclasses import replace
from typing import Any

from graphfix._log.remarks import Remark
from graphfix._tracing.reuse import Reuse, Trace
from graphfix._tracing.rewrite import REMARKS, Pipeline, rewrite, rewrite_when_needed
from graphfix._tracing.shims import current_session, session_of
from graphfix._tracing.shortcuts import Shortcuts


class RewritingCache:
    """tf.function goes on using the trace that it files, so that is rewritten in place.

    It has one cache for the trace that may make variables, which are then in `created`, and one for later traces.
    """

    def __init__(
        self, cache: Any, pipeline: Pipeline, log: list[Remark], created: list[Any], shortcuts: Shortcuts, reuse: Reuse
    ) -> None:
        self._cache, self._pipeline, self._log, self._created = cache, pipeline, log, created
        self._shortcuts, self._reuse = shortcuts, reuse
        self._opened: list[Trace] = []  # traced for any batch size, but so far used only for the one that was asked

    def lookup(self, asked: Any, context: Any) -> Any:
        for trace in self._opened:
            if trace.context == context and trace.asked == asked:
                return trace.function
        return self._cache.lookup(asked, context) or self._reused(asked, context)

    def generalize(self, context: Any, asked: Any) -> Any:
        general = self._cache.generalize(context, asked)
        for trace in (trace for trace in self._opened if trace.context == context):
            general = general.most_specific_common_subtype([trace.asked]) or general
        return self._reuse.opened(asked) if general == asked else general

    def add(self, function: Any, context: Any) -> None:
        self._file(self._reuse.end(function, context, made_variables=bool(self._created)))

    def _reused(self, asked: Any, context: Any) -> Any:
        for trace in self._opened:
            if trace.context == context and trace.serves(asked, context):
                self._opened.remove(trace)
                self._cache.add(trace.function, context)
                return trace.function
        first, self._reuse.first = self._reuse.first, None
        is_same_call = first is not None and not self._created and first.asked.parameters == asked.parameters
        if first is None or not is_same_call or not first.serves(asked, context):
            return None
        self._file(replace(first, context=context))
        return first.function

    def _file(self, trace: Trace) -> None:
        self._rewrite(trace.function)
        if trace.is_opened:
            self._opened.append(trace)
        else:
            self._cache.add(trace.function, trace.context)
        self._shortcuts.forget()

    def _rewrite(self, function: Any) -> None:
        session = session_of(function.graph)
        noted, outer = session.remarks if session else [], current_session()
        if outer is not None and self._pipeline.is_implicit:
            return
        pipeline = replace(self._pipeline, options=session.options) if session else self._pipeline
        if self._created and outer is None:
            rewritten = rewrite_when_needed(copy.copy(function), pipeline, self._log)
        elif pipeline.outermost_only and outer is not None and outer.options is pipeline.options:
            rewritten = copy.copy(function)
            setattr(rewritten, REMARKS, noted)
        else:  # an optimized caller finds again whatever was declined here
            log = self._log if outer is None else None
            rewritten = rewrite(copy.copy(function), pipeline, noted, log)
        function.__class__, function.__dict__ = rewritten.__class__, rewritten.__dict__
        if outer is not None:
            repairs = [remark for remark in getattr(function, REMARKS) if remark.outcome != "declined"]
            outer.remarks += repairs
            self._log += repairs
