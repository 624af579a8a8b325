"""What the names in a formula mean in TensorFlow."""

import tensorflow as tf

from .functions import FUNCTIONS


def names(dtype, flag=True):
    """`flag` is the predicate of a conditional. It must be true, and be a tensor if the graph is to keep both sides."""

    def constant(array):
        return tf.constant(array, dtype) if not tf.is_tensor(array) else array

    def loop(body, x, count):
        return tf.while_loop(lambda i, x: i < count, lambda i, x: (i + 1, body(x)), (0, x), maximum_iterations=count)[1]

    elementwise = [*FUNCTIONS, "atan2", "square", "rsqrt", "maximum", "minimum", "is_nan"]
    return {
        **{name: getattr(tf.math, name) for name in elementwise},
        **{name: getattr(tf.linalg, name) for name in ("svd", "eigh", "diag", "cross", "det")},
        **{
            name: getattr(tf, name) for name in ("transpose", "reshape", "concat", "stack", "einsum", "gather", "floor")
        },
        "relu": tf.nn.relu,
        "above": tf.greater,
        "where": lambda test, a, b: tf.where(test, constant(a), constant(b)),
        "weight": lambda test: tf.cast(test, dtype),
        "sum": lambda x, axis=-1, keepdims=True: tf.reduce_sum(x, axis, keepdims),
        "mean": lambda x, axis=-1, keepdims=True: tf.reduce_mean(x, axis, keepdims),
        "prod": lambda x: tf.reduce_prod(x, -1, True),
        "cumsum": lambda x: tf.cumsum(x, -1),
        "softmax": tf.nn.softmax,
        "logsumexp": lambda x: tf.reduce_logsumexp(x, -1, True),
        "cross_entropy": lambda labels, x: tf.nn.softmax_cross_entropy_with_logits(labels, x)[:, None],
        "variance": lambda x: tf.nn.moments(x, [1], keepdims=True)[1],
        "segments": lambda x, ids: tf.math.unsorted_segment_sum(x, ids, max(ids) + 1),
        "norm": lambda x: tf.norm(x, axis=-1, keepdims=True),
        "norm1": lambda x: tf.norm(x, 1, axis=-1, keepdims=True),
        "normalize": lambda x: tf.math.l2_normalize(x, -1),
        "c": constant,
        "like": lambda x, other: tf.broadcast_to(x, other.shape if other.shape.is_fully_defined() else tf.shape(other)),
        "call": lambda body: tf.function(body, autograph=False)(),
        "cond": lambda taken, other: tf.cond(flag, taken, other),
        "loop": loop,
    }
