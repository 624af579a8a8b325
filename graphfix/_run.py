"""`graphfix run`: runs a program as Python would, with graphfix enabled, and then says what was done."""

import atexit
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from typing import Any

from graphfix import _everywhere
from graphfix._errors import GraphfixError
from graphfix._files.source import quoted
from graphfix._log.report import Report

_SCREEN = 40  # lines


def check(target: str, is_module: bool) -> None:
    """Raises GraphfixError if there is no such program. A module's parent packages are not imported for that."""
    if not is_module and not os.path.exists(target):
        raise GraphfixError(f"There is no script {quoted(target)}. To run a module, write -m before its name.")
    package = target.partition(".")[0]
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(target))
    if is_module and not (package.isidentifier() and importlib.util.find_spec(package)):
        raise GraphfixError(f"There is no module {target!r}.")


def run(
    target: str, is_module: bool, arguments: Sequence[str], options: dict[str, Any], finish: Callable[[Report], None]
) -> None:
    """Whatever the program raises is left to Python, which prints it and sets the exit status."""
    process = os.getpid()
    # Registered first, this runs last: after the program's threads have ended, and after its own exit handlers.
    atexit.register(lambda: finish(Report.of(_everywhere.everything)) if os.getpid() == process else None)
    _everywhere.start(_everywhere.Enabled(options))
    sys.argv[:] = [target, *arguments]
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


def on_one_screen(report: Report) -> str:
    lines = str(report).split("\n")
    if len(lines) <= _SCREEN:
        return str(report)
    rest = f"... and {len(lines) - _SCREEN + 1:,} more lines. --html FILE has them all."
    return "\n".join([*lines[: _SCREEN - 1], rest])
