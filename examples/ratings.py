"""Reads a table of ratings, or makes one up."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from text_files import InputError, read_text

if TYPE_CHECKING:
    import pandas as pd

_HEADINGS = {
    "user": r"(user|customer|reviewer|member)(id)?|uid",
    "item": r"(item|movie|product|book|song|anime|business)(id)?|iid|isbn|asin",
    "rating": r"(book|user)?(rating|score)s?|stars|overall",
}
_NUMBER = r"[+-]?(?:\d+[.,]?\d*|[.,]\d+)(?:[eE][+-]?\d+)?"
_THOUSANDS = r"[+-]?[1-9]\d{0,2},\d{3}"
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
    table, widths = _table(read_text(path), path)
    first, places = _layout(table.head(20).to_numpy().tolist(), columns)
    rows = table.iloc[first:]
    width = max(widths[line - 1] for line in table.index[: first + 1])
    for line in rows.index[(rows.iloc[:, width:] != "").any(axis=1)]:
        raise InputError(f"Line {line} of {path} has too many cells. Quote a value that holds the separator.")
    user, item, score = (cells for _, cells in rows.reindex(columns=places, fill_value="").items())
    is_rating = (user != "") & (item != "") & ~score.str.lower().isin(_MISSING)
    if first:  # files that were joined repeat their headings
        is_rating &= (rows != table.iloc[first - 1]).any(axis=1)
    scores = _numbers(score[is_rating], path)
    if len(scores) < 2:
        raise InputError(f"{path} needs at least two ratings, and has {len(scores)}.")
    (users, user_names), (items, item_names) = user[is_rating].factorize(), item[is_rating].factorize()
    return Ratings(users, items, scores, list(user_names), list(item_names), list(rows.index[~is_rating]))


def _table(text: str, path: Path) -> tuple["pd.DataFrame", list[int]]:
    """The cells of the lines that are neither blank nor comments, by line number; and the most cells in each line."""
    import clevercsv  # these are in the `examples` extra, which only a user's own file needs
    import pandas as pd

    text = text.replace("::", "\t") if text.count("::") >= 2 * text.strip().count("\n") else text  # MovieLens
    last_lines = "\n".join(text.strip().split("\n")[-200:])  # which a title does not disturb
    try:
        dialect = clevercsv.Detector().detect(last_lines, delimiters=list(",;\t| "))
        if dialect is None or not dialect.delimiter:
            raise InputError(f"Cannot tell what separates the cells of {path}. Use commas, semicolons or tabs.")
        widths = [line.count(dialect.delimiter) + 1 for line in text.split("\n")]
        as_written = {"dtype": str, "na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
        table = pd.read_csv(io.StringIO(text), sep=dialect.delimiter, names=range(max(widths)), **as_written)
    except (clevercsv.Error, pd.errors.ParserError) as error:
        raise InputError(f"{path} is not a table: {str(error).strip()}.") from None
    table = table.apply(lambda cells: cells.str.strip())
    table.index += 1
    return table[(table != "").any(axis=1) & ~table[0].str.startswith("# ")], widths


def _layout(rows: list[list[str]], columns: Sequence[str] | None) -> tuple[int, list[int]]:
    """The index of the first row of data, and the places of the user, the item and the rating in a row."""
    numbered = columns is None or all(column.isdecimal() and int(column) > 0 for column in columns)
    if columns is None or not numbered:
        patterns = [re.escape(_plain(column)) for column in columns] if columns else _HEADINGS.values()
        for index, cells in enumerate(rows):
            matches = [[i for i, cell in enumerate(cells) if re.fullmatch(p, _plain(cell))] for p in patterns]
            if all(len(match) == 1 for match in matches):
                return index + 1, [match[0] for match in matches]
    places = [int(column) - 1 for column in columns] if columns and numbered else [0, 1, 2]
    for index, cells in enumerate(rows if numbered and rows and max(places) < len(rows[0]) else ()):
        user, item, score = (cells[place] for place in places)
        if user and item and (re.fullmatch(_NUMBER, score) or score.lower() in _MISSING - {""}):
            above = [cell for cell in rows[index - 1] if cell] if index else []
            if columns or len(above) < 3:  # under headings that mean nothing to us, the order would be a guess
                return index, places
            break
    widest = max(([cell for cell in cells if cell] for cells in rows), key=len, default=[])
    raise InputError(
        f"Cannot find the user, item and rating among {widest}. "
        "Name them with --columns USER ITEM RATING, by heading or by number from 1."
    )


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


def _numbers(cells: "pd.Series", path: Path) -> np.ndarray:
    for line, cell in cells[cells.str.fullmatch(_THOUSANDS)].items():
        message = f"the comma in the rating {cell!r} is ambiguous. Use a point, or no separator"
        raise InputError(f"Line {line} of {path}: {message}.")
    numbers = cells.where(cells.str.fullmatch(_NUMBER), "inf").str.replace(",", ".").astype(float)
    for line, cell in cells[numbers.abs() > float(np.finfo(np.float32).max)].items():
        raise InputError(f"Line {line} of {path}: the rating {cell!r} is not a finite number.")
    return numbers.to_numpy(np.float32)


def generate_ratings(users: int, items: int, count: int) -> Ratings:
    """Ratings of 1 to 5 from hidden tastes. A few users and items account for most of them, as in real data."""
    rng = np.random.default_rng(0)
    who, what = (np.exp(rng.random(count) * np.log(size)).astype(np.int64) - 1 for size in (users, items))
    tastes, traits = rng.standard_normal((users, 4)), rng.standard_normal((items, 4))
    scores = 3 + 0.5 * np.sum(tastes[who] * traits[what], axis=1) + 0.3 * rng.standard_normal(count)
    return Ratings(who, what, np.clip(scores.round(), 1, 5).astype(np.float32), range(users), range(items))
