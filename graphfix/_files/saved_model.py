"""Rewrites the SavedModels of a folder, and writes the folder anew."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any

from graphfix import _tf
from graphfix._errors import GraphfixError
from graphfix._files.checkpoint import check_variables
from graphfix._files.destination import copy_entries, staged
from graphfix._files.messages import encode, read_message
from graphfix._files.meta_graph import assets, rewrite_meta_graph
from graphfix._files.source import MODEL_FILES, Source, entries, quoted
from graphfix._log.remarks import Remark
from graphfix._tracing.rewrite import Pipeline

_FINGERPRINT = "fingerprint.pb"
_KERAS_REBUILDS = Remark(
    "keras-loader",
    "warning",
    "This is a tf-keras model. Keras's load_model rebuilds its layers from their configs, without these repairs.",
    "Open it with tf.saved_model.load or a server. Or call graphfix.optimize on the model that load_model returns.",
)


def rewrite_folder(
    source: Source, destination: Path | None, overwrite: bool, outputs: Sequence[str], pipeline: Pipeline
) -> list[Remark]:
    """With no destination, only the log is made. What no rule changed is copied byte for byte."""
    contents = entries(source.path)
    remarks: list[Remark] = []
    rewritten: dict[Path, bytes] = {}
    for model in source.models:
        for path in (model / name for name in MODEL_FILES if (model / name).exists()):
            data, found = _rewrite_file(path, outputs, pipeline)
            remarks += found if model == source.path else [_of_version(remark, model.name) for remark in found]
            if data is not None:
                rewritten[path.relative_to(source.path)] = data
    if destination is not None:
        stale = {*rewritten, *(name.with_name(_FINGERPRINT) for name in rewritten)}
        with staged(destination, overwrite) as folder:
            copy_entries(source.path, (entry for entry in contents if entry.name not in stale), folder)
            for name, data in rewritten.items():
                (folder / name).write_bytes(data)
            for model in {name.parent for name in rewritten}:
                _write_fingerprint(folder / model)
    return remarks


def _of_version(remark: Remark, version: str) -> Remark:
    return replace(remark, message=f"Version {version}: {remark.message}")


def _rewrite_file(path: Path, outputs: Sequence[str], pipeline: Pipeline) -> tuple[bytes | None, list[Remark]]:
    saved_model, text = read_message(path, _tf.SavedModel)
    if not saved_model.meta_graphs or not all(meta.HasField("graph_def") for meta in saved_model.meta_graphs):
        raise GraphfixError(f"{quoted(path)} holds no meta graph. If it is a bare GraphDef, give it another name.")
    for meta in saved_model.meta_graphs:
        for asset in assets(meta):
            _check_asset(path.parent, asset.filename)
    check_variables(path.parent, saved_model)
    debug_info = _debug_info(path.parent / "debug" / "saved_model_debug_info.pb")
    results = [rewrite_meta_graph(meta, debug_info, outputs, pipeline) for meta in saved_model.meta_graphs]
    remarks = [remark for _, found in results for remark in found]
    if not any(changed for changed, _ in results):
        return None, remarks
    if (path.parent / "keras_metadata.pb").exists():
        remarks.append(_KERAS_REBUILDS)
    return encode(saved_model, text), remarks


def _check_asset(model: Path, name: str) -> None:
    path = PureWindowsPath(name)  # takes either slash for a separator
    if path.anchor or ".." in path.parts:
        raise GraphfixError(
            f"{quoted(model)} names the asset {name!r}, which leads outside its assets folder. "
            "Export it again with the file as a tf.saved_model.Asset."
        )


def _debug_info(path: Path) -> Any:
    return read_message(path, _tf.GraphDebugInfo)[0] if path.is_file() and path.stat().st_size else None


def _write_fingerprint(model: Path) -> None:
    if (model / MODEL_FILES[0]).exists():  # TensorFlow fingerprints only the binary form
        try:
            fingerprint = _tf.fingerprinting.CreateFingerprintDef(str(model))
        except _tf.fingerprinting.FingerprintException as error:
            raise GraphfixError(f"The model cannot be fingerprinted: {str(error)[:200]!r}. Export it again.") from error
        (model / _FINGERPRINT).write_bytes(fingerprint)
