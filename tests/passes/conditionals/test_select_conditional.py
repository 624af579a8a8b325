"""Each test runs twice: traced under the decorator, and traced by tf.function and then repaired by the pass alone."""

import numpy as np
import pytest
import tensorflow as tf
from conditionals import ANY_ROWS, ANY_VECTOR, X, check, decorated, leaky, rewritten, run
from support import line_of, op_types, remarks

import graphfix
from graphfix._errors import GraphfixError


@pytest.fixture(params=[decorated, rewritten])
def repair(request):
    return request.param


def test_the_original_fails():
    with pytest.raises(tf.errors.InvalidArgumentError):
        tf.function(leaky)(tf.constant(X))


@pytest.mark.parametrize("spec", [tf.TensorSpec([2, 3]), ANY_ROWS, tf.TensorSpec([None, None]), tf.TensorSpec(None)])
def test_cond_selects_with_no_conditional_left(repair, spec):
    step = repair(leaky, spec)
    check(step(tf.constant(X)), np.where(X > 0, X, X / 4))
    assert not {"StatelessIf", "StatelessCase"} & set(op_types(step))
    assert [(r.outcome, r.line) for r in remarks(step, "select")] == [("repaired", line_of(leaky, "tf.cond"))]


def test_a_second_run_changes_nothing(repair):
    def step(x, flag):
        return leaky(x), tf.cond(flag, lambda: tf.gather(x, 0), lambda: tf.gather(x, 1))

    once = repair(step, ANY_VECTOR, tf.TensorSpec([None], tf.bool))
    assert remarks(graphfix.rewrite_concrete_function(once), "select") == []


def test_plain_numbers_take_the_shape_of_the_predicate(repair, jit_compile):
    def step(x):
        flags = tf.cond(x > 0, lambda: 1, lambda: 0)
        return flags, tf.reduce_sum(2 * flags), tf.cond(x > 1, lambda: 2.0, lambda: x)

    repaired = repair(step, ANY_ROWS, jit_compile=jit_compile)
    check(repaired(tf.constant(X)), (np.where(X > 0, 1, 0), 6, np.where(X > 1, 2, X)))
    assert repaired.structured_outputs[0].shape.as_list() == [None, 3]
    assert tf.function(repaired).get_concrete_function(ANY_ROWS).outputs[0].shape.as_list() == [None, 3]


def test_a_grown_result_crosses_calls_and_feeds_another_conditional(repair):
    positive = tf.function(lambda x: tf.cond(x > 0, lambda: True, lambda: False))
    pick = tf.function(lambda flag, x: tf.cond(flag, lambda: x + 1, lambda: x * 2))
    check(run(repair, lambda x: pick(positive(x), x), X), np.where(X > 0, X + 1, X * 2))


def test_a_use_that_was_built_for_a_scalar_is_refused_without_the_source():
    def step(x):
        return tf.stack([tf.cond(x > 0, lambda: 1.0, lambda: 0.0)], axis=-1)

    with pytest.raises(GraphfixError, match=r"the Pack .* was built for the branches' shape"):
        run(rewritten, step, X)
    check(run(decorated, step, X), (X > 0)[..., None])


def test_structures_and_nesting(repair, jit_compile):
    def step(x):
        def inner():
            return {"a": tf.cond(x > 1, lambda: 7.0, lambda: 8.0), "b": (x, None)}

        return tf.cond(x > 0, inner, lambda: {"a": -x, "b": (x * x, None)})

    got = run(repair, step, X, jit_compile=jit_compile)
    assert got["b"][1] is None
    check([got["a"], got["b"][0]], [np.where(X > 0, np.where(X > 1, 7, 8), -X), np.where(X > 0, X, X * X)])


def test_inside_a_loop_and_a_called_function(repair, jit_compile):
    called = tf.function(leaky)

    def step(x):
        for _ in tf.range(2):
            x = tf.cond(x < 1, lambda: called(x) + 1, lambda: x - 3)  # noqa: B023
        return x

    want = X
    for _ in range(2):
        want = np.where(want < 1, np.where(want > 0, want, want / 4) + 1, want - 3)
    check(run(repair, step, X, jit_compile=jit_compile, autograph=True), want)


def test_switch_case_sends_an_index_out_of_range_to_the_last_branch(repair, jit_compile):
    def step(x, index):
        return tf.switch_case(index, [lambda: x + 10, lambda: x * x], default=lambda: -x)

    index = np.int32([[0, 1, 2], [-1, 9, 0]])
    want = np.where(index == 0, X + 10, np.where(index == 1, X * X, -X))
    check(run(repair, step, X, index, jit_compile=jit_compile), want)


def test_python_forms_with_sizes_unknown(repair, jit_compile):
    def step(x):
        sign = x if x > 0 else -2 * x
        if (x > 0 and x < 2) or not x > -1:
            return sign
        return sign + 100

    x = X.ravel()
    want = np.where(x > 0, x, -2 * x) + np.where(((x > 0) & (x < 2)) | ~(x > -1), 0, 100)
    check(run(repair, step, x, specs=[ANY_VECTOR], jit_compile=jit_compile, autograph=True), want)


def test_a_constant_predicate_does_not_abort(repair):
    def step(x):
        return tf.cond(tf.constant([True, False, True]), lambda: x, lambda: -x)

    check(run(repair, step, X), X * [1, -1, 1])


def test_a_raw_if_no_longer_takes_the_true_branch():
    branches = [tf.function(f).get_concrete_function(tf.constant(X)) for f in (lambda x: x + 1, lambda x: -x)]

    def step(x):
        then, other = branches
        return tf.raw_ops.StatelessIf(cond=x > 0, input=[x], Tout=[x.dtype], then_branch=then, else_branch=other)[0]

    check(run(rewritten, step, X), np.where(X > 0, X + 1, -X))


def flip(flags, x):
    return tf.cond(flags, lambda: x, lambda: -x)


@pytest.mark.parametrize(
    ("flags", "shape", "lined_up", "words"),
    [
        ([True, False], [2, 3], [2, 1], "leading"),
        ([True, False, True], [2, 3], [1, 3], "trailing"),
        ([True, False, True], [1, 3], [1, 3], "trailing"),
        ([True, False, True], [3, 1], [3, 1], "leading"),
        ([[True, False, True], [False, False, True]], [2, 3, 4], [2, 3, 1], "leading"),
    ],
)
def test_a_predicate_of_lower_rank_lines_up_where_it_fits(repair, flags, shape, lined_up, words):
    x = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
    step = repair(flip, tf.constant(flags), tf.constant(x))
    check(step(tf.constant(flags), tf.constant(x)), np.where(np.reshape(flags, lined_up), x, -x))
    assert words in remarks(step, "select")[0].message


@pytest.mark.parametrize("rows", [2, 3])
def test_nested_flags_for_each_example_stay_with_their_examples(repair, rows):
    def step(x):
        return tf.cond(x[:, 1] > 0, lambda: tf.cond(x[:, 0] > 0, lambda: 1.0, lambda: 2.0), lambda: x)

    x = np.concatenate([X, [[4, 4, 4]]], dtype=np.float32)[:rows]
    check(run(repair, step, x, specs=[ANY_ROWS]), np.where(x[:, 1:2] > 0, np.where(x[:, :1] > 0, 1, 2), x))


@pytest.mark.parametrize("scale", [-1, 1])
def test_a_scalar_flag_and_a_tensor(jit_compile, scale):
    def step(x, s):
        return tf.cond(s > 0 and x > 0, lambda: x, lambda: 0)

    got = run(
        decorated,
        step,
        X,
        scale,
        specs=[ANY_ROWS, tf.TensorSpec([], tf.int32)],
        jit_compile=jit_compile,
        autograph=True,
    )
    check(got, np.where((scale > 0) & (X > 0), X, 0))


def test_where_both_readings_fit_the_error_names_both(repair):
    with pytest.raises(GraphfixError, match=r"(?s)both.*predicate\[\.\.\., None\].*predicate\[None, \.\.\.\]"):
        run(repair, flip, [True, False], np.ones([2, 2], np.float32))


def test_shapes_that_do_not_fit_are_named(repair):
    with pytest.raises(GraphfixError, match=r"\[4\] fits neither .* \[2, 3\]"):
        run(repair, flip, [True] * 4, X)
    with pytest.raises(GraphfixError, match=r"\[2, 3\] and \[3, 2\], which do not broadcast"):
        run(repair, lambda x: tf.cond(x > 0, lambda: x, lambda: tf.transpose(x)), X)


@pytest.mark.parametrize("axis", [0, 1])
def test_shape_analysis_settles_a_square_batch(repair, axis):
    square = np.float32([[1, -3], [4, 2]])
    got = run(repair, lambda x: flip(tf.reduce_sum(x, axis) > 0, x), square, specs=[tf.TensorSpec([None, None])])
    check(got, np.where(square.sum(axis, keepdims=True) > 0, square, -square))


def test_unrelated_sizes_are_checked_when_run(repair, jit_compile):
    step = repair(flip, tf.TensorSpec([None], tf.bool), tf.TensorSpec([None, None]), jit_compile=jit_compile)
    check(step(tf.constant([True, False]), X), X * [[1], [-1]])
    check(step(tf.constant([True, False, False]), X), X * [1, -1, -1])
    check(step(tf.constant([False]), X[:1, :1]), -X[:1, :1])
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"both.(the )?leading"):
        step(tf.constant([True, False]), X[:, :2])


@pytest.mark.parametrize("shape", [[], [1], [1, 1]])
def test_one_element_is_left_exactly_as_it_was(repair, shape):
    spec, calls = tf.TensorSpec(shape, tf.bool), tf.Variable(0.0)

    def step(flag):
        return tf.cond(flag, lambda: calls.assign_add(1.0), lambda: calls.assign_add(100.0))

    repaired = repair(step, spec)
    assert sorted(op_types(repaired)) == sorted(op_types(tf.function(step).get_concrete_function(spec)))
    assert remarks(repaired) == []
    check(repaired(tf.fill(shape, True)), 1.0)


def test_a_predicate_that_the_user_made_a_scalar_is_left_alone(repair):
    step = repair(lambda flag, x: flip(tf.reshape(flag, []), x), tf.TensorSpec([None], tf.bool), ANY_ROWS)
    assert remarks(step) == []


def test_side_effects_run_for_one_element_and_stop_the_step_for_more(repair, jit_compile):
    calls = tf.Variable(0.0)

    def step(flag):
        return tf.cond(flag, lambda: calls.assign_add(1.0), lambda: calls.assign_add(100.0))

    repaired = repair(step, tf.TensorSpec([None], tf.bool), jit_compile=jit_compile)
    check(repaired(tf.constant([True])), 1.0)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"one.element"):
        repaired(tf.constant([True, False]))
    check(calls, 1.0)
    assert [r.outcome for r in remarks(repaired, "select")] == ["declined"]


@pytest.mark.parametrize("shape", [[None], None])
def test_one_element_at_run_time_takes_one_branch_and_keeps_its_shape(repair, jit_compile, shape):
    def step(flag, index):
        return tf.cond(flag, lambda: tf.gather(X[0], index), lambda: tf.constant(-1.0))

    repaired = repair(step, tf.TensorSpec(shape, tf.bool), tf.TensorSpec([], tf.int32), jit_compile=jit_compile)
    check(repaired(tf.constant([False]), 99), -1.0)
    check(repaired(tf.constant([True]), 2), 3.0)
    check(repaired(tf.constant([True, False]), 2), np.float32([3, -1]))


def test_an_integer_is_not_divided_by_zero_where_its_branch_is_not_taken(repair):
    def step(a, b):
        return tf.cond(tf.not_equal(b, 0), lambda: a // b + a % b, lambda: -a)

    check(run(repair, step, [7, 8, 9], [2, 0, -4]), np.int32([4, -8, -6]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="by zero"):
        run(repair, lambda a, b: tf.cond(a > 0, lambda: a // b, lambda: -a), [7, 8], [2, 0])


@pytest.mark.parametrize("spec", [tf.TensorSpec([4], tf.int32), tf.TensorSpec([None], tf.int32)])
def test_an_id_is_not_looked_up_where_its_branch_is_not_taken(repair, spec):
    table = tf.Variable(X)

    def step(ids):
        with tf.GradientTape() as tape:
            rows = tf.cond(ids >= 0, lambda: 2 * tf.nn.embedding_lookup(table, ids), lambda: 0.0)
        return rows, tape.gradient(rows, table)

    rows, gradient = run(repair, step, [1, -1, 0, 1], specs=[spec])
    check([rows, gradient], [2 * np.stack([X[1], 0 * X[0], X[0], X[1]]), np.outer([2, 4], np.ones(3))])
    assert repair is rewritten or min(gradient.indices) >= 0


def test_a_bad_id_that_reaches_other_elements_still_fails(repair):
    def step(ids):
        return tf.cond(ids >= 0, lambda: tf.cumsum(tf.gather(X[0], ids)), lambda: 0.0)

    with pytest.raises(tf.errors.InvalidArgumentError, match="is not in"):
        run(repair, step, [1, -1, 0])


def test_an_empty_batch(repair):
    check(run(repair, leaky, X[:0], specs=[ANY_ROWS]), X[:0])


@pytest.mark.parametrize(
    ("effect", "words"),
    [
        (lambda v, x: v.assign(x), "assigns"),
        (lambda v, x: tf.print(x), "prints"),
        (lambda v, x: tf.debugging.assert_positive(x), "asserts"),
        (lambda v, x: tf.numpy_function(print, [x], []), "PyFunc"),
    ],
)
def test_a_branch_with_a_side_effect_is_an_error_at_the_users_line(repair, effect, words):
    variable = tf.Variable(X)

    def step(x):
        def noisy():
            effect(variable, x)
            return x

        return tf.cond(x > 0, noisy, lambda: -x)

    with pytest.raises(GraphfixError, match=rf"(?s):{line_of(step, 'tf.cond')} .*{words}.*reduce_all"):
        run(repair, step, X)


def test_reads_random_numbers_and_shape_checks_are_no_side_effects(repair):
    scale = tf.Variable(2.0)

    def step(x):
        def positive():
            tf.debugging.assert_equal(tf.shape(x)[0], 2)
            return scale * x + tf.random.uniform(tf.shape(x), 0, 1e-9)

        scale.assign(3.0)
        result = tf.cond(x > 0, positive, lambda: x)
        scale.assign(5.0)
        return result

    check(run(repair, step, X, specs=[ANY_ROWS]), np.where(X > 0, 3 * X, X))


def test_scalars_from_the_whole_batch_get_a_warning(repair):
    def step(x):
        return tf.cond(x > 0, lambda: 2 * tf.reduce_mean(x), lambda: 0.0)

    repaired = repair(step, ANY_ROWS)
    check(repaired(X), np.where(X > 0, 2 * X.mean(), 0))
    [warning] = remarks(repaired, "select", "warning")
    assert "reduce_any" in warning.advice and warning.line == line_of(step, "tf.cond")


def test_the_log_reads_the_same_either_way():
    def step(x):
        return tf.cond(tf.reduce_sum(x, 1) > 0, lambda: leaky(x), lambda: tf.reduce_max(x))

    first, second = (str(graphfix.report(way(step, ANY_ROWS))) for way in (decorated, rewritten))
    assert first == second and "2 repaired" in first


def test_disabling_the_rule_restores_the_failure():
    with pytest.raises(tf.errors.InvalidArgumentError):
        graphfix.optimize(leaky, disable="select")(tf.constant(X))
