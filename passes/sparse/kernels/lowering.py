"""Translates a `RowProgram` into the kernels' bytecode."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from graphfix import _tf
from graphfix.passes.sparse.kernels.assembler import Assembler, Bytecode, Given, Operand, Register, Unsupported
from graphfix.passes.sparse.updates.program import GRADIENT, SCALAR, UNIFORM, VARIABLE, Instruction, RowProgram

TYPES = (tf.float32, tf.float64)


def _opcode(name: str, swapped: bool = False) -> Callable[..., Register]:
    def apply(*operands: Register) -> Register:
        return operands[0].assembler.apply(name, *(reversed(operands) if swapped else operands))

    return apply


def _select(condition: Register, chosen: Operand, other: Operand) -> Register:
    return condition.assembler.apply("SELECT", condition, chosen, other)


def _not(x: Register) -> Register:
    return _select(x, 0.0, 1.0)


def _reciprocal(x: Register) -> Register:
    return x.assembler.apply("DIVIDE", 1.0, x)


def _is_number(x: Register) -> Register:
    return x.assembler.apply("EQUAL", x, x)


def _sign(x: Register) -> Register:
    assembler = x.assembler
    return _select(_is_number(x), assembler.apply("LESS", 0.0, x) - assembler.apply("LESS", x, 0.0), x)


def _power(x: Register, exponent: Register) -> Register:
    """A general power has no vector instruction, and optimizers mostly take these."""
    match x.assembler.constant_in(exponent):
        case 2.0:
            return x * x
        case 0.5:
            return x.assembler.sqrt(x)
        case -0.5:
            return _reciprocal(x.assembler.sqrt(x))
    return x.assembler.apply("POWER", x, exponent)


_ELEMENTWISE: dict[str, Callable[..., Register]] = {
    **dict.fromkeys(("Add", "AddV2", "AddN"), lambda *terms: functools.reduce(operator.add, terms)),
    **dict.fromkeys(("Div", "RealDiv"), operator.truediv),
    **dict.fromkeys(("Inv", "Reciprocal"), _reciprocal),
    **dict.fromkeys(("Select", "SelectV2"), _select),
    **dict.fromkeys(("Mul", "LogicalAnd"), operator.mul),
    **dict.fromkeys(("Maximum", "LogicalOr"), _opcode("MAXIMUM")),
    "Abs": _opcode("ABS"),
    "ClipByValue": lambda x, low, high: x.assembler.maximum(x.assembler.apply("MINIMUM", x, high), low),
    "DivNoNan": lambda x, y: _select(y, x / y, 0.0),
    "Equal": _opcode("EQUAL"),
    "Exp": _opcode("EXP"),
    "Greater": _opcode("LESS", swapped=True),
    "GreaterEqual": _opcode("LESS_EQUAL", swapped=True),
    "IsFinite": lambda x: x.assembler.apply("LESS", x.assembler.apply("ABS", x), math.inf),
    "IsInf": lambda x: x.assembler.apply("EQUAL", x.assembler.apply("ABS", x), math.inf),
    "IsNan": lambda x: _not(_is_number(x)),
    "Less": _opcode("LESS"),
    "LessEqual": _opcode("LESS_EQUAL"),
    "Log": _opcode("LOG"),
    "LogicalNot": _not,
    "Minimum": _opcode("MINIMUM"),
    "MulNoNan": lambda x, y: x.assembler.multiply_no_nan(x, y),
    "Neg": lambda x: x * -1.0,
    "NotEqual": lambda x, y: _not(x.assembler.apply("EQUAL", x, y)),
    "OnesLike": lambda x: x.assembler.scalar(1.0),
    "Pow": _power,
    "Relu": lambda x: x.assembler.maximum(x, 0.0),
    "Rsqrt": lambda x: _reciprocal(x.assembler.sqrt(x)),
    "Sign": _sign,
    "Sqrt": _opcode("SQRT"),
    "Square": lambda x: x * x,
    "SquaredDifference": lambda x, y: (x - y) * (x - y),
    "Sub": operator.sub,
    "Tanh": _opcode("TANH"),
    "ZerosLike": lambda x: x.assembler.scalar(0.0),
}

# Each takes a row and the number of its elements.
_ALONG_A_ROW: dict[str, Callable[[Register, int], Register]] = {
    **dict.fromkeys(("Max", "Any"), lambda x, _: x.assembler.reduce("ROW_MAXIMUM", x)),
    "All": lambda x, _: _not(x.assembler.reduce("ROW_MAXIMUM", _not(x))),
    "EuclideanNorm": lambda x, _: x.assembler.sqrt(x.assembler.reduce("ROW_SUM", x * x)),
    "Mean": lambda x, count: x.assembler.reduce("ROW_SUM", x) / count,
    "Min": lambda x, _: x.assembler.reduce("ROW_MAXIMUM", x * -1.0) * -1.0,
    "Sum": lambda x, _: x.assembler.reduce("ROW_SUM", x),
}


def _size(instruction: Instruction) -> int | None:
    return tf.TensorShape(instruction.shape).num_elements()


class _Lowering:
    """Runs programs on registers. A *size* is the number of elements in one row."""

    def __init__(self, variables: Sequence[Instruction]) -> None:
        self.assembler, self.dtype = Assembler(), variables[0].dtype
        if self.dtype not in TYPES or any(variable.dtype != self.dtype for variable in variables):
            raise Unsupported("its variables are not all float32, or all float64")
        self.width = max(_size(variable) or 0 for variable in variables)
        self.are_wide = list(map(self.is_wide, variables))
        self.old = [self.assembler.variable(index, is_wide) for index, is_wide in enumerate(self.are_wide)]

    def is_wide(self, instruction: Instruction) -> bool:
        if not self.width or _size(instruction) not in (1, self.width):
            raise Unsupported("it works on a part of each row")
        return _size(instruction) == self.width

    def run(
        self, instructions: Sequence[Instruction], variables: Sequence[Register], is_idle: bool = False
    ) -> list[Register | None]:
        """The result of each instruction. A constant that is no single number, such as a list of axes, has None."""
        rows, gradients, scalars = iter(variables), itertools.count(), itertools.count()
        done: list[Register | None] = []
        for instruction in instructions:
            if instruction.op == VARIABLE:
                done.append(next(rows))
            elif instruction.op == GRADIENT:
                done.append(self._gradient(instruction, next(gradients), is_idle))
            elif instruction.op == SCALAR:
                is_number = _size(instruction) == 1 and instruction.dtype in (self.dtype, tf.bool)
                given = Given(next(scalars))
                done.append(self.assembler.scalar(given) if is_number else None)
            elif instruction.op == "Const":
                done.append(self._constant(instruction))
            else:
                operands = [done[index] for index in instruction.inputs]
                done.append(self._compute(instruction, instructions[instruction.inputs[0]], operands))
        return done

    def _gradient(self, instruction: Instruction, index: int, is_idle: bool) -> Register:
        if instruction.dtype not in (self.dtype, tf.bool, tf.float16, tf.bfloat16, tf.float32):
            raise Unsupported(f"its gradient is {instruction.dtype.name}")
        idle = float(instruction.idle or 0)
        return (
            self.assembler.scalar(idle) if is_idle else self.assembler.gradient(index, self.is_wide(instruction), idle)
        )

    def _constant(self, instruction: Instruction) -> Register | None:
        value = tf.make_ndarray(_tf.AttrValue.FromString(dict(instruction.attrs)["value"]).tensor)
        is_number = value.size == 1 and instruction.dtype in (self.dtype, tf.bool)
        return self.assembler.scalar(float(np.ravel(value)[0])) if is_number else None

    def _compute(self, instruction: Instruction, first: Instruction, operands: list[Register | None]) -> Register:
        op, x = instruction.op, operands[0]
        if instruction.dtype not in (self.dtype, tf.bool):
            raise Unsupported(f"it computes in {instruction.dtype.name}")
        is_wide = self.is_wide(instruction)
        if x is not None:
            keeps_size = _size(first) == _size(instruction)
            if op == "Cast" and instruction.dtype == tf.bool:
                return _select(x, 1.0, 0.0)
            if op in (UNIFORM, "Cast") or (op in ("ExpandDims", "Reshape", "Squeeze") and keeps_size):
                return x
            if keeps_size and _size(first) == 1 and op in ("StridedSlice", *_ALONG_A_ROW):
                return self.assembler.apply("ABS", x) if op == "EuclideanNorm" else x
            if op in _ALONG_A_ROW and not is_wide:
                return _ALONG_A_ROW[op](x, self.width)
        if op not in _ELEMENTWISE:
            raise Unsupported(f"it goes through {op}")
        if None in operands:
            raise Unsupported("it has a coefficient for each column")
        return _ELEMENTWISE[op](*operands)

    def new_rows(self, program: RowProgram, variables: Sequence[Register], is_idle: bool = False) -> list[Register]:
        """The rows of all variables after the program."""
        done = self.run(program.instructions, variables, is_idle)
        return program.merged(variables, [done[index] for _, index in program.results])

    def add_total(self, number: int, total: RowProgram, rows: Register) -> None:
        """Accumulate what a program of one variable sums in its last instruction. See `total_factor`."""
        *instructions, last = total.instructions
        summand = instructions[last.inputs[0]]
        if last.op not in ("L2Loss", "Mean", "Sum") or total.inputs(SCALAR):
            raise Unsupported(f"it takes {last.op} over the table, with coefficients that may change")
        done = self.run(instructions, [rows])
        a, b = done[last.inputs[0]], done[last.inputs[0]] if last.op == "L2Loss" else 1.0
        if summand.op == "Square" and last.op != "L2Loss":
            a = b = done[summand.inputs[0]]
        assert a is not None and b is not None
        self.assembler.accumulate(number, a, b, self.is_wide(summand))

    def finish(self, program: RowProgram, new: Sequence[Register]) -> Bytecode:
        return self.assembler.finish([(index, new[index], self.are_wide[index]) for index in program.written])


@functools.lru_cache(256)
def update(program: RowProgram, totals: tuple[tuple[int, RowProgram], ...] = ()) -> Bytecode:
    """The update, which then accumulates each of `totals` over the new rows of the variable with that index."""
    lowering = _Lowering(program.inputs(VARIABLE))
    new = lowering.new_rows(program, lowering.old)
    for number, (index, total) in enumerate(totals):
        lowering.add_total(number, total, new[index])
    return lowering.finish(program, new)


@functools.lru_cache(256)
def update_with_products(program: RowProgram) -> Bytecode:
    """Its totals are two matrices: `sum(x[i] * x[j])` for the variables' old rows, and then for the new ones."""
    lowering = _Lowering(program.inputs(VARIABLE))
    new = lowering.new_rows(program, lowering.old)
    pairs = [pair for rows in (lowering.old, new) for pair in itertools.product(rows, rows)]
    for number, (a, b) in enumerate(pairs):
        lowering.assembler.accumulate(number, a, b, is_wide=True)
    return lowering.finish(program, new)


@functools.lru_cache(256)
def update_with_check(program: RowProgram) -> Bytecode:
    """Its one total counts the elements that a further idle step would change."""
    lowering = _Lowering(program.inputs(VARIABLE))
    new = lowering.new_rows(program, lowering.old)
    again = lowering.new_rows(program, new, is_idle=True)
    for index in program.written:
        changes = _not(lowering.assembler.apply("EQUAL", new[index], again[index]))
        lowering.assembler.accumulate(0, changes, 1.0, lowering.are_wide[index])
    return lowering.finish(program, new)


@functools.lru_cache(256)
def only_total(total: RowProgram) -> Bytecode:
    lowering = _Lowering(total.inputs(VARIABLE))
    lowering.add_total(0, total, lowering.old[0])
    return lowering.assembler.finish()


def total_factor(total: RowProgram, rows: int) -> float:
    """What the kernel's total must be multiplied by, for a table of this length."""
    op = total.instructions[-1].op
    if op == "Mean":
        return 1 / (rows * (_size(total.instructions[0]) or 1))
    return 0.5 if op == "L2Loss" else 1.0


def gradients_are_wide(program: RowProgram) -> list[bool]:
    width = max(_size(variable) or 0 for variable in program.inputs(VARIABLE))
    return [_size(gradient) == width for gradient in program.inputs(GRADIENT)]
