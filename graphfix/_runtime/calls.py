"""Calls a step whose graph keeps state beside its variables, such as deferred rows."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from absl import logging

from graphfix._runtime import escapes, hooks
from graphfix._runtime.waiting import function_may_wait
from graphfix._runtime.watch import Watch, locked, long_visit, make_plain, undisturbed, watching

_ALIASED = "graphfix: a step was given an argument through which it may read its own table, so that call is dense."


@dataclass(eq=False)
class Host:
    """Given to the rules when graphfix itself will call the graph, eagerly and under no tape."""

    batch_sizes: dict[int, int]  # by handle id: how many ids a table had in the step's last trace that knew
    watches: dict[Watch, int | None] = field(default_factory=dict)  # each with the most steps that a call takes
    relied_on: bool = False  # the graph is not fit for any other caller
    finish: Callable[[Any, Iterable[Watch]], None] | None = None  # a last edit of the module, for its watches
    obstacle: tuple[str, str] | None = None  # why that edit failed before, with advice; nothing may be watched


class WatchedCall:
    def __init__(self, function: Any, watches: dict[Watch, int | None]) -> None:
        self.function, self.watches = function, watches
        self._handles = {id(handle) for watch in watches for handle in watch.handles}
        self._may_wait = function_may_wait(function)
        for watch in watches:
            hooks.acquire(watch)
            weakref.finalize(self, hooks.release, watch).atexit = False

    def accepts(self, arguments: Sequence[Any]) -> bool:
        """False if a table also arrives as an argument, or in a dataset. The ops that take those were not rewritten."""
        keys = list(map(id, arguments))
        is_repeated = sum(map(self._handles.__contains__, keys)) != len(self._handles)
        if is_repeated or any(watch.carriers and not watch.carriers.keys().isdisjoint(keys) for watch in self.watches):
            logging.log_first_n(logging.WARNING, _ALIASED, 1)
            return False
        return True

    def __call__(self, arguments: Sequence[Any]) -> Any:
        own, token = self.watches, object()
        others = [watch for watch in watching(arguments) if watch not in own]

        def flush_exposed() -> None:
            make_plain([watch for watch in own if watch.is_exposed], None)

        def begin() -> None:
            make_plain(others, arguments)
            flush_exposed()
            for watch, steps in own.items():
                watch.before_call(steps)
                watch.running[token] = steps

        def run() -> Any:
            try:
                locked([*own, *others], begin) if self._may_wait else begin()
                results = hooks.call_unhooked(self.function, arguments)
                if others:
                    escapes.follow_call(others, self.function, results)
                return results
            finally:
                locked(own, end) if self._may_wait else end()

        def end() -> None:
            for watch in own:
                watch.after_call(token)
            flush_exposed()

        # A handler that wrote a table between `begin` and the graph would void what `begin` prepared.
        results = undisturbed(lambda: long_visit(others, run)) if self._may_wait else locked([*own, *others], run)
        return self.function.function_type.pack_output(results)
