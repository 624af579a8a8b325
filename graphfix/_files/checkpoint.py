"""Notices missing or cut variables without loading them."""

import math
from pathlib import Path
from typing import Any

import tensorflow as tf

from graphfix._errors import GraphfixError
from graphfix._files.source import quoted

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"  # small, and written last


def check_variables(model: Path, saved_model: Any) -> None:
    folder = model / "variables"
    index, shards = folder / "variables.index", list(folder.glob("variables.data-*-of-*"))
    if not index.is_file():
        older_format = not shards and any(folder.glob("variables*"))
        if not older_format and any(map(_restores_variables, saved_model.meta_graphs)):
            raise _damaged(folder, "variables.index is missing")
    elif any(shard.name.rpartition("-")[2].lstrip("0") != str(len(shards)) for shard in shards):
        raise _damaged(folder, "a data file is missing")
    elif not set(str(folder)) & set("*?[\\"):  # TensorFlow's reader would take these for a pattern
        try:
            reader = tf.compat.v1.train.NewCheckpointReader(str(folder / "variables"))
            dtypes, shapes = reader.get_variable_to_dtype_map(), reader.get_variable_to_shape_map()
            if _OBJECT_GRAPH in shapes:
                reader.get_tensor(_OBJECT_GRAPH)
        except (tf.errors.OpError, RuntimeError, ValueError, TypeError, IndexError) as error:
            raise _damaged(folder, "the index or a data file is missing, cut short or damaged") from error
        needed = sum(math.prod(shapes[name]) * dtype.size for name, dtype in dtypes.items() if dtype.is_numeric)
        if sum(shard.stat().st_size for shard in shards) < needed:
            raise _damaged(folder, "a data file is missing or cut short")


def _restores_variables(meta_graph: Any) -> bool:
    variables = any(node.op in ("Variable", "VariableV2", "VarHandleOp") for node in meta_graph.graph_def.node)
    return variables and meta_graph.HasField("saver_def")


def _damaged(folder: Path, cause: str) -> GraphfixError:
    return GraphfixError(f"The variables in {quoted(folder)} cannot be restored: {cause}. Copy the model again.")
