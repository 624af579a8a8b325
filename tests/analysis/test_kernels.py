import pytest
import tensorflow as tf

from graphfix import _tf
from graphfix._analysis import kernels
from graphfix._analysis.base import Facts
from graphfix._analysis.kernels import Target, has_kernel, target_of
from graphfix._engine.options import Options
from graphfix._errors import GraphfixError
from graphfix._ir.live import read_concrete_function


def node_of(op, fn, *args, **options):
    module = read_concrete_function(tf.function(fn, **options).get_concrete_function(*args))
    return next(node for graph in module.graphs() for node in graph.nodes.values() if node.op == op)


def target(node, **options):
    return target_of(node, Facts(node.graph.module), Options(**options))


def gather_from(table):
    return node_of("ResourceGather", lambda: tf.gather(table, [0]))


def tanh_on(device):
    def pinned(x):
        with tf.device(device):
            return tf.tanh(x)

    return node_of("Tanh", pinned, tf.TensorSpec([2]))


@pytest.fixture
def with_a_gpu(monkeypatch):
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: [f"/device:{kind}:0"])


def test_kernels_are_looked_up_by_op_dtype_and_target():
    ids = tf.TensorSpec([2], tf.int64)
    unique = node_of("UniqueV2", lambda x: tf.raw_ops.UniqueV2(x=x, axis=[0]), ids)
    assert [has_kernel(unique, t) for t in Target] == [True, False, True]
    assert has_kernel(gather_from(tf.Variable([1], dtype=tf.int64)), Target.GPU)
    assert not has_kernel(gather_from(tf.Variable([1], dtype=tf.int32)), Target.GPU)


def test_a_default_kernel_serves_a_gpu_and_a_missing_attribute_takes_its_default():
    assert has_kernel(node_of("ReadVariableOp", tf.Variable(1.0).read_value), Target.GPU)
    unique = node_of("Unique", tf.unique, tf.TensorSpec([2], tf.int64))
    del unique.attrs["out_idx"]
    assert has_kernel(unique, Target.GPU)


def test_xla_is_seen_through_calls_and_beats_the_option():
    inner = tf.function(lambda x: tf.cond(x > 0, lambda: tf.tanh(x), lambda: x), jit_compile=True)
    assert target(node_of("Tanh", lambda x: inner(x), tf.TensorSpec([])), target="cpu") is Target.XLA


def test_an_op_goes_to_the_gpu_unless_it_or_its_table_is_on_the_cpu(with_a_gpu):
    with tf.device("CPU:0"):
        table = tf.Variable([1.0])
    assert target(tanh_on(None)) is Target.GPU
    assert target(tanh_on("CPU:0")) is Target.CPU
    assert target(gather_from(table)) is Target.CPU
    assert target(gather_from(table), target="gpu") is Target.GPU  # the step will run on another machine


def test_offline_this_machine_does_not_count(with_a_gpu):
    assert target(tanh_on(None), offline=True) is Target.CPU
    assert target(tanh_on("GPU:0"), offline=True) is Target.GPU
    assert target(tanh_on("GPU:0"), offline=True, target="cpu") is Target.CPU


def test_a_build_without_gpu_kernels_cannot_rewrite_for_a_gpu(monkeypatch):
    monkeypatch.setattr(kernels, "_knows_gpu", lambda: False)
    with pytest.raises(GraphfixError, match="no GPU kernels"):
        target(tanh_on(None), target="gpu")


@pytest.mark.parametrize("mark", ["_tpu_replicate", "_xla_compile_id"])
def test_a_node_in_a_cluster_and_all_that_it_calls_are_compiled(mark):
    inner = tf.function(tf.tanh, autograph=False)
    node = node_of("Tanh", lambda x: inner(x), tf.TensorSpec([2]))
    (call,) = Facts(node.graph.module).sites.of(node.graph)
    assert target(call) is target(node) is Target.CPU
    call.graph.set_attr(call, mark, _tf.AttrValue(s=b"cluster"))
    assert target(call) is target(node) is Target.XLA
    call.graph.set_attr(call, "_xla_outside_compilation", _tf.AttrValue(s=b"0"))
    assert target(call) is target(node) is Target.CPU
