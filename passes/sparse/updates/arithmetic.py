"""Reads a RowProgram out of a graph, with the values that the program is to be given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tensorflow as tf

from graphfix import _tf
from graphfix._analysis import op_kinds
from graphfix._analysis.base import Facts
from graphfix._analysis.constants import Constants
from graphfix._analysis.variables import handle_of
from graphfix._engine.rules import Decline
from graphfix._ir.calls import is_folded_call
from graphfix._ir.graph import Node, Value
from graphfix._ir.ops import IDENTITIES, operation_key
from graphfix._ir.paths import postorder
from graphfix._source import an_op
from graphfix.passes.sparse.rows.merging import ids_of
from graphfix.passes.sparse.rows.rowwise import RowValues
from graphfix.passes.sparse.rows.sparsity import REGROUPING, Rows
from graphfix.passes.sparse.updates.equal_scalars import EqualScalars, IsSetting
from graphfix.passes.sparse.updates.folded import applied_by, interpret, written_by
from graphfix.passes.sparse.updates.program import GRADIENT, SCALAR, UNIFORM, VARIABLE, Instruction, RowProgram
from graphfix.passes.sparse.updates.totals import Total
from graphfix.passes.sparse.updates.updates import Update, uniform_source

# These need no change to work on any number of rows, apart from Reshape, which a program knows.
_ANY_LENGTH = op_kinds.ELEMENTWISE | op_kinds.REDUCTIONS | REGROUPING

Gradient = Callable[[RowValues], tf.Tensor]


@dataclass
class Arithmetic:
    """A program, and where one table's inputs to it come from."""

    program: RowProgram
    gradients: list[Gradient] = field(default_factory=list)  # inside `build`, each gives its rows
    gradient_values: list[Value | None] = field(
        default_factory=list
    )  # each as the graph has it, unless a scatter gives it
    scalars: list[Value] = field(default_factory=list)
    numbers: tuple[int, ...] = ()  # those that `EqualScalars` gives the scalars
    needs_rows: bool = False  # a gradient is computed from the variables' own rows
    unknown: Value | None = None  # a gradient whose idle rows are not known


class _Reader:
    def __init__(self, variables: Sequence[Value], facts: Facts) -> None:
        self.facts = facts
        self.instructions = [Instruction(VARIABLE, x.dtype, self.row_shape(x)) for x in variables]
        self.result = Arithmetic(RowProgram((), ()))
        self.known: dict[Value, int] = {}
        self._scalars: dict[int, int] = {}

    def add(self, op: str, dtype: Any, *inputs: int, **details: Any) -> int:
        self.instructions.append(Instruction(op, dtype, inputs=inputs, **details))
        return len(self.instructions) - 1

    def row_shape(self, value: Value) -> tuple[int | None, ...] | None:
        height = self.facts[Rows].height(value)
        if not height and value.shape.rank is None:
            return None
        return tuple(value.shape.with_rank(height.rank)[1:] if height else value.shape[1:])

    def gradient(self, rows: Gradient, dtype: Any, shape: Any, idle: Any, value: Value | None = None) -> int:
        self.result.gradients.append(rows)
        self.result.gradient_values.append(value)
        return self.add(GRADIENT, dtype, shape=shape, idle=idle)

    def small(self, value: Value) -> int:
        """An input that is the same for all rows."""
        number = self.facts[EqualScalars](value)
        if number not in self._scalars:
            if (known := self.facts[Constants](value)) is not None:
                tensor = _tf.AttrValue(tensor=tf.make_tensor_proto(known, value.dtype)).SerializeToString()
                attrs = ("dtype", _type_attribute(value.dtype)), ("value", tensor)
                self._scalars[number] = self.add("Const", value.dtype, attrs=attrs)
            else:
                self.result.scalars.append(value)
                self.result.numbers += (number,)
                shape = None if value.shape.rank is None else tuple(value.shape)
                self._scalars[number] = self.add(SCALAR, value.dtype, shape=shape)
        return self._scalars[number]

    def compute(self, value: Value) -> int:
        """An op whose table-shaped inputs are known."""
        node = value.node
        if (source := uniform_source(value)) is not None:
            return self.add(UNIFORM, value.dtype, self.small(source), shape=self.row_shape(value))
        if node.op == "Reshape":
            return self.add(node.op, value.dtype, self.known[node.inputs[0]], shape=self.row_shape(value))
        inputs = [self.known[x] if x in self.known else self.small(x) for x in node.inputs]
        return self.elementwise(self.row_shape(value), node, inputs)

    def elementwise(self, row: Any, node: Node, inputs: list[int]) -> int:
        if node.op in IDENTITIES or (node.op == "Cast" and node.inputs[0].dtype == node.output.dtype):
            return inputs[0]
        return self.add(node.op, node.output.dtype, *inputs, attrs=operation_key(node)[1], shape=row)

    def written(self, row: Any, write: Node, old: int, new: int) -> int:
        """A variable's rows after an assignment, or a scatter that adds or subtracts."""
        if write.op == "AssignVariableOp":
            return new
        op, dtype = "AddV2" if "Add" in write.op else "Sub", self.instructions[old].dtype
        return self.add(op, dtype, old, new, attrs=(("T", _type_attribute(dtype)),), shape=row)

    def finish(self, results: dict[int, int]) -> Arithmetic:
        self.result.program = RowProgram(tuple(self.instructions), tuple(sorted(results.items())))
        return self.result


def of_total(total: Total, facts: Facts) -> Arithmetic:
    reader, result = _Reader(total.reads[0].outputs, facts), total.reduction.output
    reader.known = {read.output: 0 for read in total.reads}
    for value in (*total.values, result):
        reader.known[value] = reader.compute(value)
    return reader.finish({0: reader.known[result]})


def of_update(update: Update, handles: Sequence[Value], facts: Facts) -> Arithmetic:
    """The variables are numbered as in `handles`."""
    rows, reader = facts[Rows], _Reader([update.variables[handle] for handle in handles], facts)
    inside, from_variables = _split(update, facts)
    state = {handle: index for index, handle in enumerate(handles)}
    start, after = dict(state), dict[Node, dict[Value, int]]()

    def operands(value: Value) -> list[Value]:
        return (rows.table_shaped_inputs(value.node) or []) if value in inside and value not in reader.known else []

    def read(root: Value) -> int:
        for value in postorder([root], operands):
            if value in reader.known:
                continue
            if value.op == "ReadVariableOp":
                write = update.follows[value.node]
                reader.known[value] = (after[write] if write else start)[handle_of(value.node)]
            elif value in inside:
                reader.known[value] = reader.compute(value)
            else:
                idle = sparse.fill.item() if (sparse := rows(value)) and sparse.fill is not None else None
                reader.result.needs_rows |= value in from_variables
                reader.result.unknown = value if idle is None else reader.result.unknown
                rows_of = lambda at, value=value: at.of(value)  # noqa: E731
                reader.known[value] = reader.gradient(rows_of, value.dtype, reader.row_shape(value), idle, value)
        return reader.known[root]

    for write in update.writes:
        handle, applied = handle_of(write), applied_by(write)
        sample = update.variables[handle]
        row = reader.row_shape(sample)
        new = read(applied) if applied else reader.gradient(_scattered(write, sample), sample.dtype, row, 0)
        if is_folded_call(write):
            interpret(write, state, new, reader.small, partial(reader.elementwise, row), partial(reader.written, row))
        elif write.op == "ResourceScatterUpdate":
            chosen = reader.gradient(_scattered(write, sample, mask=True), tf.bool, row, False)
            typed = (("T", _type_attribute(sample.dtype)),)
            state[handle] = reader.add("SelectV2", sample.dtype, chosen, new, state[handle], attrs=typed, shape=row)
        else:
            state[handle] = reader.written(row, write, state[handle], new)
        after[write] = dict(state)
    return reader.finish({start[handle]: state[handle] for write in update.writes for handle in written_by(write)})


def _split(update: Update, facts: Facts) -> tuple[set[Value], set[Value]]:
    """The values that belong in the program, and those that depend on a variable.

    The others are computed for each table. That is where a gradient is scaled by something of its own, such as its
    norm, so that what follows is the same for all tables.
    """
    rows = facts[Rows]
    inside: set[Value] = set()
    from_variables: set[Value] = set()
    from_writes: set[Value] = set()  # these exist only inside the program
    zero_or_known: set[Value] = set()
    for value in update.values:
        node, table_shaped = value.node, rows.table_shaped_inputs(value.node) or []
        is_read = node.op == "ReadVariableOp"
        if is_read or not from_variables.isdisjoint(table_shaped):
            from_variables.add(value)
        if (is_read and update.follows[node]) or not from_writes.isdisjoint(table_shaped):
            from_writes.add(value)
        has_fill = (sparse := rows(value)) is not None and sparse.fill is not None
        fits = bool(table_shaped) and node.op in _ANY_LENGTH
        if is_read or (uniform_source(value) is not None and value.shape[1:].is_fully_defined()):
            inside.add(value)
        elif value in from_writes:
            if not fits:
                raise Decline(f"the update goes through {an_op(node.op)}, which graphfix cannot follow row by row")
            inside.add(value)
        elif fits and all(x in inside or x in zero_or_known for x in table_shaped):
            shared = all(facts[IsSetting](x) for x in node.inputs if x not in table_shaped)
            (inside if shared or not has_fill else zero_or_known).add(value)
        elif has_fill:
            zero_or_known.add(value)
    return inside, from_variables


def _scattered(write: Node, sample: Value, mask: bool = False) -> Gradient:
    """What a scatter adds to or puts in each row; with `mask`, whether it names the row."""

    def rows(at: RowValues) -> tf.Tensor:
        ids, row = at.edit.tensor(write.inputs[1]), sample.shape[1:].as_list()
        values = tf.ones([], sample.dtype) if mask else at.edit.tensor(write.inputs[2])
        if values.shape.rank == 0:
            values = tf.broadcast_to(values, tf.concat([tf.shape(ids), tf.constant(row, tf.int32)], 0))
        if write.op != "ResourceScatterUpdate" or mask:
            return at.summed(write, values) > 0 if mask else at.summed(write, values)
        zeros = tf.zeros([at.edit.tensor(at.merge.count), *row], sample.dtype)
        return tf.tensor_scatter_nd_update(zeros, at.merge.indices(ids_of(write))[..., None], values)

    return rows


def _type_attribute(dtype: Any) -> bytes:
    return _tf.AttrValue(type=tf.as_dtype(dtype).as_datatype_enum).SerializeToString()
