"""Each shim for IndexedSlices has a case that holds with it and fails without it."""

import operator
from dataclasses import replace

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import op_types

from graphfix._pipeline import make_pipeline
from graphfix._tracing.function import adopt
from graphfix.passes.shims import SHIMS

ROWS = 40_000
IDS, VALUES = np.int32([1, 3, 1]), np.float32([[1, 2], [3, 4], [5, 6]])
DENSE = np.float32([[0, 0], [6, 8], [0, 0], [3, 4]])
densify = tf.convert_to_tensor


def slices(rows=4):
    return tf.IndexedSlices(tf.identity(VALUES), tf.identity(IDS), tf.constant([rows, 2]))


def means_its_sum(use, **options):
    def case(trace, strategy):
        got = trace(lambda: densify(use(slices())), **options)()
        np.testing.assert_allclose(got, use(tf.constant(DENSE)), rtol=1e-6)

    return case


def halved_if_large(g):
    if tf.norm(g) > 1:
        g = densify(g) / 2
    return g


def trains_as_dense(make, mirrored=False):
    def case(trace, strategy):
        def train(decorate, prepare):
            scope = strategy if mirrored else tf.distribute.get_strategy()
            with scope.scope():
                table, optimizer = tf.Variable(tf.zeros([4, 2])), make()
                optimizer.build([table])

            def apply(shift):
                gradient = tf.IndexedSlices(tf.identity(VALUES), IDS - shift, tf.constant([4, 2]))
                optimizer.apply_gradients([(prepare(gradient), table)])

            step = decorate(lambda shift: scope.run(apply, [shift]))
            step(tf.constant(0)), step(tf.constant(1))
            return table.numpy()

        np.testing.assert_allclose(train(trace, lambda g: g), train(lambda step: step, densify), rtol=1e-5)

    return case


class Squares(keras.optimizers.SGD):
    def _backend_update_step(self, grads, variables, learning_rate):
        super()._backend_update_step(list(map(keras.ops.square, grads)), variables, learning_rate)


def traced_update(make, mirrored, trace, strategy):
    scope = strategy if mirrored else tf.distribute.get_strategy()
    with scope.scope():
        table = tf.Variable(tf.zeros([ROWS, 2]), aggregation=tf.VariableAggregation.SUM)
        update = make(table)
    return trace(lambda: scope.run(lambda: update(slices(ROWS)))).get_concrete_function()


def shares_its_powers(trace, strategy):
    pairs, optimizer = [(tf.ones([2]), tf.Variable([1.0, 2.0])) for _ in range(3)], tf_keras.optimizers.Adam()
    step = trace(lambda: optimizer.apply_gradients([(gradient + 0, variable) for gradient, variable in pairs]))
    assert op_types(step.get_concrete_function()).count("Pow") == 2


def gradient_of_a_lookup(table):
    def update(_):
        whole = table.value()
        return tf.gradients(tf.gather(whole, IDS), whole)[0].values

    return update


def gradient_of_a_variables_lookup(table):
    weights = keras.Variable(table.numpy())

    def update(_):
        with tf.GradientTape() as tape:
            rows = keras.ops.take(weights, tf.identity(IDS), 0)
        return tape.gradient(rows, weights.value).values

    return update


def applied_by(make_optimizer, prepare=lambda g: g):
    def make(table):
        optimizer = make_optimizer()
        optimizer.build([table])
        return lambda gradient: optimizer.apply_gradients([(prepare(gradient), table)])

    return make


def has(op, make, present=True, mirrored=True):
    def case(trace, strategy):
        assert (op in op_types(traced_update(make, mirrored, trace, strategy))) == present

    return case


def clipping():
    return keras.optimizers.SGD(global_clipnorm=1.0)


def scaling():
    return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())


def checks_only_its_rows(trace, strategy):
    optimizer = scaling()
    graph = trace(lambda: optimizer.check_finite([slices(ROWS)])).get_concrete_function().graph
    assert not [x for op in graph.get_operations() for x in op.outputs if x.shape.rank and x.shape[0] == ROWS]


BINARY = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge")
CASES = {
    **{f"__{name}__": means_its_sum(lambda g, name=name: getattr(operator, name)(g, 3.0)) for name in BINARY},
    **{f"__r{name}__": means_its_sum(lambda g, name=name: getattr(operator, name)(3.0, g)) for name in BINARY},
    "__matmul__": means_its_sum(lambda g: g @ [[1.0], [2.0]]),
    "__rmatmul__": means_its_sum(lambda g: [[1.0, 2.0, 3.0, 4.0]] @ g),
    "__abs__": means_its_sum(lambda g: abs(-g)),
    "__getitem__": means_its_sum(lambda g: g[1:, None, -1]),
    "__getattr__": means_its_sum(lambda g: g.get_shape().as_list()),
    "clip_by_norm": means_its_sum(lambda g: tf.clip_by_norm(g, 1.0)),
    "clip_by_value": means_its_sum(lambda g: tf.clip_by_value(g, -5.0, 5.0)),
    "global_norm": means_its_sum(lambda g: tf.linalg.global_norm([g])),
    "_build_cond": means_its_sum(lambda g: tf.cond(tf.norm(g) > 1, lambda: densify(g) / 2, lambda: g)),
    "_verify_tf_cond_vars": means_its_sum(halved_if_large, autograph=True),
    "BaseOptimizer.apply": trains_as_dense(Squares),
    "BaseOptimizer._clip_gradients": has("UnsortedSegmentMin", applied_by(clipping)),
    "TFOptimizer._distributed_tf_update_step": trains_as_dense(keras.optimizers.Adagrad, mirrored=True),
    # The sparse branches of tf-keras are right, but only the dense ones give the passes an update that they can group.
    "_BaseOptimizer.apply_gradients": has("Unique", applied_by(tf_keras.optimizers.SGD), present=False, mirrored=False),
    # Made dense before the check, a gradient needs only the one merge that the passes add later.
    "LossScaleOptimizer.apply": has("Unique", applied_by(scaling), present=False, mirrored=False),
    "Optimizer._distributed_apply_gradients_fn": shares_its_powers,
    "_GatherV2Grad": has("StridedSlice", gradient_of_a_lookup, present=False, mirrored=False),
    "_GatherGrad": has("StridedSlice", gradient_of_a_variables_lookup, present=False, mirrored=False),
    "take": has("StridedSlice", lambda table: lambda _: keras.ops.take(table, tf.identity(IDS), 0), False, False),
    "LossScaleOptimizer.check_finite": checks_only_its_rows,
    "StrategyExtendedV2.reduce_to": has("Unique", lambda table: lambda g: table.assign_sub(densify(g))),
    "StrategyExtendedV2.batch_reduce_to": has("Unique", applied_by(keras.optimizers.SGD, densify)),
}


def tracing_with(shims):
    def trace(fn, autograph=False):
        return adopt(tf.function(fn, autograph=autograph), replace(make_pipeline(), rules=(), shims=shims))

    return trace


def name_of(shim):
    return shim.name.removeprefix("IndexedSlices.")


@pytest.mark.parametrize(
    "shim", [x for x in SHIMS if x.rule and "sparse.shims" in getattr(x.replacement, "__module__", "")], ids=name_of
)
def test_the_shim_is_needed(shim, strategy):
    CASES[name_of(shim)](tracing_with(SHIMS), strategy)
    with pytest.raises((AssertionError, AttributeError, TypeError, ValueError)):
        CASES[name_of(shim)](tracing_with([other for other in SHIMS if other is not shim]), strategy)
