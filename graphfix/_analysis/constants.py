"""Values that are known while rewriting."""

import functools
from collections.abc import Callable, Generator
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix._analysis.base import Analysis
from graphfix._analysis.slicing import Kind, written_indices
from graphfix._ir.calls import bodies
from graphfix._ir.graph import ARG, Node, Value
from graphfix._ir.ops import CASES, IFS
from graphfix._tf import private

_MOST_ELEMENTS = 4096
_FEW_BYTES = 128

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "AddV2": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "RealDiv": np.divide,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Pow": np.power,
    "Neg": np.negative,
    "Abs": np.abs,
    "Sqrt": np.sqrt,
    "Square": np.square,
    "Reciprocal": lambda x: 1 / x,
    "Maximum": np.maximum,
    "Minimum": np.minimum,
    "Equal": np.equal,
    "NotEqual": np.not_equal,
    "Less": np.less,
    "LessEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterEqual": np.greater_equal,
    "LogicalAnd": np.logical_and,
    "LogicalOr": np.logical_or,
    "LogicalNot": np.logical_not,
    "IsFinite": np.isfinite,
    "IsNan": np.isnan,
    "IsInf": np.isinf,
    "SelectV2": np.where,
    "Sign": np.sign,
    "Tanh": np.tanh,
    "Relu": lambda x: np.maximum(x, 0),
    "ClipByValue": np.clip,
    "OnesLike": np.ones_like,
    "Cast": lambda x: x,
}


def _strided_slice(node: Node, x: Any, begin: Any, end: Any, strides: Any) -> Any:
    written = written_indices(node) or []
    if x.ndim != 1 or [index.kind for index in written] not in ([Kind.RANGE], [Kind.SINGLE]):
        return None
    return x[written[0].in_python(begin, end, strides)]


_SHAPED: dict[str, Callable[..., Any]] = {
    "Reshape": lambda node, x, shape: x.reshape(shape),
    "ExpandDims": lambda node, x, axis: np.expand_dims(x, int(axis.item())),
    "Pack": lambda node, *parts: np.stack(parts, node.attr("axis", 0)),
    "ConcatV2": lambda node, *parts: np.concatenate(parts[:-1], int(parts[-1])),
    "Range": lambda node, start, stop, step: np.arange(start, stop, step) if abs(stop - start) < 64 else None,
    "StridedSlice": _strided_slice,
}


def fold(op: str, dtype: tf.DType, *inputs: Any) -> np.ndarray | None:
    """An elementwise op on known inputs, or None if this module cannot evaluate it."""
    if op not in _ELEMENTWISE:
        return None
    with np.errstate(all="ignore"):
        return np.asarray(_ELEMENTWISE[op](*inputs)).astype(dtype.as_numpy_dtype)


def stored(node: Node, most_elements: int) -> np.ndarray | None:
    """What a Const or a captured tensor holds, unless it is too large."""
    if node.op == "Const":
        tensor = node.attrs["value"].tensor
        if tensor.ByteSize() <= _FEW_BYTES and (known := _decoded(tensor.SerializeToString())) is not None:
            return known if known.size <= most_elements else None
        return tf.make_ndarray(tensor) if tf.TensorShape(tensor.tensor_shape).num_elements() <= most_elements else None
    if node.op == ARG and node.binding is not None and node.binding.shape.num_elements() <= most_elements:
        return np.asarray(node.binding)
    return None


@functools.lru_cache(4096)
def _decoded(proto: bytes) -> np.ndarray | None:
    """A graph repeats a few axes and scalars thousands of times. None for a large fill, whose proto is short too."""
    tensor = _tf.AttrValue().tensor.FromString(proto)
    if tf.TensorShape(tensor.tensor_shape).num_elements() > _FEW_BYTES:
        return None
    known = tf.make_ndarray(tensor)
    known.flags.writeable = False
    return known


class Constants(Analysis[np.ndarray | None]):
    """The value of a small tensor that is the same on every run, or None."""

    unknown = None

    def transfer(self, value: Value) -> Generator[Value, np.ndarray | None, np.ndarray | None]:
        node, dtype = value.node, value.dtype
        if dtype is None or not (dtype.is_floating or dtype.is_integer or dtype.is_bool):
            return None
        if node.op == "Const" or (node.op == ARG and node.binding is not None):
            return stored(node, _MOST_ELEMENTS)
        if (source := self.facts.source(value)) is not None:
            return (yield source)
        if dtype.is_integer and node.op in IFS | CASES:  # such as the dense shape of a gradient
            results: list[Any] = []
            for branch in bodies(node):
                results.append((yield branch.results[value.index]))
            same = results and all(result is not None and np.array_equal(result, results[0]) for result in results)
            return results[0] if same else None
        if node.op in ("Shape", "Size", "Rank"):
            return _measure(node.op, node.inputs[0].shape, dtype)
        if node.op == "VariableShape":
            variable = self.facts.root(node.inputs[0]).node.binding
            data = private.handle_data.get(variable)
            known = data is not None and data.shape_and_type
            return _measure("Shape", tf.TensorShape(data.shape_and_type[0].shape), dtype) if known else None
        if node.op not in _ELEMENTWISE and node.op not in _SHAPED:
            return None
        inputs = []
        for operand in node.inputs:
            if (known := (yield operand)) is None:
                return None
            inputs.append(known)
        try:
            if node.op in _ELEMENTWISE:
                return fold(node.op, dtype, *inputs)
            result = _SHAPED[node.op](node, *inputs)
        except (ValueError, IndexError, TypeError, ZeroDivisionError):  # the op would fail when run
            return None
        return None if result is None else np.asarray(result, dtype.as_numpy_dtype)


def _measure(op: str, shape: tf.TensorShape, dtype: tf.DType) -> np.ndarray | None:
    if shape.rank is None or (op != "Rank" and not shape.is_fully_defined()):
        return None
    answer = shape.rank if op == "Rank" else shape.as_list() if op == "Shape" else shape.num_elements()
    return np.asarray(answer, np.int64).astype(dtype.as_numpy_dtype)
