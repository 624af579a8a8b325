"""Usage: python tools/benchmark.py offline. How the cost of a rewrite grows with the graph and with the variables."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import tensorflow as tf

import graphfix
from benchmarks.timing import interleaved

v1 = tf.compat.v1

# The kernel's own high-water mark, which unlike getrusage does not start from the parent's.
_PEAK = """
import re, sys, graphfix
graphfix.rewrite_saved_model(*sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def training_graph(blocks: int) -> Any:
    """A chain of conditionals on a tensor, then of as many norms and logs of a softmax, with a training op."""
    with tf.Graph().as_default() as graph:
        y = v1.placeholder(tf.float32, [None, 8]) * v1.Variable(tf.ones([8]))
        for _ in range(blocks):
            y = tf.cond(y > 0, functools.partial(tf.sin, y), functools.partial(tf.cos, y))
        for _ in range(blocks):
            y = tf.tanh(y @ tf.eye(8) + 1.0) * tf.sqrt(tf.reduce_sum(y * y, 1, keepdims=True))
            y = tf.math.log(tf.nn.softmax(y))
        v1.train.GradientDescentOptimizer(0.1).minimize(tf.reduce_sum(y))
    return graph.as_graph_def()


def export_table(path: Path, gigabytes: float) -> None:
    module = tf.Module()
    module.tables = [tf.Variable(tf.ones([max(1, int(gigabytes * 2**30 / 8 / 256)), 64])) for _ in range(8)]
    module.serve = tf.function(
        lambda ids: tf.math.log(tf.nn.softmax(tf.gather(module.tables[0], ids))),
        input_signature=[tf.TensorSpec([None], tf.int32)],
    )
    tf.saved_model.save(module, str(path))


def peak_megabytes(source: Path) -> float:
    """Of a new process that rewrites the source."""
    command = [sys.executable, "-c", _PEAK, str(source), f"{source}.new"]
    return int(subprocess.run(command, check=True, capture_output=True, text=True).stdout) / 1024


def compare_graphs(folder: Path, blocks: int) -> None:
    graphs = {
        name: training_graph(count) for name, count in {"least": 1, "small": blocks, "large": 10 * blocks}.items()
    }
    peaks = {}
    for name, graph_def in graphs.items():
        (folder / name).write_bytes(graph_def.SerializeToString())
        peaks[name] = peak_megabytes(folder / name)
    graphfix.rewrite_graph_def(graphs.pop("least"))
    steps = {name: functools.partial(graphfix.rewrite_graph_def, graph_def) for name, graph_def in graphs.items()}
    timings = interleaved(steps, rounds=2, seconds=0, warm_up=0)
    memory = {name: peaks[name] - peaks["least"] for name in graphs}
    for name, graph_def in graphs.items():
        print(f"{len(graph_def.node):>7,} nodes: {timings[name].median:6.2f} s, {memory[name]:5.0f} MB above one block")
    times = timings["large"].over(timings["small"])
    print(f"10 times the nodes: {times} times the time, {memory['large'] / memory['small']:.1f} times the memory")


def compare_variables(folder: Path, gigabytes: float) -> None:
    for size in (0, gigabytes):
        export_table(model := folder / f"model of {size} GB", size)
        start = time.perf_counter()
        peak = peak_megabytes(model)
        print(f"{size:g} GB of variables: peak memory {peak:.0f} MB, {time.perf_counter() - start:.1f} s with start-up")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=10, help="the size of the smaller graph")
    parser.add_argument("--gigabytes", type=float, default=2, help="the size of the model's variables")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        compare_graphs(Path(folder), arguments.blocks)
        compare_variables(Path(folder), arguments.gigabytes)
