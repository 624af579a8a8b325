"""Compares arrays, and says how much of a difference rounding can explain."""

import numpy as np

Arrays = dict[str, np.ndarray]


def is_inexact(array: np.ndarray) -> bool:
    return array.dtype != object and not np.can_cast(array.dtype, np.int64) and array.dtype != np.uint64


def gaps(got: np.ndarray, want: np.ndarray) -> np.ndarray:
    """The difference in each element. It is infinite where only one side is a number, or the shapes differ."""
    if got.shape != want.shape:
        return np.asarray(np.inf)
    if want.dtype == object:
        return np.where(got == want, 0.0, np.inf)
    wide = np.result_type(want.dtype, np.float32) if want.dtype.kind in "fc" else np.float64
    with np.errstate(all="ignore"):
        found = np.nan_to_num(np.abs(got.astype(wide) - want.astype(wide)), nan=np.inf, posinf=np.inf)
        return np.where((got == want) | (np.isnan(got) & np.isnan(want)), 0.0, found)


def largest(array: np.ndarray) -> float:
    """The largest magnitude among the finite elements."""
    return float(np.max(np.abs(array), initial=0, where=np.isfinite(array)))


def rounding(want: np.ndarray, before: np.ndarray | None = None) -> np.ndarray | float:
    """A ten-thousandth of a result's largest element or, given its value before, a thousandth of a variable's move."""
    if not is_inexact(want):
        return 0.0
    epsilon = float(np.finfo(want.dtype).eps) if want.dtype.kind in "fc" else 2**-7  # bfloat16
    if before is None or before.shape != want.shape:
        return max(1e-4, 4 * epsilon) * largest(want)
    return max(1e-3, 4 * epsilon) * largest(gaps(want, before)) + 2 * epsilon * np.abs(want)


def beyond_rounding(got: np.ndarray, want: np.ndarray, before: np.ndarray | None = None) -> np.ndarray:
    found = gaps(got, want)
    return np.asarray((found == np.inf) | (found > rounding(want, before))) if found.any() else np.asarray(False)


def at(flat_index: int, shape: tuple[int, ...]) -> tuple[tuple[int, ...], str]:
    """An element's index, and the words for it."""
    index = tuple(int(i) for i in np.unravel_index(flat_index, shape))
    return index, f"at {list(index)} " if index else ""
