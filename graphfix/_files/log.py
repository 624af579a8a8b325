"""Reads a report's JSON back, without TensorFlow."""

import json
from pathlib import Path
from typing import Any

from graphfix._errors import GraphfixError
from graphfix._files.source import quoted, read_bytes
from graphfix._log.remarks import OUTCOMES, Remark, TableRecord
from graphfix._log.report import FORMAT_VERSION, Report

_MOST_BYTES = 256 << 20
_MOST_DEPTH = 32
_ADVICE = "Write it again with --report or Report.to_json()."

_REQUIRED: dict[str, type] = {"rule": str, "outcome": str, "message": str}
_OPTIONAL = {"advice": str, "file": str, "line": int, "source": str, "before": dict, "after": dict, "table": dict}
_OPTIONAL |= {"effect": str, "node": str}
_TABLE: dict[str, type] = {"name": str, "shape": list, "method": str, "cause": str}
_TOTALS = {"summary": str, "skipped": int}


def read_log(path: Path) -> dict[str, Any]:
    """The checked JSON as it was written, with any fields that this release does not know."""
    try:
        data = json.loads(read_bytes(path, _MOST_BYTES, _ADVICE))
        _check(data)
    except GraphfixError:
        raise
    except RecursionError:
        cause = f"it nests past the limit of {_MOST_DEPTH} levels"
    except ValueError as error:
        cause = str(error)[:200]
    else:
        return data
    raise GraphfixError(f"{quoted(path)} is not a readable graphfix report: {cause}. {_ADVICE}")


def _check(data: Any) -> None:
    _check_depth(data, _MOST_DEPTH)
    _check_fields(data, {"version": int, "remarks": list}, _TOTALS, "it")
    if data["version"] != FORMAT_VERSION:
        raise ValueError(f"its version is {data['version']}, and this release reads version {FORMAT_VERSION}")
    for number, remark in enumerate(data["remarks"], 1):
        _check_fields(remark, _REQUIRED, _OPTIONAL, f"remark {number}")
        if remark["outcome"] not in OUTCOMES:
            raise ValueError(f"the outcome of remark {number} is none of {', '.join(OUTCOMES)}")
        if (table := remark.get("table")) is not None:
            _check_fields(table, _TABLE, {}, f"the table of remark {number}")
            if not all(length is None or type(length) is int for length in table["shape"]):
                raise ValueError(f"the table of remark {number} has a shape that is not whole numbers")


def _check_depth(item: Any, room: int) -> None:
    if isinstance(item, dict | list):
        if room == 0:
            raise RecursionError
        for child in item.values() if isinstance(item, dict) else item:
            _check_depth(child, room - 1)


def _check_fields(item: Any, required: dict[str, type], optional: dict[str, type], subject: str) -> None:
    if not isinstance(item, dict):
        raise ValueError(f"{subject} is not an object")
    for name, kind in (required | optional).items():
        if type(item.get(name)) is not kind and (name in required or item.get(name) is not None):
            raise ValueError(f"{subject} has no {name!r} of type {kind.__name__}")


def to_report(data: dict[str, Any]) -> Report:
    """No file that the log names is opened: a line's text comes from the log, or is left out."""
    known = _REQUIRED | _OPTIONAL
    given = [{key: item[key] for key in known if item.get(key) is not None} for item in data["remarks"]]
    for fields in given:
        if table := fields.get("table"):
            fields["table"] = TableRecord(table["name"], tuple(table["shape"]), table["method"], table["cause"])
    report = Report((Remark(**{"source": "", **fields}) for fields in given), data.get("summary") or "")
    report.skipped = data.get("skipped") or 0
    return report
