"""The sizes and the synthetic batches of the click model. This module needs only NumPy."""

import numpy as np

# Like the 26 categorical fields of a public click log: a few are huge, and most are small.
FIELD_ROWS = (
    1460, 580, 1_000_000, 250_000, 305, 24, 12_500, 630, 10, 93_000, 5700, 500_000, 3200,
    27, 15_000, 400_000, 10, 5650, 2170, 12, 300_000, 18, 15, 140_000, 105, 70_000,
)  # fmt: skip
WIDTH, NUMBERS, HIDDEN, BATCH = 16, 13, (256, 128, 64), 2048


def log_uniform(rng: np.random.Generator, rows: int | np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Ids as they fall when sorted by frequency: low ones repeat, and high ones stay idle."""
    return np.floor(np.exp(rng.random(shape) * np.log(rows))).astype(np.int32) - 1


def click_batch(rng: np.random.Generator, size: int = BATCH, rows: tuple[int, ...] = FIELD_ROWS) -> list[np.ndarray]:
    """An id for each field, the numeric features, and whether the user clicked."""
    ids = log_uniform(rng, np.array(rows), (size, len(rows)))
    return [ids, rng.random((size, NUMBERS), np.float32), (rng.random((size, 1)) < 0.25).astype(np.float32)]


def single_table_batch(rng: np.random.Generator, rows: int) -> list[np.ndarray]:
    return [log_uniform(rng, rows, (1024, 4)), rng.standard_normal(1024, np.float32)]
