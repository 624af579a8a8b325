"""A signal handler finds the tables as some step left them, and no lock held, wherever the signal falls."""

import faulthandler
import signal
import sys
import threading

import pytest
import tensorflow as tf
from interrupting import handling, signalled_at
from training import adam, assert_equal_to_dense, assert_same_state, assert_sparse, batches, pair

import graphfix
from graphfix._runtime.signals import postponing_handlers

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs POSIX signals")


@pytest.mark.parametrize("waits", [False, True], ids=["a plain step", "a step that takes the mutex"])
def test_a_handler_can_wait_for_a_thread_that_reads_the_table(waits):
    ours, dense = pair(adam)
    queue = tf.queue.FIFOQueue(1, [tf.int32, tf.float32], [[24], [24, 1]])
    step = graphfix.optimize(lambda: ours.body(*queue.dequeue()), autograph=False) if waits else ours.step
    seen = []

    def read_on_a_thread(*_):
        reader = threading.Thread(target=lambda: seen.append(ours.table.numpy()), daemon=True)
        reader.start()
        reader.join(30)
        assert not reader.is_alive()

    def train(batch):
        (queue.enqueue(batch), step()) if waits else step(*batch)

    data = batches(42)
    for batch in data[:2]:
        train(batch), dense.step(*batch), graphfix.flush()
    with handling(read_on_a_thread):
        for index, batch in enumerate(data[2:]):
            before = dense.table.numpy()
            dense.step(*batch)
            with signalled_at(11 * index):
                train(batch), graphfix.flush()
            gaps = [abs(seen[index] - table).max() for table in (before, dense.table.numpy())]
            assert min(gaps) < 1e-5 < max(gaps)
    assert_sparse(step)
    assert_same_state(ours, dense)


def test_a_handler_that_exits_has_saved_the_finished_step(tmp_path):
    ours, dense = pair(adam)
    data, checkpoint = batches(5), tf.train.Checkpoint(table=ours.table)
    ours.run(data), dense.run(data)

    def save_and_exit(*_):
        checkpoint.write(str(tmp_path / "saved"))
        sys.exit()

    with handling(save_and_exit), pytest.raises(SystemExit), signalled_at(60):
        graphfix.flush()
    saved = tf.train.load_variable(str(tmp_path / "saved"), "table/.ATTRIBUTES/VARIABLE_VALUE")
    assert_equal_to_dense(saved, dense.table.numpy(), dense.start)


def test_postponed_handlers_run_in_order_even_if_one_raises_and_stay_installed():
    events = []

    def fail(number, frame):
        events.append(number)
        raise ValueError

    def action():
        signal.raise_signal(signal.SIGUSR1), signal.raise_signal(signal.SIGUSR2), events.append("done")

    with handling(fail), handling(lambda number, _: events.append(number), signal.SIGUSR2):
        with pytest.raises(ValueError):
            postponing_handlers(action)
        assert signal.getsignal(signal.SIGUSR1) is fail
    assert events == ["done", signal.SIGUSR1, signal.SIGUSR2]


def test_a_native_handler_on_top_of_pythons_is_kept(tmp_path):
    events = []
    with handling(lambda *_: events.append("handled")), (tmp_path / "dump").open("w") as dump:
        faulthandler.register(signal.SIGUSR1, dump, all_threads=False, chain=True)
        try:
            postponing_handlers(lambda: None)
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert events == ["handled"] and "test_signals.py" in (tmp_path / "dump").read_text()
