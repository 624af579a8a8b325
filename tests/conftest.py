import contextlib
import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Tests compile many tiny programs and run each a few times, in two processes that have one core each.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")

import pytest
import tensorflow as tf

gc.set_threshold(100_000)  # the heap grows large, and scanning it often would slow every trace

# Placement and MirroredStrategy tests need several devices, which must exist before TensorFlow first runs.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


@pytest.fixture(params=[False, True], ids=["plain", "xla"])
def jit_compile(request):
    return request.param


@pytest.fixture(params=["kernels", "ops"])
def path(request):
    """A sparse step runs on the native kernels, or on TensorFlow's ops."""
    from training import without_kernels

    with without_kernels() if request.param == "ops" else contextlib.nullcontext():
        yield request.param


# What CI also runs on the oldest TensorFlow: all that leans on its private names, and a sample of each repair.
CORE = (
    "tracing/test_function.py",
    "tracing/test_other_releases.py",
    "tracing/test_models.py::test_after_compile",
    "runtime/test_hooks.py",
    "runtime/test_pipelines.py::test_a_pipeline_that_captures",
    "engine/test_driver.py",
    "passes/sparse/updates/test_sparse_apply.py::test_optimizers_equal_dense[keras-clipnorm",
    "passes/sparse/updates/test_sparse_apply.py::test_optimizers_equal_dense[tf-keras-clipnorm",
    "passes/sparse/updates/test_both_paths.py::test_an_id_out_of_range",
    "passes/sparse/kernels/",
    "passes/sparse/clipping/test_sparse_clipping.py",
    "passes/conditionals/test_shims.py",
)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(CORE):
            item.add_marker(pytest.mark.core)
    gc.freeze()  # each step that defers rows scans the heap, and need not see what was imported


@pytest.fixture(scope="session")
def strategy():
    """One for the process: a second strategy would reuse the keys of this one's collectives."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
