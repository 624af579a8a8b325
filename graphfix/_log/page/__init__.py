"""The log as one HTML page. The text is written here; page.js filters it and draws subgraphs as they come into view.

dagre.min.js is the graph layout library @dagrejs/dagre 3.1.5, under the MIT licence in dagre.min.js.LEGAL.txt.
"""

import base64
import hashlib
import html
import json
from collections import Counter
from collections.abc import Sequence
from importlib import resources

from graphfix._log.outline import TableGroup, remark_groups, table_groups
from graphfix._log.remarks import GUARD, Remark, printable

_ROWS_SHOWN = 4  # of a long list of like tables; the others are folded away


def page(summary: str, remarks: Sequence[Remark]) -> str:
    script = _asset("page.js")
    if any(remark.before or remark.after for remark in remarks):
        script = _asset("dagre.min.js.LEGAL.txt") + _asset("dagre.min.js") + script
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    headline, _, details = summary.partition("\n")
    filters = f'<nav>{_filter("outcome", remarks)}{_filter("rule", remarks)}<output id="shown"></output></nav>'
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'">
<title>graphfix: {escape(headline)}</title>
<style>{_asset("page.css")}</style>
</head>
<body>
<header><h1>graphfix <span>{escape(headline)}</span></h1>{filters if remarks else ""}</header>
<main>
{f"<pre>{escape(details)}</pre>" if details else ""}
{"".join(map(_tables, table_groups(remarks)))}
{"".join(map(_section, remark_groups(remarks)))}
</main>
<script>{script}</script>
</body>
</html>
"""


def frame(document: str, remarks: int) -> str:
    """For a notebook: the page in a frame, so that neither's styles or scripts reach the other."""
    source = html.escape(document)
    style = f"width: 100%; height: {min(200 + 440 * remarks, 720)}px; border: 0; resize: vertical"
    return f'<iframe title="graphfix log" sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'


def escape(text: str) -> str:
    """The page may be printed to a terminal, and a file's name may hold bytes that are not UTF-8."""
    return html.escape(printable(text))


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _filter(key: str, remarks: Sequence[Remark]) -> str:
    counts = sorted(Counter(getattr(remark, key) for remark in remarks).items())
    options = "".join(f'<option value="{escape(name)}">{escape(name)} ({count})</option>' for name, count in counts)
    return f'<label>{key.title()} <select id="{key}"><option value="">all</option>{options}</select></label>'


def _tables(group: TableGroup) -> str:
    rows = [
        f'<li><code>{escape(table.name or "unnamed")}</code><span class="size">{table.size}</span>'
        f'<span class="place">{escape(remark.place)}</span></li>'
        for table, remark in group.members
    ]
    shown = _ROWS_SHOWN if len(rows) > 2 * _ROWS_SHOWN else len(rows)
    rest = _folded(f"{len(rows) - shown:,} more", f"<ul>{''.join(rows[shown:])}</ul>") if rows[shown:] else ""
    content = f"<h2>{escape(group.heading)}</h2><ul>{''.join(rows[:shown])}</ul>{rest}"
    return f'<aside data-method="{escape(group.first.method)}">{content}</aside>\n'


def _section(group: Sequence[Remark]) -> str:
    first, *others = map(_article, group)
    rest = _folded(f"{len(others):,} more like it", "".join(others)) if others else ""
    kind = f'data-rule="{escape(group[0].rule)}" data-outcome="{escape(group[0].outcome)}"'
    return f'<section {kind} data-count="{len(group)}">{first}{rest}</section>\n'


def _folded(summary: str, content: str) -> str:
    return f"<details><summary>{summary}</summary>{content}</details>"


def _article(remark: Remark) -> str:
    place = f'<span class="place">{escape(remark.place or "no source line")}</span>'
    outcome = GUARD if remark.effect == GUARD else remark.outcome
    parts = [f"<h2><b>{escape(outcome)}</b> {escape(remark.rule)} {place}</h2>"]
    if source := remark.source_text:
        parts.append(f"<pre><i>{escape(str(remark.line))}</i><code>{escape(source)}</code></pre>")
    parts.append(f"<p>{escape(remark.message)}</p>")
    if remark.advice:
        parts.append(f'<p class="advice"><b>Advice</b> {escape(remark.advice)}</p>')
    captions = ("Before", "After")
    if not (remark.before and remark.after):
        captions = ("Where (the graph is unchanged)", "After (traced this way from the start)")
    figures = [
        f'<figure data-graph="{escape(json.dumps(drawing))}"><figcaption>{caption}</figcaption></figure>'
        for drawing, caption in zip((remark.before, remark.after), captions)
        if drawing
    ]
    if figures:
        parts.append(f'<div class="drawings">{"".join(figures)}</div>')
    return f"<article>{''.join(parts)}</article>\n"
