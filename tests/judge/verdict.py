"""The property, for one element of a value, a gradient or a second derivative.

- Where stock is finite, graphfix is no farther from the truth than stock is, beyond rounding.
- Where stock is not finite, graphfix is the true result, the limit or a convention, up to rounding; or is not finite.

Rounding is that of the formula as it is written. Where that formula fails in floats, its rounding has no bound, so it
counts only up to a few ulps of the largest related result, or of 1: a probability beside 1 is rounded as 1 is.
"""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from .functions import NAN, ZERO, mp
from .rounding import ULPS, EveryOpMoves, InFloats, InputsMove, TermsMove
from .truth import Truth, Undecided

_SAMPLES = 8  # evaluations under each kind of noise; four times as many are tried before a harm is reported


@dataclass(frozen=True)
class Harm:
    element: int
    stock: float
    ours: float
    truth: str


def judge(point, stock, ours):
    """How many elements had each outcome, and the first harm or None. The arguments are flat, as in `Truth`."""
    precision, counts = point.precision, Counter()
    with np.errstate(invalid="ignore", over="ignore"):
        is_same = np.isfinite(stock) & (
            np.abs(ours - stock) <= 2 * ULPS * precision.eps * np.abs(stock) + precision.tiny
        )
    is_loud = ~np.isfinite(stock) & ~np.isfinite(ours)
    counts.update({"same": int(is_same.sum()), "stay loud": int(is_loud.sum())})
    quick, careful = Referee(point), Referee(point, care=2)
    for element in map(int, np.flatnonzero(~is_same & ~is_loud)):
        numbers = element, float(stock[element]), float(ours[element])
        try:
            outcome = quick.outcome(*numbers) or careful.outcome(*numbers)
            if not outcome:
                return counts, Harm(*numbers, _confirmed(quick.truth, careful.truth, *numbers))
        except Undecided as condition:
            outcome = f"undecided: {condition}"
        counts[outcome] += 1
    return counts, None


def _confirmed(quick, careful, element, stock, ours):
    """The truth in words, once it is sure."""
    rough, fine = (
        [(reading.kind, reading.result(element)) for reading in t.readings(element)] for t in (quick, careful)
    )
    for (_, a), (_, b) in zip(rough, fine):
        if mp.isfinite(a) != mp.isfinite(b) or abs(a - b) > 1e-3 * abs(b - (ours if math.isfinite(ours) else 0)) > 0:
            raise Undecided("two precisions disagree")
    if careful.creeps(element, ours):
        raise Undecided("the limit is approached too slowly")
    if math.isnan(stock) and math.isfinite(ours) and careful.passes_a_lost_root(element):
        # graphfix leaves such a root alone, so stock's error shows wherever the NaN beside it is repaired.
        raise Undecided("stock's own root drops its gradient")
    answers = dict.fromkeys(f"{mp.nstr(value, 9)} ({kind})" for kind, value in fine if not mp.isnan(value))
    if not answers and math.isfinite(stock):
        raise Undecided("stock is finite where nothing is true")
    return " or ".join(answers) or "undefined"


def grade(point, results):
    """`right`, `wrong`, or `loud` if the only fault is a NaN or an infinity. No digit may be lost to cancellation."""
    referee, grades = Referee(point, care=2), {"right"}
    for element, result in enumerate(map(float, results)):
        readings = list(referee.truth.readings(element))
        if math.isfinite(result):
            grades.add("right" if any(referee.is_near(r, element, result) for r in readings) else "wrong")
        elif any(abs(reading.result(element)) <= point.precision.largest for reading in readings):
            grades.add("loud")
    return max(grades, key=["right", "loud", "wrong"].index)


class Referee:
    def __init__(self, point, care=1):
        self.truth, self.precision, self._samples = Truth(point, care), point.precision, {}

    def outcome(self, element, stock, ours):
        """None for harm."""
        readings = self.truth.readings(element)
        if not math.isfinite(ours):
            return None if any(self._is_usable(reading, element, stock) for reading in readings) else "made loud"
        if not math.isfinite(stock):
            is_right = any(self.is_near(r, element, ours) or self._is_as_written(r, element, ours) for r in readings)
            return "repaired" if is_right else None
        for reading in readings:
            if self._is_no_farther(reading, element, stock, ours):
                true = reading.result(element)
                is_corrected = abs(stock - true) > 100 * (abs(ours - true) + self._last_digits(true))
                return "corrected" if is_corrected else "no farther"
        return None

    def _is_usable(self, reading, element, stock):
        """Whether stock's number is better than a NaN: it is off by less than half of the largest related result."""
        true = reading.result(element)
        if not abs(true) <= self.precision.largest:
            return False
        return abs(stock - true) <= self._scale(reading, element) / 2 or self._is_no_farther(
            reading, element, true, stock
        )

    def _is_no_farther(self, reading, element, stock, ours):
        true = reading.result(element)
        if mp.isinf(true):
            return (ours - stock) * true > 0
        if not reading.run_at_point:
            return self.is_near(reading, element, ours, abs(stock - true))
        excess = abs(ours - true) - abs(stock - true) - self._last_digits(true)
        return excess <= 0 or any(move >= excess for move in self._moves(reading.run, EveryOpMoves, element))

    def is_near(self, reading, element, ours, allowed=ZERO):
        """Whether this is the truth, as nearly as a stable formula would give it."""
        true = reading.result(element)
        if not mp.isfinite(true):
            return False
        excess = abs(ours - true) - allowed - self._last_digits(true)
        if excess <= 0:
            return True
        most, terms, inputs = 4 * ULPS * self.precision.eps * max(1, self._scale(reading, element)), ZERO, ZERO
        # A difference that has cancelled to noise no longer has large slopes, so the terms are also moved alone.
        noises = InputsMove, TermsMove, EveryOpMoves
        for moved, *summed in zip(*(self._moves(reading.run, noise, element) for noise in noises)):
            inputs = max(inputs, moved if mp.isfinite(moved) else ZERO)
            terms = max(terms, *(min(move, most) if mp.isfinite(move) else most for move in summed))
            if terms + inputs >= excess:
                return True
        return False

    def _is_as_written(self, reading, element, ours):
        """Whether the formula survives in floats once masks and conventions are applied, and rounds to this."""
        if not reading.run_at_point:
            return False
        moves = list(self._moves(reading.run_at_point, InFloats, element))
        true = reading.result(element)
        return all(map(mp.isfinite, moves)) and abs(ours - true) <= max(moves) + self._last_digits(true)

    def _last_digits(self, true):
        return 2 * ULPS * self.precision.eps * abs(true) + self.precision.tiny

    def _scale(self, reading, element):
        return max((abs(r) for r in map(reading.result, self.truth.related(element)) if mp.isfinite(r)), default=ZERO)

    def _moves(self, run, noise, element):
        """How far the element moves in each sample of the noise, or NaN."""
        for seed in range(_SAMPLES * self.truth.care**2):
            key = run.args, noise, seed
            if key not in self._samples:
                self._samples[key] = run(noise(self.precision, seed)).results
            move = abs(self._samples[key][element] - run().results[element])
            yield move if mp.isfinite(move) else NAN
