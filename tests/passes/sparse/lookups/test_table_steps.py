"""Steps that do more with a table than look it up, against the same step run eagerly on dense gradients."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import op_types, remarks
from training import ROWS, WIDTH, assert_equal_to_dense, batches, graph_that_runs, whole_table_ops

import graphfix

# The first and last rows are looked up too, since padding and slicing move them.
DATA = [(tf.concat([[0, ROWS - 2], ids[2:] % (ROWS - 2)], 0), targets) for ids, targets in batches(4)]
densify = tf.convert_to_tensor


def descent():
    return keras.optimizers.SGD(0.02)


def momentum():
    """Its idle rows move, so they are deferred."""
    return keras.optimizers.SGD(0.02, 0.9)


def misfit(rows, targets):
    return tf.reduce_sum(tf.square(tf.tanh(rows) - targets))


def gradients(loss, weights, *batch):
    with tf.GradientTape() as tape:
        value = loss(*weights, *batch)
    return value, tape.gradient(value, weights)


def check(body, shapes=((ROWS, WIDTH),), make_optimizer=descent, sparse=True, **options):
    """`body(weights, ids, targets)` gives a loss and gradients. Returns the optimized step."""
    starts = [np.random.default_rng(n).normal(0, 0.3, shape).astype(np.float32) for n, shape in enumerate(shapes)]

    def train(decorate, prepare):
        weights, optimizer = list(map(tf.Variable, starts)), make_optimizer()
        optimizer.build(weights)

        @decorate
        def step(ids, targets):
            loss, found = body(weights, ids, targets)
            optimizer.apply_gradients([(prepare(g), w) for g, w in zip(found, weights)])
            return loss

        return step, [step(*batch).numpy() for batch in DATA], [w.numpy() for w in weights]

    step, losses, weights = train(graphfix.optimize(autograph=False, **options), lambda g: g)
    _, wanted_losses, wanted = train(lambda body: body, densify)
    np.testing.assert_allclose(losses, wanted_losses, rtol=1e-4)
    for arrays in zip(weights, wanted, starts):
        assert_equal_to_dense(*arrays)
    assert not [remark for remark in remarks(step) if "bug in graphfix" in remark.advice], graphfix.report(step)
    lengths = [ROWS - 1, ROWS, ROWS + 1, ROWS * WIDTH, ROWS * WIDTH + WIDTH]
    whole = [op for rows in lengths for op in whole_table_ops(step, *DATA[0], rows=rows)]
    assert bool(whole) != sparse, (whole, str(graphfix.report(step)))
    return step


def transformed(transform, look_up=tf.gather):
    def loss(*args):
        *weights, ids, targets = args
        return misfit(look_up(transform(*weights), ids), targets)

    return lambda weights, *batch: gradients(loss, weights, *batch)


def with_zeros_on_top(table):
    return tf.concat([tf.zeros([1, WIDTH]), table], 0)


TABLE, THIN = (ROWS, WIDTH), (WIDTH, WIDTH)
TRANSFORMS = {
    "normalised": (lambda w: tf.math.l2_normalize(w, 1), [TABLE]),
    "over its norm": (lambda w: w / tf.norm(w, axis=1, keepdims=True), [TABLE]),
    "scaled by a weight": (lambda w, gain: w * 3.0 * gain, [TABLE, (WIDTH,)]),
    "through a layer": (lambda w, k, b: tf.nn.softmax(tf.nn.relu(tf.nn.bias_add(w @ k, b))), [TABLE, THIN, (WIDTH,)]),
    "low rank": (lambda w, a, b: w + 0.5 * tf.einsum("ik,kj->ij", a, b), [TABLE, TABLE, THIN]),
    "columns": (lambda w: tf.concat([tf.sin(w[:, :3]), w[:, 3:]], 1) ** 2, [TABLE]),
    "custom gradient": (tf.nn.silu, [TABLE]),
    "padding row": (with_zeros_on_top, [TABLE]),
    "first row replaced": (lambda w: with_zeros_on_top(w[1:]), [TABLE]),
    "padded and scaled": (lambda w: 2 * tf.pad(w, [[1, 0], [0, 0]]), [TABLE]),
    "learnt row on top": (lambda w, first: tf.tanh(tf.concat([first, w], 0)), [TABLE, (1, WIDTH)]),
    "first row set": (lambda w: tf.tensor_scatter_nd_update(w, [[0]], tf.zeros([1, WIDTH])), [TABLE]),
    "first row masked": (lambda w: w * tf.cast(tf.range(ROWS) > 0, tf.float32)[:, None], [TABLE]),
}


@pytest.mark.parametrize(
    ("name", "jit_compile"),
    [*((name, False) for name in TRANSFORMS), ("low rank", True), ("first row replaced", True)],
)
def test_a_lookup_in_a_transformed_table(name, jit_compile):
    transform, shapes = TRANSFORMS[name]
    optimizer = momentum if name in ("padding row", "low rank") and not jit_compile else descent
    step = check(transformed(transform), shapes, optimizer, jit_compile=jit_compile)
    assert remarks(step, "transformed-table", "repaired")


def test_a_transformed_table_under_clipped_adam_of_tf_keras():
    body = transformed(TRANSFORMS["normalised"][0], lambda w, ids: tf.gather_nd(w, ids[:, None]))
    check(body, make_optimizer=lambda: tf_keras.optimizers.Adam(0.01, clipnorm=1.0))


def test_a_transform_that_mixes_rows_is_left_alone_and_named():
    (remark,) = remarks(check(transformed(lambda w: tf.reverse(w, [0])), sparse=False), "transformed-table")
    assert remark.outcome == "declined" and "a reverse" in remark.message


def test_each_result_of_a_split_gives_its_own_rows():
    check(transformed(lambda w: tf.multiply(*tf.split(w, 2, 1))), sparse=False)


def test_a_transformed_table_that_is_also_needed_whole_is_left_alone():
    def loss(table, ids, targets):
        unit = tf.math.l2_normalize(table, 1)
        return misfit(tf.reduce_mean(tf.matmul(tf.gather(unit, ids), unit, transpose_b=True)), targets)

    step = check(lambda weights, *batch: gradients(loss, weights, *batch), sparse=False)
    assert not remarks(step, "transformed-table") and remarks(step, "sparse-apply")


def test_an_id_beyond_a_sliced_table_is_still_refused():
    step = check(transformed(lambda w: w[:-1]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        step(tf.fill([24], ROWS - 1), DATA[0][1])


@pytest.mark.parametrize(
    "loss",
    [lambda w, ids: tf.gather(2.0 * w, ids), lambda w, ids: tf.gather(w, ids) + 0.0 * tf.nn.l2_loss(w)],
    ids=["scaled", "zero penalty"],
)
def test_a_tape_around_the_function_still_gets_a_dense_gradient(loss):
    table = tf.Variable(tf.ones(TABLE))
    function = graphfix.optimize(lambda ids: loss(table, ids), autograph=False)
    np.testing.assert_array_equal(function(DATA[0][0]), loss(table, DATA[0][0]))
    assert not whole_table_ops(function, DATA[0][0]), "a call with no tape reads only its rows"
    got, want = (gradients(f, [table], DATA[0][0])[1][0] for f in (lambda _, ids: function(ids), loss))
    assert isinstance(got, tf.Tensor)
    np.testing.assert_array_equal(got, want)


def plain_loss(table, ids, targets):
    return misfit(tf.gather(table, ids), targets)


def nudge(g):
    return 0.5 * densify(g) / (tf.norm(g) + 1e-8)


def subtracted(table, g):
    table.assign_add(nudge(g))
    yield
    table.assign_sub(nudge(g))


def assigned(table, g):
    move = nudge(g)
    table.assign(table + move)
    yield
    table.assign(-move + table)


def copied_and_projected(table, g):
    backup = tf.identity(table)
    table.assign_add(nudge(g))
    table.assign(backup + tf.clip_by_value(nudge(g), -0.02, 0.02))
    yield
    table.assign(backup)


def scattered(table, g):
    saved = tf.gather(table, g.indices)
    table.scatter_add(tf.IndexedSlices(0.1 * g.values, g.indices))
    yield
    table.scatter_update(tf.IndexedSlices(saved, g.indices))


def only_if_large(table, g):
    backup, norm = tf.identity(table), tf.norm(g)
    # Two of the four batches pass this test.
    tf.cond(norm > 24.6, lambda: [table.assign(table + nudge(g)), None][1], lambda: None)
    yield
    tf.function(lambda: [table.assign(backup), None][1], autograph=False)()


def half_way_back(table, g):
    table.assign_add(nudge(g))
    yield
    table.assign_sub(0.5 * nudge(g))


def adversarial(trip, loss=plain_loss):
    def body(weights, ids, targets):
        first, (gradient,) = gradients(plain_loss, weights, ids, targets)
        for _ in trip(weights[0], gradient):
            second, found = gradients(loss, weights, tf.concat([ids[:12], ids[12:] + 1], 0), targets)
        return first + second, found

    return body


@pytest.mark.parametrize("trip", [subtracted, copied_and_projected, scattered, only_if_large])
def test_a_table_that_is_moved_and_moved_back(trip):
    assert remarks(check(adversarial(trip), jit_compile=trip is subtracted), "moved-table", "repaired")


def test_a_moved_table_that_is_looked_up_in_a_called_function():
    check(adversarial(assigned, tf.function(plain_loss, autograph=False)), make_optimizer=keras.optimizers.Adam)


def test_a_table_that_is_not_moved_all_the_way_back_is_written():
    assert not remarks(check(adversarial(half_way_back), make_optimizer=momentum), "moved-table")


def test_a_step_with_python_code_that_could_look_at_the_table_still_moves_it():
    def loss(table, ids, targets):
        return plain_loss(table, ids, targets + tf.numpy_function(lambda: np.float32(1), [], tf.float32))

    assert not remarks(check(adversarial(subtracted, loss), make_optimizer=momentum, sparse=False), "moved-table")


def flattened(task):
    return tf.concat([tf.reshape(g, [-1]) for g in task], 0)


def cut_up(flat):
    table, bias = tf.split(flat, [ROWS * WIDTH, WIDTH])
    return [tf.reshape(table, TABLE), bias]


def projected(first, second):
    a, b = flattened(first), flattened(second)
    dot = tf.tensordot(a, b, 1)
    total = b + tf.cond(dot < 0, lambda: a - dot * b / tf.reduce_sum(b * b), lambda: a)
    return [tf.reshape(total[:-WIDTH], TABLE), total[-WIDTH:]]


def weighted_by_a_gram_matrix(*tasks):
    stacked = tf.stack(list(map(flattened, tasks)))
    gram = stacked @ tf.transpose(stacked)
    return cut_up(tf.linalg.matvec(stacked, gram[0] / gram[1, 1] + [1.0, 2.0], transpose_a=True))


def stacked_as_columns(*tasks):
    columns = tf.stack(list(map(flattened, tasks)), 1)
    overlaps = tf.reduce_sum(columns * columns[:, :1], 0) / tf.reduce_sum(tf.square(columns), 0)
    return cut_up(tf.reduce_mean(columns * (2 + overlaps), 1))


def stacked_in_shape(*tasks):
    stacks = [tf.stack(list(map(densify, both))) for both in zip(*tasks)]
    gram = tf.einsum("aij,bij->ab", stacks[0], stacks[0])
    return [tf.unstack(x)[0] - gram[0, 1] / gram[1, 1] * tf.gather(x, 1) for x in stacks]


def two_tasks(combine):
    def loss(table, bias, ids, targets):
        return misfit(tf.gather(table, ids) + bias, targets)

    def body(weights, ids, targets):
        value, first = gradients(loss, weights, ids[:16], targets[:16])
        return value, combine(first, gradients(loss, weights, ids[8:], -targets[8:])[1])

    return body


@pytest.mark.parametrize(
    ("combine", "jit_compile"),
    [(projected, True), (weighted_by_a_gram_matrix, False), (stacked_as_columns, False), (stacked_in_shape, False)],
)
def test_gradients_that_are_combined(combine, jit_compile):
    step = check(two_tasks(combine), [TABLE, (WIDTH,)], jit_compile=jit_compile)
    sizes = [x.shape.num_elements() or 0 for op in graph_that_runs(step, *DATA[0]).get_operations() for x in op.outputs]
    assert max(sizes) < ROWS * WIDTH


def test_a_joined_gradient_that_is_cut_across_its_rows_is_left_alone():
    def rotated(*tasks):
        flat = flattened(tasks[0]) + flattened(tasks[1])
        return [tf.reshape(flat[WIDTH:], TABLE), flat[:WIDTH]]

    check(two_tasks(rotated), [TABLE, (WIDTH,)], sparse=False)


def penalised(penalty):
    def loss(table, ids, targets):
        return tf.reduce_sum([plain_loss(table, ids, targets), penalty(table)])

    return lambda weights, *batch: gradients(loss, weights, *batch)


@pytest.mark.parametrize(
    "penalty",
    [keras.regularizers.L1(0.0), tf_keras.regularizers.L2(0.0), lambda w: tf.reduce_mean(tf.norm(w, axis=1)) * 0.0 / 2],
    ids=["keras", "tf-keras", "by hand"],
)
def test_a_penalty_of_zero_is_dropped(penalty):
    assert remarks(check(penalised(penalty)), "zero-penalty", "repaired")


def test_a_model_with_regularizers_of_zero_does_the_work_of_one_without():
    def heavy_ops(regularizer):
        tables = [keras.layers.Embedding(rows, WIDTH, embeddings_regularizer=regularizer) for rows in (ROWS, 20)]
        model, optimizer = keras.Model(x := keras.Input([], dtype="int32"), tables[0](x) * tables[1](x)), momentum()
        optimizer.build(model.trainable_variables)

        @graphfix.optimize(autograph=False, disable="sparse-apply")
        def step(ids):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(ids)) + sum(model.losses)
            optimizer.apply(tape.gradient(loss, model.trainable_variables))
            return loss

        return sorted(op for op in op_types(step.get_concrete_function(DATA[0][0])) if op in heavy)

    heavy = {"AddN", "Mul", "Square", "Tile", "UnsortedSegmentSum"}
    assert heavy_ops(keras.regularizers.L2(0.0)) == heavy_ops(None)


@pytest.mark.parametrize("coefficient", [lambda x: 0.0, lambda x: tf.minimum(x[0], 0.0)], ids=["data", "at run time"])
def test_a_nan_still_passes_a_zero_that_is_not_a_penalty_s_constant(coefficient):
    weights = tf.Variable([1.0, 2.0])

    @graphfix.optimize(autograph=False)
    def step(x):
        loss = coefficient(x) * tf.reduce_sum(weights * x)
        weights.assign_add([1.0, 1.0])
        return loss

    assert np.isnan(step(tf.constant([1.0, np.nan]))) and not remarks(step, "zero-penalty")
