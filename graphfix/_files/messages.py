"""Protocol buffers on disk, in binary or text."""

from pathlib import Path
from typing import Any

from google.protobuf import message, text_format

from graphfix._errors import GraphfixError
from graphfix._files.source import quoted, read_bytes

MOST_BYTES = 2**31 - 1  # protobuf's own limit
_MOST_TEXT_BYTES = 256 << 20
_ADVICE = "Copy or export it again."


def read_message(path: Path, kind: Any) -> tuple[Any, bool]:
    """The message in a file, and whether it was written as text. The contents decide, not the name."""
    data = read_bytes(path, MOST_BYTES, _ADVICE)
    try:
        if not _looks_like_text(data):
            return kind.FromString(data), False
        if len(data) > _MOST_TEXT_BYTES:
            raise GraphfixError(f"{quoted(path)} is past the limit of {_MOST_TEXT_BYTES:,} bytes for text. Use binary.")
        parsed = text_format.Parse(data.decode("utf-8-sig"), kind())
        return kind.FromString(parsed.SerializeToString()), True  # the binary parser limits nesting
    except GraphfixError:
        raise
    except RecursionError:
        cause = "its messages nest past the limit of 100 levels"
    except (message.Error, text_format.Error, ValueError) as error:
        cause = f"it is cut short, damaged or nested past 100 levels ({str(error)[:120]!r})"
    raise GraphfixError(f"{quoted(path)} is not a readable {kind.DESCRIPTOR.name}: {cause}. {_ADVICE}")


def _looks_like_text(data: bytes) -> bool:
    """A binary graph cannot do without the tags below 9 and from 14 to 31, which text never holds."""
    return all(byte >= 32 or byte in b"\t\n\r" for byte in data[:4096])


def encode(proto: Any, text: bool) -> bytes:
    if proto.ByteSize() > MOST_BYTES:
        raise GraphfixError("The rewritten graph would pass protobuf's limit of 2 GB. Keep weights in variables.")
    return text_format.MessageToString(proto).encode() if text else proto.SerializeToString(deterministic=True)
