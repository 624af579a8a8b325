import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import line_of, remarks
from tensorflow.python.eager import context
from training import (
    ROWS,
    WIDTH,
    Trainer,
    adam,
    assert_equal_to_dense,
    assert_same_state,
    assert_trains_as_dense,
    batches,
    function_that_runs,
    graph_that_runs,
    lookup_loss,
    pair,
)

import graphfix

SETTINGS = {
    "sgd": ("SGD", {}),
    "momentum": ("SGD", {"momentum": 0.9}),
    "nesterov": ("SGD", {"momentum": 0.9, "nesterov": True}),
    "adagrad": ("Adagrad", {}),
    "rmsprop": ("RMSprop", {}),
    "rmsprop centered with momentum": ("RMSprop", {"centered": True, "momentum": 0.8}),
    "adadelta": ("Adadelta", {"learning_rate": 10.0}),
    "adam": ("Adam", {}),
    "amsgrad": ("Adam", {"amsgrad": True, "beta_2": 0.95}),
    "adam with close betas": ("Adam", {"beta_1": 0.97, "beta_2": 0.98, "epsilon": 1e-3}),
    "adam without momentum": ("Adam", {"beta_1": 0.0}),
    "adamw": ("AdamW", {"weight_decay": 0.1}),
    "adamax": ("Adamax", {}),
    "nadam": ("Nadam", {}),
    "adagrad with decay": ("Adagrad", {"weight_decay": 0.1}),
    "momentum with decay": ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
    "clipnorm": ("Adam", {"clipnorm": 1.0}),
    "clipvalue": ("Adam", {"clipvalue": 0.5}),
    "global_clipnorm": ("Adam", {"global_clipnorm": 1.0}),
    "moving average": ("Adam", {"use_ema": True}),
}


def maker(library, name):
    kind, options = SETTINGS[name]
    return lambda: getattr(library.optimizers, kind)(**{"learning_rate": 0.01, **options})


def test_stock_adam_is_wrong_on_repeated_ids():
    stock, dense = Trainer(tf.function, adam), Trainer(tf.function, adam, densify=True)
    stock.run(batches(5)), dense.run(batches(5))
    with pytest.raises(AssertionError):
        assert_same_state(stock, dense)


# One for each of its optimizer classes. They share the code for decay, clipping and averaging.
TF_KERAS = ["momentum with decay", "adagrad", "rmsprop centered with momentum", "adadelta", "amsgrad", "adamax"]
TF_KERAS += ["nadam", "clipnorm", "global_clipnorm", "moving average"]
COVERED_ELSEWHERE = {"adam", "adamw", "nadam", "amsgrad", "momentum"}  # by the runs past a flush


@pytest.mark.parametrize(
    ("library", "name"),
    [
        *(pytest.param(keras, x, id=f"keras-{x}") for x in SETTINGS if x not in COVERED_ELSEWHERE),
        *(pytest.param(tf_keras, x, id=f"tf-keras-{x}") for x in TF_KERAS),
    ],
)
def test_optimizers_equal_dense(library, name):
    assert_trains_as_dense(maker(library, name))


@pytest.mark.parametrize("name", ["adagrad", "momentum", "clipnorm"])
def test_compiled_steps_equal_dense_past_a_flush(name):
    assert_trains_as_dense(maker(keras, name), batches(270), options={"jit_compile": True})


@pytest.mark.parametrize("name", ["adamw", "nadam", "amsgrad"])
def test_long_runs_cross_several_flushes(name):
    assert_trains_as_dense(maker(keras, name), batches(600))


def test_xla_updates_the_table_in_place():
    trainer = Trainer(graphfix.optimize(jit_compile=True), maker(keras, "clipnorm"))
    concrete = trainer.step.get_concrete_function(*batches(1)[0])
    bare = function_that_runs(trainer.step, *batches(1)[0])
    arguments = [*batches(1)[0], *concrete.captured_inputs, *bare.state]
    program = context.context().get_compiler_ir("/device:CPU:0", None, bare.name, arguments, [], "optimized_hlo")
    lines = [line for line in str(program).replace("\\n", "\n").splitlines() if f"[{ROWS}" in line]
    assert any("scatter" in line for line in lines) and not any(" copy(" in line for line in lines)


def test_float64():
    ours, dense = pair(adam, dtype=np.float64)
    ours.run(batches(60)), dense.run(batches(60))
    assert remarks(ours.step, "sparse-apply", "repaired")
    np.testing.assert_allclose(ours.table.numpy(), dense.table.numpy(), rtol=0, atol=1e-11)


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.optimizers.AdamW(
            keras.optimizers.schedules.CosineDecay(0.0, 20, 0.1, warmup_target=0.1, warmup_steps=9)
        ),
        lambda: keras.optimizers.Adam(keras.optimizers.schedules.PiecewiseConstantDecay([9, 20], [0.1, 0.0, 0.01])),
        lambda: keras.optimizers.Adam(0.01, loss_scale_factor=8.0),
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01, clipnorm=1.0), 4.0, 7),
    ],
    ids=["cosine", "piecewise", "fixed loss scale", "dynamic loss scale"],
)
def test_schedules_and_loss_scaling(make):
    assert_trains_as_dense(make)


def test_a_skipped_loss_scale_step_is_no_idle_step():
    data = batches(12)
    data[5] = data[5][0], data[5][1] * np.inf
    assert_trains_as_dense(lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01), 4.0), data)


def test_rate_changed_between_steps():
    ours, dense = pair(maker(keras, "adamw"))
    for trainer in (ours, dense):
        for index, batch in enumerate(batches(30)):
            trainer.optimizer.learning_rate = 0.1 / (1 + index % 7)
            trainer.step(*batch)
    assert_same_state(ours, dense)


legacy, v1 = tf_keras.optimizers.legacy, tf.compat.v1.train


@pytest.mark.parametrize(
    "make",
    [
        lambda: legacy.Adam(0.01, amsgrad=True, clipnorm=1.0),
        lambda: legacy.RMSprop(0.01, centered=True),
        lambda: v1.AdamOptimizer(0.01),
    ],
    ids=["amsgrad", "rmsprop", "v1 adam"],
)
def test_legacy_optimizers_equal_dense(make):
    assert_trains_as_dense(make)


@pytest.mark.parametrize(
    "make",
    [
        lambda: legacy.SGD(0.01),
        lambda: legacy.SGD(0.01, 0.9, nesterov=True),
        lambda: legacy.Adam(0.01),
        lambda: legacy.Adam(0.01, amsgrad=True),
        lambda: legacy.Adamax(0.01),
        lambda: legacy.Adadelta(10.0),
        lambda: legacy.Adagrad(0.01),
        lambda: legacy.RMSprop(0.01, momentum=0.5, centered=True),
        lambda: v1.MomentumOptimizer(0.01, 0.9),
    ],
)
def test_fused_updates_of_a_gradient_that_the_user_made_dense(make):
    assert_trains_as_dense(make, transform=lambda g: tf.clip_by_norm(tf.convert_to_tensor(g), 5.0))


def test_legacy_nadam_keeps_its_half_lazy_meaning():
    assert_trains_as_dense(lambda: legacy.Nadam(0.01), densify=False)


def test_betas_changed_far_beyond_what_the_history_was_sized_for():
    ours, dense = pair(lambda: legacy.Adam(0.01))
    for trainer in (ours, dense):
        trainer.run(batches(10))
        trainer.optimizer.beta_2 = 0.85
        trainer.run(batches(40, seed=1))
    assert remarks(ours.step, "sparse-apply", "repaired")
    assert_same_state(ours, dense)


class Handwritten:
    """An optimizer with no sparse branch at all."""

    def __init__(self, update, slot_shapes=((ROWS, WIDTH),) * 2):
        self.update, self.steps = update, tf.Variable(0.0)
        self.variables = [tf.Variable(tf.zeros(shape)) for shape in slot_shapes]

    def apply_gradients(self, pairs):
        ((gradient, table),) = pairs
        self.update(gradient, table, *self.variables, self.steps.assign_add(1.0))


def textbook_adam(g, w, m, v, t):
    m.assign(0.9 * m + 0.1 * g)
    v.assign(0.999 * v + 0.001 * g**2)
    w.assign(w - 0.01 * (m / (1 - 0.9**t)) / ((v / (1 - 0.999**t)) ** 0.5 + 1e-8))


def epsilon_inside_the_root(g, w, m, v, t):
    new_m, new_v = m + 0.2 * (g - m), 0.99 * v + 0.01 * g * g
    w.assign_add(-0.01 * (new_m * tf.math.rsqrt(new_v + 1e-6) + 0.1 * w))
    v.assign(new_v)
    m.assign(new_m)


def momentum_on_a_schedule(g, w, m, v, t):
    m.assign(tf.where(t % 10 == 0, 0.0, 1 - 1 / (t + 1)) * m - 0.01 * g)
    w.assign_add(m)


def rowwise_adagrad(g, w, total, t):
    total.assign_add(tf.reduce_mean(tf.square(g), axis=1))
    w.assign_sub(0.1 * g / tf.expand_dims(tf.sqrt(total) + 1e-8, 1))


@pytest.mark.parametrize("update", [textbook_adam, epsilon_inside_the_root, momentum_on_a_schedule])
def test_handwritten_optimizers(update):
    assert_trains_as_dense(lambda: Handwritten(update))


def test_a_slot_with_one_number_for_each_row():
    assert_trains_as_dense(lambda: Handwritten(rowwise_adagrad, [(ROWS,)]))


def tied(table, ids, targets):
    return tf.reduce_mean(tf.square(tf.matmul(tf.gather(table, ids), table, transpose_b=True) - targets))


def regularized(table, ids, targets):
    return lookup_loss(table, ids, targets) + tf.reduce_sum(tf.square(table))


def with_py_func(table, ids, targets):
    return lookup_loss(table, ids, targets + tf.numpy_function(lambda: table.numpy()[0, 0], [], tf.float32))


@pytest.mark.parametrize(
    ("make", "options", "words"),
    [
        (lambda: keras.optimizers.Lion(0.01), {}, "cannot be caught up"),
        (lambda: keras.optimizers.Adafactor(0.01), {}, "dense"),
        (lambda: keras.optimizers.Lamb(0.01), {}, "all of its rows"),
        (lambda: keras.optimizers.Adam(0.01, beta_1=0.95, beta_2=0.9), {}, "die away too slowly"),
        (adam, {"loss": tied}, "tied weights"),
        (adam, {"loss": regularized}, "regularizer"),
        (adam, {"loss": with_py_func}, "py_func"),
        (adam, {"transform": lambda g: g + tf.random.stateless_normal([ROWS, WIDTH], [1, 2])}, "noise"),
        (adam, {"options": {"sparse": "immediate"}}, "immediate"),
    ],
)
def test_what_is_truly_dense_stays_right_and_says_why(make, options, words):
    without_passes = {"disable": ["native-kernels"], **options.get("options", {})}
    ours, dense = pair(make, **options | {"options": without_passes})
    ours.run(batches(8)), dense.run(batches(8))
    assert any(words in remark.message for remark in remarks(ours.step, "sparse-apply", "declined")), graphfix.report(
        ours.step
    )
    assert_same_state(ours, dense)


def test_a_small_table_stays_dense_and_right():
    ours, dense = pair(adam, shape=(50, 4))
    ours.run(batches(8, rows=50)), dense.run(batches(8, rows=50))
    assert "too small" in remarks(ours.step, "sparse-apply", "declined")[0].message
    assert_same_state(ours, dense)


def test_immediate_still_rewrites_what_needs_no_deferring():
    ours = assert_trains_as_dense(maker(keras, "adagrad"), options={"sparse": "immediate"})
    assert not hasattr(ours.table, "_graphfix_plain_class")


@pytest.mark.parametrize(("rows", "jit_compile"), [(20, True), (ROWS, False)])
def test_lazy_leaves_idle_rows_standing(rows, jit_compile):
    trainer = Trainer(graphfix.optimize(sparse="lazy", jit_compile=jit_compile), adam, shape=(rows, WIDTH))
    w = trainer.start.astype(np.float64)
    m, v = np.zeros_like(w), np.zeros_like(w)
    for t, (ids, targets) in enumerate(batches(10, rows=rows), 1):
        trainer.step(ids, targets)
        g, out, i = np.zeros_like(w), np.tanh(w[ids]), np.unique(ids)
        np.add.at(g, ids, 2 * (out - targets.numpy()) * (1 - out**2))
        m[i], v[i] = 0.9 * m[i] + 0.1 * g[i], 0.999 * v[i] + 0.001 * g[i] ** 2
        w[i] -= 0.01 * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m[i] / (np.sqrt(v[i]) + 1e-7)
    assert_equal_to_dense(trainer.table.numpy(), w, trainer.start)


def test_the_log_points_at_the_users_line():
    trainer = Trainer(graphfix.optimize, adam)
    trainer.run(batches(1))
    (remark,) = remarks(trainer.step, "sparse-apply")
    assert (remark.file.endswith("training.py"), remark.line) == (True, line_of(trainer.body, "apply_gradients"))


def test_a_disabled_rule_leaves_the_update_dense():
    trainer = Trainer(graphfix.optimize(disable=["sparse-apply"]), adam)
    assert "AssignSubVariableOp" in [op.type for op in graph_that_runs(trainer.step, *batches(1)[0]).get_operations()]


def test_an_already_traced_function_and_a_second_rewrite():
    ours, dense = Trainer(tf.function, adam, densify=True), Trainer(tf.function, adam, densify=True)
    ours.step = graphfix.rewrite_concrete_function(ours.step.get_concrete_function(*batches(1)[0]))
    ours.run(batches(20)), dense.run(batches(20))
    assert remarks(ours.step, "sparse-apply", "repaired")
    assert_same_state(ours, dense)

    once = Trainer(graphfix.optimize, maker(keras, "adagrad")).step.get_concrete_function(*batches(1)[0])
    assert not remarks(graphfix.rewrite_concrete_function(once))
