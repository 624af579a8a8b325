"""Loads the compiled kernels, and registers them with TensorFlow."""

import ctypes
import functools
import importlib.util
import os
import threading
from dataclasses import dataclass
from pathlib import Path

import tensorflow as tf

RULE = "native-kernels"
LOSS = "The results are the same, but tracing, each sparse step and each flush take longer."
ADVICE = "Install a C compiler, and then install graphfix again."

_INTERFACE_VERSION = 2  # as in c/register.c
_OVERRIDE = "GRAPHFIX_KERNELS"  # names another build to load, such as one with sanitizers

_lock = threading.Lock()


@dataclass(frozen=True)
class Library:
    failure: str = ""  # why the kernels cannot be used
    opcodes: tuple[str, ...] = ()


def library() -> Library:
    with _lock:  # an op can be registered only once
        return _load()


@functools.cache
def _load() -> Library:
    built = importlib.util.find_spec(f"{__package__}._native")
    path = os.environ.get(_OVERRIDE) or (built and built.origin)
    framework = next(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*"), None)
    if not path:
        return Library("they were not built when graphfix was installed")
    if framework is None:
        return Library("this build of TensorFlow has no shared library to register them with")
    try:
        kernels = ctypes.CDLL(path)
        if kernels.graphfix_interface_version() != _INTERFACE_VERSION:
            return Library("they were built from another version of graphfix")
    except (OSError, AttributeError) as error:
        return Library(f"they do not load ({error})")
    kernels.graphfix_register.restype = kernels.graphfix_opcode_names.restype = ctypes.c_char_p
    if failed := kernels.graphfix_register(os.fsencode(framework)):
        return Library(f"this release of TensorFlow does not support them ({failed.decode()})")
    return Library(opcodes=tuple(kernels.graphfix_opcode_names().decode().split()))


def thread_count() -> int:
    """As many as TensorFlow lets one op use."""
    if configured := tf.config.threading.get_intra_op_parallelism_threads():
        return max(configured, 1)
    if (text := os.environ.get("TF_NUM_INTRAOP_THREADS", "")).isdecimal() and int(text):
        return int(text)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
