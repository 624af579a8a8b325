"""YellowFin, from Zhang and Mitliagkas, "YellowFin and the Art of Momentum Tuning", trained through a bad batch.

YellowFin is momentum SGD that tunes its own rate and momentum from three running measurements of the gradient. It
is awkward in a graph: it squares gradients, which an embedding's IndexedSlices do not allow; it meets None for a
variable that is not used; and it solves a cubic in NumPy, which raises on a NaN after the running averages are spoilt.
The optimizer below makes no allowance for any of that beyond dropping None. The decorator sees to the rest.

    python examples/yellowfin.py
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

import graphfix

WORDS, WIDTH = 200, 8

Batch = tuple[tf.Tensor, tf.Tensor]


def root_of_momentum(pull: np.ndarray) -> np.float32:
    """The x in [0, 1) that minimizes x**2 D**2 + (1 - x)**4 C / h_min**2, for pull = D**2 h_min**2 / (2 C)."""
    roots = np.roots([1, -3, 3 + pull, -1])  # pull * x = (1 - x)**3, which has one real root
    return np.float32(roots[np.argmin(np.abs(roots.imag))].real)


class YellowFin(tf.Module):
    def __init__(self, weights: Sequence[tf.Variable], decay: float = 0.99, window: int = 20) -> None:
        super().__init__()
        self.weights, self.decay, self.window = list(weights), decay, window
        self.velocities = [_state(weight.shape) for weight in weights]
        self.mean_gradients = [_state(weight.shape) for weight in weights]
        self.recent = _state([window])
        self.steps = _state([], tf.int32)
        names = ("h_max", "h_min", "energy", "norm", "distance", "rate", "momentum")
        self.averages = {name: _state([]) for name in names}

    def apply(self, gradients: Sequence[Any]) -> None:
        slots = zip(gradients, self.weights, self.velocities, self.mean_gradients)
        used = [slot for slot in slots if slot[0] is not None]
        steps = self.steps.assign_add(1)

        def average(total: tf.Variable, value: Any) -> tf.Tensor:
            """A running average, corrected for its start at zero."""
            total.assign(self.decay * total + (1 - self.decay) * tf.convert_to_tensor(value))
            return total / (1 - self.decay ** tf.cast(steps, tf.float32))

        # The range of curvature: the extremes of the squared norm over a window.
        energy = tf.add_n([tf.reduce_sum(tf.square(gradient)) for gradient, *_ in used])
        self.recent[(steps - 1) % self.window].assign(energy)
        recent = self.recent[: tf.minimum(steps, self.window)]
        h_max = average(self.averages["h_max"], tf.reduce_max(recent))
        h_min = average(self.averages["h_min"], tf.reduce_min(recent))

        # The variance of the gradient, and the distance to a minimum.
        mean_energy = average(self.averages["energy"], energy)
        energy_of_mean = tf.add_n([tf.reduce_sum(tf.square(average(mean, gradient))) for gradient, *_, mean in used])
        variance = tf.maximum(mean_energy - energy_of_mean, 1e-6 * mean_energy)
        distance = average(self.averages["distance"], average(self.averages["norm"], tf.sqrt(energy)) / mean_energy)

        # The best momentum for one step, but no less than the range of curvature needs.
        root = tf.numpy_function(root_of_momentum, [(distance * h_min) ** 2 / (2 * variance)], tf.float32)
        spread = tf.sqrt(h_max / h_min)
        root = tf.maximum(tf.reshape(root, []), (spread - 1) / (spread + 1))
        momentum = average(self.averages["momentum"], root**2)
        rate = average(self.averages["rate"], (1 - root) ** 2 / h_min)
        rate *= tf.minimum(1.0, tf.cast(steps, tf.float32) / (10 * self.window))  # a slow start

        for gradient, weight, velocity, _ in used:
            velocity.assign(momentum * velocity - rate * gradient)
            weight.assign_add(velocity)


def _state(shape: Any, dtype: tf.DType = tf.float32) -> tf.Variable:
    return tf.Variable(tf.zeros(shape, dtype), trainable=False)


def batches(count: int) -> Iterator[Batch]:
    """Bags of four words, each with the sum of its words' hidden scores."""
    random = np.random.default_rng(0)
    scores = random.normal(size=WORDS).astype(np.float32)
    for _ in range(count):
        words = random.integers(WORDS, size=(64, 4))
        yield tf.constant(words), tf.constant(scores[words].sum(axis=1))


def make_step(decorate: Callable[..., Any]) -> tuple[Any, YellowFin]:
    random = np.random.default_rng(1)
    table = tf.Variable(random.normal(0, 0.3, (WORDS, WIDTH)), dtype=tf.float32, name="table")
    head = tf.Variable(random.normal(0, 0.3, WIDTH), dtype=tf.float32, name="head")
    spare = tf.Variable(tf.zeros(WIDTH), name="spare")
    optimizer = YellowFin([table, head, spare])

    @decorate
    def step(words: tf.Tensor, scores: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            guesses = tf.reduce_sum(tf.nn.embedding_lookup(table, words) * head, axis=[1, 2])
            loss = tf.reduce_mean(tf.square(guesses - scores))
        optimizer.apply(tape.gradient(loss, [table, head, spare]))
        return loss

    return step, optimizer


def main() -> None:
    step, _ = make_step(graphfix.optimize(on_nonfinite="skip"))
    for index, (words, scores) in enumerate(batches(301)):
        if index == 100:
            scores *= 1e30  # the exploding batch
        loss = float(step(words, scores))
        if index % 50 == 0:
            print(f"step {index:3}: loss {loss:.4f}")
        if not np.isfinite(loss):
            print(graphfix.explain(step, words, scores))
    print(graphfix.report(step))


if __name__ == "__main__":
    main()
