import tensorflow as tf
from support import line_of, remarks, with_rules

from graphfix.passes.devices.host_trip import host_trip


def trips(step, *specs, target="gpu", **options):
    step = with_rules(host_trip, target=target, **options)(step)
    step.get_concrete_function(*specs)
    return {remark.message.split()[0]: remark for remark in remarks(step, "host-trip", "warning")}


def sample(labels):
    noise, _, _ = tf.random.log_uniform_candidate_sampler(labels, 1, 4, True, 100)
    return noise + 1


LABELS = tf.TensorSpec([8, 1], tf.int64)


def test_an_op_without_a_gpu_kernel_is_named_at_its_line():
    found = trips(sample, LABELS)
    assert list(found) == ["LogUniformCandidateSampler"]
    assert found["LogUniformCandidateSampler"].line == line_of(sample, "log_uniform")


def test_an_op_in_a_nested_function_is_named():
    def step(labels):
        return tf.cond(labels[0, 0] > 0, lambda: tf.function(sample)(labels), lambda: tf.zeros([4], tf.int64))

    assert list(trips(step, LABELS)) == ["LogUniformCandidateSampler"]


def test_the_dtype_decides():
    def step(x):
        return tf.math.multiply_no_nan(x, x)

    assert not trips(step, tf.TensorSpec([2], tf.float32))
    assert "on bfloat16" in trips(step, tf.TensorSpec([2], tf.bfloat16))["MulNoNan"].message


def test_int32_arithmetic_on_data_is_a_trip_and_on_shapes_is_not():
    spec = tf.TensorSpec([None, 3])
    assert list(trips(lambda x: tf.cast(x, tf.int32) + 1, spec)) == ["AddV2"]
    assert not trips(lambda x: tf.cast(x, tf.int64) + 1, spec)
    assert not trips(lambda x: tf.reshape(x, [tf.reduce_prod(tf.shape(x)) // 1]), spec)


def test_nothing_is_said_where_there_is_no_gpu():
    assert not trips(sample, LABELS, target="cpu")
    assert not trips(sample, LABELS, jit_compile=True)


def test_what_belongs_on_the_host_is_not_a_trip():
    def pinned(labels):
        with tf.device("CPU:0"):
            return sample(labels)

    assert not trips(pinned, LABELS)
    assert not trips(lambda text: tf.strings.to_hash_bucket_fast(text, 10), tf.TensorSpec([2], tf.string))
    dataset = tf.data.Dataset.from_tensors(tf.ones([8, 1], tf.int64))
    assert "LogUniformCandidateSampler" not in trips(lambda: dataset.map(sample).get_single_element())
