"""Chooses the points at which Adam's denominator is interpolated. docs/catch-up.md has the method."""

import functools
import math

import numpy as np

NEAREST = 1e-30  # a smaller distance from a point counts as this one, which gives that point all the weight
_MOST_POINTS = 24
_LONGEST_MEMORY = 20_000


def chebyshev(count: int, width: float) -> np.ndarray:
    """Points in [-width, 0]."""
    return -width / 2 * (1 - np.cos(np.pi * (np.arange(count) + 0.5) / count))


def barycentric_weights(count: int) -> np.ndarray:
    return (-1.0) ** np.arange(count) * np.sin(np.pi * (np.arange(count) + 0.5) / count)


@functools.cache
def choose_points(
    momentum: float, decay: float, inner: float, outer: float, warms_up: bool, tolerance: float
) -> tuple[int, float] | None:
    """The fewest points, and their span in log(gain), that keep an idle move within a relative tolerance.

    The numerator shrinks by `momentum` a step and the gain by `decay ** inner`. With `warms_up`, the gain also
    follows a bias correction, which is at its steepest from the first step.
    """
    if not (0 < decay <= 1 and 0 < momentum < decay ** (inner * outer)):
        return None
    memory = math.log(tolerance / 8) / math.log(momentum / decay ** (inner * outer))
    if memory > _LONGEST_MEMORY:
        return None
    steps = np.arange(2 * math.ceil(memory) + 2)
    drift = inner * math.log(decay) * steps
    if warms_up:
        rate = decay if decay < 1 else 0.999
        drift = drift + inner * np.log((1 - rate) / (1 - rate ** (steps + 1)))
    log_weights = steps * math.log(momentum)
    matters = log_weights - outer * drift > math.log(tolerance / 8)
    width = -drift[matters].min()
    if width == 0:
        return 1, 0.0
    scales = np.exp(np.linspace(-8, 12 + width, 40))[:, None]
    exact = np.cumsum(np.exp(log_weights) * (np.exp(drift) * scales + 1) ** -outer, axis=1)
    for count in range(1, _MOST_POINTS + 1):
        points = chebyshev(count, width)
        distances = np.maximum(drift, -width)[:, None] - points
        basis = barycentric_weights(count) / np.where(np.abs(distances) < NEAREST, NEAREST, distances)
        basis *= np.exp(-outer * distances) / basis.sum(axis=1, keepdims=True)
        terms = (np.exp(points) * scales + 1) ** -outer @ basis.T
        if np.abs(np.cumsum(np.exp(log_weights) * terms, axis=1) / exact - 1).max() <= tolerance:
            return count, float(width)
    return None
