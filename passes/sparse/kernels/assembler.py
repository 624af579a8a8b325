"""Writes programs in the kernels' bytecode, which c/program.h defines.

Arithmetic on a `Register` appends an instruction. A register is *wide* if it holds whole rows and *narrow* if it holds
one number for each row. One that holds a scalar serves as either.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from graphfix.passes.sparse.kernels.library import library

MOST_REGISTERS = 256  # as in c/program.h

_EFFECTS = ("STORE", "ACCUMULATE")


class Unsupported(Exception):
    """The kernels cannot run this arithmetic. The message says what in it."""


@dataclass(frozen=True)
class Given:
    """A scalar that is known only when the step runs: the one at this position among those of a `RowProgram`."""

    position: int


@dataclass(frozen=True)
class _Step:
    opcode: str
    is_wide: bool
    operands: tuple[int, ...] = ()  # the numbers of earlier steps
    index: int = 0


@dataclass(frozen=True)
class Bytecode:
    instructions: tuple[tuple[str, bool, int, tuple[int, ...], int], ...]  # opcode, is_wide, result, operands, index
    scalars: tuple[float | Given, ...]
    total_count: int

    def encoded(self, first_scalar: int) -> list[int]:
        """For an op in whose list of scalars this program's own start at `first_scalar`."""
        opcodes, numbers = library().opcodes, [len(self.instructions)]
        for opcode, is_wide, result, operands, index in self.instructions:
            place = index + first_scalar if opcode == "SCALAR" else index
            numbers += [opcodes.index(opcode), is_wide, result, *(*operands, 0, 0, 0)[:3], place]
        return numbers


@dataclass(frozen=True, eq=False)
class Register:
    assembler: "Assembler"
    step: int
    is_wide: bool | None  # None for a scalar

    def __add__(self, other: "Operand") -> "Register":
        return self.assembler.apply("ADD", self, other)

    def __sub__(self, other: "Operand") -> "Register":
        return self.assembler.apply("SUBTRACT", self, other)

    def __mul__(self, other: "Operand") -> "Register":
        return self.assembler.apply("MULTIPLY", self, other)

    def __truediv__(self, other: "Operand") -> "Register":
        return self.assembler.apply("DIVIDE", self, other)


Operand = Register | float


class Assembler:
    """Equal instructions are written once, and those that nothing needs are dropped."""

    def __init__(self) -> None:
        self._steps: dict[_Step, int] = {}
        self._scalars: dict[str, float | Given] = {}  # by their text, which tells -0.0 from 0.0

    def _add(self, opcode: str, is_wide: bool, *operands: Register, index: int = 0) -> Register:
        step = _Step(opcode, is_wide, tuple(operand.step for operand in operands), index)
        return Register(self, self._steps.setdefault(step, len(self._steps)), None if opcode == "SCALAR" else is_wide)

    def scalar(self, value: float | Given) -> Register:
        self._scalars.setdefault(repr(value), value)
        return self._add("SCALAR", True, index=list(self._scalars).index(repr(value)))

    def constant_in(self, register: Register) -> float | None:
        step = list(self._steps)[register.step]
        value = list(self._scalars.values())[step.index] if step.opcode == "SCALAR" else None
        return value if isinstance(value, float) else None

    def variable(self, index: int, is_wide: bool) -> Register:
        return self._add("VARIABLE", is_wide, index=index)

    def gradient(self, index: int, is_wide: bool, idle: float) -> Register:
        return self._add("GRADIENT", is_wide, self.scalar(idle), index=index)

    def history(self, column: int, is_wide: bool) -> Register:
        return self._add("HISTORY", is_wide, index=column)

    def fitted(self, operand: Operand, is_wide: bool) -> Register:
        if not isinstance(operand, Register):
            return self.scalar(float(operand))
        return self._add("SPREAD", True, operand) if is_wide and operand.is_wide is False else operand

    def apply(self, opcode: str, *operands: Operand) -> Register:
        """An elementwise instruction. It is wide if any operand is."""
        is_wide = any(isinstance(operand, Register) and operand.is_wide for operand in operands)
        return self._add(opcode, is_wide, *(self.fitted(operand, is_wide) for operand in operands))

    def reduce(self, opcode: str, rows: Register) -> Register:
        return self._add(opcode, False, self.fitted(rows, True))

    def accumulate(self, total: int, a: Operand, b: Operand, is_wide: bool) -> None:
        self._add("ACCUMULATE", is_wide, self.fitted(a, is_wide), self.fitted(b, is_wide), index=total)

    # What `history.catch_up` needs, under TensorFlow's names.

    def sqrt(self, x: Register) -> Register:
        return self.apply("SQRT", x)

    def maximum(self, a: Operand, b: Operand) -> Register:
        return self.apply("MAXIMUM", a, b)

    def multiply_no_nan(self, x: Register, factor: Register) -> Register:
        return self.apply("SELECT", factor, x * factor, 0.0)

    def finish(self, stores: Sequence[tuple[int, Register, bool]] = ()) -> Bytecode:
        """`stores` has a variable's index, its new rows, and whether it is wide.

        A loaded variable's register may point into the table itself. So the stores come last, and take no such one.
        """
        steps = list(self._steps)
        new_rows = []
        for _, rows, is_wide in stores:
            is_loaded = steps[rows.step].opcode == "VARIABLE"
            new_rows.append(self.fitted(self.apply("COPY", rows) if is_loaded else rows, is_wide))
        for (index, _, is_wide), rows in zip(stores, new_rows):
            self._add("STORE", is_wide, rows, index=index)
        steps = list(self._steps)
        totals = [step.index + 1 for step in steps if step.opcode == "ACCUMULATE"]
        return Bytecode(_with_registers(steps), tuple(self._scalars.values()), max(totals, default=0))


def _with_registers(steps: list[_Step]) -> tuple[tuple[str, bool, int, tuple[int, ...], int], ...]:
    """Gives each result a register, and hands that on after its last use, so that few stay in the cache."""
    last_use: dict[int, int] = {}
    for number, step in reversed(list(enumerate(steps))):
        if step.opcode in _EFFECTS or number in last_use:
            last_use = dict.fromkeys(step.operands, number) | last_use
    needed = [number for number, step in enumerate(steps) if step.opcode in _EFFECTS or number in last_use]
    registers: dict[int, int] = {}
    fresh, free, instructions = itertools.count(), list[int](), []
    for number in sorted(needed, key=lambda number: steps[number].opcode != "SCALAR"):
        step = steps[number]
        if step.opcode not in _EFFECTS:
            registers[number] = free.pop() if free else next(fresh)
        operands = tuple(registers[operand] for operand in step.operands)
        instructions.append((step.opcode, step.is_wide, registers.get(number, 0), operands, step.index))
        spent = (x for x in dict.fromkeys(step.operands) if last_use[x] == number and steps[x].opcode != "SCALAR")
        free += [registers[operand] for operand in spent]
    if next(fresh) > MOST_REGISTERS:
        raise Unsupported("it holds too many values at once")
    return tuple(instructions)
