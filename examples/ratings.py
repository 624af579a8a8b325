"""Reads a table of ratings, or makes one up."""

import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from text_files import InputError, read_text

Row = tuple[int, list[str]]  # a line's number and its cells

_HEADINGS = {
    "user": r"(user|customer|reviewer|member)(id)?|uid",
    "item": r"(item|movie|product|book|song|anime|business)(id)?|iid|isbn|asin",
    "rating": r"(book|user)?(rating|score)s?|stars|overall",
}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "none", "null", r"\n"}


@dataclass(frozen=True)
class Ratings:
    users: np.ndarray  # for each rating, an index into user_names
    items: np.ndarray
    scores: np.ndarray
    user_names: Sequence[object]
    item_names: Sequence[object]
    skipped: Sequence[int] = ()  # the lines that lack a user, an item or a rating


def read_ratings(path: Path, columns: Sequence[str] | None = None) -> Ratings:
    """`columns` gives the user, item and rating columns, by heading or by number from 1."""
    try:
        rows = _rows(read_text(path), path)
        first, places = _layout(rows, columns)
        users: dict[str, int] = {}
        items: dict[str, int] = {}
        found, skipped = [], []
        header, width = rows[first - 1][1] if first else None, max(len(cells) for _, cells in rows[: first + 1])
        for line, cells in rows[first:]:
            if any(cells[width:]):
                raise InputError(f"Line {line} of {path} has too many cells. Quote a value that holds the separator.")
            user, item, score = _pick(cells, places)
            if not user or not item or score.lower() in _MISSING or cells == header:
                skipped.append(line)
            else:
                number = _number(score, f"Line {line} of {path}")
                found.append((users.setdefault(user, len(users)), items.setdefault(item, len(items)), number))
    except csv.Error as error:
        raise InputError(f"{path} is not a table: {error}.") from None
    if len(found) < 2:
        raise InputError(f"{path} needs at least two ratings, and has {len(found)}.")
    user_ids, item_ids, scores = zip(*found)
    return Ratings(np.array(user_ids), np.array(item_ids), np.array(scores, np.float32), [*users], [*items], skipped)


def _rows(text: str, path: Path) -> list[Row]:
    """The lines that are neither blank nor comments, split into cells."""
    import clevercsv  # from the `examples` extra, which only a user's own file needs

    text = text.replace("::", "\t") if text.count("::") >= 2 * text.strip().count("\n") else text  # MovieLens
    last_lines = "\n".join(text.strip().split("\n")[-200:])  # which a title does not disturb
    dialect = clevercsv.Detector().detect(last_lines, delimiters=list(",;\t| "))
    if dialect is None or not dialect.delimiter:
        raise InputError(f"Cannot tell what separates the cells of {path}. Use commas, semicolons or tabs.")
    reader = csv.reader(io.StringIO(text), delimiter=dialect.delimiter, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [(line, cells) for line, cells in rows if any(cells) and not cells[0].startswith("# ")]


def _layout(rows: list[Row], columns: Sequence[str] | None) -> tuple[int, list[int]]:
    """The index of the first row of data, and the places of the user, the item and the rating in a row."""
    numbered = columns is None or all(column.isdecimal() and int(column) > 0 for column in columns)
    if columns is None or not numbered:
        patterns = [re.escape(_plain(column)) for column in columns] if columns else _HEADINGS.values()
        for index, (_, cells) in enumerate(rows[:20]):
            matches = [[i for i, cell in enumerate(cells) if re.fullmatch(p, _plain(cell))] for p in patterns]
            if all(len(match) == 1 for match in matches):
                return index + 1, [match[0] for match in matches]
    places = [int(column) - 1 for column in columns] if columns and numbered else [0, 1, 2]
    for index, (_, cells) in enumerate(rows[:20] if numbered else ()):
        user, item, score = _pick(cells, places)
        if user and item and (_NUMBER.fullmatch(score) or (score.lower() in _MISSING and len(cells) > max(places))):
            above = [cell for cell in rows[index - 1][1] if cell] if index else []
            if columns or len(above) < 3:  # under headings that mean nothing to us, the order would be a guess
                return index, places
            break
    widest = max((cells for _, cells in rows[:20]), key=lambda cells: sum(map(bool, cells)), default=[])
    raise InputError(
        f"Cannot find the user, item and rating among {widest}. "
        "Name them with --columns USER ITEM RATING, by heading or by number from 1."
    )


def _pick(cells: list[str], places: list[int]) -> list[str]:
    return [cells[place] if place < len(cells) else "" for place in places]


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _number(cell: str, where: str) -> float:
    if _THOUSANDS.fullmatch(cell):
        raise InputError(f"{where}: the comma in the rating {cell!r} is ambiguous. Use a point, or no separator.")
    number = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else math.inf
    if abs(number) > float(np.finfo(np.float32).max):
        raise InputError(f"{where}: the rating {cell!r} is not a finite number.")
    return number


def generate_ratings(users: int, items: int, count: int) -> Ratings:
    """Ratings of 1 to 5 from hidden tastes. A few users and items account for most of them, as in real data."""
    rng = np.random.default_rng(0)
    who, what = (np.exp(rng.random(count) * np.log(size)).astype(np.int64) - 1 for size in (users, items))
    tastes, traits = rng.standard_normal((users, 4)), rng.standard_normal((items, 4))
    scores = 3 + 0.5 * np.sum(tastes[who] * traits[what], axis=1) + 0.3 * rng.standard_normal(count)
    return Ratings(who, what, np.clip(scores.round(), 1, 5).astype(np.float32), range(users), range(items))
