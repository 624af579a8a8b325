"""Makes a file or a folder appear whole or not at all."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from tqdm import tqdm
from tqdm.utils import CallbackIOWrapper

from graphfix._errors import GraphfixError
from graphfix._files.source import Entry, StrPath, quoted, real_path

_CHUNK_BYTES = 4 << 20


def check_destination(path: StrPath, source: Path, *, folder: bool, overwrite: bool, role: str = "destination") -> Path:
    """The real path to write to, if writing there loses nothing that the user did not give up."""
    real = real_path(path, role)
    if _lies_in(real, source) or _lies_in(source, real):
        raise GraphfixError(
            f"The {role} {quoted(path)} is, holds or lies inside the source, which is never written to. "
            "Choose a path beside it."
        )
    if real.exists():
        if not (real.is_dir() if folder else real.is_file()):
            kind = "a folder" if folder else "a regular file"
            raise GraphfixError(f"The {role} {quoted(path)} exists and is not {kind}. Choose another path.")
        if not overwrite:
            raise _exists(path)
    elif not (parent := next(parent for parent in real.parents if parent.exists())).is_dir():
        raise GraphfixError(f"The {role} {quoted(path)} lies under the file {quoted(parent)}. Choose another path.")
    return real


def _lies_in(inner: Path, outer: Path) -> bool:
    """By identity, not by name: a disk may ignore case, and a folder may be mounted twice."""
    return outer.exists() and any(path.exists() and path.samefile(outer) for path in (inner, *inner.parents))


def _exists(path: StrPath) -> GraphfixError:
    return GraphfixError(f"{quoted(path)} exists. Pass --overwrite (in Python, overwrite=True) to replace it.")


@contextlib.contextmanager
def staged(destination: Path, overwrite: bool) -> Iterator[Path]:
    """A free path on the destination's disk. What is written there takes the destination's place at the end."""
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".graphfix-", dir=destination.parent) as scratch:
            new = Path(scratch, "new")
            yield new
            for path in (*new.rglob("*"), new):
                _flush(path)
            if destination.exists() and not overwrite:
                raise _exists(destination)
            _swap(new, destination, Path(scratch, "old"))
    except OSError as error:
        where = f" ({quoted(error.filename)})" if error.filename else ""
        raise GraphfixError(
            f"Could not write {quoted(destination)}, which was left as it was: {error.strerror or error}{where}. "
            "Check the free space and the permissions."
        ) from error


def _flush(path: Path) -> None:
    if os.name == "posix":  # elsewhere a folder cannot be opened
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _swap(new: Path, destination: Path, old: Path) -> None:
    try:
        if destination.is_dir():  # a rename replaces a file, but not a folder
            destination.rename(old)
        new.replace(destination)
    finally:
        if old.exists() and not destination.exists():
            old.rename(destination)


def copy_entries(source: Path, entries: Iterable[Entry], target: Path) -> None:
    """Stream a folder's entries into a new folder, with a progress bar on a terminal."""
    entries = list(entries)
    total = sum(entry.size or 0 for entry in entries)
    target.mkdir()
    with tqdm(total=total, desc="Copying", unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for entry in entries:
            if entry.link is not None:
                (target / entry.name).symlink_to(entry.link, target_is_directory=True)
            elif entry.size is None:
                (target / entry.name).mkdir()
            else:
                with open(source / entry.name, "rb") as old, open(target / entry.name, "xb") as new:
                    shutil.copyfileobj(CallbackIOWrapper(bar.update, old), new, _CHUNK_BYTES)
