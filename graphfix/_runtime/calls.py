"""Calls a step whose graph keeps state beside its variables, such as deferred rows."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from graphfix._runtime import hooks
from graphfix._runtime.waiting import function_may_wait
from graphfix._runtime.watch import Watch, locked, long_visit, make_plain, watching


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

    def __call__(self, arguments: Sequence[Any]) -> Any:
        own, token = self.watches, object()
        others = [watch for watch in watching(arguments) if watch not in own]
        # A variable that also arrives as an argument is used by ops that were not rewritten.
        aliased = sum(id(tensor) in self._handles for tensor in arguments) != len(self._handles)

        def exposed() -> list[Watch]:
            return [watch for watch in own if aliased or watch.is_exposed]

        def begin() -> None:
            make_plain(others, arguments)
            make_plain(exposed(), None)
            for watch, steps in own.items():
                watch.before_call(steps)
                watch.running[token] = steps

        def run() -> Any:
            try:
                locked([*own, *others], begin) if self._may_wait else begin()
                return hooks.call_unhooked(self.function, arguments)
            finally:
                locked(own, end) if self._may_wait else end()

        def end() -> None:
            for watch in own:
                watch.after_call(token)
            make_plain(exposed(), None)

        return long_visit(others, run) if self._may_wait else locked([*own, *others], run)
