"""Reads a user's text file, however it was saved."""

import codecs
import unicodedata
from pathlib import Path

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]


class InputError(Exception):
    """The user's file cannot be used. The message says why."""


def read_text(path: Path) -> str:
    """The text, with Unix line ends and composed accents."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    text = data.decode(_encoding(data), errors="replace").rstrip("\0\x1a")
    if "\0" in text:
        raise InputError(f"{path} holds zero bytes, so it is not text. Unpack it, or save it as text.")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", ""))


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    even, odd = data[0::2].count(0), data[1::2].count(0)  # in UTF-16, each space and ASCII letter has a zero byte
    if max(even, odd) > len(data) / 40 and min(even, odd) < max(even, odd) / 10:
        return "utf-16-be" if even > odd else "utf-16-le"
    text = data.decode("utf-8", errors="replace")
    broken, accented = text.count("\ufffd"), len(text) - len(text.encode("ascii", errors="ignore"))
    return "utf-8" if broken <= accented / 2 else "cp1252"  # which is Latin-1, with Windows's punctuation
