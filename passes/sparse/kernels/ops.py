"""Builds the native ops. c/request.h describes their inputs, and c/request.c the plan."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix._ir.graph import Node, Value
from graphfix._runtime import hooks
from graphfix._tf import private
from graphfix.passes.sparse.kernels.assembler import Bytecode, Given
from graphfix.passes.sparse.kernels.library import thread_count

LOOKUP, UPDATE, SWEEP, FLUSH, MERGE = (f"Graphfix{name}" for name in ("Lookup", "Update", "Sweep", "Flush", "Merge"))

_ROWS = "_graphfix_rows"  # an attribute: pairs of the positions of a variable and of a tensor of its ids
_NO_PROGRAM = -1
_NOTHING = np.zeros(0)


@dataclass(frozen=True)
class CatchUp:
    program: Bytecode
    movers: tuple[int, ...]  # a row in which these variables are all zero needs no catching up
    stamps: tf.Tensor


@dataclass(frozen=True)
class Work:
    """What an op does with one table, which is a weight together with its slots."""

    handles: Sequence[tf.Tensor]
    catch_up: CatchUp | None = None
    update: Bytecode | None = None
    scalars: Sequence[tf.Tensor] = ()  # those that the update is `Given`
    ids: Sequence[tf.Tensor] = ()
    looked_up: Sequence[int] = ()  # for a lookup: the variable that each tensor of ids takes rows from
    gradients: Sequence[tuple[tf.Tensor, bool]] = ()  # each with one row for each id, and whether its rows are wide
    by_columns: bool = False  # its variables are matrices, and what is called a row here is one of their columns


@dataclass(frozen=True)
class Moment:
    """The history and the clock, as they are before the step's update."""

    history: Any = None
    clock: Any = None


def lookup(tables: Sequence[Work], dtype: tf.DType, moment: Moment) -> list[tf.Tensor]:
    """The current rows for each tensor of ids, with no static shape. Deferred rows are caught up in place."""
    count = sum(len(table.ids) for table in tables)
    return _run(LOOKUP, tables, dtype, moment, [dtype] * count, result_count=count)[1]


def update(tables: Sequence[Work], dtype: tf.DType, moment: Moment) -> tf.Tensor:
    """Updates the touched rows of all tables, or of none. The result has each table's totals."""
    return _totals(tables, _run(UPDATE, tables, dtype, moment, [tf.float64])[1][0])


def sweep(tables: Sequence[Work], dtype: tf.DType, idle_rows_change: Any = True) -> tf.Tensor:
    """As `update`, but over every row."""
    further = [tf.convert_to_tensor(idle_rows_change)]
    return _totals(tables, _run(SWEEP, tables, dtype, Moment(), [tf.float64], further)[1][0])


def flush(tables: Sequence[Work], dtype: tf.DType, moment: Moment, start: Any, stop: Any) -> Any:
    """Catches up this range of each table's rows. In a graph, it returns the op."""
    return _run(FLUSH, tables, dtype, moment, [], [tf.convert_to_tensor([start, stop], tf.int64)])[0]


def merge(ids: tf.Tensor, rows: tf.Tensor) -> list[tf.Tensor]:
    """In a graph: the distinct ids in rising order, the place of each id among them, and their summed rows."""
    types = {name: _tf.AttrValue(type=x.dtype.as_datatype_enum) for name, x in (("id_type", ids), ("T", rows))}
    attrs, create = types | {"threads": _tf.AttrValue(i=thread_count())}, private.create_op(ids.graph)
    results = list(create(MERGE, [ids, rows], [ids.dtype, tf.int32, rows.dtype], attrs=attrs).outputs)
    for result, shape in zip(results, ([None], ids.shape, tf.TensorShape([None]).concatenate(rows.shape[1:]))):
        result.set_shape(shape)
    return results


def ids_taken_with(node: Node, positions: Sequence[int]) -> list[Value] | None:
    """The ids of the rows that a native op uses, in the variables at these inputs. None if it may use any.

    A flush uses none: it only does what was put off, and changes no logical value.
    """
    if node.op not in (LOOKUP, UPDATE, FLUSH) or _ROWS not in node.attrs:
        return None
    pairs = list(node.attrs[_ROWS].list.i)
    return [node.inputs[ids] for variable, ids in zip(pairs[::2], pairs[1::2]) if variable in positions]


def _total_count(tables: Sequence[Work]) -> int:
    return max((table.update.total_count for table in tables if table.update), default=0)


def _totals(tables: Sequence[Work], totals: tf.Tensor) -> tf.Tensor:
    totals.set_shape([len(tables), _total_count(tables)])
    return totals


class _Programs:
    """The distinct programs of one op, and the one list of scalars that they all read."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[int, ...], int] = {}
        self.encoded: list[int] = []
        self.scalars: list[Any] = []

    def number(self, program: Bytecode | None, given: Sequence[tf.Tensor] = ()) -> int:
        if program is None:
            return _NO_PROGRAM
        if (key := (id(program), *map(id, given))) not in self.numbers:
            self.numbers[key] = len(self.numbers)
            self.encoded += program.encoded(len(self.scalars))
            self.scalars += [given[x.position] if isinstance(x, Given) else x for x in program.scalars]
        return self.numbers[key]

    def scalar_tensor(self, dtype: tf.DType) -> tf.Tensor:
        """The distinct numbers are joined, and then put in order by one gather."""
        tensors = {id(x): x for x in self.scalars if not isinstance(x, float)}
        constants = tf.constant([x if isinstance(x, float) else 0.0 for x in self.scalars], dtype)
        if not tensors:
            return constants
        places = {key: len(self.scalars) + place for place, key in enumerate(tensors)}
        given = tf.stack([tf.cast(tf.reshape(x, []) if x.shape.rank else x, dtype) for x in tensors.values()])
        return tf.gather(tf.concat([constants, given], 0), [places.get(id(x), at) for at, x in enumerate(self.scalars)])


def _run(
    op: str,
    tables: Sequence[Work],
    dtype: tf.DType,
    moment: Moment,
    outputs: list[tf.DType],
    further: Sequence[tf.Tensor] = (),
    **counts: int,
) -> tuple[Any, list[tf.Tensor]]:
    """The op, if it is in a graph, and its results. Outside a graph it runs at once, past graphfix's hooks."""
    programs, described, handles = _Programs(), list[int](), list[Any]()
    pairs, id_places = list[tuple[int, int]](), itertools.count()
    for table in tables:
        catch_up = table.catch_up
        described += [
            programs.number(table.update, table.scalars),
            programs.number(catch_up.program if catch_up else None),
        ]
        described += [sum(1 << index for index in catch_up.movers) if catch_up else 0, table.by_columns]
        described += [len(table.handles), len(table.ids), len(table.gradients)]
        described += [*(table.looked_up or [0] * len(table.ids)), *(is_wide for _, is_wide in table.gradients)]
        own_ids = itertools.islice(id_places, len(table.ids))
        pairs += itertools.product(range(len(handles), len(handles) + len(table.handles)), own_ids)
        handles += [*table.handles, *([catch_up.stamps] if catch_up else [])]
    plan = [len(programs.numbers), *programs.encoded, _total_count(tables), len(tables), *described]
    ids = [x if x.dtype in (tf.int32, tf.int64) else tf.cast(x, tf.int64) for table in tables for x in table.ids]
    gradients = [rows for table in tables for rows, _ in table.gradients]
    times = [tf.convert_to_tensor(_NOTHING if x is None else x, tf.float64) for x in (moment.history, moment.clock)]
    inputs = [*handles, *ids, *gradients, programs.scalar_tensor(dtype), *times, tf.constant(plan, tf.int64), *further]
    counts |= {"variable_count": len(handles), "gradient_count": len(gradients), "threads": thread_count()}
    types = [x.dtype.as_datatype_enum for x in ids]
    if tf.executing_eagerly():
        attributes = "T", dtype.as_datatype_enum, "id_types", types, *itertools.chain(*counts.items())
        return None, hooks.execute_unhooked(op, inputs, attributes, len(outputs))
    attrs = {name: _tf.AttrValue(i=count) for name, count in counts.items()}
    attrs["T"] = _tf.AttrValue(type=dtype.as_datatype_enum)
    attrs["id_types"] = _tf.AttrValue(list=_tf.AttrValue.ListValue(type=types))
    if not any(table.by_columns for table in tables):
        attrs[_ROWS] = _tf.AttrValue(list={"i": [x for variable, at in pairs for x in (variable, len(handles) + at)]})
    operation = private.create_op(tf.compat.v1.get_default_graph())(op, inputs, outputs, attrs=attrs)
    return operation, list(operation.outputs)
