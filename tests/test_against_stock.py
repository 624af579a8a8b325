"""Law 0 on random programs: graphfix gives what stock `tf.function` gives, or else what is true in high precision.

GRAPHFIX_LONG=20000 runs that many programs, starting from the seed GRAPHFIX_SEED. A program depends on its seed alone.
"""

import os
from unittest import mock

import numpy as np
import pytest
from formula_programs import FALLBACK, Program, meaning

from graphfix.passes.gradients.analysis import ingredients, vectors
from graphfix.passes.gradients.formulas import vanishing

FIRST, COUNT = int(os.environ.get("GRAPHFIX_SEED") or 0), int(os.environ.get("GRAPHFIX_LONG") or 10)
RESULTS = ["mask", "value", "gradient for x", "gradient for w", "second for x", "second for w"]


def check(program):
    """Returns how many elements differ from stock's, all of them rightly."""
    (stock, stock_again), stock_effects, _ = program.run(rewritten=False)
    (ours, ours_again), effects, log = program.run(rewritten=True)
    assert effects == stock_effects
    np.testing.assert_array_equal([ours[0], ours_again[0]], [stock[0], stock_again[0]], "random numbers")
    assert not [remark for remark in log.remarks if "bug in graphfix" in remark.advice], log
    x, w = program.inputs()
    fallen, count = stock[1] == FALLBACK, 0
    # Where the loss is NaN, a zero weight still stops the gradient of its term. docs/gradients.md lists this limit.
    spoilt_at_a_zero = np.isnan(ours[1]).any(1) & ((x == 0) | (w == 0)).any(1)
    for result in range(1, len(stock)):
        both_loud = ~np.isfinite(ours[result]) & ~np.isfinite(stock[result])
        both_loud |= ~np.isfinite(stock[result]) & spoilt_at_a_zero[:, None] & (result > 1)
        for row, column in np.argwhere(~both_loud & ~np.isclose(ours[result], stock[result], rtol=1e-7, atol=1e-9)):
            got, true = (
                ours[result][row, column],
                meaning(program.formula, x[row], w[row], stock[0][row], fallen[row], result, column),
            )
            assert np.isclose(got, true, rtol=1e-6, atol=1e-6), (
                f"{RESULTS[result]}[{column}] is {got}; stock gives {stock[result][row, column]} and mpmath {true}, "
                f"at x={x[row]} w={w[row]} drawn={stock[0][row]} in {program}"
            )
            count += 1
    return count


@pytest.mark.parametrize("seed", range(FIRST, FIRST + COUNT))
def test_a_random_program(seed):
    check(Program.draw(seed))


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
