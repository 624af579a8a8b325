"""Turns terms back into tensors, while a new form is built."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import tensorflow as tf

from graphfix._analysis.axes import long_axes
from graphfix._analysis.base import Facts
from graphfix._engine.rules import Decline
from graphfix._ir.graph import Value
from graphfix._ir.ops import op_def
from graphfix.passes.gradients.algebra.norm_guard import is_guard_part
from graphfix.passes.gradients.algebra.terms import GROUP, LEAF, SUM, Atom, Term, Terms
from graphfix.passes.gradients.backward.region import Region, Written, rerun, working_type

_MOST_PRODUCTS = 4


@dataclass(frozen=True)
class Rerun:
    """The tensor of a leaf that the graph lacks: what an op would give for these terms as its float inputs."""

    value: Value
    operands: tuple[tuple[Value, Term | None], ...]  # kept here, since the op may be gone; None for no change


def opened_region(facts: Facts, terms: Terms, result: Value) -> Region:
    return Region(facts, result, lambda value: terms.is_opened(value) or is_guard_part(facts, value))


def call(op: str, *inputs: tf.Tensor) -> tf.Tensor:
    names = [argument.name for argument in op_def(op).input_arg]  # type: ignore[union-attr]
    return getattr(tf.raw_ops, op)(**dict(zip(names, inputs)))


def raised(x: tf.Tensor, power: Fraction) -> tf.Tensor:
    """For a positive power. A few products are quicker than Pow, and have all their derivatives at 0."""
    if power > _MOST_PRODUCTS or (2 * power) % 1:
        return x ** float(power)
    return functools.reduce(tf.multiply, [x] * int(power) + ([tf.sqrt(x)] if power % 1 else []))


def with_rank(x: tf.Tensor, rank: int | None) -> tf.Tensor:
    """Add or drop leading axes of length 1."""
    if rank is None or x.shape.rank in (None, rank):
        return x
    return x[(None,) * (rank - x.shape.rank)] if rank > x.shape.rank else tf.squeeze(x, [*range(x.shape.rank - rank)])


def arrange(x: tf.Tensor, old: Sequence[int], new: Sequence[int]) -> tf.Tensor:
    """Move the long axes of a tensor to other places."""
    if tuple(old) == tuple(new):
        return x
    if short := [axis for axis in range(-x.shape.rank, 0) if axis not in old]:
        x = tf.squeeze(x, short)
    if list(new) != sorted(new):
        x = tf.transpose(x, [new.index(axis) for axis in sorted(new)])
    for axis in range(-1, min(new), -1):
        x = x if axis in new else tf.expand_dims(x, axis)
    return x


class Tensors:
    """`known` holds what has been computed. To put a tensor in the place of an atom, enter it there first."""

    def __init__(self, region: Region, written: Written) -> None:
        self.region, self.written = region, written
        self.dtype = working_type([*region.inputs, *(node.output for node in region.nodes)])
        self.known: dict[Atom, tf.Tensor] = {}

    def number(self, value: Fraction | float) -> tf.Tensor:
        limits = np.finfo(self.dtype.as_numpy_dtype)
        if isinstance(value, Fraction) and value and not float(limits.tiny) <= abs(value) <= float(limits.max):
            raise Decline(f"A safe form of this formula would need a constant that {self.dtype.name} cannot hold.")
        return tf.constant(float(value), self.dtype)

    def __call__(self, term: Term) -> tf.Tensor:
        above = [self.power(atom, power) for atom, power in term.factors if power > 0]
        below = [self.power(atom, -power) for atom, power in term.factors if power < 0]
        above += [self.number(term.coefficient)] if term.coefficient != 1 or not above else []
        product = functools.reduce(tf.multiply, above)
        return product / functools.reduce(tf.multiply, below) if below else product

    def power(self, atom: Atom, power: Fraction) -> tf.Tensor:
        return raised(self.atom(atom), power)

    def atom(self, atom: Atom) -> tf.Tensor:
        if atom not in self.known:
            self.known[atom] = self.compute(atom)
        return self.known[atom]

    def compute(self, atom: Atom) -> tf.Tensor:
        if atom.kind == LEAF:
            return self._leaf(atom)
        if atom.kind == GROUP:
            return self(atom.args[0])
        if atom.kind != SUM:
            return call(atom.kind, *map(self, atom.args))
        total = self(atom.args[0])
        for term in atom.args[1:]:
            total = total - self(term * -1) if term.coefficient < 0 else total + self(term)
        return total + self.number(atom.data) if atom.data else total

    def plain(self, value: Value) -> tf.Tensor:
        tensor = self.written(value)
        return tf.cast(tensor, self.dtype) if tensor.dtype.is_floating else tensor

    def _leaf(self, atom: Atom) -> tf.Tensor:
        if isinstance(atom.data, Rerun):
            value = atom.data.value
            pairs = atom.data.operands
            inputs = [with_rank(self(term), x.shape.rank) if term else self.plain(x) for x, term in pairs]
            tensor = rerun(value.node, inputs)[value.index]
        else:
            value, tensor = atom.data, self.plain(atom.data)
        return arrange(tensor, long_axes(value), atom.axes) if atom.axes else tensor
