"""The state that deferring adds to a group of variables, and the ops that read, step and flush them."""

from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from graphfix import _tf
from graphfix._runtime import history
from graphfix._runtime.history import Coefficients, Layout

_CHUNK_ELEMENTS = 2**17  # a flush works through pieces that stay in the cache
_COMPILED_FLUSH_ELEMENTS = 2**22  # from here on, XLA's faster flush repays its compilation


@dataclass(frozen=True)
class Table:
    """A variable, known by its handle alone, so that using it sets off no hook."""

    handle: tf.Tensor
    dtype: tf.DType
    shape: tf.TensorShape

    def read(self) -> tf.Tensor:
        value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        value.set_shape(self.shape)
        return value

    def assign(self, value: tf.Tensor) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)

    def gather(self, ids: tf.Tensor) -> tf.Tensor:
        rows = tf.raw_ops.ResourceGather(resource=self.handle, indices=ids, dtype=self.dtype)
        rows.set_shape(ids.shape.concatenate(self.shape[1:]))
        return rows

    def scatter(self, ids: tf.Tensor, rows: tf.Tensor) -> None:
        tf.raw_ops.ResourceScatterUpdate(resource=self.handle, indices=ids, updates=rows)


class Store:
    def __init__(self, tables: Sequence[Table], layout: Layout) -> None:
        self.tables, self.layout = list(tables), layout
        self.rows: int = tables[0].shape[0]
        self.device: str = tables[0].handle.device
        with tf.init_scope(), tf.device(self.device):
            # A stamp is the clock when its row was stored. It is a float because int32 variables cannot be on a GPU.
            initial = {"stamps": tf.zeros([self.rows]), "history": layout.blank()}
            self.state = [
                _tf.resource_variable_ops.ResourceVariable(value, trainable=False, name=f"graphfix_{name}")
                for name, value in initial.items()
            ]
        self.stamps, self.history = (Table(variable.handle, variable.dtype, variable.shape) for variable in self.state)
        self._widths = [table.shape[1:].num_elements() for table in self.tables]
        self.compiles = tf.test.is_built_with_xla() and max(self._widths) * self.rows >= _COMPILED_FLUSH_ELEMENTS

    def current(self, ids: tf.Tensor, wanted: Sequence[int]) -> dict[int, tf.Tensor]:
        """Rows as dense training would have them. Nothing is written."""
        return self._caught_up(ids, self.stamps.gather(ids), wanted)

    def record(self, ids: tf.Tensor, rows: dict[int, tf.Tensor]) -> None:
        """Store the touched rows after a step. They are stamped one ahead of the clock, which `advance` then moves."""
        # This never raises a stamp. It makes all writes wait for all reads: otherwise XLA would copy the stamps.
        waiting = tf.math.is_nan(sum(tf.reshape(new, [tf.size(ids), self._widths[i]])[:, 0] for i, new in rows.items()))
        stamp = tf.cast(history.clock(self.history.read()) + 1, tf.float32)
        stamps = tf.maximum(stamp, tf.cast(waiting, tf.float32))
        with tf.control_dependencies([stamps]):
            self.stamps.scatter(ids, stamps)
            for index, new in rows.items():
                self.tables[index].scatter(ids, new)

    def advance(self, step: Coefficients, check: bool, under_xla: bool) -> None:
        """One more idle step for all other rows. Flush first if the history is full, or the step does not fit it."""
        entries = self.history.read()
        needed = history.clock(entries) + 1 >= self.layout.span
        if check:
            needed |= ~history.fits(self.layout, entries, step)
        if under_xla:  # XLA updates a table in place inside a loop, but may copy it for a conditional
            self._sweep(tf.cast(needed, tf.int32), padded=True)
            entries = tf.where(needed, self.layout.blank(), entries)
        else:
            tf.cond(needed, self.flush_function(), lambda: None)
            # Left as one op: Switch and Merge nodes would put the whole step on a slower executor.
            operations = tf.compat.v1.get_default_graph().get_operations()
            conditional = next(op for op in reversed(operations) if op.type == "If")
            conditional._set_attr("_lower_using_switch_merge", _tf.AttrValue(b=False))
            entries = self.history.read()
        self.history.assign(history.advance(self.layout, entries, step))

    def flush_function(self) -> tf.types.experimental.PolymorphicFunction:
        def graphfix_flush() -> None:
            with tf.device(self.device):
                self._sweep(1, padded=self.compiles)
                self.history.assign(self.layout.blank())

        return tf.function(graphfix_flush, autograph=False, jit_compile=self.compiles)

    def each_caught_up(self, ids: tf.Tensor, any_stamp: tf.Tensor) -> dict[int, tf.Tensor]:
        """All variables, for a computation that writes none, with no gather shared between them.

        XLA's CPU code for a shared gather is slower than two that are fused into their users. A stamp is never
        negative, so each `own_ids` equals `ids`, but XLA cannot tell.
        """
        stamps = self.stamps.gather(ids)
        rows: dict[int, tf.Tensor] = {}
        for index in range(self.layout.size):
            own_ids = ids * tf.cast(any_stamp >= -index, ids.dtype)
            rows |= self._caught_up(own_ids, stamps, [index])
        return rows

    def _caught_up(self, ids: tf.Tensor, stamps: tf.Tensor, wanted: Sequence[int]) -> dict[int, tf.Tensor]:
        needed = sorted({source for index in wanted for source in self.layout.sources(index)})
        entries = tf.gather(self.history.read(), tf.cast(stamps, tf.int32))
        stored = {index: self.tables[index].gather(ids) for index in needed}
        return history.catch_up(self.layout, entries, stored, list(wanted))

    def _sweep(self, times: tf.Tensor | int, padded: bool) -> None:
        """Store every row as it is now, stamped for a clock that starts again from 0."""
        chunk = min(self.rows, max(_CHUNK_ELEMENTS // max(self._widths), 1))
        chunks = -(-self.rows // chunk)
        moving = [index for index in range(self.layout.size) if self.layout.moves(index)]
        now = tf.cast(history.clock(self.history.read()), tf.float32)

        def catch_up_chunk(number: tf.Tensor) -> list[tf.Tensor]:
            start = tf.cast(number, tf.int64) * chunk
            if padded:  # XLA's scatter ignores ids past the end
                ids = start + tf.range(chunk, dtype=tf.int64)
            else:
                ids = tf.range(start, tf.minimum(start + chunk, self.rows))
            stamps = self.stamps.gather(ids)
            for index, rows in self._caught_up(ids, stamps, moving).items():
                self.tables[index].scatter(ids, rows)
            self.stamps.scatter(ids, tf.nn.relu(stamps - now))
            return [number + 1]

        tf.while_loop(lambda number: number < times * chunks, catch_up_chunk, [0], parallel_iterations=1)
