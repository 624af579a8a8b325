"""Trains a table under a strategy, for tests in this process and in worker processes."""

from unittest import mock

import numpy as np
import tensorflow as tf
from training import ROWS, WIDTH, batches, lookup_loss

from graphfix import _tf

START = np.random.default_rng(1).normal(0, 0.1, (ROWS, WIDTH)).astype(np.float32)


class ReplicaTrainer:
    """`decorate` goes on the function that calls `strategy.run` or, with `per_replica`, on the one that it is given."""

    def __init__(self, strategy, decorate, make_optimizer, *, per_replica=False, transform=None):
        with strategy.scope():
            table, bias, optimizer = tf.Variable(START), tf.Variable(0.0), make_optimizer()
            if hasattr(optimizer, "build"):
                optimizer.build([table, bias])

        def replica(ids, targets):
            with tf.GradientTape() as tape:
                value = lookup_loss(table, ids, targets + bias)
            gradient, other = tape.gradient(value, [table, bias])
            optimizer.apply_gradients([(transform(gradient) if transform else gradient, table), (other, bias)])
            return value

        def everywhere(*batch):
            return strategy.run(self.optimized if per_replica else replica, batch)

        self.strategy, self.table, self.optimizer = strategy, table, optimizer
        self.optimized = decorate(replica if per_replica else everywhere)
        self.step = everywhere if per_replica else self.optimized

    def split(self, batch):
        """Shares of unequal length."""

        def share(context):
            number, count = context.replica_id_in_sync_group, context.num_replicas_in_sync
            return tuple(part[number::count] for part in batch)

        return self.strategy.experimental_distribute_values_from_function(share)

    def run(self, data):
        for batch in data:
            self.step(*self.split(batch))
        return self

    def copies(self):
        return [copy.numpy() for copy in self.strategy.experimental_local_results(self.table)]


def dense_run(strategy, make_optimizer, data, transform=None, **kwargs):
    """The table after the same program has run under tf.function, on dense gradients."""

    def densify(gradient):
        gradient = tf.convert_to_tensor(gradient)
        return transform(gradient) if transform else gradient

    return ReplicaTrainer(strategy, tf.function, make_optimizer, transform=densify, **kwargs).run(data).copies()[0]


def whole_batch_run(make_optimizer, data, **kwargs):
    return dense_run(tf.distribute.get_strategy(), make_optimizer, data, **kwargs)


def fitted(strategy, library, prepare, densify=False, **clipping):
    """A model after `fit`, whose last batch is short."""

    class DenseAdam(library.optimizers.Adam):
        def apply_gradients(self, pairs, *args, **kwargs):
            return super().apply_gradients([(tf.convert_to_tensor(g), v) for g, v in pairs], *args, **kwargs)

    layers, data = library.layers, batches(46, size=3)
    with strategy.scope():
        model = library.Sequential(
            [library.Input([3], dtype="int32"), layers.Embedding(ROWS, WIDTH), layers.Flatten(), layers.Dense(1)]
        )
        model.set_weights([START, np.linspace(-1, 1, 3 * WIDTH)[:, None], np.zeros(1)])
        optimizer = (DenseAdam if densify else library.optimizers.Adam)(0.01, **clipping)
        prepare(model).compile(optimizer, "mse", jit_compile=False)
    examples = np.stack([ids for ids, _ in data]), np.stack([targets[0] for _, targets in data])
    model.fit(tf.data.Dataset.from_tensor_slices(examples).batch(8), epochs=2, shuffle=False, verbose=0)
    return model


def ops_run_by(action):
    """The ops that are not pruned from the functions which an action calls, outside conditionals and loops."""
    found, call = {}, _tf.context.Context.call_function

    def collect(name):
        graph = _tf.function_def_to_graph(_tf.context.context().get_function_def(name), propagate_device_spec=True)
        pending = [*(tensor.op for tensor in graph.outputs), *graph.control_outputs]
        for op in pending:
            if op not in found:
                found[op] = None
                pending += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
                if op.type.endswith("PartitionedCall"):
                    collect(op.get_attr("f").name)

    def spy(context, name, *args, **kwargs):
        collect(name)
        return call(context, name, *args, **kwargs)

    with mock.patch.object(_tf.context.Context, "call_function", spy):
        action()
    assert found
    return list(found)


def table_sized_ops(action):
    outputs = (tensor for op in ops_run_by(action) for tensor in op.outputs)
    return [tensor.op.type for tensor in outputs if (tensor.shape.num_elements() or 0) >= START.size]
