"""The pieces that random programs are made of. What differs between spelling and meaning goes through a style."""

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

ROWS, WIDTH = 61, 3


class Written:
    """As a user would write it, NaN gradients and all."""

    function = staticmethod(tf.function)

    @staticmethod
    def gradient(gradient):
        return gradient

    @staticmethod
    def branch(test, first, second, x):
        if test:
            return first(x)
        return second(x)

    @staticmethod
    def cond(test, first, second, x):
        return tf.cond(test, lambda: first(x), lambda: second(x))

    @staticmethod
    def where(test, first, second, x):
        return tf.where(test, first(x), second(x))

    @staticmethod
    def root(energy):
        return tf.sqrt(energy)

    @staticmethod
    def each(mapper, function, *batch):
        autograph = tf.__internal__.autograph  # vectorized_map converts no `if` of its own accord
        return mapper(autograph.tf_convert(function, autograph.control_status_ctx()), batch)

    recomputed = staticmethod(tf.recompute_grad)


class Meant:
    gradient = staticmethod(tf.convert_to_tensor)

    @staticmethod
    def function(function):
        return function

    @staticmethod
    def where(test, first, second, x):
        test = test[:, None] if test.shape.rank == 1 else test
        one = tf.ones_like(x)
        return tf.where(test, first(tf.where(test, x, one)), second(tf.where(test, one, x)))

    branch = cond = where
    recomputed = function

    @staticmethod
    def each(mapper, function, *batch):
        return tf.nest.map_structure(lambda *parts: tf.stack(parts), *map(function, zip(*batch)))

    @staticmethod
    def root(energy):
        return Meant.where(energy > 0, tf.sqrt, tf.zeros_like, energy)


@dataclass
class Batch:
    style: type
    look_up: Callable
    ids: tf.Tensor
    more: tf.Tensor
    targets: tf.Tensor
    table: tf.Variable
    other: tf.Variable
    kernel: tf.Variable
    by_columns: bool

    @property
    def mask(self):
        return tf.cast(self.targets > -0.5, tf.float64)[:, None]


def _by_sparse_features(table, ids):
    count = tf.size(ids, tf.int64)
    places = tf.stack([tf.range(count), tf.cast(ids, tf.int64)], 1)
    features = tf.SparseTensor(places, tf.fill([count], tf.constant(0.5, tf.float64)), [count, ROWS])
    return tf.ensure_shape(tf.sparse.sparse_dense_matmul(features, table), [ids.shape[0], WIDTH])


LOOKUPS = {
    "gather": tf.gather,
    "embedding_lookup": lambda table, ids: tf.nn.embedding_lookup(table, tf.cast(ids, tf.int64)),
    "from a read": lambda table, ids: tf.gather(tf.convert_to_tensor(table), ids),
    "gather_nd": lambda table, ids: tf.gather_nd(table, ids[:, None]),
    "bag": lambda table, ids: tf.reduce_mean(tf.gather(table, tf.stack([ids, ids // 2], 1)), 1),
    "one-hot": lambda table, ids: tf.one_hot(ids, ROWS, dtype=tf.float64) @ table,
    "sparse features": _by_sparse_features,
    "segment mean": lambda table, ids: tf.sparse.segment_mean(table, ids, tf.range(tf.size(ids))),
    "with one row by index": lambda table, ids: tf.gather(table, ids) + table[ids[0]],
    "normalised": lambda table, ids: tf.gather(tf.math.l2_normalize(table, 1, epsilon=0.1), ids),
    "projected": lambda table, ids: tf.gather(tf.tanh(table @ tf.ones([WIDTH, WIDTH], tf.float64)) - table, ids),
    "padding row": lambda table, ids: tf.gather(tf.concat([tf.zeros([1, WIDTH], tf.float64), table], 0), ids),
    "first row replaced": lambda table, ids: tf.gather(2 * tf.pad(table[1:], [[1, 0], [0, 0]]), ids),
}


def by_columns(name):
    """The same lookup in a table that is stored as a Dense kernel is, with a column for each id."""
    if name == "gather":
        return lambda table, ids: tf.transpose(tf.gather(table, ids, axis=1))
    return lambda table, ids: LOOKUPS[name](tf.transpose(table), ids)


def _map_fn(function, batch):
    first = function([part[0] for part in batch])
    return tf.map_fn(function, batch, fn_output_signature=tf.nest.map_structure(lambda x: x.dtype, first))


# Ways to take and clip the gradient of each example alone.
MAPPERS = {"vectorized_map": tf.vectorized_map, "map_fn": _map_fn}


def _energy(x):
    return tf.reduce_sum(tf.square(x), 1, keepdims=True)


def _nested(x, b):
    return b.style.branch(x > 0.2, tf.sqrt, lambda y: b.style.cond(y < -0.2, lambda z: 0.1 / z, tf.sin, y), x)


def _loop(x, b):
    for turn in tf.range(2):
        x = tf.tanh(x) + b.look_up(b.table, (b.more + turn) % ROWS)
        x = tf.ensure_shape(x, [b.ids.shape[0], WIDTH])
    return x


def _looks_up(b):
    return lambda x: x * b.look_up(b.table, b.more)


def _ids_from_rows(x, b):
    return x + b.look_up(b.table, tf.where(x[:, 0] > 0.1, b.ids, b.more))


# Each takes the batch's activations to new ones. A stage that names "other" or "kernel" has that variable trained.
STAGES = {
    "if": lambda x, b: b.style.branch(x > 0.1, tf.math.log, tf.square, x),
    "cond": lambda x, b: b.style.cond(x < 0.1, tf.sin, tf.math.rsqrt, x),
    "nested ifs": _nested,
    "if by example": lambda x, b: b.style.branch(_energy(x)[:, 0] > 0.3, lambda y: y / _energy(y), tf.sin, x),
    "if by example, with a lookup": lambda x, b: b.style.cond(x[:, 0] > 0.1, _looks_up(b), tf.sin, x),
    "if with the kernel": lambda x, b: b.style.branch(x > 0.1, lambda y: tf.sqrt(y) * b.kernel[0], tf.sin, x),
    "scalar if, with a lookup": lambda x, b: b.style.cond(b.targets[1] > 0, _looks_up(b), tf.sin, x),
    "where": lambda x, b: b.style.where(x > 0.1, tf.math.log, tf.sin, x),
    "where, with a root": lambda x, b: b.style.where(x < 0.1, tf.sin, lambda y: y**0.5, x),
    "mask": lambda x, b: x * b.mask,
    "norm": lambda x, b: x + b.style.root(_energy(x)),
    "norm of masked rows": lambda x, b: x - b.style.root(_energy(x * b.mask)),
    "distance": lambda x, b: x * b.style.root(_energy(b.look_up(b.table, b.ids) - b.look_up(b.table, b.more))),
    "log of a softmax": lambda x, b: tf.math.log(tf.nn.softmax(tf.tanh(x))) + 1,
    "softplus": lambda x, b: tf.math.log(1 + tf.exp(tf.tanh(x))),
    "custom gradient": lambda x, b: tf.nn.silu(x),
    "second lookup": lambda x, b: x + b.look_up(b.table, b.more),
    "lookup without a gradient": lambda x, b: x + tf.stop_gradient(b.look_up(b.table, b.more)),
    "ids from rows": _ids_from_rows,
    "other table": lambda x, b: x * b.look_up(b.other, b.more),
    "frozen table": lambda x, b: x + b.look_up(b.other, b.ids),
    "kernel": lambda x, b: x @ b.kernel,
    "loop": _loop,
    "call": lambda x, b: b.style.function(_looks_up(b))(x),
    "recomputed lookup": lambda x, b: b.style.recomputed(_looks_up(b))(x),
    "tied": lambda x, b: x + tf.reduce_mean(tf.matmul(x, b.table, transpose_b=not b.by_columns), 1, keepdims=True),
}

PENALTIES = {
    "l2": lambda table: 0.01 * tf.reduce_sum(tf.square(table)),
    "l2_loss": lambda table: tf.nn.l2_loss(table) / 20,
    "l1": lambda table: 0.01 * tf.reduce_sum(tf.abs(table)),
    "zero": lambda table: 0 * tf.reduce_sum(tf.square(table)),
}
CONSTRAINTS = {
    "not negative": lambda w: w * tf.cast(w >= 0, w.dtype),
    "unit norm": lambda w: w / (1e-7 + tf.norm(w, axis=1, keepdims=True)),
    "in a box": lambda w: tf.clip_by_value(w, -0.4, 0.4),
}


def _each(transform):
    return lambda gradients: [transform(gradient) for gradient in gradients]


def _shrink_if_large(gradient):
    norm = tf.norm(gradient)
    if norm > 0.1:
        gradient = gradient * (0.1 / norm)
    return gradient


def _shrink_with_an_assert(gradient):
    def shrink():
        tf.debugging.Assert(tf.norm(gradient) >= 0, ["not finite"])
        return gradient * 0.1 / tf.norm(gradient)

    return tf.cond(tf.norm(gradient) > 0.1, shrink, lambda: tf.convert_to_tensor(gradient))


def _over(measure):
    return _each(lambda g: g / (measure(tf.convert_to_tensor(g)) + 1))


def _joined(gradients):
    """Two tasks, of which the second is made up, are weighted by their dot products."""
    flat = tf.concat([tf.reshape(gradient, [-1]) for gradient in gradients], 0)
    tasks = tf.stack([flat, tf.sin(3 * flat)])
    total = tf.linalg.matvec(tasks, 1 / (1 + tf.abs(tf.linalg.matvec(tasks, flat))), transpose_a=True)
    shapes = [tf.shape(tf.convert_to_tensor(gradient)) for gradient in gradients]
    return list(map(tf.reshape, tf.split(total, [tf.size(tf.convert_to_tensor(g)) for g in gradients]), shapes))


TRANSFORMS = {
    "norm": _each(lambda g: tf.clip_by_norm(g, 0.1)),
    "row norm": _each(lambda g: tf.clip_by_norm(g, 0.05, axes=[1])),
    "column norm": _each(lambda g: tf.clip_by_norm(g, 0.05, axes=[0])),
    "value": _each(lambda g: tf.clip_by_value(g, -0.02, 0.03)),
    "value above zero": _each(lambda g: tf.clip_by_value(g, 0.01, 0.03)),
    "global norm": lambda gradients: tf.clip_by_global_norm(gradients, 0.1)[0],
    "scaled": _each(lambda g: g * 0.5),
    "added": _each(lambda g: g + g / 3.0),
    "cubed": _each(lambda g: g - tf.tanh(g) ** 3),
    "dense": _each(tf.convert_to_tensor),
    "by the largest": _each(lambda g: g / (tf.reduce_max(tf.abs(g)) + 1)),
    "finite": _each(lambda g: tf.where(tf.math.is_finite(g), g, tf.zeros_like(g))),
    "flattened": _each(lambda g: g / (tf.norm(tf.concat([tf.reshape(g, [-1]), tf.ones(1, tf.float64)], 0)))),
    "flat and back": _each(lambda g: tf.reshape(tf.clip_by_norm(tf.reshape(g, [-1]), 0.1), tf.shape(g))),
    "joined": _joined,
    "stacked": _each(lambda g: tf.reduce_mean(tf.stack([tf.convert_to_tensor(g), tf.tanh(g)]), 0)),
    "checked": _each(lambda g: tf.debugging.check_numerics(g, "gradient")),
    "if large": _each(_shrink_if_large),
    "if large, with an assert": _each(_shrink_with_an_assert),
    "variance": _over(lambda g: 100 * tf.math.reduce_variance(g)),
    "shifted columns": _over(lambda g: tf.reduce_sum(tf.square(g + 0.1), 0)),
    "einsum of rows": _over(lambda g: tf.einsum("ij,ij->i", g, g)[:, None]),
    "tensordot": _over(lambda g: tf.tensordot(g, g, 2)),
    "first column": _over(lambda g: tf.abs(g[..., :1])),
}


def _adam(g, w, m, v, rate):
    m.assign(0.8 * m + 0.2 * g)
    v.assign_add(0.05 * (g * g - v))
    w.assign_sub(rate * m / (tf.sqrt(v) + 1e-3))


def _from_old_values(g, w, m, v, rate):
    old_m, old_w = m.read_value(), w.read_value()
    m.assign(0.5 * old_m + g + 0.1 * old_w)
    w.assign(old_w - rate * old_m)


def _across_a_write(g, w, m, v, rate):
    old = v.read_value()
    v.scatter_nd_add([[1]], tf.ones([1, v.shape[1]], tf.float64))
    w.assign_sub(rate * g * (v - old))


def _rows(like, *ids):
    values = tf.fill([len(ids), like.shape[1]], tf.constant(0.1, tf.float64))
    return tf.IndexedSlices(values, tf.constant(ids) % like.shape[0])


def _pull_together(g, w, m, v, rate):
    m.assign_add(0.5 * (w - m))
    w.assign(m)


# Steps of a hand-written optimizer, on the gradient, the weights, a signed slot and a positive one.
STATEMENTS = {
    "adam": _adam,
    "momentum": lambda g, w, m, v, rate: w.assign_sub(rate * m.assign(0.9 * m + g)),
    "decay m": lambda g, w, m, v, rate: m.assign(0.7 * m + g),
    "flip m": lambda g, w, m, v, rate: m.assign(g - (1 - rate) * m),
    "decay v": lambda g, w, m, v, rate: v.assign(0.9 * v + tf.square(g)),
    "sum v": lambda g, w, m, v, rate: v.assign_add(g**2),
    "peak v": lambda g, w, m, v, rate: v.assign(tf.maximum(0.9 * v, tf.abs(g))),
    "move by m": lambda g, w, m, v, rate: w.assign_sub(rate * m),
    "move by the root": lambda g, w, m, v, rate: w.assign_sub(rate * g * tf.math.rsqrt(v + 0.01)),
    "move by the ratio": lambda g, w, m, v, rate: w.assign_sub(rate * m / (v + 0.1)),
    "move by a softmax": lambda g, w, m, v, rate: w.assign_sub(g * tf.nn.softmax(m)),
    "move by a mean": lambda g, w, m, v, rate: w.assign_sub(g * tf.reduce_mean(v)),
    "move along the sphere": lambda g, w, m, v, rate: w.assign_add(rate * w * tf.reduce_sum(g * w, 1, keepdims=True)),
    "decay w": lambda g, w, m, v, rate: w.assign(w * (1 - rate)),
    "average": lambda g, w, m, v, rate: m.assign_sub(0.2 * (m - w)),
    "floor": lambda g, w, m, v, rate: w.assign(tf.maximum(w, 0)),
    "floor by m": lambda g, w, m, v, rate: w.assign(tf.maximum(w, m)),
    "unit rows": lambda g, w, m, v, rate: w.assign(tf.clip_by_norm(w, 1.0, axes=[1])),
    "reset m": lambda g, w, m, v, rate: m.assign(tf.zeros_like(m)),
    "scatter": lambda g, w, m, v, rate: w.scatter_add(_rows(w, 0, 3, 3)),
    "set rows": lambda g, w, m, v, rate: m.scatter_update(_rows(m, 2, 40)),
    "scale by a row": lambda g, w, m, v, rate: m.assign_add(g * tf.gather(w, [1])),
    "from old values": _from_old_values,
    "across a write": _across_a_write,
    "pull together": _pull_together,
}


def _if_else(count, first, second, g, w, m, v, rate):
    if count % 3 == 0:
        first(g, w, m, v, rate)
    else:
        second(g, w, m, v, rate)


def _if_alone(count, first, second, g, w, m, v, rate):
    second(g, w, m, v, rate)
    if count % 2 == 0:
        first(g, w, m, v, rate)


def _after_warm_up(count, first, second, g, w, m, v, rate):
    mean, root = m.assign(0.9 * m + 0.1 * g), tf.sqrt(v.assign(0.99 * v + 0.01 * g * g)) + 1e-3
    w.assign_sub(rate * tf.cond(count > 3, lambda: mean / root, lambda: mean + 0.0))


# Ways in which the step count chooses what a hand-written optimizer does. Each is also given two statements.
CHOICES = {"if and else": _if_else, "if alone": _if_alone, "a value, after a warm-up": _after_warm_up}
