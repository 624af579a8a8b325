"""Rewrites one MetaGraphDef, and keeps all that it says about its graph true."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._files import graph_def, validate
from graphfix._files.aliases import count_calls, forgone
from graphfix._files.captured import CapturedTensors
from graphfix._files.contexts import CONTEXTS, update_contexts
from graphfix._files.interface import leaves, resolve
from graphfix._files.validate import parse
from graphfix._ir.graph import Module, Value
from graphfix._ir.ops import op_def
from graphfix._log.remarks import Remark
from graphfix._tracing.rewrite import Pipeline

_REVISION = "graphfix/revision_"


def rewrite_meta_graph(
    meta: Any, debug_info: Any, outputs: Sequence[str], pipeline: Pipeline
) -> tuple[bool, list[Remark]]:
    """Rewrites in place. Returns whether anything changed, and the log."""
    aliases, sealed = meta.meta_info_def.function_aliases, set[str]()
    possible: list[Remark] = []
    while True:  # each round seals more functions, and most models need one
        module = graph_def.read(meta.graph_def, debug_info)
        module.exported.update(module.functions.keys() & {*meta.object_graph_def.concrete_functions, *aliases})
        module.sealed.update(sealed)
        calls = count_calls(module, aliases)
        traced, captured = _stated_shapes(meta, module), CapturedTensors(module, meta.object_graph_def)
        remarks = _repair(meta, module, outputs, pipeline)
        bypassed = set(calls - count_calls(module, aliases)) - sealed
        if not bypassed:
            break
        possible, sealed = possible or remarks, sealed | bypassed
    remarks += forgone(possible, remarks, (aliases[name] for name in sealed))
    if not graph_def.is_changed(module):
        return False, remarks
    captured.restore()
    for (stated, old), (_, new) in zip(traced, _stated_shapes(meta, module)):
        if not new.is_subtype_of(old):  # an elementwise conditional may have another shape than was traced
            stated.CopyFrom(new.as_proto())
    if module.main.changed:
        update_contexts(meta, module.main)
    meta.graph_def.CopyFrom(graph_def.write(module))
    if any(graph.changed for graph in module.graphs() if graph is not module.main):
        _mark_revision(meta.graph_def)
    if meta.meta_info_def.stripped_default_attrs:
        _tf.meta_graph.strip_graph_default_valued_attrs(meta)
    _list_new_ops(meta)
    return True, remarks


def _repair(meta: Any, module: Module, outputs: Sequence[str], pipeline: Pipeline) -> list[Remark]:
    main, objects = module.main, meta.object_graph_def
    signatures = meta.signature_def.values()
    fed = [name for signature in signatures for info in signature.inputs.values() for name in _names(info)]
    fetched = [name for signature in signatures for info in signature.outputs.values() for name in _names(info)]
    for name in (*fed, *fetched):
        if resolve(main, name) is None:
            raise validate.malformed(f"a signature names the tensor {name!r}, which is not in the graph")
    fed += [meta.saver_def.filename_tensor_name, *(asset.tensor_info.name for asset in assets(meta))]
    fetched += [meta.saver_def.save_tensor_name, meta.saver_def.restore_op_name, *_collected_names(meta)]
    fetched += [node.constant.operation for node in objects.nodes]
    fed, fetched = ([name for name in names if resolve(main, name) is not None] for names in (fed, fetched))
    return graph_def.repair(module, pipeline, [*fetched, *outputs, *leaves(main)], fed)


def _mark_revision(graph: Any) -> None:
    """TensorFlow's fingerprint leaves out a program's functions, so a node of the main graph is named after them."""
    digest = hashlib.sha256(graph.library.SerializeToString(deterministic=True)).hexdigest()[:16]
    marks = (node for node in graph.node if node.op == "NoOp" and node.name.startswith(_REVISION))
    (next(marks, None) or graph.node.add(op="NoOp")).name = _REVISION + digest


def assets(meta: Any) -> list[Any]:
    found = list(meta.asset_file_def)
    if "saved_model_assets" in meta.collection_def:
        packed = meta.collection_def["saved_model_assets"].any_list.value
        found += [parse(_tf.AssetFileDef, item.value) for item in packed]
    return found


def _names(info: Any) -> Iterator[str]:
    sparse = info.coo_sparse
    names = info.name, sparse.values_tensor_name, sparse.indices_tensor_name, sparse.dense_shape_tensor_name
    yield from filter(None, names)
    for component in info.composite_tensor.components:
        yield from _names(component)


def _collected_names(meta: Any) -> Iterator[str]:
    """Nodes in collections, and every string in a collected variable, saver or queue runner that may be a name."""
    for key, collection in meta.collection_def.items():
        yield from collection.node_list.value
        if key not in CONTEXTS and (kind := _tf.ops.get_collection_proto_type(key)) is not None:
            for data in collection.bytes_list.value:
                for field, content in parse(kind, data).ListFields():
                    if field.type == field.TYPE_STRING:
                        yield from [content] if isinstance(content, str) else content


def _stated_shapes(meta: Any, module: Module) -> list[tuple[Any, tf.TensorShape]]:
    """Each shape that a signature or a saved function states for an output, beside the graph's own."""
    pairs = []
    for signature in meta.signature_def.values():
        for info in signature.outputs.values():
            if info.HasField("tensor_shape") and isinstance(value := resolve(module.main, info.name), Value):
                pairs.append((info.tensor_shape, value.shape))
    for name, function in meta.object_graph_def.concrete_functions.items():
        specs = list(_leaves(function.output_signature))
        results = module.functions[name].results if name in module.functions else []
        if len(specs) == len(results) and all(spec.HasField("tensor_spec_value") for spec in specs):
            pairs += [(spec.tensor_spec_value.shape, value.shape) for spec, value in zip(specs, results)]
    return pairs


def _leaves(structure: Any) -> Iterator[Any]:
    """In the order of tf.nest.flatten, without None."""
    kind = structure.WhichOneof("kind")
    if kind in ("list_value", "tuple_value"):
        children = list(getattr(structure, kind).values)
    elif kind == "dict_value":
        children = [structure.dict_value.fields[key] for key in sorted(structure.dict_value.fields)]
    elif kind == "named_tuple_value":
        children = [pair.value for pair in structure.named_tuple_value.values]
    else:
        children = []
        if kind != "none_value":
            yield structure
    for child in children:
        yield from _leaves(child)


def _list_new_ops(meta: Any) -> None:
    listed = meta.meta_info_def.stripped_op_list.op
    if listed:
        new = {node.op for node in validate.node_protos(meta.graph_def)} - {definition.name for definition in listed}
        listed.extend(filter(None, map(op_def, sorted(new))))
        listed.sort(key=lambda definition: definition.name)
