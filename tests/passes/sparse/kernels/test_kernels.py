"""The native ops by themselves, against NumPy. CI also runs this file under the sanitizers."""

from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

from graphfix.passes.sparse.kernels import library, ops
from graphfix.passes.sparse.kernels.assembler import Assembler, Given

NOW = ops.Moment()


@pytest.fixture(autouse=True)
def loaded():
    assert not library.library().failure


def descent():
    """`w -= rate * g * |g|`, which is wrong unless repeated ids are summed first. Its total is `sum(w * w)`."""
    assembler = Assembler()
    w, g = assembler.variable(0, True), assembler.gradient(0, True, 0.0)
    new = w - assembler.scalar(Given(0)) * g * assembler.apply("ABS", g)
    assembler.accumulate(0, new, new, True)
    return assembler.finish([(0, new, True)])


def work(table, ids, rows):
    rate = tf.constant(0.5, table.dtype)
    return ops.Work([table.handle], None, descent(), [rate], [tf.constant(ids)], gradients=[(tf.constant(rows), True)])


def descended(start, ids, rows):
    g = np.zeros(start.shape)
    np.add.at(g, ids, rows)
    return start - 0.5 * g * np.abs(g)


def sample(shape, count, dtype=np.float32, id_type=np.int32):
    rng = np.random.default_rng(0)
    ids = rng.integers(0, shape[0], count).astype(id_type)
    return rng.normal(size=shape).astype(dtype), ids, rng.normal(size=(count, *shape[1:])).astype(dtype)


@pytest.mark.parametrize("id_type", [np.int32, np.int64])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(1,), (700,), (700, 1), (700, 7), (70_000, 16), (50, 257), (40, 3, 5)], ids=str)
@pytest.mark.parametrize("count", [0, 1, 3000])
def test_lookup_update_and_sweep(shape, count, dtype, id_type):
    start, ids, rows = sample(shape, count, dtype, id_type)
    tables, want = [tf.Variable(start), tf.Variable(start)], descended(start, ids, rows)
    [found] = ops.lookup([ops.Work([tables[0].handle], ids=[tf.constant(ids.reshape(-1, 1))])], tables[0].dtype, NOW)
    np.testing.assert_array_equal(found, start[ids.reshape(-1, 1)], strict=True)

    touched = ops.update([work(tables[0], ids, rows)], tables[0].dtype, NOW)
    every = ops.sweep([work(tables[1], ids, rows)], tables[1].dtype)
    tolerance = 100 * np.finfo(dtype).eps
    for table in tables:
        np.testing.assert_allclose(table, want, atol=tolerance * np.abs(want).max())
    np.testing.assert_allclose(touched, [[np.sum(want[np.unique(ids)] ** 2)]], rtol=tolerance)
    np.testing.assert_allclose(every, [[np.sum(want**2)]], rtol=tolerance)


def test_the_same_bits_on_any_number_of_threads():
    start, ids, rows = sample((60_000, 16), 40_000)

    def run(threads):
        table = tf.Variable(start)
        with mock.patch.object(ops, "thread_count", lambda: threads):
            totals = [
                ops.update([work(table, ids, rows)], tf.float32, NOW),
                ops.sweep([work(table, ids, rows)], tf.float32),
            ]
        return table.numpy().tobytes(), np.stack(totals).tobytes()

    assert run(1) == run(2) == run(7)


@pytest.mark.parametrize("bad", [-1, 10, 2**40])
@pytest.mark.parametrize("op", ["update", "sweep"])
def test_a_bad_id_raises_before_any_table_is_written(op, bad):
    start, ids, rows = sample((10, 4), 5, id_type=np.int64)
    tables = [tf.Variable(start), tf.Variable(start)]
    both = [work(tables[0], ids, rows), work(tables[1], np.append(ids[:4], bad), rows)]
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"= {bad} is not in \[0, 10\)"):
        ops.update(both, tf.float32, NOW) if op == "update" else ops.sweep(both, tf.float32)
    np.testing.assert_array_equal(tables, [start, start])


@pytest.mark.parametrize("rows", [np.ones((4, 4), np.float32), np.ones((5, 3), np.float32)], ids=["few", "narrow"])
def test_a_gradient_of_another_shape_is_refused(rows):
    start, ids, _ = sample((10, 4), 5)
    table = tf.Variable(start)
    with pytest.raises(tf.errors.InvalidArgumentError, match="another shape"):
        ops.update([work(table, ids, rows)], tf.float32, NOW)
    np.testing.assert_array_equal(table, start)


@pytest.mark.parametrize("other", [np.ones((9, 4), np.float32), np.float32(1), np.ones((10, 4))], ids=str)
def test_variables_that_do_not_fit_together_are_refused(other):
    variables = [tf.Variable(tf.ones([10, 4])), tf.Variable(other)]
    with pytest.raises(tf.errors.InvalidArgumentError):
        ops.lookup([ops.Work([x.handle for x in variables], ids=[tf.constant([9])], looked_up=[1])], tf.float32, NOW)


def test_a_damaged_plan_is_refused_or_stays_inside_its_tensors():
    start, ids, rows = sample((10, 4), 5)
    table, execute, refusals = tf.Variable(start), ops.hooks.execute_unhooked, []

    def with_each_number_changed(op, inputs, *rest):
        plan = inputs[-1].numpy()
        changed = [
            np.where(np.arange(len(plan)) == at, x, plan) for at in range(len(plan)) for x in (-2, 1, 300, 2**62)
        ]
        for damaged in [*changed, *(plan[:length] for length in range(len(plan)))]:
            try:
                execute(op, [*inputs[:-1], tf.constant(damaged)], *rest)
                refusals.append(False)
            except tf.errors.InvalidArgumentError:
                refusals.append(True)
        assert all(refusals[len(changed) :]), "a plan that was cut short was accepted"
        return execute(op, inputs, *rest)

    with mock.patch.object(ops.hooks, "execute_unhooked", with_each_number_changed):
        ops.update([work(table, ids, rows)], tf.float32, NOW)
    assert any(refusals)


def test_a_tensor_that_was_read_earlier_does_not_change():
    start, ids, rows = sample((10, 4), 5)
    source = tf.constant(start)
    table = tf.Variable(source)
    for _ in range(2):  # TensorFlow changes how a variable is read after its first sparse use
        read = table.read_value()
        before = read.numpy().copy()
        ops.update([work(table, ids, rows)], tf.float32, NOW)
        np.testing.assert_array_equal(read, before)
        assert np.any(table.numpy() != before)
    np.testing.assert_array_equal(source, start)


def test_a_flush_catches_up_only_its_range_and_each_row_once():
    assembler = Assembler()
    doubling = assembler.finish([(0, assembler.variable(0, True) * assembler.history(0, True), True)])
    table, stamps = tf.Variable(tf.ones([600, 2])), tf.Variable(np.arange(600, dtype=np.float32) % 3)
    moment = ops.Moment(np.array([[4.0], [2.0], [1.0]]), np.array([2.0]))
    for _ in range(2):
        ops.flush([ops.Work([table.handle], ops.CatchUp(doubling, (0,), stamps.handle))], tf.float32, moment, 3, 597)
    np.testing.assert_array_equal(table[:, 1], [1, 1, 1, *[4, 2, 1] * 198, 1, 1, 1])


def merged(ids, rows):
    return [x.numpy() for x in tf.function(ops.merge)(tf.constant(ids), tf.constant(rows))]


@pytest.mark.parametrize(("dtype", "id_type"), [(np.float32, np.int32), (np.float64, np.int64)])
@pytest.mark.parametrize("shape", [(1,), (700, 7), (70_000, 64), (50, 9000), (40, 3, 5), (9, 0)], ids=str)
@pytest.mark.parametrize("count", [0, 1, 300])
def test_a_merge_sums_the_rows_of_each_id(shape, count, dtype, id_type):
    _, ids, rows = sample(shape, count, dtype, id_type)
    distinct, places = np.unique(ids, return_inverse=True)
    sums = np.zeros((len(distinct), *shape[1:]), dtype)
    np.add.at(sums, places, rows)
    for got, want in zip(merged(ids, rows), (distinct, places, sums), strict=True):
        assert got.shape == want.shape and np.array_equal(got, want)


def test_a_merge_takes_ids_of_all_64_bits():
    distinct, _, sums = merged(np.array([2**62 + 5, 5, 2**32 + 5, 5]), np.float32([1, 2, 4, 8]))
    assert (distinct.tolist(), sums.tolist()) == ([5, 2**32 + 5, 2**62 + 5], [10, 4, 1])


@pytest.mark.parametrize(("ids", "words"), [([0, -1], "is not in"), ([0, 1, 2], "one row for each id")])
def test_a_merge_refuses_what_does_not_fit(ids, words):
    with pytest.raises(tf.errors.InvalidArgumentError, match=words):
        merged(np.int32(ids), np.ones([2, 3], np.float32))
