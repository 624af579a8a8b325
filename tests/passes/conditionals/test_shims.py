"""Conditionals that raise, or lose what they mean, before there is a graph."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import line_of, op_types, remarks

import graphfix
from graphfix._errors import GraphfixError

X = np.float32([-2.0, -0.5, 0.0, 0.5, 1.5, 3.0])
SPECS = pytest.mark.parametrize("shape", [[6], [None]], ids=["known", "unknown"])
PAIRED = pytest.mark.parametrize(("shape", "jit_compile"), [([6], False), ([None], True)], ids=["known", "unknown-xla"])


def run(fn, *arrays, shape=None, **options):
    signature = None if shape is None else [tf.TensorSpec(shape, array.dtype) for array in arrays]
    return graphfix.optimize(fn, input_signature=signature, **options)(*map(tf.constant, arrays))


def check(got, want):
    assert got.shape == np.shape(want)
    np.testing.assert_allclose(got, want, rtol=1e-6)


def shrink(x):
    if x > 1:
        return x - 1
    elif x < -1:
        return x + 1
    return 0


def nested_returns(x):
    if x > 0:
        if x > 1:
            return 1.0
        x = x * 10
    return -x


def assignments(x):
    y, z = x, 1
    if x > 0 and not x > 2:
        y = x * x
    elif x < -1 or x > 2:
        z = -1
    return y + tf.cast(z, tf.float32)


def ternaries(x):
    return x if 0 < x < 1 else 2 if x > 0 else 0


def skipping(x):
    total = tf.zeros_like(x)
    for step in range(3):
        if x < step:
            continue
        total += x
    return total


@PAIRED
@pytest.mark.parametrize("fn", [shrink, nested_returns, assignments, skipping, ternaries])
def test_python_means_what_it_means_for_each_element(fn, shape, jit_compile):
    check(run(fn, X, shape=shape, jit_compile=jit_compile), [float(fn(float(x))) for x in X])


@pytest.mark.parametrize("x", [X, X[:1], X[3:4], X[5:]], ids=["many", "negative", "small", "large"])
def test_an_early_return_where_one_element_takes_a_path_of_its_own(x, jit_compile):
    def fn(x):
        if x > 0:
            if x > 1:
                return tf.cumsum(x[:, None], axis=1)[:, 0]
            x = x * 10
        return -x

    check(run(fn, x, shape=[None], jit_compile=jit_compile), np.where(x > 1, x, np.where(x > 0, -10 * x, -x)))


def test_second_order_where_one_element_takes_a_path_of_its_own():
    w = tf.Variable(1.0)

    def curvature(x):
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                y = 0.0 if x <= 0 else tf.cumsum((x * w)[:, None] ** 3, axis=1)[:, 0]
            slope = inner.gradient(y, w)
        return outer.gradient(slope, w)

    step = graphfix.optimize(curvature, input_signature=[tf.TensorSpec([None])])
    for x in (X, X[:1], X[5:]):
        check(step(x), 6 * (x[x > 0] ** 3).sum())


def three_pieces(z):
    if z > 1:
        return tf.sqrt(z)
    elif z < -1:
        return 1 / z
    return z


def by_example(z):
    return tf.tanh(z) if z[:, 0] > 0 else z / 4


@pytest.mark.parametrize(
    "fn, op, slope",
    [
        (three_pieces, "RealDiv", lambda z: np.piecewise(z, [z > 1, z < -1], [lambda z: z**-0.5 / 2, -1 / 4, 1])),
        (by_example, "Tanh", lambda z: np.where(z[:, :1] > 0, np.cosh(z) ** -2, 1 / 4)),
    ],
)
def test_pieces_of_one_function_are_guarded_once(fn, op, slope):
    x, w = np.float32([[-2, -0.5], [0, 0.5], [1.5, 0.25]]), tf.Variable([1.0, 1.0])
    step = graphfix.optimize(lambda x: fn(x * w), input_signature=[tf.TensorSpec([None, 2])])
    with tf.GradientTape() as tape:
        y = step(x)
    check(tape.gradient(y, w), (x * slope(x)).sum(0))
    assert {remark.rule for remark in remarks(step)} == {"select"}
    assert op_types(step.get_concrete_function()).count(op) == 1


def test_a_flag_for_each_example_still_hides_data_that_one_branch_uses():
    w, x, y = tf.Variable([1.0, 1.0]), X.reshape(3, 2), np.float32([[np.nan] * 2, [np.nan] * 2, [1, 2]])

    def loss(x, y):
        z = x * w
        return tf.square(z - y) if z[:, 0] > 0 else z

    with tf.GradientTape() as tape:
        value = run(loss, x, y)
    check(tape.gradient(value, w), (x * np.where(x[:, :1] > 0, 2 * (x - y), 1)).sum(0))


def test_the_original_raises_while_tracing():
    with pytest.raises(ValueError, match="scalar"):
        tf.function(shrink)(tf.constant(X))


def test_a_last_batch_of_one_still_mixes_numbers_and_tensors(jit_compile):
    check(run(shrink, X[2:3], jit_compile=jit_compile), [0])
    check(run(shrink, X[5:], shape=[None], jit_compile=jit_compile), [2])


def test_a_scalar_predicate_is_as_strict_as_in_tensorflow():
    with pytest.raises(TypeError, match="dtype") as caught:
        run(lambda x: x if x > 0 else 0, X[0])
    assert "shim" not in str(caught.value).replace("test_shims", "")


def test_the_log_gives_each_line():
    step = graphfix.optimize(shrink)
    step(tf.constant(X))
    assert {line_of(shrink, "if x > 1"), line_of(shrink, "elif")} <= {remark.line for remark in remarks(step)}


def test_and_lines_up_a_flag_for_each_example():
    x = X.reshape(2, 3)
    check(run(lambda v: 1 if tf.reduce_sum(v, 1) > 0 and v < 2 else 0, x), (x.sum(1, keepdims=True) > 0) & (x < 2))


@SPECS
def test_elements_without_a_value_are_an_error(shape):
    def no_return(x):
        if x > 0:
            return x

    def no_value(x):
        if x > 0:
            y = x
        return y

    with pytest.raises(GraphfixError, match="without a value"):
        run(no_return, X, shape=shape)
    with pytest.raises(GraphfixError, match="must set 'y'"):
        run(no_value, X, shape=shape)


def test_results_that_cannot_be_selected_are_named():
    with pytest.raises(GraphfixError, match=r"give \(tensor, tensor\) and tensor"):
        run(lambda x: tf.cond(x > 0, lambda: (x, x), lambda: x), X)
    with pytest.raises(GraphfixError, match="gives a TensorArray"):
        run(lambda x: tf.cond(x > 0, *[lambda: tf.TensorArray(tf.float32, 1)] * 2), X)
    with pytest.raises(GraphfixError, match="string and float32"):
        run(lambda x: tf.cond(x > 0, lambda: "yes", lambda: x), X)


def test_a_python_if_that_assigns():
    count = tf.Variable(0)

    def step(x):
        if x > 0:
            count.assign_add(1)

    with pytest.raises(GraphfixError, match=rf":{line_of(step, 'if x')} .*assigns .*:{line_of(step, 'assign_add')} "):
        run(step, X)
    for x in (X[:1], X[5:]):
        run(step, x, shape=[None])
    assert count == 1


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (np.float16, 2, np.float16),
        (np.float64, 0.1, np.float64),
        (np.float32, np.sqrt(2), np.float32),
        (np.int64, 3, np.int64),
        (np.uint8, -1, np.int32),
        (np.int32, 0.5, np.float64),
        (np.bool_, 2, np.int32),
        (np.float32, np.float64, np.float64),
        (np.int8, np.float32, np.float32),
        (np.float32, 1j, np.complex64),
        (1, 0.5, np.float32),
        (True, False, np.bool_),
    ],
)
def test_types_promote(first, second, dtype):
    a, b = (np.arange(6).astype(item) if isinstance(item, type) else item for item in (first, second))
    then, other = (tf.constant(item) if isinstance(item, np.ndarray) else item for item in (a, b))
    got = run(lambda x: tf.cond(x > 0, lambda: then, lambda: other), X)
    assert got.dtype == dtype
    np.testing.assert_array_equal(got, np.where(X > 0, np.asarray(a, dtype), np.asarray(b, dtype)))


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_numbers_stay_plain_through_nesting(dtype):
    x = X.astype(dtype)
    got = run(lambda v: v if v > 1 else 0.1 if v > 0 else 1 if v < 0 else 0, x)
    assert got.dtype == dtype
    np.testing.assert_array_equal(got, np.select([x > 1, x > 0, x < 0], [x, dtype(0.1), dtype(1)], dtype(0)))


def test_strings_and_variables():
    weight = tf.Variable(X * 2)
    assert list(run(lambda x: "up" if x > 0 else "down", X[2:4])) == [b"down", b"up"]
    check(run(lambda x: weight if x > 0 else x, X), np.where(X > 0, X * 2, X))


@PAIRED
@pytest.mark.parametrize("options", [{"default": lambda: 9}, {"default": lambda: 9, "exclusive": True}, {}])
def test_case(shape, options, jit_compile):
    def step(x):
        pairs = [(x < 0, lambda: -x), (x > 1, lambda: x * x)]
        return tf.case(pairs if options else [*pairs, (x > -9, lambda: 9)], **options)

    check(run(step, X, shape=shape, jit_compile=jit_compile), np.select([X < 0, X > 1], [-X, X * X], 9))


def test_case_keeps_its_checks():
    with pytest.raises(tf.errors.InvalidArgumentError, match="More than one"):
        run(lambda x: tf.case([(x > 0, lambda: x), (x > 1, lambda: -x)], lambda: 0, exclusive=True), X)
    with pytest.raises(tf.errors.InvalidArgumentError, match="No condition"):
        run(lambda x: tf.case([(x > 0, lambda: x), (x < 0, lambda: -x)]), X)


def test_switch_case_takes_any_integers():
    got = run(lambda x, i: tf.switch_case(i, {0: lambda: x, 1: lambda: 7}), X[:3], np.int64([0, 1, 2**32]))
    check(got, [X[0], 7, 7])


def test_keras_ops(jit_compile):
    flags = np.array([True, False] * 3)

    def step(x):
        constant = keras.ops.cond(tf.constant(flags), lambda: x, lambda: 0)
        return keras.ops.cond(x > 0, lambda: constant, lambda: keras.ops.switch(flags, [tf.abs, tf.square], x))

    check(run(step, X, jit_compile=jit_compile), np.where(X > 0, X * flags, np.where(flags, X * X, -X)))


@pytest.mark.parametrize("switch", [tf_keras.backend.switch, tf.keras.backend.switch])
def test_backend_switch(switch):
    x = X.reshape(2, 3)
    check(run(lambda v: switch(v[:, 0] > 0, v, lambda: 0), x), np.where(x[:, :1] > 0, x, 0))
    check(run(lambda v: switch(v > 0, v, 0), x), np.maximum(x, 0))
    check(run(lambda v: switch(v > 0, 1, v), x), np.where(x > 0, 1, x))
    cube = np.arange(8, dtype=np.float32).reshape(2, 2, 2)
    check(run(lambda v: switch(v[..., 0] > 1, v, -v), cube), np.where(cube[..., :1] > 1, cube, -cube))


def test_a_loop_counter_survives_a_flag_of_unknown_rank():
    def step(flag):
        count = 0
        for _ in tf.range(3):
            if flag:
                count += 1
        return count

    assert graphfix.optimize(step, input_signature=[tf.TensorSpec(None, tf.bool)])(True) == 3


def test_a_long_chain_is_not_traced_exponentially():
    traces = []

    def last():
        traces.append(None)
        return -1

    got = run(lambda x: tf.case([(x < i, lambda i=i: i) for i in range(-8, 3)], last), X, shape=[None])
    check(got, [-1, 0, 1, 1, 2, -1])
    assert len(traces) == 1


@pytest.mark.parametrize("shape", [[4], [None]])
def test_a_return_inside_a_python_for(shape, jit_compile):
    def band(x):
        scale = 1.0
        for edge, value in ((2.0, tf.math.log), (0.0, tf.sqrt), (-1.0, tf.square)):
            scale *= 2
            if x > edge:
                return scale * value(x)
        return -x

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = band(x)
        return y, tape.gradient(y, x)

    x = tf.constant([4.0, 1.0, -0.5, -3.0])
    got = graphfix.optimize(step, input_signature=[tf.TensorSpec(shape)], jit_compile=jit_compile)(x)
    np.testing.assert_allclose(got, [[2 * np.log(4), 4, 2, 3], [0.5, 2, -8, -1]], rtol=1e-6)


def test_a_python_for_without_end_is_refused(monkeypatch):
    monkeypatch.setattr("graphfix.passes.conditionals.shims._MOST_ROUNDS", 3)

    def first_above(x):
        for edge in itertools.count():
            if x < edge:
                return edge
        return -1

    with pytest.raises(Exception, match="reduce_any"):
        graphfix.optimize(first_above)(tf.ones(2))
