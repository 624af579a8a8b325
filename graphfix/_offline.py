"""The entry points for graphs that were exported."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from graphfix import _tf
from graphfix._errors import GraphfixError
from graphfix._files.destination import check_destination, staged
from graphfix._files.graph_def import rewrite_bare
from graphfix._files.messages import encode, read_message
from graphfix._files.saved_model import rewrite_folder
from graphfix._files.source import StrPath, locate, quoted
from graphfix._log.report import Report
from graphfix._recipe import make_recipe
from graphfix._tracing.rewrite import Recipe


def rewrite_graph_def(
    graph_def: Any,
    outputs: Any = None,
    *,
    sparse: str = "exact",
    merge_rows: bool = False,
    target: str = "auto",
    disable: Iterable[str] = (),
) -> tuple[Any, Report]:
    """A repaired copy of a GraphDef, and the log.

    Args:
      graph_def: It is not changed.
      outputs: The tensors and nodes that will be fetched or run, or their names, which they keep. By default,
        everything that nothing else uses.
      sparse: "lazy" lets idle rows stand still, which changes training. Otherwise no row is deferred.
      merge_rows: Sum the repeated rows of a sparse gradient before nonlinear work on them, instead of warning.
      target: Where the graph will run: "auto", "cpu", "gpu" or "xla".
      disable: Names of rules to leave out.
    """
    if not isinstance(graph_def, _tf.GraphDef):
        raise TypeError(f"rewrite_graph_def takes a GraphDef, not {type(graph_def).__name__}. Call as_graph_def().")
    recipe = make_recipe(disable, sparse=sparse, merge_rows=merge_rows, target=target, offline=True)
    rewritten, remarks = rewrite_bare(graph_def, _names(outputs), recipe)
    return rewritten, Report(remarks)


def rewrite_saved_model(
    source: StrPath,
    destination: StrPath | None,
    *,
    overwrite: bool = False,
    outputs: Any = None,
    sparse: str = "exact",
    merge_rows: bool = False,
    target: str = "auto",
    disable: Iterable[str] = (),
) -> Report:
    """Write a repaired copy of a model, which runs without graphfix. The other options are `rewrite_graph_def`'s.

    Args:
      source: A SavedModel's folder, the saved_model.pb in it, a folder of numbered versions, or a GraphDef file.
      destination: It appears whole or not at all. With None, only the log is made.
      overwrite: Replace a destination that exists.
      outputs: Names to keep, beside those that a SavedModel's signatures, collections and savers use.
    """
    recipe = make_recipe(disable, sparse=sparse, merge_rows=merge_rows, target=target, offline=True)
    found, names, path = locate(source), _names(outputs), None
    if destination is not None:
        path = check_destination(destination, found.path, folder=bool(found.models), overwrite=overwrite)
    if found.models:
        return Report(rewrite_folder(found, path, overwrite, names or [], recipe))
    return _rewrite_file(found.path, path, overwrite, names, recipe)


def _rewrite_file(
    source: Path, destination: Path | None, overwrite: bool, outputs: list[str] | None, recipe: Recipe
) -> Report:
    graph_def, text = read_message(source, _tf.GraphDef)
    if not graph_def.node:
        raise GraphfixError(f"{quoted(source)} holds no GraphDef with nodes. For a SavedModel, name its folder.")
    rewritten, remarks = rewrite_bare(graph_def, outputs, recipe)
    if destination is not None:
        data = encode(rewritten, {".pb": False, ".pbtxt": True}.get(destination.suffix, text))
        with staged(destination, overwrite) as path:
            path.write_bytes(data)
    return Report(remarks)


def _names(outputs: Any) -> list[str] | None:
    if outputs is None:
        return None
    items = [outputs] if isinstance(outputs, str) or hasattr(outputs, "name") else list(outputs)
    names = [getattr(item, "name", item) for item in items]
    if not all(isinstance(name, str) for name in names):
        raise TypeError(f"outputs takes tensors, operations or their names, not {outputs!r}.")
    return names or None
