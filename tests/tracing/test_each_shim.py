"""Each shim has a case that holds with it and fails without it. Those for IndexedSlices are in passes/sparse/."""

import traceback
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import remarks

from graphfix import _tf
from graphfix._errors import GraphfixError
from graphfix._pipeline import make_pipeline
from graphfix._tracing.function import adopt
from graphfix.passes import RULES
from graphfix.passes.shims import SHIMS

X = np.float32([-2.0, 0.5, 3.0])
RELU = np.maximum(X, 0)
ON, OFF = tf.constant(True), tf.constant(False)


def relu(x):
    if x > 0:
        return x
    return 0


def gives(fn, want, **options):
    def case(optimize):
        np.testing.assert_allclose(optimize(fn, **options)(tf.constant(X)), want, rtol=1e-5)

    return case


def unconverted(fn, want):
    """As Keras 3 runs its steps."""
    return gives(tf.autograph.experimental.do_not_convert(fn), want)


def in_layer(fn, want):
    return unconverted(lambda x: keras.layers.Lambda(fn)(x), want)


def refuses(fn, words):
    def case(optimize):
        with pytest.raises(GraphfixError, match=words):
            optimize(fn)(tf.constant(X))

    return case


def builds_a_metric_in_one_trace(optimize):
    made = []
    step = optimize(lambda: made.append(keras.metrics.Sum()) if not made else None, autograph=False)
    step()
    assert "VarIsInitializedOp" not in [op.type for op in step._concrete_variable_creation_fn.graph.get_operations()]


def warns_of_a_cut(differentiate):
    def case(optimize):
        weight = tf.Variable(1.0)
        step = optimize(lambda x: differentiate(lambda: tf.round(weight) * x, weight) or x, autograph=False)
        step(tf.constant(X))
        assert remarks(step, "no-gradient")

    return case


def with_tape(loss, weight):
    with tf.GradientTape() as tape:
        value = loss()
    return tape.gradient(value, weight)


def keeps_traces_apart(optimize):
    inner = tf.function(lambda x: tf.cond(x > 0, lambda: x, lambda: 0), autograph=False)
    optimize(lambda x: inner(x), autograph=False)(tf.constant(X))
    with pytest.raises(TypeError):
        tf.function(lambda x: inner(x), autograph=False)(tf.constant(X))


def nested_ternary(x):
    return 2 if x > 1 else 1 if x > 0 else 0


def converts_afresh(first):
    def case(optimize):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(_tf.autograph_api, "_TRANSPILER", _tf.autograph_api.PyToTF())
            first(nested_ternary)
            gives(nested_ternary, [0, 1, 2])(optimize)

    return case


def hides_its_frames(optimize):
    with pytest.raises(TypeError) as caught:
        optimize(lambda x: tf.cond(x[0] > 0, lambda: x, lambda: 0), autograph=False)(tf.constant(X))
    assert not [frame for frame in traceback.extract_tb(caught.tb) if "conditionals" in frame.filename]


def first_above(x):
    for edge in (0.0, 1.0):
        if x < edge:
            return edge
    return 9.0


def no_return(x):
    if x > 0:
        return x


def halved(x):
    while x > 1:
        x /= 2
    return x


def count_positive(x):
    count = 0
    for _ in tf.range(2):
        if x > 0:
            count += 1
    return count


def counts_in_a_loop(optimize):
    traces = []
    step = optimize(lambda x: count_positive(traces.append(x) or x), input_signature=[tf.TensorSpec([None])])
    assert step(X[1:2]) == 2 and len(traces) == 1


def scaled_in_turn(x):
    gains = iter([2.0, 3.0])
    for _ in range(tf.constant(2)):
        x = x * next(gains)
    return x


def takes_one_branch(x):
    taken = []
    if ON:
        taken.append(2.0)
    else:
        taken.append(3.0)
    return x * sum(taken)


def measures(optimize):
    metric = keras.metrics.MeanMetricWrapper(lambda _, y: relu(y))
    optimize(lambda x: metric.update_state(x, x), autograph=False)(tf.constant(X))
    np.testing.assert_allclose(metric.result(), RELU.mean(), rtol=1e-6)


def loss_of(library):
    class Relu(library.losses.Loss):
        def call(self, _, y):
            return relu(y)

    return unconverted(lambda x: Relu()(x, x), RELU.mean())


class Stepper(keras.Model):
    def test_step(self, x):
        return relu(x)


CASES = {
    "make_function_context": keeps_traces_apart,
    "GradientTape.gradient": warns_of_a_cut(with_tape),
    "gradients": warns_of_a_cut(lambda loss, weight: tf.compat.v1.gradients(loss(), weight)[0]),
    "gradients_v2": warns_of_a_cut(lambda loss, weight: tf.gradients(loss(), weight)[0]),
    "cond_v2": gives(lambda x: tf.cond(x > 0, lambda: x, lambda: 0), RELU),
    "indexed_case": gives(lambda x: tf.switch_case(tf.cast(x > 0, tf.int32), [lambda: 0, lambda: x]), RELU),
    "_case_helper": gives(lambda x: tf.case([(x > 0, lambda: x), (x < 0, lambda: 0)], exclusive=True), RELU),
    "while_loop": counts_in_a_loop,
    "verify_tf_loop_vars": counts_in_a_loop,
    "smart_constant_value": gives(lambda x: keras.ops.cond(tf.constant(X > 0), lambda: x, lambda: 0), RELU),
    "keras switch": gives(lambda x: tf.keras.backend.switch(x < 0, 0, x), RELU),
    "tf_keras switch": gives(lambda x: tf_keras.backend.switch(x < 0, 0, x), RELU),
    "_tf_if_exp": gives(lambda x: x if x > 0 else 0, RELU),
    "_tf_if_stmt": gives(relu, RELU),
    "_py_for_stmt": gives(first_above, [0, 1, 9]),
    "ConditionalExpressionTransformer.visit_IfExp": converts_afresh(lambda fn: None),
    "PyToTF.get_caching_key": converts_afresh(lambda fn: tf.function(fn)(1.0)),
    "include_frame": hides_its_frames,
    "FunctionScope.ret": refuses(no_return, "without a value"),
    "_verify_tf_condition": refuses(halved, "loop cannot work elementwise"),
    "keras Layer.__call__": in_layer(relu, RELU),
    "keras Loss.__call__": loss_of(keras),
    "keras MeanMetricWrapper.update_state": measures,
    "tf_keras Layer.__call__": gives(lambda x: tf_keras.layers.Activation(relu)(x), RELU),
    "tf_keras Loss.__call__": loss_of(tf_keras),
    "StrategyBase.run": unconverted(lambda x: tf.distribute.get_strategy().run(Stepper().test_step, (x,)), RELU),
    "keras Metric.add_variable": builds_a_metric_in_one_trace,
    "Tensor.__tf_tensor__": gives(lambda x: (2 if x > 0 else 0) * x, 2 * RELU),
    "_truediv_python3": gives(lambda x: relu(x) / (2 if x > 0 else 1), RELU / 2),
    "is_dense_tensor": in_layer(takes_one_branch, 2 * X),
    "overload_of": in_layer(scaled_in_turn, 6 * X),
    "_tf_lazy_and": in_layer(lambda x: x * len(ON and [1, 2]), 2 * X),
    "_tf_lazy_or": in_layer(lambda x: x * len(OFF or [1, 2]), 2 * X),
    "_tf_not": in_layer(lambda x: x * {True: 2, False: 3}[not OFF], 2 * X),
}


def name_of(shim):
    return shim.name if shim.library == "tensorflow" else f"{shim.library} {shim.name}"


def is_for_slices(shim):
    return "passes.sparse" in getattr(shim.replacement, "func", shim.replacement).__module__


def optimizing_with(shims):
    def optimize(fn, rules=RULES, **options):
        return adopt(tf.function(fn, **options), replace(make_pipeline(), rules=rules, shims=shims))

    return optimize


# Without these, the cases of passes/conditionals/test_plain_python.py fail as they do there in stock.
IN_KERAS = ("Layer._get_regularization_losses", "CompileMetrics.", "BaseOptimizer.", "_BaseOptimizer.")


@pytest.mark.parametrize(
    "shim", [x for x in SHIMS if not is_for_slices(x) and not x.name.startswith(IN_KERAS)], ids=name_of
)
def test_the_shim_is_needed(shim):
    case = CASES[name_of(shim)]
    case(optimizing_with(SHIMS))
    with pytest.raises((Exception, pytest.fail.Exception)):
        case(optimizing_with([other for other in SHIMS if other is not shim]))
