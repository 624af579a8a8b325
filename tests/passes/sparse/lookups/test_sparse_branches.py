"""A gradient that is clipped in a branch with side effects, against the dense step."""

import pytest
import tensorflow as tf
from support import remarks
from training import adam, assert_same_state, assert_sparse, batches, pair, whole_table_ops

DATA = batches(12)


def train(clip, **options):
    """Both runs, each with a count of its clipped steps and a limit of its own."""
    states = [(tf.Variable(0.0), tf.Variable(26.0)) for _ in range(2)]
    ours, _ = pair(adam, transform=lambda g: clip(tf.convert_to_tensor(g), *states[0]), options=options)
    _, dense = pair(adam, transform=lambda g: clip(g, *states[1]), options=options)
    ours.run(DATA), dense.run(DATA)
    assert_same_state(ours, dense)
    assert 0 < states[0][0].numpy() == states[1][0].numpy() < len(DATA), "both branches are taken"
    return ours.step


def counting(g, count, limit):
    def clipped():
        count.assign_add(1.0)
        return g * limit / tf.norm(g)

    g = tf.cond(tf.norm(g) > limit, clipped, lambda: g)
    limit.assign(limit * 1.01)
    return g


def test_a_branch_that_counts_its_clips_stays_sparse(jit_compile):
    step = train(counting, jit_compile=jit_compile)
    assert_sparse(step)
    assert not whole_table_ops(step, *DATA[0])


def test_a_branch_that_reads_what_it_wrote_stays_dense_and_says_why():
    def clip(g, count, limit):
        return tf.cond(tf.norm(g) > limit, lambda: g / count.assign_add(1.0), lambda: g)

    assert "goes through a conditional" in remarks(train(clip), "sparse-apply", "declined")[0].message


def test_what_could_fail_is_not_run_for_a_branch_that_is_not_taken():
    def clip(g, count, limit):
        large = tf.norm(g) > limit
        count.assign_add(tf.cast(large, tf.float32))
        factors = tf.boolean_mask([0.5], [large])
        return tf.cond(large, lambda: g * factors[0], lambda: g)

    step = train(clip)
    assert remarks(step, "sparse-apply", "declined") and "Mul" in whole_table_ops(step, *DATA[0])


def test_an_assert_in_a_branch_still_stops_the_update():
    def clip(g):
        def clipped():
            tf.debugging.Assert(tf.norm(g) < 1e6, ["exploded"])
            return g / tf.norm(g)

        return tf.cond(tf.norm(g) > 1, clipped, lambda: tf.convert_to_tensor(g))

    ours, dense = pair(adam, transform=clip)
    ours.run(DATA[:3]), dense.run(DATA[:3])
    with pytest.raises(tf.errors.InvalidArgumentError, match="exploded"):
        ours.step(DATA[3][0], DATA[3][1] * 1e9)
    assert_sparse(ours.step)
    assert_same_state(ours, dense)
