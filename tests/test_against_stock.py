"""Law 0 on random formulas: graphfix is no farther from mpmath than stock `tf.function` is. See tests/judge.

GRAPHFIX_LONG=5000 runs that many programs, starting from the seed GRAPHFIX_SEED. GRAPHFIX_FAMILY keeps to one family.
A program depends on its seed alone, and `python -m tests.judge SEED` repeats it.
"""

import os

import pytest
from judge.programs import EXTREME, Program
from judge.trial import seeds, trial

FIRST, COUNT = int(os.environ.get("GRAPHFIX_SEED") or 0), int(os.environ.get("GRAPHFIX_LONG") or 60)
FAMILY = os.environ.get("GRAPHFIX_FAMILY") or None


@pytest.mark.parametrize("seed", [*seeds(FIRST, COUNT, FAMILY), *seeds(EXTREME, 20, FAMILY)])
def test_a_random_program_is_not_harmed(seed, record_property):
    counts, harm = trial(Program.draw(seed))
    record_property("elements", dict(counts))
    assert harm is None, harm
