"""A lookup and an update that are traced as one op each give dense training's weights, folded or unfolded."""

from collections import Counter

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import op_types, remarks
from training import native_ops

import graphfix
from graphfix._tracing.on_demand import variants_of

LARGE, SMALL = [(40_000, 4), (30_000, 4), (70_000, 1), (11, 4), (7, 1)], [(13, 4), (11, 4), (7, 1)]


class Tables:
    """Embedding layers under one optimizer."""

    def __init__(self, library, make_optimizer, shapes=LARGE, **layer_options):
        self.library, self.optimizer, rng = library, make_optimizer(library.optimizers), np.random.default_rng(0)
        options = {name: make(library) for name, make in layer_options.items()}
        self.layers = [library.layers.Embedding(*shape, **options) for shape in shapes]
        for layer, shape in zip(self.layers, shapes):
            layer.build((None,))
            layer.set_weights([rng.normal(size=shape).astype(np.float32) / 4])
        self.weights = [layer.embeddings for layer in self.layers]
        self.optimizer.build(self.weights)

    def gradients(self, ids):
        with tf.GradientTape() as tape:
            total = sum(tf.reduce_sum(tf.sin(layer(ids % layer.input_dim)), -1) for layer in self.layers)
            loss = tf.reduce_mean(tf.square(total - 1)) + sum(x for layer in self.layers for x in layer.losses)
        return loss, tape.gradient(loss, self.weights)

    def step(self, ids):
        loss, gradients = self.gradients(ids)
        self.optimizer.apply_gradients(zip(gradients, self.weights))
        return loss

    def dense_step(self, ids):
        loss, gradients = self.gradients(ids)
        self.optimizer.apply_gradients(zip(map(tf.convert_to_tensor, gradients), self.weights))
        return loss

    def state(self):
        return [np.asarray(x.numpy()) for x in (*self.weights, *self.optimizer.variables)]


BATCHES = [tf.constant(ids, tf.int32) for ids in np.random.default_rng(1).zipf(1.3, [8, 24]) % 10**6]


def assert_trains_as_dense(*args, options=None, **layer_options):
    ours, dense = Tables(*args, **layer_options), Tables(*args, **layer_options)
    step, reference = graphfix.optimize(ours.step, **options or {}), tf.function(dense.dense_step)
    np.testing.assert_allclose([step(ids) for ids in BATCHES], [reference(ids) for ids in BATCHES], rtol=2e-5)
    assert_same_state(ours, dense)
    assert not [x for x in graphfix.report(step).remarks if "bug in graphfix" in x.advice]
    return step


def traced_ops(tables, **options):
    """Those that the rules are given."""
    step = graphfix.optimize(tables.step, **options)
    traced = variants_of(step.get_concrete_function(BATCHES[0])).traced
    return Counter(op.type for op in traced.graph.get_operations() if op.type != "Placeholder")


def adam(optimizers):
    return optimizers.Adam(0.01)


OPTIMIZERS = {
    "Adam": adam,
    "amsgrad": lambda x: x.Adam(0.01, amsgrad=True),
    "AdamW": lambda x: x.AdamW(0.01, weight_decay=0.1),
    "Adamax": lambda x: x.Adamax(0.01),
    "Adagrad": lambda x: x.Adagrad(0.1),
    "Adadelta": lambda x: x.Adadelta(1.0),
    "Ftrl": lambda x: x.Ftrl(0.1, l1_regularization_strength=0.01),
    "Lion": lambda x: x.Lion(0.01),
    "centered": lambda x: x.RMSprop(0.001, momentum=0.5, centered=True),
    "nesterov": lambda x: x.SGD(0.01, 0.9, nesterov=True),
    "clipnorm": lambda x: x.Adam(0.01, clipnorm=0.1),
    "global_clipnorm": lambda x: x.Adam(0.01, global_clipnorm=0.1),
    "use_ema": lambda x: x.Adam(0.01, use_ema=True),
    "a schedule": lambda x: x.Adam(x.schedules.ExponentialDecay(0.01, 2, 0.5)),
}
LIBRARIES = pytest.mark.parametrize("library", [keras, tf_keras], ids=["keras", "tf-keras"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_is_native_and_dense(name):
    step = assert_trains_as_dense(keras, OPTIMIZERS[name])
    assert len(remarks(step, "sparse-apply", "repaired")) == len(LARGE)
    assert "GraphfixLookup" in native_ops(step, BATCHES[0])


@LIBRARIES
def test_the_first_table_shares_its_ops_with_the_folded_ones(library):
    step = assert_trains_as_dense(library, adam, LARGE[:3])
    assert native_ops(step, BATCHES[0]) == ["GraphfixLookup", "GraphfixUpdate"]


@pytest.mark.parametrize(
    "options",
    [
        {"embeddings_regularizer": lambda library: library.regularizers.L2(1e-4)},
        {"embeddings_constraint": lambda library: library.constraints.MaxNorm(0.5, axis=1)},
        {"embeddings_constraint": lambda library: library.constraints.UnitNorm(axis=0)},
    ],
    ids=["a penalty", "a constraint on rows", "a constraint on columns"],
)
def test_what_surrounds_the_update_keeps_its_order(options):
    assert_trains_as_dense(keras, adam, **options)


@LIBRARIES
def test_one_more_table_adds_one_lookup_and_no_update(library):
    few, more = (traced_ops(Tables(library, adam, LARGE[:count])) for count in (2, 3))
    assert not {"Sqrt", "ReadVariableOp", "AssignSubVariableOp"} & set(more - few)
    assert (more - few)["ResourceGather"] == 1
    assert more["StatefulPartitionedCall"] == few["StatefulPartitionedCall"] == 1


def assert_same_state(ours, dense):
    for got, want in zip(ours.state(), dense.state(), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-6)


def test_the_trace_is_right_before_any_rule_has_run():
    ours, dense = (Tables(keras, OPTIMIZERS["AdamW"]) for _ in range(2))
    traced = variants_of(graphfix.optimize(ours.step).get_concrete_function(BATCHES[0])).traced
    for ids in BATCHES[:3]:
        traced(ids), dense.dense_step(ids)
    assert_same_state(ours, dense)


def test_a_table_that_is_listed_twice_is_updated_twice_in_turn():
    def trained(decorate):
        tables = Tables(keras, adam, LARGE[:3])

        def step(ids):
            a, b, c = zip(map(tf.convert_to_tensor, tables.gradients(ids)[1]), tables.weights)
            tables.optimizer.apply_gradients([a, b, c, (b[0] * -3, b[1]), c])

        list(map(decorate(step), BATCHES[:3]))
        return tables

    assert_same_state(trained(graphfix.optimize), trained(tf.function))


class Shrinking(tf_keras.optimizers.Adam):
    def _update_step(self, gradient, variable):
        super()._update_step(gradient, variable)
        variable.assign(variable * 0.5)


@pytest.mark.parametrize(
    "make", [OPTIMIZERS["use_ema"], OPTIMIZERS["AdamW"], lambda _: Shrinking(0.01)], ids=["ema", "decay", "a subclass"]
)
def test_what_tf_keras_does_beside_an_update_keeps_its_order(make):
    assert_trains_as_dense(tf_keras, make, LARGE[:3])


@pytest.mark.parametrize("options", [{"on_nonfinite": "skip"}, {"disable": ["native-kernels"]}, {"jit_compile": True}])
def test_nothing_is_folded_where_the_kernels_will_not_run(options):
    assert not {"StatefulPartitionedCall", "ResourceGather"} & set(traced_ops(Tables(keras, adam), **options))


@pytest.mark.parametrize("name", ["Adam", "AdamW", "use_ema"])
def test_tables_that_stay_dense_get_their_plain_ops_back(name):
    step = assert_trains_as_dense(keras, OPTIMIZERS[name], SMALL)
    ops = op_types(step.get_concrete_function(BATCHES[0]))
    assert ops.count("GatherV2") == len(SMALL) and not {"StatefulPartitionedCall", "ResourceGather"} & set(ops)


def test_a_step_that_is_called_from_another_function_is_unfolded():
    ours, dense = Tables(keras, OPTIMIZERS["Adagrad"]), Tables(keras, OPTIMIZERS["Adagrad"])
    step = graphfix.optimize(ours.step)
    outer = tf.function(lambda ids: step(ids))
    for index, ids in enumerate(BATCHES):
        (outer if index % 2 else step)(ids), dense.dense_step(ids)
    assert_same_state(ours, dense)
    assert op_types(outer.get_concrete_function(ids)).count("ResourceScatterUpdate") >= 2 * 3


def test_a_negative_id_counts_from_the_end():
    def trained(decorate):
        tables = Tables(keras, OPTIMIZERS["nesterov"], LARGE[:2])

        def step(ids):
            with tf.GradientTape() as tape:
                loss = sum(tf.reduce_sum(tf.sin(layer(ids))) for layer in tables.layers)
            gradients = map(tf.convert_to_tensor, tape.gradient(loss, tables.weights))
            tables.optimizer.apply_gradients(zip(gradients, tables.weights))

        decorate(step)(tf.constant([-1, 5, -30_000, 29_999]))
        return np.concatenate([np.ravel(x) for x in tables.state()])

    np.testing.assert_allclose(trained(graphfix.optimize), trained(tf.function), rtol=1e-5, atol=1e-7)


def test_verify_compares_a_folded_step_with_one_that_is_not():
    step = graphfix.optimize(Tables(keras, adam, LARGE[:2]).step)
    report = graphfix.verify(step, BATCHES[0])
    assert not report.remarks and len(report.differences) == 8 and max(report.differences.values()) < 1e-4


def test_an_exported_step_trains_as_dense(tmp_path):
    ours, dense = (Tables(keras, OPTIMIZERS["Adagrad"], LARGE[:2]) for _ in range(2))
    module = tf.Module()
    module.tables = [x.value for x in (*ours.weights, *ours.optimizer.variables)]
    module.step = graphfix.optimize(ours.step, input_signature=[tf.TensorSpec([None], tf.int32)])
    module.step(BATCHES[0])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    loaded.step(BATCHES[1]), dense.dense_step(BATCHES[0]), dense.dense_step(BATCHES[1])
    for got, want in zip(loaded.tables, dense.state(), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=2e-6)
    assert b"Graphfix" not in (tmp_path / "saved_model.pb").read_bytes()
