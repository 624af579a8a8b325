"""Threads, interrupts and forks meet deferred rows as they would a plain variable."""

import gc
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import keras
import networkx as nx
import numpy as np
import pytest
import tensorflow as tf
from support import remarks
from training import (
    ROWS,
    WIDTH,
    Trainer,
    adam,
    assert_equal_to_dense,
    assert_same_state,
    assert_sparse,
    batches,
    graph_that_runs,
    pair,
)

import graphfix

DATA = batches(12)


def finishes(action):
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    thread.join(60)
    return not thread.is_alive()


def test_an_actor_reads_the_table_while_the_learner_waits_for_it():
    ours, dense = pair(adam)
    queue = tf.queue.FIFOQueue(1, [tf.int32, tf.float32], [[24], [24, 1]])
    learn = graphfix.optimize(lambda: ours.body(*queue.dequeue()))
    learner = threading.Thread(target=lambda: [learn() for _ in DATA], daemon=True)
    learner.start()
    assert finishes(lambda: [(ours.table.numpy(), queue.enqueue(batch)) for batch in DATA] and learner.join())
    dense.run(DATA)
    assert_sparse(learn)
    assert_same_state(ours, dense)


def test_a_step_that_waits_touches_no_row_stamp_or_history_outside_its_mutex():
    ours = Trainer(lambda body: body, adam)
    queue = tf.queue.FIFOQueue(1, [tf.int32, tf.float32], [[24], [24, 1]])
    learn = graphfix.optimize(lambda: ours.body(*queue.dequeue()))
    graph = graph_that_runs(learn)
    edges = nx.DiGraph()
    for op in graph.get_operations():
        edges.add_edges_from((before, op) for before in (*(x.op for x in op.inputs), *op.control_inputs))
    lock, release, wait = (
        next(op for op in edges if op.type == kind) for kind in ("MutexLock", "ConsumeMutexLock", "QueueDequeueV2")
    )
    inside = nx.descendants(edges, lock) & nx.ancestors(edges, release)
    state = [handle for handle in graph.inputs if "graphfix_input" in handle.name and lock not in handle.consumers()]
    uses = [op for op in edges if op.type.startswith("Resource")] + [op for x in state for op in x.consumers()]
    assert len(state) == 3 and inside.issuperset(uses) and nx.has_path(edges, wait, lock)


def test_a_step_that_waits_between_lookup_and_update_stays_dense():
    ours, dense = pair(adam)
    sent, replies = (tf.queue.FIFOQueue(1, [tf.float32], [shape]) for shape in ([24, WIDTH], [24, 1]))

    @graphfix.optimize
    def step(ids):
        sent.enqueue(tf.gather(ours.table, ids))
        ours.body(ids, replies.dequeue())

    def reply():
        for _, targets in DATA:
            sent.dequeue(), ours.table.numpy(), replies.enqueue(targets)

    threading.Thread(target=reply, daemon=True).start()
    assert finishes(lambda: [step(ids) for ids, _ in DATA])
    dense.run(DATA)
    assert "waits for input" in remarks(step, "sparse-apply", "declined")[0].message
    assert_same_state(ours, dense)


def test_a_reduction_over_a_dataset_sees_the_steps_taken_meanwhile():
    ours, dense = pair(adam)
    ours.run(DATA[:2]), dense.run(DATA)

    def requests():
        assert finishes(lambda: ours.run(DATA[2:]))
        yield np.arange(ROWS)

    stream = tf.data.Dataset.from_generator(requests, output_signature=tf.TensorSpec([ROWS], tf.int64))
    seen = stream.reduce(tf.zeros([ROWS, WIDTH]), lambda _, ids: tf.gather(ours.table, ids))
    assert_equal_to_dense(seen.numpy(), dense.table.numpy(), dense.start)


def test_every_assignment_returns_an_alias_that_stays_current():
    ours, dense = pair(adam)
    table, first = ours.table, tf.constant([0])
    for assign in (
        lambda: table[0].assign(table[0]),
        lambda: table.batch_scatter_update(tf.IndexedSlices(table[:1], first)),
        lambda: tf.compat.v1.scatter_add(table, first, tf.zeros([1, WIDTH])),
    ):
        ours.run(DATA[:2]), dense.run(DATA[:5])
        alias = assign()
        ours.run(DATA[2:5])
        assert_equal_to_dense(alias.numpy(), dense.table.numpy(), dense.start)


def test_reads_between_steps_do_not_change_the_random_numbers():
    def masks(decorate):
        tf.random.set_seed(7)
        trainer = Trainer(lambda body: body, adam)
        step = decorate(lambda *batch: (trainer.body(*batch), tf.random.uniform([], seed=1))[1])
        return [(float(step(*batch)), index > 3 and trainer.table.numpy())[0] for index, batch in enumerate(DATA)]

    try:
        assert masks(graphfix.optimize) == masks(tf.function)
    finally:
        tf.random.set_seed(None)


def test_a_dropped_keras_model_frees_its_table():
    def train():
        words = keras.layers.Embedding(ROWS, WIDTH)
        model = keras.Sequential([keras.Input([], dtype="int32"), words, keras.layers.Dense(1)])
        model.compile("adam", "mse")
        graphfix.optimize(model).fit(np.arange(16), np.ones(16), batch_size=8, verbose=0)
        assert_sparse(model)
        return weakref.ref(words.embeddings.value.handle)

    table = train()
    keras.backend.clear_session(free_memory=False)
    gc.collect(), gc.collect()
    assert table() is None


SCRIPT = """
import os, signal, threading
os.environ["XLA_FLAGS"] = "--xla_disable_all_hlo_passes"
import tensorflow as tf
tf.config.threading.set_intra_op_parallelism_threads(1)
from training import *

def same():
    assert_equal_to_dense(ours.table.numpy(), want, dense.start)

ours, dense = pair(adam)
penalised = pair(adam, loss=lambda w, *batch: lookup_loss(w, *batch) + tf.nn.l2_loss(w))[0]
queue = tf.queue.FIFOQueue(1, [tf.int32, tf.float32], [[24], [24, 1]])
learn = graphfix.optimize(lambda: ours.body(*queue.dequeue()), autograph=False)
with without_kernels():
    penalised.run(batches(1))
assert "XLA cannot compile" in str(graphfix.report(penalised.step)), graphfix.report(penalised.step)

for batch in batches(6):
    queue.enqueue(batch), learn(), dense.step(*batch)
want = dense.table.numpy()
if not (child := os.fork()):
    signal.alarm(30), same(), os._exit(0)
assert os.waitpid(child, 0)[1] == 0

signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in np.random.default_rng(0).uniform(2e-5, 5e-4, 1500).tolist():
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        for _ in range(100):
            ours.table.sparse_read(batch[0])
        signal.setitimer(signal.ITIMER_REAL, 0)
    except BaseException as error:
        kept = error  # as a notebook keeps the last traceback
reader = threading.Thread(target=lambda: (same(), os._exit(0)), daemon=True)
reader.start(), reader.join(30), os._exit(1)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
def test_a_fork_and_interrupts_in_a_process_where_xla_is_broken():
    tests = Path(__file__).parent.parent
    script = f"import sys; sys.path[:0] = {[str(tests), str(tests.parent)]!r}\n{SCRIPT}"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
