"""The log as text: a summary of the tables, one entry for each group of like remarks, and a line for the guards."""

from collections.abc import Iterator, Sequence

from graphfix._log.outline import TableGroup, particulars, remark_groups, table_groups
from graphfix._log.remarks import ERROR, GUARD, RESULTS, Remark, counted, indented, one_line

_ALL_TABLES = 10  # a model with more shows only the largest few of each group
_FEW = 3
_WIDEST = 60  # a column is not widened further for one long name or size
_MOST_NAMED = 12  # of a group of declines or warnings, each of which may need the user's attention


def lines(remarks: Sequence[Remark]) -> Iterator[str]:
    """What the user will notice comes first: errors that were mended, results that changed, and tables."""
    yield from _entries([remark for remark in remarks if remark.effect in (ERROR, RESULTS)])
    yield from _summary(table_groups(remarks))
    yield from _entries([remark for remark in remarks if remark.effect not in (ERROR, RESULTS, GUARD)])
    yield from _guards([remark for remark in remarks if remark.effect == GUARD])


def _guards(guards: Sequence[Remark]) -> Iterator[str]:
    places = list(dict.fromkeys(f"[{x.rule}]" + (f" at {x.place}" if x.place else "") for x in guards))
    if guards:
        yield f"{counted(len(guards), 'guard')} against NaN and overflow, which may never need to act:"
        yield from indented(one_line("; ".join(places[:_MOST_NAMED])) + ("; ..." if places[_MOST_NAMED:] else ""))


def _entries(remarks: Sequence[Remark]) -> Iterator[str]:
    for first, *others in remark_groups(remarks):
        yield str(first)
        if others:
            most = 0 if first.table else _FEW if first.outcome == "repaired" else _MOST_NAMED  # tables are listed above
            named = [words for other in others[:most] if (words := particulars(other, first))]
            listing = f": {'; '.join(named)}{'; ...' if others[most:] else '.'}" if named else "."
            yield from indented(f"And {len(others):,} more like it{listing}")


def _summary(groups: Sequence[TableGroup]) -> Iterator[str]:
    most = _ALL_TABLES if sum(len(group.members) for group in groups) <= _ALL_TABLES else _FEW
    shown = [table for group in groups for table, _ in group.members[:most]]
    names = min(max((len(table.name or "unnamed") for table in shown), default=0), _WIDEST)
    sizes = min(max((len(table.size) for table in shown), default=0), _WIDEST)
    for group in groups:
        heading, *rest = indented(group.heading)
        yield from (heading.lstrip(), *rest)
        for table, remark in group.members[:most]:
            yield one_line(f"    {table.name or 'unnamed':{names}}  {table.size:>{sizes}}  {remark.place}").rstrip()
        if smaller := [table.size for table, _ in group.members[most:]]:
            yield f"    and {len(smaller):,} more, of {' down to '.join(dict.fromkeys([smaller[0], smaller[-1]]))}"
