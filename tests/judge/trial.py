"""Runs one program under graphfix and under stock `tf.function`, and says what harm was done."""

import itertools
from collections import Counter

import numpy as np

from .formula import FALLBACK
from .programs import REPORTED, Execution, family_of
from .rounding import PRECISIONS
from .truth import Point
from .verdict import judge

GROWTH, ALLOWANCE = 20, 500  # a rewritten graph has at most this many times stock's ops, plus this many
_RESULTS = ["value", "gradient for x", "gradient for w", "second derivative for x", "second derivative for w"]


def seeds(first, count, family=None):
    """The seeds from the first on, or only those that draw from one family."""
    first += REPORTED * (family is not None and family not in map(family_of, range(first, first + 100)))
    return list(itertools.islice((s for s in itertools.count(first) if family in (None, family_of(s))), count))


def trial(program):
    """How many elements had each outcome, and one line about the first harm or None."""
    try:
        ours = Execution(program, rewritten=True)
    except Exception as error:
        Execution(program, rewritten=False)  # if stock raises too, the fault is in the program
        return Counter(), f"{program}: raises {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    names = ours.op_names()
    if not ours.report.remarks and not any("graphfix" in name for name in names):
        loud = sum(int((~np.isfinite(result)).sum()) for call in ours.results for result in call)
        return Counter({"programs unchanged": 1, "stay loud": loud}), None
    stock = Execution(program, rewritten=False)
    counts, harm = _compare_numbers(program, stock, ours)
    harm = _compare_programs(stock, ours, len(names)) or harm
    return counts, harm and f"{program}: {harm}"


def _compare_programs(stock, ours, size):
    for remark in ours.report.remarks:
        if "bug in graphfix" in remark.advice or "was stopped" in remark.message:
            return f"rule {remark.rule}: {remark.message}"
    if ours.side_effects != stock.side_effects:
        return f"traces and calls are {ours.side_effects}, and {stock.side_effects} in stock"
    if not all(np.array_equal(a[0], b[0]) for a, b in zip(stock.results, ours.results)):
        return "the random numbers differ"
    if size > GROWTH * (before := len(stock.op_names())) + ALLOWANCE:
        return f"the graph grew from {before} ops to {size}"
    return None


def _compare_numbers(program, stock, ours):
    counts, seen = Counter(), set()
    for inputs, theirs, mine in zip(program.inputs(), stock.results, ours.results):
        if [result.shape for result in theirs] != [result.shape for result in mine]:
            return counts, "the shapes of the results differ"
        rows = [slice(i, i + 1) for i in range(len(inputs[0]))] if program.formula.by_rows else [...]
        for row in rows:
            (x, w), (mask, *expected), (_, *got) = ([a[row] for a in arrays] for arrays in (inputs, theirs, mine))
            fallen = expected[0] == FALLBACK if program.has_fallback else None
            key = x.tobytes(), w.tobytes(), program.formula.uses("m") and mask.tobytes(), _flat(got).tobytes()
            if key in seen:
                continue
            seen.add(key)
            point = Point(program.formula, PRECISIONS[program.dtype], program.order, x, w, mask > 0, fallen)
            found, harm = judge(point, _flat(expected), _flat(got))
            counts += found
            if harm:
                return counts, _described(harm, point, got)
    return counts, None


def _flat(arrays):
    return np.concatenate([np.ravel(array) for array in arrays])


def _described(harm, point, results):
    labels = [f"{name} [{i}]" for name, result in zip(_RESULTS, results) for i in range(result.size)]
    digits = 17 if point.precision.name == "float64" else 9
    inputs = {"x": point.x, "w": point.w, "m": point.mask}
    listed = (
        f"{k}=[{', '.join(f'{x:.{digits}g}' for x in v.flat)}]" for k, v in inputs.items() if point.formula.uses(k)
    )
    numbers = f"stock {harm.stock:.{digits}g}, graphfix {harm.ours:.{digits}g}, truth {harm.truth}"
    return f"{labels[harm.element]} at {' '.join(listed)}: {numbers}"
