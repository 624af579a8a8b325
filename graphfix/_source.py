"""Finds the user's own line in a stack trace."""

import itertools
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from typing import Any

Line = tuple[str, int]

_LIBRARY = re.compile(
    r"[/\\](tensorflow[/\\](python|core|compiler|_api)|(keras|tf_keras)[/\\]src|optree)[/\\]"
    r"|__autograph_generated_file|^<(frozen|graphfix)|[/\\]python[\d.]+[/\\](contextlib|threading|functools)\.py$"
)
_SPELLINGS = {"Select": "tf.where", "Mul": "product", "RealDiv": "division", "Pow": "power", "Add": "addition"}
_SPELLINGS |= {"Sqrt": "square root", "MatMul": "matrix product", "BatchMatMul": "matrix product", "Sub": "subtraction"}
_SPELLINGS |= {"StridedSlice": "slice", "MulNoNan": "product", "AddN": "addition"}
_SPELLINGS |= {"If": "conditional", "StatelessIf": "conditional", "While": "loop", "StatelessWhile": "loop"}
_WRAPPER = re.compile(r"[/\\](util|autograph)[/\\]|weak_tensor_ops|^<")
_INSTALLED = tuple({sysconfig.get_path(name) + os.sep for name in ("platlib", "purelib", "scripts", "stdlib")})
_PACKAGE = os.path.dirname(os.path.abspath(__file__))
_OWN = (_PACKAGE + os.sep, os.path.realpath(os.path.join(_PACKAGE, "passes")) + os.sep)


def user_line(frames: Iterable[Any] | None) -> Line | None:
    """The innermost frame of the user's own code, or else of any package but the frameworks. Outermost come first."""
    own = [frame for frame in reversed(list(frames or ())) if not _is_library(frame)]
    found = next((frame for frame in own if not frame.filename.startswith(_INSTALLED)), own[0] if own else None)
    return None if found is None else (found.filename, found.lineno)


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


def as_written(op: str) -> str:
    """What a user would call an op: "log" for Log, and "tf.where" for SelectV2."""
    name = re.sub(r"V\d$", "", op)
    return _SPELLINGS.get(name) or re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()


def an_op(op: str) -> str:
    name = as_written(op)
    return f"{'an' if name[0] in 'aeiou' else 'a'} {name}"
