"""Finds the ops of a formula to which a convention applies at one point. Each convention needs a real zero.

- A weight of 0 drops its term, unless the weight also stands inside the term.
- A norm or an angle has gradient 0 at the origin.
- A vector over its own norm is 0 at the origin, with gradient 0.
"""

from .functions import ZERO, mp

_ROOTS = {"sqrt", "root", "abs"}
_ANGLES = {"acos", "asin"}


class Conventions:
    """Decides for each op when the formula is first evaluated, at the point itself, and repeats that nearby.

    Args:
      near, nearer, opposite: The formula's numbers with no convention, at two distances on one side and on the other.
      digits_apart: By how many powers of ten the two distances differ.
      nan_inputs: The bits of the inputs that are NaN.
      with_weights: Whether weights drop their terms.
      yielding: The indices of norms that are left to a limit, as in `tanh(norm(v)) * v / norm(v)`.
    """

    def __init__(self, near, nearer, opposite, digits_apart, nan_inputs, with_weights=True, yielding=()):
        self.near, self.nearer, self.opposite, self.digits_apart = near, nearer, opposite, digits_apart
        self.nan_inputs, self.with_weights, self.yielding = nan_inputs, with_weights, yielding
        self.tips = []  # the indices of the roots and angles that are at their singular point
        self._constants, self._weights = {}, {}

    def applied(self):
        """What tells one choice of conventions from another. It is empty if none applies."""
        constants = [index for index, value in self._constants.items() if value is not None]
        return (*constants, *(-index for index, flags in self._weights.items() if any(flags)))

    def constant(self, index, kind, value, operands):
        if index not in self._constants:
            self._constants[index] = self._find_constant(index, kind, value, operands)
        return self._constants[index]

    def weights(self, index, kind, a, b):
        if index not in self._weights:
            self._weights[index] = self._is_weight(a, b), kind == "product" and self._is_weight(b, a)
        return self._weights[index]

    def _find_constant(self, index, kind, value, operands):
        if kind in ("product", "quotient"):
            a, b = operands
            is_unit = self._is_unit(index, a, b) or (kind == "product" and self._is_unit(index, b, a))
            return ZERO if mp.isnan(value) and is_unit else None
        if kind in _ANGLES:
            is_tip = abs(abs(operands[0].value) - 1) < mp.eps * 2**64
        else:
            is_tip = (kind in _ROOTS or kind == "atan2") and all(map(self._vanishes, operands))
        if not is_tip or index in self.yielding or mp.isinf(value):
            return None
        self.tips.append(index)
        # A norm is defined on both sides, or at least is no steeper than its vector. The root of x itself is neither.
        # The root of a weighted square counts whatever the weight's sign.
        is_norm = not mp.isnan(self.opposite[index].value) or self._order(index) > 0.9
        if kind in ("abs", "atan2") or is_norm or (kind == "sqrt" and self._order(operands[0].index) > 1.8):
            return value if kind in _ANGLES else ZERO
        return None

    def _is_weight(self, factor, term):
        lets_nan_through = factor.inputs and term.inputs & self.nan_inputs
        # `p * log(p)` tends to 0 with p, whatever p is made of.
        is_inside = factor.inputs & term.inputs and term.log_of is not factor
        return self.with_weights and self._vanishes(factor) and not is_inside and not lets_nan_through

    def _is_unit(self, index, vector, length):
        """Whether this 0/0 is a vector over its norm, perhaps times something smooth. `v / sqrt(norm(v))` is not."""
        above, below = self.near[vector.index], self.near[length.index]
        if not self._vanishes(vector) or not self._tips_in(below) - self._tips_in(above):
            return False
        if not above.value or mp.isnan(above.value):  # 0 all around, or only under a weight: no order to measure
            return True
        if self._is_one_of_its_vector(above, below):
            return True
        return above.inputs & below.inputs and (abs(self._order(index)) < 0.05 or self._order(index) > 0.9)

    def _is_one_of_its_vector(self, element, length):
        """Whether `length` is a plain norm, or its inverse, of a vector that holds this element."""
        tips = self._tips_in(length) - self._tips_in(element)
        order = min(map(self._order, tips))
        is_plain = abs(order - 1) < 0.05 and abs(abs(self._order(length.index)) - 1) < 0.05
        return is_plain and any(element.index in self._behind(self.near[tip]) for tip in tips)

    def _tips_in(self, number):
        return self._behind(number).intersection(self.tips)

    def _behind(self, number):
        seen, pending = set(), [number]
        while pending:
            number = pending.pop()
            if number.index not in seen:
                seen.add(number.index)
                pending += number.operands
        return seen

    def _vanishes(self, number):
        return not number.value or (mp.isnan(number.value) and self._order(number.index) > 0.05)

    def _order(self, index):
        """The power of the distance from the point with which this number vanishes."""
        near, nearer = abs(self.near[index].value), abs(self.nearer[index].value)
        if not nearer:
            return mp.inf
        return mp.log10(near / nearer) / self.digits_apart


class LimitsOfParts:
    """Stands in for `Conventions`: each 0/0 or 0 * inf becomes its own limit, and the rest is left as it is written."""

    def __init__(self, limit_of):
        self.limit_of, self._limits = limit_of, {}

    def constant(self, index, kind, value, operands):
        if index not in self._limits:
            is_lost = kind in ("product", "quotient") and mp.isnan(value)
            self._limits[index] = self.limit_of(index) if is_lost else None
        return self._limits[index]

    def weights(self, index, kind, a, b):
        return False, False
