"""A deferred row is never seen."""

import copy
import gc
import pickle
import subprocess
import sys
import threading
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import line_of, remarks
from tensorflow.python.ops import resource_variable_ops
from training import (
    ROWS,
    WIDTH,
    Trainer,
    adam,
    assert_equal_to_dense,
    assert_same_state,
    assert_sparse,
    batches,
    lookup_loss,
    pair,
    stored,
    watch_of,
)

import graphfix
from graphfix import _tf
from graphfix._runtime import hooks, watch
from graphfix._tf import hooked

DATA = batches(12)
ALL = tf.range(ROWS)


@pytest.fixture(scope="module")
def shared():
    """One pair for many readers, with functions that were traced before any row was deferred."""
    ours, dense = pair(adam)
    table = ours.table
    ours.raw, ours.copied = table.handle, tf.identity(table.handle)
    ours.twin = resource_variable_ops.ResourceVariable(handle=ours.copied, shape=table.shape, dtype=table.dtype)
    ours.traced = tf.function(lambda: table + 0).get_concrete_function()
    ours.compiled = tf.function(lambda: table + 0, jit_compile=True).get_concrete_function()
    ours.alias = table.assign_add(tf.zeros_like(table))
    return ours, dense


def through_checkpoint(table, folder):
    path = tf.train.Checkpoint(table=table).write(str(folder / "checkpoint"))
    return tf.train.load_variable(path, "table/.ATTRIBUTES/VARIABLE_VALUE")


def through_export(table, folder):
    tf.saved_model.save(tf.train.Checkpoint(table=table), str(folder))
    return tf.saved_model.load(str(folder)).table.numpy()


def read_raw(handle):
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)


def gather_raw(handle, ids):
    """The fast path of eager ops gives up on a list that holds a tensor."""
    return tf.raw_ops.ResourceGather(resource=handle, indices=ids, dtype=tf.float32)


def after_flush(trainer):
    graphfix.flush()
    return stored(trainer.raw)


READS = {
    "numpy": lambda t, _: t.table.numpy(),
    "asarray": lambda t, _: np.asarray(t.table),
    "value": lambda t, _: t.table.value(),
    "read_value": lambda t, _: t.table.read_value(),
    "eager op": lambda t, _: tf.raw_ops.Identity(input=t.table),
    "operator": lambda t, _: t.table * 1,
    "slice": lambda t, _: t.table[:],
    "gather": lambda t, _: tf.gather(t.table, ALL),
    "gather_nd": lambda t, _: tf.gather_nd(t.table, ALL[:, None]),
    "embedding_lookup": lambda t, _: tf.nn.embedding_lookup(t.table, ALL),
    "handle": lambda t, _: read_raw(t.table.handle),
    "saved handle": lambda t, _: read_raw(t.raw),
    "saved handle, with inputs to convert": lambda t, _: gather_raw(t.raw, [ALL])[0],
    "handle copied earlier": lambda t, _: read_raw(t.copied),
    "handle copied now": lambda t, _: read_raw(tf.stack([t.raw, t.raw])[1]),
    "handle in a function": lambda t, _: tf.function(lambda: read_raw(t.copied))(),
    "variable on a copied handle": lambda t, _: tf.raw_ops.Identity(input=t.twin),
    "new variable": lambda t, _: tf.Variable(t.table).numpy(),
    "pickle": lambda t, _: pickle.loads(pickle.dumps(t.table)).numpy(),
    "deepcopy": lambda t, _: copy.deepcopy(t.table).numpy(),
    "function traced earlier": lambda t, _: t.traced(),
    "compiled function": lambda t, _: t.compiled(),
    "new function": lambda t, _: tf.function(lambda: t.table + 0)(),
    "argument": lambda t, _: tf.function(lambda v: v + 0)(t.table),
    "optimized function": lambda t, _: graphfix.optimize(lambda: tf.gather(t.table, ALL))(),
    "py_function": lambda t, _: tf.function(lambda: tf.py_function(t.table.numpy, [], tf.float32))(),
    "earlier alias": lambda t, _: t.alias.numpy(),
    "checkpoint": lambda t, folder: through_checkpoint(t.table, folder),
    "export": lambda t, folder: through_export(t.table, folder),
    "flush": lambda t, _: after_flush(t),
}


@pytest.mark.parametrize("way", READS)
def test_every_read_sees_current_rows(shared, way, tmp_path):
    ours, dense = shared
    ours.run(DATA[:4]), dense.run(DATA[:4])
    want = dense.table.numpy()
    with pytest.raises(AssertionError):  # rows really are deferred
        assert_equal_to_dense(stored(ours.raw), want, dense.start)
    assert_equal_to_dense(np.asarray(READS[way](ours, tmp_path)), want, dense.start)


WRITES = {
    "assign": lambda t: t.table.assign(t.start * 2),
    "assign_add": lambda t: t.table.assign_add(t.start),
    "scatter": lambda t: t.table.scatter_update(tf.IndexedSlices(tf.ones([ROWS // 2, WIDTH]), ALL[::2])),
    "slice": lambda t: t.table[1:50].assign(tf.zeros([49, WIDTH])),
    "slot": lambda t: t.optimizer.variables[-2].assign(tf.zeros([ROWS, WIDTH])),
    "saved handle": lambda t: tf.raw_ops.AssignAddVariableOp(resource=t.raw, value=t.start),
    "function": lambda t: tf.function(lambda: t.table.assign(t.table * 0.5))(),
    "eager step": lambda t: t.optimizer.apply([tf.constant(t.start)], [t.table]),
}


def test_writes_from_outside():
    ours, dense = pair(adam)
    ours.raw, dense.raw = ours.table.handle, dense.table.handle
    for write in WRITES.values():
        for trainer in (ours, dense):
            trainer.run(DATA[:4])
            write(trainer)
            trainer.run(DATA[4:8])
        assert_same_state(ours, dense)


@pytest.mark.parametrize("decorate", [graphfix.optimize, tf.function], ids=["with graphfix", "without"])
def test_a_checkpoint_resumes(decorate, tmp_path):
    ours, dense = pair(adam)
    ours.run(DATA[:6]), dense.run(DATA)
    path = tf.train.Checkpoint(table=ours.table, optimizer=ours.optimizer).write(str(tmp_path / "checkpoint"))
    resumed = Trainer(decorate, adam, densify=True)
    resumed.run(DATA[::-1])  # whatever this defers must not leak into the restored state
    tf.train.Checkpoint(table=resumed.table, optimizer=resumed.optimizer).read(path).assert_consumed()
    resumed.run(DATA[6:])
    assert_same_state(resumed, dense)


def test_inside_a_plain_function_nothing_is_deferred_and_the_log_says_so():
    ours, dense = pair(adam)
    ours.run(DATA[:4]), dense.run(DATA[:5])
    outer = tf.function(lambda *batch: (ours.step(*batch), ours.table + 0)[1])
    assert_equal_to_dense(outer(*DATA[4]).numpy(), dense.table.numpy(), dense.start)
    assert "outermost function" in remarks(ours.step, "sparse-apply", "declined")[0].advice


def test_inside_an_optimized_function_the_outer_one_defers(jit_compile):
    ours, dense = pair(adam, options={"jit_compile": jit_compile})

    @graphfix.optimize
    def three_steps(first, second, third):
        return ours.step(*first), ours.step(*second), ours.step(*third)

    for start in range(0, 12, 3):
        three_steps(*DATA[start : start + 3])
    dense.run(DATA)
    assert_sparse(three_steps)
    assert_same_state(ours, dense)


def test_many_steps_in_one_graph_loop(jit_compile):
    ours, dense = pair(adam)
    data = batches(300)

    @graphfix.optimize(jit_compile=jit_compile)
    def epoch(ids, targets):
        for index in tf.range(300):
            ours.body(ids[index], targets[index])

    epoch(*map(tf.stack, zip(*data))), dense.run(data)
    assert_sparse(epoch)
    assert_same_state(ours, dense)


def test_under_an_outer_tape():
    ours, dense = pair(adam)
    ours.run(DATA[:4]), dense.run(DATA[:5])
    with tf.GradientTape(watch_accessed_variables=False):
        ours.step(*DATA[4])
    assert_same_state(ours, dense)


def test_retraces_share_one_small_state():
    ours, dense = pair(adam)
    data = [batch for size in (24, 7, 24, 0, 7) for batch in batches(3, size, seed=size)]
    ours.run(data), graphfix.flush(), ours.run(data), dense.run(data * 2)
    state = watch_of(ours.table)
    steps, flushed, _ = state.clock.read().numpy()
    assert steps - flushed == len(data)
    assert state.stores[0].stamps.read().numpy().nbytes <= 8 * ROWS and state.history.shape[0] <= 2**14 + 2
    assert_same_state(ours, dense)


def test_two_steps_with_their_own_optimizers_share_a_table():
    def train(decorate):
        first = Trainer(decorate, adam, densify=True)
        table, other = first.table, keras.optimizers.SGD(0.01, momentum=0.9)

        @decorate
        def second(ids, targets):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.square(tf.gather(table, ids) + targets))
            other.apply([tf.convert_to_tensor(tape.gradient(loss, table))], [table])

        for batch, step in zip(batches(20), [first.step, second] * 4 + ([first.step] * 3 + [second] * 3) * 2):
            step(*batch)
        return first

    assert_same_state(train(graphfix.optimize), train(tf.function))


def test_the_table_passed_as_an_argument_too():
    ours, dense = pair(adam)

    @graphfix.optimize
    def step(table, *batch):
        ours.body(*batch)
        with tf.control_dependencies(tf.compat.v1.get_default_graph().get_operations()):
            return table + 0

    other = tf.Variable(ours.start)
    for batch in DATA[:6]:
        step(other, *batch)
    dense.run(DATA[:6])
    dense.step(*DATA[6])
    assert_equal_to_dense(step(ours.table, *DATA[6]).numpy(), dense.table.numpy(), dense.start)
    assert_same_state(ours, dense)


def test_a_handle_that_a_function_returns_stays_current():
    ours, dense = pair(adam)
    ours.run(DATA[:4]), dense.run(DATA[:8])
    returned = tf.function(lambda: ours.table.handle)()
    ours.run(DATA[4:8])
    assert watch_of(ours.table).has_stepped
    assert_equal_to_dense(read_raw(returned).numpy(), dense.table.numpy(), dense.start)


def test_an_error_in_a_step_that_defers_names_the_users_line():
    trainer = Trainer(graphfix.optimize, adam)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f'training.py", line {line_of(lookup_loss, "gather")},'):
        trainer.step(tf.fill([24], ROWS), DATA[0][1])
    assert_sparse(trainer.step)


def test_an_error_or_an_interrupt_in_mid_training(monkeypatch):
    ours, dense = pair(adam)
    ours.run(DATA[:6]), dense.run(DATA)
    iterations = ours.optimizer.iterations.numpy()
    with pytest.raises(tf.errors.InvalidArgumentError, match=rf"{ROWS} is not in \[0, {ROWS}\)"):
        ours.step(tf.fill([24], ROWS), DATA[0][1])
    ours.optimizer.iterations.assign(iterations)  # the counter may have run before the failure, as it may when dense

    def interrupted(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setitem(hooks._originals, "call_flat", interrupted)
        with pytest.raises(KeyboardInterrupt):
            ours.step(*DATA[6])
    ours.run(DATA[6:])
    assert_same_state(ours, dense)


def test_a_reader_on_another_thread_sees_the_table_of_some_step():
    ours, dense = pair(adam)
    data, seen, done = batches(150), [], threading.Event()
    tables = [dense.table.numpy()]
    for batch in data:
        dense.step(*batch)
        tables.append(dense.table.numpy())

    def read():
        while not done.wait(0.01):
            seen.append(ours.table.numpy())

    ours.step(*data[0])
    reader = threading.Thread(target=read)
    reader.start()
    ours.run(data[1:])
    done.set()
    reader.join()
    assert seen
    for table in seen[:: len(seen) // 20 + 1]:
        assert min(np.abs(table - candidate).max() for candidate in tables) < 1e-5
    assert_same_state(ours, dense)


def test_the_alias_that_an_assignment_returns_stays_current():
    ours, dense = pair(adam)
    ours.run(DATA[:6]), dense.run(DATA[:6])
    alias = ours.table.assign_add(tf.zeros_like(dense.table))
    ours.run(DATA[6:12]), dense.run(DATA[6:12])
    assert_equal_to_dense(alias.numpy(), dense.table.numpy(), dense.start)


def test_a_collected_step_leaves_current_rows_and_frees_its_state():
    ours, dense = pair(adam)
    handle, plain = ours.table.handle, type(ours.table)
    ours.run(DATA), dense.run(DATA)
    state = weakref.ref(watch_of(ours.table).stores[0].stamps.handle)
    del ours.step
    gc.collect(), gc.collect()
    assert state() is None and type(ours.table) is plain
    assert_equal_to_dense(stored(handle), dense.table.numpy(), dense.start)


def test_a_dropped_model_is_freed_whole():
    trainer = Trainer(graphfix.optimize, adam)
    trainer.run(DATA)
    table, count = weakref.ref(trainer.table), len(watch.everything())
    del trainer
    gc.collect(), gc.collect()
    assert table() is None and len(watch.everything()) < count


def test_an_exported_training_step_runs_without_graphfix(tmp_path):
    ours, dense = pair(adam)
    ours.run(DATA[:6]), dense.run(DATA[:7])
    root = tf.train.Checkpoint(table=ours.table, state=[variable.value for variable in ours.optimizer.variables])
    root.step = ours.step
    tf.saved_model.save(root, str(tmp_path), signatures=ours.step.get_concrete_function(*DATA[0]))
    np.savez(tmp_path / "batch.npz", *DATA[6])
    script = (
        "import numpy, tensorflow as tf; model = tf.saved_model.load('.'); "
        "model.step(*numpy.load('batch.npz').values()); numpy.save('table.npy', model.table)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
    assert_equal_to_dense(np.load(tmp_path / "table.npy"), dense.table.numpy(), dense.start)


def test_without_a_hook_nothing_is_deferred(monkeypatch):
    name = hooked.FAST_OP
    monkeypatch.setattr(hooks, "_HOOKS", hooks._HOOKS | {name: (type("Moved", (), {}), None)})
    monkeypatch.setattr(hooks, "_installed", hooks._installed - {name})
    monkeypatch.setattr(_tf.pywrap_tfe, name, hooks._originals.get(name, getattr(_tf.pywrap_tfe, name)))
    monkeypatch.setattr(hooks, "missing", hooks.missing.__wrapped__)
    ours, dense = pair(adam)
    handle = ours.table.handle
    ours.run(DATA), dense.run(DATA)
    assert "lacks a hook" in (message := remarks(ours.step, "sparse-apply", "declined")[0].message) and name in message
    assert_equal_to_dense(stored(handle), dense.table.numpy(), dense.start)
