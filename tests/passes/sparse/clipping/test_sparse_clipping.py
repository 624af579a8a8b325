"""Clipping and arithmetic on embedding gradients, against NumPy on the dense sum."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import line_of, remarks
from tensorflow import clip_by_norm as imported_earlier
from training import ROWS, whole_table_ops

import graphfix

IDS = np.int32([1, 4, 1, 1])
PULL = np.float32([[0.6, 0.8], [0.3, -0.4], [0.6, 0.8], [0.9, -0.2]]).repeat(4, axis=1)
DENSE = np.zeros([ROWS, 8])
np.add.at(DENSE, IDS, PULL)
NORM = np.linalg.norm(DENSE)
densify = tf.convert_to_tensor


def gradient_of(table, ids, pull):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(tf.nn.embedding_lookup(table, ids) * pull)
    return tape.gradient(loss, table)


def sgd_move(decorate, transform, **options):
    """How far one step of unit-rate SGD moves a table, and the step."""
    table, optimizer = tf.Variable(tf.zeros([ROWS, 8])), keras.optimizers.SGD(1.0, **options)
    step = decorate(lambda ids, pull: optimizer.apply([transform(gradient_of(table, ids, pull))], [table]))
    step(tf.constant(IDS), tf.constant(PULL))
    return -table.numpy(), step


def with_if(g):
    size = tf.sqrt(tf.reduce_sum(g**2))
    if size > 1.0:
        g = g / size
    return g


def added_into(table, g):
    return tf.tensor_scatter_nd_add(table, g.indices[:, None], g.values)


def with_cond(g):
    norm = tf.sqrt(tf.reduce_sum(tf.square(g)))
    return tf.cond(norm >= 1.0, lambda: g * 1.0 / norm, lambda: g)


def over(measure):
    return lambda g: densify(g) / measure(densify(g))


def flat(g):
    return tf.reshape(g, [-1])


def when_flat(transform):
    return lambda g: tf.reshape(transform(flat(g)), [ROWS, 8])


by_rows = DENSE / np.maximum(np.linalg.norm(DENSE, axis=1, keepdims=True) / 2, 1)
CLIPS = {
    "norm": (lambda g: tf.clip_by_norm(g, 1.0), DENSE / NORM),
    "norm, imported earlier": (lambda g: imported_earlier(g, 1.0), DENSE / NORM),
    "norm of rows": (lambda g: tf.clip_by_norm(g, 2.0, axes=[1]), by_rows),
    "value": (lambda g: tf.clip_by_value(g, -0.5, 0.5), DENSE.clip(-0.5, 0.5)),
    "global norm": (
        lambda g: tf.clip_by_global_norm([g, None, tf.ones([3])], 1.0)[0][0],
        DENSE / np.hypot(NORM, 3**0.5),
    ),
    "norm of all, flattened": (
        lambda g: g / tf.norm(tf.concat([tf.reshape(g, [-1]), tf.ones([3])], 0)),
        DENSE / np.hypot(NORM, 3**0.5),
    ),
    "largest, flattened": (lambda g: g / tf.reduce_max(2 * tf.abs(tf.reshape(g, [-1]))), DENSE / 4.2),
    "cond, divided": (lambda g: tf.cond((n := tf.norm(g)) > 1, lambda: g / n, lambda: g), DENSE / NORM),
    "added into zeros": (lambda g: tf.clip_by_norm(added_into(tf.zeros([ROWS, 8]), g), 1.0), DENSE / NORM),
    "checked": (lambda g: tf.debugging.check_numerics(g, "bad"), DENSE),
    "value, by a tensor": (
        lambda g: tf.clip_by_value(g, -(top := tf.reduce_max(g.values)), top),
        DENSE.clip(-0.9, 0.9),
    ),
    "dense norm": (lambda g: tf.clip_by_norm(densify(g), 1.0), DENSE / NORM),
    "dense norm of rows": (lambda g: tf.clip_by_norm(densify(g), 2.0, axes=[1]), by_rows),
    "dense value": (lambda g: tf.clip_by_value(densify(g), -0.5, 0.5), DENSE.clip(-0.5, 0.5)),
    "dense global norm": (lambda g: tf.clip_by_global_norm([densify(g)], 1.0)[0][0], DENSE / NORM),
    "dense, in a function": (tf.function(lambda g: tf.clip_by_norm(densify(g), 1.0)), DENSE / NORM),
    "largest entry": (lambda g: g / tf.reduce_max(tf.abs(g)), DENSE / np.abs(DENSE).max()),
    "root mean square": (lambda g: g / tf.sqrt(tf.reduce_mean(g * g)), DENSE / np.sqrt((DENSE**2).mean())),
    "smallest entry": (lambda g: g * (1 + tf.reduce_min(tf.abs(g))), DENSE),
    "finite only": (lambda g: tf.where(tf.math.is_finite(g), g, tf.zeros([ROWS, 8])), DENSE),
    "g * c / n": (lambda g: g * 0.05 / tf.norm(g), 0.05 * DENSE / NORM),
    "sums": (lambda g: 2 * g + g - g / 2, 2.5 * DENSE),
    "python if": (with_if, DENSE / NORM),
    "cond": (with_cond, DENSE / NORM),
    "cond, dense in each branch": (
        lambda g: tf.cond(tf.norm(g) > 1, lambda: densify(g) / tf.norm(g), lambda: densify(g)),
        DENSE / NORM,
    ),
    "einsum": (over(lambda g: tf.sqrt(tf.einsum("ij,ij->", g, g))), DENSE / NORM),
    "einsum of rows": (over(lambda g: tf.maximum(tf.einsum("...i,...i->...", g, g) ** 0.5 / 2, 1)[:, None]), by_rows),
    "tensordot": (over(lambda g: tf.sqrt(tf.tensordot(g, g, 2))), DENSE / NORM),
    "dot with another": (over(lambda g: keras.ops.vdot(g, tf.sign(g))), DENSE / np.abs(DENSE).sum()),
    "product of flat copies": (over(lambda g: tf.sqrt(tf.reduce_sum(flat(g) * flat(g)))), DENSE / NORM),
    "euclidean, flattened": (over(lambda g: tf.math.reduce_euclidean_norm(flat(g))), DENSE / NORM),
    "l2 loss, flattened": (over(lambda g: tf.nn.l2_loss(tf.concat([flat(g), [2.0]], 0))), DENSE / (NORM**2 / 2 + 2)),
    "mean, flattened": (over(lambda g: tf.reduce_mean(flat(g))), DENSE / DENSE.mean()),
    "squeezed": (over(lambda g: tf.squeeze(tf.abs(g[..., :1]) + 1, 1)[:, None]), DENSE / (np.abs(DENSE[:, :1]) + 1)),
    "standard deviation": (over(tf.math.reduce_std), DENSE / DENSE.std()),
    "epsilon in each square": (over(lambda g: tf.reduce_sum(g * g + 0.5, 0)), DENSE / (DENSE**2 + 0.5).sum(0)),
    "norm about a point": (
        over(lambda g: tf.math.reduce_euclidean_norm(g - PULL[0])),
        DENSE / np.linalg.norm(DENSE - PULL[0]),
    ),
    "farthest from a point": (over(lambda g: tf.reduce_max(3 * PULL[0] - g, 0)), DENSE / (3 * PULL[0] - DENSE).max(0)),
    "norm, flattened and back": (when_flat(lambda x: tf.clip_by_norm(x, 1.0)), DENSE / NORM),
    "value, flattened and back": (when_flat(lambda x: tf.clip_by_value(x, -0.5, 0.5)), DENSE.clip(-0.5, 0.5)),
    "mask, flattened and back": (
        when_flat(lambda x: tf.where(x > 0.5, x * x, -x)),
        np.where(DENSE > 0.5, DENSE**2, -DENSE),
    ),
    "stacked": (lambda g: tf.reduce_sum(tf.stack([densify(g), densify(2 * g)]), 0), 3 * DENSE),
    "towers": (lambda g: tf.reduce_mean(tf.concat([tf.expand_dims(x, 0) for x in (g, 2 * g)], 0), 0), 1.5 * DENSE),
    "sin": (tf.sin, np.sin(DENSE)),
    "sum of all products": (over(lambda g: tf.einsum("ij,ik->", g, g)), DENSE / (DENSE.sum(1) ** 2).sum()),
}


@pytest.mark.parametrize("name", ["norm", "value", "global norm"])
def test_stock_clipping_is_wrong_on_repeated_ids(name):
    assert not np.allclose(sgd_move(tf.function, CLIPS[name][0])[0], CLIPS[name][1], atol=1e-2)


@pytest.mark.parametrize("name", ["g * c / n", "sums", "python if", "cond"])
def test_stock_arithmetic_raises(name):
    with pytest.raises(TypeError):
        sgd_move(tf.function, CLIPS[name][0])


# XLA pads the touched rows to a fixed number, which each of these must leave out in its own way.
COMPILED = ["norm", "value", "added into zeros", "checked", "root mean square", "smallest entry", "python if", "einsum"]
COMPILED += ["dot with another", "standard deviation", "farthest from a point", "mask, flattened and back", "towers"]


@pytest.mark.parametrize(("name", "jit_compile"), [*((x, False) for x in CLIPS), *((x, True) for x in COMPILED)])
def test_clipping_is_right_and_sparse(name, jit_compile):
    transform, want = CLIPS[name]
    got, step = sgd_move(graphfix.optimize(jit_compile=jit_compile, autograph=name == "python if"), transform)
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)
    assert not whole_table_ops(step, tf.constant(IDS), tf.constant(PULL)) and not remarks(step, "dense-copy")


@pytest.mark.parametrize(
    ("rule", "name"),
    [
        ("joined-gradients", "towers"),
        ("joined-gradients", "norm of all, flattened"),
        ("joined-gradients", "value, flattened and back"),
        ("sparse-clipping", "einsum"),
        ("sparse-clipping", "added into zeros"),
    ],
)
def test_the_work_stays_dense_and_right_once_its_rule_is_disabled(rule, name):
    got, step = sgd_move(
        graphfix.optimize(disable=[rule] + (["sparse-apply"] if rule == "sparse-clipping" else [])), CLIPS[name][0]
    )
    np.testing.assert_allclose(got, CLIPS[name][1], rtol=1e-5, atol=1e-6)
    assert whole_table_ops(step, tf.constant(IDS), tf.constant(PULL))


@pytest.mark.parametrize(
    ("option", "want"),
    [("clipnorm", DENSE / NORM), ("global_clipnorm", DENSE / NORM), ("clipvalue", DENSE.clip(-1, 1))],
)
def test_keras_options(option, want):
    np.testing.assert_allclose(sgd_move(graphfix.optimize, lambda g: g, **{option: 1.0})[0], want, rtol=1e-5)


@pytest.mark.parametrize(
    ("transform", "want"),
    [
        (lambda g: tf.clip_by_value(g, 0.1, 0.5), DENSE.clip(0.1, 0.5)),
        (lambda g: g + 1.0, DENSE + 1),
        (lambda g: tf.exp(g), np.exp(DENSE)),
        (lambda g: g - tf.reduce_mean(g, axis=0), DENSE - DENSE.mean(axis=0)),
    ],
)
def test_what_changes_zero_reaches_every_row(transform, want):
    np.testing.assert_allclose(sgd_move(graphfix.optimize, transform)[0], want, rtol=1e-5)


def test_results_stay_slices_and_none_passes_through():
    table = tf.Variable(tf.zeros([ROWS, 8]))

    @graphfix.optimize
    def step():
        g = gradient_of(table, IDS, PULL)
        clipped = [tf.clip_by_norm(g, 1.0), tf.clip_by_value(g, -1, 1), tf.clip_by_global_norm([g], 1.0)[0][0]]
        return [*clipped, g * 2.0 / tf.norm(g)], [tf.clip_by_norm(None, 1.0), tf.clip_by_value(None, 0, 1)]

    slices, nones = step()
    assert all(isinstance(item, tf.IndexedSlices) for item in slices) and nones == [None, None]


def test_values_read_on_purpose_keep_one_row_for_each_token():
    table = tf.Variable(tf.zeros([ROWS, 8]))
    step = graphfix.optimize(lambda: tf.norm(gradient_of(table, IDS, PULL).values, axis=1))
    np.testing.assert_allclose(step(), np.linalg.norm(PULL, axis=1), rtol=1e-6)
    assert not remarks(step)


def test_a_segment_sum_that_is_needed_whole_is_left_alone():
    @graphfix.optimize
    def step(messages):
        pooled = tf.math.unsorted_segment_sum(messages, IDS, ROWS)
        return tf.matmul(pooled, tf.ones([8, 2])) / tf.norm(pooled)

    np.testing.assert_allclose(step(PULL), DENSE @ np.ones([8, 2]) / NORM, rtol=1e-5)
    assert not remarks(step, "sparse-clipping")


def test_negative_segments_are_still_dropped():
    counts = tf.Variable(tf.zeros([ROWS, 8]))

    @graphfix.optimize
    def step(ids):
        counts.assign_add(tf.math.unsorted_segment_sum(PULL, ids, ROWS))

    step(tf.constant([-1, 4, -1, 2]))
    np.testing.assert_array_equal(counts.numpy()[:5], [0 * PULL[0], 0 * PULL[0], PULL[3], 0 * PULL[0], PULL[1]])
    assert remarks(step, "sparse-apply", "repaired")


def test_shims_act_only_inside_graphfix():
    table = tf.Variable(tf.zeros([ROWS, 8]))
    inner = tf.function(lambda: tf.clip_by_norm(gradient_of(table, IDS, PULL), 1.0))
    stock = densify(inner())
    np.testing.assert_allclose(densify(graphfix.optimize(lambda: inner())()), DENSE / NORM, rtol=1e-5)
    np.testing.assert_array_equal(densify(inner()), stock)
    assert not hasattr(tf.IndexedSlices, "__mul__")


def test_a_check_of_the_rows_still_stops_the_update():
    table = tf.Variable(tf.zeros([ROWS, 8]))

    @graphfix.optimize
    def step(pull):
        table.assign_sub(tf.debugging.check_numerics(gradient_of(table, IDS, pull), "bad"))

    with pytest.raises(tf.errors.InvalidArgumentError, match="bad"):
        step(PULL * np.float32([[1], [np.nan], [1], [1]]))
    assert remarks(step, "sparse-check", "repaired") and not table.numpy().any()


def test_a_part_of_a_flattened_gradient_is_left_alone():
    move, step = sgd_move(graphfix.optimize, lambda g: g / tf.norm(tf.reshape(g, [-1])[:16]))
    np.testing.assert_allclose(move, DENSE / np.linalg.norm(DENSE[1]), rtol=1e-5)
    assert not remarks(step, "sparse-clipping")


def test_an_op_that_is_not_followed_is_named():
    move, step = sgd_move(graphfix.optimize, lambda g: tf.cumsum(g))
    np.testing.assert_allclose(move, DENSE.cumsum(0), rtol=1e-5)
    assert "a cumsum" in remarks(step, "sparse-apply", "declined")[0].message


def test_rows_added_into_ones_are_left_alone():
    np.testing.assert_allclose(sgd_move(graphfix.optimize, lambda g: added_into(tf.ones([ROWS, 8]), g))[0], DENSE + 1)


def test_idle_rows_take_no_share_of_a_whole_operand():
    weights = np.random.default_rng(0).random([ROWS, 8], np.float32)
    move, step = sgd_move(graphfix.optimize, over(lambda g: tf.reduce_mean(g * weights + 1)))
    np.testing.assert_allclose(move, DENSE / (DENSE * weights + 1).mean(), rtol=1e-5)
    assert remarks(step, "sparse-clipping", "repaired")


@pytest.mark.parametrize(
    ("transform", "want"),
    [
        (lambda g: densify(g)[::-1], DENSE[::-1]),
        (over(lambda g: tf.norm(g[..., 1, :])), DENSE / np.linalg.norm(DENSE[1])),
        (over(lambda g: tf.norm(tf.reduce_sum(g[None], 0)[::2])), DENSE / np.linalg.norm(DENSE[::2])),
        (when_flat(lambda x: tf.roll(x, 3, 0) * 2), np.roll(DENSE, 3) * 2),
        (when_flat(lambda x: tf.reshape(x, [-1, 2]) * [1.0, 3.0]), DENSE * np.tile([1, 3], 4)),
        (over(lambda g: tf.einsum("ij,kj->", g, g)), DENSE / (DENSE.sum(0) ** 2).sum()),
    ],
)
def test_slices_and_products_that_mix_rows_are_left_alone(transform, want):
    move, step = sgd_move(graphfix.optimize, transform)
    np.testing.assert_allclose(move, want, rtol=1e-5)
    assert not remarks(step, "sparse-clipping", "repaired")


@pytest.mark.parametrize(
    ("transform", "want"),
    [
        (over(lambda g: tf.norm(g[2:])), DENSE / np.linalg.norm(DENSE[2:])),
        (lambda g: g / tf.reduce_sum(tf.stack([densify(g), densify(g)], 1), 0)[0], DENSE / DENSE.sum(0)),
    ],
)
def test_a_block_of_rows_and_stacked_columns_are_measured_by_their_rows(transform, want):
    move, step = sgd_move(graphfix.optimize, transform)
    np.testing.assert_allclose(move, want, rtol=1e-5)
    assert remarks(step, "sparse-clipping", "repaired")


def test_an_op_that_keeps_the_dense_copy_is_pointed_at():
    def by_second_largest(g):
        second = tf.math.top_k(tf.reduce_max(g, 1), 2).values[-1]
        return g / second

    move, step = sgd_move(graphfix.optimize, by_second_largest)
    np.testing.assert_allclose(move, DENSE / 0.3, rtol=1e-5)
    (warning,) = remarks(step, "dense-copy")
    assert "top k" in warning.message and warning.line == line_of(by_second_largest, "top_k(")
