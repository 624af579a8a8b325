"""The order and the groups in which a reader is shown a log. The text and the page share them."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from graphfix._log.remarks import ERROR, GUARD, RESULTS, Remark, TableRecord, counted

Item = TypeVar("Item")

# What sets a message apart from others of its kind: a quoted name, with any size after it, or a size or count.
_SIZE = r"[\d?](?:[\d,]*\d)?(?: x [\d?](?:[\d,]*\d)?)*"
_PARTICULARS = re.compile(rf"(?<!\w)(?:(?:'[^'\s][^']*'|`[^`]+`)(?: \({_SIZE}\))?|{_SIZE}(?!\w))")
_VERBS = {"one pass": ("takes", "take")}


@dataclass(frozen=True)
class TableGroup:
    """Tables that are updated in the same way for the same cause, largest first."""

    members: list[tuple[TableRecord, Remark]]

    @property
    def first(self) -> TableRecord:
        return self.members[0][0]

    @property
    def elements(self) -> int:
        return sum(table.elements for table, _ in self.members)

    @property
    def heading(self) -> str:
        verb = _VERBS.get(self.first.method, ("is", "are"))[len(self.members) > 1]
        return f"{counted(len(self.members), 'table')} {verb} {self.first.method}: {self.first.cause}".rstrip(": ")


def table_groups(remarks: Iterable[Remark]) -> list[TableGroup]:
    """The largest group first. A table that two traces update in the same way is listed once."""
    tables = [(remark.table, remark) for remark in remarks if remark.table]
    members = sorted((same[0] for same in _grouped(tables, lambda pair: pair[0])), key=lambda pair: -pair[0].elements)
    groups = _grouped(members, lambda member: (member[0].method, member[0].cause))
    return sorted(map(TableGroup, groups), key=lambda group: -group.elements)


def remark_groups(remarks: Iterable[Remark]) -> list[list[Remark]]:
    """Remarks that differ only in names, sizes and lines. Of declines and warnings, the costliest are on top."""
    by_size = sorted(remarks, key=lambda remark: -_elements([remark]))
    return sorted(_grouped(by_size, _kind), key=_precedence)


def particulars(remark: Remark, first: Remark) -> str:
    """What tells a remark from the first of its group."""
    if remark.table:
        words = [remark.table.label]
    else:
        pairs = zip(_PARTICULARS.findall(remark.message), _PARTICULARS.findall(first.message))
        words = [own for own, other in pairs if own != other]
    return " ".join(words + ([f"at {remark.place}"] if remark.place not in ("", first.place) else []))


def _kind(remark: Remark) -> Hashable:
    table = remark.table
    what = (table.method, table.cause) if table and table.cause else _PARTICULARS.sub("", remark.message)
    return remark.outcome, remark.rule, what, _PARTICULARS.sub("", remark.advice)


def _precedence(group: Sequence[Remark]) -> tuple[int, bool, int]:
    """A table that is declined without advice is too small to matter. What is not about a table has no known cost."""
    first = group[0]
    if first.outcome == "repaired":
        return {ERROR: -2, RESULTS: -1, GUARD: 2}.get(first.effect, 1), False, 0
    return 0, bool(first.table and not first.advice), -_elements(group)


def _elements(remarks: Sequence[Remark]) -> int:
    return sum(remark.table.elements for remark in remarks if remark.table)


def _grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())
