"""The records of which a log is made."""

import linecache
import os
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, SupportsInt

OUTCOMES = ("repaired", "declined", "warning")
# What a user will notice of a repair: it mends an error, changes results, or is a guard that may never act.
ERROR, RESULTS, GUARD = "error", "results", "guard"
METHODS = ("sparse", "one pass", "dense")

_MOST_ELEMENTS = 2**63  # no tensor has as many
# Control characters, separators of lines, marks that turn the direction of text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

Drawing = dict[str, Any]  # {"nodes": [{"op", "detail", "name", "role"}, ...], "edges": [[from, to], ...]}


@dataclass(frozen=True)
class TableRecord:
    """How a step updates one embedding table."""

    name: str  # its layer's path; empty where the graph does not say
    shape: tuple[int | None, ...]
    method: str = "dense"  # one of METHODS
    cause: str = ""  # why, as a clause that names no table, so that like tables can share it
    line: tuple[str, int] | None = None  # the file and line that made its layer

    @property
    def elements(self) -> int:
        """Capped, as multiplying out the shape in a damaged report could take hours."""
        count = 1
        for length in self.shape:
            count = min(count * abs(length or 1), _MOST_ELEMENTS)
        return count

    @property
    def size(self) -> str:
        return " x ".join("?" if length is None else f"{length:,}" for length in self.shape)

    @property
    def label(self) -> str:
        return f"{self.name!r} ({self.size})" if self.name else f"a {self.size} table"


@dataclass(frozen=True)
class Remark:
    rule: str
    outcome: str
    message: str
    advice: str = ""
    file: str | None = None
    line: int | None = None
    source: str | None = field(default=None, compare=False)  # the line's text; None: read it from the file
    before: Drawing | None = field(default=None, compare=False, repr=False)
    after: Drawing | None = field(default=None, compare=False, repr=False)
    skips: Callable[[], int] | None = field(default=None, repr=False)  # the live count of a guard's skipped steps
    table: TableRecord | None = None
    effect: str = ""  # ERROR, RESULTS, GUARD or nothing
    node: str = ""  # its function and node, where the graph has no source lines

    def __str__(self) -> str:
        heading = one_line(f"{self.outcome} [{self.rule}]" + (f" at {self.place}" if self.place else ""))
        return "\n".join([heading, *indented(self.message), *indented(self.advice and f"Advice: {self.advice}")])

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}" if self.file else self.node

    @property
    def source_text(self) -> str:
        if self.source is not None:
            return self.source
        if not (self.file and self.line) or (os.path.exists(self.file) and not os.path.isfile(self.file)):
            return ""
        return linecache.getline(self.file, self.line).strip()

    def as_dict(self) -> dict[str, Any]:
        data = {name: getattr(self, name) for name in ("rule", "outcome", "message", "advice", "file", "line")}
        table = self.table and {name: getattr(self.table, name) for name in ("name", "shape", "method", "cause")}
        extras = {"source": self.source_text, "table": table, "before": self.before, "after": self.after}
        extras |= {"effect": self.effect, "node": self.node}
        return data | {name: extra for name, extra in extras.items() if extra}


class Log(list[Remark]):
    """The remarks of all traces so far."""

    is_traced = False
    caveat = ""  # for the summary, where there is no remark


def printable(text: str) -> str:
    """Names come from the user's model or from a file, and must not steer a terminal."""
    return _UNPRINTABLE.sub("?", text)


def one_line(text: str) -> str:
    """A name or a path, which must not pass for another line of the log."""
    return printable(text).replace("\n", "?")


def indented(text: str) -> list[str]:
    wrapper = textwrap.TextWrapper(100, "    ", "    ", break_long_words=False, break_on_hyphens=False)
    return [
        line for paragraph in printable(text.replace("\r\n", "\n")).splitlines() for line in wrapper.wrap(paragraph)
    ]


def counted(count: SupportsInt, noun: str) -> str:
    return f"{int(count):,} {noun}{'' if count == 1 else 's'}"
