"""Calls a step whose graph keeps state beside its variables, such as deferred rows."""

import weakref
from collections.abc import Sequence
from typing import Any

from absl import logging

from graphfix._runtime import escapes, hooks
from graphfix._runtime.waiting import function_may_wait
from graphfix._runtime.watch import Watch, detoured, locked, long_visit, make_plain, undisturbed, watching

_ALIASED = "graphfix: a step was given an argument through which it may read its own table, so that call is dense."


class WatchedCall:
    def __init__(self, function: Any, watches: dict[Watch, int | None]) -> None:
        self.function, self.watches = function, watches
        self._handles = {id(handle) for watch in watches for handle in watch.handles}
        self._may_wait = function_may_wait(function)
        for watch in watches:
            hooks.acquire(watch)
            weakref.finalize(self, hooks.release, watch).atexit = False

    @property
    def is_outdated(self) -> bool:
        return any(watch.is_outdated for watch in self.watches)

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
        function, given, needed = detoured([] if self._may_wait else others, self.function, arguments)
        disturbed = others if needed is arguments else [watch for watch in watching(needed) if watch not in own]

        def flush_exposed() -> None:
            make_plain([watch for watch in own if watch.is_exposed], None)

        def begin() -> None:
            make_plain(disturbed, needed)
            flush_exposed()
            for watch, steps in own.items():
                watch.before_call(steps)
                watch.running[token] = steps

        def run() -> Any:
            try:
                locked([*own, *others], begin) if self._may_wait else begin()
                results = hooks.call_unhooked(function, given)
                if disturbed:
                    escapes.follow_call(disturbed, self.function, results)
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
