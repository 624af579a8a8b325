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
        if (encoding := chardet.detect(data, max_bytes=len(data) + 1)["encoding"]) is None:
            raise InputError(f"{path} is not text: it holds binary data. Unpack it, or save it as text.")
        text = path.read_text(encoding)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return unicodedata.normalize("NFC", text)
