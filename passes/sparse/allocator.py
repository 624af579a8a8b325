"""Has glibc keep the memory that a step frees, where it would return it and fault it in again on the next step."""

import ctypes
import functools
import os
import platform

from graphfix._engine.rules import Context, Promise, Repaired, Stage, named_repair

keep_memory = named_repair(
    "keep-memory",
    "When the first sparse step runs on a CPU, have glibc keep freed memory for the next step.",
    promise=Promise.SAME_VALUES,
    stage=Stage.SPEED,
)

_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3  # from malloc.h
_SETTINGS = {_M_TOP_PAD: 64 << 20, _M_MMAP_THRESHOLD: 32 << 20}


def keep_freed_memory(context: Context) -> list[Repaired]:
    """Arranges it for the step's first call. The list holds the remark, unless the allocator is left alone."""
    host = context.options.host
    if host is None or not context.facts.is_on(keep_memory.name) or not _may_be_set():
        return []
    host.before_first_call.append(_set_allocator)
    message = "From this step's first run on, the process keeps up to 64 MB of freed memory in each of glibc's heaps."
    advice = "That spares each step thousands of page faults. To keep glibc's own settings, disable this rule."
    return [Repaired(message, advice, rule=keep_memory.name)]


def _may_be_set() -> bool:
    """Not if the user has chosen settings of their own, or another allocator."""
    is_set = any(name.startswith("MALLOC_") for name in os.environ) or "glibc.malloc." in os.environ.get(
        "GLIBC_TUNABLES", ""
    )
    return not is_set and _glibc() is not None


@functools.cache
def _glibc() -> ctypes.CDLL | None:
    """None unless `malloc` is glibc's own."""
    if platform.libc_ver()[0] != "glibc":
        return None
    glibc, process = ctypes.CDLL("libc.so.6"), ctypes.CDLL(None)
    own, used = (ctypes.cast(library.malloc, ctypes.c_void_p).value for library in (glibc, process))
    return glibc if own == used else None


@functools.cache
def _set_allocator() -> None:
    if glibc := _glibc():
        for parameter, value in _SETTINGS.items():
            glibc.mallopt(parameter, value)
