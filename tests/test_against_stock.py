"""Law 0 on random programs: graphfix gives what stock `tf.function` gives, or else what is true in high precision.

GRAPHFIX_LONG=20000 runs that many programs, starting from the seed GRAPHFIX_SEED. A program depends on its seed alone.
"""

import os
import warnings
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from formula_judge import Element, is_close
from formula_programs import FALLBACK, Program

from graphfix.passes.gradients.analysis import ingredients, vectors
from graphfix.passes.gradients.formulas import vanishing

FIRST, COUNT = int(os.environ.get("GRAPHFIX_SEED") or 0), int(os.environ.get("GRAPHFIX_LONG") or 10)
RARE = [
    2419,  # an exponential map has its limit beside a norm that has only a convention
    4221,  # the series of a constant
    4400,  # a cast mask in a numerator
    9526,  # a vector over the root of its norm
    10708,  # a zero by chance that crosses a call
    16706,  # a masked angle that is NaN, beside a division by a function of its cosine
    17038,  # a vector that a mask's shield computes again
]
# Seeds below 20,000 at which the judge is not to be trusted, each with why.
BEYOND_THE_JUDGE = {
    **dict.fromkeys([10905, 11206, 11465], "it has too few digits for exp(-1 / x) beside 1"),
    **dict.fromkeys([10290, 19707], "it has no signed zero, and no constant infinity, for a division by a mask"),
    **dict.fromkeys([7163, 11790, 11877, 19531], "it takes one side of a cone, where the convention gives 0"),
    1551: "it does not see that `w**3 / w` is a weight of 0, where it does see that `w**2` is",
    1697: "it allows for no rounding in the argument of a sine, which is 2.6e9",
    19841: "it agrees that a tiny negative number has no power 1.5, where stock has rounded it to 0",
    10254: "it does not see that `norm(x * x / x)` is a norm at the origin, where the convention gives 0",
    17712: "it takes a limit from where the formula is not defined",
    11418: "it has no entry for a gradient that is NaN in one element of a row, and 0 in the other",
}
RESULTS = ["mask", "value", "gradient for x", "gradient for w", "second for x", "second for w"]


def check(program):
    """Counts the elements that differ from stock's, by the reason."""
    (stock, stock_again), stock_effects, _ = program.run(rewritten=False)
    (ours, ours_again), effects, log = program.run(rewritten=True)
    assert effects == stock_effects
    np.testing.assert_array_equal([ours[0], ours_again[0]], [stock[0], stock_again[0]], "random numbers")
    assert not [remark for remark in log.remarks if "bug in graphfix" in remark.advice], log
    x, w = program.inputs()
    reasons = Counter()
    for result in range(1, len(stock)):
        both_loud = ~np.isfinite(ours[result]) & ~np.isfinite(stock[result])
        for row, column in np.argwhere(~both_loud & ~np.isclose(ours[result], stock[result], rtol=1e-7, atol=1e-9)):
            element = Element(program.formula, x[row], w[row], stock[0][row], stock[1][row] == FALLBACK, result, column)
            got, true = ours[result][row, column], element.meaning()
            # The user sees a NaN or an infinity either way, so nothing is hidden.
            both_lost = not np.isfinite(stock[1][row]).all() and not np.isfinite(ours[1][row]).all()
            still_lost = not np.isfinite(got) and not np.isfinite([stock[1][row], stock[result][row]]).all()
            is_steep = result > 3 and not np.isfinite([ours[2][row], ours[3][row]]).all()
            overflows = np.isinf([got, true]).all()
            is_loud = overflows or (result > 1 and (both_lost or still_lost or is_steep))
            if is_close(got, true) or (np.isfinite(got) and element.tends_to(got)):
                reason = "true"
            else:
                reason = "a NaN or an infinity shows either way" if is_loud else element.known_limit(got)
            assert reason, (
                f"{RESULTS[result]}[{column}] is {got}; stock gives {stock[result][row, column]} and mpmath {true}, "
                f"at x={x[row]} w={w[row]} drawn={stock[0][row]} in {program}"
            )
            reasons[reason] += 1
    return reasons


@pytest.mark.parametrize("seed", [*range(FIRST, FIRST + COUNT), *RARE])
def test_a_random_program(seed):
    if seed in BEYOND_THE_JUDGE:
        pytest.skip(BEYOND_THE_JUDGE[seed])
    if limits := check(Program.draw(seed)).keys() - {"true"}:
        warnings.warn(f"known limits: {sorted(limits)}", stacklevel=1)


@pytest.mark.parametrize(
    ("owner", "name", "formula"),
    [
        (ingredients.Ingredients, "are_related", ("*", ("sin", "x"), ("inverse", "x"))),
        (vectors.Origin, "cancelling_factor", ("exponential map", "x")),
    ],
)
def test_a_convention_that_does_not_yield_is_caught(owner, name, formula):
    program = Program(0, formula, fallback=False, order=1, tapes_inside=1, route="decorator")
    with mock.patch.object(vanishing.Vanishing, "plan", lambda *_: None):  # its series would come first
        check(program)
        with mock.patch.object(owner, name, lambda *_: None), pytest.raises(AssertionError, match="mpmath"):
            check(program)
