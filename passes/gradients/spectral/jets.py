"""An elementwise function of one tensor with its first two derivatives, by forward differentiation of a term.

The ops of tf.gradients would pass for a backward pass, so they cannot serve inside a forward formula.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

import tensorflow as tf

from graphfix.passes.gradients.algebra.tensors import Tensors
from graphfix.passes.gradients.algebra.terms import GROUP, LEAF, SUM, Atom, Term

# The slope and the curvature of each function, given its argument and its value.
_DERIVATIVES: dict[str, Callable[[tf.Tensor, tf.Tensor], tuple[tf.Tensor, tf.Tensor]]] = {
    "Exp": lambda x, y: (y, y),
    "Expm1": lambda x, y: (tf.exp(x), tf.exp(x)),
    "Log": lambda x, y: (1 / x, -tf.square(1 / x)),
    "Log1p": lambda x, y: (1 / (1 + x), -tf.square(1 / (1 + x))),
    "Sqrt": lambda x, y: (0.5 / y, -0.25 / y / x),
    "Sigmoid": lambda x, y: (y * tf.sigmoid(-x), y * tf.sigmoid(-x) * (1 - 2 * y)),
    "Softplus": lambda x, y: (tf.sigmoid(x), tf.sigmoid(x) * tf.sigmoid(-x)),
    "Tanh": lambda x, y: (tf.square(1 / tf.cosh(x)), -2 * y * tf.square(1 / tf.cosh(x))),
    "Sin": lambda x, y: (tf.cos(x), -y),
    "Cos": lambda x, y: (-tf.sin(x), -y),
    "Sinh": lambda x, y: (tf.cosh(x), y),
    "Cosh": lambda x, y: (tf.sinh(x), y),
}
_PIECEWISE = frozenset({"Abs", "Relu", "Maximum", "Minimum", "SelectV2"})
DIFFERENTIABLE = frozenset({*_DERIVATIVES, *_PIECEWISE, LEAF, SUM, GROUP, "Pow"})


@dataclass(frozen=True)
class Jet:
    value: tf.Tensor
    slope: tf.Tensor
    curvature: tf.Tensor

    @property
    def parts(self) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        return self.value, self.slope, self.curvature

    def map(self, function: Callable[[tf.Tensor], tf.Tensor]) -> "Jet":
        return Jet(*map(function, self.parts))

    def __add__(self, other: "Jet") -> "Jet":
        return Jet(*map(operator.add, self.parts, other.parts))

    def __mul__(self, other: "Jet") -> "Jet":
        (a, a1, a2), (b, b1, b2) = self.parts, other.parts
        return Jet(a * b, a1 * b + a * b1, a2 * b + 2 * a1 * b1 + a * b2)

    def __truediv__(self, other: "Jet") -> "Jet":
        (a, a1, a2), (b, b1, b2) = self.parts, other.parts
        value = a / b
        slope = (a1 - value * b1) / b
        return Jet(value, slope, (a2 - 2 * slope * b1 - value * b2) / b)


class Jets:
    """A derivative that is infinite, or that floats cannot tell as in 0 * inf, is not finite here either.

    At a kink the slope is that of TensorFlow's gradient. Where `rising` holds, the variable can only grow, and the
    slope is the one on that side.
    """

    def __init__(self, tensors: Tensors, variable: Atom, rising: tf.Tensor) -> None:
        self.tensors, self.variable, self.rising = tensors, variable, rising
        self.zero = tensors.number(0)
        self._known = {variable: Jet(tensors.atom(variable), tensors.number(1), self.zero)}

    def __call__(self, term: Term) -> Jet:
        varying = term.part([atom for atom in term.atoms if self.variable in atom.inside()])
        if not varying.factors:
            return self._constant(self.tensors(term))
        above = [self._power(atom, power) for atom, power in varying.factors if power > 0]
        below = [self._power(atom, -power) for atom, power in varying.factors if power < 0]
        found = functools.reduce(operator.mul, above or [self._constant(self.tensors.number(1))])
        found = functools.reduce(operator.truediv, below, found)
        if varying == term:
            return found
        factor = self.tensors(term / varying)
        return found.map(lambda part: part * factor)

    def _constant(self, value: tf.Tensor) -> Jet:
        return Jet(value, self.zero, self.zero)

    def _power(self, atom: Atom, power: Fraction) -> Jet:
        jet = self._atom(atom)
        factors = [jet] * int(power)
        if power % 1:
            root = tf.sqrt(jet.value)
            factors.append(self._chain(Term.of(atom), jet, root, *_DERIVATIVES["Sqrt"](jet.value, root)))
        return functools.reduce(operator.mul, factors)

    def _chain(self, argument: Term, inner: Jet, value: tf.Tensor, slope: tf.Tensor, curvature: tf.Tensor) -> Jet:
        """Where a clamp holds its argument still, even a root is flat."""
        if any(own.kind in _PIECEWISE for atom in argument.atoms for own in atom.inside()):
            still = tf.equal(inner.slope, 0) & tf.equal(inner.curvature, 0)
            slope, curvature = (tf.where(still, self.zero, part) for part in (slope, curvature))
        return Jet(value, slope * inner.slope, curvature * inner.slope * inner.slope + slope * inner.curvature)

    def _atom(self, atom: Atom) -> Jet:
        if atom not in self._known:
            self._known[atom] = self._compute(atom)
        return self._known[atom]

    def _compute(self, atom: Atom) -> Jet:
        value = self.tensors.atom(atom)
        if atom.kind == "SelectV2":
            return _choose(self.tensors(atom.args[0]), self(atom.args[1]), self(atom.args[2]))
        x, *others = map(self, atom.args)
        if atom.kind in (SUM, GROUP):
            return Jet(value, *functools.reduce(operator.add, others, x).parts[1:])
        if atom.kind == "Abs":
            sign = tf.sign(tf.where(self.rising & tf.equal(x.value, 0), x.slope, x.value))
            return x.map(lambda part: part * sign)
        if atom.kind == "Relu":
            return self._larger(self._constant(self.zero), x)
        if atom.kind == "Maximum":
            return self._larger(x, others[0])
        if atom.kind == "Minimum":
            return self._larger(x.map(tf.negative), others[0].map(tf.negative)).map(tf.negative)
        if atom.kind != "Pow":
            return self._chain(atom.args[0], x, value, *_DERIVATIVES[atom.kind](x.value, value))
        if any(self.variable in inner.inside() for inner in atom.args[1].atoms):
            log = self._chain(atom.args[0], x, tf.math.log(x.value), *_DERIVATIVES["Log"](x.value, value))
            return self._chain(atom.args[1], others[0] * log, value, value, value)
        p = others[0].value
        return self._chain(atom.args[0], x, value, p * x.value ** (p - 1), p * (p - 1) * x.value ** (p - 2))

    def _larger(self, first: Jet, second: Jet) -> Jet:
        overtaken = self.rising & tf.equal(first.value, second.value) & (second.slope > first.slope)
        return _choose((first.value >= second.value) & ~overtaken, first, second)


def _choose(condition: tf.Tensor, first: Jet, second: Jet) -> Jet:
    return Jet(*(tf.where(condition, a, b) for a, b in zip(first.parts, second.parts)))
