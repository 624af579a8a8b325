"""Installs shims while graphfix traces. They act only on what is being built for that trace."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import tensorflow as tf
from absl import logging

from graphfix import _tf
from graphfix._engine.options import Options
from graphfix._log.drawing import draw_line
from graphfix._log.remarks import Remark
from graphfix._source import Line, user_line
from graphfix._tracing.attempts import Attempt
from graphfix._tracing.patching import patch

_ATTRIBUTE = "_graphfix_session"


@dataclass(frozen=True, eq=False)
class Shim:
    """`replacement(original, *args, **kwargs)` runs in place of `module.name`, unless `rule` is disabled."""

    module: str
    name: str
    replacement: Callable[..., Any]
    rule: str | None = None
    probe: Callable[[Any], None] | None = None  # given the library, uses it in a way that must reach this shim
    needed_by: tuple[str, ...] = ()  # the rules, besides `rule`, that are turned off if it does not take

    @property
    def library(self) -> str:
        return self.module.partition(".")[0]

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass
class Session:
    """One trace."""

    options: Options
    remarks: list[Remark] = field(default_factory=list)
    reached: set[Shim] = field(default_factory=set)  # the shims that were called, and returned
    mirror: Any = None  # see mirror.py
    shared: dict[Any, Any] = field(default_factory=dict)  # tensors of the step's own graph that shims use again
    attempt: Attempt = field(default_factory=Attempt)
    _places: dict[Remark, tuple[Any, int]] = field(default_factory=dict)  # a graph, and a position among its ops

    def note(
        self,
        rule: str,
        outcome: str,
        message: str,
        advice: str = "",
        line: Line | None = None,
        at: Any = None,
        effect: str = "",
    ) -> None:
        """`at` is the tf.Operation to draw; by default, those that are being traced."""
        file, number = line or current_line() or (None, None)
        self.remarks.append(Remark(rule, outcome, message, advice, file, number, effect=effect))
        if not tf.executing_eagerly():
            graph = tf.compat.v1.get_default_graph() if at is None else at.graph
            position = graph.version if at is None else graph.get_operations().index(at)
            self._places.setdefault(self.remarks[-1], (graph, position))

    def draw(self) -> None:
        """Once the trace is whole, give each note a drawing of what its line became."""
        drawn, operations = {}, cache(lambda graph: graph.get_operations())
        for remark, (graph, position) in self._places.items():
            repaired = remark.outcome == "repaired"
            drawing = draw_line(operations(graph), position, (remark.file, remark.line), repaired)
            side: dict[str, Any] = {"after" if repaired else "before": drawing}
            drawn[remark] = replace(remark, **side)
        self.remarks[:] = [drawn.get(remark, remark) for remark in self.remarks]
        self._places.clear()


class _State(threading.local):
    eager_session: Session | None = None


_state = _State()
_lock = threading.Lock()
_installed: dict[Shim, tuple[int, Callable[[], None]]] = {}  # how many traces use each, and how to remove it
_failures: dict[Shim, str] = {}  # for each shim that was checked: why it does not take, or ""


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
    """Make the shims act on the default graph or, under `run_functions_eagerly`, on this thread.

    The session's options leave out whatever depends on a shim that does not take, and its log says so.
    """
    failed, session = failed_shims(shims), Session(options)
    for shim, why in failed.items():
        _do_without(shim, why, session)
    with _active([shim for shim in shims if _is_loaded(shim.library) and shim not in failed], session):
        yield session
    session.draw()
    session.mirror = None
    session.shared.clear()


def failed_shims(shims: Sequence[Shim]) -> dict[Shim, str]:
    """The shims that do not take in the installed releases, and why. Each is tried once in a process."""
    if fresh := [shim for shim in shims if shim not in _failures and _is_loaded(shim.library)]:
        # A new thread is outside the caller's graph, tapes, strategy and name scopes, so it leaves no mark on them.
        thread = threading.Thread(target=lambda: _failures.update(_try_out(fresh)), name="graphfix probes")
        thread.start()
        thread.join()
        for shim in fresh:
            if _failures.setdefault(shim, "it could not be tried"):
                logging.warning("graphfix cannot intercept %s: %s. Run `graphfix doctor`.", shim, _failures[shim])
    return {shim: _failures[shim] for shim in shims if _failures.get(shim)}


def _is_loaded(library: str) -> bool:
    """Whether a step can be using the library. Keras on another backend builds no TensorFlow ops."""
    return library in sys.modules and (library != "keras" or sys.modules[library].backend.backend() == "tensorflow")


def _try_out(shims: Sequence[Shim]) -> dict[Shim, str]:
    failures = dict.fromkeys(shims, "")
    for shim in shims:
        try:
            with _installing([shim]):
                pass
        except (ImportError, AttributeError) as error:
            failures[shim] = f"it is missing, or is not a Python function ({error})"
    usable, session = [shim for shim in shims if not failures[shim]], Session(Options())
    for probe, library in dict.fromkeys((shim.probe, shim.library) for shim in usable if shim.probe):
        failure = _run_probe(probe, library, usable, session)
        if failure and _run_probe(probe, library, (), Session(Options())):
            continue  # it fails without the shims too, under some global setting, and so says nothing about them
        for shim in usable:
            if (shim.probe, shim.library) == (probe, library) and shim not in session.reached:
                failures[shim] = failure or "calls no longer pass through it"
    return failures


def _run_probe(probe: Callable[[Any], None], library: str, shims: Sequence[Shim], session: Session) -> str:
    """What it raised, if anything."""
    try:
        with _tf.context.eager_mode(), _tf.FuncGraph("probe").as_default(), _active(shims, session):
            probe(sys.modules[library])
    except Exception as error:
        logging.vlog(1, "graphfix: the probe %s failed", probe.__name__, exc_info=True)
        return f"trying it raised {type(error).__name__}: {str(error).strip()[-200:]}"
    return ""


def _do_without(shim: Shim, why: str, session: Session) -> None:
    options, off = session.options, [name for name in (shim.rule, *shim.needed_by) if name]
    session.options = replace(options, disable=options.disable.union(off), may_keep_state=False)
    library = "TensorFlow" if shim.library == "tensorflow" else "Keras"
    loss = f"These repairs are off: {', '.join(off)}. " if off else ""
    message = f"graphfix cannot intercept {shim} in this release of {library}: {why}. {loss}No row is deferred."
    advice = f"Run `graphfix doctor`, and install a release of {library} that graphfix supports."
    session.remarks.append(Remark("doctor", "warning", message, advice))


@contextlib.contextmanager
def _active(shims: Sequence[Shim], session: Session) -> Iterator[None]:
    outer = _state.eager_session
    if tf.executing_eagerly():
        _state.eager_session = session
    else:
        setattr(tf.compat.v1.get_default_graph(), _ATTRIBUTE, session)
    try:
        with _installing(shims):
            yield
    finally:
        _state.eager_session = outer


@contextlib.contextmanager
def _installing(shims: Sequence[Shim]) -> Iterator[None]:
    """Traces on several threads share one installation. An error part of the way leaves nothing behind."""
    held = []
    try:
        with _lock:
            for shim in shims:
                users, undo = _installed.get(shim) or (0, patch(shim.module, shim.name, partial(_dispatcher, shim)))
                _installed[shim] = users + 1, undo
                held.append(shim)
        yield
    finally:
        with _lock:
            for shim in reversed(held):
                users, undo = _installed.pop(shim)
                if users > 1:
                    _installed[shim] = users - 1, undo
                else:
                    undo()


def _dispatcher(shim: Shim, original: Callable[..., Any]) -> Callable[..., Any]:
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        session = current_session()
        if session is None or shim.rule in session.options.disable:
            return original(*args, **kwargs)
        result = shim.replacement(original, *args, **kwargs)
        session.reached.add(shim)
        return result

    return _tf.autograph_api.autograph_artifact(dispatch)  # or AutoGraph would convert an operator that was added
