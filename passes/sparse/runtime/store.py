"""One table's variables and stamps, and the ops that catch its rows up."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._tf import private
from graphfix.passes.sparse.kernels.assembler import Assembler, Bytecode
from graphfix.passes.sparse.kernels.ops import CatchUp, Work
from graphfix.passes.sparse.runtime import history
from graphfix.passes.sparse.runtime.history import Layout

HANDLE = tf.TensorSpec([], tf.resource)
OWN_STATE = "_graphfix_state"  # an attribute of the handles of graphfix's own variables


@dataclass(frozen=True)
class Table:
    """A variable, known by its handle alone, so that using it sets off no hook."""

    handle: tf.Tensor
    dtype: tf.DType
    shape: tf.TensorShape
    by_columns: bool = False  # the variable holds the transpose of `shape`, and only the native kernels may use it

    @classmethod
    def new(cls, name: str, value: Any, device: str) -> "Table":
        """State of graphfix's own, which nothing tracks or saves. It lives as long as its handle.

        The value may be a function, which is then called on the device.
        """
        with tf.init_scope(), tf.device(None), tf.device(device):
            made = _tf.resource_variable_ops.ResourceVariable(value, trainable=False, name=f"graphfix_{name}")
        setattr(made.handle, OWN_STATE, True)
        return cls(made.handle, made.dtype, made.shape)

    def read(self) -> tf.Tensor:
        value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        value.set_shape(self.shape)
        return value

    def assign(self, value: Any) -> None:
        tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)

    def gather(self, ids: tf.Tensor) -> tf.Tensor:
        rows = tf.raw_ops.ResourceGather(resource=self.handle, indices=ids, dtype=self.dtype)
        rows.set_shape(ids.shape.concatenate(self.shape[1:]))
        keep_out_of_clusters(rows.op if tf.is_symbolic_tensor(rows) else None)
        return rows

    def scatter(self, ids: tf.Tensor, rows: tf.Tensor) -> None:
        keep_out_of_clusters(tf.raw_ops.ResourceScatterUpdate(resource=self.handle, indices=ids, updates=rows))


def keep_out_of_clusters(operation: Any) -> None:
    """XLA's auto-clustering would copy a table to write its rows, and would clamp an id that should be refused.

    This does not affect a function with `jit_compile=True`, which writes in place.
    """
    if operation is not None:
        private.set_attr(operation)("_XlaCompile", _tf.AttrValue(b=False))


def once_all_are_ready(values: Iterable[tf.Tensor]) -> Any:
    """A scope for writes that must happen together or not at all.

    TensorFlow runs every op whose inputs are ready, even after another has failed. A scatter to rows that were just
    gathered allocates nothing and cannot fail, and neither can an assignment. So all that can go wrong comes before.
    """
    with tf.control_dependencies(list(values)):
        ready = tf.no_op()
    return tf.control_dependencies([ready])


@dataclass(frozen=True)
class RowKind:
    """All that the arithmetic on a table's rows depends on. Tables of one kind share their traced functions."""

    layout: Layout
    shapes: tuple[tuple[int, ...], ...]  # of a row of each variable
    dtype: tf.DType

    @property
    def width(self) -> int:
        return max(map(math.prod, self.shapes))

    def caught_up(
        self, entries: tf.Tensor, stamps: tf.Tensor, rows: dict[int, tf.Tensor], wanted: Sequence[int]
    ) -> dict[int, tf.Tensor]:
        """Rows as dense training would have them, from the rows as stored and their stamps."""
        own = tf.gather(tf.cast(entries, self.dtype), tf.cast(stamps, tf.int64))
        columns = tf.unstack(own, axis=-1)

        def column(number: int, index: int) -> tf.Tensor:
            return columns[number][(..., *[None] * len(self.shapes[index]))]

        return history.catch_up(self.layout, column, rows, wanted, tf.math)

    @functools.cache  # noqa: B019  (a kind is a small value)
    def catch_up_bytecode(self) -> Bytecode:
        """`caught_up` for the native kernels."""
        assembler, moving = Assembler(), self.layout.moving
        are_wide = [math.prod(shape) == self.width for shape in self.shapes]
        stored = {index: assembler.variable(index, is_wide) for index, is_wide in enumerate(are_wide)}
        new = history.catch_up(
            self.layout, lambda number, index: assembler.history(number, are_wide[index]), stored, moving, assembler
        )
        return assembler.finish([(index, new[index], are_wide[index]) for index in moving])

    @property
    def history_spec(self) -> tf.TensorSpec:
        return tf.TensorSpec([self.layout.entries, self.layout.blank.size], tf.float64)


@dataclass(frozen=True, eq=False)
class Store:
    """A table with its optimizer's slots. A stamp is a float, because int32 variables cannot be on a GPU."""

    kind: RowKind
    tables: list[Table]
    stamps: Table

    @classmethod
    def of_handles(cls, kind: RowKind, handles: Sequence[tf.Tensor], rows: int | None = None) -> "Store":
        """Inside a function that is passed a store's `handles`."""
        tables = [Table(x, kind.dtype, tf.TensorShape([rows, *shape])) for x, shape in zip(handles, kind.shapes)]
        return cls(kind, tables, Table(handles[-1], tf.float32, tf.TensorShape([rows])))

    @property
    def handles(self) -> list[tf.Tensor]:
        return [table.handle for table in (*self.tables, self.stamps)]

    @property
    def rows(self) -> int:
        return self.stamps.shape[0]

    @property
    def native_catch_up(self) -> CatchUp:
        return CatchUp(self.kind.catch_up_bytecode(), tuple(self.kind.layout.movers), self.stamps.handle)

    @property
    def native_work(self) -> Work:
        return Work([table.handle for table in self.tables], self.native_catch_up, by_columns=self.tables[0].by_columns)

    def current(self, entries: tf.Tensor, ids: tf.Tensor, wanted: Sequence[int]) -> dict[int, tf.Tensor]:
        """Some variables' rows as they are now. Nothing is written."""
        needed = sorted({source for index in wanted for source in self.kind.layout.sources(index)})
        stored = {index: self.tables[index].gather(ids) for index in needed}
        return self.kind.caught_up(entries, self.stamps.gather(ids), stored, wanted)
