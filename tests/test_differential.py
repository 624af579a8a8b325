"""Random programs under graphfix against their plain meaning.

The usual run is seeded. GRAPHFIX_LONG=5000 runs that many fresh programs, and --hypothesis-seed repeats such a run.
"""

import contextlib
import os
from unittest import mock

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from programs import Program, Run, programs
from support import remarks
from training import with_costs, without_kernels

from graphfix.passes.sparse.runtime import history
from graphfix.passes.sparse.shims import slices
from graphfix.passes.sparse.updates import group_emitter

LONG = int(os.environ.get("GRAPHFIX_LONG") or 0)
SEEDED = settings(deadline=None, database=None, derandomize=True, suppress_health_check=list(HealthCheck))


def check(program):
    """Returns the log. Tiny tables take the sparse path here, and their history fills within a few steps."""
    want = Run(program, optimized=False).finish()
    with (
        with_costs(fixed=64),
        mock.patch.object(group_emitter, "span_for", lambda *_: 4),
        contextlib.nullcontext() if program.native else without_kernels(),
    ):
        run = Run(program, optimized=True)
        got = run.finish()
    for ours, plain in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, plain, rtol=1e-6, atol=1e-8, equal_nan=False)
    assert not [remark for remark in remarks(run.step) if "bug in graphfix" in remark.advice]
    return remarks(run.step)


def search(check, **options):
    """Hypothesis follows a program with near copies of it. These are skipped, until there is a failure to shrink."""
    passed, tried = set(), []

    @settings(SEEDED, **options)
    @given(programs)
    def one(program):
        assume(program.seed not in passed or len(tried) > len(passed))
        tried.append(program)
        check(program)
        passed.add(program.seed)

    one()


def test_random_programs_equal_their_meaning():
    search(check, max_examples=LONG or 40, derandomize=not LONG)


XLA = (("jit_compile", True),)
RARE = {
    "a table that is only scattered into": Program("bag", (), (), ("by hand", ("scatter", "sum v", "across a write"))),
    "rows from a loop, merged": Program("gather", ("loop",), ("by the largest",), ("by hand", ("move by the ratio",))),
    "dense and sparse gradients from around a branch": Program(
        "gather", ("kernel",), (), ("keras", "Adam"), applied="in a branch"
    ),
    "rows from a branch, applied in a compiled loop": Program(
        "gather", ("scalar if, with a lookup",), (), ("by hand", ("adam",)), options=XLA, applied="in a loop"
    ),
    "the ids of a padded table, merged in a compiled branch": Program(
        "padding row", (), (), ("by hand", ("adam",)), options=XLA, applied="in a branch"
    ),
    "gather_nd in a compiled call": Program(
        "gather_nd", ("call",), ("value above zero",), ("by hand", ("sum v",)), options=XLA
    ),
}


@pytest.mark.parametrize("name", RARE)
def test_programs_that_a_short_run_would_miss(name, path):
    check(RARE[name])


ADAM = ("by hand", ("adam",))
DEFERRED = {
    "rows": Program("gather", ("if", "norm"), ("norm",), ADAM),
    "a recomputed lookup": Program("gather", ("recomputed lookup",), (), ADAM),
    "examples under vectorized_map": Program("gather", (), (), ADAM, per_example="vectorized_map"),
    "examples under map_fn": Program("gather", (), (), ADAM, per_example="map_fn"),
    "a scalar condition": Program("gather", (), (), ("by hand", (), ("a value, after a warm-up", "adam", "adam"))),
}


@pytest.mark.parametrize("lookup", ["gather", "embedding_lookup"])
def test_tiny_tables_of_columns_are_deferred(lookup):
    log = check(Program(lookup, (), (), ADAM, by_columns=True))
    assert any(remark.outcome == "repaired" and "caught up" in remark.message for remark in log)


@pytest.mark.parametrize("name", DEFERRED)
def test_tiny_tables_are_deferred(name, path):
    log = check(DEFERRED[name])
    assert any(remark.outcome == "repaired" and "caught up" in remark.message for remark in log)


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [
        (history, "catch_up", lambda layout, column, old, wanted, library: {index: old[index] for index in wanted}),
        (slices, "sum_at_first_occurrence", lambda values, ids: values),
    ],
    ids=["idle rows are not caught up", "repeated ids are not summed"],
)
def test_a_broken_rule_is_caught(owner, name, broken):
    with mock.patch.object(owner, name, broken), pytest.raises(AssertionError, match="Not equal to tolerance"):
        search(check, max_examples=60, phases=[Phase.generate], report_multiple_bugs=False)
