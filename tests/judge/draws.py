"""Random constants and inputs, within the range of a dtype."""

import math
import random

import numpy as np


class Draws(random.Random):
    def __init__(self, seed, precision):
        super().__init__(seed)
        self.precision = precision
        self.decades = int(math.log10(precision.largest))
        self.overflowing = {"float16": 12.0, "float64": 750.0}.get(precision.name, 100.0)  # exp of this overflows

    def chance(self, share):
        return self.random() < share

    def scale(self):
        """A physical constant, from 1e-18 to 1e18."""
        most = min(18, self.decades - 1)
        return float(f"{self.choice([1, 1, 1.2, 2.5, 6.6])}e{self.randint(-most, most)}")

    def epsilon(self):
        return self.choice([1e-2, 1e-3, 1e-4] if self.decades < 5 else [1e-3, 1e-5, 1e-7, 1e-8, 1e-12, 1e-18])

    def table(self, rows, columns, choices=(-2, -1, -0.5, 0.25, 0.5, 1, 1.5, 3)):
        return [[self.choice(choices) for _ in range(columns)] for _ in range(rows)]

    def normal(self, *shape):
        return np.reshape([self.gauss(0, 1) for _ in range(math.prod(shape))], shape)

    def positive(self, *shape):
        return np.reshape([self.uniform(0.1, 1.5) for _ in range(math.prod(shape))], shape)

    def small(self):
        """Small enough to cancel beside 1, wholly or in part."""
        return 10.0 ** -self.uniform(1, 1 - math.log10(self.precision.eps))

    def tiny(self):
        """Its square underflows."""
        return self.precision.tiny ** self.uniform(0.55, 0.65 if self.decades > 99 else 0.95)

    def large(self):
        return 10.0 ** self.uniform(1, min(self.decades, 30) - 1)

    def sprinkled(self, array, values, share):
        """The array, with a share of its elements drawn from the values instead."""
        return np.reshape([self.choice(values) if self.chance(share) else x for x in array.flat], array.shape)
