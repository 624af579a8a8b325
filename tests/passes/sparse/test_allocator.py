import platform
from unittest import mock

import pytest
import tensorflow as tf
from support import remarks
from training import adam, batches, pair

import graphfix
from graphfix.passes.sparse import allocator

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it sets glibc's allocator")
BATCH = batches(1)[0]


@pytest.fixture
def mallopt():
    glibc = mock.Mock()
    with mock.patch.multiple(allocator, _glibc=lambda: glibc, _set_allocator=allocator._set_allocator.__wrapped__):
        yield glibc.mallopt


def test_it_is_set_when_a_sparse_step_first_runs(mallopt):
    step = pair(adam)[0].step
    step.get_concrete_function(*BATCH)
    assert remarks(step, "keep-memory", "repaired") and not mallopt.called
    step(*BATCH), step(*BATCH)
    assert mallopt.call_args_list == [mock.call(-2, 64 * 2**20), mock.call(-3, 32 * 2**20)]


def test_a_step_with_no_table_leaves_it_alone(mallopt):
    graphfix.optimize(lambda x: tf.cond(x > 0, lambda: x, lambda: -x))(tf.ones([2]))
    assert not mallopt.called


@pytest.mark.parametrize(
    ("environment", "disable"),
    [({"MALLOC_TOP_PAD_": "1"}, []), ({"GLIBC_TUNABLES": "glibc.malloc.top_pad=1"}, []), ({}, ["keep-memory"])],
)
def test_the_users_choice_holds(environment, disable, mallopt):
    step = pair(adam, options={"disable": disable})[0].step
    with mock.patch.dict("os.environ", environment):
        step(*BATCH)
    assert remarks(step, "sparse-apply") and not remarks(step, "keep-memory") and not mallopt.called
