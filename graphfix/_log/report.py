"""The log, as data. Nothing that this module imports may import TensorFlow."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace

from graphfix._log import page, text
from graphfix._log.remarks import GUARD, RESULTS, Log, Remark, counted, printable

FORMAT_VERSION = 1

_NOT_TRACED = """nothing was traced, so no graph was seen
  A function is traced when it is first called, and a model by its own fit, evaluate or predict.
  graphfix does not see a model that runs in a custom loop, inside an outer model, as a clone or
  with run_eagerly. Optimize the outermost step, or use graphfix.enable() or `graphfix run`."""


class Report:
    """What was repaired, what was declined and why. A remark that repeats is kept once.

    Attributes:
      remarks: Every remark, in the order in which it was made. The text and the page group and reorder them.
      skipped: The number of steps that `on_nonfinite` had dropped when the report was made.
      differences: From `verify`: the largest difference in each result and variable.
      unchecked: From `verify`: what it could not check, and why.
      timings: From `benchmark`: seconds and counts of steps, by name.
    """

    def __init__(
        self, remarks: Iterable[Remark] = (), summary: str = "", differences: Mapping[str, float] | None = None
    ) -> None:
        remarks = list(remarks)
        self.remarks: list[Remark] = list(dict.fromkeys(replace(r, skips=None) if r.skips else r for r in remarks))
        self.skipped: int = sum(count() for count in {remark.skips for remark in remarks} if count)
        self.differences: dict[str, float] = dict(differences or {})
        self.unchecked: list[str] = []
        self.timings: dict[str, float] = {}
        self._given_summary = summary

    @classmethod
    def of(cls, remarks: list[Remark]) -> "Report":
        """An empty log means that there is nothing to repair only if something was traced."""
        if remarks or not isinstance(remarks, Log):
            return cls(remarks)
        return cls(summary=remarks.caveat if remarks.is_traced else _NOT_TRACED)

    def _summary(self) -> str:
        counts = Counter(GUARD if remark.effect == GUARD else remark.outcome for remark in self.remarks)
        kinds = ("repaired", GUARD, "declined", "warning")
        parts = [counted(n, x) if x in (GUARD, "warning") else f"{n} {x}" for x in kinds if (n := counts[x])]
        parts += [f"{counted(self.skipped, 'step')} skipped"] if self.skipped else []
        changes = "; results differ from stock TensorFlow's" * any(x.effect == RESULTS for x in self.remarks)
        return self._given_summary or ", ".join(parts) + changes or "nothing to repair"

    def __str__(self) -> str:
        return "\n".join([f"graphfix: {printable(self._summary())}", *text.lines(self.remarks)])

    __repr__ = __str__

    def to_json(self) -> str:
        """Every remark, ungrouped."""
        data = {"version": FORMAT_VERSION, "remarks": [remark.as_dict() for remark in self.remarks]}
        extras = {"summary": self._given_summary, "skipped": self.skipped}
        extras |= {"unchecked": self.unchecked, "timings": self.timings}
        return json.dumps(data | {name: extra for name, extra in extras.items() if extra}, indent=2)

    def to_html(self) -> str:
        """One page that needs no network."""
        return page.page(self._summary(), self.remarks)

    def _repr_html_(self) -> str:
        return page.frame(self.to_html(), len(self.remarks))
