"""Steps, outside reads and writes, checkpoints, threads, signals and faults, in any order, against dense Adam in NumPy.

GRAPHFIX_LONG=2000 runs that many sequences.
"""

import contextlib
import functools
import os
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from interrupting import handling, signalled_at
from training import assert_sparse, with_costs

import graphfix
from graphfix._runtime import hooks
from graphfix.passes.sparse.runtime import flushing, xla
from graphfix.passes.sparse.runtime.store import Table
from graphfix.passes.sparse.updates import detours, group_emitter

LONG = int(os.environ.get("GRAPHFIX_LONG") or 0)
ROWS, WIDTHS, RATE, DECAY = 24, (3, 1), 0.05, 0.1
IDS = st.lists(st.integers(0, ROWS - 1), min_size=3, max_size=3)
WHICH = st.integers(0, 5)  # two tables, and their moments
SIGNAL = {
    "ids": IDS,
    "work": st.sampled_from(["step", "waiting step", "loop", "flush", "read"]),
    "reaction": st.sampled_from(["save", "read on a thread", "write", "train"]),
    "point": st.integers(0, 50).map(lambda x: x * x // 5),  # a step runs about 200 lines, and a flush 500
    "offset": st.integers(0, ROWS - 1),
}
READER = ThreadPoolExecutor(1)


@functools.cache
def traced(path):
    """One model for all sequences. Its three steps share their deferred state, and one waits on a queue."""
    tables = [tf.Variable(np.zeros([ROWS, width])) for width in WIDTHS]
    optimizer = keras.optimizers.Adam(RATE, weight_decay=DECAY)
    optimizer.build(tables)
    queue, ids = tf.queue.FIFOQueue(1, [tf.int32], [[3]]), tf.TensorSpec([3], tf.int32)

    def step(ids):
        with tf.GradientTape() as tape:
            loss = sum(tf.reduce_sum(tf.square(tf.gather(table, ids) - 1)) for table in tables)
        optimizer.apply(tape.gradient(loss, tables), tables)
        return loss

    def thrice(ids):
        tf.while_loop(lambda i: i < 3, lambda i: [(step(ids), i + 1)[1]], [0])

    steps = [graphfix.optimize(f, autograph=False) for f in (step, lambda: step(queue.dequeue()), thrice)]
    for function, arguments in zip(steps, ([ids], [], [ids])):
        function.get_concrete_function(*arguments)
        assert_sparse(function)
    variables = [*tables, *(slot.value for slot in (*optimizer._momentums, *optimizer._velocities))]
    read = tf.function(lambda: [variable + 0 for variable in variables], autograph=False)
    look_up = tf.function(lambda ids: [tf.gather(variable, ids) for variable in variables], autograph=False)
    count = optimizer.iterations.value
    saver = tf.train.Checkpoint(variables=variables, count=count)
    return SimpleNamespace(
        steps=steps, queue=queue, variables=variables, read=read, look_up=look_up, count=count, saver=saver
    )


class Fault(Exception):
    pass


class Training(RuleBasedStateMachine):
    folder = path = None

    def __init__(self):
        super().__init__()
        self.model, rng = traced(self.path), np.random.default_rng(0)
        self.dense = [rng.normal(size=(ROWS, w)) for w in WIDTHS] + [np.zeros((ROWS, w)) for w in WIDTHS * 2]
        self.count, self.saved = 0, None
        for variable, value in zip([*self.model.variables, self.model.count], [*self.dense, 0]):
            variable.assign(value)

    def dense_step(self, ids):
        """With Keras's float32 rate and betas."""
        rate, beta_1, beta_2, decay = (float(np.float32(x)) for x in (RATE, 0.9, 0.999, DECAY))
        self.count, loss = self.count + 1, 0.0
        for w, m, v in zip(self.dense[:2], self.dense[2:4], self.dense[4:]):
            g, loss = np.zeros_like(w), loss + np.sum((w[ids] - 1) ** 2)
            np.add.at(g, ids, 2 * (w[ids] - 1))
            w -= w * decay * rate
            m += (g - m) * 0.1
            v += (g * g - v) * 0.001
            w -= rate * np.sqrt(1 - beta_2**self.count) / (1 - beta_1**self.count) * m / (np.sqrt(v) + 1e-7)
        return loss

    def check(self, got, want):
        np.testing.assert_allclose(got, want, rtol=2e-4, atol=2e-5)

    @rule(batches=st.lists(IDS, min_size=1, max_size=7))
    def train(self, batches):
        for ids in batches:
            self.check(self.model.steps[0](tf.constant(ids)), self.dense_step(ids))

    @rule(ids=IDS)
    def train_in_a_loop(self, ids):
        self.model.steps[2](tf.constant(ids))
        for _ in range(3):
            self.dense_step(ids)

    @rule(which=WHICH)
    def read(self, which):
        self.check(self.model.variables[which].numpy(), self.dense[which])

    @rule()
    def read_in_a_function(self):
        for got, want in zip(self.model.read(), self.dense):
            self.check(got, want)

    @rule(ids=IDS, which=WHICH, look_up=st.sampled_from([tf.gather, tf.nn.embedding_lookup]))
    def look_up(self, ids, which, look_up):
        self.check(look_up(self.model.variables[which], ids), self.dense[which][ids])

    @rule(rounds=st.lists(st.tuples(IDS, IDS), min_size=2, max_size=4))
    def train_and_look_up_in_a_function(self, rounds):
        for trained, scored in rounds:
            self.train([trained])
            for got, want in zip(self.model.look_up(tf.constant(scored)), self.dense):
                self.check(got, want[scored])

    @rule(which=WHICH, row=st.integers(0, ROWS - 1))
    def write(self, which, row):
        self.dense[which][row] = 0.25
        self.model.variables[which].scatter_nd_update([[row]], self.dense[which][row][None])

    @rule(ids=IDS, which=WHICH)
    def visit_while_a_step_waits(self, ids, which):
        waiting = threading.Thread(target=self.model.steps[1])
        waiting.start()
        try:
            self.read(which)
            self.write(which, ids[0])
        finally:
            self.model.queue.enqueue([ids])
            waiting.join()
        self.dense_step(ids)

    @rule(batches=st.lists(IDS, min_size=2, max_size=4), waits=st.booleans())
    def read_while_another_thread_trains(self, batches, waits):
        def train():
            for ids in batches:
                (self.model.queue.enqueue([ids]), self.model.steps[1]()) if waits else self.model.steps[0](
                    tf.constant(ids)
                )

        tables = [self.dense[0].copy(), *((self.dense_step(ids), self.dense[0].copy())[1] for ids in batches)]
        trainer = threading.Thread(target=train)
        trainer.start()
        seen = [self.model.variables[0].numpy() for _ in batches]
        trainer.join()
        assert all(any(np.allclose(got, want, rtol=2e-4, atol=2e-5) for want in tables) for got in seen)

    @rule()
    def save_or_restore(self):
        path = os.path.join(self.folder, "checkpoint")
        if self.saved is None:
            self.model.saver.write(path)
            self.saved = [value.copy() for value in self.dense], self.count
        else:
            self.model.saver.read(path).assert_consumed()
            (self.dense, self.count), self.saved = self.saved, None

    @initialize(**SIGNAL)
    def start_with_a_signal(self, **signal):
        """Hypothesis leaves some rules out of each sequence, and every sequence is to have a signal."""
        self.take_a_signal(**signal)

    @rule(**SIGNAL)
    def take_a_signal(self, ids, work, reaction, point, offset):
        """At any line of a step or a flush. The handler must act as if it ran wholly before the work or after it."""
        model, steps, handled = self.model, {"step": 1, "waiting step": 1, "loop": 3}.get(work, 0), []
        self.train([ids[::-1]])  # so that rows are behind
        end = self.count + steps

        def catch_up_with_the_model():
            assert int(model.count) in (self.count, end + (reaction == "train" and len(handled)))
            for _ in range(int(model.count) - self.count):
                self.dense_step(ids)

        def handler(*_):
            catch_up_with_the_model()
            if reaction == "save":
                self.saved = None
                self.save_or_restore()
                saved = tf.train.load_checkpoint(os.path.join(self.folder, "checkpoint"))
                for index, want in enumerate(self.dense):
                    self.check(saved.get_tensor(f"variables/{index}/.ATTRIBUTES/VARIABLE_VALUE"), want)
            elif reaction == "read on a thread":
                READER.submit(self.read, offset % 6).result(30)
            elif reaction == "write":
                self.write(offset % 6, offset)
            else:
                self.train([[offset] * 3])
            handled.append(True)

        if work == "waiting step":
            model.queue.enqueue([ids])
        actions = {
            "step": functools.partial(model.steps[0], tf.constant(ids)),
            "waiting step": model.steps[1],
            "loop": functools.partial(model.steps[2], tf.constant(ids)),
            "flush": graphfix.flush,
            "read": model.read,
        }
        with handling(handler), signalled_at(point + offset):
            actions[work]()
        assert len(handled) == 1
        catch_up_with_the_model()

    @rule(point=st.integers(0, 14), after=st.booleans())
    def fail_in_a_flush(self, point, after):
        """At any of the calls and assignments that a flush is made of, before it acts or after."""
        left = [point]

        def failing(action):
            def act(*args):
                left[0] -= 1
                result = action(*args) if after or left[0] != -1 else None
                if left[0] == -1:
                    raise Fault
                return result

            return act

        with (
            mock.patch.object(xla, "run", failing(xla.run)),
            mock.patch.object(hooks, "execute_unhooked", failing(hooks.execute_unhooked)),
            mock.patch.object(Table, "assign", failing(Table.assign)),
            contextlib.suppress(Fault),
        ):
            graphfix.flush()

    @rule(ids=IDS)
    def fail_in_a_step(self, ids):
        with pytest.raises(tf.errors.InvalidArgumentError):
            self.model.steps[0](tf.constant([*ids[:2], ROWS]))
        self.model.count.assign(self.count)  # the counter may have run before the failure, as it may when dense

    def teardown(self):
        for which in range(6):
            self.read(which)


def test_any_sequence_equals_dense_training(path):
    Training.path = path
    with (
        tempfile.TemporaryDirectory() as Training.folder,
        with_costs(fixed=1),
        mock.patch.object(detours, "ELEMENTS_FOR_AN_OP", 0),
        mock.patch.object(group_emitter, "span_for", lambda *_: 5),
        mock.patch.multiple(flushing, PIECE_ELEMENTS=24, NATIVE_PIECE_ELEMENTS=24),
    ):
        chosen = settings(
            max_examples=LONG or 15,
            stateful_step_count=14,
            deadline=None,
            database=None,
            derandomize=True,
            suppress_health_check=list(HealthCheck),
        )
        run_state_machine_as_test(Training, settings=chosen)
