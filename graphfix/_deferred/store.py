"""The state that deferring adds to a group of variables, and the ops that read, step and flush them."""

from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from graphfix import _tf
from graphfix._deferred import history
from graphfix._deferred.history import Coefficients, Layout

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
        self.compiles = tf.test.is_built_with_xla() and self._width * self.rows >= _COMPILED_FLUSH_ELEMENTS

    @property
    def _width(self) -> int:
        return max(table.shape[1:].num_elements() for table in self.tables)

    def current(self, ids: tf.Tensor, wanted: Sequence[int]) -> dict[int, tf.Tensor]:
        """Rows as dense training would have them. Nothing is written."""
        needed = sorted({source for index in wanted for source in self.layout.sources(index)})
        entries = tf.gather(self.history.read(), tf.cast(self.stamps.gather(ids), tf.int32))
        stored = {index: self.tables[index].gather(ids) for index in needed}
        return history.catch_up(self.layout, entries, stored, list(wanted))

    def make_room(self, step: Coefficients | None, under_xla: bool) -> None:
        """Flush if the history is full, or if a step that has to be checked does not fit it."""
        entries = self.history.read()
        needed = history.clock(entries) >= self.layout.span
        if step is not None:
            needed |= ~history.fits(self.layout, entries, step)
        if under_xla:  # XLA updates a table in place inside a loop, but may copy it for a conditional
            self._sweep(tf.cast(needed, tf.int32), padded=True)
            self.history.assign(tf.where(needed, self.layout.blank(), entries))
        else:
            tf.cond(needed, self.flush_function(), lambda: None)
            # Left as one op: Switch and Merge nodes would put the whole step on a slower executor.
            operations = tf.compat.v1.get_default_graph().get_operations()
            conditional = next(op for op in reversed(operations) if op.type == "If")
            conditional._set_attr("_lower_using_switch_merge", _tf.AttrValue(b=False))

    def record(self, ids: tf.Tensor, rows: dict[int, tf.Tensor], step: Coefficients) -> None:
        """Store the touched rows after a step, which for all other rows is one more idle step."""
        entries = history.advance(self.layout, self.history.read(), step)
        stamps = tf.fill(tf.shape(ids), tf.cast(history.clock(entries), tf.float32))
        with tf.control_dependencies([entries, stamps, *rows.values()]):  # all or nothing, if one of these fails
            self.history.assign(entries)
            self.stamps.scatter(ids, stamps)
            for index, new in rows.items():
                self.tables[index].scatter(ids, new)

    def flush_function(self) -> tf.types.experimental.PolymorphicFunction:
        def graphfix_flush() -> None:
            with tf.device(self.device):
                self._sweep(1, padded=self.compiles)
                self.history.assign(self.layout.blank())

        return tf.function(graphfix_flush, autograph=False, jit_compile=self.compiles)

    def _sweep(self, times: tf.Tensor | int, padded: bool) -> None:
        chunk = min(self.rows, max(_CHUNK_ELEMENTS // self._width, 1))
        chunks = -(-self.rows // chunk)
        moving = [index for index in range(self.layout.size) if self.layout.moves(index)]

        def catch_up_chunk(number: tf.Tensor) -> list[tf.Tensor]:
            start = tf.cast(number, tf.int64) * chunk
            if padded:  # XLA's scatter ignores ids past the end
                ids = start + tf.range(chunk, dtype=tf.int64)
            else:
                ids = tf.range(start, tf.minimum(start + chunk, self.rows))
            for index, rows in self.current(ids, moving).items():
                self.tables[index].scatter(ids, rows)
            self.stamps.scatter(ids, tf.zeros_like(ids, tf.float32))
            return [number + 1]

        tf.while_loop(lambda number: number < times * chunks, catch_up_chunk, [0], parallel_iterations=1)
