"""The decorator keeps what tf.function does. A rule that restates every Mul makes sure that each graph is rebuilt."""

import collections
import gc
import threading
import weakref

import numpy as np
import pytest
import tensorflow as tf
from support import line_of, op_types, remarks, with_rules

import graphfix
from graphfix._engine.rules import Promise, Repaired, rule


@rule("restate", on="Mul", promise=Promise.SAME_VALUES)
def restate(node, context):
    if not node.output.dtype.is_floating:
        return None
    context.edit.replace(node.output, context.edit.emit(lambda x, y: tf.raw_ops.MulNoNan(x=x, y=y), *node.inputs))
    return Repaired("restated")


jit = with_rules(restate)
X = np.float32([1, 2, 3])


def check(step, got, want):
    assert remarks(step, "restate", "repaired")
    tf.nest.map_structure(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6), got, want)


def outer_gradient(step, x):
    x = tf.constant(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = step(x)
    return tape.gradient(y, x)


def test_is_a_tf_function_with_the_name_and_docstring():
    @graphfix.optimize
    def step(x):
        """Doubles."""
        return x * 2

    assert isinstance(step, tf.types.experimental.PolymorphicFunction)
    assert (step.__name__, step.__doc__, step.python_function(4)) == ("step", "Doubles.", 8)


def test_reaches_nested_calls_and_control_flow():
    inner = tf.function(lambda x: x * 3.0)

    @jit
    def step(x):
        for i in tf.range(3):
            x = inner(x) if i % 2 == 0 else x * 2.0
        return x

    check(step, step(tf.constant(X)), X * 18)
    assert "Mul" not in op_types(step.get_concrete_function(tf.constant(X)))
    assert "Mul" in op_types(inner.get_concrete_function(tf.constant(X)))


def test_side_effects_keep_their_order_and_need_no_output():
    v = tf.Variable(1.0)

    @jit
    def step():
        v.assign(v * 2.0)
        v.assign_add(3.0)
        v.assign(v * v)

    assert step() is None
    check(step, v.numpy(), 25.0)


def test_captures_tables_iterators_and_large_constants():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [2.0]), 0.0)
    iterator, large = iter(tf.data.Dataset.from_tensor_slices(X)), tf.ones([1000])
    step = jit(lambda: table.lookup(tf.constant("a")) * next(iterator) * tf.reduce_sum(large))
    check(step, [step(), step()], [2000.0, 4000.0])


def test_nested_and_composite_arguments_and_results():
    Pair = collections.namedtuple("Pair", "a b")

    @jit
    def step(pair, *, scale=2.0):
        return {"pair": Pair(pair.a * scale, None), "ragged": pair.b["r"] * scale}

    result = step(Pair(tf.constant(X), {"r": tf.ragged.constant([[1.0], []])}), scale=3.0)
    assert result["pair"].b is None and result["ragged"].to_list() == [[3.0], []]
    check(step, result["pair"].a, X * 3)


@pytest.mark.parametrize("from_argument", [False, True])
def test_variables_made_on_the_first_call(from_argument):
    made = []

    @jit
    def step(x):
        if not made:
            made.append(tf.Variable(x * 2.0 if from_argument else X * 2))
        return made[0].assign_add(x * 1.0)

    check(step, [step(tf.constant(X)), step(tf.constant(X))], [X * 3, X * 4])


def test_variable_as_an_argument():
    step = jit(lambda v: v.assign(v * 2.0))
    first, second = tf.Variable(1.0), tf.Variable(5.0)
    check(step, [step(first), step(second), first.numpy()], [2.0, 10.0, 2.0])


def test_retracing_and_input_signature():
    free = jit(lambda x: x * 2.0)
    fixed = with_rules(restate, input_signature=[tf.TensorSpec([None])])(lambda x: x * 2.0)
    for step in (free, fixed):
        check(step, [step(tf.constant(X)), step(tf.constant(X)), step(tf.constant(X[:2]))], [X * 2, X * 2, X[:2] * 2])
    assert (free.experimental_get_tracing_count(), fixed.experimental_get_tracing_count()) == (2, 1)


def test_repeated_calls_run_the_trace_that_tf_function_would():
    def history(decorate):
        traces, default, outside = [], [1.0], [1.0]

        def step(x):
            traces.append(None)
            return tf.cast(x, tf.float32) * float(len(traces))

        def by_reference(x):
            captures = tf.compat.v1.get_default_graph()._experimental_capture_side_input_by_ref
            return x * captures("outside", lambda: outside[0])

        general, special = decorate(step), decorate(by_reference)
        defaulted = decorate(lambda x, scale=default: x * scale[0])
        general.get_concrete_function(tf.TensorSpec(None))
        seen = []
        for turn in range(8):
            if turn == 3:
                general.get_concrete_function(tf.TensorSpec([None], tf.int32))
                default[0] = outside[0] = 2.0
            arguments = tf.ones(2), tf.ones(3), tf.ones(2, tf.int32), tf.ones(turn * 3 + 4, tf.int64)
            seen += [general(x).numpy().tolist() for x in arguments]
            seen += [function(tf.ones(2)).numpy().tolist() for function in (defaulted, special)]
        return seen

    assert history(jit) == history(tf.function)


def test_methods_are_traced_for_each_instance_and_do_not_keep_it_alive():
    class Scaler:
        def __init__(self, factor):
            self.factor = tf.Variable(factor)

        @jit
        def scale(self, x):
            return x * self.factor

    two, three = Scaler(2.0), Scaler(3.0)
    check(two.scale, [two.scale(X), three.scale(X)], [X * 2, X * 3])
    reference = weakref.ref(two)
    del two
    gc.collect()
    assert reference() is None


def test_outer_tape_through_control_flow_and_lookups():
    table = tf.Variable([[1.0], [2.0]])

    @jit
    def step(ids):
        rows = tf.gather(table, ids)
        for _ in tf.range(2):
            rows = rows * rows if tf.size(ids) > 1 else rows
        return tf.reduce_sum(rows)

    with tf.GradientTape() as tape:
        loss = step(tf.constant([1, 1]))
    check(step, tf.convert_to_tensor(tape.gradient(loss, table)), np.float32([[0], [64]]))


def test_outer_tape_to_second_order():
    inner = tf.function(lambda x: x * x)
    step, x = jit(lambda x: inner(x) * x), tf.Variable(2.0)
    with tf.GradientTape() as second:
        with tf.GradientTape() as first:
            y = step(x)
        slope = first.gradient(y, x)
    check(step, [slope, second.gradient(slope, x)], [12.0, 12.0])


@tf.custom_gradient
def odd_gradient(x):
    square, exp = x * x, tf.exp(x)
    return x * 2.0, lambda upstream: upstream * (square + exp + x)


@pytest.mark.parametrize("where", ["top", "call", "branch", "branch of a call"])
@pytest.mark.parametrize("tape", ["inside", "outside"])
def test_custom_gradients(where, tape):
    def branch(x):
        return tf.cond(x[0] > 0, lambda: odd_gradient(x + 0.0), lambda: x)

    forward = {
        "top": odd_gradient,
        "call": tf.function(odd_gradient),
        "branch": branch,
        "branch of a call": tf.function(branch),
    }[where]

    def taped(x):
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = forward(x)
        return inner.gradient(y, x)

    step = jit(taped if tape == "inside" else lambda x: forward(x) * 1.0)
    check(step, step(tf.constant(X)) if tape == "inside" else outer_gradient(step, X), X * X + np.exp(X) + X)


def test_inside_another_function():
    step = jit(lambda x: x * x)
    check(step, outer_gradient(tf.function(lambda x: step(x) + x), X), 2 * X + 1)


def test_jit_compile():
    step = with_rules(restate, jit_compile=True)(lambda x: x * x)
    check(step, step(tf.constant(X)), X * X)
    assert "HloModule" in step.experimental_get_compiler_ir(tf.constant(X))()


def test_export(tmp_path):
    model = tf.Module()
    model.weight = tf.Variable(3.0)
    model.scale = with_rules(restate, input_signature=[tf.TensorSpec([None], name="x")])(lambda x: x * model.weight)
    tf.saved_model.save(model, str(tmp_path), signatures=model.scale)
    loaded = tf.saved_model.load(str(tmp_path))
    served = loaded.signatures["serving_default"](x=tf.constant(X))["output_0"]
    check(model.scale, [loaded.scale(X), served], [X * 3, X * 3])


@pytest.mark.parametrize("nested", [False, True])
def test_runtime_errors_name_the_users_line(nested):
    def risky(x, i):
        return tf.gather(x * 2.0, i)

    step = jit(tf.function(risky).__call__ if nested else risky)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f'test_function.py", line {line_of(risky, "gather")}'):
        step(tf.constant(X), tf.constant(7))


def test_py_func_outlives_the_trace():
    step = jit(lambda x: tf.numpy_function(np.sqrt, [x * x], tf.float32) + tf.py_function(abs, [x], tf.float32))
    step(tf.constant(X))
    gc.collect()
    check(step, step(tf.constant(X)), 2 * X)


def test_datasets():
    @jit
    def step(dataset):
        total = 0.0
        for x in dataset.map(lambda x: x * 2.0):
            total += x * x
        return total

    check(step, step(tf.data.Dataset.from_tensor_slices(X)), 56.0)


def test_seeded_random_numbers():
    def draw():
        return tf.random.uniform([3]) * tf.random.normal([3], seed=3)

    def run(step):
        tf.random.set_seed(1)
        return [step(), step()]

    step = jit(draw)
    check(step, run(step), run(tf.function(draw)))


def test_capture_by_reference():
    box = [tf.constant(2.0)]

    @jit
    def step(x):
        return x * tf.compat.v1.get_default_graph().capture_call_time_value(lambda: box[0], tf.TensorSpec([]))

    first = step(X)
    box[0] = tf.constant(5.0)
    check(step, [first, step(X)], [X * 2, X * 5])


def test_run_functions_eagerly():
    tf.config.run_functions_eagerly(True)
    try:
        assert graphfix.optimize(lambda x: x.numpy().sum())(tf.constant(X)) == 6
    finally:
        tf.config.run_functions_eagerly(False)


def test_a_function_with_nothing_to_repair_is_the_stock_trace():
    def body(x):
        return tf.tanh(x) + 1

    step, spec = graphfix.optimize(body), tf.TensorSpec([3])
    assert op_types(step.get_concrete_function(spec)) == op_types(tf.function(body).get_concrete_function(spec))
    assert str(graphfix.report(step)) == "graphfix: nothing to repair"


def test_threads_can_trace_at_once():
    steps = [jit(lambda x, k=k: x * float(k)) for k in range(4)]
    results = {}
    threads = [threading.Thread(target=lambda k=k: results.update({k: steps[k](X)})) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    check(steps[0], results, {k: X * k for k in range(4)})


@pytest.mark.parametrize(
    ("options", "words"),
    [({"sparse": "fast"}, "exact, lazy"), ({"on_nonfinite": "no"}, "allow, skip"), ({"disable": ["x"]}, "rules are")],
)
def test_bad_options_list_the_good_ones(options, words):
    with pytest.raises(ValueError, match=words):
        graphfix.optimize(**options)
