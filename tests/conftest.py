import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import pytest
import tensorflow as tf

# Placement and MirroredStrategy tests need several devices, which must exist before TensorFlow first runs.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)


@pytest.fixture(params=[False, True], ids=["plain", "xla"])
def jit_compile(request):
    return request.param
