"""Installs shims while graphfix traces. They act only on what is being built for that trace."""

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._engine.options import Options
from graphfix._log.drawing import draw_line
from graphfix._log.report import Remark
from graphfix._source import Line, user_line

_ATTRIBUTE = "_graphfix_session"


@dataclass(frozen=True)
class Shim:
    """`replacement(original, *args, **kwargs)` runs in place of `module.name`, unless `rule` is disabled.

    The function's code is swapped, not its name, so earlier `from ... import` aliases are caught too. A missing
    operator of a class is added. A module that is not imported, or has no such name, is passed over.
    """

    module: str
    name: str
    replacement: Callable[..., Any]
    rule: str | None = None


@dataclass
class Session:
    """One trace."""

    options: Options
    remarks: list[Remark] = field(default_factory=list)
    _places: dict[Remark, tuple[Any, int]] = field(default_factory=dict)  # a graph, and a position among its ops

    def note(
        self, rule: str, outcome: str, message: str, advice: str = "", line: Line | None = None, at: Any = None
    ) -> None:
        """`at` is the tf.Operation to draw; by default, those that are being traced."""
        file, number = line or current_line() or (None, None)
        self.remarks.append(Remark(rule, outcome, message, advice, file, number))
        if not tf.executing_eagerly():
            graph = tf.compat.v1.get_default_graph() if at is None else at.graph
            position = graph.version if at is None else graph.get_operations().index(at)
            self._places.setdefault(self.remarks[-1], (graph, position))

    def draw(self) -> None:
        """Once the trace is whole, give each note a drawing of what its line became."""
        for remark, (graph, position) in self._places.items():
            repaired = remark.outcome == "repaired"
            drawing = draw_line(graph.get_operations(), position, (remark.file, remark.line), repaired)
            side: dict[str, Any] = {"after" if repaired else "before": drawing}
            self.remarks[self.remarks.index(remark)] = replace(remark, **side)
        self._places.clear()


class _State(threading.local):
    eager_session: Session | None = None


_state = _State()
_lock = threading.Lock()
_installed: dict[Shim, tuple[int, Callable[[], None]]] = {}


def current_line() -> Line | None:
    return user_line(_tf.tf_stack.extract_stack())


def current_session() -> Session | None:
    """The trace that the default graph belongs to. Following the graph includes a strategy's replica threads."""
    if tf.executing_eagerly():
        return _state.eager_session
    graph = tf.compat.v1.get_default_graph()
    while graph is not None and not hasattr(graph, _ATTRIBUTE):
        graph = getattr(graph, "outer_graph", None)
    return getattr(graph, _ATTRIBUTE, None)


def session_of(graph: Any) -> Session | None:
    return getattr(graph, _ATTRIBUTE, None)


@contextlib.contextmanager
def shimmed(shims: Sequence[Shim], options: Options) -> Iterator[Session]:
    """Make the shims act on the default graph or, under `run_functions_eagerly`, on this thread."""
    session, outer = Session(options), _state.eager_session
    if tf.executing_eagerly():
        _state.eager_session = session
    else:
        setattr(tf.compat.v1.get_default_graph(), _ATTRIBUTE, session)
    with _lock:
        for shim in shims:
            users, undo = _installed.get(shim) or (0, _install(shim))
            _installed[shim] = users + 1, undo
    try:
        yield session
        session.draw()
    finally:
        _state.eager_session = outer
        with _lock:
            for shim in reversed(shims):
                users, undo = _installed.pop(shim)
                if users > 1:
                    _installed[shim] = users - 1, undo
                else:
                    undo()


def _install(shim: Shim) -> Callable[[], None]:
    *path, name = shim.name.split(".")
    owner: Any = sys.modules.get(shim.module)
    for step in path:
        owner = getattr(owner, step, None)
    if owner is None:
        return lambda: None
    if not hasattr(owner, name):
        if not name.startswith("__"):
            return lambda: None
        setattr(owner, name, _dispatcher(shim, lambda *_: NotImplemented))
        return lambda: delattr(owner, name)
    target = inspect.unwrap(getattr(owner, name))
    code = target.__code__
    original = types.FunctionType(code, target.__globals__, target.__name__, target.__defaults__, target.__closure__)
    original.__kwdefaults__ = target.__kwdefaults__
    template = _trampoline(len(code.co_freevars))
    dispatch = _dispatcher(shim, original)
    target.__code__ = template.replace(co_consts=tuple(dispatch if c == "dispatch" else c for c in template.co_consts))
    return lambda: setattr(target, "__code__", code)


def _dispatcher(shim: Shim, original: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        session = current_session()
        if session is None or shim.rule in session.options.disable:
            return original(*args, **kwargs)
        return shim.replacement(original, *args, **kwargs)

    return tf.autograph.experimental.do_not_convert(dispatch) if shim.name.endswith("__") else dispatch


@functools.cache
def _trampoline(free_variables: int) -> types.CodeType:
    """Code that calls its constant "dispatch". A function's new code must have as many free variables as the old."""
    names = ", ".join(f"cell{i}" for i in range(free_variables))
    source = (
        f"def outer({names}):\n"
        f"    def shim(*args, **kwargs):\n"
        f"        if args is None: [{names}]\n"
        f"        call = 'dispatch'\n"
        f"        return call(*args, **kwargs)\n"
    )
    outer = compile(source, "<graphfix shim>", "exec").co_consts[0]
    return next(constant for constant in outer.co_consts if isinstance(constant, types.CodeType))
