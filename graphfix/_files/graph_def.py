"""Rewrites one GraphDef, bare or from a SavedModel."""

import copy
import hashlib
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from graphfix import _tf
from graphfix._engine import driver
from graphfix._errors import GraphfixError
from graphfix._files import diagnosis, validate
from graphfix._files.debug_info import attach_traces
from graphfix._files.destination import staged
from graphfix._files.inference import infer_shapes
from graphfix._files.interface import Interface, leaves
from graphfix._files.messages import encode, read_message
from graphfix._files.source import quoted
from graphfix._ir.graph import ARG, Module, Node
from graphfix._ir.live import rename_callees
from graphfix._ir.ops import default_attrs
from graphfix._ir.protos import read_graph_def, write_function, write_graph_def
from graphfix._log.remarks import Remark
from graphfix._tracing.rewrite import Pipeline


def read(graph_def: Any, debug_info: Any = None) -> Module:
    """The checked IR of a graph from a file, with the shapes, defaults and source lines that rules expect."""
    try:
        validate.check_protos(graph_def)
        module = read_graph_def(graph_def)
        for graph in validate.callees_first(module):
            for node in graph.nodes.values():
                node.attrs = _defaults(node) | node.attrs
            graph.frames.survey(graph)
            infer_shapes(graph, graph_def.versions)
            validate.check_sizes(graph)
        attach_traces(module, graph_def.debug_info if debug_info is None else debug_info)
    except GraphfixError:
        raise
    except (ValueError, TypeError, OverflowError) as error:  # no such dtype, shape or character
        raise validate.malformed(repr(str(error)[:200])) from error
    return module


def repair(module: Module, pipeline: Pipeline, fetched: Iterable[str], fed: Iterable[str] = ()) -> list[Remark]:
    interface = Interface(module.main, fetched, fed)
    try:
        remarks = driver.run(module, pipeline.rules, pipeline.options)
    except GraphfixError:
        raise
    except Exception:
        diagnosis.refuse_if_damaged(read(module.main.proto))
        raise
    if any(map(diagnosis.is_crash, remarks)):
        diagnosis.refuse_if_damaged(original := read(module.main.proto))
        remarks = diagnosis.blame_unknown_ops(original, remarks)
    if module.main.changed:
        interface.restore()
    return [replace(remark, source="") for remark in remarks]  # a file that the graph names is not ours to read


def is_changed(module: Module) -> bool:
    return any(graph.changed for graph in module.graphs())


def write(module: Module) -> Any:
    """Leaves out each default that the source did not spell out, as the release that wrote it may not know it."""
    spelt = {(node.op, key) for node in validate.node_protos(module.main.proto) for key in node.attr}
    for graph in module.graphs():
        for node in graph.nodes.values() if graph.changed else ():
            defaults, own = _defaults(node), getattr(node.proto, "attr", node.attrs)
            unspelt = (key for key in defaults if key not in own or (node.op, key) not in spelt)
            dropped = {key for key in unspelt if node.attrs.get(key) == defaults[key]}
            node.attrs = {key: attr for key, attr in node.attrs.items() if key not in dropped}
    return write_graph_def(module)


def _defaults(node: Node) -> dict[str, Any]:
    return {} if node.op == ARG else default_attrs(node.op)


def rewrite_bare(graph_def: Any, outputs: Sequence[str] | None, pipeline: Pipeline) -> tuple[Any, list[Remark]]:
    rewritten, remarks = _rewrite(graph_def, outputs, pipeline)
    return copy.deepcopy(graph_def) if rewritten is graph_def else rewritten, remarks


def _rewrite(graph_def: Any, outputs: Sequence[str] | None, pipeline: Pipeline) -> tuple[Any, list[Remark]]:
    """Returns the very same GraphDef if nothing changed."""
    module = read(graph_def)
    remarks = repair(module, pipeline, leaves(module.main) if outputs is None else outputs)
    if not is_changed(module):
        return graph_def, remarks
    _rename_changed_functions(module)
    return write(module), remarks


def rewrite_file(
    source: Path, destination: Path | None, overwrite: bool, outputs: list[str] | None, pipeline: Pipeline
) -> list[Remark]:
    graph_def, text = read_message(source, _tf.GraphDef)
    if not graph_def.node:
        raise GraphfixError(f"{quoted(source)} holds no GraphDef with nodes. For a SavedModel, name its folder.")
    rewritten, remarks = _rewrite(graph_def, outputs, pipeline)
    if destination is not None:
        wants_text = {".pb": False, ".pbtxt": True}.get(destination.suffix, text)
        with staged(destination, overwrite) as path:
            if rewritten is graph_def and wants_text == text:
                shutil.copyfile(source, path)
            else:
                path.write_bytes(encode(rewritten, wants_text))
    return remarks


def _rename_changed_functions(module: Module) -> None:
    """A process knows functions by name, and may hold the old graph's too."""
    renamed: dict[str, str] = {}
    for graph in validate.callees_first(module):
        for node in graph.nodes.values() if renamed else ():
            rename_callees(node, renamed)
        if graph.changed and graph is not module.main and graph.name not in module.exported:
            digest = hashlib.sha256(write_function(graph).SerializeToString(deterministic=True)).hexdigest()[:12]
            renamed[graph.name] = f"{graph.name.partition('_graphfix')[0]}_graphfix_{digest}"
            module.rename_function(graph, renamed[graph.name])
