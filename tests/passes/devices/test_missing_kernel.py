import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import line_of, op_types, remarks, with_rules

import graphfix
from graphfix._ir.ops import op_def
from graphfix.passes import RULES
from graphfix.passes.devices.missing_kernel import missing_kernel

OPS = sorted(name for name in dir(tf.raw_ops) if name.startswith("ResourceSparseApply"))
SCALARS = {
    "lr": 0.3, "alpha": 0.3, "rho": 0.8, "momentum": 0.7, "epsilon": 0.01,
    "l1": 0.4, "l2": 0.2, "l2_shrinkage": 0.1, "lr_power": -0.6,
}  # fmt: skip
BATCHES = [[4, 1, 4, 0, 4, 1], [2, 2, 2, 2, 2, 2], [6, 5, 3, 2, 1, 0]]
VARIANTS = [
    ("ResourceSparseApplyAdagradDA", {"l1": 0.0}),
    ("ResourceSparseApplyProximalAdagrad", {"l1": 0.0}),
    ("ResourceSparseApplyFtrl", {"lr_power": -0.5, "l1": 5.0}),
    ("ResourceSparseApplyAdagrad", {"update_slots": False}),
    ("ResourceSparseApplyFtrlV2", {"multiply_linear_by_lr": True}),
    ("ResourceSparseApplyKerasMomentum", {"use_nesterov": True}),
    ("ResourceSparseApplyMomentum", {"use_nesterov": True}),
]


def raw_step(op, shape=(8, 3), dtype=tf.float32, **overrides):
    """A function that runs one op, and its variables, which always start from the same values."""
    rng, tables, arguments = np.random.default_rng(0), [], {}
    for argument in op_def(op).input_arg:
        if argument.type == tf.resource:
            low = 0.0 if argument.name == "mg" else 1.0
            tables.append(tf.Variable(tf.cast(rng.uniform(low, low + 0.5, shape), dtype)))
            arguments[argument.name] = tables[-1].handle
    scalars = {a.name: SCALARS[a.name] for a in op_def(op).input_arg if a.name in SCALARS}

    def step(ids, grad):
        known = scalars | overrides
        known |= {name: tf.cast(known[name], dtype) for name in scalars}
        if op.endswith("DA"):
            known["global_step"] = tf.constant(3, tf.int64)
        getattr(tf.raw_ops, op)(indices=ids, grad=grad, **arguments, **known)

    return step, tables


def train(decorate, op, batches=BATCHES, shape=(8, 3), dtype=tf.float32, id_dtype=tf.int32, **overrides):
    step, tables = raw_step(op, shape, dtype, **overrides)
    step, rng = decorate(step), np.random.default_rng(1)
    for ids in batches:
        step(tf.constant(ids, id_dtype), tf.cast(rng.standard_normal((len(ids), *shape[1:])), dtype))
    return step, np.stack([table.numpy() for table in tables])


def eagerly(step):
    return step


def compiled(step):
    return graphfix.optimize(step, jit_compile=True)


def assert_equals_the_cpu_kernel(decorate, op, **options):
    step, got = train(decorate, op, **options)
    assert remarks(step, "missing-kernel", "repaired")
    np.testing.assert_allclose(got, train(eagerly, op, **options)[1], rtol=1e-5, atol=1e-6)
    return step


def test_the_original_does_not_compile():
    with pytest.raises(tf.errors.InvalidArgumentError, match="No registered 'ResourceSparseApplyMomentum' OpKernel"):
        train(tf.function(jit_compile=True), "ResourceSparseApplyMomentum")


@pytest.mark.parametrize(("op", "flags"), [(op, {}) for op in OPS] + VARIANTS)
def test_under_xla_each_op_equals_its_cpu_kernel_on_repeated_ids(op, flags):
    assert len(OPS) == 12
    assert_equals_the_cpu_kernel(compiled, op, **flags)


@pytest.mark.parametrize("op", OPS)
def test_for_a_gpu_only_the_ops_without_a_kernel_are_lowered(op):
    decorate = with_rules(missing_kernel, target="gpu")
    if op.partition("Apply")[2] in ("Momentum", "RMSProp", "CenteredRMSProp", "AdagradDA", "ProximalGradientDescent"):
        assert_equals_the_cpu_kernel(decorate, op, dtype=tf.float64, id_dtype=tf.int64)
    else:
        assert not remarks(train(decorate, op)[0])


@pytest.mark.parametrize("shape", [(8,), (8, 2, 3)])
def test_tables_of_other_ranks(shape):
    assert_equals_the_cpu_kernel(compiled, "ResourceSparseApplyFtrl", shape=shape, id_dtype=tf.int64)


def test_batches_of_unknown_size_and_empty_ones(jit_compile):
    signature = [tf.TensorSpec([None], tf.int32), tf.TensorSpec(None)]
    decorate = with_rules(missing_kernel, target="gpu", jit_compile=jit_compile, input_signature=signature)
    assert_equals_the_cpu_kernel(decorate, "ResourceSparseApplyMomentum", batches=[[1, 1, 2], [], [1]])


def test_under_xla_an_id_out_of_range_changes_no_row():
    _, got = train(compiled, "ResourceSparseApplyMomentum", [[3, 8, -1, 100]])
    _, want = train(eagerly, "ResourceSparseApplyMomentum", [[3]])
    np.testing.assert_allclose(got, want, rtol=1e-6)


def test_a_dtype_that_the_cpu_kernel_lacks():
    op = "ResourceSparseApplyRMSProp"
    with pytest.raises(tf.errors.OpError, match="OpKernel"):
        train(tf.function, op, dtype=tf.bfloat16)
    _, got = train(graphfix.optimize, op, dtype=tf.bfloat16)
    np.testing.assert_allclose(got.astype(np.float32), train(eagerly, op)[1], atol=0.05)  # 8 bits, nine updates


def test_an_op_with_a_kernel_is_left_alone():
    step, _ = train(graphfix.optimize, "ResourceSparseApplyAdagradV2")
    assert not remarks(step)


def test_a_dtype_that_the_replacement_lacks_too_is_declined():
    step, got = train(with_rules(missing_kernel, target="gpu"), "ResourceSparseApplyMomentum", dtype=tf.complex64)
    assert "ResourceScatterUpdate" in remarks(step, outcome="declined")[0].message
    np.testing.assert_array_equal(got, train(eagerly, "ResourceSparseApplyMomentum", dtype=tf.complex64)[1])


def test_a_locked_update_on_a_parameter_server_is_declined(monkeypatch):
    monkeypatch.setitem(missing_kernel.apply.__globals__, "is_remote", lambda *_: True)
    step, _ = train(with_rules(missing_kernel, target="gpu"), "ResourceSparseApplyMomentum", use_locking=True)
    assert "lock" in remarks(step, outcome="declined")[0].message


def test_a_step_called_from_a_compiled_function():
    steps = []

    def decorate(step):
        steps.append(graphfix.optimize(step))
        return tf.function(lambda ids, grad: steps[0](ids, grad), jit_compile=True)

    _, got = train(decorate, "ResourceSparseApplyMomentum")
    np.testing.assert_allclose(got, train(eagerly, "ResourceSparseApplyMomentum")[1], rtol=1e-5, atol=1e-6)
    assert remarks(steps[0], "missing-kernel", "repaired")


def test_reads_and_writes_keep_their_order(jit_compile):
    table, total = tf.Variable([1.0, 2.0]), tf.Variable([0.0, 0.0])

    @with_rules(missing_kernel, target="gpu", jit_compile=jit_compile)
    def step(ids):
        table.assign_add([10.0, 10.0])
        before = table.read_value()
        for _ in range(2):
            tf.raw_ops.ResourceSparseApplyMomentum(
                var=table.handle, accum=total.handle, lr=1.0, grad=[1.0], indices=ids, momentum=0.5
            )
        return before, table.read_value()

    np.testing.assert_array_equal(step(tf.constant([1])), [[11.0, 12.0], [11.0, 9.5]])
    assert remarks(step, "missing-kernel", "repaired")


def optimizer_step(optimizer):
    table = tf.Variable(np.linspace(-1, 1, 24, dtype=np.float32).reshape(8, 3))

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(tf.gather(table, ids)))
        optimizer.apply_gradients([(tape.gradient(loss, table), table)])

    return step, table


@pytest.mark.parametrize(
    "make",
    [
        lambda: tf_keras.optimizers.legacy.SGD(0.1, momentum=0.9),
        lambda: tf_keras.optimizers.legacy.Ftrl(0.1),
        lambda: tf.compat.v1.train.RMSPropOptimizer(0.1),
    ],
)
def test_old_optimizers_compile_to_one_program_with_static_shapes(make):
    (step, table), (plain, reference) = optimizer_step(make()), optimizer_step(make())
    step, programs = compiled(step), set()
    for ids in map(tf.constant, BATCHES):
        step(ids), plain(ids)
        programs.add(step.experimental_get_compiler_ir(ids)("hlo"))
    np.testing.assert_allclose(table.numpy(), reference.numpy(), rtol=1e-5, atol=1e-6)
    assert len(programs) == 1
    assert "<=" not in programs.pop()  # how HLO writes a dynamic size
    assert not {"Unique", "While", "StatelessWhile"} & set(op_types(step.get_concrete_function(ids)))
    assert remarks(step, "missing-kernel")[0].line == line_of(optimizer_step, "apply_gradients")


def test_old_optimizers_keep_their_unique_outside_xla():
    make = tf.compat.v1.train.MomentumOptimizer
    (step, table), (plain, reference) = optimizer_step(make(0.1, 0.9)), optimizer_step(make(0.1, 0.9))
    step = with_rules(missing_kernel, target="gpu")(step)
    for ids in map(tf.constant, BATCHES):
        step(ids), plain(ids)
    np.testing.assert_allclose(table.numpy(), reference.numpy(), rtol=1e-5, atol=1e-6)
    assert not {"TopKV2", "ResourceSparseApplyMomentum"} & set(op_types(step.get_concrete_function(ids)))


def test_legacy_adagrad_in_a_compiled_inner_function_gives_dense_adagrad():
    inner, table = optimizer_step(tf_keras.optimizers.legacy.Adagrad(0.1))
    inner, want, squares = tf.function(inner, jit_compile=True), table.numpy().astype(np.float64), 0.1
    step = graphfix.optimize(lambda ids: inner(ids))
    for ids in BATCHES:
        step(tf.constant(ids))
        gradient = np.bincount(ids, minlength=8)[:, None] * np.cos(want)
        squares = squares + gradient**2
        want = want - 0.1 * gradient / (np.sqrt(squares) + 1e-7)
    np.testing.assert_allclose(table.numpy(), want, rtol=1e-5, atol=1e-6)


def test_a_second_run_changes_nothing():
    step, _ = train(compiled, "ResourceSparseApplyMomentum")
    again = graphfix.rewrite_concrete_function(step.get_concrete_function(tf.zeros([6], tf.int32), tf.zeros([6, 3])))
    assert not remarks(again)


@pytest.mark.parametrize("choose", [lambda ids: tf.unique(ids).y, lambda ids: ids[ids > 1]], ids=["unique", "masked"])
def test_ids_whose_number_xla_knows_only_at_run_time(choose):
    def run(decorate):
        update, tables = raw_step("ResourceSparseApplyMomentum")

        @decorate
        def step(ids):
            chosen = choose(ids)
            update(chosen, tf.cast(chosen, tf.float32)[:, None] + [1.0, 2.0, 3.0])

        for ids in BATCHES:
            step(tf.constant(ids))
        return np.stack(tables)

    np.testing.assert_allclose(run(compiled), run(eagerly), rtol=1e-5, atol=1e-6)


def test_a_rewritten_step_may_use_gather_nd_on_a_variable():
    update, tables = raw_step("ResourceSparseApplyMomentum")

    @with_rules(missing_kernel, target="gpu")
    def step(ids):
        update(ids, tf.ones([1, 3]))
        return tf.gather_nd(tables[0], ids[:, None])

    np.testing.assert_array_equal(step(tf.constant([2])), tables[0][2:3])
    assert remarks(step, "missing-kernel", "repaired")


@pytest.mark.parametrize("indices", [[[2], [0], [2]], [[[3, 1]], [[0, 2]]], [1, 2, 0], np.zeros((0, 2), np.int64)])
def test_gather_nd_on_a_variable_compiles(indices):
    values, indices = np.arange(24.0).reshape(4, 3, 2), np.asarray(indices)
    table = tf.Variable(values)

    def step(indices):
        table.assign_add(tf.ones_like(table))
        return tf.gather_nd(table, indices)

    with pytest.raises(tf.errors.InvalidArgumentError, match="ResourceGatherNd"):
        tf.function(step, jit_compile=True)(indices)
    np.testing.assert_array_equal(compiled(step)(indices), values[tuple(np.moveaxis(indices, -1, 0))] + 1)


def test_bfloat16_is_widened_for_a_gpu_once_the_gradient_is_safe():
    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(tf.where(x > 0, x * tf.math.log(x), 0))
        return tape.gradient(loss, x)

    for_gpu, for_cpu = with_rules(*RULES, target="gpu")(step), graphfix.optimize(step)
    for rewritten in (for_gpu, for_cpu):
        got = rewritten(tf.constant([0, 0.5, 2], tf.bfloat16)).numpy().astype(np.float32)
        np.testing.assert_allclose(got, [0, 1 + np.log(0.5), 1 + np.log(2)], rtol=2**-7)
    assert remarks(for_gpu, "missing-bfloat16-kernel", "repaired") and not remarks(for_gpu, "host-trip")
    assert not remarks(for_cpu, "missing-bfloat16-kernel")
