"""Finds the user's own line in a stack trace."""

import itertools
import os
import re
import traceback
from collections.abc import Iterable
from typing import Any

Line = tuple[str, int]

_LIBRARY = re.compile(
    r"[/\\](tensorflow[/\\](python|core|compiler|_api)|(keras|tf_keras)[/\\]src|optree)[/\\]"
    r"|__autograph_generated_file|^<(frozen|graphfix)|[/\\]python[\d.]+[/\\](contextlib|threading|functools)\.py$"
)
_WRAPPER = re.compile(r"[/\\](util|autograph)[/\\]|weak_tensor_ops|^<")
_PACKAGE = os.path.dirname(os.path.abspath(__file__))
_OWN = (_PACKAGE + os.sep, os.path.realpath(os.path.join(_PACKAGE, "passes")) + os.sep)


def user_line(frames: Iterable[Any] | None) -> Line | None:
    """The innermost frame outside TensorFlow, Keras and graphfix. Frames come outermost first."""
    for frame in reversed(list(frames or ())):
        if not _is_library(frame):
            return frame.filename, frame.lineno
    return None


def called_by_user(frames: Iterable[Any]) -> str:
    """The name of the library function that the user's line called."""
    inner = reversed(list(itertools.takewhile(_is_library, reversed(list(frames)))))
    return next((frame.name for frame in inner if not _WRAPPER.search(frame.filename)), "")


def _is_library(frame: Any) -> bool:
    return bool(_LIBRARY.search(frame.filename) or frame.filename.startswith(_OWN))


def describe(line: Line | None) -> str:
    """A phrase for an error message: where the line is and what it says."""
    if line is None:
        return "at an unknown line"
    text = traceback.FrameSummary(*line, "").line
    return f"at {line[0]}:{line[1]}" + (f" (`{text}`)" if text else "")


def is_own(file: str) -> bool:
    return file.startswith((*_OWN, "<graphfix"))
