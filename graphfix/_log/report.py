"""The log, as data. This module must not import TensorFlow."""

import json
import linecache
import os
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from graphfix._log import page

FORMAT_VERSION = 1
OUTCOMES = ("repaired", "declined", "warning")

Drawing = dict[str, Any]  # {"nodes": [{"op", "detail", "name", "role"}, ...], "edges": [[from, to], ...]}


@dataclass(frozen=True)
class TableRecord:
    """How a step updates one embedding table."""

    name: str  # its layer's path; empty where the graph does not say
    shape: tuple[int | None, ...]
    method: str = "dense"  # "sparse", "one pass" or "dense"
    cause: str = ""  # why, as a clause that names no table, so that like tables can share it
    line: tuple[str, int] | None = None  # the file and line that made its layer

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

    def __str__(self) -> str:
        place = f" at {self.file}:{self.line}" if self.file else ""
        paragraphs = [self.message, *([f"Advice: {self.advice}"] if self.advice else [])]
        body = [
            textwrap.fill(line, 100, initial_indent="    ", subsequent_indent="    ", break_long_words=False)
            for paragraph in paragraphs
            for line in paragraph.splitlines()
        ]
        return "\n".join([f"{self.outcome} [{self.rule}]{place}", *body])

    @property
    def source_text(self) -> str:
        if self.source is not None:
            return self.source
        if not (self.file and self.line) or (os.path.exists(self.file) and not os.path.isfile(self.file)):
            return ""
        return linecache.getline(self.file, self.line).strip()

    def as_dict(self) -> dict[str, Any]:
        data = {name: getattr(self, name) for name in ("rule", "outcome", "message", "advice", "file", "line")}
        extras = {"source": self.source_text, "before": self.before, "after": self.after}
        return data | {name: extra for name, extra in extras.items() if extra}


class Report:
    """What was repaired, what was declined and why. A remark that repeats is kept once.

    `skipped` is the number of steps that `on_nonfinite` had dropped when the report was made. `differences` is
    filled in by `verify`: the largest difference in each result and variable.
    """

    def __init__(
        self, remarks: Iterable[Remark] = (), summary: str = "", differences: Mapping[str, float] | None = None
    ) -> None:
        remarks = list(remarks)
        self.remarks: list[Remark] = list(dict.fromkeys(replace(r, skips=None) if r.skips else r for r in remarks))
        self.skipped: int = sum(count() for count in {remark.skips for remark in remarks} if count)
        self.differences: dict[str, float] = dict(differences or {})
        self._given_summary = summary

    def _summary(self) -> str:
        counts = Counter(remark.outcome for remark in self.remarks)
        words = {"warning": "warning" if counts["warning"] == 1 else "warnings"}
        parts = [f"{counts[outcome]} {words.get(outcome, outcome)}" for outcome in OUTCOMES if counts[outcome]]
        if self.skipped:
            parts.append(f"{self.skipped} {'step' if self.skipped == 1 else 'steps'} skipped")
        return self._given_summary or ", ".join(parts) or "nothing to repair"

    def __str__(self) -> str:
        return "\n".join([f"graphfix: {self._summary()}", *map(str, self.remarks)])

    __repr__ = __str__

    def to_json(self) -> str:
        data = {"version": FORMAT_VERSION, "remarks": [remark.as_dict() for remark in self.remarks]}
        extras = {"summary": self._given_summary, "skipped": self.skipped}
        return json.dumps(data | {name: extra for name, extra in extras.items() if extra}, indent=2)

    def to_html(self) -> str:
        """One page that needs no network."""
        return page.page(self._summary(), [remark.as_dict() for remark in self.remarks])

    def _repr_html_(self) -> str:
        return page.frame(self.to_html(), len(self.remarks))
