"""When work on a batch's rows beats work on the whole table, for each kind of device."""

from dataclasses import dataclass

import tensorflow as tf


@dataclass(frozen=True)
class Costs:
    """In elements. A sparse update costs as much as a dense one on `fixed`, plus `rows_per_id` for each id."""

    fixed: int
    rows_per_id: int
    compiled_pass: int  # from this size on, one compiled pass over a table repays its compilation

    def favours_rows(self, rows: int, shape: tf.TensorShape, ids: int = 0) -> bool:
        return (rows - self.rows_per_id * ids) * (shape[1:].num_elements() or 1) >= self.fixed


# `tools/benchmark.py overheads --crossover` measures the first two.
CPU = Costs(fixed=2**16, rows_per_id=2, compiled_pass=2**17)
# `fixed` is where the two met on an H200 (`tools/benchmark.py gpu-run`). The other figures are estimates.
GPU = Costs(fixed=2**24, rows_per_id=4, compiled_pass=2**24)
