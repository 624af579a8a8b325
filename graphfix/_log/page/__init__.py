"""The log as one HTML page. The text is written here; page.js filters it and draws subgraphs as they come into view.

dagre.min.js is the graph layout library @dagrejs/dagre 3.1.5, under the MIT licence in dagre.min.js.LEGAL.txt.
"""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from html import escape
from importlib import resources
from typing import Any


def page(summary: str, remarks: Sequence[dict[str, Any]]) -> str:
    script = _asset("page.js")
    if any("before" in remark or "after" in remark for remark in remarks):
        script = _asset("dagre.min.js.LEGAL.txt") + _asset("dagre.min.js") + script
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    headline, _, details = summary.partition("\n")
    filters = f'<nav>{_filter("outcome", remarks)}{_filter("rule", remarks)}<output id="shown"></output></nav>'
    document = f"""<!doctype html>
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
{"".join(map(_article, remarks))}
</main>
<script>{script}</script>
</body>
</html>
"""
    return document.encode(errors="replace").decode()  # a file's name may hold bytes that are not UTF-8


def frame(document: str, remarks: int) -> str:
    """For a notebook: the page in a frame, so that neither's styles or scripts reach the other."""
    style = f"width: 100%; height: {min(200 + 440 * remarks, 720)}px; border: 0; resize: vertical"
    return f'<iframe title="graphfix log" sandbox="allow-scripts" style="{style}" srcdoc="{escape(document)}"></iframe>'


def _asset(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _filter(key: str, remarks: Sequence[dict[str, Any]]) -> str:
    counts = sorted(Counter(remark[key] for remark in remarks).items())
    options = "".join(f'<option value="{escape(name)}">{escape(name)} ({count})</option>' for name, count in counts)
    return f'<label>{key.title()} <select id="{key}"><option value="">all</option>{options}</select></label>'


def _article(remark: dict[str, Any]) -> str:
    rule, outcome = escape(remark["rule"]), escape(remark["outcome"])
    place = escape(f"{remark['file']}:{remark['line']}" if remark["file"] else "no source line")
    parts = [f'<h2><b>{outcome}</b> {rule} <span class="place">{place}</span></h2>']
    if "source" in remark:
        parts.append(f"<pre><i>{escape(str(remark['line']))}</i><code>{escape(str(remark['source']))}</code></pre>")
    parts.append(f"<p>{escape(remark['message'])}</p>")
    if remark["advice"]:
        parts.append(f'<p class="advice"><b>Advice</b> {escape(remark["advice"])}</p>')
    captions = {"before": "Before", "after": "After"}
    if not captions.keys() <= remark.keys():
        captions = {"before": "Where (the graph is unchanged)", "after": "After (traced this way from the start)"}
    figures = [
        f'<figure data-graph="{escape(json.dumps(remark[key]))}"><figcaption>{caption}</figcaption></figure>'
        for key, caption in captions.items()
        if key in remark
    ]
    if figures:
        parts.append(f'<div class="drawings">{"".join(figures)}</div>')
    return f'<article data-rule="{rule}" data-outcome="{outcome}">{"".join(parts)}</article>\n'
