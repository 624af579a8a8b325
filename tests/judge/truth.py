"""What is true of a formula at one point: its result, or else its limit, or else what the conventions give.

Results are flat lists: the values, the gradients for x and w, and then the second derivatives for x and w.
"""

import functools
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from . import on_numbers
from .conventions import Conventions, LimitsOfParts
from .formula import FALLBACK, Formula, direction, loss_weights
from .functions import INF, NAN, ZERO, mp
from .rounding import Exact, Precision
from .tape import Tape

MOST_DIGITS = 2500


class Undecided(Exception):
    """mpmath cannot tell what is true. The message is the condition that shows it."""


@dataclass(frozen=True)
class Point:
    formula: Formula
    precision: Precision
    order: int  # of the highest derivative
    x: np.ndarray
    w: np.ndarray
    mask: np.ndarray | None = None
    fallen: np.ndarray | None = None  # where the program took its own fallback


@dataclass(frozen=True)
class Ray:
    """A way to approach a point. On the side +1, zeros are approached from above and other numbers from within."""

    seed: int
    sides: tuple  # for x and for w; 0 draws a side for each element
    depths: tuple = (1, 1)  # the distance is a small number to these powers
    lagging: int | None = None  # the elements in even places (0) or in odd ones (1) come only half as deep

    def deeper(self):
        return Ray(self.seed, self.sides, tuple(2 * depth for depth in self.depths), self.lagging)


ABOVE, BELOW = Ray(0, (1, 1)), Ray(0, (-1, -1))
FROM_ABOVE = [ABOVE, Ray(1, (1, 1), (2, 1)), Ray(2, (1, 1), (1, 2))]
FROM_ALL_SIDES = [*FROM_ABOVE, BELOW, Ray(3, (0, 0))]
UNEVEN = [*FROM_ALL_SIDES, Ray(8, (1, 1), (2, 2), 0), Ray(9, (1, 1), (2, 2), 1)]
ASKEW = [Ray(4, (1, -1)), Ray(5, (-1, 1)), Ray(6, (0, 0)), Ray(7, (0, 0))]  # for a domain that the others all miss


@dataclass(frozen=True)
class Run:
    results: list
    tape: Tape
    outputs: list


@dataclass(frozen=True)
class Reading:
    """One answer that the laws allow."""

    kind: str
    result: Callable  # of an element
    run: Callable  # evaluates the formula under some noise, where this answer was found
    run_at_point: Callable | None = None  # the same at the point itself, if the answer needs no limit


class Truth:
    def __init__(self, point, care=1):
        """`care` multiplies the number of digits."""
        self.point, self.care, self.exact = point, care, Exact(point.precision)
        self.inputs = [float(value) for value in (*point.x.flat, *point.w.flat)]
        sizes = [abs(math.log10(abs(v))) for v in self.inputs + point.formula.constants() if v and math.isfinite(v)]
        spread = int(max(sizes, default=0))
        self.digits = 40 + 2 * spread
        self.depth = 30 + spread + min(spread, 30)  # an approach must come nearer than any scale in the formula
        if point.formula.uses("logsumexp") and point.formula.uses("log"):  # the log of a 0 competes with each input
            self.depth += min(int(2 * max(abs(v) for v in [0, *self.inputs] if math.isfinite(v)) / math.log(10)), 300)
        self._runs, self._digits, self._choices = {}, {}, {}

    def run(self, ray=None, conventions=None, noise=None):
        """At the point, or near it along a ray."""
        key = ray, conventions
        if key not in self._runs:
            digits = self.care * (self.digits + (4 * self.depth * max(ray.depths) if ray else 0))
            while not (run := self._settled(ray, conventions, digits)) and digits < MOST_DIGITS:
                digits = min(4 * digits, MOST_DIGITS)
            self._runs[key], self._digits[key] = run, digits
        if self._runs[key] is None:
            raise Undecided(f"it needs more than {MOST_DIGITS} digits")
        return self._evaluate(ray, conventions, noise, self._digits[key]) if noise else self._runs[key]

    def _settled(self, ray, conventions, digits):
        """None if a result depends on a number that these digits cannot hold, as `1 - tanh(1000)` is."""
        run = self._evaluate(ray, conventions, self.exact, digits)
        if any(output.doubtful for output in run.outputs):
            other = self._evaluate(ray, conventions, self.exact, digits, guesses_again=True)
            if not all(map(self._are_alike, run.results, other.results)):
                return None
        return run

    def _are_alike(self, a, b):
        precision = self.point.precision
        if mp.isnan(a) or mp.isnan(b):
            return mp.isnan(a) and mp.isnan(b)
        if min(abs(a), abs(b)) > precision.largest:
            return a * b > 0 and mp.isinf(a) == mp.isinf(b)
        return mp.isfinite(a) and abs(a - b) <= precision.eps * (abs(a) + precision.tiny) / 100

    def _evaluate(self, ray, conventions, noise, digits, guesses_again=False, moved=None):
        point, noise.is_on_a_ray = self.point, bool(ray)
        choices = self.run(None, conventions).tape.choices if ray else ()  # a mask stays as it is at the point
        with mp.workdps(digits), np.errstate(all="ignore"):
            tape = Tape(noise, conventions, choices, bool(ray) and not conventions, guesses_again)
            values = [noise.input(mp.mpf(value)) for value in self.inputs]
            values = self._approached(values, ray) if ray else values
            if moved:  # one input, to one side
                values[moved[0]] += moved[1] * mp.mpf(10) ** -self.depth
            tangents = [mp.mpf(float(d)) for d in direction(point.x.size)] if point.order == 2 else []
            inputs = [tape.input(v, 1 << i, t) for i, (v, t) in enumerate(itertools.zip_longest(values, tangents))]
            x, w = np.reshape(inputs[: point.x.size], point.x.shape), np.reshape(inputs[point.x.size :], point.w.shape)
            names = on_numbers.names(tape)
            y = point.formula.evaluate(names | {"x": x, "w": w, "m": point.mask})
            if point.fallen is not None:
                y = names["where"](point.fallen, FALLBACK, y)
            outputs = list(np.ravel(y))
            first, second = tape.gradients(outputs, loss_weights(len(outputs)), inputs)
            return Run([*(y.value for y in outputs), *first, *(second if point.order == 2 else [])], tape, outputs)

    def _approached(self, values, ray):
        rng, moved = random.Random(ray.seed), []
        for i, value in enumerate(values):
            is_w = i >= self.point.x.size
            depth = self.depth * ray.depths[is_w] // (2 if i % 2 == ray.lagging else 1)
            step = rng.uniform(0.3, 3) * mp.mpf(10) ** -depth
            side = ray.sides[is_w] or rng.choice([1, -1])
            if mp.isinf(value):
                moved.append(mp.sign(value) / step)
            else:
                moved.append(value - value * step * side if value else step * side)
        return moved

    def related(self, element):
        """The values that share an input with this element, and their derivatives up to its order."""
        outputs, count = self.run().outputs, len(self.inputs)
        if element < len(outputs):
            return [i for i, y in enumerate(outputs) if i == element or y.inputs & outputs[element].inputs]
        order, place = divmod(element - len(outputs), count)
        found = [i for i, y in enumerate(outputs) if y.inputs >> place & 1]
        places = [j for j in range(count) if j == place or any(outputs[i].inputs >> j & 1 for i in found)]
        return found + [len(outputs) + lower * count + j for lower in range(order + 1) for j in places]

    def _values_behind(self, element):
        outputs = self.run().outputs
        if element < len(outputs):
            return [element]
        return [i for i, y in enumerate(outputs) if y.inputs >> (element - len(outputs)) % len(self.inputs) & 1]

    def readings(self, element):
        """Each answer that the laws allow for an element, found only when it is asked for. It may not be finite."""
        at_point = self._reading("true result")
        if mp.isfinite(at_point.result(element)):
            yield at_point
            return
        limit = self._reading("limit", FROM_ALL_SIDES)
        yield limit
        if self._is_constant_along(element):
            yield Reading("true result, by differences", lambda _: ZERO, limit.run)
        if element < len(self.run().outputs):
            yield self._reading("limits of the parts", conventions=self._limits_of_parts)
        results = (element, *self._values_behind(element))
        if all(mp.isfinite(limit.result(i)) for i in results) and all(
            mp.isfinite(self._limit(i, UNEVEN)) for i in results
        ):
            return  # a convention yields where the whole formula has a limit
        yield self._reading("limit from above", FROM_ABOVE)  # a float's 0 is +0, as a temperature's or a dose's is
        for conventions in self._choices_of_conventions():
            at_point = self._reading("convention", conventions=conventions)
            is_enough = mp.isfinite(at_point.result(element))
            yield at_point if is_enough else self._reading("convention", FROM_ABOVE, conventions)
        if self._conventions(True, ()).tips and element >= len(self.run().outputs):
            yield Reading("convention", self._between_sides, limit.run)

    def _is_constant_along(self, element):
        """Whether this is a gradient for an input that moves no value, as x moves no `sqrt(w * w / x)` at w = 0."""
        count = len(self.run().outputs)
        place = element - count
        if not 0 <= place < len(self.inputs):
            return False
        values = [self.run().results[i] for i in self._values_behind(element)]
        if not all(map(mp.isfinite, values)):
            return False
        for side in (1, -1):
            moved = self._evaluate(None, None, self.exact, self.digits + 4 * self.depth, moved=(place, side)).results
            if [moved[i] for i in self._values_behind(element)] != values:
                return False
        return True

    def _reading(self, kind, rays=None, conventions=None):
        at_point = functools.partial(self.run, None, conventions)
        if not rays:
            return Reading(kind, at_point().results.__getitem__, at_point, at_point)
        result = functools.partial(self._limit, rays=rays, conventions=conventions)
        return Reading(kind, result, functools.partial(self.run, ABOVE, conventions))

    def _conventions(self, with_weights, yielding):
        key = with_weights, yielding
        if key not in self._choices:
            numbers = [self.run(ray).tape.numbers for ray in (ABOVE, ABOVE.deeper(), BELOW)]
            nan_inputs = sum(1 << i for i, value in enumerate(self.inputs) if math.isnan(value))
            self._choices[key] = Conventions(*numbers, self.depth, nan_inputs, with_weights, yielding)
            self.run(None, self._choices[key])
        return self._choices[key]

    @functools.cached_property
    def _limits_of_parts(self):
        near, nearer = (self.run(ray).tape.numbers for ray in (ABOVE, ABOVE.deeper()))
        return LimitsOfParts(lambda index: self._extrapolated(near[index].value, nearer[index].value))

    def _choices_of_conventions(self):
        """All of them first. But one part of a formula may have a limit while another needs a convention."""
        tips, seen = self._conventions(True, ()).tips, {()}
        groups = [(), tuple(tips)] + [(tip,) for tip in tips] + [tuple(t for t in tips if t != tip) for tip in tips]
        for yielding, with_weights in itertools.product(groups, [True, False]):
            conventions = self._conventions(with_weights, yielding)
            if conventions.applied() not in seen:
                seen.add(conventions.applied())
                yield conventions

    def _limit(self, element, rays, conventions=None):
        """NaN if it depends on the ray. A ray that leaves the formula's domain does not count."""
        if mp.isfinite(there := self.run(None, conventions).results[element]):
            return there

        def along(ray):
            return self.run(ray, conventions).results[element]

        def faults(ray):
            results = self.run(ray, conventions).results
            return sum(mp.isnan(results[i]) for i in (element, *self._values_behind(element)))

        if rays is not FROM_ABOVE and min(map(faults, rays)):
            rays = rays + ASKEW
        fewest = min(map(faults, rays))
        first, *others = [ray for ray in rays if faults(ray) == fewest]
        if not others:  # one ray shows no limit, so another of its kind must agree
            others = [ray for ray in [replace(first, seed=first.seed + 100)] if faults(ray) == fewest]
        near, limit = along(first), self._limit_along(first, along)
        if not mp.isfinite(limit):
            return limit if all(along(ray) * limit > 0 for ray in others) else NAN
        slack = max(1e3 * abs(near - limit), abs(limit) * 1e-6 or self._negligible())
        return limit if all(abs(along(ray) - limit) <= slack for ray in others) else NAN

    def _limit_along(self, ray, along):
        near, nearer = along(ray), along(ray.deeper())
        limit = self._extrapolated(near, nearer)
        if not mp.isnan(limit) or not near * nearer > 0:
            return limit
        drift, depth = mp.log(nearer / near), self.depth * max(ray.depths)
        if 16 * depth > MOST_DIGITS:
            return NAN
        # Exponents such as 1/3 and 3 cancel only up to rounding. What is left is a power of the distance, meant as 0.
        is_steady = abs(along(ray.deeper().deeper()) / nearer - (nearer / near) ** 2) < abs(drift) / 100
        if is_steady and abs(drift) < self.point.precision.eps * depth * math.log(10):
            return near * near / nearer
        return self._limit_along(ray.deeper(), along)  # a root of a root settles slowly

    def _negligible(self):
        return mp.mpf(10) ** -(self.depth // 4)

    def _extrapolated(self, near, nearer):
        if not mp.isfinite(near) or not mp.isfinite(nearer) or abs(near - nearer) <= abs(nearer) * 1e-9:
            return nearer
        if abs(nearer) < abs(near) * 1e-4 or max(abs(near), abs(nearer)) < self._negligible() ** 4:
            return ZERO
        return INF * mp.sign(nearer) if abs(nearer) > 1.5 * abs(near) else NAN

    def _between_sides(self, element):
        """A norm's slopes on opposite sides cancel, and leave the limit of the rest of the formula."""
        rays = ABOVE, BELOW, ABOVE.deeper(), BELOW.deeper()
        with mp.workdps(self.digits + 4 * self.depth):
            a, b, c, d = (self.run(ray).results[element] for ray in rays)
            return self._extrapolated((a + b) / 2, (c + d) / 2)

    def passes_a_lost_root(self, element):
        """Whether this derivative passes through a root that TensorFlow itself gives the slope 0 by mistake.

        It does so in a tf.norm whose squares underflow or are NaN, and where a root of 0 gets the gradient 0.
        """
        run, near = self.run(), self.run(ABOVE).tape
        lost, zero = run.tape.lost_in_norm, max(self.point.precision.tiny, mp.mpf(10) ** -(self.depth // 2))
        is_first_order = element < len(run.outputs) + len(self.inputs)
        for root in near.roots if is_first_order else ():
            adjoint = near.adjoints[root.index]
            if adjoint is not None and root.value**2 < zero and abs(adjoint) < mp.sqrt(root.value):
                lost |= root.inputs
        place = (element - len(run.outputs)) % len(self.inputs)
        return element >= len(run.outputs) and bool(lost >> place & 1)

    def creeps(self, element, target):
        """Whether the element nears the target like 1 / log(distance), too slowly to tell if that is its limit."""
        if mp.isfinite(self.run().results[element]):
            return False
        near, nearer = (abs(self.run(ray).results[element] - target) for ray in (ABOVE, ABOVE.deeper()))
        return near * 1e-4 < nearer < near * 0.75
