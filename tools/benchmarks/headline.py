"""The headline workload, and each way of training it that the benchmarks compare."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import graphfix

RATE = 1e-3


@dataclass(frozen=True)
class Workload:
    """A Keras Embedding under Adam, with ids drawn so that low ones repeat and high ones stay idle."""

    rows: int = 1_000_000
    width: int = 64
    batch: int = 1024
    clipnorm: float | None = 1.0
    seed: int = 0

    def batches(self, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng(self.seed)
        ids = np.floor(np.exp(rng.random((count, self.batch, 4)) * np.log(self.rows))).astype(np.int32) - 1
        return list(zip(ids, rng.standard_normal((count, self.batch), np.float32)))

    def tensors(self, count: int) -> list[Any]:
        return [(tf.constant(ids), tf.constant(targets)) for ids, targets in self.batches(count)]

    def start(self) -> np.ndarray:
        """Made by NumPy, since TensorFlow's allocator would keep the temporaries and blur the peak of memory."""
        weights = np.random.default_rng(1).random([self.rows, self.width], np.float32)
        weights -= 0.5
        weights /= 10
        return weights

    def layer(self) -> Any:
        layer = keras.layers.Embedding(self.rows, self.width, embeddings_initializer=lambda *_, **__: self.start())
        layer.build()
        return layer


@dataclass
class Run:
    """`step()` trains on the next batch and waits for its loss."""

    train: Callable[..., Any]
    table: Callable[[], np.ndarray]
    data: list[Any]
    _cycle: Any = field(init=False)

    def __post_init__(self) -> None:
        self._cycle = itertools.cycle(self.data)

    def step(self) -> float:
        return float(self.train(*next(self._cycle)))


def loss_of(rows: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.square(tf.reduce_sum(tf.tanh(rows), [1, 2]) - targets))


def with_keras(workload: Workload, count: int, decorate: Any, optimizer: Any = None, densify: bool = False) -> Run:
    layer = workload.layer()
    optimizer = optimizer or keras.optimizers.Adam(RATE, clipnorm=workload.clipnorm)

    @decorate
    def train(ids: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = loss_of(layer(ids), targets)
        gradient = tape.gradient(loss, layer.embeddings)
        optimizer.apply_gradients([(tf.convert_to_tensor(gradient) if densify else gradient, layer.embeddings.value)])
        return loss

    return Run(train, layer.embeddings.numpy, workload.tensors(count))


def _by_hand(workload: Workload, count: int, update: Callable[[tf.Variable, tf.IndexedSlices], None]) -> Run:
    table = tf.Variable(workload.start())

    @tf.function
    def train(ids: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = loss_of(tf.gather(table, ids), targets)
        update(table, tape.gradient(loss, table))
        return loss

    return Run(train, table.numpy, workload.tensors(count))


def floor(workload: Workload, count: int) -> Run:
    """The same model with a bare scatter: no optimizer can cost less."""
    return _by_hand(workload, count, lambda table, g: table.scatter_sub(tf.IndexedSlices(g.values * RATE, g.indices)))


def lazy_adam(workload: Workload, count: int) -> Run:
    m, v = (tf.Variable(tf.zeros([workload.rows, workload.width])) for _ in range(2))
    steps = tf.Variable(0.0)

    def update(table: tf.Variable, gradient: tf.IndexedSlices) -> None:
        ids, places = tf.unique(gradient.indices)
        g = tf.math.unsorted_segment_sum(gradient.values, places, tf.size(ids))
        g = tf.clip_by_norm(g, workload.clipnorm) if workload.clipnorm else g
        t = steps.assign_add(1.0)
        new_m, new_v = 0.9 * tf.gather(m, ids) + 0.1 * g, 0.999 * tf.gather(v, ids) + 0.001 * tf.square(g)
        m.scatter_update(tf.IndexedSlices(new_m, ids))
        v.scatter_update(tf.IndexedSlices(new_v, ids))
        rate = RATE * tf.sqrt(1 - 0.999**t) / (1 - 0.9**t)
        table.scatter_sub(tf.IndexedSlices(rate * new_m / (tf.sqrt(new_v) + 1e-7), ids))

    return _by_hand(workload, count, update)


def torch_sparse_adam(workload: Workload, count: int) -> Run:
    """It is lazy, and cannot clip."""
    import torch

    table = torch.nn.Embedding.from_pretrained(torch.from_numpy(workload.start()), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters(), RATE, eps=1e-7)

    def train(ids: Any, targets: Any) -> Any:
        optimizer.zero_grad()
        loss = (table(ids).tanh().sum((1, 2)) - targets).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    data = [(torch.from_numpy(ids).long(), torch.from_numpy(targets)) for ids, targets in workload.batches(count)]
    return Run(train, lambda: table.weight.detach().numpy(), data)


CONTENDERS: dict[str, Callable[[Workload, int], Run]] = {
    "tf.function": lambda workload, count: with_keras(workload, count, tf.function),
    "tf.function, XLA": lambda workload, count: with_keras(workload, count, tf.function(jit_compile=True)),
    "lazy Adam": lazy_adam,
    "PyTorch SparseAdam": torch_sparse_adam,
    "floor": floor,
    "graphfix": lambda workload, count: with_keras(workload, count, graphfix.optimize),
    "graphfix, XLA": lambda workload, count: with_keras(workload, count, graphfix.optimize(jit_compile=True)),
}
