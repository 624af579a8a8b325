import runpy
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support import remarks

import graphfix

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "yellowfin.py"))


@pytest.mark.parametrize("pull", [1e-3, 1.0, 50.0])
def test_the_cubic_gives_the_minimum_of_the_papers_objective(pull):
    x = np.linspace(0, 1, 100_001)
    assert EXAMPLE["root_of_momentum"](pull) == pytest.approx(x[np.argmin(2 * pull * x**2 + (1 - x) ** 4)], abs=1e-4)


def test_it_learns_through_an_exploding_batch_as_if_it_had_not_come():
    step, optimizer = EXAMPLE["make_step"](graphfix.optimize(on_nonfinite="skip"))
    plain, reference = EXAMPLE["make_step"](tf.function)
    losses = []
    for index, (words, scores) in enumerate(EXAMPLE["batches"](150)):
        if index == 20:
            assert not np.isfinite(step(words, scores * 1e30))
        losses.append(step(words, scores))
        if index < 40:
            plain(words, scores)
        if index == 39:
            for got, want in zip(optimizer.variables, reference.variables):
                np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-5)
    assert losses[-1] < losses[0] / 100
    assert graphfix.report(step).skipped == 1 and "`spare`" in remarks(step, "no-gradient")[0].message
    with pytest.raises(tf.errors.OpError, match="LinAlgError"):
        plain(words, scores * 1e30)
    assert int(reference.steps) == 41  # unguarded, the step was half applied
