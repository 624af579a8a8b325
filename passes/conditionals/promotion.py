"""Gives the branches of one result a common type, as NumPy does: a plain number takes the type of a tensor."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix.passes.conditionals.wording import Obstacle

_MARK = "_graphfix_numbers"  # on a tensor that was selected from plain numbers alone: those numbers


def remember_numbers(result: tf.Tensor, items: Sequence[Any]) -> None:
    """Keep a tensor that was selected from plain numbers as pliant as they were."""
    numbers = [_numbers(item) for item in items]
    if all(numbers):
        setattr(result, _MARK, [number for some in numbers for number in some])


def converted_as_a_number(original: Callable[..., Any], tensor: Any, dtype: Any = None, name: Any = None) -> Any:
    """A shim for the conversion of a tensor. One that was selected from plain numbers takes a type as they do."""
    numbers = getattr(tensor, _MARK, None) if dtype is not None and dtype != tensor.dtype else None
    if numbers and dtype.is_numeric and functools.reduce(_admit, numbers, dtype) == dtype:
        return convert(tensor, dtype)
    return original(tensor, dtype, name)


def dividing(original: Callable[..., Any], x: Any, y: Any, name: Any = None) -> Any:
    """A division converts each operand by itself, and then compares their types."""
    if _numbers(y) and tf.is_tensor(y) and isinstance(x, tf.Tensor) and x.dtype.is_floating:
        y = tf.convert_to_tensor(y, x.dtype)
    return original(x, y, name)


def convert(item: Any, dtype: tf.DType) -> tf.Tensor:
    if not tf.is_tensor(item):
        return tf.constant(item if dtype == tf.string else _rounded(item, dtype), dtype)
    tensor = tf.convert_to_tensor(item)
    if tensor.dtype == dtype:
        return tensor
    converted = tf.cast(tensor, dtype)
    for held, wanted in _roundings(_numbers(item), tensor.dtype, dtype):
        converted = tf.where(tf.equal(tensor, held), wanted, converted)
    return converted


def _rounded(number: Any, dtype: tf.DType) -> np.ndarray:
    return np.asarray(number).astype(dtype.as_numpy_dtype)


def _roundings(numbers: Sequence[Any], held_as: tf.DType, dtype: tf.DType) -> list[tuple[np.ndarray, np.ndarray]]:
    """The numbers that a cast would spoil, as float32 does 0.1 for float64: each as it is held, and as it is wanted."""
    pairs: dict[Any, tuple[np.ndarray, np.ndarray]] = {}
    for number in numbers:
        held, wanted = _rounded(number, held_as), _rounded(number, dtype)
        key = 0 if abs(held.item()) < np.finfo(np.float32).tiny else held.item()  # kernels take a subnormal for 0
        if not np.array_equal(pairs.setdefault(key, (held, wanted))[1], wanted, equal_nan=dtype != tf.bfloat16):
            problem = f"an earlier conditional gave {number!r} and a number that {held_as.name} cannot tell from it"
            raise Obstacle(problem, f"Write them as tf.constant(..., tf.{dtype.name}).")
    return [(held, wanted) for held, wanted in pairs.values() if _rounded(held, dtype) != wanted]


def own_type(item: Any) -> tf.DType:
    """The type that TensorFlow gives a branch's result, whatever the other branches give."""
    with tf.init_scope():
        return item.dtype.base_dtype if tf.is_tensor(item) else tf.convert_to_tensor(item).dtype


def common_type(items: Sequence[Any]) -> tf.DType:
    numbers = [number for item in items for number in _numbers(item)]
    firm = [item for item in items if not _numbers(item)]
    if any(tf.is_tensor(item) and item.dtype.is_floating for item in firm):
        firm = [item for item in firm if not _is_literal(item)]
    if not firm:
        return functools.reduce(_admit, numbers, tf.convert_to_tensor(max(numbers, key=_generality)).dtype)
    return functools.reduce(_admit, numbers, functools.reduce(_promote, map(_type_of, firm)))


def _numbers(item: Any) -> list[Any]:
    if isinstance(item, bool | int | float | complex) and not isinstance(item, np.generic):
        return [item]
    return getattr(item, _MARK, [])


def _generality(number: Any) -> int:
    return "biufc".index(np.asarray(number).dtype.kind)


def _type_of(item: Any) -> tf.DType:
    return tf.convert_to_tensor(item).dtype if isinstance(item, str | bytes) else tf.as_dtype(item.dtype).base_dtype


def _is_literal(item: Any) -> bool:
    """Beside a float tensor, tf.constant(0) and np.sqrt(2) are meant as plain numbers."""
    scalar = tf.is_tensor(item) and item.dtype.is_integer and item.shape.rank == 0
    return isinstance(item, np.integer | np.floating) or (scalar and tf.get_static_value(item) is not None)


def _admit(dtype: tf.DType, number: Any) -> tf.DType:
    """The type, widened if it cannot hold the number."""
    if isinstance(number, complex):
        return _promote(dtype, tf.complex64)
    if dtype.is_floating or dtype.is_complex:
        return dtype
    if isinstance(number, float):
        return tf.float32 if dtype.is_bool else _promote(dtype, tf.float32)
    if dtype.is_integer and dtype.min <= number <= dtype.max:
        return dtype
    return _promote(dtype, tf.convert_to_tensor(number).dtype)


def _promote(first: tf.DType, second: tf.DType) -> tf.DType:
    if first == second:
        return first
    if not all(dtype.is_numeric or dtype.is_bool for dtype in (first, second)):
        problem = f"the branches give {first.name} and {second.name}, which have no common type"
        raise Obstacle(problem, "Convert one of them.")
    plain = (np.float32 if dtype == tf.bfloat16 else dtype.as_numpy_dtype for dtype in (first, second))
    return tf.as_dtype(np.promote_types(*plain))
