"""An update's arithmetic on rows, as plain data that refers to no graph.

Tables whose programs are equal are updated together, and share traced and compiled functions, also across traces.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix._tf import private
from graphfix.passes.sparse.runtime import xla
from graphfix.passes.sparse.runtime.store import HANDLE, Table

VARIABLE, GRADIENT, SCALAR, UNIFORM = "variable", "gradient", "scalar", "uniform"


@dataclass(frozen=True)
class Instruction:
    """A TensorFlow op on earlier results, the next input of one kind, or one number spread over all rows."""

    op: str
    dtype: tf.DType
    shape: tuple[int | None, ...] | None = None  # of a row; for a scalar, its own
    inputs: tuple[int, ...] = ()
    attrs: tuple[tuple[str, bytes], ...] = ()
    idle: Any = None  # what a gradient holds in an idle row, if that is known


@dataclass(frozen=True)
class RowProgram:
    instructions: tuple[Instruction, ...]
    results: tuple[tuple[int, int], ...]  # each variable that is written, and the instruction that gives its new rows

    def inputs(self, kind: str) -> list[Instruction]:
        return [instruction for instruction in self.instructions if instruction.op == kind]

    @property
    def written(self) -> list[int]:
        return [variable for variable, _ in self.results]

    @property
    def has_static_shapes(self) -> bool:
        inputs = (*self.inputs(VARIABLE), *self.inputs(GRADIENT), *self.inputs(SCALAR))
        return all(tf.TensorShape(instruction.shape).is_fully_defined() for instruction in inputs)

    def run(self, variables: Sequence[Any], gradients: Sequence[Any] | None, scalars: Sequence[Any]) -> list[tf.Tensor]:
        """In a graph: the new rows of the written variables. With no gradients, this is the idle step."""
        given = {VARIABLE: iter(variables), GRADIENT: iter(gradients or ()), SCALAR: iter(scalars)}
        create_op = private.create_op(tf.compat.v1.get_default_graph())
        done: list[tf.Tensor] = []

        def shape_of(instruction: Instruction) -> list[Any]:
            count = variables[0].shape[0]
            return [tf.shape(variables[0])[0] if count is None else count, *(instruction.shape or ())]

        for instruction in self.instructions:
            inputs = [done[index] for index in instruction.inputs]
            if instruction.op == GRADIENT and gradients is None:
                done.append(tf.fill(shape_of(instruction), tf.constant(instruction.idle, instruction.dtype)))
            elif instruction.op in given:
                done.append(next(given[instruction.op]))
            elif instruction.op == UNIFORM:
                done.append(tf.fill(shape_of(instruction), tf.reshape(inputs[0], [])))
            elif instruction.op == "Reshape":
                done.append(tf.reshape(inputs[0], shape_of(instruction)))
            else:
                attrs = {name: _tf.AttrValue.FromString(attr) for name, attr in instruction.attrs}
                done.append(create_op(instruction.op, inputs, [instruction.dtype], attrs=attrs).outputs[0])
        return [done[index] for _, index in self.results]

    def merged(self, old: Sequence[Any], new: Sequence[Any]) -> list[Any]:
        """The rows of all variables, from those before a run and its results."""
        return list((dict(enumerate(old)) | dict(zip(self.written, new))).values())

    def is_settled(self, variables: Sequence[tf.Tensor], scalars: Sequence[tf.Tensor]) -> tf.Tensor:
        """In a graph: whether an idle step would leave these rows exactly as they are."""
        again = self.run(variables, None, scalars)
        return tf.reduce_all([tf.reduce_all(tf.equal(x, variables[i])) for i, x in zip(self.written, again)])

    @functools.cached_property
    def idle_scalars(self) -> list[int]:
        """The positions of the scalars that matter to an idle row. One that only scales the gradient does not."""
        positions = iter(range(len(self.instructions)))
        needs: list[set[int] | None] = []  # None for a value that is zero
        for instruction in self.instructions:
            op, inputs = instruction.op, [needs[index] for index in instruction.inputs]
            if (op == GRADIENT and instruction.idle == 0) or (op == "Mul" and None in inputs):
                needs.append(None)
            else:
                needs.append({next(positions)} if op == SCALAR else set().union(*filter(None, inputs)))
        return sorted(set().union(*filter(None, (needs[index] for _, index in self.results))))


@functools.lru_cache(256)
def passing(program: RowProgram, rows: int, compiled: bool, checks: bool) -> Any:
    """An idle step on whole variables, in place if compiled. If it `checks`, it tells whether they are now settled."""

    def graphfix_pass(handles: Any, scalars: Any) -> tf.Tensor:
        tables = _tables(program, rows, handles)
        old = [table.read() for table in tables]
        new = program.run(old, None, scalars)
        for index, value in zip(program.written, new):
            tables[index].assign(value)
        return program.is_settled(program.merged(old, new), scalars) if checks else tf.constant(False)

    handles = [HANDLE] * len(program.inputs(VARIABLE))
    return xla.traced(graphfix_pass, handles, _scalar_specs(program), compiled=compiled)


@functools.lru_cache(256)
def totalling(program: RowProgram, rows: int) -> Any:
    """A program that ends in a reduction, compiled on whole variables so that it needs no copy of them."""

    def graphfix_total(handles: Any, scalars: Any) -> tf.Tensor:
        return program.run([table.read() for table in _tables(program, rows, handles)], (), scalars)[0]

    return xla.traced(graphfix_total, [HANDLE] * len(program.inputs(VARIABLE)), _scalar_specs(program), compiled=True)


@functools.lru_cache(256)
def seems_to_settle(program: RowProgram) -> bool:
    """Whether a second idle step changes nothing, on made-up rows. This only guides the plan: each step checks."""
    rng = np.random.default_rng(0)

    def sample(instruction: Instruction) -> tf.Tensor:
        rows = rng.uniform(-2, 2, [8, *tf.TensorShape(instruction.shape)])
        return tf.cast(np.concatenate([rows, np.abs(rows)]), instruction.dtype)

    def graphfix_trial() -> tf.Tensor:
        scalars = [tf.cast(tf.fill(x.shape, 0.375), x.dtype) for x in program.inputs(SCALAR)]
        old = list(map(sample, program.inputs(VARIABLE)))
        once = program.run(old, None, scalars)
        twice = program.run(program.merged(old, once), None, scalars)
        return tf.reduce_any([tf.reduce_any(tf.abs(a - b) > 0) for a, b in zip(once, twice)])

    try:
        return not xla.run(xla.traced(graphfix_trial), "CPU:0")[0]
    except tf.errors.OpError:  # the made-up numbers do not suit some op
        return False


def _tables(program: RowProgram, rows: int, handles: Sequence[tf.Tensor]) -> list[Table]:
    variables = zip(handles, program.inputs(VARIABLE))
    return [Table(handle, x.dtype, tf.TensorShape([rows, *(x.shape or ())])) for handle, x in variables]


def _scalar_specs(program: RowProgram) -> list[tf.TensorSpec]:
    return [tf.TensorSpec(x.shape, x.dtype) for x in program.inputs(SCALAR)]
