"""Every op that a rule or a shim writes has a GPU kernel and an XLA kernel. The steps here are traced, never run."""

import dataclasses
import functools
import itertools
from pathlib import Path

import keras
import pytest
import tensorflow as tf

import graphfix
from graphfix._analysis.base import Facts
from graphfix._analysis.kernels import Target, has_kernel, type_names
from graphfix._engine import driver
from graphfix._engine.rules import Promise, Repaired, Stage
from graphfix._ir.graph import ARG
from graphfix._ir.ops import op_def
from graphfix._pipeline import make_pipeline
from graphfix._tracing.function import adopt
from graphfix.passes import RULES

OWN_CODE = tuple(str(Path(module.__file__).resolve().parent) for module in (graphfix, graphfix.passes))
TARGETS = ["gpu", "xla"]
DTYPES = [tf.float16, tf.bfloat16, tf.float32, tf.float64]


def norm(x):
    return tf.sqrt(tf.reduce_sum(x * x, 1, keepdims=True))


def conditionals(x, y):
    return [
        tf.cond(x > 0, lambda: tf.sqrt(x), lambda: x * y),
        tf.switch_case(tf.cast(y, tf.int32), [lambda: x, lambda: 1 / x, lambda: y]),
    ]


def python_if(x):
    if x > 0:  # noqa: SIM108
        y = tf.math.log(x)
    else:
        y = 0
    return y


def formulas(x, y):
    squares = tf.reduce_sum(x * x, 1, keepdims=True)
    return [
        *conditionals(x, y),
        tf.cond(y[:, :1] > 0, lambda: tf.gather(x, tf.cast(y[:, 0], tf.int64)), lambda: x),
        python_if(x),
        norm(x - y),
        tf.sqrt(tf.reduce_sum(y * tf.square(x), 1)),
        tf.reduce_sum(tf.abs(x) ** 3, 1) ** (1 / 3),
        x / norm(x),
        norm(tf.matmul(tf.math.l2_normalize(x, 1), y)),
        x * tf.math.rsqrt(squares),
        tf.sqrt(squares - 2 * tf.matmul(x, x, transpose_b=True) + tf.transpose(squares)),
        tf.atan2(x, y),
        tf.math.log(tf.nn.softmax(x)),
        tf.math.log(tf.function(tf.sigmoid)(x)),
        tf.math.log(1 + tf.exp(x)),
        y * tf.math.log(y + x),
        x * tf.math.log(x),
        tf.sqrt(y * x),
        tf.where(y > 0, tf.exp(x) / x, y),
        tf.where(y > 0, tf.matmul(tf.math.log(x), y), y),
    ]


def taped_inside(dtype, formulas=formulas):
    def step(x, y):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.add_n([tf.reduce_sum(value) for value in formulas(x, y)])
        return loss, tape.gradient(loss, x)

    return step, [tf.TensorSpec([4, 4], dtype)] * 2, {}


def taped_outside(dtype):
    return formulas, [tf.TensorSpec([4, 4], dtype)] * 2, {}


def restated(dtype):
    def formulas(x, y):
        values = [tf.exp(x) / (1 + tf.exp(x)), tf.sin(x) / x]
        if dtype in (tf.float32, tf.float64):  # the only real types that eigh takes
            scales, axes = tf.linalg.eigh(tf.matmul(y, x) + tf.transpose(tf.matmul(y, x)))
            values.append(tf.matmul(axes * tf.tanh(scales), axes, transpose_b=True))
        return values

    return taped_inside(dtype, formulas)


def reported_forms(dtype):
    def formulas(x, y):
        logits = tf.where(x > 0, x, tf.constant(-float("inf"), dtype))
        values = [tf.nn.softmax_cross_entropy_with_logits(tf.cast(x > 0, dtype), logits)]
        values += [tf.reduce_logsumexp(tf.reduce_logsumexp(logits, 1)), tf.reduce_mean(tf.nn.relu(x) ** 3.0) ** (1 / 3)]
        values += [x * tf.math.rsqrt(tf.reduce_mean(tf.square(x)) + 1e-3)]
        return values

    return taped_inside(dtype, formulas)


def determinant(dtype):
    return lambda x: tf.math.log(tf.linalg.det(x)), [tf.TensorSpec([3, 3])], {}


def per_example(dtype):
    table = tf.Variable(tf.zeros([10_000, 8], dtype))

    def gradient(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.tanh(tf.gather(table, ids)))
        return tf.convert_to_tensor(tape.gradient(loss, table))

    def step(ids):
        table.assign_sub(tf.reduce_mean(tf.tanh(tf.vectorized_map(gradient, ids)), 0))

    return step, [tf.TensorSpec([4, 2], tf.int64)], {}


def averaged_now_and_then(dtype):
    table, slow, speed = (tf.Variable(tf.zeros([10_000, 8], dtype)) for _ in range(3))

    def step(ids, is_due):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.tanh(tf.gather(table, ids)))
        table.assign_sub(0.01 * speed.assign(0.9 * speed + tape.gradient(loss, table)))
        tf.cond(is_due, lambda: (table.assign(slow.assign_add(0.5 * (table - slow))), None)[1], lambda: None)

    return step, [tf.TensorSpec([4], tf.int64), tf.TensorSpec([], tf.bool)], {}


def trained_quotient(dtype):
    v = tf.Variable(tf.zeros([4], dtype))

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.tanh(x := tf.identity(v)) / x)
        v.assign_sub(tape.gradient(loss, v))

    return step, [], {}


def traced_without_shims(dtype):
    step, specs, options = taped_inside(dtype, conditionals)
    concrete = tf.function(step).get_concrete_function(*specs)
    return lambda x, y: concrete(x, y), specs, options


def switch_and_merge(dtype):
    def step(x):
        unknown = tf.compat.v1.placeholder_with_default(x, None)  # Switch refuses a predicate known to be wide
        switched = tf.raw_ops.Switch(data=unknown, pred=unknown > 0)
        return tf.raw_ops.Merge(inputs=[-switched.output_false, tf.sqrt(switched.output_true)]).output

    return step, [tf.TensorSpec(None, dtype)], {}


def training(make_optimizer, dtype, ids=tf.int64, transform=lambda g: g, lookup=tf.gather, **options):
    table, optimizer = tf.Variable(tf.zeros([10_000, 8], dtype)), make_optimizer()
    if hasattr(optimizer, "build"):
        optimizer.build([table])

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.tanh(lookup(table, ids)))
        optimizer.apply_gradients([(transform(tape.gradient(loss, table)), table)])
        return loss

    return step, [tf.TensorSpec([16], ids)], options


def read_after_a_branch(dtype):
    table = tf.Variable(tf.zeros([8, 2], dtype))

    def step(ids):
        if tf.function(lambda: tf.size(tf.gather(table, ids)) + tf.cast(ids[0], tf.int32))() > 0:
            table.assign(table * 2)
        return tf.gather(table, ids)

    return step, [tf.TensorSpec([4], tf.int64)], {}


def raw_sparse_apply(dtype):
    table, slot = (tf.Variable(tf.zeros([8, 2], dtype)) for _ in range(2))

    def step(ids, grad, rate):
        tf.raw_ops.ResourceSparseApplyMomentum(
            var=table.handle, accum=slot.handle, lr=rate, grad=grad, indices=ids, momentum=rate
        )

    return step, [tf.TensorSpec([4], tf.int32), tf.TensorSpec([4, 2], dtype), tf.TensorSpec([], dtype)], {}


def read_then_gather(table, ids):
    return tf.gather(table.read_value(), ids)


def by_coordinates(table, ids):
    return tf.gather_nd(table.read_value(), ids[:, None]) + tf.gather_nd(table, ids[:, None])


def in_a_loop(table, ids):
    total = tf.zeros([8], table.dtype)
    for index in tf.range(16):
        total += tf.reduce_sum(tf.gather(table, ids[index : index + 1]), 0)
    return total


def in_a_call(table, ids):
    return tf.function(tf.gather)(table, ids)


def in_bags(table, ids):
    bags = tf.raw_ops.SparseSegmentSum
    return bags(data=table, indices=ids, segment_ids=tf.range(16, dtype=tf.int64) // 4, sparse_gradient=True)


def moved_and_padded(table, ids):
    move = tf.math.unsorted_segment_sum(tf.ones([16, 8], table.dtype), ids, 10_000)
    table.assign_add(move)
    rows = tf.gather(tf.pad(table, [[1, 0], [0, 0]]), ids)
    table.assign_sub(move)
    return rows + 0 * tf.reduce_sum(tf.square(table))


def checked_and_flattened(slices):
    gradient = tf.tensor_scatter_nd_add(tf.zeros([10_000, 8], slices.dtype), slices.indices[:, None], slices.values)
    return tf.debugging.check_numerics(gradient, "") / tf.reduce_max(tf.reshape(gradient, [-1]))


def stacked_and_reshaped(slices):
    gradient = tf.reduce_mean(tf.stack([tf.convert_to_tensor(slices), tf.tanh(slices)]), 0)
    gradient = tf.reshape(tf.clip_by_norm(tf.reshape(gradient, [-1]), 1.0), gradient.shape)
    return gradient / tf.tensordot(gradient, gradient, 2)


def squared_per_token(gradient):
    return tf.IndexedSlices(tf.square(gradient.values), gradient.indices, gradient.dense_shape)


optimizers = keras.optimizers
STEPS = {
    "taped inside": taped_inside,
    "taped outside": taped_outside,
    "restated": restated,
    "reported forms": reported_forms,
    "determinant": determinant,
    "per example": per_example,
    "averaged now and then": averaged_now_and_then,
    "a trained quotient": trained_quotient,
    "traced without shims": traced_without_shims,
    "switch and merge": switch_and_merge,
    "read after a branch": read_after_a_branch,
    "raw sparse apply": raw_sparse_apply,
    "v1 ftrl": functools.partial(training, lambda: tf.compat.v1.train.FtrlOptimizer(0.1)),
    "sgd": functools.partial(
        training, optimizers.SGD, lookup=read_then_gather, transform=lambda g: tf.clip_by_value(g * 2.0, -1, 1)
    ),
    "adagrad": functools.partial(
        training, lambda: optimizers.Adagrad(global_clipnorm=1.0), lookup=by_coordinates, on_nonfinite="raise"
    ),
    "adam": functools.partial(
        training, lambda: optimizers.AdamW(amsgrad=True, clipnorm=1.0), ids=tf.int32, on_nonfinite="skip"
    ),
    "lookup in a loop": functools.partial(training, optimizers.SGD, lookup=in_a_loop),
    "lookup in a call": functools.partial(training, optimizers.Lion, lookup=in_a_call, transform=tf.convert_to_tensor),
    "checked and flattened": functools.partial(training, optimizers.SGD, transform=checked_and_flattened),
    "stacked and reshaped": functools.partial(training, optimizers.SGD, transform=stacked_and_reshaped),
    "moved and padded": functools.partial(training, optimizers.SGD, lookup=moved_and_padded),
    "one-hot": functools.partial(
        training, optimizers.SGD, lookup=lambda table, ids: tf.one_hot(ids, 10_000, dtype=table.dtype) @ table
    ),
    "bags": functools.partial(training, optimizers.Adagrad, lookup=in_bags),
    "from a file": functools.partial(
        training, optimizers.SGD, transform=squared_per_token, offline=True, merge_rows=True
    ),
    "scaled nadam": functools.partial(training, lambda: optimizers.LossScaleOptimizer(optimizers.Nadam())),
}


def is_emitted(node):
    if node.origin is None:
        return True
    callers = [frame.filename for frame in node.trace or () if "/tensorflow/" not in frame.filename]
    return bool(callers) and str(Path(callers[-1]).resolve()).startswith(OWN_CODE)


def is_message(node):
    """The text of an error is put together on the host, once a step has failed."""
    return any(value.dtype == tf.string for value in node.outputs)


@functools.cache
def rewritten(name, dtype, target):
    """The rules that repaired a step, and the emitted ops that lack a kernel."""
    step, specs, options = STEPS[name](dtype)
    pipeline, fired, lacking, run = make_pipeline(target=target, **options), set(), set(), driver.run

    def watch(rule, node, context):
        outcome = rule.apply(node, context)
        fired.update([rule.apply] if isinstance(outcome, Repaired) else [])
        return outcome

    def run_and_check(module, rules, options):
        remarks, sites = run(module, rules, options), Facts(module).sites
        assert not [remark for remark in remarks if "crashed" in remark.message]
        for graph in module.graphs() if any(rule.stage is Stage.TARGET for rule in rules) else ():
            where = Target.XLA if target == "xla" or sites.under_xla(graph) else Target.GPU
            for node in graph.nodes.values():
                if (
                    op_def(node.op)
                    and node.op != ARG
                    and is_emitted(node)
                    and not is_message(node)
                    and not has_kernel(node, where)
                ):
                    lacking.add(f"{node.op} on {', '.join(type_names(node))} for {where.value}")
        return remarks

    rules = [dataclasses.replace(rule, apply=functools.partial(watch, rule)) for rule in pipeline.rules]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "run", run_and_check)
        function = tf.function(step, jit_compile=target == "xla")
        adopt(function, dataclasses.replace(pipeline, rules=rules)).get_concrete_function(*specs)
    return fired, lacking


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: dtype.name)
@pytest.mark.parametrize("name", STEPS)
def test_every_emitted_op_has_a_kernel(name, dtype, target):
    own = {"SparseSegmentSum", "SparseSegmentSumGradV2"} if (name, target) == ("bags", "xla") else set()
    own |= {"CheckNumerics"} if (name, dtype, target) == ("checked and flattened", tf.bfloat16, "gpu") else set()
    assert {lack.split()[0] for lack in rewritten(name, dtype, target)[1]} == own  # the step's own ops, moved


def test_the_steps_fire_every_rule_that_repairs():
    fired = set().union(*(rewritten(*case)[0] for case in itertools.product(STEPS, [tf.bfloat16, tf.float32], TARGETS)))
    fired |= rewritten("a trained quotient", tf.float64, "cpu")[0]  # some rules act only in one type, or on a CPU
    fired |= rewritten("reported forms", tf.float16, "gpu")[0]
    fired |= rewritten("averaged now and then", tf.float32, "cpu")[0]
    fired |= rewritten("scaled nadam", tf.float32, "cpu")[0]
    repairing = [rule for rule in RULES if rule.promise is not Promise.ONLY_WARNS and rule.ops != frozenset()]
    silent = [rule.name for rule in repairing if rule.apply not in fired]
    assert silent == ["loop-condition"], "add a step for each new rule to STEPS"  # that one only raises an error
