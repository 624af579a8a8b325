"""A polynomial in sines and cosines, as a sum of waves: it stays within their amplitudes of its mean.

If it is linear in some factor, it is a weighted mean of what it gives at the two ends of that factor's range. Its
distance from an end of its own range is then a sum of squares, since `1 - cos(x)` is `2 * sin(x / 2)**2`.
"""

import cmath
import math
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction

from graphfix.passes.gradients.algebra.indexed import addends
from graphfix.passes.gradients.algebra.terms import HALF, ONE, SUM, Atom, Term, Terms
from graphfix.passes.gradients.rounding.gaps import Waves

_MOST_WAVES = 64
_NOISE = 1e-13  # of the amplitudes, which are added up in floats

Factor = tuple[Atom, Fraction]
Spectrum = dict[frozenset, complex]


@dataclass(frozen=True)
class End:
    value: float
    gap: Waves


def ends_of_waves(terms: Terms, parts: dict[Term, Fraction]) -> tuple[End, End] | None:
    """The low and the high end of a sum of products, if these are all of sines and cosines."""
    if any(atom.kind not in ("Sin", "Cos", SUM) for product in parts for atom in product.atoms):
        return None
    parts = _multiplied_out(parts)
    factors = dict.fromkeys(factor for product in parts for factor in product.factors)
    if len(parts) < 2 or any(atom.kind not in ("Sin", "Cos") or power not in (1, 2) for atom, power in factors):
        return None
    written = tuple(product * coefficient for product, coefficient in parts.items())
    noise, ways = _NOISE * float(sum(map(abs, parts.values()))), []
    for free in (None, *factors):
        way = [(root, _spectrum(parts, free, end)) for end, root in _weights(terms, free)]
        if all(waves is not None for _, waves in way):
            ways.append([(root, waves) for root, waves in way if waves is not None])
    found = []
    for side in (-1, 1):
        ends = [_end(terms, way, side, noise, written) for way in ways]
        best = min((side * end.value for end in ends), default=0)
        tight = [end for end in ends if side * end.value <= best + noise and end.gap.parts]
        found.append(min(tight, key=lambda end: len(end.gap.parts), default=None))
    return (found[0], found[1]) if found[0] and found[1] else None


def _weights(terms: Terms, free: Factor | None) -> list[tuple[int, Term]]:
    """Each end of a factor's range, with the root of that end's weight."""
    if free is None:
        return [(0, ONE)]
    (angle,), is_sine = free[0].args, free[0].kind == "Sin"
    if free[1] == 2:
        return [(1, Term.of(free[0])), (0, terms.apply("Cos" if is_sine else "Sin", angle))]
    phase = -math.pi / 2 if is_sine else 0
    return [(1, _half_wave(terms, angle, phase)), (-1, _half_wave(terms, angle, phase + math.pi))]


def _half_wave(terms: Terms, angle: Term, phase: float) -> Term:
    """`cos((angle + phase) / 2)`. The phase is not added to the angle, which would round a small one away."""
    parts = [("Cos", math.cos(phase / 2)), ("Sin", -math.sin(phase / 2))]
    return terms.add([terms.apply(op, angle * HALF) * Fraction(size) for op, size in parts if abs(size) > _NOISE])


def _end(terms: Terms, way: list[tuple[Term, Spectrum]], side: int, noise: float, written: tuple[Term, ...]) -> End:
    reaches = [side * waves[frozenset()].real + sum(abs(c) for key, c in waves.items() if key) for _, waves in way]
    farthest, parts = max(reaches), []
    for (root, waves), reach in zip(way, reaches):
        if farthest - reach > noise:
            parts.append((farthest - reach, root))
        seen = set()
        for key, size in waves.items():
            if key and abs(size) > noise and key not in seen:  # a wave and its mirror image make one cosine
                seen.add(frozenset((term, -times) for term, times in key))
                angle = terms.add([term * times for term, times in key])
                parts.append((4 * abs(size), root * _half_wave(terms, angle, cmath.phase(-side * size))))
    return End(side * farthest if abs(farthest) > noise else 0.0, Waves(tuple(parts), written))


def _multiplied_out(terms: dict[Term, Fraction]) -> dict[Term, Fraction]:
    """Opens one sum in each product, as in `cos(a) * (1 - cos(b))`."""
    found: dict[Term, Fraction] = defaultdict(Fraction)
    for product, coefficient in terms.items():
        inner = next((Term.of(atom) for atom, power in product.factors if atom.kind == SUM and power == 1), ONE)
        for part, own in addends(inner).items():
            found[product / inner * part] += coefficient * own
    return found


def _spectrum(terms: dict[Term, Fraction], free: Factor | None, end: int) -> Spectrum | None:
    """The coefficient of `exp(i * angle)` for each angle, with the factor `free` held at `end`."""
    total: Spectrum = defaultdict(complex)
    for product, coefficient in terms.items():
        waves = [(dict[Term, Fraction](), complex(coefficient) * (end if free in product.factors else 1))]
        for atom in (atom for atom, power in product.factors if (atom, power) != free for _ in range(int(power))):
            angle = addends(atom.args[0])
            waves = [
                ({key: Fraction(own.get(key, 0) + sign * angle.get(key, 0)) for key in own | angle}, size * half)
                for own, size in waves
                for sign, half in ((1, 0.5 if atom.kind == "Cos" else -0.5j), (-1, 0.5 if atom.kind == "Cos" else 0.5j))
            ]
            if len(waves) > _MOST_WAVES:
                return None
        for own, size in waves:
            total[frozenset(item for item in own.items() if item[1])] += size
    return total
