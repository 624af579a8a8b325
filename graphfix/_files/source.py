"""Works out what a path holds, without TensorFlow, and refuses what cannot be rewritten."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path

from graphfix._errors import GraphfixError

StrPath = str | os.PathLike[str]

MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
_CHUNKED = "saved_model.cpb"
_KERAS_MAGIC = (b"PK\x03\x04", b"\x89HDF\r\n\x1a\n")
_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
_MOST_FOLDER_DEPTH = 64


@dataclass(frozen=True)
class Source:
    """A GraphDef file, or a folder and the SavedModels in it: itself, or its numbered versions."""

    path: Path
    models: tuple[Path, ...] = ()


@dataclass(frozen=True)
class Entry:
    """Something in a model's folder. A link to a file counts as that file."""

    name: Path  # relative to the folder
    size: int | None = None  # for a file
    link: str | None = None  # for a link to a folder: where it leads, relative to itself


def quoted(path: StrPath) -> str:
    return repr(os.fspath(path))


def real_path(path: StrPath, role: str) -> Path:
    name = os.fsdecode(path)
    if not name or "\0" in name:
        raise GraphfixError(f"The {role} {name!r} is not a path. Name a file or a folder.")
    if "://" in name:
        raise GraphfixError(f"The {role} {name!r} is a URL. graphfix works on local paths: use a local copy.")
    return Path(os.path.realpath(name))


def locate(path: StrPath) -> Source:
    real = real_path(path, "source")
    given = Path(os.fsdecode(path))
    if not real.exists():
        raise GraphfixError(f"{quoted(path)} does not exist. Name a SavedModel's folder or a GraphDef file.")
    if real.is_dir():
        return _locate_folder(real)
    if given.name in (*MODEL_FILES, _CHUNKED):
        return _locate_folder(real_path(given.parent, "source"))
    if not real.is_file():
        raise GraphfixError(f"{quoted(path)} is not a regular file. Save the model to a file first.")
    with open(real, "rb") as file:
        if file.read(8).startswith(_KERAS_MAGIC) or given.suffix.lower() in _KERAS_SUFFIXES:
            raise _keras_archive(path)
    return Source(real)


def _locate_folder(folder: Path) -> Source:
    if _is_model(folder):
        return Source(folder, (folder,))
    versions = [child for child in folder.iterdir() if child.name.isdecimal() and child.is_dir()]
    versions = sorted((child for child in versions if not child.is_symlink()), key=lambda child: int(child.name))
    for version in versions:
        if not _is_model(version):
            raise GraphfixError(f"{quoted(version)} holds no saved_model.pb. Remove it, or name one version's folder.")
    if versions:
        return Source(folder, tuple(versions))
    if (folder / "model.weights.h5").exists():
        raise _keras_archive(folder)
    raise GraphfixError(
        f"{quoted(folder)} holds no saved_model.pb, no saved_model.pbtxt and no numbered versions. "
        "Name the folder that tf.saved_model.save or model.export wrote."
    )


def _is_model(folder: Path) -> bool:
    if any(os.path.lexists(folder / name) for name in MODEL_FILES):
        return True
    if (folder / _CHUNKED).exists():
        raise GraphfixError(
            f"{quoted(folder)} is a chunked model ({_CHUNKED}), which open-source TensorFlow cannot read. "
            "Export it again without experimental_image_format."
        )
    return False


def _keras_archive(path: StrPath) -> GraphfixError:
    return GraphfixError(
        f"{quoted(path)} is a Keras file (.keras or .h5) or another archive, which holds no graph. "
        "Load it and call model.export(folder), or call graphfix.optimize(model)."
    )


def entries(folder: Path) -> list[Entry]:
    """All that the folder holds, parents first. Anything that leads outside it is refused."""
    found: list[Entry] = []
    pending = [folder]
    for parent in pending:
        if len(parent.parts) - len(folder.parts) > _MOST_FOLDER_DEPTH:
            raise GraphfixError(f"{quoted(folder)} nests folders more than {_MOST_FOLDER_DEPTH} deep. Flatten them.")
        for path in sorted(parent.iterdir()):
            name, target = path.relative_to(folder), Path(os.path.realpath(path))
            if not target.is_relative_to(folder) or not target.exists():
                raise GraphfixError(
                    f"{quoted(path)} is a link that leads outside the model's folder, or nowhere. "
                    "Replace it with the file itself, as `cp -rL` does."
                )
            status = target.stat()
            if stat.S_ISREG(status.st_mode):
                found.append(Entry(name, size=status.st_size))
            elif not stat.S_ISDIR(status.st_mode):
                raise GraphfixError(f"{quoted(path)} is neither a file nor a folder. Remove it from the model.")
            elif path.is_symlink():
                found.append(Entry(name, link=os.path.relpath(target, parent)))
            else:
                found.append(Entry(name))
                pending.append(path)
    return found


def read_bytes(path: Path, limit: int, advice: str) -> bytes:
    """The contents of a regular file that is neither empty nor over the limit."""
    if not path.is_file():
        raise GraphfixError(f"{quoted(path)} {'is not a file' if path.exists() else 'does not exist'}. {advice}")
    size = path.stat().st_size
    if size == 0:
        raise GraphfixError(f"{quoted(path)} is empty. {advice}")
    if size > limit:
        raise GraphfixError(f"{quoted(path)} has {size:,} bytes, past the limit of {limit:,}. {advice}")
    return path.read_bytes()
