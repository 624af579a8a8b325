"""Small formulas over the scalars of a step, such as `1 - beta`, with constants folded."""

import math
from collections.abc import Callable
from typing import Any

from graphfix._ir.graph import Value

Scalar = float | Value | tuple[Any, ...]  # a tuple is an operator's name and its operands


def times(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, float) and isinstance(b, float):
        return a * b
    return 0.0 if 0.0 in (a, b) else b if a == 1.0 else a if b == 1.0 else ("multiply", a, b)


def plus(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, float) and isinstance(b, float):
        return a + b
    return b if a == 0.0 else a if b == 0.0 else ("add", a, b)


def over(a: Scalar, b: Scalar) -> Scalar:
    if isinstance(a, float) and isinstance(b, float) and b:
        return a / b
    return a if b == 1.0 or a == 0.0 else ("divide", a, b)


def root(a: Scalar) -> Scalar:
    return math.sqrt(a) if isinstance(a, float) and a >= 0 else ("sqrt", a)


def choose(condition: Value, a: Scalar, b: Scalar) -> Scalar:
    return a if a == b else ("where", condition, a, b)


def may_drop(factor: Scalar) -> bool:
    """Whether the term with this factor is left out, always or on one side of a choice."""
    if isinstance(factor, tuple):
        return factor[0] in ("where", "multiply") and any(map(may_drop, factor[1:]))
    return factor == 0.0


def evaluate(scalar: Scalar, leaf: Callable[[float | Value], Any], library: Any) -> Any:
    """`library` is NumPy or TensorFlow, which have these operators under the same names."""
    if not isinstance(scalar, tuple):
        return leaf(scalar)
    operator, *operands = scalar
    return getattr(library, operator)(*(evaluate(operand, leaf, library) for operand in operands))
