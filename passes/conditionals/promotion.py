"""Gives the branches of one result a common type, as NumPy does: a plain number takes the type of a tensor."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix.passes.conditionals.wording import Obstacle

_MARK = "_graphfix_numbers"


@dataclass(frozen=True)
class _Numbers:
    """What a tensor that was selected from plain numbers alone remembers, so that it is as pliant as they were."""

    numbers: list[Any]
    remake: Callable[[tf.DType], tf.Tensor]


def remember_numbers(result: tf.Tensor, items: Sequence[Any], remake: Callable[[tf.DType], tf.Tensor]) -> None:
    numbers = [_numbers(item) for item in items]
    if all(numbers):
        setattr(result, _MARK, _Numbers([number for some in numbers for number in some], remake))


def convert(item: Any, dtype: tf.DType) -> tf.Tensor:
    if not tf.is_tensor(item):
        return tf.constant(item if dtype == tf.string else np.asarray(item).astype(dtype.as_numpy_dtype), dtype)
    tensor = tf.convert_to_tensor(item)
    if tensor.dtype == dtype:
        return tensor
    if hasattr(item, _MARK) and item.graph is tf.compat.v1.get_default_graph():
        return getattr(item, _MARK).remake(dtype)
    return tf.cast(tensor, dtype)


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
    return getattr(item, _MARK).numbers if hasattr(item, _MARK) else []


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
