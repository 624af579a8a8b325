"""The log, as data."""

import json
import textwrap
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass

FORMAT_VERSION = 1
OUTCOMES = ("repaired", "declined", "warning")


@dataclass(frozen=True)
class Remark:
    rule: str
    outcome: str
    message: str
    advice: str = ""
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        place = f" at {self.file}:{self.line}" if self.file else ""
        paragraphs = [self.message, *([f"Advice: {self.advice}"] if self.advice else [])]
        body = [
            textwrap.fill(line, 100, initial_indent="    ", subsequent_indent="    ", break_long_words=False)
            for paragraph in paragraphs
            for line in paragraph.splitlines()
        ]
        return "\n".join([f"{self.outcome} [{self.rule}]{place}", *body])


class Report:
    """What was repaired, what was declined and why. A remark that repeats is kept once."""

    def __init__(self, remarks: Iterable[Remark] = ()) -> None:
        self.remarks: list[Remark] = list(dict.fromkeys(remarks))

    def _summary(self) -> str:
        counts = Counter(remark.outcome for remark in self.remarks)
        words = {"warning": "warning" if counts["warning"] == 1 else "warnings"}
        parts = [f"{counts[outcome]} {words.get(outcome, outcome)}" for outcome in OUTCOMES if counts[outcome]]
        return ", ".join(parts) or "nothing to repair"

    def __str__(self) -> str:
        return "\n".join([f"graphfix: {self._summary()}", *map(str, self.remarks)])

    __repr__ = __str__

    def to_json(self) -> str:
        remarks = [asdict(remark) for remark in self.remarks]
        return json.dumps({"version": FORMAT_VERSION, "remarks": remarks}, indent=2)
