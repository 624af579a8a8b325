"""Runs a TensorFlow cluster on this machine, inside a network namespace that has only loopback.

TensorFlow's servers listen on every interface, whatever address they are given, and run any graph that they are sent.
"""

import fcntl
import json
import multiprocessing
import os
import shutil
import socket
import struct
import subprocess
import sys
from collections.abc import Callable, Mapping
from concurrent import futures
from pathlib import Path
from typing import Any

_FIRST_PORT = 20000  # all ports are free in a new namespace
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


class NoNamespaceError(RuntimeError):
    pass


def isolated_python() -> list[str]:
    """A command that starts Python in a new network namespace."""
    if shutil.which("unshare") is None:
        raise NoNamespaceError("A cluster needs a network namespace, and `unshare` is not installed.")
    for flags in ("-n", "-rn"):  # the second is for users other than root
        command = ["unshare", flags, sys.executable]
        probe = subprocess.run([*command, __file__], capture_output=True, text=True, check=False)
        if probe.returncode == 0:
            return command
    reason = probe.stderr.strip().rpartition("\n")[2]
    raise NoNamespaceError(f"A cluster needs a network namespace with only loopback, and none can be made: {reason}")


def _raise_loopback() -> None:
    if others := [name for _, name in socket.if_nameindex() if name != "lo"]:
        raise NoNamespaceError(f"No server is started where it could be reached through {', '.join(others)}.")
    with socket.socket() as control:
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))


def bytes_sent() -> int:
    """All that the processes of this namespace have sent each other so far."""
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    return next(int(line.partition(":")[2].split()[0]) for line in lines if line.strip().startswith("lo:"))


def run_tasks(jobs: Mapping[str, int], task: Callable[[str], Any], seconds: float) -> list[Any]:
    """Call `task(job)` in one process for each task, with TF_CONFIG set. Returns the results of the first job.

    The processes are forked, to share one import of TensorFlow, so this process must not have run an op yet.
    """
    _raise_loopback()
    tasks = [(job, index) for job, count in jobs.items() for index in range(count)]
    cluster = {job: [f"127.0.0.1:{_FIRST_PORT + i}" for i, (own, _) in enumerate(tasks) if own == job] for job in jobs}
    with futures.ProcessPoolExecutor(len(tasks), multiprocessing.get_context("fork")) as pool:
        try:
            started = [pool.submit(_start, task, cluster, job, index) for job, index in tasks]
            wanted = started[: next(iter(jobs.values()))]
            for finished in futures.as_completed(started, seconds):
                finished.result()
                if all(future.done() for future in wanted):
                    break
            return [future.result() for future in wanted]
        finally:
            for child in multiprocessing.active_children():  # a server never returns
                child.kill()


def _start(task: Callable[[str], Any], cluster: dict[str, list[str]], job: str, index: int) -> Any:
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
    os.environ["no_grpc_proxy"] = "127.0.0.1"  # noqa: SIM112
    return task(job)


if __name__ == "__main__":
    _raise_loopback()
