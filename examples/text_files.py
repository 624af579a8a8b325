"""Reads a user's text file, however it was saved."""

import unicodedata
from pathlib import Path


class InputError(Exception):
    """The user's file cannot be used. The message says why."""


def read_text(path: Path) -> str:
    """The text, with Unix line ends and composed accents."""
    import chardet  # from the `examples` extra, which only a user's own file needs

    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = chardet.detect(data, max_bytes=len(data) + 1)["encoding"]
    text = data.decode(encoding, errors="replace").rstrip("\0\x1a") if encoding else None
    if text is None or "\0" in text:
        raise InputError(f"{path} is not text: it holds binary data. Unpack it, or save it as text.")
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", ""))
